"""The likelihood of independent Gaussian errors, whose deviation is stated, may follow the value, or is estimated.

An estimated deviation is concentrated out, which leaves the logarithm of each column's sum of squares: Seber and Wild,
Nonlinear Regression (Wiley, 1989), chapter 2. Throughout, `dof` are the degrees of freedom that the unknowns use up.

A reading is one measured value, and `fitted` holds the model's value for each. A column is all the readings of one
quantity, and a block is those of one column in one experiment. Three standard deviations are told apart. A reading's
deviation is that of its noise. A column's scatter is that of its noise as the residuals estimate it, and serves as the
deviation where none is stated. A column's spread is that of its readings about their mean.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.errors import ProblemError
from pdsl.language.experiments import Experiment, Observed
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import partial, symbol
from pdsl.numerics.arrays import slices

_ROUNDING = 1e-12  # a relative size that counts as none
_LEAST_FREEDOM = 0.5  # readings' worth, so that a fit that passes through all of them still has a noise
_AT_THE_FLOOR = 3.0  # times the floor: so little scatter may be all the solver's
_NEARLY_ZERO = 1e-3  # of the largest deviation, at a reading whose own value would have none
_LEAST_VARIANCE = 0.5  # of the noise's: residuals far smaller than it can have a pattern that means nothing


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
    With `estimating`, one deviation is estimated for every column, whatever is stated.
    """

    def __init__(self, experiments: Sequence[Experiment], floor: float, estimating: bool = False) -> None:
        """Joins the readings of all `experiments`, and compiles each stated deviation as a function of the fitted
        value.
        """
        self.experiments = experiments
        self.floor = floor
        statements = [experiment.statement for experiment in experiments for _ in experiment.observed]
        series = [observed for experiment in experiments for observed in experiment.observed]
        sizes = [len(observed.rows) for observed in series]
        self.blocks = list(zip(series, slices(sizes)))
        self.readings = np.concatenate([observed.values for observed in series])
        self.names = list(dict.fromkeys(observed.name for observed in series))  # of the columns
        self.column = np.repeat([self.names.index(observed.name) for observed in series], sizes)  # of each reading
        self.counts = np.bincount(self.column)
        self.spreads = self._spreads()
        noise = {} if estimating else experiments[0].statement.noise
        self.estimated = np.array([name not in noise for name in self.names])
        self.varies = any(deviation.has(symbol(name)) for name, deviation in noise.items())  # with the fitted value
        self._stated = ~self.estimated[self.column]
        self._stated_blocks = [
            (_deviation_kernel(statement, observed), observed, rows)
            for statement, (observed, rows) in zip(statements, self.blocks)
            if observed.name in noise
        ]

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
        return max(len(self.readings) - dof, _LEAST_FREEDOM) / len(self.readings)

    def scatter(self, fitted: Floats, dof: float) -> Floats:
        """The standard deviation of each column's noise, as its residuals estimate it. It is never below the floor."""
        squares = self._column_means(np.square((self.readings - fitted) / self.spreads[self.column]))
        return self.spreads * np.sqrt(squares / self._free_share(dof) + self.floor**2)

    def closeness(self, fitted: Floats) -> float:
        """The RMS residual of the best-met column, relative to its spread."""
        return float(np.min(self.scatter(fitted, 0) / self.spreads))

    def is_exact(self, fitted: Floats, dof: float) -> bool:
        """Whether some column's estimated noise is no more than the solver's error."""
        at_floor = self.scatter(fitted, dof) < _AT_THE_FLOOR * self.floor * self.spreads
        return bool((self.estimated & at_floor).any())

    def deviations(self, fitted: Floats, dof: float) -> Floats:
        """The standard deviation of each reading's noise: the stated one, or else its column's scatter."""
        return self._deviations_and_slopes(fitted, dof)[0]

    def _deviations_and_slopes(self, fitted: Floats, dof: float) -> tuple[Floats, Floats]:
        """Each reading's deviation, and the derivative of its logarithm by the fitted value."""
        deviations = self.scatter(fitted, dof)[self.column] if self.estimated.any() else np.empty(len(fitted))
        slopes = np.zeros(len(fitted))
        for kernel, observed, rows in self._stated_blocks:
            deviation, slope = kernel(fitted[rows], *observed.points.values(), *observed.given.values())
            deviations[rows] = np.abs(deviation)
            slopes[rows] = slope / deviation
        return deviations, slopes

    def cost(self, fitted: Floats, dof: float) -> float:
        """The negative logarithm of the likelihood, up to a constant."""
        cost = 0.0
        if self.estimated.any():
            by_column = self.counts * np.log(self.scatter(fitted, dof))
            cost += self._free_share(dof) * float(by_column[self.estimated].sum())
        if self._stated_blocks:
            deviations = self.deviations(fitted, dof)[self._stated]
            cost += np.square((self.readings - fitted)[self._stated] / deviations).sum() / 2
            cost += np.log(deviations).sum()
        return cost if np.isfinite(cost) else np.inf

    def weighted_residuals(self, fitted: Floats, dof: float) -> tuple[Floats, Floats]:
        """Weights and residuals with which least squares has the cost's gradient, and Fisher's information."""
        deviations, slopes = self._deviations_and_slopes(fitted, dof)
        standardised = (fitted - self.readings) / deviations
        gradient = standardised / deviations + slopes * (1 - standardised**2)
        weights = np.hypot(1 / deviations, 2**0.5 * slopes)  # a deviation that follows the value also tells of it
        return weights, gradient / weights

    def decorrelated(self, weighted: Floats) -> Floats:
        """Takes weighted errors, along the first axis, to independent ones. These are so already."""
        return weighted

    def standardised(self, fitted: Floats, dof: float) -> Floats:
        """The residuals, as what should be independent errors of unit variance."""
        return self.decorrelated((self.readings - fitted) / self.deviations(fitted, dof))

    def freedom(self, dof: float) -> float:
        """The degrees of freedom of Student's t for the intervals. They are infinite if all the noise is stated."""
        return max(len(self.readings) - dof, 1.0) if self.estimated.any() else np.inf

    def critical_rise(self, quantile: float, dof: float) -> float:
        """The rise of the cost at the end of an interval that reaches so many standard errors in a linear model.

        A profile interval ends where the cost has risen by this much. With estimated noise it follows Student's t.
        """
        freedom = self.freedom(dof)
        return quantile**2 / 2 if freedom == np.inf else float(freedom / 2 * np.log1p(quantile**2 / freedom))

    @property
    def notes(self) -> list[str]:
        """What the summary should say about this model of the noise."""
        return []

    def check_noise(self, fitted: Floats) -> None:
        """Refuses a stated deviation that is zero, as far as the solver can tell, at some reading."""
        deviations = self.deviations(fitted, 0)
        at_readings = self.deviations(self.readings, 0)
        for _, observed, rows in self._stated_blocks:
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

        if not self._stated_blocks:
            return Misfit(np.nan, np.nan)
        standardised = self.standardised(fitted, dof)[self._stated]
        squares = float(standardised @ standardised)
        freedom = max(len(standardised) * self._free_share(dof), 1.0)
        return Misfit((squares / freedom) ** 0.5, float(chdtrc(freedom, squares)))


def _deviation_kernel(statement: Statement, observed: Observed) -> Kernel:
    """Takes readings' fitted values, places and given columns to their deviation, and its slope by the value."""
    deviation = statement.noise[observed.name]
    value = symbol(observed.name)
    inputs = [value, *map(symbol, (*observed.points, *observed.given))]
    return Kernel(statement, [deviation, partial(deviation, value)], inputs)
