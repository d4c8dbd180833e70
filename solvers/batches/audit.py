"""The audit of a batch: runs that stand for the rest are solved by the driver, and the batch must agree with them.

The driver audits those answers against the statement as written, which two passes of one lowering cannot do. This
needs no torch, which ODEs never load.
"""

import time
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pdsl.fields.base import Field, Floats
from pdsl.language.errors import ConvergenceError, ProblemError
from pdsl.language.statement import Frozen, Statement
from pdsl.results.solution import Solution
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.batches.parameters import Tensors, member, some
from pdsl.solvers.solving import solve

Axes = Mapping[str, Floats]


def solved_alone(statement: Statement, parameters: Tensors, run: int, task: Task) -> Solution:
    """One run's checked and audited solution. Raises Stalled if it has none, with the run's values and the reason."""
    constants = ", ".join(f"{name} = {v:.6g}" for name, v in some(parameters, run).items() if not callable(v))
    which = f"the run with {constants}" if constants else "one run"
    task.tick(f"solving {which} by itself")
    seconds = max(task.deadline - time.monotonic(), 1e-3)
    try:
        return solve(member(statement, parameters, run), "fd", tol=task.tol, max_seconds=seconds)
    except ConvergenceError as error:
        task.tick(f"solving {which} by itself")
        raise Stalled(f"For {which}: {error}") from None
    except ProblemError as error:
        raise ProblemError(f"in {which}, {error.reason}", error.origin) from None


def until(statement: Statement, coordinate: str, end: float) -> Statement:
    """An initial-value problem that ends sooner."""
    lower, upper = statement.domain[coordinate]
    return (
        replace(statement, domain=Frozen({**statement.domain, coordinate: (lower, end)})) if end < upper else statement
    )


def at_points(field: Field, axes: Axes) -> Floats:
    return field.on_grid([axes[name] for name in field.coordinates])


def agrees(solution: Solution, values: Mapping[str, Floats], axes: Axes) -> bool:
    """Whether a run's values are within tol of the solution, beyond what that may be off by at these very points."""
    assert solution.companion is not None
    for name, theirs in values.items():
        kept = off_corners(solution.statement, name, axes)
        ours, other = (at_points(fields[name], axes)[kept] for fields in (solution.fields, solution.companion))
        gaps = (np.abs(theirs[kept] - ours) - np.abs(other - ours)).clip(0)
        scale = max(float(np.std(ours)), solution.report.scales[name])
        if not np.sqrt(np.mean(np.square(gaps / scale))) <= solution.report.tol:
            return False
    return True


def off_corners(statement: Statement, field: str, axes: Axes) -> np.ndarray:
    """Where data disagree at a corner there may be no value to converge to, so corners count only if they are all."""
    faces = sum(np.ix_(*(np.isin(axes[name], statement.domain[name]) * 1 for name in statement.fields[field])))
    return np.asarray(faces <= max(1, np.min(faces)))
