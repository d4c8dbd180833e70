"""The greatest value of an expression of a solution, by branch and bound, with a local ascent from the best point.

See E. Hansen and G. W. Walster, Global Optimization Using Interval Analysis (2004), chapters 12 and 14.

A `Section` is the expression as a function of its free coordinates, and places are (places, free coordinates). Its
cells are boxes on which it is smooth, and its regions are functions (levels) that are negative outside the domain. A
height is a value of the expression. An enclosure is a bound on it and on its slopes over a box, and a ceiling is the
upper bound. The slack is how far a box may exceed the best height and still be dropped.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from sympy import Expr

from pdsl.compiler.evaluation import evaluate
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME
from pdsl.numerics.bisection import Boxes, Flags, bisect, steepest_axes
from pdsl.numerics.intervals import Interval
from pdsl.results.readings.section import MOMENTS, Section

_PARTS = {1: 4}  # to a cut, by the number of axes; otherwise 2
_BOXES = {1: 100_000, 2: 60_000, 3: 20_000}  # beyond the cells, by the number of axes: about a second's work
_SHARE = 0.25  # of the best value's own error, by which another place may yet exceed it
_MOST_SLACK = 1e-7  # of the largest value that was met: error estimates are often far too cautious
_ROUNDING = 1e-12  # of the largest value that was met
_SMALL = 0.02  # of the domain: unbounded boxes this small lie along a singularity, and a few speak for all
_FOLLOWED = 16  # the few, which are the highest
_GENERIC = 0.382  # of an interval: a place at which nothing special happens
_ASCENT = {"ftol": 1e-12, "maxiter": 60}  # to rounding, which a smooth peak reaches in about ten steps
_CONTINUOUS = 0.01  # of a value: if it changes by more within a moment, it may be singular
_RIVALS = 8  # other peaks whose errors are looked at
_NEAR = 1e-5  # of the domain: closer to a face where it is 0/0, a quotient shows only the error of its numerator
_REMOTE = 1e4  # widths of a pole's box, from where the value must grow on its way there
_GROWTH = 0.1  # by this share of itself, which even a logarithm manages and a removable singularity does not


@dataclass(frozen=True)
class Maximum:
    """No other place exceeds this one by more than `excess`, or else by a small part of its own error."""

    place: Floats
    excess: float
    is_infinite: bool


def highest(section: Section, error_at: Callable[[Floats], Floats]) -> Maximum | None:
    """The section's greatest value, or None if it has none. `error_at` gives the solution's error at places."""
    return _BranchAndBound(section, error_at).run()


def one_sided_error(section: Section, error_at: Callable[[Floats], Floats], places: Floats) -> Floats:
    """The error of the values at these places as candidates for an extreme, where events may make them jump.

    Right at an event, two approximations may lie on different sides of its jump. But an extreme there is the limit from
    one side, whenever the event happens. So the error a moment away will do, with the change of the value up to there.
    """
    error = error_at(places)
    if not section.statement.events or TIME not in section.free:
        return error
    values = section.values(places)
    along = np.array([name == TIME for name in section.free])
    for moment in np.outer(MOMENTS, [-1, 1]).ravel() * section.statement.length(TIME):
        nearby = (places + moment * along).clip(*section.extent.T)
        change = np.abs(section.values(nearby) - values)
        if (change < np.minimum(error / 2, _CONTINUOUS * np.abs(values))).any():
            bound = error_at(nearby) + change
            error = np.where(bound < np.minimum(error, _CONTINUOUS * np.abs(values)), bound, error)
    return error


class _BranchAndBound:
    """Keeps the best place so far, and halves every box whose enclosure may exceed its height."""

    def __init__(self, section: Section, error_at: Callable[[Floats], Floats]) -> None:
        """Starts with no best place. `_size` will be the largest magnitude that is sampled, which scales the
        tolerances.
        """
        self._section = section
        self._error_at = error_at
        self._local = section.local_bounds()
        self._lower, self._upper = section.extent.T
        self._place = self._lower
        self._cell = self._upper - self._lower  # the widths of the box in which the best place was found
        self._height = -np.inf
        self._size = 0.0
        self._slack = 0.0
        self._is_polished = False

    def run(self) -> Maximum | None:
        """The best place, with what other places may exceed it by, or None if there is no value."""
        cells = self._section.cells()
        rivals = self._start(cells)
        count = len(self._section.free)
        most = len(cells) + _BOXES[min(count, 3)]
        leaves = bisect(self._off_removable_faces(cells), self._examine, parts=_PARTS.get(count, 2), most=most)
        if self._height == -np.inf:
            return None
        if self._height == np.inf or self._is_at_pole(leaves.narrowest):
            return Maximum(self._place, np.inf, True)
        self._polish()
        excess = 2 * _ROUNDING * self._size
        if len(leaves.abandoned):
            with np.errstate(all="ignore"):
                excess = max(excess, float(self._ceilings(leaves.abandoned)[0].max()) - self._height)
        # A lower peak may have a larger error, and at a singularity it may in truth be infinite.
        if len(rivals) and np.isfinite(own := float(self._error_at(self._place))):
            reach = np.nanmax(self._section.values(rivals) + self._error_at(rivals), initial=-np.inf)
            excess = max(excess, float(reach) - self._height - own)
        return Maximum(self._place, excess, False)

    def _start(self, cells: Boxes) -> Floats:
        """Takes the first best place from the corners and middles of the cells, which include the faces of the domain.

        Returns the places of the sharpest other peaks among those points.
        """
        from scipy.ndimage import maximum_filter, minimum_filter

        lines = [np.unique(ends) for ends in np.concatenate([cells.lower, cells.middles, cells.upper]).T]
        values = np.nan_to_num(self._section.on_grid(lines), nan=-np.inf, posinf=np.inf, neginf=-np.inf)
        index = np.unravel_index(values.argmax(), values.shape)
        self._size = float(np.abs(values[np.isfinite(values)]).max(initial=0.0))
        self._place = np.array([line[i] for line, i in zip(lines, index)])
        self._cell = np.array([np.gradient(line)[i] for line, i in zip(lines, index)])
        self._height = float(values[index])
        if np.isfinite(self._height):
            self._polish()
            self._slack = float(np.fmin(_SHARE * self._error_at(self._place), _MOST_SLACK * self._size))
        is_peak = np.isfinite(values) & (values == maximum_filter(values, 3, mode="nearest")) & (values < values[index])
        lowest_neighbours = minimum_filter(np.where(np.isfinite(values), values, np.inf), 3, mode="nearest")
        relief = values[is_peak] - lowest_neighbours[is_peak]
        peaks = np.argwhere(is_peak)[np.argsort(-relief)[:_RIVALS]]
        return np.stack([line[column] for line, column in zip(lines, peaks.T)], axis=-1)

    def _off_removable_faces(self, cells: Boxes) -> Boxes:
        """The cells, kept a little away from each face on which the expression has a value only as a limit."""
        lower = self._lower.copy()
        upper = self._upper.copy()
        middle = lower + (upper - lower) * _GENERIC
        for axis, length in enumerate(self._upper - self._lower):
            for ends, inward in ((lower, 1), (upper, -1)):
                if self._section.is_removable(np.where(np.arange(len(ends)) == axis, ends, middle)):
                    ends[axis] += inward * _NEAR * length
        inner = Boxes(np.maximum(cells.lower, lower), np.minimum(cells.upper, upper), cells.owner)
        return inner[(inner.widths > 0).all(axis=1)]

    def _examine(self, boxes: Boxes) -> Flags:
        """Takes note of a better centre, and returns the axes along which to cut each box that may still win."""
        ceilings, bounds, centres = self._ceilings(boxes)
        if centres.max() > self._height + self._slack:
            best = int(centres.argmax())
            if (height := float(self._section.values(boxes.middles[best]))) > self._height:
                self._place = boxes.middles[best]
                self._cell = boxes.widths[best]
                self._height = height
                self._is_polished = False
        is_open = ceilings > self._height + self._slack + _ROUNDING * self._size
        lengths = self._upper - self._lower
        singular = np.flatnonzero(is_open & np.isinf(ceilings) & (boxes.widths <= _SMALL * lengths).all(axis=1))
        if boxes.lower.shape[1] > 1:
            is_open[singular[np.argsort(-centres[singular])[_FOLLOWED:]]] = False
        return np.asarray(is_open[:, None] & steepest_axes(bounds, boxes, lengths))

    def _ceilings(self, boxes: Boxes) -> tuple[Floats, Interval, Floats]:
        """What the expression cannot exceed in each box, the enclosure that shows it, and its value at the centre."""
        survey = self._local.survey(self._section.one_owner(boxes))
        bounds, *regions = survey.bounds
        is_inside = ~np.isnan(bounds.centre)
        ceilings = np.where(survey.void[0], -np.inf, bounds.upper - survey.noise[0])
        centres = bounds.centre
        weights = [np.ones(len(boxes))]
        for region in regions:
            is_inside &= region.centre >= 0
            weights.append(_multiplier(bounds, region))
            bounds = survey.combination(weights)
            ceilings = np.where(region.upper < 0, -np.inf, np.minimum(ceilings, bounds.upper))
        return ceilings, bounds, np.where(is_inside, centres, -np.inf)

    def _is_at_pole(self, narrowest: Boxes) -> bool:
        """Whether the best place is beside boxes that stayed unbounded, and the value grows on the way to it."""
        if not len(narrowest):
            return False
        with np.errstate(all="ignore"):
            unbounded = narrowest[np.isinf(self._ceilings(narrowest)[0])]
        reach = _REMOTE * narrowest.widths.min(axis=0)
        if not (np.abs(unbounded.middles - self._place) <= reach + unbounded.widths).all(axis=1).any():
            return False
        steps = np.concatenate([np.diag(reach), -np.diag(reach)])
        around = self._section.values(np.clip(self._place + steps, self._lower, self._upper))
        # On the far side of a jump it is lower too, so it must fall off both ways along some axis, or into the domain.
        falls = ~(around > self._height - _GROWTH * abs(self._height))
        falls |= np.concatenate([self._place + reach > self._upper, self._place - reach < self._lower])
        return bool(falls.reshape(2, -1).all(axis=0).any())

    def _polish(self) -> None:
        """Climbs from the best place, unless that has been done since it last changed."""
        if self._is_polished:
            return
        self._is_polished = True
        place = _climb(self._section, self._place, self._cell)
        if (height := float(self._section.values(place))) > self._height:
            self._place = place
            self._height = height


def _multiplier(bounds: Interval, region: Interval) -> Floats:
    """A Lagrange multiplier for each box that the region's edge may cross.

    Adding that multiple of its level lowers nothing inside the region, and takes away the slope across the edge.
    """
    assert bounds.slopes is not None and region.slopes is not None
    ours, theirs = (slopes.lower + slopes.upper for slopes in (bounds.slopes, region.slopes))
    multiplier = np.nan_to_num(-(ours * theirs).sum(axis=0) / (theirs**2).sum(axis=0), posinf=0.0, neginf=0.0)
    return np.where(region.lower < 0, np.maximum(multiplier, 0.0), 0.0)


def _climb(section: Section, start: Floats, cell: Floats) -> Floats:
    """A local maximum within the regions, by SLSQP.

    It works in units of the cell and of the function's change across it, so the user's units do not matter.
    """
    from scipy.optimize import minimize

    lower, upper = section.extent.T
    steps = np.concatenate([np.zeros((1, len(start))), np.eye(len(start)), -np.eye(len(start))])

    def place(step: Floats) -> Floats:
        return np.clip(start + cell * step, lower, upper)

    def scaled(expression: Expr, is_height: bool) -> Callable[[Floats], float]:
        """The expression as a function of the step, over its change across the cell. A height is negated, to be
        minimised.
        """

        def function(step: Floats) -> Floats:
            return evaluate(section.statement, expression, section.fields, section.points(place(step)))

        around = function(steps)
        change = np.nan_to_num(np.abs(around - around[0]), posinf=0.0).max() or 1.0
        return lambda step: float((around[0] - function(step) if is_height else function(step)) / change)

    with np.errstate(all="ignore"):
        result = minimize(
            scaled(section.expression, True),
            steps[0],
            method="SLSQP",
            jac="3-point",
            bounds=list(zip((lower - start) / cell, (upper - start) / cell)),
            constraints=[{"type": "ineq", "fun": scaled(level, False)} for level in section.regions],
            options=_ASCENT,
        )
    return place(np.nan_to_num(result.x))
