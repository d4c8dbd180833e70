"""Values of expressions at single points in 200 digits and with no limit on the exponent, by mpmath.

This is for what float64 cannot do: a difference that cancels, and an overflow inside a finite expression.
A float is read as the shortest decimal that rounds to it, which is the number that the user wrote.

`If(level, a, b)` is a where the expression `level` is positive, and b elsewhere. A `Lookup` interpolates a table of
one argument, and a `Multilinear` one of several. A `Series` is the expansion of a function that is to be fitted.
"""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import mpmath  # type: ignore[import-untyped]
import sympy
from sympy import Expr

from pdsl.language.statement import Table
from pdsl.language.symbols import Floor, If, Lookup, Minimum, Multilinear, Series

Precise = Any  # mpmath's real number

_BITS = 700
_ZERO_BITS = 640  # a sum that loses more is zero but for the rounding of its terms
_LARGEST_BITS = 1100  # of an argument: just past float64. The exponential of a far larger one would never finish.
_GROWING = ("exp", "sinh", "cosh", "erfc", "sech", "csch")
_SMALL_POWER = 8  # no higher constant power of an engineering quantity leaves the range of float64


def precise(expression: Expr, point: Mapping[Any, Any], tables: Sequence[Table] = ()) -> Precise:
    """The value, or NaN where there is no real one. `point` has the symbols by name, and any integrals themselves."""
    context = _context()
    known: dict[Expr, Precise] = {}

    def visit(node: Expr) -> Precise:
        """Returns a node's value, from the point if it is given there, working each distinct node out once."""
        if node not in known:
            key = node.name if node.is_Symbol else node
            known[node] = decimal(point[key]) if key in point else operation(node)
        return known[node]

    def operation(node: Expr) -> Precise:
        """Evaluates a node from its arguments. Of an `If`, only the branch that is taken is evaluated."""
        if not node.args:
            return _number(node)
        if isinstance(node, If):
            level = visit(node.args[0])
            return level if context.isnan(level) else visit(node.args[1 if level > 0 else 2])
        if isinstance(node, Series):  # an unknown function is checked at its guess
            return context.zero
        if isinstance(node, Minimum):
            return visit(node.as_if())
        if isinstance(node, Multilinear):
            return visit(node.by_corners())
        if isinstance(node, Lookup):
            return _interpolated(tables[int(node.args[0])], int(node.args[1]), visit(node.args[2]))
        return _applied(node, [visit(part) for part in node.args])

    try:
        return visit(expression)
    except (ArithmeticError, ValueError, KeyError):
        return context.nan


def decimal(value: Any) -> Precise:
    """A float as the shortest decimal that rounds to it."""
    context = _context()
    return value if isinstance(value, context.mpf) else context.mpf(repr(float(value)))


def is_finite(value: Precise) -> bool:
    return bool(_context().isfinite(value))


def is_steep(exponent: Expr) -> bool:
    """Whether a power with this exponent may overflow."""
    return not (exponent.is_Number and abs(exponent) <= _SMALL_POWER)


@lru_cache(maxsize=4096)
def may_overflow(expression: Expr) -> bool:
    """Whether it holds a function that can leave the range of float64 at an ordinary argument."""
    if expression.is_Pow and is_steep(expression.exp):
        return True
    return expression.func.__name__ in _GROWING or any(map(may_overflow, expression.args))


@lru_cache(maxsize=4096)
def absorbs_overflow(expression: Expr) -> bool:
    """Whether it may be finite although a part of it overflows."""
    inner = [part for part in expression.args if may_overflow(part)]
    if expression.is_Add or isinstance(expression, If):
        absorbs = isinstance(expression, If) and bool(inner)  # torch differentiates both branches
    elif expression.is_Mul:
        absorbs = len(inner) > 1
    elif expression.is_Pow and expression.exp.is_Integer:
        absorbs = bool(inner) and expression.exp < 0
    else:
        absorbs = bool(inner) or expression.func.__name__ in ("sech", "csch")
    return bool(absorbs) or any(map(absorbs_overflow, inner))


@cache
def _context() -> Any:
    """The mpmath context of this module. Having its own leaves the user's precision alone."""
    context = mpmath.mp.clone()
    context.prec = _BITS
    return context


def _number(node: Expr) -> Precise:
    """A number, pi or e in many digits."""
    context = _context()
    if node.is_Rational:
        return context.mpf(node.p) / node.q
    if node.is_Float:
        # A float64 has 53 bits. A number with more was made in many digits, and keeps them.
        return decimal(node) if node._prec <= 53 else context.mpf(node._mpf_)
    return +context.pi if node is sympy.pi else +context.e if node is sympy.E else context.nan


def _applied(node: Expr, arguments: list[Precise]) -> Precise:
    """One operation on its arguments' values. It gives NaN if the result is not real."""
    context = _context()
    if node.is_Add:
        return _unless_rounding(context.fsum(arguments), max(map(abs, arguments)))
    if node.is_Mul:
        return context.fprod(arguments)
    if node.is_Pow:
        value = context.power(arguments[0], _bounded(arguments[1]))
    elif isinstance(node, Floor):
        value = context.floor(_bounded(arguments[0]))
    elif (name := node.func.__name__) in ("log", "asinh", "acosh", "atan2"):
        value = getattr(context, name)(*arguments)
    elif hasattr(context, name):
        value = getattr(context, name)(_bounded(arguments[0]))
        value = _unless_rounding(value, abs(arguments[0])) if name in ("sin", "cos", "tan") else value
    else:
        value = context.nan
    return value if isinstance(value, context.mpf) else context.nan


def _unless_rounding(value: Precise, size: Precise) -> Precise:
    """The value, or zero if it is only the rounding of terms of this size."""
    context = _context()
    return context.zero if abs(value) < context.ldexp(size, -_ZERO_BITS) else value


def _bounded(argument: Precise) -> Precise:
    """The argument, or an infinity if it is so large that a function of it would take too long."""
    context = _context()
    return argument * context.inf if context.mag(argument) > _LARGEST_BITS else argument


def _interpolated(table: Table, order: int, x: Precise) -> Precise:
    """Returns a table's value at x or, for order 1, its slope. As in the solvers, it is constant beyond its span."""
    if math.isnan(x):
        return x
    inside = min(max(x, decimal(table.points[0])), decimal(table.points[-1]))
    piece = min(max(1, bisect_left(table.points, float(inside))), len(table.points) - 1)
    left, right = map(decimal, table.points[piece - 1 : piece + 1])
    first, last = map(decimal, table.values[piece - 1 : piece + 1])
    slope = (last - first) / (right - left)
    return slope * (x == inside) if order else first + slope * (inside - left)
