"""Infinite intervals, by domain truncation: the cut moves out until the solution has settled before it.

See Boyd, Chebyshev and Fourier Spectral Methods (Dover, 2001), chapter 17. A solution that decays as a power needs a
very distant cut, and its coordinate is then stretched. The extent is the number that the statement has in place of inf.
A tail is what a field has left of its variation at the cut, as `tails` explains.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pdsl.language.build import build_statement
from pdsl.language.coordinate_maps import CoordinateMap
from pdsl.language.cuts import with_cuts
from pdsl.language.errors import ConvergenceError, TimeLimitError
from pdsl.language.statement import TIME, Frozen, Statement
from pdsl.language.symbols import Convolve, jet_variables
from pdsl.results.readings.far_field import SHELL, SLOWEST_RATIO
from pdsl.results.solution import Solution
from pdsl.solvers.open_ends.dominant_balance import farthest_change, overwhelmed_at
from pdsl.solvers.open_ends.on_box import BoxSolver, solve_on_box
from pdsl.solvers.open_ends.tails import OpenEnd, open_ends
from pdsl.solvers.open_ends.truncation_error import AIM, TAIL_SHARE, TruncatedSolution

# The least and the most, in distances of the last change of dominant terms. At the most, e^-x ends near 1e-5.
_FIRST_CUT = (2, 16)
_MOST_GROWTH = (4, 64, 1e4)  # of the distance of the cut, in the first step, the second, and each later one
_BLIND_GROWTH = 4  # where the tail does not fall yet,
_BLIND_STEPS = 4  # of which so many in a row show that it never will
_MOST_STEPS = 12
_STRETCHED = 100  # times the length on which the solution mainly varies: a longer interval is stretched
_ROOM = 1.5  # times the distance by which a solution has settled: a cut whose last shell lies beyond that
_SHORTER = 4  # the factor by which a first cut is brought in, if no solution is found with it
_FARTHEST = 1e20  # times the first cut: a tail that needs more falls too slowly for any tol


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
            is_late = isinstance(error, TimeLimitError)  # which says nothing about the tails
            if any(cut.blind_steps for cut in cuts) and not is_late:
                break
            if step or error.solution or is_late or not _moved_for_a_retry(statement, cuts):
                before = f" With a nearer cut, {unsettled}" if unsettled else ""
                places = " and ".join(f"{cut.end.name} = {cut.place:.3g}" for cut in cuts)
                raise type(error)(f"with inf cut off at {places}, {error}{before}") from None
            continue
        tol = max(tol, solutions[0].report.tol)  # a method may have a default of its own
        truncations = [TruncatedSolution(solution, tol) for solution in solutions]
        worst = max(truncations, key=lambda truncation: truncation.lost)
        if worst.lost > TAIL_SHARE * tol:
            unsettled = worst.failure()
            for index, cut in enumerate(cuts):
                cut.lengthen(*max(truncation.losses[index] for truncation in truncations), TAIL_SHARE * tol)
        else:
            error_within = max(truncation.error for truncation in truncations)
            # A long stretch in which nothing happens makes the solver's own measure too lenient.
            if not ((error_within > tol or worst.has_jumps) and _tightened(cuts, truncations)):
                if error_within <= tol:
                    return [truncation.solution() for truncation in truncations]
                own_tol = max(own.error_estimate for own in solutions) * AIM * tol / error_within
        if any(cut.is_hopeless for cut in cuts):
            break
        stretches = _stretches(statement, truncations, cuts)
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
            shells = math.log(AIM * allowed / lost) / math.log(ratio)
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


def _tightened(cuts: Sequence[_Cut], truncations: Sequence[TruncatedSolution]) -> bool:
    """Brings each cut in to just beyond where the solutions have settled. False if none moves."""
    needed = [max(truncation.settled[index] for truncation in truncations) for index in range(len(cuts))]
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


def _stretches(
    statement: Statement, truncations: Sequence[TruncatedSolution], cuts: Sequence[_Cut]
) -> dict[str, float]:
    """The scale of each coordinate that is to be stretched.

    Time steps and the meshes of shapes grow outward by themselves, and a kernel needs its own coordinates.
    """
    if not statement.is_box or any(relation.residual.has(Convolve) for relation in statement.relations):
        return {}
    cores = {name: max(truncation.core(name) for truncation in truncations) for name in statement.infinite}
    fixed = [name for name in cores if name != TIME and name not in statement.moving]
    distances = {name: max(cut.distance for cut in cuts if cut.end.name == name) for name in fixed}
    return {name: cores[name] for name in fixed if 0 < _STRETCHED * cores[name] < distances[name]}
