"""The subsets of a domain on which relations hold, with their points and their measure, and those that levels bound.

A relation is an equation or a condition, and its place is such a subset. A level is a function of the coordinates that
is positive inside a region. The cover is a set of boxes that hold the subset, whose corners are (boxes, coordinates). A
rule has points, their weights, and the number of each one's box as its `cell`.

Measure is that of the coordinates, with no factor for a cylindrical or spherical system.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import numpy as np
from sympy import Expr

from pdsl.compiler.cut_cells import ImplicitShape, shape_of
from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.line_rules import QuadratureRule, gauss_points
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, symbol
from pdsl.numerics.bisection import Boxes
from pdsl.numerics.groups import enumerated
from pdsl.numerics.point_sets import kronecker_points

_ORDER = 6  # Gauss points along each axis of a cell
_MOST_CUT_AXES = 3  # beyond these, cells along a boundary are too many, and rules are Monte Carlo
_MOST_TENSOR_AXES = 4  # the same for a product of Gauss rules
_SURPLUS = 4  # weighted points from which each evenly spread one is picked
_MOST_LINES = 2**20  # tried in search of a place that has no cells
ENOUGH = 0.8  # of the points that were asked for
_MOST_GROWTH = 30  # of the trials from one round to the next, since a few hits say little of the odds
_SPARE = 1.05  # so that the next round seldom falls just short
_SLABS = 32  # along each axis, by which such a place is boxed in


class DomainSubset(ABC):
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
    def rule(self, lower: Floats, upper: Floats, order: int = _ORDER) -> QuadratureRule:
        """Gauss rules over its part in each of some boxes, by whose numbers the points are labelled.

        All the boxes must be flat along the same axes, if any. Those are not integrated over, so faces serve as well.
        """

    @abstractmethod
    def quadrature(self, count: int, edges: Mapping[str, Floats] | None = None) -> QuadratureRule:
        """About `count` points, or as many more as its shape and the `edges`, which no cell may cross, call for."""

    @abstractmethod
    def scatter(self, count: int, random: np.random.Generator, graded: float = 0.0) -> QuadratureRule:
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


class ImplicitSubset(DomainSubset):
    """A box, or a face of it, that inequalities cut. With a `surface`, only the boundary of that level counts.

    Points that fail the test `keeps` are dropped from every rule, though `cover` still counts them.
    """

    def __init__(
        self,
        statement: Statement,
        free: tuple[str, ...],
        fixed: Mapping[str, float],
        where: Expr,
        surface: Expr | None,
        keeps: Callable[[Floats], Mask] | None = None,
    ) -> None:
        """Gathers the levels that cut the box: those of the regions, and `where`.

        `_cut` flags the free coordinates that they depend on, and `_directions` are the axes of the random lines.

        The subset extends along the `free` coordinates, at the `fixed` values of others. `where` is 1 on the part that
        counts and 0 elsewhere.
        """
        self._keeps = keeps
        self._names = statement.coordinates
        self.free = np.isin(self._names, free)
        self.dimensions = len(free) - (surface is not None)
        spans = [
            bounds if name in free else [fixed.get(name, sum(bounds) / 2)] * 2
            for name, bounds in statement.domain.items()
        ]
        self._lower, self._upper = np.array(spans, dtype=np.float64).T[:, None]
        levels = bounding_levels(statement, free, fixed, surface)
        levels += [] if where == 1 else [_as_level(where)]
        self._shape = shape_of(statement, levels, surface) if levels or surface is not None else None
        self._cut = self.free & (self._shape.active if self._shape else False)
        self._directions = np.flatnonzero(self._cut & (np.isin(self._names, statement.space) | (surface is None)))
        self._is_surface = surface is not None

    @property
    def is_box(self) -> bool:
        """Whether no level cuts it and no test drops points, so that it fills the box of its free coordinates."""
        return self._shape is None and self._keeps is None

    def cover(self) -> tuple[Floats, Floats, Floats]:
        """The corners of boxes that hold the subset, and its measure in each, by which random points are shared out."""
        return self._cover

    @cached_property
    def _cover(self) -> tuple[Floats, Floats, Floats]:
        """Worked out once: see `cover`."""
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

    def rule(self, lower: Floats, upper: Floats, order: int = _ORDER) -> QuadratureRule:
        """Gauss rules over its part in each box, after that is halved until the boundary is simple in every cell."""
        lower, upper = np.where(self.free, lower, self._lower), np.where(self.free, upper, self._upper)
        with np.errstate(all="ignore"):
            cells = self._shape.cells(lower, upper) if self._shape else Boxes(lower, upper, np.arange(len(lower)))
            return self._rule(cells, order)

    def quadrature(self, count: int, edges: Mapping[str, Floats] | None = None) -> QuadratureRule:
        """Gauss rules on the cover's boxes, cut evenly and at the `edges`. In many dimensions it is `scatter`."""
        if self._cut.sum() > _MOST_CUT_AXES or self.free.sum() > _MOST_TENSOR_AXES:
            return self.scatter(count, np.random.default_rng(0))
        side = count ** (1 / max(1, self.dimensions))
        order = int(np.clip(side, 2, _ORDER))
        (lower, upper, _) = self._cover
        for axis in np.flatnonzero(self.free).tolist() if len(lower) else ():
            first, last = lower[:, axis].min(), upper[:, axis].max()
            even = np.linspace(first, last, max(1, round(side / order)) + 1)
            cuts = np.union1d(even, (edges or {}).get(self._names[axis], ()))
            lower, upper = _sliced(lower, upper, axis, cuts)
        with np.errstate(all="ignore"):
            return self._rule(Boxes(lower, upper, np.zeros(len(lower), dtype=np.intp)), order)

    def scatter(self, count: int, random: np.random.Generator, graded: float = 0.0) -> QuadratureRule:
        """About `count` weighted points on random lines through the cover, with more lines until enough of them hit.

        A line gives its crossings of a surface, or points on its segments inside a volume. Random points would never
        lie on a surface, and would seldom hit a thin wall.
        """
        lower, _, measures = self._cover
        if not len(measures):
            return QuadratureRule(lower, measures, np.arange(0))
        odds = (1 - graded) * measures / measures.sum() + graded / len(measures)
        lines = count if self.free.any() else 1
        while True:
            with np.errstate(all="ignore"):
                rule = self._kept(self._on_lines(lines, odds, random))
            most = max(_MOST_LINES, count)
            if len(rule.weights) >= ENOUGH * count or not self.free.any() or lines >= most:
                break
            lines = min(most, more_trials(lines, len(rule.weights), count))
        if not len(rule.weights) and self._keeps is None:
            raise ProblemError(f"a region in {self._cut.sum()} coordinates is too small a part of its box to be found.")
        return rule

    def _on_lines(self, count: int, odds: Floats, random: np.random.Generator) -> QuadratureRule:
        """Points on that many lines, each through a box of the cover that is drawn with these odds."""
        lower, upper, _ = self._cover
        box = np.searchsorted(np.cumsum(odds)[:-1], (random.random() + np.arange(count)) / count)
        lower, upper = lower[box], upper[box]
        shares = np.zeros(lower.shape)
        shares[:, self.free] = kronecker_points(count, int(self.free.sum()), random)
        starts = QuadratureRule(
            lower + shares * (upper - lower), self._volumes(lower, upper) / (count * odds[box]), box
        )
        if self._shape is None or not len(self._directions):
            return starts
        # The two sides of a surface differ along some axis. A volume needs only one, but its thin parts favour none.
        parts = []
        directions = self._directions
        for turn, axis in enumerate(directions.tolist()):
            chosen = np.arange(turn, count, len(directions))
            first, last = starts.points[chosen], starts.points[chosen]
            first[:, axis] = lower[chosen, axis]
            last[:, axis] = upper[chosen, axis]
            found = self._shape.along_lines(first, last, axis, shares[chosen, axis], self.free)
            line = chosen[found.cell]
            weights = found.weights * starts.weights[line] / (upper - lower)[line, axis]
            parts.append(
                QuadratureRule(found.points, weights * (len(directions) if self._is_surface else 1), box[line])
            )
        return QuadratureRule.joined(parts)

    def _rule(self, cells: Boxes, order: int) -> QuadratureRule:
        """Gauss rules on cells that are already simple enough, labelled by the cells' owners."""
        lower = cells.lower
        upper = cells.upper
        own = np.arange(len(cells.lower))
        whole = QuadratureRule(lower, np.ones(len(own)), own)
        rule = self._shape.rule(replace(cells, owner=own), order) if self._shape else whole
        for axis in np.flatnonzero((upper > lower).any(0) & ~self._cut).tolist():
            rule = gauss_points(rule, (upper - lower)[rule.cell, axis], axis, order)
        return self._kept(rule.within(cells.owner))

    def _kept(self, rule: QuadratureRule) -> QuadratureRule:
        """Without the points that fail the test `keeps`."""
        return rule if self._keeps is None or not len(rule.weights) else rule[self._keeps(rule.points)]

    def _volumes(self, lower: Floats, upper: Floats) -> Floats:
        """The measure of each box along the free coordinates."""
        return (upper - lower)[:, self.free].prod(1)

    def _boxed_in(self, shape: ImplicitShape) -> tuple[Floats, Floats]:
        """The least box around the place that enclosures over slabs can show. There is none if the place is empty.

        A slab is one of `_SLABS` equal slices of the box across an axis. Those that interval arithmetic shows to miss
        the shape are trimmed off, until a round no longer halves any side.
        """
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


def more_trials(trials: int, hits: int, wanted: int) -> int:
    """How many random trials to make next, when so many gave too few hits."""
    return int(trials * min(_MOST_GROWTH, _SPARE * wanted / max(1, hits)))


@lru_cache(maxsize=64)
def _measured_cells(shape: ImplicitShape, lower: tuple[float, ...], upper: tuple[float, ...]) -> tuple[Boxes, Floats]:
    """The cells that hold some of a shape, and how much. The windows of a march share them."""
    with np.errstate(all="ignore"):
        cells = shape.cells(np.array([lower]), np.array([upper]))
        rule = shape.rule(replace(cells, owner=np.arange(len(cells))), 2)
    measures = np.bincount(rule.cell, rule.weights, len(cells)).astype(np.float64)
    return cells[measures > 0], measures[measures > 0]


def bounding_levels(
    statement: Statement, free: Sequence[str], fixed: Mapping[str, float], surface: Expr | None
) -> list[Expr]:
    """The levels of the regions that bound a place with these free and fixed coordinates, other than `surface`.

    A region says nothing about a place that lacks its coordinates, such as one of time alone.
    """
    absent = [symbol(name) for name in statement.coordinates if name not in free and name not in fixed]
    others = [level for level in statement.regions.values() if level != surface]
    return [level for level in others if level.has(*map(symbol, free)) and not level.has(*absent)]


def _as_level(where: Expr) -> Expr:
    """A `where` of ones and zeros as a level: 1 where it holds, and -1 elsewhere."""
    if isinstance(where, If):
        return If(where.args[0], *map(_as_level, where.args[1:]))
    return 2 * where - 1


def _sliced(lower: Floats, upper: Floats, axis: int, cuts: Floats) -> tuple[Floats, Floats]:
    """The boxes, cut across an axis at these increasing places."""
    first: Indices = np.searchsorted(cuts, lower[:, axis], side="right")
    inner = np.maximum(np.searchsorted(cuts, upper[:, axis]) - first, 0)
    box, rank = enumerated(inner + 1)
    lower = lower[box]
    upper = upper[box]
    ends = first[box] + rank
    lower[rank > 0, axis] = cuts[ends[rank > 0] - 1]
    upper[rank < inner[box], axis] = cuts[ends[rank < inner[box]]]
    return lower, upper
