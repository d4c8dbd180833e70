"""The forward model of any `Discretisation`: discretise, then optimise.

An adaptive pass chooses a mesh and steps. They stay frozen for as long as their error indicators allow, and on them
the sensitivities are those of the discrete equations, by tangents or by adjoints.

A reading is a measured value, which the model predicts from the `values` of the unknown constants and functions. A pass
is one solve of the whole problem, and a `Level` holds its settings, such as the relative error `target`. The march is
the stepping in time. A path is the discrete solution at all steps and stages, and its tangents are its derivatives by
the unknowns. A tick is one report of progress, made at every step or iteration, and so counts work.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import TYPE_CHECKING

import numpy as np

from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.orders import Unsupported
from pdsl.fields.base import Floats
from pdsl.language.errors import PdslError
from pdsl.language.experiments import Experiment, Observed, at_values
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable
from pdsl.numerics.polynomials import subdivided
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.batches.check import RunCheck
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.parameter_derivatives import Values, flattened
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.inverse.forward_model import ForwardModel, Prediction, Unsolvable, jacobians_agree, with_tick_limit
from pdsl.solvers.inverse.frozen import FrozenDiscretisation
from pdsl.solvers.inverse.observation import Sensor
from pdsl.solvers.inverse.structure import at_generic_values, is_affine
from pdsl.solvers.refinement.adaptive import solve_pass
from pdsl.solvers.transient.breakdown import Breakdown
from pdsl.solvers.transient.given_steps import RadauSteps

if TYPE_CHECKING:
    from pdsl.solvers.classical import ClassicalSolver

# Relative errors for a pass to aim at.
_FIRST_TARGET = 3e-4  # below the noise of most readings. The final check tightens it where it is not.
_HIGH_ORDER_TARGET = 1e-7  # from here down, steps of more stages pay
_LEAST_TARGET = 1e-10
_FOR_THE_JACOBIAN = 30.0  # the tightening by which a Jacobian is tested

_SLACK = 6.0  # by which a frozen discretisation's error may grow before it is chosen again
_SLACK_AFTER_CUTS = 2.0
_MOST_CUTS = 6  # rounds of cutting the steps of an ODE, before an adaptive pass is the quicker way
_CHEAP_VALUES = 30_000  # in a path that takes a few hundredths of a second
_KEPT_VALUES = 4e7  # of tangents, which are kept to predict the next path: 320 MB

# Nodes per half wave of an unknown function's finest term: where nodes are cheap, and in several dimensions.
_NODES_A_HALF_WAVE = 2.0
_NODES_A_HALF_WAVE_IN_A_PLANE = 4 / 3

# Ticks of an adaptive pass. Once one has come through, no other may take far longer.
_FIRST_TICK_LIMIT = 100_000
_LEAST_TICK_LIMIT = 2000
_TICKS_A_STEP = 100
_TICKS_AFTER_TIGHTENING = 5  # times as many

# A coarse mesh can blow up by itself, so some blow-ups are tried again on finer ones.
_RETRIED_BLOW_UPS = 6
_MOST_EXTRA_REFINEMENTS = 3
_TARGET_PER_REFINEMENT = 8.0

# Multiple shooting. A step spans a few readings, since a path through them all would follow their noise.
_LEAST_SERIES = 6
_READINGS_A_STEP = 8
_SHOOTING_STEPS = (12, 400)


@dataclass(frozen=True)
class FrozenSolution:
    """The state of a prediction: its mesh and steps, and the solution on them."""

    frozen: FrozenDiscretisation
    solved: Floats  # along a last axis, the path, and then its tangents if they are worth keeping
    first_error: float = 1.0  # the error indicator when the discretisation was chosen, over the allowed error

    @property
    def path(self) -> Floats:
        return self.solved[..., 0]


class DiscreteModel(ForwardModel):
    """One experiment by a classical method. Raises Unsupported if the method cannot discretise it."""

    def __init__(self, experiment: Experiment, solver: ClassicalSolver, task: Task) -> None:
        """`solver` is the method, and `task` has the deadline and the report of progress. The equations are compiled at
        generic values, since a guess of zero could hide a term. `affine` says that the readings are linear in the
        unknowns. `_peak_check` looks for peaks and poles of terms between nodes, and is false if no term can have one.
        """
        statement = experiment.statement
        self.experiment = experiment
        self.solver = solver
        self.task = task
        self.target = _FIRST_TARGET
        self._constants = tuple(name for name in statement.unknowns if name not in statement.functions)
        # These equations are compiled once, and serve on every mesh at all values.
        self.equations = solver.discretise(at_generic_values(statement), self.target, self._constants)
        self.precision = self.equations.parameter_jacobian.precision
        self.affine = is_affine(experiment, statement.unknowns)
        self._sensors = [Sensor(statement, observed) for observed in experiment.observed]
        self._peak_check = RunCheck(self.equations.plan, statement.unknowns, np.inf)  # a trial may leave a table
        self._tick_limit = _FIRST_TICK_LIMIT
        self._extra_refinements = 0
        self._retries_left = _RETRIED_BLOW_UPS
        # As (readings, sums). If set, a prediction's Jacobian is that of these weighted sums, and comes by adjoints.
        self.weights: Floats | None = None

    def tighten(self, factor: float) -> None:
        """Divides the target of later passes by `factor`, and allows them more work."""
        self.target /= factor
        self._tick_limit *= _TICKS_AFTER_TIGHTENING

    def is_cheap(self, prediction: Prediction) -> bool:
        """Whether the path is so small that further starts of the search cost little."""
        return bool(prediction.state.path.size <= _CHEAP_VALUES)

    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        """The prediction on the mesh and steps of `near`, or on new ones if there is none or they miss a peak."""
        if near is None:
            return self._on_a_new_discretisation(values)
        state: FrozenSolution = near.state
        try:
            found = self._solved(state.frozen, _extrapolated(near, values), values, state.first_error)
        except Unsolvable:
            if not self._peak_check:
                raise
            return self._on_a_new_discretisation(values)
        # These values may have moved a narrow peak off the steps that were made for it.
        if state.frozen.checks_peaks and self._passes_a_peak(found):
            return self._on_a_new_discretisation(values)
        return found

    def adapted(self, prediction: Prediction) -> Prediction:
        """The prediction itself while its error indicators allow, and otherwise one on a better discretisation.

        For ODEs the steps that are too long are cut first. Failing that, an adaptive pass chooses anew.
        """
        plan = self.equations.plan
        for cuts in count():
            state: FrozenSolution = prediction.state
            error = state.frozen.error(state.path)
            tightening = state.frozen.level.target / self.target
            if tightening == 1 and error.worst <= (_SLACK_AFTER_CUTS if cuts else _SLACK * state.first_error):
                return prediction
            if plan.grid or not plan.march or cuts == _MOST_CUTS:
                break
            parts = state.frozen.steps.parts_for(error.by_step * tightening)
            level = replace(self._level(state.frozen.system), plan=state.frozen.level.plan)
            try:
                prediction = self._solved(*state.frozen.with_steps_cut(state.path, parts, level), prediction.values)
            except Unsolvable:
                break
        return self._on_a_new_discretisation(prediction.values)

    def with_accurate_jacobian(self, prediction: Prediction) -> Prediction:
        """The prediction on a discretisation so fine that tightening it no longer changes the Jacobian.

        Only terms that may have a narrow peak are tested. Such a peak's derivative by its position has two huge lobes,
        which cancel only on far finer steps.
        """
        while self._peak_check and self.target > _LEAST_TARGET:
            target, tick_limit = self.target, self._tick_limit
            self.tighten(_FOR_THE_JACOBIAN)
            finer = self._on_a_new_discretisation(prediction.values)
            if jacobians_agree(finer, prediction):
                self.target, self._tick_limit = target, tick_limit
                break
            prediction = finer
        return prediction

    def shooting_step(self, values: Values, near: Prediction | None = None) -> Prediction | None:
        """The prediction after one Newton step on the whole path, from that of `near` or from one through the readings.

        None if the problem does not allow multiple shooting.
        """
        if near is not None:
            return self._solved(near.state.frozen, _extrapolated(near, values), values, one_step=True)
        if self._shooting_start is None:
            return None
        return self._solved(*self._shooting_start, values, one_step=True)

    @cached_property
    def _shooting_start(self) -> tuple[FrozenDiscretisation, Floats] | None:
        """Steps, and a path through the readings. None unless the problem is nonlinear ODEs that are all observed."""
        system = self.equations
        march = system.plan.march
        if not march or system.plan.grid or system.linear:
            return None
        series = {
            observed.expression: observed
            for observed in self.experiment.observed
            if len(observed.rows) >= _LEAST_SERIES and march.coordinate in observed.points
        }
        if any(JetVariable(name).symbol not in series for name in system.columns):
            return None
        by_field = [series[JetVariable(name).symbol] for name in system.columns]
        times = len(np.unique(by_field[0].points[march.coordinate]))
        step_count = np.clip(times / _READINGS_A_STEP, min(times, _SHOOTING_STEPS[0]), _SHOOTING_STEPS[1])
        edges = _at_least(feature_edges(system.plan.statement)[march.coordinate], step_count)
        steps = RadauSteps(edges if march.end > march.start else edges[::-1], system.stages[0], march.depth)
        states = np.column_stack([_interpolated(observed, march.coordinate, steps.all_times) for observed in by_field])
        return FrozenDiscretisation(self._level(system), system, steps, self._sensors), steps.path_near(states)

    def _solved(
        self,
        frozen: FrozenDiscretisation,
        guess: Floats,
        values: Values,
        first_error: float = 1.0,
        one_step: bool = False,
    ) -> Prediction:
        """The prediction on a frozen discretisation, with its Jacobian by tangents or adjoints, whichever is cheaper.

        `guess` is a path for Newton's method, which stops early with `one_step`. `first_error` is kept in the state.
        """
        jacobian = frozen.constant_jacobian
        by_adjoints = self.weights is not None or frozen.prefers_adjoints(len(flattened(values)))
        tangents = one_step or (jacobian is None and not by_adjoints)
        solved, factors = frozen.solve(guess, values, tangents, one_step)
        readings = frozen.observation(solved, values)
        if tangents:
            jacobian = readings[:, 1:]
        elif jacobian is None:
            weights = np.eye(len(readings)) if self.weights is None else self.weights
            jacobian = frozen.gradients(solved[..., 0], values, weights, factors)
        if not (np.isfinite(readings[:, 0]).all() and np.isfinite(jacobian).all()):
            raise Unsolvable("an observed expression has no finite value")
        if self.affine and self.weights is None:
            frozen.constant_jacobian = jacobian
        if frozen.system.linear or solved.size > _KEPT_VALUES:  # a linear problem needs no good guess
            solved = solved[..., :1].copy()
        return Prediction(values, readings[:, 0], lambda: jacobian, FrozenSolution(frozen, solved, first_error))

    def _passes_a_peak(self, prediction: Prediction) -> bool:
        """Whether a term of the equations has a narrow peak or a pole between the nodes of the prediction's path."""
        state: FrozenSolution = prediction.state
        return bool(self._peak_check and state.frozen.passes_a_peak(self._peak_check, state.path, prediction.values))

    def _level(self, system: Discretisation) -> Level:
        """The settings of an adaptive pass at the current target, which keeps its states to make a path from."""
        level = self.solver.level(system, self.task, self.target, first=self.target > _HIGH_ORDER_TARGET)
        return replace(level, adaptive=True, keeps_states=True)

    def _on_a_new_discretisation(self, values: Values) -> Prediction:
        """The prediction at these values, on a mesh and steps that an adaptive pass chooses, then frozen."""
        statement = at_values(self.equations.plan.statement, values)
        first = self.solver.discretise_again(self.equations, statement, self.target, self._constants)
        nodes = {name: _nodes_for_functions(statement, name) for name in statement.coordinates}
        # `resolving` spends pi nodes on a wave.
        first = first.resolving({name: nodes[name] / np.pi for name in first.plan.grid if nodes[name]})
        level = self._level(first)
        result = self._adaptive_pass(level, first)
        assert result.states is not None

        march = first.plan.march
        if march and result.steps:
            edges = _at_least(result.steps.edges, nodes[march.coordinate] / first.stages[0])
            steps = RadauSteps(edges if march.end > march.start else edges[::-1], level.stages, march.depth)
            path = steps.path_near(result.steps.stencil(steps.all_times).apply(result.states, 0))
        else:
            steps = RadauSteps()
            path = result.states[None]
        frozen = FrozenDiscretisation(level, self.equations.with_mesh_of(result.system), steps, self._sensors)
        found = self._solved(frozen, path, values, max(1.0, frozen.error(path).worst))
        frozen.checks_peaks = not self._passes_a_peak(found)
        return found

    def _adaptive_pass(self, level: Level, system: Discretisation) -> PassResult:
        """One adaptive solve. If finer meshes cure a blow-up, later passes start from those. Raises Unsolvable."""
        level = replace(level, task=with_tick_limit(self.task, self._tick_limit))
        for _ in range(self._extra_refinements):
            system = system.finer()
        for extra in count(self._extra_refinements):
            try:
                result = solve_pass(replace(level, target=level.target / _TARGET_PER_REFINEMENT**extra), system)
            except (Breakdown, Stalled, PdslError, Unsupported) as failure:
                may_be_the_mesh = isinstance(failure, Breakdown) and system.plan.grid
                if not (may_be_the_mesh and self._retries_left and extra < _MOST_EXTRA_REFINEMENTS):
                    raise Unsolvable(str(failure).rstrip(".")) from None
                self._retries_left -= 1
                system = system.finer()
            else:
                break
        self._extra_refinements = extra
        usual_ticks = _TICKS_A_STEP * result.details.get("steps", 0)
        self._tick_limit = min(self._tick_limit, max(_LEAST_TICK_LIMIT, usual_ticks))
        return result


def _extrapolated(near: Prediction, values: Values) -> Floats:
    """The path at these values to first order, from a prediction's path and any tangents that it has kept."""
    solved = near.state.solved
    change = (flattened(values) - flattened(near.values))[: solved.shape[-1] - 1]
    return np.asarray(solved @ np.append(1.0, change))


def _interpolated(observed: Observed, coordinate: str, times: Floats) -> Floats:
    """Straight lines through a series of readings, or through their means where several share a time."""
    distinct, which = np.unique(observed.points[coordinate], return_inverse=True)
    return np.interp(times, distinct, np.bincount(which, observed.values) / np.bincount(which))


def _nodes_for_functions(statement: Statement, coordinate: str) -> float:
    """How many nodes along a coordinate resolve every term of the unknown functions, however small it is now.

    Such a function is a cosine series, and a span's `detail` counts the half waves of its finest term.
    """
    half_waves = [
        span.detail
        for name, expansion in statement.expansions.items()
        for argument, span in zip(statement.unknowns[name].of, expansion.spans)
        if argument == coordinate
    ]
    each = _NODES_A_HALF_WAVE_IN_A_PLANE if len(statement.space) > 1 else _NODES_A_HALF_WAVE
    return float(each * max(half_waves, default=0))


def _at_least(edges: Floats, intervals: float) -> Floats:
    """The edges with more between them, where they are further apart than so many equal intervals would be."""
    shares = np.diff(edges) / np.ptp(edges)
    return subdivided(edges, np.ceil(np.round(shares * intervals, 9)).clip(1))
