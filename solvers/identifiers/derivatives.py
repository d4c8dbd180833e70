"""Derivatives of evenly sampled, noisy values, by local polynomial regression with Gaussian weights.

With equal weights this is the filter of Savitzky and Golay, Analytical Chemistry 36 (1964).

A window is a few consecutive frames (time samples) of the fields, and a site is a grid point in one frame. A jet
variable names a field or one of its partial derivatives. `smoothing` is an index into `SMOOTHINGS`.
"""

from collections.abc import Iterable
from functools import lru_cache
from math import factorial

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.symbols import JetVariable
from pdsl.numerics.arrays import Array, like
from pdsl.numerics.stencils import Stencil, along
from pdsl.solvers.identifiers.design import Design

# The width of the Gaussian weight in samples, and the degree. The first is a finite difference of high order.
SMOOTHINGS = ((0.0, 6), (2.5, 4), (5.0, 3))

_REACH = 3  # widths of the weight on either side, beyond which it is a hundredth
_LEAST_ROOT_WEIGHT = 1e-3  # keeps a one-sided fit at an end well conditioned
_FOREIGN_SHARE = 1e-3  # of a filter's weight, which may fall outside the shape
_NEGLIGIBLE_EXPONENT = -30  # smaller weights are set to zero, since denormal numbers make products slow


@lru_cache(maxsize=128)
def local_polynomial(count: int, order: int, smoothing: int) -> Floats:
    """The (count, count) matrix that takes samples, a unit apart, to the derivative of that order at each.

    Each row is a weighted polynomial fit to the `reach` nearest samples, one-sided near the ends.
    """
    width, degree = SMOOTHINGS[smoothing]
    if width:  # a short stretch cannot bear a high degree
        degree = min(degree, max(int(count / (2 * width)), 1))
    degree = min(max(degree, order + (not width)), count - 1)
    reach = min(count, max(2 * int(_REACH * width) + 1, degree + 1))
    firsts = np.clip(np.arange(count) - reach // 2, 0, count - reach)
    columns = firsts[:, None] + np.arange(reach)
    offsets = (columns - np.arange(count)[:, None]) / reach
    # The square roots of the Gaussian weights, hence 4 for 2.
    roots = np.exp(-np.square(offsets * reach / width) / 4) + _LEAST_ROOT_WEIGHT if width else np.ones_like(offsets)
    matrix = np.zeros((count, count))
    if order <= degree:
        fits = np.linalg.pinv(roots[:, :, None] * offsets[:, :, None] ** np.arange(degree + 1))
        np.put_along_axis(matrix, columns, fits[:, order] * roots * factorial(order) / reach**order, 1)
    return matrix


def blurred(values: Array, axes: Iterable[int], width: float) -> Array:
    """The values after a Gaussian filter along each of the axes, whose standard deviation is `width` samples."""
    for axis in axes:
        values = _gaussian_means(values.shape[axis], width).apply(values, axis)
    return values


@lru_cache(maxsize=32)
def _gaussian_means(count: int, width: float) -> Stencil:
    """The map that takes that many samples to their Gaussian means."""
    exponents = -np.square(np.subtract.outer(np.arange(count), np.arange(count)) / width) / 2
    weights = np.exp(exponents) * (exponents >= _NEGLIGIBLE_EXPONENT)
    return Stencil.of(weights / weights.sum(1, keepdims=True))


class SmoothedDerivatives:
    """Takes windows, as (batch, window, *grid, fields), to one derivative of a field, as (batch, frames, *grid).

    `frames_used` are the indices of the frames at which it is wanted. The arrays are numpy's or torch's.
    """

    def __init__(self, design: Design, frames_used: np.ndarray) -> None:
        """`design` has the window's length, times and grid, and each field's mean and standard deviation."""
        self.design = design
        self.frames_used = frames_used
        layout = design.layout
        self.axes = {str(layout.time): layout.times[: design.window] - layout.times[0], **layout.grid}
        self._kept: dict[object, Array] = {}

    def matrix(self, name: str, order: int, smoothing: int, reference: Array) -> Array:
        """Takes samples along a coordinate to that derivative. It is the same kind of array as `reference`."""
        if (key := (name, order, smoothing, type(reference), reference.device)) not in self._kept:
            points = self.axes[name]
            spacing = points[1] - points[0] if order else 1.0  # a steady problem has only one time
            matrix = local_polynomial(len(points), order, smoothing) / spacing**order
            self._kept[key] = like(
                matrix[self.frames_used if name == self.design.layout.time else slice(None)], reference
            )
        return self._kept[key]

    def __call__(self, frames: Array, jet: JetVariable, smoothing: int) -> Array:
        """Estimates that derivative by filtering along each axis in turn, as (batch, frames used, *grid)."""
        index = self.design.layout.fields.index(jet.field)
        level = float(self.design.means[index])  # taken off, so that rounding does not go with an offset
        values = frames[..., index] - level
        for axis, name in enumerate(self.axes, 1):
            if smoothing or jet.order(name) or axis == 1:
                values = along(self.matrix(name, jet.order(name), smoothing, frames), values, axis)
        return values if jet.derivative else values + level

    def is_sound(self, jets: Iterable[JetVariable], smoothing: int, reference: Array) -> Array:
        """One at the sites where these estimates read next to nothing from outside the shape, and else zero."""
        if (key := ("sound", smoothing, type(reference), reference.device)) not in self._kept:
            is_sound = self.design.is_inside
            for jet in jets:
                foreign = ~self.design.is_inside * 1.0
                for axis, name in enumerate(self.design.layout.grid):
                    weights = np.abs(self.matrix(name, jet.order(name), smoothing, foreign))
                    foreign = along(weights / weights.sum(1, keepdims=True), foreign, axis)
                is_sound = is_sound & (foreign < _FOREIGN_SHARE)
            self._kept[key] = like(is_sound * 1.0, reference)
        return self._kept[key]

    def noise_gain(self, jet: JetVariable, smoothing: int, reference: Array) -> Array:
        """The variance of that estimated derivative, as (1, frames, *grid), under white noise in the samples.

        The noise is taken to be as large as the field's standard deviation. `reference` gives the kind of array.
        """
        if (key := (jet, smoothing, type(reference), reference.device)) not in self._kept:
            gain = like(self.design.deviations[[self.design.layout.fields.index(jet.field)]] ** 2, reference)
            for name in self.axes:
                gain = gain[..., None] * (self.matrix(name, jet.order(name), smoothing, reference) ** 2).sum(1)
            self._kept[key] = gain
        return self._kept[key]
