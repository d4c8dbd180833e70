"""Reads a shape from a file, by the format that its suffix names.

A `Shape` is a mesh of simplices with named volumes and surfaces, and `checked` refuses one that is tangled. An
`ElementBlock` holds a file's elements of one of the `KINDS`, with the rows that belong to each named group.
"""

import contextlib
import io
import re
import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from pdsl.geometry.abaqus import read_abaqus
from pdsl.geometry.cad import shape_from_step, shape_from_triangles
from pdsl.geometry.elements import KINDS, ElementBlock, shape_from_elements
from pdsl.geometry.shape import MOST_BYTES, Shape, ShapeError
from pdsl.geometry.validity import checked
from pdsl.numerics.polynomials import Floats

_SECOND_ORDER = {"line3", "triangle6", "quad8", "quad9", "tetra10", "pyramid13", "pyramid14", "wedge15", "wedge18"}
_SECOND_ORDER |= {"hexahedron20", "hexahedron27"}
_STL_HEADER = 84  # bytes of a binary file, of which the last four count its triangles
_STL_RECORD = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])


def read_shape(path: str | PathLike[str]) -> Shape:
    """The shape in a Gmsh, Abaqus, STEP or STL file, in the file's own numbers."""
    path = Path(path)
    readers: dict[str, Callable[[Path], Shape]] = {
        ".msh": _read_gmsh,
        ".inp": read_abaqus,
        ".step": _read_step,
        ".stp": _read_step,
        ".stl": _read_stl,
    }
    if (reader := readers.get(path.suffix.lower())) is None:
        raise ShapeError(f"its name must end in one of {', '.join(readers)}.")
    try:
        if not path.is_file():
            raise ShapeError("there is no such file.")
        if (size := path.stat().st_size) > MOST_BYTES:
            raise ShapeError(f"it has {size / 1e6:,.0f} MB, and the limit is {MOST_BYTES / 1e6:.0f} MB.")
        return checked(reader(path))
    except OSError as error:
        raise ShapeError(f"it cannot be read: {error.strerror}.") from None


def _by_meshio(read: Callable[[Path], Any], path: Path, kind: str) -> Any:
    """What meshio's `read` makes of a file, or a ShapeError that says it is damaged or is not of this `kind`.

    meshio lets any exception out of a damaged file, and only prints a warning for some faults.
    """
    with contextlib.redirect_stderr(io.StringIO()) as printed, warnings.catch_warnings(action="ignore"):
        try:
            mesh = read(path)
        except OSError:
            raise
        except Exception:
            mesh = None
    if mesh is None or "not closed" in printed.getvalue():
        raise ShapeError(f"it is damaged or cut short, or is not {kind}.")
    return mesh


def _read_gmsh(path: Path) -> Shape:
    """The shape in a Gmsh file, named by its physical groups. One with no name is called by number, as surface_7."""
    from meshio import gmsh

    mesh = _by_meshio(gmsh.read, path, "a Gmsh mesh of version 2.2 or 4.1")
    names = {(int(tag), int(dimension)): name for name, (tag, dimension) in mesh.field_data.items()}
    highest = max((cells.dim for cells in mesh.cells), default=0)
    blocks = []
    for number, cells in enumerate(mesh.cells):
        if cells.type == "vertex":
            continue
        if cells.type not in KINDS and cells.type not in _SECOND_ORDER:
            raise ShapeError(f"it has elements of type {cells.type}, and only those of first or second order are read.")
        tags = mesh.cell_data["gmsh:physical"][number] if "gmsh:physical" in mesh.cell_data else np.zeros(1, int)
        unnamed = "volume" if cells.dim == highest else "surface"
        groups = {
            names.get((tag, cells.dim), f"{unnamed}_{tag}"): np.flatnonzero(tags == tag)
            for tag in np.unique(tags[tags != 0]).tolist()
        }
        # In version 4.1 an element may be in several groups, which only the sets show.
        groups |= {name: mesh.cell_sets[name][number] for name in names.values() if name in mesh.cell_sets}
        blocks.append(ElementBlock(KINDS[re.sub(r"\d", "", cells.type)], cells.data.astype(np.intp), groups))
    return shape_from_elements(mesh.points, blocks)


def _read_step(path: Path) -> Shape:
    return shape_from_step(path.read_bytes())


def _read_stl(path: Path) -> Shape:
    """The solid that the triangles bound, or the triangles themselves if they lie in the plane z = 0."""
    points, numbers = np.unique(_stl_corners(path.read_bytes()), axis=0, return_inverse=True)
    triangles = numbers.reshape(-1, 3)
    if not np.isfinite(points).all() or not points[:, 2].any():
        return shape_from_elements(points, [ElementBlock(KINDS["triangle"], triangles)])
    return shape_from_triangles(points, triangles)


def _stl_corners(data: bytes) -> Floats:
    """The corners of each triangle in turn, in rows. meshio's reader fails on a blank line."""
    count = int.from_bytes(data[_STL_HEADER - 4 : _STL_HEADER], "little")
    if count and len(data) == _STL_HEADER + count * _STL_RECORD.itemsize:
        corners = np.frombuffer(data, _STL_RECORD, offset=_STL_HEADER)["corners"].reshape(-1, 3)
        # Single precision holds 0.7 as 0.69999999, whose shortest spelling is what was meant.
        values, where = np.unique(corners, return_inverse=True)
        return values.astype(str).astype(float)[where.reshape(corners.shape)]
    words = re.findall(rb"vertex\s+(\S+)\s+(\S+)\s+(\S+)", data, re.IGNORECASE)
    with contextlib.suppress(ValueError):
        if words and len(words) % 3 == 0 and b"endsolid" in data.lower():
            return np.array(words).astype(float)
    raise ShapeError("it is damaged or cut short, or is not an STL file.")
