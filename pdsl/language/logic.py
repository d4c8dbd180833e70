"""Comparisons and their combinations, and the two forms that they are lowered to.

The two forms are nested `If`s and a single level. A level is a level-set function: a comparison holds where its
level is positive. `If(level, a, b)` is a where the expression `level` is positive, and b elsewhere.
"""

from __future__ import annotations

from dataclasses import dataclass

from sympy import Expr, S

from pdsl.language import limits
from pdsl.language.arithmetic import branch, maximum, minimum, size, within_limits
from pdsl.language.errors import ProblemError
from pdsl.language.symbols import Minimum

_MOST_SPELLED = 12  # comparisons in a level of `If`s, whose size is the square of their number


@dataclass(frozen=True)
class Truth:
    """`kind` is 'positive', of the one expression in `parts`, or 'not', 'all' or 'any', of further truths."""

    kind: str
    parts: tuple[Expr | Truth, ...]
    comparisons: int = 1

    @staticmethod
    def compare(left: Expr, operator: str, right: Expr) -> Truth:
        """Returns the truth of `left operator right`.

        A <= or a >= is the negation of the opposite strict comparison.
        """
        level = left - right if operator in (">", "<=") else right - left
        # Measuring the level raises ProblemError if it holds a number that is not finite.
        size(level)
        positive = Truth("positive", (level,))
        return Truth("not", (positive,)) if "=" in operator else positive

    @staticmethod
    def combine(kind: str, truths: list[Truth]) -> Truth:
        """Joins truths by 'not', 'all' or 'any'. Raises ProblemError if that makes too many comparisons."""
        comparisons = sum(truth.comparisons for truth in truths) + (kind == "not")
        if comparisons > limits.COMPARISONS:
            raise ProblemError(f"written out in full, this passes the limit of {limits.COMPARISONS} comparisons.")
        return Truth(kind, tuple(truths), comparisons)

    def choose(self, yes: Expr, no: Expr) -> Expr:
        """Nested `If`s, each of one comparison, so that every jump can be read off.

        If those would pass the limits, as for a hundred inclusions, it is one `If` of the whole level.
        """
        try:
            return self._nested(yes, no)
        except ProblemError:
            strictness = self._strictness()
            if self.comparisons <= _MOST_SPELLED or len(strictness) > 1:  # one level could not tell the edges apart
                raise
        return within_limits(branch(self.level(), yes, no) if True in strictness else branch(-self.level(), no, yes))

    def _nested(self, yes: Expr, no: Expr) -> Expr:
        """The nested `If`s of `choose`."""
        if self.kind == "positive":
            return within_limits(branch(self.parts[0], yes, no))
        if self.kind == "not":
            return self.parts[0]._nested(no, yes)
        result = yes if self.kind == "all" else no
        for part in reversed(self.parts):
            result = part._nested(result, no) if self.kind == "all" else part._nested(yes, result)
        return result

    def _strictness(self) -> set[bool]:
        """True if it holds a comparison that leaves out its edge, and False if it holds one that takes that in."""
        if self.kind == "positive":
            return {True}
        return {is_strict != (self.kind == "not") for part in self.parts for is_strict in part._strictness()}

    def indicator(self) -> Expr:
        """1 where this is true, and 0 elsewhere."""
        return self.choose(S.One, S.Zero)

    def level(self) -> Expr:
        """One function that is positive where this is true, and zero on the edge."""
        return self._level(is_long=self.comparisons > _MOST_SPELLED)

    def _level(self, is_long: bool) -> Expr:
        """The level, joined by `Minimum` if it is part of a long inequality, and otherwise by `If`."""
        if self.kind == "positive":
            return self.parts[0]
        levels = [part._level(is_long) for part in self.parts]
        if self.kind == "not":
            return -levels[0]
        if is_long:
            return within_limits(_least(levels) if self.kind == "all" else -_least([-level for level in levels]))
        return minimum(*levels) if self.kind == "all" else maximum(*levels)


def _least(levels: list[Expr]) -> Expr:
    """The least of the levels, as a balanced tree of `Minimum`."""
    middle = len(levels) // 2
    return Minimum(_least(levels[:middle]), _least(levels[middle:])) if middle else levels[0]
