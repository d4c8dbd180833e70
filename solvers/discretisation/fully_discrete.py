"""The seam for a scheme that is discrete in time as well as in space, and so brings its own steps.

Limiters and Riemann solvers leave no smooth equations for the shared implicit steps. Such a scheme only has to march,
and to shrink its cells and steps together. Refinement, the error estimate, checkpoints, fits and batches are shared.

A pass is one march over the whole span on one grid. A pilot is a coarse pass that shows where a grid should be finest.
A field's scale is what its error is relative to.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from pdsl.compiler.audit import Answer, Findings
from pdsl.fields.base import Field
from pdsl.language.statement import Statement
from pdsl.results.work import Work
from pdsl.solvers.base import Task
from pdsl.solvers.discretisation.base import BaseDiscretisation


@dataclass(frozen=True)
class SchemeResult:
    """The answer of one pass. `audit` takes the place of the usual one."""

    fields: Mapping[str, Field]
    steps: int
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON, for the report
    notes: tuple[str, ...] = ()  # sentences for the summary
    audit: Callable[[Answer], Findings] | None = None


class FullyDiscreteScheme(BaseDiscretisation):
    """A problem in time on one grid, with the rule for its steps."""

    refinement: float  # how many times finer it is than the first grid

    @property
    @abstractmethod
    def statement(self) -> Statement: ...

    @property
    @abstractmethod
    def highest_order(self) -> float:
        """The fastest convergence to believe, whatever a few grids show."""

    @abstractmethod
    def march(self, task: Task) -> SchemeResult:
        """One pass. Raises Breakdown if it cannot get through, and Stalled if it would not fit in memory."""

    @abstractmethod
    def refined_by(self, ratio: float, scales: Mapping[str, float]) -> Self:
        """With cells and steps that are about so many times smaller. `scales` are those that a pass has shown."""

    def for_pass(self, may_be_last: bool) -> Self:
        """The scheme for a pass that is expected to meet tol, or for one on the way there."""
        return self

    @abstractmethod
    def at_values(self, statement: Statement) -> Self:
        """On the same grid, a statement that differs only in its parameters' values. Faces may follow its jumps."""

    @abstractmethod
    def saved(self) -> Work: ...

    def piloted(self, task: Task) -> Self:
        """The first grid, graded toward where the solution varies if that serves the scheme."""
        return self
