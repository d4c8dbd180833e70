"""The parts of a relation's place over which it is audited.

A relation is an equation or a condition, and its place is where it holds. The parts are boxes, over each of which the
audit integrates it at a computed answer. The data are the terms that hold no unknown field. A switch is where they jump
or kink, a piece lies between two switches, and a feature is a box on which they are steep.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.discontinuities.breaks import merged_edges, with_breaks
from pdsl.compiler.lengthscales.features import at_its_place, features_of
from pdsl.fields.base import Floats
from pdsl.language.statement import Relation
from pdsl.numerics.bisection import Boxes, Flags, bisect

# Uneven, so that the parts of a symmetric term do not each integrate to zero.
# Default inner edges, as fractions of an interval, by the number of free coordinates.
_FIRST_CUTS = {1: np.array([0.13, 0.29, 0.47, 0.62, 0.83]), 2: np.array([0.23, 0.47, 0.78]), 3: np.array([0.47])}
_LEEWAY = 1.01  # so that a cell as wide as a feature but for rounding is not cut again
_PAIRS = 4_000_000  # of cells and features that are compared at once


@dataclass(frozen=True)
class Partition:
    """The parts, as `cells`, and a coarser grid of groups of them, whose edges along each axis are `borders`."""

    cells: Boxes
    borders: list[Floats]

    @cached_property
    def groups(self) -> Boxes:
        """Boxes that each hold several parts, and whose faces keep away from the data's switches."""
        return Boxes.between(self.borders)

    @cached_property
    def group_of(self) -> NDArray[np.intp]:
        """The number of each cell's group."""
        along = [np.searchsorted(edges[1:-1], middles) for edges, middles in zip(self.borders, self.cells.middles.T)]
        return np.asarray(np.ravel_multi_index(along, [len(edges) - 1 for edges in self.borders]))


def parts_of(answer: Answer, relation: Relation, most: int) -> Partition:
    """Cells that end at every switch of the data, follow its features, and join the answer's own in twos or more.

    There are no more than `most`, unless the data call for it.
    """
    statement = answer.statement
    data = {name: np.array(statement.domain[name], float) for name in relation.free}
    for expression in (relation.written, relation.where):
        data = with_breaks(statement, expression, data, relation)
    own = tuple(_answer_edges(answer, name).tobytes() for name in data)
    parts = _between(tuple(edges.tobytes() for edges in data.values()), own, answer.is_on_grids, most)
    for expression in (relation.residual, relation.where):
        for names, steep in features_of(statement, at_its_place(relation, expression), data):
            cells = _around(parts.cells, [relation.free.index(name) for name in names], steep.boxes, steep.axes)
            parts = Partition(Boxes.of(cells.lower, cells.upper), parts.borders)
    return parts


@lru_cache(maxsize=16)
def _between(of_data: tuple[bytes, ...], of_answer: tuple[bytes, ...], is_on_grids: bool, most: int) -> Partition:
    """The grid of the data's edges and of the answer's own, which are thinned to about `most` cells.

    The edges along each axis come as bytes, so that opposite faces, and later solves, share their parts.
    """
    data = [np.frombuffer(edges) for edges in of_data]
    own = [_own_edges(np.frombuffer(edges), ends, len(data), is_on_grids) for edges, ends in zip(of_answer, data)]
    # Thinning stops at about three edges, or two cells, along each axis, however small `most` is.
    while (count := math.prod(map(len, own))) > most and count > 3 ** len(own):
        longest = max(range(len(own)), key=lambda axis: len(own[axis]))
        own[longest] = _every_other(own[longest])
    borders = list(map(_middles, data, own))
    edges = [np.union1d(merged_edges(*pair), more) for *pair, more in zip(data, own, borders)]
    return Partition(Boxes.between(edges), borders)


def _middles(data: Floats, own: Floats) -> Floats:
    """The ends, and a place in the middle half of each piece of the data: one of the `own` edges, if any is there.

    `data` are the edges of the pieces along one axis, and `own` those of the answer's cells. The result is the borders
    of the groups along that axis.
    """
    middles = (data[1:] + data[:-1]) / 2
    after = np.searchsorted(own, middles).clip(1, len(own) - 1)
    nearest = np.where(middles - own[after - 1] < own[after] - middles, own[after - 1], own[after])
    return np.array([data[0], *np.where(np.abs(nearest - middles) < np.diff(data) / 4, nearest, middles), data[-1]])


def _answer_edges(answer: Answer, name: str) -> Floats:
    """Where the cells end along a coordinate, in the field that has most."""
    found = [field.breaks(name) for field in answer.fields.values() if name in field.coordinates]
    return np.asarray(max(found, key=len, default=()), float)


def _own_edges(edges: Floats, data: Floats, dimensions: int, is_on_grids: bool) -> Floats:
    """The answer's `edges` along a coordinate: every other one if there are many, and more if few.

    These are the edges from which the parts are built, with both ends of the `data`'s. `dimensions` is the number of
    the relation's free coordinates, which selects the `_FIRST_CUTS` that are added to too few edges. The answer
    `is_on_grids` if all its fields are piecewise polynomials on tensor-product grids. Such an answer gets the added
    cuts only if it has no inner edge at all.
    """
    lower, upper = data[0], data[-1]
    edges = np.unique([lower, *edges[(edges > lower) & (edges < upper)], upper])
    first = lower + (upper - lower) * _FIRST_CUTS[min(dimensions, 3)]
    if len(edges) - 2 > 2 * len(first):
        return _every_other(edges)
    return edges if len(edges) - 2 >= len(first) or (is_on_grids and len(edges) > 2) else np.union1d(edges, first)


def _every_other(edges: Floats) -> Floats:
    """Half of the edges, with both ends."""
    return np.append(edges[:-1:2], edges[-1])


def _around(cells: Boxes, axes: list[int], steep: Boxes, across: Flags) -> Boxes:
    """Cuts the cells that hold the middle of a steep cell, until they are no wider than it.

    `steep` are boxes in the cells' `axes`, and `across` says along which of those each one is steep.
    """

    def examine(boxes: Boxes) -> Flags:
        """The axes along which to cut each box, as (boxes, axes)."""
        cuts = np.zeros(boxes.lower.shape, bool)
        for rows in np.array_split(np.arange(len(boxes)), 1 + len(boxes) * len(steep) // _PAIRS):
            lower, upper = boxes.lower[rows][:, None, axes], boxes.upper[rows][:, None, axes]
            holds = ((lower <= steep.middles) & (steep.middles <= upper)).all(axis=2, keepdims=True)
            cuts[rows[:, None], axes] = (holds & across & (upper - lower > _LEEWAY * steep.widths)).any(axis=1)
        return cuts

    if len(axes) == 1 and cells.lower.shape[1] == 1:  # a train of pulses has too many to compare in pairs
        cuts = np.union1d(steep.lower[:, 0], steep.upper[:, 0])
        return Boxes.between([merged_edges(np.union1d(cells.lower[:, 0], cells.upper[:, 0]), cuts)])
    leaves = bisect(cells, examine)
    return Boxes.joined([leaves.settled, leaves.narrowest, leaves.abandoned])
