"""One run as a job that any process can solve. It holds the problem's plain source, and it and its reply are JSON.

The exception is a method of the user's own, which a job holds as it is, for the user's own executor to send.

A run is the solution for one set of parameter values. `axes` holds the points to report at, by coordinate.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from pdsl.language.build import build_statement
from pdsl.language.errors import ConvergenceError, ProblemError
from pdsl.language.statement import Statement
from pdsl.numerics.cosines import Expansion, Span
from pdsl.results.sampling import open_mesh
from pdsl.results.solution import Solution
from pdsl.solvers.base import Solver
from pdsl.solvers.batches.parameters import RunParameters, constants_and_functions, source_with
from pdsl.solvers.batches.points import Axes, OutputPoints
from pdsl.solvers.methods import METHODS
from pdsl.solvers.settings import options_of
from pdsl.solvers.solving import solve

Job = Mapping[str, Any]
Reply = Mapping[str, Any]  # "values" and their "error"; or the text of why it "failed", or why it was "refused"


def make_job(
    statement: Statement,
    parameters: RunParameters,
    run: int,
    axes: Axes,
    method: str | Solver,
    settings: Mapping[str, Any],
) -> Job:
    """The job that solves the run of this number, and reports it at `axes`. `settings` are keywords of `solve`.

    Its `source` is the problem with the run's constants written in, and `functions` holds the series that stand for
    the unknown functions, each with a span for every argument.
    """
    constants, functions = constants_and_functions(parameters, run)
    return {
        "source": source_with(statement.source, constants),
        "functions": {
            name: {"spans": [asdict(span) for span in function.spans], "coefficients": function.coefficients.tolist()}
            for name, function in functions.items()
        },
        "axes": {name: values.tolist() for name, values in axes.items()},
        "method": as_json(method) or method,
        "settings": dict(settings),
    }


def as_json(method: str | Solver) -> str | dict[str, Any] | None:
    """A method's name, with any options. None if that would not give the same method back."""
    if isinstance(method, str):
        return method
    if METHODS.get(method.name) is not type(method):
        return None
    options = options_of(method)
    survives_json = all(value == getattr(method, name) for name, value in options.items())
    return {"name": method.name, "options": options} if survives_json else None


def solve_job(job: Job) -> Reply:
    """What a worker does: it solves the run to a checked answer, and replies with its values at the points."""
    method = job["method"]
    if isinstance(method, Mapping):
        method = METHODS[method["name"]](**method["options"])
    functions = {
        name: Expansion(tuple(Span(**span) for span in saved["spans"]), np.array(saved["coefficients"]))
        for name, saved in job["functions"].items()
    }
    try:
        statement = replace(build_statement(job["source"]), expansions=functions)
        solution = solve(statement, method, **job["settings"])
    except ConvergenceError as error:
        return {"failed": str(error)}
    except ProblemError as error:
        return {"refused": str(error)}
    values = values_at(solution, {name: np.array(points) for name, points in job["axes"].items()})
    return {"values": {name: part.tolist() for name, part in values.items()}, "error": float(solution.error_estimate)}


def values_at(solution: Solution, axes: Axes) -> dict[str, np.ndarray]:
    """Each field on the grid of its coordinates, with NaN outside this solution's own domain."""
    if solution.report.open_ends:  # whose extent only the solution itself knows
        grids = {name: open_mesh({c: axes[c] for c in own}) for name, own in solution.statement.fields.items()}
        return {name: solution[name](**grid) for name, grid in grids.items()}
    points = OutputPoints(solution.statement, axes)
    return {name: points.values_of(name, field) for name, field in solution.fields.items()}
