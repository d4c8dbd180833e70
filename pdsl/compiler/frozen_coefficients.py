"""Frozen coefficients: an expression at one fixed state of the fields, for questions that come before any solve.

Integrals and normals get rough stand-ins too, where only magnitudes are wanted.

A jet variable is a field or one of its derivatives, taken as a plain symbol. `If(level, a, b)` is a where its level is
positive, and b elsewhere.
"""

from math import prod

import sympy
from sympy import Expr

from pdsl.language.statement import Statement
from pdsl.language.symbols import Convolve, If, Integral, SpaceIntegral, jet_variables, nonlocal_terms, normal
from pdsl.numerics.point_sets import kronecker_points

_FIRST_BRANCH = 0.57  # its weight: not a half, or the two branches of abs would cancel


def frozen(expression: Expr) -> Expr:
    """A function of the coordinates alone, in which each jet variable and integral is some number between 1 and 2.

    Those numbers are in no way special, so what vanishes with them does so in almost any state. Where a field chooses
    between two branches, both are mixed in, so that neither is overlooked.
    """
    inputs = [*nonlocal_terms(expression), *(jet.symbol for jet in jet_variables(expression))]
    values = 1 + kronecker_points(len(inputs), 1)[:, 0]
    return _frozen(expression, dict(zip(inputs, map(sympy.Float, values))))


def _frozen(node: Expr, state: dict[Expr, Expr]) -> Expr:
    """The node with the numbers of `state` put in, and with a mix of both branches of each `If` on a field."""
    if node in state:
        return state[node]
    if not jet_variables(node) and not nonlocal_terms(node):
        return node
    parts = [_frozen(part, state) for part in node.args]
    if isinstance(node, If) and jet_variables(node.args[0]):
        return _FIRST_BRANCH * parts[1] + (1 - _FIRST_BRANCH) * parts[2]
    return node.func(*parts)


def localised(expression: Expr) -> Expr:
    """The expression with integrals by the midpoint rule, and without convolutions: enough for magnitudes."""
    if not expression.has(Integral, Convolve):
        return expression
    if expression.func == Convolve:
        return sympy.S.Zero
    parts = [localised(part) for part in expression.args]
    if expression.func != Integral:
        return expression.func(*parts)
    integrand, bound, lower, upper = parts
    return (upper - lower) * integrand.xreplace({bound: (lower + upper) / 2})


def with_typical_geometry(statement: Statement, expression: Expr) -> Expr:
    """The expression with a slanting normal, and with uniform integrands over space: enough for magnitudes."""
    dimensions = len(statement.space)
    volume = prod(map(statement.length, statement.space))

    def uniform(integrand: Expr, _where: Expr, place: Expr, _space: Expr) -> Expr:
        """A stand-in for an integral over space or a surface: its integrand times the rough measure of that place."""
        measure = volume ** (1 - 1 / dimensions) if place.name else volume
        return integrand * statement.volume_element * measure

    if expression.has(SpaceIntegral):
        expression = expression.replace(SpaceIntegral, uniform)
    slanting = {normal(name): sympy.Float(dimensions**-0.5) for name in statement.space}
    return expression.xreplace(slanting)
