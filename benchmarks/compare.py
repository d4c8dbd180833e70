"""What a comparison is, and how its two sides come to be timed to the same error."""

import math
import statistics
from dataclasses import dataclass, field, replace

LOOSEST_TOL = 0.1  # pdsl must still give an answer worth having where a peer has none.


@dataclass(frozen=True)
class Entry:
    """A module of `runners`, the keywords of its `run`, and a limit on its threads."""

    runner: str
    setup: dict = field(default_factory=dict)
    threads: int | None = None


@dataclass(frozen=True)
class Comparison:
    suite: str
    problem: str
    peer: str
    theirs: Entry
    ours: Entry | None  # Is given `tol` as well, unless it has one.
    variant: str = ""
    target: float | None = None  # The error to reach. Without one, it is the peer's final error.
    cap: float = math.inf  # Seconds after which a peer that stalls short of the target is given up.
    slow: bool = False  # Takes minutes, so it has its own number of seeds.


@dataclass(frozen=True)
class Outcome:
    """Medians over the seeds. A figure is infinite where most trials failed, and None where there were none."""

    comparison: Comparison
    error: float
    peer_seconds: float
    peer_reached: bool  # If not, `peer_seconds` is how long it tried.
    peer_capped: bool
    peer_curves: list
    our_seconds: float | None = None
    our_error: float | None = None
    our_curves: list = field(default_factory=list)

    @property
    def ratio(self):
        if self.our_seconds is None or math.isinf(self.our_seconds) or math.isinf(self.peer_seconds):
            return None
        return self.peer_seconds / self.our_seconds


def time_peer(comparison, bench, seeds):
    """Of the two median times of an even number of seeds, both sides take the one that favours the peer."""
    curves = [
        bench.curve(comparison.theirs, comparison.problem, seed, comparison.target, comparison.cap)
        for seed in range(seeds)
    ]
    spent, final_error = _median_end(curves)
    error = comparison.target or final_error
    seconds = statistics.median_low(next((s for s, e in curve if e <= error), math.inf) for curve in curves)
    reached = math.isfinite(seconds)
    return Outcome(comparison, error, seconds if reached else spent, reached, bench.cap <= spent < math.inf, curves)


def time_ours(outcome, bench, seeds):
    ours = outcome.comparison.ours
    if ours is None or math.isinf(outcome.error):
        return outcome
    ours = replace(ours, setup={"tol": min(outcome.error, LOOSEST_TOL)} | ours.setup)
    curves = [bench.curve(ours, outcome.comparison.problem, seed) for seed in range(seeds)]
    seconds, error = _median_end(curves)
    return replace(outcome, our_seconds=seconds, our_error=error, our_curves=curves)


def _median_end(curves):
    ends = [curve[-1] if curve and math.isfinite(curve[-1][1]) else (math.inf, math.inf) for curve in curves]
    return tuple(statistics.median_high(column) for column in zip(*ends))
