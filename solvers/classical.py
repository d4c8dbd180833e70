"""The bases of the methods that discretise a problem, and leave refinement and its check to the shared passes.

A pass is one solve of the whole problem, each finer than the last. The reference is a classical solver whose checked
answer measures a network's. A `Point` holds the states, the times and the parameters at which discrete equations are
evaluated.
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from pdsl.compiler.orders import Unsupported
from pdsl.fields.base import Field
from pdsl.language.errors import ConvergenceError, ProblemError
from pdsl.language.experiments import Experiment
from pdsl.language.statement import Statement
from pdsl.numerics.memory import default_limit_gb
from pdsl.solvers.base import Candidate, Candidates, Solver, Stalled, Task
from pdsl.solvers.discretisation.fully_discrete import FullyDiscreteScheme
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.refinement.adaptive import AdaptiveRefinement, PassSolver, solve_pass
from pdsl.solvers.refinement.loop import Refinement
from pdsl.solvers.refinement.uniform import UniformRefinement
from pdsl.solvers.transient.breakdown import Breakdown

_REFERENCE_GB = 0.3  # a larger mesh would cost more than the answer that it checks

if TYPE_CHECKING:
    from pdsl.solvers.inverse.forward_model import ForwardModel


class RefiningSolver(Solver):
    """A method that checks itself by comparing its passes."""

    budgets: ClassVar[tuple[str, ...]] = ("memory_gb",)
    memory_gb: float | None = None  # the most to plan for; by default half of what is available

    @abstractmethod
    def refinement(self, statement: Statement, task: Task) -> Refinement[Any, Candidate]:
        """The passes of a solve, from the first discretisation on."""

    @property
    def checked_by_reference(self) -> bool:
        return False

    def candidates(self, statement: Statement, task: Task) -> Candidates:
        """Yields the answer of each pass."""
        try:
            yield from self.refinement(statement, task).proposals()
        except Unsupported as reason:
            raise ProblemError(f"{self.name} cannot take this problem: {reason}.") from None


class ClassicalSolver(RefiningSolver):
    """A method for space alone. A subclass is a frozen dataclass with a `name`, an `objection` and `discretise`."""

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
            return self.fields_of_one_pass(statement, task)
        except (Breakdown, Stalled, Unsupported):
            return None

    def fields_of_one_pass(self, statement: Statement, task: Task) -> Mapping[str, Field]:
        """The fields of a single pass that aims at the task's tol. Raises Breakdown, Stalled or Unsupported."""
        system = self.discretise(statement, task.tol)
        level = self.level(system, task, task.tol)
        system = system.for_pass(level, None)
        return solve_pass(replace(level, plan=system.plan), system).fields

    def beats_tol_cheaply(self, statement: Statement) -> bool:
        """Whether a far more accurate answer costs little more, as it does in fewer than three dimensions."""
        return len(statement.space) < 3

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

    def refinement(self, statement: Statement, task: Task) -> AdaptiveRefinement:
        system = self.discretise(statement, task.tol)
        return AdaptiveRefinement(system, self.level(system, task, task.tol), self.pass_solver())


class FullyDiscreteSolver(RefiningSolver):
    """A method with its own steps. A subclass is a frozen dataclass with a `name`, an `objection` and `discretise`."""

    @abstractmethod
    def discretise(self, statement: Statement, tol: float) -> FullyDiscreteScheme:
        """The scheme on a first, coarse grid."""

    def refinement(self, statement: Statement, task: Task) -> UniformRefinement:
        return UniformRefinement(self.discretise(statement, task.tol), task)

    def unchecked_fields(self, statement: Statement, task: Task) -> Mapping[str, Field] | None:
        """The fields of the first pass whose estimate is within tol, with no audit. None if the passes fail."""
        if statement.kinds:  # which only a checked solve reformulates
            return None
        try:
            return self.refinement(statement, task).until_estimated().fields
        except (ConvergenceError, Stalled, Unsupported):
            return None
