"""The sum of a slowly convergent series, by the epsilon algorithm of Wynn.

See Wynn, Mathematical Tables and Other Aids to Computation 10 (1956).
It is exact for a sum of a few geometric series, such as the integrals of powers and logarithms over halving panels.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_ORDER = 3  # geometric series that are eliminated; more would amplify rounding
_SPAN = 6  # terms, over which a convergent series must be seen to shrink
_SHRINKING = 0.96  # over that span. The integral of x^-0.99 just passes.
_LATITUDE = 4  # times its own error, by which a later estimate may differ from the one that is chosen


def series_limit(terms: Floats) -> tuple[Floats, Floats]:
    """The sum to infinity along the last axis, and its error: inf if the terms do not shrink. NaNs end a series.

    Later terms may hold more rounding, so the best estimate is often an early one. It must agree with all later ones.
    """
    # Two columns of the epsilon table. The even ones estimate the sum.
    before = np.zeros((*terms.shape[:-1], terms.shape[-1] + 1))
    column = np.cumsum(terms, -1)
    candidates = [_with_errors(column)]
    for step in range(1, 2 * _ORDER + 1):
        before, column = column, before[..., 1:-1] + 1 / np.diff(column)
        if step % 2 == 0:
            candidates.append(_with_errors(column))
    estimates, errors = (np.concatenate(parts, -1) for parts in zip(*candidates))
    best = errors.argmin(-1)[..., None]
    estimate, error = (np.take_along_axis(part, best, -1)[..., 0] for part in (estimates, errors))
    return estimate, np.where(_shrinks(terms), error, np.inf)


def _with_errors(sequence: Floats) -> tuple[Floats, Floats]:
    """The estimates of a limit from the fourth on, along the last axis, and an error estimate for each.

    The error is the sum of its distances from the three before it, plus its distance from the range that the later ones
    allow, each with `_LATITUDE` times its own error.
    """
    estimates = sequence[..., 3:]
    errors = sum(np.abs(estimates - sequence[..., 3 - lag : -lag]) for lag in (1, 2, 3))
    ceiling = np.fmin.accumulate((estimates + _LATITUDE * errors)[..., ::-1], -1)[..., ::-1]
    floor = np.fmax.accumulate((estimates - _LATITUDE * errors)[..., ::-1], -1)[..., ::-1]
    errors = errors + np.maximum(0, np.maximum(estimates - ceiling, floor - estimates))
    return estimates, np.where(np.isnan(errors), np.inf, errors)


def _shrinks(terms: Floats) -> NDArray[np.bool_]:
    """Whether the last finite terms are seen to shrink. The algorithm would also give a sum to a series that grows."""
    last = np.isfinite(terms).cumprod(-1).sum(-1, keepdims=True) - 1
    late, early = (np.abs(np.take_along_axis(terms, np.maximum(at, 0), -1)) for at in (last, last - _SPAN))
    return np.asarray(((late <= _SHRINKING * early) & (last >= _SPAN))[..., 0])
