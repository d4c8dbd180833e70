"""One run of an evolutional network with fixed options. Unlike `solve`, it is not charged for any check."""

import numpy as np

import pdsl
from benchmarks.runners.pdsl import import_all
from pdsl.solvers import Ednn
from pdsl.solvers.base import Task


def run(trial, tol, **options):
    import_all()
    trial.start()
    statement = pdsl.Problem.load(trial.name).statement
    fields = next(Ednn(**options).candidates(statement, Task(tol, trial.seed))).fields
    trial.record(lambda *points: np.column_stack([fields[name].at(points) for name in trial.problem.fields]))
