"""The audit of runs by explicit steps, whose errors are controlled only one step at a time.

The extreme runs are repeated with far shorter steps, which shows what their errors add up to, and are solved by the
driver, which audits its answers. A long record is compared only at its start: if it is chaotic, no two solves agree.
"""

from enum import Enum, auto

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.numerics.dormand_prince import TooStiff
from pdsl.solvers.identifiers.explicit import Explicit
from pdsl.solvers.identifiers.layout import Layout
from pdsl.solvers.reference.batch_audit import agrees, solved_alone, until
from pdsl.solvers.reference.batch_parameters import Tensors, run_count

_TIGHTER = 100.0  # which makes steps of order 8 about half as long
_MOST_STEPS = 300  # beside those that end at breaks; a record that takes more is long
_STEPS_TO_A_STOP = 8
_START = 0.25  # of the time that those steps cover: too short for chaos to amplify their errors to tol
_FRAMES = 101


class Finding(Enum):
    SOUND = auto()
    INACCURATE = auto()  # the steps were too long, and have been shortened for another try
    WRONG = auto()


def audit_runs(explicit: Explicit, statement: Statement, layout: Layout, sample: Tensors, values: Floats) -> Finding:
    """`values` are the sample's (runs, times, fields). Raises Stalled if a run has no audited solution."""
    task, times = explicit.task, layout.times
    again, reached = _repeated(explicit, layout, sample, times)
    is_accurate = not (_distances(values, again) > task.tol / 2).any()
    if reached is None and not is_accurate and explicit.tightening == 1:
        explicit.tightening = _TIGHTER
        return Finding.INACCURATE
    if reached is not None or not is_accurate:
        end = times[0] + _START * ((times[-1] if reached is None else reached) - times[0])
        times, statement = np.linspace(times[0], end, _FRAMES), until(statement, explicit.march.coordinate, end)
        values = _repeated(explicit, layout, sample, times)[0]
    for run, own in enumerate(values):
        solution = solved_alone(statement, sample, run, task)
        if not agrees(solution, dict(zip(layout.fields, own.T)), {explicit.march.coordinate: times}):
            return Finding.WRONG
    return Finding.SOUND


def _repeated(explicit: Explicit, layout: Layout, sample: Tensors, times: Floats) -> tuple[Floats, float | None]:
    """The runs by shorter steps. If those are too many, also the time that they reached."""
    values = np.full((run_count(sample), len(times), len(layout.fields), 1), np.nan)
    reached: list[float] = []

    def count(time: float) -> None:
        reached.append(time)
        if len(reached) > _MOST_STEPS + _STEPS_TO_A_STOP * len(explicit.stops):
            raise TooStiff

    try:
        explicit.repeat(sample, times, layout.fields, values, _TIGHTER, count)
    except TooStiff:
        return values[..., 0], reached[-1]
    return values[..., 0], None


def _distances(values: Floats, others: Floats) -> Floats:
    """In the sense of tol, as (runs, fields). Less than rounding is no distance, and NaN is an infinite one."""
    scales = np.maximum(values.std(axis=1), 1e-10 * np.abs(values).max(axis=1)) + np.finfo(float).tiny
    return np.asarray(np.nan_to_num(np.sqrt(np.mean(np.square(values - others), axis=1)) / scales, nan=np.inf))
