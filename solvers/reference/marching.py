"""Problems that are stepped in time, with steps and a mesh that adapt on the way."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from pdsl.compiler.breaks import breaks
from pdsl.compiler.features import feature_edges
from pdsl.compiler.grid.blocks import Point
from pdsl.compiler.grid.jacobian import Jacobian
from pdsl.compiler.grid.lookout import Missed, missed_peaks
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.system import System
from pdsl.fields.base import Floats
from pdsl.numerics.radau import radau
from pdsl.results.work import Work
from pdsl.solvers.reference.accuracy import Accuracy
from pdsl.solvers.reference.breakdown import Watch
from pdsl.solvers.reference.guide import Guide
from pdsl.solvers.reference.history import History
from pdsl.solvers.reference.inversion import Inversion
from pdsl.solvers.reference.level import Level, Outcome
from pdsl.solvers.reference.meshing import (
    Errors,
    cell_errors,
    graded_for_layers,
    refined,
    with_missed_peaks,
    with_stops,
)
from pdsl.solvers.reference.saving import restored_mesh, saved_mesh
from pdsl.solvers.reference.stepping import Stepper

_FIRST_STEP = 0.1  # of the span. A bold first try also shows how large the fields will be.
_MOST_GROWTH = 4.0
_TOLERABLE = 4.0  # squared excess of a mesh's error, up to which it is refined after the step and not before
_TELLING = 1e-3  # a step's error, below which it says little about the next
_PATIENCE = 6  # steps held back by the iteration, before a sturdier one takes over
_STATE = ("time", "start", "last", "last_step", "first_step", "next_step")


def solve_marching(level: Level, mesh: Mesh, previous: Outcome | None, stops: Sequence[float] | Floats = ()) -> Outcome:
    """Steps end at the `stops`, as well as at the statement's breaks and features."""
    return _March(level, mesh, previous).run(stops)


class _March:
    system: System
    start: list[Floats]  # the state at `time`, and its lower derivatives

    def __init__(self, level: Level, mesh: Mesh, previous: Outcome | None) -> None:
        assert level.plan.march
        self.level, self.march, self.method = level, level.plan.march, radau(level.stages)
        self.inversion, self.history = Inversion(level), History(self.march.start, self.method.nodes)
        self.time, self.span = self.march.start, self.march.end - self.march.start
        self.last: Floats | None = None  # the last step's values, unless a break lies between
        self.last_step = self.first_step = _FIRST_STEP * self.span
        self.starved, self.step = 0, self.first_step
        self.guide, self.last_error = Guide(self.method, previous.fields if previous else None), 0.0
        self.next_step, saved = self.first_step, level.memo.saved
        self._use(restored_mesh(saved["mesh"]) if saved else mesh)
        if level.adaptive and not saved:
            self._resolve_start(grade=previous is None)
        self.accuracy = Accuracy(level, self.method, self.system, self.start[0])
        self.watch = Watch(level, self.accuracy.sizes)
        if saved:
            for key in _STATE:
                setattr(self, key, saved[key])
            self.accuracy.restore(saved)
            self.history.restore(saved["history"])
            self.watch.sizes, self.watch.finest, self.watch.mark = saved["sizes"], dict(saved["finest"]), self.time

    def _keep(self) -> None:
        state, mesh, history = {key: getattr(self, key) for key in _STATE}, self.system.mesh, self.history.snapshot()
        state |= {**self.accuracy.saved(), "sizes": self.watch.sizes, "finest": dict(self.watch.finest)}

        def snapshot() -> Work:
            return {**state, "mesh": saved_mesh(mesh), "history": history()}

        self.level.memo.keep(snapshot)

    def _use(self, mesh: Mesh) -> None:
        """Moves to another mesh, on which the initial state is evaluated afresh and a later one interpolated."""
        system = self.level.system(mesh, len(self.history))
        if hasattr(self, "system"):
            self.guide.move(system, self.system, self.time)
        if len(self.history):
            self.start = list(system.transfer(np.array(self.start), self.system))
            self.last = None if self.last is None else system.transfer(self.last, self.system)
        else:
            self.start = [state[0] for state in system.initial(np.array([self.time]))]
            Watch.check_start(system, self.start)
        self.system, self.stepper = system, Stepper(system, self.method, self.inversion)

    def _resolve_start(self, grade: bool) -> None:
        point = Point(
            [value[None] for value in (*self.start, self.start[0] * 0)], np.array([self.time + self.span / 2])
        )
        if grade and self.level.plan.grid and (mesh := graded_for_layers(Jacobian(self.system, point))):
            self._use(mesh)
        for _ in range(40):
            state = self.start[0][None]
            means = self.system.means(state)
            allowed = self.level.allowed(self.system.norms(state - self.system.spread(means)), np.abs(means))
            allowed = allowed / self.level.target**0.8 if self.level.plan.blurred else allowed  # no grid resolves it
            now = Point([value[None] for value in self.start], np.array([self.time]))
            missed = missed_peaks(self.system.initial_suspects, now)
            errors = with_missed_peaks(cell_errors(self.system, state, allowed), missed)
            if not (mesh := refined(self.level.plan, self.system.mesh, errors)):
                return
            self._use(mesh)

    def _allowed(self, increments: Floats | None = None) -> Floats:
        return self.accuracy.in_a_step(self.system, self.start[0], self.step, increments)

    def run(self, forced: Sequence[float] | Floats) -> Outcome:
        name, statement = self.march.coordinate, self.level.plan.statement
        order = 1 if self.span > 0 else -1
        stops = with_stops(feature_edges(statement)[name], forced)[::order].tolist()
        restarts = [self.march.start, *breaks(statement)[name][::order], self.march.end]
        for since, until in pairwise(restarts):
            if self.time == since:
                self.last, self.next_step = None, self.first_step * (2 if len(self.history) else 1)
            while (until - self.time) * order > 0:
                while (stops[0] - self.time) * order <= 0:
                    stops.pop(0)
                self.next_step = self._try(self.next_step, stops[0], since, until)
                self._keep()
        self.level.memo.keep(dict)  # lets go of the steps, which are about to be gathered
        details = {"unknowns": self.system.size, "steps": len(self.history), "stages": self.method.stages}
        return Outcome(self.history.fields(self.system), replace(self.system.mesh), details)

    def _try(self, step: float, stop: float, since: float, until: float) -> float:
        """Attempts one step, and returns the size of the next attempt."""
        remaining = stop - self.time
        if abs(step) * 1.7 > abs(remaining):  # leave no sliver
            step = remaining if abs(step) * 1.1 >= abs(remaining) else remaining / 2
        self.level.task.tick(f"{self.march.coordinate} = {self.time:.4g}, {self.system.size:,} unknowns")
        self.watch.check(self.system, self.time, step, self.start[0], self.last, self.last_step)
        self.step, aim = step, 0.5 * max(step / self.span, 0.003)
        stages = self.stepper.take(self.time, self.start, step, self._guess(step), self._allowed, aim)
        if stages is None:
            self._count_starved(True)
            return step / 3
        self.guide.attempted(self.time, step, stages.increments)
        if (share := self.stepper.share(self.time, self.start, stages.increments, step, self.last is None)) < 1:
            return step * share
        missed = self.stepper.missed(self.time, self.start, stages.increments, step)
        if self.march.coordinate in missed:
            return 0.4 * step
        values = self.start[0] + np.vstack([np.zeros(self.system.size), stages.increments])
        if self.last is None:
            # Constraints may jump at a break, so what has no rate of its own is taken from just after it.
            values[0] += (self.method.back_to_start @ stages.increments) * ~self.system.has_rate
        self.accuracy.observe(self.system, values, stages.increments, step)
        youth = (self.time + step - since) / (until - since)
        error = max(
            self.accuracy.step_error(self.system, values, step, youth, self._slope_before()),
            self.accuracy.speed_error(self.system, self.start, stages.increments, step, youth),
        )
        change = min(_MOST_GROWTH, 0.8 * max(error, 1e-30) ** (-1 / self.method.stages))
        if not error <= 1:
            return step * (max(change, 0.2) if self.last is not None else max(0.7 * error**-0.5, 0.03))
        mesh, excess = self._finer_mesh(values, youth, missed)
        if mesh and excess > _TOLERABLE:
            self._use(mesh)
            return step
        if self.last is not None and min(error, self.last_error) > _TELLING:
            # Where the steps have been shrinking, as before a front forms, they will go on to (Gustafsson).
            change *= np.clip(step / self.last_step * (self.last_error / error) ** (1 / self.method.stages), 0.6, 1)
        self.last_error = error
        self.watch.check_growth(self.system, self.time + step, step, values, self.stepper.reactions)
        self._accept(stop if step == remaining else self.time + step, step, stages.increments, values)
        if mesh:
            self._use(mesh)
        limit = 0.3 / stages.rate if stages.slow and stages.rate else np.inf
        self._count_starved(limit < 1.5 and change > 2)
        change = min(change, max(limit, 0.7))
        return step if 0.85 < change < 1.3 else step * change

    def _slope_before(self) -> Floats | None:
        if self.last is None or not self.level.plan.sudden:
            return None
        return self.method.derivative[-1] @ (self.last[1:] - self.last[0]) / self.last_step

    def _finer_mesh(self, values: Floats, youth: float, missed: Missed) -> tuple[Mesh | None, float]:
        errors: Errors = {}
        if self.level.adaptive and self.level.plan.grid:
            errors = cell_errors(self.system, values[[len(values) // 2, -1]], self.accuracy.in_a_cell(youth))
        if not (errors := with_missed_peaks(errors, missed)):
            return None, 0.0
        return refined(self.level.plan, self.system.mesh, errors), max(part.sum() for part in errors.values())

    def _guess(self, step: float) -> Floats:
        events, now = self.stepper.events, Point([state[None] for state in self.start], np.array([self.time]))
        if events and events.on_a_ramp(now):  # a bolder guess would fall off it
            speeds = self.start[:2][-1] * self.system.spread(self.accuracy.inertial * 1.0)
            return np.outer(step * self.method.fractions, speeds)
        if not events and (guided := self.guide.increments(self.system, self.time, step, self.start[0])) is not None:
            return guided
        if self.last is not None:
            weights = np.sqrt(self.system.shares) / self.system.spread(self._allowed())
            return self.method.extrapolate(self.last, step / self.last_step, weights)
        still = np.zeros((self.method.stages, self.system.size))
        if self.system.linear or not (self.starved or 0 in self.march.orders.values()):
            return still
        return still + self.stepper.settle(self.time, self.start, 1e-3 * step, self._allowed)

    def _count_starved(self, starved: bool) -> None:
        self.starved = self.starved + 1 if starved else 0
        if self.starved >= _PATIENCE and self.inversion.escalate():
            self.starved = 0

    def _accept(self, end: float, step: float, increments: Floats, values: Floats) -> None:
        self.start = [state[-1] for state in self.method.states(self.start, increments, step)[:-1]]
        if self.last is None:
            self.first_step = step
        self.time, self.last, self.last_step = end, values, step
        self.history.add(end, self.system.mesh, values)
        self.level.afford(self.system.size, len(self.history))
