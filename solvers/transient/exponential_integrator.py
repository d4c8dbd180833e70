"""A march whose steps are filled in by exponential substeps, wherever those cost less than Newton's iteration.

That is so for semilinear equations on a large grid, such as reaction and diffusion, while the reactions are not stiff.
The substeps are those of `numerics/exponential`. They end on the nodes of a Radau step, so that the polynomial through
those is judged, refined and stored as any other step is, and every safeguard of the march applies to it. Each step
for which too many substeps would be needed is left to Radau's method.

The substeps have an estimate of their own error, which does not see a seed: a disturbance far below tol that may grow.
So they are also kept stable, and short for the modes that grow. And each pass takes shorter ones than the pass before
did at the same time, so that whatever error remains shows in the difference of the two.

A march is an integration in time. A pass is one solve of the whole problem at one accuracy, and `level` holds its
settings. Its `target` is the relative error that it aims at. A step's increments are its stages less its start.
"""

from collections.abc import Sequence
from math import ceil
from operator import le
from typing import Any, Protocol, runtime_checkable

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.exponential import ExponentialStep
from pdsl.numerics.radau import Stages
from pdsl.results.work import Work
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.transient.integrator import RadauIntegrator
from pdsl.solvers.transient.safeguards import MarchResult, RepeatMarch, Safeguards

Array = Any

_LEAST_AXES = 2  # along one axis, Newton's iteration costs little more than its calls
_LEAST_UNKNOWNS = 4000  # on a smaller grid the calls of many substeps cost more than their arithmetic saves
_WORK_PER_TICK = 1_000_000  # unknowns times substeps: about a tenth of a second
_FIRST_SHARE = 0.7  # of a step's tolerance, for one substep. The estimate is that of a scheme of lower order.
_LATER_SHARE = 4.0  # for substeps and cells after a first pass: the target falls eightfold, where twofold will do
_STABLE = 2.2  # a substep times the spectral radius of the explicit part: the limit of RK4, less a margin
_LEEWAY = 1.3  # times the longest substep that growing modes allow: a step that is taken need not be redone
_SHORTER = 1.35  # from one pass to the next, which halves the error even where stiffness lowers the order to 2.5
_SAFETY = 0.85  # aims below the tolerance, so that few substeps are rejected
_CHANGE = (0.2, 3.0)  # the least and the most factor by which one estimate may change the substeps
_RECOVERY = 1.5  # of the substeps, with each step that is left to Radau's method, so that they are tried again
_SLAVED_SHARE = 0.2  # of the tolerance, for the modes beyond those that the next step keeps, since it may need more
_MODE_TRIES = 3  # of a step: with the modes that the last one needed, with those that this shows, and with all
_EIGENVALUE_SHARE = 0.1  # of the target, for what the rounding of the eigenvalues does over the whole span
# What one stage of Newton's iteration costs, in substeps. It is measured, and rises with the reactions' variation.
_NEWTON_COST = 2.0
_NEWTON_COST_OF_VARIATION = 4.0  # for each unit of the step times the spectral radius of the part that varies
_NEWTON_COST_OF_GROWTH = 8.0  # since it then iterates on, for the sake of seeds
_MOST_NEWTON_COST = 16.0


class SemilinearEquations(Protocol):
    """Discrete equations as y′ = L y + N(t, y) for the modes of a change of the state, with L diagonal."""

    index: Array  # of each mode's eigenvalue
    eigenvalue_error: float

    @property
    def eigenvalues(self) -> Array: ...

    def stiffness(self, jacobian: Any) -> tuple[float, float]:
        """The spectral radius of the derivative of N, and that of its part which varies in space."""

    def start_from(self, point: Point, is_constrained: bool) -> Floats:
        """Measures changes from this state, once it meets the conditions on the boundary. Returns it as it then is."""

    def keep(self, counts: Sequence[int], radius: float, step: float) -> None:
        """Has substeps work on at least so many modes along each axis, which are the active ones, or else on all."""

    @property
    def slaved_waves(self) -> Floats:
        """Along each axis, the fewest waves across the domain in a mode that is not active."""

    def radius_if_freed(self, point: Point, step: float) -> float | None:
        """The spectral radius of the derivative of N at these states, if a mode that is not active might grow there."""

    def completed(self, time: float, elapsed: float, modes: Array) -> Array:
        """All modes of a change, given the active ones."""

    def modes_needed(self, changes: Sequence[Array], allowed: Floats) -> list[int]:
        """Along each axis, how many modes hold these changes to within each field's `allowed` RMS."""

    def no_change(self) -> Array: ...

    def remainder(self, time: float, modes: Array) -> Array: ...

    def norms(self, modes: Array) -> Floats: ...

    def at_nodes(self, modes: Array) -> Floats: ...


class MeshSchedule(Protocol):
    """The meshes of a pass, which is to be finer at every time than the pass before."""

    @property
    def first(self) -> Discretisation: ...

    def for_step(self, system: Any, time: float, step: float) -> Discretisation:
        """The equations on a mesh that is fine enough for this step, and holds that of `system`."""


@runtime_checkable
class _MaybeSemilinear(Protocol):
    def semilinear(self, point: Point) -> SemilinearEquations | None: ...

    def schedule(self, earlier: Sequence[tuple[float, Any]]) -> MeshSchedule: ...


def may_take_substeps(level: Level, system: Discretisation) -> bool:
    """Whether exponential substeps could be both safe and quicker. Linear equations need hardly any iteration."""
    is_large = len(level.plan.grid) >= _LEAST_AXES
    return level.is_compared and is_large and not system.linear and isinstance(system, _MaybeSemilinear)


class ExponentialIntegrator(RadauIntegrator):
    """One march. `substeps` lists, for each accepted step, its end, its longest substep, and their number."""

    def __init__(
        self, level: Level, system: Discretisation, previous: PassResult | None, safeguards: Safeguards
    ) -> None:
        self.substeps: list[tuple[float, float, int]] = []
        self._earlier = previous.substeps if isinstance(previous, MarchResult) else np.empty((0, 3))
        self._follows_substeps = bool(self._earlier[:, 2].any())
        self._is_sudden: bool | None = None  # whether the state at the last break broke a constraint, if that is known
        self._accurate = np.inf  # the substep that the last estimate of the error allows
        self._count = 0  # of this attempt's substeps
        self._modes_needed: list[int] = []  # of the modes along each axis that the next step needs, if that is known
        self._slaved_waves = np.full(len(level.plan.grid), np.inf)  # the fewest so far, along each axis
        self._equations: SemilinearEquations | None = None
        self._mesh: Discretisation | None = None  # that `_equations` are on
        self._mesh_since = 0.0
        self._work = 0  # unknowns times substeps, since the last tick
        self._schedule: MeshSchedule | None = None
        if isinstance(previous, MarchResult) and previous.meshes and isinstance(system, _MaybeSemilinear):
            self._schedule = system.schedule(previous.meshes)
        super().__init__(level, self._schedule.first if self._schedule else system, previous, safeguards)
        if self._follows_substeps and not level.memo.saved:  # a bold first try would be left to Newton, and fail
            self.now.first_step = float(self._earlier[0, 0]) - self.march.start

    def run(self, forced_stops: Sequence[float] | Floats) -> None:
        """A march that is to be repeated has no schedule, so it is given all the meshes that were still to come."""
        try:
            super().run(forced_stops)
        except RepeatMarch as repeat:
            if self._schedule:
                repeat.system = self._schedule.for_step(repeat.system, self.march.start, self.span)
            raise

    def _begin(self, step: float, stop: float) -> float:
        """Also moves to a mesh that is finer than that of the pass before, all through the attempt."""
        step = super()._begin(step, stop)
        system = self._schedule.for_step(self.system, self.now.clock.time, step) if self._schedule else self.system
        if system is not self.system:
            self._move_to(system)
        return step

    def _solve_stages(self, step: float) -> Stages | None:
        """The step's stages by substeps, or else by Newton's iteration."""
        if (increments := self._by_substeps(step)) is not None:
            return Stages(increments, rate=0.0)
        self.substep = np.inf
        self._count = 0
        self._accurate *= _RECOVERY
        return super()._solve_stages(step)

    def _by_substeps(self, step: float) -> Floats | None:
        """The step's increments. None if the equations have no semilinear form, or Newton's iteration costs less."""
        assert self.growth
        now = self.now
        state = now.start[0][None]
        times = self.stepper.times(now.clock, step, np.array([0.0, 1.0]))
        point = Point([state, np.zeros_like(state)], times[:1])
        if not (equations := self._semilinear(point)):
            return None
        jacobian = self.system.linearise(point)
        radius, variation = equations.stiffness(jacobian)
        limit = min(_STABLE / radius if radius else np.inf, self.growth.longest_substep, self._limit_of_passes(step))
        affordable = self._newton_cost(abs(step) * variation)
        if not abs(step) < affordable * min(limit, self._accurate):
            return None
        self.stepper.jacobian = jacobian
        start = equations.start_from(point, is_constrained=now.last is not None and now.clock.time != self._mesh_since)
        if now.last is None:
            self._is_sudden = bool((self.system.norms(start - state) > self._allowed()).any())
        allowed = self._allowed()
        watched = [self.method.stages // 2, -1]  # the stages at which modes that are not active must still be damped
        watched_times = self.stepper.times(now.clock, step, self.method.fractions[watched])
        for tries_left in reversed(range(_MODE_TRIES)):
            equations.keep(self._modes_needed if tries_left and not self.safeguards.all_modes else [], radius, step)
            if (modes := self._changes(equations, step, limit, affordable, sorted(times))) is None:
                return None
            changes = np.array(list(map(equations.at_nodes, modes)))
            self._modes_needed = equations.modes_needed(modes, _SLAVED_SHARE * allowed)
            states = start + changes[watched]
            if risen := equations.radius_if_freed(Point([states, np.zeros_like(states)], watched_times), step):
                radius = risen
            elif all(map(le, equations.modes_needed(modes, allowed), equations.index.shape[1:])):
                break
        self._slaved_waves = np.minimum(self._slaved_waves, equations.slaved_waves)
        changes += start - now.start[0]
        return changes

    def _semilinear(self, point: Point) -> SemilinearEquations | None:
        """The semilinear form on the present mesh, if there is one and its eigenvalues are accurate enough."""
        system = self.system
        if system is not self._mesh and isinstance(system, _MaybeSemilinear):
            self._mesh = system
            self._mesh_since = self.now.clock.time
            is_wanted = system.size >= _LEAST_UNKNOWNS and not self.safeguards.gradual
            found = system.semilinear(point) if is_wanted else None
            is_accurate = found and found.eigenvalue_error * abs(self.span) < _EIGENVALUE_SHARE * self.level.target
            self._equations = found if is_accurate else None
        return self._equations

    def _newton_cost(self, variation: float) -> float:
        """The number of substeps that cost as much as a Radau step. `variation` is that of the Jacobian, times it."""
        assert self.growth
        cost = _NEWTON_COST + _NEWTON_COST_OF_VARIATION * variation + _NEWTON_COST_OF_GROWTH * (self.growth.gain > 1)
        return self.method.stages * min(cost, _MOST_NEWTON_COST)

    def _limit_of_passes(self, step: float) -> float:
        """The longest substep that is clearly shorter than those of the pass before, in the middle of this step."""
        if not len(self._earlier):
            return np.inf
        is_later = (self._earlier[:, 0] - (self.now.clock.time + step / 2)) * step >= 0
        return float(self._earlier[is_later.argmax(), 1] / _SHORTER)

    def _changes(
        self, equations: SemilinearEquations, step: float, limit: float, affordable: float, bounds: list[float]
    ) -> list[Array] | None:
        """The modes of the change at each stage, by substeps no longer than `limit`. None once those prove too many.

        `bounds` are the least and the greatest time that lie on this step's side of any jump in the data.
        """

        def time_after(elapsed: float) -> float:
            return min(max(self.now.clock.time + elapsed, bounds[0]), bounds[1])

        def remainder(elapsed: float, modes: Array) -> Array:
            return equations.remainder(time_after(elapsed), modes)

        allowed = self._allowed()
        share = _LATER_SHARE if self._follows_substeps else _FIRST_SHARE
        eigenvalues = equations.eigenvalues
        modes = equations.no_change()
        first = remainder(0.0, modes)
        changes = []
        elapsed = 0.0
        self.substep = 0.0
        self._count = 0
        for stage in (step * self.method.fractions).tolist():
            left = 0  # equal substeps to the stage. It is zero where their length is to be chosen.
            while elapsed != stage:
                if not left:
                    wanted = min(limit, self._accurate)
                    if not abs(step - elapsed) < affordable * wanted:
                        return None
                    left = max(ceil(abs(stage - elapsed) / wanted), 1)
                    substep = ExponentialStep(eigenvalues, equations.index, (stage - elapsed) / left)
                self._tick(elapsed)
                end = substep(remainder, elapsed, modes, first)
                tolerance = share * np.maximum(allowed, self.level.target * equations.norms(end.state))
                if self._is_accurate(abs(substep.step), float(np.max(equations.norms(end.error) / tolerance))):
                    modes, first = end.state, end.remainder
                    left -= 1
                    elapsed = stage - left * substep.step
                else:
                    left = 0
            changes.append(equations.completed(time_after(stage), stage, modes))
        return changes

    def _tick(self, elapsed: float) -> None:
        """Looks at the deadline after so much work. A tick counts as a step of progress, which a substep is not."""
        self._work += self.system.size
        if self._work > _WORK_PER_TICK:
            self._work = 0
            self.level.task.tick(f"{self.march.coordinate} = {self.now.clock.time + elapsed:.4g}, in substeps")

    def _is_accurate(self, length: float, error: float) -> bool:
        """Whether a substep with this error over its tolerance stands. It also sets the next one's length."""
        least, most = _CHANGE
        factor = _SAFETY * max(error, np.finfo(float).tiny) ** (-1 / 4) if np.isfinite(error) else least
        # A substep that a stage has cut very short says nothing against longer ones.
        self._accurate = length * max(factor, least) if factor < most else max(self._accurate, most * length)
        if not error <= 1:
            return False
        self.substep = max(self.substep, length)
        self._count += 1
        return True

    def _restart(self) -> None:
        super()._restart()
        self._is_sudden = None

    def _allowed_in_a_cell(self) -> Floats:
        """A smooth start has no young layers. Early errors then do not heal, and a forming pattern amplifies them."""
        is_sudden = self.system.is_constraint.any() if self._is_sudden is None else self._is_sudden
        allowed = super()._allowed_in_a_cell() if is_sudden else self.control.in_a_cell(1.0)
        return allowed * _LATER_SHARE if self._follows_substeps else allowed

    def _is_short_enough(self, gain_before: float) -> bool:
        """Whether the step and its substeps were short enough for the growth that has now been found."""
        assert self.growth
        if not self._count:
            return super()._is_short_enough(gain_before)
        return self.substep <= _LEEWAY * self.growth.longest_substep and super()._is_short_enough(np.inf)

    def _count_held_back(self, is_held_back: bool) -> None:
        """Counts only Radau's attempts, so that substeps between its failures do not keep a better solver from it."""
        if not self._count:
            super()._count_held_back(is_held_back)

    def _accept(self, stop: float, increments: Floats, values: Floats) -> None:
        assert self.growth
        self.growth.check_slaved(self.system, self._slaved_waves)
        super()._accept(stop, increments, values)
        self.substeps.append((self.now.clock.time, self.substep, self._count))

    def _saved(self) -> dict[str, Any]:
        accurate = self._accurate if self._accurate < np.inf else None
        own = {"substeps": np.reshape(self.substeps, (-1, 3)), "accurate_substep": accurate, "sudden": self._is_sudden}
        return super()._saved() | own | {"active_modes": self._modes_needed, "slaved_waves": self._slaved_waves}

    def _restore(self, saved: Work) -> None:
        super()._restore(saved)
        self.substeps = [(end, longest, int(count)) for end, longest, count in saved.get("substeps", ())]
        self._accurate = saved.get("accurate_substep") or np.inf
        self._is_sudden = saved.get("sudden")
        self._slaved_waves = saved.get("slaved_waves", self._slaved_waves)
        self._modes_needed = list(saved.get("active_modes", ()))
