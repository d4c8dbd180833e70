"""Checked values for every run of a batch: by ever finer passes that they share, or else by solves of their own."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from pdsl.compiler.breaks import all_switches
from pdsl.compiler.features import feature_edges, narrow_terms, with_plain_powers
from pdsl.compiler.grid.forms import lay_out
from pdsl.compiler.grid.plan import Plan
from pdsl.compiler.grid.relays import with_ramps
from pdsl.compiler.grid.system import System
from pdsl.fields.base import Floats
from pdsl.language.errors import ConvergenceError
from pdsl.language.statement import Statement
from pdsl.language.symbols import partial, slots, symbol
from pdsl.numerics.arrays import on_host
from pdsl.numerics.polynomials import subdivided
from pdsl.solvers.base import Task
from pdsl.solvers.driver import solve
from pdsl.solvers.reference.batch_lookout import Lookout
from pdsl.solvers.reference.batch_parameters import Tensors, each, member, run_count, some
from pdsl.solvers.reference.batch_steps import Axes, common_steps, march_batch, settle_batch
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


class Passes:
    """Ever finer ways to solve a batch, from the grid and the steps that a few of its runs need."""

    def __init__(
        self, statement: Statement, plan: Plan, task: Task, compiled: bool | None = None, varying: Sequence[str] = ()
    ) -> None:
        self.statement, self.plan, self.compiled = statement, plan, compiled
        self.varying, self.failure = varying or tuple(statement.unknowns), ""
        self.lookout = Lookout(plan, self.varying)
        self.rough = any(switch.along(statement) is None for switch in all_switches(statement))
        self.level = Level(plan, task, task.tol / 3, 6, True, 3.0)
        self.meshes = [first_mesh(plan, 6, task.tol, None, None)]
        self.pilots: list[tuple[Statement, Outcome]] = []

    @cached_property
    def _moving(self) -> list[str]:
        """The parameters that move or narrow a feature of the data which the lookout does not see."""
        statement, found = self.statement, set()
        along = set(map(symbol, statement.domain))
        for relation in statement.relations if self.plan.grid else ():
            for shape, distance in narrow_terms(with_plain_powers(statement, relation.residual)):
                # One that only rises or falls is narrowest in an extreme run, and those are pilots.
                turns = any(partial(distance, name).has(*along) for name in along)
                found |= {atom.name for atom in shape.free_symbols} if turns and not slots(shape) else set()
        return [name for name in self.varying if name in found]

    @cached_property
    def _apart(self) -> bool:
        """Whether each run needs its own solve: for ramps, or for peaks in places where the lookout does not look."""
        layout = lay_out(self.plan, frozenset(self.meshes[0].even))
        on_edges = [form for form, groups in layout.forms if any(layout.groups[number].axis for number in groups)]
        unwatched = [inner for form, _ in layout.forms for inner in form.inner]
        unwatched += on_edges if not self.plan.march and len(self.plan.grid) > 1 else []
        return bool(with_ramps(self.plan, 1.0, None).ramps) or any(form.suspect and form.slots for form in unwatched)

    @property
    def delicate(self) -> bool:
        """Whether a run may need what the runs around it do not, so that no sample can speak for all."""
        return bool(self.lookout or self.rough or self._moving or self._apart or self.plan.seeds)

    def add_pilot(self, member: Statement) -> None:
        """Solves one run adaptively, on the mesh of the one before."""
        plan = self.plan
        own = replace(plan.statement, parameters=member.parameters, expansions=member.expansions)
        level = replace(self.level, plan=with_ramps(replace(plan, statement=own), self.level.target, None))
        solver, scrutiny = solve_marching if plan.march else solve_steady, Scrutiny(level.plan, level.task.tol)
        outcome = checked = solver(level, self.meshes[0], None)
        while (plan.gauges or plan.surplus) and not scrutiny.passes(checked):
            checked = solver(level, finer(plan, checked.mesh), checked)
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
            return march_batch(level, system, tensors, axes, outcomes, 2**count, self.compiled, self.lookout)
        starts = [system.transfer(state_of(outcome), System(self.plan, outcome.mesh)) for outcome in outcomes]
        nearest = np.concatenate(starts)[_nearest(parameters, members)]
        return settle_batch(level, system, tensors, axes, nearest, self.lookout)

    def errors(self, values: Tensors, previous: Tensors, axes: Mapping[str, Floats]) -> torch.Tensor:
        """Each run's difference between two passes, in the sense of tol."""
        scales = np.min([outcome.deviations for _, outcome in self.pilots], axis=0)
        judged = [_off_corners(self.plan.statement, name, axes) for name in values]
        pairs = zip(values.values(), previous.values(), judged, scales)
        errors = torch.stack([_error(now[:, kept], before[:, kept], scale) for now, before, kept, scale in pairs])
        return errors.amax(0).nan_to_num(np.inf)

    def checked(self, parameters: Tensors, axes: Axes, persistent: bool = False) -> Batch:
        """Runs that the passes do not settle are solved alone. Unless `persistent`, one `failure` ends that."""
        task, total = self.level.task, run_count(parameters)
        errors = torch.full((total,), np.inf, dtype=torch.float64, device=task.device)
        shapes = {name: [len(axes[c]) for c in own] for name, own in self.statement.fields.items()}
        batch = Batch({name: errors.new_full((total, *shape), np.nan) for name, shape in shapes.items()}, errors)
        runs, changes = np.flatnonzero(self._served(parameters)), errors.clone()
        for count in range(PASSES):
            if len(runs) <= (2**count if count > 1 else 0):  # a few are quicker alone than by a fine pass
                break
            values = self.values(count, some(parameters, runs), axes)
            change = self.errors(values, {name: batch[name][runs] for name in values}, axes)
            # Where something switches inside cells or steps, two passes can agree by chance.
            errors[runs], changes[runs] = _SAFETY * change + (changes[runs] / 2 if self.rough else 0), change
            for name, part in values.items():
                batch[name][runs] = part
            hopeful = torch.stack([part.flatten(1).isfinite().all(1) for part in values.values()]).all(0)
            runs = runs[on_host((errors[runs] > task.tol) & (hopeful | (count == 0)))]
        for run in np.flatnonzero(on_host(errors) > task.tol).tolist():
            if not self._alone(member(self.statement, parameters, run), axes, batch, run) and not persistent:
                break
        return batch

    def _served(self, parameters: Tensors) -> np.ndarray:
        """The runs whose features the shared grid and steps can see."""
        if self._apart or not self._moving:
            return np.full(run_count(parameters), not self._apart)
        mesh, outcomes = self.meshes[0], [outcome for _, outcome in self.pilots]
        shared = {**mesh.edges, **{c: subdivided(mesh.edges[c], [max(n // 8, 1)]) for c, n in mesh.even.items()}}
        shared |= {self.plan.march.coordinate: common_steps(self.level, outcomes)} if self.plan.march else {}

        def sees(run: int) -> bool:
            self.level.task.tick(f"looking at run {run + 1}")
            own = feature_edges(member(self.statement, parameters, run))
            cells = {c: np.searchsorted(edges, (own[c][1:] + own[c][:-1]) / 2) - 1 for c, edges in shared.items()}
            return all((np.diff(edges)[cells[c]] <= 2.01 * np.diff(own[c])).all() for c, edges in shared.items())

        table = np.column_stack([parameters[name] for name in self._moving])
        _, firsts, which = np.unique(table, axis=0, return_index=True, return_inverse=True)
        return np.array([*map(sees, firsts.tolist())])[which]

    def _alone(self, statement: Statement, axes: Axes, batch: Batch, run: int) -> bool:
        task = self.level.task
        task.tick(f"run {run + 1}, by itself")
        try:
            solution = solve(statement, "fd", tol=task.tol, max_seconds=max(task.deadline - time.monotonic(), 1e-3))
        except ConvergenceError as error:
            task.tick(f"run {run + 1}, by itself")
            self.failure = str(error)
            return False
        for name, field in solution.fields.items():
            batch[name][run] = torch.tensor(field.on_grid([axes[c] for c in field.coordinates]).copy())
        batch.error_estimates[run] = solution.error_estimate
        return True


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
