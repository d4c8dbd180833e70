"""Where an expression crosses given values, and what sign it has, settled by enclosures and not by samples."""

from collections.abc import Mapping

import numpy as np
from sympy import Expr

from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import nonlocal_terms, symbol
from pdsl.numerics.bisection import Boxes, Flags, bisect, steepest_axes
from pdsl.numerics.intervals import Interval

MOST_CROSSINGS = 200_000
_PARTS = 8  # along one coordinate, more parts to a cut cost no more than two
_HALVINGS = 64  # take any bracket down to neighbouring floating-point numbers
_SIGN_BOXES = 4000  # a sign that these do not prove is left undecided


class TooManyCrossings(Exception):
    """There are more than MOST_CROSSINGS, or the expression stays too close to a value to tell."""


def crossings(statement: Statement, expression: Expr, name: str, pieces: Boxes, values: Floats | None) -> Floats:
    """Every place in the `pieces` of a coordinate where the expression passes one of the sorted `values`.

    None stands for all the whole numbers. Passing by a jump or a pole counts.
    """
    kernel = Kernel(statement, [expression], [symbol(name)])

    def passed(level: Floats) -> Floats:
        return np.floor(level) + 1 if values is None else np.searchsorted(values, level).astype(float)

    def examine(boxes: Boxes) -> Flags:
        (bounds,) = kernel.enclose(*boxes.variables())
        return (passed(bounds.lower) != passed(bounds.upper)) & ~bounds.monotone[0]

    leaves = bisect(pieces, examine, parts=_PARTS)
    # On each leaf the expression passes a value once or not at all, so its ends tell.
    brackets = Boxes.joined([leaves.settled, leaves.narrowest])
    left, right = brackets.lower[:, 0], brackets.upper[:, 0]
    with np.errstate(all="ignore"):
        first, last = (passed(kernel(end)[0] + np.zeros(len(end))) for end in (left, right))
        counts = np.nan_to_num(np.abs(last - first), posinf=np.inf)
        if len(leaves.abandoned) or counts.sum() > MOST_CROSSINGS:
            raise TooManyCrossings
        bracket = np.repeat(np.arange(len(counts)), counts.astype(int))
        rank = np.minimum(first, last)[bracket] + np.arange(len(bracket)) - (np.cumsum(counts) - counts)[bracket]
        left, right, starts_above = left[bracket], right[bracket], first[bracket] > rank
        for _ in range(_HALVINGS if len(bracket) else 0):
            middle = (left + right) / 2
            same = (passed(kernel(middle)[0]) > rank) == starts_above
            left, right = np.where(same, middle, left), np.where(same, right, middle)
    return np.sort((left + right) / 2)


def bounds_over(statement: Statement, expression: Expr, box: Mapping[Expr, tuple[float, float]]) -> Interval:
    """One enclosure over a box of symbols. Any other symbol or integral, parameters apart, may be anything."""
    inputs = [*box, *_others(statement, expression, box)]
    ends = [box.get(item, (-np.inf, np.inf)) for item in inputs]
    with np.errstate(all="ignore"):
        return Kernel(statement, [expression], inputs).enclose(*(Interval(*np.array(pair, float)) for pair in ends))[0]


def sign_over(
    statement: Statement, expression: Expr, box: Mapping[Expr, tuple[float, float]], strict: bool = True
) -> int | None:
    """1 or -1 if the expression provably has that sign all over a box of symbols, and 0 if it is provably zero there.

    None means that it changes sign, or vanishes somewhere, or that neither could be ruled out. Unless `strict`, it may
    touch zero and still have a sign. Any symbol or integral outside the box, parameters apart, may be anything.
    """
    box = {item: ends for item, ends in box.items() if expression.has(item)}
    whole = bounds_over(statement, expression, box)
    if whole.lower == whole.upper == 0:
        return 0
    others = _others(statement, expression, box)
    kernel = Kernel(statement, [expression], [*box, *others])
    signs: set[float] = set()

    def has_sign(bounds: Interval) -> Flags:
        positive = bounds.lower > 0 if strict else (bounds.lower >= 0) & (bounds.upper > 0)
        negative = bounds.upper < 0 if strict else (bounds.upper <= 0) & (bounds.lower < 0)
        signs.update(sign for sign, found in ((1, positive), (-1, negative)) if np.any(found))
        return np.asarray(positive | negative | (not strict and bounds.width == 0))

    def examine(boxes: Boxes) -> Flags:
        (bounds,) = kernel.enclose(*boxes.variables(), *[Interval(-np.inf, np.inf)] * len(others))
        undecided = np.broadcast_to(~has_sign(bounds) & (len(signs) < 2), len(boxes))[:, None]
        return undecided if bounds.slopes is None else undecided & steepest_axes(bounds, boxes, start.widths)

    if not has_sign(whole):
        start = Boxes.of(*np.reshape(list(box.values()), (-1, 2)).T)
        if not box or not np.isfinite(start.widths).all():
            return None
        leaves = bisect(start, examine, most=_SIGN_BOXES)
        if len(leaves.narrowest) or len(leaves.abandoned):
            return None
    return int(signs.pop()) if len(signs) == 1 else None


def coordinate_box(statement: Statement, fixed: Mapping[str, float] | None = None) -> dict[Expr, tuple[float, float]]:
    """The domain's box, or its face at the `fixed` coordinates."""
    ends = {**statement.domain, **{name: (value, value) for name, value in (fixed or {}).items()}}
    return {symbol(name): pair for name, pair in ends.items()}


def _others(statement: Statement, expression: Expr, box: Mapping[Expr, tuple[float, float]]) -> list[Expr]:
    known = {*box, *map(symbol, statement.parameters)}
    return [
        item for item in (*nonlocal_terms(expression), *sorted(expression.free_symbols, key=str)) if item not in known
    ]
