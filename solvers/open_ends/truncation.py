"""Infinite intervals, by domain truncation: the cut moves out until the solution has settled before it.

See Boyd, Chebyshev and Fourier Spectral Methods (Dover, 2001), chapter 17. A solution that decays as a power needs a
very distant cut, and its coordinate is then stretched. The extent is the number that the statement has in place of inf.
A tail is what a field has left of its variation at the cut, as `tails` explains.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pdsl.compiler.evaluation import evaluate
from pdsl.language.build import build_statement
from pdsl.language.coordinate_maps import CoordinateMap
from pdsl.language.cuts import with_cuts
from pdsl.language.errors import ConvergenceError
from pdsl.language.statement import TIME, Frozen, Statement
from pdsl.language.symbols import Convolve, jet_variables
from pdsl.results.measure import is_in_absolute_norm
from pdsl.results.readings.far_field import SHELL, SLOWEST_RATIO
from pdsl.results.sampling import breaks_along
from pdsl.results.solution import Solution
from pdsl.solvers.eigen.solutions import eigenvalue_of
from pdsl.solvers.open_ends.dominant_balance import farthest_change, overwhelmed_at
from pdsl.solvers.open_ends.on_box import BoxSolver, solve_on_box
from pdsl.solvers.open_ends.tails import OpenEnd, Tail, errors_within, open_ends, tail_of

# The least and the most, in distances of the last change of dominant terms. At the most, e^-x ends near 1e-5.
_FIRST_CUT = (2, 16)
_TAIL_SHARE = 0.3  # of tol, for what the cut leaves out
_AIM = 0.3  # of that share, so that the next cut is far enough although the tail falls a little more slowly
_MOST_GROWTH = (4, 64, 1e4)  # of the distance of the cut, in the first step, the second, and each later one
_BLIND_GROWTH = 4  # where the tail does not fall yet,
_BLIND_STEPS = 4  # of which so many in a row show that it never will
_MOST_STEPS = 12
_STRETCHED = 100  # times the length on which the solution mainly varies: a longer interval is stretched
_ROOM = 1.5  # times the distance by which a solution has settled: a cut whose last shell lies beyond that
_BEYOND = 1.1  # times the way that a bound travels, so that what lies just ahead of it is shown
_SHORTER = 4  # the factor by which a first cut is brought in, if no solution is found with it
_FARTHEST = 1e20  # times the first cut: a tail that needs more falls too slowly for any tol
_VARYING = 0.01  # of its greatest departure from the far field: beyond the last place with more, a field has settled
_CORE = 0.3  # and the same for the length on which it mainly varies


def solve_unbounded(statement: Statement, solver: BoxSolver, tol: float, near: float = 0.0) -> list[Solution]:
    """Solutions within tol over the part where they vary. `near` is the size of any eigenvalues that are sought."""
    cuts = [_Cut(statement, end, near) for end in open_ends(statement)]
    own_tol = tol
    stretches: dict[str, float] = {}
    unsettled = ""
    for step in range(_MOST_STEPS):
        try:
            solutions = solve_on_box(_cut_at(statement, cuts), stretches, solver, own_tol)
        except ConvergenceError as error:
            if any(cut.blind_steps for cut in cuts):
                break
            if step or error.solution or "max_seconds" in str(error) or not _moved_for_a_retry(statement, cuts):
                before = f" With a nearer cut, {unsettled}" if unsettled else ""
                places = " and ".join(f"{cut.end.name} = {cut.place:.3g}" for cut in cuts)
                raise ConvergenceError(f"with inf cut off at {places}, {error}{before}") from None
            continue
        tol = max(tol, solutions[0].report.tol)  # a method may have a default of its own
        verdicts = [_Verdict(solution, tol) for solution in solutions]
        worst = max(verdicts, key=lambda verdict: verdict.lost)
        if worst.lost > _TAIL_SHARE * tol:
            unsettled = worst.failure()
            for index, cut in enumerate(cuts):
                cut.lengthen(*max(verdict.losses[index] for verdict in verdicts), _TAIL_SHARE * tol)
        else:
            error_within = max(verdict.error for verdict in verdicts)
            # A long stretch in which nothing happens makes the solver's own measure too lenient.
            if not ((error_within > tol or worst.has_jumps) and _tightened(cuts, verdicts)):
                if error_within <= tol:
                    return [verdict.solution() for verdict in verdicts]
                own_tol = max(own.error_estimate for own in solutions) * _AIM * tol / error_within
        if any(cut.is_hopeless for cut in cuts):
            break
        stretches = _stretches(statement, verdicts, cuts)
    raise ConvergenceError(unsettled or "the error does not fall below tol over the part where the solution varies.")


class _Cut:
    """The `distance` from its start at which one infinite end is cut off."""

    def __init__(self, statement: Statement, end: OpenEnd, near: float) -> None:
        """Starts well beyond the last change of dominant terms, and beyond any place that is named."""
        self.end = end
        self._direction = 1 if end.cut > end.start else -1
        self._start = end.start
        if end.name in statement.moving:  # it is measured from the farthest place that the other bound is known to take
            mapping = CoordinateMap(statement, {})
            known = [
                mapping.known_bounds(end.name, time)[self._direction < 0] for time in statement.domain.get(TIME, [0.0])
            ]
            self._start = max(filter(math.isfinite, known), key=lambda place: self._direction * place, default=0.0)
        if statement.eigenvalue:
            statement = replace(statement, parameters=Frozen({**statement.parameters, statement.eigenvalue: near}))
        ray = statement, end.name, self._start, self._direction
        length = farthest_change(*ray) or abs(self._start) or 1.0
        named = [self._direction * (place - self._start) for place in _named_places(statement, end.name)]
        self._least = _FIRST_CUT[0] * max(named, default=0.0)
        self.distance = max(float(np.clip(overwhelmed_at(*ray), *np.multiply(_FIRST_CUT, length))), self._least)
        self._first = self.distance
        self._steps = 0
        self.blind_steps = 0
        self._earlier: tuple[float, float] | None = None  # the last distance, and the error that it left

    @property
    def place(self) -> float:
        return self._start + self._direction * self.distance

    @property
    def is_hopeless(self) -> bool:
        return self.blind_steps > _BLIND_STEPS or self.distance > _FARTHEST * self._first

    def shorten(self, distance: float) -> bool:
        """Brings the cut in to this distance. False if that would not halve it, or if it has had to move out."""
        distance = max(distance, self._least)
        if self._steps or not 0 < distance <= self.distance / 2:
            return False
        self.distance = distance
        return True

    def lengthen(self, lost: float, ratio: float, allowed: float) -> None:
        """Moves the cut out so far that the relative error `lost` should fall to what is `allowed`.

        The tail falls by `ratio` from shell to shell. A condition at the cut bends a slow tail down, so that only the
        comparison with the cut before may show it to fall.
        """
        if lost <= allowed:
            return
        if self._earlier:
            distance, before = self._earlier
            ratio = min(ratio, (lost / before) ** (math.log(SHELL) / math.log(distance / self.distance)))
        self._earlier = self.distance, lost
        self.blind_steps = 0 if ratio < SLOWEST_RATIO else self.blind_steps + 1
        if self.blind_steps:
            self.distance *= _BLIND_GROWTH
        else:
            most = _MOST_GROWTH[min(self._steps, len(_MOST_GROWTH) - 1)]
            shells = math.log(_AIM * allowed / lost) / math.log(ratio)
            self.distance /= SHELL ** float(np.clip(shells, 1, -math.log(most) / math.log(SHELL)))
        self._steps += 1


def _moved_for_a_retry(statement: Statement, cuts: Sequence[_Cut]) -> bool:
    """Moves the first cuts, with which no solution was found. False if none can move.

    A bound that moves may have run into its cut. Otherwise a nonlinear problem is easier on a shorter interval.
    """
    reached = [cut for cut in cuts if cut.end.name in statement.moving]
    for cut in reached:
        cut.distance *= _MOST_GROWTH[1]
    moved = reached or [cut for cut in cuts if cut.shorten(cut.distance / _SHORTER)]
    return bool(moved)


def _tightened(cuts: Sequence[_Cut], verdicts: Sequence["_Verdict"]) -> bool:
    """Brings each cut in to just beyond where the solutions have settled. False if none moves."""
    needed = [max(verdict.settled[index] for verdict in verdicts) for index in range(len(cuts))]
    moved = [cut.shorten(_ROOM * max(own, max(needed) / _SHORTER)) for cut, own in zip(cuts, needed)]
    return any(moved)


def _named_places(statement: Statement, name: str) -> list[float]:
    """The places along a coordinate that the lines name, other than its ends, and those that must be reached.

    A source has an `extent` of its own where data, or a batch's points, lie so far out.
    """
    places = [relation.fixed[name] for relation in statement.relations if name in relation.fixed]
    for jet in (jet for relation in statement.relations for jet in jet_variables(relation.residual)):
        places += [at for own, at in jet.at if own == name and isinstance(at, float)]
    places = [place for place in places if place not in statement.domain[name]]
    extent = statement.source.get("extent", 0.0) / _FIRST_CUT[0]
    return [*places, -extent, extent] if extent else places


def with_extent(statement: Statement, extent: float) -> Statement:
    """The statement with this number in place of inf. It keeps any values that a fit or a batch has given it."""
    built = build_statement({**statement.source, "extent": float(extent), "data": statement.data})
    parameters = Frozen({**built.parameters, **statement.parameters})
    return replace(built, parameters=parameters, expansions=statement.expansions, inputs=statement.inputs)


def _cut_at(statement: Statement, cuts: Sequence[_Cut]) -> Statement:
    """The statement with each infinite end cut off at its own place."""
    intervals = {name: [*statement.domain[name]] for name in statement.infinite}
    for cut in cuts:
        intervals[cut.end.name][cut.end.cut > cut.end.start] = cut.place
    reach = max(abs(end) for ends in intervals.values() for end in ends if math.isfinite(end))
    # The parser must place the lines on a domain that holds the one which is solved on.
    wide = with_extent(statement, 2 * reach)
    return with_cuts(wide, {name: (lower, upper) for name, (lower, upper) in intervals.items()})


def _stretches(statement: Statement, verdicts: Sequence["_Verdict"], cuts: Sequence[_Cut]) -> dict[str, float]:
    """The scale of each coordinate that is to be stretched.

    Time steps and the meshes of shapes grow outward by themselves, and a kernel needs its own coordinates.
    """
    if not statement.is_box or any(relation.residual.has(Convolve) for relation in statement.relations):
        return {}
    cores = {name: max(verdict.core(name) for verdict in verdicts) for name in statement.infinite}
    fixed = [name for name in cores if name != TIME and name not in statement.moving]
    distances = {name: max(cut.distance for cut in cuts if cut.end.name == name) for name in fixed}
    return {name: cores[name] for name in fixed if 0 < _STRETCHED * cores[name] < distances[name]}


class _Verdict:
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
        self.settled = [self._reach(end, _AIM * _TAIL_SHARE * tol) for end in open_ends(statement)]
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
