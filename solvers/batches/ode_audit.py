"""The audit of runs by explicit steps, whose errors are controlled only one step at a time.

A few runs are repeated with shorter steps, which shows what their errors add up to. If that is too much, and shorter
steps would cure it, all runs are made again. If they would not, the runs are chaotic or unstable, and the time up to
which they hold is noted. The few are also solved by the driver, which audits its answers. Of a long or a chaotic record
it solves only the start.

A run is the solution for one set of parameter values. A frame is the values at one output time. The driver is the
ordinary checked solve of one problem. A break is a time at which the data jump or kink, and `tightening` is the factor
by which a step's tolerance is divided.
"""

from contextlib import suppress
from enum import Enum, auto

import numpy as np

from pdsl.fields.base import Floats
from pdsl.numerics.dormand_prince import TooStiff
from pdsl.solvers.batches.audit import agrees
from pdsl.solvers.batches.layout import OutputLayout
from pdsl.solvers.batches.ode_runs import ExplicitOdeRuns
from pdsl.solvers.batches.parameters import RunParameters, run_count
from pdsl.solvers.batches.separate import SeparateRuns

_TIGHTER = 100.0  # which makes steps of order 8 about half as long
_TIGHTEST = 1e4  # in all: the repetition that tests it is then near rounding
_PARTED = 10.0  # times tol, at one frame: there is no need to go on
_PATIENCE = 2.5  # times as long: by then chaos has made up for the tighter tolerance
_STEPS_TO_A_COMPARISON = 50  # which then costs little beside them
_MOST_STEPS = 300  # beside those that end at breaks; a record that takes more is long
_STEPS_TO_A_STOP = 8  # that a break costs, as the steps grow again
_START = 0.25  # of the time that those steps cover: too short for chaos to amplify their errors to tol
_FRAMES = 101  # at which that start is compared
_ROUNDING = 1e-10  # of a field's size: a smaller deviation is no scale for its error


class AuditVerdict(Enum):
    SOUND = auto()
    INACCURATE = auto()  # the steps were too long, and have been shortened for another try
    WRONG = auto()  # they disagree with an audited solve, and must be made as a batch instead


def audit_runs(
    explicit: ExplicitOdeRuns, separate: SeparateRuns, layout: OutputLayout, sample: RunParameters, values: Floats
) -> AuditVerdict:
    """Judges a sample of runs against shorter steps and against solves of their own.

    `values` are the sample's (runs, times, fields). Before it returns INACCURATE, it tightens the steps of `explicit`.
    Raises Stalled if a run has no audited solution.
    """
    tol = explicit.task.tol
    times = layout.times
    most = _MOST_STEPS + _STEPS_TO_A_STOP * len(explicit.stops)
    again, clock = _repeated(explicit, layout, sample, times, _TIGHTER, values)
    is_accurate = _are_close(values, again, tol)
    parting = clock[-1] if clock else _parting_time(times, again, values, tol)
    if not is_accurate and (cure := _curing_factor(explicit, layout, sample, parting)):
        explicit.tightening *= cure
        return AuditVerdict.INACCURATE
    explicit.accurate_until = None if is_accurate else _holding_time(times, again, values, tol)
    clock = clock or _first_steps(explicit, layout, sample, parting, most + 1)
    is_shortened = len(clock) > most or not is_accurate
    if is_shortened:
        times = np.linspace(times[0], times[0] + _START * (clock[:most][-1] - times[0]), _FRAMES)
        values, _ = _repeated(explicit, layout, sample, times, _TIGHTER)
    axes = {explicit.march.coordinate: times}
    # Where no term can hide anything, the start shows only whether the rates are those stated. One run tells that.
    for run, own in enumerate(values[:1] if is_shortened and explicit.is_featureless else values):
        solution = separate.solution(sample, run, axes if is_shortened else None)
        if not agrees(solution, dict(zip(layout.fields, own.T)), axes):
            return AuditVerdict.WRONG
    return AuditVerdict.SOUND


def _curing_factor(
    explicit: ExplicitOdeRuns, layout: OutputLayout, sample: RunParameters, parting: float
) -> float | None:
    """The least further tightening whose runs hold for much longer than up to `parting`. In chaos there is none.

    More than `_TIGHTER` in all is worth its cost only if the runs then hold to their end.
    """
    times = layout.times
    soon = times[times <= max(times[0] + _PATIENCE * (parting - times[0]), times[1])]
    most = (_TIGHTEST if len(soon) == len(times) else _TIGHTER) / explicit.tightening
    factor = _TIGHTER
    while factor <= most:
        tight, _ = _repeated(explicit, layout, sample, soon, factor)
        tighter, _ = _repeated(explicit, layout, sample, soon, factor * _TIGHTER, tight)
        if _are_close(tight, tighter, explicit.task.tol):
            return factor
        factor *= _TIGHTER
    return None


def _repeated(
    explicit: ExplicitOdeRuns,
    layout: OutputLayout,
    sample: RunParameters,
    times: Floats,
    tightening: float,
    others: Floats | None = None,
) -> tuple[Floats, list[float]]:
    """The runs by shorter steps, and the time before each step. They are NaN once they have parted from `others`.

    Compiled steps are so quick that they go on to the end. Their number says nothing, so they give no times.
    """
    if (values := explicit.subdivided(sample, times, layout.fields, tightening)) is not None:
        return values, []
    values = np.full((run_count(sample), len(times), len(layout.fields)), np.nan)
    clock: list[float] = []

    def count(time: float) -> None:
        """Records a step's time, and now and then stops the runs if they have parted from `others`."""
        clock.append(time)
        if others is None or len(clock) % _STEPS_TO_A_COMPARISON:
            return
        if _have_parted(values, others, explicit.task.tol).any():
            raise _Enough

    with suppress(TooStiff, _Enough):
        explicit.repeat(sample, times, layout.fields, values[..., None], tightening, count)
    return values, clock


def _first_steps(
    explicit: ExplicitOdeRuns, layout: OutputLayout, sample: RunParameters, end: float, most: int
) -> list[float]:
    """The time before each of the shorter Runge-Kutta steps up to `end`, for at most that many."""
    times = np.array([*layout.times[:2], max(end, layout.times[2])])
    clock: list[float] = []

    def count(time: float) -> None:
        clock.append(time)
        if len(clock) == most:
            raise _Enough

    with suppress(TooStiff, _Enough):
        explicit.repeat(sample, times, (), np.empty((run_count(sample), len(times), 0, 1)), _TIGHTER, count)
    return clock


class _Enough(Exception):
    """Further steps would show no more."""


def _have_parted(values: Floats, others: Floats, tol: float) -> np.ndarray:
    """For each frame, whether two versions of (runs, times, fields) differ there by far more than tol."""
    return np.asarray((np.abs(values - others) > _PARTED * tol * _scales(others)).any((0, 2)))


def _parting_time(times: Floats, values: Floats, others: Floats, tol: float) -> float:
    """When two versions of the runs first part, or else the last time."""
    return float(times[_have_parted(values, others, tol)].min(initial=times[-1]))


def _holding_time(times: Floats, values: Floats, others: Floats, tol: float) -> float:
    """When two versions first differ by tol. No scale exceeds the swing so far, since the error may swell it later."""
    swings = np.maximum.accumulate(others, 1) - np.minimum.accumulate(others, 1) + _ROUNDING * np.abs(others)
    holds = np.abs(values - others) <= tol * np.minimum(_scales(others), swings)
    return float(times[~holds.all((0, 2))].min(initial=times[-1]))


def _scales(values: Floats) -> Floats:
    """What tol is relative to, for each run and field. Less than rounding is no deviation."""
    floor = _ROUNDING * np.abs(values).max(axis=1, keepdims=True) + np.finfo(float).tiny
    return np.asarray(np.maximum(values.std(axis=1, keepdims=True), floor))


def _are_close(values: Floats, others: Floats, tol: float) -> bool:
    """Whether two versions of (runs, times, fields) agree to half of tol, in every run and field."""
    return bool((np.mean(np.square((values - others) / _scales(values)), axis=1) <= (tol / 2) ** 2).all())
