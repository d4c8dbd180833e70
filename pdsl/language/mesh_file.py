"""The `mesh` key: a file's shape, or the record of one that a saved problem holds.

A `Shape` is the geometry that a mesh or CAD file holds. A canonical source is a problem's keys as plain JSON.
"""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pdsl.language.errors import ProblemError
from pdsl.language.inputs import note_read

if TYPE_CHECKING:  # only a problem with a mesh waits for its readers to be imported
    from pdsl.geometry import Shape


class MeshRecord(dict[str, Any]):
    """A shape as JSON, which takes the place of its file in a canonical source. It is decoded once."""

    @cached_property
    def shape(self) -> "Shape":
        """The decoded geometry. Raises ProblemError if the record is damaged."""
        from pdsl.geometry import Shape, ShapeError

        try:
            return Shape.restored(self)
        except ShapeError as error:
            raise ProblemError(f"this is not the record of a mesh: {error}") from None

    @property
    def coordinates(self) -> tuple[str, ...]:
        return ("x", "y", "z")[: self.shape.dimension]

    def __repr__(self) -> str:
        return f"<a mesh in {self.shape.dimension} dimensions>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles the record without its decoded shape."""
        return MeshRecord, (dict(self),)


def read_mesh(value: Any, folder: Path | None = None) -> MeshRecord:
    """Takes a record, or the path of a file relative to `folder`."""
    if isinstance(value, MeshRecord):
        return value
    if isinstance(value, Mapping) and value:
        return MeshRecord(value)
    if not isinstance(value, str | os.PathLike):
        raise ProblemError("'mesh' is the name of a file: Gmsh .msh, Abaqus .inp, STEP or STL.")
    from pdsl.geometry import ShapeError, read_shape

    path = (folder or Path()) / value
    try:
        shape = read_shape(path)
    except ShapeError as error:
        raise ProblemError(f"cannot use the mesh '{path}': {error}") from None
    note_read(path)
    record = MeshRecord(shape.saved())
    record.shape = shape
    return record
