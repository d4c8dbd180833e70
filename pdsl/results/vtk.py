"""A solution as files for ParaView: one mesh (.vtu, .vtk), or a series of them in time (.pvd).

A family is a coordinate that stands for a parameter. Stations are the values at which a coordinate other than space is
written. A hole is a part of the box outside the domain.
"""

import html
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import sympy
from numpy.typing import ArrayLike

from pdsl.compiler.evaluation import coordinates_of, inside
from pdsl.fields.base import Floats
from pdsl.language.build import parse_components
from pdsl.language.derived_units import unit_label, with_unit
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import JetVariable, nonlocal_terms
from pdsl.numerics.mesh.reference import Indices
from pdsl.results.files import checked_folder, replacing
from pdsl.results.points import checked_coordinates, listing
from pdsl.results.sampling import Fields, chosen_axes
from pdsl.results.tessellation import Tessellation, is_shape, tessellate
from pdsl.results.vectors import displacement_of, velocity_of

VTK_SUFFIXES = (".vtu", ".vtk", ".pvd")

_SNAPSHOTS = 11  # in one file; with 41 in a series, both fall on round times
_STEPS = 41
_SIMPLICES = {1: 2000, 2: 60_000, 3: 300_000}  # by dimension: a file of some megabytes
_SQUARE = [(0, 0), (1, 0), (1, 1), (0, 1)]
_CORNERS: dict[int, Sequence[tuple[int, ...]]] = {
    1: [(0,), (1,)],
    2: _SQUARE,
    3: [(*corner, level) for level in (0, 1) for corner in _SQUARE],
}
_CELL_TYPES = {(1, 2): "line", (2, 3): "triangle", (2, 4): "quad", (3, 4): "tetra", (3, 8): "hexahedron"}


def check_vtk(statement: Statement, target: Path, axes: Mapping[str, ArrayLike]) -> None:
    """Raises if a solution of this problem cannot be written so."""
    spanned = [name for name in _geometry(statement) if name not in axes or np.size(axes[name]) > 1]
    if len(spanned) not in _CORNERS:
        having = f"this one would have {listing(spanned)}" if spanned else "all are fixed"
        raise ProblemError(f"A VTK mesh has one to three coordinates, and {having}. Save as .nc or .csv instead.")
    if target.suffix.lower() == ".pvd":
        checked_folder(target.with_suffix(""))


def write_vtk(
    target: Path, statement: Statement, fields: Fields, axes: Mapping[str, ArrayLike], expressions: Sequence[str]
) -> None:
    """Writes the fields, all that the problem's `define` names and that varies, and further `expressions`.

    A series runs along time, or else along a family's first coordinate. Any other coordinate beside space gives each
    array several snapshots, such as `T(t=3.2)`. A name ends in its unit, as in `T (degC)`.
    """
    given = {name: np.atleast_1d(values) for name, values in checked_coordinates(statement, axes).items()}
    others = sorted(set(statement.domain) - set(_geometry(statement)), key=lambda name: (name != TIME, name))
    is_series = target.suffix.lower() == ".pvd"
    stations = {
        name: given.get(name, np.linspace(*statement.domain[name], _STEPS if is_series and not k else _SNAPSHOTS))
        for k, name in enumerate(others)
    }
    grid = _grid(statement, fields, given, {name: float(values[0]) for name, values in stations.items()})
    quantities = _quantities(statement, expressions)
    if not is_series:
        _write_mesh(target, grid, dict(_arrays(grid, quantities, stations, {})))
        return
    folder = checked_folder(target.with_suffix(""), create=True)
    collection = ElementTree.Element("Collection")
    steps = [{others[0]: float(value)} for value in stations.pop(others[0])] if others else [{}]
    for number, step in enumerate(steps):
        name = f"{folder.name}_{number:04}.vtu"
        _write_mesh(folder / name, grid, dict(_arrays(grid, quantities, stations, step)))
        time = repr(next(iter(step.values()), 0.0))
        ElementTree.SubElement(collection, "DataSet", timestep=time, part="0", file=f"{folder.name}/{name}")
    index = ElementTree.Element("VTKFile", type="Collection", version="0.1")
    index.append(collection)
    ElementTree.indent(index)
    with replacing(target) as draft:
        ElementTree.ElementTree(index).write(draft, encoding="utf-8", xml_declaration=True)


def _geometry(statement: Statement) -> tuple[str, ...]:
    """The coordinates that span the file's mesh: those of space, or all if there is no space."""
    return statement.space or statement.coordinates


def _grid(statement: Statement, fields: Fields, given: Mapping[str, Floats], rest: dict[str, float]) -> Tessellation:
    """Simplices that follow a shape, unless the user chose a grid. On a grid, cells that touch a hole are left out.

    `given` has the user's values of coordinates, and `rest` one value for each coordinate that the mesh does not span.
    """
    own = {name: given[name] for name in _geometry(statement) if name in given}
    held = {name: float(values[0]) for name, values in own.items() if values.size == 1}
    names = tuple(name for name in _geometry(statement) if name not in held)
    if is_shape(statement, fields) and len(held) == len(own):
        return tessellate(statement, fields, rest | held, _SIMPLICES[len(names)])
    axes = chosen_axes(statement, fields, {**own, **rest})
    lines = [axes[name] for name in names]
    positions = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).reshape(-1, len(names))
    cells = _cubes(tuple(map(len, lines)))
    is_inside = np.broadcast_to(inside(statement, {**rest, **held, **dict(zip(names, positions.T))}), len(positions))
    return Tessellation(statement, fields, names, held, positions, cells[is_inside[cells].all(axis=1)], lines=lines)


def _cubes(shape: tuple[int, ...]) -> Indices:
    """The corners of each cell of a grid, in VTK's sequence."""
    numbers = np.arange(math.prod(shape)).reshape(shape)
    corners = _CORNERS[len(shape)]
    return np.array([numbers[tuple(slice(c, n - 1 + c) for c, n in zip(at, shape))].ravel() for at in corners]).T


def _quantities(statement: Statement, expressions: Sequence[str]) -> dict[str, Any]:
    """By name, each expression, or the tuple of a vector's components or of a tensor's rows."""
    found: dict[str, Any] = {name: JetVariable(name).symbol for name in statement.fields}
    for name in [*statement.functions, *statement.source.get("define", ())]:
        with suppress(ProblemError):  # it takes arguments, or has a value only on a surface
            components = parse_components(statement, name)
            whole = sympy.Tuple(*sympy.flatten([components]))
            varies = any(coordinates_of(statement, part) for part in whole)
            if varies and not nonlocal_terms(whole):  # an integral at every node could take hours
                found[str(name)] = components
    for name, vector in (("velocity", velocity_of(statement)), ("displacement", displacement_of(statement))):
        if vector and vector.text not in found:
            found.setdefault(name, vector.components)
    return found | {text: parse_components(statement, text) for text in expressions}


def _arrays(
    grid: Tessellation, quantities: Mapping[str, Any], stations: Mapping[str, Floats], step: Mapping[str, float]
) -> Iterator[tuple[str, Floats]]:
    """Each quantity at each combination of the stations.

    It yields the array's name, and its values at the nodes. `step` fixes the coordinate along which a series of files
    runs.
    """
    parts = list(dict.fromkeys(sympy.flatten([*quantities.values()])))
    for values in product(*stations.values()):
        place = dict(zip(stations, map(float, values)))
        rows = dict(zip(parts, grid.values(parts, {**step, **place})))
        suffix = f"({','.join(f'{name}={value:.10g}' for name, value in place.items())})" if place else ""
        for name, components in quantities.items():
            entries = np.array(components, dtype=object)
            array = np.array([rows[entry] for entry in entries.flat]).reshape(*entries.shape, -1)
            unit = unit_label(grid.statement, name)
            yield name + suffix + (unit and f" ({unit})"), _along_file_axes(grid, array)


def _along_file_axes(grid: Tessellation, array: Floats) -> Floats:
    """From components along space, with nodes last, to VTK's rows of three or nine along its x, y and z."""
    space = grid.statement.space
    sequence = [space.index(name) for name in (*grid.names, *grid.held) if name in space]
    for _ in range(array.ndim - 1):
        vectors = grid.turned(np.moveaxis(array[sequence], 0, -1))
        array = np.moveaxis(_padded(vectors), -1, -2)
    return array if array.ndim == 1 else array.reshape(-1, array.shape[-1]).T


def _padded(vectors: Floats) -> Floats:
    """The vectors with exactly three components, filled up with zeros."""
    return np.concatenate([vectors, np.zeros((*vectors.shape[:-1], 3))], axis=-1)[..., :3]


def _write_mesh(target: Path, grid: Tessellation, arrays: Mapping[str, Floats]) -> None:
    """Writes one VTK file, with these arrays at the nodes."""
    import meshio

    cells = grid.simplices.copy()
    dimension = len(grid.names)
    if cells.shape[1] == dimension + 1:  # VTK takes a cell that is inside out to have a negative volume
        edges = grid.cartesian[cells[:, 1:]] - grid.cartesian[cells[:, :1]]
        is_inverted = np.linalg.det(edges) < 0
        cells[is_inverted, :2] = cells[is_inverted, 1::-1]
    is_legacy = target.suffix.lower() == ".vtk"
    # The nodes have no name to carry a unit, so their coordinates are arrays too.
    places = grid.coordinates({})
    with_units = [name for name in grid.names if name in grid.statement.units]
    arrays = {**arrays, **{with_unit(grid.statement, name): places[name] for name in with_units}}
    named = {_array_name(name, is_legacy): values for name, values in arrays.items()}
    mesh = meshio.Mesh(_padded(grid.cartesian), [(_CELL_TYPES[dimension, cells.shape[1]], cells)], point_data=named)
    with replacing(target) as draft:
        meshio.write(draft, mesh, file_format=target.suffix.lower()[1:])


def _array_name(text: str, is_legacy: bool) -> str:
    """meshio writes names as they stand, so XML's marks are escaped here. The legacy format allows no spaces."""
    return "".join(text.split()) if is_legacy else html.escape(text)
