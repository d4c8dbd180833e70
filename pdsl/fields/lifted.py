"""Gaussian units that take one further input, a function of the coordinates, and so can follow a curved layer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from math import prod
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from pdsl.fields.formula import Formula, Order
from pdsl.fields.gaussians import Gaussians
from pdsl.fields.network import closure

Product = tuple[tuple[Order, ...], Order]  # derivatives of the level, times one of the units by all their inputs


@dataclass(frozen=True, eq=False)
class LiftedGaussians(Gaussians):
    """`centres` and `sharpness` have a last column for the value of `level`. The units do not drift."""

    kind: ClassVar[str] = "lifted gaussians"
    level: Formula = field(kw_only=True)

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        inputs, inner, factors = self._chained(points, orders)
        own = dict(zip(inner, super().jet(inputs, inner)))
        rows = points.new_zeros(len(orders), len(points))
        for row, order, factor in factors:
            rows[row] += factor * own[order]
        return rows

    def jacobian(self, points: Tensor, orders: Sequence[Order], coefficients: Tensor) -> Tensor:
        inputs, inner, factors = self._chained(points, orders)
        shifted = points.new_zeros(len(inner), len(points))
        for row, order, factor in factors:
            shifted[inner.index(order)] += factor * coefficients[row]
        return super().jacobian(inputs, inner, shifted)

    def subset(self, units: Tensor) -> Self:
        return replace(self, centres=self.centres[units], sharpness=self.sharpness[units], weights=self.weights[units])

    def joined(self, other: Gaussians) -> Self:
        centres, sharpness, weights = map(torch.cat, zip(*(Gaussians.saved(part)[1] for part in (self, other))))
        return replace(self, centres=centres, sharpness=sharpness, weights=weights)

    def saved(self) -> tuple[dict[str, Any], list[Tensor]]:
        settings, arrays = super().saved()
        return settings | {"level": self.level.to_json()}, arrays

    @classmethod
    def restored(cls, settings: Mapping[str, Any], arrays: Sequence[Tensor]) -> Self:
        centres, sharpness, weights = arrays
        return cls(centres, sharpness, weights, tuple(settings["periods"]), level=Formula.from_json(settings["level"]))

    def _chained(
        self, points: Tensor, orders: Sequence[Order]
    ) -> tuple[Tensor, list[Order], list[tuple[int, Order, Tensor | int]]]:
        """The units' inputs, the derivatives by those that are needed, and the factor of each in each row."""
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
    """Faà di Bruno's formula for a derivative of units(x, level(x)): how often each product occurs."""
    if not any(order):
        return {((), (*order, 0)): 1}
    axis = next(axis for axis, count in enumerate(order) if count)
    slope, products = _raised((0,) * len(order), axis), Counter[Product]()
    for (parts, inner), count in _chain_rule(_raised(order, axis, -1)).items():
        products[parts, _raised(inner, axis)] += count
        products[tuple(sorted((*parts, slope))), _raised(inner, len(order))] += count
        for index, part in enumerate(parts):
            products[tuple(sorted((*parts[:index], _raised(part, axis), *parts[index + 1 :]))), inner] += count
    return products


def _raised(order: Order, axis: int, step: int = 1) -> Order:
    return (*order[:axis], order[axis] + step, *order[axis + 1 :])
