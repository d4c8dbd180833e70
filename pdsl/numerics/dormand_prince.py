"""The adaptive Runge-Kutta method of Dormand and Prince, of order 8, for many runs at once, over numpy or torch.

It is DOP853, with its dense output of order 7: Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I
(Springer, 2nd edition, 1993), sections II.5, II.6 and II.10. The coefficients are scipy's.

The runs keep in step while that costs little, since their outputs are then one matrix product. Once some hold the rest
back, by a switch or a blow-up, each takes its own steps.

A run is one initial value problem of the batch. Its copies are slight variations of it, which take the same steps. A
state is (variables, copies, runs). A frame is one output time, and the span is the whole time that a run covers. A
variable's swing is the range of its values so far. A seed is a variable whose rate vanishes with it, as a population's
does, so that even a tiny value matters. A step's excess is its error over the allowed error, and must not exceed one. A
defect is the residual of the dense output in the equations.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from pdsl.numerics.arrays import join, like, on_host, zeros
from pdsl.numerics.groups import enumerated
from pdsl.numerics.polynomials import Floats

Array = Any
Rates = Callable[[Array, Sequence[Array]], Sequence[Array]]
# Maps nodes, as fractions of a step, their times as (nodes, runs), and values as (variables, nodes, runs), to
# the rates at those nodes, in the shape of the values. They are NaN for a run in which a peak hides between nodes.
Probe = Callable[[Floats, Floats, Floats], Floats]

_STAGES = 12  # of a step proper
_ALL_STAGES = 16  # with one at the step's end, and three for the values inside it
_ORDER = 8  # and the number of terms of the dense output
_INSIDE = 1e-12  # of a step: its first and last stages keep this far inside it, to see its own side of a switch

# The control of steps. The first four are close to those of DOP853.
_SAFETY = 0.85
_MOST_SHRINKING = 0.2
_MOST_GROWTH = 5.0
_THIRD_ORDER_WEIGHT = 0.01  # of the squared error estimate of order 3, where it is combined with that of order 5
_FIRST_STEP = 0.25  # of the time between frames
_HELD_BACK = 8.0  # the runs part company once the shortest step is this many times shorter than the mean
_SHORTEST = 1e-13  # of the span: a run that needs a shorter step has blown up
_REACHED = 1e-12  # of the span: a time that is so near counts as reached
_FINE = 1e-10  # of the span: in a shorter step, a jump does no harm

# The error that is allowed.
_ROUNDING = 1e-14  # relative
_LEAST_SWING = 1e-6  # of a variable's size in the equations, for one that has not moved yet
_LEAST_SEED = 1e-100  # a seed is followed down to where its square would still not underflow

# Probes of the defect, between the stages.
_PROBES = np.linspace(0, 1, 6).clip(_INSIDE, 1 - _INSIDE)
_DEFECT = 5.0  # times the allowed error: a defect is of one order less than the error
_DEFECT_SLACK = 100.0  # times the change that sets that error, since the dense output is less exact than the step
_MISSED = 400.0  # the excess that cuts a step to 0.4
_COMPLEX_STEP = 1e-30  # gives the slope of a polynomial exactly

_HELD_VALUES = 2**24  # of the output, 128 MB, which a device gathers before the host waits for a copy

# When explicit steps are given up.
_GRACE = 500  # steps, before the pace is judged
_SPARE_STEPS = 5000  # with those for each frame, about what implicit steps would cost
_STEPS_TO_A_FRAME = 30
_STEPS_TO_A_TICK = 50  # between two reports of progress, at which the pace is also judged


class TooStiff(Exception):
    """Explicit steps would be far too many."""


@dataclass(frozen=True)
class Flow:
    """The ODEs y' = rates(t, y) of a batch of runs, with what controls the errors of their steps.

    A step's error is held to `tol` times the variable's swing so far. It is also held to `tol` times what the step
    changes. A variable that comes close to rest, as a dying epidemic does, then keeps the digits from which it may grow
    back, and a step that holds a jump becomes very short.
    """

    rates: Rates
    timed: bool  # whether the rates read the time
    origins: Floats  # the time at which each run starts
    stops: Floats  # times that no step crosses
    tol: float
    sizes: Floats  # the typical magnitude of each variable
    seeds: np.ndarray  # which variables have a rate that vanishes with them, and so feel no rounding of the others
    bounds: Floats  # the least and the greatest values so far, as (2, variables, runs); it is kept up to date
    tick: Callable[[float], None]  # is told the time now and then, to report progress; it may raise
    probe: Probe | None = None  # given if the rates may have narrow peaks, so that defects are checked too
    taken: Callable[[np.ndarray, float], None] | None = None  # is told which runs' steps pass, and the earliest time

    def allowed(self, values: Floats, changes: Floats | float = np.inf) -> Floats:
        """The error to allow in a step that reaches these values, by these changes, as (variables, runs)."""
        swings = np.maximum(self.bounds[1], values) - np.minimum(self.bounds[0], values)
        swings = np.maximum(swings, _LEAST_SWING * self.sizes[:, None])
        seeds = self.seeds[:, None]
        least = np.where(seeds, _LEAST_SEED, _ROUNDING) * np.maximum(swings, self.sizes[:, None])
        return np.minimum(self.tol * swings, self.tol * changes + least) + _ROUNDING * np.abs(values)

    def reach(self, values: Floats) -> None:
        """Widens the bounds to hold these values."""
        np.minimum(self.bounds[0], values, out=self.bounds[0])
        np.maximum(self.bounds[1], values, out=self.bounds[1])


@cache
def _tableau() -> tuple[Floats, Floats, Floats, Floats]:
    """DOP853's coefficients: the stages' times as fractions of a step, and three matrices of weights.

    Each matrix has a column for the state, and then one for each stage's rate times the step. Their rows give the
    values at the stages, the error estimates of orders 5 and 3, and the dense output's terms in `_polynomials`.
    """
    from scipy.integrate import DOP853 as method

    stages = np.zeros((_ALL_STAGES, 1 + _ALL_STAGES))
    errors = np.zeros((2, 1 + _ALL_STAGES))
    unit = np.eye(1 + _ALL_STAGES)
    stages[:, 0] = 1
    # Rows 0 to 11 are the step's own stages, row 12 is its end, and rows 13 to 15 serve the dense output.
    stages[:12, 1:13] = method.A
    stages[12, 1:13] = method.B
    stages[13:, 1:] = method.A_EXTRA
    errors[:, 1:14] = method.E5, method.E3
    change = stages[12] - unit[0]
    ends = [unit[0], change, unit[1] - change, 2 * change - unit[1] - unit[13]]
    fractions = np.concatenate([method.C, [1], method.C_EXTRA]).clip(_INSIDE, 1 - _INSIDE)
    return fractions, stages, errors, np.vstack([*ends, np.pad(method.D, ((0, 0), (1, 0)))])


def _polynomials(fractions: Floats) -> Floats:
    """The dense output's basis 1, s, s(1 - s), s^2 (1 - s), ... at fractions s of a step, along a new last axis."""
    return np.cumprod(np.stack([np.ones_like(fractions), *[fractions, 1 - fractions] * 4][:_ORDER], -1), -1)


@cache
def _probing() -> tuple[Floats, Floats]:
    """The weights of the state and the stages in the interpolant at the probes, and in its slope there."""
    basis = _polynomials(_PROBES + 1j * _COMPLEX_STEP) @ _tableau()[3]
    return basis.real.copy(), basis.imag / _COMPLEX_STEP


def _operations(state: Array) -> tuple[Callable[..., Array], Callable[..., Array]]:
    """A weighted sum of rows and a product, each of which writes into `out`, for this kind of array."""
    if isinstance(state, np.ndarray):
        return np.dot, np.multiply
    import torch

    return lambda weights, rows, out: torch.mv(rows.T, weights, out=out), torch.mul


def integrate(flow: Flow, state: Array, times: Floats, result: Floats, kept: Sequence[int]) -> None:
    """Integrates the flow from `state`, and writes the `kept` variables into `result` as (runs, times, kept, copies).

    `state` is (variables, copies, runs). The copies of a run take the same steps, so that differences between them are
    smooth. `times` count from each run's origin, and start at zero. A run that blows up is NaN. Raises TooStiff.
    """
    origins = flow.origins
    span = times[-1]
    stepper = _Dop853Step(flow, state, span)
    output = _Output(result, times, kept, on_host(state))
    elapsed = np.zeros(len(origins))
    steps = np.full(len(origins), _FIRST_STEP * times[1])
    stops = np.append(flow.stops, np.inf)
    moving = np.isfinite(on_host(state)).all((0, 1))
    result[~moving] = np.nan
    together = moving.all()
    most = _SPARE_STEPS + _STEPS_TO_A_FRAME * len(times)
    for count in range(most):
        now = origins + elapsed
        steps = np.minimum(steps, span - elapsed)
        together = together and steps.min() * _HELD_BACK > steps.mean()
        if len(flow.stops):
            ahead = stops[np.searchsorted(stops, now + _REACHED * (span + np.abs(origins)))]
            steps = np.minimum(steps, ahead - origins - elapsed)
        steps = np.full(len(steps), steps.min()) if together else steps * moving

        excess = stepper.attempt(now, steps)
        good = (excess <= 1) & moving
        if flow.taken and moving.any():
            flow.taken(good, float(now[moving].min()))
        if together and good.all():
            output.add_all(stepper.flat, _tableau()[3], elapsed[0], steps[0])
            stepper.accept()
            elapsed = elapsed + steps
        elif not together and good.any():
            output.add_each(stepper.dense_output(), elapsed, steps, good)
            stepper.accept(good)
            elapsed = elapsed + steps * good

        steps = steps * np.fmin(np.fmax(_SAFETY * excess ** (-1 / _ORDER), _MOST_SHRINKING), _MOST_GROWTH)
        moving &= elapsed < span * (1 - _REACHED)
        failed = moving & (steps < _SHORTEST * span)
        if failed.any() or not moving.any():
            output.flush()
        if failed.any():
            result[failed] = np.nan
            moving = moving & ~failed
            together = False
        if not moving.any():
            return
        if count % _STEPS_TO_A_TICK == 0:
            typical = float(np.mean(np.where(moving, elapsed, span)))
            flow.tick(origins[0] + typical)
            if count > _GRACE + most * typical / span:
                break
    raise TooStiff


class _Dop853Step:
    """The state of all runs, and the stages of an attempt at their next steps."""

    def __init__(self, flow: Flow, state: Array, span: float) -> None:
        """Allocates the work arrays on the device of `state`, which is (variables, copies, runs)."""
        self._flow = flow
        self._span = span
        self._fractions, *weights = _tableau()
        stages, self._errors, self._interpolant = (like(matrix, state) for matrix in weights)
        self._work = zeros((1 + _ALL_STAGES, *state.shape), state)  # the state, then each stage's rate times the step
        self._work[0] = state
        self.flat = self._work.reshape(1 + _ALL_STAGES, -1)
        self._inner, self._end = zeros((2, *state.shape), state)  # the values at a stage, and at the step's end
        self._product, self._multiply = _operations(state)
        # All views are made once, since a stage takes only microseconds.
        self._variables = list(self._inner)
        self._views = [
            (stages[stage, : stage + 1], self.flat[: stage + 1], list(self._work[stage + 1]))
            for stage in range(_ALL_STAGES)
        ]
        self._take_stages: Callable[..., Sequence[Array]] = self._stages
        if not isinstance(state, np.ndarray):
            from pdsl.numerics.cuda_graphs import graphed

            self._take_stages = graphed(self._stages, state.device)

    def _stages(self, lengths: Array, clocks: Array) -> list[Array]:
        """Computes the stages, and returns all that the host needs of the first copies as one (6, variables, runs).

        That is the step's end, its two error estimates, and the first, middle and last stages.
        """
        inner = self._inner
        inner_flat = inner.reshape(-1)
        for stage, (weights, rows, targets) in enumerate(self._views):
            self._product(weights, rows, out=inner_flat)
            if stage == _STAGES:
                self._end[...] = inner
            for rate, target in zip(self._flow.rates(clocks[stage], self._variables), targets):
                self._multiply(rate, lengths, out=target)
        misses = (self._errors @ self.flat).reshape(2, *inner.shape)
        samples = self._work[1 : _STAGES + 2 : _STAGES // 2]
        return [join([self._end[None, :, 0], misses[:, :, 0], samples[:, :, 0]], 0)]

    def attempt(self, now: Floats, steps: Floats) -> Floats:
        """Tries a step of length `steps` from time `now` in each run. Returns each run's error over what is allowed.

        Only a run's first copy is measured. The state does not move until `accept` is called.
        """
        flow = self._flow
        inner = self._inner
        lengths = like(steps[None], inner)
        clocks = like(now + self._fractions[:, None] * steps if flow.timed else self._fractions, inner)
        summary = on_host(self._take_stages(lengths, clocks)[0])
        self._reached = reached = summary[0]
        misses = summary[1:3]
        changes = np.abs(summary[3:]).max(0)
        changes[:, steps < _FINE * self._span] = np.inf
        fifth, third = np.square(misses / flow.allowed(reached, changes)).sum(1) / len(inner)
        excess = fifth / np.sqrt(fifth + _THIRD_ORDER_WEIGHT * third + np.finfo(float).tiny)
        if flow.probe:
            allowed = flow.allowed(reached, _DEFECT_SLACK * changes)
            excess = np.maximum(excess, self._defects(flow.probe, now, steps, allowed))
        return np.asarray(excess)

    def _defects(self, probe: Probe, now: Floats, steps: Floats, allowed: Floats) -> Floats:
        """For each run, the largest residual of the dense output in the equations, over what is allowed.

        The stages can straddle a narrow peak, or be thrown off it, and their own estimate is then worth nothing.

        `allowed` is the error to allow in the step, as (variables, runs). The result is an excess, capped at `_MISSED`.
        """
        rows = on_host(self._work[:, :, 0]).swapaxes(0, 1)
        values, slopes = (matrix @ rows for matrix in _probing())
        rates = probe(_PROBES, now + _PROBES[:, None] * steps, values)
        defects = (np.abs(rates * steps - slopes).max(1) / allowed).max(0)
        return np.asarray((steps > _FINE * self._span) * np.fmin(defects / _DEFECT, _MISSED))

    def dense_output(self) -> Floats:
        """The terms of each run's interpolant over the attempt, as (terms, variables, copies, runs)."""
        return on_host(self._interpolant @ self.flat).reshape(_ORDER, *self._inner.shape)

    def accept(self, runs: np.ndarray | None = None) -> None:
        """Moves the runs of this mask, or all of them, to the end of the attempt."""
        if runs is None:
            self._work[0] = self._end
            self._flow.reach(self._reached)
        else:
            moved = like(np.flatnonzero(runs), self._end)
            self._work[0][..., moved] = self._end[..., moved]
            self._flow.reach(np.where(runs, self._reached, self._flow.bounds[0]))


class _Output:
    """Writes into `result`, as (runs, times, kept, copies), the dense output at the output times that steps pass."""

    def __init__(self, result: Floats, times: Floats, kept: Sequence[int], state: Floats) -> None:
        """Records the initial `state` as the first frame. `kept` are the indices of the variables to record."""
        self.result = result
        self.times = times
        self.shape = state.shape
        self.kept = slice(None) if list(kept) == list(range(len(state))) else list(kept)
        # An output time counts as passed slightly early, so that rounding cannot lose the last one.
        self.reach = times - 2 * _REACHED * times[-1]
        result[:, 0] = np.moveaxis(state[self.kept], -1, 0)
        self._held: list[Array] = []  # consecutive frames that are still on the device, as (frames, all values)
        self._written = 1  # frames before those

    def add_all(self, flat: Array, interpolant: Floats, start: float, step: float) -> None:
        """Records the output times within a step that all runs have taken together.

        `flat` holds the state and the stages as rows, and `interpolant` maps them to the terms of the dense output.
        """
        first, last = np.searchsorted(self.reach, [start, start + step], "right")
        if last > first:
            if not self._held:
                self._written = int(first)
            self._held.append(like(_polynomials((self.times[first:last] - start) / step) @ interpolant, flat) @ flat)
            if isinstance(flat, np.ndarray) or (last - self._written) * flat.shape[1] > _HELD_VALUES:
                self.flush()

    def flush(self) -> None:
        """Writes the frames that `add_all` has held back."""
        if self._held:
            frames = self._held[0] if len(self._held) == 1 else join(self._held, 0)
            by_run = frames.reshape(-1, *self.shape)[:, self.kept].swapaxes(0, 3).swapaxes(1, 3).swapaxes(2, 3)
            if not isinstance(by_run, np.ndarray):
                by_run = by_run.contiguous()  # the device transposes far more quickly
            self.result[:, self._written : self._written + len(frames)] = on_host(by_run)
            self._held = []

    def add_each(self, terms: Floats, starts: Floats, steps: Floats, good: np.ndarray) -> None:
        """Records the output times within each run's own step, for the runs whose step is `good`.

        `terms` are those of the dense output, as (terms, variables, copies, runs).
        """
        first, last = np.searchsorted(self.reach, [starts, starts + steps], "right")
        runs, ranks = enumerated((last - first) * good)
        places = first[runs] + ranks
        basis = _polynomials((self.times[places] - starts[runs]) / steps[runs])
        self.result[runs, places] = np.einsum("np,pvcn->nvc", basis, terms[:, self.kept][..., runs])
