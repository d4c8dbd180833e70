"""Gauss-Newton for a batch of small fits, each with its own noise, which is estimated along the way.

That is iteratively reweighted least squares with a normal prior. The iteration is `numerics.gauss_newton`.

A member is one fit of the batch: a model's parameters, fitted to the readings (measured values) of one time window.
`members` are their indices. Copies are a member's parameters and their perturbations by `nudge`, which are simulated
together for a Jacobian. Misses are predictions minus readings. A deviation is a standard deviation.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pdsl.fields.base import Floats
from pdsl.numerics.gauss_newton import Flags, Members, TrialSteps, gauss_newton, solve_normal_equations

Predict = Callable[[np.ndarray, Floats], Floats]  # (members, (copies, members, size)) -> (members, ..., fields, copies)

_STEPS = 60  # a window that needs more is reported as not settled
_REWEIGHTINGS = 8  # then the noise is fixed, as two mixes of it can take turns for ever
_SETTLED = 0.02  # a step's squared length, in standard errors
_KNEES = np.array([1e3, 1, 0.3, 0.1, 0.03, 0.01])  # of a field's deviation: above it, noise grows with the value
_LEAST_NOISE = 1e-4  # of a field's deviation, for the error of the simulation
_ADDITIVE_ODDS = 4.0  # twice the logarithm of the odds: noise is additive unless the readings speak clearly against it


@dataclass(frozen=True)
class Optimum:
    """For each member: the fitted values, their covariance, and what is left of the readings."""

    estimates: Floats
    covariances: Floats
    misfits: Floats  # RMS, relative to the fields' deviations; infinite where the fit did not settle


def noise_weights(misses: Floats, fitted: Floats, determined: Floats) -> Floats:
    """One over each reading's estimated noise, as (members, readings, fields), like `misses` and the `fitted` values.

    The variance is proportional to fitted² + knee², with the likeliest of `_KNEES`: a large knee is additive noise and
    a small one proportional. `determined` counts the unknowns that the readings decide, and not the prior.
    """
    shapes = np.square(fitted) + np.square(_KNEES)[:, None, None, None]
    freedom = misses[0].size / np.maximum(misses[0].size - determined[:, None, None], 1)
    variances = shapes * (np.square(misses) / shapes).mean(2, keepdims=True) * freedom + _LEAST_NOISE**2
    costs = np.log(variances).sum((2, 3))
    costs[0] -= _ADDITIVE_ODDS
    return variances[costs.argmin(0), np.arange(len(misses))] ** -0.5


def minimise(
    predict: Predict, readings: Floats, start: Floats, centres: Floats, prior_deviations: Floats, nudge: float
) -> Optimum:
    """Fits each member's parameters from `start`, which is (members, parameters), and returns the posterior modes.

    `readings` are divided by their fields' deviations, as predictions are. The prior is normal about `centres`.

    Jacobians are forward differences over `nudge`.
    """
    fits = _WindowFits(predict, readings, start, centres, prior_deviations, nudge)
    unsettled = gauss_newton(fits, np.full(len(start), np.inf), _STEPS)
    fits.misfits[unsettled] = np.inf
    fits.trial_steps[unsettled] = 0
    return Optimum(fits.estimates + fits.trial_steps, fits.covariances, fits.misfits)


class _WindowFits:
    """The iterates of all the fits, as `gauss_newton` asks for them. Lengths are in standard errors."""

    def __init__(
        self, predict: Predict, readings: Floats, start: Floats, centres: Floats, prior_deviations: Floats, nudge: float
    ) -> None:
        """Linearises each fit about `start`. One that cannot be simulated there keeps an infinite misfit.

        The arguments are those of `minimise`. All costs start infinite and all steps zero, so that accepting a first
        trial makes that linearisation.
        """
        count = len(start)
        self._predict = predict
        self._readings = readings.reshape(count, -1, readings.shape[-1])
        self._centres = centres
        self._precisions = prior_deviations**-2
        self._nudge = nudge
        self.estimates = start.copy()
        self.trial_steps = np.zeros_like(start)
        self.covariances = np.tile(np.diag(prior_deviations**2), (count, 1, 1))
        self.misfits = np.full(count, np.inf)
        self._full_steps = np.zeros_like(start)
        self._full_lengths = np.zeros(count)
        self._weights = np.ones_like(self._readings)
        self._costs = np.full(count, np.inf)
        self._linearisations = np.zeros(count, int)
        everyone = np.arange(count)
        finite = self.decrease(everyone) > 0
        if finite.any():
            self.accept(everyone[finite])

    def propose(self, members: Members, radii: Floats) -> TrialSteps:
        """The Gauss-Newton step, shortened to the radius. The decrease is that of the linear model.

        `radii` are those of the trust regions. The result has each step's length, its predicted fall in cost, and
        whether it is long enough to be worth trying.
        """
        full = self._full_lengths[members]
        lengths = np.minimum(full, radii)
        shares = lengths / np.where(full > 0, full, 1)
        self.trial_steps[members] = shares[:, None] * self._full_steps[members]
        return TrialSteps(lengths, lengths * (2 * full - lengths), lengths**2 > _SETTLED)

    def decrease(self, members: Members) -> Floats:
        """The fall in cost that each trial step brings, or -inf if its simulation fails.

        The copies for the next Jacobian are simulated too, and kept for `accept`.
        """
        trials = self.estimates[members] + self.trial_steps[members]
        size = trials.shape[1]
        values = self._predict(members, trials + self._nudge * np.eye(size + 1, size, -1)[:, None])
        self._tried = members
        self._values = values.reshape(len(members), *self._readings.shape[1:], size + 1)
        costs = self._cost(members, self._values[..., 0] - self._readings[members], trials)
        return np.where(np.isfinite(self._values).all((1, 2, 3)), self._costs[members] - costs, -np.inf)

    def _cost(self, members: Members, misses: Floats, estimates: Floats) -> Floats:
        """The weighted sum of squares, with the prior's."""
        prior = np.square(estimates - self._centres[members]) @ self._precisions
        return np.square(misses * self._weights[members]).sum((1, 2)) + prior

    def accept(self, members: Members) -> Flags:
        """Moves to the trials, and finds the next full step from the Jacobian there."""
        values = self._values[np.searchsorted(self._tried, members)]
        misses = values[..., 0] - self._readings[members]
        self.estimates[members] += self.trial_steps[members]
        self._reweight(members, misses, values[..., 0])
        self._costs[members] = self._cost(members, misses, self.estimates[members])
        self.misfits[members] = np.sqrt(np.square(misses).mean((1, 2)))

        size = len(self._precisions)
        weights = self._weights[members]
        slopes = (values[..., 1:] - values[..., :1]) * (weights[..., None] / self._nudge)
        slopes = slopes.reshape(len(members), -1, size)
        gradients = slopes.mT @ (misses * weights).reshape(len(members), -1, 1)
        gradients += ((self.estimates[members] - self._centres[members]) * self._precisions)[:, :, None]
        covariances = solve_normal_equations(slopes.mT @ slopes + np.diag(self._precisions), np.eye(size))
        steps = -covariances @ gradients
        self.covariances[members] = covariances
        self._full_steps[members] = steps[:, :, 0]
        self._full_lengths[members] = np.sqrt(np.abs((steps * gradients).sum((1, 2))))
        return np.ones(len(members), bool)

    def _reweight(self, members: Members, misses: Floats, fitted: Floats) -> None:
        """Estimates the noise afresh, in a member's first few iterations."""
        self._linearisations[members] += 1
        early = self._linearisations[members] <= _REWEIGHTINGS
        if early.any():
            variances = np.einsum("mii->mi", self.covariances[members[early]])
            determined = len(self._precisions) - variances @ self._precisions
            self._weights[members[early]] = noise_weights(misses[early], fitted[early], determined)
