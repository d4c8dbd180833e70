"""The finite element method, on NGSolve."""
