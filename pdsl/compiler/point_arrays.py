"""Points as one array per coordinate, which broadcast against each other.

An array keeps length 1 along every axis in which it does not vary, so a tensor product of points stays recognisable.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from pdsl.fields.base import Floats

Points = Mapping[str, Floats]

MOST_VALUES = 2_000_000  # in one array: with a kernel's temporaries, some hundreds of megabytes


def compacted(points: Mapping[str, ArrayLike]) -> tuple[tuple[int, ...], Points]:
    """The common shape, and the points with that many axes but without their repeats."""
    arrays = {name: np.asarray(values, dtype=np.float64) for name, values in points.items()}
    shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    for name, array in arrays.items():
        array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
        for axis, size in enumerate(array.shape):
            if size > 1 and ((first := array.take([0], axis)) == array).all():
                array = first
        arrays[name] = array
    return shape, arrays


def shape_of(points: Points) -> tuple[int, ...]:
    """The shape to which they all broadcast."""
    return np.broadcast_shapes(*(array.shape for array in points.values()))


def in_chunks(function: Callable[[Points], Floats], points: Points, most: int) -> Floats:
    """The function's values, from calls on at most so many points, which halve the longest axis."""
    shape = shape_of(points)
    if math.prod(shape) <= max(most, 1):
        return function(points)
    axis = int(np.argmax(shape))
    parts = []
    for half in np.array_split(np.arange(shape[axis]), 2):
        some = {name: a.take(half, axis) if a.ndim and a.shape[axis] > 1 else a for name, a in points.items()}
        parts.append(np.broadcast_to(in_chunks(function, some, most), shape_of(some)))
    return np.concatenate(parts, axis)
