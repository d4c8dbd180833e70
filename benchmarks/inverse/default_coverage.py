"""How often 95% intervals hold the truth, for two constants and a derived quantity, with `noise` left out.

The model is a decay c' = -k*c from c(0) = A, read 200 times. The derived quantity is c at t = 2. The last columns are
the mean stated error and the RMS true one, each over the Cramér-Rao bound of the noise that was really drawn.
"""

import argparse

import numpy as np
from scipy import linalg

from pdsl import PdslError, Problem

RATE = 0.7
START = 80.0
LATER = 2.0
TIMES = np.linspace(0.025, 5, 200)
CLEAN = START * np.exp(-RATE * TIMES)
TRUTH = np.array([RATE, START, START * np.exp(-RATE * LATER)])
DECAY = {
    "domain": {"t": [0, 5]},
    "fields": "c",
    "unknowns": {"k": {"guess": 1}, "A": {"guess": 50}},
    "equations": "c' = -k*c",
    "conditions": "c(0) = A",
}
# A root of each kind's covariance. One in fifty of the outlying readings is then moved by 10 to 100 deviations.
ROOTS = {
    "white": 0.5 * np.eye(len(TIMES)),
    "correlated": 0.5 * np.linalg.cholesky(linalg.toeplitz(0.9 ** np.arange(len(TIMES)))),
    "proportional": np.diag(0.05 * CLEAN),
    "outlying": 0.5 * np.eye(len(TIMES)),
}


def drawn(kind, seed):
    generator = np.random.default_rng(seed)
    readings = CLEAN + ROOTS[kind] @ generator.standard_normal(len(TIMES))
    if kind == "outlying":
        rows = generator.choice(len(TIMES), len(TIMES) // 50, replace=False)
        readings[rows] += generator.choice([-1, 1], len(rows)) * generator.uniform(5, 50, len(rows))
    return readings


def bounds(kind):
    """The Cramér-Rao bounds of the rate, the start and the derived quantity."""
    weighted = np.linalg.solve(ROOTS[kind], np.column_stack([-TIMES * CLEAN, CLEAN / START]))
    gradients = np.vstack([np.eye(2), [-LATER * TRUTH[2], TRUTH[2] / START]])
    return np.sqrt(np.diag(gradients @ np.linalg.inv(weighted.T @ weighted) @ gradients.T))


def fitted(readings):
    """A row for each of the three, with its value, its error and the ends of its interval."""
    solution = Problem(**DECAY, data={"t": TIMES, "c": readings}).solve()
    rows = [(found.value, found.stderr, *found.interval()) for found in solution.parameters.values()]
    derived = solution["c"].read(t=LATER)
    return [*rows, (derived.value, derived.error, *solution["c"].band(t=LATER))]


def study(kind, draws):
    """For each of the three, the coverage and the two errors over the bound. Last, the count of refusals."""
    fits = []
    for seed in range(draws):
        try:
            fits.append(fitted(drawn(kind, seed)))
        except PdslError:
            continue
    values, errors, lower, upper = np.moveaxis(np.array(fits), -1, 0)
    covered = np.mean((lower <= TRUTH) & (upper >= TRUTH), axis=0)
    true_errors = np.sqrt(np.mean((values - TRUTH) ** 2, axis=0))
    return covered, errors.mean(axis=0) / bounds(kind), true_errors / bounds(kind), draws - len(fits)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(ROOTS))
    parser.add_argument("--draws", type=int, default=200)
    arguments = parser.parse_args()
    print("| noise | coverage of k, A and c(2) | stated error | true error | refused |\n|---|---|---|---|---|")
    for name in arguments.names:
        covered, *ratios, refused = study(name, arguments.draws)
        cells = [", ".join(f"{share:.1%}" for share in covered)]
        cells += [", ".join(f"{ratio:.2f}" for ratio in own) for own in ratios]
        print(f"| `{name}` | {' | '.join(cells)} | {refused} |", flush=True)


if __name__ == "__main__":
    main()
