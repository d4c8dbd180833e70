"""The value of an `Indicator`, which is 1 in a named volume of the statement's mesh and -1 elsewhere.

`index` is the number of that volume. An `Interval` bounds a value on each of many boxes. It may also carry the value at
each box's centre, and slopes, which bound its derivatives on the boxes where it cannot jump.
"""

from typing import Any

import numpy as np

from pdsl.numerics.arrays import Array, like, on_host
from pdsl.numerics.intervals import Interval


def indicator(mesh: Any, index: int, *coordinates: Array) -> Array:
    """1 where the points lie in the volume and -1 elsewhere. The coordinates are numpy arrays that broadcast."""
    points = np.stack(np.broadcast_arrays(*coordinates), axis=-1).astype(float)
    is_inside = mesh.in_volume(index, points.reshape(-1, len(coordinates)))
    return np.where(is_inside, 1.0, -1.0).reshape(points.shape[:-1])


def indicator_on_torch(mesh: Any, index: int, *coordinates: Array) -> Array:
    """As `indicator`, for tensors. The mesh is searched on the host, and the result has no derivative."""
    values = indicator(mesh, index, *(on_host(part.detach()) for part in coordinates))
    return like(values, coordinates[0])


def indicator_on_intervals(mesh: Any, index: int, *coordinates: Interval | Array) -> Interval | Array:
    """Bounds on the indicator over boxes: one value where the volume's boundary does not cross, and else -1 to 1.

    `mesh.crosses_volume` marks the boxes that may meet that boundary. An unbounded box counts as crossed.
    """
    intervals = [part for part in coordinates if isinstance(part, Interval)]
    if not intervals:
        return indicator(mesh, index, *coordinates)
    sides = [Interval.of(part) for part in coordinates]
    ends = np.broadcast_arrays(*(side.lower for side in sides), *(side.upper for side in sides))
    lower, upper = np.split(np.stack(ends, axis=-1), 2, axis=-1)
    is_finite = np.isfinite(upper - lower).all(axis=-1)
    centre = np.zeros(is_finite.shape)
    is_mixed = np.array(~is_finite)
    lower, upper = lower[is_finite], upper[is_finite]
    centre[is_finite] = indicator(mesh, index, *((lower + upper) / 2).T)
    is_mixed[is_finite] = mesh.crosses_volume(index, lower, upper)
    least, most = np.where(is_mixed, -1.0, centre), np.where(is_mixed, 1.0, centre)
    if any(part.slopes is None for part in intervals):
        return Interval(least, most)
    assert intervals[0].slopes is not None
    return Interval(least, most, centre, intervals[0].slopes * 0.0, ~is_mixed)
