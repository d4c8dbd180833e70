"""Whether two expressions are the same function: proved by algebra, or failing that by interval enclosures.

An enclosure is a bound by interval arithmetic that holds all over a box. A `Box` gives the interval of each of some
symbols. `If(level, a, b)` is a where its level is positive, and b elsewhere.
"""

import math

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.enclosure.zeros import Box, boxes_of
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, nonlocal_terms
from pdsl.numerics.bisection import Boxes, Flags, bisect, steepest_axes

_ROUNDING = 1e-12  # by which two coefficients that were worked out in different ways may differ
_MOST_SWITCHES = 8  # to be taken branch by branch, which doubles the work for each
# Of the expressions' size. The mean-value form overestimates by the square of a box's width, so a thousand boxes along
# a coordinate prove this much.
_AGREEMENT = 1e-6
_MOST_BOXES = 100_000  # a tenth of a second


def are_identical(statement: Statement, first: Expr, second: Expr, box: Box) -> bool:
    """True only if they provably agree all over a box of symbols, but for the very places where an `If` switches.

    Any other symbol or integral, parameters apart, may be anything.
    """
    replaced = {term: sympy.Dummy(real=True) for term in (*nonlocal_terms(first), *nonlocal_terms(second))}
    first, second = (part.xreplace(replaced).xreplace(statement.parameter_values) for part in (first, second))
    return _agree_on_each_branch(first, second, _MOST_SWITCHES) or _agree_by_enclosures(statement, first, second, box)


def _agree_on_each_branch(first: Expr, second: Expr, switches_left: int) -> bool:
    """Whether they expand to the same terms, whichever sign each level has."""
    if _have_the_same_terms(first, second):
        return True
    choices = first.atoms(If) | second.atoms(If)
    if not choices or not switches_left:
        return False
    level = min((choice.args[0] for choice in choices if not choice.args[0].has(If)), key=sympy.default_sort_key)
    return all(
        _agree_on_each_branch(_on_side(first, level, sign), _on_side(second, level, sign), switches_left - 1)
        for sign in (1, -1)
    )


def _on_side(expression: Expr, level: Expr, sign: int) -> Expr:
    """The expression where the level has that sign."""

    def chosen(own: Expr, above: Expr, below: Expr) -> Expr:
        if own not in (level, -level):
            return If(own, above, below)
        return above if own == sign * level else below

    return expression.replace(If, chosen)


def _have_the_same_terms(first: Expr, second: Expr) -> bool:
    """Whether both expand to the same terms, with coefficients that are equal up to rounding."""
    ours, theirs = (sympy.expand(part).evalf().as_coefficients_dict() for part in (first, second))
    return all(math.isclose(ours[term], theirs[term], rel_tol=_ROUNDING) for term in {*ours, *theirs})


def _agree_by_enclosures(statement: Statement, first: Expr, second: Expr, box: Box) -> bool:
    """Whether bisection bounds their difference, all over the box, by `_AGREEMENT` times the size of the first."""
    used = first.free_symbols | second.free_symbols
    box = {item: ends for item, ends in box.items() if item in used}
    if not box or not used <= box.keys():
        return False
    kernel = Kernel(statement, [first, second], list(box))
    whole = boxes_of(box)
    size = 0.0

    def examine(boxes: Boxes) -> Flags:
        """As (boxes, axes): where to cut the boxes on which the difference may still be too large."""
        nonlocal size
        ours, theirs = kernel.enclose(*boxes.variables())
        size = max(size, np.nan_to_num(np.abs(ours.centre), posinf=0.0).max())
        difference = ours - theirs
        is_open = ~(difference.magnitude <= _AGREEMENT * size)
        return is_open[:, None] & steepest_axes(difference, boxes, whole.widths)

    return not len(bisect(whole, examine, most=_MOST_BOXES).abandoned)
