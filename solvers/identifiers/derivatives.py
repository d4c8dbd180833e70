"""Derivatives of evenly sampled, noisy values, by local polynomials of a few widths."""

from collections.abc import Iterable
from functools import lru_cache
from math import factorial

import numpy as np
import torch
from torch import Tensor

from pdsl.fields.base import Floats
from pdsl.language.symbols import Slot
from pdsl.numerics.stencils import along
from pdsl.solvers.identifiers.design import Design

# The width of the Gaussian weight in samples, and the degree. The first is a finite difference of high order.
SMOOTHINGS = ((0.0, 6), (2.5, 4), (5.0, 3))


@lru_cache(maxsize=128)
def local_polynomial(count: int, order: int, smoothing: int) -> Floats:
    """The matrix from that many samples, a unit apart, to a derivative at each."""
    width, degree = SMOOTHINGS[smoothing]
    if width:  # a short stretch cannot bear a high degree
        degree = min(degree, max(int(count / (2 * width)), 1))
    degree = min(max(degree, order + (not width)), count - 1)
    reach = min(count, max(2 * int(3 * width) + 1, degree + 1))
    firsts = np.clip(np.arange(count) - reach // 2, 0, count - reach)
    columns = firsts[:, None] + np.arange(reach)
    offsets = (columns - np.arange(count)[:, None]) / reach
    roots = np.exp(-np.square(offsets * reach / width) / 4) + 1e-3 if width else np.ones_like(offsets)
    matrix = np.zeros((count, count))
    if order <= degree:
        fits = np.linalg.pinv(roots[:, :, None] * offsets[:, :, None] ** np.arange(degree + 1))
        np.put_along_axis(matrix, columns, fits[:, order] * roots * factorial(order) / reach**order, 1)
    return matrix


def blurred(values: Tensor, axes: Iterable[int], width: float) -> Tensor:
    """A Gaussian mean over that many samples."""
    for axis in axes:
        values = along(_gaussian_means(values.shape[axis], width, values.device), values, axis)
    return values


@lru_cache(maxsize=32)
def _gaussian_means(count: int, width: float, device: torch.device) -> Tensor:
    places = torch.arange(count, dtype=torch.float64, device=device)
    exponents = -((places[:, None] - places) / width).square() / 2
    return exponents.masked_fill(exponents < -30, -torch.inf).softmax(1)  # tiny numbers make products slow


class Derivatives:
    """At some `moments` of a window: (batch, window, *grid, fields) gives (batch, moments, *grid)."""

    def __init__(self, design: Design, moments: np.ndarray) -> None:
        self.design, self.moments, layout = design, moments, design.layout
        self.axes = {str(layout.time): layout.times[: design.window] - layout.times[0], **layout.grid}
        self._tensors: dict[object, Tensor] = {}

    def matrix(self, name: str, order: int, smoothing: int, device: torch.device) -> Tensor:
        if (key := (name, order, smoothing, device)) not in self._tensors:
            points = self.axes[name]
            matrix = local_polynomial(len(points), order, smoothing) / (points[1] - points[0]) ** order
            rows = self.moments if name == self.design.layout.time else slice(None)
            self._tensors[key] = torch.tensor(matrix[rows], device=device)
        return self._tensors[key]

    def __call__(self, frames: Tensor, slot: Slot, smoothing: int) -> Tensor:
        index = self.design.layout.fields.index(slot.field)
        level = float(self.design.means[index])  # taken off, so that rounding does not go with an offset
        values = frames[..., index] - level
        for axis, name in enumerate(self.axes, 1):
            if smoothing or slot.order(name) or axis == 1:
                values = along(self.matrix(name, slot.order(name), smoothing, frames.device), values, axis)
        return values if slot.derivative else values + level

    def noise_gain(self, slot: Slot, smoothing: int, device: torch.device) -> Tensor:
        """The variance at each site, where the noise is as large as the field's deviation."""
        if (key := (slot, smoothing, device)) not in self._tensors:
            deviation = self.design.deviations[self.design.layout.fields.index(slot.field)]
            gain = torch.tensor([deviation**2], device=device)
            for name in self.axes:
                gain = gain[..., None] * self.matrix(name, slot.order(name), smoothing, device).square().sum(1)
            self._tensors[key] = gain
        return self._tensors[key]
