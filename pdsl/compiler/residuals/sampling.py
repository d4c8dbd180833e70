"""Collocation points where a relation holds, with the quadrature weights that make their sum an integral.

Points come from several distributions, and each is weighted by the sum of all their densities. That is the balance
heuristic of Veach and Guibas, Optimally combining sampling techniques for Monte Carlo rendering, SIGGRAPH (1995).

A relation is an equation or a condition, and its place is the set on which it holds. Its free coordinates are those
that it does not fix. The hull is the bounding box of the place. A level is a function whose zero set is a surface, a
region's wall or the middle of a thin layer. A try is a point that is drawn before it is tested. Graded boxes are nested
ones around small parts of the boundary.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.domain import domain_of
from pdsl.compiler.lengthscales.grading import grading_of
from pdsl.compiler.lengthscales.layers import Layer
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import NEARNESS, Relation, Statement
from pdsl.language.symbols import partial, symbol
from pdsl.numerics.point_sets import kronecker_points, systematic_sample
from pdsl.numerics.polynomials import Floats

Draw = tuple[Floats, Callable[[Floats], Floats]]  # points, and how densely such points lie at any others

_EVEN_SHARE = 0.3  # of the points, when the rest go to boxes, so that no part of the place goes unwatched
_CROWDING = 0.8  # toward the ends of an interval, where a least-squares fit is least constrained
_CROWDED_AXES = 3  # in more, the crowding fades, or most points would lie in corners

# Rejection sampling.
_ENOUGH = 0.8  # of the points that were asked for
_TOO_MANY = 1.5  # times those, from which the surplus is dropped
_SPARE = 1.05  # times the tries that the last yield suggests
_MOST_GROWTH = 30  # of the tries from one attempt to the next, since a yield near zero says little
_MOST_DRAWS = 200_000  # tries in boxes, after which points are taken from the place itself
_SPARSE = 0.1  # of its hull: a place that fills less is too rarely hit by such tries
_SPARSE_DRAWS = 10  # tries for each point in such a place
_PER_BOX = 12  # tries in each box around a small part, for each dimension of the place
_POOL = 4  # points of a mesh for each one that is kept

# Thin layers. Their widths are shares of their level's range.
_PER_LAYER = 60  # points at least: a few for each doubling of the depth
_WIDE = 0.05  # a wider layer is met by the other points
_LAYER_REACH = 2 * _WIDE  # how far a layer's points are spread

# Projection onto a surface. Lengths are shares of the box that a point was drawn from.
_NEWTON_STEPS = 8
_BAND = 0.1  # a point this near to a surface is moved onto it
_DETOUR = 0.5  # of its first step: a point that strays more has slid into a corner, where there is no normal
_PAST_THE_WALL = 1.001  # times the way to a wall, which takes a point from outside to just inside


@dataclass(frozen=True)
class SamplingBoxes:
    """Parts of the domain that each deserve an equal share of the points: a row per box, a column per coordinate."""

    lower: Floats
    upper: Floats

    def __len__(self) -> int:
        return len(self.lower)

    @classmethod
    def none(cls, statement: Statement) -> Self:
        """No boxes, in the statement's coordinates."""
        return cls(*np.empty((2, 0, len(statement.domain))))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(np.concatenate([part.lower for part in parts]), np.concatenate([part.upper for part in parts]))


def wrapped(statement: Statement, boxes: SamplingBoxes) -> SamplingBoxes:
    """The boxes, and a copy at the other end of each one that crosses the end of a periodic coordinate."""
    for name in statement.periodic:
        axis = statement.coordinates.index(name)
        first, last = statement.domain[name]
        turns = (boxes.lower[:, axis] < first).astype(float) - (boxes.upper[:, axis] > last)
        crossing = turns != 0
        shift = np.outer(turns[crossing], (last - first) * np.eye(len(statement.domain))[axis])
        copies = SamplingBoxes(boxes.lower[crossing] + shift, boxes.upper[crossing] + shift)
        boxes = SamplingBoxes.joined([boxes, copies])
    return boxes


class Sampler:
    """Draws points for one relation. They have a column for each of the statement's coordinates.

    Densities count points in a volume that is a share of the domain's box, along the free coordinates.
    """

    def __init__(self, statement: Statement, relation: Relation) -> None:
        """Finds the relation's place and its hull, and compiles the levels by which tries are tested and moved.

        `_share` is the place's measure over that of the domain's box. `_surface` and `_walls` give a level with its
        gradient: that of the surface on which the relation holds, and those of the regions that bound it.
        """
        self._statement = statement
        self._relation = relation
        self._place = place = domain_of(statement).place(relation)
        self.dimensions = place.dimensions
        self._lower, self._upper = np.array(list(statement.domain.values()), dtype=np.float64).T
        self._free = np.flatnonzero(place.free)
        self._fixed = {statement.coordinates.index(name): value for name, value in relation.fixed.items()}
        lower, upper, measures = place.cover()
        self._is_empty = not len(measures)
        self._hull = SamplingBoxes(self._lower[None], self._upper[None])
        if not (self._is_empty or place.is_box):
            least = np.where(place.free, lower.min(0), self._lower)
            most = np.where(place.free, upper.max(0), self._upper)
            self._hull = SamplingBoxes(least[None], most[None])
        self._share = measures.sum() / (self._upper - self._lower)[self._free].prod()
        self._is_sparse = not relation.surface and self._share < _SPARSE * self._volumes(self._hull)[0]
        self._graded = self.touching(SamplingBoxes(*grading_of(statement).nested()))
        self._has_levels = place.is_box or statement.mesh is None  # which tries in boxes are tested by
        levels = domain_of(statement).levels(relation) if self._has_levels else []
        # `where` is 1 or 0, so less a half it is a level that is positive where the relation holds.
        self._tests = Kernel(statement, [relation.where - 0.5, *levels], [*map(symbol, statement.coordinates)])
        surface = relation.surface if self._has_levels else None
        self._surface = self._with_slopes(statement.level(surface)) if surface else None
        self._walls = [] if self._surface or self._is_sparse else [*map(self._with_slopes, levels)]

    def touching(self, boxes: SamplingBoxes) -> SamplingBoxes:
        """The boxes that reach the relation's place, cut to the domain."""
        lower, upper = np.maximum(boxes.lower, self._lower), np.minimum(boxes.upper, self._upper)
        reach = (upper > lower).all(1)
        for axis, value in self._fixed.items():
            reach &= (lower[:, axis] <= value) & (value <= upper[:, axis])
        if not self._place.is_box:
            # A flat surface may have a hull with no thickness.
            slack = NEARNESS * (self._upper - self._lower) * (self._hull.lower == self._hull.upper)
            lower, upper = np.maximum(lower, self._hull.lower - slack), np.minimum(upper, self._hull.upper + slack)
            reach &= (upper > lower).all(1)
        return SamplingBoxes(lower[reach], upper[reach])

    def draw(
        self,
        count: int,
        random: np.random.Generator,
        boxes: SamplingBoxes | None = None,
        spacing: str = "adaptive",
        layers: Sequence[Layer] = (),
    ) -> tuple[Floats, Floats]:
        """About `count` points, and weights that sum to 1. There are none only if the relation holds nowhere.

        `spacing` is "grid", "random", or "adaptive", which is quasi-random and crowds the boundaries. Small parts of
        the boundary get further points, and so do `layers`.
        """
        if self._is_empty:
            return np.empty((0, len(self._lower))), np.empty(0)
        boxes = self.touching(boxes or SamplingBoxes.none(self._statement))
        if not self._has_levels:
            return self._by_resampling(count, random, SamplingBoxes.joined([boxes, self._graded]))
        with np.errstate(all="ignore"):
            parts = [self._by_rejection(count, random, boxes, spacing)]
            found = len(parts[0][0])
            if self._is_sparse or (len(self._free) and found < _EVEN_SHARE * count):
                parts.append(self._evenly(max(1, count - found, int(_EVEN_SHARE * count)), random))
            if self._graded and len(self._free):
                extra = max(count // 3, _PER_BOX * len(self._graded) * self.dimensions)
                parts.append(self._in_boxes(extra, random, self._graded, spacing, 0.0))
            thin = [layer for layer in layers if layer.width < _WIDE and not self._surface]
            parts += [self._in_layer(max(2 * count // len(thin), _PER_LAYER), random, layer) for layer in thin]
            points = np.concatenate([own for own, _ in parts])
            density = sum(density_at(points) for _, density_at in parts)
        # Points that were moved onto a surface lie on it about as far apart as they did in space.
        weights = density ** (-self.dimensions / max(1, len(self._free)))
        return points, weights / weights.sum()

    def _by_resampling(self, count: int, random: np.random.Generator, boxes: SamplingBoxes) -> tuple[Floats, Floats]:
        """Points and weights from a larger set of the place's own, of which the boxes keep more than their share."""
        pool = self._place.scatter(_POOL * count, random, graded=1 - _EVEN_SHARE)
        shares = pool.weights / pool.weights.sum()
        inside = self._inside(boxes, pool.points)
        in_each = shares @ inside
        crowding = inside @ np.divide(1, in_each, out=np.zeros(len(boxes)), where=in_each > 0)
        density = _EVEN_SHARE + (1 - _EVEN_SHARE) * (crowding / np.count_nonzero(in_each) if in_each.any() else 1)
        odds = np.minimum(count * shares * density, 1.0)  # of each point to be kept
        kept = systematic_sample(odds, random)
        weights = (shares / odds)[kept]
        return pool.points[kept], weights / weights.sum()

    def _by_rejection(self, count: int, random: np.random.Generator, boxes: SamplingBoxes, spacing: str) -> Draw:
        """Points from the boxes and from the hull of the place, with as many tries as leave about that many in it."""
        even = 0.0 if self._is_sparse else _EVEN_SHARE if boxes else 1.0
        draws = count if len(self._free) else 1
        most = _SPARSE_DRAWS * count if self._is_sparse else _MOST_DRAWS
        while True:
            points, density_at = self._in_boxes(draws if even or boxes else 0, random, boxes, spacing, even)
            if len(points) >= _ENOUGH * count or draws >= most or not len(self._free):
                break
            draws = min(most, int(draws * min(_MOST_GROWTH, _SPARE * count / max(1, len(points)))))
        if len(points) > _TOO_MANY * count:
            share = count / len(points)
            return points[random.permutation(len(points))[:count]], lambda places: share * density_at(places)
        return points, density_at

    def _evenly(self, count: int, random: np.random.Generator) -> Draw:
        """Points from the place itself, which finds what tries in boxes may miss."""
        exponent = len(self._free) / max(1, self.dimensions)
        density = count**exponent if self._surface else count / self._share
        return self._place.sample(count, random), lambda points: np.full(len(points), density)

    def _in_boxes(
        self, draws: int, random: np.random.Generator, boxes: SamplingBoxes, spacing: str, even: float
    ) -> Draw:
        """The points in the place out of that many tries, of which the share `even` is spread over the hull."""
        points, extents = self._scatter(draws, int(np.ceil(even * draws)), random, boxes, spacing)
        if self._surface:
            points = _projected(self._surface, points, extents)[0]
        for wall in self._walls if spacing == "adaptive" else ():
            # As the ends of an interval do, a region's boundary needs more than its share of the points.
            beyond = np.flatnonzero(wall(*points.T)[0] < np.zeros(len(points)))
            onto, moved = _projected(wall, points[beyond], extents[beyond])
            points[beyond[moved]] += _PAST_THE_WALL * (onto - points[beyond[moved]])

        def density_at(places: Floats) -> Floats:
            in_boxes = np.einsum("pb,b->p", self._inside(boxes, places), 1 / self._volumes(boxes)) / max(1, len(boxes))
            return draws * (even / self._volumes(self._hull)[0] + (1 - even) * in_boxes)

        return points[self._holds(points)], density_at

    def _in_layer(self, count: int, random: np.random.Generator, layer: Layer) -> Draw:
        """Points of the layer's middle, moved along the gradient to levels that are spread evenly in their logarithm.

        By the co-area formula, their density is that of the levels over the integral of 1/|gradient| on the middle.
        """
        nothing: Draw = np.empty((0, len(self._lower))), lambda places: np.zeros(len(places))
        if not any(layer.level.has(symbol(name)) for name in self._relation.free):
            return nothing
        kernel = self._with_slopes(layer.level)
        start = layer.width / 2
        sides = [domain_of(self._statement).level_set(self._relation, layer.level + shift) for shift in (start, -start)]
        seeds = max(sides, key=lambda side: side.cover()[2].sum()).scatter(count, random)  # a wall hides one side
        if not len(seeds.points):
            return nothing
        odds = seeds.weights / np.linalg.norm(_level_and_gradient(kernel, seeds.points)[1], axis=1)
        points = seeds.points[random.choice(len(odds), len(odds), p=odds / odds.sum())]
        reach = np.log1p(_LAYER_REACH / start)
        wanted = start * np.expm1(reach * random.random(len(points))) * random.choice([-1, 1], len(points))
        lengths = np.broadcast_to(self._upper - self._lower, points.shape)
        for _ in range(_NEWTON_STEPS):
            points = points - _newton_step(kernel, points, lengths, wanted) * lengths
        volume = odds.sum() / (self._upper - self._lower)[self._free].prod()

        def density_at(places: Floats) -> Floats:
            depth = np.abs(_level_and_gradient(kernel, places)[0])
            return np.where(depth < _LAYER_REACH, len(points) / (2 * reach * volume * (start + depth)), 0.0)

        return points[self._holds(points)], density_at

    def _scatter(
        self, count: int, even: int, random: np.random.Generator, boxes: SamplingBoxes, spacing: str
    ) -> tuple[Floats, Floats]:
        """Points, of which `even` are in the hull and the rest in the boxes, and the sides of each one's box."""
        axes = len(self._free)
        shares = _spread(even, axes, random, spacing) if even else np.empty((0, axes))
        owners = np.resize(random.permutation(len(boxes)), count - even)
        lower = np.concatenate([np.tile(self._hull.lower, (len(shares), 1)), boxes.lower[owners]])
        extents = np.concatenate([np.tile(self._hull.upper, (len(shares), 1)), boxes.upper[owners]]) - lower
        shares = np.concatenate([shares, random.random((len(owners), axes))])
        if spacing == "adaptive":
            crowding = _CROWDING * min(1, _CROWDED_AXES / max(1, axes)) ** 2
            shares -= crowding * np.sin(2 * np.pi * shares) / (2 * np.pi)
        points = lower + extents / 2
        points[:, self._free] += extents[:, self._free] * (shares - 0.5)
        for axis, value in self._fixed.items():
            points[:, axis] = value
        return points, extents

    def _inside(self, boxes: SamplingBoxes, points: Floats) -> NDArray[np.bool_]:
        """Which points lie in which boxes along the free coordinates, as (points, boxes)."""
        inside = np.ones((len(points), len(boxes)), dtype=bool)
        for axis in self._free:
            inside &= points[:, axis, None] >= boxes.lower[:, axis]
            inside &= points[:, axis, None] <= boxes.upper[:, axis]
        return inside

    def _volumes(self, boxes: SamplingBoxes) -> Floats:
        """The boxes' volumes as shares of the domain's box, along the free coordinates."""
        return ((boxes.upper - boxes.lower) / (self._upper - self._lower))[:, self._free].prod(1)

    def _with_slopes(self, level: Expr) -> Kernel:
        """A kernel for a level and for its gradient along the relation's free coordinates of space."""
        statement = self._statement
        moving = [name for name in statement.space if name in self._relation.free]
        slopes = [partial(level, symbol(name)) if name in moving else 0 for name in statement.coordinates]
        return Kernel(statement, [level, *slopes], [*map(symbol, statement.coordinates)])

    def _holds(self, points: Floats) -> NDArray[np.bool_]:
        """Which points lie in the box, in every region, and where the relation's `where` holds."""
        holds = ((points >= self._lower) & (points <= self._upper)).all(1)
        for level in self._tests(*points.T):
            holds &= level >= 0
        if self._statement.is_interface(self._relation.surface):  # a part's boundary may run along the domain's
            holds[holds] = domain_of(self._statement).is_interior(points[holds])
        return holds


def _level_and_gradient(kernel: Kernel, points: Floats) -> tuple[Floats, Floats]:
    """The outputs of a kernel from `Sampler._with_slopes`, as a vector and as (points, coordinates)."""
    level, *slopes = np.broadcast_arrays(*kernel(*points.T), points[:, 0])[:-1]
    return level, np.stack(slopes, 1)


def _newton_step(kernel: Kernel, points: Floats, sides: Floats, wanted: Floats | float = 0.0) -> Floats:
    """The shortest step to subtract from each point for its linearised level to be as wanted, in units of the sides."""
    level, gradient = _level_and_gradient(kernel, points)
    gradient = gradient * sides
    return gradient * ((level - wanted) / np.square(gradient).sum(1))[:, None]


def _projected(surface: Kernel, points: Floats, extents: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """The points that lie near the surface, moved onto it by Newton's method, and which those are."""
    first = _newton_step(surface, points, extents)
    near = np.flatnonzero(np.linalg.norm(first, axis=1) < _BAND)
    start, first, extents = points[near], first[near], extents[near]
    points = start - first * extents
    for _ in range(_NEWTON_STEPS):
        step = _newton_step(surface, points, extents)
        points = points - step * extents
    detour = np.linalg.norm((start - points) / extents - first, axis=1)
    arrived = (np.linalg.norm(step, axis=1) < NEARNESS) & (detour <= _DETOUR * np.linalg.norm(first, axis=1))
    return points[arrived], near[arrived]


def _spread(count: int, dimensions: int, random: np.random.Generator, spacing: str) -> Floats:
    """About `count` points of the open unit cube: at random, on a grid, or else quasi-random."""
    if spacing == "random" or not dimensions:
        return random.random((count, dimensions))
    if spacing == "grid":
        side = max(1, round(count ** (1 / dimensions)))
        return (np.indices([side] * dimensions).reshape(dimensions, -1).T + 0.5) / side
    return kronecker_points(count, dimensions, random)
