"""Tells an axis of symmetry, which takes no condition, from a face.

A face is where one coordinate is at an `end` of its interval. Below, r is the distance from the face, and m is r
times the ratio of the coefficients of u_r and u_rr: 1 for a cylinder and 2 for a sphere. A `Point` maps the names of
coordinates and parameters to numbers. `approach` gives two points at the given distances from the face.
"""

import math
from collections.abc import Iterator, Mapping

from sympy import Expr, default_sort_key

from pdsl.language.coefficients import coefficient, factor_of
from pdsl.language.enclosures import search
from pdsl.language.numeric import Point
from pdsl.language.probing import approach, box_points
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import If, JetVariable, atoms_in, symbols_in

# Fractions of the box. m is measured at both, so that a strong but bounded drift is not mistaken for m/r.
_FAR = 1e-6
_CLOSE = 1e-10
_LEAST_M = 0.999  # 1, less what smooth terms add at that distance
_SAMPLES = 3  # points of the face


def is_axis(statement: Statement, field: str, coordinate: str, end: float) -> bool:
    """Whether the face is an axis: the field's equation there is like u_rr + m/r*u_r, with m at least 1."""
    if statement.system != "cartesian" and coordinate == "r" and end == 0:
        return True
    equations = statement.equations_of.get(field, ())
    return any(_is_axial(statement, equation, field, coordinate, end) for equation in equations)


def _is_axial(statement: Statement, equation: Relation, field: str, coordinate: str, end: float) -> bool:
    """Whether the equation has the form u_rr + m/r*u_r, with a steady m of at least 1, all over the face.

    An equation's `residual` is its left side less its right. `JetVariable(field, coordinates)` names a derivative of a
    field. `factor_of` is the residual's derivative by it, and `coefficient` is that as a function of a point.
    """
    first = JetVariable(field, (coordinate,))
    second = first.differentiated(coordinate)
    if not {first.symbol, second.symbol} <= symbols_in(equation.residual):
        return False
    statement = statement.with_parameters_of(equation.residual)
    drift = coefficient(statement, equation, first)
    diffusion = coefficient(statement, equation, second)

    def m(point: Point) -> float:
        return drift(point) * (point[coordinate] - end) / (diffusion(point) or math.nan)

    for point in _on_every_branch(statement, {coordinate: end}, factor_of(equation, first)):
        far, close = map(m, approach(statement, point, coordinate, _FAR, _CLOSE))
        if not (far > _LEAST_M and far / 2 < close < 2 * far):
            return False
    return True


def _on_every_branch(statement: Statement, fixed: Mapping[str, float], expression: Expr) -> Iterator[Point]:
    """A few points of a face, and then one on each side of each of the expression's comparisons.

    `fixed` gives the face. A comparison is an `If`, which switches on the sign of its first argument, and `search`
    looks for an `example` of a point at which an expression is positive.
    """
    yield from box_points(statement, fixed, _SAMPLES)
    for node in sorted(atoms_in(expression, If), key=default_sort_key):
        yield from filter(None, (search(statement, [side * node.args[0]], fixed).example for side in (1, -1)))
