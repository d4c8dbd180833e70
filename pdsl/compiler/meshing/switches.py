"""The terms of a statement that jump or kink at fixed places in space, and their branches at given points.

Such a term is a switch: `If(level, a, b)`, which is a where the level is positive; a `Floor`; or a `Lookup`, which
interpolates a table linearly and has as arguments the table's number, whether its slope is meant, and the abscissa.
Physical points are in the problem's own coordinates, as (points, axes).
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.levelsets import Indices
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import Convolve, Floor, If, Lookup, Series, nonlocal_terms, symbol, symbols_in


def argument(term: Expr) -> Expr:
    """What decides which branch an `If`, a `Floor` or a table takes."""
    return term.args[2] if isinstance(term, Lookup) else term.args[0]


def is_spatial(statement: Statement, expression: Expr) -> bool:
    """Whether it depends on space, and on nothing else but parameters.

    Only then can a fixed mesh follow it. An integral, a convolution, or an unknown function (a `Series`) rules that
    out.
    """
    names = {atom.name for atom in symbols_in(expression)} - set(statement.parameters)
    if not names or not names <= set(statement.space):
        return False
    return not nonlocal_terms(expression) and not (statement.functions and expression.has(Series))


def coordinates_of(statement: Statement, expression: Expr) -> list[str]:
    return [name for name in statement.space if symbol(name) in symbols_in(expression)]


def outermost_switches(statement: Statement, expression: Expr) -> list[Expr]:
    """The switches in space that lie inside no other."""

    @cache
    def visit(node: Expr) -> tuple[Expr, ...]:
        if isinstance(node, If | Floor | Lookup) and is_spatial(statement, argument(node)):
            return (node,)
        parts = node.args[1:] if node.func == Convolve else node.args  # a kernel's coordinates are displacements
        return tuple(dict.fromkeys(term for part in parts for term in visit(part)))

    return list(visit(expression))


def deciding_switches(statement: Statement, terms: Sequence[Expr]) -> list[Expr]:
    """These switches, and those in their branches: all that must be decided to make the terms smooth."""
    found: dict[Expr, None] = {}
    waiting = list(terms)
    while waiting:
        if (term := waiting.pop()) not in found:
            found[term] = None
            for part in term.args[1:] if isinstance(term, If) else [argument(term)]:
                waiting += outermost_switches(statement, part)
    return list(found)


def thresholds(statement: Statement, term: Expr, least: float, most: float) -> Floats:
    """The values in this range at which a switch changes its branch as its argument passes them."""
    if isinstance(term, Floor):
        return np.arange(np.ceil(least), np.floor(most) + 1)
    values = np.array(statement.tables[int(term.args[0])].points) if isinstance(term, Lookup) else np.zeros(1)
    return values[(least <= values) & (values <= most)]


def branch_numbers(statement: Statement, term: Expr, values: Floats) -> Indices:
    """Which branch a switch takes at these values of its argument."""
    if isinstance(term, Lookup):
        return np.searchsorted(statement.tables[int(term.args[0])].points, values)
    return (np.floor(np.nan_to_num(values)) if isinstance(term, Floor) else values > 0).astype(np.intp)


def branch(statement: Statement, term: Expr, number: int) -> Expr:
    """The formula of a switch on one of its branches."""
    if isinstance(term, If):
        return term.args[1 if number else 2]
    if isinstance(term, Floor):
        return sympy.Integer(number)
    table = statement.tables[int(term.args[0])]
    if not 0 < number < len(table.points):  # beyond its span a table is held constant
        return sympy.S.Zero if term.args[1] else sympy.Float(table.values[-1 if number else 0])
    start = table.points[number - 1]
    value = table.values[number - 1]
    slope = (table.values[number] - value) / (table.points[number] - start)
    return sympy.Float(slope) if term.args[1] else value + slope * (argument(term) - start)


def evaluate(statement: Statement, expressions: Sequence[Expr], points: Floats) -> Floats:
    """Functions of space at physical points, as (points, expressions)."""
    results = np.empty((len(points), len(expressions)))
    with np.errstate(all="ignore"):
        outputs = Kernel(statement, expressions, [*map(symbol, statement.space)])(*points.T)
    for column, values in enumerate(outputs):
        results[:, column] = values
    return results


def replaced(expression: Expr, old: Expr, new: Expr) -> Expr:
    """Like `xreplace`, but each shared subexpression is visited once."""

    @cache
    def visit(node: Expr) -> Expr:
        if node == old:
            return new
        parts = [visit(part) for part in node.args]
        return node if all(map(lambda a, b: a is b, parts, node.args)) else node.func(*parts)

    return visit(expression)


def settled_at(
    statement: Statement, expressions: Sequence[Expr], points: Floats, kept: Collection[Expr] = ()
) -> Iterator[tuple[tuple[Expr, ...], Indices]]:
    """Each form that the expressions take at some of the physical points, with the numbers of those points.

    In a form, every switch in space is replaced by its branch, except those whose argument is among the `kept`.
    """
    outermost = [term for expression in expressions for term in outermost_switches(statement, expression)]
    terms = [term for term in deciding_switches(statement, outermost) if argument(term) not in kept]
    if not terms:
        yield tuple(expressions), np.arange(len(points))
        return
    values = evaluate(statement, [argument(term) for term in terms], points)
    numbers = np.column_stack([branch_numbers(statement, term, column) for term, column in zip(terms, values.T)])
    choices, choice = np.unique(numbers, axis=0, return_inverse=True)
    forms: dict[tuple[Expr, ...], list[int]] = {}
    for row, chosen in enumerate(choices.tolist()):
        forms.setdefault(_on_branches(statement, expressions, dict(zip(terms, chosen))), []).append(row)
    for form, rows in forms.items():
        yield form, np.flatnonzero(np.isin(choice.ravel(), rows))


def _on_branches(statement: Statement, expressions: Sequence[Expr], numbers: dict[Expr, int]) -> tuple[Expr, ...]:
    """The expressions with each switch in `numbers` replaced by the branch of that number."""

    @cache
    def visit(node: Expr) -> Expr:
        if node in numbers:
            return visit(branch(statement, node, numbers[node]))
        if node.func == Convolve:
            return Convolve(node.args[0], visit(node.args[1]))
        parts = [visit(part) for part in node.args]
        return node if all(map(lambda a, b: a is b, parts, node.args)) else node.func(*parts)

    return tuple(map(visit, expressions))
