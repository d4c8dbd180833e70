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
        """Nested `If`s, each of one comparison, so that every jump can be read off."""
        if self.kind == "positive":
            return within_limits(branch(self.parts[0], yes, no))
        if self.kind == "not":
            return self.parts[0].choose(no, yes)
        result = yes if self.kind == "all" else no
        for part in reversed(self.parts):
            result = part.choose(result, no) if self.kind == "all" else part.choose(yes, result)
        return result

    def indicator(self) -> Expr:
        """1 where this is true, and 0 elsewhere."""
        return self.choose(S.One, S.Zero)

    def level(self) -> Expr:
        """One function that is positive where this is true, and zero on the edge."""
        if self.kind == "positive":
            return self.parts[0]
        levels = [part.level() for part in self.parts]
        if self.kind == "not":
            return -levels[0]
        return minimum(*levels) if self.kind == "all" else maximum(*levels)
