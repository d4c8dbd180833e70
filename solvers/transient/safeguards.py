"""What a march has learnt about the errors that its dynamics amplify, for a repeat of it and for the next pass.

A march is one integration over the span of time. A pass is one solve of the whole problem, each finer than the last.

A young layer is a boundary layer that a sudden condition has only just started. A `Sensitivity` holds the gains by
which an error made at each time shows in the answer.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Self

import numpy as np

from pdsl.fields.base import Floats
from pdsl.results.work import Work
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.transient.sensitivity import Sensitivity


@dataclass(frozen=True)
class Safeguards:
    """The precautions that a march takes, each of which is off until an earlier march has shown the need for it."""

    sensitivity: Sensitivity | None = None  # of a system of ODEs
    frequency: float = 0.0  # of an oscillation that grows, and that steps must therefore resolve while it decays too
    regrowing: tuple[str, ...] = ()  # fields that fade and then grow, so that their relative error counts
    kinks: bool = False  # whether steps of ODEs end at the kinks of abs, min and max
    gradual: bool = False  # whether sudden conditions are brought in gradually, and young layers resolved
    waves: float = 0.0  # across the domain, that the grid must resolve everywhere, since ripples grow ahead of a front
    all_modes: bool = False  # whether substeps follow even the damped modes, since one of those grows at some time
    dispersive: bool = False  # whether short waves spread undamped, so that what an early mesh drops is never made good

    def saved(self) -> Work:
        sensitivity = self.sensitivity and (self.sensitivity.times, self.sensitivity.gains)
        return {**vars(self), "sensitivity": sensitivity}

    @classmethod
    def restored(cls, saved: Work) -> Self:
        sensitivity = saved["sensitivity"] and Sensitivity(*saved["sensitivity"])
        return cls(**{**saved, "sensitivity": sensitivity, "regrowing": tuple(saved["regrowing"])})


@dataclass(frozen=True)
class AmplifiedRounding:
    """The most that one rounding error grows to, as a relative error of the answer, and when and where it is made."""

    error: float
    time: float
    field: str


@dataclass(frozen=True)
class MarchResult(PassResult):
    """A pass through time, with the precautions that it needed and what its dynamics make of rounding."""

    safeguards: Safeguards = field(default_factory=Safeguards)
    rounding: AmplifiedRounding | None = None
    # For each step, its end, the longest of its exponential substeps, and their number. No rows if none were tried.
    substeps: Floats = field(default_factory=lambda: np.empty((0, 3)))
    # Each mesh of a march that took substeps, after the time from which it was used.
    meshes: Sequence[tuple[float, Discretisation]] = ()

    def saved(self) -> Work:
        rounding = self.rounding and astuple(self.rounding)
        return {
            **super().saved(),
            "safeguards": self.safeguards.saved(),
            "rounding": rounding,
            "substeps": self.substeps,
            "meshes": [(time, system.saved()) for time, system in self.meshes],
        }

    @classmethod
    def restored(cls, saved: Work, system: Discretisation) -> Self:
        safeguards = Safeguards.restored(saved["safeguards"])
        rounding = saved["rounding"] and AmplifiedRounding(*saved["rounding"])
        result = replace(super().restored(saved, system), safeguards=safeguards, rounding=rounding)
        meshes = [(time, system.restored(mesh)) for time, mesh in saved.get("meshes", ())]
        return replace(result, substeps=saved.get("substeps", result.substeps), meshes=meshes)


def without_schedule(previous: PassResult | None) -> PassResult | None:
    """The pass before, for a march that is to have its whole mesh from the start, since something was missed."""
    return replace(previous, meshes=()) if isinstance(previous, MarchResult) else previous


class RepeatMarch(Exception):
    """The march may have dropped something that grows, and must start again."""

    def __init__(self, system: Discretisation, safeguards: Safeguards) -> None:
        """Carries the discrete equations, perhaps on a finer mesh, and the precautions for the next march."""
        self.system = system
        self.safeguards = safeguards
