"""Times generation, inference and refinement on Lorenz's system, each beside its peer.

    python -m benchmarks.identifiers [--identifier lorenz_cnn_100.nc]

The identifier is trained if the file is not there. Times are the processor's, on one thread.
"""

import argparse
import resource
import time
from pathlib import Path

import numpy as np
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares
from threadpoolctl import threadpool_limits

import pdsl
from benchmarks.inverse.baselines import one_step_costs, swarm
from tutorials.chaotic_series import DT, mean_error, unseen_windows
from tutorials.common import kept_identifier, print_table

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


def by_scipy(window):
    """From the middle of the ranges and the first reading, weighted for proportional noise."""
    times = DT * np.arange(len(window))

    def misses(place):
        run = solve_ivp(lambda _, s: rates(s, place), times[[0, -1]], place[3:], "DOP853", times, rtol=1e-6, atol=1e-6)
        return ((run.y.T - window) / (np.abs(window) + 0.1)).ravel()

    return least_squares(misses, np.r_[(LOWER + UPPER) / 2, window[0]], method="lm", xtol=1e-5, ftol=1e-5).x[:3]


def main(path, fits):
    problem = pdsl.Problem.load("learn_lorenz")
    problem.simulate(runs=2, dt=10)  # for the imports
    ours = timed(lambda: pdsl.Problem.load("learn_lorenz").simulate(runs=1500, dt=DT).sizes, 5)[0]
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    rows = [
        [
            f"15 million states, in {memory:.2f} GB",
            "numpy RK4",
            f"{timed(lambda: by_hand(1500, 10_000), 5)[0] / ours:.2f}",
            "",
            "",
        ]
    ]

    identifier = kept_identifier(path, problem, "cnn", window=100, dt=DT)
    _, windows, truths = unseen_windows(problem, 100, 2000)

    def error(values, count):
        return mean_error(dict(zip(truths, np.transpose(values))), {name: v[:count] for name, v in truths.items()})

    def identified(some, refine=False):
        return np.transpose([estimate.value for estimate in identifier.identify(some, refine=refine).values()])

    generator = np.random.default_rng(0)
    peers = {
        "particle swarm": timed(
            lambda: [swarm(one_step_costs(w.T, DT), LOWER, UPPER, generator) for w in windows[:fits]]
        ),
        "scipy least_squares": timed(lambda: [by_scipy(window) for window in windows[:fits]]),
    }
    for label, peer, work, count in (
        ("identify, a batch", "particle swarm", lambda: identified(windows), len(windows)),
        ("identify, one at a time", "particle swarm", lambda: [identified(w) for w in windows[:fits]], fits),
        ("refine, a batch", "scipy least_squares", lambda: identified(windows, refine=True), len(windows)),
    ):
        (seconds, values), (theirs, answers) = timed(work, 3), peers[peer]
        ratio = round(theirs / fits / (seconds / count))
        rows.append([label, peer, ratio, f"{error(values[:fits], fits):.4f}", f"{error(answers, fits):.4f}"])
    print_table("Windows have 1% noise", ["pdsl", "peer", "times as fast", "our MAE", "its MAE"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--identifier", type=Path, default=Path("lorenz_cnn_100.nc"), dest="path")
    parser.add_argument("--fits", type=int, default=100, help="windows that each peer is given")
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main(**vars(parser.parse_args()))
