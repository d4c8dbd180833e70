"""The stabilised exponential SAV schemes, which lower a gradient flow's modified energy at any size of step.

SAV is the scalar auxiliary variable of Shen, Xu and Yang (J. Comput. Phys. 353, 2018). These schemes follow Meng, Cheng
and Liu (arXiv 2307.13934), for u_t = A u + f(u) with a self-adjoint A and a stabiliser kappa that bounds |f'|.

With g = exp(s - E1(u)), where E1 is the potential's part of the energy and the scalar s follows it:

    (u1 - u0)/h = A u1 + g f(u0) - kappa g (u1 - u0)        s1 = s0 - g (f(u0), u1 - u0)

The second-order scheme takes such a step of h/2 to (w, q), and with m = (u0 + u1)/2 and g = g(w, q):

    (u1 - u0)/h = A m + g f(w) - kappa g (m - w)            s1 = s0 - g (f(w) - kappa (m - w), u1 - u0)

Here h is the step, and (a, b) is the integral of a b over the domain. `flow` holds the parts of the equation as
expressions: `linear` is A u, `force` is f, and `quadratic` and `potential` are their energy densities. States are (1,
unknowns). A `Point` holds a state and its rate, and a `Block` evaluates an expression at the Gauss points.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from sympy import Expr

from pdsl.compiler.gradient_flow import GradientFlow, gradient_flow, reach_of
from pdsl.compiler.grid.axis_mesh import GAUSS
from pdsl.compiler.grid.blocks import Block
from pdsl.compiler.grid.forms import Form
from pdsl.compiler.grid.plan import GridPlan, make_plan
from pdsl.compiler.grid.system import GridEquations
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import JetVariable
from pdsl.solvers.base import Stalled
from pdsl.solvers.collocation.discretisation import SplineCollocation
from pdsl.solvers.collocation.linear_solvers import GridSolver
from pdsl.solvers.discretisation.level import Level

_NOW = np.zeros(1)  # a gradient flow does not depend on the time
_INSTANT = 1e-12  # of the march: a step this short only puts the edges of cells on their conditions
_MOST_CORRECTIONS = 40  # of a linear solve. Each halves the last, so these gain twelve digits.
_CONVERGED = 1e-14  # of the state's size: a correction that is lost in its rounding
_STAGNANT = 1e-9  # and one that will do if it no longer halves, as in an ill-conditioned system


@lru_cache(maxsize=4)
def _linear_part(statement: Statement) -> tuple[GradientFlow, GridPlan]:
    """The statement's parts as a gradient flow, and the plan of u_t = A u alone, with the same conditions.

    A plan says which rows a grid has, and is all that is needed to discretise that equation on any mesh.
    """
    flow = gradient_flow(statement)
    equation = replace(statement.equations[0], residual=JetVariable(flow.field, (TIME,)).symbol - flow.linear)
    return flow, make_plan(replace(statement, equations=(equation,)))


class Sesav:
    """The scheme of first or second `order`, with its present `state` u and its `auxiliary` variable s."""

    def __init__(self, level: Level, system: GridEquations, start: Sequence[Floats], order: int) -> None:
        """Sets up the solver for A, the quadrature and the stabiliser, and starts from u = `start[0]` and s = E1.

        `reach_of` gives two bounds over the values that u can reach from there. Its `slope` is the largest |f'|. That
        is kappa, the weight of the damping term that keeps the explicit force stable. Its `unit_density` is an energy
        per volume, in proportion to the potential's range. The integral of that, `unit`, makes the exponent of g
        dimensionless.
        """
        statement = level.plan.statement
        self.flow, plan = _linear_part(statement)
        self.order = order
        self.system = SplineCollocation(plan, system.mesh)
        self.solver = GridSolver(replace(level, plan=plan))
        self.solver.hold(self.system.linearise(Point([start[0], start[0]], _NOW)))
        self.rows = self.system.rows[0]  # those of the equation, without the conditions
        self.inner = self.system.partners[self.rows]  # the unknowns at the Gauss points
        self._force = self._block(self.flow.force)
        self._potential = self._block(self.flow.potential)
        volumes = np.ones(())  # the quadrature weights of the Gauss points
        for name in plan.grid:
            volumes = np.multiply.outer(volumes, system.mesh.axis(name, 0).quadrature)
        # `flow.measure` is the volume element: 1, r or r² in Cartesian, cylindrical or spherical coordinates.
        self.volumes = volumes.ravel() * self._at(self._block(self.flow.measure), start[0])
        reach = reach_of(statement, self.flow, start[0][0, self.inner])
        self.kappa = reach.slope
        self.unit = reach.unit_density * self.volumes.sum()
        instant = _INSTANT * statement.length(TIME)
        self.state = start[0] + self._implicit(start[0], 1 / instant, 0.0)
        self.auxiliary = self._bulk(self.state)
        # `record` measures the quadratic energy from this first state.
        self._first = self.state[0, self.inner]
        self._first_linear = self._linear(self.state)
        self._first_quadratic = float(self.volumes @ self._at(self._block(self.flow.quadratic), self.state))

    def _block(self, expression: Expr) -> Block:
        """What evaluates the expression at the Gauss points."""
        form = Form(self.system.plan, [expression], dict.fromkeys(self.system.plan.grid, GAUSS))
        return Block(form, self.system.mesh, self.system.columns)

    def _at(self, block: Block, state: Floats) -> Floats:
        """The block's values in this state, as a flat array."""
        return np.broadcast_to(block.values(Point([state], _NOW))[0], (1, *block.shape)).ravel()

    def _bulk(self, state: Floats) -> float:
        """E1: the integral of the potential."""
        return float(self.volumes @ self._at(self._potential, state))

    def _linear(self, state: Floats) -> Floats:
        """A u at the Gauss points."""
        return -self.system.residual(Point([state, 0 * state], _NOW))[0, self.rows]

    def _implicit(self, state: Floats, shift: float, source: Floats | float) -> Floats:
        """The change d for which shift d = A (state + d) + source, and the conditions hold.

        It is found by iterative refinement, since the linear solver may be approximate.
        """
        size = np.abs(state).max() or 1.0
        solve = self.solver.factor(np.array([shift]), np.array([size]))
        change = 0 * state
        before = np.inf
        for _ in range(_MOST_CORRECTIONS):
            residual = self.system.residual(Point([state + change, shift * change], _NOW))
            residual[0, self.rows] -= source
            correction = solve(residual)
            change = change - correction
            last = np.abs(correction).max()
            if not last > _CONVERGED * size or (last > before / 2 and last < _STAGNANT * size):
                return change
            if last > before / 2:
                break
            before = last
        if not self.solver.escalate():
            raise Stalled("The linear part of a step could not be solved. Use the default stepper.")
        return self._implicit(state, shift, source)

    def _first_order(self, step: float) -> tuple[Floats, float]:
        """The state and the auxiliary variable after one step of the first-order scheme."""
        force = self._at(self._force, self.state)
        g = self._g(self.state, self.auxiliary)
        change = self._implicit(self.state, 1 / step + self.kappa * g, g * force)
        return self.state + change, self.auxiliary - g * float(self.volumes @ (force * change[0, self.inner]))

    def _g(self, state: Floats, auxiliary: float) -> float:
        """exp(s - E1(u)), with the energies in the problem's own unit. It is 1 while s follows E1 exactly."""
        return float(np.exp((auxiliary - self._bulk(state)) / self.unit))

    def advance(self, time: float, step: float) -> Floats:
        """Takes one step, and returns the new state."""
        if self.order == 1:
            self.state, self.auxiliary = self._first_order(step)
            return self.state
        middle, auxiliary = self._first_order(step / 2)
        g = self._g(middle, auxiliary)
        force = self._at(self._force, middle) - self.kappa * (self.state - middle)[0, self.inner]
        half = self._implicit(self.state, 2 / step + self.kappa * g, g * force)
        moved = half[0, self.inner]
        self.auxiliary -= 2 * g * float(self.volumes @ ((force - self.kappa * moved) * moved))
        self.state = self.state + 2 * half
        return self.state

    def record(self) -> dict[str, float]:
        """The energy, and the modified energy, in which s stands for E1."""
        # The quadratic part changes by the trapezoidal rule on A u from the first state. For a self-adjoint A that is
        # exact, and it counts the boundary's share of the energy too.
        moved = self.state[0, self.inner] - self._first
        quadratic = (
            self._first_quadratic - float(self.volumes @ ((self._linear(self.state) + self._first_linear) * moved)) / 2
        )
        return {"energy": quadratic + self._bulk(self.state), "modified_energy": quadratic + self.auxiliary}
