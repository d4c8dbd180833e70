"""`pdsl solve`: checks what is asked for, solves, prints and writes."""

import os
import re
import shlex
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any, Self

from sympy import Expr

from pdsl.cli.options import Settings, assignments
from pdsl.cli.terminal import INTERRUPTED, say, say_json
from pdsl.compiler.evaluation import coordinates_of, defined, evaluate
from pdsl.language.build import parse_expression
from pdsl.language.errors import ConvergenceError, ProblemError
from pdsl.language.inputs import files_of
from pdsl.language.printing import place_text
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, jet_variables
from pdsl.problem import Problem
from pdsl.results.export import checked_target
from pdsl.results.files import PICTURE_SUFFIXES, checked_output, refuse_input
from pdsl.results.fit import FitResult
from pdsl.results.points import checked_place, checked_points
from pdsl.results.solution import Solution

Query = tuple[str, dict[str, float]]  # an expression and a place

_UNCHECKED = re.compile(r"\.unchecked(-\d+)?\.nc$")  # a name that `_aside` made


@dataclass(frozen=True)
class Request:
    """What is wanted of the solution."""

    queries: Sequence[Query]
    output: Path | None
    plot: Path | None

    @classmethod
    def checked(
        cls, statement: Statement, at: Sequence[str], expressions: Sequence[str], output: str | None, plot: str | None
    ) -> Self:
        """Finds every fault that can be found before the solve."""
        return cls(
            list(_queries(statement, [_place(statement, text) for text in at], expressions)),
            None if output is None else checked_target(statement, output, {}),
            None if plot is None else _checked_plot(statement, plot),
        )


def run(problem: Problem, method: str, settings: Settings, request: Request, as_json: bool, resume: str | None) -> int:
    """Returns the exit status. The output file only ever gets a checked answer: the work so far is kept beside it."""
    for target in (request.output, request.plot):
        if target and target.suffix.lower() != ".nc":  # only a solution may take the place of the one it resumes
            refuse_input(target, files_of(resume))
    continued = Path(resume).expanduser() if resume and _UNCHECKED.search(resume) else None
    kept = continued or (request.output and _aside(request.output.with_suffix(".nc")))
    try:
        solution = settings.solve(problem, method, resume, kept)
    except KeyboardInterrupt as interrupt:
        if (best := getattr(interrupt, "solution", None)) is None:
            say("Interrupted before there was an answer.", sys.stderr)
        else:
            say("Interrupted. This is the best attempt so far, which has not passed its check.", sys.stderr)
            kept = kept or _aside(Path("solution.nc"))
            exported = request.output and request.output.suffix.lower() != ".nc" and _aside(request.output)
            _deliver(
                best, replace(request, output=exported or kept, plot=request.plot and _aside(request.plot)), as_json
            )
        if advice := _how_to_resume(kept):
            say(advice, sys.stderr)
        return INTERRUPTED
    except ConvergenceError as error:
        raise ConvergenceError(f"{error}\n{_how_to_resume(kept)}".rstrip(), error.solution) from None
    _deliver(solution, request, as_json)
    if kept and request.output and kept.resolve() != request.output.resolve():
        kept.unlink(missing_ok=True)
    return 0


def _how_to_resume(kept: Path | None) -> str:
    return f"To go on from here, add --resume {shlex.quote(str(kept))}" if kept and kept.exists() else ""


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
    } | ({"fit": _fit_summary(solution.fit)} if solution.fit else {})


def _fit_summary(fit: FitResult) -> dict[str, Any]:
    parameters = {
        name: {"value": estimate.value, "stderr": estimate.stderr, "interval": estimate.interval(0.95)}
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


def _deliver(solution: Solution, request: Request, as_json: bool) -> None:
    """A reading that fails does not cost the file, nor a file that fails the readings."""
    try:
        readings = [(text, solution[text].read(**place)) for text, place in request.queries]
        if as_json:
            values = [{"expression": text, **vars(reading)} for text, reading in readings]
            files = {"output": request.output and str(request.output), "plot": request.plot and str(request.plot)}
            say_json({**summary(solution), "values": values, **files})
        else:
            say("\n".join([repr(solution), *(f"{text} = {reading}" for text, reading in readings)]))
            if solution.fit and any(text not in solution.statement.functions for text, _ in readings):
                say("The ± of these values is the solver's error. It leaves out that of the estimates.", sys.stderr)
    finally:
        for path, write in (
            (request.output, solution.save),
            (request.plot, solution.animate if _moves(request.plot) else solution.plot),
        ):
            if path:
                write(path)
                say(f"Wrote {path}", sys.stderr)


def _moves(plot: Path | None) -> bool:
    return plot is not None and plot.suffix.lower() == ".gif"


def _checked_plot(statement: Statement, plot: str) -> Path:
    if _moves(target := checked_output(plot, (*PICTURE_SUFFIXES, ".gif"), statement.inputs)):
        from pdsl.results.plots.animation import moving_coordinate

        moving_coordinate(statement.coordinates, statement.family)
    return target


def _aside(path: Path) -> Path:
    """A name for an unchecked result, which no file has yet."""
    names = (path.with_stem(f"{path.stem}.unchecked{f'-{n}' if n > 1 else ''}") for n in count(1))
    return next(name for name in names if not os.path.lexists(name))


def _place(statement: Statement, text: str) -> dict[str, float]:
    place = {}
    for name, value in assignments("--at", [text]).items():
        expression = parse_expression(statement, value)
        if jet_variables(expression) or coordinates_of(statement, expression):
            raise ProblemError(f"--at needs a constant for {name}, not '{value}'.")
        place[name] = float(evaluate(statement, expression, {}, {}))
    return checked_place(statement, place)


def _queries(statement: Statement, places: Sequence[dict[str, float]], texts: Sequence[str]) -> Iterator[Query]:
    asked = {text: parse_expression(statement, text) for text in texts}
    constant = [text for text, expression in asked.items() if not coordinates_of(statement, expression)]
    for text in constant:
        yield _query(statement, text, asked.pop(text), {})
    for text, expression in asked.items():
        for place in places or [{}]:
            yield _query(statement, text, expression, place)
    for place in places if not asked else []:
        placed = [name for name, coordinates in statement.fields.items() if set(coordinates) <= set(place)]
        for name in placed or statement.fields:
            yield _query(statement, name, JetVariable(name).symbol, place)


def _query(statement: Statement, text: str, expression: Expr, place: dict[str, float]) -> Query:
    try:
        points = checked_points(statement, expression, text, place)
    except ProblemError as error:
        example = ",".join(f"{name}=..." for name in coordinates_of(statement, expression))
        raise ProblemError(f"{error} Use --at {example}") from None
    if not defined(statement, expression, points):
        raise ProblemError(f"'{text}' has no value at {place_text(place) or 'that place'}, which a region removes.")
    return text, place
