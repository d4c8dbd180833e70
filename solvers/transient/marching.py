"""Problems that are stepped in time, with steps and a mesh that adapt on the way."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.radau import Stages, radau
from pdsl.results.work import Work
from pdsl.solvers.base import Stalled
from pdsl.solvers.discretisation.interface import Discretisation, Indicators, Unresolved, with_unresolved
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.memo import Memo
from pdsl.solvers.transient.breakdown import Breakdown, BreakdownMonitor
from pdsl.solvers.transient.clock import Clock, in_pairs, with_stops
from pdsl.solvers.transient.error_control import ErrorControl
from pdsl.solvers.transient.growth import GrowthMonitor
from pdsl.solvers.transient.history import History
from pdsl.solvers.transient.predictor import StagePredictor
from pdsl.solvers.transient.radau_step import RadauStepper
from pdsl.solvers.transient.retries import Retries, resolving_growth, with_ripples
from pdsl.solvers.transient.safeguards import AmplifiedRounding, MarchResult, RepeatMarch, Safeguards
from pdsl.solvers.transient.saving import restored_safeguards, saved_safeguards
from pdsl.solvers.transient.sensitivity import analyse

_FIRST_STEP = 0.1  # of the span. A bold first try also shows how large the fields will be.
_MOST_GROWTH = 4.0
_WARY_GROWTH = 1.4  # after a breakdown in a young layer, where the iteration fails long before the error is too large
_MINUTE = 1e-10  # of the span: the error of a shorter step may be rounding, which must not hold it at its length
_TOLERABLE = 4.0  # squared excess of a mesh's error, up to which it is refined after the step and not before
_TELLING = 1e-3  # a step's error, below which it says little about the next
_PATIENCE = 6  # steps held back by the iteration, before a sturdier one takes over
_REPEATS = 30  # of one pass. Each follows what grows a little further, and few problems need more than two.
_AMPLIFIED = 200.0  # times the target: what a step's error may grow to. For a second pass that is tol.
_ROUNDING_SLACK = 2.0  # a step's estimate and the analysis of it differ a little
_ROUGHLY_RIGHT = 0.01  # which is enough for a first pass, since the second takes its sensitivity from it
_SEEDS = 1e-6  # of the usual tolerance: how finely data are resolved where no analysis tells what grows
_ITERATED = 1e-12  # of a field's size: the least error that an iterative solver is asked for
_MANY_STOPS = 100  # as a moving source makes: then they, and not the error, would set the cost
_ONSET = 1.5  # a gradual onset lasts this power of the target, and errs by its own duration to the power 3/4
_KINK_GAIN = 100.0  # of an error, beyond which steps end at kinks
_KINK_ROUNDING = 100.0  # times the shortest step: a kink that is nearer is as good as reached
_STATE = ("start", "last", "last_step", "first_step", "next_step")


def solve_marching(
    level: Level, system: Discretisation, previous: PassResult | None, stops: Sequence[float] | Floats = ()
) -> MarchResult:
    """Steps end at the `stops`, as well as at the statement's breaks and features."""
    safeguards = previous.safeguards if isinstance(previous, MarchResult) else Safeguards()
    if "safeguards" in level.memo.saved:
        safeguards = restored_safeguards(level.memo.saved["safeguards"])
    retries = Retries(level)
    for _ in range(_REPEATS):
        march = _March(level, system, previous, safeguards)
        try:
            return march.run(stops)
        except RepeatMarch as repeat:
            system, safeguards = repeat.system, repeat.safeguards
        except Breakdown as breakdown:
            if not (march.instability and (more := retries.after(breakdown, march.instability, march.clock))):
                raise
            safeguards = more
        level = replace(level, memo=Memo(None, level.memo.keep))
    raise Stalled(
        "Its equations amplify small errors so strongly that each march takes another course. End the domain earlier."
    )


class _March:
    system: Discretisation
    start: list[Floats]  # the state at the clock's time, and its lower derivatives

    def __init__(
        self, level: Level, system: Discretisation, previous: PassResult | None, safeguards: Safeguards
    ) -> None:
        assert level.plan.march
        self.level, self.march, self.method = level, level.plan.march, radau(level.stages)
        self.solver, self.history = system.linear_solver(level), History(self.march.start, self.method.nodes)
        self.clock, self.span = Clock(self.march.start, self.march.end), self.march.end - self.march.start
        self.last: Floats | None = None  # the last step's values, unless a break lies between
        self.first_step = _FIRST_STEP * self.span
        if safeguards.sensitivity:  # so that no two passes take the same steps where the tolerance does not bind
            self.first_step *= 1 - np.log(level.target) % 1 / 2
        self.step = self.last_step = self.next_step = self.first_step
        self.starved, self.last_error = 0, 0.0
        self.guide, self.is_first = StagePredictor(self.method, previous.fields if previous else None), previous is None
        self.near_a_pole = False
        self.interrupted = 0.0  # the step that a kink cut short, to go on with beyond it
        self.safeguards = safeguards
        self.instability = GrowthMonitor(level, safeguards) if level.plan.grid else None
        self.at_break: list[Floats] = []  # the state at the last break, if conditions come in gradually
        saved = level.memo.saved
        self._use(system.restored(saved["mesh"]) if saved else resolving_growth(system, safeguards))
        if level.adaptive and not saved:
            self._resolve_start()
        self.accuracy = ErrorControl(level, self.method, self.system, self.start[0], safeguards)
        self.watch = BreakdownMonitor(level, self.accuracy.sizes)
        if saved:
            self._restore(saved)

    @property
    def time(self) -> float:
        return self.clock.time

    def _keep(self) -> None:
        state, mesh, history = {key: getattr(self, key) for key in _STATE}, self.system, self.history.snapshot()
        state |= {**self.accuracy.saved(), "sizes": self.watch.sizes, "finest": dict(self.watch.finest)}
        state |= {"time": self.time, "clock": (self.clock.since, self.clock.until, self.clock.elapsed)}
        state |= {"near_a_pole": self.near_a_pole, "at_break": self.at_break, "interrupted": self.interrupted}
        state["instability"] = self.instability.saved() if self.instability else {}
        safeguards = self.instability.safeguards if self.instability else self.safeguards

        def snapshot() -> Work:
            return {**state, "mesh": mesh.saved(), "history": history(), "safeguards": saved_safeguards(safeguards)}

        self.level.memo.keep(snapshot)

    def _restore(self, saved: Work) -> None:
        for key in _STATE:
            setattr(self, key, saved[key])
        self.clock = Clock(*saved.get("clock", (saved["time"], self.march.end)))
        self.near_a_pole = saved.get("near_a_pole", False)
        self.at_break, self.interrupted = saved.get("at_break", []), saved.get("interrupted", 0.0)
        self.accuracy.restore(saved)
        self.history.restore(saved["history"], self.system)
        self.watch.sizes, self.watch.finest, self.watch.mark = saved["sizes"], dict(saved["finest"]), self.time
        if self.instability:
            self.instability.restore(saved.get("instability", {}))

    def _use(self, system: Discretisation) -> None:
        """Moves to another mesh, on which the initial state is evaluated afresh and a later one interpolated."""
        self.level.admit(system, len(self.history))
        if hasattr(self, "system"):
            self.guide.move(system, self.system, self.clock)
        if len(self.history) or self.clock.elapsed:
            self.start = list(system.transfer(np.array(self.start), self.system))
            self.last = None if self.last is None else system.transfer(self.last, self.system)
            self.at_break = [system.transfer(state[None], self.system)[0] for state in self.at_break]
            self.history.move(system, self.system)
        else:
            self.start = [state[0] for state in system.initial(np.array([self.time]))]
            BreakdownMonitor.check_start(system, self.start)
        self.system, self.stepper = system, RadauStepper(system, self.method, self.solver)

    def _resolve_start(self) -> None:
        plan = self.level.plan
        point = Point(
            [value[None] for value in (*self.start, self.start[0] * 0)], np.array([self.time + self.span / 2])
        )
        if self.is_first and plan.grid and (mesh := self.system.graded_for_layers(point)):
            self._use(mesh)
        slack = self.level.target**-0.8 if plan.has_jumps_in_cells else 1.0  # no grid resolves such data
        if (
            self.system.has_nonlocal and len(plan.grid) == 1 and not plan.has_jumps_in_cells
        ):  # dispersion leaves integrals out
            slack = max(_SEEDS, 1e-12 / self.level.target) if self.level.target > 1e-12 else 1.0
        while True:  # until the cells are too narrow to cut, or too many to afford
            self.level.task.tick(f"resolving the initial state with {self.system.size:,} unknowns")
            state = self.start[0][None]
            means = self.system.means(state)
            deviations = self.system.deviations(state)
            allowed = self.level.allowed(slack * deviations, np.abs(means))
            now = Point([value[None] for value in self.start], np.array([self.time]))
            unresolved = self.system.unresolved_at_start(now)
            errors = with_unresolved(self.system.indicators(state, allowed), unresolved)
            if not (mesh := self.system.refined(errors)):
                return
            self._use(mesh)

    def run(self, forced: Sequence[float] | Floats) -> MarchResult:
        name, statement = self.march.coordinate, self.level.plan.statement
        order = 1 if self.span > 0 else -1
        edges = feature_edges(statement)[name]
        if self.level.plan.grid and len(edges) > _MANY_STOPS:
            edges = np.union1d(in_pairs(edges), breaks(statement)[name])
        stops = with_stops(edges, forced)[::order].tolist()
        restarts = [self.march.start, *breaks(statement)[name][::order], self.march.end]
        for since, until in pairwise(restarts):
            if (until - self.time) * order <= 0:
                continue
            if (self.clock.since, self.clock.until) != (since, until):
                self.clock = Clock(since, until, self.time - since)
            if not self.clock.elapsed:
                self.last, self.next_step = None, self.first_step * (2 if len(self.history) else 1)
            while self.clock.remaining(until) * order > 0:
                while self.clock.remaining(stops[0]) * order <= 0:
                    stops.pop(0)
                self.next_step = self._try(self.next_step, stops[0])
                self._keep()
        self.level.memo.keep(dict)  # lets go of the steps, which are about to be gathered
        details = {"unknowns": self.system.size, "steps": len(self.history), "stages": self.method.stages}
        first_norms = self.history.first_norms()
        with_states = self.level.keeps_states or not self.level.plan.grid
        outcome = MarchResult(**vars(self.history.result(self.system, details, with_states)))
        if self.instability:
            return replace(
                outcome,
                safeguards=self.instability.safeguards,
                rounding=self.instability.rounding(outcome, first_norms),
            )
        return self._with_sensitivity(outcome)

    def _with_sensitivity(self, outcome: MarchResult) -> MarchResult:
        """Raises RepeatMarch unless the steps were short enough for the errors that the pass itself shows to grow."""
        harmless = max(_AMPLIFIED * self.level.target, _ROUGHLY_RIGHT * self.is_first)
        found = analyse(self.level, self.system, outcome, harmless)
        kinked = bool(self.stepper.excursions) and not self.level.plan.ramps
        gain = (found.sensitivity.gains[:, 0] * self.accuracy.sizes).max()
        safeguards = Safeguards(found.sensitivity, kinks=self.safeguards.kinks or bool(kinked and gain > _KINK_GAIN))
        rounding = AmplifiedRounding(found.rounding, found.rounded_at, found.rounded_in)
        if found.truncation > _ROUNDING_SLACK or safeguards.kinks != self.safeguards.kinks:
            earlier = self.safeguards.sensitivity
            joined = found.sensitivity.joined(earlier) if earlier else found.sensitivity
            raise RepeatMarch(outcome.system, replace(safeguards, sensitivity=joined))
        return replace(outcome, safeguards=safeguards, rounding=rounding)

    def _try(self, step: float, stop: float) -> float:
        """Attempts one step, and returns the size of the next attempt."""
        if self.instability:
            step = min(step, np.copysign(self.instability.longest_step, step), key=abs)
        remaining = self.clock.remaining(stop)
        if abs(step) * (1 if self.interrupted else 1.7) > abs(remaining):  # leave no sliver
            step = remaining if abs(step) * 1.1 >= abs(remaining) else remaining / 2
        self.level.task.tick(f"{self.march.coordinate} = {self.time:.4g}, {self.system.size:,} unknowns")
        self.watch.check(self.system, self.clock, step, self.start[0], self.last, self.last_step)
        self.step = step = float(step)
        if self.safeguards.gradual:
            self._soften()
        stages = self._take(step)
        if stages is None:
            self._count_starved(True)
            return step / 3
        self.guide.attempted(self.clock, step, stages.increments)
        nodes = self.stepper.nodes(self.clock, self.start, stages.increments, step)
        if (share := self._share(nodes, step)) < 1:
            return step * share
        if (share := self._until_a_kink(nodes, step)) < 1:
            self.interrupted = self.interrupted or step
            return step * share
        unresolved = self.stepper.unresolved(self.clock, nodes, step)
        if self.march.coordinate in unresolved:
            self.accuracy.near_a_peak = not self.level.plan.grid
            return 0.4 * step
        values = self.start[0] + np.vstack([np.zeros(self.system.size), stages.increments])
        if self.last is None:
            # Constraints may jump at a break, so what has no rate of its own is taken from just after it.
            values[0] += (self.method.back_to_start @ stages.increments) * ~self.system.has_rate
        youth = self.clock.youth(step)
        error = self._error(nodes, values, stages.increments, youth)
        change = min(_MOST_GROWTH, 0.8 * max(error, 1e-30) ** (-1 / self.method.stages))
        if not error <= 1:
            return step * (max(change, 0.2) if self.last is not None else max(0.7 * error**-0.5, 0.03))
        mesh, excess = self._finer_mesh(values, youth, unresolved)
        if mesh and excess > _TOLERABLE:
            self._use(mesh)
            return step
        if self.instability:
            gain = self._unseen_gain()
            self.instability.examine(self.system, nodes, step, self.stepper.constant, self._allowed())
            if abs(step) > 1.2 * self.instability.longest_step or (gain == 1 and self._unseen_gain() > 1):
                return step
            self.instability.accept(self.system, self.time + step, step, values, self.accuracy.scales)
            self.watch.check_growth(self.system, self.time + step, step, values, self.stepper.reactions)
        if self.last is not None and min(error, self.last_error) > _TELLING:
            # Where the steps have been shrinking, as before a front forms, they will go on to (Gustafsson).
            change *= np.clip(step / self.last_step * (self.last_error / error) ** (1 / self.method.stages), 0.6, 1)
        self.last_error = error
        self._accept(step, stop, stages.increments, values)
        if mesh:
            self._use(mesh)
        if interrupted := self.interrupted:
            self.interrupted = 0.0
            return interrupted
        limit = 0.3 / stages.rate if stages.slow and stages.rate else np.inf
        self._count_starved(limit < 1.5 and change > 2)
        change = min(change, max(limit, 0.7), _WARY_GROWTH if self.safeguards.gradual else np.inf)
        return step if 0.85 < change < 1.3 and abs(step / self.span) > _MINUTE else step * change

    def _soften(self) -> None:
        if not self.clock.elapsed:
            self.at_break = self.start
        if not (self.clock.elapsed and self.stepper.onset):
            duration = self.level.target**_ONSET * (self.clock.until - self.clock.since)
            self.stepper.soften(self.clock, self.at_break, duration)

    def _allowed(self, increments: Floats | None = None) -> Floats:
        return self.accuracy.in_a_step(self.system, self.start[0], self.step, increments)

    def _take(self, step: float) -> Stages | None:
        """Where errors grow, the iteration then goes on to their tolerance, unless rounding keeps it from there."""
        aim = 0.5 * max(step / self.span, 0.003)
        stages = self.stepper.take(
            self.clock, self.start, step, self._guess(step), self._allowed, aim, self.near_a_pole
        )
        if stages is None or (self.stepper.constant and not self.level.plan.grid):
            return stages
        usual = self._allowed(stages.increments)
        strict = self.accuracy.amplified(self.system, self.start[0] + stages.increments, self.time, step, usual)
        if iterated := (gain := self._unseen_gain()) > 1:
            floor = _ITERATED * self.system.norms(self.start[0] + stages.increments)
            strict = np.minimum(strict, usual / gain + floor)
        if (strict >= usual).all():
            return stages
        polished = self.stepper.take(self.clock, self.start, step, stages.increments, lambda _: strict, 1.0, False)
        if polished:
            return replace(stages, increments=polished.increments)
        return None if iterated and not self._is_rounding() else stages

    def _is_rounding(self) -> bool:
        """Whether shorter steps have not helped an iteration, so that what is left must be rounding."""
        return self.starved >= _PATIENCE // 2

    def _unseen_gain(self) -> float:
        """What a seed may grow by that an iterative solver neglects, since it is lost among the larger corrections."""
        if not self.instability or (self.solver.is_exact and not self.system.has_nonlocal):
            return 1.0
        return 1 / _SEEDS if self.system.has_nonlocal else min(self.instability.gain, 1 / _SEEDS)

    def _share(self, nodes: Point, step: float) -> float:
        """How much of a step may be taken."""
        if (pole := self.stepper.pole(nodes)) < 1:
            self.near_a_pole = True
            return float(np.clip(0.9 * pole, 0.01, 0.9))
        return self.stepper.share(nodes, step, first=self.last is None)

    def _until_a_kink(self, nodes: Point, step: float) -> float:
        """A step across a kink loses its high order, which a solution that amplifies errors cannot afford."""
        excursions = self.stepper.excursions
        share = excursions.until_a_kink(nodes) if self.safeguards.kinks else 1.0
        if share == 1 and not self.level.plan.ramps:  # the stepper itself finds the ends of a ramp
            share = excursions.until_an_unseen_kink(nodes)
        return share if abs(step) * share > _KINK_ROUNDING * self.clock.shortest_step else 1.0

    def _error(self, nodes: Point, values: Floats, increments: Floats, youth: float) -> float:
        """One at the tolerance."""
        system, step = self.system, self.step
        self.accuracy.observe(system, values, increments, step)
        error = max(
            self.accuracy.step_error(system, values, step, youth, self._slope_before()),
            self.accuracy.speed_error(system, self.start, increments, step, youth),
        )
        return max(error, self.accuracy.amplified_error(system, nodes, values, self.time, step))

    def _slope_before(self) -> Floats | None:
        if self.last is None or not self.level.plan.has_state_jumps:
            return None
        return self.method.derivative[-1] @ (self.last[1:] - self.last[0]) / self.last_step

    def _finer_mesh(self, values: Floats, youth: float, unresolved: Unresolved) -> tuple[Discretisation | None, float]:
        errors: Indicators = {}
        if self.level.adaptive and self.level.plan.grid:
            allowed = self.accuracy.in_a_cell(1.0 if self.safeguards.gradual else youth)
            errors = self.system.indicators(values[[len(values) // 2, -1]], allowed)
            if self.safeguards.gradual:
                errors = with_ripples(errors, self.system, values[-1:], self.accuracy.sizes)
        if not (errors := with_unresolved(errors, unresolved)):
            return None, 0.0
        return self.system.refined(errors), max(part.sum() for part in errors.values())

    def _guess(self, step: float) -> Floats:
        events, now = self.stepper.events, Point([state[None] for state in self.start], np.array([self.time]))
        if events and events.on_a_ramp(now):  # a bolder guess would fall off it
            speeds = self.start[:2][-1] * self.system.spread(self.accuracy.inertial * 1.0)
            return np.outer(step * self.method.fractions, speeds)
        still = np.zeros((self.method.stages, self.system.size))
        if self.near_a_pole and not self.level.plan.grid:  # or lie beyond it
            return still
        if not events and (guided := self.guide.increments(self.system, self.clock, step, self.start[0])) is not None:
            return guided
        if self.last is not None:
            weights = np.sqrt(self.system.shares) / self.system.spread(self._allowed())
            return self.method.extrapolate(self.last, step / self.last_step, weights)
        if self.system.linear or not (self.starved or 0 in self.march.orders.values()):
            return still
        return still + self.stepper.settle(self.clock, self.start, 1e-3 * step, self._allowed)

    def _count_starved(self, starved: bool) -> None:
        self.starved = self.starved + 1 if starved else 0
        if self.starved >= _PATIENCE and self.solver.escalate():
            self.starved = 0

    def _accept(self, step: float, stop: float, increments: Floats, values: Floats) -> None:
        self.start = [state[-1] for state in self.method.states(self.start, increments, step)[:-1]]
        if self.last is None:
            self.first_step = step
        reached = step == self.clock.remaining(stop)
        self.clock, self.last, self.last_step = self.clock.after(step, stop), values, step
        self.history.add(stop if reached else self.time, self.system, values)
        self.level.afford(self.system.size, len(self.history))
