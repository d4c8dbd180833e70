"""The `fd` method: spline collocation at Gauss points, on a tensor-product grid that refines itself."""

from pdsl.solvers.collocation.method import FiniteDifferences

__all__ = ["FiniteDifferences"]
