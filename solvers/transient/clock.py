"""The time that a march has reached, and the times at which its steps must end.

A march is an integration in time, or along the coordinate that plays its part. A break is a time at which the data jump
or kink. A stop is any time at which a step must end, breaks included. `nudge` is a distance that only just survives
rounding between two bounds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.fields.base import Floats

_SPACINGS = 64  # of floating-point numbers: in a shorter step, the stages cannot be told apart
_LEAST_INTERVAL = 1e4  # the shortest step or cell, as a multiple of `nudge`
_SLIVER = 1 / 8  # of a cell: an edge that is nearer to a cut serves in its place
_SHORTEST = 1e-100  # of the span, so that the square of a step stays a number


@dataclass(frozen=True)
class Clock:
    """The present time of a march, between two breaks.

    It is counted from the last break, `since`, so that a quick transient can be followed far from time zero.
    """

    since: float
    until: float  # the next break
    elapsed: float = 0.0

    @property
    def time(self) -> float:
        """The present time, which is exactly the next break once that has been reached."""
        return self.until if self.elapsed == self.until - self.since else self.since + self.elapsed

    @property
    def shortest_step(self) -> float:
        """The shortest step whose stages rounding can still tell apart."""
        return max(_SPACINGS * math.ulp(self.elapsed), _SHORTEST * abs(self.until - self.since))

    def remaining(self, stop: float) -> float:
        """The time left until a stop, without the rounding that `time` has."""
        return (stop - self.since) - self.elapsed

    def after(self, step: float, stop: float) -> "Clock":
        """The clock after a step, which lands on the stop exactly if it was meant to."""
        return Clock(self.since, self.until, stop - self.since if step == self.remaining(stop) else self.elapsed + step)

    def youth(self, step: float) -> float:
        """The share of the time between the breaks that will have gone by after this step.

        It is small just after a break, where error control is more lenient with a layer that has only just begun.
        """
        return (self.elapsed + step) / (self.until - self.since)


def in_pairs(stops: Floats) -> Floats:
    """The stops, with neighbouring intervals of equal length joined in twos.

    A step has at least six stages, so each of the old intervals is still sampled about three times.
    """
    lengths = np.diff(stops)
    kept = np.ones(len(stops), bool)
    for index in np.flatnonzero(np.isclose(lengths[:-1], lengths[1:], atol=0)) + 1:
        kept[index] = not kept[index - 1]
    return stops[kept]


def shortest_interval(edges: Floats) -> float:
    """The shortest step or cell between these edges whose nodes rounding can still tell apart."""
    return _LEAST_INTERVAL * nudge(edges[0], edges[-1])


def with_cuts(edges: Floats, cells: Floats) -> Floats:
    """The edges, with the ends and the middle of each interval in `cells` added, unless one would leave a sliver.

    `cells` holds the intervals' ends, as (cells, 2).
    """
    least = shortest_interval(edges)
    for lower, upper in cells:
        cuts = np.clip([lower, (lower + upper) / 2, upper], edges[0], edges[-1])
        gap = _SLIVER * (upper - lower)
        if gap > least:
            edges = np.union1d(edges, cuts[np.abs(edges[:, None] - cuts).min(axis=0) > gap])
    return edges


def with_stops(edges: Floats, stops: Sequence[float] | Floats) -> Floats:
    """The edges with those of the stops that rounding can tell from them."""
    more = np.asarray(stops, float)
    after = np.searchsorted(edges, more).clip(1, len(edges) - 1)
    gaps = np.minimum(more - edges[after - 1], edges[after] - more)
    return np.union1d(edges, more[gaps > shortest_interval(edges)])
