"""Builds a shape as part of an arrangement: the cells into which all its walls cut the box.

The statement's own expressions, evaluated at a point inside each cell, say whether the cell is kept and what it is made
of. So no inequality is translated into Boolean operations. Neighbours that are alike are then merged, which removes
the parts of walls that bound nothing. See Requicha and Voelcker, "Boolean operations in solid modeling: boundary
evaluation and merging algorithms", Proceedings of the IEEE 73 (1985).

A wall is a curve or surface that the mesh must follow, and `layout` has a recipe that makes each. The regions are the
inequalities that define the domain. A form is the branches that the statement's piecewise terms take at a point, so
cells of equal forms are alike. Coordinates are scaled to a box of unit size. `mass` is Open CASCADE's length, area or
volume.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from netgen import occ

from pdsl.compiler.meshing.frame import FINEST, TOLERANCE
from pdsl.compiler.meshing.layout import WallLayout
from pdsl.compiler.meshing.primitives import SKEW, Topology, as_array, box
from pdsl.fields.base import Floats
from pdsl.geometry.isolation import MeshingFailure

_ROOM = 0.0737  # of a side: no round number, so that the widened box touches nothing either
_EDGES = 12  # of a cell, the longest first
_ALONG = np.linspace(0.05, 0.97, 9)  # of an edge
_OFFSETS = 8.0 ** -np.arange(1, 7)  # from an edge, in its lengths: where points inside a cell are looked for
# Seven even angles in radians, from an arbitrary first one, so that none is likely to lie in a face of the cell.
_TURNS = 0.4 + np.arange(7) * 2 * np.pi / 7  # about an edge: the directions in which they are looked for


class Arrangement:
    """The cells of a layout's box, or of the solids of a CAD file, and which of them make up the domain.

    A `roomy` box is widened at the faces that the regions cut away. A ball that fills its box then touches nothing.
    """

    def __init__(self, layout: WallLayout, solids: Sequence[Topology] | None, roomy: bool) -> None:
        """Cuts the box or the solids by all walls, and classifies each cell by a point inside it.

        `solids` are those of a CAD file, or None for the box. For each cell it keeps the forms of three sets of terms:
        the regions' inequalities, the equations' coefficients (its material), and the conditions' data.
        """
        self._layout = layout
        self._dimension = layout.frame.dimension
        self._is_box = solids is None
        base = list(solids or [box(*_corners(layout, roomy))])
        self._cells = self._cells_of(occ.Glue([*base, *(recipe() for recipe in layout.recipes)]))
        points = np.array([self._point_in(cell) for cell in self._cells])
        self._regions = layout.forms(layout.region_terms, points)
        self._kept = layout.contains(points).tolist()
        self._materials = layout.forms(layout.volume_terms, points)
        self._conditions = layout.forms(layout.surface_terms, points)
        if not any(self._kept):
            raise MeshingFailure("the regions leave nothing of the domain")

    def cells(self, merged: bool) -> list[Topology]:
        """The faces or solids of the domain. Unless `merged`, every wall cuts right through it.

        So it does if merging would change the volume. A CAD file's solids are never merged.
        """
        kept = [cell for cell, is_kept in zip(self._cells, self._kept) if is_kept]
        if not merged or not self._is_box:
            return kept
        facets, has_surplus = self._facets()
        if not has_surplus:
            return kept
        cells = self._merged_faces(facets) if self._dimension == 2 else self._merged_solids(facets)
        before, after = (sum(cell.mass for cell in group) for group in (kept, cells))
        return cells if abs(after - before) <= FINEST * before else kept

    def _cells_of(self, shape: Topology) -> list[Topology]:
        """The distinct faces of a plane shape, or the solids of one in space."""
        return list(dict.fromkeys(shape.faces if self._dimension == 2 else shape.solids))

    def _facets(self) -> tuple[list[list[Topology]], bool]:
        """The facets that are needed, in groups that are alike, and whether any inside the domain is not.

        A facet is an edge of a plane cell, or a face of a solid one. It is surplus between two kept cells of one
        material. Facets are alike if they have the same forms on their sides, and so can be merged into one.
        """
        neighbours = defaultdict(list)
        for number, cell in enumerate(self._cells):
            for facet in dict.fromkeys(cell.edges if self._dimension == 2 else cell.faces):
                neighbours[facet].append(number)
        groups: dict[Hashable, list[Topology]] = defaultdict(list)
        has_surplus = False
        for facet, cells in neighbours.items():
            inner = [number for number in cells if self._kept[number]]
            if len(inner) == 2 and self._materials[inner[0]] == self._materials[inner[1]]:
                has_surplus = True
            elif inner:
                sides = [(self._materials[number], self._conditions[number]) for number in inner]
                beyond = [self._regions[number] for number in cells if not self._kept[number]]
                groups[frozenset(sides), tuple(beyond)].append(facet)
        return list(groups.values()), has_surplus

    def _merged_faces(self, facets: list[list[Topology]]) -> list[Topology]:
        """The faces of the domain, with neighbours of one material merged."""
        materials = defaultdict(list)
        for cell, material, is_kept in zip(self._cells, self._materials, self._kept):
            if is_kept:
                materials[material].append(cell)
        faces = [face for cells in materials.values() for face in occ.Compound(cells).UnifySameDomain().faces]
        # Merging also joins the edges along a line, so the places where a condition changes are put back.
        groups = defaultdict(set)
        for number, edges in enumerate(facets):
            for vertex in occ.Compound(edges).vertices:
                groups[vertex].add(number)
        joints = [occ.Vertex(vertex.p) for vertex, numbers in groups.items() if len(numbers) > 1]
        return self._cells_of(occ.Glue([*faces, *joints]))

    def _merged_solids(self, facets: list[list[Topology]]) -> list[Topology]:
        """The solids that the needed facets enclose, once those that are alike are merged."""
        faces = [face for group in facets for face in occ.Compound(group).UnifySameDomain().faces]
        sides = self._layout.frame.sides
        solids = self._cells_of(occ.Glue([box(-sides, 2 * sides), *faces]))
        solids = [solid for solid in solids if solid.bounding_box[0].x > -sides[0] / 2]  # less what surrounds the box
        points = np.array([self._point_in(solid) for solid in solids]).reshape(-1, 3)
        return [solid for solid, is_kept in zip(solids, self._layout.contains(points)) if is_kept]

    def _point_in(self, cell: Topology) -> Floats:
        """A point inside a cell.

        A cuboid, which has six faces, is convex, so its first candidate needs no test of distance.
        """
        is_convex = self._is_box and self._layout.is_rectilinear and len(cell.faces) == 6
        for point in _candidates(cell, self._dimension):
            if is_convex or cell.Distance(occ.Vertex(occ.Pnt(*point))) < TOLERANCE / 10:
                return point[: self._dimension]
        # A sliver that is too thin to be found goes by its centroid. If that matters, the mesh's labels will disagree.
        return as_array(cell.center)[: self._dimension]


def _corners(layout: WallLayout, roomy: bool) -> Floats:
    """The least and the greatest corner of the box to be cut.

    With `roomy`, each face of the box on which no sample point is in the domain is moved outward.
    """
    corners = np.array([np.zeros(layout.frame.dimension), layout.frame.sides])
    if not roomy or layout.is_rectilinear:
        return corners
    widened = corners.copy()
    for axis in range(layout.frame.dimension):
        for end, outward in enumerate((-1, 1)):
            face = layout.samples.copy()
            face[:, axis] = corners[end, axis] - outward * FINEST  # since a region may end right on the face
            if not layout.contains(face).any():
                widened[end, axis] += outward * _ROOM * layout.frame.sides[axis]
    return widened


def _candidates(cell: Topology, dimension: int) -> Iterator[Floats]:
    """Points that may lie inside a cell, and lie on no wall: near its centroid, between its edges, or beside them."""
    aside = FINEST / 3 * SKEW * (np.arange(3) < dimension)
    yield as_array(cell.center) + aside
    edges = [edge for edge in dict.fromkeys(cell.edges) if edge.mass > FINEST]  # that at a sphere's pole has no curve
    edges = sorted(edges, key=lambda edge: -edge.mass)[:_EDGES]
    # A thin cell is found between its edges.
    points = np.array(
        [[as_array(edge.Value(np.dot(edge.parameter_interval, [1 - s, s]))) for s in _ALONG] for edge in edges]
    )
    for point in points[:, len(_ALONG) // 2] if len(edges) >= dimension else ():
        distances = np.linalg.norm(points - point, axis=2)
        nearest = np.argsort(distances.min(axis=1))[:dimension]
        yield points[nearest, distances.argmin(axis=1)[nearest]].mean(axis=0) + aside
    for offset in _OFFSETS:
        for edge in edges:
            if offset * edge.mass < FINEST / 3:
                continue
            where = np.dot(edge.parameter_interval, [1 - SKEW[1], SKEW[1]])
            tangent = as_array(edge.Tangent(where))
            first = np.cross(tangent, SKEW if dimension == 3 else [0, 0, 1])
            second = np.cross(tangent, first)
            first = first / np.linalg.norm(first)
            second = second / np.linalg.norm(second)
            for turn in _TURNS if dimension == 3 else (0, np.pi):
                step = np.cos(turn) * first + np.sin(turn) * second
                yield as_array(edge.Value(where)) + offset * edge.mass * step
