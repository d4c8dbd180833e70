"""A user's own torch function or module as a field, differentiated by torch.

`points` are (points, coordinates), and `Inputs` scales them into the module's inputs. An `Order` names a derivative by
its count of differentiations in each coordinate. A jet is an array of derivatives, as (orders, points).
"""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from pdsl.fields.base import OWN_NETWORK
from pdsl.fields.formula import Order
from pdsl.fields.network import Network
from pdsl.fields.perceptron import Inputs
from pdsl.language.errors import ProblemError

_POINTS_AT_ONCE = 512  # each has a gradient of its own, which bounds the memory of a Jacobian
_PROBES = 8  # values that a file keeps, to recognise the module by
_TRIAL_ROWS = 3  # of the input on which a module's shape is tried
_SAME_VALUE = 1e-6  # relative difference that another device's rounding may make


def own_copy(network: Callable[..., Any], inputs: Inputs, random: np.random.Generator) -> torch.nn.Module:
    """A float64 copy of the user's module, or the module that the user's function makes from the number of inputs.

    `random` seeds the initial weights of a module that is made here.
    """
    if isinstance(network, torch.nn.Module):
        module = deepcopy(network)
    else:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(random.integers(2**62)))
            module = network(inputs.width)
    if not isinstance(module, torch.nn.Module):
        raise ProblemError(f"network must make a torch module from a number of inputs, not a {type(module).__name__}.")
    return module.to(torch.float64).eval()


@dataclass(frozen=True)
class Differentiated:
    """Gives derivatives to a function that maps points, one to a row, to one value each."""

    function: Callable[[Tensor], Tensor]

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The function's derivatives at the points, one to a row, by nested forward-mode differentiation."""
        rows = []
        for order in orders:
            function = self.function
            for axis, count in enumerate(order):
                for _ in range(count):
                    function = partial(_slope, function, axis)
            rows.append(function(points.contiguous()).reshape(len(points)))
        return torch.stack(rows)


def _slope(function: Callable[[Tensor], Tensor], axis: int, points: Tensor) -> Tensor:
    """The function's derivative along one axis, at each point."""
    direction = (torch.arange(points.shape[1], device=points.device) == axis) + torch.zeros_like(points)
    return torch.func.jvp(function, (points,), (direction,))[1]


@dataclass(frozen=True, eq=False)
class ModuleNetwork(Network):
    """`size` times a module of the scaled `inputs`. The module's own trainable parameters give way to `weights`.

    A module may have a column for each field. Then this network is the one that is numbered `output`.
    """

    kind: ClassVar[str] = "module"
    inputs: Inputs
    module: torch.nn.Module
    size: float
    weights: Tensor
    output: int | None = None

    @classmethod
    def around(cls, inputs: Inputs, module: torch.nn.Module, size: float, field: int = 0, fields: int = 1) -> Self:
        """Wraps a module with its present parameters as the weights, once its shapes have been tried.

        The network is for the field of that number among so many `fields`.
        """
        trainable = [parameter.detach().ravel() for parameter in module.parameters() if parameter.requires_grad]
        if not trainable:
            raise ProblemError("The network has no parameters to train.")
        shapes = f"The network must map a tensor of shape (n, {inputs.width}) to one of shape (n, 1)"
        if fields > 1:
            shapes += f", or (n, {fields}) for all fields at once"
        try:
            output = module(trainable[0].new_zeros(_TRIAL_ROWS, inputs.width))
        except RuntimeError as error:
            raise ProblemError(f"{shapes}, but it failed: {error}") from error
        if fields > 1 and output.shape == (_TRIAL_ROWS, fields):
            return cls(inputs, module, size, torch.cat(trainable), field)
        if output.numel() != _TRIAL_ROWS:
            raise ProblemError(f"{shapes}, not {tuple(output.shape)} for n = {_TRIAL_ROWS}.")
        return cls(inputs, module, size, torch.cat(trainable))

    def jet(self, points: Tensor, orders: Sequence[Order]) -> Tensor:
        """The network's derivatives of these orders at the points, as (orders, points)."""
        with torch.enable_grad():  # otherwise some activations, such as SiLU, have no second forward derivative
            return Differentiated(partial(self._values, self.weights)).jet(points, orders)

    def jacobian(self, points: Tensor, orders: Sequence[Order], coefficients: Tensor) -> Tensor:
        """The derivative by the weights of `(coefficients * jet).sum(0)`, as (points, weights)."""

        def row(weights: Tensor, point: Tensor, factors: Tensor) -> Tensor:
            return Differentiated(partial(self._values, weights)).jet(point[None], orders)[:, 0] @ factors

        rows = torch.func.vmap(torch.func.grad(row), (None, 0, 1), chunk_size=_POINTS_AT_ONCE)
        return rows(self.weights, points, coefficients)

    def with_weights(self, weights: Tensor) -> Self:
        return replace(self, weights=weights)

    def moved(self, device: str) -> Self:
        """The same network, with a copy of the module, on that torch device."""
        return replace(self, module=deepcopy(self.module).to(device), weights=self.weights.to(device))

    def saved(self) -> tuple[dict[str, Any], list[Tensor]]:
        """The settings as JSON, and the arrays: the weights, sample points and their values, and the fixed tensors.

        The module's code cannot be saved. The samples tell later whether the same code was supplied.
        """
        fixed = _fixed(self.module)
        lower, upper = np.transpose(self.inputs.bounds)
        points = self.weights.new_tensor(np.random.default_rng(0).uniform(lower, upper, (_PROBES, len(lower))))
        settings = self.inputs.saved() | {"size": self.size, "layout": _layout(self.module)}
        if self.output is not None:
            settings["output"] = self.output
        return settings, [self.weights, points, self._values(self.weights, points), *(a.double() for a in fixed)]

    @classmethod
    def restored(cls, settings: Mapping[str, Any], arrays: Sequence[Tensor]) -> Self:
        """Puts saved numbers into the module that the user supplies again, and checks its shapes and sample values.

        `OWN_NETWORK` holds that module, or the function that makes it, while a file is being loaded.
        """
        if (network := OWN_NETWORK.get()) is None:
            raise ProblemError(
                "This solution uses your own torch module, and a file holds only its weights. Give the module again: "
                "pdsl.load(path, network=...), or method=Pinn(network=...) to resume."
            )
        inputs = Inputs.restored(settings)
        weights, points, values, *fixed = arrays
        module = own_copy(network, inputs, np.random.default_rng(0)).cpu()
        if _layout(module) != settings["layout"]:
            raise ProblemError(f"The saved network has the tensors {settings['layout']}, not {_layout(module)}.")
        for tensor, saved in zip(_fixed(module), fixed):
            tensor.copy_(saved)
        restored = cls(inputs, module, settings["size"], weights, settings.get("output"))
        now = restored._values(weights, points)
        # The absolute tolerance is for values that are below a hundredth of the field's size.
        if not torch.allclose(now, values, rtol=_SAME_VALUE, atol=_SAME_VALUE / 100 * restored.size):
            raise ProblemError("This network has the saved one's shape, but gives other values with its weights.")
        return restored

    def _values(self, weights: Tensor, points: Tensor) -> Tensor:
        """The network's values at the points, with `weights` in place of the module's parameters."""
        own = {name: parameter for name, parameter in self.module.named_parameters() if parameter.requires_grad}
        parts = weights.split([parameter.numel() for parameter in own.values()])
        parameters = {name: part.view(parameter.shape) for (name, parameter), part in zip(own.items(), parts)}
        inputs = self.inputs.jet(points, [(0,) * points.shape[1]])[0]
        values = torch.func.functional_call(self.module, parameters, (inputs,))
        return self.size * (values if self.output is None else values[:, self.output])


def _fixed(module: torch.nn.Module) -> list[Tensor]:
    """The module's tensors that are not trained, such as random features."""
    return [tensor for tensor in (*module.parameters(), *module.buffers()) if not tensor.requires_grad]


def _layout(module: torch.nn.Module) -> dict[str, list[int]]:
    """The name and shape of each of the module's tensors."""
    return {name: list(tensor.shape) for name, tensor in (*module.named_parameters(), *module.named_buffers())}
