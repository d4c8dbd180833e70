"""Fits the assorted problems with default settings, and sets each answer and its intervals beside the truth."""

import argparse
import time

import numpy as np

import pdsl
from benchmarks.inverse.assorted import CASES


def judged(solution, truth):
    """For each unknown: the share of the truth within its 95% interval or band, and the relative error."""
    for name, true in truth.items():
        if isinstance(true, tuple):
            places, true = true
            found, (lower, upper) = solution[name](**places), solution[name].band(0.95, **places)
        else:
            found, (lower, upper) = solution.parameters[name].value, solution.parameters[name].interval(0.95)
        slack = 1e-3 * np.ptp(true)  # a band within a range only comes near its edge
        yield (
            np.mean((lower - slack <= true) & (true <= upper + slack)),
            np.linalg.norm(found - true) / np.linalg.norm(true),
        )


def survey(name, draws, method="auto", max_seconds=600):
    """By draw that was answered and by unknown, the coverage and the error; then the refusals, and the CPU times."""
    own, answers, refusals, seconds = CASES[name](), [], [], []
    generator = np.random.default_rng(list(name.encode()))
    for _ in range(draws):
        problem, began = own.drawn(generator), time.process_time()
        try:
            answers.append(list(judged(problem.solve(method, max_seconds=max_seconds), own.truth or {})))
        except pdsl.PdslError as error:
            refusals.append(error)
        seconds.append(time.process_time() - began)
    return np.array(answers), refusals, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES))
    parser.add_argument("--draws", type=int, default=20)
    parser.add_argument("--method", default="auto")
    parser.add_argument("--max-seconds", type=float, default=600)
    arguments = parser.parse_args()
    print(
        "| problem | coverage, by unknown | median error | refused | median CPU (s) | first refusal |\n"
        + "|---" * 6
        + "|"
    )
    for name in arguments.names:
        answers, refusals, seconds = survey(name, arguments.draws, arguments.method, arguments.max_seconds)
        coverage = ", ".join(f"{share:.0%}" for share in answers[..., 0].mean(0)) if answers.size else ""
        errors = ", ".join(f"{error:.2g}" for error in np.median(answers[..., 1], 0)) if answers.size else ""
        why = " ".join(str(refusals[0]).split()) if refusals else ""
        print(f"| {name} | {coverage} | {errors} | {len(refusals)} | {np.median(seconds):.2f} | {why} |", flush=True)


if __name__ == "__main__":
    main()
