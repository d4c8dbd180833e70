"""Polynomials on [-1, 1], given by their values at nodes: Gauss-Legendre rules and differentiation matrices.

They are handled as Legendre series, which stay well conditioned. See Canuto, Hussaini, Quarteroni and Zang, Spectral
Methods: Fundamentals in Single Domains (Springer, 2006).
"""

from collections.abc import Iterable
from functools import cache

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import NDArray
from scipy.special import eval_legendre

from pdsl.numerics.groups import enumerated

Floats = NDArray[np.float64]
Nodes = tuple[float, ...]
_FEW_POINTS = 100  # for which a loop over degrees costs more than starting each degree afresh
_ROUNDING = 1e-12  # of a row's largest weight: a smaller one is zero in exact arithmetic


@cache
def gauss(count: int) -> tuple[Floats, Floats]:
    """The nodes and weights of the Gauss-Legendre rule with that many points."""
    return legendre.leggauss(count)


def subdivided(edges: Floats, counts: Iterable[float]) -> Floats:
    """The edges with each interval cut into its count of equal parts."""
    parts = np.fromiter(counts, float, len(edges) - 1).astype(int)
    interval, within = enumerated(parts)
    return np.append(within * (np.diff(edges)[interval] / parts[interval]) + edges[interval], edges[-1:])


def composite_gauss(edges: Floats, count: int) -> tuple[Floats, Floats]:
    """Points and weights of `count` Gauss points between each pair of edges."""
    nodes, weights = gauss(count)
    half = np.diff(edges)[:, None] / 2
    points: Floats = edges[:-1, None] + half * (nodes + 1)
    shares: Floats = half * weights
    return points.ravel(), shares.ravel()


@cache
def to_legendre(nodes: Nodes, order: int = 0) -> Floats:
    """Maps values at the nodes to the Legendre coefficients of a derivative. Order -1 integrates from -1."""
    coefficients = np.linalg.inv(_legendre_values(np.array(nodes), len(nodes)))
    derived = legendre.legint(coefficients, lbnd=-1) if order < 0 else legendre.legder(coefficients, order)
    return np.asarray(derived, float)


def basis(nodes: Nodes, points: Floats, order: int = 0) -> Floats:
    """The matrix, as (points, nodes), from values at the nodes to their interpolant's derivative of this order."""
    coefficients = to_legendre(nodes, order)
    return _legendre_values(points, len(coefficients)) @ coefficients


def _legendre_values(points: Floats, count: int) -> Floats:
    """The first `count` Legendre polynomials at the points, along a new last axis."""
    if np.size(points) <= _FEW_POINTS:
        return eval_legendre(np.arange(count), np.atleast_1d(points)[..., None])
    return np.asarray(legendre.legvander(points, count - 1), float)


@cache
def exact_basis(nodes: Nodes, points: Nodes, order: int) -> Floats:
    """`basis` for points that recur, with what should be zero made zero, so that matrices stay sparse."""
    weights = basis(nodes, np.array(points), order)
    weights[np.abs(weights) < _ROUNDING * np.abs(weights).max(axis=1, keepdims=True)] = 0
    if order == 0:
        weights /= weights.sum(axis=1, keepdims=True)
    return weights
