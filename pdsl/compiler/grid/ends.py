"""The rows that close each axis: which condition serves which field, and what stands in where none is needed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import pieces
from pdsl.compiler.enclosure.zeros import TooManyCrossings, bounds_over, coordinate_box, crossings
from pdsl.compiler.march import March
from pdsl.compiler.orders import Order, Unsupported, assign, highest_orders
from pdsl.compiler.probes import positive_somewhere, probe, scattered
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import If, JetVariable, jet_variables, nonlocal_terms, partial, symbol

HIGHEST = 64
"""A derivative of this order less j stands for the j-th highest one that a cell can represent."""
_ROUNDING = 1e-12  # of a coefficient's largest value: less is zero, as sin(pi) is


@dataclass(frozen=True)
class End:
    """`residual = 0` at one place of an axis. The place is None where the jet variables carry their own."""

    residual: Expr
    place: float | None


Lane = list[Relation]  # conditions at one place that cover different parts of it
Ends = dict[tuple[str, str], list[End]]  # by field and coordinate


def with_room_for_inflows(
    statement: Statement, orders: Mapping[str, Mapping[str, Order]], march: March | None
) -> dict[str, dict[str, Order]]:
    """Transport that enters through both ends of an axis gets a second order, as slight diffusion would give it."""

    def widened(found: Order, field: str, name: str) -> Order:
        closed = found.order == 1 and name not in statement.periodic
        both = closed and len(_inflow(statement, found.equation, field, name, march) or ()) > 1
        return replace(found, order=2) if both else found

    return {name: {field: widened(o, field, name) for field, o in own.items()} for name, own in orders.items()}


def close_axes(
    statement: Statement,
    conditions: Sequence[Relation],
    orders: Mapping[str, Mapping[str, Order]],
    march: March | None,
) -> tuple[Ends, list[Relation]]:
    """The ends of every field and axis, and the conditions that are left over."""
    needs = [
        (field, name, side % 2)
        for name, by_field in orders.items()
        if name not in statement.periodic
        for field, found in by_field.items()
        for side in range(found.order)
    ]
    inflow = {
        (field, name): _inflow(statement, orders[name][field].equation, field, name, march)
        for field, name, _ in needs
        if orders[name][field].order == 1
    }
    lanes = _lanes(statement, conditions)
    costs = np.full((len(lanes), len(needs)), np.inf)
    for row, lane in enumerate(lanes):
        involved = {jet.field for condition in lane for jet in jet_variables(condition.residual)}
        for column, (field, name, side) in enumerate(needs):
            if set(statement.fields[field]) & set(orders) ^ set(lane[0].free) & set(orders) == {name}:
                wanted = inflow.get((field, name)) or [statement.domain[name][side]]
                if any(name in statement.fields[other] for other in involved):
                    costs[row, column] = (field not in involved) + 0.4 * (lane[0].fixed.get(name) not in wanted)
    pairs = assign(costs)
    ends: Ends = {(field, name): [] for field, name, _ in needs}
    for row, column in pairs:
        field, name, _ = needs[column]
        ends[field, name].append(_merge(statement, lanes[row], field, name, orders[name][field].equation, march))
    for (field, name), found in ends.items():
        while len(found) < orders[name][field].order:
            found.append(_regularity(statement, orders[name][field], field, name, found, march))
    used = {row for row, _ in pairs}
    return ends, [condition for row, lane in enumerate(lanes) if row not in used for condition in lane]


def _lanes(statement: Statement, conditions: Sequence[Relation]) -> list[Lane]:
    lanes: list[Lane] = []
    for condition in conditions:
        fields = {jet.field for jet in jet_variables(condition.residual)}
        fitting = [
            lane
            for lane in (lanes if condition.where != 1 else [])
            if (lane[0].fixed, lane[0].free) == (condition.fixed, condition.free)
            and not positive_somewhere(statement, _covered(lane) * condition.where, condition.fixed)
        ]
        fitting.sort(key=lambda lane: fields.isdisjoint(jet.field for jet in jet_variables(lane[0].residual)))
        if fitting:
            fitting[0].append(condition)
        else:
            lanes.append([condition])
    return [lane for lane in lanes if positive_somewhere(statement, _covered(lane), lane[0].fixed)]


def _covered(lane: Lane) -> Expr:
    """Positive where any of the conditions holds, and otherwise zero."""
    return sympy.Add(*(condition.where for condition in lane))


def _merge(statement: Statement, lane: Lane, field: str, name: str, equation: Relation, march: March | None) -> End:
    residual, fixed = lane[0].residual, lane[0].fixed
    if positive_somewhere(statement, gap := If(_covered(lane), 0, 1), fixed):
        needed = highest_orders(equation, [name]).get(field, 0) > 1
        if not needed and name in fixed and (speed := _speed(equation, field, name, march)) is not None:
            needed = positive_somewhere(statement, gap * _entering(statement, speed, name, fixed[name]), fixed)
        if needed:
            raise Unsupported(f"{lane[0].origin.cite()} leaves a part of its face without a condition")
        residual = If(lane[0].where, residual, JetVariable(field, (name,) * HIGHEST).symbol)
    for condition in lane[1:]:
        residual = If(condition.where, condition.residual, residual)
    return End(residual, lane[0].fixed.get(name))


def _coefficient(equation: Relation, field: str, derivative: tuple[str, ...]) -> Expr:
    return partial(equation.residual, JetVariable(field, derivative).symbol)


def _speed(equation: Relation, field: str, name: str, march: March | None) -> Expr | None:
    """Of a first-order transport, along the march. None if the equation does not tell it."""
    if march is None or (rate := _coefficient(equation, field, (march.coordinate,))) == 0:
        return None
    speed = _coefficient(equation, field, (name,)) / rate * (march.end - march.start)
    return None if jet_variables(speed) else speed


def _rounding(statement: Statement, coefficient: Expr) -> float:
    return _ROUNDING * float(np.nan_to_num(np.abs(probe(statement, [coefficient], {})), posinf=0.0).max())


def _entering(statement: Statement, speed: Expr, name: str, end: float) -> Expr:
    """Positive where the transport enters through that end."""
    return (speed if end == statement.domain[name][0] else -speed) - _rounding(statement, speed)


def _inflow(statement: Statement, equation: Relation, field: str, name: str, march: March | None) -> list[float] | None:
    """The ends through which a first-order transport may enter, or None if the equation does not tell."""
    if (speed := _speed(equation, field, name, march)) is None:
        return None

    def enters(end: float) -> bool:
        entering = _entering(statement, speed, name, end)
        sampled = (probe(statement, [entering], {name: end}) > 0).any()
        return bool(sampled) or positive_somewhere(statement, entering, {name: end})

    return list(filter(enters, statement.domain[name]))


def _stagnation(statement: Statement, speed: Expr, name: str) -> float:
    """Where a flow that leaves through both ends parts: at a zero of its speed, or failing that where it is slowest."""
    if speed.free_symbols - set(map(symbol, statement.parameters)) == {symbol(name)} and not nonlocal_terms(speed):
        with suppress(TooManyCrossings):
            if len(zeros := crossings(statement, speed, name, pieces(np.array(statement.domain[name])), np.zeros(1))):
                return float(zeros[0])
    return float(scattered(statement)[name][np.argmin(np.abs(probe(statement, [speed], {})[0]))])


def _regularity(
    statement: Statement, found: Order, field: str, name: str, ends: Sequence[End], march: March | None
) -> End:
    """Where no condition is needed, lowering the last cell's degree picks the solution that is smooth there."""
    taken = {place: sum(end.place == place for end in ends) for place in statement.domain[name]}
    first_order = highest_orders(found.equation, [name]).get(field) == 1
    inflow = _inflow(statement, found.equation, field, name, march) if first_order else None
    if inflow == []:
        parting = _stagnation(statement, _coefficient(found.equation, field, (name,)), name)
        return End(JetVariable(field, (name,) * HIGHEST).symbol, parting)
    if inflow and found.order > 1:
        unserved = min(taken, key=taken.__getitem__)
        raise Unsupported(f"{field} flows in through {name} = {unserved:g} at times, and has no condition there")
    for place in sorted(taken, key=taken.__getitem__):
        if _is_singular(statement, found, field, name, place):
            earlier = sum(end.place == place and end.residual.is_Symbol and _is_closure(end) for end in ends)
            return End(JetVariable(field, (name,) * (HIGHEST - earlier)).symbol, place)
    raise Unsupported(f"{field} is of order {found.order} in {name}, but has {len(ends)} conditions along {name}")


def _is_closure(end: End) -> bool:
    return len(jet_variables(end.residual)[0].derivative) > HIGHEST // 2


def _is_singular(statement: Statement, found: Order, field: str, name: str, place: float) -> bool:
    """Whether the leading coefficient vanishes there, beside the other terms."""
    leading = _coefficient(found.equation, field, (name,) * found.order)
    others = [partial(found.equation.residual, jet.symbol) for jet in jet_variables(found.equation.residual)]
    face = coordinate_box(statement, {name: place})
    others_finite = all(bounds_over(statement, other, face).bounded for other in others)
    excess = If(leading, leading, -leading) - _rounding(statement, leading)
    if others_finite and positive_somewhere(statement, excess, {name: place}):
        return False
    # The rates at which the coefficients vanish or grow toward the end tell the rest.
    inward = sum(statement.domain[name]) - 2 * place
    near, nearer = (np.abs(probe(statement, [leading, *others], {name: place + inward * d})) for d in (1e-6, 1e-10))
    with np.errstate(all="ignore"):
        growth = nearer / near
        return not np.any(growth[0] > 0.05 * np.fmax(np.fmax.reduce(growth[1:]), 1))
