"""The cells on which a formula of the coordinates is too steep for a few nodes to follow, found by enclosures.

Every operation of the formula is enclosed on each cell, with its slopes. A cell is cut while some operation could
cross its whole range in a small part of the cell, unless that range is negligible. Where an operation jumps, kinks or
is infinitely steep, slopes say nothing: there its enclosure is compared with what points around the cell show.
See Moore, Kearfott and Cloud, Introduction to Interval Analysis (SIAM, 2009).

An enclosure is a bound by interval arithmetic that holds all over a cell. A node is here an operation in the formula's
graph, and its row is its number there. `If(level, a, b)` is a where its level is positive, and b elsewhere. The
indicator of that jump is `If(level, 1, 0)`. A node is rough on a cell if it may jump, kink or be infinitely steep
there. It matters there if it can affect the formula's value. It demands a cut of a cell that is too wide to resolve it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.enclosure.subterms import denominator, is_low_degree, signed
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.kernel.interval_forms import kink
from pdsl.language.statement import Statement
from pdsl.language.symbols import Floor, If, symbol, symbols_in
from pdsl.numerics.bisection import Boxes, Flags, bisect
from pdsl.numerics.point_sets import kronecker_points

_STEEPEST = 8  # slope times half width, over range: a Gaussian gets cells of three widths, a sine of five periods
# The same in several variables, whose slopes are enclosed more loosely. A spot still gets cells of eight widths or
# less, and a ridge crosses many lines of nodes.
_STEEPEST_ACROSS = 48
_NEGLIGIBLE = 1e-10  # of an operation's largest value
_NEARLY_ZERO = 0.01  # of its largest value: the argument of a root or a logarithm, which is then as good as rough
_HUGE = 1e17  # beside this, one is lost in rounding
_POINTS = 64  # around a rough cell,
_OUTLIERS = 7  # of which this many at each extreme are passed over, so that a lucky hit does not count as seeing
_ROOM = 4  # times the range that the points show: what an enclosure may overestimate by
_SURROUNDINGS = 3  # widths of a cell, so that a jump which only clips its corner is seen beside it
_TIP = 8  # the corners of a shape are followed down to cells this many times smaller than the shape
_CANCELLING = 4  # times less than its enclosure, that a sum of functions may really vary
_MOST_BOXES = 400_000  # about a second. Data that need more would need a grid of millions of nodes.


class TooSteep(Exception):
    """More cells would be needed than any solver could use."""


@dataclass(frozen=True)
class SteepCells:
    """Cells that must be cut, with the axes to cut as (cells, axes). They nest, from the largest down."""

    boxes: Boxes
    axes: Flags


def steep_cells(statement: Statement, formula: Expr, names: Sequence[str], cells: Boxes) -> SteepCells:
    """The cells, among these and their parts, that must be cut for a few points in each to follow the formula.

    The formula depends only on the variables `names`, which are the cells' axes. No cuts are made toward a pole.
    """
    search = _SteepnessSearch(_Operations(statement, formula, names), cells)
    leaves = bisect(cells, search.examine, most=_MOST_BOXES)
    if len(leaves.abandoned):
        raise TooSteep
    return search.found(leaves.narrowest)


class _Operations:
    """The formula as a graph, in which every node comes before its operands."""

    def __init__(self, statement: Statement, formula: Expr, names: Sequence[str]) -> None:
        """Lists and compiles the nodes. The `is_` flags have an entry for each, and `depends` is (nodes, variables).

        `names` are the formula's variables. `root` is the row of the whole formula, and `steepest` is each node's limit
        on its slope times a cell's half width, over its range.
        """
        self.statement = statement
        self.variables = [symbol(name) for name in names]
        visited: dict[Expr, None] = {}
        self._visit(formula, visited)
        self.nodes = list(reversed(visited))
        # The indicator of each jump is a node of its own, since another branch could mask it.
        self.switches = [node for node in self.nodes if isinstance(node, If)]
        self.indicators = {If(node.args[0], 1, 0): node for node in self.switches if not kink(node)}
        self.nodes = [node for node in self.indicators if node not in self.nodes] + self.nodes
        self.index = {node: row for row, node in enumerate(self.nodes)}
        self.root = self.index[formula]
        self.kernel = Kernel(statement, self.nodes, self.variables)
        varying = frozenset(self.variables)
        self.is_low_degree = np.array([is_low_degree(node, varying) for node in self.nodes])
        self.is_sum_or_product = np.array([node.is_Add or node.is_Mul for node in self.nodes])
        self.is_indicator = np.array([node in self.indicators for node in self.nodes])
        self.depends = np.array(
            [[name in own for name in self.variables] for own in (symbols_in(n) for n in self.nodes)]
        )
        self.steepest = np.where(self.depends.sum(axis=1) > 1, _STEEPEST_ACROSS, _STEEPEST)[:, None, None]

    def _visit(self, node: Expr, visited: dict[Expr, None]) -> None:
        """Adds the nodes that vary to `visited`, each after its operands."""
        if node not in visited and not symbols_in(node).isdisjoint(self.variables):
            for part in node.args:
                self._visit(part, visited)
            visited[node] = None

    def operands(self, row: int) -> list[tuple[int, int]]:
        """The position and the row of each operand that varies."""
        return [(place, self.index[part]) for place, part in enumerate(self.nodes[row].args) if part in self.index]

    @cached_property
    def denominators(self) -> Kernel:
        """For each node, what makes it infinite by vanishing; one if nothing does."""
        parts = [denominator(node) for node in self.nodes]
        return Kernel(self.statement, [sympy.S.One if part is None else signed(part) for part in parts], self.variables)


class _Enclosures:
    """The enclosure of every node on some cells, as (nodes, cells).

    `change` is (nodes, axes, cells): a bound on the slope along each axis, times half the cell's width.
    """

    def __init__(self, operations: _Operations, boxes: Boxes) -> None:
        """Encloses all the nodes on these cells.

        `lower` and `upper` are the bounds, and `centre` is the value at a cell's middle. A node is `regular` where it
        cannot jump or be infinitely steep, and `bounded` where its enclosure is finite.
        """
        shape = len(operations.nodes), len(boxes)
        self.lower, self.upper, self.centre = np.empty((3, *shape))
        self.regular = np.empty(shape, bool)
        self.change = np.empty((shape[0], len(operations.variables), shape[1]))
        for row, bounds in enumerate(operations.kernel.enclose(*boxes.variables())):
            assert bounds.slopes is not None
            self.lower[row] = bounds.lower
            self.upper[row] = bounds.upper
            self.centre[row] = bounds.centre
            self.regular[row] = bounds.regular
            self.change[row] = bounds.slopes.magnitude
        self.width = self.upper - self.lower
        self.bounded = np.isfinite(self.width)


class _SteepnessSearch:
    """The test that the bisection puts to each cell. It remembers the cells that failed, and on which nodes."""

    def __init__(self, operations: _Operations, cells: Boxes) -> None:
        """Starts a search for the formula's `operations` within these cells, whose bounding box is `ends`.

        `cut` collects the cells that failed, each batch with its demands as (cells, nodes, axes).
        """
        self.operations = operations
        self.ends = cells.lower.min(axis=0), cells.upper.max(axis=0)
        self.sizes = np.zeros((len(operations.nodes), 1))  # the largest values met so far
        self.seen_volumes = np.zeros((len(operations.nodes), 1))  # of the largest cells in which roughness was seen
        self.cut: list[tuple[Boxes, Flags]] = [(cells[:0], np.zeros((0, *operations.depends.shape), bool))]

    def examine(self, boxes: Boxes) -> Flags:
        """As (cells, axes): the axes along which each cell is to be cut."""
        demands = self._demands(boxes)
        axes = np.asarray(demands.any(axis=1))
        wanted = axes.any(axis=1)
        self.cut.append((boxes[wanted], demands[wanted]))
        return axes

    def found(self, singular: Boxes) -> SteepCells:
        """The cells that were cut, without those that only led to a `singular` point: solvers grade toward it."""
        boxes = Boxes.joined([boxes for boxes, _ in self.cut])
        demands = np.concatenate([demands for _, demands in self.cut])
        if len(singular):
            with np.errstate(all="ignore"):
                unsettled = np.asarray(self._demands(singular).any(axis=2))
            for middle, nodes in zip(singular.middles, unsettled):
                near = (np.abs(boxes.middles - middle) <= _SURROUNDINGS * boxes.widths).all(axis=1)
                demands[np.ix_(near, nodes)] = False
        axes = np.asarray(demands.any(axis=1))
        return SteepCells(boxes[axes.any(axis=1)], axes[axes.any(axis=1)])

    def _demands(self, boxes: Boxes) -> Flags:
        """As (cells, nodes, axes): along which axes each node wants each cell cut.

        A smooth node does so where it is too steep for its range. A rough or unbounded one does so where sample points
        may have missed something.
        """
        operations = self.operations
        bounds = _Enclosures(operations, boxes)
        matters = self._mattering(bounds) & ~operations.is_low_degree[:, None]
        rough, levels = self._rough(bounds, matters)
        smooth = matters & bounds.bounded & ~rough
        demands = smooth[:, None] & (bounds.change > operations.steepest * self._ranges(bounds)[:, None])
        demands &= bounds.change >= bounds.change.max(axis=1, keepdims=True) / _STEEPEST
        doubtful = np.zeros_like(matters)
        if (watched := matters & bounds.bounded & rough).any():
            # A sum or a product hides nothing more if only one term is rough, or if all have one and the same jump.
            count = sum(levels.values())
            rough_operands = np.array(
                [rough[[part for _, part in operations.operands(row)]].sum(axis=0) for row in range(len(rough))]
            )
            several = (count > 1) | ((count == 0) & (rough_operands > 1))
            doubtful |= self._unseen(boxes, bounds, watched & (several | ~operations.is_sum_or_product[:, None]))
        if (unbounded := matters & ~bounds.bounded).any():
            doubtful |= self._maybe_finite(boxes, bounds, unbounded)
        if doubtful.any():
            axes = operations.depends[:, :, None] & self._across(bounds, levels)
            axes |= operations.depends[:, :, None] & ~axes.any(axis=1, keepdims=True)
            demands |= doubtful[:, None] & axes
        return demands.transpose(2, 0, 1)

    def _mattering(self, bounds: _Enclosures) -> Flags:
        """As (nodes, cells): where each node can affect the formula's value.

        That is where the `If`s around it may select it, and neither it nor a node that holds it is as good as constant.
        It also updates `sizes`.
        """
        operations = self.operations
        in_use, at_centre = np.zeros((2, *bounds.lower.shape), bool)
        in_use[operations.root] = at_centre[operations.root] = True
        for row in range(operations.root, len(operations.nodes)):
            values = np.abs(bounds.centre[row])
            self.sizes[row] = max(self.sizes[row, 0], values.max(initial=0, where=at_centre[row] & (values < np.inf)))
            in_use[row] &= ~(bounds.width[row] <= _NEGLIGIBLE * self.sizes[row])
            node = operations.nodes[row]
            level = operations.index.get(node.args[0]) if isinstance(node, If) else None
            for place, operand in operations.operands(row):
                taken, taken_at_centre = in_use[row], at_centre[row]
                if level is not None and place:
                    taken = taken & (bounds.upper[level] > 0 if place == 1 else bounds.lower[level] <= 0)
                    taken_at_centre = taken_at_centre & ((bounds.centre[level] > 0) == (place == 1))
                in_use[operand] |= taken
                at_centre[operand] |= taken_at_centre
        for indicator, switch in operations.indicators.items():
            row = operations.index[indicator]
            in_use[row] |= in_use[operations.index[switch]] & (bounds.width[row] > 0)
        return in_use

    def _ranges(self, bounds: _Enclosures) -> Floats:
        """As (nodes, cells): the range against which each node's slope is judged, which is its enclosure's width.

        A sum of several functions gets less, since they may cancel: two steps leave a bump lower than either.
        """
        operations = self.operations
        ranges = bounds.width.copy()
        for row, node in enumerate(operations.nodes):
            if node.is_Add and not operations.is_low_degree[row]:
                curved = [operand for _, operand in operations.operands(row) if not operations.is_low_degree[operand]]
                if len(curved) > 1:
                    ranges[row] = np.maximum(ranges[row] / _CANCELLING, _NEGLIGIBLE * self.sizes[row])
        return ranges

    def _rough(self, bounds: _Enclosures, matters: Flags) -> tuple[Flags, dict[int, Flags]]:
        """Where each node may not be smooth, as (nodes, cells); and the cells where each level may switch, by row."""
        operations = self.operations
        rough = ~bounds.regular
        levels: dict[int, Flags] = {}
        for row in reversed(range(len(operations.nodes))):
            node = operations.nodes[row]
            is_root = isinstance(node, sympy.log) or (node.is_Pow and not node.exp.is_integer)
            if is_root and (base := operations.index.get(node.args[0])) is not None:
                rough[row] |= bounds.lower[base] < _NEARLY_ZERO * bounds.upper[base]
            if isinstance(node, If) and (level := operations.index.get(node.args[0])) is not None:
                undecided = (bounds.lower[level] <= 0) & (bounds.upper[level] > 0)
                rough[row] |= undecided
                level = min(level, operations.index.get(-node.args[0], level))
                levels[level] = levels.get(level, np.False_) | (undecided & matters[row])
            for _, operand in operations.operands(row):
                rough[row] |= rough[operand] & matters[operand]
        for row, node in enumerate(operations.nodes):
            if isinstance(node, Floor):
                levels[operations.index[node.args[0]]] = matters[row]
        return rough, levels

    def _unseen(self, boxes: Boxes, bounds: _Enclosures, watched: Flags) -> Flags:
        """As (nodes, cells): where a `watched` node's enclosure goes far beyond what points around the cell show.

        Such a cell may hold a shape that is smaller than the spacing of the points.
        """
        cells = watched.any(axis=0)
        boxes, watched = boxes[cells], watched[:, cells]
        lower = np.maximum(boxes.middles - _SURROUNDINGS * boxes.widths / 2, self.ends[0])
        upper = np.minimum(boxes.middles + _SURROUNDINGS * boxes.widths / 2, self.ends[1])
        points = lower.T[:, :, None] + (upper - lower).T[:, :, None] * _scatter(len(lower.T))[:, None, :]
        beyond = np.zeros_like(watched)
        for row, values in enumerate(self.operations.kernel(*points)):
            if watched[row].any():
                ranked = np.sort(values, axis=1)  # with NaN, from outside a branch's own side, last
                count = np.sum(~np.isnan(ranked), axis=1)
                spare = _OUTLIERS * count // _POINTS
                least, most = (ranked[np.arange(len(ranked)), rank] for rank in (spare, count - 1 - spare))
                room = _ROOM * (most - least) + _NEGLIGIBLE * self.sizes[row]
                beyond[row] = (bounds.lower[row, cells] < least - room) | (bounds.upper[row, cells] > most + room)
        volumes = (boxes.widths / (self.ends[1] - self.ends[0])).prod(axis=1)
        seen = np.where(watched & ~beyond, volumes, 0.0).max(axis=1, keepdims=True, initial=0.0)
        self.seen_volumes = np.maximum(self.seen_volumes, seen)
        # No cut lets points see more of a sharp corner, which only a combination of switches has.
        is_tip = volumes * _TIP ** len(lower.T) < self.seen_volumes
        is_tip &= ~self.operations.is_indicator[:, None] & bool(self.operations.indicators)
        unseen = np.zeros(bounds.lower.shape, bool)
        unseen[:, cells] = watched & beyond & ~is_tip
        return unseen

    def _maybe_finite(self, boxes: Boxes, bounds: _Enclosures, unbounded: Flags) -> Flags:
        """As (nodes, cells): where an operation is unbounded on bounded operands, yet no sample shows a pole.

        It may be a high, finite peak that the enclosure overestimates, so the cell is worth cutting.
        """
        operations = self.operations
        shares = _corners_and_scatter(boxes.lower.shape[1])[:, None, :]
        points = boxes.lower.T[:, :, None] * (1 - shares) + boxes.upper.T[:, :, None] * shares
        doubtful = np.zeros_like(unbounded)
        for row, (values, divisors) in enumerate(zip(operations.kernel(*points), operations.denominators(*points))):
            if unbounded[row].any():
                divisors = np.broadcast_to(divisors, values.shape)
                vanishes = (np.fmin.reduce(divisors, axis=1) <= 0) & (np.fmax.reduce(divisors, axis=1) >= 0)
                operands = [operand for _, operand in operations.operands(row)]
                is_source = unbounded[row] & bounds.bounded[operands].all(axis=0)
                # An overflow is followed only where it sets in: that is where a sigmoid has its step.
                is_huge = np.minimum(np.abs(bounds.lower[row]), np.abs(bounds.upper[row])) > _HUGE
                is_huge &= (bounds.lower[row] > 0) | (bounds.upper[row] < 0)
                doubtful[row] = is_source & ~vanishes & ~(is_huge & np.isinf(values).any(axis=1))
        return doubtful

    def _across(self, bounds: _Enclosures, levels: dict[int, Flags]) -> Flags:
        """As (axes, cells): the axes along which a level that may switch changes at least half as much as any."""
        axes = np.zeros(bounds.change.shape[1:], bool)
        for level, undecided in levels.items():
            change = bounds.change[level]
            axes |= undecided & ~(change < change.max(axis=0) / 2)
        return axes


@cache
def _scatter(dimensions: int) -> Floats:
    """Evenly spread points of the unit cube, as (axes, points)."""
    return kronecker_points(_POINTS, dimensions).T


@cache
def _corners_and_scatter(dimensions: int) -> Floats:
    """The corners of the unit cube, or some where they are many, and then the points of `_scatter`."""
    corners = list(product((0.0, 1.0), repeat=dimensions))
    return np.concatenate([np.transpose(corners[:: 1 + len(corners) // (_POINTS + 1)]), _scatter(dimensions)], axis=1)
