"""The right-hand side y' = f(t, y, p), for problems with no constraint to solve for: ODEs, and periodic boxes."""

from collections.abc import Sequence

import sympy
from sympy import Expr

from pdsl.compiler.grid.blocks import Block, Point
from pdsl.compiler.grid.forms import Form
from pdsl.compiler.grid.mesh import GAUSS
from pdsl.compiler.grid.orders import Unsupported
from pdsl.compiler.grid.plan import Plan
from pdsl.compiler.grid.system import System
from pdsl.compiler.kernel import Array
from pdsl.language.symbols import Slot, partial, slots
from pdsl.numerics import arrays


def solved_for_rates(plan: Plan) -> dict[str, Expr]:
    """Each field's highest derivative in time, in terms of the lower ones. Raises Unsupported without such a form."""
    march = plan.march
    if march is None or set(march.orders.values()) != {march.depth}:
        raise Unsupported("explicit steps need an initial-value problem whose fields are all of one order in time")
    if any(field.coordinates != plan.grid for field in plan.fields.values()):
        raise Unsupported("explicit steps need all fields to have the same coordinates")
    rates = {}
    for equation in plan.statement.equations:
        tops = [slot for slot in slots(equation.residual) if slot.order(march.coordinate) == march.depth]
        alone = len(tops) == 1 and tops[0] == Slot(tops[0].field, (march.coordinate,) * march.depth)
        if (
            not alone
            or tops[0].field in rates
            or (mass := partial(equation.residual, tops[0].symbol)).has(tops[0].symbol)
        ):
            raise Unsupported(f"{equation.origin.cite()} does not give one derivative in time explicitly")
        rates[tops[0].field] = -equation.residual.xreplace({tops[0].symbol: sympy.S.Zero}) / mass
    return {name: rates[name] for name in plan.fields}


class Rates:
    """Call it with the state and its lower derivatives, each as (batch, unknowns), for the derivative of each."""

    def __init__(self, system: System) -> None:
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
