"""Checks the places at which a user asks for values."""

from collections.abc import Collection, Mapping

import numpy as np
from numpy.typing import ArrayLike
from sympy import Expr, S

from pdsl.compiler.evaluation import coordinates_of
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError, outside, suggestion
from pdsl.language.statement import NEARNESS, Statement
from pdsl.language.symbols import symbol


def checked_coordinates(statement: Statement, given: Mapping[str, ArrayLike]) -> dict[str, Floats]:
    """The given coordinates as arrays of floats, once they are known to lie in the domain's box.

    A value that is outside by no more than rounding is moved onto the face. Any value may lie beyond a bound that
    moves or is infinite.
    """
    return {name: _within_interval(statement, name, values) for name, values in given.items()}


def checked_points(
    statement: Statement, expression: Expr, text: str, given: Mapping[str, ArrayLike]
) -> dict[str, Floats]:
    """As `checked_coordinates`, for arrays that must broadcast and fix all that the expression depends on."""
    points = checked_coordinates(statement, given)
    needed = coordinates_of(statement, expression)
    if missing := [name for name in needed if name not in points]:
        raise ProblemError(f"'{text}' depends on {listing(needed)}: give a value for {listing(missing)}.")
    try:
        np.broadcast_shapes(*(values.shape for values in points.values()))
    except ValueError:
        shapes = listing([f"{name} {values.shape}" for name, values in points.items()])
        raise ProblemError(f"The shapes of {shapes} do not broadcast. For a grid, use numpy.meshgrid.") from None
    return points


def checked_place(statement: Statement, given: Mapping[str, ArrayLike]) -> dict[str, float]:
    """As `checked_coordinates`, for one number per coordinate."""
    points = checked_coordinates(statement, given)
    if many := [name for name, values in points.items() if values.size != 1]:
        raise ProblemError(f"Give a single value for {listing(many)} here.")
    return {name: values.item() for name, values in points.items()}


def listing(items: Collection[str]) -> str:
    """The items joined as in prose: a, b and c."""
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last


def _within_interval(statement: Statement, name: str, given: ArrayLike) -> Floats:
    """One coordinate's values as floats, once they are known to be real and in its interval."""
    if name not in statement.domain:
        raise ProblemError(f"'{name}' is not a coordinate.{_advice(statement, name)}")
    try:
        values = np.asarray(given)
        real = values.dtype.kind in "iufO"
        values = values.astype(np.float64) if real else values
    except (TypeError, ValueError, OverflowError):
        real = False
    if not real or np.isnan(values).any():
        raise ProblemError(f"{name} must be a real number or an array of real numbers.")
    lower, upper = (
        end if is_closed else sign * np.inf
        for end, is_closed, sign in zip(statement.domain[name], _closed_ends(statement, name), (-1, 1))
    )
    nearest = np.asarray(np.clip(values, lower, upper))
    slack = NEARNESS * np.nan_to_num(statement.length(name), posinf=0.0)
    if (beyond := (values < lower - slack) | (values > upper + slack)).any():
        raise ProblemError(outside(name, values[beyond].flat[0], lower, upper))
    return nearest


def _closed_ends(statement: Statement, name: str) -> list[bool]:
    """For each end of a coordinate, whether it is finite and stays where it is."""
    moves = [
        bool(bound.free_symbols - set(map(symbol, statement.parameters)))
        for bound in statement.moving.get(name, (S.Zero, S.Zero))
    ]
    return [not (is_cut or is_moving) for is_cut, is_moving in zip(statement.infinite.get(name, (False, False)), moves)]


def _advice(statement: Statement, name: str) -> str:
    """What the user may have meant by a name that is no coordinate."""
    if name in statement.parameters:
        return " It is a parameter: change it and solve again."
    return suggestion(name, statement.domain) or f" The domain has {listing(statement.coordinates)}."
