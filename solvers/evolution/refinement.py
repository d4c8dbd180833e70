"""Runs of ever finer networks and steps, each of which is the check on the one before, by Richardson's argument.

A run, or march, is one integration over all of time. Its aim is the error allowed in a step, relative to each field's
entry in `scales`, and `longest` bounds its steps. A field's deviation is its RMS about its mean. The driver sends back
the error of each `Candidate`, and reports through `revisit` any defects that its audit finds. The `memo` keeps what a
checkpoint needs.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from math import inf, nan
from typing import Any

import numpy as np

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.evolution.ansatz import ansatz
from pdsl.compiler.evolution.form import EvolutionForm
from pdsl.compiler.gradient_flow import NotAGradientFlow, gradient_flow
from pdsl.compiler.scales import field_scales
from pdsl.fields.base import Field
from pdsl.language.statement import TIME
from pdsl.results.measure import differences
from pdsl.results.work import Work
from pdsl.solvers.advice import looser_tol
from pdsl.solvers.base import Candidate, Candidates, Comparison, Stalled, Task
from pdsl.solvers.discretisation.estimator import remainder_factor
from pdsl.solvers.evolution.architectures import AdaptiveBasis, Architecture, DenseArchitecture
from pdsl.solvers.evolution.march import LargerNetworkNeeded, WeightMarch
from pdsl.solvers.evolution.methods import Ednn
from pdsl.solvers.evolution.semidiscretisation import EvolutionSetup
from pdsl.solvers.memo import Memo

_FIRST_AIM = 2.0  # times tol: both measures of a run's error are those of a coarser run
_LOOSEST_AIM = 3e-3  # a rougher run is hardly cheaper, and may miss what a finer one finds
_TIGHTENING = 5.0  # of the aim from run to run, which at least halves the error
_EULER_STEPS = 1000  # in the first run, as in the papers
_PROGRESS = 0.7  # of the best error so far: a run that leaves more is fruitless
_FRUITLESS_PASSES = 3  # in a row, after which the method stalls
_CONSTANT = 1e-9  # of a field's expected size: if it varies by less, it is judged against that size


@dataclass(frozen=True)
class _FinishedMarch:
    """A march that has reached the end. `layout` is the saved architecture that it ended with."""

    fields: Mapping[str, Field]
    details: Mapping[str, Any]
    deviations: Mapping[str, float]
    layout: Work


@dataclass
class _PendingMarch:
    """A march that is run only once its result is asked for. The settings are those of `WeightMarch`."""

    job: EvolutionSetup
    architecture: Architecture
    aim: float
    longest: float
    scales: Mapping[str, float]
    memo: Memo
    change: float = nan  # from the run before, once it has served as the check on that

    @cached_property
    def result(self) -> _FinishedMarch:
        """The finished march, run now or taken from the memo. It starts again whenever it asks for a larger network."""
        if "run" in self.memo.saved:
            return _FinishedMarch(**self.memo.saved["run"])
        architecture = self.architecture
        while True:
            try:
                memo = self.memo.part("march", dict)
                march = WeightMarch(self.job, architecture, self.aim, self.longest, self.scales, memo)
            except LargerNetworkNeeded as needed:
                architecture = needed.architecture
            else:
                run = _FinishedMarch(
                    march.fields(), march.details(), march.deviations, march.stage.architecture.saved()
                )
                self.memo.keep(partial(dict, run=vars(run)))
                return run

    def check_on(self, coarser: _FinishedMarch, change_before: float) -> Comparison:
        """Runs this march, and returns the comparison by which the driver estimates the `coarser` one's error.

        That error is their difference plus what remains in this run, which is extrapolated from `change_before`, the
        difference of the pair before.
        """
        fields = self.result.fields
        self.change = max(differences(self.job.form.statement, coarser.fields, fields)[0].values())
        factor = 1 + float(remainder_factor(self.change, change_before))
        return Comparison(fields, "a run with a finer network and shorter steps", factor)


def passes(form: EvolutionForm, options: Ednn, task: Task) -> Candidates:
    """Yields ever finer runs, and raises Stalled once several in a row have not lowered the error."""
    job = _setup(form, options, task)
    duration = form.statement.length(TIME)
    expected = {name: scale.size for name, scale in field_scales(form.statement).items()}
    is_euler = options.stepper == "euler"
    first_aim = min(_FIRST_AIM * task.tol, _LOOSEST_AIM)
    architecture: Architecture = (
        DenseArchitecture(form, options.layers, options.points)
        if options.layers
        else AdaptiveBasis.first(form, first_aim)
    )
    if "run" in task.memo.saved:
        run = _FinishedMarch(**task.memo.saved["run"])
        aim, longest, scales, best, fruitless = task.memo.saved["state"]
    else:
        aim = first_aim
        longest = options.step or duration / (_EULER_STEPS if is_euler else 1)
        scales = expected
        best = inf
        fruitless = 0
        run = _PendingMarch(job, architecture, aim, longest, scales, task.memo.part("next", dict)).result
    change = nan
    while fruitless < _FRUITLESS_PASSES:
        memo = task.memo.part("next", partial(dict, run=vars(run), state=(aim, longest, scales, best, fruitless)))
        seen = {name: own if own > _CONSTANT * expected[name] else scales[name] for name, own in run.deviations.items()}
        # Where the scales prove smaller than was thought, that alone makes the next run finer.
        aim *= float(np.clip(min(scales[name] / seen[name] for name in seen), 1, _TIGHTENING)) / _TIGHTENING
        aim = min(aim, first_aim)  # a solve may be resumed with a far tighter tol
        scales = seen
        longest = min(longest, duration) / (2 if is_euler else 1)
        finer = _PendingMarch(job, architecture.restored(run.layout).finer(aim), aim, longest, scales, memo)
        defects: list[Defect] = []
        error = yield Candidate(run.fields, partial(finer.check_on, run, change), run.details, revisit=defects.extend)
        fruitless = 0 if error < _PROGRESS * best else fruitless + 1
        best = float(np.fmin(best, error))
        if fruitless < _FRUITLESS_PASSES:
            run = finer.result
            change = nan if defects else finer.change  # two runs that missed something alike show no rate
    advice = "Choose wider layers, or leave them out" if options.layers else "Use method 'fd'"
    raise Stalled(f"Finer runs no longer lower the error. {advice}.{looser_tol(best)}")


def _setup(form: EvolutionForm, options: Ednn, task: Task) -> EvolutionSetup:
    """Builds each field's ansatz, and finds the energy if the problem is a gradient flow."""
    flow = None
    with suppress(NotAGradientFlow):
        flow = gradient_flow(form.statement)
    trials = {name: ansatz(form, name, scale) for name, scale in field_scales(form.statement).items()}
    return EvolutionSetup(form, trials, flow, options, task)
