"""Recovers the digits that a formula loses by cancellation, by evaluating it again in many more."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.roundoff.running_error import Array, may_cancel, rounded
from pdsl.language.errors import ProblemError
from pdsl.language.precise import Precise, precise
from pdsl.language.scope import Scope
from pdsl.language.statement import Statement
from pdsl.language.symbols import Convolve, Diff, Indicator, Integral, Series, SpaceIntegral, symbol

Floats = NDArray[np.float64]

_SOUND = 1e-10  # a relative error that no tolerance can feel
_FEW = 2000  # values, each of which may be recovered to its own last digits: about half a second
_MOST = 100_000  # values to be recovered at once
_TRIALS = 4  # values that are tried first, since a bound may be pessimistic
_SURVEYED = 256  # values of an integrand that stand for the rest
_GOLDEN = (5**0.5 - 1) / 2
_PROBES = np.arange(1, 9) * _GOLDEN % 1  # shares of an interval, none of them special

Recovered = sympy.Function("Recovered")
"""`Recovered(e)` is e, in a kernel that is to evaluate it in many digits."""


def precise_values(statement: Statement, expression: Expr, inputs: Mapping[Expr, Array]) -> Floats:
    """The expression at arrays that broadcast, correctly rounded. A parameter may be among the `inputs`."""
    arrays = np.broadcast_arrays(*(np.asarray(values, float) for values in inputs.values()))
    rows = zip(*(array.ravel().tolist() for array in arrays)) if arrays else [()]
    values = [_precise_value(statement, expression, tuple(inputs), row) for row in rows]
    return np.reshape(values, arrays[0].shape if arrays else ())


def recovered(
    statement: Statement, expression: Expr, inputs: Mapping[Expr, Array], values: Floats, each: bool
) -> Floats:
    """The expression's `values`, with those replaced that have lost digits against the largest, or `each` its own."""
    if not may_cancel(expression) or expression.has(Series):
        return values
    if not each and values.size > _FEW and not _is_widespread(statement, expression, inputs, values.shape):
        return values
    result = rounded(statement, expression, inputs)
    sizes = np.abs(values)
    if not each or values.size > _FEW:
        sizes = np.maximum(sizes, np.max(sizes - result.error, where=np.isfinite(sizes - result.error), initial=0.0))
    lossy = ~(result.error <= _SOUND * sizes) | np.isinf(values)
    if not lossy.any() or not (lossy := lossy & result.is_avoidable(inputs)).any():
        return values
    there = {item: np.broadcast_to(array, lossy.shape)[lossy] for item, array in inputs.items()}
    if (count := int(lossy.sum())) > _TRIALS:
        some = np.linspace(0, count - 1, _TRIALS).astype(int)
        trials = precise_values(statement, expression, {item: array[some] for item, array in there.items()})
        if not trials.any() or not np.isfinite(trials).any():  # an identity, or nothing that digits would mend
            return values
    if count > _MOST:
        raise ProblemError(
            f"This expression loses its digits by cancellation at {count:,} points, too many to recover at once. "
            "Ask for fewer, or rewrite it without a difference of nearly equal terms."
        )
    values = np.array(np.broadcast_to(values, lossy.shape))
    better = precise_values(statement, expression, there)
    values[lossy] = np.where(np.isnan(better), values[lossy], better)
    return values


def _is_widespread(statement: Statement, expression: Expr, inputs: Mapping[Expr, Array], shape: Sequence[int]) -> bool:
    """Whether digits are lost at enough of many points to matter to their sum."""
    size = math.prod(shape)
    some = np.unravel_index((np.arange(_SURVEYED) * _GOLDEN % 1 * size).astype(int), shape)
    there = {item: np.broadcast_to(values, shape)[some] for item, values in inputs.items()}
    result = rounded(statement, expression, there)
    errors = np.where(result.is_avoidable(there), result.error, 0.0)
    return bool(np.nansum(errors) > _SOUND * np.nansum(np.abs(result.value)) or np.isinf(result.value).any())


@lru_cache(maxsize=4096)
def with_recovery(statement: Statement, expression: Expr) -> Expr:
    """The expression, with `Recovered` around each function of at most one coordinate that loses digits.

    A grid has few values of one coordinate, so many digits cost little there.
    """
    if not may_cancel(expression) or expression.func in (Integral, SpaceIntegral, Convolve, Diff):
        return expression
    if (names := _coordinates(statement, expression)) is not None and len(names) <= 1:
        return Recovered(expression) if _loses_digits(statement, expression, names) else expression
    parts = list(expression.args)
    for name in statement.domain if expression.is_Add else ():
        group = [part for part in parts if _coordinates(statement, part) in (frozenset(), frozenset({name}))]
        if len(group) > 1 and _loses_digits(statement, total := sympy.Add(*group), frozenset({name})):
            parts = [part for part in parts if part not in group] + [Recovered(total)]
    parts = [part if part.func == Recovered else with_recovery(statement, part) for part in parts]
    return expression if tuple(parts) == expression.args else expression.func(*parts)


@lru_cache(maxsize=4096)
def _coordinates(statement: Statement, expression: Expr) -> frozenset[str] | None:
    """None if it depends on anything but coordinates and parameters."""
    if expression.is_Symbol:
        names = frozenset({expression.name} - statement.parameters.keys())
        return names if names <= statement.domain.keys() and expression == symbol(expression.name) else None
    parts = [_coordinates(statement, part) for part in expression.args]
    if None in parts or isinstance(expression, Series | SpaceIntegral | Indicator | sympy.core.function.AppliedUndef):
        return None
    return frozenset().union(*filter(None, parts))


def _loses_digits(statement: Statement, expression: Expr, names: frozenset[str]) -> bool:
    inputs = {symbol(name): statement.domain[name][0] + _PROBES * statement.length(name) for name in names}
    with np.errstate(all="ignore"):
        try:
            result = rounded(statement, expression, inputs)
        except TypeError:  # it holds a number that is not real
            return False
        size = np.max(np.abs(result.value), where=np.isfinite(result.value), initial=0.0)
        if not np.any((result.error > _SOUND * size) & result.is_avoidable(inputs)):
            return False
        truth = precise_values(statement, expression, inputs)
        return bool(np.nan_to_num(truth).any() and np.any(np.abs(result.value - truth) > _SOUND * np.abs(truth).max()))


@lru_cache(maxsize=100_000)
def _precise_value(statement: Statement, expression: Expr, items: Sequence[Expr], row: Sequence[float]) -> float:
    point = {item.name if item.is_Symbol else item: value for item, value in zip(items, row)}
    for name in {atom.name for atom in expression.free_symbols} & statement.parameters.keys():
        if point.get(name, statement.parameters[name]) == statement.parameters[name]:
            point[name] = _precise_parameter(statement, name)
    return float(precise(expression, point, statement.tables))


@lru_cache(maxsize=1024)
def _precise_parameter(statement: Statement, name: str) -> Precise:
    """From its formula, of which float64 may have kept too little: 1 + 1e-20, say."""
    if name not in statement.source.get("parameters", ()):
        return statement.parameters[name]
    scope = Scope(statement.source)
    is_as_written = scope.parameter(name) == statement.parameters[name]
    return scope.precise_parameter(name) if is_as_written else statement.parameters[name]
