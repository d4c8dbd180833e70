"""The options that commands share."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pdsl.cli.terminal import as_failure, progress_line
from pdsl.language.errors import ProblemError
from pdsl.problem import Problem
from pdsl.results.solution import Solution

if TYPE_CHECKING:
    from pdsl.solvers.base import Solver


@dataclass(frozen=True)
class Settings:
    """The options of a solve."""

    tol: float
    seed: int
    max_seconds: float
    device: str
    memory_gb: float | None = None

    def solve(
        self, problem: Problem, method: str, resume: str | None = None, checkpoint: Path | None = None
    ) -> Solution:
        """Solves the problem with these options, under a line of progress. Lack of memory becomes a failed solve.

        `resume` is a saved solve to go on from, and `checkpoint` a file in which to keep the progress.
        """
        solver = self._with_memory(problem, method, resume)
        try:
            with progress_line() as progress:
                return problem.solve(
                    solver,
                    tol=self.tol,
                    seed=self.seed,
                    max_seconds=self.max_seconds,
                    device=self.device,
                    progress=progress,
                    resume=resume,
                    checkpoint=checkpoint,
                )
        except (MemoryError, RuntimeError) as error:  # so that it is reported like any other failed solve
            raise as_failure(error) or error from None

    def modes(self, problem: Problem, method: str, count: int, near: complex) -> list[Solution]:
        """Like `solve`, for so many modes of an eigenproblem."""
        solver = self._with_memory(problem, method, None)
        with progress_line() as progress:
            return problem.modes(count, near, solver, self.tol, self.seed, self.max_seconds, self.device, progress)

    def _with_memory(self, problem: Problem, method: str, resume: str | None) -> "str | Solver":
        """The solver that would be used, with the limit on memory. The method's name if there is no limit to set."""
        if self.memory_gb is None:
            return method
        from pdsl.solvers.methods import choose
        from pdsl.solvers.resuming import resumed

        statement = problem.statement
        solver = (
            resumed(statement, method, resume)[0] if resume and not statement.unknowns else choose(statement, method)
        )
        solver = getattr(solver, "chosen", solver)  # that of a problem which is reformulated
        return replace(solver, memory_gb=self.memory_gb) if hasattr(solver, "memory_gb") else method  # type: ignore[type-var]


def load_problem(file: str, changes: Iterable[str]) -> Problem:
    """The problem in a file, with the changes of `--set`."""
    parameters = assignments("--set", changes)
    problem = Problem.load(file)
    return problem.replace(**parameters) if parameters else problem


def assignments(option: str, texts: Iterable[str]) -> dict[str, str]:
    """The names and values in texts such as `a=1,b=max(2, 3)`. `option` is named in the messages."""
    found: dict[str, str] = {}
    for text in texts:
        for item in _items(text):
            name, _, value = (part.strip() for part in item.partition("="))
            if not name or not value:
                raise ProblemError(f"{option} takes name=value pairs, separated by commas, not '{text}'.")
            if name in found:
                raise ProblemError(f"{option} gives '{name}' twice.")
            found[name] = value
    return found


def _items(text: str) -> Iterator[str]:
    """The parts between those commas that are in no brackets."""
    depth = start = 0
    for index, letter in enumerate(text):
        depth += (letter == "(") - (letter == ")")
        if letter == "," and not depth:
            yield text[start:index]
            start = index + 1
    yield text[start:]
