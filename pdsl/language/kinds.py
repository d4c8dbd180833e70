"""The special kinds of problem, which a method takes only if it has declared them.

`Statement.kinds` lists those that a problem holds. Whatever works from a statement passes the kinds that it knows to
`undeclared` or `refuse_undeclared`, so that a kind which is added later is refused, and never ignored.
"""

from collections.abc import Collection, Iterable
from enum import Enum

from pdsl.language.errors import ProblemError


class ProblemKind(Enum):
    """Each value completes the sentence 'the problem has ...'."""

    EIGENVALUE = "an eigenvalue"
    EVENTS = "events"
    DELAY = "a delay"
    MOVING_BOUND = "a bound that moves"
    POINT_SOURCE = "a point source"  # impulses along two or more coordinates of space in one term


def undeclared(held: Iterable[ProblemKind], declared: Collection[ProblemKind]) -> str | None:
    """A clause that names the kinds which are held but not declared, or None if there are none."""
    others = [kind.value for kind in held if kind not in declared]
    return f"it has {' and '.join(others)}" if others else None


def refuse_undeclared(held: Iterable[ProblemKind], declared: Collection[ProblemKind], taker: str) -> None:
    """Raises ProblemError if a kind is held but not declared. `taker` names the feature, such as 'solve_batch'."""
    if why := undeclared(held, declared):
        raise ProblemError(f"{taker} cannot take this problem: {why}. Use solve, with a value for every constant.")
