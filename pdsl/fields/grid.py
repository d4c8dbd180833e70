"""A field given by its values on a tensor grid, interpolated along one axis after another (sum factorisation).

Each axis is either a `CellAxis`, with a polynomial through the nodes of each cell, or a periodic `FourierAxis`, which
counts as one cell. A `Stencil` is the linear map from an axis's nodes to some points. A derivative is named by one
coordinate for each differentiation.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod
from typing import Self

import numpy as np

from pdsl.fields.axes import Axis, CellAxis, Cells, FourierAxis, stencil_to
from pdsl.fields.base import Field, Floats, Record

_CHUNK_VALUES = 2_000_000  # in one temporary array, which is then 16 MB
_FOURIER_NODES = 8  # between two breaks of a periodic axis: about as many as a polynomial cell has
_LARGE_CELL = 500  # from here on, points are grouped by cell instead of each copying its cell's values
_GROUP_COST = 10_000  # values that could be copied in the time that one such group takes


class GridField(Field):
    """`values` has an entry for each node of the product of the `axes`."""

    kind = "grid"

    def __init__(self, coordinates: Sequence[str], axes: Sequence[Axis], values: Floats) -> None:
        self.coordinates = tuple(coordinates)
        self.axes = tuple(axes)
        self.values = values.reshape([axis.size for axis in axes])

    def on_grid(self, axes: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        """A derivative on the product of one flat array for each coordinate, interpolated along one axis at a time."""
        return self._interpolated(axes, None, derivative)

    def sampler(self, axes: Sequence[Floats]) -> Callable[[tuple[str, ...]], Floats]:
        """`on_grid` as a function of the derivative. Those that agree along the first axes share the work on them."""
        return partial(self._interpolated, axes, {})

    def _interpolated(
        self, axes: Sequence[Floats], kept: dict[tuple[int, ...], Floats] | None, derivative: tuple[str, ...]
    ) -> Floats:
        """`kept` collects the arrays on the way, by the orders of the derivative along the axes that are done."""
        values = self.values
        orders: tuple[int, ...] = ()
        for i in sorted(range(len(axes)), key=lambda i: len(axes[i]) / self.axes[i].size):  # shrink first
            orders += (derivative.count(self.coordinates[i]),)
            if kept and orders in kept:
                values = kept[orders]
                continue
            step = self._chunk([self.axes[i]])
            pieces = [axes[i][start : start + step] for start in range(0, max(len(axes[i]), 1), step)]
            parts = [stencil_to(self.axes[i], piece, orders[-1]).apply(values, i) for piece in pieces]
            values = np.concatenate(parts, i) if len(parts) > 1 else parts[0]
            if kept is not None and len(orders) < len(axes):
                kept[orders] = values
        return values

    def at(self, points: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        """A derivative at scattered points, given as one flat array for each coordinate."""
        if not self.axes:
            return self.values
        shape = [size for axis in self.axes for size in (axis.cells, axis.size // axis.cells)]
        # Indexed by the cell along each axis, and then by the node within it along each.
        cells = self.values.reshape(shape).transpose(*range(0, len(shape), 2), *range(1, len(shape), 2))
        large = prod(shape[1::2]) > _LARGE_CELL and len(points[0]) * prod(shape[1::2]) > _GROUP_COST * prod(shape[::2])
        step = self._chunk(self.axes) if large else _CHUNK_VALUES // prod(shape[1::2])
        result = np.empty(len(points[0]))
        for start in range(0, len(result), step):
            chunk = slice(start, start + step)
            found = [a.weights(p[chunk], derivative.count(c)) for a, p, c in zip(self.axes, points, self.coordinates)]
            where, weights = zip(*found)
            result[chunk] = _by_cell(cells, where, weights) if large else _contract(cells[where], weights)
        return result

    @staticmethod
    def _chunk(axes: Sequence[Axis]) -> int:
        """How many points' weights along these axes fit in one temporary array."""
        return _CHUNK_VALUES // sum(axis.size // axis.cells for axis in axes) + 1

    def breaks(self, coordinate: str) -> Floats:
        """Places between which the field is smooth and varies little: the cells' edges, or every few Fourier nodes."""
        if coordinate not in self.coordinates:
            return np.empty(0)
        axis = self.axes[self.coordinates.index(coordinate)]
        if isinstance(axis, CellAxis):
            return axis.edges
        return np.linspace(axis.edges[0], axis.edges[1], axis.size // _FOURIER_NODES + 1)

    def saved(self) -> Record:
        """The field as plain data. A Fourier axis is marked by None in place of its nodes.

        `nodes` has one cell's nodes on [-1, 1] for each axis, and `edges0`, `edges1`, ... the ends of the cells.
        """
        nodes = [list(axis.nodes) if isinstance(axis, CellAxis) else None for axis in self.axes]
        edges = {f"edges{i}": axis.edges for i, axis in enumerate(self.axes)}
        settings = {"coordinates": list(self.coordinates), "nodes": nodes}
        return Record(self.kind, settings, {"values": self.values, **edges})

    @classmethod
    def restored(cls, record: Record) -> Self:
        """The field that `saved` gave this record of."""
        values = record.arrays["values"]
        axes = list[Axis]()
        for i, nodes in enumerate(record.settings["nodes"]):
            edges = record.arrays[f"edges{i}"]
            axes.append(FourierAxis(edges, values.shape[i]) if nodes is None else CellAxis(edges, tuple(nodes)))
        return cls(record.settings["coordinates"], axes, values)


def _contract(blocks: Floats, weights: Sequence[Floats]) -> Floats:
    """The interpolated value at each point, from `blocks`: the nodal values of its cell, as (points, nodes, ...).

    `weights` has an array of (points, nodes) for each axis, and these are summed over one after another.
    """
    for part in weights:
        blocks = part[:, None, :] @ blocks.reshape(*part.shape, -1)
    return blocks.ravel()


def _by_cell(cells: Floats, where: Sequence[Cells], weights: Sequence[Floats]) -> Floats:
    """As `_contract`, for large cells: the points in each share one matrix product with its values.

    `cells` is indexed by the cell along each axis and then by the nodes. `where` has the points' cells along each axis.
    """
    keys = np.asarray(np.ravel_multi_index(tuple(where), cells.shape[: len(where)]))
    order = np.argsort(keys)
    result = np.empty(len(keys))
    for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        block = cells[tuple(int(index[group[0]]) for index in where)]
        block = block.reshape(len(block), -1)
        step = _CHUNK_VALUES // block.shape[1] + 1
        for part in (group[start : start + step] for start in range(0, len(group), step)):
            result[part] = _contract(weights[0][part] @ block, [other[part] for other in weights[1:]])
    return result
