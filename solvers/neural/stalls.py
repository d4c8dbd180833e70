"""Why a network can do no better, in words for the user."""

from pdsl.solvers.base import Stalled

ANOTHER_NETWORK = "It may need another network, optimiser or rate; with no options set the method chooses its own."


class FinalStall(Stalled):
    """A stall that no other start and no other network would mend."""


class RoundingLimit(FinalStall):
    """The residual is so small that rounding keeps it from falling further."""

    def __init__(self) -> None:
        super().__init__("Its residual is down to rounding.")


class UnresolvedPeak(FinalStall):
    """A term of the cited `line` is large only over a range of the solution too narrow for the network to follow."""

    def __init__(self, line: str) -> None:
        super().__init__(
            f"A term in {line} peaks over too narrow a range of the solution for a network to follow. Widen the peak, "
            "or write it in the coordinates."
        )


class TooRough(Stalled):
    """Many units, and not a poor start, have failed to resolve the solution."""


class WrongLayout(Exception):
    """Scattered units, or a lattice of them, do not suit the solution. The other is tried, so no user sees this."""
