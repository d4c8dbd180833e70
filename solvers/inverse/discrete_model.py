"""The `fd` forward model: an adaptive pass chooses mesh and steps, which stay frozen for as long as they serve."""

from dataclasses import dataclass, replace
from functools import reduce
from itertools import count

import numpy as np

from pdsl.compiler.grid.forms import lay_out
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.plan import Plan, make_plan
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.fields.base import Floats
from pdsl.language.errors import PdslError
from pdsl.language.experiments import Experiment, at_values
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable
from pdsl.numerics.memory import default_limit_gb
from pdsl.numerics.polynomials import subdivided
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.batches.check import RunCheck
from pdsl.solvers.collocation import FiniteDifferences
from pdsl.solvers.collocation.discretisation import SplineCollocation
from pdsl.solvers.collocation.meshing import finer, first_mesh
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.inverse.forward_model import (
    ForwardModel,
    Prediction,
    Unsolvable,
    Values,
    columns_of,
    flattened,
    impatient,
)
from pdsl.solvers.inverse.frozen import Derived, FrozenDiscretisation
from pdsl.solvers.inverse.sensors import Sensor
from pdsl.solvers.inverse.steps import RadauSteps
from pdsl.solvers.inverse.structure import at_generic_values, is_affine
from pdsl.solvers.steady.adaptive import solve_steady
from pdsl.solvers.steady.step_limiter import with_dead_zones
from pdsl.solvers.transient.breakdown import Breakdown
from pdsl.solvers.transient.marching import solve_marching

_FIRST_TARGET = 3e-4
_LEAST_TARGET, _SHARPER, _ALIKE = 1e-10, 30.0, 0.02
_SLACK = 6.0  # by which a frozen grid may miss its target before it is chosen again
_SPLITTINGS = 6
_DETAIL_PER_CELL = (3, 4.5)  # half waves of an unknown function: where cells are cheap, and in several dimensions
_CHEAP_VALUES = 30_000
_FIRST_PATIENCE = 100_000  # ticks of an adaptive pass
_KEPT_VALUES = 4e6
_DOUBTS = 6  # blow-ups on a grid that are tried again on a finer one
_MOST_FINENESS, _CAUTION = 3, 8.0


@dataclass(frozen=True)
class _State:
    track: FrozenDiscretisation
    solved: Floats  # the path, and its sensitivities if they are worth keeping
    usual: float = 1.0  # the roughness that the track had when it was chosen


class DiscreteModel(ForwardModel):
    def __init__(self, experiment: Experiment, options: FiniteDifferences, task: Task) -> None:
        self.experiment, self.options, self.task = experiment, options, task
        plan = make_plan(at_generic_values(experiment.statement))
        self.plan = plan if plan.march else with_dead_zones(plan)
        self.sensors = [Sensor(experiment.statement, observed) for observed in experiment.observed]
        self.derived, self.target = Derived(), _FIRST_TARGET
        self.affine = is_affine(experiment, experiment.statement.unknowns)
        self.check = RunCheck(self.plan, experiment.statement.unknowns, np.inf)  # a trial may leave a table
        self._extra_fineness, self._doubts = 0, _DOUBTS
        self._patience, self._shooting = _FIRST_PATIENCE, list[FrozenDiscretisation]()

    def tighten(self, factor: float) -> None:
        self.target /= factor
        self._patience *= 5

    def is_cheap(self, prediction: Prediction) -> bool:
        return prediction.state.solved[..., 0].size <= _CHEAP_VALUES

    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        if near is None:
            return self._fresh(values)
        track = near.state.track
        try:
            found = self._solved(track, self._extrapolated(near, values), values, near.state.usual)
        except Unsolvable:
            if not self.check:
                raise
            return self._fresh(values)
        # These values may have moved a narrow peak off the steps that were made for it.
        return self._fresh(values) if track.watched and self._strides(found) else found

    def _strides(self, prediction: Prediction) -> bool:
        state = prediction.state
        return bool(self.check and state.track.strides(self.check, state.solved[..., 0], prediction.values))

    def adapted(self, prediction: Prediction) -> Prediction:
        for attempt in count():
            track, path = prediction.state.track, prediction.state.solved[..., 0]
            by_step, worst = track.roughness(path)
            excess = track.level.target / self.target
            if worst <= _SLACK * prediction.state.usual and excess == 1 and not (attempt and worst > 2):
                return prediction
            if self.plan.grid or not self.plan.march or attempt == _SPLITTINGS:
                break
            parts, level = track.steps.parts_for(by_step * excess), self._level(track.level.plan, self.task)
            try:
                track, path = track.split(path, parts, level)
                prediction = self._solved(track, path, prediction.values)
            except Unsolvable:
                break
        return self._fresh(prediction.values)

    def sharpened(self, prediction: Prediction) -> Prediction:
        """A narrow peak that moves has a slope of two huge lobes, which cancel only on far finer steps."""
        while self.check and self.target > _LEAST_TARGET:
            target, patience = self.target, self._patience
            self.tighten(_SHARPER)
            finer = self._fresh(prediction.values)
            pairs = [(finer.jacobian[:, own], prediction.jacobian[:, own]) for own in columns_of(finer.values).values()]
            if all(np.linalg.norm(new - old) <= _ALIKE * np.linalg.norm(new) for new, old in pairs):
                self.target, self._patience = target, patience
                break
            prediction = finer
        return prediction

    def shot(self, values: Values, near: Prediction | None = None) -> Prediction | None:
        if near is not None:
            return self._solved(near.state.track, self._extrapolated(near, values), values, once=True)
        march, statement = self.plan.march, self.plan.statement
        series = {o.expression: o for o in self.experiment.observed if len(o.rows) >= 6}
        if not march or self.plan.grid or any(JetVariable(name).symbol not in series for name in self.plan.fields):
            return None
        read = [series[JetVariable(name).symbol] for name in self.plan.fields]
        if any(march.coordinate not in observed.points for observed in read):
            return None
        if all(form.linear for form, _ in lay_out(self.plan, frozenset()).forms):
            return None
        if not self._shooting:
            times = np.unique(read[0].points[march.coordinate])
            edges = feature_edges(statement)[march.coordinate][:: 1 if march.end > march.start else -1]
            edges = subdivided(edges, np.ceil(np.abs(np.diff(edges) / np.ptp(edges)) * _shooting_steps(len(times))))
            self._shooting.append(
                self._track(self.plan, self._first_mesh(self.plan), RadauSteps(edges, 6, march.depth))
            )
        track = self._shooting[0]
        moments = np.append(march.start, track.steps.times)
        through = np.column_stack([_through(o.points[march.coordinate], o.values, moments) for o in read])
        return self._solved(track, track.steps.path_near(through), values, once=True)

    @staticmethod
    def _extrapolated(near: Prediction, values: Values) -> Floats:
        solved = near.state.solved
        change = (flattened(values) - flattened(near.values))[: solved.shape[-1] - 1]
        return solved @ np.append(1.0, change)

    def _solved(
        self, track: FrozenDiscretisation, path: Floats, values: Values, usual: float = 1.0, once: bool = False
    ) -> Prediction:
        count = len(flattened(values))
        forward = once or not (track.jacobian is not None or track.prefers_adjoints(count))
        solved, factors = track.solve(path, values, count * forward, once)
        readings = track.readout(solved, values)
        if forward:
            jacobian = readings[:, 1:]
        elif track.jacobian is not None:
            jacobian = track.jacobian
        else:
            jacobian = track.gradients(solved[..., 0], values, np.eye(len(readings)), factors)
        if not (np.isfinite(readings[:, 0]).all() and np.isfinite(jacobian).all()):
            raise Unsolvable("an observed expression has no finite value")
        if self.affine:
            track.jacobian = jacobian
        kept = solved[..., :1].copy() if track.system.linear or solved.size > 10 * _KEPT_VALUES else solved
        return Prediction(values, readings[:, 0], lambda: jacobian, _State(track, kept, usual))

    def _level(self, plan: Plan, task: Task) -> Level:
        stages = 6 if self.target > 1e-7 else 8
        return Level(plan, task, self.target, stages, True, self.options.memory_gb or default_limit_gb())

    def _first_mesh(self, plan: Plan) -> Mesh:
        degree = 6 if self.target > 1e-6 or len(plan.grid) > 2 else 8
        return first_mesh(plan, degree, self.target, self.options.points, None)

    def _track(self, plan: Plan, mesh: Mesh, steps: RadauSteps) -> FrozenDiscretisation:
        """`plan` only sets the fields' scales, which its adaptive pass has already worked out."""
        return FrozenDiscretisation(
            self._level(plan, self.task), SplineCollocation(self.plan, mesh), steps, self.sensors, self.derived
        )

    def _adaptive_pass(self, level: Level, mesh: Mesh) -> PassResult:
        """A coarse grid can blow up by itself. If finer ones cure that, later passes start from those."""
        plan = level.plan
        for extra in count(self._extra_fineness):
            own = reduce(lambda coarser, _: finer(plan, coarser), range(extra), mesh)
            try:
                solve = solve_marching if plan.march else solve_steady
                outcome = solve(
                    replace(level, target=level.target / _CAUTION**extra), SplineCollocation(plan, own), None
                )
            except (Breakdown, Stalled, PdslError) as failure:
                if not (isinstance(failure, Breakdown) and plan.grid and self._doubts and extra < _MOST_FINENESS):
                    raise Unsolvable(str(failure).rstrip(".")) from None
                self._doubts -= 1
            else:
                break
        self._extra_fineness = extra
        return outcome

    def _fresh(self, values: Values) -> Prediction:
        plan, march = replace(self.plan, statement=at_values(self.plan.statement, values)), self.plan.march
        level, mesh = self._level(plan, impatient(self.task, self._patience)), self._first_mesh(plan)
        edges = {name: _resolving(plan.statement, values, name, found) for name, found in mesh.edges.items()}
        even = {
            name: max(size, 2 * int(_detail_along(plan.statement, values, name))) for name, size in mesh.even.items()
        }
        mesh = replace(mesh, edges=edges | {name: mesh.edges[name] for name in even}, even=even)
        outcome = self._adaptive_pass(level, mesh)
        # A wild start must not cost the whole fit.
        self._patience = min(self._patience, max(2000, 100 * outcome.details.get("steps", 0)))
        if not march:
            track = self._track(plan, outcome.system.mesh, RadauSteps())
            path = np.concatenate([field.values.ravel() for field in outcome.fields.values()])[None, None]
        else:
            marched = next(field for field in outcome.fields.values() if march.coordinate in field.coordinates)
            times = _resolving(plan.statement, values, march.coordinate, marched.breaks(march.coordinate))
            steps = RadauSteps(times[:: 1 if march.end > march.start else -1], level.stages, march.depth)
            track, moments, parts = (
                self._track(plan, outcome.system.mesh, steps),
                np.append(march.start, steps.times),
                [],
            )
            for field in outcome.fields.values():
                if march.coordinate not in field.coordinates:
                    parts.append(np.tile(field.values.ravel(), (len(moments), 1)))
                    continue
                axis = field.coordinates.index(march.coordinate)
                sampled = field.axes[axis].stencil(moments).apply(field.values, axis)
                parts.append(np.moveaxis(sampled, axis, 0).reshape(len(moments), -1))
            path = steps.path_near(np.hstack(parts))
        found = self._solved(track, path, values, max(1.0, track.roughness(path)[1]))
        track.watched = not self._strides(found)
        return found


def _shooting_steps(readings: int) -> float:
    return float(np.clip(readings / 8, min(readings, 12), 400))


def _through(times: Floats, readings: Floats, moments: Floats) -> Floats:
    distinct, which = np.unique(times, return_inverse=True)
    return np.interp(moments, distinct, np.bincount(which, readings) / np.bincount(which))


def _detail_along(statement: Statement, values: Values, coordinate: str) -> float:
    pairs = [pair for name in statement.functions for pair in zip(statement.unknowns[name].of, values[name].spans)]
    return max((span.detail for argument, span in pairs if argument == coordinate), default=0)


def _resolving(statement: Statement, values: Values, coordinate: str, edges: Floats) -> Floats:
    """Edges close enough for the sensitivity to every term of the unknown functions, however small it is now."""
    cells = np.ceil(_detail_along(statement, values, coordinate) / _DETAIL_PER_CELL[len(statement.space) > 1])
    return subdivided(edges, np.ceil(np.diff(edges) / np.ptp(edges) * cells - 1e-9).clip(1)) if cells else edges
