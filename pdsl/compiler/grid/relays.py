"""Jumps that one value of the solution sets off, as in dry friction or a thermostat.

Each becomes a narrow ramp. As that narrows, the solution tends to Filippov's, which may stick to the switch.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from sympy import Expr, Float

from pdsl.compiler.discontinuities.breaks import depends_on_a_field, is_jump, switches
from pdsl.compiler.enclosure.subterms import subterms
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.grid.ends import End
from pdsl.compiler.grid.plan import FieldPlan, GridPlan
from pdsl.compiler.scales import field_scales, localised
from pdsl.fields.base import Field
from pdsl.kernel.evaluator import Kernel
from pdsl.language.calculus import dependence, moved
from pdsl.language.statement import Statement
from pdsl.language.symbols import Floor, If, jet_variables, partial, symbol

_NARROWEST = 1e-12
_SAMPLES = 257


def with_ramps(plan: GridPlan, share: float, fields: Mapping[str, Field] | None) -> GridPlan:
    """A ramp is that share of its level's likely range, or of the range that `fields` show if that is less."""
    if not plan.march:
        return plan
    heights: dict[Expr, Expr] = {}

    def ramped(residual: Expr, place: Mapping[str, float]) -> Expr:
        levels = _relays(plan, residual, place)
        for level in levels.values():
            heights[level] = level / (max(share, _NARROWEST) * _range(plan, level, fields))
        return _ramped(residual, {term: heights[level] for term, level in levels.items()})

    def softened(field: FieldPlan) -> FieldPlan:
        ends = {
            axis: [End(ramped(e.residual, {} if e.place is None else {axis: e.place}), e.place) for e in own]
            for axis, own in field.ends.items()
        }
        return replace(field, residual=ramped(field.residual, {}), ends=ends)

    changed = {name: softened(field) for name, field in plan.fields.items()}
    return replace(plan, fields=changed, ramps=tuple(heights.values())) if heights else plan


def _ramped(node: Expr, heights: Mapping[Expr, Expr]) -> Expr:
    if not heights or not node.has(*heights):
        return node
    if node not in heights:
        return node.func(*(_ramped(part, heights) for part in node.args))
    height, (above, below) = heights[node], (_ramped(part, heights) for part in node.args[1:])
    return If(height - 1, above, If(height, below + height * (above - below), below))


def _relays(plan: GridPlan, residual: Expr, place: Mapping[str, float]) -> dict[Expr, Expr]:
    """Each jump with its level, if that is one number that moves continuously: no highest rate, no algebraic field."""
    assert plan.march
    statement, found = plan.lowered, {}
    for switch in switches(statement, residual):
        if isinstance(switch.term, If) and depends_on_a_field(switch):
            level = moved(switch.term.args[0], place, statement.fields)
            steady = all(len(jet.derivative) < plan.march.orders[jet.field] for jet in jet_variables(level))
            uniform = not dependence(level, plan.grid, statement.fields)
            if steady and uniform and not level.has(Floor) and _acts(statement, switch.term, residual):
                found[switch.term] = level
    return found


def _acts(statement: Statement, term: Expr, residual: Expr) -> bool:
    """Whether it is a jump, and may be in use where it jumps. The sign(q) outside a dead zone around zero is not."""
    if not is_jump(statement, term):
        return False
    values = {symbol(name): Float(value) for name, value in statement.parameters.items()}
    level = term.args[0].xreplace(values)
    uses = [part.use.xreplace(values) for part in subterms(residual) if part.term == term]
    if (
        not uses
        or not (read := jet_variables(level))
        or not (slope := partial(level, read[0].symbol)).is_number
        or not slope
    ):
        return True
    there = {read[0].symbol: (read[0].symbol - level / slope).expand()}
    return level.has(If) or any(use.xreplace(there) != 0 for use in uses)


def _range(plan: GridPlan, level: Expr, fields: Mapping[str, Field] | None) -> float:
    assert plan.march
    statement, name, read = plan.lowered, plan.march.coordinate, jet_variables(level)
    times = np.linspace(plan.march.start, plan.march.end, _SAMPLES)
    scales, waves = field_scales(statement), np.random.default_rng(0).uniform(-1, 1, (len(read), _SAMPLES))
    states = [
        scales[jet.field].offset * (not jet.derivative)
        + scales[jet.field].size * wave / statement.length(name) ** len(jet.derivative)
        for jet, wave in zip(read, waves)
    ]
    likely = Kernel(statement, [localised(level)], [symbol(name), *(jet.symbol for jet in read)])(times, *states)[0]
    seen = evaluate(statement, level, fields, {name: times}) if fields else likely
    finite = [values[np.isfinite(values)] for values in (likely, seen)]
    return min((float(np.ptp(values) + 1e-3 * np.abs(values).max()) for values in finite if values.any()), default=1.0)
