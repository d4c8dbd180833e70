"""Marching with equal steps, by a scheme of the user's choice. Each pass halves the step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from math import ceil
from typing import Protocol

import numpy as np

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.grid.rates import Rates
from pdsl.compiler.grid.resolution import Unresolved, unresolved_cells
from pdsl.compiler.grid.system import GridEquations
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.explicit import RK4_REACH, rk4
from pdsl.numerics.polynomials import exact_basis
from pdsl.results.work import Work
from pdsl.solvers.base import Stalled
from pdsl.solvers.collocation.discretisation import SplineCollocation
from pdsl.solvers.collocation.sesav import Sesav
from pdsl.solvers.discretisation.interface import Discretisation, Indicators, with_unresolved
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.transient.history import History

_NODES = (-1.0, -0.5, 0.0, 0.5, 1.0)  # at which a stretch of steps is kept
_FIRST_STEPS = 32
_MESH_SHARE = 0.1  # of tol, for the error of the mesh: the steps, being of low order, need the rest
_ATTEMPTS = 25
_LOOK_VALUES = 20_000


class Scheme(Protocol):
    state: Floats

    def advance(self, time: float, step: float) -> Floats: ...

    def record(self) -> dict[str, float]: ...


class _RungeKutta:
    def __init__(self, system: GridEquations, start: Sequence[Floats]) -> None:
        self._rates, self._states, self.state = Rates(system), start, start[0]

    def advance(self, time: float, step: float) -> Floats:
        self._states = rk4(lambda t, states: self._rates(Point(states, t)), np.array([time]), self._states, step)
        self.state = self._states[0]
        return self.state

    def record(self) -> dict[str, float]:
        return {}


def spectral_radius(rates: Rates, point: Point) -> float:
    """Of the right-hand side's Jacobian, for the first of a batch, by power iteration."""
    state, base = np.array(point.states), np.array(rates(point))
    direction, size = np.random.default_rng(0).standard_normal(state.shape), 1e-7 * (np.abs(state).max() or 1.0)
    growths = []
    for _ in range(24):
        direction = (np.array(rates(point._replace(states=list(state + size * direction)))) - base) / size
        growths.append(np.abs(direction).max())
        if not 0 < growths[-1] < np.inf:
            return 0.0
        direction /= growths[-1]
    return float(np.exp(np.mean(np.log(growths[-8:]))))


class FixedSteps:
    """The passes take turns on a mesh and on a finer one, so that their difference shows the mesh's error too."""

    def __init__(self, name: str, step: float | None) -> None:
        self.name = name
        self.first_step = step or np.inf
        self.halvings = -1
        self.system: Discretisation | None = None  # on the coarser of the two meshes

    def saved(self) -> Work:
        return {"first_step": self.first_step, "halvings": self.halvings, "mesh": self.system and self.system.saved()}

    def restore(self, saved: Work, system: Discretisation) -> None:
        self.first_step = saved["first_step"]
        self.halvings = saved["halvings"]
        self.system = saved["mesh"] and system.restored(saved["mesh"])

    def revisit(self, defects: Sequence[Defect]) -> None:
        """Halves the steps once more, and the cells too if a defect lies along them."""
        self.first_step /= 2
        if self.system and any(defect.cells.keys() & set(self.system.plan.grid) for defect in defects):
            self.system = self.system.after_failure(adaptive=False)

    def __call__(self, level: Level, system: Discretisation) -> PassResult:
        assert level.plan.march
        along = level.plan.march.coordinate
        self.system = self.system or system
        self.halvings += 1
        if self.first_step == np.inf:
            self.first_step = level.plan.statement.length(along) / _FIRST_STEPS
        checking = level.adaptive and self.halvings % 2 == 1
        adapting = level.adaptive and not checking
        if adapting:
            level = replace(level, target=_MESH_SHARE * level.task.tol)
        for _ in range(_ATTEMPTS):
            if level.adaptive:
                system = self.system.finer() if checking else self.system
            assert isinstance(system, SplineCollocation)
            result, indicators, unresolved = self._march(level, level.admit(system))
            if along in unresolved:
                self.first_step /= 2
            elif unresolved and not level.adaptive:
                system = system.after_failure(adaptive=False)
            elif adapting and (better := system.refined(with_unresolved(indicators, unresolved))):
                self.system = better
            else:
                return result
        raise Stalled("Its grid kept needing more cells or steps. Use the default stepper.")

    def _scheme(self, level: Level, system: GridEquations) -> Scheme:
        assert level.plan.march
        time = np.array([level.plan.march.start])
        start = system.initial(time)
        if self.name != "rk4":
            return Sesav(level, system, start, order=int(self.name[-1]))
        if radius := spectral_radius(Rates(system), Point(start, time)):
            self.first_step = min(self.first_step, 0.8 * RK4_REACH / radius * 2**self.halvings)
        return _RungeKutta(system, start)

    def _stretches(self, level: Level) -> Iterator[tuple[float, float, int]]:
        """The start and end of each stretch that is kept, and the steps between two of its nodes."""
        march = level.plan.march
        assert march
        span = march.end - march.start
        for since, until in pairwise(feature_edges(level.plan.statement)[march.coordinate][:: int(np.sign(span))]):
            groups = ceil(abs(until - since) / self.first_step / 4 - 1e-9) * 2**self.halvings
            # Between the nodes of a stretch, the error is of fifth order: a scheme of low order needs few of them.
            kept = groups if self.name == "rk4" else ceil((1 + 4 * (until - since) / span) * 1.3**self.halvings)
            marks = np.unique(np.linspace(0, groups, kept + 1).round().astype(int))
            times = np.interp(marks, [0, groups], [since, until])
            yield from zip(times.tolist(), times[1:].tolist(), np.diff(marks).tolist())

    def _march(self, level: Level, system: SplineCollocation) -> tuple[PassResult, Indicators, Unresolved]:
        """The outcome, what its cells leave out, and where its nodes do not show a term."""
        march = level.plan.march
        assert march
        scheme, history = self._scheme(level, system), History(march.start, _NODES)
        first, records, steps, longest = scheme.state, [{"times": march.start, **scheme.record()}], 0, 0.0
        resolution = _Resolution(system)
        for begin, end, count in self._stretches(level):
            step, values = (end - begin) / (4 * count), [scheme.state]
            for number in range(4 * count):
                level.task.tick(f"{march.coordinate} = {begin + number * step:.4g}, in steps of {step:.2g}")
                time = begin + number * step
                resolution.note(time, step, scheme.state, scheme.advance(time, step))
                if (number + 1) % count == 0:
                    values.append(scheme.state)
                    records.append({"times": begin + (number + 1) * step, **scheme.record()})
            history.add(end, system, np.concatenate(values))
            level.afford(system.size, len(history))
            steps, longest = steps + 4 * count, max(longest, abs(step))
        series = {key: [record[key] for record in records] for key in records[0]} if len(records[0]) > 1 else {}
        details = {"unknowns": system.size, "steps": steps, "step": longest, **series}
        outcome = history.result(system, details)
        states = np.concatenate([first, scheme.state])
        if not np.isfinite(states).all():
            return outcome, {}, {}
        allowed = level.allowed(outcome.deviations, np.abs(system.means(states)))
        return outcome, system.indicators(states, allowed), resolution.look()


class _Resolution:
    """Looks for unresolved terms in groups of four steps, many at a time."""

    def __init__(self, system: GridEquations) -> None:
        self._system = system
        self._steps: list[tuple[float, float, Floats, Floats]] = []
        self._unresolved: Unresolved = {}

    def note(self, time: float, step: float, before: Floats, after: Floats) -> None:
        if self._system.blocks_to_check and not self._unresolved:
            self._steps.append((time, step, before[0], after[0]))
            if len(self._steps) % 4 == 0 and len(self._steps) * self._system.size > _LOOK_VALUES:
                self.look()

    def look(self) -> Unresolved:
        assert self._system.plan.march
        if self._steps:
            starts, steps, before, after = map(np.array, zip(*self._steps))
            values = np.concatenate([before[::4, None], after.reshape(len(after) // 4, 4, -1)], 1)
            times = starts[::4, None] + steps[::4, None] * [1e-9, 1, 2, 3, 4 - 1e-9]  # on their own side of a break
            states = [
                np.concatenate(exact_basis(_NODES, _NODES, order) @ values / (2 * steps[::4, None, None]) ** order)
                for order in range(self._system.plan.march.depth + 1)
            ]
            self._steps, self._unresolved = (
                [],
                unresolved_cells(self._system.blocks_to_check, Point(states, times.ravel()), _NODES),
            )
        return self._unresolved
