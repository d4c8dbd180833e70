"""A tensor-product basis: a layer of Gaussian units along each coordinate, and a weighted sum of their products.

An `Order` names a derivative by its count of differentiations in each coordinate.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from pdsl.fields.formula import Order
from pdsl.fields.gaussians import Gaussians


@dataclass(frozen=True, eq=False)
class AxisBasis:
    """Gaussian units of one coordinate, followed by a linear layer that makes their outputs orthonormal.

    `sharpness` is one over each unit's width, `period` is 0 if there is none, and `mixing` is (units, outputs).
    """

    centres: Tensor
    sharpness: Tensor
    period: float
    mixing: Tensor

    def outputs(self, points: Tensor, order: int = 0) -> Tensor:
        """A derivative of each output, with a row per point.

        A `Gaussians` network is linear in its weights, so its Jacobian by them holds each unit's own derivative.
        """
        return self._units.jacobian(points[:, None], [(order,)], torch.ones_like(points)[None]) @ self.mixing

    @cached_property
    def _units(self) -> Gaussians:
        """The units as a network, of which only the Jacobian is used. Its weights are placeholders."""
        return Gaussians(self.centres[:, None], self.sharpness[:, None], self.centres, (self.period,))


@dataclass(frozen=True, eq=False)
class TensorProductNetwork:
    """A weighted sum of products of one basis function from each of `branches`, so it is linear in its weights."""

    kind: ClassVar[str] = "lattice"
    branches: tuple[AxisBasis, ...]
    weights: Tensor

    def jets(self, points: Tensor, orders: Sequence[Order], weights: Tensor) -> Tensor:
        """Derivatives at scattered points, indexed by row of `weights`, derivative and point.

        The weights are contracted with one axis's basis at a time, so the products are never formed.
        """
        ones = points.new_ones(len(points), 1)  # the basis of a field of time alone
        rows = []
        for order in orders:
            first, *others = [*map(AxisBasis.outputs, self.branches, points.unbind(1), order)] or [ones]
            values = first @ weights.T.reshape(first.shape[1], -1)
            for outputs in others:
                values = (outputs[:, None] @ values.view(*outputs.shape, -1))[:, 0]
            rows.append(values.T)
        return torch.stack(rows, 1)

    def saved(self) -> tuple[dict[str, Any], list[Tensor]]:
        """The periods as JSON, and the arrays: three for each branch, and then the weights."""
        arrays = [array for branch in self.branches for array in (branch.centres, branch.sharpness, branch.mixing)]
        return {"periods": [branch.period for branch in self.branches]}, [*arrays, self.weights]

    @classmethod
    def restored(cls, settings: Mapping[str, Any], arrays: Sequence[Tensor]) -> Self:
        """The network that `saved` took apart."""
        *own, weights = arrays
        centres, sharpness, mixings = own[::3], own[1::3], own[2::3]
        return cls(tuple(map(AxisBasis, centres, sharpness, settings["periods"], mixings)), weights)
