"""Looks at expressions before there is a solution to put in them. Samples give sizes, and enclosures decide."""

from collections.abc import Mapping, Sequence

import numpy as np
from sympy import Expr

from pdsl.compiler.enclosure.zeros import bounds_over, coordinate_box
from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.statement import NEARNESS, Statement
from pdsl.language.symbols import jet_variables, nonlocal_terms, symbol
from pdsl.numerics.bisection import Boxes, Flags, bisect

PROBES = 257
_MOST_BOXES = 20_000  # follow a curve on a face down to a thousandth of its size, and a point down to NEARNESS


def scattered(statement: Statement, count: int = PROBES) -> dict[str, Floats]:
    """Points of the box, the same each time, that cover each coordinate evenly."""
    random = np.random.default_rng(0)
    strata = (np.arange(count) + 0.5) / count
    return {
        name: lower + (upper - lower) * random.permutation(strata) for name, (lower, upper) in statement.domain.items()
    }


def probe(
    statement: Statement, expressions: Sequence[Expr], fixed: Mapping[str, float | Floats], count: int = PROBES
) -> Floats:
    """Values as (expressions, points) at scattered points of a face, with jet variables and integrals near one."""
    terms = [term for expression in expressions for term in nonlocal_terms(expression)]
    unknown = list(dict.fromkeys([*terms, *(jet.symbol for part in expressions for jet in jet_variables(part))]))
    points = scattered(statement, count) | {name: np.full(count, value) for name, value in fixed.items()}
    kernel = Kernel(statement, expressions, [*map(symbol, points), *unknown])
    with np.errstate(all="ignore"):
        values = kernel(*points.values(), *(np.float64(1 + 0.1 * i**0.5) for i in range(len(unknown))))
    return np.array([np.broadcast_to(value, count) for value in values])


def positive_somewhere(statement: Statement, expression: Expr, fixed: Mapping[str, float]) -> bool:
    """Whether data of the coordinates are positive on a part of a face, however small, and not merely on an edge.

    False also where bisection finds no such part before its limit, which takes a sliver along a curved edge.
    """
    face = {item: ends for item, ends in coordinate_box(statement, fixed).items() if expression.has(item)}
    whole = bounds_over(statement, expression, face)
    if whole.lower > 0 or whole.upper <= 0 or not face or jet_variables(expression) or nonlocal_terms(expression):
        return bool(whole.lower > 0)
    kernel, found = Kernel(statement, [expression], list(face)), False

    def examine(boxes: Boxes) -> Flags:
        nonlocal found
        (bounds,) = kernel.enclose(*boxes.variables())
        found |= bool(np.any(bounds.lower > 0))
        return np.broadcast_to((bounds.upper > 0) & (not found), len(boxes))

    start = Boxes.of(*np.transpose(list(face.values())))
    smallest = np.maximum(NEARNESS * start.widths[0], 64 * np.spacing(np.abs(start.lower[0]) + start.widths[0]))
    bisect(start, examine, smallest=smallest, parts=16 if np.count_nonzero(start.widths) == 1 else 2, most=_MOST_BOXES)
    return found
