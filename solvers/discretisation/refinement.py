"""Pass after pass, each finer everywhere than the last, so that their difference measures the error."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.grid.plan import Plan
from pdsl.compiler.grid.relays import with_ramps
from pdsl.fields.base import Field
from pdsl.language.errors import ConvergenceError
from pdsl.numerics.memory import default_limit_gb
from pdsl.results.work import Work
from pdsl.solvers.base import Candidate, Candidates, Stalled, Task
from pdsl.solvers.collocation.kinks import with_edges_at_kinks
from pdsl.solvers.collocation.meshing import cut_at, finer, first_mesh, graded, with_cuts
from pdsl.solvers.collocation.saving import restored_mesh, restored_outcome, saved_mesh, saved_outcome
from pdsl.solvers.discretisation.estimator import Estimator, singular_corners
from pdsl.solvers.discretisation.level import Level, Outcome
from pdsl.solvers.steady.adaptive import solve_steady
from pdsl.solvers.steady.refusals import Scrutiny
from pdsl.solvers.transient.breakdown import Breakdown
from pdsl.solvers.transient.fixed_steps import FixedSteps
from pdsl.solvers.transient.marching import solve_marching
from pdsl.solvers.transient.safeguards import MarchOutcome, Rounding

if TYPE_CHECKING:
    from pdsl.solvers.collocation.method import FiniteDifferences

_PASSES = 20
_FIRST_STAGES, _MOST_STAGES = 6, 8
_FIRST_DEGREE = 6
_TIGHTENING = 8  # of the target, from one pass to the next. Without a grid passes are cheap, and it is squared.
_TIGHT, _ROUGH = 3e-8, 1e-4  # below the first tol, a pass with the second as its target comes first
_AMPLIFIED = 1e-12  # a rounding error that ends up smaller has hardly grown
_CORNER_CUTS = 2  # a pass, toward a singular corner, so that its error falls geometrically
_LEAST_TARGET = 1e-14  # about fifty rounding errors


def refine(plan: Plan, options: "FiniteDifferences", task: Task) -> Candidates:
    passes = _Passes(plan, options, task)
    for _ in range(_PASSES):
        if outcome := passes.solve():
            defects: list[Defect] = []
            estimate = yield passes.candidate(outcome, defects)
            passes.estimator.best = min(passes.estimator.best, estimate)
            passes.build_on(outcome, defects)
        passes.tighten()
    raise Stalled(f"It did not settle in {_PASSES} refinements.{passes.estimator.advice()}")


class _Passes:
    """What one pass hands to the next."""

    def __init__(self, plan: Plan, options: "FiniteDifferences", task: Task) -> None:
        self.plan, self.task = plan, task
        self.adaptive = options.order is None
        degree = options.order - 1 if options.order else _FIRST_DEGREE
        self.mesh = first_mesh(plan, degree, task.tol, options.points, options.order)
        self.aim = task.tol / 3
        # For a tight tol, a rough pass comes first: it costs little, and leaves an answer if the others are cut short.
        target = self.aim if task.tol > _TIGHT else _ROUGH
        self.level = Level(plan, task, target, _FIRST_STAGES, self.adaptive, options.memory_gb or default_limit_gb())
        self.fixed_steps = None if options.stepper == "radau" else FixedSteps(options.stepper, options.step)
        self.scrutiny = Scrutiny(plan, task.tol)
        self.estimator = Estimator(plan.statement, halving=bool(self.fixed_steps) or not self.adaptive)
        self.previous: Outcome | None = None
        self.finished: Outcome | None = None  # a pass that was complete when the solve was saved
        self.endings: list[Breakdown] = []  # of the passes since the last that came through
        self.stops = np.empty(0)  # where the audit has asked for steps to end
        if task.memo.saved:
            self._restore(task.memo.saved)

    def _saved(self) -> Work:
        level, scrutiny = self.level, self.scrutiny
        return {
            "level": {"target": level.target, "stages": level.stages, "deviations": level.deviations},
            "mesh": saved_mesh(self.mesh),
            "previous": saved_outcome(self.previous),
            "changes": list(self.estimator.changes),
            "scrutiny": (scrutiny.violations, scrutiny.gain, scrutiny.doubts),
            "steps": self.fixed_steps and self.fixed_steps.saved(),
            "stops": self.stops,
        }

    def _restore(self, saved: Work) -> None:
        self.level = replace(self.level, **saved["level"])
        self.mesh = restored_mesh(saved["mesh"])
        self.previous = restored_outcome(saved["previous"])
        self.finished = restored_outcome(saved.get("finished"))
        self.estimator.recent = [self._own(self.previous)] if self.previous else []
        self.estimator.changes = list(saved["changes"])
        self.scrutiny.violations, self.scrutiny.gain, self.scrutiny.doubts = saved["scrutiny"]
        self.stops = saved.get("stops", self.stops)
        if self.fixed_steps:
            self.fixed_steps.restore(saved["steps"])

    def solve(self) -> Outcome | None:
        """None if the pass breaks down, and a finer one must confirm that."""
        state = dict(self._saved())
        if not self.fixed_steps:
            fields = self.previous.fields if self.previous else None
            self.level = replace(self.level, plan=with_ramps(self.plan, self.level.target, fields))
        try:
            outcome = self.finished or self._solve(replace(self.level, memo=self.task.memo.part("pass", state.copy)))
        except Breakdown as breakdown:
            self.endings.append(breakdown)
            if self.adaptive:
                _judge_endings(self.plan, self.endings)
            elif confirmed := _adaptive_ending(self.level):  # a grid that is held coarse can blow up by itself
                raise ConvergenceError(str(confirmed)) from None
            return None
        steps = self.fixed_steps and self.fixed_steps.saved()
        self.task.memo.keep(partial(dict, state, finished=saved_outcome(outcome), steps=steps))
        self.finished = None
        return outcome

    def _solve(self, level: Level) -> Outcome:
        if self.fixed_steps:
            return self.fixed_steps(level, self.mesh, self.previous)
        if self.plan.march:
            return solve_marching(level, self.mesh, self.previous, self.stops)
        return solve_steady(level, self.mesh, self.previous)

    def candidate(self, outcome: Outcome, defects: list[Defect]) -> Candidate:
        """What the audit finds in it is added to `defects`."""
        fields, mesh = self._own(outcome), outcome.mesh
        comparison = self.estimator.compare(fields, trusted=self.scrutiny.passes(outcome))
        if comparison and not self.plan.grid and (rounding := _rounding(outcome)):  # a grid's shows by itself
            comparison = replace(comparison, margin=comparison.margin + rounding.error)
        cells = {name: len(edges) - 1 for name, edges in mesh.edges.items() if name not in mesh.even}
        details = {**outcome.details, "degree": mesh.degree, "cells": cells, "even_nodes": dict(mesh.even)}
        notes = tuple(details.pop("notes", ()))
        return Candidate(fields, lambda: comparison, details, notes, revisit=defects.extend)

    def _own(self, outcome: Outcome) -> dict[str, Field]:
        """The fields without the multipliers."""
        return {name: outcome.fields[name] for name in self.plan.statement.fields}

    def build_on(self, outcome: Outcome, defects: Sequence[Defect]) -> None:
        """Called when a candidate was not good enough."""
        self._check_rounding(_rounding(self.previous), _rounding(outcome))
        self.previous, self.mesh, self.endings = outcome, outcome.mesh, []
        if defects:
            self._revisit(defects)
        else:
            self.estimator.check_progress()
            self.level = replace(self.level, deviations=outcome.deviations)
            if self.adaptive and not self.plan.march:
                self.mesh = with_edges_at_kinks(self.plan.statement, self.mesh, outcome.fields)
            if self.adaptive and self.estimator.changes:
                self.mesh = graded(self.mesh, singular_corners(self.plan.statement, outcome.fields), _CORNER_CUTS)

    def _check_rounding(self, before: Rounding | None, now: Rounding | None) -> None:
        """Raises once two passes show that no finer one can meet tol."""
        if not (before and now and self.plan.march and min(before.error, now.error) > self.task.tol):
            return
        if now.error < _AMPLIFIED:
            raise self.estimator.stall()
        share = f"{now.error:.0e} of" if now.error < 1 else "more than"
        raise Stalled(
            f"Its equations amplify a rounding error in {now.field} near {self.plan.march.coordinate} = {now.time:.4g} "
            f"to {share} the solution's own variation. Either the solution is chaotic, or it stays within rounding of "
            "a state that is unstable. End the domain earlier, or write the equations for the distance from that "
            f"state.{self.estimator.advice()}"
        )

    def _revisit(self, defects: Sequence[Defect]) -> None:
        """The passes so far have missed something alike, so neither their changes nor their sizes tell anything."""
        self.estimator.changes = []
        self.level = replace(self.level, deviations=None)
        if self.fixed_steps:
            self.fixed_steps.revisit(defects)
            return
        for defect in defects:
            self.mesh = cut_at(self.mesh, defect.cells)
            if (march := self.plan.march) and march.coordinate in defect.cells:
                ends = np.union1d(self.stops, [march.start, march.end])
                self.stops = with_cuts(ends, defect.cells[march.coordinate])

    def tighten(self) -> None:
        plan, level = self.plan, self.level
        exhausted = level.target < _LEAST_TARGET and self.adaptive and not (self.endings or self.fixed_steps)
        if exhausted and self.estimator.changes:
            raise self.estimator.stall()
        target = min(self.aim, level.target / (_TIGHTENING if plan.grid else _TIGHTENING**2))
        self.level = replace(level, target=max(target, _LEAST_TARGET / 10), stages=_MOST_STAGES)
        if not (self.fixed_steps and self.adaptive):
            self.mesh = finer(plan, self.mesh, by_degree=self.adaptive and (plan.blurred or not self.estimator.jumps))


def _rounding(outcome: Outcome | None) -> Rounding | None:
    return outcome.rounding if isinstance(outcome, MarchOutcome) else None


def _judge_endings(plan: Plan, endings: list[Breakdown]) -> None:
    """Raises once passes agree on where the solution ends, or each ends sooner than the last."""
    assert plan.march
    spans = [abs(ending.time - plan.march.start) for ending in endings]
    if len(spans) > 1 and abs(spans[-1] - spans[-2]) <= 0.05 * spans[-1]:
        raise ConvergenceError(str(endings[-1])) from None
    if plan.grid and len(spans) > 2 and spans[-3] > spans[-2] > spans[-1]:
        raise Stalled(
            f"Each finer grid breaks down sooner, the last at {plan.march.coordinate} = {endings[-1].time:.4g}, as "
            "happens where diffusion turns negative. If a diffusivity vanishes with the solution, keep it from "
            "changing sign, as in diff(abs(u)*u_x, x), and allow a tol of about 1e-2."
        ) from None


def _adaptive_ending(level: Level) -> Breakdown | None:
    try:
        mesh = first_mesh(level.plan, 8, level.target, None, None)
        solve_marching(replace(level, adaptive=True, target=min(level.target, 1e-6)), mesh, None)
    except Breakdown as breakdown:
        return breakdown
    return None
