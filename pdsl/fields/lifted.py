"""Gaussian units that take one further input, a function of the coordinates, and so can follow a curved layer.

That function is the level, and the layer lies along one of its contours. `points` are (points, coordinates). An `Order`
names a derivative by its count of differentiations in each input, and `closure` adds all lower derivatives to a list of
them.

A unit is one Gaussian basis function, with a centre and a sharpness (one over its width) along each input. The base
class `Gaussians` is a weighted sum of units. The level is a `Formula`, a closed expression. A `jet` is an array of
derivatives, as (orders, points), and `raised` adds differentiations along an axis to an `Order`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from pdsl.fields.formula import Formula, Order, raised
from pdsl.fields.gaussians import Gaussians
from pdsl.fields.network import closure

Product = tuple[tuple[Order, ...], Order]  # derivatives of the level, times one of the units by all their inputs


@dataclass(frozen=True, eq=False)
class LiftedGaussians(Gaussians):
    """The network units(x, level(x)). `centres` and `sharpness` have a last column for the level. No unit drifts."""

    kind: ClassVar[str] = "lifted gaussians"
    level: Formula = field(kw_only=True)

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The derivatives of these orders by the coordinates, through the level too, as (orders, points)."""
        inputs, inner, factors = self._chained(points, orders)
        own = dict(zip(inner, super().jet(inputs, inner)))
        rows = points.new_zeros(len(orders), len(points))
        for row, order, factor in factors:
            rows[row] += factor * own[order]
        return rows

    def jacobian(self, points: Tensor, orders: Sequence[Order], coefficients: Tensor) -> Tensor:
        """The derivative by the weights of `(coefficients * jet).sum(0)`, as (points, units)."""
        inputs, inner, factors = self._chained(points, orders)
        shifted = points.new_zeros(len(inner), len(points))
        for row, order, factor in factors:
            shifted[inner.index(order)] += factor * coefficients[row]
        return super().jacobian(inputs, inner, shifted)

    def subset(self, units: Tensor) -> Self:
        """The network of only those units that a mask or a list of numbers selects, with the same level."""
        return replace(self, centres=self.centres[units], sharpness=self.sharpness[units], weights=self.weights[units])

    def joined(self, other: Gaussians) -> Self:
        """The network with the units of both. The other's must take the same level as their last input."""
        centres, sharpness, weights = map(torch.cat, zip(*(Gaussians.saved(part)[1] for part in (self, other))))
        return replace(self, centres=centres, sharpness=sharpness, weights=weights)

    def saved(self) -> tuple[dict[str, Any], list[Tensor]]:
        """The settings as JSON, with the level's formula, and the arrays of centres, sharpness and weights."""
        settings, arrays = super().saved()
        return settings | {"level": self.level.saved()}, arrays

    @classmethod
    def restored(cls, settings: Mapping[str, Any], arrays: Sequence[Tensor]) -> Self:
        """The network that `saved` took apart. `periods` has each input's period, or 0 if it has none."""
        centres, sharpness, weights = arrays
        return cls(centres, sharpness, weights, tuple(settings["periods"]), level=Formula.restored(settings["level"]))

    def _chained(
        self, points: Tensor, orders: Sequence[Order]
    ) -> tuple[Tensor, list[Order], list[tuple[int, Order, Tensor | int]]]:
        """Applies the chain rule, which writes each derivative in `orders` as a sum over derivatives of plain units.

        Returns the points with the level as a last column, the derivatives of the units that are needed there, and the
        terms of the sums: the row in `orders`, the units' derivative, and its factor.
        """
        below = closure(tuple(orders))
        level = dict(zip(below, self.level.jet(points, below)))
        factors: list[tuple[int, Order, Tensor | int]] = [
            (row, inner, count * prod(level[part] for part in parts))
            for row, order in enumerate(orders)
            for (parts, inner), count in _chain_rule(order).items()
        ]
        inputs = torch.cat([points, level[below[0]][:, None]], 1)
        return inputs, sorted({inner for _, inner, _ in factors}), factors


@cache
def _chain_rule(order: Order) -> Mapping[Product, int]:
    """Faà di Bruno's formula for a derivative of units(x, level(x)): how often each product occurs in it.

    It differentiates each product of the next lower derivative once more along one axis.
    """
    if not any(order):
        return {((), (*order, 0)): 1}
    axis = next(axis for axis, count in enumerate(order) if count)
    slope = raised((0,) * len(order), axis)
    products = Counter[Product]()
    for (parts, inner), count in _chain_rule(raised(order, axis, -1)).items():
        products[parts, raised(inner, axis)] += count  # the units, by the coordinate itself
        products[tuple(sorted((*parts, slope))), raised(inner, len(order))] += count  # the units, through the level
        for index, part in enumerate(parts):  # each derivative of the level
            products[tuple(sorted((*parts[:index], raised(part, axis), *parts[index + 1 :]))), inner] += count
    return products
