"""Copies an NGSolve mesh into pdsl's own, by sampling its map at the Lagrange nodes of every element.

Both have the same reference cells, so a function's values at `mapped(mesh.nodes(order))` are those of a `MeshField`.

A block holds the cells of one shape that are all straight or all curved. Parts and surfaces are named sets of cells
and of facets.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import ngsolve
import numpy as np
from numpy.typing import NDArray

from pdsl.fields.base import Floats
from pdsl.geometry.simplices import netgen_elements
from pdsl.numerics.mesh.mapping import CellBlock
from pdsl.numerics.mesh.mesh import CurvedMesh, MeshPoints
from pdsl.numerics.mesh.reference import SHAPES, Indices

# For each type of element: our shape, and which of NGSolve's vertices is at each of its corners.
_ELEMENTS = {
    "SEGM": ("segment", (1, 0)),
    "TRIG": ("triangle", (2, 0, 1)),
    "QUAD": ("quadrilateral", (0, 3, 1, 2)),
    "TET": ("tetrahedron", (3, 0, 1, 2)),
    "PRISM": ("prism", (2, 5, 0, 3, 1, 4)),
    "HEX": ("hexahedron", (0, 4, 3, 7, 1, 5, 2, 6)),
    "PYRAMID": ("hexahedron", (0, 4, 3, 4, 1, 4, 2, 4)),
}
_STRAIGHT = 1e-14  # of the coordinates' size: a cell that departs from its corners' map by less is not curved


def _elements_by_type(source: ngsolve.Mesh) -> dict[str, Indices]:
    """The numbers of the elements of each of NGSolve's types."""
    if source.dim == 1:
        return {"SEGM": np.arange(source.ne)}
    codes = (source.ngmesh.Elements2D() if source.dim == 2 else source.ngmesh.Elements3D()).NumPy()["type"]
    firsts = np.sort(np.unique(codes, return_index=True)[1]).tolist()
    return {source[ngsolve.ElementId(ngsolve.VOL, n)].type.name: np.flatnonzero(codes == codes[n]) for n in firsts}


def element_type(block: CellBlock) -> str:
    """NGSolve's name for the cells of a block."""
    names = (kind for kind, (shape, _) in _ELEMENTS.items() if shape == block.shape.name)
    return "PYRAMID" if block.is_collapsed else next(names)


class MeshConverter:
    """Makes `mesh`, a copy of an NGSolve mesh as it is now curved.

    `elements[cell]` is NGSolve's number of each cell. The subdomains are its indices of materials, and the parts and
    surfaces have its names, unless `surfaces` lists the boundary regions that make up each. The point X of NGSolve's
    mesh is `origin + scale * X` of the copy. Make a new converter after refining, curving or deforming the mesh.
    """

    def __init__(
        self,
        source: ngsolve.Mesh,
        geometry_order: int | None = None,
        origin: Floats | float = 0.0,
        scale: Floats | float = 1.0,
        surfaces: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        """Copies the mesh. `geometry_order` is the degree of the copy's curved cells, by default that of the source."""
        self._origin = origin
        self._scale = scale
        self.source = source
        self._point_type = source.MapToAllElements(ngsolve.IntegrationRule([(0, 0, 0)], [0]), ngsolve.VOL)[:1].copy()
        nodes, materials = netgen_elements(source.ngmesh, source.dim)
        by_type = _elements_by_type(source)
        self._is_pyramid = np.isin(np.arange(source.ne), by_type.get("PYRAMID", []))
        order = geometry_order or max(source.GetCurveOrder(), 1)
        found = [pair for kind, own in by_type.items() for pair in self._blocks(kind, own, nodes[own], order)]
        self.elements: Indices = np.concatenate([elements for _, elements in found])
        unnamed = CurvedMesh(tuple(block for block, _ in found), materials[self.elements])
        self.mesh = replace(unnamed, parts=self._parts(unnamed), surfaces=self._surfaces(unnamed, surfaces))

    def mapped(self, points: MeshPoints) -> NDArray[Any]:
        """Points within `mesh` as the array at which NGSolve evaluates a CoefficientFunction."""
        return self._mapped(self.elements[points.cells], points.reference)

    def _mapped(self, elements: Indices, reference: Floats) -> NDArray[Any]:
        """Returns NGSolve's array of points, for an element's number and a row of reference coordinates for each."""
        points = np.repeat(self._point_type, len(elements))
        points["nr"] = elements
        for name, column in zip("xyz", reference.T):
            points[name] = column
        pyramids = self._is_pyramid[elements]
        for name in "xy":  # our pyramid is a cube with its top collapsed
            points[name][pyramids] *= 1 - points["z"][pyramids]
        return points

    def _blocks(self, kind: str, elements: Indices, vertices: Indices, order: int) -> list[tuple[CellBlock, Indices]]:
        """The straight and the curved elements of one type, given by their numbers and rows of vertices."""
        name, corners = _ELEMENTS[kind]
        shape = SHAPES[name]
        vertices = vertices[:, corners]
        position = ngsolve.CoefficientFunction((ngsolve.x, ngsolve.y, ngsolve.z)[: shape.dimension])

        def nodes(own_order: int) -> Floats:
            """Returns the physical positions of the Lagrange nodes of this order, as (elements, nodes, coordinates)."""
            reference = shape.nodes(own_order)
            points = self._mapped(np.repeat(elements, len(reference)), np.tile(reference, (len(elements), 1)))
            return self._origin + self._scale * position(points).reshape(len(elements), len(reference), shape.dimension)

        straight_nodes = nodes(1)
        curved_nodes = nodes(order)
        departure = np.abs(shape.basis(1, shape.nodes(order))[0] @ straight_nodes - curved_nodes).max(axis=(1, 2))
        is_curved = departure > _STRAIGHT * np.abs(straight_nodes).max(axis=(1, 2))
        choices = ((1, straight_nodes, ~is_curved), (order, curved_nodes, is_curved))
        return [(CellBlock(shape, p, at[own], vertices[own]), elements[own]) for p, at, own in choices if own.any()]

    def _parts(self, mesh: CurvedMesh) -> dict[str, Indices]:
        """Returns the cells of each of NGSolve's materials, by name."""
        names = np.array(self.source.GetMaterials())[mesh.subdomains]
        return {str(name): np.flatnonzero(names == name) for name in np.unique(names)}

    def _surfaces(self, mesh: CurvedMesh, regions: Mapping[str, Collection[str]] | None) -> dict[str, Indices]:
        """Returns the facets of each surface. `regions` lists the boundary regions of each; with None, each is its
        own.
        """
        if regions is not None and not regions:
            return {}
        regions = regions or {name: [name] for name in self._boundary_vertices}
        return {name: mesh.facets_with(self.vertices_on(own)) for name, own in regions.items()}

    def vertices_on(self, regions: Collection[str]) -> Indices:
        """Returns the vertices of each facet in these boundary regions, in rows as long as a quadrilateral's."""
        return np.array([row for region in regions for row in self._boundary_vertices[region]]).reshape(-1, 4)

    @cached_property
    def _boundary_vertices(self) -> dict[str, list[list[int]]]:
        by_name = defaultdict(list)
        for element in self.source.Elements(ngsolve.BND):
            vertices = [vertex.nr for vertex in element.vertices]
            by_name[element.mat].append((vertices * 4)[:4])
        return by_name
