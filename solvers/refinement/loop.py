"""Passes over a problem, each finer everywhere than the last, so that their difference measures the error.

This is Runge's principle, as used in COLSYS (Ascher, Christiansen and Russell, Math. Comp. 33, 1979).

A pass is one solve of the whole problem. A march is an integration in time, or along the coordinate that plays its
part. A breakdown, or ending, is a time at which a march could not go on.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Generic, TypeVar

from pdsl.language.errors import ConvergenceError
from pdsl.solvers.advice import looser_tol
from pdsl.solvers.base import Stalled
from pdsl.solvers.transient.breakdown import Breakdown

Result = TypeVar("Result")  # of a pass
Proposal = TypeVar("Proposal")  # what is made of it, for the caller to judge

_SAME_ENDING = 0.05  # two breakdowns whose times differ by less than this share are the solution's own


class Refinement(ABC, Generic[Result, Proposal]):
    """The passes of one solve. A subclass says how one is solved, and how the next is made finer."""

    most_passes = 20

    def __init__(self, start: float = 0.0) -> None:
        """`start` is where a march begins."""
        self._start = start
        self.endings: list[Breakdown] = []  # of the passes since the last that came through
        self.estimate = math.inf  # of the last pass's error, as the caller judged it
        self.least_estimate = math.inf

    @abstractmethod
    def solve(self) -> Result:
        """The next pass. Raises Breakdown if its march cannot go on."""

    @abstractmethod
    def proposal(self, result: Result) -> Proposal | None:
        """The pass's answer, with how to estimate its error. None if there is nothing to judge yet."""

    @abstractmethod
    def build_on(self, result: Result) -> None:
        """Makes a result that was not good enough the start of the next pass. Raises Stalled if that is futile."""

    @abstractmethod
    def tighten(self) -> None:
        """Makes the next pass finer, whether or not the last came through."""

    def proposals(self) -> Generator[Proposal, float, None]:
        """Yields ever better answers, and is sent the estimated error of each. Raises Stalled when it has no more."""
        for _ in range(self.most_passes):
            try:
                result = self.solve()
            except Breakdown as breakdown:
                self.endings.append(breakdown)
                self.judge_endings()
            else:
                self.endings = []
                proposal = self.proposal(result)
                self.estimate = math.inf if proposal is None else (yield proposal)
                self.least_estimate = min(self.least_estimate, self.estimate)
                self.build_on(result)
            self.tighten()
        raise Stalled(f"It did not settle in {self.most_passes} refinements.{self.advice}")

    @property
    def advice(self) -> str:
        """A sentence on the tol that has been met, or nothing if there is no useful one."""
        return looser_tol(self.least_estimate)

    @property
    def spans(self) -> list[float]:
        """How far each of the marches that broke down came."""
        return [abs(ending.time - self._start) for ending in self.endings]

    def judge_endings(self) -> None:
        """Raises once two passes agree on where the solution ends. Until then a finer one may come through."""
        spans = self.spans
        if len(spans) > 1 and abs(spans[-1] - spans[-2]) <= _SAME_ENDING * spans[-1]:
            raise ConvergenceError(str(self.endings[-1])) from None
