"""Proves curved cells valid, by Bernstein bounds on the Jacobian determinant of their maps.

See A. Johnen, J.-F. Remacle and C. Geuzaine, "Geometrical validity of curvilinear finite elements", J. Comput. Phys.
233 (2013). A polynomial lies between the least and the greatest of its Bernstein coefficients, and equals those at the
corners. Halving its domain, by de Casteljau's algorithm, closes the gap.

Every reference cell is an image of the unit cube, on which the determinant is a polynomial in each coordinate. Arrays
of values or coefficients end in one axis for each coordinate of the cube.
"""

from functools import cache
from itertools import product

import numpy as np
from scipy.special import comb

from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mapping import CellBlock, inverse_and_determinant
from pdsl.numerics.mesh.mesh import CurvedMesh
from pdsl.numerics.mesh.reference import Indices, ReferenceCell
from pdsl.numerics.polynomials import Floats

_HALVINGS = 6  # along each axis. Each quarters the gap, so a cell that is still in doubt is within 1e-3 of failing.
_VALUES_AT_ONCE = 200_000  # of one entry of the Jacobian
_MOST_PARTS = 64  # of one cell that are in doubt at once: so many lie along a whole line on which it nearly fails


def distorted_cells(mesh: CurvedMesh, least: float = 0.0) -> Indices:
    """The cells in which the Jacobian determinant is not proved to stay above `least` times that of the mean Jacobian.

    With the default, they are the cells that are flat or fold over somewhere.
    """
    marks = []
    for block in mesh.blocks:
        step = max(1, _VALUES_AT_ONCE // (_determinant_degree(block) + 1) ** mesh.dimension)
        with np.errstate(all="ignore"):
            marks += [_is_distorted(block, slice(start, start + step), least) for start in range(0, len(block), step)]
    return np.flatnonzero(np.concatenate(marks))


def _is_distorted(block: CellBlock, cells: slice, least: float) -> Mask:
    """`distorted_cells` for some cells of one block."""
    dimension = block.shape.dimension
    degree = _jacobian_degree(block)
    jacobians = np.tensordot(block.offsets[cells], _gradients(block.shape, block.order, degree), (1, 0))
    if block.is_collapsed:  # a pyramid's cube shrinks to its apex, which is no fault
        jacobians[:, :, :2] /= 1 - _chebyshev_points(degree)
    means = jacobians.reshape(*jacobians.shape[:3], -1).mean(axis=3)
    relative = np.einsum("cij,cjk...->cik...", inverse_and_determinant(means)[0], jacobians)
    # Most cells are nearly affine. If the relative Jacobian is within e of the identity, no singular value is below
    # 1 - e. That distance is convex, so it is greatest at a Bernstein coefficient.
    departures = _along_each_axis(_to_bernstein(degree), relative, dimension).reshape(*means.shape, -1)
    distances = np.linalg.norm(departures - np.eye(dimension)[..., None], axis=(1, 2)).max(axis=1)
    is_in_doubt = ~(distances < 1 - max(least, 0.0) ** (1 / dimension))
    if is_in_doubt.any():
        higher = _determinant_degree(block)
        resampling = bernstein_basis(degree, _chebyshev_points(higher)) @ _to_bernstein(degree)
        entries = _along_each_axis(resampling, relative[is_in_doubt], dimension)
        determinants = inverse_and_determinant(np.moveaxis(entries, (1, 2), (-2, -1)))[1]
        is_in_doubt[is_in_doubt] = ~_is_positive(determinants - least)
    return is_in_doubt


def _is_positive(values: Floats) -> Mask:
    """Which polynomials, given by their values at Chebyshev's points, are proved positive all over the cube."""
    dimension = values.ndim - 1
    degree = values.shape[1] - 1
    has_failed = np.asarray(~(values > 0).reshape(len(values), -1).all(axis=1))
    owners = np.flatnonzero(~has_failed)
    parts = _along_each_axis(_to_bernstein(degree), values[owners], dimension)
    corners = (slice(None), *[slice(None, None, max(degree, 1))] * dimension)
    axes = tuple(range(1, dimension + 1))
    for _ in range(_HALVINGS * dimension):
        has_failed[owners[parts[corners].min(axis=axes) <= 0]] = True
        is_open = parts.min(axis=axes) <= 0
        has_failed |= np.bincount(owners[is_open], minlength=len(values)) > _MOST_PARTS
        is_open &= ~has_failed[owners]
        owners = np.tile(owners[is_open], 2)
        if not len(owners):
            break
        # The first axis is halved and becomes the last, so that each has its turn.
        parts = np.concatenate([np.tensordot(parts[is_open], half, (1, 1)) for half in _halves(degree)])
    has_failed[owners] = True
    return ~has_failed


def _jacobian_degree(block: CellBlock) -> int:
    """The degree, in each coordinate of the cube, of the entries of a cell's Jacobian."""
    return block.order - (len(block.shape.factors) == 1)


def _determinant_degree(block: CellBlock) -> int:
    return block.shape.dimension * _jacobian_degree(block)


def _along_each_axis(matrix: Floats, array: Floats, dimension: int) -> Floats:
    """The array with the matrix applied along each of its last `dimension` axes."""
    for _ in range(dimension):
        array = np.tensordot(array, matrix, (-dimension, 1))
    return array


@cache
def _gradients(shape: ReferenceCell, order: int, degree: int) -> Floats:
    """The gradients of the Lagrange basis at the cube's Chebyshev points, as (nodes, directions, *points)."""
    cube = np.array(list(product(_chebyshev_points(degree), repeat=shape.dimension)))
    slopes = shape.basis(order, shape.from_cube(cube)[0], [(axis,) for axis in range(shape.dimension)])
    return np.transpose(slopes, (2, 0, 1)).reshape(-1, shape.dimension, *[degree + 1] * shape.dimension)


def _chebyshev_points(degree: int) -> Floats:
    """The points within [0, 1] at which a polynomial of this degree is sampled."""
    return (1 + np.polynomial.chebyshev.chebpts1(degree + 1)) / 2


def bernstein_basis(degree: int, points: Floats) -> Floats:
    """Bernstein's polynomials of this degree on [0, 1], as (points, polynomials)."""
    powers = np.arange(degree + 1)
    return np.asarray(comb(degree, powers) * points[:, None] ** powers * (1 - points[:, None]) ** (degree - powers))


@cache
def _to_bernstein(degree: int) -> Floats:
    """The matrix from a polynomial's values at Chebyshev's points to its Bernstein coefficients."""
    return np.asarray(np.linalg.inv(bernstein_basis(degree, _chebyshev_points(degree))), float)


@cache
def _halves(degree: int) -> tuple[Floats, Floats]:
    """The matrices from Bernstein coefficients on an interval to those on its first half, and on its second."""
    rows = np.arange(degree + 1)[:, None]
    first = comb(rows, rows.T) / 2.0**rows
    return first, first[::-1, ::-1]
