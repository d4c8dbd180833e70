"""Checked values for every run of a batch: by ever finer passes that they share, or else by solves of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import sympy
import torch

from pdsl.compiler.discontinuities.breaks import all_switches
from pdsl.compiler.enclosure.subterms import is_low_degree
from pdsl.compiler.grid.plan import Plan
from pdsl.compiler.grid.relays import with_ramps
from pdsl.compiler.grid.system import System
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import Convolve, Integral, jet_variables
from pdsl.numerics.arrays import on_host
from pdsl.numerics.memory import default_limit_gb
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.batches.audit import Axes, agrees, at_points, off_corners, solved_alone
from pdsl.solvers.batches.check import RunCheck
from pdsl.solvers.batches.parameters import Tensors, central, each, extremes, run_count, some
from pdsl.solvers.batches.states import natural_states
from pdsl.solvers.batches.steps import march_batch, settle_batch
from pdsl.solvers.collocation.discretisation import SplineCollocation
from pdsl.solvers.collocation.meshing import finer, first_mesh
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.steady.adaptive import solve_steady
from pdsl.solvers.steady.solvability import SolvabilityCheck
from pdsl.solvers.transient.marching import solve_marching

PASSES = 5
_SAFETY = 3.0


@dataclass(frozen=True)
class BatchSolution:
    """Each field as (runs, *points), and each run's estimated error at those points."""

    values: Mapping[str, torch.Tensor]
    error_estimates: torch.Tensor

    def __getitem__(self, field: str) -> torch.Tensor:
        return self.values[field]


class Passes:
    """Ever finer ways to solve a batch, from the grid and the steps that a few of its runs need."""

    def __init__(
        self, statement: Statement, plan: Plan, task: Task, compiled: bool | None = None, varying: Sequence[str] = ()
    ) -> None:
        self.statement = statement
        self.plan = plan
        self.compiled = compiled
        self.check = RunCheck(plan, varying or tuple(statement.unknowns), task.tol)
        self.rough = any(switch.along(statement) is None for switch in all_switches(statement))
        self.level = Level(plan, task, task.tol / 3, 6, True, default_limit_gb())
        self.meshes = [first_mesh(plan, 6, task.tol, None, None)]
        self.pilots: list[tuple[Statement, PassResult]] = []
        self.trusted: bool | None = None  # whether the shared passes agree with audited solves, once that is known
        self.failure = ""  # of the last run that could not be solved alone

    @cached_property
    def _is_linear(self) -> bool:
        return System(self.plan, self.meshes[0]).linear

    @property
    def _has_branches(self) -> bool:
        return not (self.plan.march or self._is_linear)

    @cached_property
    def _apart(self) -> bool:
        """Whether each run needs its own solve: for ramps, for peaks under an integral, or to choose its state."""
        terms = sympy.Tuple(*(relation.residual for relation in self.statement.relations)).atoms(Integral, Convolve)
        operands = [term.args[term.func == Convolve] for term in terms if jet_variables(term)]
        if not all(is_low_degree(part, frozenset(jet.symbol for jet in jet_variables(part))) for part in operands):
            return True
        if self._has_branches and (operands or any(outcome.details.get("notes") for _, outcome in self.pilots)):
            return True
        return bool(with_ramps(self.plan, 1.0, None).ramps)

    @property
    def delicate(self) -> bool:
        """Whether a run may need what the runs around it do not, so that no sample can speak for all."""
        risks = self.check, self.rough, self._has_branches, self._apart, self.plan.self_seeding
        return any(risks)

    def add_pilot(self, member: Statement) -> None:
        """Solves one run adaptively, on the mesh of the one before."""
        plan = self.plan
        own = replace(plan.statement, parameters=member.parameters, expansions=member.expansions)
        level = replace(self.level, plan=with_ramps(replace(plan, statement=own), self.level.target, None))
        solver, scrutiny = solve_marching if plan.march else solve_steady, SolvabilityCheck(level.plan, level.task.tol)
        outcome = checked = solver(level, SplineCollocation(level.plan, self.meshes[0]), None)
        while (plan.multipliers or plan.surplus) and not scrutiny.passes(checked):
            checked = solver(level, checked.system.finer(), checked)
        self.meshes = [outcome.system.mesh]
        self.pilots.append((member, outcome))

    def values(self, count: int, parameters: Tensors, axes: Mapping[str, Floats]) -> dict[str, torch.Tensor]:
        """Each field as (runs, *points), by the pass of that number. `parameters` are numpy's."""
        while len(self.meshes) <= count:
            self.meshes.append(finer(self.plan, self.meshes[-1]))
        system, level = (
            self.level.admit(SplineCollocation(self.plan, self.meshes[count])),
            replace(self.level, stages=8 if count else 6),
        )
        tensors = each(parameters, lambda values: torch.tensor(values, device=level.task.device))
        members, outcomes = zip(*self.pilots)
        if self.plan.march:
            return march_batch(level, system, tensors, axes, outcomes, 2**count, self.compiled, self.check)
        first, nearest = self.level.admit(SplineCollocation(self.plan, self.meshes[0])), _nearest(parameters, members)
        states = np.concatenate([first.transfer(own.state, own.system) for own in outcomes])
        starts = states[nearest]
        if self._has_branches:
            starts = natural_states(level, first, tensors, list(zip(members, states)), nearest, self.check)
        return settle_batch(level, system, tensors, axes, system.transfer(starts, first), self.check)

    def errors(self, values: Tensors, previous: Tensors, axes: Mapping[str, Floats]) -> torch.Tensor:
        """Each run's difference between two passes, in the sense of tol."""
        scales = np.min([outcome.deviations for _, outcome in self.pilots], axis=0)
        judged = [off_corners(self.plan.statement, name, axes) for name in values]
        pairs = zip(values.values(), previous.values(), judged, scales)
        errors = torch.stack([_error(now[:, kept], before[:, kept], scale) for now, before, kept, scale in pairs])
        return errors.amax(0).nan_to_num(np.inf)

    def shared(self, parameters: Tensors, axes: Axes) -> BatchSolution:
        """By as many passes as each run needs. One that they do not settle has an estimate above tol."""
        task = self.level.task
        total = run_count(parameters)
        errors = torch.full((total,), np.inf, dtype=torch.float64, device=task.device)
        shapes = {name: [len(axes[c]) for c in own] for name, own in self.statement.fields.items()}
        batch = BatchSolution(
            {name: errors.new_full((total, *shape), np.nan) for name, shape in shapes.items()}, errors
        )
        runs = np.arange(0 if self._apart or self.trusted is False else total)
        changes = errors.clone()
        for count in range(PASSES):
            if len(runs) <= (2**count if count > 1 else 0):  # a few are quicker alone than by a fine pass
                break
            values = self.values(count, some(parameters, runs), axes)
            change = self.errors(values, {name: batch[name][runs] for name in values}, axes)
            # Where something switches inside cells or steps, two passes can agree by chance.
            errors[runs] = _SAFETY * change + (changes[runs] / 2 if self.rough else 0)
            changes[runs] = change
            for name, part in values.items():
                batch[name][runs] = part
            hopeful = torch.stack([part.flatten(1).isfinite().all(1) for part in values.values()]).all(0)
            runs = runs[on_host((errors[runs] > task.tol) & (hopeful | (count == 0)))]
        return batch

    def audit(self, statement: Statement, parameters: Tensors, axes: Axes, batch: BatchSolution) -> None:
        """Decides whether the shared passes are `trusted`, by the settled runs that are extreme or least accurate.

        If the problem is nonlinear, the central one counts too. Raises Stalled if one has no audited solution.
        """
        task = self.level.task
        errors = on_host(batch.error_estimates)
        settled = np.flatnonzero(errors <= task.tol)
        if self.trusted is not None or not len(settled):
            return
        self.trusted = False
        own = some(parameters, settled)
        chosen = [*extremes(own), int(errors[settled].argmax()), *([] if self._is_linear else [central(own)])]
        for run in settled[list(dict.fromkeys(chosen))]:
            values = {name: on_host(part[run]) for name, part in batch.values.items()}
            if not agrees(solved_alone(statement, parameters, run, task), values, axes):
                return
        self.trusted = True

    def complete(self, parameters: Tensors, axes: Axes, batch: BatchSolution, persistent: bool = False) -> None:
        """Solves alone each run that is not settled and trusted. Unless `persistent`, one `failure` ends that."""
        task = self.level.task
        if not self.trusted:
            batch.error_estimates.fill_(np.inf)
        for run in np.flatnonzero(on_host(batch.error_estimates) > task.tol).tolist():
            try:
                solution = solved_alone(self.statement, parameters, run, task)
            except Stalled as failure:
                self.failure = str(failure)
                if persistent:
                    continue
                return
            for name, field in solution.fields.items():
                batch[name][run] = torch.tensor(at_points(field, axes).copy())
            batch.error_estimates[run] = solution.error_estimate


def _nearest(parameters: Tensors, members: Sequence[Statement]) -> np.ndarray:
    gaps = np.zeros((run_count(parameters), len(members)))
    for name, values in parameters.items():
        if not callable(values):
            gaps += np.square(np.subtract.outer(values, [m.parameters[name] for m in members]) / (np.ptp(values) or 1))
    return gaps.argmin(axis=1)


def _error(values: torch.Tensor, before: torch.Tensor, typical: float) -> torch.Tensor:
    """Against the deviation at the points, unless they are too few or too alike to show one."""
    values, before = values.reshape(len(values), -1), before.reshape(len(values), -1)
    deviation = values.std(1, correction=0)
    floor = (1e-10 * values.abs().amax(1)).clamp(min=1e-300)
    deviation = torch.where(deviation > floor, deviation, floor.clamp(min=typical))
    return (values - before).square().mean(1).sqrt() / deviation
