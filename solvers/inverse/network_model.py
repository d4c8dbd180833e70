"""The `pinn` and `lagaris` forward model: one network, whose weights are trained along with the unknowns.

Each Gauss-Newton step of the unknowns moves the weights with them, so that the physics stays met. The units and their
points are kept while the residual on fresh points allows, and grown when it does not.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.integrals import as_plain_integrals
from pdsl.compiler.residuals import pieces
from pdsl.compiler.residuals.boundary_functionals import NoTrialFunction
from pdsl.compiler.residuals.lowering import CollocationBatch, CollocationRows, FieldFunction, Residuals
from pdsl.compiler.residuals.pointwise import Pointwise
from pdsl.compiler.residuals.trial import substituted
from pdsl.compiler.scales import Scale
from pdsl.fields.base import Floats
from pdsl.fields.formula import Order
from pdsl.language.experiments import Experiment, at_values
from pdsl.language.statement import Statement
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.inverse.forward_model import (
    ForwardModel,
    Prediction,
    Unsolvable,
    Values,
    central_difference,
    columns_of,
    flattened,
    impatient,
    size_of,
)
from pdsl.solvers.neural import Lagaris, Pinn
from pdsl.solvers.neural.collocation import AdaptiveCollocation
from pdsl.solvers.neural.enrichment import GreedyEnrichment, Termination, UnitBudget
from pdsl.solvers.neural.formulation import Formulation, with_penalties, with_trial_functions
from pdsl.solvers.neural.marching import WindowMarch
from pdsl.solvers.neural.model import Model as Networks

_FIRST_TARGET = 1e-3
_SLACK = 4.0  # by which the residual may miss its target before the network grows
_STEP = 1e-5  # of an unknown's size, for the residual's derivative by it
_UNMET = 0.1  # of an unknown's effect on the residual: if the weights cannot undo more, their motion misleads
_RETRAINING_STEP = 0.03  # of an unknown's size
_NEWTON_STEPS = 7
_ROWS_AT_ONCE = 4096
_PATIENCE = 400  # rounds of growth


@dataclass(frozen=True)
class _Layout:
    """What a network was grown for: the joints of its windows, and the sizes of its fields."""

    windows: pieces.Joints
    scales: Mapping[str, Scale]
    target: float
    usual: float  # the residual that it reached


@dataclass(frozen=True, eq=False)
class _State:
    layout: _Layout
    networks: Networks
    physics: CollocationBatch
    relations: list[int]  # the number of each part's relation


class _Setting:
    """The problem at some values of its unknowns, in terms of the networks."""

    def __init__(self, model: "NetworkModel", values: Values) -> None:
        self.model, self.values = model, values
        self.user = at_values(model.experiment.statement, values)
        try:
            self.formulation: Formulation = model.formulate(self.user)
        except NoTrialFunction as reason:
            raise Unsolvable(str(reason)) from None

    def joined(self, layout: _Layout) -> Statement:
        return pieces.with_joints(self.formulation.statement, layout.windows)

    def collocation(self, layout: _Layout) -> AdaptiveCollocation:
        residuals = Residuals(self.joined(layout), layout.scales, self.model.task.device)
        return AdaptiveCollocation(residuals, self.model.random, in_trial=bool(self.formulation.trials))

    def physics(self, state: _State) -> CollocationBatch:
        """The state's points and weights, with the expressions at these values."""
        statement = self.joined(state.layout)
        parts = [
            replace(part, expression=_pointwise(statement, statement.relations[number].residual))
            for part, number in zip(state.physics.parts, state.relations)
        ]
        return replace(state.physics, parts=parts)

    @cached_property
    def readings(self) -> CollocationBatch:
        statement, trials = self.formulation.statement, self.formulation.trials
        relations = [replace(statement.equations[0], residual=o.expression) for o in self.model.experiment.observed]
        parts = []
        for relation, points in zip(
            substituted(self.user, trials, relations) if trials else relations, self.model.points
        ):
            ones = points.new_ones(len(points))
            parts.append(CollocationRows(relation, _pointwise(statement, relation.residual), points, ones, ones))
        return CollocationBatch(parts, 24)


def _pointwise(statement: Statement, expression: object) -> Pointwise:
    return Pointwise(statement, as_plain_integrals(statement, expression), statement.coordinates)


class _Remembered:
    """A field that is asked for the same jets again and again."""

    def __init__(self, field: FieldFunction) -> None:
        self.field, self.known = field, dict[tuple[object, ...], tuple[Tensor, Tensor]]()

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        key = (*orders, len(points), *points[0].tolist())
        if key not in self.known or not torch.equal(self.known[key][0], points):
            self.known[key] = points, self.field.jet(points, orders)
        return self.known[key][1]


class NetworkModel(ForwardModel):
    precision = 1e-4
    _strict = False

    def __init__(self, experiment: Experiment, options: Pinn, task: Task) -> None:
        self.experiment, self.task, self.random = experiment, task, np.random.default_rng([task.seed, 3])
        self.formulate = with_trial_functions if isinstance(options, Lagaris) else with_penalties
        domain = experiment.statement.domain
        self.target = min(_FIRST_TARGET * (1e-2 if len(domain) == 1 else 1), 10 * task.tol)
        self.points = [
            torch.tensor(
                np.column_stack([o.points.get(c, np.full(len(o.rows), domain[c][0])) for c in domain]),
                device=task.device,
            )
            for o in experiment.observed
        ]

    def tighten(self, factor: float) -> None:
        self.target /= factor

    def keep_below(self, misfit: float) -> None:
        if self.target > 0.3 * misfit:
            self.target = 0.15 * misfit

    def is_cheap(self, prediction: Prediction) -> bool:
        return len(self.experiment.statement.domain) == 1

    def adapted(self, prediction: Prediction) -> Prediction:
        state = prediction.state[0]
        if state.layout.target == self.target:
            return prediction
        return self._grown(_Setting(self, prediction.values), state.layout, state.networks)

    def sharpened(self, prediction: Prediction) -> Prediction:
        self._strict, (state, motion) = True, prediction.state
        if motion and not self._unmet(prediction.values, motion[1]):
            return prediction
        return self._read(_Setting(self, prediction.values), state)

    def _unmet(self, values: Values, shares: Tensor) -> list[tuple[str, int]]:
        """The constants that the units cannot follow, such as a diffusivity that shapes a corner's singular form."""
        places = [(name, columns.start) for name, columns in columns_of(values).items() if not callable(values[name])]
        return [(name, column) for name, column in places if shares[column] > _UNMET]

    def _retrained(self, values: Values) -> Floats:
        return self.predict(values).fitted

    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        setting = _Setting(self, values)
        if near is None:
            return self._fresh(setting)
        state, motion = near.state
        physics, networks = setting.physics(state), state.networks
        if motion:
            change = networks.weights.new_tensor(flattened(values) - flattened(near.values))
            networks = networks.with_weights(networks.weights + motion[0] @ change)
        collocation = setting.collocation(state.layout)
        networks = self._trained(physics, networks, collocation.residuals.linear)
        if (residual := collocation.measure(networks)) <= _SLACK * max(state.layout.target, state.layout.usual):
            return self._read(setting, replace(state, networks=networks, physics=physics))
        # A corner's singular form was made for other values, and so were the windows.
        reusable = residual < 0.1 and not state.layout.windows and all(t.factor is None for _, t in networks.terms)
        return self._grown(setting, state.layout, networks) if reusable else self._fresh(setting)

    def _fresh(self, setting: _Setting) -> Prediction:
        march = WindowMarch(setting.formulation, impatient(self.task, _PATIENCE))
        try:
            for target in sorted({max(self.target, _FIRST_TARGET), self.target}, reverse=True):
                march.refine(target, 1.0)
        except Stalled as stall:
            raise Unsolvable(str(stall).rstrip(".")) from None
        networks, windows, scales = march.whole()
        return self._settled(setting, _Layout(windows, scales, self.target, march.residual), networks)

    def _grown(self, setting: _Setting, layout: _Layout, networks: Networks) -> Prediction:
        statement = setting.formulation.statement
        limits = UnitBudget(UnitBudget.usual(len(statement.domain), len(statement.fields)).most)
        if layout.windows:
            return self._fresh(setting)
        grown = GreedyEnrichment(setting.collocation(layout), self.task).fit(networks, self.target, limits)
        if grown.outcome is not Termination.MET:
            return self._fresh(setting)
        return self._settled(setting, replace(layout, target=self.target, usual=grown.residual), grown.model)

    def _settled(self, setting: _Setting, layout: _Layout, networks: Networks) -> Prediction:
        """Draws the points that stay until the network next grows."""
        collocation = setting.collocation(layout)
        physics = collocation.draw(networks, added=len(networks.weights) // 2)
        known = [id(relation) for relation in collocation.statement.relations]
        networks = self._trained(physics, networks, collocation.residuals.linear)
        layout = replace(layout, usual=max(layout.usual, collocation.measure(networks) / 2))
        return self._read(
            setting, _State(layout, networks, physics, [known.index(id(p.relation)) for p in physics.parts])
        )

    def _trained(self, physics: CollocationBatch, networks: Networks, linear: bool) -> Networks:
        last = np.inf
        for _ in range(1 if linear else _NEWTON_STEPS):
            self.task.tick(f"fitting with {len(networks.weights)} units")
            found = physics.linearise(networks.fields)
            if not (size := float(found.residual.norm())) < 0.7 * last:
                break
            matrix, last = found.columns(networks.terms), size
            wanted = (matrix @ networks.weights - found.residual)[:, None]
            networks = networks.with_weights(self._least_squares(matrix, wanted)[:, 0])
        return networks

    def _least_squares(self, matrix: Tensor, targets: Tensor) -> Tensor:
        count, norms = matrix.shape[1], matrix.norm(dim=0)
        norms = norms.maximum(1e-6 * norms.median()).clamp(min=1e-150)
        ridge = max(1e-14, 1e-6 * self.target) * torch.eye(count, count + targets.shape[1], device=matrix.device)
        upper = torch.linalg.qr(torch.cat([torch.cat([matrix / norms, targets], 1), ridge]), mode="r")[1][:count]
        return torch.linalg.solve_triangular(upper[:, :count], upper[:, count:], upper=True) / norms[:, None]

    def _read(self, setting: _Setting, state: _State) -> Prediction:
        # Once derived: the weights' motion with the unknowns, and the share of each one's effect that this leaves.
        fields, motion = state.networks.fields, list[Tensor]()
        fitted = torch.cat([part.linearise(fields).residual for part in setting.readings.chunks(_ROWS_AT_ONCE)])
        if not fitted.isfinite().all():
            raise Unsolvable("an observed expression has no finite value")

        def derive() -> Floats:
            forcing, direct = self._by_unknowns(setting, state)
            matrix = state.physics.linearise(fields).columns(state.networks.terms)
            motion.append(self._least_squares(matrix, -forcing))
            motion.append((matrix @ motion[0] + forcing).norm(dim=0) / forcing.norm(dim=0))
            chunks = setting.readings.chunks(_ROWS_AT_ONCE)
            carried = [part.linearise(fields).columns(state.networks.terms) @ motion[0] for part in chunks]
            jacobian = (torch.cat(carried) + direct).cpu().numpy()
            for name, column in self._unmet(setting.values, motion[1]) if self._strict else ():
                unknown = setting.user.unknowns[name]
                jacobian[:, column] = central_difference(self._retrained, setting.values, unknown, _RETRAINING_STEP)
            return jacobian

        return Prediction(setting.values, fitted.cpu().numpy(), derive, (state, motion))

    def _by_unknowns(self, setting: _Setting, state: _State) -> Sequence[Tensor]:
        """The derivatives of the residuals, and of the readings, by the unknowns at fixed weights."""
        fields = {name: _Remembered(field) for name, field in state.networks.fields.items()}
        both = CollocationBatch([*state.physics.parts, *setting.readings.parts], state.physics.nodes)
        here, columns = both.linearise(fields).residual, []
        for name, value in setting.values.items():
            step = _STEP * size_of(setting.user.unknowns[name], value)
            if callable(value):
                for change in step * np.eye(value.size):
                    moved = {name: value.with_coefficients(value.coefficients.ravel() + change)}
                    columns.append((both.linearise(fields, moved).residual - here) / step)
                continue
            # A trial function is made for the values, so the problem is formulated again.
            ends = []
            for other in (_Setting(self, {**setting.values, name: value + sign * step}) for sign in (1, -1)):
                ends.append(replace(both, parts=[*other.physics(state).parts, *other.readings.parts]).linearise(fields))
            columns.append((ends[0].residual - ends[1].residual) / (2 * step))
        return torch.stack(columns, 1).split([len(state.physics.points), len(setting.readings.points)])
