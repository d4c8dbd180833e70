"""The forward model of a fit by `pinn` or `lagaris`: one network, whose weights are trained along with the unknowns.

Each Gauss-Newton step of the unknowns moves the weights with them, so that the physics stays met. Eliminating the
weights so is variable projection: Golub and Pereyra, SIAM Journal on Numerical Analysis 10 (1973). The units and their
points are kept while the residual on fresh points allows, and grown when it does not.

The unknowns are the constants and functions to be fitted, and `values` gives them by name. A reading is a measured
value. The physics is the residual of the equations and conditions at fixed collocation points. A unit is one Gaussian
of the network, and the motion is the derivative of the weights by the unknowns. A window is a stretch of time with
networks of its own. The misfit is the RMS gap to the readings over their standard deviation. A jet is a field's values
and derivatives at some points.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.integrals import as_plain_integrals
from pdsl.compiler.residuals import pieces
from pdsl.compiler.residuals.batch import CollocationBatch, CollocationRows, FieldFunction
from pdsl.compiler.residuals.boundary_functionals import NoTrialFunction
from pdsl.compiler.residuals.lowering import Residuals
from pdsl.compiler.residuals.pointwise import Pointwise
from pdsl.compiler.residuals.trial import substituted
from pdsl.compiler.scales import Scale
from pdsl.fields.base import Floats
from pdsl.fields.formula import Order
from pdsl.language.experiments import Experiment, Observed, at_values
from pdsl.language.statement import Statement
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.discretisation.parameter_derivatives import Values, brackets, columns_of, flattened
from pdsl.solvers.inverse.forward_model import ForwardModel, Prediction, Unsolvable, with_tick_limit
from pdsl.solvers.neural.collocation import AdaptiveCollocation
from pdsl.solvers.neural.enrichment import GreedyEnrichment
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.marching import WindowMarch
from pdsl.solvers.neural.model import Model as Networks
from pdsl.solvers.neural.unit_selection import UnitSelection
from pdsl.solvers.neural.window_fit import Termination, UnitBudget

# Relative residuals to aim at.
_FIRST_TARGET = 1e-3  # below the noise of most readings
_FIRST_TARGET_ON_A_LINE = 1e-5  # where units are cheap
_ABOVE_TOL = 10.0  # a residual overstates the error by about this much
_TOO_NEAR_THE_MISFIT = 0.3  # the share of it at which the network's own error starts to be fitted
_BELOW_THE_MISFIT = 0.15
_SLACK = 4.0  # by which the residual may miss its target before the network grows
_UNRELATED = 0.1  # a residual at which the old units are no help

_STEP = 1e-5  # of an unknown's size, for the residual's derivative by it
_UNMET = 0.1  # of an unknown's effect on the residual: if the weights cannot undo more, their motion misleads
_RETRAINING_STEP = 0.03  # of an unknown's size, large beside the error of a network
_RIDGE_TARGET = 0.1  # of the target, for the ridge on the weights, whose bias a derivative would magnify
_ROWS_AT_ONCE = 4096
_MOST_ROUNDS = 400  # of growth
_QUADRATURE_NODES = 24  # for an integral among the readings
_RANDOM_STREAM = 3  # beside the seed, so that these points are not those of a solve


@dataclass(frozen=True)
class _GrownFor:
    """What a network was grown for, and the residual that it reached."""

    windows: pieces.Joints
    scales: Mapping[str, Scale]
    target: float
    reached: float


@dataclass(eq=False)
class _NetworkState:
    """The state of a prediction. The last two are known once its Jacobian has been taken."""

    grown_for: _GrownFor
    networks: Networks
    physics: CollocationBatch
    relations: list[int]  # the number of each part's relation
    motion: Tensor | None = None  # the derivative of the weights by the unknowns
    unmet: Tensor | None = None  # the share of each unknown's effect on the residual that this motion leaves


class _ProblemAtValues:
    """The problem at some values of its unknowns, in terms of the networks."""

    def __init__(self, model: "NetworkModel", values: Values) -> None:
        """Writes the values into the statement, as `as_written`, and formulates that. Raises Unsolvable if no trial
        function meets the conditions at these values.
        """
        self.model = model
        self.values = values
        self.as_written = at_values(model.experiment.statement, values)
        try:
            self.formulation = model.formulate(self.as_written)
        except NoTrialFunction as reason:
            raise Unsolvable(str(reason)) from None

    def _with_joints(self, grown_for: _GrownFor) -> Statement:
        return pieces.with_joints(self.formulation.statement, grown_for.windows)

    def collocation(self, grown_for: _GrownFor) -> AdaptiveCollocation:
        """The source of collocation points for this problem, with the windows and scales of a grown network."""
        residuals = Residuals(self._with_joints(grown_for), grown_for.scales, self.model.task.device)
        return AdaptiveCollocation(residuals, self.model.random, in_trial=bool(self.formulation.trials))

    def physics(self, state: _NetworkState) -> CollocationBatch:
        """The state's points and weights, with the expressions at these values."""
        statement = self._with_joints(state.grown_for)
        parts = [
            replace(part, expression=_pointwise(statement, statement.relations[number].residual))
            for part, number in zip(state.physics.parts, state.relations)
        ]
        return replace(state.physics, parts=parts)

    @cached_property
    def readings(self) -> CollocationBatch:
        """Rows whose residuals are the observed expressions at the readings' places."""
        statement, trials = self.formulation.statement, self.formulation.trials
        relations = [replace(statement.equations[0], residual=o.expression) for o in self.model.experiment.observed]
        parts = []
        in_networks = substituted(self.as_written, trials, relations) if trials else relations
        for relation, points in zip(in_networks, self.model.points):
            ones = points.new_ones(len(points))
            parts.append(CollocationRows(relation, _pointwise(statement, relation.residual), points, ones, ones))
        return CollocationBatch(parts, _QUADRATURE_NODES)


def _pointwise(statement: Statement, expression: object) -> Pointwise:
    return Pointwise(statement, as_plain_integrals(statement, expression), statement.coordinates)


def _places(statement: Statement, observed: Observed) -> Floats:
    """The readings' places, as (readings, coordinates). Any value serves for a coordinate that they do not have."""
    count = len(observed.rows)
    columns = [observed.points.get(name, np.full(count, lower)) for name, (lower, _) in statement.domain.items()]
    return np.column_stack(columns)


class _CachedField:
    """A field that remembers its jets, since differences by the unknowns ask for the same ones again and again."""

    def __init__(self, field: FieldFunction) -> None:
        self._field = field
        self._known: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The derivatives of these orders at the points, computed anew only if the points or the orders are new."""
        key = (*orders, len(points), *points[0].tolist())
        if key not in self._known or not torch.equal(self._known[key][0], points):
            self._known[key] = points, self._field.jet(points, orders)
        return self._known[key][1]


class NetworkModel(ForwardModel):
    """Predicts one experiment's readings by a network that is trained on the physics at each set of values.

    `formulate` says how the conditions are met: by penalties or by trial functions.
    """

    precision = 1e-4

    def __init__(
        self, experiment: Experiment, formulate: Callable[[Statement], Formulation], task: Task, has_options: bool
    ) -> None:
        """Sets the first `target` for the relative residual. The `experiment` is a statement with its readings.
        `has_options` says that the user set options of the network, which a fit ignores and notes.
        """
        statement = experiment.statement
        self.experiment = experiment
        self.formulate = formulate
        self.task = task
        self.random = np.random.default_rng([task.seed, _RANDOM_STREAM])
        first = _FIRST_TARGET_ON_A_LINE if len(statement.domain) == 1 else _FIRST_TARGET
        self.target = min(first, _ABOVE_TOL * task.tol)
        self.points = [torch.tensor(_places(statement, own), device=task.device) for own in experiment.observed]
        self._needs_accurate_jacobian = False
        if has_options:
            self.notes = (
                "the unknowns were trained with the default network. The options shaped only the final solution.",
            )

    def tighten(self, factor: float) -> None:
        """Divides the target for the residual by the factor, so that later predictions are more accurate."""
        self.target /= factor

    def keep_error_below(self, misfit: float) -> None:
        """Lowers the target if the network's own error is near enough to the misfit to bias the unknowns."""
        if self.target > _TOO_NEAR_THE_MISFIT * misfit:
            self.target = _BELOW_THE_MISFIT * misfit

    def is_cheap(self, prediction: Prediction) -> bool:
        """Whether many more predictions can be afforded, which is so with one coordinate."""
        return len(self.experiment.statement.domain) == 1

    def adapted(self, prediction: Prediction) -> Prediction:
        """The prediction itself if its network was grown for the present target, and otherwise one that is."""
        state = prediction.state
        if state.grown_for.target == self.target:
            return prediction
        return self._grown(_ProblemAtValues(self, prediction.values), state.grown_for, state.networks)

    def with_accurate_jacobian(self, prediction: Prediction) -> Prediction:
        """The prediction with a Jacobian that is fit for standard errors.

        From now on, a constant that the weights cannot follow is differenced between networks that are grown anew.
        """
        self._needs_accurate_jacobian = True
        state = prediction.state
        if state.unmet is not None and not _not_followed(prediction.values, state.unmet):
            return prediction
        return self._prediction(_ProblemAtValues(self, prediction.values), replace(state))

    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        """The prediction at these values, by retraining the network of `near`. Raises Unsolvable.

        If the residual on fresh points is then too large, the network grows or is replaced.
        """
        problem = _ProblemAtValues(self, values)
        if near is None:
            return self._from_scratch(problem)
        state: _NetworkState = near.state
        grown_for, networks = state.grown_for, state.networks
        physics = problem.physics(state)
        if state.motion is not None:
            change = networks.weights.new_tensor(flattened(values) - flattened(near.values))
            networks = networks.with_weights(networks.weights + state.motion @ change)
        collocation = problem.collocation(grown_for)
        networks = self._trained(physics, networks, collocation)
        residual = collocation.measure(networks)
        if residual <= _SLACK * max(grown_for.target, grown_for.reached):
            return self._prediction(problem, _NetworkState(grown_for, networks, physics, state.relations))
        # A corner's singular form was made for other values.
        if residual < _UNRELATED and all(term.factor is None for _, term in networks.terms):
            return self._grown(problem, grown_for, networks)
        return self._from_scratch(problem)

    def _from_scratch(self, problem: _ProblemAtValues) -> Prediction:
        """Grows a new network, window by window if the problem needs that."""
        march = WindowMarch(problem.formulation, with_tick_limit(self.task, _MOST_ROUNDS))
        try:
            for target in sorted({max(self.target, _FIRST_TARGET), self.target}, reverse=True):
                march.refine(target, 1.0)
        except Stalled as stall:
            raise Unsolvable(str(stall).rstrip(".")) from None
        networks, windows, scales = march.whole()
        return self._on_new_points(problem, _GrownFor(windows, scales, self.target, march.residual), networks)

    def _grown(self, problem: _ProblemAtValues, grown_for: _GrownFor, networks: Networks) -> Prediction:
        """Adds units until the target is met. If that fails, or the network has windows, it starts afresh."""
        if grown_for.windows:
            return self._from_scratch(problem)
        statement = problem.formulation.statement
        limits = UnitBudget(UnitBudget.usual(len(statement.domain), len(statement.fields)).most)
        grown = GreedyEnrichment(problem.collocation(grown_for), self.task).fit(networks, self.target, limits)
        if grown.outcome is not Termination.MET:
            return self._from_scratch(problem)
        return self._on_new_points(problem, replace(grown_for, target=self.target, reached=grown.residual), grown.model)

    def _on_new_points(self, problem: _ProblemAtValues, grown_for: _GrownFor, networks: Networks) -> Prediction:
        """Draws the points that stay until the network next grows, and trains on them."""
        collocation = problem.collocation(grown_for)
        physics, _ = collocation.probe(networks, added=len(networks.weights) // 2)
        known = [id(relation) for relation in collocation.statement.relations]
        relations = [known.index(id(part.relation)) for part in physics.parts]
        networks = self._trained(physics, networks, collocation)
        grown_for = replace(grown_for, reached=max(grown_for.reached, collocation.measure(networks) / 2))
        return self._prediction(problem, _NetworkState(grown_for, networks, physics, relations))

    def _trained(self, physics: CollocationBatch, networks: Networks, collocation: AdaptiveCollocation) -> Networks:
        """The networks with their weights fitted to the physics on these points."""
        self.task.tick(f"fitting with {len(networks.weights)} units")
        return self._newton(collocation).converged(networks, physics)

    def _newton(self, collocation: AdaptiveCollocation) -> UnitSelection:
        return UnitSelection(collocation, _RIDGE_TARGET * self.target, self.task.check_deadline)

    def _prediction(self, problem: _ProblemAtValues, state: _NetworkState) -> Prediction:
        """The readings that the state's network predicts, with a Jacobian that is taken only on demand."""
        chunks = problem.readings.chunks(_ROWS_AT_ONCE)
        fitted = torch.cat([part.linearise(state.networks.fields).residual for part in chunks])
        if not fitted.isfinite().all():
            raise Unsolvable("an observed expression has no finite value")
        return Prediction(problem.values, fitted.cpu().numpy(), lambda: self._jacobian(problem, state), state)

    def _jacobian(self, problem: _ProblemAtValues, state: _NetworkState) -> Floats:
        """The derivative of the readings as the weights follow the unknowns. It leaves their motion in the state."""
        fields, terms = state.networks.fields, state.networks.terms
        forcing, direct = self._at_fixed_weights(problem, state)
        newton = self._newton(problem.collocation(state.grown_for))
        state.motion, left = newton.responses(state.networks, state.physics, forcing)
        state.unmet = left.norm(dim=0) / forcing.norm(dim=0)
        chunks = problem.readings.chunks(_ROWS_AT_ONCE)
        carried = torch.cat([part.linearise(fields).columns(terms) @ state.motion for part in chunks])
        jacobian = (carried + direct).cpu().numpy()
        if self._needs_accurate_jacobian:
            for name, column in _not_followed(problem.values, state.unmet).items():
                ((below, above, width),) = brackets(problem.as_written.unknowns[name], problem.values, _RETRAINING_STEP)
                jacobian[:, column] = (self.predict(above).fitted - self.predict(below).fitted) / width
        return jacobian

    def _at_fixed_weights(self, problem: _ProblemAtValues, state: _NetworkState) -> Sequence[Tensor]:
        """The derivatives of the residuals, and of the readings, by the unknowns while the weights stay.

        Each is (rows, unknown numbers), by finite differences. `brackets` gives the values on either side of each
        number, and the distance between them. An unknown with arguments, `of`, is a function.
        """
        fields = {name: _CachedField(field) for name, field in state.networks.fields.items()}
        both = CollocationBatch([*state.physics.parts, *problem.readings.parts], state.physics.nodes)
        here = both.linearise(fields).residual

        def reformulated(values: Values) -> Tensor:
            other = _ProblemAtValues(self, values)
            return replace(both, parts=[*other.physics(state).parts, *other.readings.parts]).linearise(fields).residual

        columns = []
        for name in problem.values:
            unknown = problem.as_written.unknowns[name]
            for below, above, width in brackets(unknown, problem.values, _STEP):
                if unknown.of:
                    columns.append((both.linearise(fields, {name: above[name]}).residual - here) / (width / 2))
                else:  # a trial function is made for the values of the constants
                    columns.append((reformulated(above) - reformulated(below)) / width)
        return torch.stack(columns, 1).split([len(state.physics.points), len(problem.readings.points)])


def _not_followed(values: Values, unmet: Tensor) -> dict[str, int]:
    """The columns of the constants that the units cannot follow, such as a diffusivity that shapes a corner."""
    constants = {name: columns.start for name, columns in columns_of(values).items() if not callable(values[name])}
    return {name: column for name, column in constants.items() if unmet[column] > _UNMET}
