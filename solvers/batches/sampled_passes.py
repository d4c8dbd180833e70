"""Simulated runs of a PDE, or of stiff ODEs, as batches of a few at a time.

Unless the runs may differ in what they need, a sample of them decides how fine a pass serves all, and the others take
that one pass alone. That halves the cost, and lets a chaotic run be checked over its start.

A run is the solution for one set of parameter values. A pass solves the runs together on a shared mesh, and each is
finer than the last. A pilot is an adaptive solve of one extreme run, and the pilots choose the mesh and the steps that
all runs share. An extreme run has the least or the greatest of some parameter. A frame is the values at one output
time. The audit compares a few runs with checked solves of their own, and the passes are `trusted` if they agree.
"""

from typing import Any

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.errors import ConvergenceError
from pdsl.solvers.base import Stalled
from pdsl.solvers.batches.layout import OutputLayout
from pdsl.solvers.batches.parameters import RunParameters, extreme_runs, run_count, select_runs
from pdsl.solvers.batches.passes import MOST_PASSES, PassSequence, SharedPasses
from pdsl.solvers.batches.points import OutputPoints, RunValues
from pdsl.solvers.batches.solver import BatchSolver
from pdsl.solvers.transient.breakdown import Breakdown

_ORDINARY_RUNS = 4  # in the sample, beside the extreme ones
_CHAOTIC_FRAMES = 100  # over which a chaotic run is checked: the longest window that an identifier usually reads
_PARTED = 0.8  # of the error before: one that refinement lessens no more is chaos
_USEFUL_ERROR = 0.1  # nobody wants runs that are further off


class SampledPasses:
    """Solves runs by the pass that a sample of them has needed.

    `parameters` are those of all runs to come. Runs that are not `audited` are only the trials of a search.
    """

    def __init__(self, solver: BatchSolver, layout: OutputLayout, parameters: RunParameters, audited: bool) -> None:
        """Solves the pilots, chooses the pass on a sample of the extreme runs and a few others, and audits it."""
        self._solver = solver
        self._layout = layout
        self._tol = solver.task.tol
        self._number: int | None = None  # of the pass that the sample has needed
        self._checked_frames = len(layout.times)
        self._some_blow_up = False
        self._checks_all = False  # whether each run gets an estimate of its own in that pass
        solver.forget_pilots()
        if not audited:
            solver.trusted = True
        extremes = extreme_runs(parameters)
        ordinary = list(range(min(_ORDINARY_RUNS, run_count(parameters))))
        if solver.passes:
            self._add_pilots(solver.passes, parameters, extremes, ordinary)
        if solver.passes is None:
            return
        sample = select_runs(parameters, list(dict.fromkeys(extremes + ordinary)))
        result = None
        if not solver.passes.runs_may_differ or self._may_be_chaotic:
            result = self._choose_pass(solver.passes, sample)
        if audited:
            points = self._points(self._checked_frames)
            until = {str(layout.time): points.axes[str(layout.time)]} if self._is_chaotic else None
            solver.audit(sample, points.axes, result or solver.shared(sample, points), until)

    @property
    def _may_be_chaotic(self) -> bool:
        """Whether the record is long enough for a check of its start alone to mean much less."""
        return len(self._layout.times) > 2 * _CHAOTIC_FRAMES

    @property
    def _is_chaotic(self) -> bool:
        return self._checked_frames < len(self._layout.times)

    def _add_pilots(
        self, passes: SharedPasses, parameters: RunParameters, extremes: list[int], ordinary: list[int]
    ) -> None:
        """Adds the extreme runs as pilots, or if they all fail, the first ordinary run that does not.

        Raises the first failure if there is no such run.
        """
        failures: list[Exception] = []
        for position, run in enumerate(extremes + ordinary):
            if position >= len(extremes) and passes.pilots.solved:
                break
            try:
                passes.pilots.add(parameters, run)
            except (Stalled, Breakdown, ConvergenceError) as error:
                failures.append(error)
        if not passes.pilots.solved:
            raise failures[0]
        self._some_blow_up = bool(failures)
        # Beside runs that blow up there are some that nearly do.
        self._checks_all = self._some_blow_up or passes.runs_may_differ

    def _points(self, frames: int) -> OutputPoints:
        """The first frames on the grid, or on the tensor grid that holds all the sensors."""
        layout = self._layout
        axes = {name: np.unique(points) for name, points in (layout.sensors or layout.grid).items()}
        return OutputPoints(
            self._solver.statement, axes | ({layout.time: layout.times[:frames]} if layout.time else {})
        )

    def _checked_pass(self, passes: SharedPasses, number: int, parameters: RunParameters, frames: int) -> PassSequence:
        """The pass of that number, with its errors from the one before."""
        sequence = PassSequence(passes, parameters, self._points(frames), number - 1)
        sequence.advance()
        sequence.advance(confirm_rough=False)
        return sequence

    def _choose_pass(self, passes: SharedPasses, sample: RunParameters) -> RunValues | None:
        """Finds the first pass that meets tol in the sample, over all frames or over the start, and returns its values.

        If there is none, each run will find its own. Only a long record is refused, since that would take too long.

        It also notes that pass's number, how many frames it was checked over, and whether every run needs a check.
        """
        sequence = PassSequence(passes, sample, self._points(self._checked_frames))
        sequence.advance()
        worst = before = np.inf
        for number in range(1, MOST_PASSES):
            sequence.advance(confirm_rough=False)
            errors = sequence.result.errors
            self._checks_all |= bool(sequence.amplifying.any()) or not np.isfinite(errors).all()
            worst = max(errors[np.isfinite(errors)], default=np.inf)
            if worst <= self._tol:
                self._number = number
                return sequence.result
            if self._may_be_chaotic and worst > _PARTED * before:
                start = self._checked_pass(passes, number, sample, _CHAOTIC_FRAMES).result
                if start.errors.max() <= self._tol:
                    self._number = number
                    self._checked_frames = _CHAOTIC_FRAMES
                    return start
            if sequence.failed.all():
                return None
            before = worst
        if self._may_be_chaotic and not passes.runs_may_differ:
            looser = f", or allow a tol of {10 ** np.ceil(np.log10(worst)):g}" if worst < _USEFUL_ERROR else ""
            raise Stalled(f"Its finest grids still differ by {worst:.1g}. Narrow the ranges{looser}.")
        return None

    def fill(self, parameters: RunParameters, frames: Floats) -> None:
        """Fills (runs, first frames, *places, fields). A run that has no checked answer is NaN throughout."""
        layout = self._layout
        points = self._points(frames.shape[1])
        result = self._solve(parameters, points)
        order = [layout.time, *layout.grid] if layout.time else list(layout.grid)
        for index, name in enumerate(layout.fields):
            own = self._solver.statement.fields[name]
            values = result.values[name].transpose(0, *(1 + own.index(c) for c in order if c in own))
            sizes = [len(points.axes[c]) if c in own else 1 for c in order]
            values = values.reshape(len(values), *([] if layout.time else [1]), *sizes)
            if layout.sensors:
                picks = (np.searchsorted(points.axes[c], at) * (c in own) for c, at in layout.sensors.items())
                at_sensors: tuple[Any, ...] = (slice(None), slice(None), *picks)
                values = values[at_sensors]
            frames[..., index] = values
        frames[result.errors > self._tol] = np.nan

    def _solve(self, parameters: RunParameters, points: OutputPoints) -> RunValues:
        """The runs' values and errors: by the sample's pass if it can speak for them, or else as each run needs."""
        solver = self._solver
        passes = solver.passes
        if passes and solver.trusted and self._number and (self._is_chaotic or not passes.runs_may_differ):
            return self._solve_like_the_sample(passes, self._number, parameters, points)
        result = solver.shared(parameters, points)
        solver.audit(parameters, points.axes, result)
        solver.complete(parameters, points.axes, result, persistent=True)
        return result

    def _solve_like_the_sample(
        self, passes: SharedPasses, number: int, parameters: RunParameters, points: OutputPoints
    ) -> RunValues:
        """The runs' values by the pass that the sample has needed.

        A run that is not checked itself gets an estimate of zero. One that misses tol is solved alone, unless the runs
        are chaotic.
        """
        frames = len(points.axes[self._layout.time]) if self._layout.time else 1
        if self._checks_all and frames <= self._checked_frames:
            sequence = self._checked_pass(passes, number, parameters, frames)
        else:
            sequence = PassSequence(passes, parameters, points, number)
            sequence.advance()
            sequence.result.errors[~sequence.failed] = 0.0
            # The sample cannot speak for a run in which errors grow.
            runs = np.flatnonzero((sequence.amplifying | self._checks_all) & ~sequence.failed)
            if len(runs):
                start = min(frames, self._checked_frames)
                checked = self._checked_pass(passes, number, select_runs(parameters, runs), start)
                sequence.result.errors[runs] = checked.result.errors
        if not self._is_chaotic:
            # A solve of its own is slow to show that a run blows up, and the pilots have shown that some do.
            blown_up = np.flatnonzero(sequence.failed & ~sequence.suspect & self._some_blow_up).tolist()
            self._solver.complete(parameters, points.axes, sequence.result, persistent=True, skipped=blown_up)
        return sequence.result
