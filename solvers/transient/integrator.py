"""The method of lines with adaptive Radau IIA steps, on a mesh that is refined on the way.

The design follows RADAU5 (Hairer and Wanner, Solving Ordinary Differential Equations II, Springer, 2nd edition, 1996,
section IV.8), for implicit equations of any order in time. Steps end at the breaks of the data.

A break is a time at which the data jump or kink, and a stop is any time at which a step must end. A march is an
integration in time, or along the coordinate that plays its part. A pass is one solve of the whole problem at one
accuracy, and `level` holds its settings. Its `target` is the relative error that it aims at. `system` is the discrete
equations on one mesh. Of a step, `increments` are its stages less its start, as (stages, unknowns). `values` are the
states at its start and its stages, and `nodes` is a `Point` that holds those with their rates and times. A share is a
fraction of the step. A ramp is a steep linear stand-in for a jump that the solution sets off. A seed is a faint
disturbance that may grow, and the `safeguards` are precautions that an earlier march has shown to be needed.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.radau import Stages, radau
from pdsl.results.work import Work
from pdsl.solvers.discretisation.interface import Discretisation, Indicators, Unresolved, with_unresolved
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.transient.breakdown import BreakdownMonitor
from pdsl.solvers.transient.clock import Clock
from pdsl.solvers.transient.error_control import ErrorControl
from pdsl.solvers.transient.growth import GrowthMonitor
from pdsl.solvers.transient.history import History
from pdsl.solvers.transient.initial_mesh import initial_state, resolving_start
from pdsl.solvers.transient.long_records import LongRecord
from pdsl.solvers.transient.march_state import StepperState
from pdsl.solvers.transient.predictor import StagePredictor
from pdsl.solvers.transient.radau_step import RadauStepSolver
from pdsl.solvers.transient.retries import resolving_growth, with_ripples
from pdsl.solvers.transient.safeguards import Safeguards
from pdsl.solvers.transient.step_size import FAILED_ITERATION_CUT, UNRESOLVED_CUT, StepSizeController, toward_stop
from pdsl.solvers.transient.stops import breaks_and_stops

_FIRST_STEP = 0.1  # of the span. A bold first try also shows how large the fields will be.
_TOLERABLE = 4.0  # squared excess of a mesh's error, up to which it is refined after the step and not before
_GROWTH_LEEWAY = 1.2  # times the longest step that growing modes allow: a step that is taken need not be redone
_ITERATION_AIM = 0.5  # of the tolerance, for the iterations' errors of all steps together
_LEAST_ITERATION_SHARE = 0.003  # of that, for one step, since the errors of many short ones do not all add up
_ITERATED = 1e-12  # of a field's size: the least error that an iterative solver is asked for
_MOST_GAIN = 1e6  # that an iteration allows for. From a usual tolerance it then reaches the least error anyway.
_PATIENCE = 6  # steps held back by the iteration, before a sturdier linear solver takes over
_SOFT_START = 1.5  # a gradual onset lasts this power of the target, and errs by its own duration to the power 3/4
_INSTANT = 1e-8  # of the span: the drift in so short a step, and the rounding of a rate from it, are both that small


class RadauIntegrator:
    """One march. `previous` is the pass before, whose answer gives guesses for the steps."""

    def __init__(
        self, level: Level, system: Discretisation, previous: PassResult | None, safeguards: Safeguards
    ) -> None:
        """Sets up the step's parts, on a mesh that resolves the initial state or on that of a checkpoint.

        The `predictor` guesses a step's stages, the `stepper` solves for them, `control` measures their error, and
        the `controller` chooses the next length. `growth` follows the modes that grow on a mesh, and the `monitor`
        tells why a march cannot go on.
        """
        assert level.plan.march
        self.level = level
        self.march = level.plan.march
        self.span = self.march.end - self.march.start
        self.safeguards = safeguards
        self.method = radau(level.stages)
        self.history = History(self.march.start, self.method.nodes)
        self.predictor = StagePredictor(self.method, previous.fields if previous else None)
        self.controller = StepSizeController(self.method.stages, self.span, safeguards.gradual, system.has_costly_steps)
        self.growth = GrowthMonitor(level, safeguards) if level.plan.grid else None
        self.solver = system.linear_solver(level)
        self.held_back = 0  # attempts in a row that the iteration has limited
        self.step = _FIRST_STEP * self.span  # of the present attempt
        self.substep = np.inf  # the longest of its explicit substeps, if a subclass has filled it in by those
        if safeguards.sensitivity:  # so that no two passes take the same steps where the tolerance does not bind
            self.step *= 1 - np.log(level.target) % 1 / 2

        saved = level.memo.saved
        system = level.admit(system.restored(saved["mesh"]) if saved else resolving_growth(system, safeguards))
        if level.adaptive and not saved:
            system, start = resolving_start(level, system, is_first=previous is None)
        else:
            start = initial_state(system)
        self.system = system
        self.now = StepperState(Clock(self.march.start, self.march.end), start, self.step, self.step, self.step)
        self.stepper = RadauStepSolver(system, self.method, self.solver)
        self.control = ErrorControl(level, self.method, system, start[0], safeguards)
        self.monitor = BreakdownMonitor(level, self.control.sizes)
        if saved:
            self._restore(saved)

    def run(self, forced_stops: Sequence[float] | Floats) -> None:
        """Fills the history. Each interval between two breaks starts afresh, since the solution may jump there.

        Steps also end at the `forced_stops`, which are times that the caller asks for.
        """
        now = self.now
        direction = 1 if self.span > 0 else -1
        all_breaks, stops = breaks_and_stops(self.level.plan, forced_stops)
        record = LongRecord(self.level, np.array(all_breaks), np.array(stops))
        for since, until in pairwise(all_breaks):
            if (until - now.clock.time) * direction <= 0:  # it was done before the solve was saved
                continue
            if now.clock.until != until:
                now.clock = Clock(since, until, now.clock.time - since)
            if not now.clock.elapsed:
                if self._takes_a_block(record):
                    continue
                self._restart()
            while now.clock.remaining(until) * direction > 0:
                while now.clock.remaining(stops[0]) * direction <= 0:
                    stops.pop(0)
                now.next_step = self._attempt(now.next_step, stops[0])
                self._keep()

    def _takes_a_block(self, record: LongRecord) -> bool:
        """Goes through many intervals of a long record at once, if the first has shown that nothing grows."""
        if not (record.is_usable and len(self.history)):
            return False
        if self.safeguards.gradual or (self.growth and self.growth.gain > 1):
            return False
        now = self.now
        time = now.clock.time
        while block := record.block(self.system, self.control, time, now.start[0]):
            if not block.finer:
                break
            self._move_to(block.finer)
        else:
            return False
        for end, values in zip(block.edges[1:].tolist(), block.values):
            self.history.add(end, self.system, values)
        self.level.afford(self.system.size, len(self.history))
        now.start = [block.values[-1, -1]]
        now.clock = Clock(time, end, end - time)
        self._keep()
        return True

    def _restart(self) -> None:
        """Prepares for the first step after a break, or for the first of all."""
        self._make_consistent()
        self.now.last = None
        self.now.next_step = self.now.first_step * (2 if len(self.history) else 1)

    def _attempt(self, step: float, stop: float) -> float:
        """Tries one step, which it accepts if it can, and returns the size of the next attempt."""
        now = self.now
        step = self._begin(step, stop)
        stages = self._solve_stages(step)
        if stages is None:
            self._count_held_back(True)
            return step * FAILED_ITERATION_CUT
        self.predictor.attempted(now.clock, step, stages.increments)

        nodes = self.stepper.nodes(now.clock, now.start, stages.increments, step)
        if (retry := self._retry_at_a_switch(nodes)) is not None:
            return retry
        unresolved = self.stepper.unresolved(now.clock, nodes, step)
        if self.march.coordinate in unresolved:
            self.control.near_a_peak = not self.level.plan.grid
            return step * UNRESOLVED_CUT

        values = self.stepper.values(now, stages.increments)
        error = self._error(nodes, values, stages.increments)
        if not error <= 1:
            return self.controller.after_rejection(step, error, follows_a_break=now.last is None)
        finer, excess = self._finer_mesh(values, unresolved)
        if finer and excess > _TOLERABLE:
            self._move_to(finer)
            return step
        if (retry := self._retry_at_an_event(nodes, values)) is not None:
            return retry
        if not self._resolves_growth(nodes, values):
            return step

        change = self.controller.predicted_change(step, error, None if now.last is None else now.last_step)
        self._accept(stop, stages.increments, values)
        if finer:
            self._move_to(finer)
        if now.interrupted:
            step = now.interrupted
            now.interrupted = 0.0
            return step
        following = self.controller.next_step(step, change, stages)
        self._count_held_back(self.controller.is_held_back)
        cost = self.solver.steps_per_inverse if self.stepper.constant and not finer else 0.0
        return self.controller.worthwhile(step, following, now.clock.remaining(stop), cost)

    def _begin(self, step: float, stop: float) -> float:
        """Returns the length of the attempt, limited by growing modes and fitted to the stop.

        Raises Breakdown if the march cannot go on.
        """
        now = self.now
        if self.growth:
            step = min(step, np.copysign(self.growth.longest_step, step), key=abs)
        self.step = float(toward_stop(step, now.clock.remaining(stop), is_exact=bool(now.interrupted)))
        self.level.task.tick(f"{self.march.coordinate} = {now.clock.time:.4g}, {self.system.size:,} unknowns")
        self.monitor.check(self.system, now.clock, self.step, now.start[0], now.last, now.last_step)
        if self.safeguards.gradual:
            self._start_softly()
        return self.step

    def _start_softly(self) -> None:
        """Has the stepper bring in gradually the conditions that the state at the last break does not meet."""
        now = self.now
        if not now.clock.elapsed:
            now.at_break = now.start
        if not (now.clock.elapsed and self.stepper.soft_start):
            duration = self.level.target**_SOFT_START * (now.clock.until - now.clock.since)
            self.stepper.soften(now.clock, now.at_break, duration)

    def _allowed(self, increments: Floats | None = None) -> Floats:
        """The error to allow in each field during this attempt."""
        return self.control.in_a_step(self.system, self.now.start[0], self.step, increments)

    def _solve_stages(self, step: float) -> Stages | None:
        """The step's stages, or None if the iteration fails.

        Where errors grow, it iterates on to their stricter tolerance, as far as rounding lets it.
        """
        now = self.now
        aim = _ITERATION_AIM * max(step / self.span, _LEAST_ITERATION_SHARE)
        guess = self.predictor.guess(self.stepper, now, step, self._allowed, bool(self.held_back))
        stages = self.stepper.take(now.clock, now.start, step, guess, self._allowed, aim, now.near_a_pole)
        if stages is None or (self.stepper.constant and not self.level.plan.grid):
            return stages
        states = now.start[0] + stages.increments
        usual = self._allowed(stages.increments)
        strict = self.control.amplified(self.system, states, now.clock.time, step, usual)
        gain = self._unseen_gain()
        if gain > 1:
            strict = np.minimum(strict, usual / gain + _ITERATED * self.system.norms(states))
        if (strict >= usual).all():
            return stages
        polished = self.stepper.take(
            now.clock, now.start, step, stages.increments, lambda _: strict, 1.0, polishing=True
        )
        if polished:
            return replace(stages, increments=polished.increments)
        is_rounding = self.held_back >= _PATIENCE // 2  # since shorter steps have not helped
        return stages if gain == 1 or is_rounding else None

    def _unseen_gain(self) -> float:
        """The factor by which an error that an iterative linear solver neglects may grow later. It is 1 if none can.

        Such an error is lost among the larger corrections, so the iteration's tolerance is divided by this factor.
        """
        if not self.growth:
            return 1.0
        if self.system.has_nonlocal:
            return _MOST_GAIN
        return 1.0 if self.solver.is_exact else min(self.growth.gain, _MOST_GAIN)

    def _retry_at_a_switch(self, nodes: Point) -> float | None:
        """The step to try instead, if this one meets a pole, a ramp, a switch or a kink."""
        share = self.stepper.share(self.now, nodes, self.step, self.safeguards.kinks)
        return self.step * share if share < 1 else None

    def _retry_at_an_event(self, nodes: Point, values: Floats) -> float | None:
        """The step to try instead of an accurate one. Only an integrator that has events needs any."""
        return None

    def _error(self, nodes: Point, values: Floats, increments: Floats) -> float:
        """The step's error in time, which is one at the tolerance.

        `youth` is the fraction of the time between two breaks that has gone by. Early errors count for less.
        """
        system = self.system
        step = self.step
        youth = self.now.clock.youth(step)
        self.control.observe(system, values, increments, step)
        return max(
            self.control.step_error(system, values, step, youth, self._slope_before()),
            self.control.speed_error(system, self.now.start, increments, step, youth),
            self.control.amplified_error(system, nodes, values, self.now.clock.time, step),
        )

    def _slope_before(self) -> Floats | None:
        """The rate with which the last step ended, if the solution may make the equations jump.

        The error estimate compares this step's first rate with it, which shows a jump that lies before every stage.
        """
        now = self.now
        if now.last is None or not self.level.plan.has_state_jumps:
            return None
        return self.method.derivative[-1] @ (now.last[1:] - now.last[0]) / now.last_step

    def _finer_mesh(self, values: Floats, unresolved: Unresolved) -> tuple[Discretisation | None, float]:
        """The mesh that the step asks for, if another, and by what squared factor this one's error is too large.

        `unresolved` flags the cells in which a term peaks between nodes, which are refined whatever their error.
        """
        indicators: Indicators = {}
        if self.level.adaptive and self.level.plan.grid:
            indicators = self.system.indicators(values[[len(values) // 2, -1]], self._allowed_in_a_cell())
            if self.safeguards.gradual:
                indicators = with_ripples(indicators, self.system, values[-1:], self.control.sizes)
        indicators = with_unresolved(indicators, unresolved)
        if not indicators:
            return None, 0.0
        return self.system.refined(indicators), max(part.sum() for part in indicators.values())

    def _allowed_in_a_cell(self) -> Floats:
        """The error that the mesh may leave in each field during this attempt."""
        return self.control.in_a_cell(self.now.clock.youth(self.step))

    def _resolves_growth(self, nodes: Point, values: Floats) -> bool:
        """Whether the step was short and accurate enough for the modes that grow. If so, their growth is recorded."""
        if not self.growth:
            return True
        system = self.system
        step = self.step
        gain_before = self._unseen_gain()
        self.growth.examine(system, nodes, step, self.stepper.constant, self._allowed(), self.substep)
        if not self._is_short_enough(gain_before):
            return False
        self.growth.accept(system, self.now.clock.time + step, step, values, self.control.scales)
        self.monitor.check_growth(system, self.now.clock.time + step, step, values, self.stepper.reactions)
        return True

    def _is_short_enough(self, gain_before: float) -> bool:
        """Whether the step stands, now that its growth is known. Its iteration allowed for `gain_before`."""
        assert self.growth
        is_too_long = abs(self.step) > _GROWTH_LEEWAY * self.growth.longest_step
        return not (is_too_long or (gain_before == 1 and self._unseen_gain() > 1))

    def _count_held_back(self, is_held_back: bool) -> None:
        """Counts the attempts in a row that the iteration has limited, and then asks for a better linear solver."""
        self.held_back = self.held_back + 1 if is_held_back else 0
        if self.held_back >= _PATIENCE and self.solver.escalate():
            self.held_back = 0

    def _accept(self, stop: float, increments: Floats, values: Floats) -> None:
        """Advances the state and the clock to the end of the step, and adds the step to the history."""
        now = self.now
        step = self.step
        now.start = [state[-1] for state in self.method.states(now.start, increments, step)[:-1]]
        if now.last is None:
            now.first_step = step
        reached = step == now.clock.remaining(stop)
        now.clock = now.clock.after(step, stop)
        now.last = values
        now.last_step = step
        self.history.add(stop if reached else now.clock.time, self.system, values)
        self.level.afford(self.system.size, len(self.history))

    def _move_to(self, system: Discretisation) -> None:
        """Goes on with another mesh, on which the initial state is evaluated afresh and a later one interpolated."""
        now = self.now
        old = self.system
        self.level.admit(system, len(self.history))
        self.predictor.move(system, old, now.clock)
        if len(self.history) or now.clock.elapsed:
            now.move(system, old)
            self.history.move(system, old)
        else:
            now.start = initial_state(system)
        self.system = system
        self.stepper = RadauStepSolver(system, self.method, self.solver, self.stepper.delays)
        self._make_consistent()

    def _make_consistent(self) -> None:
        """Else a state from another mesh, or from before a break, gives a pressure that grows as the step shrinks."""
        now = self.now
        if self.system.has_pressure and len(now.start) == 1:
            instant = _INSTANT * self.span
            with suppress(np.linalg.LinAlgError):
                now.start = [self.stepper.consistent(now.clock, now.start, instant, self._allowed())]

    def _keep(self) -> None:
        """Offers the march so far to a checkpoint. What is costly to gather waits until one is written."""
        state = self._saved()
        system = self.system
        history = self.history.snapshot()
        safeguards = self.growth.safeguards if self.growth else self.safeguards
        self.level.memo.keep(
            lambda: {**state, "mesh": system.saved(), "history": history(), "safeguards": safeguards.saved()}
        )

    def _saved(self) -> dict[str, Any]:
        """The cheap parts of a checkpoint. The key `instability` holds the growth monitor's state."""
        growth = {"instability": self.growth.saved() if self.growth else {}}
        return self.now.saved() | self.control.saved() | self.monitor.saved() | growth

    def _restore(self, saved: Work) -> None:
        """Takes up a saved march."""
        self.now.restore(saved, self.march.end)
        self.control.restore(saved)
        self.history.restore(saved["history"], self.system)
        self.monitor.restore(saved, self.now.clock.time)
        if self.growth:
            self.growth.restore(saved.get("instability", {}))
