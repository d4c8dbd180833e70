"""Runs of ever finer networks and steps, each of which is the check on the one before."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from math import inf

import numpy as np

from pdsl.compiler.energy import NotAGradientFlow, gradient_flow
from pdsl.compiler.evolution.form import Evolution
from pdsl.compiler.evolution.walls import ansatz
from pdsl.compiler.scales import field_scales
from pdsl.language.statement import TIME
from pdsl.solvers.base import Candidate, Candidates, Comparison, Stalled, Task
from pdsl.solvers.evolution.layouts import Dense, Growing
from pdsl.solvers.evolution.march import March, Outgrown
from pdsl.solvers.evolution.methods import Ednn
from pdsl.solvers.evolution.stage import Job

_FIRST_AIM = 2.0  # times tol: both measures of a run's error are those of a coarser run
_LOOSEST_AIM = 3e-3
_TIGHTENING = 5.0
_EULER_STEPS = 1000
_FRUITLESS_PASSES = 3


def passes(form: Evolution, options: Ednn, task: Task) -> Candidates:
    statement, flow = form.statement, None
    with suppress(NotAGradientFlow):
        flow = gradient_flow(statement)
    guessed = field_scales(statement)
    job = Job(form, {name: ansatz(form, name, scale) for name, scale in guessed.items()}, flow, options, task)
    aim, euler = min(_FIRST_AIM * task.tol, _LOOSEST_AIM), options.stepper == "euler"
    longest = options.step or statement.length(TIME) / (_EULER_STEPS if euler else 1)
    layout = Dense(form, options.layers, options.points) if options.layers else Growing.first(form, aim)
    scales = {name: scale.size for name, scale in guessed.items()}
    run, best, fruitless = _marched(job, layout, aim, longest, scales), inf, 0
    while fruitless < _FRUITLESS_PASSES:
        # A field that hardly varies is judged against its scale in the equations.
        seen = {name: own if own > 1e-9 * guessed[name].size else scales[name] for name, own in run.deviations.items()}
        # Where the scales prove smaller than was thought, that alone makes the next run finer.
        aim *= float(np.clip(min(scales[name] / seen[name] for name in seen), 1, _TIGHTENING)) / _TIGHTENING
        scales, longest = seen, min(longest, statement.length(TIME)) / (2 if euler else 1)
        finer = _later(job, run.stage.layout.finer(aim), aim, longest, scales)

        def compare(finer: Callable[[], March] = finer) -> Comparison:
            # The finer run's own error is at most half of this one's.
            return Comparison(finer().fields(), "a run with a finer network and shorter steps", factor=2.0)

        error = yield Candidate(run.fields(), compare, run.details())
        fruitless, best = 0 if error < 0.7 * best else fruitless + 1, float(np.fmin(best, error))
        if fruitless < _FRUITLESS_PASSES:
            run = finer()
    advice = "Choose wider layers, or leave them out" if options.layers else "Use method 'fd'"
    raise Stalled(f"Finer runs no longer lower the error. {advice}, or allow a looser tol.")


def _later(
    job: Job, layout: Growing | Dense, aim: float, longest: float, scales: Mapping[str, float]
) -> Callable[[], March]:
    return cache(lambda: _marched(job, layout, aim, longest, scales))


def _marched(job: Job, layout: Growing | Dense, aim: float, longest: float, scales: Mapping[str, float]) -> March:
    while True:
        try:
            return March(job, layout, aim, longest, scales)
        except Outgrown as outgrown:
            layout = outgrown.layout
