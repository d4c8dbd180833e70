"""Multiplies products out, so that like terms cancel. Unlike `sympy.expand`, it cannot swell without bound."""

from itertools import product

import sympy
from sympy import Expr

_MOST_PRODUCTS = 256  # a product that would multiply out to more terms is left whole


def summands(expression: Expr) -> list[Expr]:
    """The terms of the expression once its products are multiplied out. Powers and functions stay whole."""
    if expression.is_Add:
        return [term for part in expression.args for term in summands(part)]
    if expression.is_Mul:
        factors = [summands(part) for part in expression.args]
        if sympy.prod(map(len, factors)) <= _MOST_PRODUCTS:
            return [sympy.Mul(*choice) for choice in product(*factors)]
    return [expression]


def multiplied_out(expression: Expr) -> Expr:
    """The expression as a sum of products, in which like terms have cancelled."""
    return sympy.Add(*summands(expression))
