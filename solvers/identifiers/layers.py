"""Layers whose weights are matrices, as Muon needs, and come from a generator of their own.

Muon is the optimiser that orthogonalises each matrix's update. A `gain` is the factor by which a new layer multiplies
the standard deviation of its input; √2 is He's choice before a ReLU. `dimensions` counts those of space.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_FEW_SLICES = 4  # joining so few is quicker than unfolding


def _normal(generator: torch.Generator, outputs: int, inputs: int, gain: float) -> nn.Parameter:
    """A weight matrix that multiplies the deviation of its input by about `gain`."""
    return nn.Parameter(torch.randn(outputs, inputs, generator=generator, dtype=torch.float32) * gain / inputs**0.5)


def zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=torch.float32))


class AffineLayer(nn.Module):
    """Weights and a bias. One of gain zero is an output layer, which Muon leaves to Adam."""

    def __init__(self, weight: nn.Parameter, outputs: int, gain: float) -> None:
        super().__init__()
        self.weight = weight
        self.bias = zeros(outputs)
        self.is_output = not gain

    def forward(self, values: Tensor) -> Tensor:
        """The affine map, which the convolutions override."""
        return functional.linear(values, self.weight, self.bias)


class LinearLayer(AffineLayer):
    """A fully connected layer."""

    def __init__(self, generator: torch.Generator, inputs: int, outputs: int, gain: float = 1.0) -> None:
        super().__init__(_normal(generator, outputs, inputs, gain), outputs, gain)


class TemporalConvolution(LinearLayer):
    """An unpadded convolution along time, on (batch, time, channels)."""

    def __init__(
        self, generator: torch.Generator, inputs: int, outputs: int, size: int, stride: int = 1, gain: float = 1.0
    ) -> None:
        """`inputs` and `outputs` count channels. The kernel spans `size` times, and moves by `stride`."""
        super().__init__(generator, size * inputs, outputs, gain)
        self.size = size
        self.stride = stride

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(patches(values, self.size, self.stride))


def patches(values: Tensor, size: int, stride: int) -> Tensor:
    """Takes (batch, time, channels) to each stretch of `size` times, flattened: (batch, stretches, values)."""
    reach = values.shape[1] - size + 1
    if size > _FEW_SLICES:
        return values.unfold(1, size, stride).transpose(2, 3).flatten(2)
    return torch.cat([values[:, start : start + reach : stride] for start in range(size)], 2)


class SpatialConvolution(AffineLayer):
    """A convolution on (batch, channels, nx, ny), where ny is 1 in one dimension. Stride 2 halves the grid."""

    def __init__(
        self,
        generator: torch.Generator,
        dimensions: int,
        inputs: int,
        outputs: int,
        size: int = 3,
        stride: int = 1,
        gain: float = math.sqrt(2),
    ) -> None:
        """`inputs` and `outputs` count channels. The kernel has `size` points a side, and the edges are padded with
        zeros.
        """
        super().__init__(_normal(generator, outputs, inputs * size**dimensions, gain), outputs, gain)
        self.size = (size, size if dimensions == 2 else 1)
        self.stride = stride

    def forward(self, values: Tensor) -> Tensor:
        """Reshapes the weight matrix to a kernel, and convolves with it."""
        kernel = self.weight.view(len(self.weight), *self.size, -1).permute(0, 3, 1, 2)
        return functional.conv2d(values, kernel, self.bias, self.stride, tuple(size // 2 for size in self.size))


class TransposedConvolution(AffineLayer):
    """A transposed convolution, which doubles the grid."""

    def __init__(self, generator: torch.Generator, dimensions: int, inputs: int, outputs: int) -> None:
        # He's initialisation. Each output sees 2**dimensions of the kernel's 4**dimensions taps for each input.
        gain = math.sqrt(2 * 2**dimensions * outputs / inputs)
        super().__init__(_normal(generator, inputs, outputs * 4**dimensions, gain), outputs, gain)
        self.flat = dimensions == 1

    def forward(self, values: Tensor) -> Tensor:
        """Convolves with a kernel of 4, a stride of 2 and a padding of 1 along each axis of space."""
        size, stride, padding = ((4, 1), (2, 1), (1, 0)) if self.flat else ((4, 4), (2, 2), (1, 1))
        kernel = self.weight.view(len(self.weight), *size, -1).permute(0, 3, 1, 2)
        return functional.conv_transpose2d(values, kernel, self.bias, stride, padding)
