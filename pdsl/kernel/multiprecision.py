"""Recovers the digits that a formula loses by cancellation, by evaluating it again in multiple precision.

A running error bound says where: Higham, Accuracy and Stability of Numerical Algorithms (SIAM, 2002), section 3.3.

`rounded` gives a float64 value with that bound on its error. The error is avoidable where it far exceeds what the
rounding of the inputs causes anyway, so that more digits would remove it. `inputs` map symbols to arrays of their
values. The `Statement` is the parsed problem, with its domain, parameters and tables. A `Series`, the expansion of an
unknown function, cannot be evaluated in more digits.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.kernel.running_error import Array, may_cancel, rounded
from pdsl.language.context import cached_by_context
from pdsl.language.enclosures import exceeds
from pdsl.language.errors import ProblemError
from pdsl.language.precise import Precise, precise
from pdsl.language.scope import Scope
from pdsl.language.statement import Statement
from pdsl.language.symbols import (
    Convolve,
    Diff,
    Indicator,
    Integral,
    Series,
    SpaceIntegral,
    atoms_in,
    symbol,
    symbols_in,
)
from pdsl.numerics.point_sets import kronecker_points

Floats = NDArray[np.float64]

_SOUND = 1e-10  # a relative error that no tolerance can feel
_FEW = 2000  # values, each of which may be recovered to its own last digits: about half a second
_MOST = 100_000  # values to be recovered at once: half a minute
_TRIALS = 4  # values that are tried first, since a bound may be pessimistic
_SURVEYED = 256  # values of an integrand that stand for the rest
_PROBES = 8  # points at which each sum is tried by itself: cancellation that matters is seen over much of its range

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
    """The expression's `values`, with those that have lost digits evaluated again in many more.

    The loss is measured against the largest value, or with `each` against each value's own size.

    `values` are its float64 values at the `inputs`. `may_cancel` tells whether it holds an operation that can lose
    digits, such as a sum. Raises ProblemError if too many values need recovery.
    """
    if not may_cancel(expression) or expression.has(Series):
        return values
    if not each and values.size > _FEW and not _is_widespread(statement, expression, inputs, values.shape):
        return values
    result = rounded(statement, expression, inputs)
    sizes = np.abs(values)
    if not each or values.size > _FEW:
        sizes = np.maximum(sizes, np.max(sizes - result.error, where=np.isfinite(sizes - result.error), initial=0.0))
    lossy = ~(result.error <= _SOUND * sizes) | np.isinf(values)
    if lossy.any():
        lossy = lossy & result.is_avoidable(inputs)
    if not lossy.any():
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
    """Whether a sample of the points, of this broadcast `shape`, loses enough digits to matter to their sum."""
    size = math.prod(shape)
    some = np.unravel_index((kronecker_points(_SURVEYED, 1)[:, 0] * size).astype(int), shape)
    there = {item: np.broadcast_to(values, shape)[some] for item, values in inputs.items()}
    result = rounded(statement, expression, there)
    errors = np.where(result.is_avoidable(there), result.error, 0.0)
    return bool(np.nansum(errors) > _SOUND * np.nansum(np.abs(result.value)) or np.isinf(result.value).any())


@lru_cache(maxsize=4096)
def with_recovery(statement: Statement, expression: Expr) -> Expr:
    """The expression, with `Recovered` around each function of at most one coordinate that loses digits.

    A grid has few values of one coordinate, so many digits cost little there. The parts of a function that passes are
    tried too, since a narrow pulse that multiplies one would hide its loss.

    Integrals, convolutions and unevaluated derivatives (`Diff`) are left whole. The evaluator, or kernel, that compiles
    the result computes the marked parts in multiple precision.
    """
    if not may_cancel(expression) or expression.func in (Integral, SpaceIntegral, Convolve, Diff):
        return expression
    names = _coordinates(statement, expression)
    is_univariate = names is not None and len(names) <= 1
    if names is not None and is_univariate and _loses_digits(statement, expression, names):
        return Recovered(expression)
    parts = list(expression.args)
    # In a sum of several coordinates, the terms in any one coordinate may cancel among themselves.
    for name in statement.domain if expression.is_Add and not is_univariate else ():
        group = [part for part in parts if _coordinates(statement, part) in (frozenset(), frozenset({name}))]
        if len(group) > 1 and _loses_digits(statement, total := sympy.Add(*group), frozenset({name})):
            parts = [part for part in parts if part not in group] + [Recovered(total)]
    parts = [part if part.func == Recovered else with_recovery(statement, part) for part in parts]
    return expression if tuple(parts) == expression.args else expression.func(*parts)


def unrecovered_sums(statement: Statement, expression: Expr) -> list[Expr]:
    """The sums in several coordinates that lose digits. They have too many values on a grid to be recovered."""
    return [
        term
        for term in atoms_in(expression, sympy.Add)
        if len(names := _coordinates(statement, term) or frozenset()) > 1 and _loses_digits(statement, term, names)
    ]


@lru_cache(maxsize=4096)
def _coordinates(statement: Statement, expression: Expr) -> frozenset[str] | None:
    """The coordinates of a formula. None if it depends on anything but coordinates and parameters."""
    if expression.is_Symbol:
        names = frozenset(() if expression.name in statement.parameters else [expression.name])
        return names if names <= statement.domain.keys() and expression == symbol(expression.name) else None
    parts = [_coordinates(statement, part) for part in expression.args]
    if None in parts or isinstance(expression, Series | SpaceIntegral | Indicator | sympy.core.function.AppliedUndef):
        return None
    return frozenset().union(*filter(None, parts))


@cached_by_context(maxsize=4096)
def _loses_digits(statement: Statement, expression: Expr, names: frozenset[str]) -> bool:
    """Whether a function of these coordinates is seen to be wrong by more than `_SOUND` of its largest value.

    `statement.domain` has each coordinate's interval, and `kronecker_points` are quasi-random points of the unit cube.
    `exceeds` tells whether the function's magnitude is found to pass a size somewhere in the domain.
    """
    shares = zip(sorted(names), kronecker_points(_PROBES, len(names)).T)
    inputs = {symbol(name): statement.domain[name][0] + share * statement.length(name) for name, share in shares}
    with np.errstate(all="ignore"):
        try:
            result = rounded(statement, expression, inputs)
        except TypeError:  # it holds a number that is not real
            return False
        size = np.max(np.abs(result.value), where=np.isfinite(result.value), initial=0.0)
        if not np.any((result.error > _SOUND * size) & result.is_avoidable(inputs)):
            return False
        truth = precise_values(statement, expression, inputs)
        errors = np.abs(result.value - truth)
        if not np.nan_to_num(truth).any() or not np.any(errors > _SOUND * np.abs(truth).max()):
            return False
    # The points may all lie in the tails of a pulse, where what is lost is nothing beside its height.
    return not exceeds(statement, expression, float(np.nanmax(errors)) / _SOUND, {})


@lru_cache(maxsize=100_000)
def _precise_value(statement: Statement, expression: Expr, items: Sequence[Expr], row: Sequence[float]) -> float:
    """The expression where the `items` have the values in `row`, worked out in many digits and then rounded."""
    point = {item.name if item.is_Symbol else item: value for item, value in zip(items, row)}
    for name in {atom.name for atom in symbols_in(expression)} & statement.parameters.keys():
        if point.get(name, statement.parameters[name]) == statement.parameters[name]:
            point[name] = _precise_parameter(statement, name)
    return float(precise(expression, point, statement.tables))


@lru_cache(maxsize=1024)
def _precise_parameter(statement: Statement, name: str) -> Precise:
    """A parameter in many digits, from its formula, of which float64 may have kept too little: 1 + 1e-20, say.

    `statement.source` is the problem as written, and a `Scope` evaluates the definitions in it. A parameter whose value
    has since been replaced keeps its float64 value.
    """
    if name not in statement.source.get("parameters", ()):
        return statement.parameters[name]
    scope = Scope(statement.source)
    is_as_written = scope.parameter(name) == statement.parameters[name]
    return scope.precise_parameter(name) if is_as_written else statement.parameters[name]
