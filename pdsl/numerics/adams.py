"""The Adams predictor and corrector of order 8, over numpy, for long runs that are recorded at short, equal steps.

It takes half the evaluations of a Runge-Kutta method and has nothing to interpolate. That method starts it, and takes
over wherever its error is too large. The scheme is Adams-Bashforth-Moulton in the mode PECE, with Milne's estimate of
the error: Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations I (Springer, 2nd edition, 1993),
section III.1.

A `Flow` holds the ODEs of a batch of independent runs, and their error control. A state is (variables, copies, runs),
where the copies of a run are slight variations of it, and only the first one's error is checked. A frame is the state
at one output time. The Adams method takes one step for each frame.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pdsl.numerics import dormand_prince
from pdsl.numerics.dormand_prince import Flow
from pdsl.numerics.polynomials import Floats

_ORDER = 8  # that of the Runge-Kutta method, so that the two agree in accuracy
_BLOCK = 20  # steps, whose arrays stay in the cache
_CHECKED = 5  # one step in so many: an error stays in the history for longer than that
_MILNE = 0.03  # the corrector's error, as a share of its difference from the predictor
_STRETCHES = (32, 1024)  # frames by Runge-Kutta before another try: the least, and the most after failed tries


def integrate(flow: Flow, state: Floats, times: Floats, result: Floats, kept: Sequence[int]) -> None:
    """Integrates the flow from `state`, and writes the `kept` variables into `result` as (runs, times, kept, copies).

    `times` are equally spaced from zero, and the flow must have no stops (times that a step may not cross). Stretches
    of Runge-Kutta steps alternate with Adams steps, and grow longer while the Adams steps keep failing.

    `flow.origins` are the times at which the runs start.
    """
    done = 0
    stretch = _STRETCHES[0]
    runs = state.shape[-1]
    while done < len(times) - 1:
        part = replace(flow, origins=flow.origins + times[done])
        frames = np.empty((runs, min(stretch, len(times) - done), *state.shape[:2]))
        dormand_prince.integrate(part, state, times[: frames.shape[1]], frames, range(len(state)))
        result[:, done : done + frames.shape[1]] = frames[:, :, kept]
        frames = np.moveaxis(frames, 0, -1)
        done += len(frames) - 1
        if not np.isfinite(frames[-1]).all() or done == len(times) - 1:
            state = frames[-1]
            steps = 0
        else:
            part = replace(flow, origins=flow.origins + times[done])
            state, steps = _multistep(part, frames[-_ORDER:], times[1], result[:, done + 1 :], kept)
        done = done + steps
        stretch = _STRETCHES[0] if steps > stretch else min(2 * stretch, _STRETCHES[1])


def _weights(newest: int) -> Floats:
    """The Adams weights of the rates at the 8 whole times up to `newest`, for the integral from time 0 to 1.

    A `newest` of 0 gives the predictor (Adams-Bashforth), and 1 the corrector (Adams-Moulton).
    """
    nodes = np.arange(newest - _ORDER + 1, newest + 1.0)
    return np.linalg.solve(np.vander(nodes, increasing=True).T, 1 / np.arange(1, _ORDER + 1))


def _multistep(flow: Flow, past: Floats, step: float, result: Floats, kept: Sequence[int]) -> tuple[Floats, int]:
    """Takes Adams steps from the 8 `past` states, and fills `result` for as long as every run's error is allowed.

    Returns the last state, and the number of steps.

    `past` is (8, variables, copies, runs), at intervals of `step` up to the times `flow.origins`. `result` and `kept`
    are as in `integrate`. Of the flow, `timed` says whether the rates read the time, `allowed` gives the error to
    allow, `reach` records the range of values on which that depends, and `tick` reports progress.
    """
    shape = past.shape[1:]
    rates = flow.rates
    picked = slice(None) if list(kept) == list(range(shape[0])) else list(kept)
    predictor = step * _weights(0)
    corrector = step * _weights(1)
    states = np.empty((_BLOCK + 1, *shape))
    slopes = np.empty((_BLOCK + _ORDER, *shape))
    guess = np.empty(shape)
    # All views are made once, since a step takes only microseconds.
    flat = list(states.reshape(len(states), -1))
    history = slopes.reshape(len(slopes), -1)
    flat_guess = guess.ravel()
    windows = [history[number : number + _ORDER] for number in range(_BLOCK + 1)]
    rows = [list(part) for part in slopes]
    variables = [list(part) for part in states]
    guessed = list(guess)

    def evaluate(time: Floats, state: Sequence[Floats], targets: Sequence[Floats]) -> None:
        """Writes the rate of each variable into its array among `targets`."""
        for row, rate in zip(targets, rates(time, state)):
            row[...] = rate

    for number, state in enumerate(past):
        evaluate(flow.origins + (number + 1 - _ORDER) * step, list(state), rows[number])
    done = 0
    states[0] = past[-1]
    while count := min(_BLOCK, result.shape[1] - done):
        misses = np.zeros(shape)
        clocks = step * np.arange(done + 1, done + 1 + count)
        for number, time in enumerate(flow.origins + clocks[:, None] if flow.timed else clocks):
            np.dot(predictor, windows[number], out=flat_guess)
            flat_guess += flat[number]
            evaluate(time, guessed, rows[number + _ORDER])
            np.dot(corrector, windows[number + 1], out=flat[number + 1])
            flat[number + 1] += flat[number]
            evaluate(time, variables[number + 1], rows[number + _ORDER])
            if (count - 1 - number) % _CHECKED == 0:
                guess -= states[number + 1]
                np.maximum(misses, np.abs(guess, out=guess), out=misses)
        if not (_MILNE * misses[:, 0] <= flow.allowed(states[0, :, 0])).all():
            break
        flow.reach(states[count, :, 0])
        result[:, done : done + count] = states[1 : count + 1, picked].transpose(3, 0, 1, 2)
        done = done + count
        states[0] = states[count]
        slopes[:_ORDER] = slopes[count : count + _ORDER]
        flow.tick(flow.origins[0] + done * step)
    return states[0], done
