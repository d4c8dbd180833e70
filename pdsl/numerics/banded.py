"""Banded LU by LAPACK, for sparse matrices whose entries can be gathered near the diagonal, as on a grid of one axis.

They are gathered by the reverse Cuthill-McKee ordering (George and Liu, Computer Solution of Large Sparse Positive
Definite Systems, Prentice-Hall, 1981).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee

Array = Any

_REAL = (lapack.dgbtrf, lapack.dgbtrs)
_COMPLEX = (lapack.zgbtrf, lapack.zgbtrs)


class Band:
    """A reordering that gives a sparsity pattern a narrow band, and the LU factorisation of matrices in that order.

    `rows` and `columns` list the entries of a square matrix of this `size`. `partners` is a permutation that gives each
    row's likely pivot column, which is put on the diagonal.
    """

    def __init__(self, rows: Array, columns: Array, size: int, partners: Array) -> None:
        """Orders the pattern by reverse Cuthill-McKee, and finds the band's widths below and above the diagonal."""
        self._size = size
        graph = sparse.csr_array((np.ones(len(rows), bool), (partners[rows], columns)), shape=(size, size))
        # An order lists the old index at each new position, and its places give the new position of each old index.
        self._column_order = reverse_cuthill_mckee(graph)
        self._column_places = np.argsort(self._column_order)
        self._row_places = self._column_places[partners]
        self._row_order = np.argsort(self._row_places)
        offsets = self._row_places[rows] - self._column_places[columns]
        self._below = max(int(offsets.max()), 0)
        self._above = max(-int(offsets.min()), 0)
        self.height = 2 * self._below + self._above + 1  # of LAPACK's storage, which leaves room for pivoting
        # Where each entry goes in that storage, flattened.
        self._places = self._column_places[columns] * self.height + self._below + self._above + offsets

    def factor(self, values: Array) -> Callable[[Array, bool], Array]:
        """Factorises several matrices of this pattern, whose `values` are (matrices, entries). Raises LinAlgError.

        Returns `solve(right, transposed)`, where `right` and the solution are (matrices, unknowns, columns).
        """
        count = len(values)
        widths = (self._below, self._above)
        stored = np.zeros((count, self._size * self.height), values.dtype)
        stored[:, self._places] = values
        factorise, substitute = _COMPLEX if np.iscomplexobj(stored) else _REAL
        # End to end, the matrices make one band.
        factors, pivots, singular = factorise(stored.reshape(-1, self.height).T, *widths, overwrite_ab=True)
        if singular:
            raise np.linalg.LinAlgError("singular matrix")

        def solve(right: Array, transposed: bool) -> Array:
            """Substitutes in the banded factors, and returns the solution in the original order."""
            order, places = (
                (self._column_order, self._row_places) if transposed else (self._row_order, self._column_places)
            )
            flat = right.take(order, 1).reshape(count * self._size, -1)
            found = substitute(factors, *widths, flat, pivots, trans=int(transposed))[0]
            return found.reshape(right.shape).take(places, 1)

        return solve
