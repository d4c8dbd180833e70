"""The stage predictor. Better guesses than extrapolation are a rejected attempt at the step, or the pass before.

A pass is one solve of the whole problem, each finer than the last. A step's increments are its stages less its start,
as (stages, unknowns). The `clock` gives the time at which it starts.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pdsl.fields.base import Field, Floats
from pdsl.numerics.polynomials import basis
from pdsl.numerics.radau import Radau
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.transient.clock import Clock

_ASTRAY = 0.05  # of a step's increments: the passes have parted if they start it further apart
_PAST_THE_START = 1e-9  # of a step, since the earlier pass may jump at its start


class _Attempt(NamedTuple):
    """A step whose stages were solved, whether or not it was accepted."""

    clock: Clock
    step: float
    increments: Floats


class StagePredictor:
    """Guesses a step's stages, to start its iteration. `earlier` are the fields of the pass before, if any."""

    def __init__(self, method: Radau, earlier: Mapping[str, Field] | None) -> None:
        self._method = method
        self._earlier = earlier
        self._attempt: _Attempt | None = None

    def attempted(self, clock: Clock, step: float, increments: Floats) -> None:
        """Takes note of an attempt at a step whose stages have been solved."""
        self._attempt = _Attempt(clock, step, increments)

    def move(self, system: Discretisation, source: Discretisation, clock: Clock) -> None:
        """Takes the last attempt from the `source` mesh to this one, if its step is still to be taken."""
        attempt = self._attempt
        self._attempt = None
        if attempt and attempt.clock == clock:
            self._attempt = attempt._replace(increments=system.transfer(attempt.increments, source))

    def increments(self, system: Discretisation, clock: Clock, step: float, state: Floats) -> Floats | None:
        """A guess at the increments of a step from this state, or None if it has no good one."""
        if system.linear:  # its iteration needs no guess
            return None
        if self._attempt and self._attempt.clock == clock and (share := step / self._attempt.step) <= 1:
            return basis(self._method.nodes, 2 * share * self._method.fractions - 1)[:, 1:] @ self._attempt.increments
        if not self._earlier:
            return None
        states = system.states_in(self._earlier, clock.time + step * np.append(_PAST_THE_START, self._method.fractions))
        if states is None:
            return None
        increments = states[1:] - states[0]
        is_near = system.norms(states[:1] - state) < _ASTRAY * system.norms(increments)
        return increments if 2 * is_near.sum() >= len(is_near) else None  # in half of the fields at least
