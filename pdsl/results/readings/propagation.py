"""The standard error that a fit's estimates give to a reading, by the delta method.

The covariance of the estimates is a sum of independent directions. A reading's variance is the sum of the squares of
its changes for one standard error along each, and those changes are differences of solutions at nearby values.
"""

from collections.abc import Callable, Mapping

import numpy as np
from sympy import Expr

from pdsl.fields.base import Floats
from pdsl.language.statement import NEARNESS
from pdsl.language.symbols import jet_variables
from pdsl.results.data import Perturbed, SolutionData
from pdsl.results.sampling import masked_values


def standard_error(solution: SolutionData, values: Floats, read: Callable[[Perturbed], Floats]) -> Floats:
    """The standard error of `values`, which `read` reads again off a perturbed problem. Zero if there was no fit.

    The two sides of a direction are averaged, which makes a central difference. A side that has no value is left out,
    and the error is infinite where neither has one.
    """
    variance = np.zeros(np.shape(values))
    for sides in solution.perturbations():
        total = np.zeros(np.shape(values))
        count = np.zeros(np.shape(values))
        with np.errstate(all="ignore"):
            for side in sides:
                change = (read(side) - values) / side.step
                total += np.where(np.isfinite(change), change, 0.0)
                count += np.isfinite(change)
            variance += np.where(count > 0, np.square(total / count), np.inf)
    return np.sqrt(variance)


def perturbed_values(side: Perturbed, expression: Expr, points: Mapping[str, Floats]) -> Floats:
    """An expression's values in a perturbed problem. NaN if that cannot be solved, or where its domain has left."""
    statement = side.statement
    fields = side.fields() if jet_variables(expression) or statement.eigenvalue else {}
    if fields is None:
        return np.array(np.nan)
    nearest = {name: np.clip(places, *statement.domain[name]) for name, places in points.items()}
    values = masked_values(statement, expression, fields, nearest)
    for name, places in points.items():
        values = np.where(np.abs(places - nearest[name]) > NEARNESS * statement.length(name), np.nan, values)
    return values
