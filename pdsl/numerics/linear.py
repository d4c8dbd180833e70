"""LU factorisation and GMRES, for a few matrices of one pattern at once.

Rows are equilibrated first. Dense and banded factors are LAPACK's, sparse ones are SuperLU's (Demmel, Eisenstat,
Gilbert, Li and Liu, SIAM J. Matrix Anal. Appl. 20, 1999), and GMRES is scipy's (Saad and Schultz, SIAM J. Sci. Stat.
Comput. 7, 1986).

Right-hand sides are (matrices, unknowns). The direct solvers also take (matrices, unknowns, columns), and solve with
the transposes from the same factors.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from scipy import linalg, sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, gmres, splu

from pdsl.numerics.arrays import all_finite, sum_into
from pdsl.numerics.banded import Band
from pdsl.numerics.memory import is_out_of_memory

Array = Any
Solve = Callable[[Array], Array]

DENSE_SIZE = 48  # up to here, a dense inverse is the quickest
_PROBES = 4  # random vectors, the largest of whose products with a row is seldom far below its norm
_RESTART = 20  # iterations of GMRES, which bounds its memory. A fair preconditioner needs fewer.
_DENSE_FILL = 0.2  # the share of entries beyond which sparse factors fill in completely anyway
_PIVOT_THRESHOLD = 1e-3  # of its column's largest entry: a diagonal one that large is taken, which preserves sparsity


class KrylovFailure(Exception):
    """An iteration has not reached its tolerance."""


class Direct(Protocol):
    """Solves with matrices that have been factorised."""

    def __call__(self, right: Array, /, transposed: bool = False) -> Array:
        """The solutions for these right-hand sides, with the matrices or their transposes (not conjugated)."""


def factor_dense(matrices: Array) -> Direct:
    """A solver for matrices given as (matrices, rows, columns). Raises LinAlgError if one is singular."""
    scales = reciprocals(np.abs(matrices).max(axis=2))[:, :, None]
    matrices = matrices * scales
    if matrices.shape[1] <= DENSE_SIZE:
        inverses = np.linalg.inv(matrices)
        return _with_row_scales(lambda right, flip: (inverses.swapaxes(1, 2) if flip else inverses) @ right, scales)
    factorise, substitute = linalg.get_lapack_funcs(("getrf", "getrs"), (matrices,))
    factors = [factorise(matrix) for matrix in matrices]
    if any(info for _, _, info in factors):
        raise np.linalg.LinAlgError("singular matrix")

    def solve(right: Array, flip: bool) -> Array:
        return np.array([substitute(lu, p, part, int(flip))[0] for (lu, p, _), part in zip(factors, right)])

    return _with_row_scales(solve, scales)


def factor_small(matrix: Array) -> Solve:
    """A solver for one real matrix, with the least overhead. A right-hand side has any shape, and is read as flat.

    Raises LinAlgError if the matrix is singular.
    """
    scales = reciprocals(np.abs(matrix).max(axis=1))
    factors, pivots, singular = lapack.dgetrf(matrix * scales[:, None])
    if singular:
        raise np.linalg.LinAlgError("singular matrix")
    return lambda right: lapack.dgetrs(factors, pivots, right.ravel() * scales)[0].reshape(right.shape)


def _with_row_scales(solve_scaled: Callable[[Array, bool], Array], scales: Array) -> Direct:
    """A solver for the original matrices, from one for those whose rows were multiplied by `scales`.

    `solve_scaled` takes columns of right-hand sides, and whether to transpose.
    """
    shape = (*scales.shape[:-1], -1)

    def solve(right: Array, transposed: bool = False) -> Array:
        columns = right.reshape(shape)
        found = solve_scaled(columns, True) * scales if transposed else solve_scaled(columns * scales, False)
        return found.reshape(right.shape)

    return solve


def factor_compressed(matrix: Any, scales: Array, **options: Any) -> Direct:
    """A solver by SuperLU, for one sparse matrix whose rows have been multiplied by `scales`.

    `options` are those of `splu`. Raises LinAlgError if the matrix is singular.
    """
    try:
        factors = splu(matrix, **options)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise MemoryError from error
        raise np.linalg.LinAlgError(str(error)) from None
    return _with_row_scales(lambda right, flip: factors.solve(right, "T" if flip else "N"), scales[:, None])


def factor_sparse(
    rows: Array, columns: Array, values: Array, size: int, partners: Array, band: Band | None = None
) -> Direct:
    """A solver for matrices of one pattern, by banded, dense or sparse factors, whichever suits it.

    `values` is (matrices, entries), sorted by column, and `partners` is each row's likely pivot column. `band` is the
    banded ordering of the same pattern, if it has one. Raises LinAlgError for a singular matrix.

    `rows` and `columns` place the entries in a square matrix of this `size`. A band's `height` is the number of
    diagonals that it stores, so it pays only if that is below the size.
    """
    count = len(values)
    if band and band.height < size:
        scales = reciprocals(sum_into(rows, np.abs(values), size))
        return _with_row_scales(band.factor(values * scales.take(rows, 1)), scales[:, :, None])
    if size <= DENSE_SIZE or len(rows) > _DENSE_FILL * size**2:
        matrices = np.zeros((count, size, size), values.dtype)
        matrices[:, rows, columns] = values
        return factor_dense(matrices)
    # The matrices make one block-diagonal matrix, in which each row is moved so that its partner is on the diagonal.
    all_rows = (partners[rows] + size * np.arange(count)[:, None]).ravel()
    scales = reciprocals(np.bincount(all_rows, np.abs(values).ravel(), count * size))
    pointers = np.concatenate([[0], np.cumsum(np.tile(np.bincount(columns, minlength=size), count))])
    matrix = sparse.csc_array((values.ravel() * scales[all_rows], all_rows, pointers), shape=(count * size,) * 2)
    pivoting = {
        "permc_spec": "MMD_AT_PLUS_A",
        "diag_pivot_thresh": _PIVOT_THRESHOLD,
        "options": {"SymmetricMode": True},
    }
    reordered = factor_compressed(matrix, scales, **pivoting)
    order = np.argsort(partners)

    def solve(right: Array, transposed: bool = False) -> Array:
        """Solves by the factors of the reordered matrices, undoing the move of their rows."""
        columns = right.reshape(count, size, -1)
        found = reordered(columns, True)[:, partners] if transposed else reordered(columns[:, order])
        return found.reshape(right.shape)

    return solve


def reciprocals(sizes: Array) -> Array:
    """1 / sizes, as the scales that equilibrate rows or columns. Raises LinAlgError if one is zero or not finite."""
    if not all_finite(sizes) or np.count_nonzero(sizes) < sizes.size:
        raise np.linalg.LinAlgError("a row is zero or not finite")
    return 1 / sizes


def krylov(apply: Solve, precondition: Solve, weights: Array, tolerance: float, iterations: int) -> Solve:
    """A solver by GMRES, which raises KrylovFailure if so many `iterations` do not reach the tolerance.

    It is preconditioned from the left, so that its residual is in the units of the solution, times `weights`.

    `apply` multiplies by the matrix, and `precondition` by an approximate inverse of it.
    """

    def solve(right: Array) -> Array:
        """Runs GMRES from the preconditioner's own solution. If that is not finite, it is returned as it is."""

        def product(flat: Array) -> Array:
            return (precondition(apply(flat.reshape(right.shape) / weights)) * weights).ravel()

        first = (precondition(right) * weights).ravel()
        if not np.isfinite(first).all():
            return first.reshape(right.shape)
        operator = LinearOperator((right.size,) * 2, product, dtype=right.dtype)
        result, failed = gmres(operator, first, first, rtol=tolerance, restart=_RESTART, maxiter=iterations // _RESTART)
        if failed:
            raise KrylovFailure
        return result.reshape(right.shape) / weights

    return solve


def verified(solve: Solve, apply: Solve, units: Array, tolerance: float) -> Solve:
    """Wraps an iterative solver, to raise KrylovFailure unless the true residual of every row is also small.

    GMRES judges by the preconditioned residual. A poor preconditioner can make some rows all but invisible there, so
    that a finer grid keeps the answer of a coarser one. `apply` multiplies by the matrix, and `units` are the typical
    sizes of the unknowns. In those units, `tolerance` is relative to the row's norm times the largest unknown.
    """
    norms: list[Array] = []

    def checked(right: Array) -> Array:
        """Solves, and tests each row's residual. The rows' norms are estimated at the first call."""
        result = solve(right)
        if not norms:  # a row's product with random numbers is about its norm
            probes = np.random.default_rng(0).standard_normal((_PROBES, *right.shape)).astype(right.dtype)
            norms.append(np.max([np.abs(apply(probe * units)) for probe in probes], axis=0))
        if np.any(np.abs(right - apply(result)) > tolerance * norms[0] * np.abs(result / units).max()):
            raise KrylovFailure
        return result

    return checked
