"""Reference cells, with Lagrange bases and Gauss rules of any order.

Each cell is a product of unit simplices: a prism is a triangle times a segment. A pyramid is a hexahedron whose top is
collapsed to a point. The Lagrange bases are formed from orthogonal polynomials (M. Dubiner, J. Sci. Comput. 6, 1991),
at the recursive Lobatto nodes (T. Isaac, SIAM J. Sci. Comput. 42, 2020). The rules are conical products (A. H. Stroud,
Approximate Calculation of Multiple Integrals, 1971).

A cell's factors are those simplices, and its modes are the orthogonal polynomials. Its facets (sides) are numbered as
its barycentric coordinates are: facet k is where coordinate k is zero. A derivative is named by the tuple of axes along
which it is taken, so () is the value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import accumulate, product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import roots_jacobi

from pdsl.numerics.polynomials import Floats

Indices = NDArray[np.intp]

_LARGEST_KEPT = 40_000  # entries of a basis that is cached: all together then stay within some tens of megabytes
_COMPLEX_STEP = 1e-30  # differentiates a polynomial to rounding, since nothing is subtracted


@dataclass(frozen=True)
class ReferenceCell:
    """The product of unit simplices whose dimensions are `factors`. Points have their coordinates in the last axis."""

    name: str
    factors: tuple[int, ...]

    @cached_property
    def dimension(self) -> int:
        return sum(self.factors)

    @property
    def corners(self) -> Floats:
        return self.nodes(1)

    @cached_property
    def centre(self) -> Floats:
        return self.corners.mean(axis=0)

    @cached_property
    def facet_gradients(self) -> Floats:
        """The gradient of each barycentric coordinate. Facet k is where coordinate k is zero."""
        return (self.barycentric(np.eye(self.dimension)) - self.barycentric(np.zeros(self.dimension))).T

    @cached_property
    def facet_corners(self) -> list[Indices]:
        """For each facet, which corners lie on it."""
        return [np.flatnonzero(column == 0) for column in self.barycentric(self.corners).T]

    def barycentric(self, points: Floats) -> Floats:
        """The barycentric coordinates in each factor, side by side. None is negative in the cell."""
        columns = []
        for own in _by_factor(self, points):
            columns += [1 - own.sum(axis=-1, keepdims=True), own]
        return np.concatenate(columns, axis=-1)

    def excess(self, points: Floats) -> Floats:
        """How far each point is outside, as a share of the cell. It is negative inside."""
        return -self.barycentric(points).min(axis=-1)

    def nodes(self, order: int) -> Floats:
        """The points whose values fix a polynomial of this order. Saved files rely on them and on their sequence."""
        return _nodes(self, order)

    def basis(self, order: int, points: Floats, derivatives: Sequence[tuple[int, ...]] = ((),)) -> list[Floats]:
        """The Lagrange basis of this order at the points: for each derivative, an array of (..., nodes)."""
        flat = points.reshape(-1, self.dimension)
        shape = (*points.shape[:-1], len(self.nodes(order)))
        is_shared = points.ndim == 2 or len(points) == 1  # by many cells, as a rule's are, and so asked for again
        if is_shared and len(flat) * shape[-1] <= _LARGEST_KEPT:
            key = np.asarray(flat, float).tobytes()
            return [_kept_basis(self, order, key, derivative).reshape(shape) for derivative in derivatives]
        modes = _modes(self, order, flat)
        return [(modes.T @ _to_modes(self, order, derivative)).reshape(shape) for derivative in derivatives]

    def evaluate(
        self, order: int, values: Floats, owners: Indices, points: Floats, derivatives: Sequence[tuple[int, ...]]
    ) -> list[Floats]:
        """Derivatives of polynomials `values[owner, node, component]`, as (points, components).

        `owners` gives each point's polynomial. It is quicker than `basis` if the points far outnumber the polynomials.
        """
        modes = _modes(self, order, points)
        coefficients = [np.tensordot(_to_modes(self, order, derivative), values, (1, 1)) for derivative in derivatives]
        return [np.einsum("mp,mpc->pc", modes, own.take(owners, axis=1)) for own in coefficients]

    def to_orthonormal_modes(self, order: int) -> tuple[Floats, Indices]:
        """The matrix from nodal values to the coefficients of modes of unit mean square, and each mode's degree.

        The first mode is 1. A degree is the least order whose polynomials hold the mode.
        """
        return _to_orthonormal_modes(self, order)

    def rule(self, degree: int, facet: int | None = None) -> tuple[Floats, Floats]:
        """Gauss points and weights that are exact for this degree, in the cell or on one of its facets.

        The points are (points, dimension), in the cell's own coordinates even on a facet.
        """
        return _rule(self, degree // 2 + 1, facet)

    def from_cube(self, cube: Floats, facet: int | None = None) -> tuple[Floats, Floats]:
        """Duffy's map of rows of points from the unit cube onto the cell or a facet, and its Jacobian determinant."""
        columns = []
        determinants = np.ones(len(cube))
        for dimension, lost in _facet_factors(self, facet):
            points, cube = np.split(cube.copy(), [dimension - (lost is not None)], axis=1)
            for axis in range(1, points.shape[1]):
                shrinking = 1 - points[:, axis]
                points[:, :axis] *= shrinking[:, None]
                determinants *= shrinking**axis
            columns.append(_embedded(points, lost))
        return np.concatenate(columns, axis=1), determinants


SHAPES = {
    cell.name: cell
    for cell in (
        ReferenceCell("segment", (1,)),
        ReferenceCell("triangle", (2,)),
        ReferenceCell("quadrilateral", (1, 1)),
        ReferenceCell("tetrahedron", (3,)),
        ReferenceCell("prism", (2, 1)),
        ReferenceCell("hexahedron", (1, 1, 1)),
    )
}


def _by_factor(cell: ReferenceCell, points: NDArray[Any]) -> list[NDArray[Any]]:
    """The points' coordinates, split into those of each factor."""
    return [points[..., end - size : end] for size, end in zip(cell.factors, accumulate(cell.factors))]


def _cartesian_product(point_sets: Sequence[Floats]) -> Floats:
    """Every choice of one row from each set, joined into one row."""
    choices = np.indices([len(own) for own in point_sets]).reshape(len(point_sets), -1)
    return np.hstack([own[rows] for own, rows in zip(point_sets, choices)])


def multi_indices(dimension: int, order: int) -> list[tuple[int, ...]]:
    """All tuples of `dimension` natural numbers whose sum is at most `order`. The first number changes fastest."""
    return [index[::-1] for index in product(range(order + 1), repeat=dimension) if sum(index) <= order]


@cache
def _nodes(cell: ReferenceCell, order: int) -> Floats:
    """The interpolation nodes, as (nodes, dimension): the product of each factor's recursive Lobatto nodes."""

    def in_simplex(dimension: int) -> Floats:
        return np.array([_recursive_node((order - sum(i), *i))[1:] for i in multi_indices(dimension, order)])

    return _cartesian_product([in_simplex(dimension) for dimension in cell.factors])


@cache
def _lobatto(order: int) -> Floats:
    """The order + 1 Gauss-Lobatto points on [0, 1]."""
    if order == 0:
        return np.array([0.5])
    inner = (roots_jacobi(order - 1, 1, 1)[0] + 1) / 2 if order > 1 else []
    return np.array([0.0, *inner, 1.0])


@cache
def _recursive_node(index: tuple[int, ...]) -> Floats:
    """Barycentric coordinates of the node with this multi-index: a weighted mean of its counterparts on the facets."""
    if len(index) == 1:
        return np.ones(1)
    order = sum(index)
    weights = np.array([_lobatto(order)[order - entry] for entry in index])
    on_facets = [np.insert(_recursive_node(index[:k] + index[k + 1 :]), k, 0.0) for k in range(len(index))]
    return weights @ np.array(on_facets) / weights.sum()


def _scaled_jacobi(alpha: int, highest: int, x: NDArray[Any], scale: NDArray[Any]) -> NDArray[Any]:
    """Row n is scale^n P_n(2x/scale - 1), up to n = `highest`, for Jacobi polynomials with parameters (alpha, 0).

    The three-term recurrence is multiplied through by `scale`, so it also holds at a corner where that is zero.
    """
    centred = 2 * x - scale
    rows = np.ones((highest + 1, len(x)), x.dtype)
    if highest:
        rows[1] = ((alpha + 2) * centred + alpha * scale) / 2
    for n in range(2, highest + 1):
        m = 2 * n + alpha
        divisor = 2 * n * (n + alpha) * (m - 2)
        previous = (m - 1) * m * (m - 2) / divisor * centred + (m - 1) * alpha**2 / divisor * scale
        before_previous = 2 * (n + alpha - 1) * (n - 1) * m / divisor * scale * scale
        rows[n] = previous * rows[n - 1] - before_previous * rows[n - 2]
    return rows


def _simplex_modes(order: int, points: NDArray[Any]) -> NDArray[Any]:
    """Dubiner's orthogonal polynomials on a unit simplex, one in each row."""
    by_degree = [np.ones((1, len(points)), points.dtype)]
    for axis in range(points.shape[1]):
        scale = 1 - points[:, axis + 1 :].sum(axis=1)
        extended: list[list[NDArray[Any]]] = [[] for _ in range(order + 1)]
        for degree, modes in enumerate(by_degree):
            for more, row in enumerate(_scaled_jacobi(2 * degree + axis, order - degree, points[:, axis], scale)):
                extended[degree + more].append(modes * row)
        by_degree = [np.concatenate(modes) for modes in extended]
    return np.concatenate(by_degree)


def _modes(cell: ReferenceCell, order: int, points: NDArray[Any]) -> NDArray[Any]:
    """Orthogonal polynomials on the cell, with a row for each and a column for each point."""
    modes, *others = (_simplex_modes(order, own) for own in _by_factor(cell, points))
    for other in others:
        modes = (modes[:, None] * other).reshape(len(modes) * len(other), len(points))
    return modes


@lru_cache(maxsize=256)
def _kept_modes(cell: ReferenceCell, order: int, points: bytes) -> Floats:
    """`_modes` at the points with these bytes, as (points, modes)."""
    return _modes(cell, order, np.frombuffer(points).reshape(-1, cell.dimension)).T


@lru_cache(maxsize=512)
def _kept_basis(cell: ReferenceCell, order: int, points: bytes, derivative: tuple[int, ...]) -> Floats:
    """A derivative of the Lagrange basis at the points with these bytes, as a read-only (points, nodes)."""
    basis = _kept_modes(cell, order, points) @ _to_modes(cell, order, derivative)
    basis.flags.writeable = False
    return basis


@cache
def _to_modes(cell: ReferenceCell, order: int, derivative: tuple[int, ...]) -> Floats:
    """The matrix from a polynomial's nodal values to the coefficients of one of its derivatives in `_modes`."""
    nodes = cell.nodes(order)
    if not derivative:
        return np.asarray(np.linalg.inv(_modes(cell, order, nodes).T), float)
    stepped = nodes + 1j * _COMPLEX_STEP * np.eye(cell.dimension)[derivative[0]]
    slopes_at_nodes = _modes(cell, order, stepped).imag.T / _COMPLEX_STEP
    return _to_modes(cell, order, ()) @ slopes_at_nodes @ _to_modes(cell, order, derivative[1:])


@cache
def _to_orthonormal_modes(cell: ReferenceCell, order: int) -> tuple[Floats, Indices]:
    squares = np.ones(1)
    degrees = np.zeros(1, np.intp)
    for dimension in cell.factors:
        points, weights = _simplex_rule(dimension, order + 1)
        squares = np.outer(squares, np.square(_simplex_modes(order, points)) @ weights / weights.sum()).ravel()
        degrees = np.maximum.outer(degrees, sorted(map(sum, multi_indices(dimension, order)))).ravel()
    return np.sqrt(squares)[:, None] * _to_modes(cell, order, ()), degrees


@cache
def _simplex_rule(dimension: int, count: int) -> tuple[Floats, Floats]:
    """Gauss points and weights on the unit simplex of this dimension, with `count` points along each axis.

    The rule of one dimension less is swept towards the new corner, with Gauss-Jacobi weights for its shrinking.
    """
    if dimension == 0:
        return np.zeros((1, 0)), np.ones(1)
    base_points, base_weights = _simplex_rule(dimension - 1, count)
    roots, weights = roots_jacobi(count, dimension - 1, 0)
    layers = [np.insert(base_points * (1 - height), dimension - 1, height, axis=1) for height in (roots + 1) / 2]
    return np.concatenate(layers), np.outer(weights / 2**dimension, base_weights).ravel()


@cache
def _rule(cell: ReferenceCell, count: int, facet: int | None) -> tuple[Floats, Floats]:
    """The product of the factors' Gauss rules, with `count` points along each axis, in the cell or on one facet."""
    rules = [_simplex_rule(dimension - (lost is not None), count) for dimension, lost in _facet_factors(cell, facet)]
    point_sets = [_embedded(points, lost) for (points, _), (_, lost) in zip(rules, _facet_factors(cell, facet))]
    weights = _cartesian_product([own_weights[:, None] for _, own_weights in rules]).prod(axis=1)
    return _cartesian_product(point_sets), weights


def _facet_factors(cell: ReferenceCell, facet: int | None) -> Iterator[tuple[int, int | None]]:
    """The dimension of each factor, and which of its barycentric coordinates, if any, is zero on the facet."""
    first = 0
    for dimension in cell.factors:
        yield dimension, facet - first if facet is not None and 0 <= facet - first <= dimension else None
        first += dimension + 1


def _embedded(points: Floats, lost: int | None) -> Floats:
    """Puts points of a simplex on that facet, of the simplex one dimension up, where coordinate `lost` is zero."""
    if lost is None:
        return points
    barycentric = np.column_stack([1 - points.sum(axis=1), points])
    return np.insert(barycentric, lost, 0.0, axis=1)[:, 1:]
