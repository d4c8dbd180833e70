"""Marching with equal steps, by the classical Runge-Kutta method or by `sesav`. Each pass halves the step.

See Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I (Springer, 1993), chapter II. Not every step
is kept: the march is cut into stretches, and each is stored as the polynomial through five equally spaced states.

A pass is one solve of the whole problem at one accuracy, and `level` holds its settings. A march is an integration in
time, or along the coordinate that plays its part. A `Point` is not a place: it holds a batch of states and their time
derivatives, each as (batch, unknowns), with their times and parameters. A term is unresolved where it does something
between nodes, or between steps, that they do not show. The audit tests an answer against the equations as stated, and a
defect is a place where it fails.
"""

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
_GAPS = len(_NODES) - 1  # so the steps come in groups of this many
_FIRST_STEPS = 32  # over the whole march, unless the user gives a step: a cheap pass that shows the solution's size
_MESH_SHARE = 0.1  # of tol, for the error of the mesh: the steps, being of low order, need the rest
_ATTEMPTS = 25  # at one pass. Each halves the steps or some cells, so that more would never finish.
_CHECKED_AT_ONCE = 20_000  # values of the states: enough to hide the cost of a check's calls
_STABLE_SHARE = 0.8  # of the longest stable step of RK4, since the spectral radius is an estimate
_SLACK = 1e-9  # of a step: more than rounding, and too little to matter
# A scheme of low order keeps few stretches, since the error between a stretch's nodes is of fifth order.
_FIRST_STRETCHES = 4  # over the whole march
_MORE_STRETCHES = 1.3  # in each pass, which divides that error by about four, as halving does for a second-order step


class Scheme(Protocol):
    """A one-step method, with the state that it has reached."""

    state: Floats

    def advance(self, time: float, step: float) -> Floats:
        """Takes one step from that time, and returns the new state."""

    def record(self) -> dict[str, float]:
        """Numbers that describe the present state, such as its energy, for the report."""


class _RungeKutta:
    """The classical fourth-order method, as a `Scheme`."""

    def __init__(self, system: GridEquations, start: Sequence[Floats]) -> None:
        self._rates = Rates(system)
        self._states = start
        self.state = start[0]

    def advance(self, time: float, step: float) -> Floats:
        """Takes one step from that time, and returns the new state. Its lower derivatives are carried along."""
        self._states = rk4(lambda t, states: self._rates(Point(states, t)), np.array([time]), self._states, step)
        self.state = self._states[0]
        return self.state

    def record(self) -> dict[str, float]:
        return {}


class FixedSteps:
    """Solves each pass with equal steps of the scheme called `name`.

    The passes take turns on a mesh and on a finer one, so that their difference shows the mesh's error too.
    """

    def __init__(self, name: str, step: float | None) -> None:
        """`name` is "rk4", "sesav1" or "sesav2", and `step` is the longest first step, or None to choose one."""
        self.name = name
        self.first_step = step or np.inf
        self.halvings = -1  # of `first_step`; each pass adds one, so the first has none
        self.system: Discretisation | None = None  # on the coarser of the two meshes

    def saved(self) -> Work:
        """The step and the mesh as plain data, for a checkpoint."""
        return {"first_step": self.first_step, "halvings": self.halvings, "mesh": self.system and self.system.saved()}

    def restore(self, saved: Work, system: Discretisation) -> None:
        """Takes up the step and the mesh that were `saved`. `system` is the problem on any mesh."""
        self.first_step = saved["first_step"]
        self.halvings = saved["halvings"]
        self.system = saved["mesh"] and system.restored(saved["mesh"])

    def revisit(self, defects: Sequence[Defect]) -> None:
        """Halves the steps once more, and the cells too if a defect lies along them."""
        self.first_step /= 2
        if self.system and any(defect.cells.keys() & set(self.system.plan.grid) for defect in defects):
            self.system = self.system.after_failure(adaptive=False)

    def __call__(self, level: Level, system: Discretisation) -> PassResult:
        """The next pass. It marches again until its steps and its cells resolve the solution."""
        assert level.plan.march
        along = level.plan.march.coordinate
        self.system = self.system or system
        self.halvings += 1
        if self.first_step == np.inf:
            self.first_step = level.plan.statement.length(along) / _FIRST_STEPS
        checking = level.adaptive and self.halvings % 2 == 1  # on the finer mesh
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
        """The scheme at the initial state. For RK4 this also shortens the steps until they are stable.

        `Sesav` is the stabilised scalar auxiliary variable scheme for gradient flows, whose order ends its name.
        `RK4_REACH` is the largest product of step and spectral radius at which RK4 is stable.
        """
        assert level.plan.march
        time = np.array([level.plan.march.start])
        start = system.initial(time)
        if self.name != "rk4":
            return Sesav(level, system, start, order=int(self.name[-1]))
        if radius := Rates(system).spectral_radius(Point(start, time)):
            self.first_step = min(self.first_step, _STABLE_SHARE * RK4_REACH / radius * 2**self.halvings)
        return _RungeKutta(system, start)

    def _stretches(self, level: Level) -> Iterator[tuple[float, float, int]]:
        """Yields the start and end of each stretch that is kept, and the number of steps between two of its nodes.

        Stretches end at the features of the data in time, such as their jumps.
        """
        march = level.plan.march
        assert march
        span = march.end - march.start
        stops = feature_edges(level.plan.statement)[march.coordinate][:: int(np.sign(span))]
        for since, until in pairwise(stops):
            groups = ceil(abs(until - since) / self.first_step / _GAPS - _SLACK) * 2**self.halvings
            if self.name == "rk4":
                kept = groups
            else:
                kept = ceil((1 + _FIRST_STRETCHES * (until - since) / span) * _MORE_STRETCHES**self.halvings)
            marks = np.unique(np.linspace(0, groups, kept + 1).round().astype(int))
            times = np.interp(marks, [0, groups], [since, until])
            yield from zip(times.tolist(), times[1:].tolist(), np.diff(marks).tolist())

    def _march(self, level: Level, system: SplineCollocation) -> tuple[PassResult, Indicators, Unresolved]:
        """One march: its result, its error indicators, and where its nodes do not show a term."""
        march = level.plan.march
        assert march
        scheme = self._scheme(level, system)
        history = History(march.start, _NODES)
        first = scheme.state
        records = [{"times": march.start, **scheme.record()}]
        steps = 0
        longest = 0.0
        resolution = _ResolutionMonitor(system)
        for begin, end, count in self._stretches(level):
            step = (end - begin) / (_GAPS * count)
            values = [scheme.state]
            for number in range(_GAPS * count):
                level.task.tick(f"{march.coordinate} = {begin + number * step:.4g}, in steps of {step:.2g}")
                time = begin + number * step
                before = scheme.state
                after = scheme.advance(time, step)
                resolution.add(time, step, before, after)
                if (number + 1) % count == 0:
                    values.append(scheme.state)
                    records.append({"times": begin + (number + 1) * step, **scheme.record()})
            history.add(end, system, np.concatenate(values))
            level.afford(system.size, len(history))
            steps = steps + _GAPS * count
            longest = max(longest, abs(step))
        series = {key: [record[key] for record in records] for key in records[0]} if len(records[0]) > 1 else {}
        details = {"unknowns": system.size, "steps": steps, "step": longest, **series}
        outcome = history.result(system, details)
        states = np.concatenate([first, scheme.state])
        if not np.isfinite(states).all():
            return outcome, {}, {}
        allowed = level.allowed(outcome.deviations, np.abs(system.means(states)))
        return outcome, system.indicators(states, allowed), resolution.check()


class _ResolutionMonitor:
    """Collects steps, and checks many at a time for terms that peak between them or between nodes."""

    def __init__(self, system: GridEquations) -> None:
        self._system = system
        self._steps: list[tuple[float, float, Floats, Floats]] = []
        self._unresolved: Unresolved = {}

    def add(self, time: float, step: float, before: Floats, after: Floats) -> None:
        """Notes a step between two states. Once something is unresolved, later steps are ignored."""
        if self._system.blocks_to_check and not self._unresolved:
            self._steps.append((time, step, before[0], after[0]))
            if len(self._steps) % _GAPS == 0 and len(self._steps) * self._system.size > _CHECKED_AT_ONCE:
                self.check()

    def check(self) -> Unresolved:
        """What is unresolved so far. Each group of steps counts as one polynomial through its states."""
        assert self._system.plan.march
        if self._steps:
            starts, steps, before, after = map(np.array, zip(*self._steps))
            values = np.concatenate([before[::_GAPS, None], after.reshape(len(after) // _GAPS, _GAPS, -1)], 1)
            offsets = np.arange(_GAPS + 1.0).clip(_SLACK, _GAPS - _SLACK)  # the ends lie on their own side of a break
            times = starts[::_GAPS, None] + steps[::_GAPS, None] * offsets
            half_lengths = _GAPS / 2 * steps[::_GAPS, None, None]
            states = [
                np.concatenate(exact_basis(_NODES, _NODES, order) @ values / half_lengths**order)
                for order in range(self._system.plan.march.depth + 1)
            ]
            self._steps = []
            self._unresolved = unresolved_cells(self._system.blocks_to_check, Point(states, times.ravel()), _NODES)
        return self._unresolved
