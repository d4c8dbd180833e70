"""The kinds of file that a solution is written to, and its samples as a CSV table.

Samples are the fields' values on a grid of named axes, with NaN in holes: the parts of the box outside the domain.
"""

import csv
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.results.files import FilePath, checked_output, replacing
from pdsl.results.sampling import Samples
from pdsl.results.vtk import VTK_SUFFIXES, check_vtk


def checked_target(statement: Statement, path: FilePath, axes: Mapping[str, ArrayLike]) -> Path:
    """The path, once it is known that a solution of this problem can be saved there."""
    target = checked_output(path, (".nc", ".csv", *VTK_SUFFIXES), statement.inputs)
    if target.suffix.lower() in VTK_SUFFIXES:
        check_vtk(statement, target, axes)
    return target


def write_csv(target: Path, samples: Samples) -> None:
    """Writes a row for each point outside the holes. Free text stays out: a spreadsheet could take it for a formula."""
    fields = np.array([values.ravel() for values in _spread(samples).values()])
    places = np.array([part.ravel() for part in np.meshgrid(*samples.axes.values(), indexing="ij")])
    rows = np.concatenate([places, fields]).T[~np.isnan(fields).all(0)]
    with replacing(target) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        names = [*samples.axes, *samples.variables]
        writer.writerow([f"{name} ({samples.units[name]})" if name in samples.units else name for name in names])
        writer.writerows(["" if math.isnan(value) else value for value in row.tolist()] for row in rows)


def _spread(samples: Samples) -> dict[str, Floats]:
    """Every variable over all axes, repeated along those that it lacks."""
    shape = [len(axis) for axis in samples.axes.values()]
    return {
        name: np.broadcast_to(values.reshape([n if axis in over else 1 for axis, n in zip(samples.axes, shape)]), shape)
        for name, (over, values) in samples.variables.items()
    }
