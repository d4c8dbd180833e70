"""How smooth an unknown function is: the Gaussian prior under which the readings are most probable."""

from dataclasses import dataclass
from math import inf

import numpy as np

from pdsl.fields.base import Floats
from pdsl.solvers.inverse.forward_model import triangular
from pdsl.solvers.inverse.parameter_space import ParameterSpace

_SMOOTHNESSES = (1.5, 4.0, inf)  # Matérn's
_LENGTHS = 10
_LONGEST = 2.5  # of the span
_MOST_AMPLITUDE = 2.0  # of the series of a function with a range, which 2 takes nearly to a bound
_UNSEEN = 1e-4  # a coefficient whose prior lets it move the residuals less than this is as good as fixed
_CAUTION = 1.5  # in the logarithm of the evidence. Of priors that fit about as well, the widest gives the honest band.


@dataclass(frozen=True)
class MaternPrior:
    smoothness: float
    length: float  # as a share of the span
    amplitude: float
    finest: bool  # whether the data ask for more detail than the basis has


class EmpiricalBayes:
    """Remembers the best lengths, and looks only near them the next time."""

    def __init__(self, space: ParameterSpace) -> None:
        self.space, self.priors = space, dict[str, MaternPrior]()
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
        tried: dict[tuple[float, int], _Evidence] = {}

        def score(smoothness: float, rank: int) -> float:
            if (smoothness, rank) not in tried:
                shape = np.sqrt(expansion.variances([lengths[rank]] * len(expansion.spans), smoothness)[1:])
                tried[smoothness, rank] = _Evidence(root, target, shape, self.space.unknowns[name].bounded)
            return float(tried[smoothness, rank].costs.min())

        for smoothness in _SMOOTHNESSES:
            rank = self._ranks.get((name, smoothness), _LENGTHS // 2)
            while True:
                near = [other for other in (rank, rank - 1, rank + 1) if 0 <= other < _LENGTHS]
                if (better := min(near, key=lambda other: score(smoothness, other))) == rank:
                    break
                rank = better
            self._ranks[name, smoothness] = rank
        best = min(tried, key=lambda key: score(*key))
        most_cost = score(*best) + _CAUTION
        smoothness, rank = max(tried, key=lambda key: tried[key].freest(most_cost))
        amplitude, shape = tried[smoothness, rank].freest(most_cost)[1], tried[smoothness, rank].shape
        finest = best[1] == 0 and score(best[0], 2) > score(*best) + 5
        self.priors[name] = MaternPrior(smoothness, float(lengths[rank]), amplitude, finest)
        return amplitude * shape


class _Evidence:
    """One shape of prior, at every amplitude: its cost, the negative logarithm of the evidence, and its freedom."""

    def __init__(self, root: Floats, target: Floats, shape: Floats, bounded: bool) -> None:
        self.shape = shape / np.linalg.norm(shape)
        vectors, gains, _ = np.linalg.svd(root * self.shape, full_matrices=False)
        parts = target @ vectors
        self.amplitudes = 10.0 ** np.arange(-2, 14, 0.05) / (gains.max(initial=0) or 1.0)
        self.amplitudes = np.minimum(self.amplitudes, _MOST_AMPLITUDE) if bounded else self.amplitudes
        spreads = 1 + np.square(self.amplitudes[:, None] * gains)
        self.costs = ((np.log(spreads) + parts**2 / spreads).sum(1) + np.square(target - vectors @ parts).sum()) / 2
        self.freedoms = (1 - 1 / spreads).sum(1)

    def freest(self, most_cost: float) -> tuple[float, float]:
        """The greatest freedom within that cost, and its amplitude."""
        index = int(np.argmax(freedoms := np.where(self.costs <= most_cost, self.freedoms, -1.0)))
        return float(freedoms[index]), float(self.amplitudes[index])
