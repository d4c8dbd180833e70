"""Expression graphs that are recorded by operator overloading, and differentiated in forward mode.

See Griewank and Walther, Evaluating Derivatives (SIAM, 2008), chapter 3.

A numerical scheme is written once, as ordinary arithmetic on `Traced` values that stand for one entry of an array.
`loops.py` then runs the graph over whole arrays. Operations on plain numbers are carried out at once.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial, reduce
from typing import Any, TypeAlias

import numpy as np

Number: TypeAlias = "Traced | float"

LEAVES = ("load", "scalar")
_TINY = 1e-300  # keeps the slope of a root finite at zero


class Traced:
    """The result of `operation` on `operands`. A leaf has none, and its `detail` says what it reads."""

    __slots__ = ("detail", "operands", "operation")
    __array_ufunc__ = None  # so that a numpy scalar on the left leaves the operation to this class

    def __init__(self, operation: str, *operands: Number, detail: tuple[Any, ...] = ()) -> None:
        self.operation = operation
        self.operands = operands
        self.detail = detail

    def __add__(self, other: Number) -> Number:
        return self if _equals(other, 0) else Traced("add", self, other)

    __radd__ = __add__

    def __sub__(self, other: Number) -> Number:
        return self if _equals(other, 0) else Traced("subtract", self, other)

    def __rsub__(self, other: Number) -> Number:
        return -self if _equals(other, 0) else Traced("subtract", other, self)

    def __neg__(self) -> Number:
        return self.operands[0] if self.operation == "negative" else Traced("negative", self)

    def __mul__(self, other: Number) -> Number:
        if _equals(other, 0):
            return 0.0
        return self if _equals(other, 1) else Traced("multiply", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Number) -> Number:
        return self if _equals(other, 1) else Traced("divide", self, other)

    def __rtruediv__(self, other: Number) -> Number:
        return 0.0 if _equals(other, 0) else Traced("divide", other, self)

    def __pow__(self, other: Number) -> Number:
        return power(self, other)

    def __rpow__(self, other: Number) -> Number:
        return power(other, self)

    def __abs__(self) -> Number:
        return Traced("abs", self)

    def __gt__(self, other: Number) -> Traced:
        return Traced("greater", self, other)

    def __lt__(self, other: Number) -> Traced:
        return Traced("greater", other, self)

    def __ge__(self, other: Number) -> Traced:
        return Traced("at_least", self, other)

    def __le__(self, other: Number) -> Traced:
        return Traced("at_least", other, self)

    def __and__(self, other: Traced | bool) -> Traced | bool:
        return Traced("both", self, other) if isinstance(other, Traced) else other and self

    __rand__ = __and__

    def __bool__(self) -> bool:
        raise TypeError("a traced value cannot decide a branch; use where")


def _equals(value: Number, number: float) -> bool:
    return not isinstance(value, Traced) and value == number


def is_zero(value: Number) -> bool:
    """Whether it is the plain number zero, so that no array is needed to hold it."""
    return _equals(value, 0)


def load(array: str, direction: int = 0, shift: int = 0) -> Traced:
    """The entry of an array that lies `shift` strides along a direction from the loop's place."""
    return Traced("load", detail=(array, direction if shift else 0, shift))


def scalar(name: str) -> Traced:
    """A number that is given when the loop is run."""
    return Traced("scalar", detail=(name,))


def call(name: str, *operands: Number) -> Number:
    """A function of the C library, such as exp or atan2."""
    if any(isinstance(operand, Traced) for operand in operands):
        return Traced(name, *operands)
    return float(getattr(math, name)(*operands))


def where(condition: Any, above: Number, below: Number) -> Number:
    """`above` where the condition holds, and else `below`. Both are computed."""
    if not isinstance(condition, Traced):
        return above if condition else below
    if above is below or (not isinstance(above, Traced) and _equals(below, above)):
        return above
    return Traced("where", condition, above, below)


def _extreme(name: str, plain: Callable[[Any, Any], Any], first: Number, second: Number) -> Number:
    if first is second:
        return first
    is_traced = isinstance(first, Traced) or isinstance(second, Traced)
    return Traced(name, first, second) if is_traced else plain(first, second)


def maximum(*values: Number) -> Number:
    return reduce(partial(_extreme, "maximum", max), values)


def minimum(*values: Number) -> Number:
    return reduce(partial(_extreme, "minimum", min), values)


def every(conditions: Iterable[Any]) -> Any:
    """The condition that all of these hold."""
    return reduce(operator.and_, conditions, True)


def root(value: Number) -> Number:
    """The square root, and zero for a negative number, such as one that rounding leaves of a vanishing depth."""
    return call("sqrt", maximum(value, 0.0))


def power(base: Number, exponent: Number) -> Number:
    """The power. As with `root`, a negative base counts as zero unless the exponent is a whole number."""
    if isinstance(exponent, Traced):
        return Traced("pow", where(exponent > call("floor", exponent), maximum(base, 0.0), base), exponent)
    if exponent < 0:
        return 1.0 / power(base, -exponent)
    if 4 * exponent != round(4 * exponent) or exponent > 16:
        return call("pow", base if exponent == round(exponent) else maximum(base, 0.0), exponent)
    # Products and square roots are many times quicker than a general power, and run in vector registers.
    factors = [base] * int(exponent)
    halves, quarters = divmod(round(4 * exponent) % 4, 2)
    factors += [root(base)] * halves + [root(root(base))] * quarters
    return reduce(operator.mul, factors, 1.0)


def lookup(table: int, order: int, argument: Number) -> Traced:
    """A table's linear interpolant, or its slope if `order` is 1. Beyond its span it is constant."""
    return Traced("lookup", argument, Traced("locate", argument, detail=(table,)), detail=(table, order))


def in_order(results: Iterable[Number]) -> Iterator[Traced]:
    """Each node that the results depend on, once, and after its operands."""
    seen: set[int] = set()
    stack = [(result, False) for result in reversed(list(results))]
    while stack:
        node, is_ready = stack.pop()
        if not isinstance(node, Traced):
            continue
        if is_ready:
            yield node
        elif id(node) not in seen:
            seen.add(id(node))
            stack += [(node, True), *((operand, False) for operand in reversed(node.operands))]


# The derivative of each function of one argument, from the argument and the function's value.
_SLOPES: dict[str, Callable[[Any, Any], Any]] = {
    "negative": lambda x, value: -1.0,
    "abs": lambda x, value: where(x < 0.0, -1.0, 1.0),
    "floor": lambda x, value: 0.0,
    "sqrt": lambda x, value: where(x > 0.0, 0.5 / value, 0.0),
    "exp": lambda x, value: value,
    "log": lambda x, value: 1.0 / x,
    "sin": lambda x, value: call("cos", x),
    "cos": lambda x, value: -call("sin", x),
    "tan": lambda x, value: 1.0 + value * value,
    "sinh": lambda x, value: call("cosh", x),
    "cosh": lambda x, value: call("sinh", x),
    "tanh": lambda x, value: 1.0 - value * value,
    "asin": lambda x, value: 1.0 / root(1.0 - x * x),
    "acos": lambda x, value: -1.0 / root(1.0 - x * x),
    "atan": lambda x, value: 1.0 / (1.0 + x * x),
    "asinh": lambda x, value: 1.0 / root(x * x + 1.0),
    "acosh": lambda x, value: 1.0 / root(x * x - 1.0),
    "atanh": lambda x, value: 1.0 / (1.0 - x * x),
    "erf": lambda x, value: 2 / math.sqrt(np.pi) * call("exp", -x * x),
    "erfc": lambda x, value: -2 / math.sqrt(np.pi) * call("exp", -x * x),
}
FUNCTIONS = (*(name for name in _SLOPES if name not in ("negative", "abs")), "atan2", "pow")


def derivatives(results: list[Number], leaf: Traced) -> list[Number]:
    """The derivative of each result by a leaf, within the branches that are taken."""
    changes: dict[int, Number] = {}
    for node in in_order(results):
        if node.operation in LEAVES:
            changes[id(node)] = float((node.operation, node.detail) == (leaf.operation, leaf.detail))
            continue
        inner = [changes.get(id(operand), 0.0) for operand in node.operands]
        changes[id(node)] = 0.0 if all(map(is_zero, inner)) else _chain_rule(node, inner)
    return [changes.get(id(result), 0.0) for result in results]


def _chain_rule(node: Traced, inner: list[Number]) -> Number:
    """The derivative of a node, from those of its operands."""
    first, *others = node.operands
    match node.operation:
        case "add":
            return inner[0] + inner[1]
        case "subtract":
            return inner[0] - inner[1]
        case "multiply":
            return inner[0] * others[0] + first * inner[1]
        case "divide":
            return (inner[0] - node * inner[1]) / others[0]
        case "where":
            return where(first, inner[1], inner[2])
        case "maximum":
            return where(first > others[0], inner[0], inner[1])
        case "minimum":
            return where(first < others[0], inner[0], inner[1])
        case "pow":
            by_base = where(abs(first) > _TINY, others[0] * node / first, 0.0) * inner[0]
            return by_base if is_zero(inner[1]) else by_base + node * call("log", maximum(first, _TINY)) * inner[1]
        case "atan2":
            return (inner[0] * others[0] - first * inner[1]) / (first * first + others[0] * others[0])
        case "lookup":
            table, order = node.detail
            return 0.0 if order else lookup(table, 1, first) * inner[0]
        case "greater" | "at_least" | "both" | "locate":
            return 0.0
    return _SLOPES[node.operation](first, node) * inner[0]
