"""The exponents of the singularities of an elliptic system at the tip of a wedge.

Solutions r^e f(theta) of the principal part are the eigenpairs of a quadratic pencil (V. A. Kondratiev, Trudy Moskov.
Mat. Obshch. 16, 1967). It is discretised by Galerkin's method in the angle, with one polynomial in each material
(D. Leguillon and E. Sanchez-Palencia, Computation of Singular Solutions in Elliptic Problems and Elasticity, 1987).

They tell how strongly a solution is singular at a corner of a mesh: its gradient grows as r^(e - 1). The wedge is made
of sectors, one for each material, between rays from the tip.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from pdsl.numerics.mesh.reference import SHAPES
from pdsl.numerics.polynomials import Floats

_DEGREE = 14  # in the angle, which gives four digits over a full turn
_WHOLE = 0.02  # so near to a whole number, an exponent is that of a polynomial, at a kink such as curved cells leave
_INVOLVED = 1e-3  # of a mode's largest component: a field with less takes no part in it


@dataclass(frozen=True)
class Sector:
    """One material between two angles. `stiffness[i, a, j, b]` is flux (i, a) per slope of field j along axis b.

    `rays` are the indices of the rays at its two ends. Sectors that share a ray are continuous across it.
    """

    angles: tuple[float, float]
    rays: tuple[int, int]
    stiffness: Floats


def least_exponents(sectors: Sequence[Sector], constraints: Sequence[Floats], below: float = 1.0) -> Floats:
    """For each field, the least exponent e of the modes r^e that it takes part in, or `below` if none is less.

    Whole exponents do not count, since their modes are polynomials.

    `constraints` has a matrix for each ray, whose rows are the combinations of the fields that are prescribed on it.
    """
    count = len(sectors[0].stiffness)
    nodes = len(constraints) + len(sectors) * (_DEGREE - 1)
    diagonal = np.mean([np.einsum("iaia->i", sector.stiffness) for sector in sectors], axis=0)
    if not (np.isfinite(diagonal) & (diagonal != 0)).all():
        return np.ones(count)
    pencil = np.zeros((3, nodes, count, nodes, count))
    for number, sector in enumerate(sectors):
        inner = len(constraints) + number * (_DEGREE - 1) + np.arange(_DEGREE - 1)
        gather = np.eye(nodes)[[sector.rays[0], *inner, sector.rays[1]]]
        pencil += np.einsum("pm,cpiqj,qn->cminj", gather, _sector_pencil(sector), gather, optimize=True)
    pencil /= diagonal[:, None, None]
    free = [scipy.linalg.null_space(rows) if len(rows) else np.eye(count) for rows in constraints]
    basis = scipy.linalg.block_diag(*free, np.eye((nodes - len(constraints)) * count))
    constant, linear, quadratic = basis.T @ pencil.reshape(3, nodes * count, -1) @ basis
    size = len(constant)
    companion = np.vstack([np.eye(size, 2 * size, size), -np.linalg.solve(quadratic, np.hstack([constant, linear]))])
    exponents, vectors = np.linalg.eig(companion)
    is_singular = (exponents.real > 0) & (exponents.real < below)
    is_singular &= np.abs(exponents.real - exponents.real.round()) > _WHOLE
    amplitudes = np.abs(basis @ vectors[:size, is_singular]).reshape(nodes, count, -1).max(axis=0)
    takes_part = amplitudes > _INVOLVED * amplitudes.max(axis=0)
    return np.where(takes_part, exponents.real[is_singular], below).min(axis=1, initial=below)


def _sector_pencil(sector: Sector) -> Floats:
    """One sector's Galerkin matrices for the terms in 1, e and e^2, as (3, test node, field, trial node, field)."""
    segment = SHAPES["segment"]
    # The extra degrees are for the sines and cosines that multiply the two polynomials.
    points, weights = segment.rule(2 * _DEGREE + 6)
    start, end = sector.angles
    values, slopes = segment.basis(_DEGREE, points, [(), (0,)])
    angles = start + (end - start) * points[:, 0]
    # The gradient of r^e f is r^(e - 1) (e radial + around). Both parts are (points, nodes, axes).
    radial = np.column_stack([np.cos(angles), np.sin(angles)])[:, None] * values[..., None]
    around = np.column_stack([-np.sin(angles), np.cos(angles)])[:, None] * slopes[..., None] / (end - start)

    def form(test: Floats, trial: Floats) -> Floats:
        """The integral over the angle of the stiffness between a test gradient and a trial gradient."""
        products = np.tensordot(test * (abs(end - start) * weights)[:, None, None], trial, (0, 0))
        return np.einsum("paqb,iajb->piqj", products, sector.stiffness)

    return np.array([form(around, around), form(around, radial) - form(radial, around), -form(radial, radial)])
