"""After a fit, the intervals that hold an expression's true value, and those that hold a new reading of it.

Both are by the delta method: Bates and Watts, Nonlinear Regression Analysis and Its Applications (Wiley, 1988), section
2.3. A reading is a measured value, a column is all those of one quantity, and a deviation is the standard deviation of
a reading's noise.
"""

from collections.abc import Mapping
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.errors import ProblemError
from pdsl.language.noise import counted_columns
from pdsl.language.symbols import symbol
from pdsl.results.data import SolutionData
from pdsl.results.fit import FitResult, quantile
from pdsl.results.points import listing

Band = tuple[Floats, Floats]  # the lower and the upper ends

_LEAST_EXCESS = 1e-9  # of a count's variance over its mean, at which the negative binomial is Poisson's law


class Readable(Protocol):
    """An expression of a solution, with its error."""

    @property
    def solution(self) -> SolutionData: ...

    @property
    def text(self) -> str: ...

    def __call__(self, /, **at: ArrayLike) -> Floats: ...

    def error(self, /, **at: ArrayLike) -> Floats: ...


def confidence_band(quantity: Readable, level: float, at: Mapping[str, ArrayLike]) -> Band:
    """At each point, the interval that holds the true value with the chance `level`."""
    reach = quantile(level, _fit_of(quantity).freedom) * quantity.error(**at)
    values = quantity(**at)
    return values - reach, values + reach


def prediction_band(quantity: Readable, level: float, at: Mapping[str, ArrayLike]) -> Band:
    """At each point, the interval that holds a new reading with the chance `level`."""
    fit = _fit_of(quantity)
    if quantity.text not in fit.columns:
        raise ProblemError(
            f"the noise of a new reading is known only for what was measured: {listing(fit.columns)}. "
            f"For the true value of '{quantity.text}', use .band."
        )
    values = quantity(**at)
    deviations = _deviations(quantity, values, at)
    return prediction_limits(quantity.solution, quantity.text, level, values, quantity.error(**at), deviations)


def prediction_limits(
    solution: SolutionData, column: str, level: float, values: Floats, errors: Floats, deviations: Floats
) -> Band:
    """The interval for new readings of a column, from its fitted values, their standard errors and the deviations."""
    assert solution.fit
    reach = quantile(level, solution.fit.freedom) * np.hypot(errors, deviations)
    if column not in counted_columns(solution.statement.source, [column]):
        return values - reach, values + reach
    from scipy import stats

    # A count whose mean is uncertain, as a gamma variable, follows the negative binomial law.
    means = np.maximum(values, np.finfo(float).eps)
    excess = np.maximum(errors**2 / means, _LEAST_EXCESS)
    lower, upper = (stats.nbinom.ppf((1 + side * level) / 2, means / excess, 1 / (1 + excess)) for side in (-1, 1))
    return lower, upper


def _fit_of(quantity: Readable) -> FitResult:
    if quantity.solution.fit is None:
        raise ProblemError("a band comes from a fit to data. For the solver's error, use .error.")
    return quantity.solution.fit


def _deviations(quantity: Readable, values: Floats, at: Mapping[str, ArrayLike]) -> Floats:
    """The deviations of new readings: by the stated formula, or else those of the nearest readings that were fitted."""
    from scipy.spatial import KDTree

    statement, name = quantity.solution.statement, quantity.text
    assert statement.data
    places = {coordinate: np.asarray(place, float) for coordinate, place in at.items()}
    formula = statement.noise.get(name)
    if formula is not None and {atom.name for atom in formula.free_symbols} <= {name, *places, *statement.parameters}:
        return np.abs(Kernel(statement, [formula], [symbol(name), *map(symbol, places)])(values, *places.values())[0])
    known = _fit_of(quantity).columns[name].deviations
    rows = np.isfinite(known)
    along = [c for c in places if c in statement.data.columns and np.isfinite(statement.data.columns[c][rows]).all()]
    if not along or np.ptp(known[rows]) == 0:
        return np.full(np.shape(values), np.median(known[rows]))
    fitted_at = np.stack([statement.data.columns[c][rows] / statement.length(c) for c in along], axis=-1)
    wanted = np.stack(np.broadcast_arrays(*(places[c] / statement.length(c) for c in along)), axis=-1)
    return np.asarray(known[rows][KDTree(fitted_at).query(wanted)[1]])
