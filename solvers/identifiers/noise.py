"""The noise that is added to training windows, and an estimate of the noise that a window has.

A window is a few consecutive time samples of the fields, as a network reads them. A deviation is a standard deviation.
Stated noise is what the problem or the caller says that the measurements have.
"""

from __future__ import annotations

from functools import reduce
from math import comb
from typing import TYPE_CHECKING, Any

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.solvers.batches.layout import OutputLayout
from pdsl.solvers.batches.noise import StatedNoise, is_none

if TYPE_CHECKING:
    from torch import Tensor

QUIET = 1e-6  # of a field's deviation: less noise counts as this much

_ORDER = 6  # of the differences that remove a smooth signal and leave the noise
_CLEAN_SHARE = 0.25  # of the windows get none, so that clean data are read precisely
_MOST_USUAL = 0.025  # of a field's deviation or value: beyond what ordinary instruments have
_PROPORTIONAL_SHARE = 0.65  # of the rest get noise in proportion to the value, as percentages are usually meant
_STATED_RANGE = (0.3, 1.5)  # times a stated noise, which users know only roughly
_MOST_OFFSET = 4  # deviations: a field that is further from zero gets proportional noise as if it were that far


class TrainingNoise:
    """Adds random measurement noise to simulated windows.

    Each window gets its own amount, so that one identifier reads clean and noisy windows.

    Where nothing is stated, the noise is additive or proportional, and up to 2.5%. `noise=0` adds none.
    """

    def __init__(
        self, statement: Statement, layout: OutputLayout, noise: Any, means: Floats, deviations: Floats
    ) -> None:
        """`noise` is None for the problem's own or the default, 0 for none, or a stated noise.

        `means` and `deviations` are those of each field over the training data.
        """
        noise = True if noise is None and statement.noise.keys() & layout.fields else noise
        self._stated = None if is_none(noise) else StatedNoise(statement, layout, noise)
        self._none = noise is not None and is_none(noise)
        self._deviations = deviations
        # A share of a temperature in kelvin would drown its variation.
        self._proportion = np.minimum(1, _MOST_OFFSET * deviations / np.hypot(means, deviations))

    def added(self, values: Floats, times: Floats, generator: np.random.Generator) -> Floats:
        """A noisy copy of (batch, times, *places, fields). `times` is (batch, times).

        Three uniform numbers for each window decide whether it gets noise, how much, and whether that is proportional.
        """
        if self._none:
            return values
        noisy, level, kind = generator.random((3, len(values), *[1] * (values.ndim - 1)))
        if self._stated:
            least, most = _STATED_RANGE
            sizes = self._stated.deviations(values, times) * (least + (most - least) * level)
        else:
            sizes = np.where(kind < _PROPORTIONAL_SHARE, np.abs(values) * self._proportion, self._deviations)
            sizes *= _MOST_USUAL * level**2
        return values + sizes * (noisy > _CLEAN_SHARE) * generator.standard_normal(values.shape, np.float32)


def noise_level(standardised: Tensor, smooth_axes: int, is_inside: Tensor | None = None) -> Tensor:
    """The deviation of the noise in each window's fields, as (batch, fields).

    It is taken from high differences, along whichever of the first `smooth_axes` of a window gives the least. Steady
    readings of sensors do not show their noise, so they count as fairly noisy. On a shape, `is_inside` is one at the
    grid's points that count, and zero at the others.
    """
    axes = [axis for axis in range(1, 1 + smooth_axes) if standardised.shape[axis] > 1]
    if not axes:
        return standardised.new_full((len(standardised), standardised.shape[-1]), _MOST_USUAL)
    squares = []
    for axis in axes:
        order = min(_ORDER, standardised.shape[axis] // 2)
        # The n-th difference of white noise has C(2n, n) times its variance.
        variances = standardised.diff(order, axis).square() / comb(2 * order, order)
        if is_inside is not None:
            counts = is_inside if axis == 1 else is_inside.unfold(axis - 2, order + 1, 1).amin(-1)
            variances = variances * (counts / counts.mean().clamp(min=QUIET))[..., None]
        squares.append(variances.flatten(1, -2).mean(1))
    return reduce(lambda least, other: least.minimum(other), squares).sqrt().clamp(min=QUIET)
