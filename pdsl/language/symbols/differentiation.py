"""Partial and total derivatives of expanded expressions, away from their jumps.

A jet variable is a field or one of its derivatives, taken as a plain symbol. A nonlocal term is an integral or a
convolution. An expression as written keeps its derivatives as `Diff` nodes, and an expanded one has them carried out.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache

import sympy
from sympy import Expr, Symbol

from pdsl.language.errors import ProblemError
from pdsl.language.symbols.jets import jet_variables, symbol
from pdsl.language.symbols.primitives import (
    Convolve,
    Diff,
    If,
    Integral,
    Minimum,
    Series,
    SpaceIntegral,
    nonlocal_terms,
)


def partial(expression: Expr, variable: Expr) -> Expr:
    """The derivative by a symbol, or by a whole nonlocal term, with all other symbols and nonlocal terms held fixed."""
    terms = nonlocal_terms(expression)
    if not terms:
        return _derivative(expression, variable)
    hidden = {term: sympy.Dummy(real=True) for term in terms}
    derivative = _derivative(expression.xreplace(hidden), hidden.get(variable, variable))
    return derivative.xreplace({dummy: term for term, dummy in hidden.items()})


# The derivative of each of these functions, as a sign and a function.
_PARTNERS = {
    sympy.sin: (1, sympy.cos),
    sympy.cos: (-1, sympy.sin),
    sympy.sinh: (1, sympy.cosh),
    sympy.cosh: (1, sympy.sinh),
}


@lru_cache(maxsize=4096)
def _derivative(expression: Expr, variable: Expr) -> Expr:
    """`sympy.diff` for the commonest operations, without its slow queries about assumptions."""
    if not expression.args:
        return sympy.S.One if expression == variable else sympy.S.Zero
    parts = expression.args
    inner = [_derivative(part, variable) for part in parts]
    moving = [i for i, change in enumerate(inner) if change is not sympy.S.Zero]
    if not moving:
        return sympy.S.Zero
    if expression.is_Add:
        return sympy.Add(*inner)
    if expression.is_Mul:
        return sympy.Add(*(sympy.Mul(*parts[:i], inner[i], *parts[i + 1 :]) for i in moving))
    if expression.is_Pow and moving == [0]:
        return parts[1] * parts[0] ** (parts[1] - 1) * inner[0]
    if isinstance(expression, If):
        return If(parts[0], inner[1], inner[2])
    if isinstance(expression, Minimum):
        return If(parts[0] - parts[1], inner[1], inner[0])
    if isinstance(expression, Series):
        return sympy.Add(*(expression.along(i) * change for i, change in enumerate(inner[len(parts) // 2 + 1 :])))
    if expression.func in _PARTNERS:
        sign, partner = _PARTNERS[expression.func]
        return sign * partner(parts[0], evaluate=False) * inner[0]
    if len(parts) == 1:
        return expression.fdiff() * inner[0]
    return expression.diff(variable)


def differentiate(expression: Expr, coordinate: str, fields: Mapping[str, tuple[str, ...]]) -> Expr:
    """The total derivative of an expanded expression, away from its jumps. `fields` gives each field's coordinates."""
    terms = [partial(expression, symbol(coordinate))]
    for jet in jet_variables(expression):
        if coordinate in fields[jet.field] and coordinate not in dict(jet.at):
            terms.append(partial(expression, jet.symbol) * jet.differentiated(coordinate).symbol)
    for term in nonlocal_terms(expression):
        terms.append(partial(expression, term) * _differentiate_nonlocal(term, coordinate, fields))
    return sympy.Add(*terms)


def _differentiate_nonlocal(term: Expr, coordinate: str, fields: Mapping[str, tuple[str, ...]]) -> Expr:
    """The derivative of an integral, by Leibniz's rule, or of a convolution, by that of its kernel."""
    if isinstance(term, SpaceIntegral):
        change = sympy.S.Zero if term.binds(coordinate) else differentiate(term.integrand, coordinate, fields)
        return SpaceIntegral(change, *term.args[1:]) if change != 0 else sympy.S.Zero
    if term.func == Convolve:
        kernel, operand = term.args
        if coordinate != "t" and kernel.has(symbol(coordinate)):
            return Convolve(partial(kernel, symbol(coordinate)), operand)
        change = differentiate(operand, coordinate, fields) if coordinate == "t" else sympy.S.Zero
        return Convolve(kernel, change) if change != 0 else sympy.S.Zero
    integrand, bound, lower, upper = term.args
    change = differentiate(integrand, coordinate, fields)
    total = Integral(change, bound, lower, upper) if change != 0 else sympy.S.Zero
    for limit, sign in ((upper, 1), (lower, -1)):
        if (speed := differentiate(limit, coordinate, fields)) != 0:
            total += sign * speed * _at_limit(integrand, bound, limit)
    return total


def _at_limit(integrand: Expr, bound: Symbol, limit: Expr) -> Expr:
    """The integrand with its variable at a limit, for the boundary term of Leibniz's rule."""
    moved = {bound: limit}
    for jet in jet_variables(integrand):
        if any(place == bound.name and limit != symbol(name) for name, place in jet.at):
            raise ProblemError(
                "an integral of a field can be differentiated only if its moving limit is the coordinate"
            )
        moved[jet.symbol] = replace(jet, at=tuple(item for item in jet.at if item[1] != bound.name)).symbol
    return integrand.xreplace(moved)


def expand_derivatives(expression: Expr, fields: Mapping[str, tuple[str, ...]]) -> Expr:
    """Carries out every `Diff`, between the jumps of its operand."""
    if not expression.has(Diff):
        return expression
    parts = [expand_derivatives(part, fields) for part in expression.args]
    return differentiate(parts[0], parts[1].name, fields) if expression.func == Diff else expression.func(*parts)
