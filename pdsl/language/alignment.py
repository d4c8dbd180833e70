"""Spells a comparison of several coordinates by comparisons of one each, where that is possible.

max(abs(x), abs(y)) < 1 and x*y > 0 mark out boxes, and a grid can only follow their sides if it can read them off.

A level is a level-set function: a comparison holds where its level is positive. `If(level, a, b)` is a where the
expression `level` is positive, and b elsewhere. A level is oblique if it varies with several coordinates. A `Truth`
is a tree of comparisons joined by and, or and not.
"""

from collections.abc import Collection

import sympy
from sympy import Expr

from pdsl.language.logic import Truth
from pdsl.language.symbols import If, jet_variables, nonlocal_terms, symbol

_MOST_COMPARISONS = 12  # each may double the expression, so a longer spelling is left as it was written


def aligned(expression: Expr, coordinates: Collection[str]) -> Expr:
    """The same nest of `If`s, with each level of several coordinates taken apart if it can be.

    `truth.choose(a, b)` writes a `Truth` as nested `If`s that give a where it holds, and b elsewhere.
    """
    if not isinstance(expression, If) or not any(
        _is_oblique(node.args[0], coordinates) for node in expression.atoms(If)
    ):
        return expression
    level = expression.args[0]
    above, below = (aligned(part, coordinates) for part in expression.args[1:])
    truth = _positive(level, coordinates, _MOST_COMPARISONS)
    return truth.choose(above, below) if truth else If(level, above, below)


def _is_oblique(level: Expr, coordinates: Collection[str]) -> bool:
    """Whether the level varies with several coordinates, and holds no field and no integral."""
    return (
        sum(level.has(symbol(name)) for name in coordinates) > 1
        and not jet_variables(level)
        and not nonlocal_terms(level)
    )


def _positive(level: Expr, coordinates: Collection[str], allowed: int) -> Truth | None:
    """Returns `level > 0` as comparisons of one coordinate each, or None if `allowed` of them cannot spell it."""
    if not _is_oblique(level, coordinates):
        return Truth("positive", (level,)) if allowed > 0 else None
    groups = []
    for levels in _alternatives(level, coordinates):
        truths = []
        for part in levels:
            if not (truth := _positive(part, coordinates, allowed)):
                return None
            allowed -= truth.comparisons
            truths.append(truth)
        groups.append(Truth.combine("all", truths))
    return Truth.combine("any", groups) if groups else None


def _alternatives(level: Expr, coordinates: Collection[str]) -> list[list[Expr]]:
    """Returns groups of simpler levels, such that the level is positive exactly where all those of some group are.

    It splits a maximum, a minimum or a product. The list is empty if the level is none of these.
    """
    for part in sympy.Add.make_args(level):
        factor, term = part.as_coeff_Mul()
        if isinstance(term, If) and _is_oblique(term.args[0], coordinates):
            inner, above, below = term.args
            # The branches differ by the inner level for max, by its negative for min, and by twice it for abs.
            multiple = next((count for count in (1, -1, 2) if above - below - count * inner == 0), 0)
            if multiple:  # a maximum if positive, and a minimum if negative
                first, second = (level - part + factor * branch for branch in (above, below))
                return [[first], [second]] if multiple * factor > 0 else [[first, second]]
    for factor in level.args if level.is_Mul else ():
        if factor.has(*map(symbol, coordinates)):
            rest = sympy.Mul(*(other for other in level.args if other is not factor))
            return [[factor, rest], [-factor, -rest]] if rest.has(*map(symbol, coordinates)) else []
    return []
