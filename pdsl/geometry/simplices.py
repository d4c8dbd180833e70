"""Triangles and tetrahedra of first or second order, from tables of node numbers to a `CurvedMesh`.

A facet's number is its cell's times `FACETS_PER_CELL`, plus its own within that cell.

A block (`CellBlock`) holds cells of one shape, and these meshes have only one. Its `shape` is the reference simplex,
whose `facet_corners` are the corners on each facet and whose `facet_gradients` are the inward normals. `CellPoints`
maps reference points into cells, and gives the Jacobians there. Netgen is the mesh generator.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np

from pdsl.numerics.mesh.jacobian_bounds import distorted_cells
from pdsl.numerics.mesh.mapping import CellBlock, CellPoints
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh
from pdsl.numerics.mesh.reference import SHAPES, Indices, ReferenceCell
from pdsl.numerics.polynomials import Floats

Pairs = Sequence[tuple[int, int]]

TRIANGLE_EDGES = [(1, 2), (0, 2), (0, 1)]  # the order of Netgen's mid-edge nodes; a tetrahedron has the default one
_TOUCH = -0.1  # of the mean determinant: meshers leave elements that are flat at a corner, give or take so much


def simplex(dimension: int) -> ReferenceCell:
    return SHAPES[("segment", "triangle", "tetrahedron")[dimension - 1]]


def edges_of(dimension: int) -> list[tuple[int, int]]:
    """The pairs of a simplex's corners, in the order in which its mid-edge nodes follow the corners by default."""
    return list(combinations(range(dimension + 1), 2))


def cell_block(points: Floats, cells: Indices, edges: Pairs | None = None) -> CellBlock:
    """The block of straight or quadratic simplices with these nodes.

    Each row of `cells` numbers the points at the corners, and then perhaps those at the middles of the `edges`.
    """
    dimension = points.shape[1]
    shape = simplex(dimension)
    corners = cells[:, : dimension + 1]
    if cells.shape[1] == dimension + 1:
        return CellBlock(shape, 1, points[cells], corners)
    nodes = [{corner} for corner in range(dimension + 1)] + [set(pair) for pair in edges or edges_of(dimension)]
    # A node's barycentric coordinates are 0, 1/2 or 1, so those above 1/4 name its corner or its edge.
    columns = [nodes.index(set(np.flatnonzero(shares > 0.25).tolist())) for shares in shape.barycentric(shape.nodes(2))]
    return CellBlock(shape, 2, points[cells[:, columns]], corners)


def distinct_rows(rows: Indices) -> tuple[Indices, Indices]:
    """The distinct rows, each sorted, and which of them each given row is. `np.unique` by rows is ten times slower."""
    rows = np.sort(rows, axis=1)
    order = np.lexsort(rows.T[::-1])
    is_new = np.ones(len(rows), dtype=bool)
    is_new[1:] = (rows[order[1:]] != rows[order[:-1]]).any(axis=1)
    labels = np.empty(len(rows), np.intp)
    labels[order] = np.cumsum(is_new) - 1
    return rows[order[is_new]], labels


def row_numbers(rows: Indices, wanted: Indices) -> Indices:
    """For each wanted row, the number of one of the `rows` that has the same entries in any order, or -1."""
    labels = distinct_rows(np.concatenate([rows, wanted]))[1]
    numbers = np.full(len(labels), -1, np.intp)
    numbers[labels[: len(rows)]] = np.arange(len(rows))
    return numbers[labels[len(rows) :]]


def facet_vertices(mesh: CurvedMesh, facets: Indices) -> Indices:
    """The vertices of facets, in a mesh that is one block of simplices."""
    (block,) = mesh.blocks
    cells, sides = np.divmod(facets, FACETS_PER_CELL)
    return block.vertices[cells[:, None], np.array(block.shape.facet_corners)[sides]]


def find_facets(mesh: CurvedMesh, vertices: Indices) -> Indices:
    """For each row of vertices, the facet that has them as seen from one of its sides, or -1."""
    found = row_numbers(facet_vertices(mesh, mesh.facets), vertices)
    return np.where(found < 0, -1, mesh.facets[found])


def on_facets(mesh: CurvedMesh, facets: Indices, shares: Floats | None = None) -> tuple[Floats, Floats]:
    """A point on each facet, and the unit normal there that leaves the facet's cell.

    `shares` are barycentric coordinates for the facet's vertices, in a row for each. By default they are equal.
    """
    (block,) = mesh.blocks
    cells, sides = np.divmod(facets, FACETS_PER_CELL)
    corners = block.shape.corners[np.array(block.shape.facet_corners)[sides]]
    reference = corners.mean(axis=1) if shares is None else np.einsum("fk,fki->fi", shares, corners)
    points = CellPoints(block, cells, reference[:, None])
    normals = -np.einsum("fi,fij->fj", block.shape.facet_gradients[sides], points.inverse_jacobians[:, 0])
    return points.positions[:, 0], normals / np.linalg.norm(normals, axis=1, keepdims=True)


def cell_centres(mesh: CurvedMesh) -> tuple[Floats, Floats]:
    """The middle of each cell, and the magnitude of the Jacobian determinant there."""
    (block,) = mesh.blocks
    points = CellPoints(block, np.arange(len(block)), block.shape.centre[None, None])
    return points.positions[:, 0], np.abs(points.determinants[:, 0])


def inverted_cells(mesh: CurvedMesh) -> Indices:
    """The cells that have no volume, or whose map folds over by more than a touch at a corner."""
    return distorted_cells(mesh, _TOUCH)


def netgen_elements(mesh: Any, dimension: int) -> tuple[Indices, Indices]:
    """The nodes of Netgen's elements of one dimension, and the index of each element's region, all from zero.

    Netgen counts from one. In dimension 0, each point is a region of its own.
    """
    if dimension == 0:
        nodes = np.array([[vertex.nr - 1 for vertex in point.vertices] for point in mesh.Elements0D()])
        return nodes, np.arange(len(nodes))
    table = (mesh.Elements1D, mesh.Elements2D, mesh.Elements3D)[dimension - 1]().NumPy()
    nodes = table["nodes"][:, :2] if dimension == 1 else table["nodes"]
    return nodes.astype(np.intp) - 1, table["index"].astype(np.intp) - 1


def region_names(mesh: Any, dimension: int) -> list[str]:
    """The name of each of Netgen's regions of cells, or of facets."""
    count = int(netgen_elements(mesh, dimension)[1].max()) + 1
    return [mesh.GetMaterial(index + 1) if dimension == mesh.dim else mesh.GetBCName(index) for index in range(count)]
