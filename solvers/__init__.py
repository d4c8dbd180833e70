"""The methods. Pass one to `Problem.solve` as `method=` to set its options."""

from pdsl.solvers.base import Solver
from pdsl.solvers.collocation import FiniteDifferences
from pdsl.solvers.evolution import Ednn, EdnnSav
from pdsl.solvers.neural import Lagaris, Pinn

__all__ = ["Ednn", "EdnnSav", "FiniteDifferences", "Lagaris", "Pinn", "Solver"]
