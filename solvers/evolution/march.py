"""One run from the first time to the last: the choice of steps, the growth of the network, and the energy's guard."""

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
from pdsl.solvers.evolution.architectures import AdaptiveBasis, DenseArchitecture
from pdsl.solvers.evolution.march_state import MarchState
from pdsl.solvers.evolution.semidiscretisation import EvolutionSetup, SemiDiscretisation, StateTransfer
from pdsl.solvers.evolution.steppers import EulerStepper, WeightState, WeightStep
from pdsl.solvers.memo import Memo

_FIRST_STEPS = 8
_SHORTEST = 1e-12  # of the run
_HURRIED = 1e-6  # of the run: steps this short, with a field that runs away, show a blow-up
_RUNAWAY = 1e3  # times a field's scale
_ROUNDING = 1e-12
_STRAY = 1e-4  # of the unit of energy: how far the true energy may stand above its lowest value so far


class LargerNetworkNeeded(Exception):
    """The modified energy can keep falling only if the run starts again, with a larger network."""

    def __init__(self, layout: AdaptiveBasis | DenseArchitecture) -> None:
        self.layout = layout


class WeightMarch:
    """`aim` is the error allowed in a step and in the network's hold on a state, relative to `scales`."""

    stage: SemiDiscretisation
    _state: WeightState

    def __init__(
        self,
        job: EvolutionSetup,
        layout: AdaptiveBasis | DenseArchitecture,
        aim: float,
        longest: float,
        scales: Mapping[str, float],
        memo: Memo,
    ) -> None:
        self.job, self._aim, self._least_scales = job, aim, scales
        statement = job.form.statement
        (start, end), self._length = statement.domain[TIME], statement.length(TIME)
        self._hair, self._times, self._steps = nudge(start, end), [start], list[tuple[NetworkSpace, Tensor]]()
        step = longest if job.options.stepper == "euler" else min(longest, self._length / _FIRST_STEPS)
        self._progress = MarchState(step, longest, start, {name: np.zeros(2) for name in scales})
        self._memo, self._resumed = memo, dict[str, tuple[WeightHistory, ...]]()
        if memo.saved:
            self._resume(layout, memo.saved)
        else:
            self._settle(layout, start + self._hair, None)
            self._records = [self.stage.record(replace(self._state, time=start))]
            self._progress.least_energy = self._records[0].get("energy", 0.0)
        jumps = any(s.along(statement) == TIME and is_jump(statement, s.term) for s in all_switches(statement))
        for stop in map(float, feature_edges(statement)[TIME][1:]):
            if stop < self._times[-1]:
                continue
            while self._state.time < stop:
                self._advance(stop)
            if jumps and stop in breaks(statement)[TIME]:
                self._progress.since = stop
                before = self.stage.handover(replace(self._state, time=stop - self._hair))
                self._settle(self.stage.layout, stop + self._hair, before)

    @property
    def deviations(self) -> dict[str, float]:
        """Each field's RMS deviation from its mean so far, as if it stayed at that mean from now on."""
        spent = max(self._times[-1] - self._times[0], self._hair)
        return {
            name: (max(b - a**2 / spent, 0) / self._length) ** 0.5 for name, (a, b) in self._progress.moments.items()
        }

    def fields(self) -> dict[str, EvolvingField]:
        return self._fields(len(self._times), len(self._steps))

    def _fields(self, times: int, steps: int) -> dict[str, EvolvingField]:
        """As they were when the lists had these lengths."""
        statement, fields, until = self.job.form.statement, {}, np.array(self._times[:times])
        groups = [
            (space, torch.stack([w for _, w in own])) for space, own in groupby(self._steps[:steps], lambda s: s[0])
        ]
        for name, own in statement.fields.items():
            trial = self.job.trials[name]
            known, factor = (Formula(statement, part, own) for part in (trial.known, trial.factor))
            epochs = tuple(
                WeightHistory(space.networks[name], weights[..., space.columns[name]]) for space, weights in groups
            )
            fields[name] = EvolvingField(
                own, known, factor, until, self.stage.stepper.nodes, self._resumed.get(name, ()) + epochs
            )
        return fields

    def details(self) -> dict[str, Any]:
        counts = {key: self._progress.counts[key] for key in ("refits", "rejected", "energy_rejected", "held")}
        records = {key: [record[key] for record in self._records] for key in self._records[0]}
        return {"weights": self.stage.system.count, "steps": len(self._times) - 1, **counts, **records}

    def _keep(self) -> None:
        stage, state, times, steps = self.stage, self._inside(self._state), len(self._times), len(self._steps)
        own = self._progress.saved()

        def snapshot() -> Work:
            handover = stage.handover(state)
            return {
                **own,
                "layout": stage.layout.saved(),
                "fields": self._fields(times, steps),
                "records": self._records[:times],
                "energies": (handover.unit, handover.drift, handover.surface),
            }

        self._memo.keep(snapshot)

    def _resume(self, layout: AdaptiveBasis | DenseArchitecture, saved: Work) -> None:
        """Takes over from the last step that was kept, as from a smaller network."""
        self._progress = MarchState.restored(saved)
        fields, device = saved["fields"], self.job.task.device
        self._times, self._records = next(iter(fields.values())).times.tolist(), list(saved["records"])
        self._resumed = {name: tuple(epoch.moved(device) for epoch in own.epochs) for name, own in fields.items()}
        last, time = {name: epochs[-1] for name, epochs in self._resumed.items()}, self._times[-1]
        state = WeightState(time - self._hair, torch.cat([epoch.weights[-1, -1] for epoch in last.values()]))
        earlier = StateTransfer({name: epoch.network for name, epoch in last.items()}, state, *saved["energies"])
        self._settle(layout.restored(saved["layout"]), state.time, earlier)
        self._state = replace(self._state, time=time)

    def _allowed(self, slack: float = 1.0) -> dict[str, float]:
        share = min(self._aim * slack, max(self._aim, 0.03))
        return {name: share * max(own, self._least_scales[name]) for name, own in self.deviations.items()}

    def _settle(self, layout: AdaptiveBasis | DenseArchitecture, time: float, earlier: StateTransfer | None) -> None:
        """Fits networks to the present state, or to the initial one, and grows them until they hold it."""
        self._progress.counts["refits"] += bool(earlier)
        next_layout: AdaptiveBasis | DenseArchitecture | None = layout
        while next_layout:
            self.job.task.tick(f"fitting the network at t = {time:.4g}")
            self.stage = SemiDiscretisation(self.job, next_layout, time, self._allowed(), earlier)
            self._state = self.stage.first
            next_layout = self._grown(self._state)

    def _grown(self, state: WeightState) -> AdaptiveBasis | None:
        moment = replace(state.moment, gain=state.weights.new_ones(1))
        watch, age = self.stage.watch, state.time - self._progress.since
        return watch.grown(moment, self._allowed(), age) if watch else None

    def _advance(self, stop: float) -> None:
        """Tries one step, and either takes it or prepares a better try."""
        state, stage = self._state, self.stage
        count = ceil((stop - state.time) / self._progress.step - 1e-6) or 1
        step = (stop - state.time) / count
        self.job.task.tick(f"t = {state.time:.4g}, {stage.system.count} weights")
        # What happens soon after a jump in the data is soon over, so it weighs little in the error.
        slack = max(1.0, (self._length / (10 * (state.time + step - self._progress.since))) ** 0.5)
        taken = stage.stepper.take(state, step, self._allowed(slack))
        if taken is None:
            return self._unstable(step)
        if not taken.error <= 1:
            return self._shorten(step * np.clip(0.8 * taken.error**-0.25, 0.1, 0.7), "rejected")
        after = WeightState(stop if count == 1 else state.time + step, taken.weights[-1], taken.auxiliary)
        before, values = stage.values(state), stage.values(self._inside(after))
        move = max(stage.system.rms(name, values[name] - before[name]) / size for name, size in self._allowed().items())
        if self.job.options.stepper == "euler" and not move * self._aim < _RUNAWAY:
            return self._unstable(step)
        record = stage.record(after)
        if not record.get("modified_energy", 0) <= self._records[-1].get("modified_energy", 0):
            return self._mend(step, after.time, move)
        if self.job.options.stabilised and record["energy"] > self._progress.least_energy + _STRAY * stage.unit:
            return self._shorten(step / 2, "energy_rejected")  # or s alone would keep the modified energy falling
        if layout := self._grown(self._inside(after)):
            stable = stage.stepper.longest_stable_step(state) if isinstance(stage.stepper, EulerStepper) else step
            if not step > stable:
                return self._settle(layout, state.time, stage.handover(state))
            # The ripples are the step's doing, and growth would feed them.
            self._progress.longest = min(step / 2, 0.8 * stable)
            return self._unstable(step)
        self._accept(taken, after, record)
        if (growth := min(0.8 * max(taken.error, 1e-9) ** -0.25, 2 if not taken.error else 5)) > 1.5:
            # A smaller gain is not worth new factors.
            self._progress.step = min(max(self._progress.step, step * growth), self._progress.longest)

    def _inside(self, state: WeightState) -> WeightState:
        return replace(state, time=state.time - self._hair)

    def _mend(self, step: float, end: float, move: float) -> None:
        """Deals with a step that would raise the modified energy."""
        state, layout = self._state, self.stage.layout
        record = self.stage.record(resting := replace(state, time=end))
        if record["modified_energy"] > self._records[-1]["modified_energy"]:
            raise LargerNetworkNeeded(layout)  # the refit itself raised it, by more than a step makes up for
        if move <= max(step / self._length, _ROUNDING / self._aim):
            # At rest, all that moves is noise. Holding still to the end would cost less than the allowed error.
            self._progress.counts["held"] += 1
            self._progress.step = min(2 * self._progress.step, self._progress.longest)
            still = state.weights.expand(len(self.stage.stepper.nodes), -1)
            return self._accept(WeightStep(still, state.auxiliary), resting, record)
        if move < 1e-3 and isinstance(layout, AdaptiveBasis):
            raise LargerNetworkNeeded(layout.finer(self._aim))
        self._shorten(step / 2, "energy_rejected")

    def _unstable(self, step: float) -> None:
        options = self.job.options
        if options.stepper == "euler" and not options.stabilised:
            raise Stalled(
                f"Forward Euler became unstable at t = {self._state.time:.4g}. "
                f"Take a step below {min(step, self._progress.longest):.2g}, or use the default stepper."
            )
        self._shorten(step / 2, "energy_rejected" if options.stepper == "euler" else "rejected")

    def _shorten(self, step: float, reason: str) -> None:
        self._progress.counts[reason] += 1
        self._progress.step = min(step, self._progress.longest)
        if step < max(_SHORTEST * self._length, 100 * self._hair):
            raise Stalled(f"Its steps shrank to nothing at t = {self._state.time:.6g}. The solution may blow up there.")

    def _accept(self, taken: WeightStep, after: WeightState, record: dict[str, float]) -> None:
        for name, values in self.stage.values(self._inside(after)).items():
            shares = self.stage.system.shares[name]
            values = values - self._progress.levels.setdefault(name, float((shares * values).sum()))
            peak, hurried = float(values.abs().max()), after.time - self._times[-1] < _HURRIED * self._length
            runaway = hurried and peak > _RUNAWAY * self._least_scales[name]
            if runaway and peak > 2 * self._progress.peaks.setdefault(name, peak):
                raise Stalled(
                    f"The solution seems to blow up near t = {after.time:.5g}, where {name} moves by {peak:.1e}."
                )
            means = [float((shares * values**power).sum()) for power in (1, 2)]
            self._progress.moments[name] = self._progress.moments[name] + (after.time - self._times[-1]) * np.array(
                means
            )
        self._times.append(after.time)
        self._steps.append((self.stage.space, taken.weights))
        self._records.append(record)
        self._progress.least_energy = min(self._progress.least_energy, record.get("energy", 0.0))
        self._state = after
        self._keep()
