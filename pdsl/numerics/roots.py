"""The bisection method for many roots at once, each within its own bracket."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_HALVINGS = 64  # take a bracket to neighbouring floating-point numbers, or near zero to 1e-19 of its width


def bracketed_roots(
    is_before: Callable[[Floats], NDArray[np.bool_]], left: Floats, right: Floats, rounded: bool = False
) -> Floats:
    """Where each test turns false: it is true at `left` and false at `right`. A jump is found as well as a root.

    The result is the first number at which the test is false, or if `rounded` the even one of that and its neighbour
    before it, so that a switch at 0.5 is found at exactly 0.5.
    """
    for _ in range(_HALVINGS):
        middle = left + (right - left) / 2
        if ((middle == left) | (middle == right)).all():
            break
        before = is_before(middle)
        left, right = np.where(before, middle, left), np.where(before, right, middle)
    return (left + right) / 2 if rounded else right
