"""Straight simplices that stand for a shape in pictures and files: pieces of curved cells, or a grid clipped to it.

Cubes are split by Kuhn's rule, which on a simplex gives its edgewise subdivision (H. Edelsbrunner and D. R. Grayson,
Discrete Comput. Geom. 24, 2000).

A simplex is a row of indices of points. `Elements` are some cells or some facets of a mesh, and a subdomain is the
cells of one material.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations, permutations

import numpy as np

from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, MeshPoints
from pdsl.numerics.mesh.quadrature import Elements
from pdsl.numerics.mesh.reference import Indices, ReferenceCell
from pdsl.numerics.polynomials import Floats

_HALVINGS = 24  # of a grid's edge, which put a point on the boundary to single precision
_ROUNDING = 1e-9  # of a reference coordinate


def kuhn_simplices(shape: Sequence[int]) -> Indices:
    """The simplices of a grid with so many points along each axis, by the points' numbers in row-major order."""
    numbers = np.arange(np.prod(shape)).reshape(shape)
    origins = numbers[(slice(-1),) * len(shape)].reshape(-1, 1)
    strides = [int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    return np.concatenate([origins + np.cumsum([0, *steps]) for steps in permutations(strides)])


def subdivided(elements: Elements, count: int) -> tuple[MeshPoints, Indices, Indices]:
    """Splits curved cells or facets into straight simplices, with `count` of them along each edge.

    Returns every element's own points, each point's node number, and the simplices by nodes. Neighbours share nodes
    only within a subdomain, so that what jumps between materials still does.

    `mesh.by_block` sorts cells into blocks of one shape. For each block it gives the cells' places in the list
    (`slots`) and their numbers in the block (`local`). Facet k of cell c has the number FACETS_PER_CELL * c + k.
    """
    mesh = elements.mesh
    sides = elements.numbers % FACETS_PER_CELL if elements.are_facets else np.zeros(len(elements), np.intp)
    vertex_count = mesh.vertex_count
    codes = np.random.default_rng(0).integers(2**63, size=vertex_count + mesh.subdomains.max() + 1, dtype=np.uint64)
    groups: list[CellPoints] = []
    keys = []
    simplices = []
    for block, slots, local in mesh.by_block(elements.cells):
        for side in np.unique(sides[slots]).tolist():
            own = sides[slots] == side
            reference, pieces = _lattice(block.shape, count, side if elements.are_facets else None)
            starts = sum(group.size for group in groups) + len(reference) * np.arange(own.sum())
            simplices.append((starts[:, None, None] + pieces).reshape(-1, pieces.shape[1]))
            groups.append(CellPoints(block, local[own], reference[None]))
            # A point is known by its whole-number weights on the vertices, which random codes hash without rounding.
            weights = np.rint(block.shape.basis(1, reference)[0] * count**mesh.dimension).astype(np.uint64)
            subdomains = codes[vertex_count + mesh.subdomains[elements.cells[slots[own]]], None]
            keys.append((codes[block.vertices[local[own]]] @ weights.T + subdomains).ravel())
    nodes = np.unique(np.concatenate(keys), return_inverse=True)[1]
    return mesh.joined(groups), nodes, _without_repeats(nodes[np.concatenate(simplices)])


@cache
def _lattice(shape: ReferenceCell, count: int, facet: int | None) -> tuple[Floats, Indices]:
    """Evenly spaced points of a reference cell or of one facet, and the simplices between them.

    `count` is the number of intervals along an edge. The shape is a product of unit simplices of the dimensions
    `factors`, and its `excess` is positive only at points outside it.
    """
    grid = (count + 1,) * shape.dimension
    sums = np.indices(grid).reshape(shape.dimension, -1).T / count  # a simplex is where these fall along its factor
    factors = np.split(sums, np.cumsum(shape.factors)[:-1], axis=1)
    points = np.concatenate([-np.diff(own, axis=1, append=0.0) for own in factors], axis=1)
    simplices = kuhn_simplices(grid)
    simplices = simplices[(shape.excess(points) < _ROUNDING)[simplices].all(axis=1)]
    if facet is not None:
        on_facet = (np.abs(shape.barycentric(points)[:, facet]) < _ROUNDING)[simplices]
        has_side_there = on_facet.sum(axis=1) == shape.dimension
        simplices = simplices[has_side_there][on_facet[has_side_there]].reshape(-1, shape.dimension)
    used, renumbered = np.unique(simplices, return_inverse=True)
    return points[used], renumbered.reshape(simplices.shape)


def clipped(axes: Sequence[Floats], contains: Callable[[Floats], Mask]) -> tuple[Floats, Indices]:
    """Triangulates the part of a grid that lies in a shape. Returns (points, dimension) and (simplices, corners).

    `axes` are the grid's coordinates along each axis, and `contains` tests rows of points. An edge that leaves the
    shape is cut at its boundary.
    """
    points = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, len(axes))
    is_inside = contains(points)
    simplices = kuhn_simplices([len(axis) for axis in axes])
    simplices = np.take_along_axis(simplices, np.argsort(~is_inside[simplices], axis=1, kind="stable"), axis=1)
    counts = is_inside[simplices].sum(axis=1)
    # Each corner of a clipped simplex is a pair: a point inside, and either itself or a point outside.
    corners = []
    for inner in range(1, len(axes) + 2):
        own = simplices[counts == inner]
        for rows, columns in _staircases(inner, len(axes) + 2 - inner):
            towards = np.where(columns == 0, rows, inner - 1 + columns)
            corners.append(own[:, rows] * len(points) + own[:, towards])
    pairs, pieces = np.unique(np.concatenate(corners), return_inverse=True)
    starts, ends = np.divmod(pairs, len(points))
    positions = points[starts]
    is_cut = starts != ends
    positions[is_cut] = _last_inside(positions[is_cut], points[ends[is_cut]], contains)
    return positions, pieces.reshape(-1, len(axes) + 1)


def _staircases(rows: int, columns: int) -> list[tuple[Indices, Indices]]:
    """The paths across a table by steps down or right. Each is a simplex of the product of two simplices."""
    steps = rows + columns - 2
    downs = [np.isin(np.arange(steps), chosen) for chosen in combinations(range(steps), rows - 1)]
    return [(np.cumsum([0, *down]), np.cumsum([0, *~down])) for down in downs]


def _last_inside(inner: Floats, outer: Floats, contains: Callable[[Floats], Mask]) -> Floats:
    """By bisection, the point at which each segment leaves the shape."""
    for _ in range(_HALVINGS if len(inner) else 0):
        middle = (inner + outer) / 2
        is_inside = contains(middle)[:, None]
        inner = np.where(is_inside, middle, inner)
        outer = np.where(is_inside, outer, middle)
    return inner


def sides_of(simplices: Indices) -> tuple[Indices, Indices, Mask]:
    """Lists every side of every simplex, sorted so that equal ones are adjacent.

    Returns the sides as rows of points, the simplex of each, and which belong to one simplex only: the boundary.
    """
    size = simplices.shape[1]
    sides = np.sort(simplices[:, list(combinations(range(size), size - 1))], axis=2).reshape(-1, size - 1)
    order = np.lexsort(sides.T)
    sides = sides[order]
    differs = np.concatenate([[True], (sides[1:] != sides[:-1]).any(axis=1), [True]])
    return sides, order // size, differs[1:] & differs[:-1]


def _without_repeats(simplices: Indices) -> Indices:
    """The simplices whose corners are all distinct. The others were flattened by a pyramid's collapsed top."""
    return simplices[(np.diff(np.sort(simplices, axis=1), axis=1) > 0).all(axis=1)]
