"""Checks that the cells of a shape fill it once, and are joined wherever they touch.

A facet is a side of a cell, and facet k of cell c has the number FACETS_PER_CELL * c + k. `mesh.opposite` gives the
same facet from the other side, or -1. `on_facets` gives a point and the outward normal of each facet. A located point's
`excess` is negative if it lies inside a cell. `mesh.sizes` are the cells' diameters.
"""

import numpy as np

from pdsl.geometry.shape import Shape, ShapeError
from pdsl.geometry.simplices import cell_centres, facet_vertices, find_facets, inverted_cells, on_facets, row_numbers
from pdsl.numerics.mesh.jacobian_bounds import distorted_cells
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL
from pdsl.numerics.polynomials import Floats

_FLATTEST = 1e-12  # volume over the longest side to the power of the dimension: a flatter cell is flat but for rounding
_DEEP_FOLD = -1.0  # of a cell's mean determinant
_PROBE = 1e-5  # of a cell: how far beyond a facet of the boundary another cell is looked for


def checked(shape: Shape) -> Shape:
    """The shape itself, unless it is tangled, overlaps itself, or has a named surface that is no part of it."""
    mesh = shape.mesh
    centres, volumes = cell_centres(mesh)
    _refuse(centres[volumes <= _FLATTEST * mesh.sizes**shape.dimension], "it is tangled: an element is flat")
    # Nothing is computed on the mesh of a CAD file, which is meshed afresh. It only has to hold the shape's points.
    folded = inverted_cells(mesh) if shape.cad is None else distorted_cells(mesh, _DEEP_FOLD)
    _refuse(centres[folded], "it is tangled: a curved element folds over")
    vertices = facet_vertices(mesh, mesh.facets)
    first = row_numbers(vertices, vertices)
    crowded = mesh.facets[np.bincount(first)[first] > 2]
    _refuse(centres[crowded // FACETS_PER_CELL], "it is tangled: more than two elements share a face")
    inner = mesh.facets[mesh.opposite[mesh.facets] > mesh.facets]
    points, normals = on_facets(mesh, inner)
    agree = np.einsum("fi,fi->f", normals, on_facets(mesh, mesh.opposite[inner])[1]) > 0
    _refuse(points[agree], "it is tangled: an element is turned inside out")
    points, normals = on_facets(mesh, mesh.boundary)
    beyond = points + _PROBE * mesh.sizes[mesh.boundary // FACETS_PER_CELL, None] * normals
    _refuse(
        points[mesh.locate(beyond).excess < 0],
        "elements overlap, or touch without sharing their nodes, so that nothing would pass between them",
        " Merge the parts before meshing them.",
    )
    for name, facets in shape.surfaces.items():
        if (facets < 0).any() or (find_facets(mesh, facets) < 0).any():
            raise ShapeError(f"its surface '{name}' is not made of the faces of its elements.")
    return shape


def describe(point: Floats) -> str:
    return ", ".join(f"{name} = {value:.6g}" for name, value in zip("xyz", point))


def _refuse(points: Floats, fault: str, advice: str = "") -> None:
    """Raises a ShapeError that places the fault at the first of these points, if there are any."""
    if len(points):
        raise ShapeError(f"{fault} near {describe(points[0])}.{advice}")
