"""The product of a matrix with its own transpose, at little more than half the cost of a general product."""

import torch
from torch import Tensor

_BLOCK = 192  # columns: enough for a product to run at full speed, and few enough to skip most of the upper triangle


def add_lower_gram(total: Tensor, matrix: Tensor) -> None:
    """Adds `matrix.T @ matrix` to `total` on and below the diagonal. What lies above it is left undefined."""
    for start in range(0, len(total), _BLOCK):
        stop = start + _BLOCK
        total[start:stop, :stop].addmm_(matrix[:, start:stop].T, matrix[:, :stop])


def gram(matrix: Tensor) -> Tensor:
    """The whole symmetric matrix `matrix.T @ matrix`."""
    total = matrix.new_zeros(matrix.shape[1], matrix.shape[1])
    add_lower_gram(total, matrix)
    return torch.tril(total) + torch.tril(total, -1).T
