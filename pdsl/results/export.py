"""Samples of a solution as a CSV table, or as a mesh for ParaView."""

import csv
import math
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.results.files import FilePath, checked_output, replacing
from pdsl.results.points import listing
from pdsl.results.sampling import Samples, polar_angle

VTK_SUFFIXES = (".vtu", ".vtk")

_SNAPSHOTS = 11
_SQUARE = [(0, 0), (1, 0), (1, 1), (0, 1)]
_CELLS: dict[int, tuple[str, list[tuple[int, ...]]]] = {
    1: ("line", [(0,), (1,)]),
    2: ("quad", [*_SQUARE]),
    3: ("hexahedron", [(*corner, level) for level in (0, 1) for corner in _SQUARE]),
}


def checked_target(statement: Statement, path: FilePath, axes: Mapping[str, ArrayLike]) -> Path:
    """The path, once it is known that a solution of this problem can be saved there."""
    target = checked_output(path, (".nc", ".csv", *VTK_SUFFIXES), statement.inputs)
    if target.suffix.lower() in VTK_SUFFIXES:
        if find_spec("meshio") is None:
            raise ProblemError(f"Writing {target} needs meshio: pip install meshio")
        spanned = [name for name in _geometry(statement) if name not in axes or np.size(axes[name]) > 1]
        if len(spanned) not in _CELLS:
            having = f"this one would have {listing(spanned)}" if spanned else "all are fixed"
            raise ProblemError(f"A VTK mesh has one to three coordinates, and {having}. Save as .nc or .csv instead.")
    return target


def snapshots(statement: Statement) -> dict[str, Floats]:
    """The values of time and of family coordinates at which a VTK file holds the fields."""
    others = [name for name in statement.domain if name not in _geometry(statement)]
    return {name: np.linspace(*statement.domain[name], _SNAPSHOTS) for name in others}


def write_csv(target: Path, samples: Samples) -> None:
    """One row per point outside the holes. Free text stays out: a spreadsheet could take it for a formula."""
    fields = np.array([values.ravel() for values in _spread(samples).values()])
    places = np.array([part.ravel() for part in np.meshgrid(*samples.axes.values(), indexing="ij")])
    rows = np.concatenate([places, fields]).T[~np.isnan(fields).all(0)]
    with replacing(target) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*samples.axes, *samples.variables])
        writer.writerows(["" if math.isnan(value) else value for value in row.tolist()] for row in rows)


def write_vtk(target: Path, statement: Statement, samples: Samples) -> None:
    """A mesh of space without the cells that touch a hole, and one array per field and snapshot."""
    import meshio

    spanned = [name for name in _geometry(statement) if len(samples.axes[name]) > 1]
    mesh = dict(zip(spanned, np.meshgrid(*(samples.axes[name] for name in spanned), indexing="ij")))
    shape = mesh[spanned[0]].shape
    columns = []
    if (angle := polar_angle(statement)) and {"r", angle} <= set(mesh):
        r, theta = mesh.pop("r"), mesh.pop(angle)
        columns = [r * np.cos(theta), r * np.sin(theta)]
    points = np.zeros((math.prod(shape), 3))
    points[:, : len(spanned)] = np.array([part.ravel() for part in [*columns, *mesh.values()]]).T

    arrays = dict(_arrays(samples, spanned))
    kind, cells = _cells(shape)
    in_hole = np.all([np.isnan(values) for values in arrays.values()], axis=0)
    result = meshio.Mesh(points, [(kind, cells[~in_hole[cells].any(1)])], point_data=arrays)
    with replacing(target) as draft:
        meshio.write(draft, result, file_format=target.suffix.lower()[1:])


def _geometry(statement: Statement) -> tuple[str, ...]:
    return statement.space or statement.coordinates


def _spread(samples: Samples) -> dict[str, Floats]:
    """Every variable over all axes."""
    shape = [len(axis) for axis in samples.axes.values()]
    return {
        name: np.broadcast_to(values.reshape([n if axis in over else 1 for axis, n in zip(samples.axes, shape)]), shape)
        for name, (over, values) in samples.variables.items()
    }


def _arrays(samples: Samples, spanned: list[str]) -> Iterator[tuple[str, Floats]]:
    others = [name for name in samples.axes if name not in spanned]
    order = [list(samples.axes).index(name) for name in others + spanned]
    for field, values in _spread(samples).items():
        values = values.transpose(order)
        for index in np.ndindex(values.shape[: len(others)]):
            place = ",".join(f"{name}={samples.axes[name][i]:.10g}" for name, i in zip(others, index))
            yield f"{field}({place})" if place else field, values[index].ravel()


def _cells(shape: tuple[int, ...]) -> tuple[str, NDArray[np.intp]]:
    kind, corners = _CELLS[len(shape)]
    numbers = np.arange(math.prod(shape)).reshape(shape)
    columns = [numbers[tuple(slice(c, n - 1 + c) for c, n in zip(corner, shape))].ravel() for corner in corners]
    return kind, np.array(columns).T
