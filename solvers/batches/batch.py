"""`solve_batch`: one problem at many values of its parameters.

A run is the solution for one set of parameter values. A pass solves the runs together on a shared mesh, and each is
finer than the last. A pilot is an adaptive solve of one extreme run, and the pilots choose the mesh and the steps that
all runs share. A few runs are compared with solves of their own, which is the audit, and any run that the passes do not
settle is solved alone.
"""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.errors import ConvergenceError, ProblemError, suggestion
from pdsl.language.kinds import ProblemKind, refuse_undeclared
from pdsl.language.scope import Scope
from pdsl.language.statement import NEARNESS, Statement
from pdsl.language.symbols import symbol
from pdsl.numerics.threads import one_blas_thread
from pdsl.solvers.base import Solver, Stalled, Task
from pdsl.solvers.batches.parameters import extreme_runs, naming_the_run, rebuilt, run_count
from pdsl.solvers.batches.points import OutputPoints, RunValues
from pdsl.solvers.batches.sharing import explained, widest
from pdsl.solvers.batches.solver import BatchSolver
from pdsl.solvers.methods import with_default_tol
from pdsl.solvers.transient.breakdown import Breakdown

_KINDS = frozenset({ProblemKind.EVENTS, ProblemKind.DELAY, ProblemKind.MOVING_BOUND})  # that `BatchSolver` takes


@dataclass(frozen=True)
class BatchSolution:
    """Each field as (runs, *points), with NaN outside a run's domain, and each run's estimated error."""

    values: Mapping[str, torch.Tensor]
    error_estimates: torch.Tensor

    def __getitem__(self, field: str) -> torch.Tensor:
        return self.values[field]


@one_blas_thread()
def solve_batch(
    statement: Statement,
    parameters: Mapping[str, Any],
    points: Mapping[str, Any],
    task: Task,
    compiled: bool | None,
    method: str | Solver,
    executor: Executor | None,
) -> BatchSolution:
    """Solves the problem for each run, to tol. Raises ConvergenceError, which holds all runs, if some miss it.

    `parameters` gives one value per run, and `points` the increasing values of each coordinate to report at. `compiled`
    says whether torch compiles explicit steps, and None leaves that to the amount of work. The `executor` takes the
    runs that are solved alone. The values are differentiable by those parameters that are tensors and ask for it.
    """
    refuse_undeclared(statement.kinds, _KINDS, "solve_batch")
    max_seconds = task.deadline - time.monotonic()
    parameters = {name: _stacked(values) for name, values in parameters.items()}
    tensors = {name: values for name, values in parameters.items() if getattr(values, "requires_grad", False)}
    given = _checked_parameters(statement, parameters)
    runs = extreme_runs(given)
    extremes = []
    for run in runs:
        with naming_the_run(given, run):
            extremes.append(rebuilt(statement, given, run))
    axes = _checked_points(widest(extremes), points)
    task = with_default_tol(statement, method, task)
    with explained(task):
        varying = _with_derived(statement, given)
        solver = BatchSolver(statement, varying, method, task, executor, compiled, extremes)
        output = OutputPoints(statement, axes)
        if not solver.separate.moves_the_mesh and not any(inside.any() for inside in output.inside.values()):
            raise ProblemError("none of the points of the batch lies in the domain.")
        result = RunValues.unsolved(output, run_count(varying))
        with suppress(Stalled, Breakdown):  # the runs are then solved alone, as far as they can be
            for run in runs:
                if solver.passes:
                    solver.passes.pilots.add(varying, run)
            result = solver.shared(varying, output)
            solver.audit(varying, axes, result)
        solver.complete(varying, axes, result, persistent=False)
    values = {name: torch.from_numpy(part).to(task.device) for name, part in result.values.items()}
    batch = BatchSolution(values, torch.from_numpy(result.errors).to(task.device))
    if failed := np.flatnonzero(result.errors > task.tol).tolist():
        raise ConvergenceError(
            f"{len(failed)} runs of the batch, such as number {failed[0]}, did not reach {task.tol:g}. "
            f"{solver.failure} The error's `.solution` holds all runs, with their estimates.",
            batch,
        )
    if not (tensors and torch.is_grad_enabled()):
        return batch
    from pdsl.solvers.batches.gradients import BatchGradient, with_gradients  # which loads all that a fit needs

    gradient = BatchGradient(statement, given, list(tensors), axes, result.values, method, task, max_seconds)
    return replace(batch, values=with_gradients(values, tensors, gradient))


def _stacked(values: Any) -> Any:
    """A list that holds tensors as one tensor, so that their gradients are kept. Anything else stays as it is."""
    if not (isinstance(values, list | tuple) and any(isinstance(value, torch.Tensor) for value in values)):
        return values
    try:
        return torch.stack([torch.as_tensor(value, dtype=torch.float64).cpu().reshape(()) for value in values])
    except (TypeError, ValueError, RuntimeError):
        raise ProblemError("give each parameter of a batch one finite number per run.") from None


def _checked_parameters(statement: Statement, parameters: Mapping[str, Any]) -> dict[str, Floats]:
    """The user's values as arrays of one length. A single number serves all runs."""
    for name in parameters:
        if name in statement.source.get("parameters", ()) and name not in statement.parameters:
            raise ProblemError(f"'{name}' is complex or follows from an unknown. Vary the real numbers that define it.")
        if name not in statement.parameters:
            raise ProblemError(f"'{name}' is not a parameter.{suggestion(name, statement.parameters)}")
    arrays: Sequence[Floats]
    try:
        arrays = np.broadcast_arrays(*map(_as_array, parameters.values()))
    except (TypeError, ValueError):
        arrays = ()
    if not arrays or arrays[0].ndim != 1 or not arrays[0].size or not np.isfinite(arrays).all():
        raise ProblemError("give each parameter of a batch one finite number per run.")
    return dict(zip(parameters, arrays))


def _as_array(values: Any) -> Floats:
    """A copy of the numbers, since an optimiser changes its tensors in place."""
    plain = values.detach().cpu().double().numpy() if isinstance(values, torch.Tensor) else values
    return np.array(plain, float, ndmin=1)


def _checked_points(statement: Statement, points: Mapping[str, Any]) -> dict[str, Floats]:
    """The user's points as increasing arrays, within the statement's bounds."""
    if set(points) != set(statement.domain):
        raise ProblemError(f"give the points of a batch along each of {', '.join(statement.domain)}.")
    if any(getattr(values, "requires_grad", False) for values in points.values()):
        raise ProblemError("a batch is differentiable by its parameters, but not by its points. Detach those.")
    axes = {name: _as_array(points[name]) for name in statement.domain}
    for name, (lower, upper) in statement.domain.items():
        values = axes[name]
        slack = NEARNESS * np.nan_to_num(upper - lower, posinf=0.0)  # a bound that moves is held as an infinity
        inside = values.ndim == 1 and values.size and values[0] >= lower - slack and values[-1] <= upper + slack
        if not inside or not (np.diff(values) > 0).all():
            raise ProblemError(f"the points along {name} must increase, and lie between {lower:g} and {upper:g}.")
    return {name: values.clip(*statement.domain[name]) for name, values in axes.items()}


def _with_derived(statement: Statement, given: Mapping[str, Floats]) -> dict[str, Floats]:
    """The given parameters, and those that are defined in terms of them."""
    scope = Scope(statement.source)
    values = dict(given)
    texts = scope.source.get("parameters", {})
    formulas = {name: scope.formula(texts[name]) for name in texts if name in statement.parameters.keys() - given}
    for _ in formulas:  # as often as the longest chain of definitions can be long
        for name, formula in formulas.items():
            if formula.has(*map(symbol, values)):
                values[name] = Kernel(statement, [formula], [])(parameters=values)[0]
    return values
