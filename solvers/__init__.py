"""The methods. Pass one to `Problem.solve` as `method=` to set its options."""

from pdsl.solvers.base import Solver
from pdsl.solvers.neural import Lagaris, Pinn
from pdsl.solvers.reference import FiniteDifferences

__all__ = ["FiniteDifferences", "Lagaris", "Pinn", "Solver"]
