"""The errors that users see, and the places in their input that those cite."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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
        """Adds the file, the line and an excerpt to the message. `reason` keeps the message without them."""
        self.reason = message
        self.origin = origin
        if origin is not None:
            place = ", ".join(filter(None, [origin.file, f"line {origin.line}" if origin.line else None]))
            message = f"{place}: {message}" if place else message
            message += _excerpt(origin.text, span) if origin.text else ""
        super().__init__(message)


class ConvergenceError(PdslError):
    """The solve failed or blew up. `solution` is the best attempt, if there was one."""

    def __init__(self, message: str, solution: Any = None) -> None:
        super().__init__(message)
        self.solution = solution


class TimeLimitError(ConvergenceError):
    """The solve needs more than `max_seconds`."""


class IdentifiabilityError(PdslError):
    """The data cannot determine the unknowns."""


def _excerpt(text: str, span: tuple[int, int] | None, width: int = 200) -> str:
    """The text, indented and cut to `width`, with carets under the span."""
    start = max(0, span[0] - width // 2) if span and span[0] >= width else 0
    shown = text[start : start + width] + ("..." if len(text) > start + width else "")
    if span is None:
        return f"\n    {shown}"
    return f"\n    {shown}\n    " + " " * (span[0] - start) + "^" * max(1, min(span[1], start + width) - span[0])


@contextmanager
def blaming(origin: Origin, span: tuple[int, int] | None = None) -> Iterator[None]:
    """Gives this place to any ProblemError that has none yet."""
    try:
        yield
    except ProblemError as error:
        if error.origin is not None:
            raise
        raise ProblemError(error.reason, origin, span) from None


def outside(name: str, value: float, lower: float, upper: float) -> str:
    """The message for a value beyond a coordinate's interval."""
    return f"{name} = {value:.12g} is outside the domain, where {name} runs from {lower:.12g} to {upper:.12g}."


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence, after a space, that offers the nearest choice; nothing if none is near."""
    choices = sorted(choices)
    near = [choice for choice in choices if choice.lower() == word.lower()]
    near = near or difflib.get_close_matches(word[:100], choices, n=1)
    return f" Did you mean '{near[0]}'?" if near else ""
