"""A radial basis function network: one hidden layer of anisotropic Gaussian units, with exact derivatives.

Broomhead and Lowe, Multivariable functional interpolation and adaptive networks, Complex Systems 2 (1988).
A unit is a product of one factor for each coordinate, so any derivative of it is the unit itself times a product of
ratios, one for each coordinate. Only those ratios are computed.

`points` are (points, coordinates). An `Order` names a derivative by its count of differentiations in each coordinate. A
unit's sharpness is one over its width along a coordinate. Its drift is the velocity of its centre, by which it can
follow a travelling wave, and the clock is the coordinate that serves as time for that.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from math import comb, e, log2, pi
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from pdsl.fields.formula import Order
from pdsl.fields.network import Network

# Points times units in one block of work: what stays in a processor's cache, or what keeps an accelerator busy.
_ENTRIES_IN_CACHE = 2**15
_ENTRIES_ON_ACCELERATOR = 2**24
_BITS = log2(e)  # powers of two are twice as quick as those of e
_LEAST_EXPONENT = -130.0  # of two; it keeps products of tails clear of the slow subnormal numbers


@dataclass(frozen=True, eq=False)
class Gaussians(Network):
    """The sum over units of weight * exp(-|sharpness * (x - centre)|^2). Only the output weights count as weights.

    `centres` and `sharpness` have a row per unit. In a coordinate with a period, the distance from the centre is the
    chord of the circle of that circumference, so the network is exactly periodic. Other coordinates have period 0.
    With `drifts`, each centre moves at that velocity as the coordinate numbered `clock` passes. They are zero
    along that coordinate and along periodic ones.
    """

    kind: ClassVar[str] = "gaussians"
    centres: Tensor
    sharpness: Tensor
    weights: Tensor
    periods: tuple[float, ...]
    drifts: Tensor | None = None
    clock: int = 0

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The network's derivatives of these orders, as (orders, points)."""
        blocks = [
            torch.stack([(units if ratio is None else units * ratio) @ self.weights for ratio in ratios])
            for _, units, ratios in self._blocks(points, orders)
        ]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)

    def jacobian(self, points: Tensor, orders: Sequence[Order], coefficients: Tensor) -> Tensor:
        """The derivative by the weights of `(coefficients * jet).sum(0)`, as (points, units).

        `coefficients` is (orders, points), and so stands for a linear differential operator that is applied to each
        unit.
        """
        columns = points.new_empty(points.shape[0], self.weights.shape[0])
        for rows, units, ratios in self._blocks(points, orders):
            total = torch.zeros_like(units)
            for coefficient, ratio in zip(coefficients[:, rows, None].unbind(), ratios):
                total = total.add_(coefficient) if ratio is None else total.addcmul_(ratio, coefficient)
            torch.mul(units, total, out=columns[rows])
        return columns

    def with_weights(self, weights: Tensor) -> Self:
        return replace(self, weights=weights)

    def subset(self, units: Tensor) -> Self:
        """The network of only those units that a mask or a list of numbers selects."""
        settings, arrays = self.saved()
        return self.restored(settings, [array[units] for array in arrays])

    def joined(self, other: "Gaussians") -> Self:
        """The network with the units of both. Where only one of the two has drifts, the other's units stand still."""
        drifting = self if self.drifts is not None else other
        settings, arrays = drifting.saved()
        parts = [[*part.saved()[1], torch.zeros_like(part.centres)][: len(arrays)] for part in (self, other)]
        return self.restored(settings, [torch.cat(pair) for pair in zip(*parts)])

    def saved(self) -> tuple[dict[str, Any], list[Tensor]]:
        """The settings as JSON and the arrays, each with a row for each unit, from which `restored` builds it again."""
        settings = {"periods": list(self.periods)}
        arrays = [self.centres, self.sharpness, self.weights]
        if self.drifts is None:
            return settings, arrays
        return {**settings, "clock": self.clock}, [*arrays, self.drifts]

    @classmethod
    def restored(cls, settings: Mapping[str, Any], arrays: Sequence[Tensor]) -> Self:
        """The network that `saved` took apart. It has drifts only if the settings name a clock."""
        centres, sharpness, weights = arrays[:3]
        drifts = arrays[3] if "clock" in settings else None
        return cls(centres, sharpness, weights, tuple(settings["periods"]), drifts, settings.get("clock", 0))

    @cached_property
    def _axes(self) -> list["_GaussianFactor"]:
        """The units' factor along each coordinate."""
        return list(map(_GaussianFactor, self.centres.T.contiguous().unbind(), self.sharpness.T.unbind(), self.periods))

    @cached_property
    def _drifts(self) -> dict[int, Tensor]:
        """The units' velocities, for each axis along which any of them moves."""
        columns = () if self.drifts is None else self.drifts.T.contiguous().unbind()
        return {axis: drift for axis, drift in enumerate(columns) if drift.any()}

    def _blocks(self, points: Tensor, orders: Sequence[Order]) -> Iterator[tuple[slice, Tensor, list[Tensor | None]]]:
        """Yields, for a few points at a time, their rows, the units' values there, and a ratio for each order.

        A ratio is that derivative of each unit over its value, as (points, units). None stands for a ratio of 1.
        """
        count = self.weights.shape[0]
        entries = _ENTRIES_IN_CACHE if points.is_cpu else _ENTRIES_ON_ACCELERATOR
        step = max(1, entries // max(1, count))
        clock = self.clock
        drifts = self._drifts
        # A derivative in time turns into one along each axis of drift.
        highest = [max(o[axis] + (axis in drifts) * o[clock] for o in orders) for axis in range(len(self.periods))]
        for start in range(0, points.shape[0] or 1, step):
            places = list(points[start : start + step, :, None].unbind(1))
            exponent = points.new_zeros(min(step, points.shape[0] - start), count)
            if drifts:
                since = places[clock] - self._axes[clock].centres
                places = [x.addcmul(since, drifts[i], value=-1) if i in drifts else x for i, x in enumerate(places)]
            along = [axis.ratios(x, top, exponent) for axis, x, top in zip(self._axes, places, highest)]
            ratios = [self._ratio(along, o, o[clock] if drifts else 0) if any(o) else None for o in orders]
            yield slice(start, start + step), exponent.clamp_(min=_LEAST_EXPONENT).exp2_(), ratios

    def _ratio(self, along: list[list[Tensor]], order: Order, fixed: int) -> Tensor:
        """A derivative of each unit over its value, from the ratios `along` each axis in the unit's moving frame.

        `fixed` of the derivatives by the clock are still to be taken at a fixed place. Each is the one in the moving
        frame, less the drift times the derivative in space.

        `along[axis][n - 1]` is the ratio for the n-th derivative along that axis.
        """
        if not fixed:
            return reduce(torch.mul, [ratios[count - 1] for ratios, count in zip(along, order) if count])
        total = self._ratio(along, order, fixed - 1)
        for axis, drift in self._drifts.items():
            turned = tuple(count + (i == axis) - (i == self.clock) for i, count in enumerate(order))
            total = torch.addcmul(total, self._ratio(along, turned, fixed - 1), drift, value=-1)
        return total


class _GaussianFactor:
    """The factor exp(-distance^2) of every unit along one coordinate."""

    def __init__(self, centres: Tensor, sharpness: Tensor, period: float) -> None:
        """Takes an entry for each unit in `centres` and `sharpness`. A `period` of 0 means that there is none."""
        self.centres = centres
        self.curvature = sharpness.square().mul_(-2)  # the second derivative of -distance^2
        self.frequency = pi / period if period else 0.0
        if period:
            angle = self.frequency * centres
            # The distance is sharpness * sin(frequency * (x - centre)) / frequency. With this, the formula for the sine
            # of a difference gives it for all points and units as one matrix product.
            self.turn = torch.stack([angle.cos(), angle.sin()]) * (sharpness / self.frequency)

    def ratios(self, x: Tensor, highest: int, exponent: Tensor) -> list[Tensor]:
        """The factor's derivatives at x over the factor itself, from the first to the highest.

        For exp(g) they are the complete Bell polynomials of g's derivatives, which follow a recurrence. The factor's
        own logarithm, to base 2, is added to `exponent` in place.
        """
        slopes = self._periodic(x, highest, exponent) if self.frequency else self._straight(x, exponent)
        ratios: list[Tensor] = []
        for n in range(highest):
            ratio = slopes[n] if n < len(slopes) else None
            for j in range(min(n, len(slopes))):
                pair = slopes[j], ratios[n - j - 1]
                ratio = torch.mul(*pair) if ratio is None else torch.addcmul(ratio, *pair, value=comb(n, j))
            assert ratio is not None
            ratios.append(ratio)
        return ratios

    def _straight(self, x: Tensor, exponent: Tensor) -> list[Tensor]:
        """The two derivatives of -distance^2 that are not zero. Its value is added to `exponent`."""
        gap = x - self.centres
        slope = gap * self.curvature
        exponent.addcmul_(gap, slope, value=_BITS / 2)
        return [slope, self.curvature]

    def _periodic(self, x: Tensor, highest: int, exponent: Tensor) -> list[Tensor]:
        """The derivatives of -distance^2, where the distance is a chord. Its value is added to `exponent`."""
        sine, cosine = torch.sin(self.frequency * x), torch.cos(self.frequency * x)
        distance = torch.cat([sine, -cosine], 1) @ self.turn
        exponent.addcmul_(distance, distance, value=-_BITS)
        if not highest:
            return []
        slopes = [(torch.cat([cosine, sine], 1).mul_(-2 * self.frequency) @ self.turn).mul_(distance)]
        if highest > 1:
            slopes.append(torch.addcmul(self.curvature, distance, distance, value=4 * self.frequency**2))
        while len(slopes) < highest:
            slopes.append(-4 * self.frequency**2 * slopes[-2])
        return slopes
