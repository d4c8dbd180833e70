"""The one evaluator: pointwise expressions as straight-line code over numpy, torch or intervals.

`code_generation` writes the expressions as one Python function. That serves every back end, since each binds the names
of operations to its own library.

A library, from `libraries`, is a dict of those operations by name.

The `Statement` is the parsed problem, which supplies parameters, tables and the mesh. An expansion is the cosine series
of an unknown function that is being fitted. The extended range is that of `Extended` numbers, which carry a separate
exponent and so do not overflow. An `Interval` bounds a value on each of many boxes, and its slopes bound the
derivatives.

`Recovered` marks a term that loses digits by cancellation, and is to be evaluated in multiple precision.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, lru_cache, partial
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from pdsl.kernel.code_generation import compiled, expansion_symbol, symbols_of
from pdsl.kernel.indicators import indicator, indicator_on_intervals, indicator_on_torch
from pdsl.kernel.interval_forms import for_intervals
from pdsl.kernel.libraries import interval_library, numpy_library, torch_library
from pdsl.kernel.multiprecision import precise_values, with_recovery
from pdsl.language.precise import absorbs_overflow
from pdsl.language.statement import Statement
from pdsl.language.symbols import symbol
from pdsl.numerics.extended import extended_interval_library, extended_library, on_plain, plain
from pdsl.numerics.intervals import Interval

Array = Any  # a numpy array, a torch tensor, or a number
Compiled = Callable[..., list[Array]]


class Kernel:
    """Evaluates `expressions`, given one array per item of `inputs`: symbols, or whole terms such as integrals.

    The statement's parameters are further, optional arguments, so they may change or carry a batch axis without
    recompiling, as may an unknown function's expansion.
    Results broadcast against each other: one that is constant comes back as a number. An overflow inside a finite
    expression, as in 1/(1 + exp(1000)), does no harm, and a function of one coordinate that loses its digits
    by cancellation is evaluated in more.
    """

    def __init__(self, statement: Statement, expressions: Sequence[Expr], inputs: Sequence[Expr]) -> None:
        """Notes the arguments of the code: inputs, then parameters, then expansions. It is compiled on first use.

        `absorbs_overflow` tells whether an expression may be finite although a part of it overflows.
        """
        self._expressions = tuple(part if isinstance(part, Expr) else sympy.S(part) for part in expressions)
        used = sorted({name for part in self._expressions for name in _names_in(part) if name in statement.parameters})
        self._parameters: dict[str, Any] = {name: np.float64(statement.parameters[name]) for name in used}
        inputs = (*inputs, *map(symbol, self._parameters), *map(expansion_symbol, range(len(statement.functions))))
        self._parameters |= {name: statement.expansions.get(name, _at_guess) for name in statement.functions}
        self._defaults = tuple(self._parameters.values())
        self._tables = [(np.array(table.points), np.array(table.values)) for table in statement.tables]
        self._statement = statement
        self._inputs = inputs
        self._absorbs_overflow = any(map(absorbs_overflow, self._expressions))
        self._on_torch: dict[Any, tuple[Compiled, dict[str, Array]]] = {}

    def __call__(self, *arrays: Array, parameters: Mapping[str, Array] | None = None) -> list[Array]:
        """Evaluates over numpy. Both branches of an `If` are computed, so callers silence numpy's warnings.

        `parameters` replaces the values of some parameters, or expansions, by name. There is a result for each
        expression.
        """
        values = _replaced(self._parameters, parameters) if parameters else self._defaults
        return self._on_numpy(*arrays, *values)

    def on_torch(
        self, *tensors: Array, parameters: Mapping[str, Array] | None = None, like: Array = None
    ) -> list[Array]:
        """Evaluates over torch, on the device and in the precision of `like`, by default the first tensor."""
        like = tensors[0] if like is None else like
        if (key := (like.device, like.dtype)) not in self._on_torch:
            defaults = {name: v if callable(v) else like.new_tensor(v) for name, v in self._parameters.items()}
            code, lossy = self._compiled
            library = torch_library(self._tables, like)
            library["recovered"] = partial(_recovered_on_torch, self._statement, lossy)
            library["indicator"] = partial(indicator_on_torch, self._statement.mesh)
            # torch cannot tell of an overflow without waiting for the device, so it always takes the extended range.
            if self._absorbs_overflow:
                self._on_torch[key] = _bind_extended(code, extended_library(library)), defaults
            else:
                self._on_torch[key] = _bind(code, library), defaults
        function, defaults = self._on_torch[key]
        return function(*tensors, *_replaced(defaults, parameters or {}))

    def bound_to(self, library: Mapping[str, Any]) -> Compiled:
        """The plain code with its operations taken from `library`: a function of the inputs, then the parameters."""
        return _bind(compiled(self._expressions, self._inputs)[0], dict(library))

    def enclose(self, *intervals: Interval | Array, parameters: Mapping[str, Array] | None = None) -> list[Interval]:
        """Bounds on each expression, wherever the inputs lie in their intervals. An input may also be plain numbers.

        Every result has slopes if all the intervals do, a constant one too. Callers silence numpy's warnings.
        """
        values = _replaced(self._parameters, parameters) if parameters else self._defaults
        results = self._on_intervals(*intervals, *values)
        zero = next((part * 0.0 for part in intervals if isinstance(part, Interval)), Interval(0.0, 0.0))
        return [result if isinstance(result, Interval) else zero + result for result in results]

    @cached_property
    def _compiled(self) -> tuple[Any, Any]:
        """The code over numbers, and its parts that lose digits. A kernel that only encloses never needs it."""
        return compiled(_with_recovery(self._statement, self._expressions, self._inputs), self._inputs)

    @cached_property
    def _on_numpy(self) -> Compiled:
        """The compiled function, bound to numpy's operations."""
        code, lossy = self._compiled
        library = numpy_library(self._tables)
        library["recovered"] = partial(_recovered, self._statement, lossy)
        library["indicator"] = partial(indicator, self._statement.mesh)
        return self._guarded(code, library, extended_library)

    @cached_property
    def _on_intervals(self) -> Compiled:
        """The function over intervals, compiled from forms of the expressions that intervals bound more tightly."""
        terms = frozenset(item for item in self._inputs if not item.is_Symbol)
        expressions = tuple(for_intervals(self._statement, part, terms) for part in self._expressions)
        code, _ = compiled(expressions, self._inputs)
        library = interval_library(self._tables)
        library["indicator"] = partial(indicator_on_intervals, self._statement.mesh)
        return self._guarded(code, library, extended_interval_library)

    def _guarded(self, code: Any, library: dict[str, Any], extend: Callable[[Any], dict[str, Any]]) -> Compiled:
        """The code bound to `library`, and run again with `extend(library)` whenever it overflows float64.

        Only an expression that may be finite although a part of it overflows is guarded in this way.
        """
        quick = _bind(code, library)
        if not self._absorbs_overflow:
            return quick
        careful = cache(lambda: _bind_extended(code, extend(library)))

        def guarded(*arguments: Array) -> list[Array]:
            """Evaluates in float64, and again in the extended range after a harmful floating-point fault."""
            faults: set[str] = set()
            with np.errstate(all="call", call=lambda fault, _: faults.add(fault)):
                results = quick(*arguments)
            # An underflow does harm only if something is then divided by it, or takes its logarithm.
            if "overflow" not in faults and not ("underflow" in faults and len(faults) > 1):
                return results
            with np.errstate(all="ignore"):
                return careful()(*arguments)

        return guarded


def _bind(code: Any, functions: dict[str, Any]) -> Compiled:
    """The compiled function, with its operations taken from `functions` and no access to anything else."""
    scope = {"__builtins__": {}, "power": operator.pow, **functions}
    exec(code, scope)
    return scope["kernel"]


def _bind_extended(code: Any, functions: dict[str, Any]) -> Compiled:
    """The same for a library over `Extended` numbers, with the results turned back into ordinary ones."""
    function = _bind(code, functions)
    return lambda *arguments: list(map(plain, function(*(on_plain(a) if callable(a) else a for a in arguments))))


@lru_cache(maxsize=4096)
def _names_in(expression: Expr) -> frozenset[str]:
    """The names of an expression's symbols. A kernel takes only the parameters among them, of perhaps thousands."""
    return frozenset([expression.name]) if expression.is_Symbol else frozenset().union(*map(_names_in, expression.args))


def _replaced(defaults: Mapping[str, Array], given: Mapping[str, Array]) -> list[Array]:
    """The default values in their order, with those that are given in their place."""
    return [given.get(name, value) for name, value in defaults.items()]


def _with_recovery(statement: Statement, expressions: tuple[Expr, ...], inputs: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """The expressions, with `Recovered` around the parts that lose digits, but not inside a term that is an input."""
    marked = tuple(with_recovery(statement, part) for part in expressions)
    if marked == expressions:
        return expressions
    hidden = {item: sympy.Dummy() for item in inputs if not item.is_Symbol}
    shown = {dummy: item for item, dummy in hidden.items()}
    return tuple(with_recovery(statement, part.xreplace(hidden)).xreplace(shown) for part in expressions)


def _recovered(statement: Statement, terms: Sequence[Expr], index: int, _: Array, *arguments: Array) -> Array:
    """Evaluates `terms[index]` in multiple precision, at the `arguments` of its symbols in sorted order.

    The compiled code also passes the term's float64 value, which only torch needs.
    """
    return precise_values(statement, terms[index], dict(zip(symbols_of(terms[index]), arguments)))


def _recovered_on_torch(
    statement: Statement, terms: Sequence[Expr], index: int, rough: Array, *arguments: Array
) -> Array:
    """As `_recovered`, as a tensor that has the precise value and the gradient of the `rough` one, in floats."""
    arrays = [part.detach().cpu().numpy() if hasattr(part, "detach") else part for part in arguments]
    precise = rough.new_tensor(_recovered(statement, terms, index, rough, *arrays))
    return precise + (rough - rough.detach()).nan_to_num(0.0)


def _at_guess(orders: Sequence[int], *arguments: Array) -> Array:
    """The expansion of an unknown function that has none yet: zero, in the shape of the arguments."""
    return 0.0 * sum(arguments)
