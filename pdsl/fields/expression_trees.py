"""Expressions as trees of plain JSON, which can be read back without executing any text."""

from typing import Any

import sympy
from sympy import Expr

from pdsl.language.errors import ProblemError
from pdsl.language.symbols import Floor, If, Indicator, Integral, Lookup, Minimum, Multilinear, exp, symbol

# The language's own operations, such as choices, tables and integrals, by the names under which they are saved.
_OWN = {function.__name__: function for function in (If, Floor, Lookup, Minimum, Multilinear, Indicator, Integral, exp)}
_OPERATIONS = {"Add": sympy.Add, "Mul": sympy.Mul, "Pow": sympy.Pow} | _OWN


def encode(node: Expr) -> Any:
    """An expression as JSON: a symbol is its name, a number is itself, and an operation is [name, *operands]."""
    if node.is_Symbol:
        return node.name
    if node.is_Rational:
        return ["Rational", int(node.p), int(node.q)]
    if not node.args:
        return float(node)
    return [node.func.__name__, *map(encode, node.args)]


def decode(node: Any) -> Expr:
    """The expression that `encode` gave this tree for. Only mathematical functions may be named in it."""
    if isinstance(node, str):
        return symbol(node)
    if not isinstance(node, list):
        return sympy.Float(float(node))
    name, *parts = node
    if name == "Rational":
        return sympy.Rational(*map(int, parts))
    operation = _OPERATIONS.get(name) or getattr(sympy.functions, name, None)
    if (name not in _OPERATIONS and not isinstance(operation, sympy.FunctionClass)) or operation is None:
        raise ProblemError(f"The saved field uses '{name}', which is not a function of pdsl.")
    return operation(*map(decode, parts))
