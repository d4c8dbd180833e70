"""The numbers that a run carries from step to step, and keeps for a solve that is resumed."""

from collections import Counter
from copy import copy
from dataclasses import dataclass, field, fields, replace
from typing import Self

from pdsl.fields.base import Floats
from pdsl.results.work import Work


@dataclass
class MarchState:
    step: float  # the next to try
    longest: float
    since: float  # the time at which the data last jumped
    moments: dict[str, Floats]  # integrals in time of each field's mean and mean square, about its level
    levels: dict[str, float] = field(default_factory=dict)
    peaks: dict[str, float] = field(default_factory=dict)  # of fields that seem to run away
    counts: Counter[str] = field(default_factory=Counter)
    least_energy: float = 0.0

    def saved(self) -> Work:
        """In files, each name starts with an underscore."""
        return {f"_{name}": copy(value) for name, value in vars(self).items()}

    @classmethod
    def restored(cls, saved: Work) -> Self:
        ledger = cls(**{item.name: copy(saved[f"_{item.name}"]) for item in fields(cls)})
        return replace(ledger, counts=Counter(ledger.counts))
