"""The linear assignment problem, by which fields are matched to equations and conditions to the ends of axes.

scipy solves it by shortest augmenting paths: Crouse, IEEE Transactions on Aerospace and Electronic Systems 52 (2016).
"""

import numpy as np
from numpy.typing import NDArray

_FORBIDDEN = 1e9  # stands for an infinite cost, which scipy refuses if no complete matching avoids it


def assign(costs: NDArray[np.float64]) -> list[tuple[int, int]]:
    """The cheapest of the largest matchings, as (row, column) in the order of rows. An infinite cost forbids a pair."""
    if not costs.size:
        return []
    pairs = _without_conflict(costs)
    if pairs is None:
        from scipy.optimize import linear_sum_assignment  # its import takes longer than most solves

        rows, columns = linear_sum_assignment(np.minimum(costs, _FORBIDDEN))
        pairs = list(zip(rows.tolist(), columns.tolist()))
    return [(row, column) for row, column in pairs if np.isfinite(costs[row, column])]


def _without_conflict(costs: NDArray[np.float64]) -> list[tuple[int, int]] | None:
    """A matching that gives every row one of its cheapest columns, and so is optimal. None if none is found."""
    is_cheapest = costs == costs.min(axis=1, keepdims=True)
    is_free = np.ones(costs.shape[1], bool)
    pairs = []
    for row in np.argsort(is_cheapest.sum(axis=1), kind="stable").tolist():  # those with the least choice go first
        options = np.flatnonzero(is_cheapest[row] & is_free)
        if not len(options):
            return None
        is_free[options[0]] = False
        pairs.append((row, int(options[0])))
    return sorted(pairs)
