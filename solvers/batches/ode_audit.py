"""The audit of runs by explicit steps, whose errors are controlled only one step at a time.

A few runs are repeated with shorter steps, which shows what their errors add up to. If that is too much, and shorter
steps would cure it, all runs are made again. If they would not, the runs are chaotic. The few are also solved by the
driver, which audits its answers. Of a long or a chaotic record it solves only the start.
"""

from contextlib import suppress
from enum import Enum, auto

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.numerics.dormand_prince import TooStiff
from pdsl.solvers.batches.audit import agrees, solved_alone, until
from pdsl.solvers.batches.layout import OutputLayout
from pdsl.solvers.batches.ode_runs import ExplicitOdeRuns
from pdsl.solvers.batches.parameters import Tensors, run_count

_TIGHTER = 100.0  # which makes steps of order 8 about half as long
_PARTED = 10.0  # times tol, at one frame: there is no need to go on
_PATIENCE = 2.5  # times as long: by then chaos has made up for the tighter tolerance
_GLANCE = 50  # steps between comparisons
_MOST_STEPS = 300  # beside those that end at breaks; a record that takes more is long
_STEPS_TO_A_STOP = 8
_START = 0.25  # of the time that those steps cover: too short for chaos to amplify their errors to tol
_FRAMES = 101


class AuditVerdict(Enum):
    SOUND = auto()
    INACCURATE = auto()  # the steps were too long, and have been shortened for another try
    WRONG = auto()


def audit_runs(
    explicit: ExplicitOdeRuns, statement: Statement, layout: OutputLayout, sample: Tensors, values: Floats
) -> AuditVerdict:
    """`values` are the sample's (runs, times, fields). Raises Stalled if a run has no audited solution."""
    task = explicit.task
    times = layout.times
    again, clock = _repeated(explicit, layout, sample, times, _TIGHTER, values)
    is_accurate = _are_close(values, again, task.tol)
    if not is_accurate and explicit.tightening == 1:
        soon = times[times <= max(times[0] + _PATIENCE * (clock[-1] - times[0]), times[1])]
        tight = _repeated(explicit, layout, sample, soon, _TIGHTER)[0]
        if _are_close(tight, _repeated(explicit, layout, sample, soon, _TIGHTER**2, tight)[0], task.tol):
            explicit.tightening = _TIGHTER
            return AuditVerdict.INACCURATE
    most = _MOST_STEPS + _STEPS_TO_A_STOP * len(explicit.stops)
    if len(clock) > most or not is_accurate:
        end = times[0] + _START * (clock[:most][-1] - times[0])
        times = np.linspace(times[0], end, _FRAMES)
        statement = until(statement, explicit.march.coordinate, end)
        values = _repeated(explicit, layout, sample, times, _TIGHTER)[0]
    for run, own in enumerate(values):
        solution = solved_alone(statement, sample, run, task)
        if not agrees(solution, dict(zip(layout.fields, own.T)), {explicit.march.coordinate: times}):
            return AuditVerdict.WRONG
    return AuditVerdict.SOUND


def _repeated(
    explicit: ExplicitOdeRuns,
    layout: OutputLayout,
    sample: Tensors,
    times: Floats,
    tightening: float,
    others: Floats | None = None,
) -> tuple[Floats, list[float]]:
    """The runs by shorter steps, and the time before each step. They are NaN once they have parted from `others`."""
    values = np.full((run_count(sample), len(times), len(layout.fields)), np.nan)
    clock: list[float] = []

    def count(time: float) -> None:
        clock.append(time)
        if others is None or len(clock) % _GLANCE:
            return
        if (np.abs(values - others) > _PARTED * explicit.task.tol * _scales(others)).any():
            raise _Parted

    with suppress(TooStiff, _Parted):
        explicit.repeat(sample, times, layout.fields, values[..., None], tightening, count)
    return values, clock


class _Parted(Exception):
    """Two versions of a run differ already."""


def _scales(values: Floats) -> Floats:
    """What tol is relative to, for each run and field. Less than rounding is no deviation."""
    floor = 1e-10 * np.abs(values).max(axis=1, keepdims=True) + np.finfo(float).tiny
    return np.asarray(np.maximum(values.std(axis=1, keepdims=True), floor))


def _are_close(values: Floats, others: Floats, tol: float) -> bool:
    return bool((np.mean(np.square((values - others) / _scales(values)), axis=1) <= (tol / 2) ** 2).all())
