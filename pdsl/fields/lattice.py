"""A separable network: a layer of Gaussian units along each coordinate, and a weighted sum of their products."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from pdsl.fields.formula import Order
from pdsl.fields.gaussians import Gaussians


@dataclass(frozen=True, eq=False)
class Branch:
    """Gaussian units of one coordinate, followed by a linear layer that makes their outputs orthonormal."""

    centres: Tensor
    sharpness: Tensor
    period: float
    mixing: Tensor

    def outputs(self, points: Tensor, order: int = 0) -> Tensor:
        """A derivative of each output, with a row per point."""
        units = Gaussians(self.centres[:, None], self.sharpness[:, None], self.centres, (self.period,))
        return units.jacobian(points[:, None], [(order,)], torch.ones_like(points)[None]) @ self.mixing


@dataclass(frozen=True, eq=False)
class Lattice:
    """There is a weight for each product of one output from every branch."""

    kind: ClassVar[str] = "lattice"
    branches: tuple[Branch, ...]
    weights: Tensor

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        rows = []
        for order in orders:
            values = self.weights[None].expand(len(points), -1)
            for axis, (branch, count) in enumerate(zip(self.branches, order)):
                outputs = branch.outputs(points[:, axis], count)
                if axis:
                    values = (outputs[:, None] @ values.view(*outputs.shape, -1))[:, 0]
                else:
                    values = outputs @ self.weights.view(outputs.shape[1], -1)
            rows.append(values[:, 0])
        return torch.stack(rows)

    def with_weights(self, weights: Tensor) -> Self:
        return replace(self, weights=weights)

    def to_parts(self) -> tuple[dict[str, Any], list[Tensor]]:
        arrays = [array for branch in self.branches for array in (branch.centres, branch.sharpness, branch.mixing)]
        return {"periods": [branch.period for branch in self.branches]}, [*arrays, self.weights]

    @classmethod
    def from_parts(cls, settings: Mapping[str, Any], arrays: Sequence[Tensor]) -> Self:
        return cls(tuple(map(Branch, arrays[::3], arrays[1::3], settings["periods"], arrays[2::3])), arrays[-1])
