"""pdsl as a user calls it. It is charged for reading the problem, compiling, solving and verifying."""

from pathlib import Path

import numpy as np

# pdsl imports its heavy parts late, and imports are charged to no one.
import torch  # noqa: F401

import pdsl
import pdsl.solvers.neural
import pdsl.solvers.reference

EQUATIONS = Path(__file__).parents[1] / "equations"


def run(trial, method, tol):
    own_file = EQUATIONS / f"{trial.name}.yaml"
    source = str(own_file) if own_file.exists() else trial.name
    trial.start()
    solution = pdsl.Problem.load(source).solve(method=method, tol=tol, seed=trial.seed, max_seconds=trial.cap)

    def predict(*coordinates):
        where = dict(zip(trial.problem.box, coordinates))
        return np.column_stack([solution[field](**where) for field in trial.problem.fields])

    trial.record(predict)
