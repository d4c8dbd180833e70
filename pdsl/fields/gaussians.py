"""One hidden layer of Gaussian units, with exact derivatives of any order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import comb, pi
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from pdsl.fields.formula import Order
from pdsl.fields.network import Network

_ENTRIES_IN_CACHE = 2**15
_ENTRIES_ON_ACCELERATOR = 2**24
_LEAST_EXPONENT = -90.0  # keeps products of tails clear of the slow subnormal numbers


@dataclass(frozen=True, eq=False)
class Gaussians(Network):
    """The sum over units of weight * exp(-|sharpness * (x - centre)|^2). Only the output weights count as weights.

    `centres` and `sharpness` have a row per unit. In a coordinate with a period, the distance from the centre is the
    chord of the circle of that circumference, so the network is exactly periodic. Other coordinates have period 0.
    """

    kind: ClassVar[str] = "gaussians"
    centres: Tensor
    sharpness: Tensor
    weights: Tensor
    periods: tuple[float, ...]

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        values = points.new_empty(len(orders), len(points))
        for rows, units, ratios in self._blocks(points, orders):
            for index, order in enumerate(orders):
                values[index, rows] = _scaled(units, ratios, order) @ self.weights
        return values

    def jacobian(self, points: Tensor, orders: Sequence[Order], coefficients: Tensor) -> Tensor:
        columns = points.new_empty(len(points), len(self.weights))
        for rows, units, ratios in self._blocks(points, orders):
            first, *others = (_scaled(c[:, None], ratios, order) for c, order in zip(coefficients[:, rows], orders))
            torch.mul(units, sum(others, first), out=columns[rows])
        return columns

    def with_weights(self, weights: Tensor) -> Self:
        return replace(self, weights=weights)

    def subset(self, units: Tensor) -> Self:
        return replace(self, centres=self.centres[units], sharpness=self.sharpness[units], weights=self.weights[units])

    def joined(self, other: "Gaussians") -> Self:
        centres, sharpness, weights = map(torch.cat, zip(self.to_parts()[1], other.to_parts()[1]))
        return replace(self, centres=centres, sharpness=sharpness, weights=weights)

    def to_parts(self) -> tuple[dict[str, Any], list[Tensor]]:
        return {"periods": list(self.periods)}, [self.centres, self.sharpness, self.weights]

    @classmethod
    def from_parts(cls, settings: Mapping[str, Any], arrays: Sequence[Tensor]) -> Self:
        centres, sharpness, weights = arrays
        return cls(centres, sharpness, weights, tuple(settings["periods"]))

    def _blocks(self, points: Tensor, orders: Sequence[Order]) -> Iterator[tuple[slice, Tensor, list[list[Tensor]]]]:
        """For a few points at a time: the units' values, and along each axis their derivatives over their values."""
        entries = _ENTRIES_IN_CACHE if points.device.type == "cpu" else _ENTRIES_ON_ACCELERATOR
        step = max(1, entries // max(1, len(self.weights)))
        axes = [
            _Axis(centres, sharpness, period, max(order[axis] for order in orders))
            for axis, (centres, sharpness, period) in enumerate(zip(self.centres.T, self.sharpness.T, self.periods))
        ]
        for start in range(0, len(points), step):
            block = points[start : start + step]
            exponent = block.new_zeros(len(block), len(self.weights))
            ratios = []
            for axis, x in zip(axes, block.split(1, 1)):
                distance, along = axis.at(x)
                exponent.addcmul_(distance, distance, value=-1)
                ratios.append(along)
            yield slice(start, start + step), exponent.clamp_(min=_LEAST_EXPONENT).exp_(), ratios


class _Axis:
    """The factor exp(-distance^2) of every unit along one coordinate."""

    def __init__(self, centres: Tensor, sharpness: Tensor, period: float, highest: int) -> None:
        self.centres, self.sharpness, self.highest = centres.contiguous(), sharpness.contiguous(), highest
        self.slope, self.curvature = -2 * self.sharpness, -2 * self.sharpness.square()
        self.frequency = pi / period if period else 0.0
        if period:
            angle = self.frequency * self.centres
            self.turn = torch.stack([angle.cos(), angle.sin()]) * (self.sharpness / self.frequency)

    def at(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The distance, and the first to the highest derivative of the factor over the factor itself."""
        distance, exponent = self._periodic(x) if self.frequency else self._straight(x)
        ratios: list[Tensor] = []
        for n in range(self.highest):
            ratio = exponent[n] if n < len(exponent) else None
            for j in range(min(n, len(exponent))):
                pair = exponent[j], ratios[n - j - 1]
                ratio = torch.mul(*pair) if ratio is None else torch.addcmul(ratio, *pair, value=comb(n, j))
            assert ratio is not None
            ratios.append(ratio)
        return distance, ratios

    def _straight(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        distance = (x - self.centres).mul_(self.sharpness)
        return distance, [distance * self.slope, self.curvature] if self.highest else []

    def _periodic(self, x: Tensor) -> tuple[Tensor, list[Tensor]]:
        sine, cosine = torch.sin(self.frequency * x), torch.cos(self.frequency * x)
        distance = torch.cat([sine, -cosine], 1) @ self.turn
        if not self.highest:
            return distance, []
        exponent = [(torch.cat([cosine, sine], 1).mul_(-2 * self.frequency) @ self.turn).mul_(distance)]
        if self.highest > 1:
            exponent.append(torch.addcmul(self.curvature, distance, distance, value=4 * self.frequency**2))
        while len(exponent) < self.highest:
            exponent.append(-4 * self.frequency**2 * exponent[-2])
        return distance, exponent


def _scaled(values: Tensor, ratios: list[list[Tensor]], order: Order) -> Tensor:
    for along, count in zip(ratios, order):
        if count:
            values = values * along[count - 1]
    return values
