"""The one evaluator: pointwise expressions as straight-line code over numpy, torch or intervals."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.enclosures import Choice, Maximum, Power, for_intervals
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.language.symbols import RECIPROCALS, Floor, If, Lookup, Series, symbol
from pdsl.numerics import interval_functions
from pdsl.numerics.intervals import Interval

Array = Any  # a numpy array, a torch tensor, or a number

_FUNCTIONS = ("exp", "log", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "floor", "abs", "sign", "where")
_INVERSES = ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh")
_RENAMED = {Floor: "floor", sympy.Abs: "abs", Maximum: "maximum", Choice: "where"}


class Kernel:
    """Evaluates `expressions`, given one array per item of `inputs`: symbols, or whole terms such as integrals.

    The statement's parameters are further, optional arguments, so they may change or carry a batch axis without
    recompiling, as may an unknown function's expansion.
    Results broadcast against each other: one that is constant comes back as a number.
    """

    def __init__(self, statement: Statement, expressions: Sequence[Expr], inputs: Sequence[Expr]) -> None:
        self._parameters: dict[str, Any] = {name: np.float64(value) for name, value in statement.parameters.items()}
        inputs = (*inputs, *map(symbol, self._parameters), *map(_expansion, range(len(statement.functions))))
        self._parameters |= {name: statement.expansions.get(name, _at_guess) for name in statement.functions}
        self._defaults = tuple(self._parameters.values())
        self._tables = [(np.array(table.points), np.array(table.values)) for table in statement.tables]
        self._statement = statement
        self._expressions = tuple(map(sympy.S, expressions))
        self._inputs = inputs
        self._code = _compile(self._expressions, inputs)
        self._on_numpy = _bind(self._code, _numpy_functions(self._tables))
        self._on_torch: dict[Any, tuple[Callable[..., list[Array]], dict[str, Array]]] = {}

    def __call__(self, *arrays: Array, parameters: Mapping[str, Array] | None = None) -> list[Array]:
        """Evaluates over numpy. Both branches of an `If` are computed, so callers silence numpy's warnings."""
        values = {**self._parameters, **parameters}.values() if parameters else self._defaults
        return self._on_numpy(*arrays, *values)

    def on_torch(
        self, *tensors: Array, parameters: Mapping[str, Array] | None = None, like: Array = None
    ) -> list[Array]:
        """Evaluates over torch, on the device and in the precision of `like`, by default the first tensor."""
        like = tensors[0] if like is None else like
        if (key := (like.device, like.dtype)) not in self._on_torch:
            defaults = {name: v if callable(v) else like.new_tensor(v) for name, v in self._parameters.items()}
            self._on_torch[key] = _bind(self._code, _torch_functions(self._tables, like)), defaults
        function, defaults = self._on_torch[key]
        return function(*tensors, *{**defaults, **(parameters or {})}.values())

    def enclose(self, *intervals: Interval | Array, parameters: Mapping[str, Array] | None = None) -> list[Interval]:
        """Bounds on each expression, wherever the inputs lie in their intervals. An input may also be plain numbers.

        Every result has slopes if all the intervals do, a constant one too. Callers silence numpy's warnings.
        """
        values = {**self._parameters, **parameters}.values() if parameters else self._defaults
        results = self._on_intervals(*intervals, *values)
        zero = next((part * 0.0 for part in intervals if isinstance(part, Interval)), Interval(0.0, 0.0))
        return [result if isinstance(result, Interval) else zero + result for result in results]

    @cached_property
    def _on_intervals(self) -> Callable[..., list[Array]]:
        expressions = tuple(for_intervals(self._statement, part, self._inputs) for part in self._expressions)
        return _bind(_compile(expressions, self._inputs), _interval_functions(self._tables))


def _bind(code: Any, functions: dict[str, Any]) -> Callable[..., list[Array]]:
    scope = {"__builtins__": {}, **functions}
    exec(code, scope)
    return scope["kernel"]


def _expansion(index: int) -> Expr:
    return symbol(f"expansion#{index}")


def _at_guess(orders: Sequence[int], *arguments: Array) -> Array:
    return 0.0 * sum(arguments)


@lru_cache(maxsize=512)
def _compile(expressions: tuple[Expr, ...], inputs: tuple[Expr, ...]) -> Any:
    """The code holds only numbered variables, numbers and the names above: none of the user's text."""
    names = {item: f"a{i}" for i, item in reversed(list(enumerate(inputs)))}
    lines: list[str] = []

    def visit(node: Expr) -> str:
        if node not in names:
            if (number := _constant(node)) is not None:
                names[node] = f"({number!r})"
            else:
                text = _operation(node, visit)
                names[node] = f"v{len(lines)}"
                lines.append(f"    {names[node]} = {text}")
        return names[node]

    results = ", ".join([visit(expression) for expression in expressions])
    arguments = ", ".join(f"a{i}" for i in range(len(inputs)))
    return compile("\n".join([f"def kernel({arguments}):", *lines, f"    return [{results}]"]), "<kernel>", "exec")


def _constant(node: Expr) -> float | None:
    if not node.is_number or node.has(If, Floor, Lookup):
        return None
    try:
        return float(node)
    except TypeError:
        return float("nan")


def _operation(node: Expr, visit: Callable[[Expr], str]) -> str:
    if node.is_Add:
        return _sum(node.args, visit)
    if node.is_Mul:
        return " * ".join(map(visit, node.args))
    if node.is_Pow:
        base, exponent = visit(node.base), node.exp
        if exponent.is_Integer and 0 < abs(exponent) <= 4:  # a general power is many times slower
            product = " * ".join([base] * abs(int(exponent)))
            return product if exponent > 0 else f"1.0 / ({product})"
        return f"sqrt({base})" if exponent == sympy.S.Half else f"{base} ** {visit(exponent)}"
    if node.func == Power:
        return "{} ** {}".format(*map(visit, node.args))
    if isinstance(node, If):
        return "where(array({}) > 0, array({}), array({}))".format(*map(visit, node.args))
    if isinstance(node, Lookup):
        return f"lookup({int(node.args[0])}, {int(node.args[1])}, array({visit(node.args[2])}))"
    if isinstance(node, Series):
        places = ", ".join(f"array({visit(argument)})" for argument in node.arguments)
        return f"{visit(_expansion(int(node.args[0])))}({node.orders}, {places})"
    name = _RENAMED.get(node.func, node.func.__name__)
    arguments = ", ".join(f"array({visit(part)})" if part.is_number else visit(part) for part in node.args)
    if name in RECIPROCALS:
        return f"1.0 / {RECIPROCALS[name]}({arguments})"
    if name not in (*_FUNCTIONS, *_INVERSES, "erf", "erfc", "maximum"):
        raise ProblemError(f"'{node}' has no value here.")
    return f"{name}({arguments})"


def _sum(terms: Sequence[Expr], visit: Callable[[Expr], str]) -> str:
    """sympy writes a - b as a + (-1)*b, which would cost a product."""
    negative = [term for term in terms if term.is_Mul and term.args[0] is sympy.S.NegativeOne]
    added = " + ".join(visit(term) for term in terms if term not in negative)
    return (added + "".join(f" - {visit(sympy.Mul(*term.args[1:], evaluate=False))}" for term in negative)).strip()


def _lookup(xp: Any, tables: Sequence[tuple[Array, Array]]) -> Callable[[int, int, Array], Array]:
    def lookup(index: int, order: int, x: Array) -> Array:
        # Beyond its span a table is held constant, so that an iteration may stray there and come back.
        points, values = tables[index]
        inside = xp.clip(x, points[0], points[-1])
        piece = xp.clip(xp.searchsorted(points, inside), 1, len(points) - 1)
        slope = (values[piece] - values[piece - 1]) / (points[piece] - points[piece - 1])
        return slope * (x == inside) if order else values[piece - 1] + slope * (inside - points[piece - 1])

    return lookup


@cache
def _numpy_library() -> dict[str, Any]:
    from scipy import special

    library = {name: getattr(np, name) for name in _FUNCTIONS}
    library |= {name: getattr(np, "arc" + name[1:]) for name in _INVERSES}
    return library | {"erf": special.erf, "erfc": special.erfc, "array": np.asarray, "nan": np.nan, "inf": np.inf}


def _numpy_functions(tables: Sequence[tuple[Array, Array]]) -> dict[str, Any]:
    return _numpy_library() | {"lookup": _lookup(np, tables)}


def _interval_functions(tables: Sequence[tuple[Array, Array]]) -> dict[str, Any]:
    on_numbers = _lookup(np, tables)

    def lookup(index: int, order: int, x: Array) -> Array:
        if isinstance(x, Interval):
            return interval_functions.interpolated(*tables[index], order, x)
        return on_numbers(index, order, x)

    return interval_functions.library() | {"lookup": lookup, "array": lambda value: value, "nan": np.nan, "inf": np.inf}


def _torch_functions(tables: Sequence[tuple[Array, Array]], like: Array) -> dict[str, Any]:
    import torch

    dtype, device = like.dtype, like.device

    def array(value: Array) -> Array:
        return value.contiguous() if torch.is_tensor(value) else torch.full((), value, dtype=dtype, device=device)

    library = {name: getattr(torch, name) for name in (*_FUNCTIONS, *_INVERSES, "erf", "erfc")}
    lookup = _lookup(torch, [(like.new_tensor(points), like.new_tensor(values)) for points, values in tables])
    return library | {"array": array, "lookup": lookup, "nan": np.nan, "inf": np.inf}
