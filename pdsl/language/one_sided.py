"""A coefficient of the equations that jumps exactly at an end of the domain is taken from inside.

A wall of whole periods of `if(mod(x, p) < a, k1, k2)` ends where the next layer would begin, and the flux through that
end is still the last layer's.

`If(level, a, b)` is a where the expression `level` is positive, and b elsewhere. The level of an `If` or a `Floor`
is its first argument.
"""

from collections.abc import Iterable
from functools import lru_cache

import sympy
from sympy import Expr

from pdsl.language.arithmetic import maximum, minimum
from pdsl.language.numeric import evaluator
from pdsl.language.statement import Statement
from pdsl.language.symbols import Floor, If, is_kink, symbol

_INSET = 1e-13  # of the domain's reach: beyond the rounding of a level, and too little for any layer


def from_inside(statement: Statement, expression: Expr, coordinates: Iterable[str]) -> Expr:
    """Returns the expression with each coefficient that jumps at an end of these coordinates taking its inner value.

    The expression must have its derivatives carried out. In the level of such a jump, the coordinate is clipped to
    just inside its interval.
    """
    if not expression.has(If, Floor):
        return expression
    shared = _switches(statement)
    for name in (name for name in coordinates if name in statement.space and name not in statement.moving):
        lower, upper = statement.domain[name]
        inset = _INSET * max(abs(lower), abs(upper))
        terms = [term for term in expression.atoms(If, Floor) & shared if _depends_only_on(statement, term, name)]
        jumping = {
            term
            for term in terms
            for end, inside in ((lower, lower + inset), (upper, upper - inset))
            if _branch(statement, term, name, end) != _branch(statement, term, name, inside)
        }
        if jumping:
            clipped = minimum(maximum(symbol(name), sympy.Float(lower + inset)), sympy.Float(upper - inset))
            expression = _with_levels_at(expression, jumping, {symbol(name): clipped})
    return expression


@lru_cache(maxsize=2)
def _switches(statement: Statement) -> frozenset[Expr]:
    """The `If`s and `Floor`s of the equations."""
    return frozenset(term for equation in statement.equations for term in equation.residual.atoms(If, Floor))


def _depends_only_on(statement: Statement, term: Expr, name: str) -> bool:
    """Whether the term's level depends on this coordinate, and otherwise only on parameters."""
    return {atom.name for atom in term.args[0].free_symbols if atom.name not in statement.parameters} == {name}


def _branch(statement: Statement, term: Expr, name: str, place: float) -> float:
    """Which value a jump takes there. A kink, which has the same on both sides, always gives zero."""
    if is_kink(term):
        return 0.0
    which = If(term.args[0], 1, 0) if isinstance(term, If) else term
    return evaluator(which, statement.tables)({**statement.with_parameters_of(which).parameters, name: place})


def _with_levels_at(node: Expr, terms: set[Expr], place: dict[Expr, Expr]) -> Expr:
    """The expression with `place` substituted in the levels of these `If`s and `Floor`s, and nowhere else."""
    if not node.has(*terms):
        return node
    parts = [_with_levels_at(part, terms, place) for part in node.args]
    if node in terms:
        parts[0] = node.args[0].xreplace(place)
    return node.func(*parts)
