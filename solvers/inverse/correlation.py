"""Errors that are correlated in time and between sensors, and the generalised least squares that allow for that.

Along a series the error is white noise plus an Ornstein-Uhlenbeck process, which holds on uneven times too. Its two
parameters maximise the restricted likelihood: Pinheiro and Bates, Mixed-Effects Models in S and S-PLUS (Springer,
2000), chapter 5. A slow process also stands for a smooth effect that the equations lack, and widens the errors for it:
Kennedy and O'Hagan, Bayesian calibration of computer models, Journal of the Royal Statistical Society B 63 (2001).

A reading is one measured value, a column is all those of one quantity, and a sensor is one column at one place. A
series is a sensor's readings in order. A deviation is the standard deviation of a reading's noise. The memory is the
process's correlation time, and the white share is the fraction of the variance that is white noise. The floor is the
least noise that may be estimated, below which lies the solver's error. `dof` are the degrees of freedom that the
unknowns use up, and `fitted` holds the model's value for each reading.
"""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy import linalg

from pdsl.fields.base import Floats
from pdsl.language.statement import TIME
from pdsl.numerics.gauss_newton import triangular
from pdsl.solvers.inverse.forward_model import Prediction
from pdsl.solvers.inverse.likelihood import Likelihood
from pdsl.solvers.inverse.scoring import Iterate, fisher_scoring

_LEAST_SERIES = 50  # readings: fewer say too little about their correlation
# Over the number of readings, the chance that white noise fails any of some cheap tests, which spare it the search for
# a process. It falls with that number as in Schwarz's criterion, since a real drift stands out ever more.
_HINT = 4.0
_SCALE_STEP = 4  # between the lengths of the runs whose means those tests compare
_LEAST_RUNS = 6
_SIGNIFICANT_BETWEEN = 3.0  # standard errors of the correlation between sensors
_SHORTEST = 0.3  # of the usual gap between readings: a shorter memory is white noise
_LONGEST = 3.0  # times a series' span: the data cannot tell a longer one from that
_FIRST_MEMORIES = 6  # tried with each of the first shares of white noise, for a start
_FIRST_WHITE_SHARES = (0.02, 0.7)
_LEAST_WHITE_SHARE = 1e-4  # which keeps repeated readings at one time apart
_ABOVE_THE_FLOOR = 10.0  # times the least noise that is estimated, for the white part: less may be the solver's
_MOST_WHITE_SHARE = 0.99
_MOST_BETWEEN = 0.999
_ROUGHLY_SETTLED = 1.0  # differences of the log-likelihood across a simplex
_SETTLED = 0.01
_LEAST_OF_THE_STATED = 0.5  # residuals far below the stated noise are not that noise, and say nothing of it
_LEAST_FREEDOM = 3.0
_ROUNDS = 2  # of estimating and fitting again. The estimate already allows for the first-order change of the fit.


@dataclass(frozen=True)
class _Series:
    """The readings of one column that form long series, each sensor's in order."""

    column: int
    coordinate: str
    rows: np.ndarray  # in the likelihood's vector
    gaps: Floats  # from the reading before; infinite at the start of a series


@dataclass(frozen=True)
class SerialCorrelation:
    """The errors of some series, whose correlation over a gap is (1 - white_share) exp(-gap / memory)."""

    series: _Series
    memory: float
    white_share: float

    @property
    def _decays(self) -> Floats:
        """The process's correlation between each reading and the one before. It is zero where a series starts."""
        return np.exp(-self.series.gaps / self.memory)

    def decorrelated(self, values: Floats) -> tuple[Floats, float]:
        """Takes errors, as (rows, columns), to independent ones, with half the log-determinant of their correlation.

        Each value less the decayed one before it has a tridiagonal covariance, whose Cholesky factor does the rest.
        """
        decays, white = self._decays, self.white_share
        diagonal = (1 - white) * (1 - decays**2) + white * (1 + decays**2)
        factor = linalg.cholesky_banded(np.array([diagonal, np.append(-white * decays[1:], 0)]), lower=True)
        differences = values - decays[:, None] * np.roll(values, 1, axis=0)
        return linalg.lapack.dtbtrs(factor, differences, uplo="L")[0], float(np.log(factor[0]).sum())

    @property
    def freedom(self) -> float:
        """The number of independent values of the process that the series hold."""
        return float(((1 - self._decays) / (1 + self._decays)).sum())

    @property
    def redundancy(self) -> float:
        """How many readings tell as much of the noise's size as an independent one would."""
        decay = float(np.median(self._decays))
        return min(1 + 2 * self.of_neighbours**2 / (1 - decay**2), len(self.series.rows))

    @property
    def of_neighbours(self) -> float:
        """The correlation of successive errors over the median gap."""
        return (1 - self.white_share) * float(np.median(self._decays))


@dataclass(frozen=True)
class CommonMode:
    """One correlation between all the readings of one experiment at one time, beyond what their pasts explain."""

    groups: np.ndarray  # a number for each reading, which those of one time share
    value: float

    @property
    def half_log_determinant(self) -> float:
        """Half the logarithm of the determinant of the correlation matrix."""
        others = np.bincount(self.groups) - 1
        return float(np.sum(others * np.log1p(-self.value) + np.log1p(others * self.value)) / 2)

    def decorrelated(self, values: Floats) -> Floats:
        """Takes errors with this correlation, as (readings, columns), to independent ones of unit variance.

        It shrinks each group's mean, whose variance is larger than that of the differences from it.
        """
        sizes = np.bincount(self.groups)
        shrinking = (1 - np.sqrt((1 - self.value) / (1 + (sizes - 1) * self.value))) / sizes
        sums = np.column_stack([np.bincount(self.groups, column) for column in values.T])
        return np.asarray((values - (shrinking[:, None] * sums)[self.groups]) / np.sqrt(1 - self.value))


class CorrelatedLikelihood(Likelihood):
    """The likelihood with given deviations and correlations, which stay as they are while the unknowns move."""

    is_correlated = True

    def __init__(
        self, white: Iterate, deviations: Floats, serial: list[SerialCorrelation], common: CommonMode | None = None
    ) -> None:
        """`white` is the fit with independent errors, which supplies the readings. `deviations` has one for each
        reading, `serial` the correlations along series, and `common` any between sensors.

        Unknowns in the noise are held near their values in that fit, by as much as correlated residuals tell of them.
        """
        super().__init__(white.likelihood.experiments, white.likelihood.floor, relative=white.likelihood.relative)
        self._deviations = deviations
        self.serial = serial
        self.common = common
        self._counted = self._counted[:0]  # correlated counts are taken as Gaussian
        if self.unknowns:
            self._centre = {name: white.prediction.values[name] for name in self.unknowns}
            is_of_noise = np.isin(list(white.prediction.values), self.unknowns)
            redundancy = max((own.redundancy for own in serial), default=1.0)
            self._noise_root = white.likelihood.rows_of_noise(white.prediction)[:, :-1] * is_of_noise / redundancy**0.5
            self._noise_columns = [white.problem.space.columns[name].start for name in self.unknowns]

    def _off_centre(self) -> Floats:
        """The residuals that hold the unknowns of the noise."""
        changes = [self._values[name] - centre for name, centre in self._centre.items()]
        return np.asarray(self._noise_root[:, self._noise_columns] @ changes)

    def rows_of_noise(self, prediction: Prediction) -> Floats:
        return np.column_stack([self._noise_root, self._off_centre()])

    def deviations(self, fitted: Floats, dof: float) -> Floats:
        return self._deviations

    def decorrelated(self, weighted: Floats) -> Floats:
        """Takes weighted errors, along the first axis, to independent ones: along each series, then between sensors."""
        columns = weighted.reshape(len(weighted), -1).copy()
        for own in self.serial:
            columns[own.series.rows] = own.decorrelated(columns[own.series.rows])[0]
        return (self.common.decorrelated(columns) if self.common else columns).reshape(weighted.shape)

    def weighted_residuals(self, fitted: Floats, dof: float) -> tuple[Floats, Floats]:
        """Each reading's weight, and its weighted residual. The search passes these through `decorrelated`."""
        return 1 / self._deviations, (fitted - self.readings) / self._deviations

    def cost(self, fitted: Floats, dof: float) -> float:
        """The negative log-likelihood, up to a constant: half the sum of squares of the decorrelated, weighted
        residuals.
        """
        cost = float(np.square(self.standardised(fitted, dof)).sum() / 2)
        cost += float(np.square(self._off_centre()).sum() / 2) if self.unknowns else 0.0
        return cost if np.isfinite(cost) else np.inf

    def log_likelihood(self, fitted: Floats) -> float:
        """The logarithm of the likelihood with all its constants."""
        cost = np.square(self.standardised(fitted, 0)).sum() / 2 + np.log(self._deviations * (2 * np.pi) ** 0.5).sum()
        cost += sum(own.decorrelated(np.zeros((len(own.series.rows), 1)))[1] for own in self.serial)
        return -float(cost + (self.common.half_log_determinant if self.common else 0.0))

    @property
    def parameter_count(self) -> int:
        return super().parameter_count + 2 * len(self.serial) + bool(self.common)

    def freedom(self, dof: float) -> float:
        """The degrees of freedom of Student's t: at most the number of independent values in the series.

        The errors are only as well known as the correlation is, which rests on those few values.
        """
        if not self.serial:
            return super().freedom(dof)
        return min(max(sum(own.freedom for own in self.serial), _LEAST_FREEDOM), super().freedom(dof))

    def critical_rise(self, quantile: float, dof: float) -> float:
        """The rise of the cost at so many standard errors from its minimum, where a profile interval ends."""
        return quantile**2 / 2

    @property
    def notes(self) -> list[str]:
        """A sentence for the fit's summary on each correlation that is allowed for."""
        notes = super().notes + [
            f"the residuals of {self.names[own.series.column]} are correlated, by {own.of_neighbours:.2f} between "
            f"neighbours and over about {own.memory:.2g} in {own.series.coordinate}: the noise drifts, or the "
            "equations miss something. The estimates and their errors allow for that."
            for own in self.serial
        ]
        if self.common:
            notes.append(
                f"residuals at the same time are correlated between sensors ({self.common.value:.2f}). "
                "The estimates and their errors allow for that."
            )
        return notes


def with_correlation(best: Iterate) -> Iterate:
    """The fit by generalised least squares if its residuals are correlated, and otherwise `best` itself.

    An unknown function could not be told from a drift of the noise, so such a fit is left as it is.
    """
    white = best.likelihood
    if best.problem.space.expansions or white.is_exact(best.prediction.fitted, best.dof):
        return best
    all_series = _long_series(white)
    current = best
    for _ in range(_ROUNDS if all_series else 0):
        likelihood = _estimated(best, all_series, current)
        if likelihood is None:
            break
        problem = replace(best.problem, likelihood=likelihood)
        current = fisher_scoring(problem, current.position, current.prediction, dof=best.dof)
    return current


def _long_series(likelihood: Likelihood) -> list[_Series]:
    """For each column, the readings of every sensor that has enough, along time or else along its only coordinate.

    `blocks` pairs each experiment's observed column with its slice of the readings, and `in_order` sorts that by place
    and then by time.
    """
    found: dict[tuple[int, str], list[tuple[np.ndarray, Floats]]] = {}
    for (observed, rows), order in zip(likelihood.blocks, likelihood.in_order):
        points = {name: values[order - rows.start] for name, values in observed.points.items()}
        varying = [name for name, values in points.items() if np.ptp(values) > 0]
        if TIME not in varying and len(varying) != 1:
            continue
        along = TIME if TIME in varying else varying[0]
        gaps = np.diff(points[along], prepend=-np.inf)
        for name in varying:
            if name != along:
                gaps[1:][np.diff(points[name]) != 0] = np.inf
        sensor = np.cumsum(np.isinf(gaps))
        is_long = np.bincount(sensor)[sensor] >= _LEAST_SERIES
        if is_long.any():
            found.setdefault((likelihood.names.index(observed.name), along), []).append((order[is_long], gaps[is_long]))
    return [_Series(*key, *map(np.concatenate, zip(*parts))) for key, parts in found.items()]


def _estimated(first: Iterate, all_series: list[_Series], fit: Iterate) -> CorrelatedLikelihood | None:
    """The noise that the residuals of a fit show, or None if nothing significant sets it apart from white noise.

    `first` is the fit with independent errors, from which the result takes its readings.
    """
    white = first.likelihood
    fitted = fit.prediction.fitted
    deviations = white.deviations(fitted, fit.dof)
    standardised = (white.readings - fitted) / deviations
    # Schwarz's criterion for two more parameters. A fixed threshold would be passed by chance in some of many series.
    significant = float(np.log(len(fitted)))
    serial = []
    for series in all_series:
        rows, is_estimated = series.rows, white.adjustable[series.column]
        if not (is_estimated or np.std(standardised[rows]) > _LEAST_OF_THE_STATED):
            continue
        floor = _ABOVE_THE_FLOOR * white.floor * white.spreads[series.column] / np.median(deviations[rows])
        least_white = max(floor**2, _LEAST_WHITE_SHARE)
        if least_white < _MOST_WHITE_SHARE and _hints_at_correlation(standardised[rows]):
            jacobian = fit.prediction.jacobian[rows] / deviations[rows, None]
            if found := _most_likely(series, jacobian, standardised[rows], least_white, is_estimated, significant):
                serial.append(found[0])
                deviations[rows] *= found[1]
    innovations = CorrelatedLikelihood(first, deviations, serial).standardised(fitted, fit.dof)
    common = _common_mode(white, innovations) if any(series.coordinate == TIME for series in all_series) else None
    return CorrelatedLikelihood(first, deviations, serial, common) if serial or common else None


def _hints_at_correlation(residuals: Floats) -> bool:
    """Whether neighbours are correlated, or the means of runs of any length are larger than white noise allows."""
    from scipy import special

    tests = 1 + int(np.log(len(residuals) / _LEAST_RUNS) / np.log(_SCALE_STEP))
    chance = _HINT / len(residuals) / tests  # by Bonferroni's inequality
    variance = np.mean(residuals**2)
    if residuals[1:] @ residuals[:-1] > -special.ndtri(chance) * variance * len(residuals) ** 0.5:
        return True
    length = _SCALE_STEP
    while (runs := len(residuals) // length) >= _LEAST_RUNS:
        means = residuals[: runs * length].reshape(runs, length).mean(axis=1)
        if length * (means @ means) > special.chdtri(runs, chance) * variance:
            return True
        length *= _SCALE_STEP
    return False


def _most_likely(
    series: _Series, jacobian: Floats, residuals: Floats, least_white: float, is_estimated: bool, significant: float
) -> tuple[SerialCorrelation, float] | None:
    """The process of greatest restricted likelihood, with a factor on the deviations. None if it is not significant.

    `residuals` and `jacobian`, as (readings, unknowns), are divided by the deviations. `least_white` bounds the white
    share from below. The factor is one unless the size of the noise `is_estimated`. The process must raise the
    log-likelihood by `significant`.
    """
    from scipy import optimize

    columns = np.column_stack(
        [linalg.orth(jacobian / (np.linalg.norm(jacobian, axis=0) + np.finfo(float).tiny)), residuals]
    )
    freedom = len(residuals) - (columns.shape[1] - 1)

    def cost_and_factor(independent: Floats, half_log_determinant: float) -> tuple[float, float]:
        """The negative restricted log-likelihood, and the best factor on the deviations.

        `independent` holds the decorrelated basis of the Jacobian's range, and last the decorrelated residuals.
        """
        *pivots, misfit = np.abs(np.diag(triangular(independent)))
        factor = misfit / freedom**0.5 if is_estimated else 1.0
        of_residuals = freedom * np.log(factor) + (misfit / factor) ** 2 / 2
        return float(of_residuals + half_log_determinant + np.log(pivots).sum()), float(factor)

    def cost(logarithms: Floats) -> float:
        return cost_and_factor(*SerialCorrelation(series, *np.exp(logarithms)).decorrelated(columns))[0]

    gaps = series.gaps[np.isfinite(series.gaps) & (series.gaps > 0)]
    span = gaps.sum() / np.isinf(series.gaps).sum()
    bounds = np.log([[_SHORTEST * np.median(gaps), _LONGEST * span], [least_white, _MOST_WHITE_SHARE]])
    starts = product(np.linspace(bounds[0, 0], bounds[0, 1], _FIRST_MEMORIES + 2)[1:-1], np.log(_FIRST_WHITE_SHARES))
    simplex = _simplex(min((np.clip(own, *bounds.T) for own in starts), key=cost), bounds)
    white_cost = cost_and_factor(columns, 0.0)[0]
    # A rough search comes first, which is all that an accidental hint deserves.
    for settled, least_gain in ((_ROUGHLY_SETTLED, significant - _ROUGHLY_SETTLED), (_SETTLED, significant)):
        options = {"initial_simplex": simplex, "xatol": np.inf, "fatol": settled}
        found = optimize.minimize(cost, simplex[0], method="Nelder-Mead", bounds=bounds, options=options)
        if white_cost - found.fun < least_gain:
            return None
        simplex = _simplex(found.x, bounds)
    process = SerialCorrelation(series, *map(float, np.exp(found.x)))
    return process, cost_and_factor(*process.decorrelated(columns))[1]


def _simplex(start: Floats, bounds: Floats) -> Floats:
    """A first simplex for Nelder-Mead, in rows: the start, and a unit step toward the middle of each of two bounds."""
    return np.asarray(start + np.where(bounds.mean(axis=1) < start, -1, 1) * np.eye(3, 2, -1))


def _common_mode(likelihood: Likelihood, innovations: Floats) -> CommonMode | None:
    """The mean correlation of the pairs of readings that share an experiment and a time, if it is significant.

    `innovations` are the standardised residuals with their correlation in time removed.
    """
    if len(likelihood.blocks) == len(likelihood.experiments) and not likelihood.experiments[0].statement.space:
        return None  # each experiment has one sensor
    groups = np.zeros(len(innovations), int)
    blocks = iter(likelihood.blocks)
    for experiment in likelihood.experiments:
        own = [next(blocks) for _ in experiment.observed]
        # A reading without a time is a group by itself.
        times = [observed.points.get(TIME, np.full(len(observed.rows), np.nan)) for observed, _ in own]
        numbers = np.unique(np.concatenate(times), return_inverse=True, equal_nan=False)[1]
        groups[own[0][1].start : own[-1][1].stop] = groups.max() + 1 + numbers
    groups -= 1
    sizes = np.bincount(groups)
    pairs = float(sizes @ (sizes - 1)) / 2
    if (sizes > 1).sum() < _LEAST_SERIES:
        return None
    products = (np.square(np.bincount(groups, innovations)).sum() - innovations @ innovations) / 2
    value = float(products / pairs / max(np.mean(innovations**2), _LEAST_OF_THE_STATED**2))
    return CommonMode(groups, min(value, _MOST_BETWEEN)) if value * pairs**0.5 > _SIGNIFICANT_BETWEEN else None
