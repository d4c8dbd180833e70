"""The `fd` method and its options.

A pass is one solve of the whole problem, each finer than the last. A plan pairs each field with its equation, and has a
`march` if the problem starts from an initial state.
"""

from dataclasses import dataclass
from typing import ClassVar

from pdsl.compiler.explicit_form import solved_for_rates
from pdsl.compiler.gradient_flow import NotAGradientFlow, gradient_flow
from pdsl.compiler.grid.convolution import kernel_error
from pdsl.compiler.grid.plan import GridPlan, make_plan
from pdsl.compiler.grid.tractions import with_matched_tractions
from pdsl.compiler.orders import Unsupported
from pdsl.language.errors import ProblemError
from pdsl.language.kinds import ProblemKind
from pdsl.language.statement import Statement
from pdsl.language.symbols import nonlocal_terms
from pdsl.solvers.classical import ClassicalSolver
from pdsl.solvers.collocation.discretisation import SplineCollocation
from pdsl.solvers.collocation.fixed_steps import FixedSteps
from pdsl.solvers.collocation.meshing import DEEP_DEGREE, first_mesh
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.steady.step_limiter import with_dead_zones

_FIRST_DEGREE = 6  # Gauss points in a cell: few cells then reach a usual tol, and the matrices stay well-conditioned
_HIGH_DEGREE = 8  # for the one pass of a fit, from this tol down
_TIGHT_TOL = 1e-6
_STEPPERS = ("radau", "rk4", "sesav1", "sesav2")


@dataclass(frozen=True)
class FiniteDifferences(ClassicalSolver):
    """Spline collocation on a box. With no options it chooses its order, grid and steps by itself.

    points: the least number of nodes along each axis of the first grid.
    order: keeps the stencils at this even order, and refines by halving every cell.
    stepper: "radau" adapts its steps. "rk4", and "sesav1" and "sesav2" for gradient flows, take equal ones.
    step: the longest of those steps to begin with.
    memory_gb: the most memory to plan for; by default half of what is available.
    """

    name: ClassVar[str] = "fd"
    description: ClassVar[str] = "finite-difference"
    kinds: ClassVar[frozenset[ProblemKind]] = frozenset({ProblemKind.EVENTS, ProblemKind.DELAY})
    points: int | None = None
    order: int | None = None
    stepper: str = "radau"
    step: float | None = None
    memory_gb: float | None = None

    def __post_init__(self) -> None:
        """Refuses options that are out of range, or that contradict each other."""
        if self.points is not None and not (isinstance(self.points, int) and self.points >= 8):
            raise ProblemError(f"points must be a whole number from 8 up, not {self.points!r}.")
        if self.order not in (None, 2, 4, 6, 8, 10, 12):
            raise ProblemError(f"order must be an even number from 2 to 12, not {self.order!r}.")
        if self.stepper not in _STEPPERS:
            raise ProblemError(f"stepper must be one of {', '.join(_STEPPERS)}, not {self.stepper!r}.")
        if self.step is not None and self.stepper == "radau":
            raise ProblemError("the radau stepper chooses its own steps. Leave out step, or choose another stepper.")
        for name, value in (("step", self.step), ("memory_gb", self.memory_gb)):
            if value is not None and not (isinstance(value, int | float) and 0 < value < float("inf")):
                raise ProblemError(f"{name} must be a positive number, not {value!r}.")

    @property
    def adaptive(self) -> bool:
        """Whether a pass refines its own mesh, which a fixed order rules out."""
        return self.order is None

    def preference(self, statement: Statement) -> float:
        """How strongly `auto` should favour this method: 1, the value that the others rank themselves against."""
        return 1.0

    def objection(self, statement: Statement) -> str | None:
        """Why the grid or the chosen stepper cannot take this problem, or None if they can."""
        if self.stepper != "radau" and (statement.events or statement.delays):
            return (
                f"the equal steps of {self.stepper} cannot follow events or delays, as those of the default stepper do"
            )
        try:
            plan = make_plan(statement)
            kernel_error(statement)
            if self.stepper == "rk4":
                solved_for_rates(plan)
            elif self.stepper != "radau":
                gradient_flow(statement)
                if plan.march is None:
                    raise NotAGradientFlow("it does not start from an initial state")
        except Unsupported as reason:
            return str(reason)
        except NotAGradientFlow as reason:
            return f"{self.stepper} needs a gradient flow, but {reason}"
        return None

    def discretise(self, statement: Statement, tol: float, varying: tuple[str, ...] = ()) -> SplineCollocation:
        """The equations on a first, coarse mesh. `varying` names the parameters that will take other values.

        In a steady problem, `with_dead_zones` makes a fractional power of a field zero where that field is negative.
        """
        plan = make_plan(statement, varying) if varying else make_plan(statement)
        if plan.march is None:
            plan = with_dead_zones(with_matched_tractions(plan))
        degree = self.order - 1 if self.order else _first_degree(plan)
        return SplineCollocation(plan, first_mesh(plan, degree, tol, self.points, self.order))

    def discretise_again(
        self, earlier: Discretisation, statement: Statement, tol: float, varying: tuple[str, ...]
    ) -> SplineCollocation:
        """Like `discretise`, but with the `earlier` one's plan, since only the parameters' values differ."""
        assert isinstance(earlier, SplineCollocation)
        plan = earlier.at_values(statement).plan
        degree = _HIGH_DEGREE if tol <= _TIGHT_TOL and len(plan.grid) < 3 else _FIRST_DEGREE
        return SplineCollocation(plan, first_mesh(plan, degree, tol, self.points, None))

    def pass_solver(self) -> FixedSteps | None:
        """What takes equal steps, if the user has chosen such a stepper."""
        return None if self.stepper == "radau" else FixedSteps(self.stepper, self.step)


def _first_degree(plan: GridPlan) -> int:
    """A march with integrals resolves its start to twelve digits. A low degree would need thousands of nodes."""
    has_integrals = any(nonlocal_terms(relation.residual) for relation in plan.statement.relations)
    return DEEP_DEGREE if plan.march and len(plan.grid) == 1 and has_integrals else _FIRST_DEGREE
