"""The mesh of a Gmsh, Abaqus or STL file as a coarse mesh of Netgen's, which can be refined.

It is cut along the statement's planes. It has no geometry but its own, so elements of second order are curved by a
displacement that refinement inherits.

`layout` has the walls, on which the statement's coefficients or conditions change, and its `forms` are the branches
that piecewise terms take at points. A subdomain is the cells of one material, and a piece is facets that share their
conditions. A condition's `where` is 1 at the places where it holds. A bulge is the offset of a curved edge's midpoint
from its chord. Coordinates are scaled to a box of unit size.

A facet is numbered by its cell and its place in that cell. `opposite` has the same facet as the neighbour sees it, or a
negative number on the boundary. A condition's codimension is 1 on a surface, and more on a line or at a point.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import ngsolve
import numpy as np
from netgen import meshing
from scipy.spatial import KDTree

from pdsl.compiler.levelsets import Indices
from pdsl.compiler.meshing.coarse import CoarseMesh
from pdsl.compiler.meshing.corners import singular_ridges
from pdsl.compiler.meshing.cutting import cut, refined
from pdsl.compiler.meshing.frame import FINEST, TOLERANCE
from pdsl.compiler.meshing.layout import WallLayout, codimension
from pdsl.compiler.meshing.sizing import feature_sizes
from pdsl.compiler.meshing.switches import settled_at
from pdsl.fields.base import Floats
from pdsl.geometry import Shape
from pdsl.geometry.isolation import MeshingFailure
from pdsl.geometry.simplices import cell_centres, facet_vertices, inverted_cells, on_facets
from pdsl.language.errors import ProblemError
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh

_NEAR_A_CORNER = 0.8  # the barycentric coordinate at which a facet is tested for straddling the edge of a `where`


def imported_mesh(layout: WallLayout) -> CoarseMesh:
    """The statement's mesh, with a subdomain for each material and a piece for each set of conditions."""
    shape = _cut_shape(layout)
    coarse = coarse_mesh_of(layout, shape)
    if not len(shape.curved_edges):
        return coarse
    displacement = _displacement(coarse.netgen, shape)
    return replace(coarse, displacement=lambda order: displacement)


def coarse_mesh_of(layout: WallLayout, shape: Shape) -> CoarseMesh:
    """A scaled shape that follows the walls, as Netgen's mesh with its regions. It has no displacement yet."""
    if len(folded := inverted_cells(shape.mesh)):
        raise MeshingFailure(
            f"its elements fold over near {layout.frame.describe(shape.points[shape.cells[folded[0], 0]])}"
        )
    materials = layout.forms(layout.volume_terms, cell_centres(shape.mesh)[0])
    cells = replace(shape.mesh, subdomains=numbered(list(zip(shape.mesh.subdomains.tolist(), materials))))
    facets, pieces = _pieces(layout, cells)
    order = np.argsort(pieces, kind="stable")  # in which Netgen will hold them
    facets = facets[order]
    pieces = pieces[order]
    mesh = _netgen_mesh(shape, cells, facets, pieces)
    identify_periods(layout, mesh, shape.points, facet_vertices(cells, facets))
    surfaces = {name: np.unique(pieces[np.isin(facets, own)]) for name, own in cells.surfaces.items()}
    return CoarseMesh(mesh, cells, facets, pieces, surfaces, has_geometry=False)


def _cut_shape(layout: WallLayout) -> Shape:
    """The statement's shape in scaled coordinates: finer at steep data, and cut along planes and through points."""
    statement = layout.statement
    frame = layout.frame
    assert statement.mesh is not None
    shape = replace(
        statement.mesh, points=frame.scaled(statement.mesh.points), bulges=statement.mesh.bulges / frame.scale
    )
    shape = refined(shape, *feature_sizes(layout))
    for point, normal in layout.flat_walls:
        shape = cut(shape, point, normal)
    for relation in statement.conditions:
        if codimension(statement, relation) > 1:
            place = frame.scaled(np.array([relation.fixed.get(name, np.nan) for name in statement.space]))
            for axis in np.flatnonzero(np.isfinite(place)):
                if not (np.abs(shape.points - place) < TOLERANCE).all(axis=1).any():
                    shape = cut(shape, np.nan_to_num(place), np.eye(frame.dimension)[axis])
    return shape


def numbered(keys: Sequence[Hashable]) -> Indices:
    """A number for each key, from zero, which equal keys share."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=np.intp)


def _pieces(layout: WallLayout, cells: CurvedMesh) -> tuple[Indices, Indices]:
    """The facets of the boundary, the interfaces and the named surfaces, and a number that those alike share.

    An inner facet is listed once, with the lower subdomain behind it. Raises ProblemError if a boundary facet straddles
    the edge of a `where` whose level functions (`cuts`) the mesh does not follow.
    """
    statement = layout.statement
    frame = layout.frame
    facets = cells.facets
    others = cells.opposite[facets]
    behind = cells.subdomains[facets // FACETS_PER_CELL]
    ahead = np.where(others < 0, len(cells), cells.subdomains[others // FACETS_PER_CELL])
    named = [np.isin(facets, own) for own in cells.surfaces.values()]
    is_kept = (behind < ahead) | ((behind == ahead) & (facets < others) & np.any(named, axis=0))
    facets = facets[is_kept]
    points, normals = on_facets(cells, facets)
    corners = [on_facets(cells, facets, np.tile(shares, (len(facets), 1)))[0] for shares in _corner_shares(cells)]
    columns: list[Any] = [column[is_kept].tolist() for column in (behind, ahead, *named)]
    columns.append(layout.forms(layout.surface_terms, points - TOLERANCE * normals))
    for axis, side in enumerate(frame.sides):  # for conditions that fix a coordinate, and for periodic faces
        columns += [(np.abs(points[:, axis] - end) < TOLERANCE).tolist() for end in (0.0, side)]
    for relation in statement.conditions:
        if codimension(statement, relation) == 1 and relation.where != 1:
            numbers: Indices = np.empty((1 + len(corners)) * len(facets), np.intp)
            places = frame.physical(np.vstack([points, *corners]))
            for number, (_, rows) in enumerate(settled_at(statement, [relation.where], places)):
                numbers[rows] = number
            numbers = numbers.reshape(-1, len(facets))
            straddles = (numbers != numbers[0]).any(axis=0)
            if relation.surface and relation.surface in cells.surfaces:
                straddles &= np.isin(facets, cells.surfaces[relation.surface])
            if (straddles & (cells.opposite[facets] < 0)).any() and layout.unfollowed & set(relation.cuts):
                raise ProblemError(
                    "the edge of this 'where' is curved, and passes through the mesh's elements. Name that surface "
                    "in the mesh file, or give the shape as a STEP file.",
                    relation.origin,
                )
            columns.append(numbers[0].tolist())
    return facets, numbered(list(zip(*columns)))


def _corner_shares(cells: CurvedMesh) -> Any:
    """Barycentric coordinates of a point near each corner of a facet."""
    rest = (1 - _NEAR_A_CORNER) / (cells.dimension - 1)
    return np.where(np.eye(cells.dimension, dtype=bool), _NEAR_A_CORNER, rest)


def _netgen_mesh(shape: Shape, cells: CurvedMesh, facets: Indices, pieces: Indices) -> Any:
    """The shape as Netgen's mesh, with straight elements, and a region for each subdomain and each piece.

    `facets` become its boundary elements, and `pieces` has the piece of each. Netgen counts subdomains from one, with
    zero for the outside.
    """
    dimension = shape.dimension
    points = shape.points
    mesh = meshing.Mesh(dim=dimension)
    mesh.AddPoints(np.ascontiguousarray(np.pad(points, ((0, 0), (0, 3 - dimension)))))
    elements = netgen_oriented(points, shape.cells)
    for number in range(cells.subdomains.max() + 1):
        mesh.AddElements(dimension, mesh.AddRegion("", dimension), elements[cells.subdomains == number])
    vertices = facet_vertices(cells, facets)
    spans = np.concatenate([on_facets(cells, facets)[1][:, None], points[vertices[:, 1:]] - points[vertices[:, :1]]], 1)
    vertices = _flipped(vertices, np.linalg.det(spans) < 0)
    for number in range(pieces.max() + 1):
        index = mesh.AddRegion("", dimension - 1)
        facet = facets[pieces == number][0]
        descriptor = mesh.FaceDescriptor(index) if dimension == 3 else mesh.EdgeDescriptor(index)
        descriptor.domin = int(cells.subdomains[facet // FACETS_PER_CELL]) + 1
        other = cells.opposite[facet]
        descriptor.domout = int(cells.subdomains[other // FACETS_PER_CELL]) + 1 if other >= 0 else 0
        mesh.AddElements(dimension - 1, index, vertices[pieces == number])
    if dimension == 3:  # Netgen grades toward whole regions of segments, so each edge that may be singular is one
        for ends in singular_ridges(cells, facets, pieces, at_any_angle=True).tolist():
            mesh.Add(meshing.Element1D([end + 1 for end in ends], index=mesh.AddRegion("", 1)))
    return mesh


def netgen_oriented(points: Floats, cells: Indices) -> Any:
    """The cells as Netgen takes them: its triangles are counterclockwise, and its tetrahedra left-handed."""
    is_positive = np.linalg.det(points[cells[:, 1:]] - points[cells[:, :1]]) > 0
    return _flipped(cells, is_positive == (points.shape[1] == 3))


def _flipped(simplices: Indices, chosen: Any) -> Any:
    """The simplices, with the orientation of the chosen ones reversed, as the integers that Netgen takes."""
    result = simplices.astype(np.int32)
    result[chosen, :2] = result[chosen, 1::-1]
    return result


def identify_periods(layout: WallLayout, mesh: Any, points: Floats, facets: Indices) -> None:
    """Pairs the vertices of opposite periodic faces, whose facets must match."""
    for axis, name in enumerate(layout.statement.space):
        if name in layout.statement.periodic:
            shift = np.eye(layout.frame.dimension)[axis] * layout.frame.sides[axis]
            # A vertex at which the shape only touches a face has no partner.
            in_face = [(np.abs(points[facets, axis] - end) < TOLERANCE).all(axis=1) for end in (0.0, shift[axis])]
            first, last = (np.unique(facets[own]) for own in in_face)
            distances, nearest = KDTree(points[last]).query(points[first] + shift)
            images = np.full(len(points), -1)
            images[first] = last[nearest]
            moved = np.sort(images[facets[in_face[0]]], axis=1)
            targets = np.sort(facets[in_face[1]], axis=1)
            if distances.max() > FINEST or not np.array_equal(np.unique(moved, axis=0), np.unique(targets, axis=0)):
                raise ProblemError(f"{name} is periodic, but the mesh's elements at its two ends do not match.")
            for one, other in zip(first.tolist(), images[first].tolist()):
                mesh.AddPointIdentification(one + 1, other + 1, axis + 1, meshing.IdentificationType.PERIODIC)


def _displacement(netgen: Any, shape: Shape) -> ngsolve.GridFunction:
    """What moves the straight elements onto the curved ones. It is of second order, and zero at the vertices."""
    mesh = ngsolve.Mesh(netgen.Copy())
    displacement = ngsolve.GridFunction(ngsolve.VectorH1(mesh, order=2))
    edges = np.array([[vertex.nr for vertex in edge.vertices] for edge in mesh.edges])
    for component, bulges in zip(displacement.components, shape.bulge(edges).T):
        coefficients = component.vec.FV().NumPy()[mesh.nv : mesh.nv + len(edges)]
        coefficients[:] = 1.0
        height = component(mesh(*shape.points[edges[0]].mean(axis=0)))  # of an edge's basis function, at its middle
        coefficients[:] = bulges / height
    return displacement
