"""A tensor-product grid of cells, laid out as one flat array, and averages of data over them.

Each axis has a ghost at either end. Where the axis is not periodic, the ghost is a node on the boundary, with no width.
An array over faces holds, for each cell, its lower face along an axis.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce

import numpy as np

from pdsl.compiler.conservation.stencils import diagonals
from pdsl.compiler.discontinuities.breaks import all_switches, is_jump, nudge, switches, switching_places
from pdsl.compiler.lengthscales.features import edges_for, feature_edges
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME, Statement
from pdsl.numerics.loops import Indices
from pdsl.numerics.polynomials import composite_gauss

Points = Mapping[str, Floats]

# Gauss points along each axis of a cell, by the number of axes. Two are exact for a sphere's weight.
_GAUSS_POINTS = {1: 4, 2: 3, 3: 2}
_MOST_POINTS = 1_000_000  # that are evaluated at once


@dataclass(frozen=True, eq=False)
class CellGrid:
    """Cells between `edges`, which has an array for each coordinate of the statement's space."""

    statement: Statement
    edges: tuple[Floats, ...]

    @cached_property
    def counts(self) -> tuple[int, ...]:
        return tuple(len(own) - 1 for own in self.edges)

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(count + 2 for count in self.counts)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def strides(self) -> tuple[int, ...]:
        """The distance to a neighbour along each axis, then that of a whole period, and then along each diagonal."""
        steps = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        periods = (step * count for step, count in zip(steps, self.counts))
        return (*steps, *periods, *(int(np.dot(steps, offset)) for offset in diagonals(len(steps))))

    @property
    def cells(self) -> range:
        """A range of places that holds all the cells, and the ghosts between their rows."""
        return range(self.strides[0], self.size - self.strides[0])

    def faces(self, axis: int) -> range:
        """A range of places that holds all the faces along an axis, and whose diagonal neighbours all exist."""
        first, second, *_ = *self.strides[: len(self.shape)], 0
        return range(first + second, self.size - (first if axis else second))

    @cached_property
    def description(self) -> str:
        return f"{' x '.join(map(str, self.counts))} cells"

    def place_of(self, cell: int) -> str:
        """The coordinates of a cell's centre, as text."""
        indices = enumerate(np.unravel_index(cell, self.shape))
        return ", ".join(f"{self.statement.space[axis]} = {self.nodes(axis)[index]:.4g}" for axis, index in indices)

    def is_periodic(self, axis: int) -> bool:
        return self.statement.space[axis] in self.statement.periodic

    def layer(self, axis: int, index: int) -> Indices:
        """The places that have this index along an axis, and are no ghosts along any other."""
        lines = [np.arange(1, count + 1) for count in self.counts]
        lines[axis] = np.array([index % self.shape[axis]])
        return np.ravel_multi_index(np.ix_(*lines), self.shape).ravel()

    def spread(self, axis: int, line: Floats, elsewhere: float | None = None) -> Floats:
        """The flat array of values that vary along one axis. The ghosts of the other axes may get another value."""
        full = np.broadcast_to(self._along(axis, line), self.shape).copy()
        for other in range(len(self.shape)) if elsewhere is not None else ():
            if other != axis:
                np.moveaxis(full, other, 0)[[0, -1]] = elsewhere
        return full.ravel()

    def _along(self, axis: int, line: Floats) -> Floats:
        return line.reshape([-1 if other == axis else 1 for other in range(len(self.shape))])

    def widths(self, axis: int) -> Floats:
        """The cells' widths along an axis, with those of the ghosts."""
        return np.pad(np.diff(self.edges[axis]), 1, "wrap" if self.is_periodic(axis) else "constant")

    def nodes(self, axis: int) -> Floats:
        """The cells' centres along an axis, between the two ends."""
        edges = self.edges[axis]
        return np.concatenate([edges[:1], (edges[1:] + edges[:-1]) / 2, edges[-1:]])

    @cached_property
    def volumes(self) -> Floats:
        """The product of each cell's widths, and zero at a ghost."""
        return reduce(np.multiply.outer, (np.pad(np.diff(own), 1) for own in self.edges)).ravel()

    def points(self, axis: int = 0, side: int = 0) -> Points:
        """An open grid of the centres, or along one axis of points just inside the lower (-1) or upper (1) faces."""
        lines = []
        for other, edges in enumerate(self.edges):
            step = nudge(edges[0], edges[-1])
            line = (edges[1:] + edges[:-1]) / 2
            if side and other == axis:
                line = edges[1:] - step if side > 0 else edges[:-1] + step
            ends = (line[-1:], line[:1]) if self.is_periodic(other) else (edges[:1] + step, edges[-1:] - step)
            lines.append(np.concatenate([ends[0], line, ends[1]]))
        return dict(zip(self.statement.space, np.ix_(*lines)))

    def flat(self, values: Floats) -> Floats:
        return np.broadcast_to(values, self.shape).ravel()

    def averages(self, function: Callable[[Points], Sequence[Floats]]) -> list[Floats]:
        """The mean over each cell of each of a function's results. A node on the boundary gets the value there.

        The quadrature is cut at every break and narrow feature of the statement's data.
        """
        rules = [self._rule(axis) for axis in range(len(self.shape))]
        (first, weights, starts), *others = rules
        rows = max(1, _MOST_POINTS * len(starts) // math.prod(len(rule[0]) for rule in rules))
        bounds = np.append(starts, len(first))
        slabs = []
        for row in range(0, len(starts), rows):
            part = slice(bounds[row], bounds[min(row + rows, len(starts))])
            own = [(first[part], weights[part], starts[row : row + rows] - part.start), *others]
            results = function(dict(zip(self.statement.space, np.ix_(*(rule[0] for rule in own)))))
            slabs.append([self._summed(result, own) for result in results])
        return [np.concatenate(parts).ravel() for parts in zip(*slabs)]

    def _summed(self, values: Floats, rules: Sequence[tuple[Floats, Floats, Indices]]) -> Floats:
        """The weighted means in each cell of values at the rules' points. Those of a constant are that constant."""
        values = np.array(values, float, ndmin=len(rules))
        for axis, (points, weights, starts) in enumerate(rules):
            if values.shape[axis] > 1 and values.strides[axis]:
                firsts = values.take(starts, axis)
                rest = values - firsts.repeat(np.diff(starts, append=len(points)), axis)
                values = firsts + np.add.reduceat(rest * self._along(axis, weights), starts, axis)
        return np.broadcast_to(values, [len(starts) for _, _, starts in rules])

    def _rule(self, axis: int) -> tuple[Floats, Floats, Indices]:
        """Quadrature along an axis: the points, their shares of their cells, and each cell's first point."""
        edges = self.edges[axis]
        step = nudge(edges[0], edges[-1])
        cuts = feature_edges(self.statement)[self.statement.space[axis]]
        cuts = cuts[distances_from(edges, cuts) > 4 * step]
        points, weights = composite_gauss(np.union1d(edges, cuts), _GAUSS_POINTS[len(self.shape)])
        owners = edges.searchsorted(points)
        weights = weights / np.diff(edges)[owners - 1]
        if self.is_periodic(axis):
            before, beyond = owners == owners[-1], owners == 1
            ends = [(points[before], weights[before]), (points[beyond], weights[beyond])]
        else:
            ends = [(edges[:1] + step, np.ones(1)), (edges[-1:] - step, np.ones(1))]
        owners = np.concatenate([np.zeros(len(ends[0][0])), owners, np.full(len(ends[1][0]), len(edges))])
        points, weights = (np.concatenate(parts) for parts in zip(ends[0], (points, weights), ends[1]))
        return points, weights, np.flatnonzero(np.diff(owners, prepend=-1))


def distances_from(edges: Floats, places: Floats) -> Floats:
    """The distance of each place from the nearest of the edges, which are in rising order."""
    after = edges.searchsorted(places).clip(1, len(edges) - 1)
    return np.minimum(np.abs(places - edges[after - 1]), np.abs(places - edges[after]))


@lru_cache(maxsize=8)
def material_edges(statement: Statement) -> tuple[Floats, ...]:
    """For each axis its ends, and the places where a coefficient jumps or one boundary condition gives way to another.

    These must be faces of cells. Jumps of the initial state need not, since it is averaged exactly.
    """
    found = {name: np.array(statement.domain[name]) for name in statement.space}
    for relation in statement.relations:
        if TIME not in relation.fixed:
            for switch in switches(statement, relation.written + relation.where, relation):
                if (name := switch.along(statement)) in found and is_jump(statement, switch.term):
                    found[name] = switching_places(statement, switch.term, switch.level, name, found[name])
    return tuple(found.values())


def jump_times(statement: Statement) -> Floats:
    """The start and the end, and the times between them at which some data jump."""
    found = np.array(statement.domain[TIME])
    for switch in all_switches(statement):
        if switch.along(statement) == TIME and is_jump(statement, switch.term):
            found = switching_places(statement, switch.term, switch.level, TIME, found)
    return found


def least_counts(statement: Statement) -> list[int]:
    """For each axis, how many even cells it takes to notice every feature of the data.

    A narrow feature of the initial state is not lost by averaging. One of an equation needs a cell as narrow as itself.
    """
    counts = {name: len(feature_edges(statement)[name]) for name in statement.space}
    coarse = dict(zip(statement.space, material_edges(statement))) | {TIME: np.array(statement.domain[TIME])}
    for equation in statement.equations:
        for name, edges in edges_for(statement, equation.residual, coarse).items():
            if name in counts and len(edges) > len(coarse[name]):
                # The median passes over the few cuts that close in on a kink or a singular point.
                counts[name] = max(counts[name], int(statement.length(name) / np.median(np.diff(edges))))
    return list(counts.values())


def cell_grid(statement: Statement, counts: Sequence[int], gradings: Sequence[Floats] | None = None) -> CellGrid:
    """A grid of about so many cells along each axis, with a face at each of the `material_edges`.

    A grading lists places between which there are equally many cells. Without one the cells are even.
    """
    edges = []
    for axis, (count, fixed) in enumerate(zip(counts, material_edges(statement))):
        places = fixed[[0, -1]] if gradings is None else gradings[axis]
        shares = np.linspace(0, 1, len(places))
        marks = np.interp(fixed, places, shares)
        pieces = [fixed[:1]]
        for start, stop, end in zip(marks, marks[1:], fixed[1:]):
            inner = np.linspace(start, stop, max(1, round(count * (stop - start))) + 1)[1:-1]
            pieces += [np.interp(inner, shares, places), np.array([end])]
        edges.append(np.concatenate(pieces))
    return CellGrid(statement, tuple(edges))
