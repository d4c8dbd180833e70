"""Noise that is added to runs, and the level of the noise that a window has."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from math import comb
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.build import build_statement
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Statement
from pdsl.language.symbols import symbol
from pdsl.solvers.identifiers.layout import Layout

if TYPE_CHECKING:
    from torch import Tensor

QUIET = 1e-6  # of a field's deviation: less noise counts as this much

_ORDER = 6  # of the differences that remove the signal
_CLEAN_SHARE = 0.25
_MOST_USUAL = 0.025
_PROPORTIONAL_SHARE = 0.65


class StatedNoise:
    """What the key `noise` takes, or a percentage of each value, such as "1%". True stands for the problem's own."""

    def __init__(self, statement: Statement, layout: Layout, noise: Any) -> None:
        if noise is not True:
            given = noise if isinstance(noise, Mapping) else dict.fromkeys(layout.fields, noise)
            stated = {name: _spelled(name, value) for name, value in given.items()}
            statement = build_statement({**statement.source, "noise": stated})
        elif not statement.noise.keys() & layout.fields:
            raise ProblemError("the problem states no noise for its fields. Give some, such as 0.1 or '1%'.")
        self._layout, places = layout, [symbol(name) for name in [layout.time or "", *layout.grid]]
        self._kernels = [
            Kernel(statement, [statement.noise.get(name, 0)], [symbol(name), *places]) for name in layout.fields
        ]

    def deviations(self, values: Floats, times: Floats) -> Floats:
        """`values` is (batch, times, *places, fields), and `times` is (batch or 1, times)."""
        places = [times.reshape(*times.shape, *[1] * (values.ndim - 3)), *self._layout.coordinates().values()]
        result = np.empty(values.shape)
        for index, kernel in enumerate(self._kernels):
            result[..., index] = np.abs(kernel(values[..., index], *places)[0])
        return result


def is_none(noise: Any) -> bool:
    return noise is None or (isinstance(noise, Real) and not noise)


def _spelled(field: str, noise: Any) -> Any:
    if isinstance(noise, str) and noise.strip().endswith("%"):
        return f"({noise.strip()[:-1]})/100*{field}"
    return noise


class TrainingNoise:
    """Each window gets its own amount, so that one identifier reads clean and noisy windows.

    Where nothing is stated, the noise is additive or proportional, and up to 2.5%. `noise=0` adds none.
    """

    def __init__(self, statement: Statement, layout: Layout, noise: Any, means: Floats, deviations: Floats) -> None:
        noise = True if noise is None and statement.noise.keys() & layout.fields else noise
        self._stated = None if is_none(noise) else StatedNoise(statement, layout, noise)
        self._none, self._deviations = noise is not None and is_none(noise), deviations
        # A share of a temperature in kelvin would drown its variation.
        self._proportion = np.minimum(1, 4 * deviations / np.hypot(means, deviations))

    def added(self, values: Floats, times: Floats, generator: np.random.Generator) -> Floats:
        if self._none:
            return values
        noisy, level, kind = generator.random((3, len(values), *[1] * (values.ndim - 1)))
        if self._stated:
            sizes = self._stated.deviations(values, times) * (0.3 + 1.2 * level)
        else:
            sizes = np.where(kind < _PROPORTIONAL_SHARE, np.abs(values) * self._proportion, self._deviations)
            sizes *= _MOST_USUAL * level**2
        return values + sizes * (noisy > _CLEAN_SHARE) * generator.standard_normal(values.shape, np.float32)


def noise_level(standardised: Tensor, smooth_axes: int) -> Tensor:
    """The roughness of each window's fields, along whichever of the axes after the batch's is smoothest."""
    squares = []
    for axis in range(1, 1 + smooth_axes):
        order = min(_ORDER, standardised.shape[axis] // 2)
        squares.append(standardised.diff(order, axis).square().flatten(1, -2).mean(1) / comb(2 * order, order))
    return reduce(lambda least, other: least.minimum(other), squares).sqrt().clamp(min=QUIET)
