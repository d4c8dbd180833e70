"""Simulated runs with the unknowns that made them, in memory or on disk, and as an xarray Dataset.

A run is one simulated solution, and its `truths` are the drawn values of the unknowns. The `layout` says at which times
and places runs are recorded: on a grid, or at scattered sensors.
"""

from __future__ import annotations

import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.results.container import reading
from pdsl.results.files import FilePath, replacing
from pdsl.solvers.batches.layout import SENSOR, OutputLayout, time_of, whole_number
from pdsl.solvers.batches.points import Axes

if TYPE_CHECKING:
    import xarray

RUN = "run"
MEMORY_GB = 2.0  # of runs in memory, by default

_BLOCK_VALUES = 4_000_000  # copied at once: 32 MB
_FILE_OVERHEAD = 1.02  # of HDF5's chunks,
_FILE_HEADER = 1e6  # and bytes for its attributes
_EVEN = 1e-3  # of a step: times that a file has rounded still count as evenly spaced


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
    _check_room(Path(tempfile.gettempdir()), size, " Set TMPDIR to a larger disk, or ask for less.")
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, np.float64, "w+", shape=tuple(shape)))


def _check_room(folder: Path, size: float, advice: str = "") -> None:
    """Refuses in advance to write that many bytes, since neither a mapped file nor HDF5 survives a full disk."""
    if (free := shutil.disk_usage(folder).free) < _FILE_OVERHEAD * size + _FILE_HEADER:
        raise ProblemError(f"the runs take {size / 1e9:.3g} GB, and {folder} has {free / 1e9:.3g} GB free.{advice}")


def blocks(values: Any) -> Iterator[slice]:
    """Slices of the first axis that are small enough to copy."""
    count = max(1, _BLOCK_VALUES // max(math.prod(values.shape[1:]), 1))
    return (slice(start, min(start + count, len(values))) for start in range(0, len(values), count))


def sliding(values: Floats, window: int, stride: int = 1, axis: int = 0) -> Floats:
    """A view in which that axis becomes two: the window's start, and the time within it."""
    whole_number("window", window, 1, values.shape[axis])
    view = np.moveaxis(sliding_window_view(values, window, axis), -1, axis + 1)
    return view[(slice(None),) * axis + (slice(None, None, whole_number("stride", stride, 1)),)]


def to_dataset(statement: Statement, runs: Runs) -> xarray.Dataset:
    """The Dataset that `simulate` returns. Its variables are views of the runs."""
    import xarray

    layout = runs.layout
    if clash := {RUN, *layout.places.keys() - layout.grid.keys()} & {*statement.domain, *layout.fields, *runs.truths}:
        raise ProblemError(f"'{min(clash)}' names an axis of the runs. Give yours another name.")
    variables: dict[str, Any] = {}
    for index, name in enumerate(layout.fields):
        dimensions = [RUN, layout.time, *layout.places]
        kept = [dimension in (RUN, SENSOR, *statement.fields[name]) for dimension in dimensions]
        part = runs.values[(*(slice(None) if keep else 0 for keep in kept), index)]
        variables[name] = [dimension for dimension, keep in zip(dimensions, kept) if keep], part
    coordinates: dict[str, Any] = {RUN: runs.numbers, **({layout.time: layout.times} if layout.time else {})}
    coordinates |= {f"{SENSOR}_{name}": (SENSOR, points) for name, points in layout.sensors.items()} or layout.grid
    for name, values in runs.truths.items():
        variables[name] = (RUN, *runs.axes[name]), values
        coordinates |= runs.axes[name]
    return xarray.Dataset(variables, coordinates, dict(runs.notes))


def write_dataset(target: Path, dataset: xarray.Dataset) -> None:
    """Writes a NetCDF file, a few runs at a time, so that they never have to fit in memory."""
    import h5netcdf

    _check_room(target.resolve().parent, dataset.nbytes)
    with replacing(target) as draft, h5netcdf.File(draft, "w") as file:
        file.dimensions = dict(dataset.sizes)
        file.attrs.update(dataset.attrs)
        for name, variable in dataset.variables.items():
            stored = file.create_variable(name, variable.dims, variable.dtype)
            for block in blocks(variable):
                stored[block] = variable.values[block]


def open_dataset(path: FilePath) -> xarray.Dataset:
    """A NetCDF file, read lazily, with times left as numbers."""
    import xarray

    if not os.path.isfile(source := os.path.expanduser(path)):
        raise ProblemError(f"there is no file '{path}'.")
    with reading(path):
        return xarray.open_dataset(source, decode_times=False, decode_timedelta=False, cache=False)


def from_dataset(statement: Statement, dataset: xarray.Dataset, memory_gb: float = MEMORY_GB) -> Runs:
    """The runs in a Dataset like those of `simulate`, with whichever fields and unknowns it has."""
    time = time_of(statement)
    space = [name for name in statement.domain if name != time]
    fields = tuple(name for name in statement.fields if name in dataset.data_vars)
    placing = [f"{SENSOR}_{name}" for name in space] if SENSOR in dataset.sizes else space
    coordinates = [time, *placing] if time else placing
    if not fields or RUN not in dataset.sizes or not all(name in dataset.variables for name in coordinates):
        raise ProblemError(
            f"the runs must be as 'simulate' gives them: {' or '.join(statement.fields)} along '{RUN}', "
            f"with the coordinates {', '.join(coordinates)}."
        )
    times = np.asarray(dataset[time], float) if time else np.zeros(1)
    steps = np.diff(times)
    if time and not (len(steps) and steps[0] > 0 and np.ptp(steps) <= _EVEN * steps[0]):
        raise ProblemError(f"the runs' values of {time} must rise in equal steps.")
    grid = {name: np.asarray(dataset[name], float) if name in dataset else np.zeros(0) for name in space}
    sensors = {} if placing is space else {name: np.asarray(dataset[at], float) for name, at in zip(space, placing)}
    layout = OutputLayout(time, times, grid, sensors, fields)
    dimensions = [RUN, time or "time#", *layout.places]
    values = allocate((dataset.sizes[RUN], len(times), *layout.frame), memory_gb)
    for block in blocks(values):
        for index, name in enumerate(fields):
            values[block, ..., index] = _finite(
                name, dataset[name].isel({RUN: block}), dimensions, not statement.is_box
            )
    truths = {}
    axes = {}
    for name, unknown in statement.unknowns.items():
        if name in dataset.data_vars:
            own = [argument if argument in statement.domain else f"{name}_{argument}" for argument in unknown.of]
            truths[name] = _finite(name, dataset[name], [RUN, *own]).copy()
            axes[name] = {dimension: np.asarray(dataset[dimension], float) for dimension in own}
    return Runs(layout, values, truths, axes, np.arange(len(values)))


def _finite(name: str, array: xarray.DataArray, dimensions: Sequence[Any], has_gaps: bool = False) -> Floats:
    """A variable as an array along these dimensions. Refuses any other dimension, and missing values.

    With `has_gaps`, a place may have no value in any run, as outside a shape.
    """
    if not set(array.dims) <= set(dimensions):
        raise ProblemError(f"in the runs, {name} must lie along {', '.join(dimensions)} only.")
    values = np.asarray(array.expand_dims([d for d in dimensions if d not in array.dims]).transpose(*dimensions), float)
    if not (np.isfinite(values) | (has_gaps and np.isnan(values).all((0, 1)))).all():
        raise ProblemError(f"in the runs, {name} has values that are missing or not finite.")
    return values
