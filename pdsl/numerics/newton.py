"""Newton's method, damped by a test that no scaling of the equations can mislead.

This is the natural monotonicity test of Deuflhard, Newton Methods for Nonlinear Problems (Springer, 2004), section 3.3.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np

from pdsl.numerics.polynomials import Floats

Map = Callable[[Floats], Floats]
Norm = Callable[[Floats], float]

_LEAST_DAMPING = 1e-4
_CONVERGED = 0.01  # the norm of a correction that is too small to matter
_REUSABLE = 0.05  # a Jacobian is kept while each correction is at most this share of the last
_CONTRACTION = 0.5  # beyond this ratio of corrections, the root that is reached need not be the nearest


class NewtonFailure(Exception):
    """`ratio` is that of two successive corrections, if it was too large."""

    def __init__(self, reason: str, ratio: float = np.nan) -> None:
        super().__init__(reason)
        self.ratio = ratio


class Barrier(Protocol):
    """Places that an iteration must not cross, such as the poles of the residual."""

    def reach(self, x: Floats, change: Floats) -> float:
        """The share of the change, up to 1, that stays clear of them."""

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
    """
    x, damping, step = start, 1.0, None
    for _ in range(iterations):
        if fresh := step is None:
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
        damping = min(1.0, 4 * damping)
        while True:
            share = damping * reach
            trial = x - share * step
            following = solve(residual(trial))
            ratio = norm(following) / size
            if not damped and fresh and size >= 1 and not ratio <= _CONTRACTION:
                raise NewtonFailure("a full step does not contract", ratio)
            if ratio <= 1 - share / 4 or not fresh:
                break
            if linear or (size < 1 and reach == 1 and np.isfinite(ratio)):
                return trial
            if (damping := damping / 3) < _LEAST_DAMPING:
                raise NewtonFailure("no damped step brings it closer")
        if linear and not ratio < 0.5:
            return trial
        if ratio < 1:
            x = trial
        step = following if share == 1 and (linear or ratio < _REUSABLE) else None
    raise NewtonFailure(f"it had not settled after {iterations} steps")
