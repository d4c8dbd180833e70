"""One set of networks at work: everything that must be made anew when they grow."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.evolution.ansatz import Ansatz
from pdsl.compiler.evolution.form import EvolutionForm
from pdsl.compiler.evolution.normal_equations import NormalEquations
from pdsl.compiler.evolution.space import NetworkSpace
from pdsl.compiler.gradient_flow import GradientFlow, reach_of
from pdsl.fields.perceptron import Perceptron
from pdsl.fields.tensor_product import TensorProductNetwork
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable
from pdsl.solvers.base import Task
from pdsl.solvers.evolution.architectures import AdaptiveBasis, DenseArchitecture
from pdsl.solvers.evolution.indicator import TruncationIndicator
from pdsl.solvers.evolution.methods import Ednn
from pdsl.solvers.evolution.projection import fitted
from pdsl.solvers.evolution.sav import SavEnergies, with_gain
from pdsl.solvers.evolution.steppers import EulerStepper, RadauStepper, WeightState


@dataclass(frozen=True)
class EvolutionSetup:
    """What stays the same throughout a solve. `flow` is None unless the problem is a gradient flow."""

    form: EvolutionForm
    trials: Mapping[str, Ansatz]
    flow: GradientFlow | None
    options: Ednn
    task: Task


@dataclass(frozen=True)
class StateTransfer:
    """A state, with what the next stage must know of the one that reached it."""

    networks: Mapping[str, TensorProductNetwork | Perceptron]
    state: WeightState
    unit: float
    drift: float  # of the auxiliary variable from the bulk energy
    surface: float  # the boundary's share of the quadratic energy


class SemiDiscretisation:
    """Takes over from an `earlier` stage, or else starts from the initial values."""

    def __init__(
        self,
        job: EvolutionSetup,
        layout: AdaptiveBasis | DenseArchitecture,
        time: float,
        allowed: Mapping[str, float],
        earlier: StateTransfer | None = None,
    ) -> None:
        self.job, self.layout, flow, options = job, layout, job.flow, job.options
        self.space = layout.space(job.trials, job.task)
        residuals = {name: equation.residual for name, equation in job.form.equations.items()}
        if flow and options.stabilised:
            residuals[flow.field] = with_gain(job.form.equations[flow.field], flow)
        self.system = NormalEquations(self.space, residuals)
        targets = self._taken_over(earlier) if earlier else self._initial_values(time)
        before = earlier.state.weights if earlier else None
        self.first = WeightState(time, fitted(self.system, time, targets, allowed, job.task, before))
        self.watch = TruncationIndicator(layout, self.system) if isinstance(layout, AdaptiveBasis) else None
        self.energies: SavEnergies | None = None
        self.unit: float = earlier.unit if earlier else 1.0
        if flow:
            self._start_energies(flow, targets[flow.field], earlier)
        steering = self.energies if options.stabilised else None
        self.stepper = (
            EulerStepper(self.system, steering, options.linear_solver == "cg", options.damping or layout.damping)
            if options.stepper == "euler"
            else RadauStepper(self.system, steering)
        )

    def values(self, state: WeightState) -> dict[str, Tensor]:
        return {name: field.values(state.moment) for name, field in self.system.fields.items()}

    def record(self, state: WeightState) -> dict[str, float]:
        if self.energies is None:
            return {}
        quadratic, bulk = self.energies.quadratic(state.moment), float(self.energies.bulk(state.moment)[0])
        record = {"times": state.time, "energy": quadratic + bulk}
        return record | {"modified_energy": quadratic + state.auxiliary} if self.job.options.stabilised else record

    def handover(self, state: WeightState) -> StateTransfer:
        drift = surface = 0.0
        if energies := self.energies:
            drift = state.auxiliary - float(energies.bulk(state.moment)[0])
            surface = energies.quadratic(state.moment) - energies.interior(state.moment)
        return StateTransfer(self.space.networks, state, self.unit, drift, surface)

    def _start_energies(self, flow: GradientFlow, values: Tensor, earlier: StateTransfer | None) -> None:
        if not earlier:
            volume = float(self.space.volumes(self.space.everywhere(flow.field)).sum())
            self.unit = reach_of(self.job.form.statement, flow, values.cpu().numpy()).unit_density * volume
        self.energies, moment = SavEnergies(self.system, flow, self.unit), self.first.moment
        bulk, quadratic, drift = float(self.energies.bulk(moment)[0]), self.energies.quadratic(moment), 0.0
        if earlier:
            drift, quadratic = earlier.drift, quadratic + earlier.surface
        if self.system.conditions:
            self.energies.hold(moment, quadratic)
        self.first = replace(self.first, auxiliary=bulk + drift)

    def _initial_values(self, time: float) -> dict[str, Tensor]:
        form, targets = self.job.form, {}
        for name, start in form.starts.items():
            points = dict(zip(form.axes, np.ix_(*self.space.points(self.space.everywhere(name)))))
            values = evaluate(form.statement, start, {}, {**points, TIME: form.statement.domain[TIME][0]})
            if not np.isfinite(values).all():
                raise ProblemError(f"The initial value of {name} is not finite everywhere.")
            targets[name] = self.space.tensor(values)[None]
        return targets

    def _taken_over(self, earlier: StateTransfer) -> dict[str, Tensor]:
        old, state = NetworkSpace(self.job.form, self.job.trials, earlier.networks, self.space.rules), earlier.state
        return {
            name: old.reading(JetVariable(name)).values(state.moment.times, state.weights[None])
            for name in old.networks
        }
