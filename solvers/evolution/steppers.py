"""One step of the weights: Radau collocation, which is implicit in the network's output, or forward Euler."""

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
from pdsl.solvers.evolution.shifted_solver import ShiftedSolver

_RADAU = radau(4)
_NEWTON_AIM = 0.01  # of the error allowed in a step
_NEWTON_DAMPING = 1e-14
_POWER_ITERATIONS = 20
_SLOW = 0.1  # a contraction at which the Jacobian is worth renewing


@dataclass(frozen=True)
class WeightState:
    time: float
    weights: Tensor
    auxiliary: float = 0.0

    @property
    def moment(self) -> StateBatch:
        return StateBatch(self.weights.new_tensor([self.time]), self.weights[None])


@dataclass(frozen=True)
class WeightStep:
    """`weights` has a row for each node of the step. `error` is 1 where it is just what is allowed."""

    weights: Tensor
    auxiliary: float
    error: float = 0.0


def size_of(system: NormalEquations, change: Tensor, allowed: Mapping[str, float]) -> float:
    """What a change of a lattice's weights does to the worst field, beside what is allowed."""
    sizes = [
        system.rms(name, system.space.reading(JetVariable(name)).learnt(change)) / allowed[name] for name in allowed
    ]
    return float(np.max(sizes))


class RadauStepper:
    """Solves for all stages by Gauss-Newton, and keeps the Jacobian and its factors while they converge quickly."""

    nodes: Nodes = _RADAU.nodes

    def __init__(self, system: NormalEquations, energies: SavEnergies | None) -> None:
        self._system, self._energies, space = system, energies, system.space
        self._method = _RADAU.like(space.first_weights)
        self._hair = nudge(*space.form.statement.domain[TIME])
        self._last: tuple[Tensor, float] | None = None
        self._factored, self._stale = 0.0, True

    def take(self, state: WeightState, step: float, allowed: Mapping[str, float]) -> WeightStep | None:
        """None if the iteration fails."""
        for fresh in (True,) if self._stale else (False, True):
            if taken := self._attempt(state, step, allowed, fresh):
                return taken
        self._last = None
        return None

    def _attempt(self, state: WeightState, step: float, allowed: Mapping[str, float], fresh: bool) -> WeightStep | None:
        system, guess = self._system, self._guess(state, step)
        times = system.space.tensor(state.time + step * _RADAU.fractions)
        times[-1] -= min(self._hair, step / 100)  # so that a step sees its own side of a break
        starts = cache(lambda reading: reading.values(state.moment.times, state.weights[None]))

        def rates(weights: Tensor, reading: FieldDerivative) -> Tensor:
            return torch.tensordot(self._method.derivative / step, reading.values(times, weights) - starts(reading), 1)

        def staged(increments: Tensor) -> tuple[StateBatch, float]:
            moment = StateBatch(times, state.weights + increments, partial(rates, state.weights + increments))
            if self._energies is None:
                return moment, 0.0
            gains, auxiliary = self._energies.collocated(
                moment, state.auxiliary, step * np.linalg.inv(_RADAU.derivative)
            )
            return replace(moment, gain=times.new_tensor(gains)), auxiliary

        if fresh or abs(step - self._factored) > 1e-9 * step:
            ahead = state.weights + guess
            self._factor(
                StateBatch(times[1:2], ahead[1:2], lambda item: rates(ahead, item)[1:2], times.new_ones(1)), step
            )

        def correct(increments: Any) -> Any:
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
            if name not in system.space.form.starts:
                weights[0, columns] = times.new_tensor(_RADAU.back_to_start) @ moment.weights[:, columns]
        self._last = weights, step
        return WeightStep(
            weights, auxiliary, size_of(system, times.new_tensor(to_legendre(self.nodes)[-1:]) @ weights, allowed)
        )

    def _guess(self, state: WeightState, step: float) -> Tensor:
        if self._last is None or not torch.equal(self._last[0][-1], state.weights):
            return state.weights.new_zeros(_RADAU.stages, len(state.weights))
        weights, before = self._last
        return weights.new_tensor(_RADAU.extrapolate(weights.cpu().numpy(), step / before, np.ones(1)))

    def _factor(self, moment: StateBatch, step: float) -> None:
        equations = self._system.linearised(self._system.equation_rows(moment).values(), moment)
        mass, stiffness = equations.by_rates(True), equations.by_rates(False)
        size = mass.size / step + stiffness.size
        rest = stiffness + self._system.condition_rows(moment, size)
        pencil = ShiftedSolver(mass, rest, list(_RADAU.shifts / step), _NEWTON_DAMPING * size, accuracy=1e-2)
        self._rows, self._solve, self._factored = rest.rows, self._method.decoupled(pencil.solve), step


class EulerStepper:
    """W' comes from the damped normal equations. The rows of conditions ask that these hold after the step."""

    nodes: Nodes = (-1.0, 1.0)

    def __init__(self, system: NormalEquations, energies: SavEnergies | None, iterative: bool, damping: float) -> None:
        self._system, self._energies, self._iterative, self._damping = system, energies, iterative, damping
        self._last = torch.zeros_like(system.space.first_weights)

    def take(self, state: WeightState, step: float, allowed: Mapping[str, float]) -> WeightStep | None:
        """None if the weights do not stay finite."""
        moment, gain, energies = state.moment, 1.0, self._energies
        if energies:
            gain = float(energies.gain(state.auxiliary, energies.bulk(moment))[0])
        moment = replace(moment, gain=moment.times.new_tensor([gain]))
        (weights,) = explicit.euler(lambda *_: [self._velocity(moment, step)], state.time, [state.weights], step)
        work = energies.work(moment, StateBatch(moment.times, weights[None])) if energies else 0.0
        finite = bool(weights.isfinite().all()) and np.isfinite(gain * work)
        return WeightStep(torch.stack([state.weights, weights]), state.auxiliary - gain * work) if finite else None

    def longest_stable_step(self, state: WeightState) -> float:
        """For a lattice, by power iteration on the linearised equations."""
        system, moment = self._system, replace(state.moment, gain=state.weights.new_ones(1))
        equations = system.linearised(system.equation_rows(moment).values(), moment)
        mass, stiffness = equations.by_rates(True), equations.by_rates(False)
        pencil = ShiftedSolver(
            mass, system.condition_rows(moment, mass.size), [1.0], self._damping * mass.size, accuracy=1e-6
        )
        direction = system.space.tensor(np.random.default_rng(0).standard_normal((1, system.count)))
        for _ in range(_POWER_ITERATIONS):
            before = direction / direction.norm()
            direction = pencil.solve(stiffness.times(before))
        growing = (before * direction).sum() < -0.5 * direction.norm()  # as the solution itself does, at any step
        return np.inf if growing else float(2 / direction.norm())

    def _velocity(self, moment: StateBatch, step: float) -> Tensor:
        system = self._system
        gram = system.linearised(system.equation_rows(moment).values(), moment, of_rates=True)
        conditions, damping = system.condition_rows(moment, gram.size), self._damping * gram.size
        later = replace(moment, times=moment.times + step * (1 - 1e-9))
        pull = -(system.projected(gram.rows, moment) + system.projected(conditions.rows, later) / step)
        if not self._iterative:
            return ShiftedSolver(gram, conditions, [1.0], damping, accuracy=1e-8).solve(pull)[0]
        self._last = conjugate_gradients((gram + conditions).dense(damping), pull[0], self._last.nan_to_num())
        return self._last
