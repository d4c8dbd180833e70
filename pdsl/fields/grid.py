"""A field given by its values on a tensor grid."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Self

import numpy as np

from pdsl.fields.axes import Axis, CellAxis, Cells, FourierAxis
from pdsl.fields.base import Field, Floats, Record
from pdsl.numerics.stencils import Stencil

_CHUNK_VALUES = 2_000_000
_KEPT_ENTRIES = 100_000  # of a stencil as a dense matrix
_LARGE_CELL = 500  # from here on, points are grouped by cell instead of each copying its cell's values


class GridField(Field):
    kind = "grid"

    def __init__(self, coordinates: Sequence[str], axes: Sequence[Axis], values: Floats) -> None:
        self.coordinates, self.axes = tuple(coordinates), tuple(axes)
        self.values = values.reshape([axis.size for axis in axes])

    def on_grid(self, axes: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        values = self.values
        for i in sorted(range(len(axes)), key=lambda i: len(axes[i]) / self.axes[i].size):  # shrink first
            order, step = derivative.count(self.coordinates[i]), self._chunk([self.axes[i]])
            pieces = [axes[i][start : start + step] for start in range(0, max(len(axes[i]), 1), step)]
            parts = [_stencil(self.axes[i], piece, order).apply(values, i) for piece in pieces]
            values = np.concatenate(parts, i) if len(parts) > 1 else parts[0]
        return values

    def at(self, points: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        if not self.axes:
            return self.values
        shape = [size for axis in self.axes for size in (axis.cells, axis.size // axis.cells)]
        cells = self.values.reshape(shape).transpose(*range(0, len(shape), 2), *range(1, len(shape), 2))
        large = prod(shape[1::2]) > _LARGE_CELL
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
        return _CHUNK_VALUES // sum(axis.size // axis.cells for axis in axes) + 1

    def breaks(self, coordinate: str) -> Floats:
        if coordinate not in self.coordinates:
            return np.empty(0)
        axis = self.axes[self.coordinates.index(coordinate)]
        return (
            axis.edges if isinstance(axis, CellAxis) else np.linspace(axis.edges[0], axis.edges[1], axis.size // 8 + 1)
        )

    def saved(self) -> Record:
        nodes = [list(axis.nodes) if isinstance(axis, CellAxis) else None for axis in self.axes]
        edges = {f"edges{i}": axis.edges for i, axis in enumerate(self.axes)}
        settings = {"coordinates": list(self.coordinates), "nodes": nodes}
        return Record(self.kind, settings, {"values": self.values, **edges})

    @classmethod
    def restored(cls, record: Record) -> Self:
        values, axes = record.arrays["values"], list[Axis]()
        for i, nodes in enumerate(record.settings["nodes"]):
            edges = record.arrays[f"edges{i}"]
            axes.append(FourierAxis(edges, values.shape[i]) if nodes is None else CellAxis(edges, tuple(nodes)))
        return cls(record.settings["coordinates"], axes, values)


def _stencil(axis: Axis, points: Floats, order: int) -> Stencil:
    """Short ones are kept, since each derivative along another axis asks for the same again."""
    if len(points) * axis.size > _KEPT_ENTRIES:
        return axis.stencil(points, order)
    return _kept_stencil(axis, np.asarray(points, float).tobytes(), order)


@lru_cache(maxsize=16)
def _kept_stencil(axis: Axis, points: bytes, order: int) -> Stencil:
    return axis.stencil(np.frombuffer(points), order)


def _contract(blocks: Floats, weights: Sequence[Floats]) -> Floats:
    """Sums each point's block against its weights, one axis after another."""
    for part in weights:
        blocks = part[:, None, :] @ blocks.reshape(*part.shape, -1)
    return blocks.ravel()


def _by_cell(cells: Floats, where: Sequence[Cells], weights: Sequence[Floats]) -> Floats:
    keys = np.asarray(np.ravel_multi_index(tuple(where), cells.shape[: len(where)]))
    order, result = np.argsort(keys), np.empty(len(keys))
    for group in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        block = cells[tuple(int(index[group[0]]) for index in where)]
        block = block.reshape(len(block), -1)
        for part in np.array_split(group, len(group) * block.shape[1] // _CHUNK_VALUES + 1):
            result[part] = _contract(weights[0][part] @ block, [other[part] for other in weights[1:]])
    return result
