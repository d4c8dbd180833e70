"""Simulated runs with the unknowns that made them, in memory or on disk.

A run is one simulated solution, and its `truths` are the drawn values of the unknowns. The `layout` says at which times
and places runs are recorded: on a grid, or at scattered sensors.
"""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.numerics.cores import side_by_side, thread_count
from pdsl.solvers.batches.layout import OutputLayout, whole_number
from pdsl.solvers.batches.points import Axes

MEMORY_GB = 2.0  # of runs in memory, by default

_BLOCK_VALUES = 1_000_000  # copied at once: 8 MB, which stay in the cache
_FILE_OVERHEAD = 1.02  # of HDF5's chunks,
_FILE_HEADER = 1e6  # and bytes for its attributes


@dataclass(frozen=True, eq=False)
class Runs:
    """`values` is (runs, times, *places, fields), and each of `truths` is (runs, *its axes)."""

    layout: OutputLayout
    values: Floats
    truths: Mapping[str, Floats]
    axes: Mapping[str, Axes]
    numbers: np.ndarray  # of the runs, as they were drawn
    notes: Mapping[str, Any] = field(default_factory=dict)


def allocate(shape: Sequence[int], memory_gb: float) -> Floats:
    """An empty array. Past the limit it lives in a temporary file, which goes when the array does."""
    if not isinstance(memory_gb, Real) or not memory_gb >= 0:
        raise ProblemError(f"memory_gb must be a number from 0 up, not {memory_gb!r}.")
    size = 8 * math.prod(shape)
    if size <= memory_gb * 1e9:
        return np.empty(shape)
    check_room(Path(tempfile.gettempdir()), size, " Set TMPDIR to a larger disk, or ask for less.")
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, np.float64, "w+", shape=tuple(shape)))


def check_room(folder: Path, size: float, advice: str = "") -> None:
    """Refuses in advance to write that many bytes, since neither a mapped file nor HDF5 survives a full disk."""
    if (free := shutil.disk_usage(folder).free) < _FILE_OVERHEAD * size + _FILE_HEADER:
        raise ProblemError(f"the runs take {size / 1e9:.3g} GB, and {folder} has {free / 1e9:.3g} GB free.{advice}")


def blocks(values: Any) -> Iterator[slice]:
    """Slices of the first axis that are small enough to copy."""
    count = max(1, _BLOCK_VALUES // max(math.prod(values.shape[1:]), 1))
    return (slice(start, min(start + count, len(values))) for start in range(0, len(values), count))


def by_blocks(function: Callable[[Floats], Any], values: Floats) -> list[Any]:
    """The function's result for each of the `blocks` of the values, in order. Threads share them."""
    parts = [values[block] for block in blocks(values)]
    shares = np.array_split(np.arange(len(parts)), max(min(thread_count(), len(parts)), 1))

    def results(share: np.ndarray) -> list[Any]:
        return [function(parts[number]) for number in share]

    return [result for some in side_by_side([partial(results, share) for share in shares]) for result in some]


def sliding(values: Floats, window: int, stride: int = 1, axis: int = 0) -> Floats:
    """A view in which that axis becomes two: the window's start, and the time within it."""
    whole_number("window", window, 1, values.shape[axis])
    view = np.moveaxis(sliding_window_view(values, window, axis), -1, axis + 1)
    return view[(slice(None),) * axis + (slice(None, None, whole_number("stride", stride, 1)),)]
