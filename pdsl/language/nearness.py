"""The rule for a face that lies on the level of a comparison.

`where x <= 0` takes in a face within `NEARNESS` of the domain's size of x = 0, and `where x > 0` leaves it out. Both
compare one level with zero, so both are met by lowering that level by its change over that distance.

A level is a level-set function: a comparison holds where its level is positive. `If(level, a, b)` is a where the
expression `level` is positive, and b elsewhere. A `where` is a nest of these with the values 1 and 0.
"""

import math
from collections.abc import Mapping, Sequence

import sympy
from sympy import Expr, S

from pdsl.language.arithmetic import power
from pdsl.language.frame import ANGLES
from pdsl.language.statement import NEARNESS
from pdsl.language.symbols import If, partial, symbol

_ROUNDING = 8  # spacings of floating-point numbers, by which a bound or a face may be off
_LARGEST_ASPECT = 1e6  # so that along a far shorter coordinate, "near" is still at most a thousandth of its length


def rounding_of(interval: tuple[float, float]) -> float:
    """The distance below which two numbers of this interval may be meant to be one."""
    return _ROUNDING * math.ulp(max(map(abs, interval)))


class Nearness:
    """How close, along each coordinate of space, counts as on a level."""

    def __init__(self, domain: Mapping[str, tuple[float, float]], space: Sequence[str]) -> None:
        """Sets the distance along each coordinate: `NEARNESS` of the domain's size, and no less than rounding."""
        lengths = {name: domain[name][1] - domain[name][0] for name in space}
        size = max((length for name, length in lengths.items() if name not in ANGLES), default=0.0)
        self._distances = {}
        for name, length in lengths.items():
            scale = length if name in ANGLES else min(size, _LARGEST_ASPECT * length)
            self._distances[name] = max(NEARNESS * scale, rounding_of(domain[name]))

    def margin(self, level: Expr) -> Expr:
        """Returns how much a level changes over the distance that counts as near, to first order, as an expression."""
        changes = [distance * partial(level, symbol(name)) for name, distance in self._distances.items()]
        changes = [change for change in changes if change != 0]
        return power(sympy.Add(*(change**2 for change in changes)), S.Half) if changes else S.Zero

    def shifted(self, where: Expr) -> Expr:
        """Nested `If`s, with each level lowered by its margin."""
        if not isinstance(where, If):
            return where
        level, above, below = where.args
        return If(level - self.margin(level), self.shifted(above), self.shifted(below))


def levels_of(where: Expr) -> tuple[Expr, ...]:
    """The levels that nested `If`s compare with zero."""
    if not isinstance(where, If):
        return ()
    level, above, below = where.args
    return tuple(dict.fromkeys([level, *levels_of(above), *levels_of(below)]))
