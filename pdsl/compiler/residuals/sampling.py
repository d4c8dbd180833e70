"""Collocation points where a relation holds, with the quadrature weights that make their sum an integral."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.domain import domain_of
from pdsl.compiler.kernel import Kernel
from pdsl.compiler.lengthscales.grading import grading_of
from pdsl.compiler.lengthscales.layers import Layer
from pdsl.fields.base import Floats
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import partial, symbol
from pdsl.numerics.point_sets import kronecker_points

Draw = tuple[Floats, Callable[[Floats], Floats]]  # points, and how densely such points lie at any others

_EVEN_SHARE = 0.3  # of the points, when the rest go to boxes
_CROWDING = 0.8  # toward the ends of an interval, where a least-squares fit is least constrained
_MOST_DRAWS = 200_000  # tries in boxes, after which points are taken from the place itself
_SPARSE = 0.1  # of its hull: a place that fills less is too rarely hit by such tries
_SPARSE_DRAWS = 10  # tries for each point in such a place
_PER_BOX = 12  # tries in each box around a small part, for each dimension of the place
_PER_LAYER = 60
_WIDE = 0.05  # of its level's range: a wider layer is met by the other points
_WIDE_REACH = 2.0  # times that: how far a layer's points are spread
_NEWTON_STEPS = 8
_BAND = 0.1  # of its box: a point this near to a surface is moved onto it


@dataclass(frozen=True)
class SamplingBoxes:
    """Parts of the domain that each deserve an equal share of the points: a row per box, a column per coordinate."""

    lower: Floats
    upper: Floats

    @staticmethod
    def joined(parts: "list[SamplingBoxes]") -> "SamplingBoxes":
        return SamplingBoxes(
            np.concatenate([part.lower for part in parts]), np.concatenate([part.upper for part in parts])
        )


def wrapped(statement: Statement, boxes: SamplingBoxes) -> SamplingBoxes:
    """With a copy of each box that crosses the end of a periodic coordinate, at the other end."""
    for name in statement.periodic:
        axis, (first, last) = statement.coordinates.index(name), statement.domain[name]
        turns = (boxes.lower[:, axis] < first).astype(float) - (boxes.upper[:, axis] > last)
        shift = np.outer(turns[turns != 0], (last - first) * np.eye(len(statement.domain))[axis])
        boxes = SamplingBoxes.joined(
            [boxes, SamplingBoxes(boxes.lower[turns != 0] + shift, boxes.upper[turns != 0] + shift)]
        )
    return boxes


class Sampler:
    """Draws points for one relation. They have a column for each of the statement's coordinates."""

    def __init__(self, statement: Statement, relation: Relation) -> None:
        self._statement, self._relation = statement, relation
        self._place = place = domain_of(statement).place(relation)
        self.dimensions = place.dimensions
        self._lower, self._upper = np.array(list(statement.domain.values()), dtype=np.float64).T
        self._free = np.flatnonzero(place.free)
        self._fixed = {statement.coordinates.index(name): value for name, value in relation.fixed.items()}
        lower, upper, measures = place.cover()
        self._is_empty = not len(measures)
        self._hull = SamplingBoxes(self._lower[None], self._upper[None])
        if not (self._is_empty or place.is_box):
            self._hull = SamplingBoxes(
                *np.where(place.free, [[lower.min(0)], [upper.max(0)]], [[self._lower], [self._upper]])
            )
        self._share = measures.sum() / (self._upper - self._lower)[self._free].prod()
        self._is_sparse = not relation.surface and self._share < _SPARSE * self._volumes(self._hull)[0]
        self._graded = self.touching(SamplingBoxes(*grading_of(statement).nested()))
        levels = domain_of(statement).levels(relation)
        self._tests = Kernel(statement, [relation.where - 0.5, *levels], [*map(symbol, statement.coordinates)])
        self._surface = self._with_slopes(statement.regions[relation.surface]) if relation.surface else None
        self._walls = [] if self._surface or self._is_sparse else [*map(self._with_slopes, levels)]

    def touching(self, boxes: SamplingBoxes) -> SamplingBoxes:
        """The boxes that reach the relation's place, cut to the domain."""
        lower, upper = np.maximum(boxes.lower, self._lower), np.minimum(boxes.upper, self._upper)
        reach = (upper > lower).all(1)
        for axis, value in self._fixed.items():
            reach &= (lower[:, axis] <= value) & (value <= upper[:, axis])
        if not self._place.is_box:
            lower, upper = np.maximum(lower, self._hull.lower), np.minimum(upper, self._hull.upper)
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
        boxes = self.touching(boxes) if boxes else SamplingBoxes(*np.empty((2, 0, len(self._lower))))
        with np.errstate(all="ignore"):
            parts = [self._by_rejection(count, random, boxes, spacing)]
            if self._is_sparse or len(parts[0][0]) < _EVEN_SHARE * count * bool(len(self._free)):
                parts.append(self._evenly(max(1, count - len(parts[0][0]), int(_EVEN_SHARE * count)), random))
            if len(self._graded.lower) and len(self._free):
                extra = max(count // 3, _PER_BOX * len(self._graded.lower) * self.dimensions)
                parts.append(self._in_boxes(extra, random, self._graded, spacing, 0.0))
            thin = [layer for layer in layers if layer.width < _WIDE and not self._surface]
            parts += [self._in_layer(max(2 * count // len(thin), _PER_LAYER), random, layer) for layer in thin]
            points = np.concatenate([own for own, _ in parts])
            density = sum(density_at(points) for _, density_at in parts)
        weights = density ** (-self.dimensions / max(1, len(self._free)))
        return points, weights / weights.sum()

    def _by_rejection(self, count: int, random: np.random.Generator, boxes: SamplingBoxes, spacing: str) -> Draw:
        """From the boxes and from the hull of the place, with as many tries as give about that many points in it."""
        even = 0.0 if self._is_sparse else _EVEN_SHARE if len(boxes.lower) else 1.0
        draws = count if len(self._free) else 1
        most = _SPARSE_DRAWS * count if self._is_sparse else _MOST_DRAWS
        while True:
            points, density_at = self._in_boxes(draws * bool(even or len(boxes.lower)), random, boxes, spacing, even)
            if len(points) >= 0.8 * count or draws >= most or not len(self._free):
                break
            draws = min(most, int(draws * min(30, 1.05 * count / max(1, len(points)))))
        if (share := count / max(1, len(points))) < 2 / 3:
            return points[random.permutation(len(points))[:count]], lambda places: share * density_at(places)
        return points, density_at

    def _evenly(self, count: int, random: np.random.Generator) -> Draw:
        """From the place itself, which finds what tries in boxes may miss."""
        exponent = len(self._free) / max(1, self.dimensions)
        density = count**exponent if self._surface else count / self._share
        return self._place.sample(count, random), lambda points: np.full(len(points), density)

    def _in_boxes(
        self, draws: int, random: np.random.Generator, boxes: SamplingBoxes, spacing: str, even: float
    ) -> Draw:
        """What is left of that many tries, of which the share `even` is spread over the hull."""
        points, extents = self._scatter(draws, int(np.ceil(even * draws)), random, boxes, spacing)
        if self._surface:
            points = _projected(self._surface, points, extents)[0]
        for wall in self._walls if spacing == "adaptive" else ():
            # As the ends of an interval do, a region's boundary needs more than its share of the points.
            beyond = np.flatnonzero(wall(*points.T)[0] < np.zeros(len(points)))
            onto, moved = _projected(wall, points[beyond], extents[beyond])
            points[beyond[moved]] += 1.001 * (onto - points[beyond[moved]])

        def density_at(places: Floats) -> Floats:
            inside = np.ones((len(places), len(boxes.lower)), dtype=bool)
            for axis in self._free:
                inside &= places[:, axis, None] >= boxes.lower[:, axis]
                inside &= places[:, axis, None] <= boxes.upper[:, axis]
            in_boxes = np.einsum("pb,b->p", inside, 1 / self._volumes(boxes)) / max(1, len(boxes.lower))
            return draws * (even / self._volumes(self._hull)[0] + (1 - even) * in_boxes)

        return points[self._holds(points)], density_at

    def _in_layer(self, count: int, random: np.random.Generator, layer: Layer) -> Draw:
        """Points of the layer's middle, moved along the gradient to levels that are spread evenly in their logarithm.

        By the co-area formula, their density is that of the levels over the integral of 1/|gradient| on the middle.
        """
        kernel, domain, start = self._with_slopes(layer.level), domain_of(self._statement), layer.width / 2
        sides = [domain.level_set(self._relation, layer.level + offset) for offset in (start, -start)]
        if not any(layer.level.has(symbol(name)) for name in self._relation.free):
            return np.empty((0, len(self._lower))), lambda places: np.zeros(len(places))
        seeds = max(sides, key=lambda side: side.cover()[2].sum()).scatter(count, random)  # a wall hides one side
        points, reach = seeds.points, np.log1p(_WIDE * _WIDE_REACH / start)
        if not len(points):
            return points, lambda places: np.zeros(len(places))
        sides_of_box = np.broadcast_to(self._upper - self._lower, points.shape)
        odds = seeds.weights / np.linalg.norm(_level_and_gradient(kernel, points)[1], axis=1)
        points = points[random.choice(len(points), len(points), p=odds / odds.sum())]
        wanted = start * np.expm1(reach * random.random(len(points))) * random.choice([-1, 1], len(points))
        for _ in range(_NEWTON_STEPS):
            points = points - _newton(kernel, points, sides_of_box, wanted) * sides_of_box
        volume = odds.sum() / (self._upper - self._lower)[self._free].prod()

        def density_at(places: Floats) -> Floats:
            depth = np.abs(_level_and_gradient(kernel, places)[0])
            return np.where(depth < _WIDE * _WIDE_REACH, len(points) / (2 * reach * volume * (start + depth)), 0.0)

        return points[self._holds(points)], density_at

    def _scatter(
        self, count: int, even: int, random: np.random.Generator, boxes: SamplingBoxes, spacing: str
    ) -> tuple[Floats, Floats]:
        """Points, of which so many are `even`, and the sides of the box that each was drawn from."""
        shares = _spread(even, len(self._free), random, spacing) if even else np.empty((0, len(self._free)))
        owners = np.resize(random.permutation(len(boxes.lower)), count - even)
        lower = np.concatenate([np.tile(self._hull.lower, (len(shares), 1)), boxes.lower[owners]])
        extents = np.concatenate([np.tile(self._hull.upper, (len(shares), 1)), boxes.upper[owners]]) - lower
        shares = np.concatenate([shares, random.random((len(owners), len(self._free)))])
        if spacing == "adaptive":
            shares -= _CROWDING * min(1, 3 / max(1, len(self._free))) ** 2 * np.sin(2 * np.pi * shares) / (2 * np.pi)
        points = lower + extents / 2
        points[:, self._free] += extents[:, self._free] * (shares - 0.5)
        for axis, value in self._fixed.items():
            points[:, axis] = value
        return points, extents

    def _volumes(self, boxes: SamplingBoxes) -> Floats:
        """As shares of the domain's box, along the free coordinates."""
        return ((boxes.upper - boxes.lower) / (self._upper - self._lower))[:, self._free].prod(1)

    def _with_slopes(self, level: Expr) -> Kernel:
        statement = self._statement
        moving = [name for name in statement.space if name in self._relation.free]
        slopes = [partial(level, symbol(name)) if name in moving else 0 for name in statement.coordinates]
        return Kernel(statement, [level, *slopes], [*map(symbol, statement.coordinates)])

    def _holds(self, points: Floats) -> NDArray[np.bool_]:
        holds = ((points >= self._lower) & (points <= self._upper)).all(1)
        for level in self._tests(*points.T):
            holds &= level >= 0
        return holds


def _level_and_gradient(kernel: Kernel, points: Floats) -> tuple[Floats, Floats]:
    level, *slopes = np.broadcast_arrays(*kernel(*points.T), points[:, 0])[:-1]
    return level, np.stack(slopes, 1)


def _newton(kernel: Kernel, points: Floats, sides: Floats, wanted: Floats | float = 0.0) -> Floats:
    """The shortest step back to the wanted level, in units of the sides."""
    level, gradient = _level_and_gradient(kernel, points)
    gradient = gradient * sides
    return gradient * ((level - wanted) / np.square(gradient).sum(1))[:, None]


def _projected(surface: Kernel, points: Floats, extents: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """The points that lie near the surface, moved onto it by Newton's method, and which those are."""
    first = _newton(surface, points, extents)
    near = np.flatnonzero(np.linalg.norm(first, axis=1) < _BAND)
    start, first, extents = points[near], first[near], extents[near]
    points = start - first * extents
    for _ in range(_NEWTON_STEPS):
        step = _newton(surface, points, extents)
        points = points - step * extents
    # A point that had to change course has slid into a corner, where there is no normal.
    detour = np.linalg.norm((start - points) / extents - first, axis=1)
    arrived = (np.linalg.norm(step, axis=1) < 1e-9) & (detour <= 0.5 * np.linalg.norm(first, axis=1))
    return points[arrived], near[arrived]


def _spread(count: int, dimensions: int, random: np.random.Generator, spacing: str) -> Floats:
    """Points of the open unit cube."""
    if spacing == "random" or not dimensions:
        return random.random((count, dimensions))
    if spacing == "grid":
        side = max(1, round(count ** (1 / dimensions)))
        return (np.indices([side] * dimensions).reshape(dimensions, -1).T + 0.5) / side
    return kronecker_points(count, dimensions, random)
