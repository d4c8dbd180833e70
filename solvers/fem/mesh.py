"""A coarse mesh after bisection, geometric grading and curving, and the recipe from which it can be made again.

Bisection follows the error. Grading toward corners, edges and layers, with a rising degree, makes the error fall
exponentially (I. Babuška and B. Q. Guo, Computational Mechanics 1, 1986).

The `labelled` mesh is the coarse one, with named subdomains and named pieces of its boundary and interfaces. Its
scaled coordinates X give the physical point `origin + scale * X`. Walls are pieces toward the whole of which the
mesh is graded. A cell's parent is the element that it was part of before the grading. A pass is one solve of the
whole problem at one accuracy.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import Any, NamedTuple

import ngsolve
import numpy as np
from netgen import meshing
from scipy import sparse
from scipy.spatial import cKDTree

from pdsl.compiler.levelsets import Mask
from pdsl.compiler.meshing import LabelledMesh
from pdsl.compiler.meshing.frame import TOLERANCE
from pdsl.compiler.orders import Unsupported
from pdsl.fields.base import Floats
from pdsl.geometry.simplices import netgen_elements, row_numbers
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import CurvedMesh, MeshPoints
from pdsl.numerics.mesh.quadrature import cell_rule
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.supernodal import minimum_degree
from pdsl.results.work import Work
from pdsl.solvers.fem.to_field import MeshConverter

GRADING = 0.25  # each layer's share of the one before: near the best for a singular corner, and mild enough to curve
NARROWEST = 1e-10  # of the domain: a cell that is narrower keeps too few digits of its own shape
_SCATTERED = 512  # points: enough for a coefficient's range and mean
_SCATTERED_DEGREE = 4  # of the rule that they are taken from
_PARENT_ORDER = 2  # of the curved mesh in which a graded cell's parent is looked up


@dataclass(frozen=True, eq=False)
class MeshRecipe:
    """`bisections` has the elements to cut in each round. Then come `layers` toward singular places and the `walls`.

    `order` is the degree of the polynomials, and of the curving.
    """

    order: int
    layers: int = 0
    bisections: tuple[Indices, ...] = ()
    walls: tuple[str, ...] = ()
    slack: float = 1.0  # by which the error may exceed a pass's target before the mesh is refined for it

    def saved(self) -> Work:
        """The recipe as a checkpoint holds it: its attributes by name, with lists for tuples."""
        return {**vars(self), "bisections": list(self.bisections), "walls": list(self.walls)}

    @staticmethod
    def restored(saved: Work) -> "MeshRecipe":
        bisections = tuple(np.asarray(marked, np.intp) for marked in saved["bisections"])
        return MeshRecipe(saved["order"], saved["layers"], bisections, tuple(saved["walls"]), saved["slack"])


class VertexOrdering(NamedTuple):
    """The vertices' `ranks` by minimum degree. `incidence` is 1 where a cell, by row, has a vertex, by column."""

    incidence: sparse.csr_array
    ranks: Indices
    column_lengths: Floats  # of a Cholesky factor with one unknown at each vertex, which show how compact a shape is


class RefinedMesh:
    """`source` is NGSolve's mesh, in scaled coordinates, and `cells` the same in pdsl's terms and in physical ones."""

    def __init__(self, labelled: LabelledMesh, recipe: MeshRecipe, clamped: Collection[str] = ()) -> None:
        """Keeps the recipe. The mesh is built when it is first used.

        `clamped` names the pieces on which all components of a vector are given. Their rims are graded too.
        """
        self._clamped = clamped  # the pieces whose rims are singular at any angle
        self.labelled = labelled
        self.recipe = recipe
        self.dimension = len(labelled.statement.space)

    @cached_property
    def source(self) -> Any:
        return self._build(self.recipe.order, self.recipe.layers)

    def _build(self, order: int, layers: int) -> Any:
        """Returns NGSolve's mesh after the recipe's bisections, with so many layers, curved to this order.

        If the grading spoils the match between periodic faces, it is left out.
        """
        if self.dimension == 1:
            return self._paired(_halved_segments(self.labelled.build(1), self.recipe.bisections))
        walls = self.recipe.walls
        try:
            return self.labelled.build(order, layers, GRADING, self._bisect, walls, self._clamped, self._paired)
        except Unsupported:
            if not layers:
                raise
        return self._build(order, 0)  # the grading has reached one face and not the other

    def _paired(self, mesh: Any) -> Any:
        """Returns the mesh with its periodic faces identified. Raises Unsupported if they do not match."""
        if not self.labelled.statement.periodic:
            return mesh
        if not self._identify_periodic_faces(mesh):
            raise Unsupported("its mesh differs between the two ends of a periodic coordinate")
        return ngsolve.Mesh(mesh.ngmesh)  # which reads the pairs

    def _identify_periodic_faces(self, mesh: Any) -> bool:
        """Pairs the vertices of opposite faces, as Netgen forgets in a copy. False if some have no partner."""
        statement = self.labelled.statement
        points = np.array(mesh.ngmesh.Coordinates())
        for number, name in enumerate(statement.periodic, 1):
            axis = statement.space.index(name)
            shift = np.eye(points.shape[1])[axis] * statement.length(name) / self.labelled.scale[axis]
            first, last = (np.flatnonzero(np.abs(points[:, axis] - end) < NARROWEST / 10) for end in (0, shift[axis]))
            if len(first) != len(last):  # a vertex at which the shape only touches a face has no partner
                facets = [{vertex.nr for vertex in element.vertices} for element in mesh.Elements(ngsolve.BND)]
                faces = [set(own.tolist()) for own in (first, last)]
                first, last = (
                    np.unique([v for own in facets if own <= face for v in own]).astype(np.intp) for face in faces
                )
            distances, partners = cKDTree(points[last]).query(points[first] + shift)
            if len(first) != len(last) or distances.max() > TOLERANCE or len(set(partners)) < len(first):
                return False
            for pair in zip(first.tolist(), last[partners].tolist()):
                ends = [meshing.PointId(vertex + 1) for vertex in pair]
                mesh.ngmesh.AddPointIdentification(*ends, number, meshing.IdentificationType.PERIODIC)
        return True

    def _bisect(self, mesh: Any) -> None:
        """Applies the recipe's rounds of bisection to an NGSolve mesh, in place."""
        self._identify_periodic_faces(mesh)  # so that both faces are cut alike
        for marked in self.recipe.bisections:
            flags = np.zeros(mesh.ne, bool)
            flags[marked] = True
            mesh.SetRefinementFlags(flags.tolist())
            mesh.Refine()

    @cached_property
    def converter(self) -> MeshConverter:
        """The copy of NGSolve's mesh into pdsl's own, with the named surfaces of a mesh file."""
        labelled = self.labelled
        named = labelled.statement.mesh.surfaces if labelled.statement.mesh else ()
        surfaces = {name: [side.piece.name for side in labelled.sides(name, {})] for name in named}
        return MeshConverter(self.source, max(self.recipe.order, 2), labelled.origin, labelled.scale, surfaces)

    @property
    def cells(self) -> CurvedMesh:
        return self.converter.mesh

    @cached_property
    def subdomains(self) -> Indices:
        """For each cell, the position of its subdomain among the labelled mesh's."""
        numbers = np.zeros(len(self.cells), np.intp)
        for number, subdomain in enumerate(self.labelled.subdomains):
            numbers[self.converter.mesh.parts[subdomain.name]] = number
        return numbers

    def region(self, names: tuple[str, ...], is_surface: bool) -> Any:
        """NGSolve's region of these subdomains or pieces."""
        return (self.source.Boundaries if is_surface else self.source.Materials)("|".join(names))

    def facets_on(self, pieces: Collection[str]) -> Indices:
        """The facets of `cells` that lie on these pieces. One on an interface is there from both sides."""
        return self.cells.facets_with(self.converter.vertices_on(pieces))

    @cached_property
    def centres(self) -> MeshPoints:
        blocks = self.cells.blocks
        return self.cells.joined([CellPoints(b, np.arange(len(b)), b.shape.centre[None, None]) for b in blocks])

    @cached_property
    def scattered(self) -> MeshPoints:
        """Gauss points that each stand for an equal share of the volume. In a coarse mesh some are repeated."""
        rule = cell_rule(self.cells, _SCATTERED_DEGREE)
        shares = np.cumsum(rule.weights) / rule.weights.sum()
        chosen = np.searchsorted(shares, (np.arange(_SCATTERED) + 0.5) / _SCATTERED)
        return self.cells.points_in(rule.points.cells[chosen], rule.points.reference[chosen])

    @cached_property
    def volumes(self) -> Floats:
        """Of each cell, in coordinates, by its map at the centre."""
        sizes = [
            np.abs(group.determinants[:, 0]) * group.block.shape.rule(0)[1].sum() for group, _ in self.centres.groups
        ]
        return np.concatenate(sizes)

    @cached_property
    def widths(self) -> Floats:
        """The principal widths of each cell in the scaled coordinates, the least first."""
        inverses = [group.inverse_jacobians[:, 0] * self.labelled.scale for group, _ in self.centres.groups]
        return 1 / np.linalg.svd(np.concatenate(inverses), compute_uv=False)

    @cached_property
    def vertex_ordering(self) -> VertexOrdering:
        """The order in which to eliminate the vertices. The linear solver also predicts its cost from it."""
        cells = self.cells
        rows = [
            np.repeat(start + np.arange(len(b)), b.vertices.shape[1]) for b, start in zip(cells.blocks, cells.starts)
        ]
        columns = np.unique(np.concatenate([block.vertices.ravel() for block in cells.blocks]), return_inverse=True)[1]
        incidence = sparse.csr_array((np.ones(len(columns)), (np.concatenate(rows), columns))).sign()
        ranks, filled = minimum_degree(sparse.csc_array(incidence.T @ incidence).sign())
        return VertexOrdering(incidence, ranks, np.diff(filled.indptr).astype(float))

    @cached_property
    def _ungraded(self) -> Any:
        """NGSolve's mesh after bisection and before grading, whose elements are the parents."""
        return self._build(_PARENT_ORDER, 0) if self.recipe.layers and self.can_grade else self.source

    @property
    def parent_count(self) -> int:
        """The number of elements that the next round of bisection chooses among."""
        return int(self._ungraded.ne)

    @property
    def can_grade(self) -> bool:
        """Netgen makes layers in a plane and in space."""
        return self.dimension > 1

    @cached_property
    def linings(self) -> dict[str, Indices]:
        """For each piece, by name, the elements before the grading that have a facet on it."""
        mesh = self._ungraded
        corners, _ = netgen_elements(mesh.ngmesh, self.dimension)
        facets, pieces = netgen_elements(mesh.ngmesh, self.dimension - 1)
        sides = [corners[:, list(chosen)] for chosen in combinations(range(self.dimension + 1), self.dimension)]
        found = row_numbers(facets[:, : self.dimension], np.concatenate(sides))
        owners = np.tile(np.arange(len(corners)), len(sides))[found >= 0]
        names = np.array(mesh.GetBoundaries())[pieces[found[found >= 0]]]
        return {piece.name: owners[names == piece.name] for piece in self.labelled.pieces}

    def shares_cells_with(self, other: "RefinedMesh") -> bool:
        """Whether the two differ only in their degrees."""
        ours, theirs = self.recipe, other.recipe
        same_cuts = list(map(id, ours.bisections)) == list(map(id, theirs.bisections))
        return same_cuts and ours.walls == theirs.walls and len(self.cells) == len(other.cells)

    def parents(self, cells: Indices | Mask) -> Indices:
        """For each of these cells, the element that it was part of before the grading."""
        return np.asarray(self._parents[cells])

    @cached_property
    def _parents(self) -> Indices:
        """For each cell, the number of the ungraded element that holds its centre."""
        if self.parent_count == len(self.cells):
            return self.converter.elements
        points = (self.centres.positions - self.labelled.origin) / self.labelled.scale
        found = np.array(self._ungraded(*points.T)["nr"], np.intp)
        if (found < 0).any():  # a thin cell may lie between two approximations of a curved boundary
            found[found < 0] = cKDTree(self._parent_values(ngsolve.CF(_AXES[: self.dimension]))).query(
                points[found < 0]
            )[1]
        return found

    def depths(self, cells: Indices | Mask) -> Floats:
        """How many layers of the grading each of these cells lies below its parent, about."""
        if self.parent_count == len(self.cells):
            return np.zeros(len(self.cells))[cells]
        jacobians = self._parent_values(ngsolve.specialcf.JacobianMatrix(self.dimension))[self.parents(cells)]
        widths = np.linalg.svd(jacobians.reshape(-1, self.dimension, self.dimension), compute_uv=False)[:, -1]
        return np.asarray(np.log(self.widths[cells, 0] / widths) / np.log(GRADING))

    def _parent_values(self, function: Any) -> Floats:
        """Returns a coefficient function at the centre of each ungraded element, with a row for each."""
        centre = ngsolve.IntegrationRule([(1 / (self.dimension + 1),) * 3], [1.0])
        return np.asarray(function(self._ungraded.MapToAllElements(centre, ngsolve.VOL)))


_AXES = (ngsolve.x, ngsolve.y, ngsolve.z)


def _halved_segments(coarse: Any, bisections: tuple[Indices, ...]) -> Any:
    """NGSolve cannot refine a mesh of a line, so it is made anew. The coarse vertices keep their numbers."""
    if not bisections:
        return coarse
    places = [vertex.point[0] for vertex in coarse.vertices]
    segments = [(*(v.nr for v in element.vertices), element.index) for element in coarse.Elements(ngsolve.VOL)]
    for marked in bisections:
        for number in marked.tolist():
            first, last, index = segments[number]
            segments[number] = (first, len(places), index)
            segments.append((len(places), last, index))
            places.append((places[first] + places[last]) / 2)
    mesh = meshing.Mesh(dim=1)
    vertices = [mesh.Add(meshing.MeshPoint(meshing.Pnt(place, 0, 0))) for place in places]
    for first, last, index in segments:
        mesh.Add(meshing.Element1D([vertices[first], vertices[last]], index=index + 1))
        mesh.SetMaterial(index + 1, coarse.GetMaterials()[index])
    for element in coarse.Elements(ngsolve.BND):
        mesh.Add(meshing.Element0D(vertices[element.vertices[0].nr], index=element.index + 1))
        mesh.SetBCName(element.index, element.mat)
    return ngsolve.Mesh(mesh)
