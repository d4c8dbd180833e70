"""The Levenberg-Marquardt method, by which the weights of every kind of network are fitted.

Marquardt, An algorithm for least-squares estimation of nonlinear parameters, J. SIAM 11 (1963).

A step d solves (JᵀJ + damping * M) d = -Jᵀr. `Levenberg` controls the damping, and a `LocalModel` does the algebra
for its own metric M. `DampedNormalEquations` has a multiple of the identity, which suits a perceptron. With M = JᵀJ
the step is that of Gauss-Newton divided by 1 + damping, which suits weights that enter a network linearly.

A perceptron's loss has long, curved valleys, which a straight step soon leaves. So the step is corrected by chord
iterations until its residual is near the one that the linear model promised. To second order, one such correction is
the geodesic acceleration of Transtrum and Sethna, Improvements to the Levenberg-Marquardt algorithm for nonlinear
least-squares minimization, arXiv:1201.5885 (2012). The iterations are accelerated as in Walker and Ni, Anderson
acceleration for fixed-point iterations, SIAM J. Numer. Anal. 49 (2011).
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from math import inf
from typing import Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from pdsl.numerics.gram import add_lower_gram, inverse_of_lower

State = TypeVar("State", covariant=True)

_FIRST_DAMPING = 3e-5  # for a poor start: about the usual thousandth of the largest diagonal entry
_LEAST_DAMPING = 1e-18  # less is lost in the rounding of the normal equations
_MOST_DAMPING = 200.0  # with more, a step is too short to be of use
_AFTER_FAILURE = 2

# Corrections. Each costs about an eighth of a new Jacobian and its factors.
_MOST_CORRECTIONS = 8
_CORRECTIONS_ON_A_DEVICE = 4  # which are all made, so that the host waits once and not for each
_ENOUGH = 0.4  # of the promised fall of the loss: a new Jacobian gains more than further corrections would
_FALLING = 0.9  # of the loss: a correction that leaves more is the last

# By how much the damping falls after a step: most if that needed no correction, and not at all if it needed six.
_RELIEFS = (0.7, 8.0)
_HALVING_CORRECTIONS = 2
_AS_PROMISED = 2 / 3  # a step that keeps less of its promise earns less relief, in proportion


class Trial(NamedTuple, Generic[State]):
    """A step that has made progress."""

    state: State
    residual: float  # its norm
    relief: float = 1.0  # by which the next step's damping is divided


class LocalModel(Protocol[State]):
    """A least-squares problem, linearised at one state."""

    def start(self) -> tuple[State, float]:
        """That state, and the norm of its residual."""

    def trial(self, damping: float) -> Trial[State] | None:
        """The step with this damping, or None if that is no progress."""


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
                self.damping = max(self.damping / reached.relief, self._least)
                return DampedStep(reached.state, reached.residual, rejections, True)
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

    Its damping is relative to the trace of JᵀJ, which hardly depends on the choice of points. J is kept only if it came
    in one chunk. If it then has fewer rows than columns, the smaller J Jᵀ replaces JᵀJ.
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

    def trial(self, damping: float) -> Trial[Tensor] | None:
        """The damped step, corrected for as long as that pays, or None if it does not lower the loss."""
        iterates = self._iterates(self._inverse(damping))
        best = self._weights
        least = inf
        corrections = -1
        for weights, (before, promised, loss) in _on_host(iterates, self._weights.is_cpu):
            if not loss < least:
                break
            is_slow = loss > _FALLING * least
            best, least = weights, loss
            corrections += 1
            if is_slow or before - loss > _ENOUGH * (before - promised):
                break
        if not least < before:
            return None
        kept = (before - least) / max(before - promised, before - least)
        relief = _RELIEFS[1] * 0.5 ** (corrections / _HALVING_CORRECTIONS) * min(1.0, kept / _AS_PROMISED)
        return Trial(best, least**0.5, max(relief, _RELIEFS[0]))

    def _iterates(self, inverse: Callable[[Tensor], Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the weights after the step and after each correction, for which J must have been kept.

        With each come three losses: the one before the step, the one that it promised, and the one of these weights.
        """
        jacobian = self._jacobian
        if jacobian is None:
            move = -inverse(self._gradient)
            residual = self._problem.residual(self._weights + move)
            hoped = self._loss + self._gradient @ move  # exact without damping, and within a factor of two with it
            yield self._weights + move, torch.stack([self._loss, hoped, residual @ residual])
            return

        def preimage(residual: Tensor) -> Tensor:
            """The damped least-squares change of the weights that would cause this residual."""
            return inverse(residual) @ jacobian if self._by_rows else inverse(residual @ jacobian)

        move = -preimage(self._residual)
        promised = self._residual + jacobian @ move
        hoped = promised @ promised
        weights = self._weights + move
        places: list[Tensor] = []
        corrections: list[Tensor] = []
        while True:
            residual = self._problem.residual(weights)
            yield weights, torch.stack([self._loss, hoped, residual @ residual])
            corrections.append(preimage(promised - residual))
            places.append(weights + corrections[-1])
            weights = _anderson_mixed(places, corrections)

    def _inverse(self, damping: float) -> Callable[[Tensor], Tensor]:
        """Factors the damped Gram matrix, and returns its inverse. If that fails the results are zero, and no gain."""
        self._gram.diagonal().copy_(self._diagonal + damping * self._diagonal.sum())
        return inverse_of_lower(self._gram)


def _on_host(iterates: Iterator[tuple[Tensor, Tensor]], is_cpu: bool) -> Iterable[tuple[Tensor, list[float]]]:
    """As many iterates as may be tried, with their losses as numbers. On the CPU, each is made only if it is wanted."""
    if is_cpu:
        return ((weights, losses.tolist()) for weights, losses in islice(iterates, 1 + _MOST_CORRECTIONS))
    weights, losses = zip(*islice(iterates, 1 + _CORRECTIONS_ON_A_DEVICE))
    return zip(weights, torch.stack(losses).tolist())


def _anderson_mixed(places: list[Tensor], corrections: list[Tensor]) -> Tensor:
    """The affine combination of the places whose corrections, combined alike, are least."""
    if len(places) == 1:
        return places[0]
    changes = torch.stack(corrections).diff(dim=0)
    mix, _ = torch.linalg.solve_ex(changes @ changes.T, changes @ corrections[-1])
    return places[-1] - mix @ torch.stack(places).diff(dim=0)
