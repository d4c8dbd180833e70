"""Fits many noise draws, and counts how often the 95% intervals hold the truth."""

import argparse

import numpy as np

import pdsl
from benchmarks.inverse.problems import STUDIES


def study(name, draws, method="fd", folder=None):
    """The share of intervals that cover, each unknown's RMS error over its bound, and the count of refusals."""
    own, generator = STUDIES[name], np.random.default_rng(0)
    problem, errors, covered = own.problem(folder), [], []
    for _ in range(draws):
        try:
            estimates = problem.with_data(own.drawn(problem, generator)).solve(method).parameters.values()
        except pdsl.PdslError as error:
            print(f"{name}: {error}")
            continue
        errors.append([estimate.value - truth for estimate, truth in zip(estimates, own.truth)])
        covered += [np.clip(truth, *estimate.interval(0.95)) == truth for estimate, truth in zip(estimates, own.truth)]
    return np.mean(covered), np.sqrt(np.mean(np.square(errors), axis=0)) / own.bound(problem), draws - len(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[name for name, own in STUDIES.items() if own.truth])
    parser.add_argument("--draws", type=int, default=200)
    parser.add_argument("--method", default="fd")
    parser.add_argument("--folder", help="take the equation files from here")
    arguments = parser.parse_args()
    print("| problem | coverage | RMS error / bound, for each unknown | refused |\n|---|---|---|---|")
    for name in arguments.names:
        coverage, ratios, refused = study(name, arguments.draws, arguments.method, arguments.folder)
        print(f"| {name} | {coverage:.1%} | {', '.join(f'{r:.2f}' for r in ratios)} | {refused} |", flush=True)


if __name__ == "__main__":
    main()
