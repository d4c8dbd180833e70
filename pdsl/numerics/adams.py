"""The Adams predictor and corrector of order 8, by numpy or in C, for long runs recorded at short, equal steps.

It takes half the evaluations of a Runge-Kutta method and has nothing to interpolate. That method starts it, and takes
over wherever its error is too large. The scheme is Adams-Bashforth-Moulton in the mode PECE, with Milne's estimate of
the error: Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I (Springer, 2nd edition, 1993),
section III.1.

A `Flow` holds the ODEs of a batch of independent runs, and their error control. A state is (variables, copies, runs),
where the copies of a run are slight variations of it, and only the first one's error is checked. A frame is the state
at one output time. The Adams method takes one step for each frame.
"""

import ctypes
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pdsl.numerics import compiled_adams, dormand_prince, native
from pdsl.numerics.cores import side_by_side, thread_count
from pdsl.numerics.dormand_prince import Flow
from pdsl.numerics.polynomials import Floats

_ORDER = 8  # that of the Runge-Kutta method, so that the two agree in accuracy
_BLOCK = 20  # steps, whose arrays stay in the cache
_CHECKED = 5  # one step in so many: an error stays in the history for longer than that
_MILNE = 0.03  # the corrector's error, as a share of its difference from the predictor
_STRETCHES = (32, 1024)  # frames by Runge-Kutta before another try: the least, and the most after failed tries


class CompiledRates(NamedTuple):
    """A flow's rates as `compiled` gives them, and their coefficients as (coefficients, copies * runs)."""

    library: ctypes.CDLL
    coefficients: Floats


def integrate(
    flow: Flow, state: Floats, times: Floats, result: Floats, kept: Sequence[int], loop: CompiledRates | None = None
) -> None:
    """Integrates the flow from `state`, and writes the `kept` variables into `result` as (runs, times, kept, copies).

    `times` are equally spaced from zero, and the flow must have no stops (times that a step may not cross). Stretches
    of Runge-Kutta steps alternate with Adams steps, and grow longer while the Adams steps keep failing.

    `flow.origins` are the times at which the runs start. With a `loop`, the Adams steps are taken in C.
    """
    done = 0
    stretch = _STRETCHES[0]
    runs = state.shape[-1]
    while done < len(times) - 1:
        part = replace(flow, origins=flow.origins + times[done])
        frames = np.empty((runs, min(stretch, len(times) - done), *state.shape[:2]))
        dormand_prince.integrate(part, state, times[: frames.shape[1]], frames, range(len(state)))
        _copy(frames[:, :, kept], result[:, done : done + frames.shape[1]], thread_count() if loop else 1)
        frames = np.moveaxis(frames, 0, -1)
        done += len(frames) - 1
        if not np.isfinite(frames[-1]).all() or done == len(times) - 1:
            state = frames[-1]
            steps = 0
        else:
            part = replace(flow, origins=flow.origins + times[done])
            state, steps = _multistep(part, frames[-_ORDER:], times[1], result[:, done + 1 :], kept, loop)
        done = done + steps
        stretch = _STRETCHES[0] if steps > stretch else min(2 * stretch, _STRETCHES[1])


def _copy(source: Floats, target: Floats, threads: int) -> None:
    """Copies on so many threads. A first write to each run makes the system clear its memory, which takes long."""
    pairs = zip(np.array_split(target, threads), np.array_split(source, threads))
    side_by_side([partial(np.copyto, *pair) for pair in pairs])


def _weights(newest: int) -> Floats:
    """The Adams weights of the rates at the 8 whole times up to `newest`, for the integral from time 0 to 1.

    A `newest` of 0 gives the predictor (Adams-Bashforth), and 1 the corrector (Adams-Moulton).
    """
    nodes = np.arange(newest - _ORDER + 1, newest + 1.0)
    return np.linalg.solve(np.vander(nodes, increasing=True).T, 1 / np.arange(1, _ORDER + 1))


def subdivision(tightening: float) -> int:
    """Into how many to cut each step, so that the error falls by at least that factor."""
    return math.ceil(tightening ** (1 / _ORDER))


def compiled(rates: Sequence[str], coefficients: int) -> ctypes.CDLL | None:
    """The library for `CompiledRates`, from C texts as `compiled_adams.source` takes them. None without a compiler."""
    return native.compiled(compiled_adams.source(rates, coefficients, _ORDER, _CHECKED))


def _multistep(
    flow: Flow, past: Floats, step: float, result: Floats, kept: Sequence[int], loop: CompiledRates | None
) -> tuple[Floats, int]:
    """Takes Adams steps from the 8 `past` states, and fills `result` for as long as every run's error is allowed.

    Returns the last state, and the number of steps. Later frames of `result` may hold steps that failed.

    `past` is (8, variables, copies, runs), at intervals of `step` up to the times `flow.origins`. `result` and `kept`
    are as in `integrate`. Of the flow, `allowed` gives the error to allow, `reach` records the range of values on which
    that depends, and `tick` reports progress. A block of steps is held to what is allowed at its start. That only
    grows, so a long block that fails is tried again in short ones.
    """
    weights = step * _weights(0), step * _weights(1)
    state = past[-1]
    take = compiled_adams.CompiledSteps(*loop, *weights) if loop else ArraySteps(flow, state.shape, *weights)
    # These come from the flow's own rates, so a compiled loop that differed from them would fail its first block.
    slopes = np.empty(past.shape)
    for number, (values, rows) in enumerate(zip(past, slopes), 1 - _ORDER):
        _evaluate(flow, flow.origins + number * step, list(values), rows)
    done = 0
    length = _BLOCK
    while count := min(length, result.shape[1] - done):
        clocks = step * np.arange(done + 1, done + 1 + count, dtype=float)
        reached, latest, misses = take(state, slopes, clocks, result[:, done : done + count], kept)
        if (_MILNE * misses[:, 0] <= flow.allowed(state[:, 0])).all():
            state, slopes = reached, latest
            flow.reach(state[:, 0])
            done += count
            length = min(2 * length, take.longest)
            flow.tick(flow.origins[0] + done * step)
        elif count > _BLOCK:
            length = _BLOCK
        else:
            break
    return state, done


def _evaluate(flow: Flow, time: Floats, state: Sequence[Floats], targets: Iterable[Floats]) -> None:
    """Writes the rate of each variable into its array among `targets`."""
    for row, rate in zip(targets, flow.rates(time, state)):
        row[...] = rate


class ArraySteps:
    """Takes blocks of Adams steps by numpy, for states of that `shape`, with these weights times the step."""

    longest = _BLOCK

    def __init__(self, flow: Flow, shape: tuple[int, ...], predictor: Floats, corrector: Floats) -> None:
        self._flow = flow
        self._predictor = predictor
        self._corrector = corrector
        self._states = np.empty((_BLOCK + 1, *shape))
        self._slopes = np.empty((_BLOCK + _ORDER, *shape))
        # All views are made once, since a step takes only microseconds.
        history = self._slopes.reshape(len(self._slopes), -1)
        self._windows = [history[number : number + _ORDER] for number in range(_BLOCK + 1)]
        self._flat = list(self._states.reshape(_BLOCK + 1, -1))
        self._rows = [list(part) for part in self._slopes]
        self._variables = [list(part) for part in self._states]

    def __call__(
        self, state: Floats, slopes: Floats, clocks: Floats, result: Floats, kept: Sequence[int]
    ) -> tuple[Floats, Floats, Floats]:
        """Steps from `state`, whose 8 latest rates are `slopes`, to each of the `clocks`, and fills `result`.

        Returns the last state, its latest rates, and the greatest miss: a difference of predictor and corrector.
        """
        flow = self._flow
        flat = self._flat
        count = len(clocks)
        self._states[0] = state
        self._slopes[:_ORDER] = slopes
        guess, misses = np.zeros((2, *state.shape))
        flat_guess = guess.ravel()
        guessed = list(guess)
        for number, time in enumerate(flow.origins + clocks[:, None] if flow.timed else clocks):
            np.dot(self._predictor, self._windows[number], out=flat_guess)
            flat_guess += flat[number]
            _evaluate(flow, time, guessed, self._rows[number + _ORDER])
            np.dot(self._corrector, self._windows[number + 1], out=flat[number + 1])
            flat[number + 1] += flat[number]
            _evaluate(flow, time, self._variables[number + 1], self._rows[number + _ORDER])
            if (count - 1 - number) % _CHECKED == 0:
                guess -= self._states[number + 1]
                np.maximum(misses, np.abs(guess, out=guess), out=misses)
        picked = slice(None) if list(kept) == list(range(len(state))) else list(kept)
        result[:] = self._states[1 : count + 1, picked].transpose(3, 0, 1, 2)
        return self._states[count].copy(), self._slopes[count : count + _ORDER], misses
