"""The base of the methods that discretise space, and leave steps, iterations and refinement to the shared solvers.

A pass is one solve of the whole problem, each finer than the last. The reference is a classical solver whose checked
answer measures a network's. A `Point` holds the states, the times and the parameters at which discrete equations are
evaluated.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

from pdsl.compiler.orders import Unsupported
from pdsl.fields.base import Field
from pdsl.language.errors import ProblemError
from pdsl.language.experiments import Experiment
from pdsl.language.statement import Statement
from pdsl.numerics.memory import default_limit_gb
from pdsl.solvers.base import Candidates, Solver, Stalled, Task
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.refinement import PassSolver, refine, solve_pass
from pdsl.solvers.transient.breakdown import Breakdown

_REFERENCE_GB = 0.3  # a larger mesh would cost more than the answer that it checks

if TYPE_CHECKING:
    from pdsl.solvers.inverse.forward_model import ForwardModel


class ClassicalSolver(Solver):
    """A subclass is a frozen dataclass with a `name`, an `objection` and `discretise`."""

    budgets: ClassVar[tuple[str, ...]] = ("memory_gb",)
    memory_gb: float | None = None  # the most to plan for; by default half of what is available

    @abstractmethod
    def discretise(self, statement: Statement, tol: float, varying: tuple[str, ...] = ()) -> Discretisation:
        """The first, coarse discretisation. `varying` names the parameters that a `Point` will give other values."""

    def discretise_again(
        self, earlier: Discretisation, statement: Statement, tol: float, varying: tuple[str, ...]
    ) -> Discretisation:
        """Like `discretise`, for a statement that differs from the `earlier` one's only in its parameters' values."""
        return self.discretise(statement, tol, varying)

    def forward_model(self, experiment: Experiment, task: Task) -> "ForwardModel | None":
        """What predicts a fit's data, with their sensitivities, from these discrete equations.

        None where integrals of the solution, or data that are not pointwise, leave the fit to difference whole solves.
        """
        from pdsl.solvers.inverse.discrete_model import DiscreteModel
        from pdsl.solvers.inverse.structure import is_pointwise

        if not is_pointwise(experiment):
            return None
        model = DiscreteModel(experiment, self, task)
        return None if model.equations.has_nonlocal else model

    def unchecked_fields(self, statement: Statement, task: Task) -> Mapping[str, Field] | None:
        """The fields of one adaptive pass, with no estimate of their error, for the trials of a fit.

        None if that fails. A checked solve may then still come through, or else will say why not.
        """
        if self.pass_solver() or not self.adaptive:
            return None
        try:
            system = self.discretise(statement, task.tol)
            level = self.level(system, task, task.tol)
            system = system.for_pass(level, None)
            return solve_pass(replace(level, plan=system.plan), system).fields
        except (Breakdown, Stalled, Unsupported):
            return None

    def beats_tol_cheaply(self, statement: Statement) -> bool:
        """Whether a far more accurate answer costs little more, as it does in fewer than three dimensions."""
        return len(statement.space) < 3

    @property
    def checked_by_reference(self) -> bool:
        """False, since a classical method checks itself by comparing its passes."""
        return False

    def as_reference(self) -> Solver:
        """This method with a small limit on memory, for the check of a network's answer."""
        return replace(self, memory_gb=_REFERENCE_GB)  # type: ignore[type-var]

    @property
    def adaptive(self) -> bool:
        """Whether a pass refines its mesh where the indicators ask. If not, only `finer` is used, between passes."""
        return True

    def pass_solver(self) -> PassSolver | None:
        """What solves the passes, if it is not the shared Newton and Radau solvers."""
        return None

    def level(self, system: Discretisation, task: Task, target: float, first: bool = True) -> Level:
        """The settings of a pass that aims at this relative error.

        `first` chooses the number of Radau stages, which later passes may raise.
        """
        stages = system.stages[0 if first else 1]
        return Level(system.plan, task, target, stages, self.adaptive, self.memory_gb or default_limit_gb())

    def candidates(self, statement: Statement, task: Task) -> Candidates:
        """Yields the answer of each pass, from the first discretisation on."""
        try:
            system = self.discretise(statement, task.tol)
            yield from refine(system, self.level(system, task, task.tol), self.pass_solver())
        except Unsupported as reason:
            raise ProblemError(f"{self.name} cannot take this problem: {reason}.") from None
