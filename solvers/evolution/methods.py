"""The two evolutional methods and their options."""

from dataclasses import dataclass
from math import inf
from typing import ClassVar

from pdsl.compiler.evolution.form import NoEvolution, evolution
from pdsl.compiler.gradient_flow import NotAGradientFlow, gradient_flow
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.solvers.base import Candidates, Solver, Task

_CHOICES = {"stepper": ("radau", "euler"), "linear_solver": ("direct", "cg")}


@dataclass(frozen=True)
class Ednn(Solver):
    """An evolutional network. With no options it chooses its network and its steps by itself.

    stepper: "radau" is implicit and adapts its steps. "euler" is forward Euler with equal ones.
    step: the longest step to begin with.
    layers: the widths of a dense tanh network, all of whose weights move, in place of the growing basis.
    points: for a dense network, the number of points along each axis, rounded up to a multiple of 8.
    linear_solver: "direct" or "cg", for the least-squares problem of an Euler step.
    damping: of that problem, relative to the largest entry of J.T @ J.
    reference: whether the answer is checked against finite differences, where they apply.
    """

    name: ClassVar[str] = "ednn"
    uses_device: ClassVar[bool] = True
    stabilised: ClassVar[bool] = False
    stepper: str = "radau"
    step: float | None = None
    layers: tuple[int, ...] | None = None
    points: int | None = None
    linear_solver: str = "direct"
    damping: float | None = None
    reference: bool = True

    def __post_init__(self) -> None:
        """Raises ProblemError for an invalid option or combination of options, and stores `layers` as a tuple."""
        for option, choices in _CHOICES.items():
            if getattr(self, option) not in choices:
                raise ProblemError(f"{option} must be {' or '.join(choices)}, not {getattr(self, option)!r}.")
        for option, value in (("step", self.step), ("damping", self.damping)):
            if value is not None and not (isinstance(value, int | float) and 0 < value < inf):
                raise ProblemError(f"{option} must be a positive number, not {value!r}.")
        if self.layers is not None:
            listed = isinstance(self.layers, list | tuple) and len(self.layers) > 0
            if not (listed and all(isinstance(width, int) and width > 0 for width in self.layers)):
                raise ProblemError(f"layers gives the width of each hidden layer, like (16, 16), not {self.layers!r}.")
            object.__setattr__(self, "layers", tuple(self.layers))
        if self.points is not None and not (self.layers and isinstance(self.points, int) and self.points > 0):
            raise ProblemError("points must be a positive whole number, and goes with layers.")
        if self.stepper != "euler" and (self.layers or self.damping or self.linear_solver != "direct"):
            raise ProblemError("layers, linear_solver and damping belong to forward Euler. Add stepper='euler'.")

    @property
    def checked_by_reference(self) -> bool:
        return self.reference

    def objection(self, statement: Statement) -> str | None:
        """A clause that says why this method, with its options, cannot solve the problem, or None if it can."""
        try:
            form = evolution(statement)
            if self.stabilised:
                gradient_flow(statement)
        except NoEvolution as reason:
            return str(reason)
        except NotAGradientFlow as reason:
            return f"it needs a gradient flow, but {reason}"
        if self.stepper == "euler" and len(form.starts) < len(statement.fields):
            return "forward Euler needs a time derivative of every field"
        if self.layers and any(own != statement.coordinates for own in statement.fields.values()):
            return "with dense networks, every field must depend on all coordinates"
        return None

    def candidates(self, statement: Statement, task: Task) -> Candidates:
        """Yields the solutions of ever finer runs, for the driver to judge."""
        from pdsl.solvers.evolution.refinement import passes

        return passes(evolution(statement), self, task)


@dataclass(frozen=True)
class EdnnSav(Ednn):
    """`Ednn` for gradient flows, with a scalar auxiliary variable. No step raises the modified energy."""

    name: ClassVar[str] = "ednn-sav"
    stabilised: ClassVar[bool] = True
