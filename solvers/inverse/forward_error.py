"""The check of a fit's forward model against checked solves at the estimates, and its tightening until they agree.

What counts is the part of their difference that the unknowns can imitate, since that would move the estimates.

The forward model predicts the readings, which are the measured values, and the forward error is its discretisation
error. A checked solve is an ordinary one, whose error is estimated and audited. The spread is the standard deviation of
a quantity's readings. The floor is the least noise that may be estimated, relative to that spread, and a fit is exact
if its noise is at the floor. An `Iterate` is a position of the search with its prediction.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.experiments import at_values
from pdsl.language.statement import Statement
from pdsl.results.solution import Solution
from pdsl.solvers.inverse.black_box import Solved, readings_of
from pdsl.solvers.inverse.likelihood import Likelihood
from pdsl.solvers.inverse.scoring import Iterate, fisher_scoring

# How small the forward error must be at the readings.
_SHIFT = 0.1  # standard errors, by which it may move the estimates
_BESIDE_NOISE = 0.2  # of the noise, which it then inflates by 2%
_BESIDE_FLOOR = 2.0  # of the noise floor, where the readings have no noise of their own
_ROUNDS = 6  # of tightening
_LEAST_TOL = 1e-11
_TO_BLAME = 1 / 3  # of a disagreement: a checked solve whose own estimate is larger must be tightened too

# Noise under the floor, as on a record that grows by many decades.
_LOWER_FLOOR = 100.0  # times, at a time
_LEAST_FLOOR = 1e-9  # a hundred times the least tol
_READINGS_TO_TELL = 20  # whether residuals are white,
_WHITE = 0.4  # by this correlation of neighbours, which is about two standard errors of so few


class Effort(NamedTuple):
    """How far beyond tol a fit pushes its method."""

    noise_floor: float  # the least noise that is estimated, in units of tol times the readings' spread
    cheap_share: float  # of tol, to which a black box may go before it is shown to need to
    margin: float  # times the excess of the forward error, by which that is tightened,
    least_tightening: float  # within these limits
    most_tightening: float


WHERE_CHEAP = Effort(noise_floor=0.02, cheap_share=0.01, margin=5, least_tightening=10, most_tightening=300)
WHERE_COSTLY = Effort(noise_floor=0.5, cheap_share=1, margin=2, least_tightening=3, most_tightening=10)


class ForwardError(NamedTuple):
    """How the fitted values differ from checked solves at the same values of the unknowns."""

    shift: float  # standard errors, by which the difference would move the estimates
    excess: float  # the difference over what can be tolerated, so that at most one passes
    relative: float  # its RMS over the readings' spread


class ForwardCheck(NamedTuple):
    """The fit on the model as it was last tightened, with each experiment's checked solution there."""

    best: Iterate
    solutions: list[Solution]
    tol: float  # of those solutions
    error: ForwardError

    @property
    def widening(self) -> float:
        """The factor on the standard errors that covers a forward error which could not be made small."""
        return float(np.hypot(1, self.error.shift)) if self.error.shift > _SHIFT else 1.0


def check_forward_error(
    best: Iterate, solve: Callable[[Statement, float], list[Solution]], tol: float, effort: Effort
) -> ForwardCheck:
    """Tightens the model and fits again, until it agrees with solves that start at `tol`, or the rounds run out.

    `solve` gives one checked solution, or one for each mode that was measured.
    """
    problem = best.problem
    for attempt in range(_ROUNDS):
        values = best.prediction.values
        experiments = problem.likelihood.experiments
        # Solved afresh and audited, so that they share nothing with the discretisation that the search froze.
        modes = [solve(at_values(experiment.statement, values), tol) for experiment in experiments]
        solutions = [own[0] for own in modes]
        solved = [[Solved(solution.statement, solution.fields) for solution in own] for own in modes]
        readings = list(map(readings_of, experiments, solved))
        error = _forward_error(best, np.concatenate(readings))
        excess = error.excess
        may_lower_the_floor = excess <= 1 and effort is WHERE_CHEAP and attempt < _ROUNDS - 2
        if may_lower_the_floor and (lower := _with_a_lower_floor(best)):
            problem = replace(problem, likelihood=lower)
            excess = _LOWER_FLOOR
        if excess <= 1 or attempt == _ROUNDS - 1:
            break
        factor = float(np.clip(effort.margin * excess, effort.least_tightening, effort.most_tightening))
        if attempt or max(solution.error_estimate for solution in solutions) > _TO_BLAME * error.relative:
            tol = max(tol / factor, _LEAST_TOL)
        problem.model.tighten(factor)
        # Refining the old discretisation does not find a feature that the unknowns have moved off it.
        afresh = attempt and effort is WHERE_CHEAP
        start = problem.model.predict(values) if afresh else problem.model.adapted(best.prediction)
        best = fisher_scoring(problem, best.position, start, dof=best.dof)
    return ForwardCheck(best, solutions, tol, error)


def _with_a_lower_floor(best: Iterate) -> Likelihood | None:
    """The likelihood that can estimate a real noise which lies under the floor. None if there is no such noise.

    A solver's error is smooth, so white residuals are the readings' own. Only ODEs can be solved so closely for little.
    """
    likelihood, fitted = best.likelihood, best.prediction.fitted
    experiments = likelihood.experiments
    if experiments[0].statement.space or not likelihood.is_exact(fitted, best.dof) or likelihood.notes:
        return None
    lower = Likelihood(experiments, likelihood.floor / _LOWER_FLOOR)
    if lower.floor < _LEAST_FLOOR or lower.is_exact(fitted, best.dof) or lower.counts.min() < _READINGS_TO_TELL:
        return None
    return lower if lower.autocorrelation(fitted, best.dof).value < _WHITE else None


def _forward_error(best: Iterate, checked_readings: Floats) -> ForwardError:
    """The forward error, from the gaps between the fitted values and those of checked solves.

    The shift is the length of the weighted gaps' projection on the range of the Jacobian.
    """
    likelihood = best.likelihood
    gaps = checked_readings - best.prediction.fitted
    weighted = gaps * best.weights
    reduced_jacobian, reduced_gaps = best.reduced(weighted)
    explained = np.linalg.qr(best.matrix)[0][: len(reduced_jacobian)].T @ reduced_gaps
    shift = float(np.linalg.norm(explained))
    if best.prior_weights.any():  # a function's band is read point by point, so the mean shift counts
        shift /= max(best.dof, 1.0) ** 0.5
    beside_noise = _rms(likelihood.decorrelated(weighted))
    if likelihood.is_exact(best.prediction.fitted, best.dof):
        excess = beside_noise / _BESIDE_FLOOR
    else:
        excess = max(shift / _SHIFT, beside_noise / _BESIDE_NOISE)
    return ForwardError(shift, excess, _rms(gaps / likelihood.spreads[likelihood.column]))


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
