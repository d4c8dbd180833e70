"""Interval arithmetic over arrays: bounds that hold at every point of a box, not only at samples.

An interval may carry bounds on its slopes, by forward differentiation. Each result is then cut down by the mean-value
form, whose overestimate is of second order in the box's width and which sees through cancelling terms. See Moore,
Kearfott and Cloud, Introduction to Interval Analysis (SIAM, 2009), chapters 2 and 6.

Bounds are not rounded outward, so they hold to rounding. They may be infinite, and are never NaN. Callers silence
numpy's warnings. `interval_functions.py` has the rules for functions.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any  # a numpy array or a number


class Interval:
    """All numbers from `lower` to `upper`, for each element of two arrays that broadcast.

    What is computed from `variables` and plain numbers alone also has:

    - `centre`, the value at the middle of each box;
    - `slopes`, as (axes, boxes): the derivative along each axis, times half the box's width there;
    - `regular`, which is False where the value may jump or be infinitely steep. There the slopes are no bounds.
    """

    __slots__ = ("centre", "lower", "regular", "slopes", "upper")
    __array_ufunc__ = None  # so that `array * interval` is the interval's business

    def __init__(
        self, lower: Array, upper: Array, centre: Array = None, slopes: Interval | None = None, regular: Array = True
    ) -> None:
        """Takes the bounds. Without `centre` and `slopes`, which go together, the interval is a plain one."""
        self.lower = lower
        self.upper = upper
        self.centre = centre
        self.slopes = slopes
        self.regular = regular

    @staticmethod
    def of(value: Interval | Array) -> Interval:
        """The value itself if it is an interval, and otherwise the interval of that one number."""
        return value if isinstance(value, Interval) else Interval(value, value)

    @property
    def plain(self) -> Interval:
        """The same bounds without the slopes."""
        return self if self.slopes is None else Interval(self.lower, self.upper)

    @property
    def width(self) -> Array:
        return np.fmin(self.upper - self.lower, np.inf)

    @property
    def magnitude(self) -> Array:
        """The largest absolute value."""
        return np.maximum(-self.lower, self.upper)

    @property
    def bounded(self) -> Array:
        return np.isfinite(self.lower) & np.isfinite(self.upper)

    @property
    def monotone(self) -> Array:
        """As (axes, boxes): where it provably rises, or provably falls, all through the box."""
        assert self.slopes is not None
        return self.regular & ((self.slopes.lower > 0) | (self.slopes.upper < 0))

    def contains(self, value: Array) -> Array:
        return (self.lower <= value) & (value <= self.upper)

    def __repr__(self) -> str:
        return f"Interval({self.lower}, {self.upper})"

    def __neg__(self) -> Interval:
        if self.slopes is None:
            return Interval(-self.upper, -self.lower)
        return Interval(-self.upper, -self.lower, -self.centre, -self.slopes, self.regular)

    def __add__(self, other: Interval | Array) -> Interval:
        """Bounds on the sum. It has slopes only if every interval among the terms has them."""
        if _takes_over(other):
            return NotImplemented
        addend = Interval.of(other)
        # fmax and fmin turn inf - inf into the infinite bound.
        total = Interval(np.fmax(self.lower + addend.lower, -np.inf), np.fmin(self.upper + addend.upper, np.inf))
        if self.slopes is None:
            return total
        if not isinstance(other, Interval):
            return Interval(total.lower, total.upper, self.centre + other, self.slopes, self.regular)
        if other.slopes is None:
            return total
        return _mean_value_form(
            total, self.centre + other.centre, self.slopes + other.slopes, self.regular & other.regular
        )

    __radd__ = __add__

    def __sub__(self, other: Interval | Array) -> Interval:
        return self + -other

    def __rsub__(self, other: Array) -> Interval:
        return -self + other

    def __mul__(self, other: Interval | Array) -> Interval:
        """Bounds on the product, with slopes by the product rule if every interval among the factors has them."""
        if _takes_over(other):
            return NotImplemented
        if not isinstance(other, Interval):
            scaled = _hull_of_products(self.lower * other, self.upper * other)
            if self.slopes is None:
                return scaled
            return Interval(scaled.lower, scaled.upper, self.centre * other, self.slopes * other, self.regular)
        if other is self:
            return self**2
        product = _hull_of_products(
            self.lower * other.lower, self.lower * other.upper, self.upper * other.lower, self.upper * other.upper
        )
        if self.slopes is None or other.slopes is None:
            return product
        slopes = self.slopes * other.plain + other.slopes * self.plain
        return _mean_value_form(product, self.centre * other.centre, slopes, self.regular & other.regular)

    __rmul__ = __mul__

    def __truediv__(self, other: Interval | Array) -> Interval:
        return self * (other**-1 if isinstance(other, Interval) else 1 / np.asarray(other, float))

    def __rtruediv__(self, other: Array) -> Interval:
        return self**-1 * other

    def __abs__(self) -> Interval:
        return composed(self, np.abs, _absolute, _signs)

    def __pow__(self, exponent: Interval | Array) -> Interval:
        """Bounds on the power, wherever it has a value."""
        if isinstance(exponent, Interval):
            return with_sign_of_power(exp(log(abs(self)) * exponent), self, exponent)
        return composed(
            self,
            lambda x: np.power(x, np.asarray(exponent, float)),
            lambda x: _power(x, exponent),
            lambda x: _power(x, exponent - 1) * exponent,
        )

    def __rpow__(self, base: Array) -> Interval:
        return with_sign_of_power(exp(self * np.log(np.abs(base))), base, self)


Rule = Callable[[Interval], Interval]


def _takes_over(other: object) -> bool:
    """Whether it is another kind of number that handles arithmetic with arrays itself, and so with intervals too."""
    return not isinstance(other, Interval) and getattr(other, "__array_ufunc__", True) is None


def variables(lower: Array, upper: Array) -> list[Interval]:
    """The coordinates of boxes whose corners are given as (boxes, axes), with slopes."""
    half_widths = (upper - lower).T / 2
    slopes = np.eye(len(half_widths))[:, :, None] * half_widths
    return [
        Interval(low, high, low + half, Interval(slope, slope))
        for low, high, half, slope in zip(lower.T, upper.T, half_widths, slopes)
    ]


def _mean_value_form(value: Interval, centre: Array, slopes: Interval, regular: Array) -> Interval:
    """The bounds `value` with these slopes attached, and tightened by the mean-value form where they are regular.

    That form is `centre` plus or minus the sum, over the axes, of the slopes' magnitudes.
    """
    radius = slopes.magnitude.sum(axis=0)
    regular = regular & np.isfinite(radius) & np.isfinite(centre)
    radius = np.where(regular, radius, np.nan)  # which fmax and fmin pass over
    lower = np.fmax(value.lower, centre - radius)
    upper = np.fmin(value.upper, centre + radius)
    return Interval(np.minimum(lower, upper), np.maximum(lower, upper), centre, slopes, regular)


def composed(x: Interval, function: Callable[[Array], Array], image: Rule, derivative: Rule) -> Interval:
    """Bounds on `function(x)`, with slopes by the chain rule if x has them.

    `image` and `derivative` map an interval without slopes to bounds on the function and on its derivative.
    """
    value = image(x.plain)
    if x.slopes is None:
        return value
    slopes = x.slopes * derivative(x.plain)
    regular = x.regular & np.isfinite(slopes.magnitude.sum(axis=0))
    return Interval(value.lower, value.upper, function(x.centre), slopes, regular)


def with_sign_of_power(magnitude: Any, base: Interval | Array, exponent: Interval) -> Any:
    """Bounds on base^exponent, from those on its `magnitude`. Odd exponents make it negative, as in (-1)^floor(t)."""
    bases = Interval.of(base)
    if not np.any(bases.lower < 0):
        return magnitude
    may_be_odd = np.floor((exponent.upper - 1) / 2) >= (exponent.lower - 1) / 2
    may_be_negative = (bases.lower < 0) & may_be_odd
    is_negative = may_be_negative & (bases.upper < 0) & (exponent.lower == exponent.upper)
    lower, upper = np.where(may_be_negative, -1.0, 1.0), np.where(is_negative, -1.0, 1.0)
    if exponent.slopes is None or (isinstance(base, Interval) and base.slopes is None):
        return magnitude * Interval(lower, upper)
    is_base_negative = (base.centre if isinstance(base, Interval) else base) < 0
    centre = np.where(is_base_negative, np.power(-1.0, exponent.centre), 1.0)
    return magnitude * Interval(lower, upper, centre, exponent.slopes * 0.0, lower == upper)


def increasing(function: Callable[[Array], Array], least: float = -np.inf, most: float = np.inf) -> Rule:
    """The image under a rising function. What lies outside its domain, from `least` to `most`, is left out."""

    def image(x: Interval) -> Interval:
        return Interval(*(function(np.minimum(np.maximum(end, least), most)) for end in (x.lower, x.upper)))

    return image


def exp(x: Interval) -> Interval:
    return composed(x, np.exp, _exponential, _exponential)


def log(x: Interval) -> Interval:
    return composed(x, np.log, increasing(np.log, 0.0), lambda x: _reciprocal(_positive_part(x)))


def _exponential(x: Interval) -> Interval:
    return Interval(np.exp(x.lower), np.exp(x.upper))


def _hull_of_products(*products: Array) -> Interval:
    """The least interval that holds the products. One is NaN only as zero times an infinite bound, which is zero."""
    lower = upper = products[0]
    for product in products[1:]:
        lower = np.fmin(lower, product)
        upper = np.fmax(upper, product)
    if (undefined := np.isnan(lower)).any():
        return Interval(np.where(undefined, 0.0, lower), np.where(undefined, 0.0, upper))
    return Interval(lower, upper)


def _absolute(x: Interval) -> Interval:
    """The image under abs."""
    return Interval(np.maximum(np.maximum(x.lower, -x.upper), 0.0), x.magnitude)


def _positive_part(x: Interval) -> Interval:
    """The image under max(x, 0)."""
    return Interval(np.maximum(x.lower, 0.0), np.maximum(x.upper, 0.0))


def _signs(x: Interval) -> Interval:
    """The slopes that abs has on the interval."""
    return Interval(np.where(x.lower >= 0, 1.0, -1.0), np.where(x.upper > 0, 1.0, np.where(x.lower >= 0, 1.0, -1.0)))


def _reciprocal(x: Interval) -> Interval:
    """1/x, which is infinite on each side from which the interval reaches zero."""
    lower = np.where((x.lower < 0) & (x.upper >= 0), -np.inf, np.divide(1.0, x.upper + 0.0))
    upper = np.where((x.lower <= 0) & (x.upper >= 0), np.inf, np.divide(1.0, x.lower))
    return Interval(lower, np.where((x.lower < 0) & (x.upper == 0), np.divide(1.0, x.lower), upper))


def _power(x: Interval, exponent: Array) -> Interval:
    """A power with a constant exponent. A fractional one leaves out negative bases."""
    if np.ndim(exponent):
        return _powers(x, exponent)
    if exponent < 0:
        return _reciprocal(_power(x, -exponent))
    if exponent == 1:
        return x
    base = _absolute(x) if exponent % 2 == 0 else x if exponent % 2 == 1 else _positive_part(x)
    return Interval(np.power(base.lower, float(exponent)), np.power(base.upper, float(exponent)))


def _powers(x: Interval, exponents: Array) -> Interval:
    """`_power` with an exponent of its own for each element, as when a parameter varies over a batch of problems."""
    size = np.abs(exponents)
    even, odd = size % 2 == 0, size % 2 == 1
    lower = np.where(even, _absolute(x).lower, np.where(odd, x.lower, np.maximum(x.lower, 0.0))) ** size
    upper = np.where(even, x.magnitude, np.where(odd, x.upper, np.maximum(x.upper, 0.0))) ** size
    inverse = _reciprocal(Interval(lower, upper))
    return Interval(np.where(exponents < 0, inverse.lower, lower), np.where(exponents < 0, inverse.upper, upper))
