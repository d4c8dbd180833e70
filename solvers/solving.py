"""The entry to a forward solve: chooses the method and its judge, and hands both to the driver.

The judge is an independent classical solver, whose checked answer measures a network's. The driver asks the method for
ever better answers until one passes its checks.
"""

import time
from collections.abc import Callable
from contextlib import suppress

from pdsl import defaults
from pdsl.language.errors import ConvergenceError
from pdsl.language.statement import Statement
from pdsl.numerics.threads import one_blas_thread
from pdsl.results.files import FilePath
from pdsl.results.solution import Solution
from pdsl.solvers import reformulation
from pdsl.solvers.base import Progress, Solver, Watcher
from pdsl.solvers.driver import drive
from pdsl.solvers.fronts import FrontWatch, solve_past_fronts
from pdsl.solvers.methods import first_choice, reference_for, second_choice
from pdsl.solvers.resuming import Saved, resumed
from pdsl.solvers.settings import make_task


@one_blas_thread()
def solve(
    statement: Statement,
    method: str | Solver = defaults.METHOD,
    *,
    tol: float = defaults.TOL,
    seed: int = defaults.SEED,
    max_seconds: float = defaults.MAX_SECONDS,
    device: str = defaults.DEVICE,
    progress: Callable[[Progress], None] | None = None,
    resume: Saved | None = None,
    checkpoint: FilePath | None = None,
) -> Solution:
    """Returns a solution whose checked error is within `tol`, or raises."""
    task = make_task(tol, seed, max_seconds, device)
    if reformulation.is_needed(statement):
        return reformulation.solve(statement, method, task, progress, resume, checkpoint)
    solver, earlier = (first_choice(statement, method), None) if resume is None else resumed(statement, method, resume)

    def run(solver: Solver, watcher: Watcher) -> Solution:
        judge = reference_for(statement) if solver.checked_by_reference else None
        own = task.for_method(solver, statement)
        return drive(statement, solver, judge, own, progress=watcher, earlier=earlier, checkpoint=checkpoint)

    if method != "auto" or resume is not None:
        return run(solver, progress)
    try:
        return solve_past_fronts(FrontWatch(statement, task), solver, run, progress)
    except ConvergenceError:
        if time.monotonic() < task.deadline and (second := second_choice(statement, solver)):
            with suppress(ConvergenceError):
                return run(second, progress)
        raise
