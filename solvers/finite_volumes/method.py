"""The `fv` method and its options."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from pdsl import defaults
from pdsl.compiler.orders import Unsupported
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.numerics.memory import default_limit_gb
from pdsl.solvers.classical import FullyDiscreteSolver

if TYPE_CHECKING:
    from pdsl.solvers.finite_volumes.discretisation import CellAverages


@dataclass(frozen=True)
class FiniteVolumes(FullyDiscreteSolver):
    """Conservative finite volumes on a box. With no options it chooses its grids and steps by itself.

    cells: how many the first grid has along each axis.
    compiled: whether the loops are compiled where there is a C compiler. By default they are once that pays.
    memory_gb: the most memory to plan for; by default half of what is available.
    """

    name: ClassVar[str] = "fv"
    description: ClassVar[str] = "finite-volume"
    budgets: ClassVar[tuple[str, ...]] = ("memory_gb", "compiled")
    uses_device: ClassVar[bool] = True
    cells: int | None = None
    compiled: bool | None = None
    memory_gb: float | None = None

    def __post_init__(self) -> None:
        """Refuses options that are out of range."""
        if self.cells is not None and not (isinstance(self.cells, int) and self.cells >= 8):
            raise ProblemError(f"cells must be a whole number from 8 up, not {self.cells!r}.")
        if self.compiled not in (None, True, False):
            raise ProblemError(f"compiled must be True, False or None, not {self.compiled!r}.")
        if self.memory_gb is not None and not (isinstance(self.memory_gb, int | float) and self.memory_gb > 0):
            raise ProblemError(f"memory_gb must be a positive number, not {self.memory_gb!r}.")

    def default_tol(self, statement: Statement) -> float:
        """Looser than other methods', since an error falls only in proportion to the cells' width at a front."""
        return defaults.TOL_AT_FRONTS[len(statement.space) > 1]

    def objection(self, statement: Statement) -> str | None:
        """Why the statement is no set of balance laws that its schemes can take, or None if it is."""
        from pdsl.compiler.conservation.form import conservation_form
        from pdsl.solvers.finite_volumes.discretisation import scheme_for

        try:
            scheme_for(conservation_form(statement))
        except Unsupported as reason:
            return str(reason)
        return None

    def discretise(self, statement: Statement, tol: float) -> "CellAverages":
        """The balance laws on a first, coarse grid. Their modules are imported only now."""
        from pdsl.compiler.conservation.form import conservation_form
        from pdsl.solvers.finite_volumes.discretisation import CellAverages, first_counts

        memory_gb = self.memory_gb or default_limit_gb()
        return CellAverages(
            conservation_form(statement), tol, self.compiled, memory_gb, first_counts(statement, self.cells)
        )
