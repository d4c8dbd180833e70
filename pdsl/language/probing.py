"""Learns about a statement from its values at fixed, well-spread points."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache

from sympy import Expr, default_sort_key

from pdsl.language.numeric import Evaluator, Point, evaluator
from pdsl.language.statement import Relation, Statement, Table
from pdsl.language.symbols import Floor, If, Slot, partial, slots


@lru_cache(maxsize=64)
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
    return inside(statement, box_points(statement, fixed, max(48, 2 * count)))[:count]


def straddling(points: list[Point], side: Evaluator, count: int, halvings: int) -> list[tuple[Point, Point]]:
    """Pairs of close points, found by bisection, between which `side` falls from its highest value."""
    sides = [side(point) for point in points]
    high = max((value for value in sides if not math.isnan(value)), default=math.nan)
    starts, ends = [p for p, v in zip(points, sides) if v == high], [p for p, v in zip(points, sides) if v < high]
    pairs = []
    for index in range(count if ends else 0):
        a, b = starts[index % len(starts)], ends[index % len(ends)]
        for _ in range(halvings):
            middle = {name: (value + b[name]) / 2 for name, value in a.items()}
            a, b = (middle, b) if side(middle) == high else (a, middle)
        pairs.append((a, b))
    return pairs


def surface_points(statement: Statement, region: str, count: int, fixed: Mapping[str, float]) -> list[Point]:
    level = evaluator(statement.regions[region], statement.tables)
    pairs = straddling(box_points(statement, fixed, 200), lambda point: level(point) > 0, count, 30)
    return inside(statement, [kept for kept, _ in pairs], ignoring=region)


def place_points(
    statement: Statement, fixed: Mapping[str, float], surface: str | None, narrowed: list[Expr]
) -> list[Point]:
    """Points of a place. More are taken if it is narrowed by `where`, and then on both sides of each edge too."""
    narrowed = [where for where in narrowed if where != 1]
    count = 48 if narrowed else 6
    if surface:
        return surface_points(statement, surface, count, fixed)
    points = domain_points(statement, fixed, count)
    edges = [pair for where in narrowed for pair in straddling(points, evaluator(where, statement.tables), 4, 20)]
    return points + inside(statement, [point for pair in edges for point in pair])


def switches(statement: Statement, expression: Expr) -> Iterator[tuple[Expr, Point, Point]]:
    """Places in the domain where an expression changes branch: the level there, and a point on either side."""
    nodes = sorted((node for node in expression.atoms(If, Floor) if not slots(node.args[0])), key=default_sort_key)
    points = domain_points(statement, {}, 64) if nodes else []
    for side in dict.fromkeys(If(node.args[0], 1, 0) if isinstance(node, If) else node for node in nodes):
        if {atom.name for atom in side.free_symbols} <= {*statement.domain, *statement.parameters}:
            for a, b in straddling(points, evaluator(side, statement.tables), 3, 42):
                if inside(statement, [a]):
                    yield side.args[0], a, b


def _held(table: Table) -> Table:
    points, values = (-1e300, *table.points, 1e300), (table.values[0], *table.values, table.values[-1])
    return replace(table, points=points, values=values)


def in_some_state(statement: Statement, expression: Expr) -> Evaluator:
    """The expression as a function of a point, with every slot at a value that is in no way special."""
    function = evaluator(expression, [_held(table) for table in statement.tables])
    names = [slot.symbol.name for slot in slots(expression)]
    values = {name: 0.3 + sum(map(ord, name)) * 0.618034 % 0.4 for name in names}
    return (lambda point: function({**values, **point})) if values else function


def coefficient(statement: Statement, relation: Relation, slot: Slot) -> Evaluator:
    return in_some_state(statement, factor_of(relation, slot))


@lru_cache(maxsize=1024)
def _partial(residual: Expr, slot: Slot) -> Expr:
    return partial(residual, slot.symbol)


def factor_of(relation: Relation, slot: Slot) -> Expr:
    """The derivative of the residual by a slot outside its integrals."""
    return _partial(relation.residual, slot)


def near(statement: Statement, point: Point, coordinate: str, fraction: float = 1e-8) -> Point:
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
            face = box_points(statement, {coordinate: end}, 3)
            # Taken at two distances, so that a strong but bounded drift is not mistaken for 1/r.
            points = [near(statement, point, coordinate, fraction) for point in face for fraction in (1e-6, 1e-10)]
            strengths = [drift(p) * (p[coordinate] - end) / (diffusion(p) or math.nan) for p in points]
            if all(0.999 < far < 2 * close < 4 * far for far, close in zip(strengths[::2], strengths[1::2])):
                return True
    return False
