"""A coarse mesh after bisection, geometric grading and curving, and the recipe from which it can be made again.

Bisection follows the error. Grading toward corners, edges and layers, with a rising degree, makes the error fall
exponentially (I. Babuška and B. Q. Guo, Computational Mechanics 1, 1986).
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ngsolve
import numpy as np
from netgen import meshing
from scipy.spatial import cKDTree

from pdsl.compiler.levelsets import Mask
from pdsl.compiler.meshing import LabelledMesh
from pdsl.fields.base import Floats
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import CurvedMesh, MeshPoints
from pdsl.numerics.mesh.reference import Indices
from pdsl.results.work import Work
from pdsl.solvers.fem.to_field import MeshConverter

GRADING = 0.25  # each layer's share of the one before: near the best for a singular corner, and mild enough to curve
_PARENT_ORDER = 2  # of the curved mesh in which a graded cell's parent is looked up


@dataclass(frozen=True, eq=False)
class MeshRecipe:
    """`bisections` has the elements to cut in each round. Then come `layers` toward singular places and the `walls`."""

    order: int
    layers: int = 0
    bisections: tuple[Indices, ...] = ()
    walls: tuple[str, ...] = ()

    def saved(self) -> Work:
        cuts = [marked.astype(float) for marked in self.bisections]
        return {"order": self.order, "layers": self.layers, "bisections": cuts, "walls": list(self.walls)}

    @staticmethod
    def restored(saved: Work) -> "MeshRecipe":
        bisections = tuple(np.asarray(marked, np.intp) for marked in saved["bisections"])
        return MeshRecipe(int(saved["order"]), int(saved["layers"]), bisections, tuple(saved["walls"]))


class RefinedMesh:
    """`source` is NGSolve's mesh, in scaled coordinates, and `cells` the same in pdsl's terms and in physical ones."""

    def __init__(self, labelled: LabelledMesh, recipe: MeshRecipe) -> None:
        self.labelled = labelled
        self.recipe = recipe
        self.dimension = len(labelled.statement.space)

    @cached_property
    def source(self) -> Any:
        return self._build(self.recipe.order, self.recipe.layers)

    def _build(self, order: int, layers: int) -> Any:
        if self.dimension == 1:
            return _halved_segments(self.labelled.build(1), self.recipe.bisections)
        return self.labelled.build(order, layers, GRADING, self._bisect, self.recipe.walls)

    def _bisect(self, mesh: Any) -> None:
        for marked in self.recipe.bisections:
            flags = np.zeros(mesh.ne, bool)
            flags[marked] = True
            mesh.SetRefinementFlags(flags.tolist())
            mesh.Refine()

    @cached_property
    def converter(self) -> MeshConverter:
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

    @cached_property
    def centres(self) -> MeshPoints:
        blocks = self.cells.blocks
        return self.cells.joined([CellPoints(b, np.arange(len(b)), b.shape.centre[None, None]) for b in blocks])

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
    def _ungraded(self) -> Any:
        return self._build(_PARENT_ORDER, 0)

    @property
    def parent_count(self) -> int:
        """The number of elements that the next round of bisection chooses among."""
        return int(self._ungraded.ne)

    def parents(self, cells: Indices | Mask) -> Indices:
        """For each of these cells, the element that it was part of before the grading."""
        if self.parent_count == len(self.cells):
            return np.asarray(self.converter.elements[cells])
        points = (self.centres.positions[cells] - self.labelled.origin) / self.labelled.scale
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
    for (first, last), _ in coarse.GetPeriodicNodePairs(ngsolve.VERTEX):
        mesh.AddPointIdentification(vertices[first], vertices[last], 1, meshing.IdentificationType.PERIODIC)
    return ngsolve.Mesh(mesh)
