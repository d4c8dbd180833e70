"""The outlying eigenvalues of a linear map, by Arnoldi's method.

See Saad, Numerical Methods for Large Eigenvalue Problems (SIAM, 2011), section 6.2. Unlike ARPACK, it takes a fixed
number of products and returns what has converged by then, which may be nothing.
"""

from collections.abc import Callable

import numpy as np

from pdsl.numerics.polynomials import Floats

_INVARIANT = 1e-10  # a product that adds less than this share to the subspace adds only rounding


def real_eigenpairs(
    product: Callable[[Floats], Floats], start: Floats, steps: int, accuracy: float
) -> list[tuple[float, Floats]]:
    """Estimates real eigenvalues of the map `product`, each with its vector, from `steps` products with `start`.

    A Ritz value is kept if its residual and imaginary part together are below `accuracy` times its size.
    """
    basis = np.zeros((steps + 1, len(start)))
    basis[0] = start / np.linalg.norm(start)
    hessenberg = np.zeros((steps + 1, steps))
    for size in range(1, steps + 1):
        vector = product(basis[size - 1])
        length = np.linalg.norm(vector)
        if not np.isfinite(length):
            raise np.linalg.LinAlgError("a product is not finite")
        for _ in range(2):  # once does not keep the basis orthogonal
            parts = basis[:size] @ vector
            vector = vector - parts @ basis[:size]
            hessenberg[:size, size - 1] += parts
        hessenberg[size, size - 1] = left = np.linalg.norm(vector)
        if left <= _INVARIANT * length:
            break
        basis[size] = vector / left
    values, vectors = np.linalg.eig(hessenberg[:size, :size])
    uncertain = left * np.abs(vectors[-1]) + np.abs(values.imag)
    converged = np.flatnonzero(uncertain < accuracy * np.abs(values))
    return [(float(values[index].real), vectors[:, index].real @ basis[:size]) for index in converged]
