"""The few operations that numpy and torch spell differently."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

Array = Any  # a numpy array or a torch tensor

_LONG_ROW = 500  # entries, beyond which a call for each row costs less than the indices of one call for all


def like(values: Array, reference: Array) -> Array:
    """A numpy array or a number, as the same kind of array as `reference`, on its device."""
    if isinstance(reference, np.ndarray):
        return values
    import torch

    # The host need not wait for the copy, since CUDA has read unpinned memory by the time that the call returns.
    tensor = torch.from_numpy(np.array(values)).to(reference.device, non_blocking=True)
    return tensor.to(reference.real.dtype) if tensor.is_floating_point() else tensor


def on_host(values: Array) -> Array:
    """A numpy array of the same values, copied from the device if need be."""
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)


def broadcast(values: Array, shape: Sequence[int], reference: Array) -> Array:
    """An array or a number in that shape, without a copy, as the same kind of array as `reference`."""
    if isinstance(reference, np.ndarray):
        if isinstance(values, float):  # this is what `broadcast_to` returns, at a fifth of its cost
            return np.ndarray(shape, float, np.float64(values), strides=(0,) * len(shape))
        return values if np.shape(values) == tuple(shape) else np.broadcast_to(values, shape)
    return (values if hasattr(values, "expand") else reference.new_full((), values)).expand(*shape)


def all_finite(values: Array) -> bool:
    """Whether a numpy array holds no NaN and no infinity. On a small one, to count is quicker than `all`."""
    return bool(np.count_nonzero(np.isfinite(values)) == values.size)


def compact(values: Array) -> Array:
    """A numpy array with length one along each axis over which it was broadcast."""
    return values[tuple(slice(None if stride else 1) for stride in values.strides)]


def contiguous(view: Array) -> Array:
    """A transposed numpy array in the usual order. Plane by plane, what is read stays in the cache."""
    if view.ndim < 3 or view.flags.c_contiguous:
        return np.ascontiguousarray(view)
    result = np.empty(view.shape, view.dtype)
    for target, plane in zip(result, view):
        target[:] = plane
    return result


def join(parts: Sequence[Array], axis: int) -> Array:
    """The parts, concatenated along an axis."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts, axis)
    import torch

    return torch.cat(list(parts), axis)


def slices(sizes: Iterable[int]) -> list[slice]:
    """The slices of parts of these sizes that lie end to end."""
    return [slice(*bounds) for bounds in pairwise(accumulate(sizes, initial=0))]


def zeros(shape: Sequence[int], reference: Array) -> Array:
    """Zeros of the same kind, type and device as `reference`."""
    return np.zeros(shape, reference.dtype) if isinstance(reference, np.ndarray) else reference.new_zeros(shape)


def sum_into(places: Array, values: Array, count: int) -> Array:
    """Scatter-adds (rows, entries) of `values` into (rows, count): entry k is added to column `places[k]`.

    `places` is a numpy array, even if `values` is a tensor.
    """
    if isinstance(values, np.ndarray):
        if len(places) > _LONG_ROW:
            return np.array([np.bincount(places, row, count) for row in values])
        flat = np.add.outer(count * np.arange(len(values)), places).ravel()  # short rows are quicker all at once
        return np.bincount(flat, values.ravel(), count * len(values)).reshape(len(values), count)
    return zeros((len(values), count), values).index_add_(1, like(places, values), values)
