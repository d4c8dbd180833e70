"""Convolutions over a box of two or three dimensions at a few points, by Gauss rules on the cells of their kernel.

Nested adaptive quadrature takes a hundred times as long. The error of these rules shows between the answer and its
companion, which gets a lower order.

The audit uses them to check a computed answer. Its companion is a second approximation, whose difference from it counts
as its error. The kernel is the function of displacement, and the operand is what it is convolved with.
"""

from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import with_breaks
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.lengthscales.features import edges_for
from pdsl.fields.base import Field, Floats
from pdsl.language.statement import Statement
from pdsl.numerics.polynomials import composite_gauss

_ORDERS = {2: (8, 5), 3: (4, 3)}  # Gauss points along each axis of a cell, by the dimension: fine and coarse
_TOWARD_THE_MIDDLE = 3.0 ** np.arange(-4, 1)  # of the reach, since kernels may be singular at zero
_EVEN_CELLS = 8  # across the domain, for the operand's sake


def has_rule(statement: Statement) -> bool:
    """Whether `convolved` applies: the domain is a whole box of two or three dimensions."""
    return len(statement.space) in _ORDERS and statement.is_box and not statement.family


def convolved(
    statement: Statement, term: Expr, fields: Mapping[str, Field], points: Mapping[str, Floats], coarse: bool
) -> Floats:
    """A `Convolve` term at each of the points, with the lower order of quadrature if `coarse`."""
    kernel, operand = term.args
    order = _ORDERS[len(statement.space)][coarse]
    arrays = np.broadcast_arrays(*points.values())
    values = np.empty(arrays[0].shape)
    for index in np.ndindex(values.shape):
        point = {name: array[index] for name, array in zip(points, arrays)}
        rules = [
            _rule(statement, name, edges, float(point[name]), order)
            for name, edges in _edges(statement, kernel).items()
        ]
        displacements, sources, weights = (np.ix_(*part) for part in zip(*rules))
        integrand = evaluate(statement, kernel, {}, dict(zip(statement.space, displacements)))
        integrand *= evaluate(statement, operand, fields, point | dict(zip(statement.space, sources)))
        for factor in weights:
            integrand *= factor
        values[index] = integrand.sum()
    return values


@lru_cache(maxsize=8)
def _edges(statement: Statement, kernel: Expr) -> dict[str, Floats]:
    """The edges of the quadrature cells for the displacement, along each coordinate of space.

    They are graded toward zero, and follow the kernel's jumps and steep parts.
    """
    outward = np.union1d(_TOWARD_THE_MIDDLE, np.linspace(0, 1, _EVEN_CELLS // 2 + 1))
    unit = np.union1d(-outward, outward)
    reach = {name: unit * statement.length(name) / (1 + (name in statement.periodic)) for name in statement.space}
    return edges_for(statement, kernel, with_breaks(statement, kernel, reach))


def _rule(statement: Statement, name: str, edges: Floats, place: float, order: int) -> tuple[Floats, Floats, Floats]:
    """A composite Gauss rule along one coordinate: displacements from `place`, their source points, and weights."""
    lower, upper = statement.domain[name]
    if name not in statement.periodic:
        edges = np.unique(edges.clip(place - upper, place - lower))
    displacements, weights = composite_gauss(edges, order)
    return displacements, lower + (place - displacements - lower) % (upper - lower), weights
