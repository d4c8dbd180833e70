"""The finite element method, on NGSolve, which is imported only when a solve begins."""

from pdsl.solvers.fem.method import FiniteElements

__all__ = ["FiniteElements"]
