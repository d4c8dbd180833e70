"""Narrow peaks in terms that depend on the solution, which may pass between the nodes of a cell or of a step."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, reduce
from typing import NamedTuple

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.features import with_plain_powers
from pdsl.compiler.integrals import local_slots
from pdsl.compiler.kernel import Kernel
from pdsl.compiler.suspects import STEPS, is_tame, may_be_a_pole, products_in, shapes_in, sides_in, turns
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, Lookup, nonlocal_terms, slots, symbol
from pdsl.numerics.cells import Cells

_SLIGHT = 1e-3  # of a term's value
_TAIL = 1e-3  # of a term's range over all nodes: less may be the tail of a peak that other cells hold
_APART = 1e-6  # of a cell
_SHARPEST = 8  # knots of a table that are searched for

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
        parts = [with_plain_powers(statement, part.xreplace(named)) for part in expressions if not is_tame(part)]
        shapes = [pair for part in parts for pair in shapes_in(part, unknown) if pair[1].free_symbols & unknown]
        self._shapes = [(Kernel(statement, pair, names), pair[0]) for pair in dict.fromkeys(shapes)]
        calls = [term for term in sorted(sympy.Tuple(*parts).atoms(Lookup), key=str) if term.free_symbols & unknown]
        self._tables = [
            (Kernel(statement, [call, call.args[2]], names), turns(statement.tables[int(call.args[0])], call.args[1]))
            for call in calls
        ]
        pairs = [pair for part in parts for pair in sides_in(statement, part, unknown)]
        levels = list(dict.fromkeys(level for pair in pairs for level in pair))
        self._levels = Kernel(statement, levels, names) if levels else None
        self._pairs = {(levels.index(first), levels.index(second)) for first, second in pairs}
        read = sympy.Tuple(*shapes, *calls, *levels).free_symbols
        self.reads = [item for item, name in zip(inputs, names) if name in read]
        self._statement, self._named, self._parts, self._unknown = statement, named, parts, unknown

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

    @cached_property
    def _products(self) -> dict[tuple[tuple[Expr, Expr], ...], Kernel]:
        """Built on first use, since cells have no need of them."""
        products = [found for part in self._parts for found in products_in(self._statement, part, self._unknown)]
        names = list(self._named.values())
        return {factors: Kernel(self._statement, sum(factors, ()), names) for factors in dict.fromkeys(products)}

    def gauges(self, values_of: Callable[[Expr], Floats]) -> Iterator[Gauge]:
        """What guides a search among scattered points, at which `values_of` evaluates an input."""
        factored = sympy.Tuple(*self._products).free_symbols
        inputs = [
            values_of(item if item in self.reads or name in factored else 0) for item, name in self._named.items()
        ]
        for kernel, term in self._shapes:
            seen, distance = kernel(*inputs)
            yield Gauge(np.heaviside(-distance, 0) if isinstance(term, If) else seen, [distance], may_be_a_pole(term))
        for factors, kernel in self._products.items():
            parts = kernel(*inputs)
            yield Gauge(reduce(np.multiply, parts[::2]), parts[1::2], any(may_be_a_pole(term) for term, _ in factors))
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
            dimensionless = not (term.is_Add or isinstance(term, STEPS) or may_be_a_pole(term))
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
                peaks[chosen] = np.where(resolved, heights, np.nan) if may_be_a_pole(term) else heights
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
