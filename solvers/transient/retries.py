"""A march on a grid can break down by its own errors. It is tried again without them before the solution is blamed.

Two kinds are known. Ahead of a front that invades an unstable state, the ripples of wide cells outgrow the true tail.
And in a layer that is younger than its cell, they can drive a nonlinear coefficient far out of its range.

A march is one integration over the span of time, and safeguards are the precautions that it takes. A pass is one solve
of the whole problem at one accuracy, and `level` holds its settings. A break is a time at which the data jump, and
`clock.youth` is the fraction of the time between two breaks that has gone by. `growth.swamped` holds the time at which
errors could first have grown to order one, and the most waves across the domain among those that grew.
"""

from dataclasses import replace

import numpy as np

from pdsl.fields.base import Floats
from pdsl.solvers.base import Stalled
from pdsl.solvers.discretisation.interface import Discretisation, Indicators
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.transient.breakdown import Breakdown
from pdsl.solvers.transient.clock import Clock
from pdsl.solvers.transient.growth import GrowthMonitor
from pdsl.solvers.transient.safeguards import Safeguards

_YOUNG = 0.01  # of the time between two breaks: a layer so young may be thinner than its cell
_RIPPLE = 0.01  # of a field's size: the highest terms that one cell may then have, however thin it is
_EARLY = 0.95  # of the time to a breakdown. A true blow-up amplifies errors too, but only at the last.
_SAME_TIME = 3e-4  # relative: two marches that end so nearly together do not end by their errors
_OVERSAMPLING = 4.0  # of the waves that grow, so that ripples fall off from cell to cell faster than the true tail
_FINER = 1.5  # from one try to the next, enough to move a breakdown that errors cause
_MOST_TRIES = 3  # that end at different times, which shows that no mesh within reach settles it


class Retries:
    """Decides, within one pass, whether a march that has broken down is worth another try."""

    def __init__(self, level: Level) -> None:
        self._level = level
        self._durations: list[float] = []  # of the marches in which errors could have grown to the size of the solution

    def after(self, breakdown: Breakdown, growth: GrowthMonitor, clock: Clock) -> Safeguards | None:
        """The safeguards to try next. None if the breakdown stands.

        A breakdown just after a break is first retried with its conditions brought in gradually. One that errors may
        have caused is retried on a mesh for shorter waves. Raises Stalled if the tries keep ending at different
        times.
        """
        march = self._level.plan.march
        safeguards = growth.safeguards
        assert march
        if not self._level.adaptive:
            return None
        if clock.youth(0.0) < _YOUNG and not safeguards.gradual:
            return replace(safeguards, gradual=True)
        if breakdown.time == march.start:
            return None
        duration = abs(breakdown.time - march.start)
        if not growth.swamped or abs(growth.swamped[0] - march.start) > _EARLY * duration:
            return None
        if self._durations and abs(duration - self._durations[-1]) < max(_SAME_TIME, self._level.target) * duration:
            return None
        self._durations.append(duration)
        if len(self._durations) >= _MOST_TRIES:
            raise Stalled(
                "Its equations amplify small errors so strongly that each grid breaks down at another time, the last "
                f"at {march.coordinate} = {breakdown.time:.4g}. If the solution stays close to a state that is "
                "unstable, write the equations for its distance from that state. Otherwise end the domain earlier."
            ) from None
        return replace(safeguards, waves=max(_FINER * safeguards.waves, _OVERSAMPLING * growth.swamped[1]))


def resolving_growth(system: Discretisation, safeguards: Safeguards) -> Discretisation:
    """The equations on a mesh that resolves everywhere the waves that an earlier try has found to grow."""
    return system.resolving(dict.fromkeys(system.plan.grid, safeguards.waves)) if safeguards.waves else system


def with_ripples(indicators: Indicators, system: Discretisation, states: Floats, sizes: Floats) -> Indicators:
    """The error indicators, raised in each cell whose highest terms are large beside the fields' `sizes`.

    A thin cell weighs little in the domain, so its usual indicator would not show them.
    """
    ripples = system.ripples(states, _RIPPLE * sizes + np.finfo(float).tiny)
    return {name: own + ripples.get(name, 0.0) for name, own in indicators.items()}
