"""The two collocation methods with networks, and their options.

Raissi, Perdikaris and Karniadakis, Physics-informed neural networks, J. Comput. Phys. 378 (2019). Lagaris, Likas and
Fotiadis, Artificial neural networks for solving ordinary and partial differential equations, IEEE Trans. Neural
Networks 9 (1998).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, ClassVar

from pdsl.compiler.discontinuities.fluxes import unaligned_jump
from pdsl.compiler.residuals import pieces
from pdsl.compiler.residuals.interfaces import NoInterfaceConditions, interface_levels, with_interfaces
from pdsl.language.errors import ProblemError
from pdsl.language.experiments import Experiment
from pdsl.language.statement import Statement
from pdsl.solvers.base import Candidates, Solver, Task

if TYPE_CHECKING:
    from pdsl.solvers.inverse.forward_model import ForwardModel

_CHOICES = {
    "activation": ("tanh", "sigmoid", "sin"),
    "optimiser": ("lm", "adam", "lbfgs", "gd"),
    "sampling": ("adaptive", "grid", "random"),
}
_COUNTS = ("steps", "points", "boundary_points", "initial_points")


@dataclass(frozen=True)
class Pinn(Solver):
    """A network that minimises the residuals of the equations and of the conditions.

    With no options the network is a layer of Gaussian units that grows by itself. Any option but `reference` asks for
    a dense network, or for your own `network`, trained as the others say; docs/neural.md describes them.
    """

    name: ClassVar[str] = "pinn"
    budgets: ClassVar[tuple[str, ...]] = ("reference", "steps", "rate")
    uses_device: ClassVar[bool] = True
    layers: Sequence[int] | None = None
    activation: str = "tanh"
    network: Callable[..., Any] | None = None
    optimiser: str = "lm"
    rate: float = 1e-3
    steps: int | None = None
    sampling: str = "adaptive"
    points: int | None = None
    boundary_points: int | None = None
    initial_points: int | None = None
    weighted: bool = True
    reference: bool = True

    def __post_init__(self) -> None:
        """Raises ProblemError for an invalid option, and stores `layers` as a tuple."""
        for option, choices in _CHOICES.items():
            if (value := getattr(self, option)) not in choices:
                raise ProblemError(f"{option} must be one of {', '.join(choices)}, not {value!r}.")
        for option in _COUNTS:
            if (value := getattr(self, option)) is not None and not _is_count(value):
                raise ProblemError(f"{option} must be a whole number from 1 up, not {value!r}.")
        if not (isinstance(self.rate, Real) and self.rate > 0):
            raise ProblemError(f"rate must be a positive number, not {self.rate!r}.")
        if self.layers is not None:
            if not (isinstance(self.layers, Sequence) and self.layers and all(map(_is_count, self.layers))):
                raise ProblemError(f"layers lists the widths of the hidden layers, like (20, 20), not {self.layers!r}.")
            object.__setattr__(self, "layers", tuple(map(int, self.layers)))
        if self.network is not None and (self.layers is not None or not callable(self.network)):
            raise ProblemError(
                "network must be a torch module or a function that makes one, and leaves no room for layers."
            )

    @property
    def checked_by_reference(self) -> bool:
        """Whether the driver measures the error against a classical solution, where there is one."""
        return self.reference

    def objection(self, statement: Statement) -> str | None:
        """A clause that says why this method cannot solve the problem, or None if it can."""
        if why := unaligned_jump(statement, may_curve=True):
            return why
        try:
            with_interfaces(statement)
        except NoInterfaceConditions as reason:
            return str(reason)
        count = pieces.cell_count(pieces.joints(statement, pieces.marching_coordinate(statement)))
        count *= 1 + len(interface_levels(statement))
        if count > pieces.MOST_CELLS:
            return f"its coefficients cut the domain into {count} parts, and the most is {pieces.MOST_CELLS}"
        return None

    def candidates(self, statement: Statement, task: Task) -> Candidates:
        """Yields ever better solutions for the driver to judge, with the conditions as penalties."""
        from pdsl.solvers.neural.formulation import with_penalties
        from pdsl.solvers.neural.strategy import candidates

        return candidates(statement, with_penalties, self, task)

    def forward_model(self, experiment: Experiment, task: Task) -> "ForwardModel":
        """What predicts an experiment's readings in a fit of unknowns, with the conditions as penalties."""
        from pdsl.solvers.neural.formulation import with_penalties
        from pdsl.solvers.neural.forward_model import NetworkModel

        return NetworkModel(experiment, with_penalties, task, self.has_options)

    @property
    def is_recipe(self) -> bool:
        """Whether the options prescribe the training, which is then followed exactly, on one network for each field."""
        return self.optimiser != "lm" or self.sampling != "adaptive" or self.steps is not None

    @property
    def states_points(self) -> bool:
        """Whether the options say how many points to train on, or how to space or weight them."""
        counts = self.points or self.boundary_points or self.initial_points
        return bool(counts) or self.sampling != "adaptive" or not self.weighted

    @property
    def has_options(self) -> bool:
        """Whether any option that shapes the network differs from its default."""
        return replace(self, reference=True) != type(self)()


@dataclass(frozen=True)
class Lagaris(Pinn):
    """A trial function A + B*N that meets the conditions whatever the network N is. The options are `Pinn`'s."""

    name: ClassVar[str] = "lagaris"

    def trial_functions(self, problem: Any) -> dict[str, str]:
        """For each field of a Problem, its trial function as text."""
        from pdsl.solvers.neural.formulation import with_trial_functions

        if why := self.objection(problem.statement):
            raise ProblemError(f"there is no trial function: {why}. Use method 'pinn'.")
        return with_trial_functions(problem.statement).describe()

    def objection(self, statement: Statement) -> str | None:
        """A clause that says why the conditions cannot be built in, or else any objection of `Pinn`."""
        from pdsl.compiler.residuals.boundary_functionals import NoTrialFunction
        from pdsl.solvers.neural.formulation import with_trial_functions

        try:
            with_trial_functions(statement)
        except NoTrialFunction as reason:
            return str(reason)
        return super().objection(statement)

    def candidates(self, statement: Statement, task: Task) -> Candidates:
        """Yields ever better solutions for the driver to judge, with the conditions built into trial functions."""
        from pdsl.solvers.neural.formulation import with_trial_functions
        from pdsl.solvers.neural.strategy import candidates

        return candidates(statement, with_trial_functions, self, task)

    def forward_model(self, experiment: Experiment, task: Task) -> "ForwardModel":
        """What predicts an experiment's readings in a fit of unknowns, by trial functions."""
        from pdsl.solvers.neural.formulation import with_trial_functions
        from pdsl.solvers.neural.forward_model import NetworkModel

        return NetworkModel(experiment, with_trial_functions, task, self.has_options)


def _is_count(value: object) -> bool:
    """Whether an option is a whole number from 1 up."""
    return isinstance(value, Integral) and int(value) > 0
