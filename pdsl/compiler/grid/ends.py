"""The rows that close each axis: which condition serves which field, and what stands in where none is needed.

No condition is needed where a transport flows out, nor at a singular end, where the leading coefficient vanishes beside
the others, as on the axis of a cylinder. There a regularity condition stands in: the last cell loses its top degree.

A row is one discrete equation. A field of order n along an axis needs n rows at the ends of that axis, each given by an
`End`. `orders` has, by coordinate and then by field, that order and the equation that has it. A face is a side of the
domain's box, and a condition's `where` is 1 on the part of its face that it covers. The march is the stepping along one
coordinate, usually time. A jet variable is a field or one of its derivatives, taken as a plain symbol. `If(level, a,
b)` is a where its level is positive, and b elsewhere.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import pieces
from pdsl.compiler.enclosure.zeros import TooManyCrossings, crossings
from pdsl.compiler.frozen_coefficients import frozen
from pdsl.compiler.march import March
from pdsl.compiler.orders import Order, Unsupported, highest_orders
from pdsl.kernel.evaluator import Kernel
from pdsl.language.characteristics import VANISHING, flows_in, growth_toward, transport_speed
from pdsl.language.enclosures import search
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import If, JetVariable, jet_variables, partial, symbol
from pdsl.numerics.assignment import assign_sparse
from pdsl.numerics.point_sets import kronecker_points

HIGHEST = 64
"""A derivative of this order less j stands for the j-th highest one that a cell can represent."""

# What it costs to give a field a condition that does not mention it, and one at the other end than it would like.
_OTHER_FIELD = 1.0
_OTHER_END = 0.4  # so that even two of these are better than one of those


@dataclass(frozen=True)
class End:
    """`residual = 0` at one place of an axis. The place is None where the jet variables carry their own."""

    residual: Expr
    place: float | None


Patchwork = list[Relation]  # conditions on one face that cover different parts of it, and so fill one row together
Ends = dict[tuple[str, str], list[End]]  # by field and coordinate


def with_room_for_inflows(
    statement: Statement, orders: Mapping[str, Mapping[str, Order]], march: March | None
) -> dict[str, dict[str, Order]]:
    """The orders, with 2 in place of 1 for a transport that enters through both ends of an axis.

    That makes room for both of its conditions, as slight diffusion would.
    """

    def widened(found: Order, field: str, name: str) -> Order:
        """The field's order along the coordinate `name`, raised from 1 to 2 if it flows in through both ends."""
        if found.order != 1 or name in statement.periodic:
            return found
        inflows = _inflow_ends(statement, found.equation, field, name, march) or []
        return replace(found, order=2) if len(inflows) == 2 else found

    return {name: {field: widened(o, field, name) for field, o in own.items()} for name, own in orders.items()}


def close_axes(
    statement: Statement,
    conditions: Sequence[Relation],
    orders: Mapping[str, Mapping[str, Order]],
    march: March | None,
) -> tuple[Ends, list[Relation]]:
    """The ends of every field and axis, and the conditions that are left over.

    Conditions are assigned to the needed rows at least cost. A row that gets none gets a regularity condition.
    """
    needs = [
        (field, name, side % 2)
        for name, by_field in orders.items()
        if name not in statement.periodic
        for field, found in by_field.items()
        for side in range(found.order)
    ]
    inflows = {
        (field, name): _inflow_ends(statement, orders[name][field].equation, field, name, march)
        for field, name, _ in needs
        if orders[name][field].order == 1
    }
    patchworks = _patchworks(statement, conditions)
    columns: dict[str, list[int]] = {}
    for column, (field, _, _) in enumerate(needs):
        columns.setdefault(field, []).append(column)

    def costs_of(patchwork: Patchwork, on_any_field: bool) -> dict[int, float]:
        """The cost of each needed row that the conditions can fill: of their own fields, or of any."""
        involved = {jet.field for condition in patchwork for jet in jet_variables(condition.residual)}
        costs = {}
        for column in range(len(needs)) if on_any_field else sorted(c for f in involved for c in columns.get(f, ())):
            field, name, side = needs[column]
            differing_axes = (set(statement.fields[field]) ^ set(patchwork[0].free)) & set(orders)
            if differing_axes == {name} and any(name in statement.fields[other] for other in involved):
                wanted = inflows.get((field, name)) or [statement.domain[name][side]]
                is_elsewhere = patchwork[0].fixed.get(name) not in wanted
                costs[column] = _OTHER_FIELD * (field not in involved) + _OTHER_END * is_elsewhere
        return costs

    # Most conditions fill a row of their own field at no cost, which spares a large system all the other pairs.
    own = [{column: cost for column, cost in costs_of(part, False).items() if not cost} for part in patchworks]
    if len(pairs := assign_sparse(own)) < len(patchworks):
        pairs = assign_sparse([costs_of(patchwork, True) for patchwork in patchworks])
    ends: Ends = {(field, name): [] for field, name, _ in needs}
    for row, column in pairs:
        field, name, _ = needs[column]
        equation = orders[name][field].equation
        ends[field, name].append(_as_one_end(statement, patchworks[row], field, name, equation, march))
    for (field, name), found in ends.items():
        while len(found) < orders[name][field].order:
            found.append(_regularity(statement, orders[name][field], field, name, found, march))
    used = {row for row, _ in pairs}
    unused = [patchwork for row, patchwork in enumerate(patchworks) if row not in used]
    return ends, [condition for patchwork in unused for condition in patchwork]


def _patchworks(statement: Statement, conditions: Sequence[Relation]) -> list[Patchwork]:
    """Groups the conditions. Each joins a group on its face that it does not overlap, of its own field if it can."""
    patchworks: list[Patchwork] = []
    for condition in conditions:
        fields = {jet.field for jet in jet_variables(condition.residual)}
        fitting = [
            patchwork
            for patchwork in (patchworks if condition.where != 1 else [])
            if (patchwork[0].fixed, patchwork[0].free) == (condition.fixed, condition.free)
            and not _holds_somewhere(statement, _covered(patchwork) * condition.where, condition.fixed)
        ]
        fitting.sort(key=lambda group: fields.isdisjoint(jet.field for jet in jet_variables(group[0].residual)))
        if fitting:
            fitting[0].append(condition)
        else:
            patchworks.append([condition])
    return [group for group in patchworks if _holds_somewhere(statement, _covered(group), group[0].fixed)]


def _covered(patchwork: Patchwork) -> Expr:
    """Positive where any of the conditions holds, and otherwise zero."""
    return sympy.Add(*(condition.where for condition in patchwork))


def _holds_somewhere(statement: Statement, level: Expr, fixed: Mapping[str, float]) -> bool:
    """Whether bisection finds a part of a face, however small, on which the level is positive. An edge is no part."""
    if level.is_Number:
        return bool(level > 0)
    on_the_face = level.xreplace({symbol(name): sympy.Float(value) for name, value in fixed.items()})
    return search(statement, [on_the_face], {}).example is not None


def _as_one_end(
    statement: Statement, patchwork: Patchwork, field: str, name: str, equation: Relation, march: March | None
) -> End:
    """The `End` that joins a patchwork's conditions into one residual for the whole face.

    A part that no condition covers gets the regularity condition. Raises Unsupported if it needs a true one.
    """
    first = patchwork[0]
    residual = first.residual
    gap = If(_covered(patchwork), 0, 1)
    if _holds_somewhere(statement, gap, first.fixed):
        is_needed = highest_orders(equation, [name]).get(field, 0) > 1
        if not is_needed and name in first.fixed and (speed := _speed(equation, field, name, march)) is not None:
            is_needed = flows_in(statement, gap * speed, name, first.fixed[name])
        if is_needed:
            raise Unsupported(f"{first.origin.cite()} leaves a part of its face without a condition")
        residual = If(first.where, residual, JetVariable(field, (name,) * HIGHEST).symbol)
    for condition in patchwork[1:]:
        residual = If(condition.where, condition.residual, residual)
    return End(residual, first.fixed.get(name))


def _coefficient(equation: Relation, field: str, derivative: tuple[str, ...]) -> Expr:
    """The coefficient of that derivative of the field in the equation."""
    return partial(equation.residual, JetVariable(field, derivative).symbol)


def _speed(equation: Relation, field: str, name: str, march: March | None) -> Expr | None:
    """The characteristic speed of a first-order transport, as the march proceeds. None if only a solution can tell."""
    if march is None or (rate := _coefficient(equation, field, (march.coordinate,))) == 0:
        return None
    speed = transport_speed(_coefficient(equation, field, (name,)), rate, march.end - march.start)
    return None if jet_variables(speed) else speed


def _inflow_ends(
    statement: Statement, equation: Relation, field: str, name: str, march: March | None
) -> list[float] | None:
    """The ends through which a first-order transport enters anywhere or at any time. None if its speed is not known."""
    if (speed := _speed(equation, field, name, march)) is None:
        return None
    return [end for end in statement.domain[name] if flows_in(statement, speed, name, end)]


def _stagnation_point(statement: Statement, speed: Expr, name: str) -> float:
    """Where a flow that enters through neither end parts: a zero of its speed, along one line across the box.

    If the speed keeps its sign, it vanishes at the end that the flow comes from.
    """
    shares = kronecker_points(1, len(statement.domain))[0]
    line = {
        symbol(other): sympy.Float(lower + (upper - lower) * share)
        for (other, (lower, upper)), share in zip(statement.domain.items(), shares)
        if other != name
    }
    speed = frozen(speed).xreplace(line)
    ends = np.array(statement.domain[name])
    with suppress(TooManyCrossings):
        if len(zeros := crossings(statement, speed, name, pieces(ends), np.zeros(1))):
            return float(zeros[0])
    with np.errstate(all="ignore"):
        (at_ends,) = Kernel(statement, [speed], [symbol(name)])(ends)
    return float(ends[np.argmin(np.abs(at_ends))])


def _regularity(
    statement: Statement, found: Order, field: str, name: str, ends: Sequence[End], march: March | None
) -> End:
    """The `End` that stands in for a missing condition, given the `ends` that the field has along this axis.

    It sets a cell's highest derivative to zero, which picks the solution that is smooth there. The cell is at a
    singular end, or where a flow parts. Raises Unsupported if there is no such place.

    `found` has the field's order along the coordinate `name`, and its equation.
    """
    taken = {place: sum(end.place == place for end in ends) for place in statement.domain[name]}
    is_transport = highest_orders(found.equation, [name]).get(field) == 1
    inflows = _inflow_ends(statement, found.equation, field, name, march) if is_transport else None
    if inflows == []:
        parting = _stagnation_point(statement, _coefficient(found.equation, field, (name,)), name)
        return End(JetVariable(field, (name,) * HIGHEST).symbol, parting)
    if inflows and found.order > 1:
        unserved = min(taken, key=taken.__getitem__)
        raise Unsupported(f"{field} flows in through {name} = {unserved:g} at times, and has no condition there")
    for place in sorted(taken, key=taken.__getitem__):
        if _is_singular(statement, found, field, name, place):
            earlier = sum(end.place == place and _is_regularity(end) for end in ends)
            return End(JetVariable(field, (name,) * (HIGHEST - earlier)).symbol, place)
    raise Unsupported(f"{field} is of order {found.order} in {name}, but has {len(ends)} conditions along {name}")


def _is_regularity(end: End) -> bool:
    """Whether the end holds a regularity condition, and not one of the user's."""
    # No true derivative comes near half of HIGHEST.
    return end.residual.is_Symbol and len(jet_variables(end.residual)[0].derivative) > HIGHEST // 2


def _is_singular(statement: Statement, found: Order, field: str, name: str, place: float) -> bool:
    """Whether the face at `place` is a singular end of the field's equation.

    It is if, all over it, the leading coefficient provably vanishes, by itself or relative to another coefficient.

    `found` has the field's order along the coordinate `name`, and its equation. `frozen` puts arbitrary numbers in
    place of the fields, and `growth_toward` measures how a coefficient behaves toward the face. `search` looks by
    interval bisection for a part of the face where the leading coefficient keeps up with all the others.
    """
    residual = found.equation.residual

    def growth(coefficient: Expr) -> Expr:
        return growth_toward(statement, frozen(coefficient), name, place)

    leading = growth(_coefficient(found.equation, field, (name,) * found.order))
    rivals = {sympy.S.One, *(growth(partial(residual, jet.symbol)) for jet in jet_variables(residual))} - {leading}
    keeps_up = [leading**2 - (VANISHING * rival) ** 2 for rival in sorted(rivals, key=sympy.default_sort_key)]
    return search(statement, keeps_up, {}).is_negligible
