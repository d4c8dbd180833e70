"""Times a wall that is driven by hourly readings of the weather: a solve, a fit, and the growth with the record.

    python -m benchmarks.long_records [--beside CHECKOUT]

With `--beside`, the same jobs run in another checkout of pdsl too, and the ratios are printed.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HOUR = 3600.0
DIFFUSIVITY = 7e-7


def weather(hours):
    """A year's and a day's swing in degrees Celsius, with spells of a day or so on top."""
    from scipy.signal import lfilter

    hour = np.arange(hours + 1.0)
    spells = lfilter([0.8], [1, -0.95], np.random.default_rng(0).normal(size=hours + 1))
    return hour * HOUR, 10 - 10 * np.cos(2 * np.pi * hour / 8760) + 5 * np.sin(2 * np.pi * hour / 24) + spells


def wall(hours, folder, **keys):
    import pdsl

    table = Path(folder) / "weather.csv"
    np.savetxt(table, np.transpose(weather(hours)), fmt="%.2f", delimiter=",", header="t,T", comments="")
    return pdsl.Problem(
        domain={"x": [0, 0.3], "t": [0, hours * HOUR]},
        fields="T",
        tables={"outside": str(table)},
        equations="T_t = a*T_xx",
        conditions=["T(0, t) = outside(t)", "-1.4*T_x(0.3, t) = 8*(T(0.3, t) - 20)", "T(x, 0) = 15"],
        **keys,
    )


def solve(hours, folder):
    wall(hours, folder, parameters={"a": DIFFUSIVITY}).solve(max_seconds=3000)


def readings(hours):
    """Hourly readings 5 cm deep with noise of 0.05 K, by Crank-Nicolson steps of three minutes on 60 cells."""
    nodes = 61
    width = 0.3 / (nodes - 1)
    second = (np.eye(nodes, k=1) - 2 * np.eye(nodes) + np.eye(nodes, k=-1)) * DIFFUSIVITY / width**2
    film = 2 * DIFFUSIVITY * 8 / 1.4 / width
    second[-1, -2:] = 2 * DIFFUSIVITY / width**2 * np.array([1, -1]) - [0, film]
    inner = second[1:, 1:] * 90
    inverse = np.linalg.inv(np.eye(nodes - 1) - inner)
    step = inverse @ (np.eye(nodes - 1) + inner)
    by_outside, by_room = inverse @ second[1:, 0] * 180, inverse[:, -1] * film * 20 * 180
    times, outside = weather(hours)
    state = np.full(nodes - 1, 15.0)
    found = []
    for value in np.interp(np.arange(90, hours * HOUR, 180), times, outside.round(2)):
        state = step @ state + by_outside * value + by_room
        found.append(state[9])
    noisy = np.array(found[19::20]) + np.random.default_rng(1).normal(0, 0.05, hours)
    return {"x": np.full(hours, 0.05), "t": times[1:], "T": noisy}


def fit(hours, folder, data):
    problem = wall(hours, folder, unknowns={"a": {"range": [1e-7, 1e-5]}}).with_data(data)
    found = problem.solve(max_seconds=3000).parameters["a"].value
    assert abs(found / DIFFUSIVITY - 1) < 0.01, found


def timed(names):
    """The seconds of processor time that each job takes, after a small one has loaded the modules."""
    data = readings(3650)
    with tempfile.TemporaryDirectory() as folder:
        fit(24, folder, readings(24))
        jobs = {
            "solve a year": lambda: solve(8760, folder),
            "fit five months": lambda: fit(3650, folder, data),
            "10,000 rows": lambda: solve(10_000, folder),
            "100,000 rows": lambda: solve(100_000, folder),
        }
        seconds = {}
        for name in names:
            start = time.process_time()
            jobs[name]()
            seconds[name] = time.process_time() - start
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside", type=Path, help="another checkout of pdsl")
    parser.add_argument("--jobs", nargs="+", help="time only these, and print JSON")
    options = parser.parse_args()
    if options.jobs:
        print(json.dumps(timed(options.jobs)))
        return
    compared = ["solve a year", "fit five months"]
    ours = timed([*compared, "10,000 rows", "100,000 rows"])
    for name, seconds in ours.items():
        print(f"{name}: {seconds:.1f} s")
    print(f"growth with ten times the rows: {ours['100,000 rows'] / ours['10,000 rows']:.1f}")
    if options.beside:
        environment = {**os.environ, "PYTHONPATH": str(options.beside)}
        command = [sys.executable, "-P", __file__, "--jobs", *compared]
        theirs = json.loads(subprocess.run(command, env=environment, capture_output=True, check=True).stdout)
        for name in compared:
            print(f"{name}: {theirs[name] / ours[name]:.1f} times as fast as {options.beside}")


if __name__ == "__main__":
    main()
