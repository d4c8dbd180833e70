"""An unfinished solve in a file: its best attempt, if it has made one, and its work in hand.

The work is the solver's own saved state, from which a resumed solve goes on.
"""

import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pdsl.language.errors import ProblemError
from pdsl.results import storage
from pdsl.results.files import FilePath, checked_output
from pdsl.results.solution import Solution
from pdsl.results.work import Work

INTERVAL = 10.0  # seconds between two writes
_PATIENCE = 10  # times as long as a write took, to wait at least


@dataclass(frozen=True)
class Checkpoint:
    """The problem's source, the solver's work, and the best solution so far."""

    problem: Mapping[str, Any]
    work: Work
    best: Solution | None = None

    @classmethod
    def of(cls, saved: Solution | FilePath) -> "Checkpoint":
        """The checkpoint in a solution, or in a saved file of either kind."""
        if isinstance(saved, Solution):
            return cls(saved.statement.source, saved.work, saved)
        if not isinstance(saved, str | os.PathLike):
            raise ProblemError(f"resume takes a solution or the path of a saved one, not a {type(saved).__name__}.")
        problem, work, best = storage.read_solve(saved)
        return cls(problem, work, Solution.of(best) if best else None)

    def save(self, target: Path) -> None:
        """Writes the best solution with the work, or the work alone if there is none yet."""
        if self.best:
            replace(self.best, work=self.work).save(target)
        else:
            storage.write_unfinished(target, self.problem, self.work)


class CheckpointWriter:
    """Writes what `current` gives to a file, now and then and when the solve stops short. Without a path it is idle."""

    def __init__(self, path: FilePath | None, current: Callable[[], Checkpoint | None]) -> None:
        """`current` returns the solve's checkpoint as it stands, or None if there is nothing to keep yet."""
        self._target = None if path is None else checked_output(path, (".nc",))
        self._current = current
        self._due = time.monotonic() + INTERVAL

    def tick(self) -> None:
        """Writes, if it is time to."""
        if self._target and (began := time.monotonic()) >= self._due:
            self._write(self._current)
            self._due = time.monotonic() + max(INTERVAL, _PATIENCE * (time.monotonic() - began))

    @contextmanager
    def guarding(self, *stops: type[Exception]) -> Iterator[None]:
        """Writes if the block ends in Ctrl-C, or in one of `stops`: the failures after which it is worth going on."""
        stopping: tuple[type[BaseException], ...] = (KeyboardInterrupt, *stops)
        try:
            yield
        except stopping:
            self._write(self._current)
            raise

    def finish(self, solution: Solution) -> Solution:
        """Returns the solution, after writing it over any checkpoint file, so that no stale work is left."""
        if self._target and self._target.exists():
            self._write(lambda: Checkpoint.of(solution))
        return solution

    def _write(self, current: Callable[[], Checkpoint | None]) -> None:
        """Saves what `current` returns, if there is a path and a checkpoint. A failure to write is only a warning."""
        try:
            if self._target and (checkpoint := current()):
                checkpoint.save(self._target)
        except ProblemError as error:  # a full disk must not cost the solve too
            warnings.warn(f"The work so far was not kept. {error}", stacklevel=2)
