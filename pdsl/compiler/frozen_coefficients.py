"""Frozen coefficients: an expression at one fixed state of the fields, for questions that come before any solve.

A jet variable is a field or one of its derivatives, taken as a plain symbol. `If(level, a, b)` is a where its level is
positive, and b elsewhere.
"""

import sympy
from sympy import Expr

from pdsl.language.symbols import If, jet_variables, nonlocal_terms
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
