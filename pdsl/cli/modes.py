"""`pdsl solve --modes`: finds several modes of an eigenproblem, prints their eigenvalues, and writes their files."""

from dataclasses import replace
from pathlib import Path

from pdsl.cli.options import Settings
from pdsl.cli.report import as_document, readings_of, write_files
from pdsl.cli.request import Request
from pdsl.cli.terminal import columns, say, say_json
from pdsl.language.errors import ProblemError
from pdsl.problem import Problem
from pdsl.results.files import refuse_input


def run(
    problem: Problem,
    method: str,
    settings: Settings,
    request: Request,
    as_json: bool,
    count: int,
    near: str,
    resume: str | None,
) -> int:
    """Prints and writes what is requested of each mode, and returns the exit status.

    With several modes, each file has its mode's number before the suffix.
    """
    if resume is not None:
        raise ProblemError("cannot resume an eigenproblem.")
    requests = [_numbered(problem, request, number) for number in range(1, count + 1)] if count > 1 else [request]
    modes = settings.modes(problem, method, count, _number(near))
    try:
        if as_json:
            say_json({"modes": [as_document(mode, own) for mode, own in zip(modes, requests)]})
            return 0
        name = problem.statement.eigenvalue
        worst = max(modes, key=lambda mode: mode.error_estimate)
        rows = [("result", worst.verdict()), ("audit", f"in each mode, {worst.report.audit}")]
        rows.append(("time", f"{worst.report.seconds:.3g} s"))
        for number, (mode, own) in enumerate(zip(modes, requests), 1):
            rows.append((f"mode {number}", f"{name} = {mode[name].read()}"))
            rows += [("", f"{label} = {reading}") for label, reading in readings_of(mode, own)]
        say(f"Modes of {problem.statement.name}" if problem.statement.name else "Modes")
        say(columns(rows, "  "))
    finally:
        for mode, own in zip(modes, requests):
            write_files(mode, own)
    return 0


def _numbered(problem: Problem, request: Request, number: int) -> Request:
    """The request, with the files of the mode that has this number."""

    def own(path: Path | None) -> Path | None:
        if path is None:
            return None
        refuse_input(numbered := path.with_stem(f"{path.stem}-{number}"), problem.statement.inputs)
        return numbered

    return replace(request, output=own(request.output), plot=own(request.plot))


def _number(text: str) -> complex:
    """The value of `--near`."""
    try:
        return complex(text.replace(" ", ""))
    except ValueError:
        raise ProblemError(f"--near takes a real or complex number, such as 2.5 or 0.2+0.1j, not '{text}'.") from None
