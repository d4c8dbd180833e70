"""Jumps in an ODE that its own solution sets off, as in dry friction or a thermostat.

Each becomes a narrow ramp. As that narrows, the solution tends to Filippov's, which may stick to the switch.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from sympy import Expr

from pdsl.compiler.breaks import depends_on_a_field, is_jump, switches
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.grid.plan import Plan
from pdsl.compiler.kernel import Kernel
from pdsl.compiler.scales import field_scales
from pdsl.fields.base import Field
from pdsl.language.symbols import If, nonlocal_terms, slots, symbol

_NARROWEST = 1e-12
_SAMPLES = 257


def with_ramps(plan: Plan, share: float, fields: Mapping[str, Field] | None) -> Plan:
    """A ramp is that share of its level's likely range, or of the range that `fields` show if that is less."""
    jumps = _relays(plan)
    if not jumps:
        return plan
    levels = dict.fromkeys(term.args[0] for term in jumps)
    heights = {level: level / (max(share, _NARROWEST) * _range(plan, level, fields)) for level in levels}

    def ramped(node: Expr) -> Expr:
        if not node.has(*jumps):
            return node
        if node not in jumps:
            return node.func(*map(ramped, node.args))
        height, (above, below) = heights[node.args[0]], map(ramped, node.args[1:])
        return If(height - 1, above, If(height, below + height * (above - below), below))

    softened = {name: replace(field, residual=ramped(field.residual)) for name, field in plan.fields.items()}
    return replace(plan, fields=softened, ramps=tuple(heights.values()))


def _relays(plan: Plan) -> list[Expr]:
    """Only those whose level moves continuously, as it holds no highest derivative and no algebraic field."""
    if plan.grid or not plan.march:
        return []
    return [
        switch.term
        for field in plan.fields.values()
        for switch in switches(plan.statement, field.residual)
        if isinstance(switch.term, If) and depends_on_a_field(switch) and not nonlocal_terms(switch.level)
        if all(len(slot.derivative) < plan.march.orders[slot.field] for slot in slots(switch.level))
        if is_jump(plan.statement, switch.term)
    ]


def _range(plan: Plan, level: Expr, fields: Mapping[str, Field] | None) -> float:
    assert plan.march
    statement, name, read = plan.statement, plan.march.coordinate, slots(level)
    times = np.linspace(plan.march.start, plan.march.end, _SAMPLES)
    scales, waves = field_scales(statement), np.random.default_rng(0).uniform(-1, 1, (len(read), _SAMPLES))
    states = [
        scales[slot.field].offset * (not slot.derivative)
        + scales[slot.field].size * wave / statement.length(name) ** len(slot.derivative)
        for slot, wave in zip(read, waves)
    ]
    likely = Kernel(statement, [level], [symbol(name), *(slot.symbol for slot in read)])(times, *states)[0]
    seen = evaluate(statement, level, fields, {name: times}) if fields else likely
    finite = [values[np.isfinite(values)] for values in (likely, seen)]
    return min((float(np.ptp(values) + 1e-3 * np.abs(values).max()) for values in finite if values.any()), default=1.0)
