"""The Levenberg-Marquardt method, by which the weights of every kind of network are fitted.

Marquardt, An algorithm for least-squares estimation of nonlinear parameters, J. SIAM 11 (1963). The second-order
correction is the geodesic acceleration of Transtrum and Sethna, Improvements to the Levenberg-Marquardt algorithm for
nonlinear least-squares minimization, arXiv:1201.5885 (2012).

A step d solves (JᵀJ + damping * M) d = -Jᵀr. `Levenberg` controls the damping, and a `LocalModel` does the algebra
for its own metric M. `DampedNormalEquations` has a multiple of the identity, which suits a perceptron. With M = JᵀJ
the step is that of Gauss-Newton divided by 1 + damping, which suits weights that enter a network linearly.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from pdsl.numerics.gram import add_lower_gram

State = TypeVar("State")
Reached = TypeVar("Reached", covariant=True)

_PROBE = 0.1  # of the step, at which the residual's curvature along it is measured
_FIRST_DAMPING = 1e-3  # the usual one for a poor start
_LEAST_DAMPING = 1e-17  # less is lost in the rounding of the normal equations
_MOST_DAMPING = 200.0  # with more, a step is too short to be of use
# The damping falls faster than it rises, which suits the long, narrow valleys of a network's loss.
_AFTER_SUCCESS = 3
_AFTER_FAILURE = 2


class LocalModel(Protocol[Reached]):
    """A least-squares problem, linearised at one state."""

    def start(self) -> tuple[Reached, float]:
        """That state, and the norm of its residual."""

    def trial(self, damping: float) -> tuple[Reached, float] | None:
        """The state after a step with this damping and the norm of its residual, or None if that is no progress."""


class DampedStep(NamedTuple, Generic[State]):
    """Where a step has led. If no trial was accepted that is where it began, and it has not `moved`."""

    state: State
    residual: float  # its norm
    rejections: int
    moved: bool


class Levenberg:
    """The optimiser. It keeps only its damping between steps, so the problem may change its residuals in between."""

    def __init__(self, damping: float = _FIRST_DAMPING, least: float = _LEAST_DAMPING) -> None:
        """`least` is the smallest damping that makes a difference in the metric of the local models."""
        self.damping = damping
        self._least = least

    def descend(self, local: LocalModel[State]) -> DampedStep[State]:
        """Tries steps with ever more damping, and takes the first that makes progress."""
        rejections = 0
        while self.damping <= _MOST_DAMPING:
            if reached := local.trial(self.damping):
                self.damping = max(self.damping / _AFTER_SUCCESS, self._least)
                return DampedStep(*reached, rejections, True)
            self.damping = _AFTER_FAILURE * self.damping + self._least
            rejections += 1
        self.damping = 1.0  # so that the next step has trials to make
        return DampedStep(*local.start(), rejections, False)

    def step(self, problem: "LeastSquares", weights: Tensor) -> tuple[Tensor, float]:
        """One step by the normal equations: better weights, or the same if there are none, and their sum of squares."""
        step = self.descend(DampedNormalEquations(problem, weights))
        return step.state, step.residual**2


class LeastSquares(Protocol):
    """The problem of making a vector of residuals small by the choice of weights."""

    def residual(self, weights: Tensor) -> Tensor: ...

    def chunks(self, weights: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Consecutive rows of the residual and of its Jacobian."""


class DampedNormalEquations:
    """The local model of a problem at some weights, summed over chunks of (residual, Jacobian J).

    Its damping is relative to the largest diagonal entry. J is kept only if it came in one chunk. If it then has fewer
    rows than columns, the smaller J Jᵀ replaces JᵀJ.
    """

    def __init__(self, problem: LeastSquares, weights: Tensor) -> None:
        """Sums the lower triangle of the Gram matrix, the gradient and the loss over the chunks."""
        self._problem = problem
        self._weights = weights
        chunks = problem.chunks(weights)
        self._residual, jacobian = first = next(chunks)
        second = next(chunks, None)
        self._jacobian = jacobian if second is None else None
        self._by_rows = second is None and len(jacobian) < jacobian.shape[1]
        self._gram = jacobian.new_zeros([len(jacobian) if self._by_rows else jacobian.shape[1]] * 2)
        self._gradient = jacobian.new_zeros(jacobian.shape[1])
        self._loss = jacobian.new_zeros(())
        for residual, rows in chain([first], [second] if second else [], chunks):
            add_lower_gram(self._gram, rows.T if self._by_rows else rows)
            self._gradient += residual @ rows
            self._loss += residual.square().sum()
        self._diagonal = self._gram.diagonal().clone()

    def start(self) -> tuple[Tensor, float]:
        return self._weights, float(self._loss) ** 0.5

    def trial(self, damping: float) -> tuple[Tensor, float] | None:
        """The weights after a damped step and their residual, if that is lower. The host waits once for the device."""
        problem = self._problem
        solve = self._solver(damping)
        move = solve(None)
        if self._jacobian is not None:  # add the acceleration, from a difference along the move
            slope = (problem.residual(self._weights + _PROBE * move) - self._residual) / _PROBE
            move = move + solve((slope - self._jacobian @ move) / _PROBE)
        weights = self._weights + move
        loss, before = torch.stack([problem.residual(weights).square().sum(), self._loss]).tolist()
        return (weights, loss**0.5) if loss < before else None

    def _solver(self, damping: float) -> Callable[[Tensor | None], Tensor]:
        """Factors the equations. Returns a map from a residual, or None for the problem's own, to its damped step."""
        self._gram.diagonal().copy_(self._diagonal + damping * self._diagonal.max())
        factor, failed = torch.linalg.cholesky_ex(self._gram)

        def inverse(vector: Tensor) -> Tensor:
            """Solves by the Cholesky factor. If that failed the result is void, so the trial is rejected."""
            half = torch.linalg.solve_triangular(factor, vector[:, None], upper=False)
            return torch.linalg.solve_triangular(factor.T, half, upper=True)[:, 0] * (failed == 0)

        def solve(residual: Tensor | None) -> Tensor:
            """The damped Gauss-Newton step against a residual. Only the problem's own is possible if J was not kept."""
            if self._jacobian is None:
                return -inverse(self._gradient)
            residual = self._residual if residual is None else residual
            return -(inverse(residual) @ self._jacobian if self._by_rows else inverse(residual @ self._jacobian))

        return solve
