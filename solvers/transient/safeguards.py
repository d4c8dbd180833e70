"""What a march has learnt about the errors that its dynamics amplify, for a repeat of it and for the next pass."""

from dataclasses import dataclass, field

from pdsl.compiler.grid.mesh import Mesh
from pdsl.solvers.discretisation.level import Outcome
from pdsl.solvers.transient.sensitivity import Sensitivity


@dataclass(frozen=True)
class Safeguards:
    sensitivity: Sensitivity | None = None  # of a system of ODEs
    frequency: float = 0.0  # of an oscillation that grows, and that steps must therefore resolve while it decays too
    regrowing: tuple[str, ...] = ()  # fields that fade and then grow, so that their relative error counts
    kinks: bool = False  # whether steps of ODEs end at the kinks of abs, min and max
    gradual: bool = False  # whether sudden conditions are brought in gradually, and young layers resolved
    waves: float = 0.0  # across the domain, that the grid must resolve everywhere, since ripples grow ahead of a front


@dataclass(frozen=True)
class Rounding:
    """The most that one rounding error grows to, as a relative error of the answer, and when and where it is made."""

    error: float
    time: float
    field: str


@dataclass(frozen=True)
class MarchOutcome(Outcome):
    safeguards: Safeguards = field(default_factory=Safeguards)
    rounding: Rounding | None = None


class Repeat(Exception):
    """The march may have dropped something that grows, and must start again."""

    def __init__(self, mesh: Mesh, safeguards: Safeguards) -> None:
        self.mesh, self.safeguards = mesh, safeguards
