"""A field as networks of space alone, whose weights change with time.

This is the result of an evolutional network, whose weights are marched in time steps. Each step keeps the weights at a
few instants, its nodes. An epoch is a run of steps with one architecture of the network. A jet is an array of
derivatives, with a row for each `Order` (a count of differentiations in each coordinate) and a column for each point.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pdsl.fields.base import Field, Floats, Record
from pdsl.fields.formula import Formula, Order
from pdsl.fields.network import described, leibniz, order_of, packed, unpacked
from pdsl.fields.perceptron import Perceptron
from pdsl.fields.tensor_product import TensorProductNetwork
from pdsl.language.statement import TIME
from pdsl.numerics.polynomials import Nodes, basis

_NETWORKS: dict[str, type[TensorProductNetwork | Perceptron]] = {
    TensorProductNetwork.kind: TensorProductNetwork,
    Perceptron.kind: Perceptron,
}
_POINTS_AT_ONCE = 4096  # bounds the memory of an evaluation
_UNITS_BETWEEN_BREAKS = 4  # over so few, a field varies little


@dataclass(frozen=True)
class WeightHistory:
    """The steps that one network took. `weights` is indexed by step, node within the step, and weight."""

    network: TensorProductNetwork | Perceptron
    weights: Tensor

    def moved(self, device: str) -> "WeightHistory":
        """The same history with its arrays on that torch device."""
        settings, arrays = self.network.saved()
        return WeightHistory(self.network.restored(settings, [a.to(device) for a in arrays]), self.weights.to(device))


@dataclass(frozen=True, eq=False)
class EvolvingField(Field):
    """The field `known + factor * network`, where `known` and `factor` are closed formulas.

    `times` are the ends of all steps, and `nodes` lie on [-1, 1] in each. Within a step, the network's outputs at the
    nodes are interpolated in time by a polynomial.
    """

    kind: ClassVar[str] = "evolving"
    coordinates: tuple[str, ...]
    known: Formula
    factor: Formula
    times: Floats
    nodes: Nodes
    epochs: tuple[WeightHistory, ...]

    def at(self, points: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        """A derivative at scattered points, given as one flat array for each coordinate."""
        places = self._tensor(np.stack(points, 1))
        values = self.known.jet(places, [order_of(derivative, self.coordinates)])[0].cpu().numpy()
        for step, rows, shares in self._steps_at(points[self._time], derivative):
            values[rows] += (shares.T * self._at_nodes(step, places[self._tensor(rows).long()], derivative)).sum(0)
        return values

    def on_grid(self, axes: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        """A derivative on the product of the `axes`. The network is evaluated once for all the times in a step."""

        def mesh(axes: Sequence[Floats]) -> Tensor:
            return self._tensor(np.stack([part.ravel() for part in np.meshgrid(*axes, indexing="ij")], 1))

        known = self.known.jet(mesh(axes), [order_of(derivative, self.coordinates)])[0]
        values = known.cpu().numpy().reshape([len(axis) for axis in axes])
        by_time = np.moveaxis(values, self._time, 0)
        space = mesh([axis[:1] if index == self._time else axis for index, axis in enumerate(axes)])
        for step, rows, shares in self._steps_at(axes[self._time], derivative):
            by_time[rows] += (shares @ self._at_nodes(step, space, derivative)).reshape(-1, *by_time.shape[1:])
        return values

    def breaks(self, coordinate: str) -> Floats:
        """The ends of the steps in time, and in space the centres of some of the last network's units.

        Quadrature and sampling cut their intervals there. Only a tensor-product network has such centres: those of the
        Gaussian basis functions (units) along each axis, which are its `branches`.
        """
        network = self.epochs[-1].network
        if coordinate == TIME:
            return self.times[1:-1]
        if not isinstance(network, TensorProductNetwork):
            return np.empty(0)
        axis = [name for name in self.coordinates if name != TIME].index(coordinate)
        centres = network.branches[axis].centres.cpu().numpy()[::_UNITS_BETWEEN_BREAKS]
        lower, upper = self.known.statement.domain[coordinate]
        return centres[(centres > lower) & (centres < upper)]

    def saved(self) -> Record:
        """The field as plain data, with the arrays of all epochs packed into one.

        `described` notes a network's kind, settings and the shapes of its arrays, by which `numbers` is split again.
        """
        epochs, tensors = [], []
        for epoch in self.epochs:
            settings, arrays = epoch.network.saved()
            tensors += [*arrays, epoch.weights]
            epochs.append(described(epoch.network.kind, settings, [*arrays, epoch.weights]))
        saved = {"known": self.known.saved(), "factor": self.factor.saved(), "nodes": self.nodes, "epochs": epochs}
        return Record(self.kind, saved, {"times": self.times, "numbers": packed(tensors)})

    @classmethod
    def restored(cls, record: Record) -> Self:
        """The field that `saved` gave this record of."""
        saved = record.settings
        epochs = [
            WeightHistory(_NETWORKS[epoch["kind"]].restored(epoch["settings"], arrays), weights)
            for epoch, (*arrays, weights) in zip(saved["epochs"], unpacked(record.arrays["numbers"], saved["epochs"]))
        ]
        known, factor = Formula.restored(saved["known"]), Formula.restored(saved["factor"])
        return cls(known.coordinates, known, factor, record.arrays["times"], tuple(saved["nodes"]), tuple(epochs))

    @cached_property
    def _time(self) -> int:
        """The position of time among the coordinates."""
        return self.coordinates.index(TIME)

    @cached_property
    def _steps(self) -> list[tuple[TensorProductNetwork | Perceptron, Tensor]]:
        """For each step, its network and the weights at its nodes."""
        return [(epoch.network, weights) for epoch in self.epochs for weights in epoch.weights]

    def _tensor(self, values: Floats | NDArray[np.intp]) -> Tensor:
        return self.epochs[0].weights.new_tensor(values)

    def _steps_at(self, times: Floats, derivative: tuple[str, ...]) -> Iterator[tuple[int, NDArray[np.intp], Floats]]:
        """Yields each step that holds some of the times, which those are, and their interpolation weights.

        The weights have a column for each node of the step, and give the derivative in time that is asked for.
        """
        steps = np.searchsorted(self.times[1:-1], times)
        order = derivative.count(TIME)
        for step in np.unique(steps):
            rows = np.flatnonzero(steps == step)
            start, end = self.times[step : step + 2]
            slope = 2 / (end - start)
            yield int(step), rows, basis(self.nodes, (times[rows] - start) * slope - 1, order) * slope**order

    def _at_nodes(self, step: int, places: Tensor, derivative: tuple[str, ...]) -> Floats:
        """The derivative in space of `factor * network`, by the product rule, as (nodes of the step, places).

        `places` is (places, coordinates). `leibniz` gives each term's multiplicity and the two factors' derivatives,
        and `network.jets` a jet for each row of weights.
        """
        network, weights = self._steps[step]
        terms = leibniz(order_of([name for name in derivative if name != TIME], self.coordinates))
        space = [axis for axis in range(len(self.coordinates)) if axis != self._time]
        orders: list[Order] = [tuple(second[axis] for axis in space) for _, _, second in terms]
        parts = []
        for some in places.split(_POINTS_AT_ONCE):
            factors = self.factor.jet(some, [first for _, first, _ in terms])
            factors *= some.new_tensor([count for count, _, _ in terms])[:, None]
            parts.append((factors * network.jets(some[:, space], orders, weights)).sum(1))
        return torch.cat(parts, 1).cpu().numpy()
