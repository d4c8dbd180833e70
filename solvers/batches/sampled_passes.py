"""Runs of any other problem, as a batch on one grid."""

import numpy as np

from pdsl.compiler.grid.plan import Plan
from pdsl.fields.base import Floats
from pdsl.language.errors import ConvergenceError
from pdsl.language.statement import Statement
from pdsl.numerics.arrays import on_host
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.batches.audit import until
from pdsl.solvers.batches.layout import OutputLayout
from pdsl.solvers.batches.parameters import Tensors, extremes, member, run_count, some
from pdsl.solvers.batches.passes import PASSES, BatchSolution, Passes
from pdsl.solvers.transient.breakdown import Breakdown

_CHECKED_RUNS = 4  # beside the extreme ones
_SAFETY = 2.0
_WINDOW = 100  # frames over which a chaotic run is checked
_USEFUL_ERROR = 0.1  # nobody wants runs that are further off
_PARTED = 0.8  # of the difference before: one that refinement does not lessen is chaos


class SampledPasses:
    """Any problem that `fd` takes. Unless it is delicate, a sample of the runs decides how fine a pass serves all."""

    def __init__(
        self, statement: Statement, plan: Plan, task: Task, layout: OutputLayout, parameters: Tensors, audited: bool
    ) -> None:
        self.layout = layout
        self.passes = (passes := Passes(statement, plan, task))
        count = run_count(parameters)
        pilots = extremes(parameters)
        others = list(range(min(_CHECKED_RUNS, count)))
        failures = [error for run in pilots if (error := self._try_pilot(parameters, run))]
        for run in others:
            if not self.passes.pilots and (error := self._try_pilot(parameters, run)):
                failures.append(error)
        if not self.passes.pilots:
            raise failures[0]
        # Beside runs that blow up there are some that nearly do, so all are checked.
        self.some_blow_up = bool(failures)
        self.thorough = self.some_blow_up or passes.delicate
        self.count = 0
        self.frames = len(layout.times)
        sample = some(parameters, list(dict.fromkeys(pilots + others)))
        batch = None
        if not passes.delicate or self.frames > 2 * _WINDOW:
            try:
                self.count, self.frames, batch = self._needed_pass(sample)
            except Stalled:
                if not passes.delicate:  # or the sample only had to show chaos, since each run finds its own pass
                    raise
        if not audited:
            passes.trusted = True
            return
        if self.frames < len(layout.times):
            statement = until(statement, str(layout.time), layout.times[self.frames - 1])
        axes = self._axes(self.frames)
        passes.audit(statement, sample, axes, batch or passes.shared(sample, axes))

    def _try_pilot(self, parameters: Tensors, run: int) -> Exception | None:
        try:
            self.passes.add_pilot(member(self.passes.statement, parameters, run))
        except (Stalled, Breakdown, ConvergenceError) as error:
            return error
        return None

    def _axes(self, frames: int) -> dict[str, Floats]:
        axes = {name: np.unique(points) for name, points in (self.layout.sensors or self.layout.grid).items()}
        return axes | ({self.layout.time: self.layout.times[:frames]} if self.layout.time else {})

    def _pass(self, count: int, parameters: Tensors, frames: int, known: dict[int, Tensors]) -> BatchSolution:
        """With its errors against the pass before. `known` has the passes over these frames, and gains new ones."""
        axes = self._axes(frames)
        for number in {count - 1, count} - known.keys():
            known[number] = self.passes.values(number, parameters, axes)
        return BatchSolution(known[count], _SAFETY * self.passes.errors(known[count], known.pop(count - 1), axes))

    def _needed_pass(self, sample: Tensors) -> tuple[int, int, BatchSolution]:
        """The first pass that agrees with the one before, over how many frames, and the sample's values in it."""
        tol = self.passes.level.task.tol
        frames = len(self.layout.times)
        before = np.inf
        known: dict[int, Tensors] = {}
        for count in range(1, PASSES):
            batch = self._pass(count, sample, frames, known)
            errors = on_host(batch.error_estimates)
            self.thorough |= not np.isfinite(errors).all()
            worst = errors[np.isfinite(errors)].max() if np.isfinite(errors).any() else np.inf
            if worst <= tol:
                return count, frames, batch
            parted = frames > 2 * _WINDOW and worst > _PARTED * before
            if parted and (batch := self._pass(count, sample, _WINDOW, {})).error_estimates.max() <= tol:
                return count, _WINDOW, batch
            before = worst
        looser = f", or allow a tol of {10 ** np.ceil(np.log10(worst)):g}" if worst < _USEFUL_ERROR else ""
        raise Stalled(f"Its finest grids still differ by {worst:.1g}. Narrow the ranges{looser}.")

    def fill(self, parameters: Tensors, result: Floats) -> None:
        layout = self.layout
        axes = self._axes(result.shape[1])
        batch = self._batch(parameters, result.shape[1])
        order = [*filter(None, [layout.time]), *layout.grid]
        for index, name in enumerate(layout.fields):
            own = self.passes.statement.fields[name]
            part = on_host(batch[name]).transpose(0, *(1 + own.index(c) for c in order if c in own))
            part = part.reshape(len(part), *[1] * (not layout.time), *(len(axes[c]) if c in own else 1 for c in order))
            if layout.sensors:
                picks = (np.searchsorted(axes[c], points) * (c in own) for c, points in layout.sensors.items())
                part = part[:, :, *picks]
            result[..., index] = part
        result[on_host(batch.error_estimates) > self.passes.level.task.tol] = np.nan

    def _batch(self, parameters: Tensors, frames: int) -> BatchSolution:
        """A run that is taken on the word of the sample has an estimate of zero."""
        passes = self.passes
        axes = self._axes(frames)
        is_chaotic = self.frames < len(self.layout.times)
        if not passes.trusted or (passes.delicate and not is_chaotic):
            batch = passes.shared(parameters, axes)
            passes.audit(passes.statement, parameters, axes, batch)
            passes.complete(parameters, axes, batch, persistent=True)
            return batch
        values = passes.values(self.count, parameters, axes)
        errors = passes.errors(values, values, axes)  # infinite for a run that failed
        if self.thorough:
            known: dict[int, Tensors] = {self.count: values} if self.frames >= frames else {}
            errors += self._pass(self.count, parameters, min(self.frames, frames), known).error_estimates
        batch = BatchSolution(values, errors)
        if not (is_chaotic or self.some_blow_up):
            passes.complete(parameters, axes, batch, persistent=True)
        return batch
