"""The terms of an expression that could hide a narrow peak, told from their form alone."""

from collections.abc import Iterator
from functools import cache, lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.breaks import is_jump
from pdsl.compiler.features import narrow_terms
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement, Table
from pdsl.language.symbols import Floor, If, Lookup, exp, symbol

_SMOOTH_STEPS = (sympy.tanh, sympy.erf, sympy.erfc, sympy.atan)
STEPS = (If, *_SMOOTH_STEPS)


def is_tame(expression: Expr) -> bool:
    """A quick test for a polynomial of low degree."""
    plain = expression.is_Add or expression.is_Mul or (expression.is_Pow and expression.exp in range(9))
    return not expression.args or (plain and all(map(is_tame, expression.args)))


def shapes_in(expression: Expr, unknown: set[Expr]) -> Iterator[tuple[Expr, Expr]]:
    """Terms that can peak, each with a smooth expression that is least there."""
    for step in sorted(expression.atoms(*STEPS), key=str):
        level = step.args[0]
        for term in (step, *_sums_around(step, expression, unknown)):
            yield from ((term, sign * level) for sign in (1, -1))
        # A step caps a pole, as in min(1, 1/r^2).
        yield from ((step, distance) for term, distance in narrow_terms(level) if may_be_a_pole(term))
    for term, distance in narrow_terms(expression):
        if not isinstance(term, STEPS) and not _shows_in_its_tails(term):
            yield term, distance
    folds = [power.base for power in expression.atoms(sympy.Pow) if power.exp != -1]
    folds += expression.atoms(sympy.sin, sympy.cos)
    for step in _smooth_steps(expression):
        # The slope of a step is a peak, though written as 1 - tanh(z)^2, exp(z)/(1 + exp(z))^2 or cos(atan(z)).
        if expression.count(step) > 1 or any(fold.has(step) for fold in folds):
            yield sympy.sech(step.args[0], evaluate=False), step.args[0] ** 2


def _sums_around(step: Expr, expression: Expr, unknown: set[Expr]) -> Iterator[Expr]:
    """A switch with what may cancel one of its branches, as in abs(z) + z."""
    reads = step.args[0].free_symbols & unknown
    for total in sorted(expression.atoms(sympy.Add), key=str) if isinstance(step, If) else ():
        akin = [term for term in total.args if term.free_symbols & unknown == reads]
        if len(akin) > 1 and any(step in sympy.Mul.make_args(term) for term in akin):
            yield sympy.Add(*akin)


def _shows_in_its_tails(term: Expr) -> bool:
    """Whether it falls off no faster than 1/sqrt(1 + z^2)."""
    if not (term.is_Pow and -1 < term.exp < 0):
        return False
    return all(power.exp.is_Number and -power.exp * term.exp <= 1 for power in term.base.atoms(sympy.Pow))


def products_in(statement: Statement, expression: Expr, unknown: set[Expr]) -> Iterator[tuple[tuple[Expr, Expr], ...]]:
    """Factors that may each be wide, and yet overlap only in a spot."""
    for term in sorted(expression.atoms(sympy.Mul, If), key=str):
        if len(factors := tuple(_factors(statement, term))) > 1 and sympy.Tuple(*factors).free_symbols & unknown:
            yield factors


def _factors(statement: Statement, term: Expr) -> Iterator[tuple[Expr, Expr]]:
    if term.is_Mul:
        for factor in term.args:
            yield from _factors(statement, factor)
    elif isinstance(term, If):
        level, above, below = term.args
        # In `if(p and q, a, b)`, b is the other branch of each level.
        for sign, taken, other in ((1, above, below), (-1, below, above)):
            if other == 0 or (isinstance(taken, If) and other in taken.args[1:]):
                yield If(sign * level, 1, 0), -sign * level
                yield from _factors(statement, taken.xreplace({other: sympy.S.Zero}))
    elif isinstance(term, exp):
        yield term, -term.args[0]
    elif term.is_Pow and term.exp.is_Number and isinstance(term.base, sympy.cosh) and term.exp < 0:
        yield term, term.base.args[0] ** 2
    elif term.is_Pow and term.exp.is_Number and term.base.is_Add and term.exp <= -1:
        yield term, abs(term.base)
    elif isinstance(term, Lookup):
        places, values = turns(statement.tables[int(term.args[0])], term.args[1])
        yield term, abs(term.args[2] - places[np.abs(values).argmax()])


def _smooth_steps(expression: Expr) -> list[Expr]:
    divisors = [power.base for power in expression.atoms(sympy.Pow) if power.exp.is_Number and power.exp < 0]
    logistic = sympy.Tuple(*(divisor for divisor in divisors if divisor.is_Add)).atoms(exp)
    return sorted(expression.atoms(*_SMOOTH_STEPS) | logistic, key=str)


@lru_cache(maxsize=256)
def may_be_a_pole(term: Expr) -> bool:
    return bool(term.is_Pow and not isinstance(term.base, sympy.cosh) and term.exp < 0)


def sides_in(statement: Statement, expression: Expr, unknown: set[Expr]) -> Iterator[tuple[Expr, Expr]]:
    """The levels of two steps, of which the first has no fixed place along an axis."""
    coordinates, switches = set(map(symbol, statement.domain)), sorted(expression.atoms(If, Floor), key=str)
    steps = [*switches, *_smooth_steps(expression)]
    levels = {step: step.args[0] for step in steps}
    levels |= {step: sympy.sin(sympy.pi * levels[step], evaluate=False) for step in steps if isinstance(step, Floor)}
    reads = {step: levels[step].free_symbols & unknown for step in steps}
    loose = [step for step in steps if reads[step] or len(levels[step].free_symbols & coordinates) > 1]
    jumps = cache(lambda step: step not in switches or is_jump(statement, step))
    for number, first in enumerate(loose):
        for second in (step for step in steps if step not in loose[:number] and levels[step] != levels[first]):
            if reads[first] or reads[second]:  # two kinks make a peak only if they read the same
                sides = reads[first] == reads[second] or (jumps(first) and jumps(second))
            else:  # smooth steps in the data have been given cells
                sides = all(step in switches and jumps(step) for step in (first, second))
            if sides and not (levels[first].has(second) or levels[second].has(first)):
                yield levels[first], levels[second]


def turns(table: Table, order: int) -> tuple[Floats, Floats]:
    """Places between which a table, or its slope, is monotone, and its values there."""
    points, values = np.array(table.points), np.array(table.values)
    return ((points[1:] + points[:-1]) / 2, np.diff(values) / np.diff(points)) if order else (points, values)
