"""The adaptive Runge-Kutta method of Dormand and Prince, of order 8, for many runs at once, over numpy or torch.

The runs keep in step while that costs little, since their outputs are then one matrix product. Once some hold the rest
back, by a switch or a blow-up, each takes its own steps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from pdsl.numerics.arrays import like, on_host, zeros
from pdsl.numerics.polynomials import Floats

Array = Any
Rates = Callable[[Array, Sequence[Array]], Sequence[Array]]
# From (nodes, runs) of times and (variables, nodes, runs) of values, the rates: NaN where a peak hides between nodes.
Probe = Callable[[Floats, Floats, Floats], Floats]

_STAGES = 12  # then one at the step's end, and three for the values inside it
_HELD_BACK = 8.0
_SHORTEST = 1e-13  # of the span
_FINE = 1e-10  # of the span: in a shorter step, a jump does no harm
_ROUNDING = 1e-14
_LEAST_SEED = 1e-100
_PROBES = np.linspace(0, 1, 6).clip(1e-12, 1 - 1e-12)
_DEFECT = 5.0
_DEFECT_SLACK = 100.0  # times the allowed error, and times the change that sets it
_MISSED = 400.0  # the excess that cuts a step to 0.4
_GRACE = 500  # steps, before the pace is judged


class TooStiff(Exception):
    """Explicit steps would be far too many."""


@dataclass(frozen=True)
class Flow:
    """The equations of a batch. A step's error is held to `tol` times the variable's swing so far, or its floor.

    It is also held to a share of what the step changes. A variable that comes close to rest, as a dying epidemic does,
    then keeps the digits from which it may grow back, and a step that holds a jump becomes very short.
    """

    rates: Rates
    timed: bool  # whether the rates read the time
    origins: Floats  # the time at which each run starts
    stops: Floats  # times that no step crosses
    tol: float
    sizes: Floats  # of the variables in the equations
    seeds: np.ndarray  # which variables have a rate that vanishes with them, and so feel no rounding of the others
    bounds: Floats  # the least and the greatest so far, as (2, variables, runs); it is kept up to date
    tick: Callable[[float], None]  # is told the time
    probe: Probe | None = None  # where the rates may have narrow peaks; is first given the nodes' shares of a step
    taken: Callable[[np.ndarray, float], None] | None = None  # is told whose step stands, and the earliest time

    def allowed(self, values: Floats, changes: Floats | float = np.inf) -> Floats:
        swings = np.maximum(self.bounds[1], values) - np.minimum(self.bounds[0], values)
        swings = np.maximum(swings, 1e-6 * self.sizes[:, None])
        seeds = self.seeds[:, None]
        least = np.where(seeds, _LEAST_SEED, _ROUNDING) * np.maximum(swings, self.sizes[:, None])
        return np.minimum(self.tol * swings, self.tol * changes + least) + _ROUNDING * np.abs(values)

    def reach(self, values: Floats) -> None:
        np.minimum(self.bounds[0], values, out=self.bounds[0])
        np.maximum(self.bounds[1], values, out=self.bounds[1])


@cache
def _tableau() -> tuple[Floats, Floats, Floats, Floats]:
    """Stage times, and the weights of the state and the stages in: each stage, two errors, and the interpolant."""
    from scipy.integrate import DOP853 as method

    stages = np.zeros((16, 17))
    errors = np.zeros((2, 17))
    unit = np.eye(17)
    stages[:, 0] = 1
    stages[:12, 1:13] = method.A
    stages[12, 1:13] = method.B
    stages[13:, 1:] = method.A_EXTRA
    errors[:, 1:14] = method.E5, method.E3
    change = stages[12] - unit[0]
    ends = [unit[0], change, unit[1] - change, 2 * change - unit[1] - unit[13]]
    # A hair inside the step, so that it sees its own side of a switch.
    fractions = np.concatenate([method.C, [1], method.C_EXTRA]).clip(1e-12, 1 - 1e-12)
    return fractions, stages, errors, np.vstack([*ends, np.pad(method.D, ((0, 0), (1, 0)))])


def _polynomials(fractions: Floats) -> Floats:
    """The interpolant's basis, along a new last axis."""
    return np.cumprod(np.stack([np.ones_like(fractions), *[fractions, 1 - fractions] * 4][:8], -1), -1)


@cache
def _probing() -> tuple[Floats, Floats]:
    """The weights of the state and the stages in the interpolant at the probes, and in its slope there."""
    basis = _polynomials(_PROBES + 1e-30j) @ _tableau()[3]  # a complex step gives the slope exactly
    return basis.real.copy(), 1e30 * basis.imag


def _operations(state: Array) -> tuple[Callable[..., Array], Callable[..., Array]]:
    if isinstance(state, np.ndarray):
        return np.dot, np.multiply
    import torch

    return lambda weights, rows, out: torch.mv(rows.T, weights, out=out), torch.mul


def integrate(flow: Flow, state: Array, times: Floats, result: Floats, kept: Sequence[int]) -> None:
    """Writes the `kept` variables into `result`, as (runs, times, kept, copies). A run that blows up is NaN.

    `state` is (variables, copies, runs). The copies of a run take the same steps, so that differences between them are
    smooth. `times` count from each run's origin, and start at zero.
    """
    fractions, *weights = _tableau()
    stages, errors, interpolant = (like(matrix, state) for matrix in weights)
    work = zeros((17, *state.shape), state)  # the state, then each stage's rate times the step
    work[0], flat, origins, span = state, work.reshape(17, -1), flow.origins, times[-1]
    elapsed = np.zeros(len(origins))
    steps = np.full(len(origins), times[1] / 4)
    moving = np.isfinite(on_host(state)).all((0, 1))
    stops = np.append(flow.stops, np.inf)
    output = _Output(result, times, kept, on_host(state))
    (inner, end) = zeros((2, *state.shape), state)
    result[~moving] = np.nan
    together = moving.all()
    # All views are made once, since a stage takes only microseconds.
    plan = [(stages[stage, : stage + 1], flat[: stage + 1], list(work[stage + 1])) for stage in range(16)]
    variables = list(inner)
    inner_flat = inner.reshape(-1)
    (product, multiply) = _operations(state)
    for count in range(most := 10 * _GRACE + 30 * len(times)):
        steps = np.minimum(steps, span - elapsed)
        together = together and steps.min() * _HELD_BACK > steps.mean()
        if len(flow.stops):
            ahead = stops[np.searchsorted(stops, origins + elapsed + 10 * _SHORTEST * (span + np.abs(origins)))]
            steps = np.minimum(steps, ahead - origins - elapsed)
        steps = np.full(len(steps), steps.min()) if together else steps * moving
        lengths = like(steps[None], state)
        clocks = like(origins + elapsed + fractions[:, None] * steps if flow.timed else fractions, state)
        for stage, (weight, rows, target) in enumerate(plan):
            product(weight, rows, out=inner_flat)
            if stage == _STAGES:
                end[...] = inner
            for rate, row in zip(flow.rates(clocks[stage], variables), target):
                multiply(rate, lengths, out=row)
        reached = on_host(end[:, 0])
        misses = on_host((errors @ flat).reshape(2, *state.shape)[:, :, 0])
        changes = np.abs(on_host(work[1 : _STAGES + 2 : _STAGES // 2, :, 0])).max(0)
        changes[:, steps < _FINE * span] = np.inf
        fifth, third = np.square(misses / flow.allowed(reached, changes)).sum(1) / len(state)
        excess = fifth / np.sqrt(fifth + 0.01 * third + 1e-300)
        if flow.probe:
            # The stages can straddle a narrow peak, or be thrown off it, and their estimate is then worth nothing.
            rows = on_host(work[:, :, 0]).swapaxes(0, 1)
            values, slopes = (matrix @ rows for matrix in _probing())
            rates = flow.probe(_PROBES, origins + elapsed + _PROBES[:, None] * steps, values)
            defects = (np.abs(rates * steps - slopes).max(1) / flow.allowed(reached, _DEFECT_SLACK * changes)).max(0)
            excess = np.maximum(excess, (steps > _FINE * span) * np.fmin(defects / _DEFECT, _MISSED))
        good = (excess <= 1) & moving
        if flow.taken and moving.any():
            flow.taken(good, float((origins + elapsed)[moving].min()))
        if together and good.all():
            output.add_all(flat, weights[2], elapsed[0], steps[0])
            work[0] = end
            elapsed = elapsed + steps
        elif not together and good.any():
            output.add_each(on_host(interpolant @ flat).reshape(8, *state.shape), elapsed, steps, good)
            work[0][..., like(good, state)] = end[..., like(good, state)]
            elapsed = elapsed + steps * good
        flow.reach(on_host(work[0, :, 0]))
        steps = steps * np.fmin(np.fmax(0.85 * excess**-0.125, 0.2), 5.0)
        moving &= elapsed < span * (1 - 10 * _SHORTEST)
        if (failed := moving & (steps < _SHORTEST * span)).any():
            result[failed] = np.nan
            moving = moving & ~failed
            together = False
        if not moving.any():
            return
        if count % 50 == 0:
            flow.tick(origins[0] + (typical := float(np.mean(np.where(moving, elapsed, span)))))
            if count > _GRACE + most * typical / span:
                break
    raise TooStiff


class _Output:
    """Fills in the values at the times that each step passes."""

    def __init__(self, result: Floats, times: Floats, kept: Sequence[int], state: Floats) -> None:
        self.result = result
        self.times = times
        self.shape = state.shape
        self.kept = slice(None) if list(kept) == list(range(len(state))) else list(kept)
        self.reach = times - 20 * _SHORTEST * times[-1]
        result[:, 0] = np.moveaxis(state[self.kept], -1, 0)

    def add_all(self, flat: Array, interpolant: Floats, start: float, step: float) -> None:
        first, last = np.searchsorted(self.reach, [start, start + step], "right")
        if last > first:
            values = on_host(like(_polynomials((self.times[first:last] - start) / step) @ interpolant, flat) @ flat)
            self.result[:, first:last] = values.reshape(-1, *self.shape)[:, self.kept].transpose(3, 0, 1, 2)

    def add_each(self, terms: Floats, starts: Floats, steps: Floats, good: np.ndarray) -> None:
        first, last = np.searchsorted(self.reach, [starts, starts + steps], "right")
        counts = (last - first) * good
        runs = np.repeat(np.arange(len(starts)), counts)
        places = np.arange(len(runs)) + (first + counts - np.cumsum(counts))[runs]
        basis = _polynomials((self.times[places] - starts[runs]) / steps[runs])
        self.result[runs, places] = np.einsum("np,pvcn->nvc", basis, terms[:, self.kept][..., runs])
