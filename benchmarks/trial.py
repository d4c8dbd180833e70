"""One measurement, in a process of its own: `python -m benchmarks.trial JOB_AS_JSON PROBE.npz RESULT.json`.

This module and those it imports run in the peers' environments, so they need only numpy and scipy.
"""

import importlib
import json
import math
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.problems import PROBLEMS, true_error


class Trial:
    """A stopwatch that stands still while the true error is measured."""

    def __init__(self, job, probe):
        self.name = job["problem"]
        self.problem = PROBLEMS[self.name]
        self.seed = job["seed"]
        self.cap = job["cap"]
        self.curve = []
        self._target = job["target"]
        self._points, self._truth = probe["points"], probe["truth"]

    def start(self):
        self._origin = time.perf_counter()

    def record(self, predict, per=1):
        """Note the time so far, divided by `per`, and the error of `predict(*coordinates)`."""
        seconds = time.perf_counter() - self._origin
        self.curve.append((seconds / per, true_error(predict(*self._points), self._truth)))
        self._origin = time.perf_counter() - seconds

    @property
    def finished(self):
        """Whether a solver that improves step by step should stop: it is out of time, on target, or has diverged."""
        if not self.curve:
            return False
        seconds, error = self.curve[-1]
        return seconds >= self.cap or error <= (self._target or 0) or math.isnan(error)


def main(job_text, probe_path, result_path):
    job = json.loads(job_text)
    runner = importlib.import_module(f"benchmarks.runners.{job['runner']}")
    trial = Trial(job, np.load(probe_path))
    try:
        runner.run(trial, **job["setup"])
    finally:  # A solver that breaks down keeps the credit for what it had reached.
        Path(result_path).write_text(json.dumps({"job": job, "curve": trial.curve}))


if __name__ == "__main__":
    main(*sys.argv[1:])
