"""Many sets of parameters at once, in torch, on one grid and one sequence of steps."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from pdsl.compiler.breaks import all_switches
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
from pdsl.solvers.reference.batch_parameters import Tensors, each, extremes, run_count
from pdsl.solvers.reference.batch_steps import march_batch, settle_batch
from pdsl.solvers.reference.breakdown import Breakdown
from pdsl.solvers.reference.level import Level, Outcome
from pdsl.solvers.reference.marching import solve_marching
from pdsl.solvers.reference.meshing import finer, first_mesh
from pdsl.solvers.reference.refusals import Scrutiny
from pdsl.solvers.reference.steady import solve_steady, state_of

PASSES = 5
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
    members = [_with(statement, {name: v[i] for name, v in given.items()}) for i in extremes(given)]
    with explained():
        varying = _derived(statement, given)
        passes = Passes(batch_plan(statement, members, tuple(varying)), task, compiled)
        for member in members:
            passes.add_pilot(member)
        return _refine(passes, varying, axes, task.tol)


@contextmanager
def explained() -> Iterator[None]:
    """The setting in which batches run, with their failures as the user's errors."""
    try:
        with np.errstate(all="ignore"), torch.no_grad():
            yield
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


def batch_plan(statement: Statement, members: Sequence[Statement], varying: tuple[str, ...]) -> Plan:
    places = [[dict(s.domain), [(dict(r.fixed), r.residual) for r in s.relations]] for s in (statement, *members)]
    moving = [s for s in all_switches(statement) if s.along(statement) and s.level.has(*map(symbol, varying))]
    if moving or statement.placing or any(place != places[0] for place in places):
        raise Unsupported("its runs share one grid, so they cannot move a boundary, a condition or a switch")
    return make_plan(statement, varying)


class Passes:
    """Ever finer ways to solve a batch, from the grid and the steps that a few of its runs need."""

    def __init__(self, plan: Plan, task: Task, compiled: bool | None = None) -> None:
        self.plan, self.compiled = plan, compiled
        self.level = Level(plan, task, task.tol / 3, 6, True, 3.0)
        self.meshes = [first_mesh(plan, 6, task.tol, None, None)]
        self.pilots: list[tuple[Statement, Outcome]] = []

    def add_pilot(self, member: Statement) -> None:
        """Solves one run adaptively, on the mesh of the one before."""
        plan = self.plan
        own = replace(plan.statement, parameters=member.parameters, expansions=member.expansions)
        level = replace(self.level, plan=replace(plan, statement=own))
        solve, scrutiny = solve_marching if plan.march else solve_steady, Scrutiny(level.plan, level.task.tol)
        outcome = checked = solve(level, self.meshes[0], None)
        while (plan.gauges or plan.surplus) and not scrutiny.passes(checked):
            checked = solve(level, finer(plan, checked.mesh), checked)
        self.meshes = [outcome.mesh]
        self.pilots.append((member, outcome))

    def values(self, count: int, parameters: Tensors, axes: Mapping[str, Floats]) -> dict[str, torch.Tensor]:
        """Each field as (runs, *points), by the pass of that number. `parameters` are numpy's."""
        while len(self.meshes) <= count:
            self.meshes.append(finer(self.plan, self.meshes[-1]))
        system, level = self.level.system(self.meshes[count]), replace(self.level, stages=8 if count else 6)
        tensors = each(parameters, lambda values: torch.tensor(values, device=level.task.device))
        members, outcomes = zip(*self.pilots)
        if self.plan.march:
            return march_batch(level, system, tensors, axes, outcomes, 2**count, self.compiled)
        starts = [system.transfer(state_of(outcome), System(self.plan, outcome.mesh)) for outcome in outcomes]
        return settle_batch(level, system, tensors, axes, np.concatenate(starts)[_nearest(parameters, members)])

    def errors(self, values: Tensors, previous: Tensors, axes: Mapping[str, Floats]) -> torch.Tensor:
        """Each run's difference between two passes, in the sense of tol."""
        scales = np.min([outcome.deviations for _, outcome in self.pilots], axis=0)
        judged = [_off_corners(self.plan.statement, name, axes) for name in values]
        pairs = zip(values.values(), previous.values(), judged, scales)
        errors = torch.stack([_error(now[:, kept], before[:, kept], scale) for now, before, kept, scale in pairs])
        return errors.amax(0).nan_to_num(np.inf)


def _refine(passes: Passes, parameters: Mapping[str, Floats], axes: Mapping[str, Floats], tol: float) -> Batch:
    values = passes.values(0, parameters, axes)
    for count in range(1, PASSES):
        previous, values = values, passes.values(count, parameters, axes)
        batch = Batch(values, _SAFETY * passes.errors(values, previous, axes))
        if batch.error_estimates.max() <= tol:
            return batch
    failed = (batch.error_estimates > tol).nonzero().ravel().tolist()
    raise ConvergenceError(
        f"{len(failed)} runs of the batch, such as number {failed[0]}, did not reach {tol:g}. Solve those by "
        "themselves to see why. The error's `.solution` holds all runs, with their estimates.",
        batch,
    )


def _nearest(parameters: Tensors, members: Sequence[Statement]) -> np.ndarray:
    gaps = np.zeros((run_count(parameters), len(members)))
    for name, values in parameters.items():
        if not callable(values):
            gaps += np.square(np.subtract.outer(values, [m.parameters[name] for m in members]) / (np.ptp(values) or 1))
    return gaps.argmin(axis=1)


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
