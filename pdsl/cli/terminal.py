"""What reaches the terminal: text that is never markup, JSON, progress, and the exit status."""

from __future__ import annotations

import errno
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import TYPE_CHECKING, Any, TextIO

from pdsl.language.errors import ConvergenceError, PdslError

if TYPE_CHECKING:
    from pdsl.solvers.base import Progress

INTERRUPTED = 130  # what shells report after Ctrl-C
_PIPE_CLOSED = 141  # and after the reader of a pipe has left

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # with these, a file's text could drive the terminal


def exit_status(error: PdslError) -> int:
    """1 if the solve failed, and 2 if its input is at fault."""
    return 1 if isinstance(error, ConvergenceError) else 2


def as_failure(error: Exception) -> PdslError | None:
    """The error as one to tell the user, or None if it is a fault of pdsl's."""
    from pdsl.numerics.memory import is_out_of_memory

    if isinstance(error, PdslError):
        return error
    if not is_out_of_memory(error):
        return None
    detail = "".join(f" ({line[:200].rstrip('.')})" for line in str(error).splitlines()[:1])
    return ConvergenceError(f"pdsl ran out of memory{detail}. Free some, or make the problem smaller.")


class _GuardedStream:
    """A stream that notes its first failure and drops what follows, so that a command still writes its files."""

    def __init__(self, stream: TextIO | None, spare: TextIO) -> None:
        """`stream` is None if it was closed before Python started. Then `spare`, the null device, stands in for it."""
        self._stream = stream or spare
        self._was_closed = stream is None
        self.failure: OSError | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        """Writes the text, and claims success even if that fails."""
        with self._noting():
            self._stream.write(text)
            if self._was_closed and text:
                raise OSError(errno.EBADF, "it is closed")
        return len(text)

    def flush(self) -> None:
        with self._noting():
            self._stream.flush()

    @contextmanager
    def _noting(self) -> Iterator[None]:
        """Records an OSError in place of raising it, and points the stream at the null device."""
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error
            with suppress(OSError), open(os.devnull, "w") as null:  # or Python tries its buffer again as it exits
                os.dup2(null.fileno(), self._stream.fileno())


@contextmanager
def guarded_streams() -> Iterator[None]:
    """Turns a full or closed standard output into one line and an exit status, once the command has ended."""
    with open(os.devnull, "w") as spare:
        output = _GuardedStream(sys.stdout, spare)
        errors = _GuardedStream(sys.stderr, spare)
        with redirect_stdout(output), redirect_stderr(errors):
            try:
                yield
            except SystemExit as stop:
                output.flush()
                if output.failure is None:
                    raise
                say(f"Cannot write to standard output: {output.failure.strerror or output.failure}.", sys.stderr)
                sys.exit(stop.code or (_PIPE_CLOSED if isinstance(output.failure, BrokenPipeError) else 2))


def say(text: str, stream: TextIO | None = None) -> None:
    """Prints a line without control characters, in whatever the stream can encode."""
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    if not "±".encode(encoding, "ignore"):
        text = text.replace("±", "+/-")
    print(_CONTROLS.sub("", text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say_json(document: Mapping[str, Any]) -> None:
    """Strict JSON, in which a number that is not finite is null, and a complex one has the keys re and im."""

    def strict(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: strict(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [strict(value) for value in item]
        if isinstance(item, complex):
            return strict({"re": item.real, "im": item.imag})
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
