"""What one pass over a problem returns.

A pass is one solve of the whole problem, each finer than the last. A field's deviation is its RMS about its mean. A
march is an integration in time, or along the coordinate that plays its part.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from pdsl.fields.axes import CellAxis
from pdsl.fields.base import Field, Floats
from pdsl.results.work import Work
from pdsl.solvers.discretisation.interface import Discretisation


@dataclass(frozen=True)
class PassResult:
    """A pass's answer and its mesh.

    `means` and `deviations` have an entry for each field, over the whole domain, time included.
    """

    system: Discretisation  # on the mesh that the pass ended with
    fields: Mapping[str, Field]  # the Lagrange multipliers too
    means: Floats
    deviations: Floats
    details: Mapping[str, Any] = field(default_factory=dict)  # JSON, for the report
    gain: float | None = None  # of a linear steady problem: its response to a unit source, in natural units
    # The unknowns, as (1, unknowns), or at each node of `steps`. They are not saved, and a march keeps them if asked.
    states: Floats | None = None
    steps: CellAxis | None = None  # of a march, in order of rising time

    @property
    def state(self) -> Floats:
        """The unknowns of a steady problem, as (1, unknowns)."""
        return self.system.state_in(self.fields) if self.states is None else self.states

    @property
    def notes(self) -> list[str]:
        """Sentences for the summary, such as that a steady state is unstable."""
        return list(self.details.get("notes", ()))

    def saved(self) -> Work:
        """As plain data, for a solve that is resumed."""
        return {
            "fields": self.fields,
            "mesh": self.system.saved(),
            "means": self.means,
            "deviations": self.deviations,
            "details": self.details,
            "gain": self.gain,
        }

    @classmethod
    def restored(cls, saved: Work, system: Discretisation) -> Self:
        """The result that was `saved`. `system` is the problem's discretisation on any mesh."""
        unknown = np.full(len(saved["fields"]), np.nan)  # files of format 1 may lack the moments
        return cls(
            system=system.restored(saved["mesh"]),
            fields=saved["fields"],
            means=saved.get("means", unknown),
            deviations=saved.get("deviations", unknown),
            details=saved["details"],
            gain=saved.get("gain"),
        )
