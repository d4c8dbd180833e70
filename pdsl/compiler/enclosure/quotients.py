"""Quotients of exponentials, rewritten so that interval arithmetic bounds them tightly.

Intervals forget that the two exponentials in exp(a)/(1 + exp(a)) are one, and so bound it only where a changes by less
than one. As 1/(exp(-a) + 1) it is bounded exactly on any interval.
"""

import sympy
from sympy import Expr

from pdsl.language.symbols import exp


def without_exponential_numerators(node: Expr, leaves: frozenset[Expr]) -> Expr:
    """The same expression, with exponentials moved from numerators into denominators. `leaves` are left whole."""
    if node in leaves or not node.has(exp):
        return node
    parts = [without_exponential_numerators(part, leaves) for part in node.args]
    if node.is_Mul and (divided := _divided(parts)) is not None:
        return divided
    return node if tuple(parts) == node.args else node.func(*parts)


def _divided(factors: list[Expr]) -> Expr | None:
    """The product of the factors, if one has exponentials that can be moved into a sum which divides it. Else None."""
    for divisor in factors:
        base, power = divisor.as_base_exp()
        if not (base.is_Add and power.is_Integer and power < 0):
            continue
        shared = set().union(*(_exponent(term).free_symbols for term in base.args))
        for numerator in factors:
            terms = sympy.Add.make_args(numerator)
            if any(_exponent(term).free_symbols & shared for term in terms):
                others = [part for part in factors if part not in (divisor, numerator)]
                return sympy.Mul(*others, sympy.Add(*(_quotient(term, base, power) for term in terms)))
    return None


def _quotient(term: Expr, base: Expr, power: Expr) -> Expr:
    """term * base^power, with the term's exponential moved inside the power: e^a/(1 + e^a) is 1/(e^-a + 1)."""
    shift = _exponent(term) / power
    exponents = [sympy.expand_mul(_exponent(part) + shift) for part in base.args]
    shifted = [_factor(part) * (1 if own.is_zero else exp(own)) for part, own in zip(base.args, exponents)]
    return _factor(term) * sympy.Add(*shifted) ** power


def _exponent(term: Expr) -> Expr:
    """The sum of the arguments of a product's exponential factors."""
    return sympy.Add(*(part.args[0] for part in sympy.Mul.make_args(term) if isinstance(part, exp)))


def _factor(term: Expr) -> Expr:
    """What multiplies the exponentials."""
    return sympy.Mul(*(part for part in sympy.Mul.make_args(term) if not isinstance(part, exp)))
