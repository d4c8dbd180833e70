"""Why a network can do no better, in words for the user."""

from pdsl.solvers.base import Stalled


class FinalStall(Stalled):
    """A stall that no other start and no other network would mend."""


class RoundingLimit(FinalStall):
    def __init__(self) -> None:
        super().__init__("Its residual is down to rounding.")


class UnresolvedPeak(FinalStall):
    def __init__(self, line: str) -> None:
        super().__init__(
            f"A term in {line} peaks over too narrow a range of the solution for a network to follow. Widen the peak, "
            "or write it in the coordinates."
        )


class TooRough(Stalled):
    """Many units, and not a poor start, have failed to resolve the solution."""
