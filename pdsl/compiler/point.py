"""The arguments of discrete equations F(t, y, y′, …; p) = 0."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pdsl.kernel.evaluator import Array


class Point(NamedTuple):
    """Where discrete equations are evaluated, for a batch of states at once.

    `states[j]` is the j-th derivative along the march of all unknowns, as (batch, unknowns). `time` and the items of
    `parameters` are numbers, or have one entry for each member of the batch.
    """

    states: Sequence[Array]
    time: Array = 0.0
    parameters: Mapping[str, Array] | None = None

    def member(self, index: int) -> "Point":
        """The batch of one that shares this member's arrays."""

        def own(values: Array) -> Array:
            return values[index : index + 1] if np.ndim(values) and len(values) > 1 else values

        parameters = self.parameters and {name: own(value) for name, value in self.parameters.items()}
        return Point([own(state) for state in self.states], own(self.time), parameters)
