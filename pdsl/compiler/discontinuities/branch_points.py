"""Where a root, a logarithm or an inverse function in the data is singular, so that a grid must be graded there.

The zeros of their arguments are boxed in by interval bisection, so one that only touches zero is found too.

Data are the parts of a problem that hold no unknown field. A break is a value of one coordinate at which the data jump
or kink. A relation is an equation or a condition. Its place is where it holds: at its `fixed` coordinates, over its
`free` ones. A term's `use` is 1 where the enclosing `If`s select it, and 0 elsewhere.
"""

from collections.abc import Iterator, Mapping
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.compiler.enclosure.subterms import Subterm, signed, subterms
from pdsl.compiler.enclosure.zeros import bounds_over
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import NEARNESS, Relation, Statement
from pdsl.language.symbols import nonlocal_terms, symbol, symbols_in
from pdsl.numerics.bisection import Boxes, Flags, bisect, steepest_axes
from pdsl.numerics.intervals import Interval
from pdsl.numerics.polynomials import Floats

_BRANCHING = 64  # parts into which a box is cut at once, since a generation costs the same for few boxes as for many
_MOST_BOXES = 20_000  # enough for dozens of isolated zeros. A curve of zeros is left boxed in coarsely.
_BLUR = 1e-6  # of the interval: rounding spreads a double zero, as of 1 - cos(x), over much less than this


@lru_cache(maxsize=8)
def singular_places(statement: Statement) -> dict[str, set[float]]:
    """For each coordinate, the places where the data have a branch point. A curve of them gives its two extremes."""
    places: dict[str, set[float]] = {name: set() for name in statement.domain}
    for relation in statement.relations:
        for argument, use in dict.fromkeys(branching_arguments(statement, relation)):
            for name, lower, upper in extents_of_zeros(statement, argument, use, relation.fixed):
                places[name].update(_places_within(statement, name, lower, upper))
    return places


def branching_arguments(statement: Statement, relation: Relation) -> Iterator[tuple[Expr, Expr]]:
    """Each function of the coordinates whose zeros are branch points, and one that is positive where it is in use."""
    free = [symbol(name) for name in relation.free]

    def is_data(part: Expr) -> bool:
        is_known = all(atom.name in statement.domain or atom.name in statement.parameters for atom in symbols_in(part))
        return is_known and not nonlocal_terms(part)

    for found in _subterms_under_integrals_too(relation.residual):
        if is_data(found.term) and (argument := _branching_argument(statement, found.term)) is not None:
            use = found.use if is_data(found.use) else sympy.S.One
            factors = map(signed, sympy.Mul.make_args(signed(argument)))
            yield from ((factor, use) for factor in factors if factor.has(*free))


def _subterms_under_integrals_too(expression: Expr) -> Iterator[Subterm]:
    """Every operation of the expression, with those inside its integrals and convolutions."""
    yield from subterms(expression)
    for term in nonlocal_terms(expression):
        for part in term.args:
            yield from _subterms_under_integrals_too(part)


def _branching_argument(statement: Statement, node: Expr) -> Expr | None:
    """What vanishes at the branch points of one operation. None if it has none."""
    if node.is_Pow and not node.exp.is_Integer:
        exponent = bounds_over(statement, node.exp, {})
        is_whole = exponent.lower == exponent.upper and exponent.lower % 1 == 0
        return None if is_whole else node.base
    if node.func == sympy.log:
        return node.args[0]
    if node.func in (sympy.asin, sympy.acos, sympy.atanh, sympy.acosh):
        return 1 - node.args[0] ** 2
    return None


def extents_of_zeros(
    statement: Statement, argument: Expr, use: Expr, fixed: Mapping[str, float]
) -> Iterator[tuple[str, float, float]]:
    """Intervals of the argument's coordinates that together hold all its zeros, each with its coordinate's name."""
    place = {symbol(name): sympy.Float(value) for name, value in fixed.items()}
    argument, use = argument.xreplace(place), use.xreplace(place)
    names = [name for name in statement.domain if argument.has(symbol(name))]
    others = [name for name in statement.domain if name not in names]
    if not names:
        return
    kernel = Kernel(statement, [argument, use], [*map(symbol, names + others)])
    anywhere = [Interval(*np.array(statement.domain[name])) for name in others]
    lower, upper = np.transpose([statement.domain[name] for name in names])
    margin = NEARNESS * (upper - lower)  # so that a zero on a face is not lost to rounding, as that of sin(pi*x) is
    whole = Boxes.of(lower - margin, upper + margin)

    def examine(boxes: Boxes) -> Flags:
        """As (boxes, axes): where to cut the boxes in which the argument is in use and may vanish."""
        values, used = kernel.enclose(*boxes.variables(), *anywhere)
        is_constant = values.width == 0  # a root of max(0, x) is singular only where x turns positive
        is_open = values.contains(0.0) & ~is_constant & (used.upper > 0)
        return is_open[:, None] & steepest_axes(values, boxes, whole.widths)

    parts = max(2, int(_BRANCHING ** (1 / len(names))))
    leaves = bisect(whole, examine, parts=parts, most=_MOST_BOXES)
    found = Boxes.joined([leaves.narrowest, leaves.abandoned])
    for axis, name in enumerate(names):
        gap = _BLUR * statement.length(name)
        yield from ((name, *ends) for ends in _clusters(found.lower[:, axis], found.upper[:, axis], gap))


def _clusters(lower: Floats, upper: Floats, gap: float) -> list[tuple[float, float]]:
    """The two ends of each run of intervals that are less than `gap` apart."""
    lower, upper = np.sort(lower), np.sort(upper)
    is_apart = lower[1:] > upper[:-1] + gap
    starts = np.concatenate([lower[:1], lower[1:][is_apart]])
    stops = np.concatenate([upper[:-1][is_apart], upper[-1:]])
    return list(zip(starts.tolist(), stops.tolist()))


def _places_within(statement: Statement, name: str, lower: float, upper: float) -> list[float]:
    """The places to grade toward, for an interval of a coordinate that holds zeros.

    They are the domain's ends and the breaks within it, since cells end there. Failing those, they are its middle if it
    is as good as a point, and otherwise its two ends.
    """
    first, last = statement.domain[name]
    edges = np.array([first, *breaks(statement)[name], last])
    blur = _BLUR * statement.length(name)
    within = edges[(lower - blur <= edges) & (edges <= upper + blur)].tolist()
    if within:
        return within
    return [(lower + upper) / 2] if upper - lower < blur else [lower, upper]
