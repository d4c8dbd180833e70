"""The right-hand side y' = f(t, y, p), for problems with no constraint to solve for: ODEs, and periodic boxes.

A `Point` is not a place: it holds the time, the parameters, and a batch of states with their time derivatives. A row
group with an `axis` is a constraint, which joins cells or closes an end.
"""

from collections.abc import Sequence

import numpy as np

from pdsl.compiler.explicit_form import solved_for_rates
from pdsl.compiler.grid.axis_mesh import GAUSS
from pdsl.compiler.grid.blocks import Block
from pdsl.compiler.grid.forms import Form
from pdsl.compiler.grid.system import GridEquations
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.point import Point
from pdsl.kernel.evaluator import Array
from pdsl.numerics import arrays

_POWER_ITERATIONS = 24  # enough for the radius to a few percent, as a limit on steps needs
_AVERAGED = 8  # the last of those, over which the growth is averaged, since a complex pair makes it oscillate
_DIFFERENCE = 1e-7  # the relative step of a finite difference: about the square root of the rounding error


class Rates:
    """The equations on a mesh as an explicit first-order system, for Runge-Kutta steps.

    Call it with the state and its lower derivatives, each as (batch, unknowns), for the derivative of each.
    """

    def __init__(self, system: GridEquations) -> None:
        """Raises Unsupported unless the equations can be solved for their rates, and no row is a constraint."""
        expressions = list(solved_for_rates(system.plan).values())
        if any(group.axis for group in system.layout.groups):
            raise Unsupported("explicit steps need a smooth periodic problem, since boundary stencils are stiff")
        form = Form(system.plan, expressions, dict.fromkeys(system.plan.grid, GAUSS))
        self._block = Block(form, system.mesh, system.columns)

    def __call__(self, point: Point) -> Sequence[Array]:
        """The time derivative of each of the point's states: the next state, and for the last the right-hand side."""
        state = point.states[0]
        shape = (len(state), *self._block.shape)
        parts = [arrays.broadcast(value, shape, state).reshape(len(state), -1) for value in self._block.values(point)]
        return [*point.states[1:], parts[0] if len(parts) == 1 else arrays.join(parts, 1)]

    def spectral_radius(self, point: Point) -> float:
        """The spectral radius of the right-hand side's Jacobian, which limits explicit steps.

        It is found by power iteration on finite differences, and is zero if that breaks down.
        """
        state = np.array(point.states)
        base = np.array(self(point))
        direction = np.random.default_rng(0).standard_normal(state.shape)
        size = _DIFFERENCE * (np.abs(state).max() or 1.0)
        growths = []
        for _ in range(_POWER_ITERATIONS):
            direction = (np.array(self(point._replace(states=list(state + size * direction)))) - base) / size
            growths.append(np.abs(direction).max())
            if not 0 < growths[-1] < np.inf:
                return 0.0
            direction /= growths[-1]
        return float(np.exp(np.mean(np.log(growths[-_AVERAGED:]))))
