"""What a march has learnt about the errors that its dynamics amplify, for a repeat of it and for the next pass."""

from dataclasses import dataclass, field

from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.result import PassResult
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
class AmplifiedRounding:
    """The most that one rounding error grows to, as a relative error of the answer, and when and where it is made."""

    error: float
    time: float
    field: str


@dataclass(frozen=True)
class MarchResult(PassResult):
    safeguards: Safeguards = field(default_factory=Safeguards)
    rounding: AmplifiedRounding | None = None


class RepeatMarch(Exception):
    """The march may have dropped something that grows, and must start again."""

    def __init__(self, system: Discretisation, safeguards: Safeguards) -> None:
        self.system = system
        self.safeguards = safeguards
