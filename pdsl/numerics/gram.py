"""The product of a matrix with its own transpose, at about half the cost of a general product, and its inverse.

Where torch has one thread of the CPU, scipy's BLAS and LAPACK do the work. They have a symmetric product, which torch
lacks, and make no copies, so each takes about a quarter less time.
"""

from collections.abc import Callable

import torch
from scipy.linalg import blas, lapack
from torch import Tensor

_BLOCK = 192  # columns: enough for a product to run at full speed, and few enough to skip most of the upper triangle


def _suits_scipy(matrix: Tensor) -> bool:
    return matrix.is_cpu and matrix.dtype == torch.float64 and matrix.numel() > 0 and torch.get_num_threads() == 1


def add_lower_gram(total: Tensor, matrix: Tensor) -> None:
    """Adds `matrix.T @ matrix` to `total` on and below the diagonal. What lies above it is left undefined."""
    if _suits_scipy(matrix) and total.is_contiguous():
        # Fortran sees the transpose of an array that is stored by rows, so its upper triangle is the lower one here.
        by_rows = matrix.is_contiguous()
        values = matrix.detach().numpy()
        blas.dsyrk(1.0, values.T if by_rows else values, 1.0, total.numpy().T, trans=not by_rows, overwrite_c=True)
        return
    for start in range(0, len(total), _BLOCK):
        stop = start + _BLOCK
        total[start:stop, :stop].addmm_(matrix[:, start:stop].T, matrix[:, :stop])


def gram(matrix: Tensor) -> Tensor:
    """The whole symmetric matrix `matrix.T @ matrix`."""
    total = matrix.new_zeros(matrix.shape[1], matrix.shape[1])
    add_lower_gram(total, matrix)
    return torch.tril(total) + torch.tril(total, -1).T


def inverse_of_lower(lower: Tensor) -> Callable[[Tensor], Tensor]:
    """What solves a system with the symmetric matrix of this lower triangle, by its Cholesky factor.

    If the matrix is not positive definite, the solutions are zero.
    """
    if _suits_scipy(lower):
        upper, is_failed = lapack.dpotrf(lower.detach().numpy().T, clean=False)

        def on_one_thread(vector: Tensor) -> Tensor:
            return torch.from_numpy(blas.dtrsv(upper, blas.dtrsv(upper, vector.detach().numpy(), trans=True)))

        return torch.zeros_like if is_failed else on_one_thread
    factor, failed = torch.linalg.cholesky_ex(lower)
    sound = failed == 0  # a tensor, so that a device need not be waited for

    def inverse(vector: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, vector[:, None], upper=False)
        return torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0] * sound

    return inverse
