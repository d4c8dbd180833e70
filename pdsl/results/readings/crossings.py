"""Finds every place where an expression of a solution passes a level along one coordinate.

Intervals are bisected until enclosures show each to be clear of the level or monotone (R. E. Moore, Interval Analysis,
1966). Each change of sign is then bracketed.

A `Section` is the expression as a function of that coordinate, with the others fixed. An enclosure is a bound by
interval arithmetic. The doubt is the solution's estimated absolute error, as a function of the coordinate. The excess
is the expression minus the level. Regions are functions that are negative outside the domain.
"""

from collections.abc import Callable

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.numerics.bisection import MOST_BOXES, Boxes, Flags, bisect
from pdsl.numerics.roots import bracketed_roots
from pdsl.results.readings.section import MOMENTS, Section

Curve = Callable[[Floats], Floats]

_PARTS = 4  # to a cut
_NEAR = 64  # spacings of floating-point numbers, at which a curve beside a pole still has a value
_REMOTE = 1e3  # times that, from where the curve must grow on its way there
_GROWTH = 1.1  # by this factor, which even a logarithm manages and a removable singularity does not
_DOUBT_GROWTH = 1000  # the most by which the doubt within a cell is taken to exceed that at its ends
_RESOLUTION = 1e-19  # of the interval, to which a root near zero is found
_STEP = 1e-7  # of the interval, over which a slope is measured
_SHORT = 0.6  # of error / slope: the search begins short of the likely answer, and doubles
_LONGEST_GUESS = 1e-4  # of the interval, for near a peak the slope says nothing
_REFINEMENTS = 3  # halvings of the last doubling, which leave a root's error 12% too large at most


def find_crossings(section: Section, level: float, doubt: Curve) -> Floats:
    """The places where the curve passes from beyond its `doubt` on one side of the level to beyond it on the other."""
    from scipy.optimize.elementwise import find_root

    cells = section.cells()
    local = section.local_bounds()
    edges = np.union1d(cells.lower, cells.upper)
    doubts = doubt(edges)
    cell_doubts = np.minimum(doubts[:-1], doubts[1:])

    def examine(boxes: Boxes) -> Flags:
        """Which boxes may still hide a crossing, or an edge of the domain."""
        survey = local.survey(section.one_owner(boxes))
        bounds, *regions = survey.bounds
        margin = cell_doubts[boxes.owner]
        is_clear = (bounds.lower > level + margin) | (bounds.upper < level - margin)
        is_known = is_clear | bounds.monotone[0] | (bounds.width <= margin / 2 + survey.noise[0]) | survey.void[0]
        for region, noise in zip(regions, survey.noise[1:]):
            is_known &= (region.lower >= -noise) | (region.upper < 0)
        for region in regions:
            is_known |= region.upper < 0
        return np.asarray(~is_known)

    leaves = bisect(cells, examine, parts=_PARTS, most=4 * MOST_BOXES + len(cells))
    if len(leaves.abandoned):
        raise ProblemError(f"This turns too often near {level:g} for all of its crossings to be found.")
    boxes = Boxes.joined([leaves.settled, leaves.narrowest])

    def excess(along: Floats) -> Floats:
        return section.values(along[:, None]) - level

    places = np.union1d([boxes.lower, boxes.middles, boxes.upper], _beside_jumps(excess, edges))
    values = excess(places)
    # The doubt is costly, so it is found only where it may matter.
    is_close = np.abs(values) <= _DOUBT_GROWTH * np.interp(places, edges, doubts)
    margins = np.full(len(places), 4 * np.spacing(abs(level)))
    margins[is_close] += doubt(places[is_close])
    is_sure = (np.abs(values) > margins) | np.isnan(values)
    places = places[is_sure]
    sides = np.sign(values[is_sure])
    changes = np.flatnonzero(sides[:-1] == -sides[1:])
    left = places[changes]
    right = places[changes + 1]
    found = find_root(excess, (left, right), tolerances={"xatol": _RESOLUTION * np.ptp(edges)})
    roots = np.array(found.x, dtype=float)
    if (lost := ~found.success).any():  # it met a value that is not finite
        roots[lost] = bracketed_roots(lambda s: excess(s) * sides[changes][lost] > 0, left[lost], right[lost])
    return roots[~_at_poles(excess, roots, *section.extent[0])]


def _beside_jumps(excess: Curve, edges: Floats) -> Floats:
    """Places on both sides of each edge at which the curve jumps. The edge itself shows only one, and that in doubt."""
    hair = _NEAR * np.spacing(np.abs(edges).max())
    before, after = (excess(np.clip(edges + step, edges[0], edges[-1])) for step in (-hair, hair))
    jumps = edges[np.abs(after - before) > _STEP * np.nanmax(np.abs(after), initial=0.0)]
    distances = np.outer([-1, 1], [hair, *(np.ptp(edges) * np.array(MOMENTS))]).ravel()
    return np.clip(jumps[:, None] + distances, edges[0], edges[-1]).ravel()


def _at_poles(excess: Curve, roots: Floats, lower: float, upper: float) -> Flags:
    """Which changes of sign the curve makes by way of infinity: it grows towards them, from one side at least."""
    steps = _NEAR * np.spacing(max(abs(lower), abs(upper))) * np.array([[-1], [1]])

    def on_both_sides(distances: Floats) -> Floats:
        return np.abs(excess(np.clip(roots + distances, lower, upper).ravel())).reshape(2, -1)

    near = on_both_sides(steps)
    far = on_both_sides(_REMOTE * steps)
    return np.asarray((near > _GROWTH * far).any(axis=0) & ~(np.abs(excess(roots)) < near.min(axis=0) / 2))


def root_errors(
    excess: Curve, error: Curve, roots: Floats, lower: float, upper: float, has_fronts: bool = False
) -> Floats:
    """The error of each root: how far from it the curve stays within its `error` of zero, on the worse side.

    Unlike error / slope, this holds near a peak. The distance is found by doubling a guess, and then by bisection.
    With `has_fronts`, a steep place is a smeared jump, whose error says nothing of that beside it.
    """
    errors = error(roots)
    # At a jump the error is all or nothing, so that at the root says little about that beside it.
    least = np.maximum(8 * np.spacing(np.abs(roots)), 2 * _RESOLUTION * (upper - lower))

    def change(step: Floats | float) -> Floats:
        """Half the change of the curve from a step before each root to a step after it."""
        return np.abs(excess(np.minimum(roots + step, upper)) - excess(np.maximum(roots - step, lower))) / 2

    at_jump = change(least) > np.maximum(errors / _DOUBT_GROWTH, change(_REMOTE * least) / 2)
    step = _STEP * (upper - lower)
    with np.errstate(all="ignore"):
        by_slope = np.fmin(_SHORT * errors * step / change(step), _LONGEST_GUESS * (upper - lower))
        guess = np.fmax(least, np.where(at_jump, least, by_slope))
    reach = np.zeros(len(roots))
    for end, side in ((lower, -1), (upper, 1)):
        room = np.abs(end - roots)

        def is_within(distances: Floats, chosen: Flags, side: int = side) -> Flags:
            """Which of the chosen roots have the curve within its error at these distances, on one side."""
            places = np.clip(roots[chosen] + side * distances[chosen], lower, upper)
            within = np.zeros(len(roots), bool)
            allowed = errors[chosen]
            if (jumps := at_jump[chosen] | has_fronts).any():
                allowed[jumps] = error(places[jumps])
            within[chosen] = np.abs(excess(places)) <= allowed
            return within

        far = guess
        growing = np.isfinite(errors)
        while (growing := is_within(far, growing) & (far < room)).any():
            far = np.where(growing, 2 * far, far)
        near = np.where(far > guess, far / 2, 0.0)
        for _ in range(_REFINEMENTS):
            middle = (near + far) / 2
            within = is_within(middle, np.isfinite(errors))
            near = np.where(within, middle, near)
            far = np.where(within, far, middle)
        reach = np.maximum(reach, np.minimum(np.maximum(far, least), room))
    return np.where(np.isfinite(errors), reach, np.inf)
