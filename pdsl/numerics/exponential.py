"""Exponential time differencing of order four, for y′ = L y + N(t, y) with a diagonal L, which it takes exactly.

The scheme is ETDRK4-B of Krogstad, Generalized integrating factor methods for stiff PDEs (J. Comput. Phys. 203, 2005),
a variant of that of Cox and Matthews (J. Comput. Phys. 176, 2002). The embedded estimate of order three is that of
Whalen, Brio and Moloney (J. Comput. Phys. 280, 2015). It costs nothing, since it uses the next step's first value of N.

The functions φk(z) are the series of exp(z) without its first k terms, divided by z to the power k.
"""

from collections.abc import Callable
from math import factorial
from typing import Any, NamedTuple

import numpy as np

Array = Any

_SERIES_RADIUS = 0.25  # beyond it the recurrence for φ3 loses under three digits
_SERIES_TERMS = 11  # which reach rounding within that radius


def phi_functions(exponents: Array) -> tuple[Array, Array, Array, Array]:
    """exp, φ1, φ2 and φ3 of real or complex numbers, without the cancellation that their formulas have near zero."""
    is_small = np.abs(exponents) < _SERIES_RADIUS
    inverses = 1 / np.where(is_small, 1.0, exponents)
    exponentials = np.exp(exponents)
    first = (exponentials - 1) * inverses
    second = (first - 1) * inverses
    third = (second - 1 / 2) * inverses
    small = exponents[is_small]
    series = np.zeros_like(small)
    for power in reversed(range(_SERIES_TERMS)):
        series *= small
        series += 1 / factorial(power + 3)
    third[is_small] = series
    second[is_small] = series = 1 / 2 + small * series
    first[is_small] = 1 + small * series
    return exponentials, first, second, third


class StepEnd(NamedTuple):
    """The state after a step, the value of N there, and an estimate of the step's error."""

    state: Array
    remainder: Array
    error: Array


class ExponentialStep:
    """Steps of one length. L is `eigenvalues[index]`, so that a value which many modes share is worked on only once."""

    def __init__(self, eigenvalues: Array, index: Array, step: float) -> None:
        """Tabulates the scheme's weights, each of which has the shape of `index`."""
        self.step = step
        half_decay, half_first, half_second, _ = phi_functions(step / 2 * eigenvalues)
        decay, first, second, third = phi_functions(step * eigenvalues)
        self._half_decay = half_decay.take(index)
        self._half_euler = (step / 2 * half_first).take(index)
        self._half_slope = (step * half_second).take(index)
        self._decay = decay.take(index)
        self._euler = (step * first).take(index)
        self._slope = (2 * step * second).take(index)
        self._middle_weight = (step * (2 * second - 4 * third)).take(index)
        self._end_weight = (step * (4 * third - second)).take(index)

    def __call__(self, remainder: Callable[[float, Array], Array], time: float, state: Array, first: Array) -> StepEnd:
        """One step from this time. `remainder` is N, which returns a new array, and `first` is its value at the start.

        The work is done in place where it can be, since on a large grid these sums cost as much as a transform.
        """
        middle = time + self.step / 2
        end = time + self.step
        stage = self._half_decay * state
        stage += self._half_euler * first
        second = remainder(middle, stage)
        second -= first
        stage += self._half_slope * second
        third = remainder(middle, stage)
        third -= first
        result = self._decay * state
        result += self._euler * first
        np.multiply(self._slope, third, out=stage)
        stage += result
        fourth = remainder(end, stage)
        second += third
        second *= self._middle_weight
        result += second
        np.subtract(fourth, first, out=third)
        third *= self._end_weight
        result += third
        last = remainder(end, result)
        fourth -= last
        fourth *= self._end_weight
        return StepEnd(result, last, fourth)
