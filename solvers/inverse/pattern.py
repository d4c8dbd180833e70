"""Widens the errors of a fit whose residuals follow a pattern that no model of the noise has taken up.

That is left where the series are too short or too scattered for their correlation to be modelled, and beside an unknown
function. The readings then count as their effective number: Bayley and Hammersley, The "effective" number of
independent observations in an autocorrelated time series, Supplement to the Journal of the Royal Statistical Society 8
(1946). A reading is one measured value, and an `Iterate` is a fit with its prediction.
"""

from dataclasses import replace

import numpy as np

from pdsl.solvers.inverse.likelihood import Autocorrelation
from pdsl.solvers.inverse.scoring import Iterate, fisher_scoring

_LIKELY = 3.3  # standard errors of the residuals' autocorrelation, which white noise passes once in 2,000 fits
_WEAK = 0.2  # the autocorrelation itself, since with many readings even a harmless one is significant
_LEAST_FREEDOM = 3.0  # effective readings beyond the unknowns, for residuals that are one smooth curve


def is_patterned(correlation: Autocorrelation) -> bool:
    """Whether neighbouring residuals are so alike that the usual standard errors are too small."""
    return correlation.value > _WEAK and correlation.significance > _LIKELY


def with_pattern_allowed(best: Iterate) -> Iterate:
    """The fit with its errors widened if its residuals follow a pattern, and otherwise `best` itself.

    A noise that is wholly stated is never rescaled.
    """
    likelihood, fitted = best.likelihood, best.prediction.fitted
    if not likelihood.adjustable.any() or likelihood.is_exact(fitted, best.dof):
        return best
    correlation = likelihood.autocorrelation(fitted, best.dof)
    if not is_patterned(correlation):
        return best
    # A short record's autocorrelation comes out too low, by about this (Marriott and Pope, Biometrika 41, 1954).
    value = correlation.value + (1 + 4 * correlation.value) / len(fitted)
    redundancy = (1 + value) / (1 - value) if value < 1 else np.inf
    factor = min(redundancy, likelihood.freedom(best.dof) / _LEAST_FREEDOM) ** 0.5
    if factor <= 1:
        return best
    problem = replace(best.problem, likelihood=likelihood.widened(factor))
    if not problem.space.expansions:  # stated priors now weigh more
        return fisher_scoring(problem, best.position, best.prediction, dof=best.dof)
    wider = Iterate(problem, best.position, best.prediction, best.assumed_dof, update_priors=False)
    wider.converged = best.converged
    return wider
