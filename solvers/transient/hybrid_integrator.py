"""The integrator for problems with events or delays, whose steps also end at times that only the march can find.

A step that would pass such a time is taken again to end there, since a collocation step is far more accurate at its
end than inside. The next one starts afresh, as after a break of the data.

A march is an integration in time. A break is a time at which the solution or a derivative may jump, and a stop is any
time at which a step must end. A share is a fraction of a step. Of a step, `increments` are its stages less its start.
`values` are the states at its start and its stages, and `nodes` is a `Point` that holds those with their rates and
times.
"""

import math
from typing import Any

from pdsl.compiler.auxiliary_fields import delayed_values
from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME
from pdsl.numerics.polynomials import basis
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.transient.clock import Clock
from pdsl.solvers.transient.delays import Delays
from pdsl.solvers.transient.events import EventLocator
from pdsl.solvers.transient.integrator import RadauIntegrator
from pdsl.solvers.transient.level_curves import UnresolvedLevel
from pdsl.solvers.transient.long_records import LongRecord
from pdsl.solvers.transient.safeguards import Safeguards
from pdsl.solvers.transient.step_size import UNRESOLVED_CUT

_OVERSHOOT = 1 + 1e-4  # of a step that aims at an event, so that the event falls just inside it
_NEAR_THE_END = 1 - 1e-3  # a share from which a step is cut off at the event, with nearly the accuracy of its end


def is_hybrid(level: Level) -> bool:
    """Whether the problem has events or delays."""
    return bool(level.plan.lowered.events or delayed_values(level.plan.lowered))


class HybridIntegrator(RadauIntegrator):
    """One march, which locates events and reads its own past."""

    def __init__(
        self, level: Level, system: Discretisation, previous: PassResult | None, safeguards: Safeguards
    ) -> None:
        """Adds whichever of `events` and `delays` the problem has, as a checkpoint left them if there is one."""
        super().__init__(level, system, previous, safeguards)
        statement = level.plan.lowered
        self.events = EventLocator(level, self.method.nodes) if statement.events else None
        self.delays = None
        if delayed_values(statement):
            self.delays = Delays(level, self.method, self.history, 1 + len(breaks(statement)[TIME]))
        self.stepper.delays = self.delays
        saved = level.memo.saved
        for key, part in (("events", self.events), ("delays", self.delays)):
            if part and saved:
                part.restore(saved[key])
        self._event_share = math.inf  # at which the first event happens in the present attempt

    def _saved(self) -> dict[str, Any]:
        parts = {"events": self.events, "delays": self.delays}
        return super()._saved() | {key: part.saved() for key, part in parts.items() if part}

    def _takes_a_block(self, record: LongRecord) -> bool:
        """Never, since each step must be examined before the next is taken."""
        return False

    def _restart(self) -> None:
        super()._restart()
        if self.delays:
            self.delays.add_break()

    def _attempt(self, step: float, stop: float) -> float:
        if self.events:
            step = min(step, self.events.longest_step)
        return super()._attempt(step, self.delays.next_stop(stop) if self.delays else stop)

    def _retry_at_a_switch(self, nodes: Point) -> float | None:
        """Also takes a step again if a delay reaches a break at its start, or shortens it to one inside."""
        if self.delays:
            if self._passes_on_a_break(nodes, at_end=False):
                return self.step
            if (share := self.delays.share_before_a_break(self.system, nodes, self.step)) < 1:
                return self._interrupted(share)
        return super()._retry_at_a_switch(nodes)

    def _passes_on_a_break(self, nodes: Point, at_end: bool) -> bool:
        """Whether a delay passes on a break at the present time, which is one end of the step with these nodes."""
        generation = self.delays.cross(self.system, nodes, self.step, at_end) if self.delays else None
        if generation == 0:
            self._start_a_layer()
        elif generation is not None:
            self.now.last = None
        return generation is not None

    def _start_a_layer(self) -> None:
        """Counts the time from here, where the equations may jump, so that a young layer gets its usual allowance."""
        now = self.now
        now.clock = Clock(self.history.times[-1], now.clock.until)
        now.last = None
        if now.clock.since != now.clock.until:
            self._make_consistent()

    def _interrupted(self, share: float) -> float:
        """That share of the present step, whose whole length is kept to go on with afterwards."""
        self.now.interrupted = self.now.interrupted or self.step
        return self.step * share

    def _error(self, nodes: Point, values: Floats, increments: Floats) -> float:
        error = super()._error(nodes, values, increments)
        if not (self.delays and error <= 1):
            return error
        return max(error, self.delays.missed_detail(self.system, _with_values(nodes, values), self._allowed()))

    def _retry_at_an_event(self, nodes: Point, values: Floats) -> float | None:
        """The step that ends at the first event, unless this one nearly does. Events at its very start happen here."""
        if not self.events:
            return None
        nodes = _with_values(nodes, values)
        try:
            self._event_share = share = self.events.first(self.system, nodes, self.step)
        except UnresolvedLevel:
            return self.step * UNRESOLVED_CUT
        if share == 0:
            self._reset(nodes.member(0))
            return self.step
        return self._interrupted(share * _OVERSHOOT) if share < _NEAR_THE_END else None

    def _accept(self, stop: float, increments: Floats, values: Floats) -> None:
        """Accepts the step up to its event, if it has one, and then lets that happen."""
        now = self.now
        if self._event_share < 1:
            increments = basis(self.method.nodes, 2 * self._event_share * self.method.fractions - 1) @ values
            increments -= now.start[0]
            values = self.stepper.values(now, increments)
            self.step *= self._event_share
        nodes = self.stepper.nodes(now.clock, now.start, increments, self.step)
        super()._accept(stop, increments, values)
        self._passes_on_a_break(nodes, at_end=True)
        if self._event_share <= 1:
            self._reset(nodes.member(self.method.stages))
        elif self.events:
            self.events.passed()

    def _reset(self, before: Point) -> None:
        """Lets the events happen that are due now. `before` is the present state, as a batch of one."""
        assert self.events
        time = self.history.times[-1]
        self.now.start = self.events.reset(self.system, self.now.start, before, self._event_share, time)
        self.predictor.forget()
        self._start_a_layer()
        if self.delays:
            self.delays.add_break()


def _with_values(nodes: Point, values: Floats) -> Point:
    """The nodes with the step's own values, in which algebraic unknowns start as they are just after a break."""
    return nodes._replace(states=[values, *nodes.states[1:]])
