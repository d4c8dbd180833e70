"""A bounding volume hierarchy of axis-aligned boxes, searched for many points at once.

See C. Ericson, Real-Time Collision Detection, 2005, chapter 6.
"""

import numpy as np

from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.polynomials import Floats


class BoxTree:
    """A complete binary tree over boxes, given by their lower and upper corners in rows."""

    def __init__(self, lower: Floats, upper: Floats) -> None:
        """Builds `_levels`: from the root down, the corners of each node's bounding box, as (axes, nodes)."""
        depth = (len(lower) - 1).bit_length()
        leaves = np.linspace(0, len(lower), 2**depth, endpoint=False).astype(np.intp)  # some twice, to fill the tree
        self._leaves = _median_order(leaves, (lower + upper) / 2, depth)
        is_repeat = np.ones(len(leaves), bool)
        is_repeat[np.unique(self._leaves, return_index=True)[1]] = False
        lower = np.where(is_repeat, np.inf, lower[self._leaves].T)
        upper = np.where(is_repeat, -np.inf, upper[self._leaves].T)
        self._levels = [(lower, upper)]
        for _ in range(depth):
            lower = np.minimum(lower[:, ::2], lower[:, 1::2])
            upper = np.maximum(upper[:, ::2], upper[:, 1::2])
            self._levels.insert(0, (lower, upper))

    def containing(self, points: Floats) -> tuple[Indices, Indices]:
        """All pairs of a point and a box that holds it, as two arrays of indices."""
        columns = np.ascontiguousarray(points.T)
        which = np.arange(len(points))
        nodes = np.zeros(len(points), np.intp)
        for level, (lower, upper) in enumerate(self._levels):
            if level:
                which = np.concatenate([which, which])
                nodes = np.concatenate([2 * nodes, 2 * nodes + 1])
            holds = np.ones(len(which), bool)
            for column, low, high in zip(columns, lower, upper):
                places = column[which]
                holds &= (low[nodes] <= places) & (places <= high[nodes])
            which = which[holds]
            nodes = nodes[holds]
        return which, self._leaves[nodes]


def _median_order(leaves: Indices, centres: Floats, depth: int) -> Indices:
    """Sorts the leaves so that each node's are halved along the axis in which their centres spread most."""
    for level in range(depth):
        groups = leaves.reshape(2**level, -1)
        own = centres[groups]
        widest = np.ptp(own, axis=1).argmax(axis=1)
        keys = np.take_along_axis(own, widest[:, None, None], axis=2)[..., 0]
        leaves = np.take_along_axis(groups, keys.argsort(axis=1), axis=1).ravel()
    return leaves
