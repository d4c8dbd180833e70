"""Point location in curved cells: candidates from a tree of bounding boxes, each tested by inverting its map.

A block holds the cells of one shape and order. A point's excess is how far it lies outside a cell, as a fraction of the
cell: minus its least barycentric coordinate, so it is negative inside. A cell's affine inverse is a cheap linear
approximation to the inverse of its map, and `pull_back` is the true inverse, by Newton's method.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pdsl.numerics.mesh.boxes import BoxTree
from pdsl.numerics.mesh.mapping import CellBlock
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.polynomials import Floats

Mask = NDArray[np.bool_]

REACH = 0.1  # of a cell: a point of the true curved surface may lie this far outside even a coarse mesh of it
_BULGE = 1.5  # times what a cell's nodes show, which bounds how far it departs from its affine image between them
_POINTS_AT_ONCE = 20_000  # so that the candidates' bases fit in the processor's cache


class PointLocator:
    """Finds the cells that hold points. Cells are numbered through the blocks in turn."""

    def __init__(self, blocks: Sequence[CellBlock]) -> None:
        """Notes the number of each block's first cell, and how far each cell is from affine."""
        self._blocks = blocks
        self._starts = np.cumsum([0, *map(len, blocks)])
        self._distortions = [_distortion(block) for block in blocks]

    @cached_property
    def _tree(self) -> BoxTree:
        """The search tree over the cells' bounding boxes, each widened by `REACH`."""
        lower = np.concatenate([block.nodes.min(axis=1) for block in self._blocks])
        upper = np.concatenate([block.nodes.max(axis=1) for block in self._blocks])
        margin = REACH * (upper - lower)
        return BoxTree(lower - margin, upper + margin)

    def find(self, points: Floats, allowed: Mask | None = None) -> tuple[Indices, Floats, Floats]:
        """For each point: the allowed cell that it is deepest in, its reference coordinates, and its excess.

        A point that is beyond the `REACH` of all gets cell -1 and an infinite excess.

        `points` is (points, dimension). `allowed` marks the cells to choose from, by default all.
        """
        cells = np.full(len(points), -1, np.intp)
        reference = np.zeros(points.shape)
        excess = np.full(len(points), np.inf)
        for start in range(0, len(points), _POINTS_AT_ONCE):
            chunk = slice(start, start + _POINTS_AT_ONCE)
            self._search(points[chunk], allowed, cells[chunk], reference[chunk], excess[chunk])
        return cells, reference, excess

    def _search(self, points: Floats, allowed: Mask | None, cells: Indices, reference: Floats, excess: Floats) -> None:
        """Does the work of `find` for one chunk of points, writing into `cells`, `reference` and `excess`."""
        which, candidates = self._tree.containing(points)
        for block, start, distortion in zip(self._blocks, self._starts, self._distortions):
            in_block = (start <= candidates) & (candidates < start + len(block))
            if allowed is not None:
                in_block &= allowed[candidates]
            if not in_block.any():
                continue
            asked = which[in_block]
            local = candidates[in_block] - start
            guessed = block.shape.excess(block.guess_reference(local, points[asked]))
            least_possible = guessed - distortion[local]
            # Most points lie in the cell that seems likeliest, which spares Newton's method in the others.
            likeliest = _least_of_each(asked, guessed, len(points))
            for tried in (likeliest, np.setdiff1d(np.arange(len(asked)), likeliest, assume_unique=True)):
                known = excess[asked[tried]]
                tried = tried[(known > 0) & (least_possible[tried] <= np.minimum(known, REACH))]
                if not tried.size:
                    continue
                found = block.pull_back(local[tried], points[asked[tried]])
                depth = np.nan_to_num(block.shape.excess(found), nan=np.inf)
                best = _least_of_each(asked[tried], depth, len(points))
                best = best[depth[best] < np.minimum(excess[asked[tried[best]]], REACH)]
                improved = asked[tried[best]]
                cells[improved] = start + local[tried[best]]
                reference[improved] = found[best]
                excess[improved] = depth[best]


def _distortion(block: CellBlock) -> Floats:
    """For each cell, a bound on how much the affine inverse misjudges a point's excess.

    The search uses it to skip the cells that cannot hold a point, without inverting their maps.
    """
    if block.is_affine:
        return np.zeros(len(block))
    centres, inverses = block.affine_inverse
    guessed = block.shape.centre + (block.nodes - centres[:, None]) @ inverses.swapaxes(1, 2)
    misjudged = block.shape.barycentric(guessed) - block.shape.barycentric(block.shape.nodes(block.order))
    return _BULGE * np.abs(misjudged).max(axis=(1, 2))


def _least_of_each(owners: Indices, values: Floats, count: int) -> Indices:
    """For each owner that occurs, out of `count`, the position of one entry with its least value."""
    least = np.full(count, np.inf)
    np.fmin.at(least, owners, values)
    winners = np.flatnonzero(values == least[owners])
    chosen = np.full(count, -1, np.intp)
    chosen[owners[winners]] = winners
    return chosen[chosen >= 0]
