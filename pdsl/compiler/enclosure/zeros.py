"""Where an expression crosses given values, what sign it has and how large it gets, by interval branch and bound.

See Moore, Kearfott and Cloud, Introduction to Interval Analysis (SIAM, 2009).

An enclosure is a bound by interval arithmetic that holds all over a box. It is `monotone` where the expression provably
rises or falls throughout. `bisect` cuts boxes along the axes that `examine` flags. It returns those that are `settled`,
the `narrowest`, which are too small to cut, and those `abandoned` at its limit.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from sympy import Expr

from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import nonlocal_terms, symbol
from pdsl.numerics.bisection import Boxes, Extremes, Flags, bisect, extremes, steepest_axes
from pdsl.numerics.groups import enumerated
from pdsl.numerics.intervals import Interval
from pdsl.numerics.polynomials import Floats
from pdsl.numerics.roots import bracketed_roots

Box = Mapping[Expr, tuple[float, float]]  # the interval of each of some symbols

MOST_CROSSINGS = 200_000  # each becomes the edge of a cell or the end of a step, and more would take minutes
_PARTS = 8  # along one coordinate, more parts to a cut cost no more than two
_MOST_BOXES = 4000  # a few milliseconds. What these do not settle is left undecided, or bounded loosely.
_TIGHTNESS = 0.005  # the share by which a bound on a magnitude may exceed a value that was met


class TooManyCrossings(Exception):
    """There are more than MOST_CROSSINGS, or the expression stays too close to a value to tell."""


def crossings(statement: Statement, expression: Expr, name: str, pieces: Boxes, values: Floats | None) -> Floats:
    """Every place in the `pieces` of a coordinate where the expression passes one of the sorted `values`.

    None stands for all the whole numbers. Passing by a jump or a pole counts.
    """
    kernel = Kernel(statement, [expression], [symbol(name)])

    def values_below(level: Floats) -> Floats:
        """How many of the `values` lie below each number, up to a constant. It changes exactly at a crossing."""
        return np.floor(level) + 1 if values is None else np.searchsorted(values, level).astype(float)

    def values_below_at(places: Floats) -> Floats:
        return values_below(kernel(places)[0] + np.zeros(len(places)))

    def examine(boxes: Boxes) -> Flags:
        (bounds,) = kernel.enclose(*boxes.variables())
        return (values_below(bounds.lower) != values_below(bounds.upper)) & ~bounds.monotone[0]

    leaves = bisect(pieces, examine, parts=_PARTS)
    # On each leaf the expression passes a value once or not at all, so its ends tell.
    brackets = Boxes.joined([leaves.settled, leaves.narrowest])
    left, right = brackets.lower[:, 0], brackets.upper[:, 0]
    with np.errstate(all="ignore"):
        first, last = values_below_at(left), values_below_at(right)
        counts = np.nan_to_num(np.abs(last - first), posinf=np.inf)
        if len(leaves.abandoned) or counts.sum() > MOST_CROSSINGS:
            raise TooManyCrossings
        # Each crossing has the number of its bracket, and the rank of its value among the `values`.
        bracket, within_bracket = enumerated(counts.astype(np.intp))
        rank = np.minimum(first, last)[bracket] + within_bracket
        starts_above = first[bracket] > rank

        def is_before(places: Floats) -> Flags:
            return (values_below_at(places) > rank) == starts_above

        return np.sort(bracketed_roots(is_before, left[bracket], right[bracket], rounded=True))


def bounds_over(statement: Statement, expression: Expr, box: Box) -> Interval:
    """One enclosure over a box of symbols. Any other symbol or integral, parameters apart, may be anything."""
    inputs = [*box, *_others(statement, expression, box)]
    ends = [box.get(item, (-np.inf, np.inf)) for item in inputs]
    with np.errstate(all="ignore"):
        return Kernel(statement, [expression], inputs).enclose(*(Interval(*np.array(pair, float)) for pair in ends))[0]


def sign_over(statement: Statement, expression: Expr, box: Box, strict: bool = True) -> int | None:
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
        """Flags the enclosures that show one sign, and adds the signs that they show to `signs`."""
        positive = bounds.lower > 0 if strict else (bounds.lower >= 0) & (bounds.upper > 0)
        negative = bounds.upper < 0 if strict else (bounds.upper <= 0) & (bounds.lower < 0)
        signs.update(sign for sign, found in ((1, positive), (-1, negative)) if np.any(found))
        return np.asarray(positive | negative | (not strict and bounds.width == 0))

    def examine(boxes: Boxes) -> Flags:
        (bounds,) = kernel.enclose(*boxes.variables(), *[Interval(-np.inf, np.inf)] * len(others))
        undecided = np.broadcast_to(~has_sign(bounds) & (len(signs) < 2), len(boxes))[:, None]
        return undecided if bounds.slopes is None else undecided & steepest_axes(bounds, boxes, start.widths)

    if not has_sign(whole):
        start = boxes_of(box)
        if not box or not np.isfinite(start.widths).all():
            return None
        leaves = bisect(start, examine, most=_MOST_BOXES)
        if len(leaves.narrowest) or len(leaves.abandoned):
            return None
    return int(signs.pop()) if len(signs) == 1 else None


def largest_magnitude(statement: Statement, expression: Expr, box: Box) -> float:
    """A close bound on the absolute value of a function of the box's symbols, as by the Moore-Skelboe algorithm.

    If it has none, as beside a pole, this is the largest finite value that was met.
    """
    box = {item: ends for item, ends in box.items() if expression.has(item)}
    if not box:
        return float(bounds_over(statement, expression, box).magnitude)
    kernel = Kernel(statement, [expression], list(box))
    whole = boxes_of(box)
    met = 0.0

    def examine(boxes: Boxes) -> Flags:
        """As (boxes, axes): where to cut the boxes whose bound is well above the largest value `met` so far."""
        nonlocal met
        (bounds,) = kernel.enclose(*boxes.variables())
        met = max(met, np.nan_to_num(np.abs(bounds.centre), posinf=0.0).max())
        may_exceed = bounds.magnitude > (1 + _TIGHTNESS) * met
        return may_exceed[:, None] & steepest_axes(bounds, boxes, whole.widths)

    leaves = bisect(whole, examine, most=_MOST_BOXES)
    cover = Boxes.joined([leaves.settled, leaves.narrowest, leaves.abandoned])
    with np.errstate(all="ignore"):
        bound = float(np.max(kernel.enclose(*cover.variables())[0].magnitude))
    return bound if np.isfinite(bound) else float(met)


def value_range(
    statement: Statement, expression: Expr, box: Box, within: Sequence[Expr] = (), met: ArrayLike = ()
) -> Extremes:
    """The extremes of a function of the box's symbols, where all the levels `within` are positive.

    `met` are values that it is known to take there.
    """
    kernel = Kernel(statement, [expression, *within], list(box))

    def survey(boxes: Boxes) -> tuple[Interval, Floats]:
        """The enclosures, and values at the middles and two corners. Those that lie outside are NaN."""
        bounds, *levels = kernel.enclose(*boxes.variables())
        values, *heights = kernel(*np.concatenate([boxes.lower, boxes.middles, boxes.upper]).T)
        for level, height in zip(levels, heights):
            lower, upper = (np.where(level.upper > 0, end, np.nan) for end in (bounds.lower, bounds.upper))
            bounds = Interval(lower, upper)
            values = np.where(height > 0, values, np.nan)
        return bounds, values

    return extremes(boxes_of(box), survey, met)


def coordinate_box(statement: Statement, fixed: Mapping[str, float] | None = None) -> dict[Expr, tuple[float, float]]:
    """The domain's box, or its face at the `fixed` coordinates."""
    ends = {**statement.domain, **{name: (value, value) for name, value in (fixed or {}).items()}}
    return {symbol(name): pair for name, pair in ends.items()}


def boxes_of(box: Box) -> Boxes:
    """The same one box, as a bisection starts from it."""
    lower, upper = np.reshape(list(box.values()), (-1, 2)).T
    return Boxes.of(lower, upper)


def _others(statement: Statement, expression: Expr, box: Box) -> list[Expr]:
    """The integrals and symbols of the expression that are neither parameters nor in the box."""
    known = {*box, *map(symbol, statement.parameters)}
    inputs = [*nonlocal_terms(expression), *sorted(expression.free_symbols, key=str)]
    return [item for item in inputs if item not in known]
