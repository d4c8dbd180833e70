"""The error of a reading beside a front of a finite-volume solution.

A grid smears a jump over a few cells, and places it only to within those. Two grids smear it alike, so their difference
at one point says too little: there the value may be off by as much as the jump. So the error is taken from how much the
reading varies nearby, as far as the two grids disagree nearby.

The companion is the solution on the coarser grid.
"""

from collections.abc import Mapping

import numpy as np
from sympy import Expr

from pdsl.compiler.evaluation import coordinates_of
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME
from pdsl.language.symbols import jet_variables, nonlocal_terms
from pdsl.results.data import SolutionData
from pdsl.results.measure import is_in_absolute_norm
from pdsl.results.sampling import cell_widths, read_values

_STEPS = np.array([-12, -7, -3, -1.5, 1.5, 3, 7, 12])  # in cells, which spans the widest smeared contact
_CLOSE = 3  # cells, within which a contact's profile changes by at least
_CLOSE_SHARE = 1 / 3  # this share of its error,
_GAP_SHARE = 1 / 8  # while two grids differ nearby by at least this share


def front_error(solution: SolutionData, expression: Expr, points: Mapping[str, Floats], values: Floats) -> Floats:
    """An absolute error at each point, at which the expression has these values. It is zero for other methods."""
    statement, fields = solution.statement, solution.fields
    error = np.zeros(values.shape)
    if solution.companion is None or not any(is_in_absolute_norm(fields[j.field]) for j in jet_variables(expression)):
        return error
    names = coordinates_of(statement, expression)
    # A front that passes a fixed place shows along time. An integral over space smooths it.
    for name in [own for own in names if own != TIME] or (() if nonlocal_terms(expression) else names):
        widths = cell_widths(statement, fields, name, points)
        places = np.broadcast_to(points[name], values.shape) + _STEPS.reshape(-1, *[1] * values.ndim) * widths
        lower, upper = statement.domain[name]
        places = lower + (places - lower) % (upper - lower) if name in statement.periodic else places.clip(lower, upper)
        ours, theirs = (
            read_values(statement, expression, own, {**points, name: places}) for own in (fields, solution.companion)
        )
        changes, gaps = (np.nan_to_num(np.abs(ours - other), posinf=0.0) for other in (values, theirs))
        close = changes[np.abs(_STEPS) <= _CLOSE].max(axis=0)
        bounds = [changes.max(axis=0), close / _CLOSE_SHARE, gaps.max(axis=0) / _GAP_SHARE]
        error = np.maximum(error, np.min(bounds, axis=0))
    return error
