"""Products with a matrix that is the Kronecker product of its `factors`, which is never formed.

Each factor acts on one axis of the vector, reshaped: see Van Loan, Journal of Computational and Applied Mathematics 123
(2000).
"""

from collections.abc import Sequence

from torch import Tensor

from pdsl.numerics.gram import gram

Factors = Sequence[Tensor]


def times(factors: Factors, vectors: Tensor) -> Tensor:
    """The matrix applied to each of a batch of vectors, as (batch, rows of factor 0, rows of factor 1, ...)."""
    result = vectors.reshape(len(vectors), *(factor.shape[1] for factor in factors))
    for factor in factors:
        result = result.movedim(1, -1) @ factor.T
    return result


def transposed_times(factors: Factors, vectors: Tensor) -> Tensor:
    """The matrix's transpose applied to each of a batch of vectors, as (batch, columns)."""
    return times([factor.T for factor in factors], vectors).reshape(len(vectors), -1)


def sandwich(left: Factors, diagonal: Tensor, right: Factors) -> Tensor:
    """The dense matrix L.T @ diag(diagonal) @ R, where L and R are the Kronecker products of `left` and `right`.

    It is a Galerkin matrix, if the factors hold bases at quadrature points and `diagonal` the weights there.
    """
    if len(left) == 1 and left[0].is_set_to(right[0]) and bool((diagonal >= 0).all()):
        return gram(diagonal.reshape(-1, 1).sqrt() * left[0])
    if len(left) == 1:
        return left[0].T @ (diagonal.reshape(-1, 1) * right[0])
    # Sum over the rows of one pair of factors at a time, then sort the left columns before the right ones.
    result = diagonal.reshape([len(factor) for factor in left])
    for first, second in zip(left, right):
        result = result.movedim(0, -1) @ (first[:, :, None] * second[:, None, :]).flatten(1)
    count = len(left)
    result = result.reshape([size for pair in zip(left, right) for size in (pair[0].shape[1], pair[1].shape[1])])
    return result.permute(*range(0, 2 * count, 2), *range(1, 2 * count, 2)).flatten(0, count - 1).flatten(1)


def sums_along(values: Tensor, axis: int) -> Tensor:
    """Sums `values`, shaped as `times` returns them, over all axes except that of factor number `axis`."""
    return values.movedim(axis + 1, 0).flatten(1).sum(1)
