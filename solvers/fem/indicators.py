"""Each cell's error, extrapolated from the decay of its highest orthogonal modes.

See C. Mavriplis, Comput. Methods Appl. Mech. Eng. 116 (1994). Modes are polynomials that are orthonormal on the
reference cell. `states` holds rows of one field's coefficients. A class is the cells that share their shape functions.
"""

from functools import cache

import numpy as np

from pdsl.compiler.levelsets import Mask
from pdsl.fields.base import Floats
from pdsl.fields.divergent import NEAR
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL
from pdsl.numerics.mesh.reference import ReferenceCell
from pdsl.solvers.fem.basis import CellClass, ScalarBasis
from pdsl.solvers.fem.mesh import RefinedMesh

_FASTEST_DECAY = 0.05  # the least that a degree is taken to leave of the squared modes before it
_POLE_SIZE = 1e-6  # of the domain: the last cell at a pole, whose error has died away where the measure begins


def cell_errors(basis: ScalarBasis, states: Floats) -> Floats:
    """Returns each cell's part in the mean square error of the states."""
    squares = spectra(basis, states)
    highest = squares[:, -1]
    below = squares[:, -2]
    with np.errstate(all="ignore"):
        decay = np.clip(np.nan_to_num(highest / below), _FASTEST_DECAY, 1.0)
    # By symmetry the highest degree may be absent, so the one below counts too, unless that is only degree 0 or 1.
    if squares.shape[1] > 3:
        highest = np.maximum(highest, _FASTEST_DECAY * below)
    return np.asarray(decay * highest)


def spectra(basis: ScalarBasis, states: Floats) -> Floats:
    """Each cell's part in the mean square of the states, by degree, as (cells, degrees)."""
    found = np.zeros((len(basis.mesh.cells), basis.order + 1))
    for own in basis.classes:
        degrees = own.shapes.cell.to_orthonormal_modes(basis.order)[1]
        found[own.cells] = np.square(_modes(own, states)).mean(axis=0) @ np.eye(basis.order + 1)[degrees]
    return found * basis.cell_shares[:, None]


def layered_shares(basis: ScalarBasis, states: Floats) -> Floats:
    """For each cell, the share of its highest modes that varies only with the distance from one facet.

    It is near one in a boundary layer that the cell does not resolve. Of a cell on the boundary, only the facets that
    lie there count.
    """
    mesh = basis.mesh.cells
    counts = np.zeros((len(mesh), FACETS_PER_CELL), bool)
    counts.flat[mesh.boundary] = True
    counts[~counts.any(axis=1)] = True
    shares = np.zeros(counts.shape)
    for own in basis.classes:
        is_highest, profiles = _highest_profiles(own.shapes.cell, basis.order)
        modes = _modes(own, states)[..., is_highest]
        total = np.square(modes).sum(axis=(0, 2))[:, None] + np.finfo(float).tiny
        shares[own.cells, : len(profiles)] = np.square(modes @ profiles.T).sum(axis=0) / total
    return np.asarray((shares * counts).max(axis=1))


def beside_a_pole(mesh: RefinedMesh) -> Mask:
    """The cells in which a pressure's error is not measured, once the grading has gone deep enough to show a pole.

    A pole is a point at which the pressure is infinite.
    """
    sizes = mesh.widths[:, -1]
    return np.asarray((sizes < NEAR / 4) & (mesh.dimension == 2) & (sizes.min() < _POLE_SIZE))


def _modes(own: CellClass, states: Floats) -> Floats:
    """The coefficients of the modes in the cells of a class, as (states, cells, modes).

    A curved cell represents a function that is linear in space exactly, though it has modes of every degree there.
    So the nearest such function is left out, lest a rigid rotation pass for an error.
    """
    to_modes, degrees = own.shapes.cell.to_orthonormal_modes(own.shapes.order)
    modes = states[:, own.dofs] @ own.shapes.to_modes.T
    if own.block.order == own.shapes.order:
        linear = np.linalg.qr(to_modes[1:] @ own.block.offsets[own.in_block])[0]
        nearest = np.einsum("cmi,sci->scm", linear, np.einsum("cmi,scm->sci", linear, modes[..., 1:]))
        modes[..., 1:] -= nearest * (degrees[1:] > 1)
    return np.asarray(modes)


@cache
def _highest_profiles(cell: ReferenceCell, order: int) -> tuple[Mask, Floats]:
    """Which modes have the highest degree, and for each facet their unit combination that is constant along it."""
    to_modes, degrees = cell.to_orthonormal_modes(order)
    profiles = to_modes[degrees == order] @ cell.barycentric(cell.nodes(order)) ** order
    return degrees == order, (profiles / np.linalg.norm(profiles, axis=0)).T
