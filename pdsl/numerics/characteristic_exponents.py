"""The characteristic exponents of small linear systems of ODEs: how fast their solutions can grow or turn.

They solve a polynomial eigenvalue problem, here by its companion pencil with a shift and an inversion, which a singular
mass matrix survives. See Tisseur and Meerbergen, SIAM Review 43 (2001).
"""

import numpy as np
from numpy.typing import NDArray

_SHIFT = 3.7  # any number of order one that no exponent is likely to equal
_FASTEST = 1e10  # beyond this an exponent may be a constraint's infinite one, made finite by rounding


def exponents_in_a_step(matrices: NDArray[np.inexact], step: float | NDArray[np.float64]) -> NDArray[np.complex128]:
    """The exponents s of the solutions exp(s t) of M0 y + M1 y' + ... = 0, times the time `step`, as (..., modes).

    `matrices` holds M0, M1, ... as (..., order, rows, columns). The real part of a result is the logarithm of its
    mode's growth in one step. An algebraic constraint has an infinite exponent, which is given as NaN. Raises
    LinAlgError.
    """
    *_, orders, _, size = matrices.shape
    scaled = matrices / (np.asarray(step)[..., None] ** np.arange(orders))[..., None, None]
    count = size * (orders - 1)
    if count == 1:
        inverses = scaled[..., 1, 0, :] / (_SHIFT * scaled[..., 1, 0, :] + scaled[..., 0, 0, :])
    else:
        if orders == 2:
            rates = -scaled[..., 0, :, :]
            mass = scaled[..., 1, :, :]
        else:
            rates, mass = _companion_pencil(scaled)
        # The system of first order is mass y' = rates y, and these eigenvalues are 1 / (_SHIFT - exponent).
        inverses = _eigenvalues(np.linalg.solve(_SHIFT * mass - rates, mass))
    finite = np.abs(inverses) > 1 / _FASTEST
    return np.where(finite, _SHIFT - 1 / np.where(finite, inverses, 1), complex(np.nan, np.nan))


def _companion_pencil(matrices: NDArray[np.inexact]) -> tuple[NDArray[np.inexact], NDArray[np.inexact]]:
    """The matrices of the same equations as a system of first order, mass y' = rates y, as (rates, mass)."""
    *batch, orders, _, size = matrices.shape
    count = size * (orders - 1)
    rates, mass = np.zeros((2, *batch, count, count), matrices.dtype)
    rates += np.eye(count, k=size)
    mass += np.eye(count)
    rates[..., -size:, :] = -matrices[..., :-1, :, :].swapaxes(-3, -2).reshape(*batch, size, count)
    mass[..., -size:, -size:] = matrices[..., -1, :, :]
    return rates, mass


def _eigenvalues(matrices: NDArray[np.inexact]) -> NDArray[np.inexact]:
    """The eigenvalues of each matrix. For two rows they are in closed form, which costs a tenth of a call to LAPACK."""
    if matrices.shape[-1] != 2:
        return np.linalg.eigvals(matrices)
    a, b, c, d = (matrices[..., row, column] for row in (0, 1) for column in (0, 1))
    mean = (a + d) / 2
    root = np.sqrt(((a - d) / 2) ** 2 + b * c + 0j)
    # The larger eigenvalue is free of cancellation, and the determinant gives the other.
    larger = mean + np.where((mean.conj() * root).real < 0, -root, root)
    return np.stack([larger, (a * d - b * c) / np.where(larger == 0, 1, larger)], axis=-1)
