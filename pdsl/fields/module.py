"""A user's own torch function or module as a field, differentiated by torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from pdsl.fields.formula import Order
from pdsl.fields.network import Network
from pdsl.fields.perceptron import Inputs
from pdsl.language.errors import ProblemError

_NOT_SAVED = "A field that uses your own torch module cannot be saved. Export its values with to_xarray()."
_POINTS_AT_ONCE = 512


@dataclass(frozen=True)
class Differentiated:
    """Gives derivatives to a function that maps points, one to a row, to one value each."""

    function: Callable[[Tensor], Tensor]

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        rows = []
        for order in orders:
            function = self.function
            for axis, count in enumerate(order):
                for _ in range(count):
                    function = partial(_slope, function, axis)
            rows.append(function(points.contiguous()).reshape(len(points)))
        return torch.stack(rows)


def _slope(function: Callable[[Tensor], Tensor], axis: int, points: Tensor) -> Tensor:
    direction = (torch.arange(points.shape[1], device=points.device) == axis) + torch.zeros_like(points)
    return torch.func.jvp(function, (points,), (direction,))[1]


@dataclass(frozen=True, eq=False)
class ModuleNetwork(Network):
    """`size` times a module of the scaled `inputs`. The module's own trainable parameters give way to `weights`."""

    kind: ClassVar[str] = "module"
    inputs: Inputs
    module: torch.nn.Module
    size: float
    weights: Tensor

    @classmethod
    def around(cls, inputs: Inputs, module: torch.nn.Module, size: float) -> Self:
        trainable = [parameter.detach().ravel() for parameter in module.parameters() if parameter.requires_grad]
        if not trainable:
            raise ProblemError("The network has no parameters to train.")
        shapes = f"The network must map a tensor of shape (n, {inputs.width}) to one of shape (n, 1)"
        try:
            output = module(trainable[0].new_zeros(3, inputs.width))
        except RuntimeError as error:
            raise ProblemError(f"{shapes}, but it failed: {error}") from error
        if output.numel() != 3:
            raise ProblemError(f"{shapes}, not {tuple(output.shape)} for n = 3.")
        return cls(inputs, module, size, torch.cat(trainable))

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        return Differentiated(partial(self._values, self.weights)).jet(points, orders)

    def jacobian(self, points: Tensor, orders: Sequence[Order], coefficients: Tensor) -> Tensor:
        def row(weights: Tensor, point: Tensor, factors: Tensor) -> Tensor:
            return Differentiated(partial(self._values, weights)).jet(point[None], orders)[:, 0] @ factors

        rows = torch.func.vmap(torch.func.grad(row), (None, 0, 1), chunk_size=_POINTS_AT_ONCE)
        return rows(self.weights, points, coefficients)

    def with_weights(self, weights: Tensor) -> Self:
        return replace(self, weights=weights)

    def to_parts(self) -> tuple[dict[str, Any], list[Tensor]]:
        raise ProblemError(_NOT_SAVED)

    @classmethod
    def from_parts(cls, settings: Mapping[str, Any], arrays: Sequence[Tensor]) -> Self:
        raise ProblemError(_NOT_SAVED)

    def _values(self, weights: Tensor, points: Tensor) -> Tensor:
        own = {name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad}
        parts = weights.split([parameter.numel() for parameter in own.values()])
        parameters = {name: part.view(parameter.shape) for (name, parameter), part in zip(own.items(), parts)}
        inputs = self.inputs.jet(points, [(0,) * points.shape[1]])[0]
        return self.size * torch.func.functional_call(self.module, parameters, (inputs,))
