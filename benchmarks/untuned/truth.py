"""The true error of a solution, in the sense of `tol`, on points of our own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.stats import qmc

from benchmarks.untuned import answers
from benchmarks.untuned.formulas import formula

_POINTS = 2**14
_NEAREST = 1e-7  # of an interval: how close to its ends the points crowd


def true_error(name: str, keys: Mapping[str, Any], solution: Any) -> float:
    """That of the worst field. The answer is the file's `exact`, or the function of its name in `answers`."""
    points, weights = _sample(keys)
    if "exact" in keys:
        truth = {field: formula(text, keys, points) for field, text in keys["exact"].items()}
    else:
        truth = getattr(answers, name)(**points)
    errors = []
    for field, values in truth.items():
        found = solution[field](**{axis: points[axis] for axis in solution.statement.fields[field]})
        power = 1 if solution.report.method == "fv" else 2  # finite volumes state a mean absolute error
        spread = np.average(np.abs(values - np.average(values, weights=weights)) ** power, weights=weights)
        errors.append((np.average(np.abs(found - values) ** power, weights=weights) / spread) ** (1 / power))
    return float(np.max(errors))


def _sample(keys: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """Weighted points. Along each axis a fifth of them crowd toward the ends, so that no thin layer is missed."""
    near = np.geomspace(_NEAREST, 0.02, 40)
    edges = np.concatenate([[0], near, np.linspace(0.02, 0.98, 321)[1:-1], 1 - near[::-1], [1]])
    cells = edges.size - 1
    draws = qmc.Sobol(len(keys["domain"]), seed=1).random(_POINTS).T * cells
    points, weights = {}, np.ones(_POINTS)
    for (axis, bounds), draw in zip(keys["domain"].items(), draws):
        low, high = (formula(bound, keys, {}) for bound in bounds)
        points[axis] = low + (high - low) * np.interp(draw, np.arange(cells + 1), edges)
        weights *= np.diff(edges)[draw.astype(int)]
    inside = np.ones(_POINTS, bool)
    for inequality in keys.get("region", {}).values():
        inside &= formula(inequality, keys, points)
    return {axis: values[inside] for axis, values in points.items()}, weights[inside]
