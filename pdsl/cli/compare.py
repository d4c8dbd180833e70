"""`pdsl compare`: every method that applies, in one table and one figure."""

import math
import sys
from collections.abc import Collection, Mapping, Sequence
from importlib import import_module
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pdsl.cli.options import Settings
from pdsl.cli.report import summary
from pdsl.cli.terminal import INTERRUPTED, say, say_json
from pdsl.language.errors import ConvergenceError
from pdsl.problem import Problem
from pdsl.results.files import PICTURE_SUFFIXES, checked_output
from pdsl.results.solution import Solution
from pdsl.solvers.methods import choose, objections

_FIGURES = {
    "error_estimate": ("estimated error", ".1e"),
    "true_error": ("true error", ".1e"),
    "seconds": ("time (s)", ".3g"),
}


def run(problem: Problem, methods: Sequence[str], settings: Settings, plot: str | None, as_json: bool) -> int:
    """Solves by each method, prints the table, and returns the exit status, which is 1 if any method failed.

    With no `methods`, all that apply are run, and the others are listed with their objections. If none applies, "auto"
    is asked for so that its refusal is raised. `plot` is a file for a picture of the solutions.
    """
    target = None if plot is None else checked_output(plot, PICTURE_SUFFIXES, problem.statement.inputs)
    skipped = {} if methods else objections(problem.statement)
    wanted = methods or [name for name, reason in skipped.items() if reason is None] or ["auto"]
    names = dict.fromkeys(choose(problem.statement, name).name for name in wanted)
    _load_libraries(names)

    rows = []
    attempts = []
    status = 0
    for name in names:
        solution: Solution | None
        try:
            solution = settings.solve(problem, name)
            outcome = "checked"
            reason = None
        except ConvergenceError as error:
            solution = error.solution
            outcome = "failed"
            reason = str(error)
            status = 1
        except KeyboardInterrupt as interrupt:
            solution = getattr(interrupt, "solution", None)
            outcome = "interrupted"
            reason = None
            status = INTERRUPTED
        rows.append({**(summary(solution) if solution else {}), "method": name, "outcome": outcome, "reason": reason})
        attempts += [solution] if solution else []
        if status == INTERRUPTED:
            break
    rows += [{"method": name, "outcome": "does not apply", "reason": why} for name, why in skipped.items() if why]

    if as_json:
        say_json({"name": problem.statement.name, "tol": settings.tol, "methods": rows})
    else:
        _print_table(f"{problem.statement.name or 'Methods'}, to tol {settings.tol:g}", rows)
    if target and status != INTERRUPTED and any(attempt.checked for attempt in attempts):
        from pdsl.results.plots.layout import comparison_picture

        comparison_picture(attempts).write(target)
        say(f"Wrote {target}", sys.stderr)
    return status


def _load_libraries(methods: Collection[str]) -> None:
    """Imports what the methods need, or the first one's time would be mostly that of its imports."""
    import_module("scipy.sparse.linalg")
    if "fem" in methods:
        import_module("ngsolve")
    if set(methods) - {"fd", "fem", "fv"}:
        import_module("torch")


def _print_table(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    """A row for each method, with only the columns that some have, and then each one's reason for failing."""
    keys = [key for key in _FIGURES if any(row.get(key) is not None for row in rows)]
    table = Table("method", "outcome", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for key in keys:
        table.add_column(_FIGURES[key][0], justify="right")
    for row in rows:
        figures = [_figure(row.get(key), _FIGURES[key][1]) for key in keys]
        table.add_row(*map(Text, [row["method"], row["outcome"], *figures]))
    say(title)
    Console().print(table)
    for row in rows:
        if row["reason"]:
            say(f"{row['method']}: {row['reason']}")


def _figure(value: float | None, specification: str) -> str:
    return format(value, specification) if value is not None and math.isfinite(value) else "-"
