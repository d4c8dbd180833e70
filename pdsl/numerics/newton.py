"""Newton's method, damped by a test that no scaling of the equations can mislead."""

from collections.abc import Callable

import numpy as np

from pdsl.numerics.polynomials import Floats

Map = Callable[[Floats], Floats]
Norm = Callable[[Floats], float]

_LEAST_DAMPING = 1e-4


class NewtonFailure(Exception):
    pass


def newton(
    residual: Map,
    factor: Callable[[Floats], Map],
    start: Floats,
    norm_near: Callable[[Floats], Norm],
    *,
    linear: bool = False,
    iterations: int = 40,
) -> Floats:
    """Solves residual = 0 until a correction has a norm below 0.01, or stalls in rounding below 1.

    `factor(x)` inverts the Jacobian at x, and `norm_near(x)` measures corrections to x.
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
        if size <= 0.01:
            return x - step
        damping = min(1.0, 4 * damping)
        while True:
            trial = x - damping * step
            following = solve(residual(trial))
            ratio = norm(following) / size
            if ratio <= 1 - damping / 4 or not fresh:
                break
            if linear or size < 1:
                return trial
            if (damping := damping / 3) < _LEAST_DAMPING:
                raise NewtonFailure("no damped step brings it closer")
        if linear and not ratio < 0.5:
            return trial
        if ratio < 1:
            x = trial
        step = following if damping == 1 and (linear or ratio < 0.05) else None
    raise NewtonFailure(f"it had not settled after {iterations} steps")
