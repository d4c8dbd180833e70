"""Writes expressions as the text of a Python function, with one assignment for each distinct node.

That is common subexpression elimination. The operations are left as names, which each back end binds to its own.

Besides sympy's nodes there are `If(level, a, b)`, which is a where level > 0 and else b; `Lookup` and `Multilinear`,
which interpolate tables; `Indicator`, which tells a mesh's volume; `Series`, a derivative of an unknown function's
expansion in cosines; and `Recovered`, which marks a term that is to be evaluated in multiple precision.
"""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import sympy
from sympy import Expr

from pdsl.kernel.interval_forms import Choice, Maximum, Power
from pdsl.kernel.multiprecision import Recovered
from pdsl.language.errors import ProblemError
from pdsl.language.precise import is_steep, may_overflow
from pdsl.language.symbols import RECIPROCALS, Floor, If, Indicator, Lookup, Minimum, Multilinear, Series, symbol

FUNCTIONS = ("exp", "log", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "abs", "sign", "where")
INVERSES = ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")
_RENAMED = {Floor: "floor", sympy.Abs: "abs", Maximum: "maximum", Choice: "where"}
_LARGEST_PRODUCT = 4  # whole powers up to this are written as products, since a general power is many times slower
_LONG = 300  # operations, beyond which their arrays together may fill memory, as those of a level of many holes do
_LARGEST_CONSTANT = 1e300  # one beyond this may have overflowed, and is left to be computed in the extended range


def symbols_of(term: Expr) -> list[Expr]:
    """The term's symbols, in the order in which the compiled code passes their values to `_recovered`."""
    return sorted(term.free_symbols, key=str)


def expansion_symbol(index: int) -> Expr:
    """The symbol of the argument by which a kernel is given the expansion of that unknown function."""
    return symbol(f"expansion#{index}")


@lru_cache(maxsize=512)
def compiled(expressions: tuple[Expr, ...], inputs: tuple[Expr, ...]) -> tuple[Any, list[Expr]]:
    """The code of a function from the inputs to the expressions, and the `Recovered` terms that it calls by number.

    It holds only numbered variables, numbers and the names of operations: none of the user's text.
    """
    names = {item: f"a{i}" for i, item in reversed(list(enumerate(inputs)))}
    lines: list[str] = []
    lossy: list[Expr] = []

    def visit(node: Expr) -> str:
        """The variable or literal that holds a node's value. Its assignment is written when it is first met."""
        if node not in names:
            if (number := _constant(node)) is not None:
                names[node] = f"({number!r})"
            else:
                text = recovery(node.args[0]) if node.func == Recovered else _operation(node, visit)
                names[node] = f"v{len(lines)}"
                lines.append(f"    {names[node]} = {text}")
        return names[node]

    def recovery(term: Expr) -> str:
        """The text of the call that evaluates this term in multiple precision."""
        lossy.append(term)
        return f"recovered({len(lossy) - 1}, array({visit(term)}), {', '.join(map(visit, symbols_of(term)))})"

    results = ", ".join([visit(expression) for expression in expressions])
    arguments = ", ".join(f"a{i}" for i in range(len(inputs)))
    lines.append(f"    return [{results}]")
    text = "\n".join([f"def kernel({arguments}):", *(_with_releases(lines) if len(lines) > _LONG else lines)])
    return _bytecode(text), lossy


def _with_releases(lines: Sequence[str]) -> list[str]:
    """The lines, with each variable deleted after its last use, so that few arrays are held at once."""
    last_use = {name: number for number, line in enumerate(lines) for name in re.findall(r"\bv\d+\b", line)}
    result = list(lines)
    for name, number in last_use.items():
        if number < len(lines) - 1:
            result[number] += f"; del {name}"
    return result


@lru_cache(maxsize=512)
def _bytecode(text: str) -> Any:
    """The text, compiled once. Expressions that differ only in their names, as conditions on faces do, share it."""
    return compile(text, "<kernel>", "exec")


@lru_cache(maxsize=4096)
def _constant(node: Expr) -> float | None:
    """The value of a node that can be written into the code as a number. None for any other.

    A number that is not real becomes NaN. One that may have overflowed or underflowed is left to run time.
    """
    if not node.is_number or node.has(If, Floor, Lookup, Indicator, Recovered):
        return None
    try:
        number = float(node)
    except TypeError:
        return float("nan")
    is_ordinary = 1 / _LARGEST_CONSTANT < abs(number) < _LARGEST_CONSTANT
    return None if may_overflow(node) and not is_ordinary else number


def _operation(node: Expr, visit: Callable[[Expr], str]) -> str:
    """The Python text of one operation. `visit` gives the name of the variable that holds an operand.

    `array(...)` makes a plain number an array of the back end. The first argument of a `Lookup`, `Multilinear`,
    `Indicator` or `Series` is the number of its table, volume or unknown function. `RECIPROCALS` maps functions such as
    sec to those that they are one over.
    """
    if node.is_Add:
        return _sum(node.args, visit)
    if node.is_Mul:
        return " * ".join(map(visit, node.args))
    if node.is_Pow:
        base = visit(node.base)
        exponent = node.exp
        if exponent.is_Integer and 0 < abs(exponent) <= _LARGEST_PRODUCT:
            product = " * ".join([base] * abs(int(exponent)))
            return product if exponent > 0 else f"1.0 / ({product})"
        if exponent == sympy.S.Half:
            return f"sqrt({base})"
    if node.is_Pow or node.func == Power:
        # A power that may overflow goes through the library, so that the extended range can take it.
        return ("power({}, {})" if is_steep(node.args[1]) else "{} ** {}").format(*map(visit, node.args))
    if isinstance(node, If):
        return "where(array({}) > 0, array({}), array({}))".format(*map(visit, node.args))
    if isinstance(node, Minimum):
        return "where(array({0} - {1}) > 0, array({1}), array({0}))".format(*map(visit, node.args))
    if isinstance(node, Lookup):
        return f"lookup({int(node.args[0])}, {int(node.args[1])}, array({visit(node.args[2])}))"
    if isinstance(node, Multilinear):
        places = ", ".join(f"array({visit(position)})" for position in node.positions)
        return f"multilinear({int(node.args[0])}, {node.sizes}, {node.orders}, {places})"
    if isinstance(node, Indicator):
        places = ", ".join(f"array({visit(argument)})" for argument in node.args[1:])
        return f"indicator({int(node.args[0])}, {places})"
    if isinstance(node, Series):
        places = ", ".join(f"array({visit(argument)})" for argument in node.arguments)
        return f"{visit(expansion_symbol(int(node.args[0])))}({node.orders}, {places})"
    name = _RENAMED.get(node.func, node.func.__name__)
    arguments = ", ".join(f"array({visit(part)})" if part.is_number else visit(part) for part in node.args)
    if name in RECIPROCALS:
        return f"1.0 / {RECIPROCALS[name]}({arguments})"
    if name not in (*FUNCTIONS, *INVERSES, "erf", "erfc", "maximum"):
        raise ProblemError(f"'{node}' has no value here.")
    return f"{name}({arguments})"


def _sum(terms: Sequence[Expr], visit: Callable[[Expr], str]) -> str:
    """The Python text of a sum, with subtractions: sympy writes a - b as a + (-1)*b, which would cost a product."""
    negative = [term for term in terms if term.is_Mul and term.args[0] is sympy.S.NegativeOne]
    added = " + ".join(visit(term) for term in terms if term not in negative)
    return (added + "".join(f" - {visit(sympy.Mul(*term.args[1:], evaluate=False))}" for term in negative)).strip()
