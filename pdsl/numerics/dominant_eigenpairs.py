"""The eigenvalues of largest magnitude of a linear map, each as often as it is repeated.

They are found by ARPACK's implicitly restarted Arnoldi method (Lehoucq, Sorensen and Yang, ARPACK Users' Guide, SIAM,
1998). One Krylov space holds only one vector of each eigenspace, but for rounding. So the search is repeated from a new
start on the map with all that has been found deflated, until it finds nothing larger (Saad, Numerical Methods for Large
Eigenvalue Problems, SIAM, 2011, section 4.2).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import linalg
from scipy.sparse.linalg import ArpackError, ArpackNoConvergence, LinearOperator, eigs

Product = Callable[[Any], Any]

_DENSE_SIZE = 64  # up to here the QR algorithm on the whole matrix is quicker
_DENSE_SHARE = 4  # and so it is if more than a quarter of the eigenvalues are wanted
_PROBE_ACCURACY = 1e-3  # relative, of the largest eigenvalue that is left, which only has to be ranked
_RESTARTS = 300  # of one search. Eigenvalues that need more are too crowded to be told apart.
_INDEPENDENT = 1e-12  # a unit vector that adds less than this to a subspace adds only rounding


class Eigenpairs(NamedTuple):
    """`values` fall in magnitude, and `vectors` has a row for each. No other eigenvalue is larger than `bound`."""

    values: Any
    vectors: Any
    bound: float


def dominant_eigenpairs(product: Product, size: int, dtype: Any, count: int, accuracy: float) -> Eigenpairs:
    """About `count` eigenpairs of a real or complex map, to a relative `accuracy`. It may be given only its own dtype.

    There may be more, where values are repeated, or fewer, where the iteration does not converge.
    """
    if size <= max(_DENSE_SIZE, _DENSE_SHARE * count):
        values, vectors = _projected(product, np.eye(size, dtype=dtype))
        return Eigenpairs(values[:count], vectors[:count], float(np.abs(values[count:]).max(initial=0.0)))
    random = np.random.default_rng(0)

    def search(basis: Any, wanted: int, tolerance: float) -> tuple[Any, Any]:
        def deflated(vector: Any) -> Any:
            image = product(vector)
            return image - (basis.conj() @ image) @ basis

        start = deflated(deflated(random.standard_normal(size).astype(dtype)))
        return _arpack(deflated, start, wanted, tolerance)

    basis = np.empty((0, size), dtype)
    values, vectors = search(basis, count, accuracy)
    added = vectors
    while len(added):
        basis = _extended(basis, added)
        if len(basis) > len(values) + 1:  # more than the partner of a complex value has joined
            values, vectors = _projected(product, basis)
        least = np.abs(values[:count]).min()
        if len(basis) + 2 >= size:
            return dominant_eigenpairs(product, size, dtype, size, accuracy)
        left = np.abs(search(basis, 1, _PROBE_ACCURACY)[0]).max(initial=0.0) or least
        if left <= least * (1 + _PROBE_ACCURACY) or left <= _INDEPENDENT * abs(values[0]):
            return Eigenpairs(*_with_partners(values, vectors, dtype), left * (1 + _PROBE_ACCURACY))
        added = search(basis, max(count // 2, 1), accuracy)[1]
        values = values[:0]
    raise np.linalg.LinAlgError("the eigenvalues do not converge")


def _arpack(product: Product, start: Any, count: int, tolerance: float) -> tuple[Any, Any]:
    """Those of the `count` largest eigenvalues that converge, by falling magnitude, and their vectors in rows."""
    if not np.isfinite(start).all():
        raise np.linalg.LinAlgError("a product is not finite")
    operator = LinearOperator((len(start),) * 2, product, dtype=start.dtype)
    try:
        values, vectors = eigs(operator, count, v0=start, tol=tolerance, maxiter=_RESTARTS)
    except ArpackNoConvergence as partly:
        values, vectors = partly.eigenvalues, partly.eigenvectors
    except ArpackError:  # the map is zero on what is left
        return np.empty(0), np.empty((0, len(start)))
    order = np.argsort(-np.abs(values))
    return values[order], vectors.T[order]


def _projected(product: Product, basis: Any) -> tuple[Any, Any]:
    """The Ritz values on the span of orthonormal rows, by falling magnitude, and their vectors in rows."""
    values, vectors = np.linalg.eig(basis.conj() @ np.array([product(row) for row in basis]).T)
    order = np.argsort(-np.abs(values))
    return values[order].astype(complex), (vectors.T @ basis)[order]


def _extended(basis: Any, vectors: Any) -> Any:
    """Orthonormal rows that span the basis and the vectors. A real basis takes both parts of each vector."""
    parts = [vectors] if np.iscomplexobj(basis) else [vectors.real, vectors.imag]
    return linalg.orth(np.vstack([basis, *parts]).T, _INDEPENDENT).T


def _with_partners(values: Any, vectors: Any, dtype: Any) -> tuple[Any, Any]:
    """The pairs, with the conjugate of the last if the map is real and the count has parted the two."""
    if np.issubdtype(dtype, np.complexfloating) or np.sign(values.imag).sum() == 0:
        return values, vectors
    return np.append(values, values[-1].conjugate()), np.vstack([vectors, vectors[-1].conj()])
