"""Expressions rewritten so that interval arithmetic bounds them tightly.

Intervals forget that two operands are related: x*x on [-1, 1] would reach -1, and so would the `If` that spells abs.
This is the dependency problem: see Moore, Kearfott and Cloud, Introduction to Interval Analysis (SIAM, 2009).

`If(level, above, below)` is `above` where the level is positive, and otherwise `below`. It also spells abs, min and
max. A `Series` is the cosine series of an unknown function. `inputs` are the symbols or whole terms whose bounds the
caller supplies.
"""

from functools import lru_cache

import sympy
from sympy import Expr

from pdsl.kernel.series import written_out
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, Minimum, Series

Choice = sympy.Function("Choice")
"""An `If` that may jump."""
Maximum = sympy.Function("Maximum")
"""The larger of two operands."""
Power = sympy.Function("Power")
"""A whole power that is not to be computed as a product."""


def for_intervals(statement: Statement, expression: Expr, terms: frozenset[Expr]) -> Expr:
    """The same expression, with abs, min, max and powers as single operations. The `terms` are inputs, and are kept."""
    if expression.has(Series) and not expression.atoms(Series) <= terms:
        expression = written_out(statement, expression)
    return _rewritten(expression, terms)


@lru_cache(maxsize=4096)
def _rewritten(node: Expr, terms: frozenset[Expr]) -> Expr:
    """The node with `Power`, `Abs`, `Maximum` or `Choice` for each whole power and `If`, outside the given terms."""
    if not node.args or node in terms or node.is_number:
        return node
    parts = [_rewritten(part, terms) for part in node.args]
    if node.is_Pow and node.exp.is_Integer:
        return Power(*parts)
    if isinstance(node, If) and (multiple := kink(node)):
        _, above, below = parts
        if node.args[1] + node.args[2] == 0:
            return sympy.Mul(sympy.sign(multiple), sympy.Abs(above, evaluate=False), evaluate=False)
        return Maximum(above, below) if multiple > 0 else -Maximum(-above, -below)
    if isinstance(node, Minimum):
        return -Maximum(-parts[0], -parts[1])
    if isinstance(node, If):
        return Choice(*parts)
    if all(new is old for new, old in zip(parts, node.args)):
        return node
    return node.func(*parts, evaluate=False) if node.is_Add or node.is_Mul or node.is_Pow else node.func(*parts)


@lru_cache(maxsize=4096)
def kink(term: Expr) -> int:
    """The m among ±1 and ±2 for which an `If` has above - below = m * level, or 0 if there is none.

    Such an `If` is continuous where it switches: m is ±1 for max and min, and ±2 for plus or minus abs.
    """
    level, above, below = term.args
    return next((multiple for multiple in (1, -1, 2, -2) if above - below - multiple * level == 0), 0)
