"""The Gauss-Newton method in a trust region, for the few parameters of one least-squares problem or of a batch.

The region grows and shrinks by the ratio of the actual to the predicted decrease: Nocedal and Wright, Numerical
Optimization (Springer, 2nd edition, 2006), chapters 4 and 10. The damping that fits a step into it is that of Moré,
The Levenberg-Marquardt algorithm: implementation and theory, Lecture Notes in Mathematics 630 (Springer, 1978).

A member is one problem of a batch. Its cost is half its sum of squared residuals, and its radius that of its trust
region.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pdsl.numerics.polynomials import Floats

Flags = NDArray[np.bool_]
Members = NDArray[np.intp]  # the numbers of some problems of a batch

# Ratios of the actual to the predicted decrease, close to the textbook's.
_ACCEPTABLE = 1e-3  # above it, the step is taken
_POOR = 0.2  # below it, the region shrinks
_GOOD = 0.7  # above it, the region may grow
_SHRINKING = 3.0  # a shrunken radius is the step's length over this
_GROWTH = 2.0  # a grown radius is the step's length times this
_LEAST_RADIUS = 1e-9  # a step so short changes the cost by less than the error of a model
_RADIUS_SLACK = 1.1  # by which a step may overshoot the region, whose size is only a guess
_DAMPING_ITERATIONS = 30  # a safeguard: two or three are usual
_RIDGE = 1e-13  # of the diagonal of a normal matrix, which keeps it positive definite in spite of rounding


class TrialSteps(NamedTuple):
    """For each member, its step's length, the decrease that it should bring, and whether that is worth trying."""

    lengths: Floats
    predicted: Floats
    worthwhile: Flags


class LeastSquaresBatch(Protocol):
    """Independent problems, each of which holds its current iterate and the linearisation there."""

    def propose(self, members: Members, radii: Floats) -> TrialSteps:
        """Chooses and remembers each member's best step within its radius."""

    def decrease(self, members: Members) -> Floats:
        """By how much those steps lower the costs. NaN or minus infinity where there is no cost to be had."""

    def accept(self, members: Members) -> Flags:
        """Takes those steps and linearises again. Returns where that succeeded."""


def gauss_newton(problems: LeastSquaresBatch, first_radii: Floats, most_steps: int) -> Flags:
    """Moves each problem downhill until no step is worthwhile. Returns which ones ran out of steps before that.

    `first_radii` has each problem's initial trust radius, and `most_steps` limits the steps that each may accept. The
    solutions stay in `problems`.
    """
    radii = np.array(first_radii, float)
    taken = np.zeros(len(radii), int)
    members = np.arange(len(radii))
    while members.size:
        steps = problems.propose(members, radii[members])
        ratios = np.full(len(members), -np.inf)
        tried = steps.worthwhile & (steps.predicted > 0)  # a bound can cut a step so that it leads uphill
        if tried.any():
            ratios[tried] = problems.decrease(members[tried]) / steps.predicted[tried]
        accepted = ratios > _ACCEPTABLE
        if accepted.any():
            accepted[accepted] = problems.accept(members[accepted])
        taken[members] += accepted
        grown = np.maximum(radii[members], _GROWTH * steps.lengths * (ratios > _GOOD))
        radii[members] = np.where(accepted & (ratios > _POOR), grown, steps.lengths / _SHRINKING)
        members = members[steps.worthwhile & (taken[members] < most_steps) & (radii[members] > _LEAST_RADIUS)]
    return taken >= most_steps


class BoundedLeastSquares:
    """The steps that minimise |matrix @ step + residual| within a radius, by the singular value decomposition.

    Lengths are measured in `scales`. A parameter that lies on a bound, `at_lower` or `at_upper`, stays there if the
    gradient or the undamped step would take it outside. Directions whose effect is lost in the matrix's relative
    `precision` are not followed.
    """

    def __init__(
        self, matrix: Floats, residual: Floats, scales: Floats, at_lower: Flags, at_upper: Flags, precision: float
    ) -> None:
        """Decomposes the scaled columns of the free parameters, and again whenever a bound turns out to hold one."""

        def leaves(direction: Floats) -> Flags:
            return (at_lower & (direction < 0)) | (at_upper & (direction > 0))

        self._scales = scales
        self._free = ~leaves(-residual @ matrix)
        effects = np.linalg.norm(matrix, axis=0) * scales
        while True:
            free = self._free
            left, singular_values, directions = np.linalg.svd(matrix[:, free] * scales[free], full_matrices=False)
            real = singular_values > precision * (np.abs(directions) @ effects[free])
            self._projections = -(residual @ left)[real]
            self._singular_values = singular_values[real]
            self._directions = directions[real]
            blocked = leaves(self._step_along(self._projections / self._singular_values))
            if not blocked.any():
                return
            self._free = free & ~blocked

    def _step_along(self, moves: Floats) -> Floats:
        """The step in all parameters, in their own units, from its components along the right singular vectors."""
        step = np.zeros(len(self._scales))
        step[self._free] = moves @ self._directions * self._scales[self._free]
        return step

    @property
    def greatest_decrease(self) -> float:
        """By how much the undamped step lowers half the sum of squares."""
        return float(np.square(self._projections).sum() / 2)

    def step(self, radius: float) -> tuple[Floats, float]:
        """The best step that is no longer than about `radius`, and its length."""
        damping = 0.0
        for _ in range(_DAMPING_ITERATIONS):
            denominators = self._singular_values**2 + damping
            moves = self._projections * self._singular_values / denominators
            length = float(np.linalg.norm(moves))
            if length <= _RADIUS_SLACK * radius:
                break
            # Newton's method on 1/length - 1/radius, which is nearly linear in the damping.
            damping += (length / radius - 1) * length**2 / (moves**2 / denominators).sum()
        return self._step_along(moves), length


def secant_update(rows: Floats, step: Floats, change: Floats) -> Floats:
    """Rows whose Gram matrix S stands for what JᵀJ lacks of the Hessian, once a step has shown that S step = change.

    This is the BFGS update, after S is shrunk to the curvature that was met: Dennis, Gay and Welsch, An adaptive
    nonlinear least-squares algorithm, ACM Transactions on Mathematical Software 7 (1981). Where that curvature is not
    positive there are no rows, and Gauss-Newton is left to itself.
    """
    met = float(step @ change)
    if not met > 0:
        return rows[:0]
    moved = rows @ step
    if (expected := float(moved @ moved)) > 0:
        rows = min(1.0, met / expected) ** 0.5 * (rows - np.outer(moved, moved @ rows) / expected)
    return triangular(np.vstack([rows, change / met**0.5]))


def solve_normal_equations(normals: Any, right: Any) -> Any:
    """The Gauss-Newton steps of a batch whose priors keep it well conditioned, for numpy's or torch's arrays.

    `normals` are the matrices JᵀJ, as (..., size, size), and `right` is (..., size, columns). With the identity as
    `right`, the result is the covariance. On a device it does not wait for the result.
    """
    scales = normals.diagonal(0, -2, -1)[..., None] ** -0.5
    balanced = normals * scales * scales.swapaxes(-1, -2)
    if isinstance(normals, np.ndarray):
        return np.linalg.solve(balanced + _RIDGE * np.eye(normals.shape[-1]), right * scales) * scales
    import torch

    balanced.diagonal(0, -2, -1).add_(_RIDGE)
    return torch.cholesky_solve(right * scales, torch.linalg.cholesky_ex(balanced).L) * scales


def triangular(matrix: Floats) -> Floats:
    """The R of the matrix's QR factors, which poses the same least-squares problem in as few rows as columns."""
    return np.asarray(np.linalg.qr(matrix, "r"))
