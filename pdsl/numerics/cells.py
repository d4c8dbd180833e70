"""A tensor grid seen cell by cell, to search between its nodes."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pdsl.numerics.polynomials import Floats, Nodes, basis, exact_basis
from pdsl.numerics.stencils import along

_END = 1 - 1e-6  # a hair inside, where a level that is zero on the cell's edge has its sign
_ZOOM = np.linspace(-1, 1, 33)
_ZOOMS = 11  # which come down to rounding
_FEW = 64
_FLAT = 0.02  # the rise beside a minimum at which it is resolved


class Cells:
    """`counts` cells along each axis, each with its copy of that axis's `nodes` on [-1, 1]."""

    def __init__(self, counts: Sequence[int], nodes: Sequence[Nodes]) -> None:
        self.counts, self.nodes = tuple(counts), tuple(nodes)
        self._within = tuple(range(-len(nodes), 0))
        self._searched = [axis for axis, own in enumerate(nodes) if len(own) > 1]

    def split(self, values: Floats) -> Floats:
        """Values that broadcast to the grid, as (*cells, *nodes)."""
        pairs = [(count, len(nodes)) for count, nodes in zip(self.counts, self.nodes)]
        whole = np.broadcast_to(values, [count * size for count, size in pairs])
        return whole.reshape(np.ravel(pairs)).transpose(*range(0, 2 * len(pairs), 2), *range(1, 2 * len(pairs), 2))

    def extremes(self, values: Floats) -> tuple[Floats, Floats]:
        """Each cell's least and greatest value."""
        return values.min(self._within), values.max(self._within)

    def around(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """The extremes over each cell and its neighbours."""
        for axis in self._searched:
            if (count := self.counts[axis]) > 1:
                beside = np.clip(np.arange(count) + np.array([[-1], [0], [1]]), 0, count - 1)
                low, high = low.take(beside, axis).min(axis), high.take(beside, axis).max(axis)
        return low, high

    def to_the_ends(self, values: Floats) -> Floats:
        """With the cell's ends as further nodes."""
        for axis in self._searched:
            nodes = self.nodes[axis]
            values = along(exact_basis(nodes, (-_END, *nodes, _END), 0), values, len(self.counts) + axis)
        return values

    def steepest(self, values: Floats) -> NDArray[np.intp]:
        """For each of (cells, *nodes), the axis along which its values vary most."""
        spans = [np.ptp(values, 1 + axis, keepdims=True).max(self._within) for axis in self._searched]
        return np.array(self._searched)[np.nan_to_num(spans).argmax(0)]

    @staticmethod
    def a_few(marked: NDArray[np.bool_]) -> tuple[NDArray[np.intp], ...]:
        """The indices of an even sample of the marked cells, or of all if they lie in a row."""
        stride = -(-marked.sum() // _FEW) if marked.squeeze().ndim > 1 else 1
        return tuple(index[::stride] for index in np.nonzero(marked))

    def at_the_least(
        self, function: Callable[..., list[Floats]], inputs: Sequence[Floats], absolute: bool
    ) -> tuple[Floats, NDArray[np.bool_]]:
        """The function's first output where its second is least in each cell, and whether that minimum has a width.

        Its inputs are (cells, *nodes), and are interpolated. The search goes along one axis after another, until the
        second output is flat: on the scale of one if it is `absolute`, and otherwise beside its own size.
        """
        values, rows, end = np.array(inputs), np.arange(len(inputs[0])), 1.0 if absolute else _END
        start = np.broadcast_to(function(*values)[1], values.shape[1:]).reshape(len(rows), -1)
        nearest = np.unravel_index(np.nan_to_num(start, nan=np.inf).argmin(1), values.shape[2:])
        places = [np.array(nodes)[index] for nodes, index in zip(self.nodes, nearest)]
        resolved = np.ones(len(rows), bool)
        for axis in self._searched * min(len(self._searched), 2):
            lines = self._lines(values, places, axis)
            for reach in 2 * 16.0 ** -np.arange(_ZOOMS):
                within = np.clip(places[axis][:, None] + reach * _ZOOM, -end, end)
                between = np.einsum("cpn,icn->icp", basis(self.nodes[axis], within), lines)
                term, distance = (np.broadcast_to(part, within.shape) for part in function(*between))
                best = np.nan_to_num(distance, nan=np.inf).argmin(1)
                places[axis], least = within[rows, best], distance[rows, best]
                beside = distance[rows[:, None], np.clip(best[:, None] + [-1, 1], 0, len(_ZOOM) - 1)]
                flat = ~(beside.max(1) - least > _FLAT * np.maximum(np.abs(least), absolute))
                # What is still steep a hair from the end may have its pole on the end.
                resolved &= flat | (np.abs(places[axis]) < _END) | (reach > 16 * (1 - _END))
                if flat.all() and reach < 1:
                    break
            resolved &= flat
        return term[rows, best], resolved

    def _lines(self, values: Floats, places: Sequence[Floats], axis: int) -> Floats:
        """The values of (inputs, cells, *nodes) on the line along one axis through each cell's place."""
        for other in reversed(range(len(self.nodes))):
            if other != axis:
                weights = basis(self.nodes[other], places[other])
                values = np.einsum("ic...n,cn->ic...", np.moveaxis(values, 2 + other, -1), weights)
        return values
