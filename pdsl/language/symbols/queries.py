"""What an expression holds. Every solve asks the same of the same expressions, and sympy would search them anew."""

from functools import lru_cache
from typing import Any

from sympy import Expr, Symbol


@lru_cache(maxsize=16384)
def symbols_in(expression: Expr) -> frozenset[Symbol]:
    """The expression's symbols, those that an integral binds too. A shared subexpression is visited once."""
    if expression.is_Symbol:
        return frozenset([expression])
    return frozenset().union(*map(symbols_in, expression.args))


@lru_cache(maxsize=4096)
def atoms_in(expression: Expr, *kinds: Any) -> frozenset[Expr]:
    """The expression's parts of these kinds, at any depth."""
    return frozenset(expression.atoms(*kinds))
