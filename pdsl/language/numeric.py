"""Values of expressions at single points, in float64. The checks use this; it needs no array library.

`If(level, a, b)` is a where the expression `level` is positive, and b elsewhere. A `Lookup` interpolates a table of
one argument, and a `Multilinear` one of several. An `Indicator` is 1 in a named volume of a mesh, and -1 elsewhere.
A `Series` is the expansion of a function that is to be fitted.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence

from sympy import Expr

from pdsl.language.precise import absorbs_overflow, precise
from pdsl.language.statement import Table
from pdsl.language.symbols import RECIPROCALS, Floor, If, Indicator, Lookup, Minimum, Multilinear, Series

Point = Mapping[str, float]  # by the names of symbols
Evaluator = Callable[[Point], float]


def volume_key(index: int) -> str:
    """The name under which a point of a mesh holds the value of a volume's `Indicator`."""
    return f"volume#{index}"


def evaluator(expression: Expr, tables: Sequence[Table] = ()) -> Evaluator:
    """The expression as a function. It gives NaN where there is no real value, and for integrals.

    An overflow on the way to a finite value, as in a steep sigmoid, is no fault.
    """
    function = _compile(expression, tables, {})

    def guarded(point: Point) -> float:
        """Evaluates in float64. An arithmetic error gives NaN, but a harmless overflow is retried in many digits."""
        try:
            return function(point)
        except (ArithmeticError, ValueError):
            value = float(precise(expression, point, tables)) if absorbs_overflow(expression) else math.nan
            return value if math.isfinite(value) else math.nan

    return guarded


def _compile(node: Expr, tables: Sequence[Table], compiled: dict[Expr, Evaluator]) -> Evaluator:
    """Returns the function that evaluates a node at a point.

    Each distinct part is compiled once, since the level of many holes holds each of them many times.
    """
    if isinstance(node, Multilinear):
        return _compile(node.by_corners(), tables, compiled)
    if node not in compiled:
        compiled[node] = _operation(node, [_compile(part, tables, compiled) for part in node.args], tables)
    return compiled[node]


def _operation(node: Expr, parts: list[Evaluator], tables: Sequence[Table]) -> Evaluator:
    """The function that evaluates one node, given those of its arguments."""
    if node.is_Symbol:
        name = node.name
        return lambda point: point[name]
    if not node.args:
        number = float(node) if node.is_Number or node.is_NumberSymbol else math.nan
        return lambda point: number
    if node.is_Add:
        return lambda point: sum([part(point) for part in parts])
    if node.is_Mul:
        return lambda point: math.prod([part(point) for part in parts])
    if node.is_Pow:
        return lambda point: math.pow(parts[0](point), parts[1](point))
    if isinstance(node, If):
        return _branching(*parts)
    if isinstance(node, Minimum):
        return lambda point: _least(parts[0](point), parts[1](point))
    if isinstance(node, Lookup):
        table = tables[int(node.args[0])]
        order = int(node.args[1])
        return lambda point: _interpolate(table, order, parts[2](point))
    if isinstance(node, Indicator):
        key = volume_key(int(node.args[0]))
        return lambda point: point.get(key, math.nan)
    if isinstance(node, Series):  # an unknown function is checked at its guess
        return lambda point: 0.0
    kind = "floor" if isinstance(node, Floor) else node.func.__name__
    if kind in RECIPROCALS:
        inverse = getattr(math, RECIPROCALS[kind])
        return lambda point: 1 / inverse(parts[0](point))
    function = getattr(math, kind, None)
    if function is None:
        return lambda point: math.nan
    return lambda point: float(function(*[part(point) for part in parts]))


def _least(first: float, second: float) -> float:
    """The smaller number, or NaN if either is."""
    return first if first < second or math.isnan(first) else second


def _branching(level: Evaluator, above: Evaluator, below: Evaluator) -> Evaluator:
    """An `If`. Only the branch that is taken is evaluated."""

    def chosen(point: Point) -> float:
        """Returns the value of the branch that the level picks, or NaN if the level has no value."""
        value = level(point)
        if math.isnan(value):
            return math.nan
        return above(point) if value > 0 else below(point)

    return chosen


def _interpolate(table: Table, order: int, x: float) -> float:
    """A table's value or, for order 1, its slope. Beyond its span it has none."""
    points = table.points
    values = table.values
    if not points[0] <= x <= points[-1]:
        return math.nan
    piece = max(1, bisect_left(points, x))
    slope = (values[piece] - values[piece - 1]) / (points[piece] - points[piece - 1])
    return slope if order else values[piece - 1] + slope * (x - points[piece - 1])
