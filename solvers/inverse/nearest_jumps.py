"""Finds the jump of a computed solution that lies nearest to each reading, on lines through it along the coordinates.

A grid smears a jump over a few cells. So a jump shows as a narrow peak of the slope, which grows on a finer grid.

A reading is a measured value. A line holds all coordinates of a reading but one. Arrays have an entry for each reading,
which is NaN where no jump is found.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields

import numpy as np
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.evaluation import coordinates_of, evaluate
from pdsl.fields.base import Floats
from pdsl.language.symbols import nonlocal_terms
from pdsl.solvers.inverse.black_box import Solved

_MOST_INTERVALS = 256  # of a line, in which a jump is first looked for
_LEAST_CELLS = 4  # in an interval, so that most of a jump falls into one or two
_PROMINENCE = 3.0  # of the slope in an interval, over the mean of those two intervals away. A kink has 2.
_LEAST_JUMP = 0.01  # of the range of what is read: smaller ones are as likely the ripples behind a shock
_CLOSE_POINTS = 65  # over the five intervals around a jump
_PROBES = 17  # over the smear of a jump, on the coarse grid
_ISOLATED = 0.3  # of a jump, by which the values may go on changing over three times its smear
_STEEPENING = 0.3  # the least power of the grids' ratio by which a jump's slope grows. A contact's is 2/3.
SMEAR = 2.0  # widths to either side, beyond which a smeared jump has reached its end values


@dataclass(frozen=True)
class Jumps:
    """Where each jump is along its line, and the values `before` and `after` it.

    `axes` numbers the line's coordinate among the reading's. A width is the size over the steepest slope, and is
    NaN unless the jump stands alone.
    """

    axes: NDArray[np.intp]
    places: Floats
    widths: Floats
    slopes: Floats
    before: Floats
    after: Floats


class JumpFinder:
    """Looks for the jumps of one expression, on lines through the `points` at which it is read."""

    def __init__(self, points: Mapping[str, Floats], count: int) -> None:
        self._names = list(points)
        self._points = np.reshape([*points.values()], (len(points), count))

    def own_places(self, jumps: Jumps) -> Floats:
        """The place of each reading along the line of its jump."""
        return self._points[jumps.axes, np.arange(len(jumps.axes))] if self._names else jumps.places

    def nearest(self, expression: Expr, fine: Solved, coarse: Solved, ratio: float) -> Jumps:
        """Each reading's nearest jump, as measured in its own width. `fine` has a grid `ratio` times finer."""
        best = self._none()
        distances = np.full(len(best.axes), np.inf)
        along = () if nonlocal_terms(expression) else coordinates_of(fine.statement, expression)  # integrals smooth
        for axis in (axis for axis, name in enumerate(self._names) if name in along):
            found = self._along(expression, fine, axis, self._points[axis])
            is_resolved = np.abs(found.slopes) < ratio**_STEEPENING * self._steepest(expression, coarse, axis, found)
            own = np.abs(self._points[axis] - found.places) / found.widths
            is_nearer = (own < distances) & ~is_resolved
            distances = np.where(is_nearer, own, distances)
            best = _merged(is_nearer, found, best)
        return best

    def _steepest(self, expression: Expr, solved: Solved, axis: int, jumps: Jumps) -> Floats:
        """The size of the steepest slope that another solution has where these jumps are smeared."""
        has_one = np.isfinite(jumps.widths)
        places = jumps.places[has_one, None] + np.outer(jumps.widths[has_one], np.linspace(-SMEAR, SMEAR, _PROBES))
        within = places.clip(*solved.statement.domain[self._names[axis]])
        values = self._values(expression, solved, axis, self._points[:, has_one], within)
        steepest = np.full(len(has_one), np.nan)
        steepest[has_one] = np.abs(np.diff(values) / np.diff(places)).max(axis=1)
        return steepest

    def followed(self, expression: Expr, solved: Solved, jumps: Jumps) -> Jumps:
        """The same jumps in another solution, which differs a little."""
        found = self._none()
        for axis in np.unique(jumps.axes[np.isfinite(jumps.places)]).tolist():
            near = np.where(jumps.axes == axis, jumps.places, np.nan)
            found = _merged(jumps.axes == axis, self._along(expression, solved, axis, near, jumps.slopes), found)
        return found

    def _none(self, axis: int = 0) -> Jumps:
        count = self._points.shape[1]
        return Jumps(np.full(count, axis), *np.full((5, count), np.nan))

    def _values(self, expression: Expr, solved: Solved, axis: int, through: Floats, places: Floats) -> Floats:
        """The expression as (lines, places), on the lines `through` some points."""
        points = dict(zip(self._names, through[:, :, None])) | {self._names[axis]: places}
        return np.nan_to_num(evaluate(solved.statement, expression, solved.fields, points))

    def _along(self, expression: Expr, solved: Solved, axis: int, near: Floats, signs: Floats | None = None) -> Jumps:
        """On each line along one axis, the peak of the slope that is nearest to a place, and has that sign if given."""
        found = self._none(axis)
        rows = np.flatnonzero(np.isfinite(near))
        if not len(rows):
            return found
        breaks = next(iter(solved.fields.values())).breaks(self._names[axis])
        count = min(_MOST_INTERVALS, len(breaks) // _LEAST_CELLS + 1)
        edges = np.interp(np.linspace(0, len(breaks) - 1, count + 1), np.arange(len(breaks)), breaks)
        through = self._points[:, rows]
        through[axis] = 0.0
        lines, line_of = np.unique(through, axis=1, return_inverse=True)
        values = self._values(expression, solved, axis, lines, edges[None])
        changes = np.diff(values)
        is_peak = _peaks(np.abs(changes) / np.diff(edges)) & (np.abs(changes) > _LEAST_JUMP * np.ptp(values))
        is_wanted = is_peak[line_of] if signs is None else is_peak[line_of] & (changes[line_of] * signs[rows, None] > 0)
        gaps = np.where(is_wanted, np.abs((edges[1:] + edges[:-1]) / 2 - near[rows, None]), np.inf)
        has_one = is_wanted.any(axis=1)
        if has_one.any():
            # The readings of one sensor share a line, and mostly a peak too.
            peaks, peak_of = np.unique(line_of[has_one] * count + gaps[has_one].argmin(axis=1), return_inverse=True)
            line, interval = np.divmod(peaks, count)
            ends = edges[np.maximum(interval - 2, 0)], edges[np.minimum(interval + 3, count)]
            measured = self._measured(expression, solved, axis, lines[:, line], np.linspace(*ends, _CLOSE_POINTS).T)
            for whole, part in zip((found.places, found.widths, found.slopes, found.before, found.after), measured):
                whole[rows[has_one]] = part[peak_of]
        return found

    def _measured(self, expression: Expr, solved: Solved, axis: int, through: Floats, places: Floats) -> list[Floats]:
        """The place, width, slope and two end values of the jump within each row of even `places`."""
        values = self._values(expression, solved, axis, through, places)
        slopes = np.diff(values) / np.diff(places)
        steepest = np.take_along_axis(slopes, np.abs(slopes).argmax(axis=1)[:, None], axis=1)
        weights = np.square(slopes / steepest)
        centres = np.average((places[:, 1:] + places[:, :-1]) / 2, axis=1, weights=np.nan_to_num(weights, nan=1.0))
        widths = np.abs(np.diff(values)).sum(axis=1) / np.abs(steepest[:, 0])
        beside = centres[:, None] + np.outer(np.nan_to_num(widths), SMEAR * np.array([-1, 1, -3, 3]))
        ends = self._values(expression, solved, axis, through, beside.clip(*solved.statement.domain[self._names[axis]]))
        before, after, far_before, far_after = ends.T
        # A front that melts one cell after another leaves a flight of stairs, none of which is a jump.
        is_isolated = np.abs(far_after - after) + np.abs(far_before - before) < _ISOLATED * np.abs(after - before)
        return [centres, np.where(is_isolated, widths, np.nan), steepest[:, 0], before, after]


def _peaks(slopes: Floats) -> NDArray[np.bool_]:
    """Which of the slopes along each row exceed their neighbours, and by far those beyond them."""
    padded = np.pad(slopes, ((0, 0), (2, 2)))
    is_highest = (slopes >= padded[:, 1:-3]) & (slopes > padded[:, 3:-1])
    return is_highest & (slopes > _PROMINENCE * (padded[:, :-4] + padded[:, 4:]) / 2)


def _merged(is_first: NDArray[np.bool_], first: Jumps, second: Jumps) -> Jumps:
    return Jumps(*(np.where(is_first, getattr(first, own.name), getattr(second, own.name)) for own in fields(Jumps)))
