"""Iterative linear solves on torch."""

from collections.abc import Callable

import torch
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


def minimal_residuals(apply: Callable[[Tensor], Tensor], right: Tensor, accuracy: float, most: int) -> Tensor | None:
    """Solves a system for each row of `right` by generalised conjugate residuals. None if `most` steps do not do."""
    solution, residual, goal = torch.zeros_like(right), right, accuracy * right.norm(dim=1)
    directions: list[tuple[Tensor, Tensor]] = []
    while not bool((residual.norm(dim=1) <= goal).all()):
        if len(directions) == most:
            return None
        direction, image = residual, apply(residual)
        for earlier, its_image in directions:
            overlap = torch.linalg.vecdot(its_image, image)[:, None]
            direction, image = direction - overlap * earlier, image - overlap * its_image
        length = image.norm(dim=1, keepdim=True).clamp(min=1e-300)
        directions.append((direction / length, image / length))
        share = torch.linalg.vecdot(image / length, residual)[:, None] / length
        solution, residual = solution + share * direction, residual - share * image
    return solution
