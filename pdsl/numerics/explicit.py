"""Explicit Runge-Kutta steps on a list of arrays, over numpy or torch: Euler's, and the classical one of order 4.

See Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I (Springer, 2nd edition, 1993), section II.1.
"""

from collections.abc import Callable, Sequence
from typing import Any

Array = Any
Derivative = Callable[[Array, Sequence[Array]], Sequence[Array]]

RK4_REACH = 2.6  # the step times the spectral radius, up to which the method is stable in the left half-plane
_INSIDE = 1e-9  # of a step: the first and last stages keep this far inside it, to see its own side of a switch


def _moved(state: Sequence[Array], slopes: Sequence[Array], step: Array) -> list[Array]:
    return [value + step * slope for value, slope in zip(state, slopes)]


def euler(derivative: Derivative, time: Array, state: Sequence[Array], step: Array) -> list[Array]:
    """The state one forward Euler step later."""
    return _moved(state, derivative(time, state), step)


def rk4(derivative: Derivative, time: Array, state: Sequence[Array], step: Array) -> list[Array]:
    """The state one step later. `derivative(time, state)` gives the rate of each of its arrays."""
    first = derivative(time + _INSIDE * step, state)
    second = derivative(time + step / 2, _moved(state, first, step / 2))
    third = derivative(time + step / 2, _moved(state, second, step / 2))
    fourth = derivative(time + (1 - _INSIDE) * step, _moved(state, third, step))
    return _moved(state, [a + 2 * (b + c) + d for a, b, c, d in zip(first, second, third, fourth)], step / 6)
