"""The gradient of anything computed from a batch's values by its parameters, for torch's reverse mode.

A run is the solution for one set of parameter values. Torch hands back `weights`, the derivatives of its scalar by each
value, and each run's weighted sum is then differentiated. One adjoint solve does that for all parameters: Giles and
Pierce, An introduction to the adjoint approach to design, Flow, Turbulence and Combustion 65 (2000). Where the discrete
equations have no such derivative, as when a parameter moves a boundary, whole solves are differenced.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pdsl.compiler.orders import Unsupported
from pdsl.fields.base import Floats
from pdsl.language.build import lower_statement
from pdsl.language.errors import ConvergenceError, ProblemError
from pdsl.language.experiments import Experiment, Observed
from pdsl.language.scope import Scope
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable
from pdsl.numerics.threads import one_blas_thread
from pdsl.solvers.base import OutOfTime, Solver, Stalled, Task
from pdsl.solvers.batches.parameters import described, rebuilt, run_count, source_with
from pdsl.solvers.batches.points import Axes, OutputPoints
from pdsl.solvers.classical import ClassicalSolver
from pdsl.solvers.inverse.discrete_model import DiscreteModel
from pdsl.solvers.inverse.forward_model import Prediction, Unsolvable
from pdsl.solvers.inverse.structure import at_generic_values, moves_a_place
from pdsl.solvers.methods import choose
from pdsl.solvers.solving import solve

ByField = Mapping[str, Floats]

_TIGHTENING = 30.0  # between the two accuracies whose gradients must agree
_ROUNDS = 4  # of tightening
_SLACK = 10.0  # times tol: the relative error of a gradient by adjoints, since a derivative loses about a digit
_DIFFERENCE_SLACK = 200.0  # and of the coarser of two difference quotients, most of which extrapolation removes
_STEP = 0.3  # of a parameter's size, times the cube root of the solves' tolerance
_CHEAP_SHARE = 0.01  # of tol, to which those solves go where that costs little


def with_gradients(
    values: Mapping[str, torch.Tensor], tensors: Mapping[str, torch.Tensor], batch: "BatchGradient"
) -> dict[str, torch.Tensor]:
    """The values, as functions of these parameters in torch's graph."""
    inputs = [tensor.broadcast_to(run_count(batch.parameters)) for tensor in tensors.values()]
    return dict(zip(values, _Solved.apply(batch, list(values.values()), *inputs)))


class _Solved(torch.autograd.Function):
    """The node of torch's graph from the parameters to the fields' values, which have been found already."""

    @staticmethod
    def forward(context: Any, batch: "BatchGradient", values: list[torch.Tensor], *inputs: torch.Tensor) -> Any:
        context.batch = batch
        context.places = [(tensor.device, tensor.dtype) for tensor in inputs]
        return tuple(part.clone() for part in values)

    @staticmethod
    def backward(context: Any, *weights: torch.Tensor) -> Any:
        if torch.is_grad_enabled():
            raise ProblemError("solve_batch has first derivatives only. Leave out create_graph.")
        batch = context.batch
        gradients = batch({name: part.cpu().numpy() for name, part in zip(batch.values, weights)})
        return None, None, *(torch.from_numpy(row).to(*place) for row, place in zip(gradients.T, context.places))


@dataclass(frozen=True)
class BatchGradient:
    """Takes weights on a solved batch's `values` to the derivatives by the parameters in `names`, as (runs, names)."""

    statement: Statement
    parameters: Mapping[str, Floats]  # all that were given, with one value a run
    names: Sequence[str]
    axes: Axes
    values: ByField
    method: str | Solver
    task: Task
    max_seconds: float  # for each backward pass

    def __call__(self, weights: ByField) -> Floats:
        task = replace(self.task, deadline=time.monotonic() + self.max_seconds)
        gradients = np.zeros((run_count(self.parameters), len(self.names)))
        adjoints: dict[tuple[Any, ...], _Adjoints | None] = {}
        for run in range(len(gradients)):
            own = {name: np.where(np.isnan(self.values[name][run]), 0.0, part[run]) for name, part in weights.items()}
            if not any(part.any() for part in own.values()):
                continue
            if not all(np.isfinite(part).all() for part in own.values()):
                gradients[run] = np.nan
                continue
            total = _WeightedSum(self, run, own)
            key = (*total.fixed.values(), *(np.flatnonzero(part).tobytes() for part in own.values()))
            try:
                with one_blas_thread(), np.errstate(all="ignore"):
                    if key not in adjoints:
                        adjoints = {key: _Adjoints.of(total, task)}
                    gradients[run] = _gradient(total, adjoints[key], task)
            except OutOfTime:
                message = f"the gradient ran out of its {self.max_seconds:g} s. Allow a larger max_seconds."
                raise ConvergenceError(message) from None
        return gradients


@dataclass(frozen=True)
class _WeightedSum:
    """The sum of one run's values, each times its weight."""

    batch: BatchGradient
    run: int
    weights: ByField

    @property
    def varied(self) -> dict[str, float]:
        return {name: float(self.batch.parameters[name][self.run]) for name in self.batch.names}

    @property
    def fixed(self) -> dict[str, float]:
        return {name: float(own[self.run]) for name, own in self.batch.parameters.items() if name not in self.varied}

    @property
    def sizes(self) -> Floats:
        """A typical size of each varied parameter. Zero has none, so the batch's or the problem's own stands in."""
        given, own = self.batch.parameters, self.batch.statement.parameters
        return np.abs([value or np.abs(given[name]).max() or own[name] or 1.0 for name, value in self.varied.items()])

    @property
    def scale(self) -> float:
        """By how much the sum would change if each value were off by its field's whole variation."""
        total = 0.0
        for name, weights in self.weights.items():
            if weights.any():
                values = self.batch.values[name][self.run]
                total += float(np.abs(weights).sum() * (np.nanstd(values) or np.nanmax(np.abs(values))))
        return total

    def terms(self, values: ByField) -> Floats:
        """Of one run's values, or of the weights, those that have a weight, as one vector."""
        return np.concatenate([np.asarray(values[name])[own != 0] for name, own in self.weights.items()])

    def agree(self, finer: Floats, coarser: Floats, slack: float) -> bool:
        """Whether two gradients are the same to `slack` times tol, or to what tol leaves of the sum itself."""
        allowed = slack * self.batch.task.tol * (np.abs(finer) + self.scale / self.sizes / _SLACK)
        return bool((np.abs(finer - coarser) <= allowed).all())


def _gradient(total: _WeightedSum, adjoints: "_Adjoints | None", task: Task) -> Floats:
    """The derivatives of the sum by the varied parameters. Raises ConvergenceError if they do not settle."""
    if adjoints and (found := adjoints.gradient(total)) is not None:
        return found
    solver = choose(total.batch.statement, total.batch.method)
    tol = task.tol * (_CHEAP_SHARE if solver.beats_tol_cheaply(total.batch.statement) else 1.0)
    for _ in range(_ROUNDS - 1):
        pairs = [_difference_quotients(total, index, replace(task, tol=tol)) for index in range(len(total.varied))]
        finer, coarser = np.transpose(pairs)
        if total.agree(finer, coarser, _DIFFERENCE_SLACK):
            return np.asarray(finer)
        tol /= _TIGHTENING
    raise ConvergenceError(
        f"the gradient of {described(total.batch.parameters, total.run)} does not settle as the solves are refined. "
        "The values may not be differentiable there."
    )


class _Adjoints:
    """Two forward models of different accuracy, which serve all runs that differ only in the varied parameters."""

    def __init__(self, models: list[DiscreteModel]) -> None:
        self._models = models
        self._latest: list[Prediction | None] = [None, None]

    @classmethod
    def of(cls, total: _WeightedSum, task: Task) -> "_Adjoints | None":
        """The models for this sum's points, or None if the discrete equations have no derivative by the parameters."""
        original = total.batch.statement
        guesses = {name: original.parameters[name] for name in original.unknowns if name not in original.functions}
        source = source_with(original.source, guesses | total.fixed | total.varied)
        if source["unknowns"] or original.kinds:
            return None
        source["parameters"] = {name: text for name, text in source["parameters"].items() if name not in total.varied}
        starts = zip(total.varied.items(), total.sizes.tolist())
        source["unknowns"] = {name: {"guess": repr(value or size)} for (name, value), size in starts}
        with suppress(ProblemError, Unsupported):  # a parameter may stand where no unknown can
            statement = lower_statement(Scope(source))
            solver = choose(at_generic_values(statement), total.batch.method)
            if isinstance(solver, ClassicalSolver) and not moves_a_place(statement):
                experiment = Experiment({}, statement, _weighted_points(total))
                coarser, finer = (solver.forward_model(experiment, task) for _ in range(2))
                if isinstance(coarser, DiscreteModel) and isinstance(finer, DiscreteModel):
                    coarser.tighten(max(coarser.target / (_SLACK * task.tol), 1.0))
                    finer.tighten(finer.target / coarser.target * _TIGHTENING)
                    return cls([coarser, finer])
        return None

    def gradient(self, total: _WeightedSum) -> Floats | None:
        """The gradient, once both models agree on it and on the run's own values. None if they never do."""
        weights = total.terms(total.weights)
        expected = total.terms({name: values[total.run] for name, values in total.batch.values.items()})
        with suppress(Unsolvable, Stalled):
            for _ in range(_ROUNDS):
                coarser, finer = (self._predicted(index, total.varied, weights) for index in range(2))
                # A nonlinear problem may have other solutions, whose gradient is not this run's.
                gap = np.abs(weights) @ np.abs(finer.fitted - expected)
                is_this_run = gap <= _SLACK * total.batch.task.tol * total.scale
                if is_this_run and total.agree(finer.jacobian[0], coarser.jacobian[0], _SLACK):
                    return np.asarray(finer.jacobian[0])
                self._models[0].tighten(_TIGHTENING**2)
                self._models.reverse()
                self._latest = [finer if is_this_run else None, None]
        return None

    def _predicted(self, index: int, values: Mapping[str, float], weights: Floats) -> Prediction:
        """One model's prediction, on its last mesh and steps if they still serve."""
        model = self._models[index]
        model.weights = weights[:, None]
        try:
            found = model.adapted(model.predict(values, self._latest[index]))
        except Unsolvable:
            found = model.predict(values)
        self._latest[index] = found
        return found


def _weighted_points(total: _WeightedSum) -> tuple[Observed, ...]:
    """The points that have a weight, as if each field were measured there."""
    observed = []
    for name, weights in total.weights.items():
        if count := np.count_nonzero(weights):
            coordinates = total.batch.statement.fields[name]
            points = {c: total.batch.axes[c][indices] for c, indices in zip(coordinates, np.argwhere(weights).T)}
            observed.append(Observed(name, JetVariable(name).symbol, np.arange(count), points, np.zeros(count)))
    return tuple(observed)


def _difference_quotients(total: _WeightedSum, index: int, task: Task) -> tuple[float, float]:
    """The sum's derivative by one parameter: extrapolated from steps of two lengths, and from the shorter alone.

    A point that leaves the domain on one side is differenced on the other.
    """
    batch, name = total.batch, total.batch.names[index]
    step = _STEP * task.tol ** (1 / 3) * total.sizes[index]

    def solved(steps: int) -> Floats:
        """The weighted points' values with the parameter moved by so many steps. NaN where there are none."""
        moved = {**batch.parameters, name: batch.parameters[name] + steps * step}
        try:
            statement = rebuilt(batch.statement, moved, total.run)
        except ProblemError:  # as for a length below zero
            return np.full(len(weights), np.nan)
        task.tick("differentiating")
        fields = solve(statement, batch.method, tol=task.tol, max_seconds=task.seconds_left).fields
        output = OutputPoints(statement, batch.axes)
        return total.terms({field: output.values_of(field, fields[field]) for field in total.weights})

    weights = total.terms(total.weights)
    at = {steps: solved(steps) for steps in (-2, -1, 1, 2)}
    plain = (at[1] - at[-1]) / (2 * step)
    extrapolated = (4 * plain - (at[2] - at[-2]) / (4 * step)) / 3
    if np.isnan(extrapolated).any():
        at[0] = solved(0)
        for side in (1, -1):
            one_sided = side * (at[side] - at[0]) / step
            plain = np.where(np.isnan(extrapolated), one_sided, plain)
            better = 2 * one_sided - side * (at[2 * side] - at[0]) / (2 * step)
            extrapolated = np.where(np.isnan(extrapolated), better, extrapolated)
    return float(weights @ extrapolated), float(weights @ plain)
