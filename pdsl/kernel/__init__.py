"""The evaluator: expressions as straight-line code over numpy, torch or intervals. It knows no fields."""
