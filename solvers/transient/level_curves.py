"""An event's level along one step, sampled so that no change of its sign lies hidden between two samples.

The level's inputs are polynomials in the step. Taylor's theorem bounds them on an interval, interval arithmetic bounds
the level, and bisection goes on until that is monotone or keeps its sign. See Park and Barton, State event location in
differential-algebraic models, ACM Trans. Model. Comput. Simul. 6 (1996).

An event's inequality holds where its level is positive. A share is a fraction of the step, and the step's nodes are its
start and its stages.
"""

from functools import cached_property

import numpy as np

from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.numerics.bisection import Boxes, Flags, bisect
from pdsl.numerics.intervals import Interval
from pdsl.numerics.polynomials import Nodes, basis, to_legendre

_ROUNDING = 64 * float(np.finfo(float).eps)  # of an input's size, after a step's arithmetic and its interpolation
_PARTS = 8  # to a cut, and at first: most levels are settled on those
_FIRST_INTERVALS = Boxes.between([np.linspace(0, 1, _PARTS + 1)])
_NARROWEST = 1e-12  # of a step: an interval that is still not settled holds a jump of the level
_PAST_A_JUMP = 100 * _NARROWEST  # so that rounding cannot put the state back before it
_MOST_INTERVALS = 4000  # in one step, which is shortened if it needs more
_DIFFERENCE = 1e-6  # of a step, for a slope: curvature and rounding both leave it three digits or more


class UnresolvedLevel(Exception):
    """The level changes its sign, or nearly does, too often in this step."""


class LevelCurve:
    """A level as a function of the share."""

    def __init__(self, kernel: Kernel, nodes: Nodes, inputs: Floats, sizes: Floats) -> None:
        """`kernel` computes the level from `inputs`, as (inputs, nodes) with time first. `sizes` are their largest."""
        self._kernel = kernel
        self._nodes = nodes
        self._inputs = inputs
        self._changes = inputs - inputs[:, :1]  # whose interpolation loses no digits to a large constant
        self._sizes = sizes

    def _inputs_at(self, shares: Floats) -> Floats:
        """The inputs as (inputs, shares). They are exact at the ends, which rounding must not take across a jump."""
        values = self._inputs[:, :1] + self._changes @ basis(self._nodes, 2 * shares - 1).T
        return np.where(shares == 0, self._inputs[:, :1], np.where(shares == 1, self._inputs[:, -1:], values))

    def at(self, share: float) -> float:
        """The level at one share."""
        return float(np.ravel(self._kernel(*self._inputs_at(np.array([share])))[0])[0])

    def slope(self, share: float) -> float:
        """The level's derivative by the share."""
        lower, upper = max(share - _DIFFERENCE, 0.0), min(share + _DIFFERENCE, 1.0)
        return (self.at(upper) - self.at(lower)) / (upper - lower)

    @cached_property
    def noise(self) -> float:
        """What the rounding of the inputs changes the level by. The median passes over a node that lies at a jump."""
        count = len(self._inputs)
        shifts = np.vstack([np.zeros(count), _ROUNDING * np.diag(self._sizes)]).T
        levels = self._kernel(*(self._inputs[:, None] + shifts[:, :, None]))[0] + np.zeros((count + 1, 1))
        return float(
            np.sort(np.nan_to_num(np.abs(levels[1:] - levels[0]), posinf=0).sum(axis=0))[len(self._nodes) // 2]
        )

    @cached_property
    def samples(self) -> tuple[Floats, Floats]:
        """Rising shares from 0 to 1, and the level at those. Raises UnresolvedLevel."""
        leaves = bisect(_FIRST_INTERVALS, self._is_open, smallest=_NARROWEST, parts=_PARTS, most=_MOST_INTERVALS)
        if len(leaves.abandoned):
            raise UnresolvedLevel
        shares = np.sort(np.concatenate([leaves.settled.lower[:, 0], leaves.narrowest.lower[:, 0], [1.0]]))
        return shares, self._kernel(*self._inputs_at(shares))[0] + np.zeros(len(shares))

    def _is_open(self, intervals: Boxes) -> Flags:
        """Which intervals may hide a change of sign beyond the noise. One where the level has no value hides none."""
        middles = 2 * intervals.middles[:, 0] - 1  # on [-1, 1], where a width in shares is a half width
        radii = intervals.widths[:, 0]
        centres = self._inputs_at(intervals.middles[:, 0])
        # No Legendre polynomial exceeds one, so the sum of the coefficients bounds the second derivative.
        curvatures = np.abs(self._changes @ to_legendre(self._nodes, 2).T).sum(axis=1, keepdims=True)
        slopes = self._changes @ basis(self._nodes, middles, 1).T * radii
        spreads = curvatures * radii**2
        reaches = np.abs(slopes) + spreads / 2
        inputs = [
            Interval(centre - reach, centre + reach, centre, Interval((slope - spread)[None], (slope + spread)[None]))
            for centre, reach, slope, spread in zip(centres, reaches, slopes, spreads)
        ]
        time = inputs[0]  # which is a straight line, and must not be taken to pass a break at either end
        time.lower, time.upper = np.clip([time.lower, time.upper], *self._inputs[0, [0, -1]])
        (bounds,) = self._kernel.enclose(*inputs)
        is_open = (bounds.lower <= -self.noise) & (bounds.upper > self.noise)
        if bounds.slopes is not None:
            is_open = is_open & ~bounds.monotone[0] & ~np.isnan(bounds.centre)
        return np.broadcast_to(is_open, len(radii))

    def root(self, lower: float, upper: float) -> float:
        """The share at which the level turns positive, between two neighbouring samples."""
        from scipy.optimize import brentq  # late, since a problem without events need not wait for it

        if upper - lower <= _NARROWEST:
            return min(upper + _PAST_A_JUMP, 1.0)
        if not self.at(lower) <= 0 < self.at(upper):  # a sample was zero but for rounding
            return lower if self.at(lower) > 0 else upper
        return float(brentq(self.at, lower, upper, xtol=np.finfo(float).eps * upper, disp=False))
