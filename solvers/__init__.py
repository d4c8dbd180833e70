"""The methods. Pass one to `Problem.solve` as `method=` to set its options."""

from pdsl.solvers.base import Solver
from pdsl.solvers.classical import ClassicalSolver, FullyDiscreteSolver
from pdsl.solvers.collocation import FiniteDifferences
from pdsl.solvers.discretisation.fully_discrete import FullyDiscreteScheme, SchemeResult
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.linearisation import Linearisation, SparseLinearisation
from pdsl.solvers.evolution import Ednn, EdnnSav
from pdsl.solvers.fem import FiniteElements
from pdsl.solvers.finite_volumes import FiniteVolumes
from pdsl.solvers.neural import Lagaris, Pinn

__all__ = [
    "ClassicalSolver",
    "Discretisation",
    "Ednn",
    "EdnnSav",
    "FiniteDifferences",
    "FiniteElements",
    "FiniteVolumes",
    "FullyDiscreteScheme",
    "FullyDiscreteSolver",
    "Lagaris",
    "Linearisation",
    "Pinn",
    "SchemeResult",
    "Solver",
    "SparseLinearisation",
]
