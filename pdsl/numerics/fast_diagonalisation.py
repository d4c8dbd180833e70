"""Fast diagonalisation: the direct solution of a sum of one-dimensional operators on a tensor grid.

In the eigenvectors of each axis's operator, the sum is diagonal: Lynch, Rice and Thomas, Numerische Mathematik 6
(1964). An axis whose eigenvectors are nearly dependent is only made triangular, as by Bartels and Stewart,
Communications of the ACM 15 (1972).

It preconditions collocation. Along an axis, the unknowns are the values at the nodes. The inner sites are the
collocation points at which the differential equation is imposed. The constraints are the other rows, such as boundary
conditions and continuity between cells. The modes are the coefficients in the eigenvectors.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.linalg import schur

from pdsl.numerics.polynomials import Floats
from pdsl.numerics.stencils import along

Array = Any

_SYMMETRIC = 1e-9  # of its largest entry: an operator with no more asymmetry has only that of rounding
_WORST_CONDITION = 1e9  # of the eigenvectors. Beyond it a solve keeps too few digits to precondition with.
_SINGULAR = 1e-7  # of the second least eigenvalue: a smaller least one stands for zero


class AxisOperator:
    """The eigendecomposition of an operator along one axis, once its constraints have been eliminated.

    `operator` and `select` are (inner sites, nodes), and give the operator's result and the plain value at those sites.
    `constraints` is (constraints, nodes), and `shares` are the sites' quadrature weights. `to_rows` maps nodal values
    to the values at the inner sites and of the constraints, and `to_nodes` is its inverse. `to_modes` and `from_modes`
    lead from the inner sites to the eigenvectors and back, and `values` are the eigenvalues.

    Strong advection makes the eigenvectors nearly dependent. That raises LinAlgError, unless `triangular` allows
    Schur's form instead, whose part above the diagonal is `coupling`.
    """

    def __init__(
        self, operator: Floats, select: Floats, constraints: Floats, shares: Floats, triangular: bool = False
    ) -> None:
        """Changes the unknowns to the inner values and the constraints' values, and diagonalises the inner block."""
        self.coupling: Array | None = None
        self.inner = len(select)
        self.to_rows = np.vstack([select, constraints])
        sizes = np.abs(self.to_rows).max(axis=1)
        self.to_nodes = np.linalg.inv(self.to_rows / sizes[:, None]) / sizes
        whole = operator @ self.to_nodes
        # What the constraints' values add to the rows at the inner sites.
        self.lift = whole[:, self.inner :]
        roots = np.sqrt(shares)
        balanced = whole[:, : self.inner] * roots[:, None] / roots  # symmetric if the operator is self-adjoint
        if np.abs(balanced - balanced.T).max() <= _SYMMETRIC * np.abs(balanced).max():
            self.values, vectors = np.linalg.eigh((balanced + balanced.T) / 2)
            inverse = vectors.T
        else:
            self.values, vectors = np.linalg.eig(balanced)
            inverse = np.linalg.inv(vectors)
        if not np.abs(inverse).max() < _WORST_CONDITION:
            if not triangular:
                raise np.linalg.LinAlgError("the eigenvectors are nearly dependent")
            upper, vectors = schur(balanced, "complex", check_finite=False)
            self.values = np.diag(upper)
            self.coupling = np.triu(upper, 1)
            inverse = vectors.conj().T
        self.from_modes = vectors / roots[:, None]
        self.to_modes = inverse * roots


class SeparableSolver:
    """Solves (sum of the axes' operators + offset) u = right, for each of a few offsets. One axis may be triangular.

    An offset is a multiple of the identity that is added to the operator, as an implicit time step adds one.
    """

    def __init__(self, axes: Sequence[AxisOperator], offsets: Array) -> None:
        """Inverts the whole operator's eigenvalues: each is an offset plus one eigenvalue of each axis."""
        self.axes = axes
        totals = sum(np.ix_(offsets, *(axis.values for axis in axes)))
        # A constant that nothing fixes gives a zero, which the caller's extra condition makes up for.
        sizes = np.abs(totals)
        floor = _SINGULAR * np.partition(sizes.ravel(), 1)[1] if sizes.size > 1 else 0
        self._inverses = 1 / np.where(sizes > floor, totals, floor or 1)

    def __call__(self, right: Array, slabs: Sequence[Array]) -> Array:
        """The solution, as (offsets, nodes of each axis), for `right` as (offsets, inner sites of each axis).

        `slabs[a]` holds axis a's constraints, at the inner sites of the axes before it and the nodes of the rest.

        These slabs are the right-hand sides of the constraint rows, such as boundary values. `along(matrix, array, k)`
        multiplies axis k of the array by the matrix.
        """
        if complex_input := np.iscomplexobj(right):  # real matrices act on the two parts at half the cost
            right, *slabs = (np.concatenate([part.real, part.imag]) for part in (right, *slabs))
        inner = (slice(None), *(slice(axis.inner) for axis in self.axes))
        rows = np.empty((len(right), *(len(axis.to_rows) for axis in self.axes)))
        # The constraints' values are known, so they move to the right side.
        for position, (axis, slab) in enumerate(zip(self.axes, slabs), 1):
            if slab.size:
                for later in range(position, len(self.axes)):
                    slab = along(self.axes[later].to_rows, slab, 1 + later)
                rows[(*inner[:position], slice(axis.inner, None))] = slab
                right = right - along(
                    axis.lift, slab[(*[slice(None)] * (position + 1), *inner[position + 1 :])], position
                )
        # Into the eigenvectors, divide, and back.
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
        """Solves in the eigenvectors: by division, with back substitution along an axis that is triangular."""
        for position, axis in enumerate(self.axes, 1):
            if axis.coupling is not None:
                found = np.moveaxis(modes, position, 0).copy()
                inverses = np.moveaxis(self._inverses, position, 0)
                for row in reversed(range(len(found))):
                    found[row] -= np.tensordot(axis.coupling[row, row + 1 :], found[row + 1 :], 1)
                    found[row] *= inverses[row]
                return np.moveaxis(found, 0, position)
        return modes * self._inverses
