"""The Levenberg-Marquardt method for the many weights of a network, whose Jacobian may come in chunks of rows.

Marquardt, An algorithm for least-squares estimation of nonlinear parameters, J. SIAM 11 (1963). The second-order
correction is the geodesic acceleration of Transtrum and Sethna, Improvements to the Levenberg-Marquardt algorithm for
nonlinear least-squares minimization, arXiv:1201.5885 (2012).
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

from pdsl.numerics.gram import add_lower_gram

_TRIALS = 25  # in one step; they raise the damping by ten decades
_PROBE = 0.1  # of the step, at which the residual's curvature along it is measured
# Dampings are relative to the largest diagonal entry of the normal equations.
_FIRST_DAMPING = 1e-3  # the usual one for a poor start
_LEAST_DAMPING = 1e-17  # less is lost in rounding
# The damping falls faster than it rises, which suits the long, narrow valleys of a network's loss.
_AFTER_SUCCESS = 3
_AFTER_FAILURE = 2.5


class LeastSquares(Protocol):
    """The problem of making a vector of residuals small by the choice of weights."""

    def residual(self, weights: Tensor) -> Tensor: ...

    def chunks(self, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Consecutive rows of the residual and of its Jacobian."""


class Levenberg:
    """The optimiser. It keeps only its damping between steps, so the problem may change its residuals in between."""

    def __init__(self, damping: float = _FIRST_DAMPING) -> None:
        self.damping = damping  # relative to the largest diagonal entry

    def step(self, problem: LeastSquares, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Takes one step. Returns better weights, or the same ones if no trial is better, and their sum of squares.

        The host waits for the device once per trial, to learn whether to accept it.
        """
        system = _DampedNormalEquations(problem.chunks(weights))
        for _ in range(_TRIALS):
            solve = system.solver(self.damping)
            move = solve(None)
            if system.jacobian is not None:  # add the acceleration, from a difference along the move
                slope = (problem.residual(weights + _PROBE * move) - system.residual) / _PROBE
                move = move + solve((slope - system.jacobian @ move) / _PROBE)
            loss = problem.residual(weights + move).square().sum()
            if loss < system.loss:
                self.damping = max(self.damping / _AFTER_SUCCESS, _LEAST_DAMPING)
                return weights + move, loss
            self.damping *= _AFTER_FAILURE
        # Every trial has failed. The damping is capped, so that the next step does not start from a huge one.
        self.damping = min(self.damping, 1.0)
        return weights, system.loss


class _DampedNormalEquations:
    """The normal equations of one step, summed over chunks of (residual, Jacobian J), to be solved at any damping.

    J is kept only if it came in one chunk. If it then has fewer rows than columns, the smaller J Jᵀ replaces JᵀJ.
    """

    def __init__(self, chunks: Iterator[tuple[Tensor, Tensor]]) -> None:
        """Sums the lower triangle of the Gram matrix, the gradient and the loss over the chunks."""
        self.residual, jacobian = first = next(chunks)
        second = next(chunks, None)
        self.jacobian = jacobian if second is None else None
        self._by_rows = second is None and len(jacobian) < jacobian.shape[1]
        self._gram = jacobian.new_zeros([len(jacobian) if self._by_rows else jacobian.shape[1]] * 2)
        self._gradient = jacobian.new_zeros(jacobian.shape[1])
        self.loss = jacobian.new_zeros(())
        for residual, rows in chain([first], [second] if second else [], chunks):
            add_lower_gram(self._gram, rows.T if self._by_rows else rows)
            self._gradient += residual @ rows
            self.loss += residual.square().sum()
        self._diagonal = self._gram.diagonal().clone()

    def solver(self, damping: float) -> Callable[[Tensor | None], Tensor]:
        """Factors the equations. Returns a map from a residual, or None for the problem's own, to its damped step."""
        self._gram.diagonal().copy_(self._diagonal + damping * self._diagonal.max())
        factor, failed = torch.linalg.cholesky_ex(self._gram)

        def inverse(vector: Tensor) -> Tensor:
            """Solves by the Cholesky factor. If that failed the result is void, so the trial is rejected."""
            half = torch.linalg.solve_triangular(factor, vector[:, None], upper=False)
            return torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0] * (failed == 0)

        def solve(residual: Tensor | None) -> Tensor:
            """The damped Gauss-Newton step against a residual. Only the problem's own is possible if J was not kept."""
            if self.jacobian is None:
                return -inverse(self._gradient)
            residual = self.residual if residual is None else residual
            return -(inverse(residual) @ self.jacobian if self._by_rows else inverse(residual @ self.jacobian))

        return solve
