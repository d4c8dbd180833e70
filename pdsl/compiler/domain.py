"""The real domain of a statement, and the places in it where relations hold: their points and their measure.

Measure is that of the coordinates, with no factor for a cylindrical or spherical system.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
import sympy
from numpy.typing import ArrayLike
from sympy import Expr

from pdsl.compiler.cut_cells import Rule, Shape, gauss_points, shape_of
from pdsl.compiler.kernel import Kernel
from pdsl.compiler.levelsets import Indices, Mask, enumerated
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import NEARNESS, Relation, Statement
from pdsl.language.symbols import If, symbol
from pdsl.numerics.bisection import Boxes
from pdsl.numerics.point_sets import kronecker_points

Points = dict[str, Floats]

_ORDER = 6  # Gauss points along each axis of a cell
_MOST_CUT_AXES = 3  # beyond these, cells along a boundary are too many, and rules are Monte Carlo
_MOST_TENSOR_AXES = 4  # the same for a product of Gauss rules
_SURPLUS = 4  # weighted points from which each evenly spread one is picked
_MOST_LINES = 2**20  # tried in search of a place that has no cells
_SLABS = 32  # along each axis, by which such a place is boxed in


class Place(ABC):
    """Where a relation holds. Arrays of points have a column for each of the statement's coordinates.

    A coordinate that is fixed has its value, and one that does not enter is at the middle of its interval.
    """

    free: Mask  # the coordinates along which it extends
    dimensions: int

    @property
    @abstractmethod
    def is_box(self) -> bool:
        """Whether it fills the box of its free coordinates."""

    @abstractmethod
    def cover(self) -> tuple[Floats, Floats, Floats]:
        """The corners of boxes that hold all of it, and its measure in each. They are small where it is intricate."""

    @abstractmethod
    def rule(self, lower: Floats, upper: Floats, order: int = _ORDER) -> Rule:
        """Gauss rules over its part in each of some boxes, by whose numbers the points are labelled.

        All the boxes must be flat along the same axes, if any. Those are not integrated over, so faces serve as well.
        """

    @abstractmethod
    def quadrature(self, count: int, edges: Mapping[str, Floats] | None = None) -> Rule:
        """About `count` points, or as many more as its shape and the `edges`, which no cell may cross, call for."""

    @abstractmethod
    def scatter(self, count: int, random: np.random.Generator, graded: float = 0.0) -> Rule:
        """About `count` quasi-random points, whose weights give an unbiased integral.

        The share `graded` goes equally to the boxes of `cover`, which label the points, and so favours small parts.
        """

    def sample(self, count: int, random: np.random.Generator) -> Floats:
        """`count` points that are spread evenly, unless it is empty."""
        rule = self.scatter(count if self.is_box else _SURPLUS * count, random)
        if not len(rule.weights):
            return rule.points
        marks = (random.random() + np.arange(count)) / count * rule.weights.sum()  # systematic resampling
        return rule.points[np.searchsorted(np.cumsum(rule.weights)[:-1], random.permutation(marks))]


class Domain:
    """A box, less what the statement's regions cut from it."""

    def __init__(self, statement: Statement) -> None:
        self._statement = statement
        self._places: dict[object, Place] = {}

    def contains(self, points: Mapping[str, ArrayLike]) -> Mask:
        """Which points lie in the domain or on its boundary. A region is tested if all its coordinates are given."""
        statement = self._statement
        given = {name: np.asarray(points[name], dtype=np.float64) for name in statement.domain if name in points}
        result = np.ones(np.broadcast_shapes(*(np.shape(values) for values in points.values())), dtype=bool)
        for name, values in given.items():
            (lower, upper), slack = statement.domain[name], NEARNESS * statement.length(name)
            if name not in statement.periodic:
                result &= (lower - slack <= values) & (values <= upper + slack)
        for level in statement.regions.values():
            names = [name for name in statement.domain if level.has(symbol(name))]
            if given.keys() >= set(names):
                result &= self._is_near(level, {name: given[name] for name in names})
        return result

    def sample(self, count: int, random: np.random.Generator, relation: Relation | None = None) -> Points:
        """`count` points spread evenly over the domain, or over a relation's place. None means that there is none."""
        return self.named(self.place(relation).sample(count, random))

    def quadrature(
        self, relation: Relation | None = None, count: int = 4096, edges: Mapping[str, Floats] | None = None
    ) -> tuple[Points, Floats]:
        """Points, and weights that sum to the measure of the domain or of a relation's place. See `Place`."""
        rule = self.place(relation).quadrature(count, edges)
        return self.named(rule.points), rule.weights

    def place(self, relation: Relation | None = None) -> Place:
        if relation is None:
            return self.over(self._statement.coordinates)
        surface = self._statement.regions[relation.surface] if relation.surface else None
        return self._place(relation.free, tuple(relation.fixed.items()), relation.where, surface)

    def boundary(self, region: str) -> Place:
        """A region's surface in space."""
        return self._place(self._statement.space, (), sympy.S.One, self._statement.regions[region])

    def level_set(self, relation: Relation, level: Expr) -> Place:
        """Where a function of space vanishes in the place of a relation, which must not be a region's surface."""
        return self._place(relation.free, tuple(relation.fixed.items()), relation.where, level)

    def over(self, coordinates: Sequence[str]) -> Place:
        """The domain of a field of these coordinates."""
        return self._place(tuple(coordinates), (), sympy.S.One, None)

    def levels(self, relation: Relation) -> list[Expr]:
        """The functions that are positive in a relation's place, its `where` apart."""
        statement = self._statement
        return _levels(statement, relation.free, relation.fixed, statement.regions.get(relation.surface or ""))

    def named(self, points: Floats) -> Points:
        return dict(zip(self._statement.coordinates, points.T))

    def _place(
        self, free: tuple[str, ...], fixed: tuple[tuple[str, float], ...], where: Expr, surface: Expr | None
    ) -> Place:
        if (key := (free, fixed, where, surface)) not in self._places:
            self._places[key] = _ImplicitPlace(self._statement, free, dict(fixed), where, surface)
        return self._places[key]

    def _is_near(self, level: Expr, points: Points) -> Mask:
        kernel = Kernel(self._statement, [level], [*map(symbol, points)])
        with np.errstate(all="ignore"):
            here, slack = kernel(*points.values())[0], np.zeros(())
            for name, values in points.items():
                nudged = points | {name: values + NEARNESS * self._statement.length(name)}
                slack = np.hypot(slack, np.nan_to_num(kernel(*nudged.values())[0] - here))
        return np.asarray(here + slack >= 0)


@lru_cache(maxsize=32)
def domain_of(statement: Statement) -> Domain:
    return Domain(statement)


class _ImplicitPlace(Place):
    """A box, or a face of it, that inequalities cut."""

    def __init__(
        self, statement: Statement, free: tuple[str, ...], fixed: Mapping[str, float], where: Expr, surface: Expr | None
    ) -> None:
        self._names = statement.coordinates
        self.free = np.isin(self._names, free)
        self.dimensions = len(free) - (surface is not None)
        spans = [
            bounds if name in free else [fixed.get(name, sum(bounds) / 2)] * 2
            for name, bounds in statement.domain.items()
        ]
        self._lower, self._upper = np.array(spans, dtype=np.float64).T[:, None]
        levels = _levels(statement, free, fixed, surface)
        levels += [] if where == 1 else [_as_level(where)]
        self._shape = shape_of(statement, levels, surface) if levels or surface is not None else None
        self._cut = self.free & (self._shape.active if self._shape else False)
        self._directions = np.flatnonzero(self._cut & (np.isin(self._names, statement.space) | (surface is None)))
        self._is_surface = surface is not None

    @property
    def is_box(self) -> bool:
        return self._shape is None

    def cover(self) -> tuple[Floats, Floats, Floats]:
        return self._cover

    @cached_property
    def _cover(self) -> tuple[Floats, Floats, Floats]:
        lower, upper = self._lower, self._upper
        if self._shape is None:
            return lower, upper, self._volumes(lower, upper)
        with np.errstate(all="ignore"):
            if self._cut.sum() > _MOST_CUT_AXES:
                lower, upper = self._boxed_in(self._shape)
                return lower, upper, self._volumes(lower, upper)  # a bound, which serves since it is the only box
        active = self._shape.active
        cells, measures = _measured_cells(
            self._shape, *(tuple(np.where(active, end[0], 0.0)) for end in (lower, upper))
        )
        measures = measures * (upper - lower)[0, self.free & ~active].prod()
        return np.where(active, cells.lower, lower), np.where(active, cells.upper, upper), measures

    def rule(self, lower: Floats, upper: Floats, order: int = _ORDER) -> Rule:
        lower, upper = np.where(self.free, lower, self._lower), np.where(self.free, upper, self._upper)
        with np.errstate(all="ignore"):
            cells = self._shape.cells(lower, upper) if self._shape else Boxes(lower, upper, np.arange(len(lower)))
            return self._rule(cells, order)

    def quadrature(self, count: int, edges: Mapping[str, Floats] | None = None) -> Rule:
        if self._cut.sum() > _MOST_CUT_AXES or self.free.sum() > _MOST_TENSOR_AXES:
            return self.scatter(count, np.random.default_rng(0))
        side = count ** (1 / max(1, self.dimensions))
        order, (lower, upper, _) = int(np.clip(side, 2, _ORDER)), self._cover
        for axis in np.flatnonzero(self.free).tolist() if len(lower) else ():
            first, last = lower[:, axis].min(), upper[:, axis].max()
            even = np.linspace(first, last, max(1, round(side / order)) + 1)
            cuts = np.union1d(even, (edges or {}).get(self._names[axis], ()))
            lower, upper = _sliced(lower, upper, axis, cuts)
        with np.errstate(all="ignore"):
            return self._rule(Boxes(lower, upper, np.zeros(len(lower), dtype=np.intp)), order)

    def scatter(self, count: int, random: np.random.Generator, graded: float = 0.0) -> Rule:
        lower, _, measures = self._cover
        if not len(measures):
            return Rule(lower, measures, np.arange(0))
        odds = (1 - graded) * measures / measures.sum() + graded / len(measures)
        lines = count if self.free.any() else 1
        while True:
            with np.errstate(all="ignore"):
                rule = self._on_lines(lines, odds, random)
            if len(rule.weights) >= 0.8 * count or not self.free.any() or lines >= max(_MOST_LINES, count):
                break
            lines = min(max(_MOST_LINES, count), int(lines * min(30, 1.05 * count / max(1, len(rule.weights)))))
        if not len(rule.weights):
            raise ProblemError(f"a region in {self._cut.sum()} coordinates is too small a part of its box to be found.")
        return rule

    def _on_lines(self, count: int, odds: Floats, random: np.random.Generator) -> Rule:
        """Points on that many lines, each through a box of the cover that is drawn with these odds."""
        lower, upper, _ = self._cover
        box = np.searchsorted(np.cumsum(odds)[:-1], (random.random() + np.arange(count)) / count)
        lower, upper = lower[box], upper[box]
        shares = np.zeros(lower.shape)
        shares[:, self.free] = kronecker_points(count, int(self.free.sum()), random)
        starts = Rule(lower + shares * (upper - lower), self._volumes(lower, upper) / (count * odds[box]), box)
        if self._shape is None or not len(self._directions):
            return starts
        # The two sides of a surface differ along some axis. A volume needs only one, but its thin parts favour none.
        parts, directions = [], self._directions
        for turn, axis in enumerate(directions.tolist()):
            chosen = np.arange(turn, count, len(directions))
            first, last = starts.points[chosen], starts.points[chosen]
            first[:, axis], last[:, axis] = lower[chosen, axis], upper[chosen, axis]
            found = self._shape.along_lines(first, last, axis, shares[chosen, axis], self.free)
            line = chosen[found.cell]
            weights = found.weights * starts.weights[line] / (upper - lower)[line, axis]
            parts.append(Rule(found.points, weights * (len(directions) if self._is_surface else 1), box[line]))
        return Rule.joined(parts)

    def _rule(self, cells: Boxes, order: int) -> Rule:
        lower, upper, own = cells.lower, cells.upper, np.arange(len(cells.lower))
        whole = Rule(lower, np.ones(len(own)), own)
        rule = self._shape.rule(replace(cells, owner=own), order) if self._shape else whole
        for axis in np.flatnonzero((upper > lower).any(0) & ~self._cut).tolist():
            rule = gauss_points(rule, (upper - lower)[rule.cell, axis], axis, order)
        return rule.within(cells.owner)

    def _volumes(self, lower: Floats, upper: Floats) -> Floats:
        return (upper - lower)[:, self.free].prod(1)

    def _boxed_in(self, shape: Shape) -> tuple[Floats, Floats]:
        """The least box around the place that enclosures over slabs can show. There is none if the place is empty."""
        lower, upper = self._lower, self._upper
        while True:
            before = (upper - lower)[0, self._cut]
            for axis in np.flatnonzero(self._cut).tolist():
                slabs = _sliced(lower, upper, axis, np.linspace(lower[0, axis], upper[0, axis], _SLABS + 1))
                if not (kept := shape.meets(*slabs)[0]).any():
                    return lower[:0], upper[:0]
                lower, upper = slabs[0][kept].min(0, keepdims=True), slabs[1][kept].max(0, keepdims=True)
            if ((upper - lower)[0, self._cut] >= before / 2).all():
                return lower, upper


@lru_cache(maxsize=64)
def _measured_cells(shape: Shape, lower: tuple[float, ...], upper: tuple[float, ...]) -> tuple[Boxes, Floats]:
    """The cells that hold some of a shape, and how much. The windows of a march share them."""
    with np.errstate(all="ignore"):
        cells = shape.cells(np.array([lower]), np.array([upper]))
        rule = shape.rule(replace(cells, owner=np.arange(len(cells))), 2)
    measures = np.bincount(rule.cell, rule.weights, len(cells)).astype(np.float64)
    return cells[measures > 0], measures[measures > 0]


def _levels(statement: Statement, free: Sequence[str], fixed: Mapping[str, float], surface: Expr | None) -> list[Expr]:
    """A region says nothing about a place that lacks its coordinates, such as one of time alone."""
    absent = [symbol(name) for name in statement.coordinates if name not in free and name not in fixed]
    others = [level for level in statement.regions.values() if level != surface]
    return [level for level in others if level.has(*map(symbol, free)) and not level.has(*absent)]


def _as_level(where: Expr) -> Expr:
    """1 where it holds, and -1 elsewhere."""
    if isinstance(where, If):
        return If(where.args[0], *map(_as_level, where.args[1:]))
    return 2 * where - 1


def _sliced(lower: Floats, upper: Floats, axis: int, cuts: Floats) -> tuple[Floats, Floats]:
    """The boxes, cut across an axis at these increasing places."""
    first: Indices = np.searchsorted(cuts, lower[:, axis], side="right")
    inner = np.maximum(np.searchsorted(cuts, upper[:, axis]) - first, 0)
    box, rank = enumerated(inner + 1)
    lower, upper, ends = lower[box], upper[box], first[box] + rank
    lower[rank > 0, axis] = cuts[ends[rank > 0] - 1]
    upper[rank < inner[box], axis] = cuts[ends[rank < inner[box]]]
    return lower, upper
