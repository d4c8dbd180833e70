"""The fans of cells around the ridges of a mesh: its vertices in the plane, and its edges in space.

A ridge is where two facets (sides) of a cell meet, and its fan is all the cells around it. Fans serve to find the
corners at which a solution is singular. Facet k of cell c has the number FACETS_PER_CELL * c + k.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh, MeshPoints
from pdsl.numerics.mesh.quadrature import FacetRule
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.polynomials import Floats


@dataclass(frozen=True, eq=False)
class Fans:
    """A row for each cell at each ridge, sorted by `ridges`, which numbers them.

    Each row has the cell's two `facets` that meet there, and the reference coordinates of the ridge's two `ends`.
    """

    mesh: CurvedMesh
    ridges: Indices
    facets: Indices
    ends: Floats

    @staticmethod
    def around(mesh: CurvedMesh, marked: Indices) -> "Fans":
        """The whole fans of the ridges that bound any of the marked facets."""
        vertices, facets, ends = map(np.concatenate, zip(*_cell_ridges(mesh)))
        ridges = np.unique(vertices.min(axis=1) * (vertices.max() + 1) + vertices.max(axis=1), return_inverse=True)[1]
        rows = np.flatnonzero(np.isin(ridges, ridges[np.isin(facets, marked).any(axis=1)]))
        rows = rows[np.argsort(ridges[rows], kind="stable")]
        return Fans(mesh, ridges, facets, ends)[rows]

    def __len__(self) -> int:
        return len(self.ridges)

    def __getitem__(self, rows: Indices) -> "Fans":
        """These rows alone, with their ridges numbered afresh from zero."""
        return Fans(self.mesh, np.unique(self.ridges[rows], return_inverse=True)[1], self.facets[rows], self.ends[rows])

    @property
    def cells(self) -> Indices:
        """The cell of each row."""
        return self.facets[:, 0] // FACETS_PER_CELL

    def along(self, share: float) -> MeshPoints:
        """In each row's cell, the point at the fraction `share` of the way along the ridge."""
        return self.mesh.points_in(self.cells, self.ends[:, 0] + share * (self.ends[:, 1] - self.ends[:, 0]))

    @cached_property
    def middles(self) -> MeshPoints:
        """The midpoint of each row's ridge, as a point of that row's cell."""
        return self.along(0.5)

    def on_facet(self, side: int) -> FacetRule:
        """The ridges' midpoints, with unit weights and the outward normal of each row's facet number `side`, 0 or 1.

        A shape's `facet_gradients` are its inward normals in reference coordinates. The inverse Jacobian of the cell's
        map carries them into space.
        """
        inward = np.zeros((len(self), self.mesh.dimension))
        for block, slots, _ in self.mesh.by_block(self.cells):
            inward[slots] = block.shape.facet_gradients[self.facets[slots, side] % FACETS_PER_CELL]
        outward = self.middles.collect(
            lambda group, slots: -inward[slots, None] @ group.inverse_jacobians[:, 0], self.mesh.dimension
        )
        normals = outward / np.linalg.norm(outward, axis=1, keepdims=True)
        return FacetRule(self.middles, np.ones(len(self)), self.facets[:, side], normals)


def _cell_ridges(mesh: CurvedMesh) -> list[tuple[Indices, Indices, Floats]]:
    """For each ridge of each shape of cell: its first and last vertex, its two facets and its ends, in every cell.

    A block holds the cells of one shape, and `facet_corners` lists the shape's corners on each facet. The collapsed top
    of a pyramid is not among `mesh.facets`, and its ridges are left out.
    """
    has_area = np.zeros(len(mesh) * FACETS_PER_CELL, bool)
    has_area[mesh.facets] = True
    found = []
    for block, start in zip(mesh.blocks, mesh.starts):
        on_facets = block.shape.facet_corners
        for pair in combinations(range(len(on_facets)), 2):
            corners = np.intersect1d(on_facets[pair[0]], on_facets[pair[1]])
            if len(corners) == mesh.dimension - 1:
                facets = (start + np.arange(len(block)))[:, None] * FACETS_PER_CELL + pair
                kept = has_area[facets].all(axis=1)
                ends = np.tile(block.shape.corners[corners[[0, -1]]], (kept.sum(), 1, 1))
                found.append((block.vertices[kept][:, corners[[0, -1]]], facets[kept], ends))
    return found
