"""What readings tell of the unknowns by lying on one side of a jump or the other.

Such a reading has no slope by the unknowns, but it rules out all values that would move the jump past it. The posterior
is then the usual Gaussian, cut off by planes. Its mean and covariance are found by adaptive importance sampling with
tempering, and handed back as the further rows of least squares that reproduce them (moment matching).

A reading is a measured value. A position is a vector of search coordinates, and a step is a change of it. An `Iterate`
is a position with the Gauss-Newton model of the cost around it. A bold step is the largest reasonable one.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from pdsl.fields.base import Floats
from pdsl.solvers.inverse.nearest_jumps import SMEAR
from pdsl.solvers.inverse.scoring import Iterate

_SAMPLES = 2048  # which give a standard error to a few per cent
_EFFECTIVE = 0.1  # of the samples, which tempering keeps
_MOST_ROUNDS = 40  # each narrows the proposal about tenfold in volume
_POWERS = 0.5 ** np.arange(40)  # that temper the weights
_FAINT_PRIOR = 4.0  # bold steps, which is the whole of a range
_LOOSE_SIDES = 0.05  # of a jump: its end values are known no better, since they are taken some cells away
_OUTLIER = 1e-4  # the likelihood of a reading on the wrong side, relative to one on the right side
_CONTRADICTED = 1e-2  # of a reading's greatest likelihood
_BLURS = (1, 3, 9, 27, 81)  # factors on the doubt of each jump's place, tried until no reading is contradicted
_LEAST_GAIN = 0.25  # of the posterior's information in a direction: less may be the noise of sampling


@dataclass(frozen=True)
class SidedReadings:
    """Readings that each have a jump nearby. Distances are in the widths over which the grid smears that jump.

    `distances` is positive where the model has the reading after its jump, and `slopes` has its derivatives by the
    unknowns. `is_close` says that the jump is near enough for a contradiction to be the model's, and no outlier.
    """

    rows: np.ndarray  # among all readings
    distances: Floats
    slopes: Floats
    before: Floats
    after: Floats
    is_close: np.ndarray

    def likelihoods(self, readings: Floats, deviations: Floats) -> Floats:
        """As (3, readings): how well each fits the value before its jump, one within it, and the one after it."""
        own, sizes = readings[self.rows], np.abs(self.after - self.before)
        doubts = np.hypot(deviations[self.rows], _LOOSE_SIDES * sizes)
        before, after = (np.exp(-np.square((own - side) / doubts) / 2) for side in (self.before, self.after))
        is_between = (own - self.before) * (own - self.after) < 0
        return np.array([before, np.where(is_between, np.minimum(doubts / sizes, 1), 0.0), after])


def rows_for_jumps(smooth: Iterate, sided: SidedReadings) -> Floats | None:
    """Rows [A, b], with which |A values - b|^2 / 2 adds to the cost what the sides tell. None if that is nothing.

    `smooth` is the fit without them, at the values that the distances belong to.
    """
    space = smooth.problem.space
    if space.expansions or not len(sided.rows):  # a function's many coefficients are beyond sampling
        return None
    likelihood = smooth.likelihood
    fits = sided.likelihoods(likelihood.readings, likelihood.deviations(smooth.prediction.fitted, smooth.dof))
    sided = replace(sided, slopes=sided.slopes * space.slopes(smooth.position))
    information = smooth.matrix.T @ smooth.matrix
    bold_steps = np.where(np.isfinite(space.scales), space.scales, np.abs(smooth.position) + 1.0)
    precision = information + np.diag((_FAINT_PRIOR * bold_steps) ** -2.0)

    def without_sides(steps: Floats) -> Floats:
        is_inside = (space.clipped(smooth.position + steps) == smooth.position + steps).all(axis=1)
        return np.where(is_inside, -((steps @ precision / 2 + smooth.gradient) * steps).sum(axis=1), -np.inf)

    covariance = np.linalg.inv(precision)
    start = space.clipped(smooth.position - covariance @ smooth.gradient) - smooth.position
    plain = _moments(without_sides, start, np.linalg.cholesky(covariance))
    for blur in _BLURS:

        def with_sides(steps: Floats, blur: float = blur) -> Floats:
            return without_sides(steps) + np.log(_chances(sided, fits, steps, blur) + _OUTLIER).sum(axis=1)

        mean, root = _moments(with_sides, *plain)
        is_contradicted = _chances(sided, fits, mean[None], blur)[0] < _CONTRADICTED * fits.max(axis=0) - _OUTLIER
        if not (is_contradicted & sided.is_close).any():
            break
    # In coordinates that make the posterior's information the identity, what the sides have added to it.
    relative = np.linalg.solve(plain[1], root)
    gains, directions = np.linalg.eigh(np.eye(len(mean)) - relative.T @ relative)
    is_gained = gains > _LEAST_GAIN
    if not is_gained.any():
        return None
    rows = (np.sqrt(gains[is_gained]) * directions[:, is_gained]).T @ np.linalg.inv(root)
    # Their pull must cancel that of the rest at the mean.
    offsets = np.linalg.lstsq((rows @ root).T, root.T @ (smooth.gradient + information @ mean))[0]
    position = smooth.position + mean
    rows /= space.slopes(position)
    return np.column_stack([rows, rows @ space.natural(position) + offsets])


def _chances(sided: SidedReadings, fits: Floats, steps: Floats, blur: float) -> Floats:
    """The likelihood of each reading after each step, as (steps, readings)."""
    # The smear reaches four standard deviations of the doubt on the jump's place.
    scores = (sided.distances + steps @ sided.slopes.T) * (4 / SMEAR / blur)
    return np.asarray(fits[0] + (fits[2] - fits[0]) * special.ndtr(scores) + fits[1] * np.exp(-np.square(scores) / 2))


def _moments(log_density: Callable[[Floats], Floats], mean: Floats, root: Floats) -> tuple[Floats, Floats]:
    """The mean of a density and a root of its covariance, from those of a wider Gaussian to start with.

    Each round draws from a Gaussian, and fits the next to the weighted draws. The weights are raised to the greatest
    power, up to one, that leaves enough of them.
    """
    normal = np.random.default_rng(0).normal(size=(_SAMPLES // 2, len(mean)))
    normal = np.vstack([normal, -normal])
    widening = 1 + 0.5 / len(mean) ** 0.5  # so that the proposal's tails cover the density's
    untempered = 0
    for _ in range(_MOST_ROUNDS):
        draws = widening * normal
        logarithms = log_density(mean + draws @ root.T) + np.square(normal).sum(axis=1) / 2
        is_possible = np.isfinite(logarithms)
        draws, logarithms = draws[is_possible], logarithms[is_possible] - logarithms[is_possible].max()
        for power in _POWERS:
            weights = np.exp(power * logarithms)
            if weights.sum() ** 2 >= _EFFECTIVE * len(weights) * (weights @ weights):
                break
        mean = mean + root @ np.average(draws, axis=0, weights=weights)
        root = root @ np.linalg.cholesky(np.atleast_2d(np.cov(draws.T, aweights=weights)))
        untempered += power == 1
        if untempered == 2:
            break
    return mean, root
