"""The error of a reading beside a front of a finite-volume solution.

A grid smears a jump over a few cells, and places it only to within those. Two grids smear it alike, so their difference
at one point says too little: there the value may be off by as much as the jump. So the error is taken from how much the
reading varies nearby, as far as the two grids disagree nearby.

The companion is the solution on the coarser grid.
"""

from collections.abc import Callable, Mapping

import numpy as np
from sympy import Expr

from pdsl.compiler.evaluation import coordinates_of
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import jet_variables, nonlocal_terms
from pdsl.results.data import Perturbed, SolutionData
from pdsl.results.measure import is_in_absolute_norm
from pdsl.results.readings.crossings import find_crossings
from pdsl.results.readings.propagation import standard_error
from pdsl.results.readings.section import Section
from pdsl.results.sampling import cell_widths, read_values

_STEPS = np.array([-12, -7, -3, -1.5, 1.5, 3, 7, 12])  # in cells, which spans the widest smeared contact
_CLOSE = 3  # cells, within which a contact's profile changes by at least
_CLOSE_SHARE = 1 / 3  # this share of its error,
_GAP_SHARE = 1 / 8  # while two grids differ nearby by at least this share
_FAR_STEPS = np.outer([-1, 1], 15 * 1.25 ** np.arange(12))  # in cells, to 175: as far as a dry front has lagged
_STEPS_FROM_A_PEAK = np.outer([-1, 1], [2, 5, 8, 16, 32]).ravel()  # in cells
_PEAK_SAFETY = 2.0  # a sharp peak converges more slowly than the mean error does


def front_error(solution: SolutionData, expression: Expr, points: Mapping[str, Floats], values: Floats) -> Floats:
    """An absolute error at each point, at which the expression has these values. It is zero for other methods."""
    statement, fields = solution.statement, solution.fields
    error = np.zeros(values.shape)
    if solution.companion is None or not any(is_in_absolute_norm(fields[j.field]) for j in jet_variables(expression)):
        return error
    names = coordinates_of(statement, expression)
    # A front that passes a fixed place shows along time. An integral over space smooths it.
    for name in [own for own in names if own != TIME] or (() if nonlocal_terms(expression) else names):
        changes, gaps = _changes_and_gaps(solution, expression, points, values, name, _STEPS)
        close = changes[np.abs(_STEPS) <= _CLOSE].max(axis=0)
        bounds = [changes.max(axis=0), close / _CLOSE_SHARE, gaps.max(axis=0) / _GAP_SHARE]
        error = np.maximum(error, np.min(bounds, axis=0))
        # A front that converges slowly, as on a dry bed, lags by many cells. The grids then have it on different sides
        # of a whole stretch, and if that is wide beside its distance, the true front may be here.
        changes, gaps = _changes_and_gaps(solution, expression, points, values, name, _FAR_STEPS)
        displaced = np.where(gaps > changes / 2, _PEAK_SAFETY * changes, 0.0)  # the jump's crest is a peak
        error = np.maximum(error, np.minimum(displaced[:, 1:], displaced[:, :-1]).max(axis=(0, 1)))
    return error


def _changes_and_gaps(
    solution: SolutionData, expression: Expr, points: Mapping[str, Floats], values: Floats, name: str, steps: Floats
) -> tuple[Floats, Floats]:
    """So many cells away along a coordinate, how far the expression is from these values, and from the companion's."""
    statement = solution.statement
    assert solution.companion is not None
    widths = cell_widths(statement, solution.fields, name, points)
    places = np.broadcast_to(points[name], values.shape) + steps.reshape(*steps.shape, *[1] * values.ndim) * widths
    lower, upper = statement.domain[name]
    places = lower + (places - lower) % (upper - lower) if name in statement.periodic else places.clip(lower, upper)
    ours, theirs = (
        read_values(statement, expression, fields, {**points, name: places})
        for fields in (solution.fields, solution.companion)
    )
    return np.nan_to_num(np.abs(ours - values), posinf=0.0), np.nan_to_num(np.abs(ours - theirs), posinf=0.0)


def extreme_error(
    solution: SolutionData, section: Section, place: Floats, rival: float, error_at: Callable[[Floats], Floats]
) -> float:
    """The error of a section's greatest value, which it takes at `place`. `rival` is the companion's greatest.

    That value often lies right behind a jump, where a reading is uncertain only because the jump's place is. The true
    one is no lower than any reading nearby less its error, and no higher than the two grids' peaks extrapolate to.
    """
    height = float(section.values(place))
    places = [place[None]]
    for axis, name in enumerate(section.free):
        width = cell_widths(section.statement, section.fields, name, section.points(place))
        moved = place + np.outer(_STEPS_FROM_A_PEAK * width, np.arange(len(place)) == axis)
        places.append(moved.clip(*section.extent.T))
    nearby = np.concatenate(places)
    shortfall = np.nanmin(height - section.values(nearby) + error_at(nearby), initial=np.inf)
    return float(max(shortfall, _PEAK_SAFETY * solution.report.factor * abs(height - rival)))


def crossing_spread(
    solution: SolutionData, section: Section, stated_in: Callable[[Statement], Expr], level: float, roots: Floats
) -> Floats:
    """The standard error that a fit's estimates give to each of a section's crossings. Zero if there was no fit.

    A jump may move by more than its own width, which the change of the value at a fixed place does not show. So the
    nearest crossing is found again in each perturbed problem, for which `stated_in` gives the expression.
    """

    def read(side: Perturbed) -> Floats:
        fields = side.fields() if len(roots) else None
        moved = fields and Section(side.statement, fields, stated_in(side.statement), section.fixed)
        found = find_crossings(moved, level, np.zeros_like) if moved else np.empty(0)
        return found[np.abs(np.subtract.outer(roots, found)).argmin(axis=1)] if len(found) else np.nan * roots

    return standard_error(solution, roots, read)
