"""What `unknowns` and `noise` declare.

An unknown is a constant or a function that is fitted to data. A function is a `Series`, an expansion with
coefficients to be fitted, passed through the link in `linked`. The noise, or deviation, is the standard deviation of
a column of measurements. The `scope` holds the problem's declared names and works out their values.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import sympy
from sympy import Expr

from pdsl.language.environment import Environment
from pdsl.language.errors import ProblemError, blaming, suggestion
from pdsl.language.headers import advice_on_columns
from pdsl.language.quantities import columns_in_noise, names_poisson
from pdsl.language.readings import Readings
from pdsl.language.statement import Statement, Unknown
from pdsl.language.symbols import Series, exp, jet_variables, nonlocal_terms, symbol
from pdsl.language.text import origin_of

_ROUNDING = 1e-6  # by which a count may miss a whole number
_DECADES = 20  # a positive range with this ratio or more is handled in logarithms


def read_unknown(scope: Environment, name: str) -> Unknown:
    """An unknown's entry as numbers. Without a guess, it starts in the middle of its range."""
    entry = scope.source["unknowns"][name]
    origin = origin_of(_as_declared(scope.source["unknowns"], name))
    lower, upper = (scope.known(text) for text in entry["range"]) if "range" in entry else (-math.inf, math.inf)
    if not lower < upper:
        raise ProblemError(f"the range of {name} must run from a lower to a higher bound.", origin)
    logarithmic = lower > 0 and upper >= _DECADES * lower
    middle = math.sqrt(lower) * math.sqrt(upper) if logarithmic else lower / 2 + upper / 2
    guess = scope.known(entry["guess"]) if "guess" in entry else middle
    if not lower <= guess <= upper:
        raise ProblemError(f"the guess for {name}, {guess:g}, is outside its range, {lower:g} to {upper:g}.", origin)
    length = scope.known(entry["length"]) if "length" in entry else None
    if length is not None and not length > 0:
        raise ProblemError(f"the length of {name} must be positive.", origin)
    for argument in entry.get("of", ()):
        allowed = [key for key, kind in scope.names.kinds.items() if kind in ("coordinate", "field")]
        if argument not in allowed:
            hint = suggestion(argument, allowed) or f" Choose from {', '.join(allowed)}."
            raise ProblemError(f"'{argument}' in 'of' is neither a coordinate nor a field.{hint}", origin)
    of = tuple(map(str, entry.get("of", ())))
    ordered = tuple(coordinate for coordinate in scope.names.coordinates if coordinate in of)
    if len(ordered) == len(of) and of != ordered:
        raise ProblemError(f"list the coordinates of {name} in the domain's order: [{', '.join(ordered)}].", origin)
    prior = (scope.known(entry["prior"]["mean"]), scope.known(entry["prior"]["sd"])) if "prior" in entry else None
    if prior and not prior[1] > 0:
        raise ProblemError(f"the sd of the prior of {name} must be positive. To fix it, make it a parameter.", origin)
    return Unknown(str(name), guess, lower, upper, logarithmic, of, length, origin, prior)


def _as_declared(entries: Mapping[str, Any], name: str) -> str:
    """The key that equals the name, which knows its line."""
    return next(key for key in entries if key == name)


def linked(unknown: Unknown, series: Expr) -> Expr:
    """An unknown function's value: its guess where the series is zero, and within its range whatever the series is.

    `band` is the middle and the half width of the range, and `offset` is the argument of tanh that gives the guess.
    """
    if not unknown.bounded:
        return unknown.guess + (abs(unknown.guess) or 1) * series
    middle, half = unknown.band
    value = middle + half * sympy.tanh(unknown.offset + series, evaluate=False)
    return exp(value) if unknown.logarithmic else value


def function_of(scope: Environment, name: str, arguments: list[Expr]) -> Expr:
    """Returns the unknown function of this name, applied to the arguments."""
    index = scope.names.functions.index(name)
    return linked(scope.unknown(name), Series(index, *[0] * len(arguments), *arguments))


def check_unknowns_enter(statement: Statement, used: set[str]) -> None:
    """Raises ProblemError if there are data but no unknowns, or if an unknown is not among the `used` names."""
    if statement.data is not None and not statement.unknowns:
        message = "there are data, but nothing to identify. Add a line such as 'unknowns: {k: {guess: 1}}'."
        raise ProblemError(message)
    for name, unknown in statement.unknowns.items():
        written = statement.source["unknowns"][name].get("member", {}).get("of", name)
        if written not in used:
            raise ProblemError(f"the unknown {written} is used nowhere.", unknown.origin)


def read_noise(scope: Environment, observed: tuple[str, ...]) -> dict[str, Expr]:
    """Each column's deviation, in which the column's own symbol stands for the fitted value."""
    stated = scope.source.get("noise", {})
    observable = [name for name, kind in scope.names.kinds.items() if kind in ("field", "defined name")]
    observable += [scope.names.eigenvalue] if scope.names.eigenvalue else []
    real_fields = [name for name in scope.names.fields if name in observable]
    texts = stated if isinstance(stated, Mapping) else dict.fromkeys(observed or real_fields, stated)
    noise = {}
    for name, text in texts.items():
        if name not in (observed or observable):
            hint = suggestion(name, observed or observable) or f" Choose from {', '.join(observed or observable)}."
            raise ProblemError(f"'{name}' in 'noise' is not an observed column.{hint}", origin_of(name))
        if names_poisson(text, scope.names.kinds):
            noise[str(name)] = sympy.sqrt(symbol(name))
            _check_counts(scope.source.get("data"), name)
            continue
        with blaming(origin_of(text)):
            given = columns_in_noise(text, scope.names.kinds)
            data = scope.source.get("data")
            if data is None and given:  # without their columns there are no deviations, and nothing to weigh
                continue
            if data and (absent := [column for column in given if column not in data.columns]):
                hint = suggestion(absent[0], scope.names.kinds) or advice_on_columns(absent, data.unused)
                raise ProblemError(f"'{absent[0]}' is neither a declared name nor a column of the data.{hint}")
            noise[str(name)] = _deviation(scope, text, name, given)
    return noise


def counted_columns(source: Mapping[str, Any], names: Sequence[str]) -> list[str]:
    """Those of these columns whose readings are counts, by `noise: poisson`."""
    stated = source.get("noise", "")
    declared = [name for key in ("parameters", "unknowns", "define") for name in source.get(key, ())]
    texts = stated if isinstance(stated, Mapping) else dict.fromkeys(names, stated)
    return [name for name in names if names_poisson(texts.get(name, ""), declared)]


def _check_counts(data: Readings | None, column: str) -> None:
    """Raises ProblemError, with its row, for a reading that is no count."""
    if data is not None and column in data.columns:
        values = data.columns[column]
        if (faulty := (values < 0) | (np.abs(values - values.round()) > _ROUNDING)).any():
            message = f"Poisson's noise is that of whole counts, and this {column} is {values[faulty][0]:g}."
            advice = f"For scaled counts, state 'noise: a*sqrt({column})', where a may be an unknown."
            raise data.fault(f"{message} {advice}", int(faulty.argmax()))


def _deviation(scope: Environment, text: str, column: str, given: list[str]) -> Expr:
    """The noise of one column, as an expression of its fitted value and of the `given` columns of the data."""
    deviation = scope.expression(text, frozenset([column, *given]))
    names = {atom.name for atom in deviation.free_symbols}
    if jet_variables(deviation) or nonlocal_terms(deviation):
        raise ProblemError(
            f"the noise of {column} may depend on the fitted value of {column}, but on no other field. "
            f"Give it column by column, as in 'noise: {{{column}: 0.05*{column}}}'."
        )
    if deviation.has(Series):
        raise ProblemError("the noise may hold unknown constants, but no unknown function.")
    value = None if column in names else scope.value(deviation)
    if value is not None and not value > 0:
        if names.isdisjoint(scope.source.get("unknowns", ())):
            raise ProblemError("the noise must be positive. Leave 'noise' out, and it is estimated.")
        raise ProblemError("the noise must be positive at the guesses of its unknowns. Give other guesses.")
    return deviation
