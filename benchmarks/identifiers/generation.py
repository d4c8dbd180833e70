"""Times `simulate` on Lorenz's system, beside a numpy loop and diffrax. Neither peer checks its runs.

Run as `OMP_NUM_THREADS=1 python -m benchmarks.identifiers.generation`, or without that for all cores. The error is the
RMS one over windows of 100 frames, each from its own first state, relative to the fields' deviations.
"""

import os
import resource
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import pdsl
from benchmarks.environments import python_for
from tutorials.chaotic_series import DT
from tutorials.common import print_table

RUNS, STEPS = 1500, 10_000
LOWER, UPPER = np.array([9, 23.5, 1.4]), np.array([15, 28.5, 2.8])
JUDGED, WINDOW = 200, 100  # runs whose error is measured, and frames


def clocks():
    """The processor's seconds, with those of a compiler, and the wall's."""
    return np.array([time.process_time() + os.times().children_user + os.times().children_system, time.perf_counter()])


def timed(work, repeats=1):
    """The median of each clock's time, and the last result."""
    seconds = []
    for _ in range(repeats):
        result = None  # frees the last one
        began = clocks()
        result = work()
        seconds.append(clocks() - began)
    return np.median(seconds, 0), result


def rates(state, values):
    x, y, z = state
    return np.array([values[0] * (y - x), x * (values[1] - z) - y, x * y - values[2] * z])


def by_hand(state, values, steps, dt=DT):
    """The states after each step of RK4, as (steps, 3, runs)."""
    states = np.empty((steps, *state.shape))
    for step in range(steps):
        first = rates(state, values)
        second = rates(state + dt / 2 * first, values)
        third = rates(state + dt / 2 * second, values)
        states[step] = state = state + dt / 6 * (first + 2 * (second + third) + rates(state + dt * third, values))
    return states


def error(states, values):
    """Of states as (steps, 3, runs), against steps that are a sixteenth as long."""
    states = states[..., :JUDGED]
    misses = [
        states[first + 1 : first + 1 + WINDOW]
        - by_hand(states[first], values[:, :JUDGED], 16 * WINDOW, DT / 16)[15::16]
        for first in range(0, STEPS - WINDOW, STEPS // 5)
    ]
    return float(np.sqrt(np.mean(np.square(misses / states.std(0)))))


def by_diffrax(method, values):
    """Its seconds with compilation, and without, and its error."""
    runner = Path(__file__).parents[1] / "runners" / "diffrax_lorenz.py"
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "states.npy")
        np.save(file, values)
        command = [python_for("diffrax"), "-P", runner, method, file, *map(str, (STEPS, DT, JUDGED))]
        first, later = np.reshape(subprocess.check_output(command, text=True).split(), (2, 2)).astype(float)
        return first, later, error(np.load(file), values)


def ours():
    """The seconds with compilation, and without, and the error."""

    def simulate():
        return pdsl.Problem.load("learn_lorenz").simulate(runs=RUNS, dt=DT)

    pdsl.Problem.load("learn_lorenz").simulate(runs=2, dt=10)  # for the imports
    first = timed(simulate)[0]
    later, data = timed(simulate, 5)
    states = np.stack([data[name][:JUDGED].T for name in "xyz"], 1)
    return first, later, error(states, np.stack([data.sigma, data.gamma, data.beta]))


def by_numpy(values):
    """As `ours`. It has nothing to compile."""
    seconds, states = timed(lambda: by_hand(np.array([[-10.0], [10], [20]]) + 0 * values, values, STEPS), 5)
    return seconds, seconds, error(states, values)


def main():
    results = {"pdsl": ours()}
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    values = np.random.default_rng(0).uniform(LOWER, UPPER, (RUNS, 3)).T.copy()
    results["numpy, RK4"] = by_numpy(values)
    results |= {f"diffrax, {method}": by_diffrax(method, values) for method in ("RK4", "Tsit5")}
    own = np.concatenate(results["pdsl"][:2])
    rows = [
        [name, *(f"{s:.2f} s, {s / o:.1f}x" for s, o in zip([*first, *later], own)), miss]
        for name, (first, later, miss) in results.items()
    ]
    heads = ["by", "first call: CPU", "wall", "once compiled: CPU", "wall", "error"]
    print_table(f"15 million states, for which pdsl takes {memory:.2f} GB", heads, rows)


if __name__ == "__main__":
    main()
