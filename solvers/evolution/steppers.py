"""One step of the weights: Radau IIA collocation, which is implicit in the network's output, or forward Euler.

The schemes and the iteration for the stages are those of `numerics`. See Hairer and Wanner, Solving Ordinary
Differential Equations II (Springer, 1996), section IV.8.

The weights are those of the networks, and `system` holds their normal equations. A moment is a `StateBatch`: the
weights at one or more times. `allowed` is the absolute RMS error allowed in each field. A break is a time at which the
data switch, and a hair is a tiny offset that keeps to one side of it. `energies` are given in the scalar auxiliary
variable method, whose gain multiplies the force and depends on that `auxiliary` variable.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.compiler.evolution.normal_equations import NormalEquations
from pdsl.compiler.evolution.sampled import StateBatch
from pdsl.compiler.evolution.space import FieldDerivative
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable
from pdsl.numerics import explicit
from pdsl.numerics.krylov import conjugate_gradients
from pdsl.numerics.polynomials import Nodes, to_legendre
from pdsl.numerics.radau import radau, solve_stages
from pdsl.solvers.evolution.sav import SavEnergies
from pdsl.solvers.evolution.shifted_solver import ROUNDING_DAMPING, ShiftedSolver

_RADAU = radau(4)  # of order 7, and 5 between the ends of a step
_NEWTON_AIM = 0.01  # of the error allowed in a step
_SLOW = 0.1  # a contraction at which the Jacobian is worth renewing
_SAME_STEP = 1e-9  # relative: steps that differ by less share their factors, and a time so near its end is inside one
_INSIDE = 0.01  # of a step: the most by which its last stage keeps clear of its end
_POWER_ITERATIONS = 20  # they find the largest rate to a few per cent
# The accuracies of linear solves. Newton's iteration makes up for a rough one, while Euler's step has only the one.
_NEWTON_ACCURACY = 1e-2
_POWER_ACCURACY = 1e-6
_EULER_ACCURACY = 1e-8


@dataclass(frozen=True)
class WeightState:
    """The weights of all networks at one time, with the scalar auxiliary variable if there is one."""

    time: float
    weights: Tensor
    auxiliary: float = 0.0

    @property
    def moment(self) -> StateBatch:
        """The state as a batch of one."""
        return StateBatch(self.weights.new_tensor([self.time]), self.weights[None])


@dataclass(frozen=True)
class WeightStep:
    """A step that was taken.

    `weights` has a row for each of its nodes, and `error` is 1 where it is just what is allowed.
    """

    weights: Tensor
    auxiliary: float
    error: float = 0.0


def size_of(system: NormalEquations, change: Tensor, allowed: Mapping[str, float]) -> float:
    """What a change of a linear network's weights does to the worst field, over the error allowed in that field."""
    sizes = [
        system.rms(name, system.space.reading(JetVariable(name)).learnt(change)) / allowed[name] for name in allowed
    ]
    return float(np.max(sizes))


class RadauStepper:
    """Solves for all stages by a simplified Newton iteration, and keeps its factors while it converges quickly."""

    nodes: Nodes = _RADAU.nodes

    def __init__(self, system: NormalEquations, energies: SavEnergies | None) -> None:
        """Starts with no factors and no earlier step, so that the first step linearises afresh."""
        self._system = system
        self._energies = energies
        self._method = _RADAU.like(system.space.first_weights)
        self._hair = nudge(*system.space.form.statement.domain[TIME])
        self._last: tuple[Tensor, float] | None = None  # the weights at the last step's nodes, and its length
        self._factored_step = 0.0
        self._stale = True

    def take(self, state: WeightState, step: float, allowed: Mapping[str, float]) -> WeightStep | None:
        """A step of that length, with the old factors or else with fresh ones. None if the iteration fails."""
        for fresh in (True,) if self._stale else (False, True):
            if taken := self._attempt(state, step, allowed, fresh):
                return taken
        self._last = None
        return None

    def _attempt(self, state: WeightState, step: float, allowed: Mapping[str, float], fresh: bool) -> WeightStep | None:
        """Iterates on the stages' increments of the weights. None if that does not converge."""
        system = self._system
        guess = self._guess(state, step)
        times = system.space.tensor(state.time + step * _RADAU.fractions)
        times[-1] -= min(self._hair, _INSIDE * step)  # so that a step sees its own side of a break
        starts = cache(lambda field: field.values(state.moment.times, state.weights[None]))

        def rates(weights: Tensor, field: FieldDerivative) -> Tensor:
            """The slope in time, at the stages, of the polynomial through a field derivative's values."""
            return torch.tensordot(self._method.derivative / step, field.values(times, weights) - starts(field), 1)

        def staged(increments: Tensor) -> tuple[StateBatch, float]:
            """The states at the stages, and the auxiliary variable at the end."""
            moment = StateBatch(times, state.weights + increments, partial(rates, state.weights + increments))
            if self._energies is None:
                return moment, 0.0
            integration = step * np.linalg.inv(_RADAU.derivative)
            gains, auxiliary = self._energies.collocated(moment, state.auxiliary, integration)
            return replace(moment, gain=times.new_tensor(gains)), auxiliary

        if fresh or abs(step - self._factored_step) > _SAME_STEP * step:
            ahead = state.weights + guess
            middle = slice(1, 2)  # the stage nearest to the middle of the step
            gain = times.new_ones(1)
            self._factor(
                StateBatch(times[middle], ahead[middle], lambda field: rates(ahead, field)[middle], gain), step
            )

        def correct(increments: Any) -> Any:
            """The simplified Newton correction of the increments, as (stages, weights)."""
            return self._solve(system.projected(self._rows, staged(increments)[0]))

        def size(correction: Any, _: Any) -> float:
            return size_of(system, correction, allowed)

        stages = solve_stages(correct, cast(Any, guess), size, _NEWTON_AIM, 1.0)
        self._stale = stages is None or stages.rate > _SLOW
        if stages is None:
            return None
        moment, auxiliary = staged(torch.as_tensor(stages.increments))
        weights = torch.cat([state.weights[None], moment.weights])
        for name, columns in system.space.columns.items():
            if name not in system.space.form.starts:  # an algebraic field has no value of its own at the start
                weights[0, columns] = times.new_tensor(_RADAU.back_to_start) @ moment.weights[:, columns]
        self._last = weights, step
        # The error is taken as the highest Legendre term of the step's polynomial.
        highest = times.new_tensor(to_legendre(self.nodes)[-1:]) @ weights
        return WeightStep(weights, auxiliary, size_of(system, highest, allowed))

    def _guess(self, state: WeightState, step: float) -> Tensor:
        """The increments that the last step's polynomial predicts, or zeros if that step did not end in this state."""
        if self._last is None or not torch.equal(self._last[0][-1], state.weights):
            return state.weights.new_zeros(_RADAU.stages, len(state.weights))
        weights, before = self._last
        return weights.new_tensor(_RADAU.extrapolate(weights.cpu().numpy(), step / before, np.ones(1)))

    def _factor(self, moment: StateBatch, step: float) -> None:
        """Linearises the equations in one state, and prepares the solver for the stages of a step of that length.

        `by_rates(True)` is the Jacobian by the weights' rates, and `by_rates(False)` that by the weights. A matrix's
        `size` is its largest diagonal entry, to which the conditions' penalty and the damping are scaled.
        """
        equations = self._system.linearised(moment)
        mass = equations.by_rates(True)
        stiffness = equations.by_rates(False)
        size = mass.size / step + stiffness.size
        rest = stiffness + self._system.condition_rows(moment, size)
        solver = ShiftedSolver(mass, rest, list(_RADAU.shifts / step), ROUNDING_DAMPING * size, _NEWTON_ACCURACY)
        self._rows = rest.rows
        self._solve = self._method.decoupled(solver.solve)
        self._factored_step = step


class EulerStepper:
    """Forward Euler, with W' from the damped normal equations. Their penalty makes conditions hold after the step."""

    nodes: Nodes = (-1.0, 1.0)

    def __init__(self, system: NormalEquations, energies: SavEnergies | None, iterative: bool, damping: float) -> None:
        """Keeps the settings. `iterative` asks for conjugate gradients in place of factors, and `damping` is added
        to the diagonal of the normal equations, relative to their largest entry.
        """
        self._system = system
        self._energies = energies
        self._iterative = iterative
        self._damping = damping
        self._last = torch.zeros_like(system.space.first_weights)  # velocity, from which conjugate gradients start

    def take(self, state: WeightState, step: float, allowed: Mapping[str, float]) -> WeightStep | None:
        """A step of that length, which has no estimate of its error. None if the weights do not stay finite."""
        energies = self._energies
        gain = float(energies.gain(state.auxiliary, energies.bulk(state.moment))[0]) if energies else 1.0
        moment = replace(state.moment, gain=state.weights.new_tensor([gain]))
        (weights,) = explicit.euler(lambda *_: [self._velocity(moment, step)], state.time, [state.weights], step)
        work = energies.work(moment, StateBatch(moment.times, weights[None])) if energies else 0.0
        finite = bool(weights.isfinite().all()) and np.isfinite(gain * work)
        return WeightStep(torch.stack([state.weights, weights]), state.auxiliary - gain * work) if finite else None

    def longest_stable_step(self, state: WeightState) -> float:
        """The stability limit of the step: two over the fastest rate of decay, which power iteration finds.

        It needs a tensor-product basis, and is infinite if the dominant mode grows.
        """
        system = self._system
        moment = replace(state.moment, gain=state.weights.new_ones(1))
        equations = system.linearised(moment)
        mass = equations.by_rates(True)
        stiffness = equations.by_rates(False)
        conditions = system.condition_rows(moment, mass.size)
        solver = ShiftedSolver(mass, conditions, [1.0], self._damping * mass.size, _POWER_ACCURACY)
        direction = system.space.tensor(np.random.default_rng(0).standard_normal((1, system.count)))
        for _ in range(_POWER_ITERATIONS):
            before = direction / direction.norm()
            direction = solver.solve(stiffness.times(before))
        # A direction that is turned round belongs to a mode that grows, as the solution itself does at any step.
        growing = (before * direction).sum() < -0.5 * direction.norm()
        return np.inf if growing else float(2 / direction.norm())

    def _velocity(self, moment: StateBatch, step: float) -> Tensor:
        """The derivative W' of the weights in time, such that the penalised conditions hold after that step."""
        system = self._system
        gram = system.linearised(moment, of_rates=True)
        conditions = system.condition_rows(moment, gram.size)
        damping = self._damping * gram.size
        later = replace(moment, times=moment.times + step * (1 - _SAME_STEP))
        pull = -(system.projected(gram.rows, moment) + system.projected(conditions.rows, later) / step)
        if not self._iterative:
            return ShiftedSolver(gram, conditions, [1.0], damping, _EULER_ACCURACY).solve(pull)[0]
        self._last = conjugate_gradients((gram + conditions).dense(damping), pull[0], self._last.nan_to_num())
        return self._last
