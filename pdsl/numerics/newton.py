"""Newton's method: damped for one problem from a poor start, and simplified for one or many from a good one.

The damping follows the natural monotonicity test, which no scaling of the equations can mislead: Deuflhard, Newton
Methods for Nonlinear Problems (Springer, 2004), section 3.3. The simplified iteration stops by its observed rate of
contraction: Hairer and Wanner, Solving Ordinary Differential Equations II (Springer, 2nd edition, 1996), section IV.8.

A correction is the inverse of the Jacobian applied to the residual. The caller's norms are scaled so that one is the
tolerance. The damping is the fraction of a correction that is taken.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from pdsl.numerics.polynomials import Floats

Map = Callable[[Floats], Floats]
Norm = Callable[[Floats], float]

_LEAST_DAMPING = 1e-4  # so short a step shows that the Jacobian is singular on the way
_DAMPING_CUT = 3.0  # after a step that fails the test
_DAMPING_RECOVERY = 4.0  # after one that passes: more than the cut, so that full steps soon come back
_CONVERGED = 0.01  # the norm of a correction that is too small to matter
_REUSABLE = 0.05  # a Jacobian is kept while each correction is at most this share of the last
_CONTRACTION = 0.5  # beyond this ratio of corrections, the root that is reached need not be the nearest

_SIMPLIFIED_ITERATIONS = 16  # beyond these, a shorter time step is cheaper
_NEGLIGIBLE = 0.1  # of the aim: so small a correction needs no estimate of the rate
_UNEVEN = 0.1  # slower corrections may alternate in size, so their rate is averaged over two
_STAGNANT = 0.8  # corrections within tolerance that shrink by less are rounding errors
_DIVERGENT = 2.0  # a rate from which no iteration recovers
_TRANSIENT = 4  # iterations, before the rate is trusted to predict the rest


class NewtonFailure(Exception):
    """Newton's method has not converged. `ratio` is that of two successive corrections, if it was too large."""

    def __init__(self, reason: str, ratio: float = np.nan) -> None:
        super().__init__(reason)
        self.ratio = ratio


class Barrier(Protocol):
    """Places that an iteration must not cross, such as the poles of the residual."""

    def reach(self, x: Floats, change: Floats) -> float:
        """The fraction of `change`, up to 1, that can be added to x while staying clear of those places."""

    def pins(self, x: Floats, change: Floats) -> bool:
        """Whether the change is small only because a pole is near, where the residual is steep."""


def newton(
    residual: Map,
    factor: Callable[[Floats], Map],
    start: Floats,
    norm_near: Callable[[Floats], Norm],
    *,
    linear: bool = False,
    iterations: int = 40,
    barrier: Barrier | None = None,
    damped: bool = True,
) -> Floats:
    """Solves residual = 0 until a correction has a norm below 0.01, or stalls in rounding below 1.

    `factor(x)` inverts the Jacobian at x, and `norm_near(x)` measures corrections to x. Unless it is `damped`, it fails
    as soon as a full step does not contract, so that it cannot leave for another root.

    A `linear` problem is factorised once, and refined iteratively for as long as that helps. A `barrier` shortens the
    steps that would cross a pole. Returns the root, or raises NewtonFailure.
    """
    x = start
    damping = 1.0
    step = None  # the next correction, where the last Jacobian is good enough to give it
    for _ in range(iterations):
        fresh = step is None
        if step is None:
            solve = factor(x)
            step = solve(residual(x))
        norm = norm_near(x - step)
        size = norm(step)
        if not np.isfinite(size):
            raise NewtonFailure("the equations have no finite value at its iterate")
        reach = barrier.reach(x, -step) if barrier else 1.0
        if size <= _CONVERGED and not (barrier and barrier.pins(x, step)):
            return x - reach * step
        if reach < 1 and not damped and size >= 1:
            raise NewtonFailure("a full step would cross a pole", 1 / max(reach, _LEAST_DAMPING))
        damping = min(1.0, _DAMPING_RECOVERY * damping)
        while True:
            share = damping * reach
            trial = x - share * step
            following = solve(residual(trial))
            ratio = norm(following) / size
            if not damped and fresh and size >= 1 and not ratio <= _CONTRACTION:
                raise NewtonFailure("a full step does not contract", ratio)
            # The natural monotonicity test. With an old Jacobian the step is not damped, but tried again afresh.
            if ratio <= 1 - share / 4 or not fresh:
                break
            # Here the test can have failed only by rounding.
            if linear or (size < 1 and reach == 1 and np.isfinite(ratio)):
                return trial
            damping /= _DAMPING_CUT
            if damping < _LEAST_DAMPING:
                raise NewtonFailure("no damped step brings it closer")
        if linear and not ratio < _CONTRACTION:
            return trial
        if ratio < 1:
            x = trial
        step = following if share == 1 and (linear or ratio < _REUSABLE) else None
    raise NewtonFailure(f"it had not settled after {iterations} steps")


class NewtonIterate(NamedTuple):
    """Where `simplified_newton` ended. The flags and the rate have an entry for each problem, or are scalars."""

    values: Any
    converged: Any
    rate: Any  # by which the last iteration shrank the correction
    iterations: int
    at_rounding: Any  # whether the corrections stopped shrinking within the tolerance


def simplified_newton(
    correct: Callable[[Any], Any],
    guess: Any,
    size: Callable[[Any, Any], Any],
    aim: float,
    rate: Any = 1.0,
    *,
    iterations: int = _SIMPLIFIED_ITERATIONS,
    patient: bool = False,
) -> NewtonIterate:
    """Subtracts `correct(values)` from the values, numpy's or torch's, until the error left is below `aim`.

    `size(correction, values)` is one at the tolerance. It returns a number, or a numpy array with one entry for each
    of a batch of independent problems, of which any may fail without holding up the others. `rate` is the contraction
    to expect. A problem that contracts too slowly is given up early, unless the caller, having no shorter step to
    try, is `patient`.
    """
    values = guess
    sizes: list[Any] = []
    converged: Any = False
    failed: Any = False
    at_rounding: Any = False
    for count in range(1, iterations + 1):
        correction = correct(values)
        values = values - correction
        last = size(correction, values)
        sizes.append(last)
        if count > 1:
            rate = _contraction(sizes)
            converged = converged & ((rate < 1) | (last < 1))  # one that waits for the others must stay settled
        # The error left is last * rate / (1 - rate), by the geometric series.
        converged = converged | (last <= _NEGLIGIBLE * aim) | ((rate < 1) & (last * rate <= aim * (1 - rate)))
        if converged is True:  # the usual end of a single problem, which is spared numpy's overhead
            return NewtonIterate(values, True, rate, count, False)
        if count > 2:
            at_rounding = (rate > _STAGNANT) & (last < 1)
            converged = converged | at_rounding
        failed = failed | (last == np.inf) | (last != last)  # which, unlike `isfinite`, keeps a plain flag plain
        if not patient:
            failed = failed | _is_hopeless(last, rate, count, iterations)
        if (is_over := converged | failed) is not False and np.all(is_over):
            return NewtonIterate(values, converged, rate, count, at_rounding)
    return NewtonIterate(values, converged | (last < 1), rate, iterations, at_rounding)


def _contraction(sizes: list[Any]) -> Any:
    """The factor by which the corrections shrink, from the sizes of two or more."""
    ratio = sizes[-1] / sizes[-2]
    if len(sizes) == 2:
        return ratio
    return np.where(ratio > _UNEVEN, (sizes[-1] / sizes[-3]) ** 0.5, ratio)[()]


def _is_hopeless(last: Any, rate: Any, count: int, iterations: int) -> Any:
    """Whether the corrections grow, or would still be above the tolerance after all the iterations."""
    if count <= 2:
        return False
    if count <= _TRANSIENT:
        return rate > _DIVERGENT
    return (rate > _DIVERGENT) | (last * rate ** (iterations + 1 - count) > 1)
