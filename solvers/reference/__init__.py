"""The reference solver: finite differences of high order on a grid that refines itself."""

from pdsl.solvers.reference.method import FiniteDifferences

__all__ = ["FiniteDifferences"]
