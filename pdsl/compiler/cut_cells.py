"""Quadrature over cells that level sets cut.

Cells are halved until every smooth piece of the boundary is the graph of a height function along one axis. The
integral is then taken along that axis, between roots, and over the cell's base in the same way. The method is that of
R. I. Saye, "High-order quadrature methods for implicitly defined surfaces and volumes in hyperrectangles", SIAM J.
Sci. Comput. 37 (2015). Here every test on a cell is an interval enclosure, so no part is lost for being small.

A level is a function of the coordinates that is positive inside the shape. A piece is one of the smooth functions that
it is made of, and a cut is a piece that may vanish in a given cell. A cell is crowded if its pieces have too many
branches to list. A height is the axis that is integrated along first, on lines that start from the base, the face
across it. A stretch is a part of such a line between roots. Steadiness is a slope's least size over its greatest in a
cell, and is negative if the slope may change sign. A hair is a distance of some hundred rounding errors.

`lower` and `upper` are the corners of cells, as (cells, coordinates). Lines are held as a `QuadratureRule` of their
starting points.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.height_directions import (
    STEADY,
    SlopeBounds,
    any_by_cell,
    cell_heights,
    least_by_cell,
    length_steadiness,
    piece_heights,
)
from pdsl.compiler.levelsets import CellPieces, Indices, Mask, SmoothPieces, ends, intervals
from pdsl.compiler.line_rules import QuadratureRule, gauss_points, roots_on_lines
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.language.symbols import Floor, If, symbol
from pdsl.numerics.bisection import Boxes, bisect

_HAIR = 256  # units in the last place of a coordinate: places that are closer than this are one
_UNEVEN = 0.618  # between the shifts of a box's two ends, so that no halving of it falls on a round number
_MOST_UNSTEADY = 10_000  # cells of one size that are halved only for the accuracy of their rule
_MOST_CROSSED = 2_000  # the same for cells on an edge, where two surfaces meet and the rule is of low order
_FINEST_CORNER = 2.0**-24  # of a given box: halving a corner further would only improve a rule that is already near
_FINEST_BASE = 2.0**-12  # of a cut cell: below this, a surface that grazes one of its faces is not followed
_FINEST_AT_A_BRANCH_CUT = 2.0**-11  # of a given box: along the jump of an angle, no enclosure ever settles a switch
_FEW_CUTS = 8  # in a cell, whose pairs are worth testing for a crossing
_NEARLY_WIDEST = 0.7  # of a cell's widest side: above a half, so that cells stay about square


class ImplicitShape:
    """The set where all `levels` are positive. With a `surface`, it is the part of that level's zero set in there.

    `active` flags the coordinates that the levels depend on.
    """

    def __init__(self, statement: Statement, levels: Sequence[Expr], surface: Expr | None = None) -> None:
        """Compiles the levels and their smooth pieces. The surface's own level, if any, comes first."""
        self._has_surface = surface is not None
        levels = [*([] if surface is None else [surface]), *levels]
        self._levels = Kernel(statement, levels, [*map(symbol, statement.coordinates)])
        self._pieces = SmoothPieces(statement, levels)
        self._has_angle = np.bool_(any(term.has(sympy.atan2) for level in levels for term in level.atoms(Floor, If)))
        self._space = np.isin(statement.coordinates, statement.space)
        self.active = np.array([sympy.Tuple(*levels).has(symbol(name)) for name in statement.coordinates])
        bounds = np.array(list(statement.domain.values()), dtype=np.float64).T
        self.hair = _HAIR * np.spacing(np.abs(bounds).max(0))
        self._bounds = np.where(self.active, bounds, [[-np.inf], [np.inf]])

    def cells(self, lower: Floats, upper: Floats) -> Boxes:
        """Parts of the boxes that cover the shape in them, each simple enough for a Gauss rule."""
        if self._has_surface:
            # A surface that lies on a face between two boxes then belongs to one, and one on the domain's face is kept.
            shift = self.hair * (self.active & (upper > lower))
            lower, upper = lower + np.where(lower <= self._bounds[0], -_UNEVEN * shift, shift), upper + shift
        given = Boxes.of(lower, upper)
        leaves = bisect(
            given, lambda part: self._to_halve(part.lower, part.upper, _shares(part, given)), smallest=self.hair
        )
        if len(leaves.abandoned):
            raise ProblemError("the region is too thin or too intricate: its boundary needs more than a million cells.")
        cells = Boxes.joined([leaves.settled, leaves.narrowest])
        return cells[self.meets(cells.lower, cells.upper)[0]]

    def meets(self, lower: Floats, upper: Floats) -> tuple[Mask, Mask]:
        """Which boxes may hold some of the shape, and which of them may also hold something else."""
        least, most = ends(self._levels.enclose(*intervals(lower, upper)), len(lower))
        meets: Mask = np.all(most >= 0, axis=1) & ((least[:, 0] <= 0) | (not self._has_surface))
        return meets, meets & (self._has_surface | np.any(least < 0, axis=1))

    def rule(self, cells: Boxes, order: int) -> QuadratureRule:
        """A rule over the shape within these cells, with `order` Gauss points along each `active` axis of each.

        The points are labelled by the cells' owners. The other coordinates are left at the cells' lower ends.
        """
        lower, upper = cells.lower, cells.upper
        axes = np.flatnonzero(self.active & (upper > lower).any(0))
        whole = QuadratureRule(lower, np.ones(len(lower)), np.arange(len(lower)))
        if not len(axes) or not len(lower):
            return whole[self._holds(lower) & (not self._has_surface)].within(cells.owner)
        slope_bounds = self._slope_bounds(self._cuts(lower, upper)[0], lower, upper)
        parts = [whole[:0]]
        cuts = slope_bounds.cuts
        heights = piece_heights(slope_bounds) if self._has_surface else cell_heights(slope_bounds, len(lower), axes)[0]
        for axis in axes.tolist():
            chosen = np.unique(cuts.cell[heights == axis]) if self._has_surface else np.flatnonzero(heights == axis)
            lines = self._base(slope_bounds, lower, upper, chosen, axis, axes, order)
            if self._has_surface:
                spanned = self._space & (upper > lower).any(0)
                rule, cosines = self._on_surface(lines, cuts[heights == axis], lower, upper, axis, spanned)
                parts.append(replace(rule, weights=rule.weights / cosines))
            else:
                parts.append(gauss_points(*self._kept(lines, cuts, lower, upper, axis), axis, order))
        return QuadratureRule.joined(parts).within(cells.owner)

    def along_lines(self, starts: Floats, stops: Floats, axis: int, shares: Floats, free: Mask) -> QuadratureRule:
        """Weighted points for a Monte Carlo rule, on lines along an axis from `starts` to `stops`.

        Each stretch within the shape gets one point, at its line's entry of `shares` along it, weighted by its length.

        On a surface the points are its crossings, weighted by the normal's component along the axis. Summed over all
        axes, that gives the area (the Cauchy-Crofton formula), with no large weights where a line grazes.

        `free` flags the coordinates along which the shape extends, which are those that a surface's normal may have.
        """
        cells = self.cells(starts, stops)
        lower, upper = cells.lower, cells.upper
        cuts = self._cuts(lower, upper)[0]
        lines = QuadratureRule(lower, np.ones(len(lower)), np.arange(len(lower)))
        if self._has_surface:
            rule, cosines = self._on_surface(lines, cuts, lower, upper, axis, self._space & free)
            return replace(rule, weights=cosines).within(cells.owner)
        rule, lengths = self._kept(lines, cuts, lower, upper, axis)
        rule = rule.within(cells.owner)
        rule.points[:, axis] += lengths * shares[rule.cell]
        return replace(rule, weights=lengths)

    def _to_halve(self, lower: Floats, upper: Floats, shares: Floats) -> Mask:
        """The axes along which to halve each cell. `shares` are its sides, over those of the box it came from.

        A cell is halved if it is crowded or has no height. If there are few such cells, it is also halved where its
        slopes are unsteady or two pieces may cross. The result is (cells, coordinates).
        """
        cuts, crowded = self._cuts(lower, upper)
        slope_bounds = self._slope_bounds(cuts, lower, upper)
        count = len(lower)
        cell = slope_bounds.cuts.cell
        axes = np.flatnonzero(self.active & (upper > lower).any(0))
        if not len(axes):
            return np.zeros(lower.shape, dtype=bool)
        if self._has_surface:
            heights = piece_heights(slope_bounds)
            own = slope_bounds.steadiness[np.arange(len(cell)), heights]
            steadiness = least_by_cell(
                np.where(own < 0, own, np.minimum(own, length_steadiness(slope_bounds))), cell, count
            )
        else:
            heights, steadiness = cell_heights(slope_bounds, len(lower), axes)
            heights = heights[cell]
        halve = crowded | (steadiness < 0)
        if len(axes) > 1:
            halve |= _if_few(steadiness < STEADY, _MOST_UNSTEADY)
            crossed = self._may_cross(slope_bounds, heights, lower, upper) & (shares[:, axes].max(1) > _FINEST_CORNER)
            halve |= _if_few(crossed, _MOST_CROSSED)
        useful = np.where(crowded[:, None], self.active, any_by_cell(slope_bounds.moving, cell, count))
        halve &= ~self._has_angle | (shares[:, axes].max(1) > _FINEST_AT_A_BRANCH_CUT)
        return _widest(shares, useful & halve[:, None])

    def _cuts(self, lower: Floats, upper: Floats) -> tuple[CellPieces, Mask]:
        """The pieces in the cells that the boundary may cross, and which cells are crowded."""
        cut = self.meets(lower, upper)[1]
        cuts, too_many = self._pieces.cuts(lower[cut], upper[cut])
        crowded = cut.copy()
        crowded[cut] = too_many
        return replace(cuts, cell=np.flatnonzero(cut)[cuts.cell]), crowded

    def _slope_bounds(self, cuts: CellPieces, lower: Floats, upper: Floats) -> SlopeBounds:
        """The pieces that may vanish in their cells, with bounds on their slopes there."""
        least, most = self._pieces.enclose(cuts, lower[cuts.cell], upper[cuts.cell])
        free = np.isnan(cuts.pinned) & (upper > lower)[cuts.cell]
        vanishing = (least[:, 0] < 0) & (most[:, 0] > 0)
        least, most = (np.where(free, end[:, 1:], 0.0)[vanishing] for end in (least, most))
        small = np.minimum(np.abs(least), np.abs(most))
        large = np.maximum(np.abs(least), np.abs(most))
        steadiness = np.where((least < 0) & (most > 0), -1.0, np.where(large > 0, np.nan_to_num(small / large), 1.0))
        return SlopeBounds(cuts[vanishing], least, most, steadiness)

    def _may_cross(self, slope_bounds: SlopeBounds, heights: Indices, lower: Floats, upper: Floats) -> Mask:
        """The cells in which two pieces may vanish together, so that the integrand over the base kinks.

        Where both vanish so does any combination of them, and the one with the least slope is tested in the mean-value
        form. That tells apart the two sides of a thin shell in cells much larger than its thickness.
        """
        cuts = slope_bounds.cuts
        rows = np.arange(len(slope_bounds.cuts))
        crossed = np.bincount(cuts.cell, minlength=len(lower)) > _FEW_CUTS
        if self._has_surface:  # so that a small hole with flat sides gets cells of its own size
            sides = np.bincount(cuts.cell, ~self._pieces.is_switch[cuts.piece], len(lower))
            crossed |= sides > max(2, self.active.sum())
        if not (np.diff(cuts.cell) == 0).any():
            return crossed
        halves = (upper - lower)[cuts.cell] / 2
        values = self._pieces.at(cuts, lower[cuts.cell] + halves)[0]
        rise = halves * (slope_bounds.most + slope_bounds.least) / 2
        doubt = halves * (slope_bounds.most - slope_bounds.least) / 2
        for offset in range(1, _FEW_CUTS):
            a = rows[:-offset][cuts.cell[:-offset] == cuts.cell[offset:]]
            b = a + offset
            # A piece that does not vary along the other's height only cuts the base, which is exact.
            tangled = slope_bounds.moving[a, heights[b]] | slope_bounds.moving[b, heights[a]]
            if not self._has_surface:
                tangled &= slope_bounds.moving[a, heights[b]] & slope_bounds.moving[b, heights[a]]
            multiple = (rise[a] * rise[b]).sum(1) / np.square(rise[b]).sum(1)
            room = np.abs(rise[a] - multiple[:, None] * rise[b]) + doubt[a] + np.abs(multiple)[:, None] * doubt[b]
            apart = np.abs(values[a] - multiple * values[b]) > room.sum(1)
            crossed[cuts.cell[a[tangled & ~apart]]] = True
        return crossed

    def _base(
        self,
        slope_bounds: SlopeBounds,
        lower: Floats,
        upper: Floats,
        chosen: Indices,
        axis: int,
        axes: Indices,
        order: int,
    ) -> QuadratureRule:
        """A rule over the bases of the chosen cells, which is broken wherever a piece leaves by the top or bottom.

        `chosen` are the numbers of the cells whose height is `axis`, and `axes` are all those still to be integrated
        over. The base is integrated by the same method in one dimension less, with `order` Gauss points along each
        axis. The points start the lines along the height.
        """
        cuts = slope_bounds.cuts
        faces = []
        for end, rows in ((lower, np.ones(len(cuts), dtype=bool)), (upper, slope_bounds.moving[:, axis])):
            faces.append(cuts[rows])
            faces[-1].pinned[:, axis] = end[faces[-1].cell, axis]
        cuts = CellPieces.joined(faces).inherited(chosen)
        axes = axes[axes != axis]
        if not len(axes) or not len(chosen):
            return QuadratureRule(lower[chosen], np.ones(len(chosen)), chosen)

        def to_halve(part: Boxes) -> Mask:
            """The axes along which to halve each part of a base, so that it has a steady height of its own."""
            own = self._slope_bounds(cuts.inherited(part.owner), part.lower, part.upper)
            shares = _shares(part, given)
            halve = cell_heights(own, len(part.lower), axes)[1] < (STEADY if len(axes) > 1 else 0)
            useful = any_by_cell(own.moving, own.cuts.cell, len(part)) & (shares > _FINEST_BASE)
            return _widest(shares, useful & _if_few(halve, _MOST_UNSTEADY)[:, None])

        given = Boxes.of(lower[chosen], upper[chosen])
        parts = []
        leaves = bisect(given, to_halve, smallest=self.hair)
        cells = Boxes.joined([leaves.settled, leaves.narrowest, leaves.abandoned])
        own = self._slope_bounds(cuts.inherited(cells.owner), cells.lower, cells.upper)
        heights = cell_heights(own, len(cells.lower), axes)[0]
        for height in np.unique(heights):
            lines = self._base(own, cells.lower, cells.upper, np.flatnonzero(heights == height), height, axes, order)
            stretches = self._stretches(lines, own.cuts, cells.lower, cells.upper, height)
            parts.append(gauss_points(*stretches, height, order))
        return QuadratureRule.joined(parts).within(chosen[cells.owner])

    def _stretches(
        self, lines: QuadratureRule, cuts: CellPieces, lower: Floats, upper: Floats, axis: int
    ) -> tuple[QuadratureRule, Floats]:
        """The lines cut at every root: where each stretch starts, and its length."""
        rows, roots = roots_on_lines(self._pieces, self.hair, lines, cuts, lower, upper, axis)
        line = np.concatenate([np.arange(len(lines.cell))] * 2 + [rows.cell])
        places = np.concatenate([lower[lines.cell, axis], upper[lines.cell, axis], roots[:, axis]])
        order = np.lexsort((places, line))
        line = line[order]
        places = places[order]
        first = np.flatnonzero((np.diff(line) == 0) & (np.diff(places) > 0))
        stretches = lines[line[first]]
        stretches.points[:, axis] = places[first]
        return stretches, np.diff(places)[first]

    def _kept(
        self, lines: QuadratureRule, cuts: CellPieces, lower: Floats, upper: Floats, axis: int
    ) -> tuple[QuadratureRule, Floats]:
        """The stretches of the lines that lie in the shape: where each starts, and its length."""
        stretches, lengths = self._stretches(lines, cuts, lower, upper, axis)
        middles = stretches.points.copy()
        middles[:, axis] += lengths / 2
        kept = self._holds(middles)
        return stretches[kept], lengths[kept]

    def _on_surface(
        self, lines: QuadratureRule, cuts: CellPieces, lower: Floats, upper: Floats, axis: int, spanned: Mask
    ) -> tuple[QuadratureRule, Floats]:
        """The points at which the lines cross the surface, and the size of the unit normal's component along `axis` at
        each.

        Only roots at which the surface's level does change sign count. `spanned` flags the normal's coordinates.
        """
        rows, points = roots_on_lines(self._pieces, self.hair, lines, cuts, lower, upper, axis)
        order = np.lexsort((points[:, axis], rows.cell))
        rows = rows[order]
        points = points[order]
        step = np.zeros(points.shape)
        # A step to either side of a root, which is tiny beside the cell and yet beyond rounding.
        step[:, axis] = np.maximum(1e-9 * (upper - lower)[lines.cell[rows.cell], axis], self.hair[axis])
        kept = (self._values(points - step)[:, 0] > 0) != (self._values(points + step)[:, 0] > 0)
        kept &= self._holds(points)
        kept[1:] &= (np.diff(rows.cell) != 0) | (np.diff(points[:, axis]) > step[1:, axis])  # pieces that coincide
        on_face = (np.abs(points[:, axis, None] - self._bounds[:, axis]) < self.hair[axis]).any(1)
        kept &= ~(on_face & self._pieces.is_switch[rows.piece])  # as where mod starts again, outside the domain
        slopes = self._pieces.at(rows[kept], points[kept])[1]
        cosines = 1 / np.linalg.norm(np.nan_to_num(slopes / slopes[:, axis, None], nan=1.0)[:, spanned], axis=1)
        return replace(lines[rows.cell[kept]], points=points[kept].clip(*self._bounds)), cosines

    def _values(self, points: Floats) -> Floats:
        """The levels at points, as (points, levels)."""
        return np.column_stack([np.broadcast_to(level, len(points)) for level in self._levels(*points.T)])

    def _holds(self, points: Floats) -> Mask:
        """Which points satisfy all the levels but the surface's own."""
        return np.all(self._values(points)[:, self._has_surface :] >= 0, axis=1)


def shape_of(statement: Statement, levels: Sequence[Expr], surface: Expr | None) -> ImplicitShape:
    """The `ImplicitShape` of these levels, cached.

    Statements that agree in all that the levels read share one, as the time windows of one problem do.
    """
    read = sympy.Tuple(*levels, sympy.S.Zero if surface is None else surface)
    values = [
        (name, value) for name, value in {**statement.domain, **statement.parameters}.items() if read.has(symbol(name))
    ]
    key = (tuple(levels), surface, statement.coordinates, statement.space, tuple(values), statement.tables)
    return _shape_of(_Request(key, statement))


@dataclass(frozen=True)
class _Request:
    """The arguments of `_shape_of`, which compare by `key` alone."""

    key: tuple[Any, ...]
    statement: Statement = field(compare=False)


@lru_cache(maxsize=64)
def _shape_of(request: _Request) -> ImplicitShape:
    """Makes the shape, once for each key."""
    return ImplicitShape(request.statement, *request.key[:2])


def _if_few(marks: Mask, most: int) -> Mask:
    """The marks, or none if there are too many to afford."""
    return marks & (marks.sum() <= most)


def _shares(parts: Boxes, given: Boxes) -> Floats:
    """The sides of parts, over those of the given boxes that they came from."""
    return np.nan_to_num(parts.widths / given.widths[parts.owner])


def _widest(shares: Floats, useful: Mask) -> Mask:
    """The useful axes along which each cell is about its widest."""
    shares = shares * useful
    return useful & (shares > _NEARLY_WIDEST * shares.max(1, keepdims=True))
