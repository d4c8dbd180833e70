"""Takes up a solve or a fit where it stopped.

A checkpoint holds a problem's source, its best solution so far, and its work in hand: the solver's state as plain data.
A solver's `budgets` are the options that may differ when it is resumed.
"""

import dataclasses
import json
from collections.abc import Callable
from typing import Any

from pdsl.fields.base import using
from pdsl.language.build import build_statement
from pdsl.language.errors import ConvergenceError, ProblemError
from pdsl.language.statement import Statement
from pdsl.numerics.threads import one_blas_thread
from pdsl.results.checkpoint import Checkpoint, CheckpointWriter
from pdsl.results.files import FilePath
from pdsl.results.solution import Solution
from pdsl.solvers.base import Progress, Solver
from pdsl.solvers.methods import METHODS, choose
from pdsl.solvers.settings import options_of

Saved = Solution | FilePath

_COMMENTARY = {"name", "description", "exact"}  # keys that change no answer


def resumed(statement: Statement, method: str | Solver, saved: Saved) -> tuple[Solver, Checkpoint]:
    """The solver to go on with, and its checkpoint. Raises ProblemError if the problem or the options differ."""
    checkpoint = _opened(saved, method)
    ours = statement.source
    theirs = checkpoint.problem
    keys = sorted({*ours, *theirs} - _COMMENTARY)
    if changed := [key for key in keys if _canonical(ours.get(key)) != _canonical(theirs.get(key))]:
        raise ProblemError(
            f"cannot resume: the saved solve is of another problem. They differ in {', '.join(changed)}."
        )
    if not checkpoint.work:
        raise ProblemError("cannot resume: this solution was saved without its work in hand. Solve afresh.")
    name = checkpoint.work["method"]
    options = checkpoint.work["options"]
    if method in ("auto", name):
        if name not in METHODS or options.get("network"):
            raise ProblemError(f"cannot resume: give the saved solve's own {name} solver as method.")
        method = METHODS[name](**options)
    solver = choose(statement, method)
    if solver.name != name:
        raise ProblemError(f"cannot resume: the saved solve is {name}'s, not {solver.name}'s. Leave out the method.")
    for option, value in options_of(solver).items():
        if value != options.get(option) and option not in solver.budgets:
            raise ProblemError(f"cannot resume: the saved solve has {option}={options.get(option)!r}, not {value!r}.")
    return solver, checkpoint


@one_blas_thread()
def fit(
    statement: Statement,
    method: str | Solver,
    *,
    progress: Callable[[Progress], None] | None,
    resume: Saved | None,
    checkpoint: FilePath | None,
    **settings: Any,
) -> Solution:
    """Runs a fit that can be saved and resumed.

    Its work in hand is its best constants so far, which a resumed one takes as its guesses.

    `resume` is the solution or the file to go on from, `checkpoint` is the file to save to, and `settings` are the
    other keywords of the fit.
    """
    from pdsl.solvers.inverse.fitting import fit

    estimates = {} if resume is None else _estimates(statement, _opened(resume, method))
    keeper = CheckpointWriter(
        checkpoint, lambda: Checkpoint(statement.source, {"estimates": estimates}) if estimates else None
    )

    def watch(step: Progress) -> None:
        """Notes the best constants so far, writes a checkpoint if one is due, and tells the user's `progress`."""
        estimates.update(step.estimates)
        keeper.tick()
        if progress:
            progress(step)

    def with_inputs(solution: Solution) -> Solution:
        """A fit builds its statement anew from the source, which names no files."""
        return dataclasses.replace(solution, statement=dataclasses.replace(solution.statement, inputs=statement.inputs))

    with keeper.guarding(ConvergenceError):
        try:
            solution = fit(_guessing(statement, estimates), method, progress=watch, **settings)
        except ConvergenceError as error:
            error.solution = error.solution and with_inputs(error.solution)
            raise
        return keeper.finish(with_inputs(solution))


def _opened(saved: Saved, method: str | Solver) -> Checkpoint:
    """The checkpoint in a file or a solution. A user's own network module is needed to read it back."""
    with using(getattr(method, "network", None)):
        return Checkpoint.of(saved)


def _canonical(item: Any) -> str:
    """One key of a problem's source as text, in which spaces and the way of being empty do not count."""
    return json.dumps(item or None).replace(" ", "")


def _estimates(statement: Statement, checkpoint: Checkpoint) -> dict[str, float]:
    """The saved values of this problem's unknown constants. Raises ProblemError if there are none."""
    found = {name: estimate.value for name, estimate in checkpoint.best.parameters.items()} if checkpoint.best else {}
    found = found or checkpoint.work.get("estimates", {})
    constants = [name for name in statement.unknowns if name in found and name not in statement.functions]
    if not constants:
        raise ProblemError("cannot resume: what was saved holds no estimate of this problem's unknown constants.")
    return {name: found[name] for name in constants}


def _guessing(statement: Statement, estimates: dict[str, float]) -> Statement:
    """The statement with these estimates, kept within their bounds, as the guesses of its unknowns."""
    if not estimates:
        return statement
    unknowns = dict(statement.source["unknowns"])
    for name, value in estimates.items():
        unknown = statement.unknowns[name]
        unknowns[name] = {**unknowns[name], "guess": repr(min(max(value, unknown.lower), unknown.upper))}
    return build_statement({**statement.source, "unknowns": unknowns, "data": statement.data})
