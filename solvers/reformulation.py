"""The problems that no method sees as they are stated: eigenproblems, and those with a bound that moves or is infinite.

Each is solved through plain statements on a fixed and finite domain, so every method that can take those takes it. A
fit or a batch gets a `Reformulated` solver for it, and so solves the whole problem anew for each set of values.
"""

import time
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from pdsl import defaults
from pdsl.language.coordinate_maps import CoordinateMap
from pdsl.language.errors import ProblemError
from pdsl.language.kinds import ProblemKind
from pdsl.language.statement import Statement
from pdsl.results.files import FilePath
from pdsl.results.solution import Solution
from pdsl.solvers import methods
from pdsl.solvers.base import Candidates, Solver, Task, Watcher
from pdsl.solvers.classical import ClassicalSolver
from pdsl.solvers.eigen.lowering import eigenproblem_of
from pdsl.solvers.eigen.modes import check_request, checked_modes
from pdsl.solvers.open_ends.on_box import BoxSolver, solve_on_box
from pdsl.solvers.open_ends.truncation import solve_unbounded


@dataclass(frozen=True)
class Reformulated(Solver):
    """A `method`, as the user gave it, for a problem that must be reformulated. `chosen` is what it means."""

    method: str | Solver
    chosen: Solver
    kinds = frozenset(ProblemKind)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.chosen.name

    def objection(self, statement: Statement) -> str | None:
        return _refusal(self.chosen, statement)

    def beats_tol_cheaply(self, statement: Statement) -> bool:
        return not statement.moving and self.chosen.beats_tol_cheaply(statement)

    def candidates(self, statement: Statement, task: Task) -> Candidates:
        raise NotImplementedError("each plain statement goes to the driver by itself")


def is_needed(statement: Statement) -> bool:
    """Whether no method can be given this statement as it stands."""
    return bool(statement.eigenvalue or statement.moving or statement.infinite)


@lru_cache(maxsize=8)
def _unstretched(statement: Statement) -> CoordinateMap:
    """The map that stretches nothing. It is kept, so that a method analyses each plain statement only once."""
    return CoordinateMap(statement, {})


def _plain(statement: Statement) -> Statement:
    """A statement like those that a method will be given."""
    mapping = _unstretched(statement)
    return eigenproblem_of(mapping).real if statement.eigenvalue else mapping.boxed


def _refusal(solver: Solver, statement: Statement) -> str | None:
    if statement.eigenvalue and not isinstance(solver, ClassicalSolver):
        return f"it has {ProblemKind.EIGENVALUE.value}"
    return solver.refusal(_plain(statement))


def objections(statement: Statement) -> dict[str, str | None]:
    """For each method, why it cannot take the problem, or None if it can."""
    return {name: _refusal(method(), statement) for name, method in methods.METHODS.items()}


def choose(statement: Statement, method: str | Solver) -> Reformulated:
    """The solver to run, or an error that says why there is none."""
    if isinstance(method, Reformulated):
        return method
    if not statement.eigenvalue:
        return Reformulated(method, methods.choose(_plain(statement), method))
    if statement.moving:
        raise ProblemError("an eigenproblem cannot have a bound that moves, or that is to be found.")
    solver = methods.choose(_plain(statement), method) if method == "auto" else methods.as_solver(method)
    if why := _refusal(solver, statement):
        raise methods.refusal_by_all(statement) if method == "auto" else methods.refusal_by(solver, why, statement)
    return Reformulated(solver, solver)


def solve(
    statement: Statement,
    method: str | Solver,
    task: Task,
    progress: Watcher,
    resume: object,
    checkpoint: FilePath | None,
) -> Solution:
    """The checked solution, or the first mode of an eigenproblem. A `checkpoint` gets only the finished answer."""
    if resume is not None:
        raise ProblemError("cannot resume an eigenproblem, nor a problem with a bound that moves or is infinite.")
    if statement.eigenvalue:
        solution = modes(statement, 1, 0, method, task, progress)[0]
    else:
        solution = _solution(statement, method, task, progress)
    if checkpoint is not None:
        solution.save(checkpoint)
    return solution


def _solution(statement: Statement, method: str | Solver, task: Task, progress: Watcher) -> Solution:
    """The checked solution of a problem with a bound that moves or is infinite."""
    from pdsl.solvers.solving import solve as solve_plain

    given = method.method if isinstance(method, Reformulated) else method

    def on_box(mapping: CoordinateMap, tol: float) -> list[Solution]:
        own = defaults.TOL if tol == task.tol and not task.is_tol_given else tol  # which a method may replace
        settings: dict[str, Any] = {
            "tol": own,
            "seed": task.seed,
            "max_seconds": task.seconds_left,
            "device": task.device,
        }
        return [solve_plain(mapping.boxed, given, progress=progress, **settings)]

    return _over_the_domain(statement, on_box, task)[0]


def modes(
    statement: Statement, count: Any, near: Any, method: str | Solver, task: Task, progress: Watcher = None
) -> list[Solution]:
    """The `count` modes whose eigenvalues are nearest to `near`, each checked to the task's tol, or an error."""
    check_request(statement, count, near)
    solver = choose(statement, method).chosen
    assert isinstance(solver, ClassicalSolver)

    def on_box(mapping: CoordinateMap, tol: float) -> list[Solution]:
        return checked_modes(eigenproblem_of(mapping), count, near, solver, replace(task, tol=tol), progress)

    if not statement.infinite:
        return on_box(_unstretched(statement), task.tol)
    return _over_the_domain(statement, on_box, task, complex(near).real)


def _over_the_domain(statement: Statement, solver: BoxSolver, task: Task, near: float = 0.0) -> list[Solution]:
    """The solver's answers over a domain that moves or is infinite, with the time that all its solves took."""
    if statement.infinite:
        solutions = solve_unbounded(statement, solver, task.tol, near)
    else:
        solutions = solve_on_box(statement, {}, solver, task.tol)
    seconds = time.monotonic() - task.began
    return [replace(own, report=replace(own.report, seconds=seconds)) for own in solutions]
