"""Gauss quadrature over the cells and the facets of a curved mesh. Normals and areas follow from Nanson's formula."""

from dataclasses import dataclass

import numpy as np

from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh, MeshPoints
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.polynomials import Floats


@dataclass(frozen=True, eq=False)
class CellRule:
    """The weights sum to the cells' Cartesian volume: they hold no factor of a curved coordinate system."""

    points: MeshPoints
    weights: Floats


@dataclass(frozen=True, eq=False)
class FacetRule(CellRule):
    """The weights sum to the facets' area. Each point has its facet, and the unit normal out of that facet's cell."""

    facets: Indices
    normals: Floats

    def across(self) -> MeshPoints:
        """The same points in the cells on the other side. Those on the boundary have none."""
        mesh = self.points.mesh
        return mesh.pull_back(mesh.opposite[self.facets] // FACETS_PER_CELL, self.points.positions)


def cell_rule(mesh: CurvedMesh, degree: int, cells: Indices | None = None) -> CellRule:
    """A rule over these cells, or all, that is exact for polynomials of this degree in straight simplices."""
    groups = []
    weights = [np.empty(0)]
    for block, _, local in mesh.by_block(np.arange(len(mesh)) if cells is None else cells):
        reference, own_weights = block.shape.rule(degree + _degree_of_map(block.order, block.is_affine))
        group = CellPoints(block, local, reference[None])
        groups.append(group)
        weights.append((np.abs(group.determinants) * own_weights).ravel())
    return CellRule(mesh.joined(groups), np.concatenate(weights))


def facet_rule(mesh: CurvedMesh, degree: int, facets: Indices) -> FacetRule:
    """As `cell_rule`, over facets."""
    groups = []
    numbers = [np.empty(0, np.intp)]
    area_vectors = [np.empty((0, mesh.dimension))]
    for block, slots, local in mesh.by_block(facets // FACETS_PER_CELL):
        sides = facets[slots] % FACETS_PER_CELL
        for side in np.unique(sides):
            reference, weights = block.shape.rule(degree + _degree_of_map(block.order, block.is_affine), int(side))
            group = CellPoints(block, local[sides == side], reference[None])
            outward = -block.shape.facet_gradients[side] @ group.inverse_jacobians
            areas = outward * (np.abs(group.determinants) * weights)[..., None]
            groups.append(group)
            numbers.append(np.repeat(facets[slots[sides == side]], len(weights)))
            area_vectors.append(areas.reshape(-1, mesh.dimension))
    vectors = np.concatenate(area_vectors)
    lengths = np.linalg.norm(vectors, axis=1)
    return FacetRule(mesh.joined(groups), lengths, np.concatenate(numbers), vectors / lengths[:, None])


def _degree_of_map(order: int, is_affine: bool) -> int:
    """The degrees to add for a Jacobian that varies. Its higher terms fall off as fast as the geometry's error."""
    return 0 if is_affine else order + 1
