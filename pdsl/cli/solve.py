"""`pdsl solve`: solves, and keeps the work in hand if the solve is interrupted or fails.

An answer is checked once its estimated error is within the tolerance.
"""

import os
import re
import shlex
import sys
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from pdsl.cli.options import Settings
from pdsl.cli.report import deliver
from pdsl.cli.request import Request
from pdsl.cli.terminal import INTERRUPTED, say
from pdsl.language.errors import ConvergenceError
from pdsl.language.inputs import files_of
from pdsl.problem import Problem
from pdsl.results.files import refuse_input

_UNCHECKED = re.compile(r"\.unchecked(-\d+)?\.nc$")  # a name that `_unchecked_path` made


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
            deliver(best, replace(request, output=exported or kept, plot=plot), as_json)
        if advice := _how_to_resume(kept):
            say(advice, sys.stderr)
        return INTERRUPTED
    except ConvergenceError as error:
        raise ConvergenceError(f"{error}\n{_how_to_resume(kept)}".rstrip(), error.solution) from None
    deliver(solution, request, as_json)
    if kept and request.output and kept.resolve() != request.output.resolve():
        kept.unlink(missing_ok=True)
    return 0


def _how_to_resume(kept: Path | None) -> str:
    return f"To go on from here, add --resume {shlex.quote(str(kept))}" if kept and kept.exists() else ""


def _unchecked_path(path: Path) -> Path:
    """A name for an unchecked result, which no file has yet."""
    suffixes = chain([""], (f"-{number}" for number in count(2)))
    names = (path.with_stem(f"{path.stem}.unchecked{suffix}") for suffix in suffixes)
    return next(name for name in names if not os.path.lexists(name))
