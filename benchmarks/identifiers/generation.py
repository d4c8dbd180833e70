"""Times `simulate` on Lorenz's system, beside a numpy loop and diffrax. Neither peer checks its runs.

Run as `OMP_NUM_THREADS=1 python -m benchmarks.identifiers.generation`. Times are the processor's.
"""

import resource
import subprocess
import time
from pathlib import Path

import numpy as np

import pdsl
from benchmarks.environments import python_for
from tutorials.chaotic_series import DT
from tutorials.common import print_table

RUNS, STEPS = 1500, 10_000
LOWER, UPPER = np.array([9, 23.5, 1.4]), np.array([15, 28.5, 2.8])


def timed(work, repeats=1):
    seconds = []
    for _ in range(repeats):
        began, result = time.process_time(), work()
        seconds.append(time.process_time() - began)
    return float(np.median(seconds)), result


def rates(state, values):
    x, y, z = state
    return np.array([values[0] * (y - x), x * (values[1] - z) - y, x * y - values[2] * z])


def by_hand(runs, steps):
    values = np.random.default_rng(0).uniform(LOWER, UPPER, (runs, 3)).T.copy()
    state, states = np.array([-10.0, 10, 20])[:, None] + 0 * values, np.empty((steps, 3, runs))
    for step in range(steps):
        first = rates(state, values)
        second = rates(state + DT / 2 * first, values)
        third = rates(state + DT / 2 * second, values)
        states[step] = state = state + DT / 6 * (first + 2 * (second + third) + rates(state + DT * third, values))
    return states.shape


def by_diffrax():
    """Its seconds with compilation, and without."""
    runner = Path(__file__).parents[1] / "runners" / "diffrax_lorenz.py"
    command = [python_for("diffrax"), "-P", runner, *map(str, (RUNS, STEPS, DT))]
    return [float(word) for word in subprocess.check_output(command, text=True).split()]


def main():
    pdsl.Problem.load("learn_lorenz").simulate(runs=2, dt=10)  # for the imports
    ours = timed(lambda: pdsl.Problem.load("learn_lorenz").simulate(runs=RUNS, dt=DT).sizes, 3)[0]
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    peers = ["numpy, RK4", "diffrax, with its compilation", "diffrax, once compiled"]
    seconds = [timed(lambda: by_hand(RUNS, STEPS), 3)[0], *by_diffrax()]
    rows = [[peer, f"{own / ours:.2f}"] for peer, own in zip(peers, seconds)]
    print_table(f"15 million states take {ours:.2f} s and {memory:.2f} GB", ["peer", "its time over ours"], rows)


if __name__ == "__main__":
    main()
