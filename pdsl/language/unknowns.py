"""What the key `unknowns` declares.

An unknown is a constant or a function that is fitted to data. A function is a `Series`, an expansion with
coefficients to be fitted, passed through the link in `linked`. The `scope` holds the problem's declared names and
works out their values.
"""

import math
from collections.abc import Mapping
from typing import Any

import sympy
from sympy import Expr

from pdsl.language.environment import Environment
from pdsl.language.errors import ProblemError, suggestion
from pdsl.language.statement import Statement, Unknown
from pdsl.language.symbols import Series, exp
from pdsl.language.text import origin_of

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
