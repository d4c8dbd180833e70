"""Event location: finds the instants at which an event's inequality turns true, and resets the state there.

Roots are found on each step's collocation polynomial, as in Shampine, Gladwell and Brankin, Reliable solution of
special event location problems for ODEs, ACM Trans. Math. Softw. 17 (1991). What one event makes true happens at the
same instant, from the new state. Infinitely many events in a finite time are known as Zeno behaviour.

An inequality holds where its level is positive, and its threshold is where that is zero. A share is a fraction of a
step. A step's nodes are its start and its stages, and a `Point` holds the states and the times at those, as one batch.
`system` is the discrete equations on one mesh. A jet variable is a field or one of its derivatives, taken as a symbol.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
from sympy import Expr

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME, StateEvent
from pdsl.language.symbols import JetVariable, jet_variables, symbol
from pdsl.numerics.polynomials import Nodes
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.sampling import Points, PointSampler, SiteSampler
from pdsl.solvers.transient.breakdown import Breakdown
from pdsl.solvers.transient.level_curves import LevelCurve

SAME_INSTANT = 1e-9  # of a step: roots that are nearer to each other, or to an end of it, count as there
_ROUNDING = 1e-14  # of the largest unknown, which a linear solve may pass on to one that should be zero
_STOPPED = 1e-3  # of the rate at which a level came to its threshold: one that goes on more slowly has been stopped
_BLUR = 10.0  # times the pass's target: by so much of its range, a step's start may misplace a level on a mesh
_ACCUMULATED = 1e-6  # of the first of a run of shrinking gaps: a bounce is then lower by 1e-12, and lost in rounding
_LEAST_RUN = 3  # of shrinking gaps, so that two events which happen to be close are no accumulation
_GAPS_IN_A_STEP = 4.0  # the first step after an event spans no more of the last gap, so that it shows the next one
_MOST_AT_ONCE = 50  # rounds of events at one instant, beyond one for each event
_ADVICE = "End the domain earlier, or state what happens from then on, as docs/events.md does for a ball that rests."


@dataclass
class _Trigger:
    """What is known of one event's inequality."""

    holds: bool = False
    approach: float = math.nan  # the level's rate when the event happened, for as long as it stays at the threshold
    blur: float = math.nan  # the error of the level at the start of the step after that
    was_idle: bool = False  # whether it came at no speed and changed nothing, as to a ball on the floor
    gap: float = math.inf  # between the last two times at which it happened
    first_gap: float = math.inf  # of the present run of shrinking gaps,
    run: float = 0.0  # and their number
    reach: float = 0.0  # the most that the level has been

    def turn_false(self) -> None:
        self.holds = False
        self.approach = math.nan


class EventLocator:
    """Follows the events through one march.

    For a step that is accurate enough, call `first` for the share that may be taken. Then call `passed` if the whole
    step was taken and nothing happens in it, and otherwise `reset` with the share that `first` returned.
    """

    def __init__(self, level: Level, nodes: Nodes) -> None:
        """`level` has the settings of the pass, and `nodes` are those of a step, on [-1, 1]."""
        statement = level.plan.lowered
        self._target = level.target
        self._span = statement.length(TIME)
        self._nodes = nodes
        self._events = statement.events
        self._jets = [jet_variables(event.level) for event in self._events]
        self._kernels = [
            Kernel(statement, [event.level], [symbol(TIME), *(jet.symbol for jet in jets)])
            for event, jets in zip(self._events, self._jets)
        ]
        self._read = list(dict.fromkeys(jet for jets in self._jets for jet in jets))
        self._rows = [[0, *(1 + self._read.index(jet) for jet in jets)] for jets in self._jets]
        self._sizes = np.zeros(1 + len(self._read))  # the most that time and each jet variable have been
        self._triggers: list[_Trigger] = []  # empty before the first step
        self._sampler: tuple[Discretisation, SiteSampler] | None = None
        self._curves: list[LevelCurve] = []  # of the last attempt, and for each the shares at which it falls and rises
        self._crossings: list[tuple[float, float]] = []
        self._step = 0.0
        self._end: tuple[Discretisation, Point]  # of the last attempt
        self._instant = (-math.inf, 0)  # the last time at which events happened, and in how many rounds
        self.times: list[list[float]] = [[] for _ in self._events]  # at which each has happened
        self.notes: list[str] = []  # for the summary

    def saved(self) -> dict[str, Any]:
        triggers = np.array([astuple(trigger) for trigger in self._triggers], float)
        times = [own.copy() for own in self.times]
        return {"triggers": triggers, "sizes": self._sizes, "times": times, "notes": list(self.notes)}

    def restore(self, saved: dict[str, Any]) -> None:
        self._triggers = [_Trigger(*row) for row in saved["triggers"].tolist()]
        self._sizes = saved["sizes"]
        self.times = [list(own) for own in saved["times"]]
        self.notes = list(saved["notes"])

    def _inputs(self, system: Discretisation, point: Point) -> Floats:
        """Time and the jet variables that the levels read, as (inputs, batch)."""
        if not (self._sampler and self._sampler[0] is system):
            self._sampler = system, system.sampler([jet.symbol for jet in self._read], pointwise=False)
        return np.array([point.time, *map(np.ravel, self._sampler[1].values(point))])

    def first(self, system: Discretisation, nodes: Point, step: float) -> float:
        """The share of a step at which the first event happens, or infinity. Raises UnresolvedLevel."""
        inputs = self._inputs(system, nodes)
        # The times of a step's ends are moved off a break, which must not bend the line through them.
        inputs[0] = np.interp(self._nodes, (-1, 1), inputs[0, [0, -1]])
        self._sizes = np.fmax(self._sizes, np.abs(inputs).max(axis=1))
        self._step = step
        self._end = system, nodes.member(len(self._nodes) - 1)
        self._curves = [
            LevelCurve(kernel, self._nodes, inputs[rows], self._sizes[rows])
            for kernel, rows in zip(self._kernels, self._rows)
        ]
        if not self._triggers:
            self._start(system, nodes.member(0))
        self._crossings = [self._crossing(*each) for each in zip(self._events, self._triggers, self._curves)]
        return min(rise for _, rise in self._crossings)

    def _start(self, system: Discretisation, point: Point) -> None:
        """Finds which inequalities hold from the start. Those have not turned true, which the summary points out."""
        for event, curve in zip(self._events, self._curves):
            holds = curve.at(0.0) > _nearness(curve)
            self._triggers.append(_Trigger(holds))
            if holds and not _is_same(_assigned(system, [event], point.states[:-1], point), point.states[:-1]):
                self.notes.append(
                    f"The inequality of {event.origin.cite()} holds from the start, so nothing happens there. "
                    "The event waits until it has been false and turns true."
                )

    def _crossing(self, event: StateEvent, trigger: _Trigger, curve: LevelCurve) -> tuple[float, float]:
        """The first shares by which an inequality is false, and at which it then turns true. Infinity means never."""
        shares, levels = curve.samples
        if np.isnan(levels).any():
            time = self._sizes[0]
            raise Breakdown(f"The inequality of {event.origin.cite()} has no value near t = {time:.4g}.", time)
        trigger.reach = max(trigger.reach, np.abs(levels[np.isfinite(levels)]).max(initial=0.0))
        is_false = levels <= -self._band(trigger, curve) if trigger.holds else np.ones(len(levels), bool)
        if not is_false.any():
            return math.inf, math.inf
        fall = int(is_false.argmax())
        is_true = levels[fall:] > curve.noise
        if not is_true.any():
            return shares[fall], math.inf
        below = np.flatnonzero(levels[fall : fall + is_true.argmax()] <= 0)
        rise = curve.root(*shares[fall + below[-1] :][:2]) if len(below) else 0.0
        if rise < SAME_INSTANT and not fall:
            rise = 0.0
        return shares[fall], 1.0 if rise > 1 - SAME_INSTANT else rise

    def _band(self, trigger: _Trigger, curve: LevelCurve) -> float:
        """How far a level must be from its threshold to have left it."""
        if math.isnan(trigger.approach):
            return curve.noise
        if math.isnan(trigger.blur):
            # A level that starts further off has been moved by an algebraic field, which has answered the event.
            offset = abs(curve.at(0.0))
            trigger.blur = 2 * offset if offset <= _BLUR * self._target * trigger.reach else 0.0
        return max(curve.noise, trigger.blur)

    def passed(self, share: float = 1.0) -> None:
        """Takes note of what the inequalities have done up to this share. Raises Breakdown if an event would recur.

        It would if it has stopped its own level, or turned it back too slightly to be seen, and the level then rises.
        """
        for number, (trigger, curve, (fall, _)) in enumerate(zip(self._triggers, self._curves, self._crossings)):
            if share and not math.isnan(trigger.approach):
                shares, levels = curve.samples
                band = self._band(trigger, curve)
                travel = _STOPPED * trigger.approach * self._step
                is_stopped = trigger.was_idle or curve.slope(0.0) <= travel
                if levels[shares <= min(share, fall)].max() > band:
                    if is_stopped and levels[0] <= band and self._would_act_again(self._events[number]):
                        _endless(self._events[number], self.times[number][-1], "at")
                    trigger.approach = math.nan
                elif is_stopped and travel * share > band:  # it rests there, so whatever moves it on is a new event
                    trigger.turn_false()
            if fall <= share:
                trigger.turn_false()

    def _would_act_again(self, event: StateEvent) -> bool:
        """Whether the event would change the state at the end of the step. One that shuts a valve would not."""
        system, end = self._end
        return not _is_same(_assigned(system, [event], end.states[:-1], end), end.states[:-1])

    def reset(
        self, system: Discretisation, start: list[Floats], before: Point, share: float, time: float
    ) -> list[Floats]:
        """The state and its lower derivatives after the events at this share of the step.

        `start` holds them as the march has reached it, and `before` is the same instant as a batch of one.
        """
        self.passed(share)
        due = self._due(share)
        after = _assigned(system, [self._events[number] for number in due], start, before)
        if not np.isfinite(after).all():
            raise Breakdown(f"At t = {time:.6g}, {self._events[due[0]].origin.cite()} gives no finite value.", time)
        for number in due:
            self._record(number, share, time, _is_same(after, start))
        changes = [new - old for new, old in zip(after, start)]
        states = [state + change for state, change in zip(before.states, [*changes, 0.0])]
        self._follow_jumps(self._inputs(system, Point(states, before.time)), share)
        self._count_round(self._events[due[0]], time)
        return after

    def _due(self, share: float) -> list[int]:
        """The numbers of the events that happen at this share.

        Of two that set the same quantity only the first does, and the other then reads the new state.
        """
        due = []
        taken: set[JetVariable] = set()
        for number, (trigger, curve, (_, rise)) in enumerate(zip(self._triggers, self._curves, self._crossings)):
            level = curve.at(share)
            nearness = _nearness(curve)
            slope = curve.slope(share) if abs(level) <= nearness else 0.0
            if level < -max(nearness, self._band(trigger, curve)) or _STOPPED * slope < -curve.noise:
                trigger.turn_false()
            targets = {jet for jet, _ in self._events[number].assignments}
            is_due = rise <= share + SAME_INSTANT or (not trigger.holds and _STOPPED * slope > curve.noise)
            if is_due and taken.isdisjoint(targets):
                due.append(number)
                taken |= targets
        return due

    def _record(self, number: int, share: float, time: float, is_idle: bool) -> None:
        """Notes that an event has happened. Raises Breakdown if its times are seen to converge."""
        trigger, curve = self._triggers[number], self._curves[number]
        slope = curve.slope(share)
        trigger.holds = True
        trigger.approach = slope / self._step if curve.at(share) <= _nearness(curve) else math.nan
        trigger.blur = math.nan
        trigger.was_idle = is_idle and bool(slope <= _STOPPED * np.ptp(curve.samples[1]))
        times = self.times[number]
        gap = time - times[-1] if times else math.inf
        if gap < trigger.gap and trigger.gap < math.inf:
            trigger.run += 1
            if trigger.run >= _LEAST_RUN and gap < _ACCUMULATED * trigger.first_gap:
                ratio = gap / trigger.gap
                _endless(self._events[number], time + gap * ratio / (1 - ratio), "toward")
        else:
            trigger.run = 0
            trigger.first_gap = gap
        times.append(time)
        trigger.gap = gap

    def _follow_jumps(self, inputs: Floats, share: float) -> None:
        """Notes which levels the events have moved, given their `inputs` afterwards."""
        for trigger, curve, kernel, rows in zip(self._triggers, self._curves, self._kernels, self._rows):
            level = np.ravel(kernel(*inputs[rows])[0])[0]
            if abs(level - curve.at(share)) > _nearness(curve):
                trigger.holds = bool(trigger.holds and level > curve.noise)
                trigger.approach = math.nan

    def _count_round(self, event: StateEvent, time: float) -> None:
        """Raises Breakdown if events keep setting each other off, while time stands still."""
        since, rounds = self._instant
        self._instant = (since, rounds + 1) if time - since < SAME_INSTANT * self._span else (time, 1)
        if self._instant[1] > _MOST_AT_ONCE + len(self._events):
            raise Breakdown(
                f"At t = {time:.6g} the events set each other off without end, {event.origin.cite()} among them. "
                "Put their thresholds apart, or write the switch into the equations with if(...).",
                time,
            )

    @property
    def longest_step(self) -> float:
        """The longest step that would show the next bounce of each level that has not yet left its threshold."""
        gaps = [trigger.gap for trigger in self._triggers if not math.isnan(trigger.approach) and trigger.gap]
        return _GAPS_IN_A_STEP * min(gaps, default=math.inf)


def _nearness(curve: LevelCurve) -> float:
    """How near to zero a level must be to lie at its threshold."""
    levels = curve.samples[1]
    return float(curve.noise + SAME_INSTANT * np.ptp(np.append(levels[np.isfinite(levels)], 0.0)))


def _assigned(
    system: Discretisation, events: Sequence[StateEvent], states: Sequence[Floats], before: Point
) -> list[Floats]:
    """Copies of a state and its lower derivatives, with the new values that these events compute from `before`."""
    after = [state.copy() for state in states]
    for jet, value in (pair for event in events for pair in event.assignments):
        if jet.order(TIME) < len(after):  # a higher one follows from the quantity that impulses leave continuous
            columns = system.columns[jet.field]
            new = system.state_of({jet.field: partial(_values, system, value, before)})
            after[jet.order(TIME)][..., columns] = new[0, columns]
    return after


def _is_same(first: Sequence[Floats], second: Sequence[Floats]) -> bool:
    """Whether two states, with their lower derivatives, differ only by rounding."""
    return bool(np.allclose(first, second, rtol=SAME_INSTANT, atol=_ROUNDING * np.abs(second).max()))


def _values(system: Discretisation, value: Expr, before: Point, points: Points) -> Floats:
    """An event's new value for a field, at these points."""
    return np.ravel(PointSampler(system, [value], points).values(before)[0])


def _endless(event: StateEvent, time: float, preposition: str) -> NoReturn:
    raise Breakdown(
        f"The event of {event.origin.cite()} repeats without end {preposition} t = {time:.6g}. {_ADVICE}", time
    )
