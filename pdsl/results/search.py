"""Finds where a function of the coordinates is greatest, and where it changes sign."""

from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import numpy as np

from pdsl.fields.base import Floats
from pdsl.results.sampling import open_mesh

Function = Callable[[Mapping[str, Floats]], Floats]
Curve = Callable[[Floats], Floats]

_MOST_CLIMBS = 24


def highest(
    masked: Function, smooth: Function, levels: Sequence[Function], axes: Mapping[str, Floats]
) -> dict[str, float] | None:
    """Where `masked` is greatest, or None if it is all NaN. `smooth` continues it to where `levels` are negative."""
    from scipy.ndimage import maximum_filter, minimum_filter

    values = masked(open_mesh(axes))
    if np.isnan(values).all():
        return None
    if not axes:
        return {}
    known = ~np.isnan(values)
    peaks = values == maximum_filter(np.where(known, values, -np.inf), 3, mode="nearest")
    with np.errstate(invalid="ignore"):
        relief = np.nan_to_num(values - minimum_filter(np.where(known, values, np.inf), 3, mode="nearest"), posinf=0)
    promise = np.where(peaks, values + relief / 4, -np.inf)  # a parabola rises above its samples by half that at most

    def node(index: Sequence[int]) -> dict[str, Floats]:
        return {name: axis[i] for (name, axis), i in zip(axes.items(), index)}

    best, height = node(np.argwhere(values == np.nanmax(values))[0]), float(np.nanmax(values))
    for index in zip(*np.unravel_index(np.argsort(-promise, axis=None)[:_MOST_CLIMBS], values.shape)):
        if promise[index] <= height:
            break
        place = _climb(smooth, levels, axes, index, relief[index])
        if (reached := float(masked(place))) > height:
            best, height = place, reached
    return {name: float(value) for name, value in best.items()}


def _climb(
    function: Function, levels: Sequence[Function], axes: Mapping[str, Floats], index: Sequence[int], relief: float
) -> dict[str, Floats]:
    """Works in units of the grid's cell and of the function's change across it, so the user's units do not matter."""
    from scipy.optimize import minimize

    start, lower, upper, cell = np.array(
        [(axis[i], axis[0], axis[-1], np.gradient(axis)[i]) for axis, i in zip(axes.values(), index)]
    ).T

    def place(step: Floats) -> dict[str, Floats]:
        return dict(zip(axes, np.clip(start + cell * step, lower, upper)))

    def scaled(level: Function) -> Callable[[Floats], float]:
        steps = np.concatenate([np.eye(len(axes)), -np.eye(len(axes))])
        change = max(abs(level(place(step)) - level(place(0 * step))) for step in steps) or 1.0
        return lambda step: float(level(place(step)) / change)

    origin = np.zeros(len(axes))
    height = function(place(origin))
    result = minimize(
        lambda step: float((height - function(place(step))) / relief),
        origin,
        method="SLSQP",
        jac="3-point",
        bounds=list(zip((lower - start) / cell, (upper - start) / cell)),
        constraints=[{"type": "ineq", "fun": scaled(level)} for level in levels],
        options={"ftol": 1e-12, "maxiter": 60},
    )
    return place(np.nan_to_num(result.x))


def sign_changes(curve: Curve, axis: Floats, values: Floats, doubt: Floats) -> list[float]:
    """The roots at which a curve passes from beyond its `doubt` on one side of zero to beyond it on the other."""
    from scipy.optimize import brentq

    sure = np.flatnonzero((np.abs(values) > doubt) | np.isnan(values))
    return [
        brentq(lambda s: float(curve(s)), axis[i], axis[j], xtol=1e-15 * (axis[j] - axis[i]), disp=False)
        for i, j in pairwise(sure)
        if np.sign(values[i]) == -np.sign(values[j])
    ]


def root_error(curve: Curve, root: float, error: float, lower: float, upper: float) -> float:
    """How far from its root the curve stays within `error` of zero. Unlike error / slope, this holds near a peak."""
    if not np.isfinite(error):
        return float("inf")
    distances = (upper - lower) * np.geomspace(1e-16, 1, 400)
    reach = []
    for end, side in ((lower, -1), (upper, 1)):
        clear = ~(np.abs(curve(np.clip(root + side * distances, lower, upper))) <= error)
        reach.append(distances[clear.argmax()] if clear.any() else abs(end - root))
    return float(max(reach))
