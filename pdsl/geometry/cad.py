"""Shapes that must first be meshed: STEP files, and the closed surfaces of STL files. Netgen does that, in a child.

Open CASCADE (`occ`) is the CAD kernel that Netgen uses. `isolated_mesh` runs a mesher in that child process, and raises
MeshingFailure if it fails. `checked` returns a `Shape`, or raises ShapeError if its mesh is tangled.
"""

import re
import tempfile
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from pdsl.geometry.elements import KINDS, ElementBlock, identifiers, shape_from_elements
from pdsl.geometry.isolation import MeshingFailure, isolated_mesh
from pdsl.geometry.shape import Shape, ShapeError
from pdsl.geometry.simplices import netgen_elements, region_names
from pdsl.geometry.validity import checked, describe
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.polynomials import Floats

# By the prefix of the metre, where STEP writes $ for none, and then by the name of a unit.
_MILLIMETRES = {"$": 1e3, "KILO": 1e6, "CENTI": 10.0, "MILLI": 1.0, "MICRO": 1e-3, "NANO": 1e-6}
_MILLIMETRES |= {"INCH": 25.4, "FOOT": 304.8, "MIL": 0.0254, "METRE": 1e3, "MILLIMETRE": 1.0, "CENTIMETRE": 10.0}
_DIGITS = 10  # of the shape's size: beyond them, an extent is the noise of Open CASCADE's search
_WELD = 1e-6  # of the shape's size: corners of triangles that are this close differ by single precision's rounding
_MOST_SEWN = 5000  # triangles that Open CASCADE sews in some seconds; a finer surface is filled as it stands
# Elements per radius of curvature, and across a gap. The later ones are for thin curved walls.
_SETTINGS = (
    {"curvaturesafety": 2.0, "closeedgefac": None},
    {"curvaturesafety": 5.0, "closeedgefac": None},
    {"curvaturesafety": 10.0, "closeedgefac": None},
    {"curvaturesafety": 3.0, "closeedgefac": 1.0},
)
_VTK_ORDER = {"triangle": [0, 1, 2, 5, 3, 4], "tetra": [0, 1, 2, 3, 4, 7, 5, 6, 8, 9]}  # of Netgen's nodes


def step_cells(text: bytes) -> list[Any]:
    """The solids of a STEP file, or its faces if it lies in the plane z = 0: joined, and in its own numbers.

    Their names, and those of their facets, are made identifiers. This may crash, so it is for a child process.
    """
    from netgen import occ

    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "shape.step").write_bytes(text)
        shape = occ.OCCGeometry(str(path)).shape
    if (unit := _millimetres_per_unit(text)) != 1:  # Open CASCADE converts every length to millimetres
        shape = shape.Scale(occ.Pnt(0, 0, 0), 1 / unit)
    cells = list(shape.solids)
    if not cells and not all(abs(point.z) < 1e-6 * max(1, abs(point.x)) for point in shape.bounding_box):
        raise MeshingFailure("it is open: it has surfaces, but no solid")
    shape = occ.Glue(cells or list(shape.faces))
    parts = [*shape.solids, *shape.faces] if cells else [*shape.faces, *shape.edges]
    names = list(dict.fromkeys(part.name for part in parts if part.name))
    renamed = dict(zip(names, identifiers(names)))
    for part, name in [(part, part.name) for part in parts if part.name]:
        part.name = renamed[name]
    return list(dict.fromkeys(shape.solids if cells else shape.faces))


def shape_from_step(text: bytes) -> Shape:
    """A coarse mesh of second order of a STEP file's contents, which keeps the text for meshing it again."""
    _need_netgen()
    if not text.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"ISO-10303-21") or b"END-ISO-10303-21" not in text:
        raise ShapeError("it is damaged or cut short, or is not a STEP file.")
    _millimetres_per_unit(text)
    for settings in _SETTINGS:
        try:
            mesh = isolated_mesh(partial(_mesh_of_step, text, settings))
            mesh.SecondOrder()
            shape = checked(replace(_shape_of(mesh), cad=text))
            return replace(shape, exact_extent=_extent(mesh.GetGeometry().shape, shape))
        except (MeshingFailure, ShapeError) as failure:
            reason = str(failure).rstrip(".")
    raise ShapeError(f"it cannot be meshed: {reason}.")


def shape_from_triangles(points: Floats, triangles: Indices) -> Shape:
    """The polyhedron that a closed surface bounds, exactly: no corner of it is smoothed.

    `points` is (points, 3), and `triangles` has three indices in each row. Corners that nearly coincide are merged, and
    every edge must then belong to exactly two triangles. The solid is meshed at unit size, and scaled back.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    _need_netgen()
    size = np.ptp(points, axis=0).max()
    pairs = KDTree(points).query_pairs(_WELD * size, output_type="ndarray")
    links = coo_array((np.ones(len(pairs)), pairs.T), shape=(len(points),) * 2)
    _, first, welded = np.unique(connected_components(links, directed=False)[1], return_index=True, return_inverse=True)
    points = points[first]
    triangles = welded[triangles]
    triangles = triangles[(triangles != np.roll(triangles, 1, axis=1)).all(axis=1)]
    sides = np.stack([triangles, np.roll(triangles, 1, axis=1)], axis=2).reshape(-1, 2)
    edges, counts = np.unique(np.sort(sides, axis=1), axis=0, return_counts=True)
    if (counts != 2).any() or not len(edges):
        fault = "is open" if (counts < 2).any() or not len(edges) else "meets itself"
        place = points[edges[counts != 2][0]].mean(axis=0) if len(edges) else points[0]
        raise ShapeError(f"its surface {fault} near {describe(place)}, so it bounds no single solid.")
    origin = points.min(axis=0)
    scaled = (points - origin) / size
    for fill in (_sewn, _filled) if len(triangles) <= _MOST_SEWN else (_filled,):
        try:
            shape = _shape_of(isolated_mesh(partial(fill, scaled, triangles)))
            # Scaling back would leave the extent a rounding away from the file's numbers.
            extent = np.c_[origin, points.max(axis=0)]
            return checked(replace(shape, points=origin + size * shape.points, exact_extent=extent))
        except (MeshingFailure, ShapeError) as failure:
            reason = str(failure).rstrip(".")
    raise ShapeError(f"it cannot be meshed: {reason}. Its surface may cut through itself.")


def _need_netgen() -> None:
    if find_spec("netgen") is None:
        raise ShapeError("meshing it needs NGSolve, which is not installed here. A Gmsh or Abaqus mesh does not.")


def _millimetres_per_unit(text: bytes) -> float:
    """The length of the file's unit, in millimetres. An inch is defined by a metric unit, so it is sought first."""
    entities = re.sub(r"\s+", "", text.decode("latin-1")).split(";")
    units = ";".join(entity for entity in entities if "LENGTH_UNIT(" in entity)
    for pattern in (r"CONVERSION_BASED_UNIT\('(\w+)'", r"SI_UNIT\(\.?(\$|\w+)\.?,\.METRE\.\)"):
        names = {name.upper().replace("METER", "METRE") for name in re.findall(pattern, units)}
        if len(names) > 1 or not names <= _MILLIMETRES.keys():
            raise ShapeError(f"its lengths are in mixed or unknown units ({', '.join(sorted(names))}).")
        if names:
            return _MILLIMETRES[names.pop()]
    return 1.0


def _mesh_of_step(text: bytes, settings: dict[str, Any]) -> Any:
    """Netgen's mesh of a STEP file, with as few elements as follow its curves. This runs in the child process."""
    from netgen import occ

    shape = occ.Compound(step_cells(text))
    lower, upper = shape.bounding_box
    size = max(upper.x - lower.x, upper.y - lower.y, upper.z - lower.z)
    geometry = occ.OCCGeometry(shape, dim=3 if len(shape.solids) else 2)
    # A grading near 1 lets neighbouring elements differ much in size, which keeps the mesh coarse.
    return geometry.GenerateMesh(grading=0.7, minedgelen=_WELD * size, parallel_meshing=False, **settings)


def _extent(solid: Any, shape: Shape) -> Floats:
    """The exact bounds of a CAD shape, as (axes, 2), from its distance to a slab beyond each side.

    Open CASCADE's own bounding boxes are too large, and that of the mesh, `shape`, is too small.
    """
    from netgen import occ

    extent = np.array(shape.extent)
    size = np.ptp(extent, axis=1).max()
    for axis in range(shape.dimension) if len(shape.curved_edges) else ():
        for end, outward in enumerate((-1, 1)):
            lower, upper = np.pad(extent, ((0, 3 - shape.dimension), (0, 0))).T + np.array([[-size], [size]])
            lower[axis], upper[axis] = sorted(extent[axis, end] + outward * size * np.array([1, 2]))
            extent[axis, end] += outward * (size - solid.Distance(occ.Box(tuple(lower), tuple(upper))))
    return np.round(extent, _DIGITS - int(np.ceil(np.log10(size)))) + 0.0


def _shape_of(mesh: Any) -> Shape:
    """The `Shape` of a mesh of Netgen's, of first or second order, with its named regions."""
    blocks = []
    for dimension, kind in list(enumerate(("line", "triangle", "tetra"), 1))[mesh.dim - 2 : mesh.dim]:
        nodes, regions = netgen_elements(mesh, dimension)
        names = np.array(region_names(mesh, dimension))[regions]
        groups = {name: np.flatnonzero(names == name) for name in dict.fromkeys(names.tolist()) if name != "default"}
        order = _VTK_ORDER[kind] if nodes.shape[1] > dimension + 1 else slice(None)
        blocks.append(ElementBlock(KINDS[kind], nodes[:, order], groups))
    return shape_from_elements(np.array(mesh.Coordinates()), blocks)


def _sewn(points: Floats, triangles: Indices) -> Any:
    """A mesh of the polyhedron with its coplanar triangles merged, since those of a CAD program are long and thin.

    `maxh` is the largest element, as a fraction of the unit cube, and `grading` is as in `_mesh_of_step`.
    """
    from netgen import occ

    faces = []
    for corners in points[triangles].tolist():
        sides = [occ.Segment(occ.Pnt(*corners[k - 1]), occ.Pnt(*corners[k])) for k in range(3)]
        faces.append(occ.Face(occ.Wire(sides)))
    surface = occ.Sew(faces).UnifySameDomain()
    # The points are scaled into the unit cube, so this box surrounds them.
    solids = list(occ.Glue([occ.Box((-1, -1, -1), (2, 2, 2)), *surface.faces]).solids)
    # Each face has material on one side, so solids alternate from the outside inward, through any cavities.
    layer = [min(solids, key=lambda solid: solid.bounding_box[0].x)]
    material = []
    is_material = False
    while layer:
        solids = [solid for solid in solids if solid not in layer]
        material += layer if is_material else []
        touched = {face for solid in layer for face in solid.faces}
        layer = [solid for solid in solids if not touched.isdisjoint(solid.faces)]
        is_material = not is_material
    geometry = occ.OCCGeometry(occ.Compound(material))
    return geometry.GenerateMesh(maxh=0.3, grading=0.7, closeedgefac=None, minedgelen=_WELD, parallel_meshing=False)


def _filled(points: Floats, triangles: Indices) -> Any:
    """A mesh whose boundary is the triangles themselves, which must all face outward or all inward."""
    from netgen import meshing

    mesh = meshing.Mesh(dim=3)
    mesh.AddPoints(points)
    face = mesh.Add(meshing.FaceDescriptor(surfnr=1, domin=1, domout=0, bc=1))
    # The determinants sum to six times the signed volume.
    is_outward = np.linalg.det(points[triangles]).sum() > 0
    mesh.AddElements(2, face, np.ascontiguousarray(triangles if is_outward else triangles[:, ::-1], dtype=np.int32))
    mesh.GenerateVolumeMesh(grading=0.7, parallel_meshing=False)
    return mesh
