"""The linear assignment problem, by which fields are matched to equations and conditions to the ends of axes.

scipy solves it by shortest augmenting paths: Crouse, IEEE Transactions on Aerospace and Electronic Systems 52 (2016).
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

_FORBIDDEN = 1e9  # stands for an infinite cost, which scipy refuses if no complete matching avoids it


def assign(costs: NDArray[np.float64]) -> list[tuple[int, int]]:
    """The cheapest of the largest matchings, as (row, column) in the order of rows. An infinite cost forbids a pair."""
    if not costs.size:
        return []
    cheapest = costs == costs.min(axis=1, keepdims=True)
    pairs = _greedy([dict.fromkeys(np.flatnonzero(row).tolist(), 0.0) for row in cheapest])
    if pairs is None:
        from scipy.optimize import linear_sum_assignment  # its import takes longer than most solves

        rows, columns = linear_sum_assignment(np.minimum(costs, _FORBIDDEN))
        pairs = list(zip(rows.tolist(), columns.tolist()))
    return [(row, column) for row, column in pairs if np.isfinite(costs[row, column])]


def assign_sparse(costs: Sequence[Mapping[int, float]]) -> list[tuple[int, int]]:
    """Like `assign`, for rows that list only the columns which they may take. Its time follows their count."""
    pairs = _greedy(costs)
    if pairs is not None:
        return pairs
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    entries = [(row, column, cost) for row, own in enumerate(costs) for column, cost in own.items()]
    rows, columns, weights = map(np.array, zip(*entries))
    width = int(columns.max()) + 1
    weights = weights - weights.min() + 1.0  # scipy reads a zero as no entry
    # Each row gets a column of its own that is dearer than any matching, so that a complete one exists.
    spare = np.arange(len(costs))
    weights = np.r_[weights, np.full(len(costs), weights.max() * len(costs) + 1)]
    places = np.r_[rows, spare].astype(np.int32), np.r_[columns, width + spare].astype(np.int32)
    rows, columns = min_weight_full_bipartite_matching(csr_array((weights, places)))
    return [(row, column) for row, column in zip(rows.tolist(), columns.tolist()) if column < width]


def _greedy(costs: Sequence[Mapping[int, float]]) -> list[tuple[int, int]] | None:
    """A matching that gives every row with any column one of its cheapest, and so is optimal, or else None."""
    least = [min(own.values(), default=0.0) for own in costs]
    cheapest = [[column for column, cost in own.items() if cost == low] for own, low in zip(costs, least)]
    taken: dict[int, int] = {}
    for row in sorted(range(len(costs)), key=lambda row: len(cheapest[row])):  # those with the least choice go first
        column = next((column for column in cheapest[row] if column not in taken), None)
        if column is not None:
            taken[column] = row
        elif cheapest[row]:
            return None
    return sorted((row, column) for column, row in taken.items())
