"""Narrow peaks in terms that depend on the solution, which may pass between the nodes of a cell or of a step."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache, reduce
from typing import NamedTuple

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.breaks import is_jump
from pdsl.compiler.features import narrow_terms, with_plain_powers
from pdsl.compiler.integrals import local_slots
from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement, Table
from pdsl.language.symbols import Floor, If, Lookup, exp, nonlocal_terms, slots, symbol
from pdsl.numerics.cells import Cells

_SLIGHT = 1e-3  # of a term's value
_TAIL = 1e-3  # of a term's range over all nodes: less may be the tail of a peak that other cells hold
_APART = 1e-6  # of a cell
_SHARPEST = 8  # knots of a table that are searched for
_SMOOTH_STEPS = (sympy.tanh, sympy.erf, sympy.erfc, sympy.atan)

Marks = Iterator[tuple[NDArray[np.bool_], Floats]]  # cells, and what varies fastest across the peak that they miss


class Gauge(NamedTuple):
    """A suspect term at some points. It peaks where all its `distances` are least."""

    term: Floats
    distances: list[Floats]
    may_be_a_pole: bool = False


class HiddenPeaks:
    """The suspect terms of some expressions, whose `inputs` are coordinates, slots and whole nonlocal terms.

    It is false if there are none, as in most problems. Any number will do for an input that is not among its `reads`.
    """

    def __init__(self, statement: Statement, expressions: Sequence[Expr], inputs: Sequence[Expr]) -> None:
        names = [item if item.is_Symbol else symbol(f"term#{number}") for number, item in enumerate(inputs)]
        named = dict(zip(inputs, names))
        unknown = {name for name, item in zip(names, inputs) if slots(item)}
        parts = [with_plain_powers(statement, part.xreplace(named)) for part in expressions if not _is_tame(part)]
        shapes = [pair for part in parts for pair in _shapes(part) if pair[1].free_symbols & unknown]
        self._shapes = [(Kernel(statement, pair, names), pair[0]) for pair in dict.fromkeys(shapes)]
        products = [factors for part in parts for factors in _products(part, unknown)]
        self._products = [Kernel(statement, sum(factors, ()), names) for factors in dict.fromkeys(products)]
        calls = [term for term in sorted(sympy.Tuple(*parts).atoms(Lookup), key=str) if term.free_symbols & unknown]
        self._tables = [
            (Kernel(statement, [call, call.args[2]], names), _turns(statement.tables[int(call.args[0])], call.args[1]))
            for call in calls
        ]
        pairs = [pair for part in parts for pair in _sides(statement, part, unknown)]
        levels = list(dict.fromkeys(level for pair in pairs for level in pair))
        self._levels = Kernel(statement, levels, names) if levels else None
        self._pairs = {(levels.index(first), levels.index(second)) for first, second in pairs}
        read = sympy.Tuple(*shapes, *products, *calls, *levels).free_symbols
        self.reads = [item for item, name in zip(inputs, names) if name in read]

    def __bool__(self) -> bool:
        return bool(self._shapes or self._tables or self._pairs)

    def missed(self, cells: Cells, inputs: Sequence[Floats]) -> NDArray[np.intp]:
        """For each cell, the axis along which to cut it, or -1.

        A cell is cut if a term goes far beyond what its own and its neighbours' nodes see of it.
        """
        axes = np.full(cells.counts, -1)
        for marks in (self._peaks(cells, inputs), self._knots(cells, inputs), self._windows(cells, inputs)):
            for marked, across in marks:
                if marked.any():
                    axes[marked] = cells.steepest(across[marked])
        return axes

    def gauges(self, inputs: Sequence[Floats]) -> Iterator[Gauge]:
        """What guides a search among scattered points."""
        for kernel, term in self._shapes:
            seen, distance = kernel(*inputs)
            yield Gauge(np.heaviside(-distance, 0) if isinstance(term, If) else seen, [distance], _may_be_a_pole(term))
        for kernel in self._products:
            parts = kernel(*inputs)
            yield Gauge(reduce(np.multiply, parts[::2]), parts[1::2])
        for kernel, (places, values) in self._tables:
            seen, argument = kernel(*inputs)
            bends = np.abs(np.diff(np.diff(values) / np.diff(places)))
            if (knots := places[1:-1][np.argsort(bends)[-_SHARPEST:]]).size:
                yield Gauge(seen, [np.abs(np.subtract.outer(argument, knots)).min(-1)])
        levels = self._levels(*inputs) if self._levels else []
        for first, second in self._pairs:
            yield Gauge(np.sign(levels[first]) * np.sign(levels[second]), [np.abs(levels[first])])

    def _peaks(self, cells: Cells, inputs: Sequence[Floats]) -> Marks:
        for kernel, term in self._shapes:
            dimensionless = not (isinstance(term, If) or _may_be_a_pole(term))
            seen, distance = map(cells.split, kernel(*inputs))
            nearest, farthest = cells.extremes(distance)
            span = farthest - nearest
            if dimensionless:  # the distance says how many e-folds away the peak is
                within_reach = (span > 0.5) & (2 * (nearest - min(np.fmin.reduce(nearest, None), 0)) < span)
            else:  # a switch is of no more interest once a node has passed it
                within_reach = (2 * nearest < span) & (cells.around(nearest, farthest)[0] >= 0)
            if within_reach.any():
                chosen = cells.a_few(within_reach)
                peaks = np.full(cells.counts, np.nan)
                parts = [cells.split(part)[chosen] for part in inputs]
                heights, resolved = cells.at_the_least(kernel, parts, dimensionless)
                peaks[chosen] = np.where(resolved, heights, np.nan) if _may_be_a_pole(term) else heights
                yield _beyond(cells, seen, peaks, peaks), distance

    def _knots(self, cells: Cells, inputs: Sequence[Floats]) -> Marks:
        for kernel, (places, values) in self._tables:
            seen, argument = map(cells.split, kernel(*inputs))
            first, last = np.searchsorted(places, cells.extremes(cells.to_the_ends(argument)))
            if (passing := first < last).any():
                bounds, peaks = np.column_stack([first[passing], last[passing]]).ravel(), []
                for extreme in (np.minimum, np.maximum):
                    peaks.append(np.full(cells.counts, np.nan))
                    peaks[-1][passing] = extreme.reduceat(np.append(values, 0), bounds)[::2]
                yield _beyond(cells, seen, *peaks), argument

    def _windows(self, cells: Cells, inputs: Sequence[Floats]) -> Marks:
        """Two steps with no node between them may be the sides of a peak."""
        levels = [cells.split(level) for level in self._levels(*inputs)] if self._levels else []
        ranges = [cells.extremes(cells.to_the_ends(level)) for level in levels]
        for first, second in self._pairs:
            if (marked := _crosses(*ranges[first])).any():
                one, other = levels[first], levels[second]
                marked &= _crosses(*cells.around(*ranges[second]))
                low, high = cells.around(*cells.extremes(np.sign(one) * np.sign(other)))
                marked &= low == high
                marked[marked] = _differ(one[marked], other[marked])
                yield marked, one


def inputs_of(statement: Statement, expressions: Sequence[Expr]) -> list[Expr]:
    whole = sympy.Tuple(*expressions)
    return [*map(symbol, statement.domain), *(slot.symbol for slot in local_slots(whole)), *nonlocal_terms(whole)]


@lru_cache(maxsize=8)
def hidden_peaks(statement: Statement) -> HiddenPeaks:
    """Those of the equations."""
    residuals = [equation.residual for equation in statement.equations]
    return HiddenPeaks(statement, residuals, inputs_of(statement, residuals))


def _is_tame(expression: Expr) -> bool:
    """A quick test for a polynomial of low degree."""
    plain = expression.is_Add or expression.is_Mul or (expression.is_Pow and expression.exp in range(9))
    return not expression.args or (plain and all(map(_is_tame, expression.args)))


def _shapes(expression: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Terms that can peak, each with a smooth expression that is least there."""
    for term in sorted(expression.atoms(If), key=str):
        yield from ((term, sign * term.args[0]) for sign in (1, -1))
    for term, distance in narrow_terms(expression):
        # A peak that falls off as slowly as an inverse root shows in its tails.
        if not isinstance(term, (If, *_SMOOTH_STEPS)) and not (term.is_Pow and -1 < term.exp < 0):
            yield term, distance
    powers = expression.atoms(sympy.Pow)
    for step in _smooth_steps(expression):
        # The slope of a step is a peak, though written as 1 - tanh(z)^2 or exp(z)/(1 + exp(z))^2.
        if expression.count(step) > 1 or any(p.base.has(step) and p.exp != -1 for p in powers):
            yield sympy.sech(step.args[0], evaluate=False), step.args[0] ** 2


def _products(expression: Expr, unknown: set[Expr]) -> Iterator[tuple[tuple[Expr, Expr], ...]]:
    """Factors that may each be wide, and yet overlap only in a spot."""
    for term in sorted(expression.atoms(sympy.Mul, If), key=str):
        if len(factors := tuple(_factors(term))) > 1 and sympy.Tuple(*factors).free_symbols & unknown:
            yield factors


def _factors(term: Expr) -> Iterator[tuple[Expr, Expr]]:
    if term.is_Mul:
        for factor in term.args:
            yield from _factors(factor)
    elif isinstance(term, If):
        level, above, below = term.args
        # In `if(p and q, a, b)`, b is the other branch of each level.
        for sign, taken, other in ((1, above, below), (-1, below, above)):
            if other == 0 or (isinstance(taken, If) and other in taken.args[1:]):
                yield If(sign * level, 1, 0), -sign * level
                yield from _factors(taken.xreplace({other: sympy.S.Zero}))
    elif isinstance(term, exp):
        yield term, -term.args[0]
    elif term.is_Pow and term.exp.is_Number and isinstance(term.base, sympy.cosh) and term.exp < 0:
        yield term, term.base.args[0] ** 2


def _smooth_steps(expression: Expr) -> list[Expr]:
    divisors = [power.base for power in expression.atoms(sympy.Pow) if power.exp.is_Number and power.exp < 0]
    logistic = sympy.Tuple(*(divisor for divisor in divisors if divisor.is_Add)).atoms(exp)
    return sorted(expression.atoms(*_SMOOTH_STEPS) | logistic, key=str)


@lru_cache(maxsize=256)
def _may_be_a_pole(term: Expr) -> bool:
    return bool(term.is_Pow and not isinstance(term.base, sympy.cosh) and term.exp < 0)


def _sides(statement: Statement, expression: Expr, unknown: set[Expr]) -> Iterator[tuple[Expr, Expr]]:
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


def _turns(table: Table, order: int) -> tuple[Floats, Floats]:
    """Places between which a table, or its slope, is monotone, and its values there."""
    points, values = np.array(table.points), np.array(table.values)
    return ((points[1:] + points[:-1]) / 2, np.diff(values) / np.diff(points)) if order else (points, values)


def _beyond(cells: Cells, seen: Floats, lowest: Floats, highest: Floats) -> NDArray[np.bool_]:
    low, high = cells.around(*cells.extremes(seen))
    spread = np.fmax.reduce(high, None) - np.fmin.reduce(low, None)
    slight = _SLIGHT * np.maximum(np.abs(lowest), np.abs(highest))
    return np.maximum(highest - high, low - lowest) > high - low + slight + _TAIL * spread


def _crosses(low: Floats, high: Floats) -> NDArray[np.bool_]:
    return (low < 0) & (high > 0)


def _differ(first: Floats, second: Floats) -> NDArray[np.bool_]:
    """Whether in each cell one level is not just a multiple of the other."""
    axes = tuple(range(1, first.ndim))
    first, second = (level / np.abs(level).max(axes, keepdims=True) for level in (first, second))
    return np.minimum(np.abs(first - second).max(axes), np.abs(first + second).max(axes)) > _APART
