"""The `fd` method and its options."""

from dataclasses import dataclass
from typing import Any, ClassVar

from pdsl.compiler.grid.orders import Unsupported
from pdsl.compiler.grid.plan import Plan, make_plan
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.solvers.base import Candidates, Solver, Task


@dataclass(frozen=True)
class FiniteDifferences(Solver):
    """Finite differences. With no options it chooses its order, grid and steps by itself.

    points: the least number of nodes along each axis of the first grid.
    order: keeps the stencils at this even order, and refines by halving every cell.
    memory_gb: the most memory to plan for; by default 1 GB up to two dimensions, and 4 GB beyond.
    """

    name: ClassVar[str] = "fd"
    points: int | None = None
    order: int | None = None
    memory_gb: float | None = None

    def __post_init__(self) -> None:
        if self.points is not None and not (isinstance(self.points, int) and self.points >= 8):
            raise ProblemError(f"points must be a whole number from 8 up, not {self.points!r}.")
        if self.order not in (None, 2, 4, 6, 8, 10, 12):
            raise ProblemError(f"order must be an even number from 2 to 12, not {self.order!r}.")
        if self.memory_gb is not None and not (isinstance(self.memory_gb, int | float) and self.memory_gb > 0):
            raise ProblemError(f"memory_gb must be a positive number, not {self.memory_gb!r}.")

    @property
    def checked_by_reference(self) -> bool:
        return False

    def objection(self, statement: Statement) -> str | None:
        try:
            make_plan(statement)
        except Unsupported as reason:
            return str(reason)
        return None

    def pass_solver(self, plan: Plan) -> Any:
        return None

    def candidates(self, statement: Statement, task: Task) -> Candidates:
        from pdsl.solvers.reference.refinement import refine

        try:
            yield from refine(make_plan(statement), self, task)
        except Unsupported as reason:
            raise ProblemError(f"fd cannot take this problem: {reason}.") from None
