"""How smooth an unknown function is: the Gaussian prior under which the readings are most probable."""

from dataclasses import dataclass
from math import inf

import numpy as np

from pdsl.fields.base import Floats
from pdsl.solvers.inverse.model import triangular
from pdsl.solvers.inverse.space import Space

_SMOOTHNESSES = (1.5, inf)  # Matérn: with kinks, and without
_LENGTHS = 10
_LONGEST = 2.5  # of the span
_MOST_AMPLITUDE = 2.0  # of the series of a function with a range, which 2 takes nearly to a bound
_UNSEEN = 1e-4  # a coefficient whose prior lets it move the residuals less than this is as good as fixed
_CAUTION = 1.0  # in the logarithm of the evidence. Of priors that fit about as well, the widest gives the honest band.


@dataclass(frozen=True)
class Prior:
    smoothness: float
    length: float  # as a share of the span
    amplitude: float
    finest: bool  # whether the data ask for more detail than the basis has


class Smoothing:
    """Remembers the best lengths, and looks only near them the next time."""

    def __init__(self, space: Space) -> None:
        self.space, self.priors = space, dict[str, Prior]()
        self.stiffness = np.zeros(space.size)  # one over each coordinate's prior deviation
        self._ranks: dict[tuple[str, float], int] = {}

    def update(self, root: Floats, target: Floats) -> None:
        """For the linearised fit, in which `root @ place` should be `target`."""
        norms, stiffness = np.linalg.norm(root, axis=0), self.stiffness.copy()
        for name in self.space.expansions:
            columns = self.space.columns[name]
            if name not in self.priors:
                stiffness[columns] = norms[columns] + 1
            stiffness[columns.start] = 0.5 if self.space.unknowns[name].bounded else 1e-9 * norms[columns.start] + 1e-30
        for name in self.space.expansions:
            own = np.zeros(self.space.size, bool)
            own[self.space.columns[name]][1:] = True  # the level is free
            others = np.vstack([root[:, ~own], np.diag(stiffness[~own] + 1e-9 * norms[~own] + 1e-30)])
            mine = np.vstack([np.column_stack([root[:, own], target]), np.zeros((others.shape[1], own.sum() + 1))])
            left = triangular(np.hstack([others, mine]))[others.shape[1] :, others.shape[1] :]
            deviations = self._choose(name, left[:, :-1], left[:, -1])
            stiffness[own] = 1 / np.maximum(deviations, _UNSEEN * min(1 / (norms[own].max() + 1e-30), deviations.max()))
        self.stiffness = stiffness

    def _choose(self, name: str, root: Floats, target: Floats) -> Floats:
        expansion = self.space.expansions[name]
        shortest = 1.5 / min(span.waves[0][-1] for span in expansion.spans)
        lengths = np.geomspace(shortest, _LONGEST, _LENGTHS)
        tried: dict[tuple[float, int], tuple[float, float, Floats]] = {}

        def score(smoothness: float, rank: int) -> float:
            if (smoothness, rank) not in tried:
                shape = np.sqrt(expansion.variances([lengths[rank]] * len(expansion.spans), smoothness)[1:])
                shape /= np.linalg.norm(shape)
                tried[smoothness, rank] = *_amplitude(root * shape, target, self.space.unknowns[name].bounded), shape
            return tried[smoothness, rank][0]

        for smoothness in _SMOOTHNESSES:
            rank = self._ranks.get((name, smoothness), _LENGTHS // 2)
            while True:
                near = [other for other in (rank, rank - 1, rank + 1) if 0 <= other < _LENGTHS]
                if (better := min(near, key=lambda other: score(smoothness, other))) == rank:
                    break
                rank = better
            self._ranks[name, smoothness] = rank
        smoothness, rank = min(tried, key=lambda key: tried[key][0])
        _, amplitude, shape = tried[smoothness, rank]
        finest = rank == 0 and score(smoothness, 2) > score(smoothness, 0) + 5
        self.priors[name] = Prior(smoothness, float(lengths[rank]), amplitude, finest)
        return amplitude * shape


def _amplitude(matrix: Floats, target: Floats, bounded: bool) -> tuple[float, float]:
    """The least negative logarithm of the evidence, and a cautious amplitude near the one that gives it."""
    vectors, gains, _ = np.linalg.svd(matrix, full_matrices=False)
    if not gains.size or not gains[0] > 0:
        return 0.0, 1.0
    parts = target @ vectors
    amplitudes = 10.0 ** np.arange(-2, 14, 0.05) / gains[0]
    amplitudes = np.minimum(amplitudes, _MOST_AMPLITUDE) if bounded else amplitudes
    spreads = 1 + np.square(amplitudes[:, None] * gains)
    costs = ((np.log(spreads) + parts**2 / spreads).sum(axis=1) + np.square(target - vectors @ parts).sum()) / 2
    return float(costs.min()), float(amplitudes[costs <= costs.min() + _CAUTION].max())
