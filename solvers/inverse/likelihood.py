"""Independent Gaussian errors, whose deviation is stated, may depend on the fitted value, or is estimated."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pdsl.compiler.kernel import Kernel
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.experiments import Experiment
from pdsl.language.symbols import partial, symbol
from pdsl.numerics.arrays import slices


class Likelihood:
    """`floor` is the least deviation to estimate, relative to a column's spread: below it lies the solver's error.

    With `estimating`, one deviation is estimated for every column, whatever is stated.
    """

    def __init__(self, experiments: Sequence[Experiment], floor: float, estimating: bool = False) -> None:
        self.experiments, self.floor = experiments, floor
        pairs = [(experiment.statement, observed) for experiment in experiments for observed in experiment.observed]
        sizes = [len(observed.rows) for _, observed in pairs]
        self.blocks = [(observed, rows) for (_, observed), rows in zip(pairs, slices(sizes))]
        self.readings = np.concatenate([observed.values for _, observed in pairs])
        self.names = list(dict.fromkeys(observed.name for _, observed in pairs))
        self.column = np.repeat([self.names.index(observed.name) for _, observed in pairs], sizes)
        self.counts = np.bincount(self.column)
        noise = {} if estimating else experiments[0].statement.noise
        self.estimated = np.array([name not in noise for name in self.names])
        self.varies = any(deviation.has(symbol(name)) for name, deviation in noise.items())
        self._kernels = []
        for (statement, observed), (_, rows) in zip(pairs, self.blocks):
            if observed.name in noise:
                deviation, value = statement.noise[observed.name], symbol(observed.name)
                kernel = Kernel(
                    statement, [deviation, partial(deviation, value)], [value, *map(symbol, observed.points)]
                )
                self._kernels.append((kernel, observed, rows))
        means = self._means(self.readings)
        self.spreads = np.sqrt(self._means(np.square(self.readings - means[self.column])))
        self.spreads = np.where(self.spreads > 1e-12 * np.abs(means), self.spreads, np.abs(means))
        self.spreads[self.spreads == 0] = self.spreads.max() or 1.0

    def _means(self, values: Floats) -> Floats:
        return np.bincount(self.column, values) / self.counts

    def kept(self, spent: float) -> float:
        """The share of the readings' freedom that the unknowns leave."""
        return max(1 - spent / len(self.readings), 0.5 / len(self.readings))

    def scatter(self, fitted: Floats, spent: float) -> Floats:
        """Each column's estimated deviation."""
        squares = self._means(np.square((self.readings - fitted) / self.spreads[self.column]))
        return self.spreads * np.sqrt(squares / self.kept(spent) + self.floor**2)

    def closeness(self, fitted: Floats) -> float:
        """The RMS residual of the best-met column, relative to its spread."""
        return float(np.min(self.scatter(fitted, 0) / self.spreads))

    def is_exact(self, fitted: Floats, spent: float) -> bool:
        """Whether some column's estimated noise is no more than the solver's error."""
        return bool((self.estimated & (self.scatter(fitted, spent) < 3 * self.floor * self.spreads)).any())

    def deviations(self, fitted: Floats, spent: float) -> tuple[Floats, Floats]:
        """Each reading's deviation, and the derivative of its logarithm by the fitted value."""
        deviations = self.scatter(fitted, spent)[self.column] if self.estimated.any() else np.empty(len(fitted))
        slopes = np.zeros(len(fitted))
        for kernel, observed, rows in self._kernels:
            deviation, slope = kernel(fitted[rows], *observed.points.values())
            deviations[rows], slopes[rows] = np.abs(deviation), slope / deviation
        return deviations, slopes

    def cost(self, fitted: Floats, spent: float) -> float:
        """The negative logarithm of the likelihood, up to a constant."""
        cost = 0.0
        if self.estimated.any():
            cost += self.kept(spent) * float((self.counts * np.log(self.scatter(fitted, spent)))[self.estimated].sum())
        if self._kernels:
            deviations = self.deviations(fitted, spent)[0][self.stated]
            cost += np.square((self.readings - fitted)[self.stated] / deviations).sum() / 2 + np.log(deviations).sum()
        return cost if np.isfinite(cost) else np.inf

    @cached_property
    def stated(self) -> np.ndarray:
        return ~self.estimated[self.column]

    def scored(self, fitted: Floats, spent: float) -> tuple[Floats, Floats]:
        """Weights and residuals with which least squares has the cost's gradient, and Fisher's information."""
        deviations, slopes = self.deviations(fitted, spent)
        misses = (fitted - self.readings) / deviations
        weights = np.hypot(1 / deviations, 2**0.5 * slopes)
        return weights, (misses / deviations + slopes * (1 - misses**2)) / weights

    def check_noise(self, fitted: Floats) -> None:
        """Refuses a stated deviation that is zero, as far as the solver can tell, at some reading."""
        deviations, at_readings = self.deviations(fitted, 0)[0], self.deviations(self.readings, 0)[0]
        for _, observed, rows in self._kernels:
            least = np.nanmax(deviations[rows]) * np.where(at_readings[rows] == 0, 1e-3, 1e-12)
            if (vanishing := ~(deviations[rows] > least)).any():
                data = self.experiments[0].statement.data
                message = (
                    f"the stated noise of {observed.name} is zero at this reading, which would have to be met exactly. "
                    f"Add a floor, as in 'noise: 0.001 + 0.05*abs({observed.name})', or remove the row."
                )
                raise data.fault(message, observed.rows[vanishing.argmax()]) if data else ProblemError(message)

    @cached_property
    def _neighbours(self) -> tuple[np.ndarray, np.ndarray]:
        runs = [
            rows.start + np.lexsort([observed.points[c] for c in sorted(observed.points, key=lambda c: c != "t")])
            for observed, rows in self.blocks
            if observed.points
        ] or [np.zeros(1, int)]
        return np.concatenate([run[:-1] for run in runs]), np.concatenate([run[1:] for run in runs])

    def pattern(self, fitted: Floats, spent: float) -> tuple[float, float]:
        """The correlation of neighbouring residuals, and how many of its standard errors that is."""
        misses = (self.readings - fitted) / self.deviations(fitted, spent)[0]
        before, after = self._neighbours
        correlation = float(misses[before] @ misses[after] / max(misses @ misses, 0.5 * len(misses)))
        return correlation, correlation * len(before) ** 0.5

    def misfit(self, fitted: Floats, spent: float) -> tuple[float, float]:
        """The RMS residual in units of the stated noise, and the chance of one as large. NaN if none is stated."""
        from scipy.special import chdtrc

        if not self._kernels:
            return np.nan, np.nan
        misses = ((self.readings - fitted) / self.deviations(fitted, spent)[0])[self.stated]
        freedom = max(len(misses) * self.kept(spent), 1.0)
        return float(misses @ misses / freedom) ** 0.5, float(chdtrc(freedom, misses @ misses))
