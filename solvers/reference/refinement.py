"""Pass after pass, each finer everywhere than the last, so that their difference measures the error."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.plan import Plan
from pdsl.compiler.grid.relays import with_ramps
from pdsl.fields.base import Field
from pdsl.language.errors import ConvergenceError
from pdsl.results.work import Work
from pdsl.solvers.base import Candidate, Candidates, Stalled, Task
from pdsl.solvers.reference.breakdown import Breakdown
from pdsl.solvers.reference.estimator import Estimator
from pdsl.solvers.reference.fixed_steps import FixedSteps
from pdsl.solvers.reference.level import Level, Outcome
from pdsl.solvers.reference.marching import solve_marching
from pdsl.solvers.reference.meshing import finer, first_mesh
from pdsl.solvers.reference.refusals import Scrutiny
from pdsl.solvers.reference.saving import restored_mesh, restored_outcome, saved_mesh, saved_outcome
from pdsl.solvers.reference.steady import solve_steady

if TYPE_CHECKING:
    from pdsl.solvers.reference.method import FiniteDifferences

_PASSES = 20
_MOST_STAGES = 8
_TIGHTENING = 8
_TIGHT, _ROUGH = 3e-8, 1e-4
_LEAST_TARGET = 1e-14


def refine(plan: Plan, options: "FiniteDifferences", task: Task) -> Candidates:
    statement, adaptive = plan.statement, options.order is None
    mesh = first_mesh(plan, options.order - 1 if options.order else 6, task.tol, options.points, options.order)
    memory = options.memory_gb or (0.7 if len(statement.coordinates) - bool(plan.march) <= 2 else 3.3)
    # For a tight tol, a rough pass comes first: it costs little, and leaves an answer if the others are cut short.
    aim = task.tol / 3
    level = Level(plan, task, aim if task.tol > _TIGHT else _ROUGH, 6, adaptive, memory)
    solve: Callable[[Level, Mesh, Outcome | None], Outcome] = solve_marching if plan.march else solve_steady
    if own_steps := options.stepper != "radau":
        solve = FixedSteps(options.stepper, options.step)
    scrutiny, estimator = Scrutiny(plan, task.tol), Estimator(statement, halving=own_steps or not adaptive)
    previous: Outcome | None = None
    endings: list[Breakdown] = []  # of the passes since the last that came through
    finished: Outcome | None = None
    if saved := task.memo.saved:
        level, mesh = replace(level, **saved["level"]), restored_mesh(saved["mesh"])
        previous, finished = restored_outcome(saved["previous"]), restored_outcome(saved.get("finished"))
        estimator.recent, estimator.changes = [_own(plan, previous)] if previous else [], list(saved["changes"])
        scrutiny.violations, scrutiny.gain, scrutiny.doubts = saved["scrutiny"]
        if isinstance(solve, FixedSteps):
            solve.restore(saved["steps"])
    for _ in range(_PASSES):
        state = {
            "level": {"target": level.target, "stages": level.stages, "deviations": level.deviations},
            "mesh": saved_mesh(mesh),
            "previous": saved_outcome(previous),
            "changes": list(estimator.changes),
            "scrutiny": (scrutiny.violations, scrutiny.gain, scrutiny.doubts),
            "steps": _steps(solve),
        }
        if not own_steps:
            level = replace(level, plan=with_ramps(plan, level.target, previous.fields if previous else None))
        try:
            outcome = finished or solve(replace(level, memo=task.memo.part("pass", state.copy)), mesh, previous)
        except Breakdown as breakdown:
            endings.append(breakdown)
            if adaptive:
                _judge_endings(plan, endings)
            elif confirmed := _adaptive_ending(level):  # a grid that is held coarse can blow up by itself
                raise ConvergenceError(str(confirmed)) from None
        else:
            task.memo.keep(partial(dict, state, finished=saved_outcome(outcome), steps=_steps(solve)))
            fields, finished = _own(plan, outcome), None
            comparison = estimator.compare(fields, trusted=scrutiny.passes(outcome))
            yield Candidate(fields, lambda found=comparison: found, _details(outcome))  # type: ignore[misc]
            estimator.check_progress()
            previous, mesh, endings = outcome, outcome.mesh, []
            level = replace(level, deviations=outcome.deviations)
        if level.target < _LEAST_TARGET and adaptive and not (endings or own_steps) and estimator.changes:
            raise estimator.stall()
        target = min(aim, level.target / (_TIGHTENING if plan.grid else _TIGHTENING**2))
        level = replace(level, target=max(target, _LEAST_TARGET / 10), stages=_MOST_STAGES)
        if not (own_steps and adaptive):
            mesh = finer(plan, mesh, by_degree=adaptive and (plan.blurred or not estimator.jumps))
    raise Stalled(f"It did not settle in {_PASSES} refinements. Allow a looser tol.")


def _own(plan: Plan, outcome: Outcome) -> dict[str, Field]:
    """The fields without the gauges."""
    return {name: outcome.fields[name] for name in plan.statement.fields}


def _steps(solve: object) -> Work | None:
    return solve.saved() if isinstance(solve, FixedSteps) else None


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


def _details(outcome: Outcome) -> dict[str, object]:
    mesh = outcome.mesh
    cells = {name: len(edges) - 1 for name, edges in mesh.edges.items() if name not in mesh.even}
    return {**outcome.details, "degree": mesh.degree, "cells": cells, "even_nodes": dict(mesh.even)}
