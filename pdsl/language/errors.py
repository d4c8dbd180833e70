"""The errors that users see, and the places in their input that those cite."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Origin:
    """Where a piece of the statement was written. `line` is None for input from Python."""

    text: str
    file: str | None = None
    line: int | None = None

    def cite(self) -> str:
        """Names the place inside a sentence."""
        return f"line {self.line} ({self.text})" if self.line else f"'{self.text}'"


class PdslError(Exception):
    """The base of every error that pdsl raises on purpose."""


class ProblemError(PdslError):
    """The statement, or a request made of it, is at fault. `span` is the part of the origin's text to underline."""

    def __init__(self, message: str, origin: Origin | None = None, span: tuple[int, int] | None = None) -> None:
        if origin is not None:
            place = ", ".join(filter(None, [origin.file, origin.line and f"line {origin.line}"]))
            message = f"{place}: {message}" if place else message
            message += f"\n    {origin.text}" if origin.text else ""
            if span is not None:
                message += "\n    " + " " * span[0] + "^" * max(1, span[1] - span[0])
        super().__init__(message)


class ConvergenceError(PdslError):
    """The solve failed or blew up. `solution` is the best attempt, if there was one."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution


class IdentifiabilityError(PdslError):
    """The data cannot determine the unknowns."""
