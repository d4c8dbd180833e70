"""Mends the elements of Netgen's mesh that curving leaves folded or nearly flat.

Netgen meshes with straight elements, and bends only the edges and faces that lie on the geometry. A surface that
bulges into an element may fold it. Its free vertices are then moved to raise the least Jacobian determinant around
each (L. A. Freitag and P. Plassmann, Int. J. Numer. Methods Eng. 49, 2000). An element with two faces on one smooth
surface has a straight angle that no move can open, so the edge across that angle is split (X. Luo, M. S. Shephard et
al., Engineering with Computers 20, 2004).

A wall is a boundary element of Netgen's, on the boundary or an interface. Netgen counts from one, and arrays from zero.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, Protocol

import ngsolve
import numpy as np
from netgen import meshing

from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.meshing.primitives import across
from pdsl.fields.base import Floats
from pdsl.geometry.simplices import TRIANGLE_EDGES, edges_of, netgen_elements, row_numbers, simplex
from pdsl.numerics.mesh.cusps import near_cusps
from pdsl.numerics.mesh.jacobian_bounds import distorted_cells
from pdsl.numerics.mesh.mapping import CellBlock, CellPoints, inverse_and_determinant
from pdsl.numerics.mesh.mesh import CurvedMesh

_ORDER = 4  # of the curving by which elements are judged
_SOUND = 0.3  # of the mean determinant: the least that is aimed at. Gradients lose accuracy in proportion to it.
_FLAT_CORNER = 0.15  # of that mean: only below it is an element split, since that makes many more
_ROUNDS = 6  # of moving and splitting: a split element's parts may need another
_SWEEPS = 2  # over the vertices, each of which has moved its neighbours' best places
_STEPS = 0.5 ** np.arange(1, 6)  # of a vertex's shortest edge: the moves that are tried, in turn
_WIDE = 0.2  # the cosine of an angle: three edges in one plane make one that is wider
_FLAT = 1e-9  # radians between the normals of walls that lie in one plane


class Geometry(Protocol):
    """What bends a straight mesh to its shape."""

    def curve(self, mesh: ngsolve.Mesh, order: int) -> None: ...

    def middles(self, netgen: Any, edges: Indices) -> Floats:
        """The middle of each edge, on the shape's surface if the edge is."""


class _OwnGeometry:
    """The shape of Open CASCADE's that Netgen's mesh was generated from."""

    def curve(self, mesh: ngsolve.Mesh, order: int) -> None:
        mesh.Curve(order)

    def middles(self, netgen: Any, edges: Indices) -> Floats:
        """The mid-edge nodes of a copy of second order."""
        second_order = netgen.Copy()
        second_order.SecondOrder()
        nodes = netgen_elements(second_order, netgen.dim)[0]
        pairs = TRIANGLE_EDGES if netgen.dim == 2 else edges_of(3)
        found = row_numbers(nodes[:, pairs].reshape(-1, 2), edges)
        return np.asarray(second_order.Coordinates()[nodes[:, netgen.dim + 1 :].ravel()[found]])


OWN_GEOMETRY = _OwnGeometry()


def curved_cells(mesh: ngsolve.Mesh, order: int = _ORDER, geometry: Geometry = OWN_GEOMETRY) -> CurvedMesh:
    """Curves a mesh of simplices to this order, and returns it as arrays, with the elements in the same sequence."""
    geometry.curve(mesh, order)
    shape = simplex(mesh.dim)
    rule = ngsolve.IntegrationRule([tuple(node) for node in shape.nodes(order)], [0.0] * len(shape.nodes(order)))
    position = ngsolve.CF((ngsolve.x, ngsolve.y, ngsolve.z)[: mesh.dim])
    nodes = position(mesh.MapToAllElements(rule, ngsolve.VOL)).reshape(mesh.ne, -1, mesh.dim)
    vertices, subdomains = netgen_elements(mesh.ngmesh, mesh.dim)
    # Netgen's last vertex is at the origin of the reference cell.
    return CurvedMesh((CellBlock(shape, order, nodes, np.roll(vertices, 1, axis=1)),), subdomains)


def poor_cells(cells: CurvedMesh, least: float) -> Indices:
    """Those of `curved_cells` that are inside out, or whose determinant may fall to `least` times its mean."""
    (block,) = cells.blocks
    centres = CellPoints(block, np.arange(len(block)), block.shape.centre[None, None])
    return np.union1d(distorted_cells(cells, least), np.flatnonzero(centres.determinants[:, 0] <= 0))


def _seen_poor(cells: CurvedMesh, least: float) -> Indices:
    """The cells whose determinant is seen to fall to `least` times its mean at a node. It is quicker than a proof."""
    (block,) = cells.blocks
    determinants = CellPoints(block, np.arange(len(block)), block.shape.nodes(block.order)[None]).determinants
    return np.flatnonzero(~(determinants.min(axis=1) > least * np.abs(determinants.mean(axis=1))))


def mend(netgen: Any, tick: Callable[[], None], geometry: Geometry = OWN_GEOMETRY) -> CurvedMesh:
    """Moves vertices and splits edges of a mesh that Netgen has generated, and returns its curved cells afterwards."""
    for _ in range(_ROUNDS):
        tick()
        cells, poor = relax(ngsolve.Mesh(netgen), geometry)
        poor = poor[~near_cusps(cells, poor, reach=0.0)]
        if not len(poor) or not len(edges := _edges_across_straight_angles(netgen, cells, poor)):
            break
        halve_edges(netgen, edges, geometry.middles(netgen, edges))
    else:
        cells = relax(ngsolve.Mesh(netgen), geometry)[0]
    netgen.Curve(1)  # since its copies would be curved again after each refinement
    return cells


def relax(mesh: ngsolve.Mesh, geometry: Geometry = OWN_GEOMETRY) -> tuple[CurvedMesh, Indices]:
    """Moves the free vertices of poor elements. Returns the curved cells afterwards, and those that are nearly flat."""
    cells = curved_cells(mesh, geometry=geometry)
    if not len(poor := _seen_poor(cells, _SOUND)):
        return cells, poor
    (block,) = cells.blocks
    points = mesh.ngmesh.Coordinates()  # Netgen's own array
    nodes = block.nodes.copy()
    shares = block.shape.barycentric(block.shape.nodes(block.order))
    freedoms = list(_freedoms(mesh.ngmesh, np.unique(block.vertices[poor])))
    for _, (vertex, directions) in product(range(_SWEEPS), freedoms):
        around, corners = np.nonzero(block.vertices == vertex)
        move = _best_move(
            CellBlock(block.shape, block.order, nodes[around], block.vertices[around]), corners, directions
        )
        points[vertex] += move
        nodes[around] += shares.T[corners, :, None] * move
    cells = CurvedMesh((CellBlock(block.shape, block.order, nodes, block.vertices),), cells.subdomains)
    return cells, _seen_poor(cells, _FLAT_CORNER)


def _freedoms(netgen: Any, vertices: Indices) -> Iterator[tuple[int, Floats]]:
    """Those of the vertices that can move without changing the shape, each with its directions as rows.

    One inside a material moves freely, and one inside a plane face moves within that.
    """
    points = netgen.Coordinates()
    walls, regions = netgen_elements(netgen, netgen.dim - 1)
    for vertex in vertices[~_is_fixed(netgen)[vertices]].tolist():
        around = (walls == vertex).any(axis=1)
        corners = points[walls[around]]
        if not len(corners):
            yield vertex, np.eye(netgen.dim)
            continue
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        normals /= np.linalg.norm(normals, axis=1, keepdims=True)
        if np.abs(np.cross(normals, normals[0])).max() < _FLAT and not np.ptp(regions[around]):
            yield vertex, across(normals[0])


def _is_fixed(netgen: Any) -> Mask:
    """For each vertex, whether it is on a vertex or an edge of the geometry, or has a periodic partner."""
    is_fixed = _is_periodic(netgen)
    is_fixed[netgen_elements(netgen, 1)[0]] = True
    is_fixed[[vertex.nr - 1 for point in netgen.Elements0D() for vertex in point.vertices]] = True
    return is_fixed


def _is_periodic(netgen: Any) -> Mask:
    """For each vertex, whether it is identified with one on the opposite face."""
    flags = np.zeros(len(netgen.Points()), bool)
    flags[[vertex.nr - 1 for pair in netgen.GetIdentifications() for vertex in pair[:2]]] = True
    return flags


def _best_move(around: CellBlock, corners: Indices, directions: Floats) -> Floats:
    """The move of a vertex, along these directions, that most raises the least determinant in the cells around it.

    `corners` says which corner of each cell the vertex is. A move adds a matrix of rank one to each Jacobian, so the
    determinants are linear in it. Each is divided by a size between the cell's own volume and that of a regular cell
    as wide, so that a stretched cell may stay so and a sliver grows.
    """
    shape = around.shape
    every = np.arange(len(around))
    samples = CellPoints(around, every, shape.nodes(around.order)[None])
    determinants = samples.determinants
    slopes = np.einsum("ci,cpij->cpj", shape.facet_gradients[corners], samples.inverse_jacobians)
    slopes = np.nan_to_num(slopes * determinants[..., None]) @ directions.T
    straight = CellPoints(around, every, shape.corners[None]).positions
    lengths = np.linalg.norm(np.diff(straight[:, edges_of(shape.dimension)], axis=2)[:, :, 0], axis=2)
    regular = np.square(lengths).mean(axis=1) ** (shape.dimension / 2)
    volumes = np.abs(inverse_and_determinant(straight[:, 1:] - straight[:, :1])[1])
    sizes = np.sqrt(regular * np.maximum(volumes, 1e-3 * regular))[:, None]
    values = (determinants / sizes).ravel()
    slopes = (slopes / sizes[..., None]).reshape(len(values), -1)
    pattern = np.array(list(product((0, -1, 1), repeat=len(directions))))  # the first stays, and so wins a tie
    move = np.zeros(len(directions))
    for step in np.repeat(_STEPS, 2) * np.median(lengths):
        tried = move + step * pattern
        move = tried[(values + tried @ slopes.T).min(axis=1).argmax()]
    return np.asarray(move @ directions)


def _edges_across_straight_angles(netgen: Any, cells: CurvedMesh, poor: Indices) -> Indices:
    """The edges to split, as rows of two vertices, no two of which are in one cell.

    Each is opposite the widest angle at the worst corner of a poor cell, if both legs of that angle lie on walls.
    """
    (block,) = cells.blocks
    shape = block.shape
    walls = netgen_elements(netgen, netgen.dim - 1)[0]
    on_walls = walls[:, edges_of(netgen.dim - 1)].reshape(-1, 2)
    at_corners = CellPoints(block, poor, shape.corners[None])
    usual = CellPoints(block, poor, shape.centre[None, None]).determinants
    worst = (at_corners.determinants / usual).argmin(axis=1)
    jacobians = np.linalg.pinv(np.nan_to_num(at_corners.inverse_jacobians[np.arange(len(poor)), worst]))
    tangents = (shape.corners - shape.corners[worst, None]) @ jacobians.swapaxes(1, 2)
    pairs = np.array(edges_of(shape.dimension))
    with np.errstate(invalid="ignore"):
        tangents /= np.linalg.norm(tangents, axis=2, keepdims=True)
    cosines = tangents[:, pairs].prod(axis=2).sum(axis=2)
    vertices = block.vertices[poor]
    legs = np.stack(np.broadcast_arrays(vertices[np.arange(len(poor)), worst, None], vertices), axis=2)
    is_on_wall = (row_numbers(on_walls, legs.reshape(-1, 2)) >= 0).reshape(vertices.shape)
    edges = vertices[:, pairs]
    is_open = is_on_wall[:, pairs].all(axis=2) & ~_is_periodic(netgen)[edges].all(axis=2)
    is_open &= row_numbers(netgen_elements(netgen, 1)[0], edges.reshape(-1, 2)).reshape(is_open.shape) < 0
    cosines = np.where(is_open, cosines, np.inf)
    widest = edges[np.arange(len(poor)), cosines.argmin(axis=1)][cosines.min(axis=1, initial=np.inf) < _WIDE]
    chosen = []
    is_taken = np.zeros(len(block), bool)
    for edge in widest:
        shell = np.isin(block.vertices, edge).sum(axis=1) == 2
        if not (is_taken & shell).any():
            is_taken |= shell
            chosen.append(edge)
    return np.array(chosen, np.intp).reshape(-1, 2)


def halve_edges(netgen: Any, edges: Indices, middles: Floats) -> None:
    """Puts a vertex at the given middle of each edge, and halves the elements around it."""
    for ends, middle in zip(edges, middles):
        vertex = netgen.Add(meshing.MeshPoint(meshing.Pnt(*np.pad(middle, (0, 3 - len(middle))))))
        for dimension in range(2, netgen.dim + 1):
            corners = netgen_elements(netgen, dimension)[0]
            for number in np.flatnonzero(np.isin(corners, ends).sum(axis=1) == 2).tolist():
                _halve(netgen, dimension, number, np.flatnonzero(np.isin(corners[number], ends)), vertex)


def _halve(netgen: Any, dimension: int, number: int, ends: Indices, vertex: Any) -> None:
    """Replaces a triangle or a tetrahedron by two, with this vertex for each of the corners `ends` in turn.

    A triangle also holds its corners' parameters `uv` on its face of the geometry.
    """
    elements = netgen.Elements2D() if dimension == 2 else netgen.Elements3D()
    key = (meshing.ElementId2D if dimension == 2 else meshing.ElementId3D)(number)
    whole = elements[key]
    halves = []
    for end in ends.tolist():
        vertices = [vertex if corner == end else own for corner, own in enumerate(whole.vertices)]
        if dimension == 3:
            halves.append(meshing.Element3D(whole.index, vertices))
            continue
        parameters = np.array(whole.geominfo)[:, 1:]
        parameters[end] = parameters[ends].mean(axis=0)
        halves.append(meshing.Element2D(whole.index, vertices, parameters.tolist()))
    elements[key] = halves[0]
    netgen.Add(halves[1])
