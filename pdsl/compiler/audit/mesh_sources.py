"""What sources at points and along lines add to the balances of a mesh's cells, since quadrature cannot see them.

A source's `place` fixes two or three coordinates, and its `strength` is the factor of its impulses.
"""

import numpy as np

from pdsl.compiler.audit.mesh_samples import MeshSnapshot, SettledKernel
from pdsl.compiler.point_sources import PointSource
from pdsl.fields.base import Floats
from pdsl.language.statement import NEARNESS
from pdsl.numerics.mesh.quadrature import CellRule
from pdsl.numerics.polynomials import composite_gauss

_GAUSS_POINTS = 4  # along a line, between the ends of the cells that it passes


def source_sums(snapshot: MeshSnapshot, source: PointSource) -> tuple[Floats, Floats]:
    """For each cell: the part of the source that is counted in it, and the size of the part that touches it.

    The cells around a source share it in proportions that only the field's singularity tells. So the second is allowed
    on any border between them.
    """
    statement = snapshot.answer.statement
    mesh = snapshot.mesh
    hair = NEARNESS * max(map(statement.length, statement.space))
    lower, upper = mesh.cell_bounds
    place = np.array([source.place.get(name, np.nan) for name in statement.space])
    cells = np.flatnonzero(~((place < lower - hair) | (upper + hair < place)).any(axis=1))
    positions = place[None]
    weights = np.ones(1)
    for axis in np.flatnonzero(np.isnan(place)):
        along, weights = composite_gauss(np.union1d(lower[cells, axis], upper[cells, axis]), _GAUSS_POINTS)
        positions = np.where(np.isnan(place), along[:, None], place)
    located = mesh.locate(positions)
    is_inside = located.excess < NEARNESS**0.5
    points = mesh.points_in(located.cells[is_inside], located.reference[is_inside])
    kernel = SettledKernel(snapshot.materials, [source.strength * statement.volume_element])
    amounts = snapshot.values(kernel, CellRule(points, weights[is_inside]))[0] * weights[is_inside]
    places = positions[is_inside]
    touches = ((lower[cells, None] - hair <= places) & (places <= upper[cells, None] + hair)).all(axis=2)
    touching = np.zeros(len(mesh))
    touching[cells] = touches @ np.abs(amounts)
    return np.bincount(points.cells, amounts, len(mesh)).astype(float), touching
