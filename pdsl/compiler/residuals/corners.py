"""Places at which a solution may be singular."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from sympy import Expr

from pdsl.compiler.enclosure.zeros import crossings
from pdsl.compiler.evaluation import evaluate, inside
from pdsl.compiler.lengthscales.grading import grading_of
from pdsl.compiler.residuals.sampling import Sampler
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import If, partial, symbol
from pdsl.numerics.bisection import Boxes

Places = Mapping[str, tuple[float, ...]]

_REACH = 0.15  # of the domain
_MOST_DIMENSIONS = 3  # beyond these, edges are too many, and hold too little of the domain
_MOST = 16  # of each kind that get singular terms; plain units must serve for any others
_ZOOMS = (8, 24)  # by 8 in a plane and by 2 in space, which both find a heart to about 1e-7 of the reach


@dataclass(frozen=True)
class Corner:
    """Two coordinates at fixed values, time first, or the start of time on a region's `surface`, or a face.

    `sides` is 1 or -1 where the corner looks to one side of a coordinate only, and 0 where it looks to both.
    A point of a region's outline has an `opening`: the angle that the domain fills there, about the direction `facing`.
    If the domain begins again behind it, as around a hole, `depth` is half the way there.
    The heart of a hole has an opening of 0, and if the hole is small, its `size` as a share of the domain.
    """

    place: tuple[tuple[str, float], ...]
    sides: tuple[int, ...]
    surface: str | None = None
    opening: float | None = None
    facing: float = 0.0
    size: float = 0.0
    depth: float = 0.0

    @property
    def is_face(self) -> bool:
        """A whole face may hold a thin layer."""
        return len(self.place) == 1 and self.surface is None

    def near(self, statement: Statement, points: Floats, edges: bool = False) -> NDArray[np.bool_]:
        """Which points' residual a singularity here would explain, or with `edges`, one smeared along its two faces."""
        if self.opening is not None or self.is_face:
            return np.ones(len(points), dtype=bool)
        close = []
        for (name, value), side in zip(self.place, self.sides):
            gap = (points[:, statement.coordinates.index(name)] - value) / statement.length(name)
            if name in statement.periodic:
                gap -= np.round(gap)
            close.append((np.abs(gap) < _REACH) & (side * gap >= 0))
        return np.any(close, 0) if edges else np.all(close, 0)

    def inside(self, statement: Statement) -> dict[str, float]:
        """Its place, moved a hair to the side that it looks to."""
        return {name: value + 1e-9 * s * statement.length(name) for (name, value), s in zip(self.place, self.sides)}


def corners(statement: Statement, kinks: Places, joints: Places, fresh: bool) -> list[Corner]:
    """Where faces meet each other, a joint or a kink in the conditions; at the start too, if its data are `fresh`."""
    if len(statement.space) > _MOST_DIMENSIONS:
        return []
    marks = {}
    for name in statement.space:
        lower, upper = statement.domain[name]
        ends = [(lower, 0)] if name in statement.periodic else [(lower, 1), (upper, -1)]
        if statement.regions:
            faces = {relation.fixed.get(name) for relation in statement.conditions}
            ends = [(place, side) for place, side in ends if place in faces or not side]
        inner = [(place, side) for place in joints.get(name, ()) for side in (1, -1)]
        inner += [(place, 0) for place in kinks[name] if place not in joints.get(name, ())]
        marks[name] = ends + inner[:_MOST]
    found = [
        Corner(((first, a), (second, b)), (s, r))
        for first, second in combinations(marks, 2)
        for (a, s), (b, r) in product(marks[first], marks[second])
        if (s or r) and not {first, second} & set(statement.periodic)
    ]
    found += [Corner(((name, place),), (side,)) for name in marks for place, side in marks[name] if side]
    if fresh and TIME in statement.domain:
        for time, onward in zip(statement.domain[TIME], (1, -1)):  # the equation's sign tells which is the start
            start = (TIME, time)
            found += [Corner((start, (name, place)), (onward, side)) for name in marks for place, side in marks[name]]
            found += [Corner((start,), (onward,), name) for name in statement.regions]
    return found


@lru_cache(maxsize=8)
def outline_points(statement: Statement) -> list[Corner]:
    """The hearts of small holes; and of plane regions, those of the other holes and the re-entrant corners."""
    small = _small_holes(statement)
    found = list(small)
    for name, level in statement.regions.items():
        plane = [other for other in statement.domain if level.has(symbol(other))]
        if len(plane) != 2 or not set(plane) <= set(statement.space) - set(statement.periodic):
            continue
        hearts = [Corner(tuple(zip(plane, at)), (0, 0), opening=0.0) for at in _hearts(statement, name, plane)]
        found += [heart for heart in hearts if not any(_lies_in(statement, heart, hole) for hole in small)][:_MOST]
        on_it = [relation for relation in statement.conditions if relation.surface == name]
        if on_it and level.has(If):
            found += _reentrant(statement, on_it[0], plane)[:_MOST]
    return found


def _small_holes(statement: Statement) -> list[Corner]:
    grading, found = grading_of(statement), []
    for middle, half in zip(grading.middles, grading.halves):
        small = half < grading.lengths / 4
        names = [name for name, is_small in zip(statement.domain, small) if is_small]
        if set(names) & set(statement.periodic):
            continue
        for level in statement.regions.values():
            there = dict(zip(statement.domain, middle))
            if evaluate(statement, level, {}, there) < 0:
                level = level.xreplace({symbol(name): there[name] for name in there if name not in names})
                heart = _lowest(statement, level, names, middle[small], 2 * half[small])
                size = float((2 * half / grading.lengths)[small].max())
                found.append(Corner(tuple(zip(names, heart.tolist())), (0,) * len(names), opening=0.0, size=size))
                break
    return found


def _lies_in(statement: Statement, heart: Corner, hole: Corner) -> bool:
    middle = dict(hole.place)
    return all(abs(at - middle.get(name, np.inf)) < hole.size * statement.length(name) for name, at in heart.place)


def _on_mesh(
    statement: Statement, level: Expr, names: list[str], centre: Floats, reach: Floats, count: int
) -> tuple[Floats, Floats]:
    mesh = np.stack(np.meshgrid(*np.linspace(centre - reach, centre + reach, count).T, indexing="ij"), -1)
    return mesh, evaluate(statement, level, {}, dict(zip(names, np.moveaxis(mesh, -1, 0))))


def _lowest(statement: Statement, level: Expr, names: list[str], start: Floats, reach: Floats) -> Floats:
    """Where the level is least within about that reach. Along a flat valley, it is the place nearest to the start."""
    count = 17 if len(names) == 2 else 5
    for zoom in range(_ZOOMS[len(names) > 2]):
        mesh, values = _on_mesh(statement, level, names, start, reach / ((count - 1) / 2) ** zoom, count)
        lowest = mesh[values == np.nanmin(values)]
        start = lowest[np.linalg.norm((lowest - start) / reach, axis=1).argmin()]
    return start


def _hearts(statement: Statement, region: str, plane: list[str]) -> list[list[float]]:
    """The local minima of the level that lie outside the region."""
    level, bounds = statement.regions[region], np.array([statement.domain[name] for name in plane])
    reach = 0.6 * np.ptp(bounds, axis=1)
    mesh, values = _on_mesh(statement, level, plane, bounds.mean(1), reach, 193)
    lowest = (values == ndimage.minimum_filter(values, 3, mode="constant", cval=-np.inf)) & (values < 0)
    labels, count = ndimage.label(lowest, np.ones((3, 3)))
    plateaus = [mesh[labels == label] for label in range(1, count + 1)]
    return [_lowest(statement, level, plane, flat[len(flat) // 2], reach / 96).tolist() for flat in plateaus]


def _reentrant(statement: Statement, relation: Relation, plane: list[str]) -> list[Corner]:
    """Found where the tangents at neighbouring points of the outline cross at a sharp angle."""
    from scipy.spatial import KDTree

    assert relation.surface
    points = Sampler(statement, relation).draw(8000, np.random.default_rng(0), spacing="random")[0]
    sizes = min(map(statement.length, plane)) / grading_of(statement).stretch(points).max(1, initial=1.0)
    points = points[:, [statement.coordinates.index(name) for name in plane]]
    if len(points) < 16:
        return []
    slopes = [partial(statement.regions[relation.surface], symbol(name)) for name in plane]
    normals = np.stack([evaluate(statement, slope, {}, dict(zip(plane, points.T))) for slope in slopes], 1)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    distances, neighbours = KDTree(points).query(points, 16)
    first, rank = np.nonzero(np.abs(np.einsum("pi,pki->pk", normals, normals[neighbours])) < 0.9)
    turn = np.linspace(0, 2 * np.pi, 3600, endpoint=False) + 1e-4
    seen, found = list[Floats](), []
    for index in np.argsort(distances[first, rank]):
        pair = [first[index], neighbours[first[index], rank[index]]]
        size = sizes[pair[0]]
        if any(np.linalg.norm(points[pair[0]] - tip) < 0.02 * size for tip in seen):
            continue
        tip = np.linalg.solve(normals[pair], (normals[pair] * points[pair]).sum(1))
        seen.append(tip)
        ring = dict(zip(plane, tip[:, None] + 1e-3 * size * np.stack([np.cos(turn), np.sin(turn)])))
        filled = inside(statement, {name: np.mean(ends) for name, ends in statement.domain.items()} | ring)
        if 0.55 < filled.mean() < 1:
            facing = float(np.angle(np.exp(1j * turn[filled]).sum()))
            corner = Corner(tuple(zip(plane, tip.tolist())), (0, 0), None, 2 * np.pi * filled.mean(), facing)
            found.append(replace(corner, depth=_depth_behind(statement, relation.surface, corner, 1e-3 * size)))
    return found


def _depth_behind(statement: Statement, region: str, corner: Corner, start: float) -> float:
    """Half the distance at which the ray behind a corner enters the region again, or 0 if it never does."""
    steps, along = (-np.cos(corner.facing), -np.sin(corner.facing)), symbol("ray#")
    ray = {symbol(name): place + step * along for (name, place), step in zip(corner.place, steps)}
    exits = [
        (statement.domain[name][int(step > 0)] - place) / step
        for (name, place), step in zip(corner.place, steps)
        if step
    ]
    if not start < min(exits):
        return 0.0
    level = statement.regions[region].xreplace(ray)
    entries = crossings(statement, level, along.name, Boxes.of([start], [min(exits)]), np.zeros(1))
    return float(entries[0]) / 2 if len(entries) else 0.0
