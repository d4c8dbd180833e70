"""Points of a statement's places, at which the checks look for a fault.

A point can prove a fault, but finding none proves nothing. What well-spread points miss, `enclosures.py` seeks.

A place is where an equation or a condition holds: some `fixed` coordinates and perhaps a `surface`, narrowed by a
`where` that is 1 or 0. An edge is where a `where` changes. A `Point` maps the names of coordinates and parameters to
numbers. The box is the product of the coordinates' intervals. A region is an inequality that cuts the domain out of
its bounding box. A part is a named subdomain, such as one material. Each has a level: a level-set function that is
positive inside. An `Indicator` is 1 in a named volume of a mesh, and -1 elsewhere. `search` uses interval arithmetic
to find an `example` of a point where all given expressions are positive, or to prove that the set of them
`is_empty`.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import compress

import numpy as np
from numpy.typing import NDArray
from sympy import Expr, default_sort_key

from pdsl.language.coefficients import in_some_state
from pdsl.language.enclosures import rounding, search
from pdsl.language.mesh_points import FacetPoints, volume_columns
from pdsl.language.numeric import Evaluator, Point, evaluator
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Floor, If, Indicator, jet_variables
from pdsl.numerics.point_sets import kronecker_points

_FEW = 6  # points of a place at all of which the same conditions hold
_MANY = 48  # points of a place that is divided
_AROUND_A_SURFACE = 200  # points of the box, of which some should fall into any hole of a hundredth of its volume
_PAIRS = 4  # places at which an edge is approached from both its sides
_FEWEST_HALVINGS = 6
_MOST_HALVINGS = 20  # toward the edge of a `where`, which find a gap of a millionth
_SURFACE_HALVINGS = 42  # which put a point far closer to a surface than `NEARNESS`
_FURTHEST = 0.1  # of the box, which still counts as near a face
_CLEAR = 1e4  # times the rounding of a coordinate: points this far apart are most unlikely to lie on an edge


@lru_cache(maxsize=64)
def _spread(dimensions: int, count: int) -> list[list[float]]:
    """Points of the unit cube, as plain numbers."""
    return kronecker_points(count, dimensions).tolist()


def box_points(statement: Statement, fixed: Mapping[str, float], count: int) -> list[Point]:
    """Points of the box with some coordinates fixed. Each also holds the parameters."""
    free = {name: interval for name, interval in statement.domain.items() if name not in fixed}
    points: list[Point] = []
    for fractions in _spread(len(free), count if free else 1):
        place = {name: lower + (upper - lower) * at for (name, (lower, upper)), at in zip(free.items(), fractions)}
        points.append({**statement.parameters, **fixed, **place})
    return _with_volumes(statement, points)


def _positions(statement: Statement, points: list[Point]) -> NDArray[np.float64]:
    """The points' coordinates in space, as (points, coordinates)."""
    return np.array([[point[name] for name in statement.space] for point in points])


def _with_volumes(statement: Statement, points: list[Point]) -> list[Point]:
    """The points, each with the value of every `Indicator` of the mesh, if there is one."""
    if statement.mesh is None or not points:
        return points
    volumes = volume_columns(statement, _positions(statement, points))
    return [{**point, **{key: column[row] for key, column in volumes.items()}} for row, point in enumerate(points)]


def inside(statement: Statement, points: list[Point], ignoring: str | None = None) -> list[Point]:
    """The points that the regions keep, or that lie in the mesh.

    `ignoring` names a region that is not tested, as for points on its own boundary.
    """
    if statement.mesh is not None and points:
        return list(compress(points, statement.mesh.contains(_positions(statement, points))))
    for name, level in statement.regions.items():
        if name != ignoring:
            value = evaluator(level, statement.tables)
            points = [point for point in points if value(point) > 0]
    return points


def domain_points(statement: Statement, fixed: Mapping[str, float], count: int) -> list[Point]:
    """Returns up to `count` well-spread points of the domain, with some coordinates fixed."""
    if not statement.regions and statement.mesh is None:
        return box_points(statement, fixed, count)
    points = inside(statement, box_points(statement, fixed, max(_MANY, 2 * count)))[:count]
    return points or examples(statement, fixed, None, [])


def examples(statement: Statement, given: Point, surface: str | None, levels: Sequence[Expr]) -> list[Point]:
    """A point of a place, however small, at which the levels are positive. There is none if none was found."""
    wanted = [*levels, *(level for name, level in statement.regions.items() if name != surface)]
    if surface is None:
        example = search(statement, wanted, given).example
        found = _with_volumes(statement, [example] if example else [])
        return found if statement.mesh is None else inside(statement, found)
    level = statement.level(surface)
    if level is None:
        facets = FacetPoints(statement, surface, given)
        return facets.some(facets.where(levels), _MANY)
    found = [point for side in (level, -level) if (point := search(statement, [*wanted, side], given).example)]
    return _on_surface(statement, surface, _with_volumes(statement, found), 1)


def straddling(points: list[Point], side: Evaluator, count: int, halvings: int) -> list[tuple[Point, Point]]:
    """Pairs of close points, found by halving, between which `side` falls from its highest value.

    `count` pairs are sought among the `points`, each by so many `halvings`. There are none if `side` is constant.
    """
    sides = [side(point) for point in points]
    high = max((value for value in sides if not math.isnan(value)), default=math.nan)
    starts = [point for point, value in zip(points, sides) if value == high]
    ends = [point for point, value in zip(points, sides) if value < high]
    pairs = []
    for index in range(count if ends else 0):
        start = starts[index % len(starts)]
        end = ends[index % len(ends)]
        for _ in range(halvings):
            middle = {name: (value + end[name]) / 2 for name, value in start.items()}
            if side(middle) == high:
                start = middle
            else:
                end = middle
        pairs.append((start, end))
    return pairs


def _edge_halvings(statement: Statement) -> int:
    """How often to halve toward an edge: less far from the origin, where rounding would put a point right on it."""
    room = min(statement.length(name) / rounding(statement, name) for name in statement.domain)
    return min(_MOST_HALVINGS, max(int(math.log2(room / _CLEAR)), _FEWEST_HALVINGS))


def _on_surface(statement: Statement, surface: str, points: list[Point], count: int) -> list[Point]:
    """Points of the boundary of a region or a part, between given ones on its two sides."""
    expression = statement.level(surface)
    assert expression is not None
    if expression.has(Indicator):  # it has no normal that an expression could give
        return []
    level = evaluator(expression, statement.tables)
    pairs = straddling(points, lambda point: level(point) > 0, count, _SURFACE_HALVINGS)
    return inside(statement, [kept for kept, _ in pairs], ignoring=surface)


def place_points(
    statement: Statement, fixed: Mapping[str, float], surface: str | None, narrowed: list[Expr]
) -> list[Point]:
    """Points of a place. More are taken if it is narrowed by `where`, and then on both sides of each edge too.

    `narrowed` lists the `where`s. A surface with no level is one of a mesh, whose facets give the points.
    """
    narrowed = [where for where in narrowed if where != 1]
    count = _MANY if narrowed else _FEW
    if surface and statement.level(surface) is None:
        return examples(statement, fixed, surface, [])
    if surface:
        points = _on_surface(statement, surface, box_points(statement, fixed, _AROUND_A_SURFACE), count)
        return points or examples(statement, fixed, surface, [])
    points = domain_points(statement, fixed, count)
    halvings = _edge_halvings(statement)
    edges = [
        pair for where in narrowed for pair in straddling(points, evaluator(where, statement.tables), _PAIRS, halvings)
    ]
    return points + inside(statement, [point for pair in edges for point in pair])


def holding_points(statement: Statement, relation: Relation) -> list[Point]:
    """Points at which a relation holds."""
    holds = in_some_state(statement, relation.where)
    points = place_points(statement, relation.fixed, relation.surface, [relation.where])
    if not any(map(holds, points)):
        points = examples(statement, relation.fixed, relation.surface, [relation.where])
    return list(filter(holds, points))


def switches(statement: Statement, expression: Expr) -> Iterator[tuple[Expr, Point, Point]]:
    """Places in the domain where an expression changes branch: the level there, and a point on either side."""
    nodes = sorted(
        (node for node in expression.atoms(If, Floor) if not jet_variables(node.args[0])), key=default_sort_key
    )
    points = domain_points(statement, {}, _MANY) if nodes else []
    for side in dict.fromkeys(If(node.args[0], 1, 0) if isinstance(node, If) else node for node in nodes):
        if {atom.name for atom in side.free_symbols} <= {*statement.domain, *statement.parameters}:
            value = evaluator(side, statement.tables)
            seen = set(map(value, points))
            rare = []
            if len(seen) == 1 and math.isfinite(usual := seen.pop()):
                rare = examples(statement, {}, None, [(side - usual) ** 2])
            for a, b in straddling(points + rare, value, _PAIRS, _SURFACE_HALVINGS):
                if inside(statement, [a]):
                    yield side.args[0], a, b


def near(statement: Statement, point: Point, coordinate: str, fraction: float) -> Point:
    """A point of a face, moved a little way into the box, and at least by more than rounding."""
    inward = 1 if point[coordinate] == statement.domain[coordinate][0] else -1
    distance = max(fraction * statement.length(coordinate), rounding(statement, coordinate))
    return {**point, coordinate: point[coordinate] + inward * distance}


def approach(statement: Statement, point: Point, coordinate: str, far: float, close: float) -> tuple[Point, Point]:
    """Two points near a face, at these fractions of the box. Rounding leaves the first 10,000 times as far off."""
    far = min(max(far, _CLEAR * rounding(statement, coordinate) / statement.length(coordinate)), _FURTHEST)
    return near(statement, point, coordinate, far), near(statement, point, coordinate, close)
