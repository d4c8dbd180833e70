"""The error of a solution on an interval that was cut off, as a solution of the problem on the infinite one.

It is the solver's error over the part where the fields vary, plus what their tails lose at the cut. A field's far field
is the polynomial that it tends to, and its tail is what departs from that, as `tails` explains.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pdsl.compiler.evaluation import evaluate
from pdsl.language.statement import TIME
from pdsl.results.measure import is_in_absolute_norm
from pdsl.results.sampling import breaks_along
from pdsl.results.solution import Solution
from pdsl.solvers.eigen.solutions import eigenvalue_of
from pdsl.solvers.open_ends.tails import OpenEnd, Tail, errors_within, open_ends, tail_of

TAIL_SHARE = 0.3  # of tol, for what the cut leaves out
AIM = 0.3  # of that share, so that the next cut is far enough although the tail falls a little more slowly
_BEYOND = 1.1  # times the way that a bound travels, so that what lies just ahead of it is shown
_VARYING = 0.01  # of its greatest departure from the far field: beyond the last place with more, a field has settled
_CORE = 0.3  # and the same for the length on which it mainly varies


class TruncatedSolution:
    """A solution of the problem that is cut off, as one of the infinite problem.

    `lost` is the relative error that the cut leaves in the worst tail. `losses` has that for each end, with the
    ratio by which the tail falls there. `settled` has the distance beyond which the tails are well within tol.
    """

    def __init__(self, solution: Solution, tol: float) -> None:
        self._solution = solution
        self._tol = tol
        statement = solution.statement
        self._tails: dict[tuple[str, OpenEnd], Tail] = {
            (field, end): tail_of(solution, field, end)
            for end in open_ends(statement)
            for field, coordinates in statement.fields.items()
            if end.name in coordinates
        }
        # Samples cannot measure an error at jumps. It is then the solver's own, over an interval that is kept short.
        self.has_jumps = any(map(is_in_absolute_norm, solution.fields.values()))
        self._part = (
            {name: statement.domain[name] for name in statement.infinite} if self.has_jumps else self._varying_part()
        )
        self._within = {} if self.has_jumps else errors_within(solution, self._part)
        losses = {key: tail.beyond / max(self._scale(key[0]), tail.growth) for key, tail in self._tails.items()}
        self._worst = max(losses, key=losses.__getitem__)
        self.lost = losses[self._worst]
        self.losses = [
            max(((lost, self._tails[key].ratio) for key, lost in losses.items() if key[1] == end), default=(0.0, 0.0))
            for end in open_ends(statement)
        ]
        self.settled = [self._reach(end, AIM * TAIL_SHARE * tol) for end in open_ends(statement)]
        self._errors = {
            name: max(error, self._within.get(name, (0.0,))[0]) + self.lost
            for name, error in solution.report.errors.items()
        }
        self.error = max(self._errors.values())

    def _scale(self, field: str) -> float:
        return self._within[field][1] if field in self._within else self._solution.report.scales[field]

    def _reach(self, end: OpenEnd, share: float) -> float:
        """The distance beyond which each field departs from its far field by less than this share of its most."""
        most: dict[str, float] = {}
        for (field, _), tail in self._tails.items():
            whole = self._solution.statement.whole_field(field)
            most[whole] = max(most.get(whole, 0.0), tail.variation[0])
        own = [
            (self._solution.statement.whole_field(field), tail)
            for (field, at), tail in self._tails.items()
            if at == end
        ]
        return max((tail.reach(share * most[whole]) for whole, tail in own), default=0.0)

    def core(self, name: str) -> float:
        """The length along a coordinate on which the fields mainly vary."""
        return max(self._reach(end, _CORE) for end in open_ends(self._solution.statement) if end.name == name)

    def _travel(self, end: OpenEnd) -> float:
        """How far a bound moves toward this end. A thin layer ahead of it may lie between the samples of a tail."""
        statement = self._solution.statement
        if end.name not in statement.moving or TIME not in statement.domain:
            return 0.0
        bound = statement.moving[end.name][end.cut < end.start]
        times = breaks_along(statement, self._solution.fields, TIME)
        return (
            float(np.abs(evaluate(statement, bound, self._solution.fields, {TIME: times}) - end.start).max()) * _BEYOND
        )

    def _varying_part(self) -> dict[str, tuple[float, float]]:
        """For each infinite coordinate, the interval beyond which all fields follow their far fields.

        If nothing varies along it, that is all of it up to the cut.
        """
        statement = self._solution.statement
        part = {name: [*statement.domain[name]] for name in statement.infinite}
        for end in open_ends(statement):
            reach = max(self._reach(end, _VARYING), self._travel(end))
            digits = 1 - math.floor(math.log10(reach or 1.0))  # two of them, for the summary
            place = round(end.start + math.copysign(reach, end.cut - end.start), digits) + 0.0
            part[end.name][end.cut > end.start] = float(np.clip(place, *statement.domain[end.name]))
        return {
            name: (lower, upper) if lower < upper else statement.domain[name] for name, (lower, upper) in part.items()
        }

    def solution(self) -> Solution:
        """The solution with its errors over the varying part, the cut's included."""
        report = self._solution.report
        degrees: dict[str, dict[str, list[int]]] = {}
        for (field, end), tail in self._tails.items():
            grows = tail.growth > self._tol * self._scale(field) / AIM
            degrees.setdefault(field, {}).setdefault(end.name, [0, 0])[end.cut > end.start] = (
                tail.degree if grows else max(tail.degree - 1, 0)
            )
        open_ends: Mapping[str, object] = {**report.open_ends, "measured": self._part, "degrees": degrees}
        value = abs(eigenvalue_of(self._solution.statement))
        own = replace(
            report,
            tol=self._tol,
            errors=self._errors,
            scales={name: self._scale(name) for name in report.scales},
            margin=report.margin + self.lost,
            eigenvalue_error=report.eigenvalue_error + self.lost * value,
            open_ends=open_ends,
        )
        return replace(self._solution, report=own)

    def failure(self) -> str:
        """Why there is no answer, if the worst tail never falls."""
        field, end = self._worst
        statement = self._solution.statement
        toward = f"toward {end.name} = {'-' * (end.cut < end.start)}inf"
        if statement.eigenvalue:
            return (
                f"a mode does not decay {toward}, even by {end.cut:.3g}: its {statement.eigenvalue} lies in a "
                "continuous spectrum, or where the levels crowd toward one. Ask for fewer modes, or give near a "
                "value at or beyond the first level, such as the bottom of a well."
            )
        return (
            f"{statement.whole_field(field)} does not settle {toward}, even by {end.cut:.3g}. It oscillates, grows "
            "faster than a parabola, or cannot meet its condition there. Check that condition, or give a finite bound."
        )
