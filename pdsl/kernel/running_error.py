"""How much of an expression's value is rounding, by running error analysis.

See Higham, Accuracy and Stability of Numerical Algorithms (SIAM, 2002), section 3.3. The bounds are of first order.

`inputs` map symbols, or whole terms such as integrals, to arrays of their values. The `Statement` is the parsed
problem, which supplies parameters, tables and the mesh. `If(level, above, below)` is `above` where the level is
positive, and otherwise `below`. `Lookup` and `Multilinear` interpolate tables, and an `Indicator` tells whether a point
lies in a volume of the mesh.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from pdsl.kernel.indicators import indicator
from pdsl.language.statement import Statement
from pdsl.language.symbols import RECIPROCALS, Floor, If, Indicator, Lookup, Minimum, Multilinear
from pdsl.numerics import interval_functions

Array = Any  # a numpy array or a number

EPSILON = float(np.finfo(float).eps)
FIELD_ROUNDING = 1e-12  # of a solved field's values: what a solve leaves, even where two approximations agree
_AVOIDABLE = 100  # times what the rounding of its inputs causes anyway: a smaller error is not the formula's fault

# Each function's derivative, from its argument x and value y. Signs matter, since the effects of one input may cancel.
_SLOPES: dict[str, Callable[[Array, Array], Array]] = {
    "exp": lambda x, y: y,
    "log": lambda x, y: 1 / x,
    "sin": lambda x, y: np.cos(x),
    "cos": lambda x, y: -np.sin(x),
    "tan": lambda x, y: 1 + y * y,
    "sinh": lambda x, y: np.cosh(x),
    "cosh": lambda x, y: np.sinh(x),
    "tanh": lambda x, y: np.cosh(x) ** -2,
    "asin": lambda x, y: (1 - x * x) ** -0.5,
    "acos": lambda x, y: -((1 - x * x) ** -0.5),
    "atan": lambda x, y: 1 / (1 + x * x),
    "asinh": lambda x, y: 1 / np.hypot(1, x),
    "acosh": lambda x, y: (x * x - 1) ** -0.5,
    "atanh": lambda x, y: 1 / (1 - x * x),
    "erf": lambda x, y: np.exp(-x * x) * (2 / np.pi**0.5),
    "erfc": lambda x, y: np.exp(-x * x) * (-2 / np.pi**0.5),
    "abs": lambda x, y: np.sign(x),
    "floor": lambda x, y: 0.0,
    "sign": lambda x, y: 0.0,
}
_AMPLIFYING = ("log", "acos", "acosh")  # near an argument of one, they lose digits as a difference does


@dataclass(frozen=True)
class Rounded:
    """A value in float64, a bound on its rounding if the inputs are exact, and its derivatives by those inputs."""

    value: Array
    error: Array
    slopes: Mapping[Expr, Array]

    def change(self, steps: Mapping[Expr, Array]) -> Array:
        """A first-order bound on the change of the value, if each input changes by up to its entry in `steps`."""
        return sum((np.abs(slope * steps[item]) for item, slope in self.slopes.items() if item in steps), np.float64(0))

    def is_avoidable(self, inputs: Mapping[Expr, Array]) -> Array:
        """Where the error is the formula's own, so that more digits in the arithmetic would remove it."""
        return (self.error > _AVOIDABLE * EPSILON * self.change(inputs)) | np.isinf(self.error)


@lru_cache(maxsize=4096)
def may_cancel(expression: Expr) -> bool:
    """Whether any operation in it can lose digits."""
    return expression.is_Add or expression.func.__name__ in _AMPLIFYING or any(map(may_cancel, expression.args))


def rounded(statement: Statement, expression: Expr, inputs: Mapping[Expr, Array]) -> Rounded:
    """The expression's value in float64, with a bound on its rounding and its derivatives by the inputs.

    Any unknown function in it must be among the `inputs`. Callers silence numpy's warnings.
    """
    known = {item: Rounded(np.asarray(value, float)[()], 0.0, {item: 1.0}) for item, value in inputs.items()}

    def visit(node: Expr) -> Rounded:
        if node not in known:
            known[node] = operation(node)
        return known[node]

    def operation(node: Expr) -> Rounded:
        """One node's value, error and slopes, from those of its operands. A constant has half an ulp of error."""
        if not node.args:
            number = np.float64(statement.parameters[node.name] if node.is_Symbol else node)
            return Rounded(number, 0.0 if node.is_Integer else EPSILON / 2 * abs(number), {})
        if isinstance(node, Minimum):
            return visit(node.as_if())
        if isinstance(node, Multilinear):
            return visit(node.by_corners())
        parts = [visit(part) for part in node.args]
        if node.is_Add:
            return reduce(lambda a, b: _result(a.value + b.value, (a, 1.0), (b, 1.0)), parts)
        if node.is_Mul:
            return reduce(lambda a, b: _result(a.value * b.value, (a, b.value), (b, a.value)), parts)
        if node.is_Pow:
            return _power(*parts)
        if isinstance(node, If):
            return _choice(parts[0], parts[1], parts[2], inputs)
        if isinstance(node, Lookup):
            return _lookup(statement, node, parts[2])
        if isinstance(node, Indicator):
            return Rounded(indicator(statement.mesh, int(node.args[0]), *(part.value for part in parts[1:])), 0.0, {})
        if node.func == sympy.atan2:
            y, x = parts
            square = x.value**2 + y.value**2
            return _result(np.arctan2(y.value, x.value), (y, x.value / square), (x, -y.value / square))
        return _function("floor" if isinstance(node, Floor) else node.func.__name__.lower(), parts[0])

    return visit(expression)


def _result(value: Array, *operands: tuple[Rounded, Array]) -> Rounded:
    """One operation's `value` with its own rounding, and its operands' errors and slopes by the chain rule.

    Each operand comes with the operation's derivative by it.
    """
    error = EPSILON / 2 * abs(value)
    slopes: dict[Expr, Array] = {}
    for operand, derivative in operands:
        error = error + np.fmax(abs(derivative) * operand.error, 0.0)  # an exact operand has no effect, however steep
        for item, slope in operand.slopes.items():
            slopes[item] = slopes.get(item, 0.0) + derivative * slope
    return Rounded(value, error, slopes)


def _power(base: Rounded, order: Rounded) -> Rounded:
    """base^order, with the errors of both carried through it."""
    value = base.value**order.value
    by_base = order.value * base.value ** (order.value - 1)
    return _result(value, (base, by_base), (order, value * np.log(abs(base.value) + (base.value == 0))))


def _function(name: str, x: Rounded) -> Rounded:
    """A function of the language by name, with its argument's error carried through it.

    `RECIPROCALS` maps functions such as sec to those that they are one over. The interval library is used only as a
    table of functions by name, since it takes plain numbers too.
    """
    if name in RECIPROCALS:
        return _power(_function(RECIPROCALS[name], x), Rounded(-1.0, 0.0, {}))
    value = interval_functions.library()[name](x.value)
    return _result(value, (x, _SLOPES[name](x.value, value)))


def _choice(level: Rounded, above: Rounded, below: Rounded, inputs: Mapping[Expr, Array]) -> Rounded:
    """The branch of an `If` that the level's sign selects, with its error and slopes.

    Where avoidable rounding may have turned that sign, the error includes the gap to the other branch.
    """
    is_above = level.value > 0
    unsure = (abs(level.value) < level.error) & level.is_avoidable(inputs)
    error = np.where(is_above, above.error, below.error) + np.where(unsure, abs(above.value - below.value), 0.0)
    slopes = {
        item: np.where(is_above, above.slopes.get(item, 0.0), below.slopes.get(item, 0.0))
        for item in {**above.slopes, **below.slopes}
    }
    return Rounded(np.where(is_above, above.value, below.value), error, slopes)


def _lookup(statement: Statement, node: Expr, x: Rounded) -> Rounded:
    """A table's value or slope, with its argument's error carried through it.

    The node's arguments are the table's number, 1 for the slope or 0 for the value, and x.
    """
    table = statement.tables[int(node.args[0])]
    rates = np.concatenate([[0.0], np.diff(table.values) / np.diff(table.points), [0.0]])
    rate = rates[np.searchsorted(table.points, x.value)]
    return _result(rate) if node.args[1] else _result(np.interp(x.value, table.points, table.values), (x, rate))
