"""The likelihood of independent errors: Gaussian ones, whose deviation is stated or estimated, or those of counts.

An estimated deviation is concentrated out, which leaves the logarithm of each column's sum of squares: Seber and Wild,
Nonlinear Regression (Wiley, 1989), chapter 2. Throughout, `dof` are the degrees of freedom that the unknowns use up.

A reading is one measured value, and `fitted` holds the model's value for each. A column is all the readings of one
quantity, and a block is those of one column in one experiment. Three standard deviations are told apart. A reading's
deviation is that of its noise. A column's scatter is that of its noise as the residuals estimate it, and serves as the
deviation where none is stated. A column's spread is that of its readings about their mean. A stated deviation may
follow the fitted value, and may hold unknowns. A column is `adjustable` if it does hold one, or if none is stated.
"""

from collections.abc import Sequence
from copy import copy
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.experiments import Experiment
from pdsl.language.noise import counted_columns
from pdsl.language.statement import TIME
from pdsl.language.symbols import symbol
from pdsl.numerics.arrays import slices
from pdsl.numerics.gauss_newton import triangular
from pdsl.solvers.discretisation.parameter_derivatives import Values, columns_of
from pdsl.solvers.inverse.forward_model import Prediction
from pdsl.solvers.inverse.stated_noise import (
    DeviationFormula,
    half_deviances,
    saturated_log_likelihood,
    unknowns_of_noise_alone,
)

_ROUNDING = 1e-12  # a relative size that counts as none
_LEAST_FREEDOM = 0.5  # readings' worth, so that a fit that passes through all of them still has a noise
_AT_THE_FLOOR = 3.0  # times the floor: so little scatter may be all the solver's
_NEARLY_ZERO = 1e-3  # of the largest deviation, at a reading whose own value would have none
_LEAST_VARIANCE = 0.5  # of the noise's: residuals far smaller than it can have a pattern that means nothing
_LEAST_MEAN = 1e-3  # of one count, or of the mean count if that is less: below it a variance stops falling


class RelativeDeviations(NamedTuple):
    """Each reading's deviation over its column's scatter, where the residuals show that to vary."""

    factors: Floats
    parameters: int = 0  # that were estimated for them
    notes: tuple[str, ...] = ()


class Misfit(NamedTuple):
    """The chi-squared test of the residuals against the stated noise. Both are NaN if none is stated."""

    ratio: float  # the RMS residual over that noise
    chance: float  # of one as large


class Autocorrelation(NamedTuple):
    """The correlation of neighbouring residuals."""

    value: float
    significance: float  # in its standard errors


class Likelihood:
    """The likelihood of the readings of some experiments, held as one vector in which each of `blocks` has its rows.

    `floor` is the least deviation to estimate, relative to a column's spread: below it lies the solver's error.
    With `estimating`, one deviation is estimated for every column, whatever is stated. `relative` scales it for each
    reading. `widening` is a factor on the standard errors, by whose square the search divides the cost.
    """

    is_correlated = False

    def __init__(
        self,
        experiments: Sequence[Experiment],
        floor: float,
        estimating: bool = False,
        relative: RelativeDeviations | None = None,
    ) -> None:
        """Joins the readings of all `experiments`, and compiles each stated deviation."""
        self.experiments = experiments
        self.floor = floor
        self.widening = 1.0
        statements = [experiment.statement for experiment in experiments for _ in experiment.observed]
        series = [observed for experiment in experiments for observed in experiment.observed]
        sizes = [len(observed.rows) for observed in series]
        self.blocks = list(zip(series, slices(sizes)))
        self.readings = np.concatenate([observed.values for observed in series])
        self.names = list(dict.fromkeys(observed.name for observed in series))  # of the columns
        self.column = np.repeat([self.names.index(observed.name) for observed in series], sizes)  # of each reading
        self.counts = np.bincount(self.column)
        self.spreads = self._spreads()
        self.relative = relative or RelativeDeviations(np.broadcast_to(1.0, len(self.readings)))
        noise = {} if estimating else experiments[0].statement.noise
        counted = counted_columns(experiments[0].statement.source, list(noise))
        self.estimated = np.array([name not in noise for name in self.names])
        self.varies = any(deviation.has(symbol(name)) for name, deviation in noise.items())  # with the fitted value
        self._stated = ~self.estimated[self.column]
        self._counted = np.flatnonzero(np.isin(self.names, counted)[self.column])
        self._formulas = [
            (DeviationFormula(statement, observed), rows)
            for statement, (observed, rows) in zip(statements, self.blocks)
            if observed.name in noise and observed.name not in counted
        ]
        self.unknowns = list(dict.fromkeys(name for formula, _ in self._formulas for name in formula.unknowns))
        self.own_unknowns = unknowns_of_noise_alone(experiments)
        with_unknowns = [formula.observed.name for formula, _ in self._formulas if formula.unknowns]
        self.adjustable = self.estimated | np.isin(self.names, with_unknowns)
        self._values: Values = {}

    def at(self, values: Values) -> Self:
        """The likelihood with these values of the unknowns in its noise."""
        if not self.unknowns:
            return self
        moved = copy(self)
        moved._values = {name: values[name] for name in self.unknowns}
        return moved

    def widened(self, factor: float) -> Self:
        """The likelihood under which all standard errors are so many times as large."""
        wider = copy(self)
        wider.widening = factor
        return wider

    @property
    def is_least_squares(self) -> bool:
        """Whether the weights are the same at all values of the unknowns, but for a factor on each column."""
        return not (self.varies or self.unknowns)

    @cached_property
    def _least_mean(self) -> float:
        return _LEAST_MEAN * min(1.0, float(self.readings[self._counted].mean()) or 1.0)

    def _column_means(self, values: Floats) -> Floats:
        return np.bincount(self.column, values) / self.counts

    def _spreads(self) -> Floats:
        """A positive scale for each column: the deviation of its readings, or else their size, or another's."""
        means = self._column_means(self.readings)
        spreads = np.sqrt(self._column_means(np.square(self.readings - means[self.column])))
        spreads = np.where(spreads > _ROUNDING * np.abs(means), spreads, np.abs(means))
        return np.where(spreads > 0, spreads, spreads.max() or 1.0)

    def _free_share(self, dof: float) -> float:
        """The fraction (n - dof) / n of the n readings' degrees of freedom that the unknowns leave."""
        return max(len(self.readings) - dof + len(self.own_unknowns), _LEAST_FREEDOM) / len(self.readings)

    def scatter(self, fitted: Floats, dof: float) -> Floats:
        """The standard deviation of each column's noise, as its residuals estimate it. It is never below the floor."""
        scaled = (self.readings - fitted) / self.relative.factors
        squares = self._column_means(np.square(scaled / self.spreads[self.column]))
        return self.spreads * np.sqrt(squares / self._free_share(dof) + self.floor**2)

    def closeness(self, fitted: Floats) -> float:
        """The RMS residual of the best-met column, relative to its spread."""
        return float(np.min(self.scatter(fitted, 0) / self.spreads))

    def is_exact(self, fitted: Floats, dof: float) -> bool:
        """Whether some column's estimated noise is no more than the solver's error."""
        at_floor = self.scatter(fitted, dof) < _AT_THE_FLOOR * self.floor * self.spreads
        return bool((self.adjustable & at_floor).any())

    def deviations(self, fitted: Floats, dof: float) -> Floats:
        """The standard deviation of each reading's noise: the stated one, or else its column's scatter."""
        return self._deviations_and_slopes(fitted, dof)[0]

    def actual_deviations(self, fitted: Floats, dof: float) -> Floats:
        """What the deviations are known to be, even if the fit does not weight the readings by them."""
        return self.deviations(fitted, dof)

    def _deviations_and_slopes(self, fitted: Floats, dof: float) -> tuple[Floats, Floats]:
        """Each reading's deviation, and the derivative of its logarithm by the fitted value."""
        if self.estimated.any():
            deviations = self.scatter(fitted, dof)[self.column] * self.relative.factors
        else:
            deviations = np.empty(len(fitted))
        slopes = np.zeros(len(fitted))
        for formula, rows in self._formulas:
            deviations[rows], slopes[rows], _ = formula(fitted[rows], self._values)
        if len(self._counted):  # whose variance tells nothing that their mean does not, so they have no slope
            deviations[self._counted] = np.sqrt(np.maximum(fitted[self._counted], self._least_mean))
        return deviations, slopes

    def cost(self, fitted: Floats, dof: float) -> float:
        """The negative logarithm of the likelihood, up to a constant."""
        cost = 0.0
        if self.estimated.any():
            by_column = self.counts * np.log(self.scatter(fitted, dof))
            cost += self._free_share(dof) * float(by_column[self.estimated].sum())
        if self._stated.any():
            cost += float(self._costs(fitted, self.deviations(fitted, dof))[self._stated].sum())
        return cost if np.isfinite(cost) else np.inf

    def _costs(self, fitted: Floats, deviations: Floats) -> Floats:
        """Each reading's negative log-likelihood, less what depends on no unknown."""
        costs = np.square((self.readings - fitted) / deviations) / 2 + np.log(deviations)
        if len(rows := self._counted):
            costs[rows] = half_deviances(self.readings[rows], fitted[rows], self._least_mean)
        return np.asarray(costs)

    def log_likelihood(self, fitted: Floats) -> float:
        """The logarithm of the likelihood with all its constants, and with each scatter at its most likely value."""
        costs = self._costs(fitted, self.deviations(fitted, len(self.own_unknowns)))
        gaussian = len(fitted) - len(self._counted)
        return saturated_log_likelihood(self.readings[self._counted]) - costs.sum() - gaussian * np.log(2 * np.pi) / 2

    @property
    def parameter_count(self) -> int:
        """How many numbers were estimated for the noise, beside the unknowns."""
        return int(self.estimated.sum()) + self.relative.parameters

    def weighted_residuals(self, fitted: Floats, dof: float) -> tuple[Floats, Floats]:
        """Weights and residuals with which least squares has the cost's gradient, and Fisher's information.

        If the noise holds unknowns, `rows_of_noise` has the rest of both.
        """
        deviations, slopes = self._deviations_and_slopes(fitted, dof)
        standardised = (fitted - self.readings) / deviations
        if self.unknowns:
            return 1 / deviations, standardised
        gradient = standardised / deviations + slopes * (1 - standardised**2)
        weights = np.hypot(1 / deviations, 2**0.5 * slopes)  # a deviation that follows the value also tells of it
        return weights, gradient / weights

    def rows_of_noise(self, prediction: Prediction) -> Floats:
        """What the sizes of the residuals tell of the unknowns in the noise, as further rows of least squares.

        Each holds derivatives by all the unknowns, and last a residual. The information on the logarithm of a
        deviation is 2, and the cost's derivative by it is one less the square of the standardised residual.
        """
        columns = columns_of(prediction.values)
        parts = []
        for formula, rows in self._formulas:
            deviations = formula(prediction.fitted[rows], self._values)
            derivatives = prediction.jacobian[rows] * np.reshape(deviations.by_fitted, (-1, 1))
            for name, slopes in deviations.by_unknown.items():
                derivatives[:, columns[name].start] += slopes
            squares = np.square((self.readings - prediction.fitted)[rows] / deviations.values)
            parts.append(triangular(np.column_stack([2**0.5 * derivatives, (1 - squares) / 2**0.5])))
        return np.vstack(parts)

    def decorrelated(self, weighted: Floats) -> Floats:
        """Takes weighted errors, along the first axis, to independent ones. These are so already."""
        return weighted

    def standardised(self, fitted: Floats, dof: float) -> Floats:
        """The residuals, as what should be independent errors of unit variance."""
        return self.decorrelated((self.readings - fitted) / self.deviations(fitted, dof))

    def deviance_residuals(self, fitted: Floats, dof: float) -> Floats:
        """As `standardised`, but a count's is as far out as a Gaussian error that is as unlikely."""
        residuals = self.standardised(fitted, dof)
        if len(rows := self._counted):
            sizes = np.sqrt(2 * half_deviances(self.readings[rows], fitted[rows], self._least_mean))
            residuals[rows] = np.copysign(sizes, residuals[rows])
        return residuals

    def freedom(self, dof: float) -> float:
        """The degrees of freedom of Student's t for the intervals. They are infinite if all the noise is given."""
        left = self._free_share(dof) * len(self.readings) / self.widening**2
        return max(left, 1.0) if self.adjustable.any() else np.inf

    def understatement(self, dof: float) -> float:
        """The factor by which the most likely values of the unknowns in the noise fall short of unbiased ones."""
        return self._free_share(dof) ** -0.5 if self.unknowns and not self.estimated.any() else 1.0

    def critical_rise(self, quantile: float, dof: float) -> float:
        """The rise of the cost at the end of an interval that reaches so many standard errors in a linear model.

        A profile interval ends where the cost has risen by this much. With estimated noise it follows Student's t.
        """
        freedom = self.freedom(dof)
        if freedom == np.inf:
            return quantile**2 / 2
        return float(self.understatement(dof) ** 2 * freedom / 2 * np.log1p(quantile**2 / freedom))

    @property
    def notes(self) -> list[str]:
        """What the summary should say about this model of the noise."""
        return list(self.relative.notes)

    def check_noise(self, fitted: Floats) -> None:
        """Refuses a stated deviation that is zero, as far as the solver can tell, at some reading."""
        deviations = self.deviations(fitted, 0)
        at_readings = self.deviations(self.readings, 0)
        for formula, rows in self._formulas:
            observed = formula.observed
            least = np.nanmax(deviations[rows]) * np.where(at_readings[rows] == 0, _NEARLY_ZERO, _ROUNDING)
            vanishing = ~(deviations[rows] > least)
            if vanishing.any():
                data = self.experiments[0].statement.data
                message = (
                    f"the stated noise of {observed.name} is zero at this reading, which would have to be met exactly. "
                    f"Add a floor, as in 'noise: 0.001 + 0.05*abs({observed.name})', or remove the row."
                )
                raise data.fault(message, observed.rows[vanishing.argmax()]) if data else ProblemError(message)

    @cached_property
    def in_order(self) -> list[np.ndarray]:
        """Each block's rows, sorted by place and then by time, so that a sensor's readings follow each other."""
        orders = []
        for observed, rows in self.blocks:
            time_first = sorted(observed.points, key=lambda coordinate: coordinate != TIME)
            keys = [observed.points[coordinate] for coordinate in time_first]
            orders.append(rows.start + (np.lexsort(keys) if keys else np.arange(len(observed.rows))))
        return orders

    def autocorrelation(self, fitted: Floats, dof: float) -> Autocorrelation:
        """The lag-one autocorrelation of the standardised residuals in the order of `in_order`, pooled over blocks."""
        standardised = self.standardised(fitted, dof)
        runs = [standardised[order] for order, (observed, _) in zip(self.in_order, self.blocks) if observed.points]
        squares = max(float(standardised @ standardised), _LEAST_VARIANCE * len(standardised))
        correlation = float(sum(run[1:] @ run[:-1] for run in runs) / squares)
        return Autocorrelation(correlation, correlation * sum(len(run) - 1 for run in runs) ** 0.5)

    def misfit(self, fitted: Floats, dof: float) -> Misfit:
        """The chi-squared test of the residuals of those readings whose noise is stated."""
        from scipy.special import chdtrc

        if not self._stated.any():
            return Misfit(np.nan, np.nan)
        standardised = self.deviance_residuals(fitted, dof)[self._stated]
        squares = float(standardised @ standardised)
        freedom = max(len(standardised) * self._free_share(dof), 1.0)
        return Misfit((squares / freedom) ** 0.5, float(chdtrc(freedom, squares)))
