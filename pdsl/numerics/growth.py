"""How fast the solutions of a small linear system of ODEs can grow or turn."""

import numpy as np
from numpy.typing import NDArray

from pdsl.numerics.polynomials import Floats

_SHIFT = 3.7
_FASTEST = 1e6  # beyond this an eigenvalue may be a constraint's infinite one


def exponents_in_a_step(matrices: Floats, step: float) -> NDArray[np.complex128]:
    """Those of the modes over the step. `matrices[j]` multiplies the j-th derivative."""
    size, scaled = matrices.shape[1], matrices / step ** np.arange(len(matrices))[:, None, None]
    count = size * (len(matrices) - 1)
    rates, mass = np.eye(count, k=size), np.eye(count)
    rates[-size:], mass[-size:, -size:] = -np.hstack([*scaled[:-1]]), scaled[-1]
    inverses = np.linalg.eigvals(np.linalg.solve(_SHIFT * mass - rates, mass))
    return np.asarray(_SHIFT - 1 / inverses[np.abs(inverses) > 1 / _FASTEST], complex)
