"""Prints a solution as text or as JSON, and writes its files.

A reading is a value with its error and its place.
"""

import sys
from typing import Any

from pdsl.cli.request import Request, is_animation
from pdsl.cli.terminal import say, say_json
from pdsl.results.fit import FitResult
from pdsl.results.reading import Reading
from pdsl.results.solution import Solution


def deliver(solution: Solution, request: Request, as_json: bool) -> None:
    """Prints the summary and the readings, and writes the files. A reading that fails does not cost the files."""
    try:
        if as_json:
            say_json(as_document(solution, request))
        else:
            say("\n".join([repr(solution), *(f"{label} = {value}" for label, value in readings_of(solution, request))]))
    finally:
        write_files(solution, request)


def readings_of(solution: Solution, request: Request) -> list[tuple[str, Reading]]:
    """The readings that are asked for, each with its label."""
    return [
        (text if method == "read" else f"{method} of {text}", getattr(solution[text], method)(**place))
        for text, place, method in request.queries
    ]


def write_files(solution: Solution, request: Request) -> None:
    """Writes the output file and the picture, if they are asked for."""
    if request.output:
        solution.save(request.output, request.exported)
        say(f"Wrote {request.output}", sys.stderr)
    if request.plot:
        draw = solution.animate if is_animation(request.plot) else solution.plot
        draw(request.plot)
        say(f"Wrote {request.plot}", sys.stderr)


def as_document(solution: Solution, request: Request) -> dict[str, Any]:
    """The summary, the readings and the names of the files, as JSON."""
    values = [{"expression": label, **_document(reading)} for label, reading in readings_of(solution, request)]
    files = {"output": request.output and str(request.output), "plot": request.plot and str(request.plot)}
    name = solution.statement.eigenvalue
    mode = {"eigenvalue": {"expression": name, **_document(solution[name].read())}} if name else {}
    return {**summary(solution), **mode, "values": values, **files}


def summary(solution: Solution) -> dict[str, Any]:
    """How a solve went, as JSON."""
    report = solution.report
    return {
        "name": solution.statement.name,
        "method": report.method,
        "checked": solution.checked,
        "tol": report.tol,
        "error_estimate": solution.error_estimate,
        "errors": report.errors,
        "true_error": solution.true_error,
        "check": report.check,
        "seconds": report.seconds,
        "seed": report.seed,
        "details": report.details,
        "units": solution.statement.units,
    } | ({"fit": _fit_summary(solution.fit)} if solution.fit else {})


def _fit_summary(fit: FitResult) -> dict[str, Any]:
    """A fit's estimates with their 95% intervals and correlations, and its diagnostics, as JSON."""
    parameters = {
        name: {
            "value": estimate.value,
            "stderr": estimate.stderr,
            "interval": estimate.interval(0.95),
            "determined": estimate.determined,
        }
        for name, estimate in fit.parameters.items()
    }
    return {
        "parameters": parameters,
        "correlations": [[fit.correlation(one, other) for other in parameters] for one in parameters],
        "readings": {name: column.count for name, column in fit.columns.items()},
        "estimated_noise": {name: column.noise for name, column in fit.columns.items() if column.noise is not None},
        "misfit": fit.misfit,
        "faults": fit.faults,
        "notes": fit.notes,
    }


def _document(reading: Reading) -> dict[str, Any]:
    """A reading as JSON. It has a note only if there is something to say."""
    return {key: value for key, value in vars(reading).items() if key not in ("note", "unit") or value}
