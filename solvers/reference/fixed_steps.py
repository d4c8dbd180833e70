"""Marching with equal steps, by a scheme of the user's choice. Each pass halves the step."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from math import ceil
from typing import Protocol

import numpy as np

from pdsl.compiler.features import feature_edges
from pdsl.compiler.grid.blocks import Point
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.rates import Rates
from pdsl.compiler.grid.system import System
from pdsl.fields.base import Floats
from pdsl.numerics.explicit import RK4_REACH, rk4
from pdsl.solvers.base import Stalled
from pdsl.solvers.reference.history import History
from pdsl.solvers.reference.level import Level, Outcome
from pdsl.solvers.reference.meshing import cell_errors, finer, refined
from pdsl.solvers.reference.sesav import Sesav

_NODES = (-1.0, -0.5, 0.0, 0.5, 1.0)  # at which a stretch of steps is kept
_FIRST_STEPS = 32
_ATTEMPTS = 25


class Scheme(Protocol):
    state: Floats

    def advance(self, time: float, step: float) -> Floats: ...

    def record(self) -> dict[str, float]: ...


class _RungeKutta:
    def __init__(self, system: System, start: Sequence[Floats]) -> None:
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
        self.name, self.step, self.passes = name, step, 0
        self.mesh: Mesh | None = None

    def __call__(self, level: Level, mesh: Mesh, previous: Outcome | None) -> Outcome:
        march = level.plan.march
        assert march
        self.mesh, self.passes = self.mesh or mesh, self.passes + 1
        self.step = self.step / (2 if previous else 1) if self.step else abs(march.end - march.start) / _FIRST_STEPS
        if not level.adaptive:
            return self._march(level, mesh)[0]
        level = replace(level, target=level.task.tol / 10)
        for _ in range(_ATTEMPTS):
            outcome, better = self._march(level, self.mesh if self.passes % 2 else finer(level.plan, self.mesh))
            if better is None or not self.passes % 2:
                return outcome
            self.mesh = better
        raise Stalled("Its grid kept needing more cells. Use the default stepper.")

    def _march(self, level: Level, mesh: Mesh) -> tuple[Outcome, Mesh | None]:
        march, system = level.plan.march, level.system(mesh)
        assert march and self.step
        start = system.initial(np.array([march.start]))
        scheme: Scheme = (
            _RungeKutta(system, start) if self.name == "rk4" else Sesav(level, system, start, int(self.name[-1]))
        )
        if self.name == "rk4":
            radius = spectral_radius(Rates(system), Point(start, np.array([march.start])))
            self.step = min(self.step, 0.8 * RK4_REACH / radius) if radius else self.step
        span, history, records = march.end - march.start, History(march.start, _NODES), [scheme.record()]
        stretches = (
            min(4 * 1.3**self.passes, abs(span) / self.step / 4) if self.name != "rk4" else abs(span) / self.step / 4
        )
        stops, total = feature_edges(level.plan.statement)[march.coordinate][:: int(np.sign(span))], 0
        times = [march.start]
        for since, until in pairwise(stops):
            for begin, end in pairwise(np.linspace(since, until, ceil(stretches * (until - since) / span - 1e-9) + 1)):
                count, values = ceil(abs(end - begin) / 4 / self.step - 1e-9), [scheme.state]
                step = (end - begin) / (4 * count)
                for number in range(4 * count):
                    level.task.tick(f"{march.coordinate} = {begin + number * step:.4g}, in steps of {step:.2g}")
                    state = scheme.advance(begin + number * step, step)
                    if (number + 1) % count == 0:
                        values.append(state)
                        records.append(scheme.record())
                        times.append(float(begin + (number + 1) * step))
                history.add(end, mesh, np.concatenate(values))
                level.afford(system.size, len(history))
                total += 4 * count
        details: dict[str, object] = {"unknowns": system.size, "steps": total, "step": self.step}
        if records[0]:
            details |= {"times": times, **{key: [record[key] for record in records] for key in records[0]}}
        outcome = Outcome(history.fields(system), replace(mesh), details)
        states = np.concatenate([start[0], scheme.state])
        allowed = level.allowed(outcome.deviations, np.abs(system.means(states)))
        finite = np.isfinite(states).all()
        return outcome, refined(level.plan, mesh, cell_errors(system, states, allowed)) if finite else None
