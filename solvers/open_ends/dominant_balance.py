"""How far out along a coordinate a problem still changes its character, by the method of dominant balance.

See Bender and Orszag, Advanced Mathematical Methods for Scientists and Engineers (McGraw-Hill, 1978), section 3.4. In a
sum, one term outweighs the others until another takes over, and a function such as exp turns where its argument
passes 1. Every feature of the data lies at such a change, however narrow it is: exp(-(x - 100)^2) is found where x
overtakes 100. So does the length on which the solution varies, if each derivative counts as a division by the distance.

A jet variable is a field or one of its derivatives, taken as a plain symbol.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import sympy
from sympy import Expr

from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import Floor, If, JetVariable, Lookup, jet_variables, nonlocal_terms, partial, symbol
from pdsl.numerics.intervals import Interval

_DISTANCES = 2.0 ** np.arange(-100, 100, 0.25)  # from a nucleus to a galaxy, in metres
_ENDLESS = 40  # changes, which only terms that oscillate make. The first is then all that counts.
_NEGLIGIBLE = 1e-30  # of a sum's size near by: terms that have decayed so far change nothing
_NEAR_BY = 16  # of the distances, which make a factor of 16
_TIE = 1e-9  # relative: terms that differ by less are equal, and the first of them dominates
_OVERWHELMING = 1e4  # beside a second derivative, such a term makes a solution fall by e^-100 over that distance
_INSIDE = 0.618  # of another coordinate's interval: a place at which nothing special happens


def farthest_change(statement: Statement, name: str, start: float, direction: int) -> float | None:
    """The greatest distance from `start` at which a dominant term changes, in this direction. None if none does."""
    ray = _Ray(statement, name, start, direction)
    formulas = [part for own in statement.relations for part in (own.residual, own.where)]
    formulas += [*statement.regions.values(), *statement.guess.values()]
    with np.errstate(all="ignore"):
        data = [sizes for terms in _competing_data(statement, formulas, name) for sizes in ray.data_sizes(terms)]
        found = list(map(_last_change, data))
        found += [_last_change(sizes) for equation in statement.equations for sizes in ray.balances(equation)]
    return max(filter(None, found), default=None)


def overwhelmed_at(statement: Statement, name: str, start: float, direction: int) -> float:
    """The least distance at which the highest derivative along the coordinate is negligible beside another term.

    A solution has died away there, or follows its data. It is inf if that happens nowhere.
    """
    ray = _Ray(statement, name, start, direction)
    found = [math.inf]
    with np.errstate(all="ignore"):
        for sizes in (own for equation in statement.equations for own in ray.balances(equation)):
            is_overwhelmed = sizes.max(axis=0) > _OVERWHELMING * sizes[0]
            # A pole at the start overwhelms it too, but only near by.
            found += _DISTANCES[1:][is_overwhelmed[1:] & ~is_overwhelmed[:-1]][:1].tolist()
    return min(found)


def _competing_data(statement: Statement, formulas: Sequence[Expr], name: str) -> Iterator[Sequence[Expr]]:
    """The terms of each sum that varies along the coordinate, and each argument with the number that it is to pass."""
    for node in {node for formula in formulas for node in sympy.preorder_traversal(formula)}:
        if not node.has(symbol(name)) or jet_variables(node) or nonlocal_terms(node):
            continue
        if isinstance(node, Lookup):
            yield node.args[2], sympy.Float(max(map(abs, statement.tables[int(node.args[0])].points)))
        elif node.is_Add:
            yield node.args
        elif node.is_Pow and node.exp.has(symbol(name)):
            yield node.exp * sympy.log(node.base), sympy.S.One
        elif node.is_Function and len(node.args) == 1 and not isinstance(node, If | Floor):
            yield node.args[0], sympy.S.One


def _last_change(sizes: Floats) -> float | None:
    """The greatest distance at which another row becomes the largest. `sizes` is (terms, distances)."""
    largest = sizes.max(axis=0)
    counts = np.isfinite(largest) & (largest > 0)
    counts &= largest > _NEGLIGIBLE * np.where(counts, largest, 0.0)[np.maximum(np.arange(len(largest)) - _NEAR_BY, 0)]
    leaders = np.argmax(sizes >= (1 - _TIE) * largest, axis=0)[counts]
    changes = _DISTANCES[counts][1:][np.diff(leaders) != 0]
    return float(changes[0 if len(changes) > _ENDLESS else -1]) if len(changes) else None


class _Ray:
    """The points at all `_DISTANCES` along one coordinate, at the end of time and somewhere along the others."""

    def __init__(self, statement: Statement, name: str, start: float, direction: int) -> None:
        self.statement = statement
        self.name = name
        self.points: dict[str, Floats | float] = {}
        self.lengths: dict[str, Floats | float] = {}
        for own, (lower, upper) in statement.domain.items():
            is_open = own in statement.infinite or own in statement.moving
            nearest = min((end for end in (lower, upper, 0.0) if lower <= end <= upper), key=abs)
            self.points[own] = nearest if is_open else upper if own == TIME else lower + _INSIDE * (upper - lower)
            self.lengths[own] = math.inf if is_open else upper - lower
        self.intervals = {own: statement.domain[own] for own, length in self.lengths.items() if length < math.inf}
        self.points[name] = start + direction * _DISTANCES
        self.lengths[name] = _DISTANCES

    def sizes(self, terms: Sequence[Expr], jets: Mapping[Expr, Floats] | None = None) -> Floats:
        """The magnitudes of expressions, as (terms, distances). Any other symbol, as of a normal, counts as 1."""
        given = self._inputs(terms, jets or {})
        values = Kernel(self.statement, terms, list(given))(*given.values())
        return np.abs([np.broadcast_to(own, _DISTANCES.shape) for own in values])

    def data_sizes(self, terms: Sequence[Expr]) -> Iterator[Floats]:
        """The `sizes` of data, and if they vary along a finite coordinate, bounds on those over all of it.

        A source may lie far out for only a part of the time, or of the width.
        """
        yield self.sizes(terms)
        across = {symbol(own): Interval(lower, upper) for own, (lower, upper) in self.intervals.items()}
        if sympy.Tuple(*terms).has(*across):
            given = {**self._inputs(terms, {}), **across}
            bounds = Kernel(self.statement, terms, list(given)).enclose(*given.values())
            yield np.array([np.broadcast_to(own.magnitude, _DISTANCES.shape) for own in bounds])

    def _inputs(self, terms: Sequence[Expr], jets: Mapping[Expr, Floats]) -> dict[Expr, Floats]:
        """The values of all symbols in the terms but the parameters."""
        given = {**{symbol(own): np.asarray(values) for own, values in self.points.items()}, **jets}
        others = sympy.Tuple(*terms).free_symbols - {*given, *map(symbol, self.statement.parameters)}
        return given | dict.fromkeys(others, np.ones(()))

    def balances(self, equation: Relation) -> Iterator[Floats]:
        """For each field in the equation, the sizes of its terms if it varies over each distance.

        The highest derivative along the coordinate comes first.
        """
        used = sorted(jet_variables(equation.residual), key=lambda jet: -jet.order(self.name))
        values = {jet.symbol: self._field_size(jet.field) / self._spans(jet) for jet in used}
        for field in {jet.field for jet in used if self.name in jet.derivative}:
            factors = {jet: partial(equation.residual, jet.symbol) for jet in used if jet.field == field}
            local = {jet: factor for jet, factor in factors.items() if not nonlocal_terms(factor)}
            if local:
                yield self.sizes(list(local.values()), values) / np.array([self._spans(jet) for jet in local])

    def _spans(self, jet: JetVariable) -> Floats:
        """What the derivative divides its field by."""
        return np.ones_like(_DISTANCES) * np.prod(
            np.broadcast_arrays(1.0, *(self.lengths[own] for own in jet.derivative)), axis=0
        )

    def _field_size(self, field: str) -> Floats:
        """What the conditions make of a field over each distance, or 1 if they give it no size.

        A constant that is to be found has the size of its guess.
        """
        if not self.statement.fields[field] and self.statement.guess.get(field, 0) != 0:
            return np.asarray(self.sizes([self.statement.guess[field]])[0])
        size = np.zeros_like(_DISTANCES)
        for condition in self.statement.conditions:
            used = jet_variables(condition.residual)
            if len(used) == 1 and used[0].field == field and not nonlocal_terms(condition.residual):
                fixed = {symbol(own): sympy.Float(at) for own, at in condition.fixed.items() if math.isfinite(at)}
                value = condition.residual.xreplace({used[0].symbol: sympy.S.Zero, **fixed})
                sizes = self.sizes([value])[0]
                size = np.fmax(size, np.nan_to_num(np.fmax.accumulate(sizes) * self._spans(used[0]), posinf=0.0))
        return np.where(size > 0, size, 1.0)
