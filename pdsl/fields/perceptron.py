"""A multilayer perceptron whose derivatives travel forward with its values, in one matrix product a layer.

This is Taylor-mode automatic differentiation: Griewank and Walther, Evaluating Derivatives (SIAM, 2nd edition, 2008),
chapter 13. A channel is one derivative of a layer's signal.

An `Order` names a derivative by its count of differentiations in each coordinate, and `closure` adds all lower
derivatives to a list of them, with the value first. `points` are (points, coordinates). A jet is an array of
derivatives, as (orders, points), and a layer's signal is (channels, points, units).

`raised` adds differentiations along an axis to an `Order`, or removes them.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from math import pi
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from pdsl.fields.formula import Order, raised
from pdsl.fields.network import Network, closure

# The slope of these activations is a polynomial in their value, and so is every higher derivative.
_SLOPES = {"tanh": Polynomial([1, 0, -1]), "sigmoid": Polynomial([0, 1, -1])}
_BIAS_DEVIATION = 0.3  # of the first biases, which spreads the units' transitions over the scaled inputs


@dataclass(frozen=True)
class Inputs:
    """Maps each coordinate's interval to [-1, 1], or if it is periodic to the cosine and sine of an angle."""

    bounds: tuple[tuple[float, float], ...]
    periodic: tuple[bool, ...]

    @property
    def width(self) -> int:
        """The number of inputs that a network gets."""
        return len(self.bounds) + sum(self.periodic)

    def saved(self) -> dict[str, Any]:
        return {"bounds": [list(ends) for ends in self.bounds], "periodic": list(self.periodic)}

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> Self:
        return cls(tuple((lower, upper) for lower, upper in saved["bounds"]), tuple(saved["periodic"]))

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The derivatives of the inputs by the coordinates, indexed by derivative, point and input."""
        return torch.stack([torch.stack(self._columns(points, order), -1) for order in orders])

    def _columns(self, points: Tensor, order: Order) -> list[Tensor]:
        """One derivative of each input at the points."""
        columns = []
        for x, (lower, upper), periodic, count in zip(points.unbind(-1), self.bounds, self.periodic, order):
            slope = 2 / (upper - lower)
            own = count == sum(order)  # a derivative by any other coordinate is zero
            scaled = (x - (lower + upper) / 2) * slope
            if periodic:
                angle = pi * (scaled + count / 2)
                factor = own * (pi * slope) ** count
                columns += [factor * angle.cos(), factor * angle.sin()]
            else:
                columns.append(torch.full_like(x, slope * (own and count == 1)) if any(order) else scaled)
        return columns


@dataclass(frozen=True, eq=False)
class Perceptron(Network):
    """`size` times a stack of dense layers. `weights` holds each layer's matrix, row by row, and then its bias.

    `size` is the field's typical magnitude, and `hidden` the number of units in each hidden layer.
    """

    kind: ClassVar[str] = "perceptron"
    inputs: Inputs
    hidden: tuple[int, ...]
    activation: str
    size: float
    weights: Tensor

    @classmethod
    def drawn(
        cls,
        inputs: Inputs,
        hidden: Sequence[int],
        activation: str,
        size: float,
        random: np.random.Generator,
        device: str,
    ) -> Self:
        """A network with random weights, whose variance is one over the number of a layer's inputs."""
        layers = [
            np.concatenate([random.normal(0, before**-0.5, before * after), random.normal(0, _BIAS_DEVIATION, after)])
            for before, after in pairwise((inputs.width, *hidden, 1))
        ]
        return cls(inputs, tuple(hidden), activation, size, torch.tensor(np.concatenate(layers), device=device))

    def widened(self, hidden: Sequence[int], random: np.random.Generator) -> Self:
        """The same function with `hidden` units in each layer. New units are random, and have no effect on old ones."""
        wider = self.drawn(self.inputs, hidden, self.activation, self.size, random, str(self.weights.device))
        for (matrix, bias), (old_matrix, old_bias) in zip(wider._layers(), self._layers()):
            rows, columns = old_matrix.shape
            matrix[:rows] = 0
            matrix[:rows, :columns] = old_matrix
            bias[:rows] = old_bias
        return wider

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The network's derivatives of these orders at the points, as (orders, points)."""
        return self._forward(points, orders)

    def jets(self, points: Tensor, orders: Sequence[Order], weights: Tensor) -> Tensor:
        """A jet for each row of `weights`."""
        return torch.stack([self.with_weights(row).jet(points, orders) for row in weights])

    def jacobian(self, points: Tensor, orders: Sequence[Order], coefficients: Tensor) -> Tensor:
        """The derivative by the weights of `(coefficients * jet).sum(0)`, as (points, weights)."""
        # Each row depends on its own point alone, so one backward pass gives every row's sensitivity to each layer.
        tape: list[tuple[Tensor, Tensor]] = []
        with torch.enable_grad():
            values = self._forward(points, orders, tape)
            sensitivities = torch.autograd.grad(values, [sums for _, sums in tape], coefficients)
        columns = []
        for (incoming, _), sensitivity in zip(tape, sensitivities):
            by_matrix = torch.bmm(sensitivity.permute(1, 2, 0), incoming.detach().permute(1, 0, 2))
            columns += [by_matrix.flatten(1), sensitivity[0]]
        return torch.cat(columns, 1)

    def with_weights(self, weights: Tensor) -> Self:
        return replace(self, weights=weights)

    def saved(self) -> tuple[dict[str, Any], list[Tensor]]:
        """The architecture as JSON and the weights, from which `restored` builds the network again."""
        settings = {"hidden": list(self.hidden), "activation": self.activation, "size": self.size}
        return self.inputs.saved() | settings, [self.weights]

    @classmethod
    def restored(cls, settings: Mapping[str, Any], arrays: Sequence[Tensor]) -> Self:
        """The network that `saved` took apart."""
        inputs = Inputs.restored(settings)
        return cls(inputs, tuple(settings["hidden"]), settings["activation"], settings["size"], arrays[0])

    def _layers(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's matrix and bias, as views of `weights`."""
        shapes = list(pairwise((self.inputs.width, *self.hidden, 1)))
        parts = self.weights.split([count for before, after in shapes for count in (before * after, after)])
        return [(matrix.view(len(bias), -1), bias) for matrix, bias in zip(parts[::2], parts[1::2])]

    def _forward(
        self, points: Tensor, orders: Sequence[Order], tape: list[tuple[Tensor, Tensor]] | None = None
    ) -> Tensor:
        """The jet at the points. Each layer's input and weighted sums are appended to `tape`, if it is given."""
        channels = closure(tuple(orders))
        signal = self.inputs.jet(points, channels)
        for depth, (matrix, bias) in enumerate(self._layers()):
            incoming = _activated(signal, channels, self.activation) if depth else signal
            signal = incoming @ matrix.T
            signal[0] += bias
            if tape is not None:
                tape.append((incoming, signal.requires_grad_()))
        return self.size * torch.stack([signal[channels.index(order), :, 0] for order in orders])


def _activated(sums: Tensor, channels: tuple[Order, ...], activation: str) -> Tensor:
    """The channels of activation(sums), from those of the sums, by Faà di Bruno's formula."""
    inner = dict(zip(channels, sums.unbind()))
    outer = _derivatives(inner[channels[0]], activation, sum(channels[-1]))
    results = []
    for order in channels:
        terms = []
        for blocks, count in _partitions(order):
            term = outer[len(blocks)] if count == 1 else count * outer[len(blocks)]
            for block in blocks:
                term = term * inner[block]
            terms.append(term)
        results.append(sum(terms[1:], terms[0]))
    return torch.stack(results)


def _derivatives(x: Tensor, activation: str, highest: int) -> list[Tensor]:
    """The activation's value at x and its derivatives, up to the highest."""
    if activation == "sin":
        return [torch.sin(x + n * pi / 2) for n in range(highest + 1)]
    value = torch.sigmoid(x) if activation == "sigmoid" else 2 * torch.sigmoid(2 * x) - 1  # thrice as fast as tanh
    results = [value]
    for n in range(1, highest + 1):
        *lower, top = _polynomial(activation, n)
        result = top * value
        for coefficient in reversed(lower[1:]):
            result = (result + coefficient if coefficient else result) * value
        results.append(result + lower[0] if lower[0] else result)
    return results


@cache
def _polynomial(activation: str, order: int) -> tuple[float, ...]:
    """The coefficients, lowest first, of an activation's derivative as a polynomial in its value."""
    slope = _SLOPES[activation]
    polynomial = slope if order == 1 else Polynomial(_polynomial(activation, order - 1)).deriv() * slope
    return tuple(map(float, polynomial.coef.real))


@cache
def _partitions(order: Order) -> tuple[tuple[tuple[Order, ...], int], ...]:
    """The terms of Faà di Bruno's formula: each partition of a derivative into lower ones, with its multiplicity.

    The derivative of f(g) is the sum, over partitions into k blocks, of f's k-th derivative times each block's of g.
    """
    if not any(order):
        return (((), 1),)
    axis = next(axis for axis, count in enumerate(order) if count)

    ways: Counter[tuple[Order, ...]] = Counter()
    for blocks, count in _partitions(raised(order, axis, -1)):
        for index, block in enumerate((*blocks, (0,) * len(order))):
            ways[tuple(sorted((*blocks[:index], raised(block, axis), *blocks[index + 1 :])))] += count
    return tuple(ways.items())
