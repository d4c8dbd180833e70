"""Arrays with an extended range of exponents, in which 1/(1 + exp(1000)) and cosh(800)/cosh(801) are ordinary.

A number is `mantissa * exp(exponent)`. Nothing branches on values, so torch can differentiate and trace all of it.
The idea is that of Smith, Olver and Lozier, ACM Transactions on Mathematical Software 7 (1981).
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pdsl.numerics.intervals import Interval, composed, with_sign_of_power

Array = Any  # a numpy array, a torch tensor, a number, or an `Extended`
Library = Mapping[str, Callable[..., Array]]

_ORDINARY = 20.0  # a logarithm up to this stays in the mantissa. Beyond it, cosh is an exponential to rounding.
_LARGE = 600.0  # a logarithm whose exponential is finite, with room to spare
_BOUNDLESS = 1e30  # stands for an infinite logarithm, since inf - inf has no value
_ERFC_TAIL = 4.0  # from here on, erfc is below exp(-_ORDINARY) or so


@dataclass(frozen=True, eq=False)
class Extended:
    """The number `mantissa * exp(exponent)`. `xp` holds the ordinary functions of its array library, by name."""

    mantissa: Array
    exponent: Array
    xp: Library

    __array_ufunc__ = None  # numpy then leaves `array * extended` to this class

    def plain(self, largest: float = 2 * _LARGE) -> Array:
        """The value as an ordinary array, with the exponent capped at `largest`.

        The exponential is applied in two halves, so that it does not overflow where a small mantissa makes up for it.
        """
        half = self.xp["exp"](self.xp["clip"](self.exponent, -2 * _LARGE, largest) / 2)
        return self.mantissa * half * half

    def __neg__(self) -> Extended:
        return Extended(-self.mantissa, self.exponent, self.xp)

    def __mul__(self, other: Array) -> Extended:
        if isinstance(other, Extended):
            return Extended(self.mantissa * other.mantissa, self.exponent + other.exponent, self.xp)
        return Extended(self.mantissa * other, self.exponent, self.xp)

    def __rtruediv__(self, other: Array) -> Extended:
        return Extended(other / self.mantissa, -self.exponent, self.xp)

    def __pow__(self, order: Array) -> Extended:
        return Extended(self.mantissa**order, self.exponent * order, self.xp)

    def __add__(self, other: Array) -> Extended:
        """The sum, after both terms are rescaled to the larger of their exponents."""
        where, clip, exp = self.xp["where"], self.xp["clip"], self.xp["exp"]
        if not isinstance(other, Extended):
            shift = clip(self._order(), 0.0, None)
            return Extended(self._mantissa_for(shift) + other * exp(-clip(shift, None, _LARGE)), shift, self.xp)
        ours, theirs = self._order(), other._order()
        shift = where(ours > theirs, ours, theirs)
        return Extended(self._mantissa_for(shift) + other._mantissa_for(shift), shift, self.xp)

    def __sub__(self, other: Array) -> Extended:
        return self + -other

    def __rsub__(self, other: Array) -> Extended:
        return -self + other

    def __gt__(self, zero: float) -> Array:
        """Whether the number is positive. Only a comparison with zero is valid, since the exponent is ignored."""
        return self.mantissa > zero

    __rmul__ = __mul__
    __radd__ = __add__

    def _order(self) -> Array:
        """The exponent to compare in a sum. That of a zero is capped at 0, lest it swamp the other term."""
        return self.xp["where"](self.mantissa == 0, self.xp["clip"](self.exponent, None, 0.0), self.exponent)

    def _mantissa_for(self, exponent: Array) -> Array:
        """The mantissa that gives the same number with another exponent."""
        return self.mantissa * self.xp["exp"](self.xp["clip"](self.exponent - exponent, -_LARGE, _LARGE))


def plain(value: Array) -> Array:
    """An ordinary number, whether or not the value is extended."""
    return value.plain() if isinstance(value, Extended) else value


def on_plain(function: Callable[..., Array]) -> Callable[..., Array]:
    """Wraps an ordinary function so that it takes extended arguments, which are first made ordinary.

    Their exponents are capped, so that a huge argument stays finite and the function's derivative has a value.
    """
    return lambda *arguments: function(*(a.plain(_LARGE / 2) if isinstance(a, Extended) else a for a in arguments))


def extended_library(xp: Library) -> dict[str, Any]:
    """Versions of the functions in `xp`, by name, that take extended numbers and give them where they might overflow.

    Compiled expressions call these in place of numpy's or torch's. `xp` must also have `clip` and `erfcx`.
    """
    library = {name: on_plain(function) if callable(function) else function for name, function in xp.items()}
    array, clip, where, size = xp["array"], xp["clip"], xp["where"], xp["abs"]

    def parts(value: Array) -> tuple[Array, Array]:
        """The mantissa and the exponent, which is zero for an ordinary number."""
        return (value.mantissa, value.exponent) if isinstance(value, Extended) else (array(value), array(0.0))

    def exp(x: Array) -> Extended:
        """exp(x) as an extended number, whose exponent is the part of x beyond ±_ORDINARY."""
        near = clip(array(x), -_ORDINARY, _ORDINARY)
        return Extended(xp["exp"](near), clip(x - near, -_BOUNDLESS, _BOUNDLESS), xp)

    def hyperbolic(name: str) -> Callable[[Array], Extended]:
        """sinh or cosh, which beyond the ordinary range grows as exp(abs(x))."""

        def function(x: Array) -> Extended:
            near = clip(array(x), -_ORDINARY, _ORDINARY)
            return Extended(xp[name](near), clip(size(x) - size(near), None, _BOUNDLESS), xp)

        return on_plain(function)

    def erfc(x: Array) -> Extended:
        """erfc(x) as an extended number. In the tail it is erfcx(x)*exp(-x^2), with -x^2 as the exponent."""
        far = clip(array(x), _ERFC_TAIL, _BOUNDLESS**0.5)
        in_tail = array(x) > _ERFC_TAIL
        return Extended(where(in_tail, xp["erfcx"](far), xp["erfc"](x)), where(in_tail, -far * far, array(0.0)), xp)

    def power(base: Array, order: Array) -> Extended:
        """base**order as an extended number. A very large or small one keeps only its sign in the mantissa."""
        mantissa, exponent = parts(base)
        order = plain(order)
        nonzero = where(mantissa == 0, array(1.0), size(mantissa))
        logarithm = order * xp["log"](nonzero)
        far = size(logarithm) > _ORDINARY
        kept = where(far, xp["sign"](mantissa), mantissa) ** order
        return Extended(kept, order * exponent + where(far, logarithm, array(0.0)), xp)

    def log(x: Array) -> Array:
        mantissa, exponent = parts(x)
        return xp["log"](mantissa) + exponent

    def sqrt(x: Array) -> Array:
        return Extended(xp["sqrt"](x.mantissa), x.exponent / 2, xp) if isinstance(x, Extended) else xp["sqrt"](x)

    def inverse_hyperbolic(name: str) -> Callable[[Array], Array]:
        """asinh or acosh, which for a huge argument grows as its logarithm."""

        def function(x: Array) -> Array:
            mantissa, exponent = parts(x)
            excess = clip(exponent - _LARGE / 2, 0.0, None)  # what `on_plain` cuts off
            return on_plain(xp[name])(x) + xp["sign"](mantissa) * excess

        return function

    def choose(condition: Array, above: Array, below: Array) -> Array:
        """`where`, applied to the mantissas and to the exponents."""
        if not isinstance(above, Extended) and not isinstance(below, Extended):
            return where(condition, above, below)
        mantissa, exponent = (where(condition, *pair) for pair in zip(parts(above), parts(below)))
        return Extended(mantissa, exponent, xp)

    return library | {
        "array": lambda x: x if isinstance(x, Extended) else array(x),
        "where": choose,
        "exp": on_plain(exp),
        "erfc": on_plain(erfc),
        "power": power,
        "log": log,
        "sqrt": sqrt,
        **{name: hyperbolic(name) for name in ("sinh", "cosh")},
        **{name: inverse_hyperbolic(name) for name in ("asinh", "acosh")},
    }


def extended_interval_library(rules: Library) -> dict[str, Any]:
    """As `extended_library`, for the `rules` that bound each function on an interval, by name.

    A mantissa is then an `Interval`, with bounds for each of many boxes. An exponent is one number for each box.

    `Interval.of` makes an interval of a plain number. `composed(x, f, image, derivative)` bounds f(x) and its
    derivatives, given rules that bound f and f'. The rule `where(level, a, b)` is a where level > 0, else b.
    """
    from scipy.special import erfcx

    xp: Library = {"exp": np.exp, "clip": np.clip, "where": np.where}
    library = {name: on_plain(rule) if callable(rule) else rule for name, rule in rules.items()}

    def excess(x: Array) -> Array:
        """The signed distance by which the whole interval lies beyond ±_ORDINARY, which goes into the exponent."""
        bounds = Interval.of(x)
        return np.clip(bounds.lower - _ORDINARY, 0, _BOUNDLESS) + np.clip(bounds.upper + _ORDINARY, -_BOUNDLESS, 0)

    def exp(x: Array) -> Extended:
        return Extended(rules["exp"](x - excess(x)), excess(x), xp)

    def hyperbolic(name: str) -> Callable[[Array], Extended]:
        return on_plain(lambda x: Extended(rules[name](x - excess(x)), np.abs(excess(x)), xp))

    def falling(x: Interval) -> Interval:
        """The image under erfcx, which falls everywhere."""
        return Interval(erfcx(x.upper), erfcx(x.lower))

    def erfc(x: Array) -> Extended:
        """Bounds on erfc(x), taken as erfcx(x)*exp(-x^2) on boxes that lie wholly in the tail."""
        in_tail = Interval.of(x).lower > _ERFC_TAIL
        bell = exp(-(x**2))
        if isinstance(x, Interval):  # in the tail, the slope of erfcx lies between -erfcx/x and -x erfcx/(x^2 + 1)
            scaled = composed(x, erfcx, falling, lambda x: -falling(x) / (x + Interval(0.0, 1.0) / x))
        else:
            scaled = erfcx(x)
        mantissa = rules["where"](in_tail * 1.0, scaled * bell.mantissa, rules["erfc"](x))
        return Extended(mantissa, np.where(in_tail, bell.exponent, 0.0), xp)

    def log(x: Array) -> Array:
        return rules["log"](x.mantissa) + x.exponent if isinstance(x, Extended) else rules["log"](x)

    def power(base: Array, order: Array) -> Array:
        """Bounds on base**order, taken as exp(order*log(base)) where the base is positive, so as not to overflow."""
        order = plain(order)
        if isinstance(order, Interval):
            mantissa, exponent = (base.mantissa, base.exponent) if isinstance(base, Extended) else (base, 0.0)
            return with_sign_of_power(exp((log(abs(mantissa)) + exponent) * order), mantissa, order)
        if isinstance(base, Extended):
            return power(base.mantissa, order) * Extended(1.0, base.exponent * order, xp)
        is_positive = Interval.of(base).lower > 0
        by_logarithm = exp(log(base) * order)
        mantissa = rules["where"](is_positive * 1.0, by_logarithm.mantissa, base**order)
        return Extended(mantissa, np.where(is_positive, by_logarithm.exponent, 0.0), xp)

    return library | {
        "array": lambda x: x,
        "exp": on_plain(exp),
        "erfc": on_plain(erfc),
        "power": power,
        "log": log,
        "sqrt": lambda x: x**0.5,
        **{name: hyperbolic(name) for name in ("sinh", "cosh")},
    }
