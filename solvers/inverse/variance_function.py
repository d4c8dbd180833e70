"""Finds where a noise that is not stated differs in size among the readings of one column, and gives their weights.

The logarithm of the variance is a linear spline in the rank of the fitted value or of a coordinate, or has a value for
each sensor. It is fitted by scoring on the restricted likelihood: Verbyla, Modelling variance heterogeneity: residual
maximum likelihood and diagnostics, Journal of the Royal Statistical Society B 55 (1993). It is kept only if the
differences of neighbouring residuals bear it out, since a smooth flaw of the model leaves those as they are.

A short record cannot bear out a spline. It can still tell equal deviations from those of most instruments, which are in
proportion to the value above a floor: Rocke and Lorenzato, A two-component model for measurement error in analytical
chemistry, Technometrics 37 (1995). The Bayes factor decides, and the variances are averaged over the possible floors.

A reading is one measured value, and a column is all those of one quantity. A deviation is the standard deviation of a
reading's noise. The floor is the least one that may be estimated, relative to the spread of a column's readings.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from pdsl.fields.base import Floats
from pdsl.language.statement import TIME
from pdsl.numerics.gauss_newton import Flags
from pdsl.solvers.inverse.forward_model import Prediction
from pdsl.solvers.inverse.likelihood import Likelihood, RelativeDeviations

_LEAST_FREEDOM = 9  # readings beyond the unknowns: fewer cannot show how their size varies
_LEAST_FREEDOM_TO_COMPARE = 3  # with fewer, a residual that is small by chance would decide
_MOST_READINGS = 4000  # of a column, spread evenly: they give its variance function to a few percent
_SHORT_RECORD = 200  # readings. What more of them would show, a spline finds.
_KNOTS = (2, 3, 5, 9)  # of the splines that are tried
_READINGS_A_KNOT = 8  # at least, and for each sensor
_MOST_SENSORS = 50  # beyond these, the splines along their coordinates serve
_LEAST_PLACES = 50  # along a coordinate in each experiment: among fewer, a stretch of poor fit passes for noise
_QUANTILES = 65  # between which a rank is interpolated
_BINS = 4  # of the cheap first test, which spares most columns the rest
_HINT = 1e-2  # the chances that noise of one size passes that test,
_SIGNIFICANT = 1e-3  # and the last
_TURNING_SIZES = (0.3, 0.1, 0.03, 0.001)  # of the largest fitted value, below which proportional noise stops falling
# The prior odds on equal deviations. A false alarm costs a white record no coverage, and a miss costs the other much.
_ODDS_ON_EQUAL = 2.0
_CAP = 9.0  # variances: a larger square counts only by its logarithm, so that outliers are not taken for noise
_CAPPED_MEAN = 0.995  # of a Gaussian square that is cut off there
_MEDIAN_SQUARE = 0.455  # of a Gaussian error, in variances
_STEPS = 40  # of scoring, each of which lowers a variance by at most a factor of e
_SETTLED = 0.02  # a change of the logarithm of the variance
_ABOVE_THE_FLOOR = 10.0  # a smaller deviation may be the solver's error


class _Covariate(NamedTuple):
    """What a column's variance may follow: a value for each of its readings, which may only number their groups."""

    words: str
    values: Floats
    is_grouping: bool = False

    def ranks(self, sample: np.ndarray) -> Floats:
        """Each value's place, from 0 to 1, among those of the sample. Equal values share one."""
        quantiles = np.sort(self.values[sample])[np.linspace(0, len(sample) - 1, _QUANTILES).astype(int)]
        distinct, which = np.unique(quantiles, return_inverse=True)
        places = np.bincount(which, np.linspace(0, 1, _QUANTILES)) / np.bincount(which)
        return np.interp(self.values, distinct, places)


def relative_deviations(
    likelihood: Likelihood, prediction: Prediction, kept: Flags, unsuspected: Flags
) -> RelativeDeviations | None:
    """The relative size of every reading's noise, as those that are `kept` show it. None if each column has one.

    One outlier could pass for noise in proportion, so that is judged by the `unsuspected` readings alone.
    """
    factors = np.ones(len(kept))
    parameters = 0
    notes = []
    order = np.concatenate(likelihood.in_order)
    for column in np.flatnonzero(likelihood.estimated):
        rows = order[likelihood.column[order] == column]
        found = _spline(likelihood, prediction, rows, kept[rows])
        if found := found or _two_components(likelihood, prediction, rows, unsuspected[rows]):
            deviations, count, words = found
            factors[rows] = deviations / np.sqrt(np.mean(deviations**2))
            parameters += count
            notes.append(
                f"the noise of {likelihood.names[column]} varies {words}, from about {deviations.min():.2g} to "
                f"{deviations.max():.2g}. The errors allow for that."
            )
    return RelativeDeviations(factors, parameters, tuple(notes)) if notes else None


def _spline(
    likelihood: Likelihood, prediction: Prediction, rows: np.ndarray, kept: Flags
) -> tuple[Floats, int, str] | None:
    """The deviations of one column's rows, the count of their further parameters, and what they follow in words.

    None if they are not significantly unequal. The rows are in the order of each sensor's record.
    """
    sample, residuals, least = _sampled(likelihood, prediction, rows, kept, _MOST_READINGS)
    if len(sample) < _LEAST_FREEDOM or np.std(residuals) < least:
        return None
    hints = [(*_hint(own, sample, residuals), own) for own in _covariates(likelihood, prediction.fitted, rows, sample)]
    _, chance, covariate = min(hints, key=lambda hint: hint[0])
    if chance > _HINT:
        return None
    directions = _directions(prediction.jacobian[rows[sample]])
    if len(sample) - directions.shape[1] < _LEAST_FREEDOM:
        return None
    fits = []
    for places, size in _splines(covariate, sample):
        basis = np.maximum(1 - np.abs(places[sample, None] - np.arange(size)), 0)
        cost, heights, refitted = _most_likely(basis, directions, residuals, least)
        fits.append((cost + size, size, np.exp(np.interp(places, np.arange(size), heights) / 2), refitted))  # by AIC
    _, size, deviations, refitted = min(fits, key=lambda fit: fit[0])
    is_significant = _gain_in_differences(refitted, deviations[sample]) > special.chdtri(size - 1, _SIGNIFICANT) / 2
    return (deviations, size - 1, covariate.words) if is_significant else None


def _two_components(
    likelihood: Likelihood, prediction: Prediction, rows: np.ndarray, kept: Flags
) -> tuple[Floats, int, str] | None:
    """As `_spline`, for deviations in proportion to the fitted value. None if equal ones are about as likely."""
    sample, residuals, least = _sampled(likelihood, prediction, rows, kept, _SHORT_RECORD)
    sizes = np.abs(prediction.fitted[rows])
    if len(sample) <= _LEAST_FREEDOM_TO_COMPARE or np.std(residuals) < least or not sizes.any():
        return None
    directions = _directions(prediction.jacobian[rows[sample]])
    freedom = len(sample) - directions.shape[1]
    if freedom < _LEAST_FREEDOM_TO_COMPARE:
        return None

    def restricted_cost(shape: Floats) -> tuple[float, Floats]:
        """The negative restricted log-likelihood of deviations in these proportions, and the residuals over them."""
        scaled, _, log_volume = _refitted(directions, residuals, 1 / shape)
        return freedom / 2 * np.log(scaled @ scaled) + np.log(shape).sum() + log_volume, scaled

    shapes = np.hypot(sizes / sizes.max(), np.array(_TURNING_SIZES)[:, None])
    costs, scaled = map(np.array, zip(*(restricted_cost(shape[sample]) for shape in shapes)))
    # Residuals that follow each other, as under a flaw of the model, are worth fewer independent ones.
    likeliest = scaled[costs.argmin()]
    correlation = max(float(likeliest[1:] @ likeliest[:-1] / (likeliest @ likeliest)), 0.0)
    gains = (restricted_cost(np.ones(len(sample)))[0] - costs) * _efficiency_of_squares(correlation)
    if not special.logsumexp(gains, b=1 / len(gains)) > np.log(_ODDS_ON_EQUAL):
        return None
    variances = np.square(shapes) * np.square(scaled).sum(axis=1, keepdims=True) / freedom
    return np.sqrt(special.softmax(gains) @ variances), 1, "with its size"


def _sampled(
    likelihood: Likelihood, prediction: Prediction, rows: np.ndarray, kept: Flags, most: int
) -> tuple[np.ndarray, Floats, float]:
    """Which of one column's rows are used to tell, their residuals, and the least deviation that is surely noise."""
    sample = np.flatnonzero(kept)[:: -(-len(rows) // most)]
    residuals = likelihood.readings[rows[sample]] - prediction.fitted[rows[sample]]
    least = _ABOVE_THE_FLOOR * likelihood.floor * likelihood.spreads[likelihood.column[rows[0]]]
    return sample, residuals, float(least)


def _directions(jacobian: Floats) -> Floats:
    """An orthonormal basis of the changes that the unknowns can make to the fitted values."""
    return np.asarray(linalg.orth(jacobian / (np.linalg.norm(jacobian, axis=0) + np.finfo(float).tiny)))


def _refitted(directions: Floats, residuals: Floats, weights: Floats) -> tuple[Floats, Floats, float]:
    """The weighted residuals and leverages of a fit along `directions`, and its term of the restricted cost."""
    orthonormal, triangle = np.linalg.qr(directions * weights[:, None])
    left = residuals * weights - orthonormal @ (orthonormal.T @ (residuals * weights))
    return left, np.square(orthonormal).sum(axis=1), float(np.log(np.abs(np.diag(triangle))).sum())


def _efficiency_of_squares(correlation: float) -> float:
    """What a square tells of the variance in a series with this correlation between neighbours, over a white one's."""
    return (1 - correlation**2) / (1 + correlation**2)


def _covariates(likelihood: Likelihood, fitted: Floats, rows: np.ndarray, sample: np.ndarray) -> Iterator[_Covariate]:
    """Yields what the variance of these rows may follow. `sample` picks those of them that are used to tell."""
    yield _Covariate("with its size", np.abs(fitted[rows]))
    if fitted[rows].min() < 0 < fitted[rows].max():
        yield _Covariate("with its value", fitted[rows])
    name = likelihood.names[likelihood.column[rows[0]]]
    blocks = [(observed, own) for observed, own in likelihood.blocks if observed.name == name]
    sensors = np.concatenate([np.full(len(observed.rows), float(own.start)) for observed, own in blocks])
    is_new_sensor = np.diff(sensors, prepend=-1) != 0
    for coordinate in blocks[0][0].points:
        values = np.empty(len(fitted))
        for observed, own in blocks:
            values[own] = observed.points[coordinate]
        if len(np.unique(values[rows[sample]])) >= _LEAST_PLACES and len(rows) >= _LEAST_PLACES * len(blocks):
            yield _Covariate(f"with {coordinate}", values[rows])
        if coordinate != TIME and TIME in blocks[0][0].points:
            is_new_sensor[1:] |= np.diff(values[rows]) != 0
    numbers = np.cumsum(is_new_sensor) - 1
    count = numbers[-1] + 1
    if 1 < count <= _MOST_SENSORS and np.bincount(numbers[sample], minlength=count).min() >= _READINGS_A_KNOT:
        yield _Covariate("between its records", numbers.astype(float), is_grouping=True)


def _hint(covariate: _Covariate, sample: np.ndarray, residuals: Floats) -> tuple[float, float]:
    """Bartlett's test of equal variances in a few bins of the covariate: a score by AIC, and the chance."""
    own = covariate._replace(values=covariate.values[sample])
    ranks = own.values if own.is_grouping else np.minimum(_BINS * own.ranks(np.arange(len(sample))), _BINS - 1)
    bins = np.unique(ranks.astype(int), return_inverse=True)[1]
    squares = np.minimum(residuals**2, _CAP * _robust_variance(residuals**2)) + np.finfo(float).tiny
    sizes = np.bincount(bins)
    statistic = float(sizes @ np.log(squares.mean() * sizes / np.bincount(bins, squares)))
    freedom = len(sizes) - 1
    return 2 * freedom - statistic, float(special.chdtrc(freedom, statistic)) if freedom else 1.0


def _splines(covariate: _Covariate, sample: np.ndarray) -> list[tuple[Floats, int]]:
    """For each spline to try, the readings' places among its knots 0, 1, ..., and the number of those."""
    if covariate.is_grouping:
        return [(covariate.values, int(covariate.values[-1]) + 1)]
    ranks = covariate.ranks(sample)
    ranks = (ranks - ranks.min()) / np.ptp(ranks)
    most = min(max(len(sample) // _READINGS_A_KNOT, _KNOTS[0]), len(np.unique(ranks[sample])))
    return [(ranks * (size - 1), size) for size in _KNOTS if size <= most]


def _most_likely(basis: Floats, directions: Floats, residuals: Floats, least: float) -> tuple[float, Floats, Floats]:
    """The least negative restricted log-likelihood, the logarithms of the variance at the knots, and the residuals.

    Those are the ones that a fit with the new weights would leave, by moving along the columns of `directions`.
    """
    heights = np.full(basis.shape[1], np.log(np.mean(residuals**2)))
    to_knots = np.linalg.pinv(basis)
    for _ in range(_STEPS):
        weights = np.exp(-basis @ heights / 2)
        standardised, leverages, log_volume = _refitted(directions, residuals, weights)
        expected = _CAPPED_MEAN * (1 - leverages)
        step = np.clip(to_knots @ (np.minimum(standardised**2, _CAP) - expected), -1, 1)
        moved = np.maximum(heights + step, 2 * np.log(least))
        if np.abs(moved - heights).max() < _SETTLED:
            break
        heights = moved
    cost = _capped(standardised**2).sum() / 2 - np.log(weights).sum() + log_volume
    return float(cost), heights, standardised / weights


def _gain_in_differences(residuals: Floats, deviations: Floats) -> float:
    """By how much these deviations raise the log-likelihood of neighbours' differences, over that of equal ones.

    It is divided by the factor by which the differences' own correlation inflates it.
    """
    differences = np.diff(residuals)
    sizes = np.hypot(deviations[1:], deviations[:-1])

    def cost(shape: Floats) -> float:
        squares = np.square(differences / shape)
        variance = _robust_variance(squares)
        return float(_capped(squares / variance).sum() + np.log(variance * shape**2).sum()) / 2

    scaled = differences / sizes
    correlation = float(scaled[1:] @ scaled[:-1] / (scaled @ scaled))
    # Differences of white noise are correlated only with their neighbours. Those of a smooth curve are with all.
    efficiency = 1 / (1 + 2 * correlation**2) if correlation < 0 else _efficiency_of_squares(correlation)
    return efficiency * (cost(np.ones(len(sizes))) - cost(sizes))


def _capped(squares: Floats) -> Floats:
    """Twice the cost of errors with these squares, in variances. Beyond the cap it grows only logarithmically."""
    return np.where(squares < _CAP, squares, _CAP * (1 + np.log(np.maximum(squares, _CAP) / _CAP)))


def _robust_variance(squares: Floats) -> float:
    """The variance under which these squares have the least capped cost, by iteration from their median."""
    variance = float(np.median(squares) / _MEDIAN_SQUARE or squares.mean())
    for _ in range(_STEPS):
        previous, variance = variance, float(np.minimum(squares, _CAP * variance).mean() / _CAPPED_MEAN)
        if abs(variance - previous) <= _SETTLED * previous:
            break
    return variance
