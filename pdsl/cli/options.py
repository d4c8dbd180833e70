"""The options that commands share."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

from pdsl.cli.terminal import progress_line
from pdsl.language.errors import ProblemError
from pdsl.problem import Problem
from pdsl.results.solution import Solution


@dataclass(frozen=True)
class Settings:
    tol: float
    seed: int
    max_seconds: float
    device: str

    def solve(
        self, problem: Problem, method: str, resume: str | None = None, checkpoint: Path | None = None
    ) -> Solution:
        with progress_line() as progress:
            return problem.solve(method, **asdict(self), progress=progress, resume=resume, checkpoint=checkpoint)


def load_problem(file: str, changes: Iterable[str]) -> Problem:
    parameters = assignments("--set", changes)
    problem = Problem.load(file)
    return problem.replace(**parameters) if parameters else problem


def assignments(option: str, texts: Iterable[str]) -> dict[str, str]:
    """Reads `a=1,b=max(2, 3)`."""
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
    depth = start = 0
    for index, letter in enumerate(text):
        depth += (letter == "(") - (letter == ")")
        if letter == "," and not depth:
            yield text[start:index]
            start = index + 1
    yield text[start:]
