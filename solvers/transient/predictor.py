"""The stage predictor. Better guesses than extrapolation are a rejected attempt at the step, or the pass before.

A pass is one solve of the whole problem, each finer than the last. A step's increments are its stages less its start,
as (stages, unknowns). The `clock` gives the time at which it starts.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Field, Floats
from pdsl.numerics.polynomials import basis
from pdsl.numerics.radau import Radau
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.transient.clock import Clock
from pdsl.solvers.transient.march_state import StepperState
from pdsl.solvers.transient.radau_step import Allowed, RadauStepSolver

_ASTRAY = 0.05  # of a step's increments: the passes have parted if they start it further apart
_EULER_SHARE = 1e-3  # of a step: so short an Euler step moves only the algebraic unknowns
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

    def forget(self) -> None:
        """Drops the last attempt, since an event has changed the state that it started from."""
        self._attempt = None

    def move(self, system: Discretisation, source: Discretisation, clock: Clock) -> None:
        """Takes the last attempt from the `source` mesh to this one, if its step is still to be taken."""
        attempt = self._attempt
        self._attempt = None
        if attempt and attempt.clock == clock:
            self._attempt = attempt._replace(increments=system.transfer(attempt.increments, source))

    def guess(
        self, stepper: RadauStepSolver, now: StepperState, step: float, allowed: Allowed, is_hard: bool
    ) -> Floats:
        """The increments from which the iteration starts. `is_hard` says that it has limited the last attempt.

        A ramp is a steep linear stand-in for a jump that the solution sets off.
        """
        system = stepper.system
        assert system.plan.march
        orders = system.plan.march.orders
        ramps = stepper.ramps
        if ramps and ramps.on_a_ramp(Point([state[None] for state in now.start], np.array([now.clock.time]))):
            # A bolder guess than to coast would fall off the ramp.
            speeds = now.start[:2][-1] * (system.spread(orders) > 1)
            return np.outer(step * self._method.fractions, speeds)
        still = np.zeros((self._method.stages, system.size))
        if stepper.branches and now.last is None:  # the state is not yet on a root, so no increments can be borrowed
            return still + stepper.settle(now.clock, now.start, _EULER_SHARE * step, allowed)
        if now.near_a_pole and not system.plan.grid:  # any other guess may lie beyond it
            return still
        predicted = None if ramps else self._from_earlier(system, now.clock, step, now.start[0])
        if predicted is not None:
            return predicted
        if now.last is not None:
            weights = np.sqrt(system.shares) / system.spread(allowed(still))
            return self._method.extrapolate(now.last, step / now.last_step, weights)
        has_algebraic_fields = 0 in orders.values()
        if system.linear or not (is_hard or has_algebraic_fields):
            return still
        return still + stepper.settle(now.clock, now.start, _EULER_SHARE * step, allowed)

    def _from_earlier(self, system: Discretisation, clock: Clock, step: float, state: Floats) -> Floats | None:
        """The increments of a step from this state by an earlier attempt or pass, or None if neither is near."""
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
