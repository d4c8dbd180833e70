"""Applies a map along one axis of a large array slab by slab, so that all cores share the work."""

from collections.abc import Callable, Iterator
from functools import wraps
from math import prod
from typing import Any

import numpy as np

from pdsl.numerics.cores import map_on_cores

Array = Any
AxisMap = Callable[[Any, Array, int], Array]  # takes an operator, an array and the axis along which it acts

_LARGE = 2**19  # entries, from which a map takes a millisecond, and so outlasts the waking of a thread
_SLAB = 2**16  # entries, which with their result fit the cache of one core
_LEAST_LINES = 64  # of a slab, since the operator is read once for each


def in_slabs(apply: AxisMap) -> AxisMap:
    """The same map. The slabs do not depend on the number of cores, and so neither does its rounding."""

    @wraps(apply)
    def shared(operator: Any, array: Array, axis: int) -> Array:
        if not isinstance(array, np.ndarray) or array.size < _LARGE:
            return apply(operator, array, axis)
        axis %= array.ndim
        before, size, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
        lines = array.reshape(prod(before), size, prod(after))
        first, *others = _slabs(*lines.shape)
        if not others:
            return apply(operator, array, axis)
        start = apply(operator, lines[first], 1)
        result = np.empty((len(lines), start.shape[1], lines.shape[2]), start.dtype)
        result[first] = start

        def fill(slab: tuple[slice, ...]) -> None:
            result[slab] = apply(operator, lines[slab], 1)

        map_on_cores(fill, others)
        return result.reshape(*before, -1, *after)

    return shared


def _slabs(outer: int, size: int, inner: int) -> Iterator[tuple[slice, ...]]:
    """Cuts an array of this shape into pieces that are whole along its middle axis."""
    lines = max(_SLAB // size, _LEAST_LINES)
    width = min(lines, inner)
    height = lines // width
    for top in range(0, outer, height):
        for left in range(0, inner, width):
            yield slice(top, top + height), slice(None), slice(left, left + width)
