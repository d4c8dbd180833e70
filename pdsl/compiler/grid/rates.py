"""The right-hand side y' = f(t, y, p), for problems with no constraint to solve for: ODEs, and periodic boxes."""

from collections.abc import Sequence

from pdsl.compiler.explicit_form import solved_for_rates
from pdsl.compiler.grid.blocks import Block
from pdsl.compiler.grid.forms import Form
from pdsl.compiler.grid.mesh import GAUSS
from pdsl.compiler.grid.system import GridEquations
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.point import Point
from pdsl.kernel.evaluator import Array
from pdsl.numerics import arrays


class Rates:
    """Call it with the state and its lower derivatives, each as (batch, unknowns), for the derivative of each."""

    def __init__(self, system: GridEquations) -> None:
        expressions = list(solved_for_rates(system.plan).values())
        if any(group.axis for group in system.layout.groups):
            raise Unsupported("explicit steps need a smooth periodic problem, since boundary stencils are stiff")
        form = Form(system.plan, expressions, dict.fromkeys(system.plan.grid, GAUSS))
        self._block = Block(form, system.mesh, system.columns)

    def __call__(self, point: Point) -> Sequence[Array]:
        state = point.states[0]
        shape = (len(state), *self._block.shape)
        parts = [arrays.broadcast(value, shape, state).reshape(len(state), -1) for value in self._block.values(point)]
        return [*point.states[1:], parts[0] if len(parts) == 1 else arrays.join(parts, 1)]
