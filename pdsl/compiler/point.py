"""The arguments of discrete equations F(t, y, y′, …; p) = 0.

A `Point` is a point of state space, not a place in the domain. The march is the stepping along one coordinate, usually
time. A batch is several states that are evaluated together, and each is a member of it.
"""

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
        """One member as a batch of its own, whose arrays are views of this one's."""

        def own(values: Array) -> Array:
            return values[index : index + 1] if np.ndim(values) and len(values) > 1 else values

        parameters = self.parameters and {name: own(value) for name, value in self.parameters.items()}
        return Point([own(state) for state in self.states], own(self.time), parameters)
