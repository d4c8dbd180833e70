"""The derivatives of discrete equations, and of expressions, by the unknown constants and functions of a fit.

They are the right-hand sides of the tangent equations. A function counts as the coefficients of its series, so that
the last axis of every derivative runs over the constants and then over each function's coefficients.

A `Point` is not a place: it holds a batch of states and their time derivatives, each as (batch, unknowns), with their
times and parameters. An `Expansion` is such a series with its coefficients, and `Unknown.of` names a function's
arguments, so it is empty for a constant. An original is an expression that is to be differentiated.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement, Unknown
from pdsl.language.symbols import Series, partial, symbol
from pdsl.numerics.arrays import slices

if TYPE_CHECKING:
    from pdsl.solvers.discretisation.interface import Discretisation

Values = Mapping[str, Any]  # a number for each unknown constant, and then an Expansion for each function

_STEP = 1e-5  # of an unknown's size: about the cube root of rounding, which is best for a central difference
_LEAST_SIZE = 0.05  # of its range or its guess, for a constant that passes through zero


def flattened(values: Values) -> Floats:
    """The constants and the coefficients as one vector."""
    return np.concatenate([np.ravel(value.coefficients if callable(value) else value) for value in values.values()])


def columns_of(values: Values) -> dict[str, slice]:
    """The part of that vector that each unknown has."""
    return dict(zip(values, slices(value.size if callable(value) else 1 for value in values.values())))


def as_parameters(values: Values) -> dict[str, Any]:
    """The values as a `Point` carries them, the same for every member of its batch."""
    return {name: value if callable(value) else np.array([value]) for name, value in values.items()}


def size_of(unknown: Unknown, value: Any) -> float:
    """The typical size of an unknown constant or of a function's coefficients, which scales a difference's step."""
    if unknown.of:
        return 1.0 if unknown.bounded else max(1.0, float(np.abs(value.coefficients).max()))
    width = unknown.upper - unknown.lower
    typical = width if unknown.bounded else abs(unknown.guess) or 1.0
    least = 0.0 if unknown.logarithmic else _LEAST_SIZE * typical
    return float(min(max(abs(value), least), width))


class Bracket(NamedTuple):
    """The values with one constant or coefficient moved down and up, for a central difference."""

    below: Values
    above: Values
    width: float


def brackets(unknown: Unknown, values: Values, share: float) -> Iterator[Bracket]:
    """Yields the values for a central difference by this unknown: once for a constant, or for each coefficient.

    The step each way is the fraction `share` of the unknown's size. A constant stays within its bounds.
    """
    name = unknown.name
    value = values[unknown.name]
    step = share * size_of(unknown, value)
    if not unknown.of:
        lower = max(value - step, unknown.lower)
        upper = min(value + step, unknown.upper)
        yield Bracket({**values, name: lower}, {**values, name: upper}, upper - lower)
        return
    coefficients = value.coefficients.ravel()
    for change in step * np.eye(value.size):
        below = value.with_coefficients(coefficients - change)
        above = value.with_coefficients(coefficients + change)
        yield Bracket({**values, name: below}, {**values, name: above}, 2 * step)


class ParameterJacobian:
    """The derivatives of one discretisation by the unknowns, by central differences. A subclass may give exact ones."""

    precision = 1e-6  # relative to each column, with room for the cancellation in a residual

    def __init__(self, system: Discretisation) -> None:
        self.system = system

    def of_residual(self, point: Point, values: Values) -> Floats:
        """∂F/∂p at the point's states and times, as (batch, rows, unknowns of the fit)."""
        return np.stack(list(self._residual_columns(point, values)), axis=-1)

    def transposed(self, point: Point, values: Values, weights: Floats) -> Floats:
        """The product of ∂F/∂p with weights given as (batch, rows, columns), as (columns, unknowns of the fit).

        It sums over the batch and the rows, as the adjoint method needs.
        """
        parts = [np.tensordot(column, weights, 2) for column in self._residual_columns(point, values)]
        return np.column_stack(parts)

    def of_initial(self, time: Floats, values: Values) -> Floats:
        """The derivatives of `Discretisation.initial`, as (order in time, unknowns, unknowns of the fit)."""

        def initial(moved: Values) -> Floats:
            return np.concatenate(self.system.initial(time, as_parameters(moved)))

        return np.stack(list(self._differences(initial, values)), axis=-1)

    def _residual_columns(self, point: Point, values: Values) -> Iterator[Floats]:
        """The residual's derivative by each constant and each coefficient in turn."""

        def residual(moved: Values) -> Floats:
            return np.asarray(self.system.residual(point._replace(parameters=as_parameters(moved))))

        return self._differences(residual, values)

    def _differences(self, function: Callable[[Values], Floats], values: Values) -> Iterator[Floats]:
        """The function's central difference by each constant and each coefficient in turn."""
        unknowns = self.system.plan.statement.unknowns
        for name in values:
            for below, above, width in brackets(unknowns[name], values, _STEP):
                yield (function(above) - function(below)) / width


class _Term(NamedTuple):
    """One original's derivative by one unknown: a factor, times the series' terms if that is a function."""

    row: int  # the number of the original
    name: str
    orders: tuple[int, ...]  # of the function's derivative along each argument; empty for a constant
    first: int  # the place in `expressions` of the factor, which the function's arguments follow


class SymbolicDerivatives:
    """The exact derivatives of some original expressions by the unknowns.

    Evaluate `expressions` in any way, and hand the results to `add_into` or `contract`. `by_constant` differentiates
    an expression by a symbol.
    """

    def __init__(
        self, statement: Statement, originals: Sequence[Expr], by_constant: Callable[[Expr, Expr], Expr] = partial
    ) -> None:
        """Differentiates each original by each unknown constant, and by each call of an unknown function in it."""
        self.expressions: list[Expr] = []
        self._terms: list[_Term] = []
        for row, original in enumerate(originals):
            for name in statement.unknowns:
                if original.has(symbol(name)):
                    self._add(row, name, (), by_constant(original, symbol(name)))
            for series in sorted(original.atoms(Series), key=str):
                hidden = sympy.Dummy(real=True)
                factor = partial(original.xreplace({series: hidden}), hidden).xreplace({hidden: series})
                self._add(row, statement.functions[int(series.args[0])], series.orders, factor, *series.arguments)

    def _add(self, row: int, name: str, orders: tuple[int, ...], *expressions: Expr) -> None:
        """Appends a term, whose expressions are its factor and then its function's arguments."""
        self._terms.append(_Term(row, name, orders, len(self.expressions)))
        self.expressions += expressions

    def add_into(self, targets: Sequence[Floats], results: Sequence[Any], values: Values) -> None:
        """Adds each original's derivatives to its target, which has its shape and a last axis for the unknowns."""
        columns = columns_of(values)
        for term in self._terms:
            factor = np.asarray(results[term.first])[..., None]
            targets[term.row][..., columns[term.name]] += factor * _design(term, results, values)

    def contract(self, weights: Sequence[Floats], results: Sequence[Any], values: Values) -> Floats:
        """The derivatives of weighted sums of the originals, as (columns, unknowns of the fit).

        Each original's weights have its shape and a last axis of columns, one for each sum. `results` are the values of
        `expressions`.
        """
        columns = columns_of(values)
        total = np.zeros((weights[0].shape[-1], len(flattened(values))))
        for term in self._terms:
            weighted = weights[term.row] * np.asarray(results[term.first])[..., None]
            design = _design(term, results, values)
            design = design.reshape((1,) * (weighted.ndim - design.ndim) + design.shape)
            # Summing first along what the function does not depend on keeps the product small.
            weighted = weighted.sum(tuple(np.flatnonzero(np.array(design.shape[:-1]) == 1)))
            total[:, columns[term.name]] += weighted.reshape(-1, len(total)).T @ design.reshape(-1, design.shape[-1])
        return total


def _design(term: _Term, results: Sequence[Any], values: Values) -> Floats:
    """The terms of the function's series at its arguments, along a last axis. A constant has the one term 1."""
    if not term.orders:
        return np.ones(1)
    arguments = results[term.first + 1 : term.first + 1 + len(term.orders)]
    return np.asarray(values[term.name].design(term.orders, *arguments))
