"""The method of lines for one set of networks: their normal equations, stepper, error indicator and energies.

All of it is made anew whenever the networks grow.

`trials` has each field's ansatz, the formula around its network that builds in boundary values. A gradient flow's
energy is a quadratic part plus a bulk part, the integral of a potential. In the `stabilised` method a scalar auxiliary
variable (SAV) follows the bulk part, and stands for it in the modified energy. The force is then multiplied by the gain
exp((auxiliary - bulk) / unit). `space.reading` compiles a field for evaluation on the grid.
"""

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
from pdsl.solvers.evolution.architectures import AdaptiveBasis, Architecture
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
    """A state, with what larger networks must know of those that reached it. `unit` is the energy in the SAV gain."""

    networks: Mapping[str, TensorProductNetwork | Perceptron]
    state: WeightState
    unit: float
    drift: float  # of the auxiliary variable from the bulk energy
    surface: float  # the boundary's share of the quadratic energy


class SemiDiscretisation:
    """Networks of one architecture, ready to be stepped from their `first` state at that time.

    That state is fitted to an `earlier` one, or else to the initial values, within the error `allowed` in each field.
    """

    def __init__(
        self,
        job: EvolutionSetup,
        architecture: Architecture,
        time: float,
        allowed: Mapping[str, float],
        earlier: StateTransfer | None = None,
    ) -> None:
        """Builds the networks and their equations, fits the first state, and chooses the stepper. Only a basis that
        can grow has an `indicator`, and only a gradient flow has `energies`.
        """
        self.job = job
        self.architecture = architecture
        self.space = architecture.space(job.trials, job.task)
        flow = job.flow
        options = job.options
        residuals = {name: equation.residual for name, equation in job.form.equations.items()}
        if flow and options.stabilised:
            residuals[flow.field] = with_gain(job.form.equations[flow.field], flow)
        self.system = NormalEquations(self.space, residuals)
        targets = self._taken_over(earlier) if earlier else self._initial_values()
        before = earlier.state.weights if earlier else None
        self.first = WeightState(time, fitted(self.system, time, targets, allowed, job.task, before))
        self.indicator = (
            TruncationIndicator(architecture, self.system) if isinstance(architecture, AdaptiveBasis) else None
        )
        self.energies: SavEnergies | None = None
        self.unit: float = earlier.unit if earlier else 1.0
        if flow:
            self._start_energies(flow, targets[flow.field], earlier)
        steering = self.energies if options.stabilised else None
        self.stepper = (
            EulerStepper(self.system, steering, options.linear_solver == "cg", options.damping or architecture.damping)
            if options.stepper == "euler"
            else RadauStepper(self.system, steering)
        )

    def values(self, state: WeightState) -> dict[str, Tensor]:
        """Each field at its quadrature points."""
        return {name: field.values(state.moment) for name, field in self.system.fields.items()}

    def record(self, state: WeightState) -> dict[str, float]:
        """The time and the energies of a state, for the report. It is empty unless the problem is a gradient flow."""
        if self.energies is None:
            return {}
        quadratic = self.energies.quadratic(state.moment)
        bulk = float(self.energies.bulk(state.moment)[0])
        record = {"times": state.time, "energy": quadratic + bulk}
        return record | {"modified_energy": quadratic + state.auxiliary} if self.job.options.stabilised else record

    def handover(self, state: WeightState) -> StateTransfer:
        """The state in the form from which other networks can take over."""
        drift = surface = 0.0
        if energies := self.energies:
            drift = state.auxiliary - float(energies.bulk(state.moment)[0])
            surface = energies.quadratic(state.moment) - energies.interior(state.moment)
        return StateTransfer(self.space.networks, state, self.unit, drift, surface)

    def _start_energies(self, flow: GradientFlow, values: Tensor, earlier: StateTransfer | None) -> None:
        """Sets up the energies and the auxiliary variable, so that both carry on from the earlier networks'."""
        if not earlier:
            volume = float(self.space.volumes(self.space.everywhere(flow.field)).sum())
            self.unit = reach_of(self.job.form.statement, flow, values.cpu().numpy()).unit_density * volume
        self.energies = SavEnergies(self.system, flow, self.unit)
        moment = self.first.moment
        bulk = float(self.energies.bulk(moment)[0])
        if self.system.conditions:
            self.energies.hold(moment, self.energies.quadratic(moment) + (earlier.surface if earlier else 0.0))
        self.first = replace(self.first, auxiliary=bulk + (earlier.drift if earlier else 0.0))

    def _initial_values(self) -> dict[str, Tensor]:
        """The fields' initial values at their quadrature points."""
        form = self.job.form
        targets = {}
        for name, start in form.starts.items():
            points = dict(zip(form.axes, np.ix_(*self.space.points(self.space.everywhere(name)))))
            values = evaluate(form.statement, start, {}, {**points, TIME: form.statement.domain[TIME][0]})
            if not np.isfinite(values).all():
                raise ProblemError(f"The initial value of {name} is not finite everywhere.")
            targets[name] = self.space.tensor(values)[None]
        return targets

    def _taken_over(self, earlier: StateTransfer) -> dict[str, Tensor]:
        """The fields of the earlier networks, at the present quadrature points."""
        old = NetworkSpace(self.job.form, self.job.trials, earlier.networks, self.space.rules)
        state = earlier.state
        return {
            name: old.reading(JetVariable(name)).values(state.moment.times, state.weights[None])
            for name in old.networks
        }
