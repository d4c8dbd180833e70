"""Linear least squares on a ring of nodes, in which each row reads only a few neighbours, by a banded Cholesky factor.

The nodes are numbered from one of them outward, to the left and right in turn. That doubles the band of the normal
equations, and leaves them no corners: the ordering of Cuthill and McKee, Reducing the bandwidth of sparse symmetric
matrices, Proc. ACM National Conference (1969). The cost is linear in the number of nodes.
"""

from functools import lru_cache

import numpy as np
import torch
from scipy.linalg import lapack
from torch import Tensor

from pdsl.numerics.arrays import like, on_host

GROUP = 8  # nodes whose rows share one dense block: enough for a matrix product to run at full speed
_RIDGE = 1e-14  # of each diagonal entry, which is about its rounding


class RingLeastSquares:
    """The factored normal equations of a matrix whose `rows` are (nodes, rows of a node, neighbours, unknowns of one).

    A node's neighbours are consecutive, and the first lies `behind` nodes before it. The number of nodes is a multiple
    of GROUP. `is_sound` is false if the factorisation failed.
    """

    def __init__(self, rows: Tensor, behind: int) -> None:
        """Gathers the rows in dense blocks, sums the blocks' Gram matrices into a band, and factors it on the host."""
        nodes, count, neighbours, unknowns = rows.shape
        blocks = rows.new_zeros(nodes // GROUP, GROUP, count, neighbours + GROUP - 1, unknowns)
        for shift in range(GROUP):
            blocks[:, shift, :, shift : shift + neighbours] = rows[shift::GROUP]
        self._blocks = blocks.view(nodes // GROUP, GROUP * count, -1)
        self._numbers, self._columns, places, height = _layout(nodes, neighbours, unknowns, behind)
        products = (self._blocks.mT @ self._blocks).cpu().flatten()
        band = products.new_zeros(nodes * unknowns * height + 1).index_add_(0, places, products)[:-1].view(-1, height)
        band[:, 0] *= 1 + _RIDGE
        self._factor, failed = lapack.dpbtrf(band.numpy().T, lower=1, overwrite_ab=1)
        self.is_sound = not failed

    def solution(self, target: Tensor) -> tuple[Tensor, float]:
        """The unknowns of each node that best give a target of (nodes, rows of a node), and the norm that they give."""
        parts = on_host(target.reshape(len(self._blocks), 1, -1) @ self._blocks)
        gradient = np.bincount(self._columns.ravel(), parts.ravel())
        found, _ = lapack.dpbtrs(self._factor, gradient, lower=1)
        return like(found[self._numbers], target), abs(float(found @ gradient)) ** 0.5


@lru_cache(maxsize=2)
def _layout(nodes: int, neighbours: int, unknowns: int, behind: int) -> tuple[np.ndarray, np.ndarray, Tensor, int]:
    """The numbers of each node's unknowns, those of each block's columns, and where the blocks' products go in a band.

    The last is the height of that band, in LAPACK's lower storage. Products that it does not hold go just beyond it.
    """
    node = np.arange(nodes)
    numbers = np.minimum(2 * node, 2 * (nodes - node) - 1)[:, None] * unknowns + np.arange(unknowns)
    read = (node[::GROUP, None] - behind + np.arange(neighbours + GROUP - 1)) % nodes
    columns = numbers[read].reshape(len(read), -1)
    height = min(2 * neighbours - 1, nodes) * unknowns
    below = columns[:, :, None] - columns[:, None]
    places = np.where((below >= 0) & (below < height), columns[:, None] * height + below, numbers.size * height)
    return numbers, columns, torch.from_numpy(places.ravel()), height
