"""Many sets of parameters at once, in torch, on one grid and one sequence of steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pdsl.compiler.breaks import all_switches
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.orders import Unsupported
from pdsl.compiler.grid.plan import Plan, make_plan
from pdsl.compiler.grid.system import System
from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.build import build_statement
from pdsl.language.errors import ConvergenceError, ProblemError, suggestion
from pdsl.language.scope import Scope
from pdsl.language.statement import Statement
from pdsl.language.symbols import symbol
from pdsl.solvers.base import OutOfTime, Stalled, Task
from pdsl.solvers.reference.batch_steps import march_batch, settle_batch
from pdsl.solvers.reference.breakdown import Breakdown
from pdsl.solvers.reference.level import Level, Outcome
from pdsl.solvers.reference.marching import solve_marching
from pdsl.solvers.reference.meshing import finer, first_mesh
from pdsl.solvers.reference.refusals import Scrutiny
from pdsl.solvers.reference.steady import solve_steady, state_of

_PASSES = 5
_SAFETY = 3.0


@dataclass(frozen=True)
class Batch:
    """Each field as (runs, *points), and each run's estimated error at those points."""

    values: Mapping[str, torch.Tensor]
    error_estimates: torch.Tensor

    def __getitem__(self, field: str) -> torch.Tensor:
        return self.values[field]


def solve_batch(
    statement: Statement,
    parameters: Mapping[str, Any],
    points: Mapping[str, Any],
    task: Task,
    compiled: bool | None = None,
) -> Batch:
    """`parameters` gives one value per run, and `points` the increasing values of each coordinate to report at."""
    given, axes = _checked_parameters(statement, parameters), _checked_points(statement, points)
    members = [_with(statement, {name: v[i] for name, v in given.items()}) for i in _extremes(given)]
    try:
        with np.errstate(all="ignore"), torch.no_grad():
            return _refine(_plan(statement, members, given), members, _derived(statement, given), axes, task, compiled)
    except Unsupported as reason:
        raise ProblemError(f"a batch cannot take this problem: {reason}.") from None
    except (Stalled, Breakdown) as stall:
        raise ConvergenceError(f"The batch reached no checked answer. {stall}") from None
    except OutOfTime:
        raise ConvergenceError("The batch ran out of time. Allow a larger max_seconds or a looser tol.") from None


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
        values, slack = axes[name], 1e-9 * (upper - lower)
        inside = values.ndim == 1 and values.size and values[0] >= lower - slack and values[-1] <= upper + slack
        if not inside or not (np.diff(values) > 0).all():
            raise ProblemError(f"the points along {name} must increase, and lie between {lower:g} and {upper:g}.")
    return {name: values.clip(*statement.domain[name]) for name, values in axes.items()}


def _extremes(given: Mapping[str, Floats]) -> list[int]:
    return list(dict.fromkeys(int(pick(values)) for values in given.values() for pick in (np.argmin, np.argmax)))


def _derived(statement: Statement, given: Mapping[str, Floats]) -> dict[str, Floats]:
    """The given parameters, and those that are defined in terms of them."""
    scope, values = Scope(statement.source), dict(given)
    formulas = {
        name: scope.expression(text) for name, text in statement.source["parameters"].items() if name not in given
    }
    for _ in formulas:  # as often as the longest chain of definitions can be long
        for name, formula in formulas.items():
            if formula.has(*map(symbol, values)):
                values[name] = Kernel(statement, [formula], [])(parameters=values)[0]
    return values


def _plan(statement: Statement, members: Sequence[Statement], given: Mapping[str, Floats]) -> Plan:
    varying = tuple(_derived(statement, given))
    places = [[dict(s.domain), [(dict(r.fixed), r.residual) for r in s.relations]] for s in (statement, *members)]
    moving = [s for s in all_switches(statement) if s.along(statement) and s.level.has(*map(symbol, varying))]
    if moving or any(place != places[0] for place in places):
        raise Unsupported("its runs share one grid, so they cannot move a boundary, a condition or a switch")
    return make_plan(statement, varying)


def _pilot(plan: Plan, members: Sequence[Statement], task: Task) -> tuple[Level, Mesh, list[tuple[Statement, Outcome]]]:
    """Solves the extreme runs adaptively, each on the mesh of the one before."""
    mesh, pilots = first_mesh(plan, 6, task.tol, None, None), []
    for member in members:
        own = replace(plan, statement=replace(plan.statement, parameters=member.parameters))
        level, scrutiny = Level(own, task, task.tol / 3, 6, True, 3.0), Scrutiny(own, task.tol)
        solve = solve_marching if plan.march else solve_steady
        outcome = checked = solve(level, mesh, None)
        while (plan.gauges or plan.surplus) and not scrutiny.passes(checked):
            checked = solve(level, finer(plan, checked.mesh), checked)
        mesh = outcome.mesh
        pilots.append((member, outcome))
    return replace(level, plan=plan), mesh, pilots


def _refine(
    plan: Plan,
    members: Sequence[Statement],
    parameters: Mapping[str, Floats],
    axes: Mapping[str, Floats],
    task: Task,
    compiled: bool | None,
) -> Batch:
    level, mesh, pilots = _pilot(plan, members, task)
    tensors = {name: torch.tensor(values, device=task.device) for name, values in parameters.items()}
    previous: dict[str, torch.Tensor] | None = None
    for count in range(_PASSES):
        system, level = level.system(mesh), replace(level, stages=8 if count else 6)
        if plan.march:
            values = march_batch(level, system, tensors, axes, [outcome for _, outcome in pilots], 2**count, compiled)
        else:
            starts = [system.transfer(state_of(outcome), System(plan, outcome.mesh)) for _, outcome in pilots]
            values = settle_batch(level, system, tensors, axes, np.concatenate(starts)[_nearest(parameters, members)])
        if previous:
            scales = np.min([outcome.deviations for _, outcome in pilots], axis=0)
            judged = [_off_corners(plan.statement, name, axes) for name in values]
            pairs = zip(values.values(), previous.values(), judged, scales)
            errors = torch.stack([_error(now[:, kept], before[:, kept], scale) for now, before, kept, scale in pairs])
            batch = Batch(values, _SAFETY * errors.amax(0).nan_to_num(np.inf))
            if batch.error_estimates.max() <= task.tol:
                return batch
        previous, mesh = values, finer(plan, mesh)
    failed = (batch.error_estimates > task.tol).nonzero().ravel().tolist()
    raise ConvergenceError(
        f"{len(failed)} runs of the batch, such as number {failed[0]}, did not reach {task.tol:g}. Solve those by "
        "themselves to see why. The error's `.solution` holds all runs, with their estimates.",
        batch,
    )


def _nearest(parameters: Mapping[str, Floats], members: Sequence[Statement]) -> np.ndarray:
    gaps = [
        np.subtract.outer(v, [m.parameters[name] for m in members]) / (np.ptp(v) or 1) for name, v in parameters.items()
    ]
    return np.square(gaps).sum(axis=0).argmin(axis=1)


def _off_corners(statement: Statement, field: str, axes: Mapping[str, Floats]) -> np.ndarray:
    """Where data disagree at a corner there may be no value to converge to, so corners count only if they are all."""
    faces = sum(np.ix_(*(np.isin(axes[name], statement.domain[name]) * 1 for name in statement.fields[field])))
    return np.asarray(faces <= max(1, np.min(faces)))


def _error(values: torch.Tensor, before: torch.Tensor, typical: float) -> torch.Tensor:
    """Against the deviation at the points, unless they are too few or too alike to show one."""
    values, before = values.reshape(len(values), -1), before.reshape(len(values), -1)
    deviation = values.std(1, correction=0)
    floor = (1e-10 * values.abs().amax(1)).clamp(min=1e-300)
    deviation = torch.where(deviation > floor, deviation, floor.clamp(min=typical))
    return (values - before).square().mean(1).sqrt() / deviation
