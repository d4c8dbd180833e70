"""Solves with the Jacobian of an implicit step, which couples each node to its neighbours, diagonal ones too.

Along one axis it is banded, and LAPACK solves it. Otherwise it is tried by BiCGSTAB with its own diagonal as the
preconditioner (H. A. van der Vorst, SIAM J. Sci. Stat. Comput. 13, 1992), and factorised where that is too slow.
"""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import bicgstab, splu

from pdsl.compiler.conservation.cells import CellGrid
from pdsl.compiler.conservation.stencils import offset_of
from pdsl.fields.base import Floats
from pdsl.numerics.loops import LoopArrays

_TOLERANCE = 1e-3  # of an iterative solve, relative to its right side; Newton's next iteration mends the rest
_ITERATIONS = 3  # for each cell along the longest axis, which is about when a factorisation would be quicker


class StencilMatrix:
    """The pattern of the Jacobian on one grid. `nodes` are the places that have unknowns: the cells and the sides.

    `entries` lists the (row, unknown, direction, shift) of each array of slopes.
    """

    def __init__(self, grid: CellGrid, entries: Sequence[tuple[int, ...]], rows: int) -> None:
        self.grid = grid
        self.rows = rows
        self._names = ["slope {} {} {} {}".format(*entry) for entry in entries]
        axes = range(len(grid.counts))
        sides = [grid.layer(axis, end) for axis in axes if not grid.is_periodic(axis) for end in (0, -1)]
        self.nodes = np.sort(np.concatenate([np.flatnonzero(grid.volumes), *sides]))
        # The node that each place stands for. A ghost of a periodic axis stands for the cell at the other end.
        self._owners = np.full(grid.size, -1)
        self._owners[self.nodes] = np.arange(len(self.nodes))
        for axis in filter(grid.is_periodic, axes):
            lines = np.moveaxis(self._owners.reshape(grid.shape), axis, 0)
            lines[[0, -1]] = lines[[-2, 1]]
        self.has_value = self._owners >= 0  # all places but the edges and corners of the box
        coordinates = []
        indices = np.transpose(np.unravel_index(self.nodes, grid.shape))
        for index, (row, column, direction, shift) in enumerate(entries):
            reached = indices + offset_of(len(axes), direction, shift)
            places = self.nodes[((reached >= 0) & (reached < grid.shape)).all(axis=1)]
            others = self._owners[places + shift * grid.strides[direction]]
            places, others = places[others >= 0], others[others >= 0]
            coordinates.append((index * grid.size + places, self._owners[places] * rows + row, others * rows + column))
        sources, *position = map(np.concatenate, zip(*coordinates))
        order = np.lexsort(position[::-1])
        self._sources, self._rows, self._columns = sources[order], position[0][order], position[1][order]
        self._size = len(self.nodes) * rows
        self._starts = self._rows.searchsorted(np.arange(self._size + 1))
        self._is_banded = len(grid.counts) == 1 and not grid.is_periodic(0)
        self._is_tridiagonal = self._is_banded and rows == 1 and len(entries) == 3
        self._iterates = len(grid.counts) > 1

    def solve(self, arrays: LoopArrays, right: Floats, spans: Floats) -> Floats | None:
        """The update for a right side, both as (rows, places). None if the matrix is singular.

        `spans` has a typical size of each unknown.
        """
        if self._is_tridiagonal:
            below, diagonal, above = map(arrays.read, self._names)
            # Without these scales, pivoting would prefer whichever rows have the larger units.
            scales = 1 / (np.abs(diagonal) + np.abs(below) + np.abs(above))
            *_, found, fault = lapack.dgtsv(
                (below * scales)[1:], diagonal * scales, (above * scales)[:-1], right[0] * scales
            )
            return None if fault or not np.isfinite(found).all() else found[None]
        values = np.concatenate([arrays.read(name) for name in self._names])[self._sources]
        if self.rows > 1:
            values *= spans[self._columns % self.rows]
        scales = 1 / np.maximum.reduceat(np.abs(values), self._starts[:-1])
        values *= scales[self._rows]
        if not np.isfinite(values).all():
            return None
        flat = right[:, self.nodes].T.ravel() * scales
        found = self._banded(values, flat) if self._is_banded else self._sparse(values, flat)
        if found is None or not np.isfinite(found).all():
            return None
        by_row = found.reshape(-1, self.rows).T * (spans[:, None] if self.rows > 1 else 1.0)
        return by_row[:, self._owners] * self.has_value

    def _banded(self, values: Floats, right: Floats) -> Floats | None:
        width = 2 * self.rows - 1
        band = np.zeros((3 * width + 1, self._size), order="F")
        band[2 * width + self._rows - self._columns, self._columns] = values
        *_, found, fault = lapack.dgbsv(width, width, band, right, overwrite_ab=True)
        return None if fault else found

    def _sparse(self, values: Floats, right: Floats) -> Floats | None:
        matrix = sparse.csr_array((values, self._columns, self._starts), shape=(self._size, self._size))
        size = np.abs(right).max()
        if self._iterates and size:
            diagonal = matrix.diagonal()
            scales = 1 / np.where(diagonal == 0, 1.0, diagonal)
            scaled = sparse.csr_array((values * scales[self._columns], matrix.indices, matrix.indptr), matrix.shape)
            most = _ITERATIONS * max(self.grid.counts)
            found, fault = bicgstab(scaled, right / size, rtol=_TOLERANCE, maxiter=most)
            if not fault:
                return found * scales * size
        try:
            return splu(matrix.tocsc(), permc_spec="MMD_AT_PLUS_A").solve(right)
        except RuntimeError:
            return None
