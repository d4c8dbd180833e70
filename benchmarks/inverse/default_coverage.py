"""How often 95% intervals hold the truth, for two constants and a derived quantity, with `noise` left out.

The model is a decay c' = -k*c from c(0) = A, read at even steps. The derived quantity is c at t = 2. The last columns
are the mean stated error and the RMS true one, each over the Cramér-Rao bound of the noise that was really drawn.
"""

import numpy as np
from scipy import linalg

from benchmarks.inverse.draws import options, unrefused
from pdsl import Problem

RATE = 0.7
START = 80.0
LATER = 2.0
KINDS = ("white", "correlated", "proportional", "outlying")
TRUTH = np.array([RATE, START, START * np.exp(-RATE * LATER)])
DECAY = {
    "domain": {"t": [0, 5]},
    "fields": "c",
    "unknowns": {"k": {"guess": 1}, "A": {"guess": 50}},
    "equations": "c' = -k*c",
    "conditions": "c(0) = A",
}


def record(count):
    """The times of so many readings, and the true values there."""
    times = np.linspace(5 / count, 5, count)
    return times, START * np.exp(-RATE * times)


def root(kind, clean):
    """A root of the covariance of the noise."""
    if kind == "correlated":
        return 0.5 * np.linalg.cholesky(linalg.toeplitz(0.9 ** np.arange(len(clean))))
    return np.diag(0.05 * clean) if kind == "proportional" else 0.5 * np.eye(len(clean))


def drawn(kind, count, generator):
    """The data. One in fifty of the outlying readings is moved by 10 to 100 deviations."""
    times, clean = record(count)
    readings = clean + root(kind, clean) @ generator.standard_normal(count)
    if kind == "outlying":
        rows = generator.choice(count, max(count // 50, 1), replace=False)
        readings[rows] += generator.choice([-1, 1], len(rows)) * generator.uniform(5, 50, len(rows))
    return {"t": times, "c": readings}


def bounds(kind, count):
    """The Cramér-Rao bounds of the rate, the start and the derived quantity."""
    times, clean = record(count)
    weighted = np.linalg.solve(root(kind, clean), np.column_stack([-times * clean, clean / START]))
    gradients = np.vstack([np.eye(2), [-LATER * TRUTH[2], TRUTH[2] / START]])
    return np.sqrt(np.diag(gradients @ np.linalg.inv(weighted.T @ weighted) @ gradients.T))


def fitted(data):
    """A row for each of the three, with its value, its error and the ends of its interval."""
    solution = Problem(**DECAY, data=data).solve()
    rows = [(found.value, found.stderr, *found.interval()) for found in solution.parameters.values()]
    derived = solution["c"].read(t=LATER)
    return [*rows, (derived.value, derived.error, *solution["c"].band(t=LATER))]


def study(kind, draws, count):
    """For each of the three, the coverage and the two errors over the bound. Last, the count of refusals."""
    fits = unrefused(lambda generator: fitted(drawn(kind, count, generator)), draws)
    values, errors, lower, upper = np.moveaxis(np.array(fits), -1, 0)
    covered = np.mean((lower <= TRUTH) & (upper >= TRUTH), axis=0)
    true_errors = np.sqrt(np.mean((values - TRUTH) ** 2, axis=0))
    least = bounds(kind, count)
    return covered, errors.mean(axis=0) / least, true_errors / least, draws - len(fits)


def main():
    parser = options(__doc__, KINDS)
    parser.add_argument("--readings", type=int, default=200)
    arguments = parser.parse_args()
    print("| noise | coverage of k, A and c(2) | stated error | true error | refused |\n|---|---|---|---|---|")
    for name in arguments.names:
        covered, *ratios, refused = study(name, arguments.draws, arguments.readings)
        cells = [", ".join(f"{share:.1%}" for share in covered)]
        cells += [", ".join(f"{ratio:.2f}" for ratio in own) for own in ratios]
        print(f"| `{name}` | {' | '.join(cells)} | {refused} |", flush=True)


if __name__ == "__main__":
    main()
