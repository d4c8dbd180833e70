"""How often the 95% interval of a cooling rate holds the truth when the noise is not white, with default settings."""

import numpy as np

from benchmarks.inverse.draws import options, unrefused
from pdsl import Problem

RATE = 0.3
NOISE = 0.1
COOLING = {
    "domain": {"t": [0, 10]},
    "fields": "T",
    "unknowns": {"k": {"guess": 0.5}},
    "equations": "T' = -k*(T - 20)",
    "conditions": "T(0) = 80",
}
EVEN = np.linspace(0.025, 10, 400)


def cooling(times, ambient=20.0):
    return ambient + (80 - ambient) * np.exp(-RATE * times)


def drift(generator, times, memory):
    """An Ornstein-Uhlenbeck process of unit variance."""
    values = generator.standard_normal(len(times))
    for index, decay in enumerate(np.exp(-np.diff(times) / memory), 1):
        values[index] = decay * values[index - 1] + np.sqrt(1 - decay**2) * values[index]
    return values


def white(generator):
    return {"t": EVEN, "T": cooling(EVEN) + NOISE * generator.standard_normal(len(EVEN))}


def correlated(generator):
    """With a correlation of 0.9 between neighbours."""
    return {"t": EVEN, "T": cooling(EVEN) + NOISE * drift(generator, EVEN, -0.025 / np.log(0.9))}


def uneven(generator):
    """A drift under white noise, at random times."""
    times = np.sort(generator.uniform(0, 10, 400))
    return {"t": times, "T": cooling(times) + NOISE * (drift(generator, times, 0.3) + generator.standard_normal(400))}


def common(generator):
    """Four sensors, which share most of their noise."""
    times = EVEN[::4]
    shared = cooling(times) + NOISE * generator.standard_normal(len(times))
    return {"t": times} | {name: shared + NOISE / 2 * generator.standard_normal(len(times)) for name in "TABC"}


def outlying(generator):
    """One reading in fifty is lost as zero."""
    data = white(generator)
    data["T"][generator.choice(len(EVEN), len(EVEN) // 50, replace=False)] = 0
    return data


def wrong_ambient(generator):
    """The room is half a degree warmer than the equation says."""
    return {"t": EVEN, "T": cooling(EVEN, 20.5) + NOISE * generator.standard_normal(len(EVEN))}


KINDS = {kind.__name__: kind for kind in (white, correlated, uneven, common, outlying, wrong_ambient)}


def solved(data):
    return Problem(**COOLING, define={name: "T" for name in data if name not in "tT"}, data=data).solve()


def study(name, draws):
    """The share of the intervals that hold the truth, the RMS error over the mean stated one, and the refusals."""
    estimates = unrefused(lambda generator: solved(KINDS[name](generator)).parameters["k"], draws)
    covered = np.mean([lower <= RATE <= upper for lower, upper in (estimate.interval() for estimate in estimates)])
    error = np.sqrt(np.mean([(estimate.value - RATE) ** 2 for estimate in estimates]))
    return covered, error / np.mean([estimate.stderr for estimate in estimates]), draws - len(estimates)


def main():
    arguments = options(__doc__, KINDS).parse_args()
    print("| noise | coverage | RMS error over the stated | refused |\n|---|---|---|---|")
    for name in arguments.names:
        covered, ratio, refused = study(name, arguments.draws)
        print(f"| `{name}` | {covered:.1%} | {ratio:.2f} | {refused} |", flush=True)


if __name__ == "__main__":
    main()
