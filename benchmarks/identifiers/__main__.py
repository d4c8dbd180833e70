"""Times inference and refinement on Lorenz's system, each beside its peer.

    python -m benchmarks.identifiers [--identifier lorenz_cnn_100.nc]

The identifier is trained if the file is not there. Times are the processor's, on one thread.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares
from threadpoolctl import threadpool_limits

import pdsl
from benchmarks.identifiers.generation import LOWER, UPPER, rates, timed
from benchmarks.inverse.baselines import one_step_costs, swarm
from tutorials.chaotic_series import DT, mean_error, unseen_windows
from tutorials.common import kept_identifier, print_table


def by_scipy(window):
    """From the middle of the ranges and the first reading, weighted for proportional noise."""
    times = DT * np.arange(len(window))

    def misses(place):
        run = solve_ivp(lambda _, s: rates(s, place), times[[0, -1]], place[3:], "DOP853", times, rtol=1e-6, atol=1e-6)
        return ((run.y.T - window) / (np.abs(window) + 0.1)).ravel()

    return least_squares(misses, np.r_[(LOWER + UPPER) / 2, window[0]], method="lm", xtol=1e-5, ftol=1e-5).x[:3]


def main(path, fits):
    problem = pdsl.Problem.load("learn_lorenz")
    rows = []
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
        ratio = round(theirs[0] / fits / (seconds[0] / count))
        rows.append([label, peer, ratio, f"{error(values[:fits], fits):.4f}", f"{error(answers, fits):.4f}"])
    print_table("Windows have 1% noise", ["pdsl", "peer", "times as fast", "our MAE", "its MAE"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--identifier", type=Path, default=Path("lorenz_cnn_100.nc"), dest="path")
    parser.add_argument("--fits", type=int, default=100, help="windows that each peer is given")
    torch.set_num_threads(1)
    with threadpool_limits(1):
        main(**vars(parser.parse_args()))
