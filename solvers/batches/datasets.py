"""Runs as an xarray Dataset or a NetCDF file: what `simulate` gives, and what `train` takes as `data`.

A run is one simulated solution, and its `truths` are the values of the unknowns that made it. The `layout` says at
which times and places runs are recorded: on a grid, or at scattered sensors.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement, Unknown
from pdsl.results.container import reading
from pdsl.results.files import FilePath, replacing
from pdsl.solvers.batches.array_units import in_problem_units, labelled
from pdsl.solvers.batches.draws import to_band
from pdsl.solvers.batches.layout import SENSOR, OutputLayout, time_of
from pdsl.solvers.batches.runs import MEMORY_GB, Runs, allocate, blocks, check_room

if TYPE_CHECKING:
    import xarray

RUN = "run"

_EVEN = 1e-3  # of a step: times that a file has rounded still count as evenly spaced
_EVEN_GRID = 0.02  # of a spacing, likewise
_RANGE_MARGIN = 0.01  # of half a range, on average over a function: for values that were rounded or measured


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
    meanings = {f"{SENSOR}_{name}": name for name in layout.sensors}
    for unknown in statement.unknowns.values():
        meanings |= _axis_names(statement, unknown)
    return labelled(statement, xarray.Dataset(variables, coordinates, dict(runs.notes)), meanings)


def write_dataset(target: Path, dataset: xarray.Dataset) -> None:
    """Writes a NetCDF file, a few runs at a time, so that they never have to fit in memory."""
    import h5netcdf

    check_room(target.resolve().parent, dataset.nbytes)
    with replacing(target) as draft, h5netcdf.File(draft, "w") as file:
        file.dimensions = dict(dataset.sizes)
        file.attrs.update(dataset.attrs)
        for name, variable in dataset.variables.items():
            stored = file.create_variable(name, variable.dims, variable.dtype)
            stored.attrs.update(variable.attrs)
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
    given = [name for name in space if name in dataset.variables]
    if falling := [name for name in given if np.any(np.diff(dataset[name]) < 0)]:
        dataset = dataset.sortby(falling)
    times = _even_axis(statement, dataset, time, _EVEN) if time else np.zeros(1)
    grid = {name: _even_axis(statement, dataset, name, _EVEN_GRID) if name in given else np.zeros(0) for name in space}
    sensors = {name: in_problem_units(statement, name, dataset[at]) for name, at in zip(space, placing) if at != name}
    layout = OutputLayout(time, times, grid, sensors, fields)
    dimensions = [RUN, time or "time#", *layout.places]
    values = allocate((dataset.sizes[RUN], len(times), *layout.frame), memory_gb)
    for block in blocks(values):
        for index, name in enumerate(fields):
            some = dataset[name].isel({RUN: block})
            values[block, ..., index] = _finite(statement, name, some, dimensions, has_gaps=not statement.is_box)
    truths = {}
    axes = {}
    for name, unknown in statement.unknowns.items():
        if name in dataset.data_vars:
            own = _axis_names(statement, unknown)
            truths[name] = _finite(statement, name, dataset[name], [RUN, *own]).copy()
            _check_range(unknown, truths[name])
            axes[name] = _unknown_axes(statement, dataset, own)
    return Runs(layout, values, truths, axes, np.arange(len(values)))


def _axis_names(statement: Statement, unknown: Unknown) -> dict[str, str]:
    """The dimensions of an unknown in a Dataset, each with the coordinate or the field that it samples."""
    return {name if name in statement.domain else f"{unknown.name}_{name}": name for name in unknown.of}


def _unknown_axes(statement: Statement, dataset: xarray.Dataset, names: Mapping[str, str]) -> dict[str, Floats]:
    """The points at which a Dataset samples an unknown function. xarray would put row numbers for missing ones."""
    if missing := [dimension for dimension in names if dimension not in dataset.variables]:
        raise ProblemError(f"the runs do not give the values of the coordinate {missing[0]}.")
    return {dimension: in_problem_units(statement, name, dataset[dimension]) for dimension, name in names.items()}


def _even_axis(statement: Statement, dataset: xarray.Dataset, name: str, slack: float) -> Floats:
    """A coordinate's values. Their steps may differ only by that share, since derivatives take them to be equal."""
    points = in_problem_units(statement, name, dataset[name])
    steps = np.diff(points.ravel())
    if not (points.ndim == 1 and len(steps) and steps[0] > 0 and np.ptp(steps) <= slack * steps[0]):
        raise ProblemError(f"the runs' values of {name} must rise in equal steps.")
    return points


def _check_range(unknown: Unknown, truths: Floats) -> None:
    """Refuses runs that were made outside an unknown's range, since an identifier's answers are kept within it."""
    with np.errstate(all="ignore"):
        beyond = (np.abs(to_band(unknown, truths)) - 1).clip(0)
    if not (beyond.mean(tuple(range(1, truths.ndim))) <= _RANGE_MARGIN).all():
        raise ProblemError(
            f"in the runs, {unknown.name} lies between {truths.min():g} and {truths.max():g}. Widen its range, "
            f"{unknown.lower:g} to {unknown.upper:g}, or leave out the runs beyond it.",
            unknown.origin,
        )


def _finite(
    statement: Statement, name: str, array: xarray.DataArray, dimensions: Sequence[Any], has_gaps: bool = False
) -> Floats:
    """A variable as an array along these dimensions. Refuses any other dimension, and missing values.

    With `has_gaps`, a place may have no value in any run, as outside a shape.
    """
    if not set(array.dims) <= set(dimensions):
        raise ProblemError(f"in the runs, {name} must lie along {', '.join(dimensions)} only.")
    array = array.expand_dims([d for d in dimensions if d not in array.dims]).transpose(*dimensions)
    values = in_problem_units(statement, name, array)
    if not (np.isfinite(values) | (has_gaps and np.isnan(values).all((0, 1)))).all():
        raise ProblemError(f"in the runs, {name} has values that are missing or not finite.")
    return values
