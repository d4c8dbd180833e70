"""Offsets between the nodes of a grid, and the slope along a face that anisotropic diffusion needs.

That slope is a limited mean of the four differences beside the face, since their plain mean would carry heat from cold
to hot (Sharma and Hammett, Preserving monotonicity in anisotropic diffusion, J. Comput. Phys. 227, 2007).

An offset counts the steps along each axis. A loop reaches it by a shift in one direction, which is an axis, a whole
period of one, or a diagonal of two.
"""

from collections.abc import Callable
from functools import cache
from itertools import combinations

from pdsl.numerics.tracing import Number, load, where

Offset = tuple[int, ...]


def step_along(axes: int, axis: int, steps: int = 1) -> Offset:
    """The offset of so many steps along one of that many axes."""
    return tuple(steps * (own == axis) for own in range(axes))


def moved(offset: Offset, axis: int, steps: int) -> Offset:
    return tuple(own + steps * (index == axis) for index, own in enumerate(offset))


@cache
def diagonals(axes: int) -> list[Offset]:
    """The directions that follow the axes and their periods."""
    pairs = combinations(range(axes), 2)
    return [moved(step_along(axes, first), second, sign) for first, second in pairs for sign in (1, -1)]


def direction_of(offset: Offset) -> tuple[int, int]:
    """The direction and the shift that reach an offset of at most one step along at most two axes."""
    used = [axis for axis, steps in enumerate(offset) if steps]
    if len(used) < 2:
        return (used[0], offset[used[0]]) if used else (0, 0)
    shift = offset[used[0]]
    return 2 * len(offset) + diagonals(len(offset)).index(tuple(shift * steps for steps in offset)), shift


def offset_of(axes: int, direction: int, shift: int) -> Offset:
    """The inverse of `direction_of`."""
    if direction < axes:
        return step_along(axes, direction, shift)
    return tuple(shift * steps for steps in diagonals(axes)[direction - 2 * axes])


def slope_along_a_face(value_at: Callable[[Offset], Number], beside: tuple[Offset, Offset], axis: int) -> Number:
    """The slope along an axis on the face between the two nodes that are `beside` it.

    The array `inverse edge d` has the reciprocal of each node's distance from the one before it along axis d. It is
    zero where one of them is a corner of the box, which has no value.
    """

    def difference(upper: Offset) -> Number:
        return (value_at(upper) - value_at(moved(upper, axis, -1))) * load(f"inverse edge {axis}", *direction_of(upper))

    return _van_leer(*(_van_leer(difference(node), difference(moved(node, axis, 1))) for node in beside))


def _van_leer(first: Number, second: Number) -> Number:
    """The harmonic mean of two numbers of one sign, and otherwise zero."""
    return where(first * second > 0.0, 2.0 * first * second / (first + second), 0.0)
