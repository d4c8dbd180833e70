"""One interval rule for each function of the language. `intervals.py` has the arithmetic, and the reference.

A rule maps an `Interval` of arguments, with one entry for each of many boxes, to bounds on the function's values there,
which are its image. An interval may also carry its value at each box's `centre`, and `slopes`: bounds on its derivative
along each axis, times half the box's width. These hold where it is `regular`, which is False where it may jump or be
infinitely steep. `composed` applies the chain rule to them.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from pdsl.numerics.intervals import Array, Interval, Rule, composed, exp, increasing, log

_TWO_OVER_ROOT_PI = 2 / np.pi**0.5


def _passes(x: Interval, phase: float, period: float) -> Array:
    """Whether the interval holds `phase` plus a whole number of periods."""
    return np.floor((x.upper - phase) / period) >= np.ceil((x.lower - phase) / period)


def _wave(function: Callable[[Array], Array], crest: float) -> Rule:
    """The image under a sine or a cosine, which is 1 at `crest`: that of the ends, and of any extreme between."""

    def image(x: Interval) -> Interval:
        """The range of the wave on each interval."""
        first, last = function(x.lower), function(x.upper)
        lower = np.where(_passes(x, crest + np.pi, 2 * np.pi), -1.0, np.minimum(first, last))
        upper = np.where(_passes(x, crest, 2 * np.pi), 1.0, np.maximum(first, last))
        return Interval(lower, upper)

    return image


_sine = _wave(np.sin, np.pi / 2)
_cosine = _wave(np.cos, 0.0)
_sinh = increasing(np.sinh)


def _tangent(x: Interval) -> Interval:
    """The image under tan: everything, if a pole lies within."""
    pole = _passes(x, np.pi / 2, np.pi)
    return Interval(np.where(pole, -np.inf, np.tan(x.lower)), np.where(pole, np.inf, np.tan(x.upper)))


def _cosh(x: Interval) -> Interval:
    return increasing(np.cosh)(abs(x))


def where(level: Any, above: Any, below: Any) -> Interval | Array:
    """Bounds on the choice of `above` where `level` is positive, and otherwise `below`.

    On a box where the sign of `level` is undecided, they cover both, and the result is not regular since it may jump.
    """
    if not any(isinstance(part, Interval) for part in (level, above, below)):
        return np.where(level > 0, above, below)
    bounds = Interval.of(level)
    may_be_above, may_be_below = bounds.upper > 0, bounds.lower <= 0
    value = _either(may_be_above, Interval.of(above), may_be_below, Interval.of(below))
    if (parts := with_slopes(level, above, below)) is None:
        return value
    level, above, below = parts
    assert above.slopes is not None and below.slopes is not None
    regular = np.where(may_be_above, above.regular & ~may_be_below, below.regular)
    slopes = _either(may_be_above, above.slopes, may_be_below, below.slopes)
    return Interval(value.lower, value.upper, np.where(level.centre > 0, above.centre, below.centre), slopes, regular)


def maximum(first: Interval | Array, second: Interval | Array) -> Interval | Array:
    """The larger of two operands. Unlike the `where` that spells it, this is known to be continuous."""
    if not isinstance(first, Interval) and not isinstance(second, Interval):
        return np.maximum(first, second)
    one, other = Interval.of(first), Interval.of(second)
    value = Interval(np.maximum(one.lower, other.lower), np.maximum(one.upper, other.upper))
    if (parts := with_slopes(first, second)) is None:
        return value
    one, other = parts
    assert one.slopes is not None and other.slopes is not None
    lead = one - other
    may_be_one, may_be_other = lead.upper > 0, lead.lower <= 0
    slopes = _either(may_be_one, one.slopes, may_be_other, other.slopes)
    regular = (one.regular | ~may_be_one) & (other.regular | ~may_be_other)
    return Interval(value.lower, value.upper, np.maximum(one.centre, other.centre), slopes, regular)


def _either(may_be_first: Array, first: Interval, may_be_second: Array, second: Interval) -> Interval:
    """The least interval that holds whichever of the two may be taken."""
    lower = np.minimum(np.where(may_be_first, first.lower, np.inf), np.where(may_be_second, second.lower, np.inf))
    upper = np.maximum(np.where(may_be_first, first.upper, -np.inf), np.where(may_be_second, second.upper, -np.inf))
    return Interval(lower, upper)


def with_slopes(*parts: Interval | Array) -> list[Interval] | None:
    """The parts as intervals with slopes, of which a number's are zero. None if an interval among them has none."""
    slopes = [part.slopes for part in parts if isinstance(part, Interval)]
    if slopes[0] is None or None in slopes:
        return None
    flat = Interval.of(np.zeros_like(slopes[0].lower))
    return [part if isinstance(part, Interval) else Interval(part, part, part, flat) for part in parts]


def _steps(x: Interval, value: Interval, function: Callable[[Array], Array]) -> Interval:
    """Adds zero slopes to the bounds `value` of a piecewise constant `function` of x, if x has slopes.

    The result is regular on the boxes where it has only one value.
    """
    if x.slopes is None:
        return value
    return Interval(value.lower, value.upper, function(x.centre), x.slopes * 0.0, value.lower == value.upper)


def _staircase(function: Callable[[Array], Array]) -> Rule:
    """The rule for a rising function that is piecewise constant, such as floor."""
    return lambda x: _steps(x, increasing(function)(x), function)


def _atan2(y: Interval | Array, x: Interval | Array) -> Interval | Array:
    """Bounds on atan2(y, x). Its extremes on a box are at corners, unless the box meets the cut along negative x."""
    if not isinstance(y, Interval) and not isinstance(x, Interval):
        return np.arctan2(y, x)
    rise, run = Interval.of(y).plain, Interval.of(x).plain
    # Adding 0.0 turns -0.0 into 0.0, which arctan2 would tell apart.
    corners = [np.arctan2(a + 0.0, b + 0.0) for a in (rise.lower, rise.upper) for b in (run.lower, run.upper)]
    on_cut = (run.lower < 0) & (rise.lower < 0) & (rise.upper >= 0)
    lower = np.where(on_cut, -np.pi, np.minimum.reduce(np.broadcast_arrays(*corners)))
    upper = np.where(on_cut, np.pi, np.maximum.reduce(np.broadcast_arrays(*corners)))
    if (parts := with_slopes(y, x)) is None:
        return Interval(lower, upper)
    y, x = parts
    assert x.slopes is not None and y.slopes is not None
    slopes = (y.slopes * run - x.slopes * rise) / (run**2 + rise**2)
    regular = x.regular & y.regular & ~on_cut & slopes.bounded.all(axis=0)
    return Interval(lower, upper, np.arctan2(y.centre, x.centre), slopes, regular)


def interpolated(points: Array, values: Array, order: int, x: Interval) -> Interval:
    """Bounds over x on the linear interpolant of a table, or on its slope if `order` is one.

    The table has `values` at the increasing `points`, and is held constant beyond them.
    """
    rates = np.concatenate([[0.0], np.diff(values) / np.diff(points), [0.0]])

    def pieces(x: Interval) -> tuple[Array, Array]:
        """The index in `rates` of the linear piece that holds each end of x."""
        return np.searchsorted(points, x.lower), np.searchsorted(points, x.upper)

    def slopes(x: Interval) -> Interval:
        """The least and the greatest slope of the pieces that x meets."""
        first, last = pieces(x)
        return _extremes(rates, first, last + 1)

    def image(x: Interval) -> Interval:
        """The range of the interpolant: that of its values at the ends of x and at the table's points between."""
        knots = _extremes(values, *pieces(x))
        ends = np.interp(x.lower, points, values), np.interp(x.upper, points, values)
        return Interval(np.minimum(np.minimum(*ends), knots.lower), np.maximum(np.maximum(*ends), knots.upper))

    if order:
        return _steps(x, slopes(x), lambda centre: rates[np.searchsorted(points, centre)])
    return composed(x, lambda centre: np.interp(centre, points, values), image, slopes)


def _extremes(values: Array, starts: Array, stops: Array) -> Interval:
    """The least and the largest of each slice `values[start:stop]`. An empty slice gives (inf, -inf).

    This is the range query by a sparse table: `least` and `most` hold the extremes of all runs of a doubling length.
    """
    starts, stops = np.broadcast_arrays(starts, stops)
    lower, upper = np.full(starts.shape, np.inf), np.full(starts.shape, -np.inf)
    least = most = values
    length = 1
    while length <= (stops - starts).max(initial=0):
        chosen = (length <= stops - starts) & (stops - starts < 2 * length)  # two runs of this length cover the slice
        lower[chosen] = np.minimum(least[starts[chosen]], least[stops[chosen] - length])
        upper[chosen] = np.maximum(most[starts[chosen]], most[stops[chosen] - length])
        least = np.minimum(least[:-length], least[length:])
        most = np.maximum(most[:-length], most[length:])
        length *= 2
    return Interval(lower, upper)


def _also_for_numbers(function: Callable[[Array], Array], rule: Rule) -> Callable[[Any], Any]:
    """A function that takes intervals by the rule, and plain numbers by `function`."""
    return lambda x: rule(x) if isinstance(x, Interval) else function(x)


def _smooth(function: Callable[[Array], Array], image: Rule, derivative: Rule) -> Callable[[Any], Any]:
    """A differentiable function of intervals or numbers, given how to bound its values and its derivative."""
    return _also_for_numbers(function, lambda x: composed(x, function, image, derivative))


@cache
def library() -> dict[str, Any]:
    """The interval version of each function, by name, for compiled expressions to call. Each takes numbers too.

    `increasing(f, least, most)` is the rule for a rising function f, whose domain runs from `least` to `most`.
    """
    from scipy import special

    def bell(x: Interval) -> Interval:
        """The derivative of erf."""
        return exp(-(x**2)) * _TWO_OVER_ROOT_PI

    def arc(x: Interval) -> Interval:
        """The derivative of asin."""
        return (1 - x**2) ** -0.5

    return {
        "exp": _also_for_numbers(np.exp, exp),
        "log": _also_for_numbers(np.log, log),
        "sqrt": _also_for_numbers(np.sqrt, lambda x: x**0.5),
        "abs": abs,
        "floor": _also_for_numbers(np.floor, _staircase(np.floor)),
        "sign": _also_for_numbers(np.sign, _staircase(np.sign)),
        "sin": _smooth(np.sin, _sine, _cosine),
        "cos": _smooth(np.cos, _cosine, lambda x: -_sine(x)),
        "tan": _smooth(np.tan, _tangent, lambda x: 1 + _tangent(x) ** 2),
        "sinh": _smooth(np.sinh, _sinh, _cosh),
        "cosh": _smooth(np.cosh, _cosh, _sinh),
        "tanh": _smooth(np.tanh, increasing(np.tanh), lambda x: _cosh(x) ** -2),
        "asin": _smooth(np.arcsin, increasing(np.arcsin, -1, 1), arc),
        "acos": _smooth(np.arccos, lambda x: -increasing(lambda y: -np.arccos(y), -1, 1)(x), lambda x: -arc(x)),
        "atan": _smooth(np.arctan, increasing(np.arctan), lambda x: 1 / (1 + x**2)),
        "asinh": _smooth(np.arcsinh, increasing(np.arcsinh), lambda x: (1 + x**2) ** -0.5),
        "acosh": _smooth(np.arccosh, increasing(np.arccosh, 1), lambda x: (x**2 - 1) ** -0.5),
        "atanh": _smooth(np.arctanh, increasing(np.arctanh, -1, 1), lambda x: arc(x) ** 2),
        "erf": _smooth(special.erf, increasing(special.erf), bell),
        "erfc": _smooth(special.erfc, lambda x: increasing(lambda y: special.erfc(-y))(-x), lambda x: -bell(x)),
        "atan2": _atan2,
        "where": where,
        "maximum": maximum,
    }
