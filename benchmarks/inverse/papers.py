"""pdsl beside the papers' baselines, over the same noise draws."""

import argparse
import time

import numpy as np

from benchmarks.inverse.baselines import conjugate_gradients, one_step_costs, swarm
from benchmarks.inverse.problems import STUDIES


def by_pdsl(problem, data, generator):
    return [estimate.value for estimate in problem.with_data(data).solve("fd").parameters.values()]


def by_swarm(problem, data, generator):
    ranges = [(unknown.lower, unknown.upper) for unknown in problem.statement.unknowns.values()][:3]
    costs = one_step_costs(np.array([data[name] for name in "xyz"]), data["t"][1] - data["t"][0])
    return swarm(costs, *np.transpose(ranges), generator)


def by_conjugate_gradients(problem, data, generator):
    def residuals(logarithm):
        return STUDIES["conductivity"].model(np.exp(logarithm), data, "LSODA", 1e-7, 60)[0] - data["T"]

    return np.exp(conjugate_gradients(residuals, [np.log(problem.statement.unknowns["k"].guess)]))


RIVALS = {
    "lorenz_window": by_swarm,
    "conductivity": by_conjugate_gradients,
    "conductivity_noisy": by_conjugate_gradients,
}


def compare(name, draws):
    """For pdsl and then the baseline: its name, the mean absolute error in the coefficients, and the median seconds."""
    own, generator = STUDIES[name], np.random.default_rng(0)
    problem = own.problem()
    samples = [own.drawn(problem, generator) for _ in range(draws)]
    for method in (by_pdsl, RIVALS[name]):
        errors, seconds = [], []
        for data in samples:
            began = time.perf_counter()
            errors.append(np.abs(np.array(method(problem, data, generator)[:3]) - own.truth[:3]).mean())
            seconds.append(time.perf_counter() - began)
        yield method.__name__.removeprefix("by_").replace("_", " "), np.mean(errors), np.median(seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=20)
    draws = parser.parse_args().draws
    print("| problem | method | mean absolute error | seconds |\n|---|---|---|---|")
    for name in RIVALS:
        for method, error, seconds in compare(name, draws):
            print(f"| {name} | {method} | {error:.3g} | {seconds:.3g} |", flush=True)


if __name__ == "__main__":
    main()
