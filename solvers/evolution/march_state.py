"""The numbers that a run carries from step to step, and keeps for a solve that is resumed.

A run is one integration of the networks' weights over all of time. A refit projects the state on new networks, and a
held step is one over which a state at rest is kept as it is.
"""

from collections import Counter
from copy import copy
from dataclasses import dataclass, field, fields, replace
from typing import Self

from pdsl.fields.base import Floats
from pdsl.results.work import Work


@dataclass
class MarchState:
    """The step control and the statistics of one run."""

    step: float  # the next to try
    longest: float  # that a step may be
    since: float  # the time at which the data last jumped
    moments: dict[str, Floats]  # integrals in time of each field's mean and mean square, about its level
    levels: dict[str, float] = field(default_factory=dict)  # each field's mean after the first step
    peaks: dict[str, float] = field(default_factory=dict)  # of fields that seem to run away
    counts: Counter[str] = field(default_factory=Counter)  # of refits, and of rejected and held steps
    least_energy: float = 0.0  # so far

    def saved(self) -> Work:
        """In files, each name starts with an underscore."""
        return {f"_{name}": copy(value) for name, value in vars(self).items()}

    @classmethod
    def restored(cls, saved: Work) -> Self:
        state = cls(**{item.name: copy(saved[f"_{item.name}"]) for item in fields(cls)})
        return replace(state, counts=Counter(state.counts))
