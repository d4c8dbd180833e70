"""Krylov methods on torch, whose iterations stay on the device.

Conjugate gradients: Hestenes and Stiefel, J. Res. Nat. Bur. Standards 49 (1952). Generalised conjugate residuals:
Eisenstat, Elman and Schultz, SIAM J. Numer. Anal. 20 (1983).
"""

from collections.abc import Callable

import torch
from torch import Tensor

_RESIDUAL = 1e-9  # relative to the right-hand side
_CHECK_EVERY = 10  # iterations, since the host must wait for the device to learn the residual
_SWEEPS = 2  # times the size, in iterations: exact arithmetic would need one, and rounding delays it
_TINY = 1e-300  # stands for the length zero of a row that has converged, so that dividing by it gives zero


def conjugate_gradients(matrix: Tensor, right: Tensor, guess: Tensor) -> Tensor:
    """Solves a symmetric positive definite system from a guess. Stopping early damps its weakest directions."""
    solution = guess
    residual = right - matrix @ guess
    direction = residual
    square = residual @ residual
    goal = _RESIDUAL**2 * (right @ right)
    for count in range(_SWEEPS * len(right) + _CHECK_EVERY):
        if count % _CHECK_EVERY == 0 and not square > goal:
            break
        image = matrix @ direction
        length = (square / (direction @ image)).nan_to_num(0.0, 0.0, 0.0)  # it may converge between two checks
        solution = solution + length * direction
        residual = residual - length * image
        before = square
        square = residual @ residual
        direction = residual + (square / before).nan_to_num(0.0, 0.0, 0.0) * direction
    return solution


def minimal_residuals(apply: Callable[[Tensor], Tensor], right: Tensor, accuracy: float, most: int) -> Tensor | None:
    """Solves apply(x) = right by generalised conjugate residuals, for a batch of systems as (systems, unknowns).

    Returns None if `most` steps do not bring every relative residual down to `accuracy`.
    """
    solution = torch.zeros_like(right)
    residual = right
    goal = accuracy * right.norm(dim=1)
    directions: list[tuple[Tensor, Tensor]] = []
    while not bool((residual.norm(dim=1) <= goal).all()):
        if len(directions) == most:
            return None
        direction = residual
        image = apply(residual)
        for earlier, its_image in directions:  # Gram-Schmidt on the images
            overlap = torch.linalg.vecdot(its_image, image)[:, None]
            direction = direction - overlap * earlier
            image = image - overlap * its_image
        length = image.norm(dim=1, keepdim=True).clamp(min=_TINY)
        directions.append((direction / length, image / length))
        share = torch.linalg.vecdot(image / length, residual)[:, None] / length
        solution = solution + share * direction
        residual = residual - share * image
    return solution
