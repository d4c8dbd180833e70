"""Compares a run of a batch with its own solve, which the driver has audited against the statement as written.

Two passes of one discretisation cannot show what that discretisation misreads. This comparison does.

A run is the solution for one set of parameter values. A pass solves the runs together on a shared mesh, and each is
finer than the last. A solution's `companion` is the second approximation that it was checked against.
"""

from collections.abc import Mapping

import numpy as np

from pdsl.fields.base import Floats
from pdsl.results.solution import Solution
from pdsl.solvers.batches.points import Axes, OutputPoints


def agrees(solution: Solution, values: Mapping[str, Floats], axes: Axes) -> bool:
    """Whether a run's values are within tol of the solution, beyond what that may be off by at these very points.

    `values` holds each field on the tensor grid of `axes`. The solution may be off by its distance from its companion.
    """
    assert solution.companion is not None
    points = OutputPoints(solution.statement, axes)
    for name, given in values.items():
        judged = points.judged[name]
        if not judged.any():
            continue
        audited = points.values_of(name, solution.fields[name])[judged]
        coarser = points.values_of(name, solution.companion[name])[judged]
        gaps = (np.abs(given[judged] - audited) - np.abs(coarser - audited)).clip(0)
        scale = max(float(np.std(audited)), solution.report.scales[name])
        if not np.sqrt(np.mean(np.square(gaps / scale))) <= solution.report.tol:
            return False
    return True
