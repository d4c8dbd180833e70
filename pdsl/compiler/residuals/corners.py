"""Places at which a solution may be singular: corners of the box, holes, and re-entrant corners of a region.

They only suggest terms that speed a network up. One that is missed costs time, and the check of the answer is the same.

A region's level is the function that is positive inside it, and its outline is its boundary in a plane. The heart of a
hole is the point in it where that level is least, and is where singular terms put their poles. A joint is a place where
the domain is cut between two networks, and a kink is one where the data switch. Units are the network's Gaussians. A
hair is a tiny step. The grading says where points are crowded toward small parts of the boundary.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import combinations, product

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from sympy import Expr

from pdsl.compiler.domain import domain_of
from pdsl.compiler.enclosure.zeros import crossings
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.lengthscales.grading import grading_of
from pdsl.compiler.residuals.sampling import Sampler
from pdsl.fields.base import Floats
from pdsl.language.statement import NEARNESS, TIME, Relation, Statement
from pdsl.language.symbols import If, partial, symbol
from pdsl.numerics.bisection import Boxes

Places = Mapping[str, tuple[float, ...]]

_REACH = 0.15  # of the domain: a residual this near to a corner may be its doing
_MOST_DIMENSIONS = 3  # beyond these, edges are too many, and hold too little of the domain
_MOST = 16  # of each kind that get singular terms; plain units must serve for any others
_MOST_HOLES = 64  # the same for holes, whose poles then take half of the units that a fit may have

# The search for the heart of a hole, where its region's level is least.
_SURVEY_POINTS = 193  # along each axis of a plane; a hole that they miss is a small one, which is found otherwise
_SURVEY_REACH = 0.6  # of the domain, from its middle, so that a notch's heart may lie a little outside
# Points along each axis and number of zooms, in a plane and in space. Both find a heart to about 1e-7 of the reach.
_ZOOM_IN_A_PLANE = (17, 8)
_ZOOM_IN_SPACE = (5, 24)

# The search for re-entrant corners. Lengths are shares of the local length scale.
_OUTLINE_POINTS = 8000  # so that each side of a corner has several within `_SAME_CORNER` of it
_NEIGHBOURS = 16
_SMOOTH_COSINE = 0.9  # between the normals of neighbours: a sharper turn is a corner
_SAME_CORNER = 0.02
_RING_RADIUS = 1e-3  # of the circle on which the opening is measured
_RING = np.linspace(0, 2 * np.pi, 3600, endpoint=False) + 1e-4  # angles, of which none lies along an axis
_LEAST_OPENING = 0.55  # of the full turn: a flatter corner is hardly singular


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
        """Whether it is a whole face, which may hold a thin layer."""
        return len(self.place) == 1 and self.surface is None

    @property
    def is_hole(self) -> bool:
        """Whether it is the heart of a hole, which lies outside the domain."""
        return self.opening == 0

    @property
    def in_time(self) -> bool:
        """Whether it lies at a moment of time, from which a front spreads."""
        return self.place[0][0] == TIME

    def near(self, statement: Statement, points: Floats, edges: bool = False) -> NDArray[np.bool_]:
        """Which points' residual a singularity here would explain, or with `edges`, one smeared along its two faces.

        `points` are (points, coordinates). For a whole face or a point of an outline, all of them count.
        """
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
        return {name: value + NEARNESS * s * statement.length(name) for (name, value), s in zip(self.place, self.sides)}


def corners(statement: Statement, kinks: Places, joints: Places, fresh: bool) -> list[Corner]:
    """Where faces meet each other, a joint or a kink in the conditions; at the start too, if its data are `fresh`.

    Whole faces are listed too, since they may hold layers. The data are `fresh` unless the start only continues an
    earlier window of time.
    """
    if len(statement.space) > _MOST_DIMENSIONS:
        return []
    marks = {}  # for each coordinate, the places along it, each with the side that it looks to
    for name in statement.space:
        lower, upper = statement.domain[name]
        ends = [(lower, 0)] if name in statement.periodic else [(lower, 1), (upper, -1)]
        if statement.regions or statement.mesh:  # only a face with a condition bounds the domain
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
        found += [heart for heart in hearts if not any(_lies_in(statement, heart, hole) for hole in small)]
        on_it = [relation for relation in statement.conditions if relation.surface == name]
        if on_it and level.has(If):
            found += _reentrant(statement, on_it[0], plane)[:_MOST]
    holes = [corner for corner in found if corner.is_hole and not corner.size]
    return [corner for corner in found if corner not in holes[_MOST_HOLES:]]


def _small_holes(statement: Statement) -> list[Corner]:
    """The heart of each hole that is small enough for points to be graded toward it."""
    grading = grading_of(statement)
    found = []
    for middle, half in zip(grading.middles, grading.halves):
        small = half < grading.lengths / 4  # along the other coordinates it fills the domain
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
    """Whether a heart that the survey found is that of a small hole."""
    middle = dict(hole.place)
    return all(abs(at - middle.get(name, np.inf)) < hole.size * statement.length(name) for name, at in heart.place)


def _on_mesh(
    statement: Statement, level: Expr, names: list[str], centre: Floats, reach: Floats, count: int
) -> tuple[Floats, Floats]:
    """A grid of `count` points along each named coordinate, within `reach` of the centre, and the level on it."""
    mesh = np.stack(np.meshgrid(*np.linspace(centre - reach, centre + reach, count).T, indexing="ij"), -1)
    return mesh, evaluate(statement, level, {}, dict(zip(names, np.moveaxis(mesh, -1, 0))))


def _lowest(statement: Statement, level: Expr, names: list[str], start: Floats, reach: Floats) -> Floats:
    """Where the level is least within about that reach. Along a flat valley, it is the place nearest to the start."""
    count, zooms = _ZOOM_IN_A_PLANE if len(names) == 2 else _ZOOM_IN_SPACE
    for zoom in range(zooms):
        mesh, values = _on_mesh(statement, level, names, start, reach / ((count - 1) / 2) ** zoom, count)
        lowest = mesh[values == np.nanmin(values)]
        start = lowest[np.linalg.norm((lowest - start) / reach, axis=1).argmin()]
    return start


def _hearts(statement: Statement, region: str, plane: list[str]) -> list[list[float]]:
    """The local minima of a region's level that lie outside it. A flat minimum gives one point."""
    level = statement.regions[region]
    bounds = np.array([statement.domain[name] for name in plane])
    reach = _SURVEY_REACH * np.ptp(bounds, axis=1)
    mesh, values = _on_mesh(statement, level, plane, bounds.mean(1), reach, _SURVEY_POINTS)
    lowest = (values == ndimage.minimum_filter(values, 3, mode="constant", cval=-np.inf)) & (values < 0)
    labels, count = ndimage.label(lowest, np.ones((3, 3)))
    plateaus = [mesh[labels == label] for label in range(1, count + 1)]
    spacing = reach / (_SURVEY_POINTS // 2)
    return [_lowest(statement, level, plane, flat[len(flat) // 2], spacing).tolist() for flat in plateaus]


def _reentrant(statement: Statement, relation: Relation, plane: list[str]) -> list[Corner]:
    """The re-entrant corners of a condition's surface: where the tangents of neighbouring points cross sharply."""
    from scipy.spatial import KDTree

    assert relation.surface
    points = Sampler(statement, relation).draw(_OUTLINE_POINTS, np.random.default_rng(0), spacing="random")[0]
    sizes = min(map(statement.length, plane)) / grading_of(statement).stretch(points).max(1, initial=1.0)
    points = points[:, [statement.coordinates.index(name) for name in plane]]
    if len(points) < _NEIGHBOURS:
        return []
    slopes = [partial(statement.regions[relation.surface], symbol(name)) for name in plane]
    normals = np.stack([evaluate(statement, slope, {}, dict(zip(plane, points.T))) for slope in slopes], 1)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    distances, neighbours = KDTree(points).query(points, _NEIGHBOURS)
    first, rank = np.nonzero(np.abs(np.einsum("pi,pki->pk", normals, normals[neighbours])) < _SMOOTH_COSINE)
    tips: list[Floats] = []
    found = []
    for index in np.argsort(distances[first, rank]):  # the closest pairs place a tip best
        pair = [first[index], neighbours[first[index], rank[index]]]
        size = sizes[pair[0]]
        if any(np.linalg.norm(points[pair[0]] - tip) < _SAME_CORNER * size for tip in tips):
            continue
        tips.append(np.linalg.solve(normals[pair], (normals[pair] * points[pair]).sum(1)))
        if corner := _opened(statement, plane, tips[-1], _RING_RADIUS * size):
            found.append(replace(corner, depth=_depth_behind(statement, relation.surface, corner, _RING_RADIUS * size)))
    return found


def _opened(statement: Statement, plane: list[str], tip: Floats, radius: float) -> Corner | None:
    """The corner at a tip, with the angle that the domain fills on a small ring about it. None unless re-entrant."""
    ring = dict(zip(plane, tip[:, None] + radius * np.stack([np.cos(_RING), np.sin(_RING)])))
    filled = domain_of(statement).contains({name: np.mean(ends) for name, ends in statement.domain.items()} | ring)
    if not _LEAST_OPENING < filled.mean() < 1:
        return None
    facing = float(np.angle(np.exp(1j * _RING[filled]).sum()))
    return Corner(tuple(zip(plane, tip.tolist())), (0, 0), opening=2 * np.pi * filled.mean(), facing=facing)


def _depth_behind(statement: Statement, region: str, corner: Corner, start: float) -> float:
    """Half the distance at which the ray behind a corner enters the region again, or 0 if it never does."""
    steps = -np.cos(corner.facing), -np.sin(corner.facing)
    along = symbol("ray#")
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
