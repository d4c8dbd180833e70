"""Cuts a file's mesh along planes, and refines it around points, by splitting edges.

Every simplex splits its edges in one order, that of their numbers in the whole mesh, so that neighbours still match.

A `Shape` is a mesh of simplices with named volumes and surfaces. A curved edge is a parabola, and its bulge is the
vector from the middle of its chord to its midpoint. A share is a fraction of the way along an edge.
"""

from dataclasses import replace

import numpy as np

from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.meshing.frame import TOLERANCE
from pdsl.fields.base import Floats
from pdsl.geometry import Shape
from pdsl.geometry.simplices import distinct_rows, edges_of, inverted_cells, row_numbers
from pdsl.numerics.roots import bracketed_roots

_LEEWAY = 2.0  # times the size that is asked for: an edge that is shorter is left


def cut(shape: Shape, point: Floats, normal: Floats) -> Shape:
    """The same shape, of unit size, with facets along the plane through a point that has this unit normal."""
    heights = (shape.points - point) @ normal
    sides = np.sign(heights) * (np.abs(heights) > TOLERANCE)
    edges = distinct_edges(shape.cells)
    edges = edges[sides[edges].prod(axis=1) < 0]
    if not len(edges):
        return shape
    start, end = heights[edges].T
    # Along a curved edge the height is a parabola. share * (1 - share) is 1/4 at its midpoint.
    arch = 4 * shape.bulge(edges) @ normal

    def is_before(share: Floats) -> Mask:
        return (start + share * (end - start) + share * (1 - share) * arch > 0) == (start > 0)

    curved = split_edges(shape, edges, bracketed_roots(is_before, np.zeros(len(edges)), np.ones(len(edges))))
    # The new facets are as curved as the cells were. They are flattened onto the plane, except beside a sliver.
    is_on_plane = (np.abs((curved.points - point) @ normal) <= TOLERANCE)[curved.curved_edges].all(axis=1)
    while is_on_plane.any():
        flat = replace(curved, bulges=curved.bulges - np.outer(is_on_plane * (curved.bulges @ normal), normal))
        is_folded = row_numbers(distinct_edges(flat.cells[inverted_cells(flat.mesh)]), flat.curved_edges) >= 0
        if not (is_on_plane & is_folded).any():
            return flat
        is_on_plane &= ~is_folded
    return curved


def refined(shape: Shape, points: Floats, sizes: Floats) -> Shape:
    """The same shape, with its long edges halved until the cell at each point is about as small as asked.

    `sizes` has the wanted length of edges at each of the `points`. A point outside the shape is ignored.
    """
    while len(points):
        cells = shape.mesh.locate(points).cells
        edges = shape.cells[cells][:, edges_of(shape.dimension)]
        lengths = np.linalg.norm(np.diff(shape.points[edges], axis=2)[:, :, 0], axis=2)
        is_long = (lengths > _LEEWAY * sizes[:, None]) & (lengths > lengths.max(axis=1, keepdims=True) / 2)
        is_long &= cells[:, None] >= 0
        if not is_long.any():
            break
        edges, first = np.unique(np.sort(edges[is_long], axis=1), axis=0, return_index=True)
        shape = split_edges(shape, edges[np.argsort(lengths[is_long][first])], np.full(len(edges), 0.5))
    return shape


def split_edges(shape: Shape, edges: Indices, shares: Floats) -> Shape:
    """The shape with a new vertex at that share of each of these edges. A cell splits the last of them first."""
    starts = shape.points[edges[:, 0]]
    ends = shape.points[edges[:, 1]]
    cells, parents = _bisected(shape.cells, edges, len(shape.points))
    straight = replace(
        shape,
        points=np.vstack([shape.points, starts + shares[:, None] * (ends - starts)]),
        cells=cells,
        volumes={name: np.flatnonzero(np.isin(parents, own)) for name, own in shape.volumes.items()},
        surfaces={name: _bisected(own, edges, len(shape.points))[0] for name, own in shape.surfaces.items()},
    )
    return _curved_like(shape, straight, parents) if len(shape.curved_edges) else straight


def distinct_edges(cells: Indices) -> Indices:
    """The distinct edges of some simplices."""
    return distinct_rows(cells[:, edges_of(cells.shape[1] - 1)].reshape(-1, 2))[0]


def _bisected(simplices: Indices, edges: Indices, first_new: int) -> tuple[Indices, Indices]:
    """The simplices with edge k split at the new vertex `first_new + k`, and the number of each one's parent."""
    pairs = np.array(edges_of(simplices.shape[1] - 1))
    parents = np.arange(len(simplices))
    while True:
        numbers = row_numbers(edges, simplices[:, pairs].reshape(-1, 2)).reshape(len(simplices), -1)
        rows = np.flatnonzero(numbers.max(axis=1) >= 0)
        if not len(rows):
            return simplices, parents
        ends = pairs[numbers[rows].argmax(axis=1)]
        halves = simplices[rows]
        halves[np.arange(len(rows)), ends[:, 0]] = first_new + numbers[rows].max(axis=1)
        simplices = np.vstack([simplices, halves])
        simplices[rows, ends[:, 1]] = first_new + numbers[rows].max(axis=1)
        parents = np.append(parents, parents[rows])


def _curved_like(whole: Shape, straight: Shape, parents: Indices) -> Shape:
    """Bends the parts of straight cells by the maps that bend those cells in the `whole` shape.

    `straight` is the subdivided shape, and `parents` has the cell of `whole` that each of its cells is part of.
    """
    pairs = edges_of(whole.dimension)
    corners = straight.points[straight.cells]
    places = np.concatenate([corners, corners[:, pairs].mean(axis=2)], axis=1)
    outer = whole.points[whole.cells[parents]]
    reference = (places - outer[:, :1]) @ np.linalg.inv(outer[:, 1:] - outer[:, :1])
    owners = np.repeat(parents, places.shape[1])
    bent = whole.mesh.points_in(owners, reference.reshape(-1, whole.dimension)).positions.reshape(places.shape)
    points = straight.points.copy()
    points[straight.cells] = bent[:, : corners.shape[1]]
    edges = straight.cells[:, pairs].reshape(-1, 2)
    bulges = bent[:, corners.shape[1] :].reshape(len(edges), -1) - points[edges].mean(axis=1)
    edges, first = np.unique(np.sort(edges, axis=1), axis=0, return_index=True)
    return replace(straight, points=points, curved_edges=edges, bulges=bulges[first])
