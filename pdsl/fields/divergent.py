"""Finds where a field on a mesh has no finite mean square, as a pressure has where a wall's velocity jumps."""

import numpy as np

from pdsl.fields.mesh import MeshField
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.quadrature import cell_rule

# A field that grows as 1/r in a plane has the same mean square in each decade of r. One that is bounded, or grows as
# the stress at a crack does, has next to none in the cells below this share of the domain's size.
_TINY = 1e-5
_TELLING = 1e-3  # the share of the mean square, in those cells, that shows it
NEAR = 1e-3  # of the domain's size: cells within this distance of such a place are left out of the error


def divergent_cells(field: MeshField) -> Mask:
    """Marks the cells near the points at which the field's square cannot be integrated. Usually there are none.

    It looks only at plane meshes, at the last time. Such a point shows as tiny cells, left by refinement, that still
    hold a notable part of the field's variance. The measure of the error leaves the marked cells out.
    """
    mesh = field.mesh
    lower, upper = mesh.cell_bounds
    extent = np.linalg.norm(upper.max(axis=0) - lower.min(axis=0))
    is_tiny = mesh.sizes < _TINY * extent
    if mesh.dimension != 2 or not is_tiny.any():
        return np.zeros(len(mesh), bool)
    rule = cell_rule(mesh, field.order)
    values = field.on(rule.points, (), field.time[1].edges[-1] if field.time else None)
    squares = rule.weights * np.square(values - np.average(values, weights=rule.weights))
    by_cell = np.bincount(rule.points.cells, squares, len(mesh)) * is_tiny
    if not by_cell.sum() > _TELLING * squares.sum():
        return np.zeros(len(mesh), bool)
    centres = (lower + upper) / 2
    sources = centres[by_cell > _TELLING * by_cell.max()]
    distances = np.linalg.norm(centres[:, None] - sources, axis=2).min(axis=1)
    return np.asarray(distances < NEAR * extent)
