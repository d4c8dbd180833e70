"""From values on a grid, and their sensitivities, to readings and theirs."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from math import prod

import numpy as np
from scipy import sparse

from pdsl.compiler.kernel import Kernel
from pdsl.fields.axes import Axis
from pdsl.fields.base import Floats
from pdsl.language.experiments import Observed
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, jet_variables, partial, symbol
from pdsl.solvers.discretisation.parameter_derivatives import ParameterDerivatives
from pdsl.solvers.inverse.forward_model import Values

_CHUNK_VALUES = 250_000

Axes = Mapping[str, Mapping[str, Axis]]  # by field, and by coordinate in the order of its arrays


class Sensor:
    """One observed expression, compiled once."""

    def __init__(self, statement: Statement, observed: Observed) -> None:
        self.observed, expression = observed, observed.expression
        self.jet_variables, self.partials = jet_variables(expression), ParameterDerivatives(statement, [expression])
        slopes = [partial(expression, jet.symbol) for jet in self.jet_variables]
        inputs = [*map(symbol, observed.points), *(jet.symbol for jet in self.jet_variables)]
        self.kernel = Kernel(statement, [expression, *slopes, *self.partials.expressions], inputs)

    def on(self, axes: Axes) -> list["Interpolation"]:
        return [Interpolation(axes[jet.field], jet, self.observed) for jet in self.jet_variables]

    def read(self, placed: Sequence["Interpolation"], arrays: Mapping[str, Floats], values: Values) -> Floats:
        """The last axis of each field's array, and of the result, holds the value and then its sensitivities."""
        sampled = [interpolate(arrays[jet.field]) for jet, interpolate in zip(self.jet_variables, placed)]
        if self.observed.expression.is_Symbol and sampled:
            return sampled[0]
        results = self._evaluated(sampled, values)
        readings = np.zeros((len(self.observed.rows), next(iter(arrays.values())).shape[-1]))
        for part, slope in zip(sampled, results[1:]):
            readings += part * np.reshape(slope, (-1, 1))
        readings[:, 0] = results[0]
        if readings.shape[1] > 1:
            self.partials.add_into([readings[:, 1:]], results[1 + len(sampled) :], values)
        return readings

    def transposed(
        self,
        placed: Sequence["Interpolation"],
        arrays: Mapping[str, Floats],
        values: Values,
        weights: Floats,
        seeds: Mapping[str, Floats],
    ) -> Floats:
        """Adds what weights on the readings mean for the fields to `seeds`, and returns their direct share."""
        sampled = [interpolate(arrays[jet.field]) for jet, interpolate in zip(self.jet_variables, placed)]
        results = self._evaluated(sampled, values)
        for jet, interpolation, slope in zip(self.jet_variables, placed, results[1:]):
            interpolation.add_transposed(weights * np.reshape(slope, (-1, 1)), seeds[jet.field])
        return self.partials.contract([weights], results[1 + len(sampled) :], values)

    def _evaluated(self, sampled: Sequence[Floats], values: Values) -> list[Floats]:
        return self.kernel(*self.observed.points.values(), *(part[:, 0] for part in sampled), parameters=values)


class Interpolation:
    """One jet variable at scattered points. Only each axis's weights are kept, so a million take little room."""

    def __init__(self, axes: Mapping[str, Axis], jet: JetVariable, observed: Observed) -> None:
        self.count, self.axes, at = len(observed.rows), list(axes.values()), dict(jet.at)
        places = [np.full(self.count, at[name]) if name in at else observed.points[name] for name in axes]
        orders = [jet.order(name) for name in axes]
        if len(axes) == 1:
            self.stencil = self.axes[0].stencil(places[0], orders[0])
        elif axes:
            cells, weights = zip(*(axis.weights(place, order) for axis, place, order in zip(self.axes, places, orders)))
            keys = np.ravel_multi_index(cells, [axis.cells for axis in self.axes])
            self.order = np.argsort(keys, kind="stable")
            self.weights = [part[self.order] for part in weights]
            step = max(_CHUNK_VALUES // prod(part.shape[1] for part in weights), 1)
            cuts = np.union1d(np.flatnonzero(np.diff(keys[self.order])) + 1, np.arange(0, self.count, step))
            self.groups = []
            for start, end in zip(cuts.tolist(), [*cuts[1:].tolist(), self.count]):
                corner = [(int(cell[self.order[start]]), part.shape[1]) for cell, part in zip(cells, weights)]
                self.groups.append((slice(start, end), tuple(slice(c * n, (c + 1) * n) for c, n in corner)))

    def __call__(self, array: Floats) -> Floats:
        if len(self.axes) < 2:
            return self.stencil.apply(array, 0) if self.axes else np.tile(array, (self.count, 1))
        result = np.empty((self.count, array.shape[-1]))
        for points, cell, weights in self._by_cell():
            result[points] = weights @ array[cell].reshape(-1, array.shape[-1])
        return result

    def add_transposed(self, at_points: Floats, array: Floats) -> None:
        if not self.axes:
            array += at_points.sum(0)
        elif len(self.axes) == 1:
            points, nodes, entries = self.stencil.entries
            array += sparse.csr_array((entries, (nodes, points)), shape=(len(array), self.count)) @ at_points
        else:
            for points, cell, weights in self._by_cell():
                array[cell] += (weights.T @ at_points[points]).reshape(array[cell].shape)

    def _by_cell(self) -> Iterator[tuple[np.ndarray, tuple[slice, ...], Floats]]:
        for rows, cell in self.groups:
            yield self.order[rows], cell, reduce(_row_products, [part[rows] for part in self.weights])


def _row_products(left: Floats, right: Floats) -> Floats:
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), -1)
