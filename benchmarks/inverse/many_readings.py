"""Time and peak memory of a fit to many scattered readings, from the CSV file on. Each size has its own process."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pdsl
from benchmarks.inverse.problems import slab_series


def write_readings(path, count):
    generator = np.random.default_rng(0)
    x, t = generator.uniform(0, 1, count), generator.uniform(0.01, 1, count)
    clean = np.concatenate([slab_series(1.0, *part) for part in zip(*(np.array_split(a, 200) for a in (x, t)))])
    table = np.column_stack([x, t, clean + 0.02 * generator.standard_normal(count)])
    np.savetxt(path, table, "%.10g", ",", header="x,t,T", comments="")


def measure(path):
    problem = pdsl.Problem.load("conductivity")
    problem.solve("fd")  # the imports
    began = time.perf_counter()
    problem = problem.with_data(path)
    read = time.perf_counter()
    estimate = problem.solve("fd").parameters["k"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{read - began:.2f} | {time.perf_counter() - read:.2f} | {peak:.2f} | {estimate} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--file", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.file:
        measure(arguments.file)
        return
    print("| readings | reading (s) | fitting (s) | peak memory (GB) | k |\n|---|---|---|---|---|")
    for count in arguments.counts:
        with tempfile.TemporaryDirectory() as folder:
            write_readings(path := Path(folder, "readings.csv"), count)
            print(f"| {count:,} | ", end="", flush=True)
            subprocess.run([sys.executable, "-m", __spec__.name, "--file", path], check=True)


if __name__ == "__main__":
    main()
