"""Cuts a mesh of tetrahedra along the zeros of functions, so that straight facets stand for each surface.

A vertex near a surface is moved onto it, and each edge that still crosses is split, so that no cut leaves a tiny piece.
See F. Labelle and J. R. Shewchuk, "Isosurface stuffing", ACM Transactions on Graphics 26 (2007).

The mesh is a `Shape`, whose `surfaces` are named by their numbers among the `LevelSurfaces`. The images of a vertex are
those that periodic coordinates make one with it, and `periods` has the period of each axis, or zero.
"""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from pdsl.compiler.levelsets import Indices, Mask
from pdsl.compiler.meshing.cutting import distinct_edges, split_edges
from pdsl.compiler.meshing.frame import FINEST, TOLERANCE
from pdsl.compiler.meshing.level_surfaces import LevelSurfaces
from pdsl.fields.base import Floats
from pdsl.geometry import Shape
from pdsl.geometry.simplices import edges_of, facet_vertices, row_numbers
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL
from pdsl.numerics.roots import bracketed_roots

_REACH = 0.4  # of its shortest edge: a vertex that is nearer to a surface is moved onto it
_LONG = 0.6  # of the longest edge of a cell
_LEAST_VOLUME = 0.1  # of what it was: no move may flatten a cell further


def cut_by_levels(shape: Shape, surfaces: LevelSurfaces, periods: Floats) -> Shape:
    """The mesh of the box, which already follows the planes, with named facets on every surface."""
    facets = shape.mesh.facets
    corners = facet_vertices(shape.mesh, facets[facets > shape.mesh.opposite[facets]])
    on_planes = [(np.abs(shape.points[corners, axis] - place) < TOLERANCE).all(1) for axis, place in surfaces.planes]
    shape = replace(shape, surfaces={str(number): corners[own] for number, own in enumerate(on_planes)})
    for surface in range(surfaces.first_curved, len(surfaces)):
        shape, signs = _snapped(shape, surfaces, surface, periods)
        shape = _cut(shape, surfaces, surface, signs, periods)
    return shape


def halved_around(shape: Shape, points: Floats, periods: Floats) -> Shape:
    """The shape with the long edges of the cell at each point halved, and their images. The rest stays as it is."""
    cells = shape.mesh.locate(points).cells
    edges = shape.cells[cells[cells >= 0]][:, edges_of(3)]
    lengths = np.linalg.norm(np.diff(shape.points[edges], axis=2)[:, :, 0], axis=2)
    long = edges[lengths > _LONG * lengths.max(axis=1, keepdims=True, initial=0.0)]
    images = _first_images(shape.points, periods)
    edges = distinct_edges(shape.cells)
    edges = _by_length(shape, edges[row_numbers(images[long], images[edges]) >= 0], periods)
    return split_edges(shape, edges, np.full(len(edges), 0.5))


def _first_images(points: Floats, periods: Floats) -> Indices:
    """For each point, the number of the first of its images."""
    wrapped = np.where(np.abs(points - periods) < FINEST, 0.0, points)
    return np.array([min(near) for near in KDTree(wrapped).query_ball_point(wrapped, FINEST)], np.intp)


def _snapped(shape: Shape, surfaces: LevelSurfaces, surface: int, periods: Floats) -> tuple[Shape, Floats]:
    """The shape with the vertices near a surface moved onto it, and the level's sign at each: zero for those."""
    points = shape.points
    levels = surfaces.level(surface, points)
    edges = distinct_edges(shape.cells)
    images = _first_images(points, periods)
    shortest = np.full(len(points), np.inf)
    np.minimum.at(shortest, images[edges], np.linalg.norm(np.diff(points[edges], axis=1), axis=2))
    near = np.unique(edges[levels[edges].prod(axis=1) <= 0])
    near = np.flatnonzero(np.isin(images, images[near]) & np.isfinite(levels))
    lies_on = np.column_stack([np.isin(near, shape.surfaces.get(str(own), ())) for own in range(len(surfaces))])
    lies_on[:, surface] = True
    targets = np.full(points.shape, np.nan)
    targets[near] = surfaces.projected(points[near], lies_on)
    reaches = np.linalg.norm(targets - points, axis=1) / shortest[images]
    is_moved: Mask = reaches < _REACH
    before = _volumes(points, shape.cells)
    earlier = np.concatenate([*shape.surfaces.values()])
    while True:
        is_moved &= ~np.isin(images, images[~is_moved])
        moved = np.where(is_moved[:, None], targets, points)
        flattened = shape.cells[_volumes(moved, shape.cells) / before < _LEAST_VOLUME]
        # A facet of another surface that had all its corners on this one would lie on neither side of it.
        covered = earlier[is_moved[earlier].all(axis=1) & (reaches[earlier] > FINEST).any(axis=1)]
        if not len(flattened) and not len(covered):
            return replace(shape, points=moved), np.where(is_moved, 0.0, np.sign(levels))
        for corners in (flattened, covered):
            farthest = np.where(is_moved, reaches, -1.0)[corners].argmax(axis=1)
            is_moved[corners[np.arange(len(corners)), farthest]] = False


def _cut(shape: Shape, surfaces: LevelSurfaces, surface: int, signs: Floats, periods: Floats) -> Shape:
    """The shape with each edge whose ends differ in sign split on the surface, and with that surface's facets named."""
    edges = distinct_edges(shape.cells)
    edges = _by_length(shape, edges[signs[edges].prod(axis=1) < 0], periods)
    starts, ends = shape.points[edges].swapaxes(0, 1)

    def is_before(shares: Floats) -> Mask:
        return surfaces.level(surface, starts + shares[:, None] * (ends - starts)) * signs[edges[:, 0]] > 0

    shares = bracketed_roots(is_before, np.zeros(len(edges)), np.ones(len(edges)))
    lies_on = np.zeros((len(edges), len(surfaces)), bool)
    lies_on[:, surface] = True
    for name, facets in shape.surfaces.items():
        lies_on[:, int(name)] = row_numbers(distinct_edges(facets), edges) >= 0
    old = len(shape.points)
    shape = split_edges(shape, edges, shares)
    shape = replace(shape, points=np.vstack([shape.points[:old], surfaces.projected(shape.points[old:], lies_on)]))
    signs = np.append(signs, np.zeros(len(edges)))
    sides = np.sign(signs[shape.cells].sum(axis=1))
    sides[sides == 0] = np.sign(surfaces.level(surface, shape.points[shape.cells[sides == 0]].mean(axis=1)))
    facets = shape.mesh.facets
    others = shape.mesh.opposite[facets]
    is_between = (facets < others) & (sides[facets // FACETS_PER_CELL] * sides[others // FACETS_PER_CELL] < 0)
    return replace(shape, surfaces={**shape.surfaces, str(surface): facet_vertices(shape.mesh, facets[is_between])})


def _by_length(shape: Shape, edges: Indices, periods: Floats) -> Indices:
    """The edges with the longest last, which a cell splits first. Opposite periodic faces agree on the order."""
    ties = np.sort(_first_images(shape.points, periods)[edges], axis=1)
    lengths = np.linalg.norm(np.diff(shape.points[edges], axis=1)[:, 0], axis=1)
    return edges[np.lexsort((*ties.T, np.round(lengths / FINEST)))]


def _volumes(points: Floats, cells: Indices) -> Floats:
    """Six times the signed volume of each cell."""
    return np.asarray(np.linalg.det(points[cells[:, 1:]] - points[cells[:, :1]]))
