"""A user's measurements as frames: from an array, an xarray Dataset, a table, or a NetCDF or CSV file.

A frame is the observed fields at one time, at all places: grid points or sensors. A window is the number of frames that
the identifier (a trained network) reads at once, and a record is any longer series. `layout` has the times, places and
fields that it was trained on.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.data import ColumnNames, read_data
from pdsl.language.errors import ProblemError
from pdsl.language.readings import Readings
from pdsl.language.units import unit_system
from pdsl.results.container import reading
from pdsl.solvers.batches.layout import SENSOR, OutputLayout
from pdsl.solvers.batches.runs import open_dataset
from pdsl.solvers.identifiers.design import Design

_SLACK = 0.02  # of a step or a spacing, for values that were rounded in a file


@dataclass(frozen=True)
class Measurements:
    """`values` is (..., times, *places, fields). The first time is known only if the source gives it."""

    values: Floats
    start: float | None = None


def read_measurements(design: Design, source: Any) -> Measurements:
    """Whatever a user gives as windows or as a record, checked against the times and places of the design."""
    layout = design.layout
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in (".nc", ".nc4", ".h5", ".netcdf"):
        with open_dataset(source) as dataset, reading(source):
            return _from_dataset(layout, dataset)
    if hasattr(source, "dims") and getattr(source, "name", None) in layout.fields:
        source = source.to_dataset()
    if hasattr(source, "data_vars"):
        return _from_dataset(layout, source)
    if isinstance(source, str | os.PathLike | Mapping) or hasattr(source, "columns"):
        units = design.statement.source.get("units")
        names = ColumnNames([str(layout.time), *layout.grid], layout.fields, system=units and unit_system(units))
        return _from_table(layout, read_data(source, names, None))
    try:
        values = source.detach().cpu().double().numpy() if hasattr(source, "detach") else np.asarray(source)
    except ValueError:
        raise ProblemError("the windows are not all of one shape.") from None
    if values.dtype.kind not in "iuf":
        raise ProblemError(f"the windows must hold real numbers, not {values.dtype}.")
    if np.ma.is_masked(source):
        raise ProblemError("the windows have masked values. An identifier needs every value; 'solve' does not.")
    if values.ndim <= len(layout.frame) or values.shape[-len(layout.frame) :] != layout.frame:
        raise wrong_shape(design, values.shape)
    return Measurements(values)


def wrong_shape(design: Design, shape: tuple[int, ...], advice: str = "") -> ProblemError:
    """The error for an array of that shape, which says what the identifier reads."""
    layout = design.layout
    axes = ["batch", f"{design.window} times", *(f"{n} along {name}" for name, n in layout.places.items())]
    fields = f"{len(layout.fields)} for {', '.join(layout.fields)}"
    return ProblemError(f"this identifier reads ({', '.join(axes)}, {fields}), and was given {shape}.{advice}")


def _check_step(layout: OutputLayout, times: Floats) -> None:
    """Refuses times that are not the identifier's step apart."""
    expected = times[:1] + layout.dt * np.arange(len(times))
    astray = ~(np.abs(times - expected) <= _SLACK * layout.dt)
    if len(times) > 1 and astray.any():
        index = int(np.argmax(astray))
        raise ProblemError(
            f"this identifier reads steps of {layout.dt:g} in {layout.time}, but {times[index - 1]:.10g} is followed "
            f"by {times[index]:.10g}. Train one with that dt, or fit uneven readings with 'solve'."
        )


def _slack(points: Floats) -> float:
    """How far a given place may be from one of these points, and still count as that point.

    It is a small part of their least spacing. A single point has none, so a hundredth of its own size stands in.
    """
    return _SLACK * float(np.diff(np.unique(points)).min(initial=np.ptp(points) or np.abs(points).max() / 100))


def _from_dataset(layout: OutputLayout, dataset: Any) -> Measurements:
    """The fields of an xarray Dataset. Dimensions other than time and the places come first, as batches."""
    import xarray

    if missing := [name for name in layout.fields if name not in dataset.data_vars]:
        raise ProblemError(f"the data have no variable {missing[0]}, only {', '.join(map(str, dataset.data_vars))}.")
    arrays = xarray.broadcast(*(dataset[name] for name in layout.fields))
    axes = [layout.time, *layout.places]
    if missing := [str(axis) for axis in axes if axis not in arrays[0].dims]:
        raise ProblemError(f"in the data, {layout.fields[0]} has no dimension {missing[0]}.")
    expected = {f"{SENSOR}_{name}": points for name, points in layout.sensors.items()} or layout.grid
    for name, points in expected.items():
        given = np.asarray(dataset[name], float) if name in dataset.variables else points
        if given.shape != points.shape or not np.abs(given - points).max() <= _slack(points):
            raise ProblemError(
                f"this identifier reads {len(points)} points of {name}, from {points[0]:g} to {points[-1]:g}, "
                f"and the data have others: {given.size}, from {given.flat[0]:g} to {given.flat[-1]:g}."
            )
    values = np.stack([np.asarray(array.transpose(..., *axes), float) for array in arrays], -1)
    if layout.time not in dataset.variables:
        return Measurements(values)
    if (times := np.asarray(dataset[layout.time])).dtype.kind not in "iuf":
        raise ProblemError(f"in the data, {layout.time} holds {times.dtype}. Give numbers, in the problem's units.")
    _check_step(layout, times.astype(float))
    return Measurements(values, float(times[0]))


def _from_table(layout: OutputLayout, table: Readings) -> Measurements:
    """One row for each time and place, in any order."""
    columns = table.columns
    time = str(layout.time)
    for name in (time, *layout.grid, *layout.fields):
        if name not in columns:
            raise ProblemError(
                f"the data have no column {name}. It needs {', '.join([time, *layout.grid, *layout.fields])}."
            )
        if np.isnan(columns[name]).any():
            message = f"{name} is empty. An identifier needs every value; 'solve' does not."
            raise table.fault(message, int(np.isnan(columns[name]).argmax()))
    times, frames = np.unique(columns[time], return_inverse=True)
    _check_step(layout, times)
    cells = np.ravel_multi_index((frames, *_places(layout, table)), (len(times), *layout.frame[:-1]))
    _, firsts = np.unique(cells, return_index=True)
    if len(firsts) < len(cells):
        raise table.fault(
            "this row repeats the time and the place of an earlier one.",
            int(np.setdiff1d(np.arange(len(cells)), firsts)[0]),
        )
    if (counts := np.bincount(frames)).min() < (needed := np.prod(layout.frame[:-1], dtype=int)):
        raise ProblemError(f"at {time} = {times[counts.argmin()]:g} the data have {counts.min()} of {needed} places.")
    values = np.stack([columns[name][firsts] for name in layout.fields], -1)
    return Measurements(values.reshape(len(times), *layout.frame), float(times[0]))


def _places(layout: OutputLayout, table: Readings) -> list[np.ndarray]:
    """Each row's sensor, or its index along each axis of the grid."""
    if layout.sensors:
        near = [np.abs(table.columns[c][:, None] - points) <= _slack(points) for c, points in layout.sensors.items()]
        found = np.all(near, 0).any(1)
        indices = [np.all(near, 0).argmax(1)]
    else:
        found = np.ones(len(table.lines), bool)
        indices = []
        for name, points in layout.grid.items():
            indices.append(np.searchsorted((points[1:] + points[:-1]) / 2, table.columns[name]))
            found &= np.abs(points[indices[-1]] - table.columns[name]) <= _slack(points)
    if not found.all():
        raise table.fault("this is none of the places that the identifier was trained on.", int(found.argmin()))
    return indices
