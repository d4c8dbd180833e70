"""`pdsl solve`: checks what is asked for, solves, prints and writes.

An answer is checked once its estimated error is within the tolerance. A reading is a value with its error and its
place.
"""

import math
import os
import re
import shlex
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path
from typing import Any, NamedTuple, Self

from sympy import Expr, flatten

from pdsl.cli.options import Settings, assignments
from pdsl.cli.terminal import INTERRUPTED, say, say_json
from pdsl.compiler.evaluation import coordinates_of, defined, evaluate
from pdsl.language.build import parse_complex, parse_components, parse_expression
from pdsl.language.errors import ConvergenceError, ProblemError
from pdsl.language.inputs import files_of
from pdsl.language.names import INFINITY_NAMES
from pdsl.language.printing import place_text
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, jet_variables
from pdsl.problem import Problem
from pdsl.results.export import checked_target
from pdsl.results.files import PICTURE_SUFFIXES, checked_output, refuse_input
from pdsl.results.fit import FitResult
from pdsl.results.points import checked_place, checked_points
from pdsl.results.reading import Reading
from pdsl.results.solution import Solution
from pdsl.results.vtk import VTK_SUFFIXES

_UNCHECKED = re.compile(r"\.unchecked(-\d+)?\.nc$")  # a name that `_unchecked_path` made


class Query(NamedTuple):
    """An expression, a place, and the method of `Quantity` that reads it there: read, max or min."""

    text: str
    place: dict[str, float]
    method: str = "read"


@dataclass(frozen=True)
class Request:
    """What is wanted of the solution. The `exported` expressions go into the output beside the fields."""

    queries: Sequence[Query]
    output: Path | None
    plot: Path | None
    exported: Sequence[str] = ()

    @classmethod
    def checked(
        cls,
        statement: Statement,
        at: Sequence[str],
        expressions: Sequence[str],
        extremes: Mapping[str, Sequence[str]],
        output: str | None,
        plot: str | None,
    ) -> Self:
        """The request in the options, once every fault that can be found before the solve is ruled out.

        `extremes` has the texts for "max" and for "min".

        `at` has the texts of `--at`, and `expressions` those of `--expr`. If there is an output file and no place, an
        expression that varies is exported, and not printed.
        """
        places = [_place(statement, text) for text in at]
        target = None if output is None else checked_target(statement, output, {})
        exported = [text for text in expressions if target and not places and _varies(statement, text, target)]
        printed = [text for text in expressions if text not in exported]
        peaks = [Query(text, place, how) for how in extremes for text in extremes[how] for place in places or [{}]]
        for query in peaks:
            parse_expression(statement, query.text)
        values = _queries(statement, places, printed) if printed or not peaks else ()
        return cls([*values, *peaks], target, None if plot is None else _checked_plot(statement, plot), exported)


def run(problem: Problem, method: str, settings: Settings, request: Request, as_json: bool, resume: str | None) -> int:
    """Solves, prints and writes what is requested, and returns the exit status.

    The output file only ever gets a checked answer. The work so far is kept beside it, for `--resume`.
    """
    for target in (request.output, request.plot):
        if target and target.suffix.lower() != ".nc":  # only a solution may take the place of the one it resumes
            refuse_input(target, files_of(resume))
    continued = Path(resume).expanduser() if resume and _UNCHECKED.search(resume) else None
    kept = continued or (request.output and _unchecked_path(request.output.with_suffix(".nc")))
    try:
        solution = settings.solve(problem, method, resume, kept)
    except KeyboardInterrupt as interrupt:
        if (best := getattr(interrupt, "solution", None)) is None:
            say("Interrupted before there was an answer.", sys.stderr)
        else:
            say("Interrupted. This is the best attempt so far, which has not passed its check.", sys.stderr)
            kept = kept or _unchecked_path(Path("solution.nc"))
            exported = request.output and request.output.suffix.lower() != ".nc" and _unchecked_path(request.output)
            plot = request.plot and _unchecked_path(request.plot)
            _deliver(best, replace(request, output=exported or kept, plot=plot), as_json)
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


def _deliver(solution: Solution, request: Request, as_json: bool) -> None:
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


def as_document(solution: Solution, request: Request) -> dict[str, Any]:
    """The summary, the readings and the names of the files, as JSON."""
    values = [{"expression": label, **_document(reading)} for label, reading in readings_of(solution, request)]
    files = {"output": request.output and str(request.output), "plot": request.plot and str(request.plot)}
    name = solution.statement.eigenvalue
    mode = {"eigenvalue": {"expression": name, **_document(solution[name].read())}} if name else {}
    return {**summary(solution), **mode, "values": values, **files}


def write_files(solution: Solution, request: Request) -> None:
    """Writes the output file and the picture, if they are asked for."""
    if request.output:
        solution.save(request.output, request.exported)
        say(f"Wrote {request.output}", sys.stderr)
    if request.plot:
        draw = solution.animate if _is_animation(request.plot) else solution.plot
        draw(request.plot)
        say(f"Wrote {request.plot}", sys.stderr)


def _document(reading: Reading) -> dict[str, Any]:
    """A reading as JSON. It has a note only if there is something to say."""
    return {key: value for key, value in vars(reading).items() if key not in ("note", "unit") or value}


def _varies(statement: Statement, text: str, target: Path) -> bool:
    """Whether an expression depends on a coordinate. For a VTK file it may be a vector or a tensor."""
    is_tensor_allowed = target.suffix.lower() in VTK_SUFFIXES and not statement.complex_fields
    parts = flatten([parse_components(statement, text)]) if is_tensor_allowed else [_magnitude(statement, text)]
    return any(coordinates_of(statement, part) for part in parts)


def _magnitude(statement: Statement, text: str) -> Expr:
    """An expression that has a value wherever the text does, which may be complex."""
    real, imaginary = parse_complex(statement, text)
    return real if imaginary == 0 else real**2 + imaginary**2


def _is_animation(plot: Path | None) -> bool:
    return plot is not None and plot.suffix.lower() == ".gif"


def _checked_plot(statement: Statement, plot: str) -> Path:
    """The path, once it is known that this kind of picture can be made and written."""
    if _is_animation(target := checked_output(plot, (*PICTURE_SUFFIXES, ".gif"), statement.inputs)):
        from pdsl.results.plots.animation import moving_coordinate

        moving_coordinate(statement.coordinates, statement.family)
    return target


def _unchecked_path(path: Path) -> Path:
    """A name for an unchecked result, which no file has yet."""
    suffixes = chain([""], (f"-{number}" for number in count(2)))
    names = (path.with_stem(f"{path.stem}.unchecked{suffix}") for suffix in suffixes)
    return next(name for name in names if not os.path.lexists(name))


def _place(statement: Statement, text: str) -> dict[str, float]:
    """The coordinates in one `--at`, whose values may be constant expressions."""
    place = {}
    for name, value in assignments("--at", [text]).items():
        if name in statement.infinite and value.lstrip("+-") in INFINITY_NAMES:
            place[name] = -math.inf if value.startswith("-") else math.inf
            continue
        expression = parse_expression(statement, value)
        if jet_variables(expression) or coordinates_of(statement, expression):
            raise ProblemError(f"--at needs a constant for {name}, not '{value}'.")
        place[name] = float(evaluate(statement, expression, {}, {}))
    return checked_place(statement, place)


def _queries(statement: Statement, places: Sequence[dict[str, float]], texts: Sequence[str]) -> Iterator[Query]:
    """Each expression at each place, or once if it is a constant. With no expression, each field that a place fixes."""
    asked = {text: _magnitude(statement, text) for text in texts}
    constant = [text for text, expression in asked.items() if not coordinates_of(statement, expression)]
    for text in constant:
        yield _query(statement, text, asked.pop(text), {})
    for text, expression in asked.items():
        for place in places or [{}]:
            yield _query(statement, text, expression, place)
    for place in places if not asked else []:
        placed = [name for name, coordinates in statement.fields.items() if set(coordinates) <= set(place)]
        for whole, name in {statement.whole_field(name): name for name in placed or statement.fields}.items():
            yield _query(statement, whole, JetVariable(name).symbol, place)


def _query(statement: Statement, text: str, expression: Expr, place: dict[str, float]) -> Query:
    """The query, once it is known to have a value."""
    try:
        points = checked_points(statement, expression, text, place)
    except ProblemError as error:
        example = ",".join(f"{name}=..." for name in coordinates_of(statement, expression))
        raise ProblemError(f"{error} Use --at {example}") from None
    if not defined(statement, expression, points):
        reason = "a region removes" if statement.mesh is None else "is outside the mesh"
        raise ProblemError(f"'{text}' has no value at {place_text(place) or 'that place'}, which {reason}.")
    return Query(text, place)
