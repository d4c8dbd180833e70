"""One run from the first time to the last: the choice of steps, the growth of the network, and the energy's guard.

Steps follow the elementary controller of Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I
(Springer, 1993), section II.4.

The stage is the present `SemiDiscretisation`: the networks with their equations and stepper. A refit projects the state
on new networks, and an epoch is the steps taken with one set of them. A stop is a time on which a step must end, such
as a break, where the data switch. A hair is a tiny offset in time that keeps to one side of a break. A record holds the
energies of a gradient flow at one time. In the stabilised method the modified energy, in which the auxiliary variable s
stands for the potential's part, must never rise. The `memo` keeps what a checkpoint needs.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.discontinuities.breaks import all_switches, breaks, is_jump, nudge
from pdsl.compiler.evolution.space import NetworkSpace
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.fields.evolving import EvolvingField, WeightHistory
from pdsl.fields.formula import Formula
from pdsl.language.statement import TIME
from pdsl.results.work import Work
from pdsl.solvers.base import Stalled
from pdsl.solvers.evolution.architectures import AdaptiveBasis, Architecture
from pdsl.solvers.evolution.march_state import MarchState
from pdsl.solvers.evolution.semidiscretisation import EvolutionSetup, SemiDiscretisation, StateTransfer
from pdsl.solvers.evolution.steppers import EulerStepper, WeightState, WeightStep
from pdsl.solvers.memo import Memo

# The step controller.
_FIRST_STEPS = 8  # that would fill the run, unless the error asks for shorter ones
_ERROR_EXPONENT = -0.25  # the estimate grows with the fourth power of the step
_SAFETY = 0.8  # so that the next step is seldom rejected
_SHRINKING = (0.1, 0.7)  # the bounds on the factor after a rejection
_MOST_GROWTH = 5
_BLIND_GROWTH = 2  # of a step that has no estimate
_LEAST_GROWTH = 1.5  # a smaller gain is not worth new factors
_OVERSHOOT = 1e-6  # of a step, which is allowed so that rounding adds no further one before a stop
_EARLY = 10  # in this part of the run after a jump in the data, a larger error is allowed
_LOOSEST = 0.03  # relative error that this may lead to

# Signs of a blow-up.
_SHORTEST = 1e-12  # step, as a share of the run
_SHORTEST_IN_HAIRS = 100  # the same, in units of the rounding of time
_HURRIED = 1e-6  # of the run: steps this short, with a field that runs away, show a blow-up
_RUNAWAY = 1e3  # times a field's scale

# The guard on the energy.
_ROUNDING = 1e-12  # relative move of a state at rest
_STRAY = 1e-4  # of the unit of energy: how far the true energy may stand above its lowest value so far
_TINY_MOVE = 1e-3  # of the allowed error: if so short a step raises the energy, the network is at fault


class LargerNetworkNeeded(Exception):
    """The modified energy can keep falling only if the run starts again, with this larger architecture."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture


class WeightMarch:
    """Runs from the first time to the last as it is made, or from where `memo` was saved.

    `aim` is the error allowed in a step and in the network's hold on a state, relative to `scales`.
    """

    stage: SemiDiscretisation
    _state: WeightState

    def __init__(
        self,
        job: EvolutionSetup,
        architecture: Architecture,
        aim: float,
        longest: float,
        scales: Mapping[str, float],
        memo: Memo,
    ) -> None:
        """Fits the initial state, or resumes, and then takes all the steps. `job` has the equations and the options,
        `architecture` describes the first networks, `longest` bounds the steps, and `scales` has each field's least
        size.
        """
        self.job = job
        self._aim = aim
        self._least_scales = scales
        self._memo = memo
        start, end = job.form.statement.domain[TIME]
        self._length = end - start
        self._hair = nudge(start, end)
        self._times = [start]  # the ends of the steps
        self._steps: list[tuple[NetworkSpace, Tensor]] = []  # the weights at each one's nodes
        self._resumed: dict[str, tuple[WeightHistory, ...]] = {}  # the steps from before the solve was saved
        step = longest if job.options.stepper == "euler" else min(longest, self._length / _FIRST_STEPS)
        self._progress = MarchState(step, longest, start, {name: np.zeros(2) for name in scales})
        if memo.saved:
            self._resume(architecture, memo.saved)
        else:
            self._settle(architecture, start + self._hair, None)
            self._records = [self.stage.record(replace(self._state, time=start))]
            self._progress.least_energy = self._records[0].get("energy", 0.0)
        self._run()

    def _run(self) -> None:
        """Steps to each feature of the data in turn, and fits the networks afresh wherever the data jump."""
        statement = self.job.form.statement
        jumps = any(s.along(statement) == TIME and is_jump(statement, s.term) for s in all_switches(statement))
        for stop in map(float, feature_edges(statement)[TIME][1:]):
            if stop < self._times[-1]:
                continue
            while self._state.time < stop:
                self._advance(stop)
            if jumps and stop in breaks(statement)[TIME]:
                self._progress.since = stop
                before = self.stage.handover(replace(self._state, time=stop - self._hair))
                self._settle(self.stage.architecture, stop + self._hair, before)

    @property
    def deviations(self) -> dict[str, float]:
        """Each field's RMS deviation from its mean so far, as if it stayed at that mean from now on."""
        spent = max(self._times[-1] - self._times[0], self._hair)
        return {
            name: (max(second - first**2 / spent, 0) / self._length) ** 0.5
            for name, (first, second) in self._progress.moments.items()
        }

    def fields(self) -> dict[str, EvolvingField]:
        """The solution over all the steps that were taken."""
        return self._fields(len(self._times), len(self._steps))

    def _fields(self, times: int, steps: int) -> dict[str, EvolvingField]:
        """The solution as it was when the lists of times and of steps had these lengths."""
        statement = self.job.form.statement
        ends = np.array(self._times[:times])
        groups = [
            (space, torch.stack([weights for _, weights in own]))
            for space, own in groupby(self._steps[:steps], lambda step: step[0])
        ]
        fields = {}
        for name, own in statement.fields.items():
            trial = self.job.trials[name]
            known, factor = (Formula(statement, part, own) for part in (trial.known, trial.factor))
            epochs = self._resumed.get(name, ())
            for space, weights in groups:
                epochs += (WeightHistory(space.networks[name], weights[..., space.columns[name]]),)
            fields[name] = EvolvingField(own, known, factor, ends, self.stage.stepper.nodes, epochs)
        return fields

    def details(self) -> dict[str, Any]:
        """The counts and the energies, for the report."""
        counts = {key: self._progress.counts[key] for key in ("refits", "rejected", "energy_rejected", "held")}
        records = {key: [record[key] for record in self._records] for key in self._records[0]}
        return {"weights": self.stage.system.count, "steps": len(self._times) - 1, **counts, **records}

    def _keep(self) -> None:
        """Hands the memo a function that describes the run as it is now, however much later it is called.

        Beside the step control it has the architecture as `layout`, the solution so far as `fields`, and as
        `energies` what new networks need to carry on the energy: its unit, the drift of s, and the boundary's share.
        """
        stage = self.stage
        state = self._inside(self._state)
        times = len(self._times)
        steps = len(self._steps)
        progress = self._progress.saved()

        def snapshot() -> Work:
            """The saved form of the run, from which `_resume` carries on."""
            handover = stage.handover(state)
            return {
                **progress,
                "layout": stage.architecture.saved(),
                "fields": self._fields(times, steps),
                "records": self._records[:times],
                "energies": (handover.unit, handover.drift, handover.surface),
            }

        self._memo.keep(snapshot)

    def _resume(self, architecture: Architecture, saved: Work) -> None:
        """Restores a saved run, and fits new networks to its last state, just as when the networks grow."""
        fields = saved["fields"]
        device = self.job.task.device
        self._progress = MarchState.restored(saved)
        self._times = next(iter(fields.values())).times.tolist()
        self._records = list(saved["records"])
        self._resumed = {name: tuple(epoch.moved(device) for epoch in own.epochs) for name, own in fields.items()}
        last = {name: epochs[-1] for name, epochs in self._resumed.items()}
        time = self._times[-1]
        state = WeightState(time - self._hair, torch.cat([epoch.weights[-1, -1] for epoch in last.values()]))
        earlier = StateTransfer({name: epoch.network for name, epoch in last.items()}, state, *saved["energies"])
        self._settle(architecture.restored(saved["layout"]), state.time, earlier)
        self._state = replace(self._state, time=time)

    def _allowed(self, slack: float = 1.0) -> dict[str, float]:
        """The absolute error that each field may have, with the aim loosened by up to `slack`."""
        share = min(self._aim * slack, max(self._aim, _LOOSEST))
        return {name: share * max(own, self._least_scales[name]) for name, own in self.deviations.items()}

    def _settle(self, architecture: Architecture, time: float, earlier: StateTransfer | None) -> None:
        """Fits networks to the present state, or to the initial one, and grows them until they hold it."""
        self._progress.counts["refits"] += bool(earlier)
        wanted: Architecture | None = architecture
        while wanted:
            self.job.task.tick(f"fitting the network at t = {time:.4g}")
            self.stage = SemiDiscretisation(self.job, wanted, time, self._allowed(), earlier)
            self._state = self.stage.first
            wanted = self._grown(self._state)

    def _grown(self, state: WeightState) -> AdaptiveBasis | None:
        """A larger basis, if the present one is about to lose too much of this state.

        The state is tested with a gain of one, which is the factor of the force when s equals the potential's
        energy.
        """
        if not self.stage.indicator:
            return None
        moment = replace(state.moment, gain=state.weights.new_ones(1))
        return self.stage.indicator.grown(moment, self._allowed(), state.time - self._progress.since)

    def _advance(self, stop: float) -> None:
        """Tries one step toward the stop, and either takes it or prepares a better try."""
        state = self._state
        stage = self.stage
        count = ceil((stop - state.time) / self._progress.step - _OVERSHOOT) or 1
        step = (stop - state.time) / count
        self.job.task.tick(f"t = {state.time:.4g}, {stage.system.count} weights")
        # What happens soon after a jump in the data is soon over, so it weighs little in the error.
        slack = max(1.0, (self._length / (_EARLY * (state.time + step - self._progress.since))) ** 0.5)
        taken = stage.stepper.take(state, step, self._allowed(slack))
        if taken is None:
            return self._unstable(step)
        if not taken.error <= 1:
            return self._shorten(step * np.clip(_SAFETY * taken.error**_ERROR_EXPONENT, *_SHRINKING), "rejected")
        after = WeightState(stop if count == 1 else state.time + step, taken.weights[-1], taken.auxiliary)
        move = self._move(state, self._inside(after))
        if self.job.options.stepper == "euler" and not move * self._aim < _RUNAWAY:
            return self._unstable(step)
        record = stage.record(after)
        if not record.get("modified_energy", 0) <= self._records[-1].get("modified_energy", 0):
            return self._mend(step, after.time, move)
        if self.job.options.stabilised and record["energy"] > self._progress.least_energy + _STRAY * stage.unit:
            return self._shorten(step / 2, "energy_rejected")  # or s alone would keep the modified energy falling
        if larger := self._grown(self._inside(after)):
            return self._grow(larger, step)
        self._accept(taken, after, record)
        growth = min(_SAFETY * taken.error**_ERROR_EXPONENT, _MOST_GROWTH) if taken.error else _BLIND_GROWTH
        if growth > _LEAST_GROWTH:
            self._progress.step = min(max(self._progress.step, step * growth), self._progress.longest)

    def _move(self, first: WeightState, second: WeightState) -> float:
        """The change of the field that changes most between two states, over the error allowed in it."""
        before = self.stage.values(first)
        after = self.stage.values(second)
        rms = self.stage.system.rms
        return max(rms(name, after[name] - before[name]) / size for name, size in self._allowed().items())

    def _grow(self, larger: AdaptiveBasis, step: float) -> None:
        """Changes to a larger basis before the step is tried again, unless that step was itself unstable."""
        stepper = self.stage.stepper
        stable = stepper.longest_stable_step(self._state) if isinstance(stepper, EulerStepper) else step
        if step > stable:  # the ripples are the step's doing, and growth would feed them
            self._progress.longest = min(step / 2, _SAFETY * stable)
            self._unstable(step)
        else:
            self._settle(larger, self._state.time, self.stage.handover(self._state))

    def _inside(self, state: WeightState) -> WeightState:
        """The state at the end of a step, a hair earlier, so that it sees the step's own side of a break."""
        return replace(state, time=state.time - self._hair)

    def _mend(self, step: float, end: float, move: float) -> None:
        """Deals with a step to `end` that would raise the modified energy: holds still, restarts, or shortens it.

        `move` is the change of the fields in that step, over the allowed error.
        """
        state = self._state
        architecture = self.stage.architecture
        resting = replace(state, time=end)
        record = self.stage.record(resting)
        if record["modified_energy"] > self._records[-1]["modified_energy"]:
            raise LargerNetworkNeeded(architecture)  # the refit itself raised it, by more than a step makes up for
        if move <= max(step / self._length, _ROUNDING / self._aim):
            # At rest, all that moves is noise. Holding still to the end would cost less than the allowed error.
            self._progress.counts["held"] += 1
            self._progress.step = min(_BLIND_GROWTH * self._progress.step, self._progress.longest)
            still = state.weights.expand(len(self.stage.stepper.nodes), -1)
            return self._accept(WeightStep(still, state.auxiliary), resting, record)
        if move < _TINY_MOVE and isinstance(architecture, AdaptiveBasis):
            raise LargerNetworkNeeded(architecture.finer(self._aim))
        self._shorten(step / 2, "energy_rejected")

    def _unstable(self, step: float) -> None:
        """Halves a step that failed. Plain forward Euler keeps to the user's step, so it stalls instead."""
        options = self.job.options
        if options.stepper == "euler" and not options.stabilised:
            raise Stalled(
                f"Forward Euler became unstable at t = {self._state.time:.4g}. "
                f"Take a step below {min(step, self._progress.longest):.2g}, or use the default stepper."
            )
        self._shorten(step / 2, "energy_rejected" if options.stepper == "euler" else "rejected")

    def _shorten(self, step: float, reason: str) -> None:
        """Counts a rejection under its reason, and sets the next step. Raises Stalled if that is next to nothing."""
        self._progress.counts[reason] += 1
        self._progress.step = min(step, self._progress.longest)
        if step < max(_SHORTEST * self._length, _SHORTEST_IN_HAIRS * self._hair):
            raise Stalled(f"Its steps shrank to nothing at t = {self._state.time:.6g}. The solution may blow up there.")

    def _accept(self, taken: WeightStep, after: WeightState, record: dict[str, float]) -> None:
        """Appends a step to the solution, and adds it to the fields' statistics."""
        progress = self._progress
        step = after.time - self._times[-1]
        for name, values in self.stage.values(self._inside(after)).items():
            shares = self.stage.system.shares[name]
            values = values - progress.levels.setdefault(name, float((shares * values).sum()))
            peak = float(values.abs().max())
            runaway = step < _HURRIED * self._length and peak > _RUNAWAY * self._least_scales[name]
            if runaway and peak > 2 * progress.peaks.setdefault(name, peak):  # it has doubled since it first ran away
                raise Stalled(
                    f"The solution seems to blow up near t = {after.time:.5g}, where {name} moves by {peak:.1e}."
                )
            means = [float((shares * values**power).sum()) for power in (1, 2)]
            progress.moments[name] = progress.moments[name] + step * np.array(means)
        self._times.append(after.time)
        self._steps.append((self.stage.space, taken.weights))
        self._records.append(record)
        progress.least_energy = min(progress.least_energy, record.get("energy", 0.0))
        self._state = after
        self._keep()
