"""Gauss quadrature over the cells and the facets of a curved mesh. Normals and areas follow from Nanson's formula.

A rule is a set of points in the mesh with their weights. A block holds the cells of one shape and order, and a group
(`CellPoints`) holds points in one block. Facet k of cell c has the number FACETS_PER_CELL * c + k, and k is its side. A
shape's `facet_gradients` are the inward normals of its sides in reference coordinates, not of unit length.
"""

from dataclasses import dataclass, field

import numpy as np

from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh, MeshPoints
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.polynomials import Floats


@dataclass(frozen=True, eq=False)
class CellRule:
    """A quadrature rule. The weights sum to the cells' Cartesian volume, with no factor of curved coordinates."""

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
    """A rule over these cells, or all, that is exact for polynomials of this degree in straight simplices.

    `mesh.by_block` yields each block with the places of its cells in the list, and their numbers in the block. A
    group's `determinants` are those of the Jacobian of the map from the reference cell.
    """
    groups = []
    weights = [np.empty(0)]
    for block, _, local in mesh.by_block(np.arange(len(mesh)) if cells is None else cells):
        reference, own_weights = block.shape.rule(degree + _degree_of_map(block.order, block.is_affine))
        group = CellPoints(block, local, reference[None])
        groups.append(group)
        weights.append((np.abs(group.determinants) * own_weights).ravel())
    return CellRule(mesh.joined(groups), np.concatenate(weights))


def thinned_rule(mesh: CurvedMesh, degree: int, most: int) -> CellRule:
    """A cheap, inexact rule for means over the mesh, with at most `most` points in each cell.

    A larger Gauss rule of this degree is sampled systematically, in proportion to its weights. The picks weigh alike.

    The norm in which errors are measured uses it, to bound its cost on a large mesh.
    """
    groups = []
    weights = []
    for block in mesh.blocks:
        reference, own_weights = block.shape.rule(degree)
        if len(own_weights) > most:
            shuffled = np.random.default_rng(0).permutation(len(own_weights))
            marks = (np.arange(most) + 0.5) / most * own_weights.sum()
            reference = reference[shuffled[np.cumsum(own_weights[shuffled]).searchsorted(marks)]]
            own_weights = np.full(most, own_weights.sum() / most)
        group = CellPoints(block, np.arange(len(block)), reference[None])
        groups.append(group)
        weights.append((np.abs(group.determinants) * own_weights).ravel())
    return CellRule(mesh.joined(groups), np.concatenate(weights))


def facet_rule(mesh: CurvedMesh, degree: int, facets: Indices) -> FacetRule:
    """A Gauss rule of this degree over these facets, with the outward normal at each point."""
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


@dataclass(frozen=True, eq=False)
class Elements:
    """Some cells of a mesh, or some facets, by their `numbers` in increasing order."""

    mesh: CurvedMesh
    numbers: Indices
    are_facets: bool = False
    _last_rule: dict[int, CellRule] = field(default_factory=dict, init=False, repr=False)

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, which: slice | Indices | Mask) -> "Elements":
        return Elements(self.mesh, self.numbers[which], self.are_facets)

    @property
    def dimension(self) -> int:
        """The elements' own dimension, which for facets is one less than the mesh's."""
        return self.mesh.dimension - self.are_facets

    @property
    def cells(self) -> Indices:
        """The cell that each element is, or is a facet of."""
        return self.numbers // FACETS_PER_CELL if self.are_facets else self.numbers

    def rule(self, degree: int) -> CellRule:
        """A Gauss rule of this degree over all the elements. The last one is kept, with its points' Jacobians."""
        if degree not in self._last_rule:
            self._last_rule.clear()
            self._last_rule[degree] = (facet_rule if self.are_facets else cell_rule)(self.mesh, degree, self.numbers)
        return self._last_rule[degree]

    def owners(self, rule: CellRule) -> Indices:
        """For each of a rule's points, the position of its element among these."""
        return np.searchsorted(self.numbers, rule.facets if isinstance(rule, FacetRule) else rule.points.cells)

    def at(self, owners: Indices, cube: Floats, weights: Floats | float = 1.0) -> CellRule:
        """Maps points of the unit cube, as (points, dimension), each into the element that `owners` indexes.

        Returns a rule whose weights are `weights` times the Jacobian determinant of that map.
        """
        numbers = self.numbers[owners]
        cells, sides = np.divmod(numbers, FACETS_PER_CELL) if self.are_facets else (numbers, np.zeros_like(numbers))
        reference = np.zeros((len(cells), self.mesh.dimension))
        inward = np.zeros(reference.shape)
        stretch = np.zeros(len(cells))
        for block, slots, _ in self.mesh.by_block(cells):
            for side in np.unique(sides[slots]).tolist():
                own = slots[sides[slots] == side]
                reference[own], stretch[own] = block.shape.from_cube(cube[own], side if self.are_facets else None)
                inward[own] = block.shape.facet_gradients[side]
        points = self.mesh.points_in(cells, reference)
        volumes = np.abs(points.collect(lambda group, _: group.determinants)) * stretch * weights
        if not self.are_facets:
            return CellRule(points, volumes)
        outward = points.collect(
            lambda group, slots: -inward[slots, None] @ group.inverse_jacobians[:, 0], len(inward.T)
        )
        lengths = np.linalg.norm(outward, axis=1)
        return FacetRule(points, volumes * lengths, numbers, outward / lengths[:, None])


def _degree_of_map(order: int, is_affine: bool) -> int:
    """The degrees to add for a Jacobian that varies. Its higher terms fall off as fast as the geometry's error."""
    return 0 if is_affine else order + 1
