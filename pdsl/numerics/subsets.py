"""Ridge least squares by QR that also chooses its columns: the most useful are added and the least useful dropped.

Forward selection is that of Chen, Cowan and Grant, Orthogonal least squares learning algorithm for radial basis
function networks, IEEE Trans. Neural Networks 2 (1991). Backward elimination is the same on the inverse factor.
Normal equations would lose half the digits. They serve here only to rank columns that are already orthogonalised.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pdsl.numerics.gram import gram

_DEPENDENT = 1e-11  # of a column's squared norm: below this, what is left of it in a Gram matrix is rounding
_LEAST_NORM = 1e-150  # its square is still a number, so a column of zeros can be normalised


@dataclass(frozen=True)
class TriangularProblem:
    """A least-squares problem reduced by QR: minimise |triangle @ (norms * x) - target|^2 + remainder^2.

    x weighs the original columns numbered `columns`, and `norms` are the lengths by which those were divided.
    """

    triangle: Tensor
    target: Tensor
    remainder: float
    norms: Tensor
    columns: Tensor

    def solution(self) -> Tensor:
        """The least-squares weights of the columns that are kept."""
        return torch.linalg.solve_triangular(self.triangle, self.target[:, None], upper=True)[:, 0] / self.norms

    def pruned(self, allowance: float, most: int) -> "TriangularProblem":
        """The problem less up to `most` of its least useful columns, at a cost of at most `allowance` squared.

        The cost is the growth of the sum of squared residuals.
        """
        identity = torch.eye(len(self.target), dtype=self.target.dtype, device=self.target.device)
        inverse = torch.linalg.solve_triangular(self.triangle, identity, upper=True)
        dropped = _pivots(gram(inverse.T), inverse @ self.target, most, allowance**2)
        if not len(dropped):
            return self
        kept = torch.ones_like(self.target, dtype=torch.bool).index_fill_(0, dropped, False)
        triangle, target, lost = _triangular(self.triangle[:, kept], self.target)
        return TriangularProblem(
            triangle, target, (self.remainder**2 + lost**2) ** 0.5, self.norms[kept], self.columns[kept]
        )


class RidgeQR:
    """The QR factors for minimising |matrix @ x - target|^2 + |ridge * norms * x|^2, with the columns' `norms`.

    `reduced` is the equivalent triangular problem.

    No norm is taken below its `floor`: a column that is only rounding must not be scaled up until it looks useful.
    """

    def __init__(self, matrix: Tensor, target: Tensor, ridge: float, floor: Tensor | float = _LEAST_NORM) -> None:
        """Factorises the normalised columns stacked on `ridge` times the identity, by Householder reflections."""
        count = matrix.shape[1]
        stacked, self._norms = _normalised(matrix, floor, count)
        stacked[len(matrix) :].diagonal().fill_(ridge)
        self._ridge = ridge
        self._reflectors = torch.geqrf(stacked)
        turned = self._turned(torch.cat([target, target.new_zeros(count)])[:, None])[:, 0]
        self._rest = turned[count:]  # what no combination of the columns reaches
        triangle = self._reflectors[0][:count].triu()
        columns = torch.arange(count, device=matrix.device)
        self.reduced = TriangularProblem(triangle, turned[:count], float(self._rest.norm()), self._norms, columns)

    def solutions(self, targets: Tensor) -> Tensor:
        """The least-squares weights for other targets, with a column for each."""
        count = len(self._norms)
        turned = self._turned(torch.cat([targets, targets.new_zeros(count, targets.shape[1])]))[:count]
        return torch.linalg.solve_triangular(self.reduced.triangle, turned, upper=True) / self._norms[:, None]

    def extended(self, pool: Tensor, most: int, floor: Tensor | float = _LEAST_NORM) -> TriangularProblem:
        """The problem with up to `most` columns of `pool`: those that lower the residual most.

        They are numbered after the matrix's own.

        `pool` is (rows, candidates), and `floor` is the least norm by which a candidate is divided.
        """
        old = self.reduced
        count = len(old.target)
        stacked, norms = _normalised(pool, floor, count)
        turned = self._turned(stacked)
        del stacked
        shared, novel = turned[:count], turned[count:]  # inside the span of the old columns, and outside it
        products = gram(novel)
        products.diagonal().add_(self._ridge**2)
        chosen = _pivots(products, self._rest @ novel, most)
        ridge = torch.diag(norms.new_full((len(chosen),), self._ridge))
        corner, target, remainder = _triangular(
            torch.cat([novel[:, chosen], ridge]), torch.cat([self._rest, norms.new_zeros(len(chosen))])
        )
        triangle = torch.block_diag(old.triangle, corner)
        triangle[:count, count:] = shared[:, chosen]
        return TriangularProblem(
            triangle,
            torch.cat([old.target, target]),
            remainder,
            torch.cat([old.norms, norms[chosen]]),
            torch.cat([old.columns, count + chosen]),
        )

    def _turned(self, columns: Tensor) -> Tensor:
        """The columns multiplied by the transpose of Q."""
        return torch.ormqr(*self._reflectors, columns, transpose=True)


def _normalised(matrix: Tensor, floor: Tensor | float, spare_rows: int) -> tuple[Tensor, Tensor]:
    """Unit columns above rows of zeros, in the layout that LAPACK wants, and the columns' norms."""
    norms = matrix.square().sum(0).sqrt_().maximum(torch.as_tensor(floor, dtype=matrix.dtype, device=matrix.device))
    stacked = matrix.new_zeros(matrix.shape[1], len(matrix) + spare_rows).T
    torch.div(matrix, norms, out=stacked[: len(matrix)])
    return stacked, norms


def _triangular(matrix: Tensor, target: Tensor) -> tuple[Tensor, Tensor, float]:
    """The R of the matrix's QR, the target in Q's coordinates, and the norm of what the columns cannot reach."""
    factor = torch.linalg.qr(torch.cat([matrix, target[:, None]], 1), mode="r")[1]
    return factor[:-1, :-1], factor[:-1, -1], abs(float(factor[-1, -1]))


def _pivots(products: Tensor, overlaps: Tensor, most: int, allowance: float | None = None) -> Tensor:
    """Picks up to `most` vectors greedily, by how much of a target each explains, and returns their indices.

    `products` is their Gram matrix and `overlaps` their products with the target. Without an allowance the pick
    explains most. With one it explains least, and picking ends when the total would exceed the allowance.
    The picks are the pivots of a Cholesky factorisation, which orthogonalises the vectors that are left.
    """
    device = products.device
    products = products.cpu()
    overlap = overlaps.cpu().numpy().copy()
    left = products.diagonal().numpy().copy()  # each vector's squared norm outside the span of the picks
    floor = _DEPENDENT * left
    factor = products.new_zeros(min(most, len(left)), len(left))
    sign = 1.0 if allowance is None else -1.0
    spent = 0.0
    picks: list[int] = []
    for count, row in enumerate(factor.numpy()):  # numpy takes far less time over a short vector than torch does
        merits = np.divide(sign * overlap**2, left, out=np.full_like(left, -np.inf), where=left > floor)
        index = int(merits.argmax())
        spent -= merits[index]
        if not spent <= (0.0 if allowance is None else allowance):
            break
        root = left[index] ** 0.5
        done = factor[:count]
        torch.addmv(products[index], done.T, done[:, index], beta=1 / root, alpha=-1 / root, out=factor[count])
        overlap -= row * (overlap[index] / root)
        left -= row**2
        picks.append(index)
    return torch.tensor(picks, dtype=torch.long, device=device)
