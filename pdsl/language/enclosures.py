"""What enclosures prove about a statement while it is loaded, and examples that samples would miss.

The compiler's `Kernel.enclose` is the quicker evaluator, but belongs to a later layer. The rules are the same.
The search is branch and bound by interval arithmetic (R. E. Moore, Interval Analysis, Prentice-Hall, 1966).

An enclosure is an interval that is certain to hold all of an expression's values. The box is the product of the
coordinates' intervals. A level is an expression whose sign is asked about. A `Point` maps the names of coordinates
and parameters to numbers. A jet variable is the symbol for a field or one of its derivatives. `If(level, a, b)` is a
where the expression `level` is positive, and b elsewhere.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add, mul

import numpy as np
from sympy import Expr

from pdsl.language.nearness import rounding_of
from pdsl.language.numeric import Point, volume_key
from pdsl.language.statement import NEARNESS, Statement
from pdsl.language.symbols import RECIPROCALS, Floor, If, Indicator, Lookup, Minimum, Multilinear, Series, symbol
from pdsl.numerics.bisection import Boxes, Flags, bisect
from pdsl.numerics.interval_functions import interpolated, library
from pdsl.numerics.intervals import Array, Interval
from pdsl.numerics.multilinear import enclose

_MOST_BOXES = 30_000  # some hundredths of a second, which find a ring that is a ten-millionth of its box thick
_BRANCHING = 16  # parts into which a box is cut at once, as far as its axes allow
_OFF_CENTRE = (0.3, 0.7)  # a box is tried at an irrational fraction within these, since edges tend to lie at round ones
_ANYTHING = Interval(np.float64(-np.inf), np.float64(np.inf))


@dataclass(frozen=True)
class SearchResult:
    """With neither an example nor the proof that there is none, the question is open."""

    example: Point | None
    is_empty: bool
    is_negligible: bool  # empty, but for specks that are too small to examine, as where a region touches a face


def search(statement: Statement, levels: Sequence[Expr], given: Point) -> SearchResult:
    """Looks for a place in the box where all the levels are positive.

    `given` has values for some coordinates and jet variables. Any other, and any integral, may be anything. An example
    holds for some way around it, so that it is no accident of rounding, nor a point on the very edge of two parts.

    `bisect` cuts the boxes that `examine` marks. It hands back those that were too narrow to cut as `narrowest`, and
    those left at its limit as `abandoned`. `NEARNESS` is the tiny fraction of the domain that counts as touching.
    """
    used = {name for name in statement.domain if any(level.has(symbol(name)) for level in levels)}
    names = [name for name in statement.domain if name in used and name not in given]
    middle = {name: sum(ends) / 2 for name, ends in statement.domain.items()}
    known = {**statement.parameters, **middle, **given}
    if not names:
        with np.errstate(all="ignore"):
            bounds = [enclosure(statement, level, known) for level in levels]
        is_empty = any(bound.upper <= 0 for bound in bounds)
        return SearchResult(known if all(bound.lower > 0 for bound in bounds) else None, is_empty, is_empty)

    start = Boxes.of(*np.transpose([statement.domain[name] for name in names]))
    # Along each axis, the distance around an example over which the levels must stay positive.
    reach = np.maximum(NEARNESS * start.widths[0], [rounding(statement, name) for name in names])
    offsets = np.interp(np.sqrt(2) * np.arange(1, len(names) + 1) % 1, [0, 1], _OFF_CENTRE)
    blurred = {name: _around(given[name], rounding(statement, name)) for name in used.intersection(given)}
    examples: list[Point] = []

    def examine(boxes: Boxes) -> Flags:
        """Notes an example if a box holds one, and returns which boxes are worth dividing."""
        points = boxes.lower + offsets * boxes.widths
        near = {**known, **blurred, **dict(zip(names, map(_around, points.T, reach)))}
        whole = {**known, **dict(zip(names, boxes.variables()))}
        holds, may_hold = np.ones((2, len(boxes)), bool)
        for level in levels:
            holds &= enclosure(statement, level, near).lower > 0
            may_hold &= enclosure(statement, level, whole).upper > 0
        examples.extend({**known, **dict(zip(names, point.tolist()))} for point in points[holds][:1])
        return np.asarray(may_hold & (not examples))

    parts = max(2, int(_BRANCHING ** (1 / len(names))))
    leaves = bisect(start, examine, smallest=reach, parts=parts, most=_MOST_BOXES)
    is_negligible = not (examples or len(leaves.abandoned))
    return SearchResult(examples[0] if examples else None, is_negligible and not len(leaves.narrowest), is_negligible)


def vanishes(statement: Statement, expression: Expr, given: Point) -> bool:
    """Whether the expression is provably zero all over the box."""
    return all(search(statement, [side], given).is_empty for side in (expression, -expression))


def exceeds(statement: Statement, expression: Expr, size: float, given: Point) -> bool:
    """Whether a place in the box was found where the expression is larger than this."""
    return any(search(statement, [side - size], given).example for side in (expression, -expression))


def rounding(statement: Statement, coordinate: str) -> float:
    """The distance below which two values of a coordinate may be meant to be one."""
    return rounding_of(statement.domain[coordinate])


def _around(middle: Array, reach: float) -> Interval:
    return Interval(np.subtract(middle, reach), np.add(middle, reach))


def enclosure(statement: Statement, expression: Expr, values: Mapping[str, Interval | Array]) -> Interval:
    """Bounds on an expression by interval arithmetic. A name that has no value may be anything.

    `library` has the interval rule of each function. A `Lookup` or a `Multilinear` interpolates a table. An `Indicator`
    marks a mesh's volume, and is read from `values`. A `Series` is a fitted function's change from its guess.
    """
    found: dict[Expr, Interval | Array] = {}

    def visit(node: Expr) -> Interval | Array:
        """Returns a node's bounds or exact value, working each distinct node out once."""
        if node not in found:
            value = evaluate(node)
            found[node] = value if isinstance(value, Interval) else np.float64(value)
        return found[node]

    def evaluate(node: Expr) -> Interval | Array:
        """Applies the interval rule of a node's own operation to the bounds of its arguments."""
        if node.is_Symbol:
            return values.get(node.name, _ANYTHING)
        if not node.args:
            return float(node) if node.is_Number or node.is_NumberSymbol else _ANYTHING
        if isinstance(node, Indicator):
            return values.get(volume_key(int(node.args[0])), _ANYTHING)
        if isinstance(node, Series):  # an unknown function is checked at its guess
            return 0.0
        kind = "floor" if isinstance(node, Floor) else node.func.__name__
        parts = [visit(part) for part in node.args]
        if node.is_Add or node.is_Mul:
            return reduce(add if node.is_Add else mul, parts)
        if node.is_Pow:
            return parts[0] ** parts[1]
        if isinstance(node, If):
            return _branch(node, *parts)
        if isinstance(node, Minimum):
            return -library()["maximum"](-parts[0], -parts[1])
        if isinstance(node, Lookup):
            table = statement.tables[int(node.args[0])]
            return interpolated(
                np.array(table.points), np.array(table.values), int(node.args[1]), Interval.of(parts[2])
            )
        if isinstance(node, Multilinear):
            grid = np.reshape(statement.tables[int(node.args[0])].values, node.sizes)
            return enclose(grid, node.orders, parts[-len(node.sizes) :])
        functions = library()  # only now, since it imports scipy
        if kind in RECIPROCALS:
            return 1 / functions[RECIPROCALS[kind]](*parts)
        return functions[kind](*parts) if kind in functions else _ANYTHING

    return Interval.of(visit(expression))


def _branch(node: Expr, level: Interval | Array, above: Interval | Array, below: Interval | Array) -> Interval | Array:
    """Returns bounds on an `If`, given those of its arguments.

    One that spells min, max or abs is bounded as such, which is tighter.
    """
    functions = library()
    difference = node.args[1] - node.args[2]
    for sign in (1, -1):
        if any(difference == sign * multiple * node.args[0] for multiple in (1, 2)):
            return sign * functions["maximum"](sign * above, sign * below)
    return functions["where"](level, above, below)
