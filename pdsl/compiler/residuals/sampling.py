"""Collocation points where a relation holds, with the quadrature weights that make their sum an integral."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import partial, symbol

_EVEN_SHARE = 0.3  # of the points, when the rest go to boxes
_CROWDING = 0.8  # toward the ends of an interval, where a least-squares fit is least constrained
_MOST_DRAWS = 200_000
_BAND = 0.1  # of its box: a point this near to a surface is moved onto it


@dataclass(frozen=True)
class Boxes:
    """Parts of the domain that each deserve an equal share of the points: a row per box, a column per coordinate."""

    lower: Floats
    upper: Floats

    @staticmethod
    def joined(parts: "list[Boxes]") -> "Boxes":
        return Boxes(np.concatenate([part.lower for part in parts]), np.concatenate([part.upper for part in parts]))


def wrapped(statement: Statement, boxes: Boxes) -> Boxes:
    """With a copy of each box that crosses the end of a periodic coordinate, at the other end."""
    for name in statement.periodic:
        axis, (first, last) = statement.coordinates.index(name), statement.domain[name]
        turns = (boxes.lower[:, axis] < first).astype(float) - (boxes.upper[:, axis] > last)
        shift = np.outer(turns[turns != 0], (last - first) * np.eye(len(statement.domain))[axis])
        boxes = Boxes.joined([boxes, Boxes(boxes.lower[turns != 0] + shift, boxes.upper[turns != 0] + shift)])
    return boxes


class Sampler:
    """Draws points for one relation. They have a column for each of the statement's coordinates."""

    def __init__(self, statement: Statement, relation: Relation) -> None:
        names = statement.coordinates
        inputs = [*map(symbol, names)]
        self._lower, self._upper = np.array(list(statement.domain.values()), dtype=np.float64).T
        self._free = [axis for axis, name in enumerate(names) if name in relation.free]
        self._fixed = {names.index(name): value for name, value in relation.fixed.items()}
        # A region says nothing about a relation that lacks its coordinates, such as one of time alone.
        absent = {symbol(name) for name in names if name not in relation.free and name not in relation.fixed}
        others = [level for name, level in statement.regions.items() if name != relation.surface]
        levels = [level for level in others if self._free and not level.free_symbols & absent]
        self._tests = Kernel(statement, [relation.where - 0.5, *levels], inputs)
        moving = [name for name in statement.space if name in relation.free]

        def with_slopes(level: Expr) -> Kernel:
            slopes = [partial(level, symbol(name)) if name in moving else 0 for name in names]
            return Kernel(statement, [level, *slopes], inputs)

        self._surface = with_slopes(statement.regions[relation.surface]) if relation.surface else None
        self._walls = [] if self._surface else [with_slopes(level) for level in levels]
        self.dimensions = len(self._free) - bool(relation.surface)

    def touching(self, boxes: Boxes) -> Boxes:
        """The boxes that reach the relation's place, cut to the domain."""
        lower, upper = np.maximum(boxes.lower, self._lower), np.minimum(boxes.upper, self._upper)
        reach = (upper > lower).all(1)
        for axis, value in self._fixed.items():
            reach &= (lower[:, axis] <= value) & (value <= upper[:, axis])
        return Boxes(lower[reach], upper[reach])

    def draw(
        self, count: int, random: np.random.Generator, boxes: Boxes | None = None, spacing: str = "adaptive"
    ) -> tuple[Floats, Floats]:
        """About `count` points, and weights that sum to 1. There are none if the relation holds nowhere.

        `spacing` is "grid", "random", or "adaptive", which is quasi-random and crowds the boundaries.
        """
        boxes = self.touching(boxes) if boxes else Boxes(*np.empty((2, 0, len(self._lower))))
        draws = count if self._free else 1
        with np.errstate(all="ignore"):
            while True:
                points, extents = self._scatter(draws, random, boxes, spacing)
                if self._surface:
                    points = _projected(self._surface, points, extents)[0]
                for wall in self._walls if spacing == "adaptive" else ():
                    # As the ends of an interval do, a region's boundary needs more than its share of the points.
                    beyond = np.flatnonzero(wall(*points.T)[0] < np.zeros(len(points)))
                    onto, moved = _projected(wall, points[beyond], extents[beyond])
                    points[beyond[moved]] += 1.001 * (onto - points[beyond[moved]])
                points = points[self._holds(points)]
                if len(points) >= 0.8 * count or draws >= _MOST_DRAWS or not self._free:
                    break
                draws = min(_MOST_DRAWS, int(draws * min(30, 1.05 * count / max(1, len(points)))))
        if len(points) > 1.5 * count:
            points = points[random.permutation(len(points))[:count]]
        weights = self._density(points, boxes) ** (-self.dimensions / max(1, len(self._free)))
        return points, weights / weights.sum()

    def _scatter(self, count: int, random: np.random.Generator, boxes: Boxes, spacing: str) -> tuple[Floats, Floats]:
        """Points, and the sides of the box that each was drawn from."""
        even = int(np.ceil(_EVEN_SHARE * count)) if len(boxes.lower) else count
        shares = _spread(even, len(self._free), random, spacing)
        owners = np.resize(random.permutation(len(boxes.lower)), count - even)
        lower = np.concatenate([np.tile(self._lower, (len(shares), 1)), boxes.lower[owners]])
        extents = np.concatenate([np.tile(self._upper, (len(shares), 1)), boxes.upper[owners]]) - lower
        shares = np.concatenate([shares, random.random((len(owners), len(self._free)))])
        if spacing == "adaptive":
            shares -= _CROWDING * min(1, 3 / max(1, len(self._free))) ** 2 * np.sin(2 * np.pi * shares) / (2 * np.pi)
        points = lower + extents / 2
        points[:, self._free] += extents[:, self._free] * (shares - 0.5)
        for axis, value in self._fixed.items():
            points[:, axis] = value
        return points, extents

    def _density(self, points: Floats, boxes: Boxes) -> Floats:
        if not len(boxes.lower):
            return np.ones(len(points))
        inside = np.ones((len(points), len(boxes.lower)), dtype=bool)
        for axis in self._free:
            inside &= points[:, axis, None] >= boxes.lower[:, axis]
            inside &= points[:, axis, None] <= boxes.upper[:, axis]
        volumes = ((boxes.upper - boxes.lower) / (self._upper - self._lower))[:, self._free].prod(1)
        return _EVEN_SHARE + (1 - _EVEN_SHARE) * np.einsum("pb,b->p", inside, 1 / volumes) / len(volumes)

    def _holds(self, points: Floats) -> NDArray[np.bool_]:
        holds = ((points >= self._lower) & (points <= self._upper)).all(1)
        for level in self._tests(*points.T):
            holds &= level >= 0
        return holds


def _projected(surface: Kernel, points: Floats, extents: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """The points that lie near the surface, moved onto it by Newton's method, and which those are."""

    def newton(points: Floats, sides: Floats) -> Floats:
        level, *slopes = np.broadcast_arrays(*surface(*points.T), points[:, 0])[:-1]
        gradient = np.stack(slopes, 1) * sides
        return gradient * (level / np.square(gradient).sum(1))[:, None]

    first = newton(points, extents)
    near = np.flatnonzero(np.linalg.norm(first, axis=1) < _BAND)
    start, first, extents = points[near], first[near], extents[near]
    points = start - first * extents
    for _ in range(8):
        step = newton(points, extents)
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
    return (random.random(dimensions) + np.arange(count)[:, None] * _strides(dimensions)) % 1


@cache
def _strides(dimensions: int) -> Floats:
    """Powers of the generalised golden ratio, whose multiples fill the cube evenly."""
    ratio = 2.0
    for _ in range(50):
        ratio = (1 + ratio) ** (1 / (dimensions + 1))
    return ratio ** -np.arange(1.0, dimensions + 1)
