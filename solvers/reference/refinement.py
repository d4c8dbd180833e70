"""Pass after pass, each finer everywhere than the last, so that their difference measures the error."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pdsl.compiler.breaks import all_switches, is_jump
from pdsl.compiler.grid.convolution import unresolved
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.plan import Plan
from pdsl.fields.base import Field
from pdsl.language.errors import ConvergenceError
from pdsl.language.statement import Statement
from pdsl.language.symbols import Convolve
from pdsl.results.estimates import differences
from pdsl.solvers.base import Candidate, Candidates, Comparison, Stalled, Task
from pdsl.solvers.reference.breakdown import Breakdown
from pdsl.solvers.reference.level import Level, Outcome
from pdsl.solvers.reference.marching import solve_marching
from pdsl.solvers.reference.meshing import first_mesh, halved, raised
from pdsl.solvers.reference.refusals import Scrutiny
from pdsl.solvers.reference.steady import solve_steady

if TYPE_CHECKING:
    from pdsl.solvers.reference.method import FiniteDifferences

_PASSES = 14
_HIGHEST_DEGREE = 12
_MOST_STAGES = 8
_TIGHTENING = 8
_LEAST_TARGET = 1e-14
_ROUNDING_LEVEL = 1e-8
_UNKNOWN_RATIO = 0.75  # of successive errors, until one has been observed: that of a strong singularity
_WORST_RATIO = 0.9


def refine(plan: Plan, options: "FiniteDifferences", task: Task) -> Candidates:
    statement, adaptive = plan.statement, options.order is None
    degree = options.order - 1 if options.order else 6 if task.tol > 3e-8 or len(plan.grid) > 2 else 8
    mesh = first_mesh(plan, degree, task.tol, options.points, options.order)
    memory = options.memory_gb or (0.7 if len(statement.coordinates) - bool(plan.march) <= 2 else 3.3)
    level = Level(plan, task, task.tol / 3, 6, adaptive, memory)
    solve = options.pass_solver(plan) or (solve_marching if plan.march else solve_steady)
    scrutiny, estimator = Scrutiny(plan, task.tol), _Estimator(statement)
    previous: Outcome | None = None
    ending: Breakdown | None = None
    for _ in range(_PASSES):
        try:
            outcome = solve(level, mesh, previous)
        except Breakdown as breakdown:
            assert plan.march
            if ending and abs(breakdown.time - ending.time) <= 0.05 * abs(breakdown.time - plan.march.start):
                raise ConvergenceError(str(breakdown)) from None
            ending = breakdown
        else:
            fields: dict[str, Field] = {name: outcome.fields[name] for name in statement.fields}
            comparison = estimator.compare(fields, trusted=scrutiny.passes(outcome))
            yield Candidate(fields, lambda found=comparison: found, _details(outcome))  # type: ignore[misc]
            estimator.check_progress()
            previous, mesh, ending = outcome, outcome.mesh, None
            level = replace(level, deviations=outcome.deviations)
        if level.target < _LEAST_TARGET and not ending and estimator.changes:
            raise estimator.stall()
        level = replace(
            level,
            target=level.target / (_TIGHTENING if plan.grid else _TIGHTENING**2),
            stages=min(level.stages + 2, _MOST_STAGES),
        )
        mesh = _finer(mesh, by_degree=adaptive and (plan.blurred or not estimator.jumps))
    raise Stalled(f"It did not settle in {_PASSES} refinements. Allow a looser tol.")


def _finer(mesh: Mesh, by_degree: bool) -> Mesh:
    return raised(mesh) if by_degree and mesh.degree < _HIGHEST_DEGREE else halved(mesh)


def _details(outcome: Outcome) -> dict[str, object]:
    mesh = outcome.mesh
    cells = {name: len(edges) - 1 for name, edges in mesh.edges.items() if name not in mesh.even}
    return {**outcome.details, "degree": mesh.degree, "cells": cells, "even_nodes": dict(mesh.even)}


class _Estimator:
    """If each pass leaves a ratio r of the error before it, what is left is r / (1 - r) times the last change."""

    def __init__(self, statement: Statement) -> None:
        self.statement = statement
        loose = [switch for switch in all_switches(statement) if switch.along(statement) is None]
        self.rough = bool(loose)
        self.jumps = any(
            is_jump(statement, switch.term) and switch.depends_on <= set(statement.domain) for switch in loose
        )
        kernels = {term.args[0] for relation in statement.relations for term in relation.residual.atoms(Convolve)}
        self.margin = max((unresolved(statement, kernel) for kernel in kernels), default=0.0)
        self.recent: list[dict[str, Field]] = []
        self.changes: list[float] = []

    def compare(self, fields: dict[str, Field], trusted: bool) -> Comparison | None:
        self.recent = [*self.recent[-1:], fields]
        if len(self.recent) < 2:
            return None
        ratio, margin = _UNKNOWN_RATIO, self.margin
        if self.changes:
            self._measure()
            ratio = min(self.changes[-1] / self.changes[-2], _WORST_RATIO) if self.changes[-2] else 0.0
            if self.rough:  # a switch inside a cell makes errors erratic, and two passes can agree by chance
                margin += self.changes[-2] / 2
        elif self.rough:
            return None
        factor = max(1.0, ratio / (1 - ratio))
        return Comparison(self.recent[0], "a solution on a coarser grid", factor, margin) if trusted else None

    def _measure(self) -> None:
        self.changes.append(max(differences(self.statement, self.recent[1], self.recent[0])[0].values()))

    def check_progress(self) -> None:
        """Called when a candidate was not good enough."""
        if len(self.recent) == 2 and not self.changes:
            self._measure()
        changes = self.changes
        patience = 3 if changes and min(changes) < _ROUNDING_LEVEL else 5
        if len(changes) > patience and min(changes[-patience:]) > 0.7 * min(changes[:-patience]):
            raise self.stall()

    def stall(self) -> Stalled:
        if min(self.changes) < _ROUNDING_LEVEL:
            return Stalled("Rounding errors keep it from doing better. Allow a looser tol.")
        return Stalled(
            "Its answers do not settle as the grid is refined. The solution may be chaotic over so long a span, "
            "or singular, or the problem ill-posed. Shorten the domain or allow a looser tol."
        )
