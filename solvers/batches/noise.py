"""Measurement noise, as the user states it, for adding to simulated runs.

A run is one simulated solution, and the `layout` says at which times and places it is recorded.
"""

from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.build import build_statement, parse_expression
from pdsl.language.errors import ProblemError
from pdsl.language.names import Names
from pdsl.language.noise import counted_columns
from pdsl.language.quantities import columns_in_noise
from pdsl.language.statement import Statement
from pdsl.language.symbols import symbol
from pdsl.solvers.batches.layout import OutputLayout

_MOST_COUNTS = 1e15  # beyond which floats hardly hold whole numbers, and the Gaussian limit is as good


class StatedNoise:
    """The standard deviation of the noise in each field, compiled from the user's setting.

    That is what the key `noise` takes, or a percentage of each value, such as "1%". True stands for the problem's own.
    """

    def __init__(self, statement: Statement, layout: OutputLayout, noise: Any) -> None:
        """Compiles each field's standard deviation, as a function of its value, the time and the place."""
        if noise is not True:
            given = noise if isinstance(noise, Mapping) else dict.fromkeys(layout.fields, noise)
            stated = {name: _spelled(name, value) for name, value in given.items()}
            statement = build_statement({**statement.source, "noise": stated})
            noise = statement.source["noise"]
            for text in noise.values() if isinstance(noise, dict) else [noise]:
                if columns_in_noise(text, Names(statement.source).kinds):
                    parse_expression(statement, text)  # raises, since there are no data whose column this could be
        elif not statement.noise.keys() & layout.fields:
            raise ProblemError("the problem states no noise for its fields. Give some, such as 0.1 or '1%'.")
        self._layout = layout
        self._counted = [layout.fields.index(name) for name in counted_columns(statement.source, layout.fields)]
        places = [symbol(name) for name in [layout.time or "", *layout.grid]]
        self._kernels = [
            Kernel(statement, [statement.noise.get(name, 0)], [symbol(name), *places]) for name in layout.fields
        ]

    def deviations(self, values: Floats, times: Floats) -> Floats:
        """The noise's standard deviation at each value.

        `values` is (batch, times, *places, fields), and `times` is (batch or 1, times).
        """
        places = [times.reshape(*times.shape, *[1] * (values.ndim - 3)), *self._layout.coordinates().values()]
        result = np.empty(values.shape)
        for index, kernel in enumerate(self._kernels):
            result[..., index] = np.abs(kernel(values[..., index], *places)[0])
        return result

    def drawn(self, values: Floats, times: Floats, generator: np.random.Generator) -> Floats:
        """Readings of these values: whole counts where the noise is `poisson`, and elsewhere with Gaussian errors."""
        readings = values + self.deviations(values, times) * generator.standard_normal(values.shape)
        for index in self._counted:
            means = values[..., index]
            drawable = means < _MOST_COUNTS  # not so a NaN, as outside a region
            readings[..., index][drawable] = generator.poisson(np.maximum(means[drawable], 0))
        return np.asarray(readings)


def is_none(noise: Any) -> bool:
    """Whether a setting asks for no noise."""
    return noise is None or (isinstance(noise, Real) and not noise)


def _spelled(field: str, noise: Any) -> Any:
    """The noise of a field as an expression, where it is given as a percentage."""
    if isinstance(noise, str) and noise.strip().endswith("%"):
        return f"({noise.strip()[:-1]})/100*{field}"
    return noise
