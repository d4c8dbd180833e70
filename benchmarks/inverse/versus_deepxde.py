"""The time of a `pinn` fit beside DeepXDE's, on the slab's conductivity.

An error is the distance from the least-squares optimum of the same readings, found with the series solution. DeepXDE is
charged until its k has come within 10% of its final error for good. pdsl is charged for its whole, checked fit,
at the loosest `tol` that makes its error as small.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from scipy.optimize import least_squares

from benchmarks.environments import ROOT, python_for
from benchmarks.inverse.problems import STUDIES
from benchmarks.inverse.versus_scipy import forget_compilations


def peer_curve(statement, seed, iterations):
    job = {name: values.tolist() for name, values in statement.data.columns.items()}
    job |= {"guess": statement.unknowns["k"].guess, "seed": seed, "iterations": iterations}
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "job.json"), Path(folder, "curve.json")
        paths[0].write_text(json.dumps(job))
        command = [python_for("deepxde"), "-m", "benchmarks.inverse.deepxde_fit", *paths]
        subprocess.run(command, check=True, cwd=ROOT, stdout=subprocess.DEVNULL)
        return np.transpose(json.loads(paths[1].read_text()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="take the equation file from here")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--iterations", type=int, default=15_000, help="of Adam, and of L-BFGS")
    arguments, own = parser.parse_args(), STUDIES["conductivity"]
    statement = own.problem(arguments.folder).statement
    data = statement.data.columns
    optimum = least_squares(lambda k: own.model(k, data)[0] - data["T"], [1.0], xtol=1e-14).x[0]
    own.problem(arguments.folder).solve("pinn")  # the imports
    print("| seed | DeepXDE's error | reached (s) | whole run (s) | tol | pinn's error | pinn (s) | ratio |")
    print("|---|---|---|---|---|---|---|---|")
    for seed in arguments.seeds:
        seconds, values = peer_curve(statement, seed, arguments.iterations)
        errors = np.abs(values - optimum)
        reached = seconds[np.flatnonzero(errors > 1.1 * errors[-1]).max(initial=-1) + 1]
        for tol in (1e-2, 1e-3, 1e-4, 1e-5, 1e-6):
            forget_compilations()
            problem, began = own.problem(arguments.folder), time.perf_counter()
            error = abs(problem.solve("pinn", tol, seed).parameters["k"].value - optimum)
            ours = time.perf_counter() - began
            if error <= errors[-1]:
                break
        ratio = f"{reached / ours:.0f}x" if error <= errors[-1] else "not reached"
        theirs = f"{errors[-1]:.1e} | {reached:.0f} | {seconds[-1]:.0f}"
        print(f"| {seed} | {theirs} | {tol:g} | {error:.1e} | {ours:.2f} | {ratio} |", flush=True)


if __name__ == "__main__":
    main()
