"""Writes an integral over a box, or over its faces, as nested integrals along the coordinates.

The box is the product of the coordinates' intervals. A `SpaceIntegral` runs over the whole domain or over a surface,
at the points where its `where` is 1. An `Integral` runs along one coordinate. A part is a named subdomain.
`from_inside` takes a coefficient that jumps exactly on a face at its inner value, and `moved` fixes coordinates at
numbers.
"""

import sympy
from sympy import Expr, S

from pdsl.language.calculus import Calculus, moved
from pdsl.language.frame import ANGLES
from pdsl.language.one_sided import from_inside
from pdsl.language.statement import BOUNDARY, BOX, Statement
from pdsl.language.symbols import SpaceIntegral, normal, symbol


def iterated(statement: Statement, expression: Expr) -> Expr:
    """The expression with nested `Integral`s for its `SpaceIntegral`s, if the domain is a whole box.

    An integral over the boundary of a part, and any over another domain, stays as it is.
    """
    if statement.mesh is not None or statement.regions or not expression.has(SpaceIntegral):
        return expression
    if not isinstance(expression, SpaceIntegral):
        return expression.func(*(iterated(statement, part) for part in expression.args))
    if expression.surface not in (None, BOUNDARY, BOX):
        return expression
    weighted = iterated(statement, expression.integrand) * expression.where * statement.volume_element
    if expression.surface is None:
        return _nested(statement, weighted, statement.space)
    faces = [
        (name, end) for name in statement.space if name not in statement.periodic for end in statement.domain[name]
    ]
    return sympy.Add(*(_over_face(statement, weighted, name, end) for name, end in faces))


def _over_face(statement: Statement, weighted: Expr, coordinate: str, end: float) -> Expr:
    """The integral over one face of an integrand that holds the volume element."""
    is_curved = statement.system != "cartesian"
    if is_curved and coordinate == "r" and end == 0:  # an axis has no area
        return S.Zero
    outward = S.One if end == statement.domain[coordinate][1] else S.NegativeOne
    normals = {normal(name): outward if name == coordinate else S.Zero for name in statement.space}
    integrand = from_inside(statement, weighted.xreplace(normals), [coordinate])
    if is_curved and coordinate in ANGLES:  # a step in the angle is r long, and is no part of this face's area
        integrand /= symbol("r")
    if coordinate in statement.moving:
        integrand = integrand.xreplace({symbol(coordinate): statement.moving[coordinate][outward is S.One]})
    others = tuple(name for name in statement.space if name != coordinate)
    return _nested(statement, moved(integrand, {coordinate: end}, statement.fields), others)


def _nested(statement: Statement, integrand: Expr, coordinates: tuple[str, ...]) -> Expr:
    """The integral over the whole interval of each coordinate."""
    calculus = Calculus(statement.fields, statement.space)
    for name in coordinates:
        lower, upper = statement.moving.get(name) or map(sympy.Float, statement.domain[name])
        integrand = calculus.integral(integrand, name, lower, upper)
    return integrand
