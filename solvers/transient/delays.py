"""The method of steps: feeds a march's own past to its equations, and ends steps at the breaks that delays pass on.

The past is read from each accepted step's collocation polynomial, or from the present step's where a delay is shorter
than that. A step stays between two breaks of the past, and is retried to end where it would reach the next. Both follow
RADAR5: Guglielmi and Hairer, Computing 67 (2001) and Adv. Comput. Math. 29 (2008).

A march is an integration in time. A break is a time at which the solution or one of its derivatives may jump, and its
generation counts the derivatives that have become continuous since it was first made. A lag is the earlier time, such
as t - tau, at which a field is read. Each delayed value is an auxiliary field, whose equation gives its history. A
share is a fraction of a step. A step's nodes are its start and its stages, and a `Point` holds the states and the times
at those, as one batch. `system` is the discrete equations on one mesh.
"""

import math
from bisect import bisect_left, bisect_right
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sympy import Expr

from pdsl.compiler.auxiliary_fields import DelayedValue, delayed_values
from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable, symbol
from pdsl.numerics.polynomials import Nodes, basis
from pdsl.numerics.radau import Radau
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.sampling import Points
from pdsl.solvers.transient.breakdown import Breakdown
from pdsl.solvers.transient.history import History

_MISPLACED = 0.01  # of the target, times the step: a jump that is off by so little makes no error that counts
_ROUNDED = 16  # nudges, by which sums of delays that should be equal may differ
_USUAL_BREAKS = 300  # beyond so many, later generations are left to the control of the error, which costs less
_LEAST_GENERATIONS = 2  # a jump or a kink in a rate would cost that control more than a stop does
_FEW_STEPS = 2  # of the past: the stages of one step sample so many well enough
_DETAIL_SLACK = 10.0  # times the tolerance, since a delayed value's error is integrated before it shows


class Delays:
    """The delayed values of one march, and the breaks that they pass on."""

    def __init__(self, level: Level, method: Radau, history: History, first_breaks: int) -> None:
        """`history` is filled by the march, whose data make `first_breaks`. Each lag starts before all breaks."""
        plan = level.plan
        assert plan.march
        self._values = delayed_values(plan.lowered)
        self._lags = list(dict.fromkeys(value.time for value in self._values.values()))
        self._has_history = plan.lowered.history.keys()
        self._method = method
        self._history = history
        self._target = level.target
        self._start = plan.march.start
        self._span = plan.march.end - plan.march.start
        self._rounding = _ROUNDED * nudge(plan.march.start, plan.march.end)
        self._breaks = [-math.inf, self._start]
        self._generations = [0, 0]
        self._passed = [0] * len(self._lags)  # the number of the last break that each lag has reached
        # A neutral delay reads a field's highest derivative, and passes a break on as sharp as it was.
        orders = plan.march.orders
        neutral = {value.time for value in self._values.values() if value.jet.order(TIME) >= orders[value.jet.field]}
        self._smoothing = [int(lag not in neutral) for lag in self._lags]
        self._lengths = [_constant_length(level, lag) for lag in self._lags]
        count = len(self._lags)
        affordable = [d for d in range(method.stages + 1) if first_breaks * math.comb(count + d, d) <= _USUAL_BREAKS]
        self._last_generation = max(_LEAST_GENERATIONS, *affordable, 0)
        self._mesh: _OnMesh | None = None
        self._kept: dict[str, tuple[object, Floats]] = {}  # of each field, what its stages read from the past alone

    def saved(self) -> dict[str, Any]:
        return {"breaks": self._breaks[1:], "generations": self._generations[1:], "passed": list(self._passed)}

    def restore(self, saved: dict[str, Any]) -> None:
        self._breaks[1:] = saved["breaks"]
        self._generations[1:] = saved["generations"]
        self._passed = list(saved["passed"])

    def _on(self, system: Discretisation) -> "_OnMesh":
        if not (self._mesh and self._mesh.system is system):
            self._mesh = _OnMesh(system, self._lags)
            self._kept = {}
        return self._mesh

    # The equations

    def supply(self, system: Discretisation, point: Point, residual: Floats, step: float = 0.0) -> Floats:
        """The residual, with the rows of each delayed value that is past its history set to its distance from the past.

        With `step` the point holds the stages of the present step, and otherwise one state at the present time.
        """
        mesh = self._on(system)
        lags = mesh.lags(point)
        for name, value in self._values.items():
            number = self._lags.index(value.time)
            if self._passed[number]:
                unknowns = point.states[0][:, system.columns[name]] - self._read(mesh, name, lags[number], point, step)
                rows, mass = mesh.equation_of(name)
                residual[:, rows] = (mass @ unknowns.T).T
        return residual

    def _read(self, mesh: "_OnMesh", name: str, times: Floats, point: Point, step: float) -> Floats:
        """The unknowns of a delayed field at these earlier times, which are held between the lag's two breaks."""
        value = self._values[name]
        order = value.jet.order(TIME)
        now = self._history.times[-1]
        lower, upper = self._between(self._lags.index(value.time))
        key = (times.tobytes(), now, lower, upper)
        if name in self._kept and self._kept[name][0] == key:
            return self._kept[name][1]
        times = np.nan_to_num(times, nan=lower).clip(lower, upper)
        is_past = (times <= now) & (lower < now)
        states = np.empty((len(times), mesh.system.size))
        if is_past.any():
            states[is_past] = self._history.states_at(times[is_past], order, mesh.system, upper)
        if is_past.all():
            self._kept[name] = key, mesh.unknowns_of(name, value, states)
            return self._kept[name][1]
        present = point.states[order]
        if step:
            present = self._method.interpolate(present, ((times[~is_past] - now) / step).clip(0, 1))
        states[~is_past] = present
        return mesh.unknowns_of(name, value, states)

    def missed_detail(self, system: Discretisation, nodes: Point, allowed: Floats) -> float:
        """How far a step's delayed values are from the past between their nodes, where one is the tolerance.

        They are compared at the ends of the past's own steps, so that a long step cannot stride over a short pulse.
        """
        mesh = self._on(system)
        lags = mesh.lags(nodes)
        ends = self._history.times
        differences = [0.0]
        for name, value in self._values.items():
            times = lags[self._lags.index(value.time)]
            inner = ends[bisect_right(ends, times.min()) : bisect_left(ends, times.max())]
            if len(inner) > _FEW_STEPS:
                rising = np.argsort(times)
                weights = basis(
                    self._method.nodes, np.interp(inner, times[rising], np.take(self._method.nodes, rising))
                )
                columns = system.columns[name]
                gaps = np.zeros((len(inner), system.size))
                read = self._read(mesh, name, np.minimum(weights @ times, ends[-1]), nodes, 0.0)
                gaps[:, columns] = weights @ nodes.states[0][:, columns] - read
                differences.append(np.max(system.norms(gaps) / allowed) / _DETAIL_SLACK)
        return float(np.max(differences))

    # Breaks

    def add_break(self, generation: int = 0) -> None:
        """Notes a break at the present time."""
        now = self._history.times[-1]
        if now == self._breaks[-1]:
            self._generations[-1] = min(self._generations[-1], generation)
        elif generation <= self._last_generation:
            self._breaks.append(now)
            self._generations.append(generation)

    def _between(self, number: int) -> tuple[float, float]:
        """The breaks between which a lag lies."""
        passed = self._passed[number]
        return self._breaks[passed], self._breaks[passed + 1] if passed + 1 < len(self._breaks) else math.inf

    def next_stop(self, stop: float) -> float:
        """The time at which a delay of constant length next passes on a break, or `stop` if that comes first."""
        now = self._history.times[-1]
        times = [self._between(number)[1] + length for number, length in enumerate(self._lengths)]
        return min((time for time in times if now + self._rounding < time < stop - self._rounding), default=stop)

    def _slack(self, step: float) -> float:
        """How near a lag must come to a break to have reached it."""
        return max(_MISPLACED * self._target * step, self._rounding)

    def cross(self, system: Discretisation, nodes: Point, step: float, at_end: bool) -> int | None:
        """Takes each lag across any break that it has reached at the step's start, or at its end.

        Returns the earliest generation among those breaks, or None if there are none. Raises Breakdown if a lag reads a
        time at which its field is not known.
        """
        found = []
        for number, times in enumerate(self._on(system).lags(nodes)):
            if at_end:
                self._check_range(number, times, nodes.time)
            time, rise = (times[-1], times[-1] - times[-2]) if at_end else (times[0], times[1] - times[0])
            direction = -1 if rise < -self._rounding else 1
            old = self._passed[number]
            new = bisect_right(self._breaks, time + direction * self._slack(step)) - 1
            lower, upper = self._between(number)
            has_jumped = max(lower - time, time - upper) > self._slack(self._span)
            if new != old and (has_jumped or (new - old) * direction > 0):
                self._passed[number] = new
                generation = min(self._generations[min(old, new) + 1 : max(old, new) + 1])
                self.add_break(generation + self._smoothing[number])
                found.append(generation)
        return min(found, default=None)

    def _check_range(self, number: int, lags: Floats, times: Floats) -> None:
        """Raises Breakdown if a lag, at these times, lies in the future, or before a start that has no history."""
        margin = self._target * self._span
        for value in self._values.values():
            if value.time != self._lags[number]:
                continue
            if not (lags <= times + margin).all():
                fault = "is negative, so it would read the future"
            elif lags.min() < self._start - margin and value.jet.field not in self._has_history:
                fault = f"reads {value.jet.field} before t starts, so that needs a history"
            else:
                continue
            raise Breakdown(f"By t = {times[-1]:.4g} a delay in {value.origin.cite()} {fault}.", times[-1])

    def share_before_a_break(self, system: Discretisation, nodes: Point, step: float) -> float:
        """The share of a step at which a lag reaches a break, or one."""
        share = 1.0
        for number, times in enumerate(self._on(system).lags(nodes)):
            for edge, direction in zip(self._between(number), (-1, 1)):
                beyond = direction * (times - edge)
                leaving = np.flatnonzero((beyond[1:] > self._slack(step)) & (np.diff(beyond) > 0))
                if len(leaving):
                    share = min(share, (_zero(self._method.nodes, beyond, leaving[0]) + 1) / 2 or 1.0)
        return float(share)


def _zero(nodes: Nodes, values: Floats, number: int) -> float:
    """Where the polynomial through these values rises through zero, from the node of that number to the next."""
    from scipy.optimize import brentq  # late, since only delays that vary need it

    def polynomial(place: float) -> float:
        return float((basis(nodes, np.array([place])) @ values)[0])

    left, right = nodes[number : number + 2]
    return float(brentq(polynomial, left, right)) if polynomial(left) < 0 < polynomial(right) else left


def _constant_length(level: Level, lag: Expr) -> float:
    """The length of a delay, or infinity if it varies."""
    statement = level.plan.lowered
    length = symbol(TIME) - lag
    if any(atom.name not in statement.parameters for atom in length.free_symbols):
        return math.inf
    return float(Kernel(statement, [length], [])()[0])


class _OnMesh:
    """The linear maps that delayed values need on one mesh. Each is made when it is first used."""

    def __init__(self, system: Discretisation, lags: list[Expr]) -> None:
        self.system = system
        self._sampler = system.sampler(lags, pointwise=False)
        self._equations: dict[str, tuple[np.ndarray, Any]] = {}
        self._observers: dict[object, sparse.csr_array] = {}

    def lags(self, point: Point) -> list[Floats]:
        """Each lag, for each member of the batch."""
        return [np.ravel(times) + np.zeros(len(point.time)) for times in self._sampler.values(point)]

    def equation_of(self, name: str) -> tuple[np.ndarray, Any]:
        """The rows of a field's equation, and the matrix that takes its unknowns to their weighted values there."""
        if name not in self._equations:
            mass = self.system.mass[:, self.system.columns[name]]
            rows = np.flatnonzero(abs(mass).sum(axis=1))
            self._equations[name] = rows, mass[rows]
        return self._equations[name]

    def unknowns_of(self, name: str, value: DelayedValue, states: Floats) -> Floats:
        """A delayed field's unknowns, as (batch, its unknowns), from the right derivative in time of earlier states."""
        jet = JetVariable(value.jet.field, tuple(along for along in value.jet.derivative if along != TIME))
        if not self.system.plan.fields[name].coordinates:
            place = {along: np.array([at], float) for along, at in value.jet.at}
            return self._observed(jet, states.T, place).T
        return np.array([self.system.interpolate(name, partial(self._observed, jet, state)) for state in states])

    def _observed(self, jet: JetVariable, state: Floats, points: Points) -> Floats:
        """The jet variable's values at these points, by a matrix that is kept for them."""
        key = (jet, *(part.tobytes() for part in points.values()))
        if key not in self._observers:
            self._observers[key] = self.system.observe(jet, points)
        return np.asarray(self._observers[key] @ state)
