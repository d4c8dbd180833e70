"""A coarse mesh of Netgen's, with a copy of second order in arrays, from which its labels are worked out.

A piece is one of Netgen's boundary regions, and a subdomain one of its material regions. Netgen counts from one, and
the arrays from zero.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import ngsolve
import numpy as np
from netgen import meshing

from pdsl.compiler.levelsets import Indices
from pdsl.compiler.meshing.frame import TOLERANCE
from pdsl.compiler.meshing.mending import relax
from pdsl.fields.base import Floats
from pdsl.geometry.simplices import (
    TRIANGLE_EDGES,
    cell_block,
    find_facets,
    netgen_elements,
    region_names,
)
from pdsl.numerics.mesh.mesh import CurvedMesh

_ROUNDING = 1e-10  # of the domain, in a coefficient of a displacement


@dataclass(frozen=True, eq=False)
class CoarseMesh:
    """Netgen's mesh, with arrays that describe it.

    `cells` has Netgen's elements, and its `subdomains` are their indices from zero.

    Each of Netgen's boundary elements is one of the `facets`, and lies in one of the `pieces`, by number. `surfaces`
    has the pieces of each surface that a file names. A mesh with no geometry is curved by its `displacement`, which
    takes the order.
    """

    netgen: Any
    cells: CurvedMesh
    facets: Indices
    pieces: Indices
    surfaces: dict[str, Indices] = field(default_factory=dict)
    displacement: Callable[[int], ngsolve.GridFunction] | None = None
    has_geometry: bool = True
    _untangled: dict[bytes, Floats] = field(default_factory=dict)  # the last refinement's vertices, by their digest

    @staticmethod
    def of(mesh: Any) -> "CoarseMesh":
        """Wraps a mesh that Netgen has generated. It puts the mid-edge nodes of the copy on the true geometry."""
        dimension = mesh.dim
        copy = mesh.Copy()
        if dimension > 1:
            copy.SecondOrder()
        nodes, subdomains = netgen_elements(copy, dimension)
        block = cell_block(copy.Coordinates(), nodes, TRIANGLE_EDGES if dimension == 2 else None)
        cells = CurvedMesh((block,), subdomains)
        corners, pieces = netgen_elements(mesh, dimension - 1)
        names = np.array(region_names(mesh, dimension - 1)) if dimension > 1 else np.array([])
        surfaces = {str(name): np.flatnonzero(names == name) for name in set(names) - {"default"}}
        return CoarseMesh(mesh, cells, find_facets(cells, corners[:, :dimension]), pieces, surfaces)

    @property
    def points(self) -> Floats:
        return np.array(self.netgen.Coordinates())

    def copy(self) -> Any:
        """A copy of Netgen's mesh, with the pairs of periodic vertices that Netgen's own copy forgets."""
        copy = self.netgen.Copy()
        points = self.points
        for first, second, *_ in self.netgen.GetIdentifications():
            axis = int(np.abs(points[second.nr - 1] - points[first.nr - 1]).argmax())
            copy.AddPointIdentification(first, second, axis + 1, meshing.IdentificationType.PERIODIC)
        return copy

    def untangle(self, mesh: ngsolve.Mesh) -> None:
        """Mends a refinement of this mesh, whose new vertices on curved surfaces may have folded elements.

        Only vertices are moved, so the elements keep their numbers. The moves do not depend on the order of a pass.
        """
        if mesh.ne == len(self.cells) or not self.has_geometry or not self._is_curved:
            return
        points = mesh.ngmesh.Coordinates()
        key = hashlib.sha256(points.tobytes()).digest()
        if key not in self._untangled:
            relax(mesh)
            mesh.Curve(1)
            self._untangled.clear()
            self._untangled[key] = points.copy()
        points[:] = self._untangled[key]

    @cached_property
    def _is_curved(self) -> bool:
        (block,) = self.cells.blocks
        straight = block.shape.barycentric(block.shape.nodes(block.order)) @ self.points[block.vertices]
        return bool(np.abs(block.nodes - straight).max() > TOLERANCE)

    def without_geometry(self, refined: ngsolve.Mesh) -> "CoarseMesh":
        """The same mesh, curved by the displacement that the geometry gives this refinement of it as it now stands."""
        if not self.has_geometry:
            return self
        displacement = partial(_displacement_to_geometry, refined.ngmesh.Copy()) if self._is_curved else None
        return replace(self, displacement=displacement, has_geometry=False)

    def curve(self, mesh: ngsolve.Mesh, order: int) -> None:
        """Bends a copy of this mesh, or a refinement of it, to the shape.

        `order` is the polynomial degree of the curved elements. A file's mesh has only its own displacement, of degree
        2.
        """
        if self.displacement is not None:
            mesh.UnsetDeformation()
            coarse = self.displacement(max(order, 2))
            deformation = ngsolve.GridFunction(ngsolve.VectorH1(mesh, order=coarse.space.components[0].globalorder))
            if mesh.ne == len(self.cells):
                deformation.vec.data = coarse.vec
            else:
                deformation.Set(coarse)
                _keep_faces_flat(coarse, deformation)
            mesh.SetDeformation(deformation)
        elif mesh.dim > 1 and self.has_geometry:
            mesh.Curve(order)


def _displacement_to_geometry(netgen: Any, order: int) -> ngsolve.GridFunction:
    """What moves straight tetrahedra onto those that Netgen curves to this order. It is zero at the vertices."""
    straight, curved = (ngsolve.Mesh(netgen.Copy()) for _ in range(2))
    curved.Curve(order)
    displacement, position = (ngsolve.GridFunction(ngsolve.VectorH1(own, order=order)) for own in (straight, curved))
    position.Set(ngsolve.CF((ngsolve.x, ngsolve.y, ngsolve.z)))
    for ours, theirs in zip(displacement.components, position.components):  # the basis is hierarchical
        ours.vec.FV().NumPy()[straight.nv :] = theirs.vec.FV().NumPy()[straight.nv :]
    return displacement


def _keep_faces_flat(coarse: ngsolve.GridFunction, refined: ngsolve.GridFunction) -> None:
    """Makes each component of a refined displacement exactly zero on the pieces on which the coarse one vanishes.

    The search for points in thin cells leaves small errors, by which a face would miss the plane that it is known by.
    """

    def on_piece(part: ngsolve.GridFunction, number: int) -> Any:
        """Which coefficients belong to a piece."""
        mesh = part.space.mesh
        mask = ngsolve.BitArray([own == number for own in range(len(mesh.GetBoundaries()))])
        return np.fromiter(part.space.GetDofs(ngsolve.Region(mesh, ngsolve.BND, mask)), bool)

    for number in range(len(coarse.space.mesh.GetBoundaries())):
        before, after = (on_piece(own.components[0], number) for own in (coarse, refined))
        for old, new in zip(coarse.components, refined.components):
            if np.abs(old.vec.FV().NumPy()[before]).max(initial=0.0) < _ROUNDING:
                new.vec.FV().NumPy()[after] = 0.0
