"""The corners and edges at which solutions are singular, toward which a mesh is graded geometrically.

See Babuška and Guo, "The h-p version of the finite element method", Computational Mechanics 1 (1986).

A ridge is where facets of the boundary or of interfaces meet. A facet is numbered by its cell and its place in that
cell, and `mesh.opposite` has the same facet as the neighbour sees it, or a negative number on the boundary. A subdomain
is the cells of one material.
"""

from itertools import combinations

import numpy as np

from pdsl.compiler.levelsets import Indices
from pdsl.fields.base import Floats
from pdsl.geometry.simplices import distinct_rows, edges_of, facet_vertices, row_numbers
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh

_SMOOTH = 0.3  # radians: a corner that turns by less is hardly singular, and is left to adaptive refinement
_RIGHT = np.pi / 2 + 0.1  # up to this angle, gradients stay bounded where a value meets a flux


def singular_ridges(mesh: CurvedMesh, facets: Indices, kinds: Indices, at_any_angle: bool = False) -> Indices:
    """The vertices of each singular ridge: one vertex in a plane, and the two ends of an edge in space.

    `facets` are those of the boundary and the interfaces, and `kinds` has one number for each set of conditions.
    A change of kind counts beyond a right angle, or `at_any_angle`.

    So does a re-entrant corner of the boundary, any corner of an interface, and a junction of more than two facets.
    """
    dimension = mesh.dimension
    corners = facet_vertices(mesh, facets)
    own = np.concatenate([corners[:, chosen] for chosen in combinations(range(dimension), dimension - 1)])
    ridges, ridge = distinct_rows(own)
    count = len(ridges)
    is_outer = np.bincount(ridge, np.tile(mesh.opposite[facets] < 0, dimension), count) > 0
    is_junction = np.bincount(ridge, minlength=count) > 2
    least, most = np.full(count, np.inf), np.full(count, -np.inf)
    np.minimum.at(least, ridge, np.tile(kinds, dimension))
    np.maximum.at(most, ridge, np.tile(kinds, dimension))
    # The angle is measured within one subdomain, so that an interface has a straight one unless it bends.
    subdomain = np.zeros(count, np.intp)
    subdomain[ridge] = np.tile(mesh.subdomains[facets // FACETS_PER_CELL], dimension)
    angles = _angles(mesh, ridges, subdomain)
    bends = np.where(is_outer, angles - np.pi, np.abs(angles - np.pi)) > _SMOOTH
    # In a plane, grading is cheap enough to spend on right angles too, which are singular in elasticity.
    changes = (least != most) & ((angles > _RIGHT) | (dimension == 2) | at_any_angle)
    return ridges[bends | changes | is_junction]


def gradable_edges(mesh: CurvedMesh, edges: Indices) -> Indices:
    """The singular edges of a mesh of tetrahedra, less a few that Netgen has no pattern of layers for.

    Those are left to bisection. They belong to a cell with more than three, or with three that bound a face.
    """
    (block,) = mesh.blocks
    edges = distinct_rows(edges)[0]
    numbers = row_numbers(edges, block.vertices[:, edges_of(3)].reshape(-1, 2)).reshape(len(block), -1)
    is_kept = np.ones(len(edges), bool)
    for row in numbers[(numbers >= 0).sum(axis=1) > 2]:
        own = row[row >= 0][is_kept[row[row >= 0]]]
        is_kept[own[3:]] = False
        if len(own) > 2 and len(np.unique(edges[own[:3]])) == 3:
            is_kept[own[2]] = False
    return edges[is_kept]


def _angles(mesh: CurvedMesh, ridges: Indices, subdomains: Indices) -> Floats:
    """The angle that the curved cells of a given subdomain fill around each ridge."""
    (block,) = mesh.blocks
    totals = np.zeros(len(ridges))
    for pair in combinations(range(mesh.dimension + 1), 2):  # the two facets of a cell that meet in a ridge
        rest = [corner for corner in range(mesh.dimension + 1) if corner not in pair]
        ridge = row_numbers(ridges, block.vertices[:, rest])
        cells = np.flatnonzero((ridge >= 0) & (mesh.subdomains == subdomains[ridge]))
        middles = CellPoints(block, cells, block.shape.corners[rest].mean(axis=0)[None, None])
        normals = block.shape.facet_gradients[list(pair)] @ middles.inverse_jacobians[:, 0]
        normals /= np.linalg.norm(normals, axis=2, keepdims=True)
        cosines = -np.einsum("ci,ci->c", normals[:, 0], normals[:, 1])
        totals += np.bincount(ridge[cells], np.arccos(cosines.clip(-1, 1)), len(ridges))
    return totals
