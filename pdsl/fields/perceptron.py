"""A multilayer perceptron whose derivatives travel forward with its values, in one matrix product a layer.

This is Taylor-mode automatic differentiation: Griewank and Walther, Evaluating Derivatives (SIAM, 2nd edition, 2008),
chapter 13. A channel is one derivative of a layer's signal.

An `Order` names a derivative by its count of differentiations in each coordinate, and `closure` adds all lower
derivatives to a list of them, with the value first. `points` are (points, coordinates). A jet is an array of
derivatives, as (orders, points), and a layer's signal is (channels, units, points). The sensitivities that
give a Jacobian travel backward by the transpose of the same rules, without autograd.

`raised` adds differentiations along an axis to an `Order`, or removes them.
"""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from math import pi
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.polynomial import Polynomial
from torch import Tensor

from pdsl.fields.formula import Order, raised
from pdsl.fields.network import Network, Sampled, closure, leibniz

# The slope of these activations is a polynomial in their value, and so is every higher derivative.
_SLOPES = {"tanh": Polynomial([1, 0, -1]), "sigmoid": Polynomial([0, 1, -1])}
_MILDER = 0.5  # times the inner matrices, and the biases' inverse: a third fewer steps on Poisson's equation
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


class _Layer(NamedTuple):
    """What the backward pass needs of a layer. Its `incoming` signal is the activation of the `sums` before it."""

    matrix: Tensor
    incoming: Tensor
    sums: Tensor
    slopes: list[Tensor]  # the activation's value and derivatives at those sums; the first layer has none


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
        for (matrix, bias), (old_matrix, old_bias) in zip(wider._layers(wider.weights), self._layers(self.weights)):
            rows, columns = old_matrix.shape
            matrix[:rows] = 0
            matrix[:rows, :columns] = old_matrix
            bias[:rows] = old_bias
        return wider

    def silenced(self) -> Self:
        """The network with zeros in its output layer. It is zero everywhere, and its hidden units are as they were."""
        weights = self.weights.clone()
        weights[-1 - self.hidden[-1] :] = 0
        return self.with_weights(weights)

    def mild(self) -> Self:
        """The silenced network with gentler units, from which Levenberg-Marquardt reaches a smooth function sooner."""
        mild = self.silenced()
        for depth, (matrix, bias) in enumerate(mild._layers(mild.weights)):
            matrix *= _MILDER if depth else 1
            bias /= _MILDER
        return mild

    def on(self, inputs: Inputs) -> Self:
        """The same function with its coordinates scaled to other intervals. A periodic one must keep its own."""
        moved = replace(self, inputs=inputs, weights=self.weights.clone())
        matrix, bias = moved._layers(moved.weights)[0]
        column = 0
        for (lower, upper), (first, last), periodic in zip(self.inputs.bounds, inputs.bounds, inputs.periodic):
            if not periodic:
                bias += matrix[:, column] * ((first + last - lower - upper) / (upper - lower))
                matrix[:, column] *= (last - first) / (upper - lower)
            column += 1 + periodic
        return moved

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The network's derivatives of these orders at the points, as (orders, points)."""
        return self.sampled(points, orders)(self.weights)[0]

    def jets(self, points: Tensor, orders: Sequence[Order], weights: Tensor) -> Tensor:
        """A jet for each row of `weights`."""
        evaluate = self.sampled(points, orders)
        return torch.stack([evaluate(row)[0] for row in weights])

    def jacobian(self, points: Tensor, orders: Sequence[Order], coefficients: Tensor) -> Tensor:
        """The derivative by the weights of `(coefficients * jet).sum(0)`, as (points, weights)."""
        return self.sampled(points, orders)(self.weights)[1](coefficients)

    def sampled(self, points: Tensor, orders: Sequence[Order]) -> Sampled:
        """This architecture at fixed points, whose inputs are computed once."""
        channels = closure(tuple(orders))
        return partial(self._forward, self.inputs.jet(points, channels).mT.contiguous(), channels, tuple(orders))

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

    def _layers(self, weights: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each layer's matrix and bias, as views of `weights`."""
        shapes = list(pairwise((self.inputs.width, *self.hidden, 1)))
        parts = weights.split_with_sizes([count for before, after in shapes for count in (before * after, after)])
        return [(matrix.view(after, -1), bias) for matrix, bias, (_, after) in zip(parts[::2], parts[1::2], shapes)]

    def _forward(
        self, signal: Tensor, channels: tuple[Order, ...], orders: tuple[Order, ...], weights: Tensor
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The jet of these `orders` from the `channels` of the inputs, and what gives its Jacobian."""
        tape = []
        slopes: list[Tensor] = []
        for depth, (matrix, bias) in enumerate(self._layers(weights)):
            sums = signal
            if depth:
                slopes = _derivatives(sums[0], self.activation, sum(channels[-1]))
                signal = _composed(slopes, sums, channels)
            tape.append(_Layer(matrix, signal, sums, slopes))
            signal = torch.bmm(matrix.expand(len(channels), -1, -1), signal)
            signal[0].add_(bias[:, None])
        jet = signal[:, 0] if orders == channels else torch.stack([signal[channels.index(o), 0] for o in orders])
        return self.size * jet, partial(self._backward, tape, channels, orders)

    @torch.no_grad()
    def _backward(
        self, tape: list[_Layer], channels: tuple[Order, ...], orders: tuple[Order, ...], coefficients: Tensor
    ) -> Tensor:
        """The Jacobian. Each row depends on its own point alone, so one backward pass gives all rows."""
        count = coefficients.shape[1]
        if orders != channels:
            spread = coefficients.new_zeros(len(channels), count)
            for order, coefficient in zip(orders, coefficients):
                spread[channels.index(order)].add_(coefficient)
            coefficients = spread
        sensitivity = self.size * coefficients[:, None]
        stop = len(self.weights)
        columns = coefficients.new_empty(stop, count)
        for layer in reversed(tape):
            after, before = layer.matrix.shape
            start = stop - after * (before + 1)
            columns[stop - after : stop] = sensitivity[0]
            by_matrix = columns[start : stop - after].view(after, before, count)
            (left, right), *others = zip(sensitivity[:, :, None].unbind(), layer.incoming.unbind())
            torch.mul(left, right, out=by_matrix)
            for left, right in others:
                by_matrix.addcmul_(left, right)
            stop = start
            if layer.slopes:
                highest = _derivative(layer.sums[0], layer.slopes[0], self.activation, len(layer.slopes))
                slope = _composed([*layer.slopes[1:], highest], layer.sums, channels)
                by_output = torch.bmm(layer.matrix.T.expand(len(channels), -1, -1), sensitivity)
                sensitivity = _product_transposed(slope, by_output, channels)
        return columns.T


def _composed(outer: Sequence[Tensor], sums: Tensor, channels: tuple[Order, ...]) -> Tensor:
    """The channels of f(sums), from those of the sums and the derivatives of f there, by Faà di Bruno's formula."""
    if len(channels) == 1:
        return outer[0][None]
    inner = dict(zip(channels, sums.unbind()))
    # For autograd the channels are apart until the end, since it copies all of a tensor to change a part in place.
    whole = None if sums.requires_grad else outer[1] * sums
    results = [outer[1] * inner[order] for order in channels[1:]] if whole is None else whole.unbind()[1:]
    for order, result in zip(channels[1:], results):
        for (*blocks, last), count in _partitions(order):
            if blocks:
                term = outer[1 + len(blocks)]
                for block in blocks:
                    term = term * inner[block]
                result.addcmul_(term, inner[last], value=count)
    if whole is None:
        return torch.stack([outer[0], *results])
    whole[0] = outer[0]
    return whole


def _product_transposed(factor: Tensor, sensitivity: Tensor, channels: tuple[Order, ...]) -> Tensor:
    """The sensitivity to the channels of g, from that to those of `factor` * g, by the transpose of Leibniz's rule."""
    result = factor[0] * sensitivity
    known, targets = (dict(zip(channels, part.unbind())) for part in (factor, result))
    for order, own in zip(channels, sensitivity.unbind()):
        for count, first, second in leibniz(order):
            if any(first):
                targets[second].addcmul_(known[first], own, value=count)
    return result


def _derivatives(x: Tensor, activation: str, highest: int) -> list[Tensor]:
    """The activation's value at x and its derivatives, up to the highest."""
    if activation == "tanh":
        value = 2 * torch.sigmoid(2 * x) - 1  # twice as fast as tanh
    else:
        value = torch.sigmoid(x) if activation == "sigmoid" else torch.sin(x)
    return [value, *(_derivative(x, value, activation, order) for order in range(1, highest + 1))]


def _derivative(x: Tensor, value: Tensor, activation: str, order: int) -> Tensor:
    """One derivative of the activation at x, where it has that value."""
    if activation == "sin":
        return torch.sin(x + order * pi / 2) if order % 2 else value * (-1) ** (order // 2)
    constant, *lower, top = _polynomial(activation, order)
    result = top * value
    for coefficient in reversed(lower):
        result = (result + coefficient if coefficient else result) * value
    return result + constant if constant else result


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
