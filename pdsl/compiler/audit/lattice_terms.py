"""The terms of an equation as written, by differences of an answer's values on a lattice, across jumps too.

Between neighbouring nodes the fields are taken to vary linearly. A derivative is then a difference, and a factor in
front of it is averaged along that straight path. So a sum over nodes telescopes as the integral does, and a(u)*u_x adds
up to the change of the antiderivative of a, however coarse the lattice (the path-wise product of Dal Maso, LeFloch and
Murat, J. Math. Pures Appl. 74, 1995).

A lattice is a tensor product of nodes, with an axis for each coordinate. A segment joins two neighbours. A jet variable
is a field or one of its derivatives. An enclosure is a bound by interval arithmetic.
"""

from collections.abc import Mapping, Sequence

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.audit.balances import derivative_terms
from pdsl.fields.base import Field, Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import Statement
from pdsl.language.symbols import Diff, JetVariable, jet_variables, symbol
from pdsl.numerics.intervals import Interval

_GAUSS = 0.5 + np.array([[-0.5], [0.5]]) / 3**0.5  # on a part of a path
_STEADY = 0.5  # of its size: a factor that changes by less along a part of a path needs no more than two points there
_NEGLIGIBLE = 1e-4  # of the largest change that the term makes in a segment
_PARTS = 4  # into which a part of a path is cut,
_MOST_CUTS = 12  # so many times at most, which closes in on a ten-millionth of it
_MOST_PARTS = 200_000  # at once. Enclosures that cut so many are too loose to be showing peaks.


class LatticeTerms:
    """Evaluates expressions at the nodes. `lines` has those of each coordinate, in the statement's order."""

    def __init__(self, statement: Statement, fields: Mapping[str, Field], lines: Sequence[Floats]) -> None:
        self._statement = statement
        self._lines = lines
        self._shape = tuple(map(len, lines))
        self._known: dict[Expr, Floats] = dict(zip(map(symbol, statement.coordinates), np.ix_(*lines)))
        self._known |= {JetVariable(name).symbol: field.on_grid(lines) for name, field in fields.items()}

    def terms(self, expression: Expr) -> list[Floats]:
        """Values that add up to the expression: one for each outermost derivative, and one for each other summand."""
        found = list(derivative_terms(expression, self._statement.coordinates))
        if any(self._derivatives_in(factor) for factor, *_ in found):  # it is not linear in them
            return [self._pointwise(expression)]
        rest = expression.xreplace({term: sympy.S.Zero for _, term, _, _ in found})
        parts = [self._product(factor, self.values(operand), name) for factor, _, operand, name in found]
        return parts + [self._pointwise(part) for part in sympy.Add.make_args(rest) if part != 0]

    def values(self, expression: Expr) -> Floats:
        """The expression at the nodes. It counts as zero where it has no value, as a velocity on a dry bed."""
        if expression not in self._known:
            parts = self.terms(expression) if self._derivatives_in(expression) else [self._pointwise(expression)]
            self._known[expression] = np.broadcast_to(sum(parts), self._shape)
        return np.broadcast_to(self._known[expression], self._shape)  # a coordinate is known along its own axis

    def _derivatives_in(self, expression: Expr) -> bool:
        return expression.has(Diff) or any(jet.derivative for jet in jet_variables(expression))

    def _pointwise(self, expression: Expr) -> Floats:
        """The expression of the values at each node, and of the plain differences around it."""
        found = derivative_terms(expression, self._statement.coordinates) if self._derivatives_in(expression) else ()
        slopes = {term: self._product(sympy.S.One, self.values(operand), name) for _, term, operand, name in found}
        names = {term: symbol(f"slope#{index}") for index, term in enumerate(slopes)}
        inputs = self._inputs(expression) | {names[term]: slope for term, slope in slopes.items()}
        (values,) = Kernel(self._statement, [expression.xreplace(names)], list(inputs))(*inputs.values())
        return np.broadcast_to(_finite(values), self._shape)

    def _inputs(self, expression: Expr) -> dict[Expr, Floats]:
        """The coordinates and the fields' values that an expression holds."""
        used = expression.free_symbols
        return {item: own for item, own in self._known.items() if item in used and not self._derivatives_in(item)}

    def _product(self, factor: Expr, operand: Floats, coordinate: str) -> Floats:
        """A factor times the operand's derivative, as its mean over the segments on either side of each node."""
        axis = self._statement.coordinates.index(coordinate)

        def along(values: Floats) -> Floats:
            return np.moveaxis(np.broadcast_to(values, self._shape), axis, -1)

        changes = np.diff(along(operand))
        inputs = {item: along(own) for item, own in self._inputs(factor).items()}
        starts, ends = ([own[..., part].ravel() for own in inputs.values()] for part in (slice(-1), slice(1, None)))
        means = _path_means(Kernel(self._statement, [factor], list(inputs)), starts, ends, changes.ravel())
        padding = [(0, 0)] * (changes.ndim - 1) + [(1, 1)]
        products = np.pad(means.reshape(changes.shape) * changes, padding)
        gaps = np.pad(np.diff(self._lines[axis]), 1)
        return np.moveaxis((products[..., 1:] + products[..., :-1]) / (gaps[1:] + gaps[:-1]), -1, axis)


def _path_means(factor: Kernel, starts: Sequence[Floats], ends: Sequence[Floats], changes: Floats) -> Floats:
    """The mean of a factor along each segment, over which its inputs go from `starts` to `ends`.

    A path is cut where enclosures show the factor to vary, as at a latent heat, unless the `changes` that it multiplies
    make that negligible.
    """
    if not starts:
        return np.broadcast_to(factor()[0], changes.shape)
    means = np.zeros(len(changes))
    owners = np.flatnonzero(changes)
    begins, length = np.zeros(len(owners)), 1.0
    largest = 0.0

    def inputs_at(shares: Floats) -> list[Floats]:
        return [start[owners] + shares * (end[owners] - start[owners]) for start, end in zip(starts, ends)]

    for cuts in range(_MOST_CUTS + 1):
        parts = length * np.broadcast_to(_finite(factor(*inputs_at(begins + length * _GAUSS))[0]), (2, len(owners)))
        largest = max(largest, np.abs(parts * changes[owners]).max(initial=0.0))
        boxes = (Interval(np.minimum(*own), np.maximum(*own)) for own in inputs_at(begins + length * np.c_[[0, 1]]))
        (bounds,) = factor.enclose(*boxes)
        is_open = bounds.width > _STEADY * bounds.magnitude
        is_open = is_open & (bounds.width * length * np.abs(changes[owners]) > _NEGLIGIBLE * largest)
        is_open &= cuts < _MOST_CUTS and _PARTS * is_open.sum() <= _MOST_PARTS
        means += np.bincount(owners[~is_open], parts.mean(axis=0)[~is_open], len(means))
        if not is_open.any():
            break
        length /= _PARTS
        owners = owners[is_open].repeat(_PARTS)
        begins = np.add.outer(begins[is_open], length * np.arange(_PARTS)).ravel()
    return means


def _finite(values: Floats) -> Floats:
    return np.where(np.isfinite(values), values, 0.0)
