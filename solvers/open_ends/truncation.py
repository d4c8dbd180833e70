"""Infinite intervals, by domain truncation: the cut moves out until the solution has settled before it.

See Boyd, Chebyshev and Fourier Spectral Methods (Dover, 2001), chapter 17. A solution that decays as a power needs a
very distant cut, and its coordinate is then stretched. The extent is the number that the statement has in place of inf.
A tail is what a field has left of its variation at the cut, as `tails` explains.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pdsl.language.build import build_statement
from pdsl.language.errors import ConvergenceError
from pdsl.language.statement import TIME, Frozen, Statement
from pdsl.language.symbols import Convolve
from pdsl.results.readings.far_field import SHELL, SLOWEST_RATIO
from pdsl.results.solution import Solution
from pdsl.solvers.eigen.solutions import eigenvalue_of
from pdsl.solvers.open_ends.dominant_balance import farthest_change
from pdsl.solvers.open_ends.on_box import BoxSolver, solve_on_box
from pdsl.solvers.open_ends.tails import OpenEnd, Tail, errors_within, open_ends, tail_of

_FIRST_CUT = 16  # times the distance of the last change of dominant terms: e^-x has fallen to 1e-5 in the last shell
_TAIL_SHARE = 0.3  # of tol, for what the cut leaves out
_AIM = 0.3  # of that share, so that the next cut is far enough although the tail falls a little more slowly
_MOST_GROWTH = (4, 64, 1e4)  # of the distance of the cut, in the first step, the second, and each later one
_BLIND_GROWTH = 4  # where the tail does not fall yet,
_BLIND_STEPS = 4  # of which so many in a row show that it never will
_MOST_STEPS = 12
_STRETCHED = 100  # times the length on which the solution mainly varies: a longer interval is stretched
_SHORTER = 4  # the factor by which a first cut is brought in, if no solution is found with it
_FARTHEST = 1e20  # times the first cut: a tail that needs more falls too slowly for any tol
_VARYING = 0.01  # of its greatest departure from the far field: beyond the last place with more, a field has settled
_CORE = 0.3  # and the same for the length on which it mainly varies


def solve_unbounded(statement: Statement, solver: BoxSolver, tol: float, near: float = 0.0) -> list[Solution]:
    """Solutions within tol over the part where they vary. `near` is the size of any eigenvalues that are sought."""
    start = max(abs(end.start) if math.isfinite(end.start) else 0.0 for end in open_ends(statement))
    least = statement.source.get("extent", 0.0) - start  # that of any places which the problem or its data name
    first = distance = max(_FIRST_CUT * _natural_length(statement, near, start), least)
    own_tol = (1 - _TAIL_SHARE) * tol
    stretches: dict[str, float] = {}
    blind_steps = 0
    earlier: tuple[float, _Verdict] | None = None  # the distance of the last cut, and its worst verdict
    for step in range(_MOST_STEPS):
        try:
            solutions = solve_on_box(cut_at(statement, start + distance), stretches, solver, own_tol)
        except ConvergenceError as error:
            if earlier and blind_steps:
                break
            if step or error.solution or distance <= _SHORTER * least or "max_seconds" in str(error):
                raise ConvergenceError(f"with inf cut off at {start + distance:.3g}, {error}") from None
            distance /= _SHORTER
            continue
        verdicts = [_Verdict(solution, tol) for solution in solutions]
        worst = max(verdicts, key=lambda verdict: verdict.lost)
        if worst.lost <= _TAIL_SHARE * tol:
            if (error_within := max(verdict.error for verdict in verdicts)) <= tol:
                return [verdict.solution() for verdict in verdicts]
            own_tol = min(own_tol, max(own.error_estimate for own in solutions)) * _AIM * tol / error_within
            growth = 1.0
        else:
            ratio = _falling_ratio(earlier, distance, worst)
            blind_steps = 0 if ratio < SLOWEST_RATIO else blind_steps + 1
            growth = _BLIND_GROWTH if blind_steps else _growth(ratio, _AIM * _TAIL_SHARE * tol / worst.lost, step)
        earlier = distance, worst
        distance *= growth
        if blind_steps > _BLIND_STEPS or distance > _FARTHEST * first:
            break
        stretches = _stretches(statement, verdicts, distance)
    assert earlier
    raise ConvergenceError(earlier[1].failure())


def _falling_ratio(earlier: tuple[float, "_Verdict"] | None, distance: float, worst: "_Verdict") -> float:
    """By which the worst tail falls from shell to shell: within the last solution, or since the cut before.

    A condition at the cut bends a slow tail down, so that only a second cut shows it to fall.
    """
    if not earlier or earlier[0] == distance or not earlier[1].lost:
        return worst.ratio
    shells = math.log(earlier[0] / distance) / math.log(SHELL)
    return min(worst.ratio, float((worst.lost / earlier[1].lost) ** (1 / shells)))


def _growth(ratio: float, fall: float, step: int) -> float:
    """The factor on the distance of the cut at which a tail with this ratio has fallen by the factor `fall`."""
    most = _MOST_GROWTH[min(step, len(_MOST_GROWTH) - 1)]
    shells = math.log(fall) / math.log(ratio) if ratio else 0.0
    return math.exp(min(-math.log(SHELL) * max(shells, 1.0), math.log(most)))


def cut_at(statement: Statement, extent: float) -> Statement:
    """The statement with this number in place of inf. It keeps any values that a fit or a batch has given it."""
    built = build_statement({**statement.source, "extent": float(extent), "data": statement.data})
    parameters = Frozen({**built.parameters, **statement.parameters})
    return replace(built, parameters=parameters, expansions=statement.expansions, inputs=statement.inputs)


def _natural_length(statement: Statement, near: float, start: float) -> float:
    """The farthest change of dominant terms toward any end, or else the distance of the finite bound, or else 1."""
    if statement.eigenvalue:
        statement = replace(statement, parameters=Frozen({**statement.parameters, statement.eigenvalue: near}))
    changes = [
        farthest_change(statement, end.name, end.start if math.isfinite(end.start) else 0.0, int(np.sign(end.cut)))
        for end in open_ends(statement)
    ]
    return max(filter(None, changes), default=start or 1.0)


def _stretches(statement: Statement, verdicts: Sequence["_Verdict"], distance: float) -> dict[str, float]:
    """The scale of each coordinate that is to be stretched.

    Time steps and the meshes of shapes grow outward by themselves, and a kernel needs its own coordinates.
    """
    if not statement.is_box or any(relation.residual.has(Convolve) for relation in statement.relations):
        return {}
    cores = {name: max(verdict.core(name) for verdict in verdicts) for name in statement.infinite}
    fixed = [name for name in cores if name != TIME and name not in statement.moving]
    return {name: cores[name] for name in fixed if 0 < _STRETCHED * cores[name] < distance}


class _Verdict:
    """A solution of the problem that is cut off, as one of the infinite problem.

    `lost` is the relative error that the cut leaves in the worst tail, and `ratio` is how that tail falls.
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
        self._part = self._varying_part()
        self._within = errors_within(solution, self._part)
        losses = {key: tail.beyond / max(self._scale(key[0]), tail.growth) for key, tail in self._tails.items()}
        self._worst = max(losses, key=losses.__getitem__)
        self.lost = losses[self._worst]
        self.ratio = self._tails[self._worst].ratio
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

    def _varying_part(self) -> dict[str, tuple[float, float]]:
        """For each infinite coordinate, the interval beyond which all fields follow their far fields.

        If nothing varies along it, that is all of it up to the cut.
        """
        statement = self._solution.statement
        part = {name: [*statement.domain[name]] for name in statement.infinite}
        for end in open_ends(statement):
            reach = self._reach(end, _VARYING)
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
            grows = tail.growth > self._tol * self._scale(field) / _AIM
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
