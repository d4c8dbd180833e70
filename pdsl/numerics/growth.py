"""How fast the solutions of a small linear system of ODEs can grow."""

import numpy as np

from pdsl.numerics.polynomials import Floats

_SHIFT = 3.7
_FASTEST = 1e6  # beyond this an eigenvalue may be a constraint's infinite one


def growth_in_a_step(matrices: Floats, step: float) -> float:
    """The largest exponent of growth over the step. `matrices[j]` multiplies the j-th derivative."""
    size, scaled = matrices.shape[1], matrices / step ** np.arange(len(matrices))[:, None, None]
    count = size * (len(matrices) - 1)
    rates, mass = np.eye(count, k=size), np.eye(count)
    rates[-size:], mass[-size:, -size:] = -np.hstack([*scaled[:-1]]), scaled[-1]
    inverses = np.linalg.eigvals(np.linalg.solve(_SHIFT * mass - rates, mass))
    return float(np.max(_SHIFT - (1 / inverses[np.abs(inverses) > 1 / _FASTEST]).real, initial=0))
