"""Least squares under a noise of unequal size: the usual estimates, with errors that hold.

Weights that are estimated serve to find outliers and correlation. The estimates are then made again without them, so
that leaving `noise` out means least squares, as it does elsewhere. Their covariance is the sandwich of White, A
heteroskedasticity-consistent covariance matrix estimator, Econometrica 48 (1980), with modelled variances.

A reading is one measured value, and its deviation is the standard deviation of its noise. An `Iterate` is a fit with
its prediction. A root of the covariance is a matrix that, times its transpose, gives it.
"""

from dataclasses import replace

import numpy as np

from pdsl.fields.base import Floats
from pdsl.solvers.inverse.likelihood import Autocorrelation, Likelihood
from pdsl.solvers.inverse.scoring import Iterate, fisher_scoring


class UnweightedLikelihood(Likelihood):
    """The likelihood with one deviation for each column, which keeps what a `weighted` fit has found of the noise."""

    def __init__(self, weighted: Iterate) -> None:
        likelihood, fitted = weighted.likelihood, weighted.prediction.fitted
        super().__init__(likelihood.experiments, likelihood.floor)
        self.widening = likelihood.widening
        self._actual = likelihood.deviations(fitted, weighted.dof)
        self._autocorrelation = likelihood.autocorrelation(fitted, weighted.dof)
        self._notes = likelihood.notes

    def actual_deviations(self, fitted: Floats, dof: float) -> Floats:
        return np.where(self.estimated[self.column], self._actual, self.deviations(fitted, dof))

    def autocorrelation(self, fitted: Floats, dof: float) -> Autocorrelation:
        """That of the weighted residuals. Among the others, a few large ones could make a pattern by chance."""
        return self._autocorrelation

    @property
    def notes(self) -> list[str]:
        return [*self._notes, "the estimates are those of least squares. A stated 'noise' would weight the readings."]


def without_estimated_weights(best: Iterate) -> Iterate:
    """The fit by least squares. It is `best` if that is one already, or if correlation has called for more."""
    if best.likelihood.is_correlated or not best.likelihood.relative.parameters:
        return best
    problem = replace(best.problem, likelihood=UnweightedLikelihood(best))
    return fisher_scoring(problem, best.position, best.prediction, dof=best.dof)


def sandwich_factor(best: Iterate, covariance_root: Floats) -> Floats | None:
    """The matrix by which to multiply the usual root, on the right, for the actual noise. None if that is the usual."""
    likelihood, fitted = best.likelihood, best.prediction.fitted
    if not isinstance(likelihood, UnweightedLikelihood):
        return None
    excess = np.square(likelihood.actual_deviations(fitted, best.dof) / likelihood.deviations(fitted, best.dof)) - 1
    # The readings' columns are orthonormal but for what priors contribute, and that part stays as it is.
    influences = best.prediction.jacobian * best.weights[:, None] @ covariance_root
    variances, directions = np.linalg.eigh(np.eye(len(covariance_root)) + influences.T * excess @ influences)
    return np.asarray(directions * np.sqrt(np.maximum(variances, 0)))
