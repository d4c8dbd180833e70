"""What reaches the terminal: text that is never markup, JSON, progress, and the exit status."""

from __future__ import annotations

import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from pdsl.language.errors import ConvergenceError, PdslError

if TYPE_CHECKING:
    from pdsl.solvers.base import Progress

INTERRUPTED = 130  # what shells report after Ctrl-C

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # with these, a file's text could drive the terminal


def exit_status(error: PdslError) -> int:
    return 1 if isinstance(error, ConvergenceError) else 2


def say(text: str, stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    if not "±".encode(encoding, "ignore"):
        text = text.replace("±", "+/-")
    print(_CONTROLS.sub("", text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say_json(document: Mapping[str, Any]) -> None:
    """Strict JSON, in which a number that is not finite is null."""

    def strict(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: strict(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [strict(value) for value in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    say(json.dumps(strict(document), indent=2))


def columns(rows: Iterable[tuple[str, str]], indent: str = "") -> str:
    """Labels and texts, aligned."""
    rows = list(rows)
    width = max((len(label) for label, _ in rows), default=0) + 2
    return "\n".join((indent + label.ljust(width) + text).rstrip() for label, text in rows)


@contextmanager
def progress_line() -> Iterator[Callable[[Progress], None] | None]:
    """A callback that keeps one line of standard error up to date, or None if that is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress as rich_progress
    from rich.console import Console

    parts = (
        rich_progress.SpinnerColumn(),
        rich_progress.TimeElapsedColumn(),
        rich_progress.TextColumn("{task.description}", markup=False),
    )
    with rich_progress.Progress(*parts, console=Console(stderr=True), transient=True, refresh_per_second=5) as line:
        task = line.add_task("starting", total=None)

        def show(progress: Progress) -> None:
            best = "" if progress.error is None else f", best error {progress.error:.1e}"
            line.update(task, description=f"{progress.method}: {progress.activity}{best}")

        yield show
