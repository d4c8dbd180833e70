"""Regularises the jumps that one value of the solution sets off, as in dry friction or a thermostat.

Each such relay becomes a narrow linear ramp in its level, the expression whose sign it switches on. As the ramp
narrows, the solution tends to Filippov's, which may stick to the switch (Filippov, Differential Equations with
Discontinuous Righthand Sides, Kluwer, 1988).

`If(level, a, b)` is a where its level is positive, and b elsewhere. A height is a level over its ramp's width. The
march is the stepping along one coordinate, usually time. A jet variable is a field or one of its derivatives, taken as
a plain symbol. A pass is one whole solve, of a sequence at ever tighter tolerances.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from sympy import Expr, Float

from pdsl.compiler.discontinuities.breaks import depends_on_a_field, is_jump, switches
from pdsl.compiler.enclosure.subterms import subterms
from pdsl.compiler.enclosure.zeros import value_range
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.frozen_coefficients import localised
from pdsl.compiler.grid.ends import End
from pdsl.compiler.grid.plan import FieldPlan, GridPlan
from pdsl.compiler.plan import Plan
from pdsl.compiler.scales import field_scales
from pdsl.fields.base import Field
from pdsl.language.calculus import dependence, moved
from pdsl.language.statement import Statement
from pdsl.language.symbols import Floor, If, jet_variables, partial, symbol

_NARROWEST = 1e-12  # of a level's range: a ramp must span many rounding errors for steps to follow it
_SAMPLES = 257  # of a level in an earlier pass, for its range
_LEAST_RANGE = 1e-3  # of a level's magnitude, so that one which hardly varies still gets a ramp of some width


def with_ramps(plan: GridPlan, share: float, fields: Mapping[str, Field] | None) -> GridPlan:
    """The plan with a ramp in place of each relay, or the plan itself if it has none.

    A ramp is that `share` of its level's likely range, or of the range that the earlier `fields` show if that is less.
    """
    if not plan.march:
        return plan
    heights: dict[Expr, Expr] = {}  # each level in units of its ramp's width, so that the ramp spans 0 to 1

    def ramped(residual: Expr, place: Mapping[str, float]) -> Expr:
        """The residual, which holds at `place`, with ramps for its relays. It adds their heights to `heights`."""
        levels = relays_in(plan, residual, place)
        for level in levels.values():
            heights[level] = level / (max(share, _NARROWEST) * level_range(plan, level, fields))
        return _ramped(residual, {term: heights[level] for term, level in levels.items()})

    def softened(field: FieldPlan) -> FieldPlan:
        """The field's plan with ramps in its equation and in its boundary conditions."""
        ends = {
            axis: [End(ramped(e.residual, {} if e.place is None else {axis: e.place}), e.place) for e in own]
            for axis, own in field.ends.items()
        }
        return replace(field, residual=ramped(field.residual, {}), ends=ends)

    changed = {name: softened(field) for name, field in plan.fields.items()}
    return replace(plan, fields=changed, ramps=tuple(heights.values())) if heights else plan


def _ramped(node: Expr, heights: Mapping[Expr, Expr]) -> Expr:
    """The expression with each `If` of `heights` made linear between its branches, for heights from 0 to 1."""
    if not heights or not node.has(*heights):
        return node
    if node not in heights:
        return node.func(*(_ramped(part, heights) for part in node.args))
    height = heights[node]
    above, below = (_ramped(part, heights) for part in node.args[1:])
    return If(height - 1, above, If(height, below + height * (above - below), below))


def relays_in(plan: Plan, residual: Expr, place: Mapping[str, float]) -> dict[Expr, Expr]:
    """The relays in a residual that holds at `place`, each with its level.

    A relay is a jump whose level is one number that moves continuously: it reads no highest rate and no algebraic
    field.
    """
    assert plan.march
    statement = plan.lowered
    found = {}
    for switch in switches(statement, residual):
        if isinstance(switch.term, If) and depends_on_a_field(switch):
            level = moved(switch.term.args[0], place, statement.fields)
            continuous = all(len(jet.derivative) < plan.march.orders[jet.field] for jet in jet_variables(level))
            uniform = not dependence(level, plan.grid, statement.fields)
            if continuous and uniform and not level.has(Floor) and _acts(statement, switch.term, residual):
                found[switch.term] = level
    return found


def _acts(statement: Statement, term: Expr, residual: Expr) -> bool:
    """Whether an `If` is a jump that the residual may use at the place where it jumps.

    A sign(q) that is only used outside a dead zone around q = 0 is not.
    """
    if not is_jump(statement, term):
        return False
    values = {symbol(name): Float(value) for name, value in statement.parameters.items()}
    level = term.args[0].xreplace(values)
    uses = [part.use.xreplace(values) for part in subterms(residual) if part.term == term]
    read = jet_variables(level)
    if not uses or not read:
        return True
    unknown = read[0].symbol
    slope = partial(level, unknown)
    if not slope.is_number or not slope:  # the level cannot be solved for its zero
        return True
    at_the_switch = {unknown: (unknown - level / slope).expand()}
    return level.has(If) or any(use.xreplace(at_the_switch) != 0 for use in uses)


def level_range(plan: Plan, level: Expr, fields: Mapping[str, Field] | None) -> float:
    """How much a level varies along the march: over all states within the fields' scales, or in `fields` if less.

    What the samples of `fields` miss only makes the ramp narrower than it need be, which is the cautious side.
    """
    assert plan.march
    statement = plan.lowered
    name = plan.march.coordinate
    box = {symbol(name): statement.domain[name]}
    for jet in jet_variables(level):
        scale = field_scales(statement)[jet.field]
        middle = 0.0 if jet.derivative else scale.offset
        size = scale.size / statement.length(name) ** len(jet.derivative)
        box[jet.symbol] = (middle - size, middle + size)
    samples = [np.array(value_range(statement, localised(level), box).met)]
    if fields:
        samples.append(evaluate(statement, level, fields, {name: np.linspace(*statement.domain[name], _SAMPLES)}))
    finite = [values[np.isfinite(values)] for values in samples]
    ranges = [float(np.ptp(values) + _LEAST_RANGE * np.abs(values).max()) for values in finite if values.any()]
    return min(ranges, default=1.0)  # any width serves for a level that is always zero
