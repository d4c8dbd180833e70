"""The rows that close each axis: which condition serves which field, and what stands in where none is needed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from sympy import Expr

from pdsl.compiler.grid.march import March
from pdsl.compiler.grid.orders import Order, Unsupported, assign, highest_orders
from pdsl.compiler.probes import probe, scattered
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import If, Slot, partial, slots

HIGHEST = 64
"""A derivative of this order less j stands for the j-th highest one that a cell can represent."""


@dataclass(frozen=True)
class End:
    """`residual = 0` at one place of an axis. The place is None where the slots carry their own."""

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
        involved = {slot.field for condition in lane for slot in slots(condition.residual)}
        for column, (field, name, side) in enumerate(needs):
            if set(statement.fields[field]) & set(orders) ^ set(lane[0].free) & set(orders) == {name}:
                wanted = inflow.get((field, name)) or [statement.domain[name][side]]
                if any(name in statement.fields[other] for other in involved):
                    costs[row, column] = (field not in involved) + 0.4 * (lane[0].fixed.get(name) not in wanted)
    pairs = assign(costs)
    ends: Ends = {(field, name): [] for field, name, _ in needs}
    for row, column in pairs:
        field, name, _ = needs[column]
        ends[field, name].append(_merge(statement, lanes[row], field, name, orders[name][field].equation))
    for (field, name), found in ends.items():
        while len(found) < orders[name][field].order:
            found.append(_regularity(statement, orders[name][field], field, name, found, inflow.get((field, name))))
    used = {row for row, _ in pairs}
    return ends, [condition for row, lane in enumerate(lanes) if row not in used for condition in lane]


def _lanes(statement: Statement, conditions: Sequence[Relation]) -> list[Lane]:
    lanes: list[Lane] = []
    for condition in conditions:
        fields = {slot.field for slot in slots(condition.residual)}
        fitting = [
            lane
            for lane in (lanes if condition.where != 1 else [])
            if (lane[0].fixed, lane[0].free) == (condition.fixed, condition.free)
            and np.mean(_covered(statement, lane) & _covered(statement, [condition])) < 0.01
        ]
        fitting.sort(key=lambda lane: fields.isdisjoint(slot.field for slot in slots(lane[0].residual)))
        if fitting:
            fitting[0].append(condition)
        else:
            lanes.append([condition])
    return [lane for lane in lanes if lane[0].where == 1 or _covered(statement, lane).any()]


def _covered(statement: Statement, lane: Lane) -> np.ndarray:
    return np.max(probe(statement, [condition.where for condition in lane], lane[0].fixed), axis=0) > 0


def _merge(statement: Statement, lane: Lane, field: str, name: str, equation: Relation) -> End:
    residual = lane[0].residual
    if lane[0].where != 1 and np.mean(_covered(statement, lane)) < 0.99:
        if highest_orders(equation, [name]).get(field, 0) > 1:
            raise Unsupported(f"{lane[0].origin.cite()} leaves a part of its face without a condition")
        residual = If(lane[0].where, residual, Slot(field, (name,) * HIGHEST).symbol)
    for condition in lane[1:]:
        residual = If(condition.where, condition.residual, residual)
    return End(residual, lane[0].fixed.get(name))


def _coefficient(equation: Relation, field: str, derivative: tuple[str, ...]) -> Expr:
    return partial(equation.residual, Slot(field, derivative).symbol)


def _inflow(statement: Statement, equation: Relation, field: str, name: str, march: March | None) -> list[float] | None:
    """The ends through which a first-order transport may enter, or None if the equation does not tell."""
    if march is None or (rate := _coefficient(equation, field, (march.coordinate,))) == 0:
        return None
    speed = _coefficient(equation, field, (name,)) / rate * (march.end - march.start)
    if slots(speed):
        return None
    typical = np.nanmax(np.abs(probe(statement, [speed], {})[0]))
    ends = zip(statement.domain[name], (1, -1))
    return [end for end, inward in ends if (inward * probe(statement, [speed], {name: end})[0] > 1e-12 * typical).any()]


def _regularity(
    statement: Statement, found: Order, field: str, name: str, ends: Sequence[End], inflow: Sequence[float] | None
) -> End:
    """Where no condition is needed, lowering the last cell's degree picks the solution that is smooth there."""
    taken = {place: sum(end.place == place for end in ends) for place in statement.domain[name]}
    if inflow == []:  # the flow parts where it stands still
        speeds = np.abs(probe(statement, [_coefficient(found.equation, field, (name,))], {})[0])
        return End(Slot(field, (name,) * HIGHEST).symbol, float(scattered(statement)[name][np.argmin(speeds)]))
    for place in sorted(taken, key=taken.__getitem__):
        if _is_singular(statement, found, field, name, place):
            earlier = sum(end.place == place and end.residual.is_Symbol and _is_closure(end) for end in ends)
            return End(Slot(field, (name,) * (HIGHEST - earlier)).symbol, place)
    raise Unsupported(f"{field} is of order {found.order} in {name}, but has {len(ends)} conditions along {name}")


def _is_closure(end: End) -> bool:
    return len(slots(end.residual)[0].derivative) > HIGHEST // 2


def _is_singular(statement: Statement, found: Order, field: str, name: str, place: float) -> bool:
    """Whether the leading coefficient vanishes there, beside the other terms."""
    leading = _coefficient(found.equation, field, (name,) * found.order)
    others = [partial(found.equation.residual, slot.symbol) for slot in slots(found.equation.residual)]
    inward = sum(statement.domain[name]) - 2 * place
    near, nearer = (np.abs(probe(statement, [leading, *others], {name: place + inward * d})) for d in (1e-6, 1e-10))
    with np.errstate(all="ignore"):
        growth = nearer / near
        return not np.any(growth[0] > 0.05 * np.fmax(np.fmax.reduce(growth[1:]), 1))
