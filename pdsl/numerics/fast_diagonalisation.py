"""Fast diagonalisation: the direct solution of a sum of one-dimensional operators on a tensor grid."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import schur

from pdsl.numerics.polynomials import Floats
from pdsl.numerics.stencils import along

Array = Any


class AxisOperator:
    """An operator along one axis, whose rows at the inner sites, with its constraints, make a square matrix.

    `select` takes the nodes to the inner sites, and `shares` are those sites' quadrature weights. Strong drift makes
    the eigenvectors dependent. If it may be `triangular`, it then takes Schur's form, with `coupling` off the diagonal.
    """

    def __init__(
        self, operator: Floats, select: Floats, constraints: Floats, shares: Floats, triangular: bool = False
    ) -> None:
        self.coupling: Array | None = None
        self.inner = len(select)
        self.to_rows = np.vstack([select, constraints])
        sizes = np.abs(self.to_rows).max(axis=1)
        self.to_nodes = np.linalg.inv(self.to_rows / sizes[:, None]) / sizes
        whole = operator @ self.to_nodes
        self.lift = whole[:, self.inner :]
        roots = np.sqrt(shares)
        balanced = whole[:, : self.inner] * roots[:, None] / roots
        if np.abs(balanced - balanced.T).max() <= 1e-9 * np.abs(balanced).max():
            self.values, vectors = np.linalg.eigh((balanced + balanced.T) / 2)
            inverse = vectors.T
        else:
            self.values, vectors = np.linalg.eig(balanced)
            inverse = np.linalg.inv(vectors)
        if not np.abs(inverse).max() < 1e9:
            if not triangular:
                raise np.linalg.LinAlgError("the eigenvectors are nearly dependent")
            upper, vectors = schur(balanced, "complex", check_finite=False)
            self.values, self.coupling, inverse = np.diag(upper), np.triu(upper, 1), vectors.conj().T
        self.from_modes, self.to_modes = vectors / roots[:, None], inverse * roots


class SeparableSolver:
    """Solves (sum of the axes' operators + offset) u = right, for each of a few offsets. One axis may be triangular."""

    def __init__(self, axes: Sequence[AxisOperator], offsets: Array) -> None:
        self.axes = axes
        totals = sum(np.ix_(offsets, *(axis.values for axis in axes)))
        # A constant that nothing fixes gives a zero, which the caller's extra condition makes up for.
        sizes = np.abs(totals)
        floor = 1e-7 * np.partition(sizes.ravel(), 1)[1] if sizes.size > 1 else 0
        self._inverses = 1 / np.where(sizes > floor, totals, floor or 1)

    def __call__(self, right: Array, slabs: Sequence[Array]) -> Array:
        """`slabs[a]` holds axis a's constraints, at the inner sites of the axes before it and the nodes of the rest."""
        if complex_input := np.iscomplexobj(right):  # real matrices act on the two parts at half the cost
            right, *slabs = (np.concatenate([part.real, part.imag]) for part in (right, *slabs))
        inner = (slice(None), *(slice(axis.inner) for axis in self.axes))
        rows = np.empty((len(right), *(len(axis.to_rows) for axis in self.axes)))
        for position, (axis, slab) in enumerate(zip(self.axes, slabs), 1):
            if slab.size:
                for later in range(position, len(self.axes)):
                    slab = along(self.axes[later].to_rows, slab, 1 + later)
                rows[(*inner[:position], slice(axis.inner, None))] = slab
                right = right - along(
                    axis.lift, slab[(*[slice(None)] * (position + 1), *inner[position + 1 :])], position
                )
        for position, axis in enumerate(self.axes, 1):
            right = along(axis.to_modes, right, position)
        half = len(right) // 2
        right = self._divided(right[:half] + 1j * right[half:] if complex_input else right)
        if split := complex_input and all(np.isrealobj(axis.values) for axis in self.axes):
            right = np.concatenate([right.real, right.imag])
        for position, axis in enumerate(self.axes, 1):
            right = along(axis.from_modes, right, position)
        rows[inner] = np.concatenate([right.real, right.imag]) if complex_input and not split else right.real
        for position, axis in enumerate(self.axes, 1):
            rows = along(axis.to_nodes, rows, position) if axis.lift.size else rows
        return rows[:half] + 1j * rows[half:] if complex_input else rows

    def _divided(self, modes: Array) -> Array:
        for position, axis in enumerate(self.axes, 1):
            if axis.coupling is not None:
                found, inverses = np.moveaxis(modes, position, 0).copy(), np.moveaxis(self._inverses, position, 0)
                for row in reversed(range(len(found))):
                    found[row] -= np.tensordot(axis.coupling[row, row + 1 :], found[row + 1 :], 1)
                    found[row] *= inverses[row]
                return np.moveaxis(found, 0, position)
        return modes * self._inverses
