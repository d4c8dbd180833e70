"""Cusps: the places at which a material thins to nothing between two surfaces that touch, as a ball on a plane does.

A cell that fills a cusp has no volume there, so its Jacobian vanishes however fine the mesh is. That is the shape's
doing, and no fault of the mesh. A wall is a facet on the boundary or between two subdomains.
"""

import numpy as np
import scipy  # which loads scipy.spatial, slow to import, when it is first used

from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.polynomials import Floats

_SHARPEST = 0.15  # radians: the normals of coarse curved facets are so uncertain, so a sharper wedge may be a cusp
_REACH = 1.5  # of a cell's size: further from a cusp, the material is several times as thick as a facet bulges
_INWARD = 1e-3  # of the way from a corner to the facet's middle, since the map may have no inverse at the corner


def near_cusps(mesh: CurvedMesh, cells: Indices, reach: float = _REACH, margin: float = 0.0) -> Mask:
    """Which of these cells have a cusp within `reach` times their size, plus `margin`, of their bounding balls."""
    if not len(cells) or not len(cusps := _cusps(mesh)):
        return np.zeros(len(cells), bool)
    lower, upper = mesh.cell_bounds
    distances = scipy.spatial.KDTree(cusps).query((lower[cells] + upper[cells]) / 2)[0]
    return np.asarray(distances < (reach + 0.5) * mesh.sizes[cells] + margin)


def _cusps(mesh: CurvedMesh) -> Floats:
    """The vertices at which two walls of one subdomain have opposite outward normals."""
    keys, positions, normals = _corners_of_walls(mesh)
    order = np.argsort(keys, kind="stable")
    keys, positions, normals = keys[order], positions[order], normals[order]
    is_cusp = np.zeros(len(keys), bool)
    shift = 1
    while (is_pair := keys[shift:] == keys[:-shift]).any():
        is_cusp[shift:] |= is_pair & ((normals[shift:] * normals[:-shift]).sum(axis=1) < -np.cos(_SHARPEST))
        shift += 1
    return positions[is_cusp]


def _corners_of_walls(mesh: CurvedMesh) -> tuple[Indices, Floats, Floats]:
    """For each corner of each wall: a key for its vertex and subdomain, its position, and the wall's outward normal."""
    others = mesh.opposite[mesh.facets]
    behind = mesh.subdomains[mesh.facets // FACETS_PER_CELL]
    walls = mesh.facets[(others < 0) | (behind != mesh.subdomains[others // FACETS_PER_CELL])]
    keys, positions, normals = [], [], []
    for block, slots, local in mesh.by_block(walls // FACETS_PER_CELL):
        for side in np.unique(walls[slots] % FACETS_PER_CELL).tolist():
            own = walls[slots] % FACETS_PER_CELL == side
            corners = block.shape.facet_corners[side]
            reference = block.shape.corners[corners]
            points = CellPoints(block, local[own], (reference + _INWARD * (reference.mean(axis=0) - reference))[None])
            outward = -block.shape.facet_gradients[side] @ points.inverse_jacobians
            # Where a cell folds, its Jacobian has the wrong sign and would turn the normal round.
            usual = CellPoints(block, local[own], block.shape.centre[None, None]).determinants
            outward = outward * np.sign(points.determinants * usual)[..., None]
            outward = np.broadcast_to(outward / np.linalg.norm(outward, axis=2, keepdims=True), points.positions.shape)
            subdomains = mesh.subdomains[walls[slots][own] // FACETS_PER_CELL, None]
            keys.append((block.vertices[local[own]][:, corners] + mesh.vertex_count * subdomains).ravel())
            positions.append(points.positions.reshape(-1, mesh.dimension))
            normals.append(outward.reshape(-1, mesh.dimension))
    return np.concatenate(keys), np.concatenate(positions), np.concatenate(normals)
