"""Conjugate gradients on torch."""

from torch import Tensor

_RESIDUAL = 1e-9  # relative to the right-hand side
_CHECK_EVERY = 10  # iterations, since the host must wait for the device to learn the residual


def conjugate_gradients(matrix: Tensor, right: Tensor, guess: Tensor) -> Tensor:
    """For a symmetric positive definite matrix. Stopping early damps its weakest directions further."""
    solution, residual = guess, right - matrix @ guess
    direction, square, goal = residual, residual @ residual, _RESIDUAL**2 * (right @ right)
    for count in range(2 * len(right) + _CHECK_EVERY):
        if count % _CHECK_EVERY == 0 and not square > goal:
            break
        image = matrix @ direction
        length = (square / (direction @ image)).nan_to_num(0.0, 0.0, 0.0)
        solution, residual, before = solution + length * direction, residual - length * image, square
        square = residual @ residual
        direction = residual + (square / before).nan_to_num(0.0, 0.0, 0.0) * direction
    return solution
