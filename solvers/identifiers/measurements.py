"""A user's measurements as frames: from an array, an xarray Dataset, a table, or a NetCDF or CSV file.

A frame is the observed fields at one time, at all places: grid points or sensors. A window is the number of frames that
the identifier (a trained network) reads at once, and a record is any longer series. `layout` has the times, places and
fields that it was trained on.
"""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.interpolate import make_interp_spline
from scipy.ndimage import binary_dilation

from pdsl.compiler.domain import domain_of
from pdsl.fields.base import Floats
from pdsl.language.data import read_data
from pdsl.language.errors import ProblemError
from pdsl.language.readings import Readings
from pdsl.numerics.stencils import along
from pdsl.results.container import reading
from pdsl.results.sampling import open_mesh
from pdsl.solvers.batches.array_units import column_names, in_problem_units
from pdsl.solvers.batches.datasets import open_dataset
from pdsl.solvers.batches.layout import SENSOR, OutputLayout
from pdsl.solvers.identifiers.design import Design, nearest_inside

_SLACK = 0.02  # of a step or a spacing, for values that were rounded in a file
_SPLINE_DEGREE = 5  # so that second derivatives stay as accurate as the differences that are taken of them
_MOST_EMPTY = 10  # points of a grid for each row of a table, as around a thin shape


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
            return _from_dataset(design, dataset)
    if hasattr(source, "dims") and getattr(source, "name", None) in layout.fields:
        source = source.to_dataset()
    if hasattr(source, "data_vars"):
        return _from_dataset(design, source)
    if isinstance(source, str | os.PathLike | Mapping) or hasattr(source, "columns"):
        names = column_names(design.statement, [*_time_axis(layout), *layout.grid], list(layout.fields))
        return _from_table(design, read_data(source, names, None))
    return _from_array(design, source)


def _from_array(design: Design, given: Any) -> Measurements:
    """An array, a tensor or a quantity of pint's, as (..., times, *places, fields)."""
    layout = design.layout
    source = given.data if hasattr(given, "dims") else given
    source = getattr(source, "magnitude", source)
    try:
        values = source.detach().cpu().double().numpy() if hasattr(source, "detach") else np.asarray(source)
    except ValueError:
        raise ProblemError("the windows are not all of one shape.") from None
    if values.dtype.kind not in "iuf":
        raise ProblemError(f"the windows must hold real numbers, not {values.dtype}.")
    if np.ma.is_masked(source):
        raise ProblemError("the windows have masked values. An identifier needs every value; 'solve' does not.")
    axes = len(layout.frame)
    if values.ndim < axes + len(_time_axis(layout)) or values.shape[-1] != len(layout.fields):
        raise wrong_shape(design, values.shape)
    counts = values.shape[-axes:-1]
    if (layout.sensors and counts != layout.frame[:-1]) or any(np.less(counts, layout.frame[:-1])):
        raise wrong_shape(design, values.shape)
    if source is not given:  # it may have a unit
        parts = [in_problem_units(design.statement, name, given[..., k]) for k, name in enumerate(layout.fields)]
        values = np.stack(parts, -1)
    if not layout.sensors:  # a finer grid is taken to span what the identifier's does
        spanning = [np.linspace(own[0], own[-1], count) for own, count in zip(layout.grid.values(), counts)]
        values = _resampled(design, values, spanning)
    return Measurements(_with_time(layout, values))


def _time_axis(layout: OutputLayout) -> list[str]:
    """The name of the coordinate of time, unless the problem is steady."""
    return [layout.time] if layout.time else []


def _with_time(layout: OutputLayout, values: Floats) -> Floats:
    """The frames with an axis of time, which for a steady problem is added."""
    return values if layout.time else np.expand_dims(values, -1 - len(layout.frame))


def _check_grid(name: str, points: Floats, given: Floats) -> None:
    """Refuses a rising axis of the data that does not span the identifier's points, or is coarser than they are."""
    slack = _slack(points)
    spans = given.ndim == 1 and given[0] <= points[0] + slack and given[-1] >= points[-1] - slack
    if not (spans and np.diff(given).min() > 0 and np.diff(given).max() <= np.diff(points).max() + 2 * slack):
        raise ProblemError(
            f"this identifier reads {len(points)} points of {name}, from {points[0]:g} to {points[-1]:g}, or a finer "
            f"grid that spans them. The data have others: {given.size}, from {given.flat[0]:g} to {given.flat[-1]:g}."
        )


def _resampled(design: Design, values: Floats, axes: Sequence[Floats]) -> Floats:
    """Values as (..., *grid, fields) on a grid with these `axes`, interpolated onto the identifier's by splines."""
    grid = design.layout.grid
    if all(
        given.shape == own.shape and np.abs(given - own).max() <= _slack(own) for given, own in zip(axes, grid.values())
    ):
        return values
    for (name, own), given in zip(grid.items(), axes):
        _check_grid(name, own, given)
    values = np.asarray(values, float)
    if design.outside:
        is_outside = ~domain_of(design.statement).contains(open_mesh(dict(zip(grid, axes))))
        is_empty = np.isnan(values).reshape(-1, *values.shape[-1 - len(axes) :]).all((0, -1))
        # The data may draw the edge a little otherwise. Further in, a gap is a missing value.
        is_outside |= is_empty & binary_dilation(is_outside, np.ones([3] * len(axes)), border_value=1)
        values = values[nearest_inside(~is_outside)]
    for axis, (own, given) in enumerate(zip(grid.values(), axes), values.ndim - 1 - len(axes)):
        weights = make_interp_spline(given, np.eye(len(given)), min(_SPLINE_DEGREE, len(given) - 1))(own)
        values = along(weights, values, axis)
    return values


def wrong_shape(design: Design, shape: tuple[int, ...], advice: str = "") -> ProblemError:
    """The error for an array of that shape, which says what the identifier reads."""
    layout = design.layout
    times = [f"{design.window} times"] if layout.time else []
    axes = ["batch", *times, *(f"{n} along {name}" for name, n in layout.places.items())]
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


def _from_dataset(design: Design, dataset: Any) -> Measurements:
    """The fields of an xarray Dataset. Dimensions other than time and the places come first, as batches."""
    import xarray

    statement = design.statement
    layout = design.layout
    if missing := [name for name in layout.fields if name not in dataset.data_vars]:
        raise ProblemError(f"the data have no variable {missing[0]}, only {', '.join(map(str, dataset.data_vars))}.")
    arrays = xarray.broadcast(*(dataset[name] for name in layout.fields))
    axes = [*_time_axis(layout), *layout.places]
    if missing := [str(axis) for axis in axes if axis not in arrays[0].dims]:
        raise ProblemError(f"in the data, {layout.fields[0]} has no dimension {missing[0]}.")
    if not layout.sensors and (named := [name for name in layout.grid if name in dataset.variables]):
        arrays = tuple(array.sortby(named) for array in arrays)
    parts = [in_problem_units(statement, name, a.transpose(..., *axes)) for name, a in zip(layout.fields, arrays)]
    values = np.stack(parts, -1)
    if layout.sensors:
        _check_sensors(design, dataset)
    else:
        given = {name: np.linspace(own[0], own[-1], dataset.sizes[name]) for name, own in layout.grid.items()}
        given |= {name: in_problem_units(statement, name, arrays[0][name]) for name in named}
        values = _resampled(design, values, list(given.values()))
    values = _with_time(layout, values)
    if layout.time not in dataset.variables:
        return Measurements(values)
    if (clock := dataset[layout.time]).dtype.kind not in "iuf":
        raise ProblemError(f"in the data, {layout.time} holds {clock.dtype}. Give numbers, in the problem's units.")
    times = in_problem_units(statement, str(layout.time), clock)
    _check_step(layout, times)
    return Measurements(values, float(times[0]))


def _check_sensors(design: Design, dataset: Any) -> None:
    """Refuses a Dataset whose sensors are not the identifier's."""
    for coordinate, points in design.layout.sensors.items():
        name = f"{SENSOR}_{coordinate}"
        given = in_problem_units(design.statement, coordinate, dataset[name]) if name in dataset.variables else points
        if given.shape != points.shape or not np.abs(given - points).max() <= _slack(points):
            raise ProblemError(
                f"this identifier reads {len(points)} points of {name}, from {points[0]:g} to {points[-1]:g}, "
                f"and the data have others: {given.size}, from {given.flat[0]:g} to {given.flat[-1]:g}."
            )


def _from_table(design: Design, table: Readings) -> Measurements:
    """One row for each time and place in the domain, in any order."""
    layout = design.layout
    columns = table.columns
    needed = [*_time_axis(layout), *layout.grid, *layout.fields]
    for name in needed:
        if name not in columns:
            raise ProblemError(f"the data have no column {name}. It needs {', '.join(needed)}.")
        if np.isnan(columns[name]).any() and not (design.outside and name in layout.fields):
            message = f"{name} is empty. An identifier needs every value; 'solve' does not."
            raise table.fault(message, int(np.isnan(columns[name]).argmax()))
    times, frames = np.unique(columns[layout.time] if layout.time else np.zeros(len(table.lines)), return_inverse=True)
    _check_step(layout, times)
    axes = _table_grid(layout, table)
    shape = (len(times), *(layout.frame[:-1] if layout.sensors else map(len, axes.values())))
    cells = np.ravel_multi_index((frames, *_places(replace(layout, grid=axes), table)), shape)
    _, firsts = np.unique(cells, return_index=True)
    if len(firsts) < len(cells):
        repeated = int(np.setdiff1d(np.arange(len(cells)), firsts)[0])
        raise table.fault("this row repeats the time and the place of an earlier one.", repeated)
    counts = np.bincount(frames)
    if counts.min() < (places := math.prod(shape[1:])) and not design.outside:
        when = f"at {layout.time} = {times[counts.argmin()]:g} " if layout.time else ""
        raise ProblemError(f"{when}the data have {counts.min()} of {places} places.")
    values = np.full((math.prod(shape), len(layout.fields)), np.nan)
    values[cells] = np.stack([columns[name] for name in layout.fields], -1)
    values = values.reshape(*shape, -1)
    values = values if layout.sensors else _resampled(design, values, list(axes.values()))
    return Measurements(values, float(times[0]) if layout.time else None)


def _table_grid(layout: OutputLayout, table: Readings) -> Mapping[str, Floats]:
    """The table's own grid if that is finer than the identifier's, and otherwise the identifier's."""
    axes = {name: np.unique(table.columns[name]) for name in layout.grid}
    is_finer = math.prod(map(len, axes.values())) > math.prod(layout.frame[:-1])
    # Places that were rounded differently from row to row also look like more of them, but fill no grid.
    is_grid = math.prod(map(len, axes.values())) <= _MOST_EMPTY * len(table.lines)
    is_even = all(len(points) < 3 or np.diff(points).min() > _SLACK * np.diff(points).max() for points in axes.values())
    return axes if is_finer and is_grid and is_even and not layout.sensors else layout.grid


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
