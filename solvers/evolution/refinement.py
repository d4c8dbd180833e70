"""Runs of ever finer networks and steps, each of which is the check on the one before."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from math import inf
from typing import Any

import numpy as np

from pdsl.compiler.evolution.ansatz import ansatz
from pdsl.compiler.evolution.form import EvolutionForm
from pdsl.compiler.gradient_flow import NotAGradientFlow, gradient_flow
from pdsl.compiler.scales import field_scales
from pdsl.fields.base import Field
from pdsl.language.statement import TIME
from pdsl.results.work import Work
from pdsl.solvers.advice import looser_tol
from pdsl.solvers.base import Candidate, Candidates, Comparison, Stalled, Task
from pdsl.solvers.evolution.architectures import AdaptiveBasis, DenseArchitecture
from pdsl.solvers.evolution.march import LargerNetworkNeeded, WeightMarch
from pdsl.solvers.evolution.methods import Ednn
from pdsl.solvers.evolution.semidiscretisation import EvolutionSetup
from pdsl.solvers.memo import Memo

_FIRST_AIM = 2.0  # times tol: both measures of a run's error are those of a coarser run
_LOOSEST_AIM = 3e-3
_TIGHTENING = 5.0
_EULER_STEPS = 1000
_FRUITLESS_PASSES = 3


@dataclass(frozen=True)
class _FinishedMarch:
    """A march that has reached the end."""

    fields: Mapping[str, Field]
    details: Mapping[str, Any]
    deviations: Mapping[str, float]
    layout: Work


def passes(form: EvolutionForm, options: Ednn, task: Task) -> Candidates:
    statement, flow = form.statement, None
    with suppress(NotAGradientFlow):
        flow = gradient_flow(statement)
    guessed = field_scales(statement)
    job = EvolutionSetup(
        form, {name: ansatz(form, name, scale) for name, scale in guessed.items()}, flow, options, task
    )
    aim = first_aim = min(_FIRST_AIM * task.tol, _LOOSEST_AIM)
    euler, saved = options.stepper == "euler", task.memo.saved
    longest = options.step or statement.length(TIME) / (_EULER_STEPS if euler else 1)
    layout = (
        DenseArchitecture(form, options.layers, options.points) if options.layers else AdaptiveBasis.first(form, aim)
    )
    scales = {name: scale.size for name, scale in guessed.items()}
    if "run" in saved:
        run, (aim, longest, scales, best, fruitless) = _FinishedMarch(**saved["run"]), saved["state"]
    else:
        run, best, fruitless = _marched(job, layout, aim, longest, scales, task.memo.part("next", dict)), inf, 0
    while fruitless < _FRUITLESS_PASSES:
        memo = task.memo.part("next", partial(dict, run=vars(run), state=(aim, longest, scales, best, fruitless)))
        # A field that hardly varies is judged against its scale in the equations.
        seen = {name: own if own > 1e-9 * guessed[name].size else scales[name] for name, own in run.deviations.items()}
        # Where the scales prove smaller than was thought, that alone makes the next run finer.
        aim *= float(np.clip(min(scales[name] / seen[name] for name in seen), 1, _TIGHTENING)) / _TIGHTENING
        scales, longest = seen, min(longest, statement.length(TIME)) / (2 if euler else 1)
        aim = min(aim, first_aim)  # a solve may be resumed with a far tighter tol
        finer = cache(partial(_marched, job, layout.restored(run.layout).finer(aim), aim, longest, scales, memo))

        def compare(finer: Callable[[], _FinishedMarch] = finer) -> Comparison:
            # The finer run's own error is at most half of this one's.
            return Comparison(finer().fields, "a run with a finer network and shorter steps", factor=2.0)

        error = yield Candidate(run.fields, compare, run.details)
        fruitless, best = 0 if error < 0.7 * best else fruitless + 1, float(np.fmin(best, error))
        if fruitless < _FRUITLESS_PASSES:
            run = finer()
    advice = "Choose wider layers, or leave them out" if options.layers else "Use method 'fd'"
    raise Stalled(f"Finer runs no longer lower the error. {advice}.{looser_tol(best)}")


def _marched(
    job: EvolutionSetup,
    layout: AdaptiveBasis | DenseArchitecture,
    aim: float,
    longest: float,
    scales: Mapping[str, float],
    memo: Memo,
) -> _FinishedMarch:
    if "run" in memo.saved:
        return _FinishedMarch(**memo.saved["run"])
    while True:
        try:
            march = WeightMarch(job, layout, aim, longest, scales, memo.part("march", dict))
        except LargerNetworkNeeded as outgrown:
            layout = outgrown.layout
        else:
            run = _FinishedMarch(march.fields(), march.details(), march.deviations, march.stage.layout.saved())
            memo.keep(partial(dict, run=vars(run)))
            return run
