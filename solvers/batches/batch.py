"""Many sets of parameters at once, in torch, on one grid and one sequence of steps."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.build import build_statement
from pdsl.language.errors import ConvergenceError, ProblemError, suggestion
from pdsl.language.scope import Scope
from pdsl.language.statement import Statement
from pdsl.language.symbols import symbol
from pdsl.numerics.threads import one_blas_thread
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.batches.parameters import extremes
from pdsl.solvers.batches.passes import BatchSolution, Passes
from pdsl.solvers.batches.plan import batch_plan, explained

__all__ = ["BatchSolution", "solve_batch"]


@one_blas_thread()
def solve_batch(
    statement: Statement,
    parameters: Mapping[str, Any],
    points: Mapping[str, Any],
    task: Task,
    compiled: bool | None = None,
) -> BatchSolution:
    """`parameters` gives one value per run, and `points` the increasing values of each coordinate to report at."""
    given = _checked_parameters(statement, parameters)
    axes = _checked_points(statement, points)
    members = [_with(statement, {name: v[i] for name, v in given.items()}) for i in extremes(given)]
    with explained():
        varying = _derived(statement, given)
        passes = Passes(statement, batch_plan(statement, members, tuple(varying)), task, compiled, tuple(varying))
        for member in members:
            passes.add_pilot(member)
        batch = passes.shared(varying, axes)
        with suppress(Stalled):  # the runs are then solved alone, as far as they can be
            passes.audit(statement, varying, axes, batch)
        passes.complete(varying, axes, batch)
    if failed := (batch.error_estimates > task.tol).nonzero().ravel().tolist():
        raise ConvergenceError(
            f"{len(failed)} runs of the batch, such as number {failed[0]}, did not reach {task.tol:g}. "
            f"{passes.failure} The error's `.solution` holds all runs, with their estimates.",
            batch,
        )
    return batch


def _with(statement: Statement, values: Mapping[str, float]) -> Statement:
    changed = {name: repr(float(value)) for name, value in values.items()}
    return build_statement({**statement.source, "parameters": {**statement.source["parameters"], **changed}})


def _checked_parameters(statement: Statement, parameters: Mapping[str, Any]) -> dict[str, Floats]:
    for name in parameters:
        if name not in statement.parameters:
            raise ProblemError(f"'{name}' is not a parameter.{suggestion(name, statement.parameters)}")
    try:
        arrays = np.broadcast_arrays(*(np.atleast_1d(np.asarray(v, float)) for v in parameters.values()))
    except (TypeError, ValueError):
        arrays = ()
    if not arrays or arrays[0].ndim != 1 or not arrays[0].size or not np.isfinite(arrays).all():
        raise ProblemError("give each parameter of a batch one finite number per run.")
    return dict(zip(parameters, arrays))


def _checked_points(statement: Statement, points: Mapping[str, Any]) -> dict[str, Floats]:
    if set(points) != set(statement.domain):
        raise ProblemError(f"give the points of a batch along each of {', '.join(statement.domain)}.")
    axes = {name: np.atleast_1d(np.asarray(points[name], float)) for name in statement.domain}
    for name, (lower, upper) in statement.domain.items():
        values = axes[name]
        slack = 1e-9 * (upper - lower)
        inside = values.ndim == 1 and values.size and values[0] >= lower - slack and values[-1] <= upper + slack
        if not inside or not (np.diff(values) > 0).all():
            raise ProblemError(f"the points along {name} must increase, and lie between {lower:g} and {upper:g}.")
    return {name: values.clip(*statement.domain[name]) for name, values in axes.items()}


def _derived(statement: Statement, given: Mapping[str, Floats]) -> dict[str, Floats]:
    """The given parameters, and those that are defined in terms of them."""
    scope = Scope(statement.source)
    values = dict(given)
    formulas = {
        name: scope.expression(text) for name, text in statement.source["parameters"].items() if name not in given
    }
    for _ in formulas:  # as often as the longest chain of definitions can be long
        for name, formula in formulas.items():
            if formula.has(*map(symbol, values)):
                values[name] = Kernel(statement, [formula], [])(parameters=values)[0]
    return values
