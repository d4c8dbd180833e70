"""How smooth an unknown function is: the Gaussian prior under which the readings are most probable.

That is empirical Bayes, or maximising the marginal likelihood (the evidence) of the linearised fit, over Matérn
priors: Rasmussen and Williams, Gaussian Processes for Machine Learning (MIT Press, 2006), chapters 4 and 5.

An unknown function is a cosine series over a span of each argument, and its level is the constant term. A position is
the vector of all constants and coefficients. The prior gives each coefficient a standard deviation, here called its
deviation: an amplitude times a shape of unit norm. Correlation lengths are tried on a geometric ladder, and a rung is
an index into it. A reading is a measured value.
"""

from dataclasses import dataclass
from math import inf

import numpy as np

from pdsl.fields.base import Floats
from pdsl.numerics.gauss_newton import triangular
from pdsl.solvers.inverse.parameter_space import ParameterSpace

_SMOOTHNESSES = (1.5, 4.0, inf)  # Matérn's: once differentiable, smooth, and Gaussian
_LENGTHS = 10  # on a geometric ladder, whose rungs are less than a factor of two apart
_SHORTEST = 1.5  # radians of the finest cosine: at shorter lengths, the prior needs terms that the series lacks
_LONGEST = 2.5  # of the span, at which the function is all but straight
_AMPLITUDES = 10.0 ** np.arange(-2, 14, 0.05)  # in units of the least that the readings notice: from unseen to exact
_MOST_AMPLITUDE = 2.0  # of the series of a function with a range, which 2 takes nearly to a bound
_UNSEEN = 1e-4  # a coefficient whose prior lets it move the residuals less than this is as good as fixed
_CAUTION = 1.5  # in the logarithm of the evidence. Of priors that fit about as well, the widest gives the honest band.
_DECISIVE = 5.0  # in that logarithm: odds of 150 to 1
_FLAT = 1e-9  # the weight of a flat prior, relative to the readings', which only keeps the matrices regular
_TINY = 1e-30  # likewise, where the readings have no weight


@dataclass(frozen=True)
class MaternPrior:
    """The prior chosen for one function: Matérn's smoothness ν, its correlation length and its amplitude."""

    smoothness: float
    length: float  # as a share of the span
    amplitude: float
    finest: bool  # whether the data ask for more detail than the basis has


class EmpiricalBayes:
    """The priors of all unknown functions. It remembers the best lengths, and looks only near them the next time."""

    def __init__(self, space: ParameterSpace) -> None:
        """`space` has each function's series (`expansions`) and each unknown's slice of a position (`columns`)."""
        self.space = space
        self.chosen: dict[str, MaternPrior] = {}
        self.weights = np.zeros(space.size)  # one over each coordinate's prior deviation
        self._rungs: dict[tuple[str, float], int] = {}  # of the best length, by function and smoothness

    def update(self, jacobian: Floats, target: Floats) -> None:
        """Chooses each function's prior in turn, for the weighted fit in which `jacobian @ position` is `target`."""
        norms = np.linalg.norm(jacobian, axis=0)
        flat = _FLAT * norms + _TINY
        weights = self.weights.copy()
        for name in self.space.expansions:
            columns = self.space.columns[name]
            if name not in self.chosen:  # it stays nearly fixed until its turn
                weights[columns] = norms[columns] + 1
            level = columns.start
            weights[level] = 1 / _MOST_AMPLITUDE if self.space.unknowns[name].bounded else flat[level]
        for name in self.space.expansions:
            waves = np.zeros(self.space.size, bool)
            waves[self.space.columns[name]][1:] = True
            deviations = self._choose(name, *_marginalised(jacobian, target, waves, weights + flat))
            least = _UNSEEN * min(1 / (norms[waves].max() + _TINY), deviations.max())
            weights[waves] = 1 / np.maximum(deviations, least)
        self.weights = weights

    def _choose(self, name: str, jacobian: Floats, target: Floats) -> Floats:
        """Records the prior for one function, and returns its deviations of all coefficients but the level.

        `jacobian` and `target` are the linear fit of those coefficients alone. Of the priors whose evidence is nearly
        the best, it takes the one that leaves the function most degrees of freedom.
        """
        expansion = self.space.expansions[name]
        finest_wave = min(span.waves[0][-1] for span in expansion.spans)
        lengths = np.geomspace(_SHORTEST / finest_wave, _LONGEST, _LENGTHS)
        tried: dict[tuple[float, int], _Evidence] = {}

        def cost(smoothness: float, rung: int) -> float:
            """The negative log evidence of this smoothness and length at their best amplitude, kept in `tried`."""
            if (smoothness, rung) not in tried:
                shape = np.sqrt(expansion.variances([lengths[rung]] * len(expansion.spans), smoothness)[1:])
                tried[smoothness, rung] = _Evidence(jacobian, target, shape, self.space.unknowns[name].bounded)
            return float(tried[smoothness, rung].costs.min())

        for smoothness in _SMOOTHNESSES:  # goes down the ladder of lengths to the nearest minimum
            rung = self._rungs.get((name, smoothness), _LENGTHS // 2)
            while True:
                near = [other for other in (rung, rung - 1, rung + 1) if 0 <= other < _LENGTHS]
                better = min(near, key=lambda other: cost(smoothness, other))
                if better == rung:
                    break
                rung = better
            self._rungs[name, smoothness] = rung

        best_smoothness, best_rung = min(tried, key=lambda key: cost(*key))
        least_cost = cost(best_smoothness, best_rung)
        smoothness, rung = max(tried, key=lambda key: tried[key].freest(least_cost + _CAUTION))
        evidence = tried[smoothness, rung]
        amplitude = evidence.freest(least_cost + _CAUTION)[1]
        finest = best_rung == 0 and cost(best_smoothness, 2) > least_cost + _DECISIVE
        self.chosen[name] = MaternPrior(smoothness, float(lengths[rung]), amplitude, finest)
        return amplitude * evidence.shape


def _marginalised(jacobian: Floats, target: Floats, kept: np.ndarray, weights: Floats) -> tuple[Floats, Floats]:
    """The Jacobian and target of the `kept` coordinates, with the others integrated out under priors of `weights`."""
    count = int((~kept).sum())
    others = np.vstack([jacobian[:, ~kept], np.diag(weights[~kept])])
    own = np.vstack([np.column_stack([jacobian[:, kept], target]), np.zeros((count, kept.sum() + 1))])
    left = triangular(np.hstack([others, own]))[count:, count:]
    return left[:, :-1], left[:, -1]


class _Evidence:
    """One shape of prior, scored at each of `amplitudes` for the linear fit of `jacobian` to `target`.

    `costs` are the negative logarithms of the evidence, and `freedoms` the effective degrees of freedom of the fit.
    """

    def __init__(self, jacobian: Floats, target: Floats, shape: Floats, bounded: bool) -> None:
        """`shape` has the coefficients' relative deviations. `bounded` says that the function has a range, which limits
        the amplitude.
        """
        self.shape = shape / np.linalg.norm(shape)
        vectors, singular_values, _ = np.linalg.svd(jacobian * self.shape, full_matrices=False)
        self.amplitudes = _AMPLITUDES / (singular_values.max(initial=0) or 1.0)
        if bounded:
            self.amplitudes = np.minimum(self.amplitudes, _MOST_AMPLITUDE)
        # Along each singular vector, the target is normal, with the noise's variance of one plus the prior's.
        projections = target @ vectors
        variances = 1 + np.square(self.amplitudes[:, None] * singular_values)
        unexplained = np.square(target - vectors @ projections).sum()
        self.costs = ((np.log(variances) + projections**2 / variances).sum(1) + unexplained) / 2
        self.freedoms = (1 - 1 / variances).sum(1)

    def freest(self, most_cost: float) -> tuple[float, float]:
        """The most degrees of freedom within that cost, or -1 if it always costs more, and their amplitude."""
        freedoms = np.where(self.costs <= most_cost, self.freedoms, -1.0)
        index = int(np.argmax(freedoms))
        return float(freedoms[index]), float(self.amplitudes[index])
