"""`fv`: conservative finite volumes, for shocks, moving fronts and travelling kinks."""

from pdsl.solvers.finite_volumes.method import FiniteVolumes

__all__ = ["FiniteVolumes"]
