"""Learns about a statement from its values at fixed, well-spread points."""

import math
from collections.abc import Mapping
from functools import cache

from sympy import Expr

from pdsl.language.numeric import Evaluator, Point, evaluator
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Slot, partial, slots

_NEAR = 1e-7  # of an interval's length


@cache
def _spread(dimensions: int, count: int) -> list[tuple[float, ...]]:
    """Points of the unit cube, from the additive recurrence of the generalised golden ratio."""
    ratio = 2.0
    for _ in range(30):
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    steps = [ratio ** -(axis + 1) for axis in range(dimensions)]
    return [tuple((0.5 + index * step) % 1 for step in steps) for index in range(1, count + 1)]


def box_points(statement: Statement, fixed: Mapping[str, float], count: int) -> list[Point]:
    """Points of the box with some coordinates fixed. Each also holds the parameters."""
    free = {name: interval for name, interval in statement.domain.items() if name not in fixed}
    return [
        {**statement.parameters, **fixed} | {name: a + (b - a) * u for (name, (a, b)), u in zip(free.items(), unit)}
        for unit in _spread(len(free), count if free else 1)
    ]


def inside(statement: Statement, points: list[Point], ignoring: str | None = None) -> list[Point]:
    """The points that the regions keep."""
    for name, level in statement.regions.items():
        if name != ignoring:
            value = evaluator(level, statement.tables)
            points = [point for point in points if value(point) > 0]
    return points


def domain_points(statement: Statement, fixed: Mapping[str, float], count: int) -> list[Point]:
    if not statement.regions:
        return box_points(statement, fixed, count)
    return inside(statement, box_points(statement, fixed, max(64, 2 * count)))[:count]


def surface_points(statement: Statement, region: str, count: int) -> list[Point]:
    """Points of a region's boundary, by bisection between points on its two sides."""
    level = evaluator(statement.regions[region], statement.tables)
    points = box_points(statement, {}, 256)
    kept, removed = [p for p in points if level(p) > 0], [p for p in points if level(p) < 0]
    found = []
    for index in range(count if kept and removed else 0):
        a, b = kept[index % len(kept)], removed[index % len(removed)]
        for _ in range(40):
            middle = {**a, **{name: (a[name] + b[name]) / 2 for name in statement.domain}}
            a, b = (middle, b) if level(middle) > 0 else (a, middle)
        found.append(a)
    return inside(statement, found, ignoring=region)


def in_some_state(statement: Statement, expression: Expr, state: float = 1.0) -> Evaluator:
    """The expression as a function of a point, with every slot at a value that is in no way special."""
    function = evaluator(expression, statement.tables)
    names = [slot.symbol.name for slot in slots(expression)]
    values = {name: state * (0.3 + sum(map(ord, name)) * 0.618034 % 0.4) for name in names}
    return lambda point: function({**values, **point})


def coefficient(statement: Statement, relation: Relation, slot: Slot) -> Evaluator:
    return in_some_state(statement, partial(relation.residual, slot.symbol))


def near(statement: Statement, point: Point, coordinate: str, fraction: float = _NEAR) -> Point:
    """A point of a face, moved a little way into the box."""
    lower, upper = statement.domain[coordinate]
    inward = 1 if point[coordinate] == lower else -1
    return {**point, coordinate: point[coordinate] + inward * fraction * (upper - lower)}


def is_axis(statement: Statement, field: str, coordinate: str, end: float) -> bool:
    """Whether the face is an axis: the field's equation there is like u_rr + m/r*u_r, with m at least 1."""
    if statement.system != "cartesian" and coordinate == "r" and end == 0:
        return True
    first, second = Slot(field, (coordinate,)), Slot(field, (coordinate,) * 2)
    for equation in statement.equations:
        if {first.symbol, second.symbol} <= equation.residual.free_symbols:
            drift, diffusion = (coefficient(statement, equation, slot) for slot in (first, second))
            points = [near(statement, point, coordinate) for point in box_points(statement, {coordinate: end}, 3)]
            strengths = [drift(p) * (p[coordinate] - end) / (diffusion(p) or math.nan) for p in points]
            if all(0.999 < strength < 1000 for strength in strengths):
                return True
    return False
