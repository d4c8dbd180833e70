"""What runs that the network never saw say of its error bars, and of how best to refine its answers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product

import numpy as np

from pdsl.fields.base import Floats
from pdsl.solvers.identifiers.answers import LEVELS, NORMAL
from pdsl.solvers.identifiers.dataset import Split, WindowDataset, in_equations
from pdsl.solvers.identifiers.derivatives import SMOOTHINGS
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.equation_residual import EquationResidual
from pdsl.solvers.identifiers.learner import Learner
from pdsl.solvers.identifiers.out_of_distribution import Inference, OutOfDistributionDetector, read
from pdsl.solvers.identifiers.regression import Regression

_EDGES = (3e-5, 1e-3, 6e-3)  # between classes of windows by their noise level
_FEWEST = 16  # windows in a class
_MOMENTS = 24  # of a series at which the equations are checked; of frames, a sixth as many
_TRUSTS = (1.0, 0.03, 3e-3)
_TRIALS = (5, 24)  # windows of a class on which a regression is chosen, and on which its bars are measured
_CHUNK_VALUES = 300_000


@dataclass(frozen=True)
class Calibration:
    """By class of noise: each target's factors on its error bars, and the regression's smoothing, trust and factors."""

    edges: Floats
    factors: Floats
    regressions: Floats
    refined_factors: Floats

    def classes(self, levels: Floats) -> np.ndarray:
        return np.searchsorted(self.edges, levels)


def residual_of(design: Design) -> EquationResidual | None:
    return EquationResidual.of(design, _MOMENTS // 6 if design.layout.grid else _MOMENTS)


def is_regressed(design: Design, balance: EquationResidual | None) -> bool:
    """Whether `refine` regresses on the frames, which is far quicker than to simulate them."""
    return bool(balance and design.layout.grid) and all(in_equations(design.statement, t) for t in design.targets)


def chunk_size(design: Design) -> int:
    return min(max(_CHUNK_VALUES // math.prod(design.shape), 1), 256)


def calibrate(
    learner: Learner, examples: WindowDataset, count: int, seed: int
) -> tuple[Calibration, OutOfDistributionDetector, Mapping[str, float]]:
    """Also gives each target's mean absolute error, as a share of its range."""
    design, balance, generator = learner.design, residual_of(learner.design), np.random.default_rng([seed, 4])

    def sample(part: Split) -> tuple[Inference, Floats, Floats, Floats]:
        size = min(chunk_size(design), count)
        batches = [examples.draw(generator, part, size) for _ in range(-(-count // size))]
        readings = [read(learner, balance, b.frames, b.times) for b in batches]
        frames, answers, times = map(np.concatenate, zip(*((b.frames, b.answers, b.times) for b in batches)))
        return Inference.joined(readings), frames, answers * design.spreads + design.centres, times

    seen, (unseen, frames, truths, times) = sample("training")[0], sample("calibration")
    edges = _edges(unseen.levels)
    classes = [np.flatnonzero(np.searchsorted(edges, unseen.levels) == number) for number in range(len(edges) + 1)]
    factors = np.array([_factors(design, unseen.shares[c] - truths[c], unseen.errors[c]) for c in classes])
    regressions, refined_factors = np.zeros((len(classes), 2)), factors.copy()
    if balance and is_regressed(design, balance):
        regression = Regression(balance, learner.means)

        def misses(some: np.ndarray, smoothing: int, trust: float) -> Floats:
            given = learner.tensor(frames[some]), learner.tensor(times[some]), unseen.shares[some], unseen.errors[some]
            return (regression(*given, smoothing, trust) if trust else unseen.shares[some]).clip(-1, 1) - truths[some]

        for number, members in enumerate(classes):
            trying, measuring = members[: _TRIALS[0]], members[-_TRIALS[1] :]
            choices = [(0, 0.0), *product(range(len(SMOOTHINGS)), _TRUSTS)]
            losses = [np.sqrt(np.square(misses(trying, *choice)) @ design.weights).mean() for choice in choices]
            regressions[number] = best = choices[int(np.nanargmin(losses))]
            if best[1]:
                refined_factors[number] = _factors(design, misses(measuring, *best), unseen.errors[measuring])
    errors = {name: float(np.abs(design.part(unseen.shares - truths, name)).mean() / 2) for name in design.targets}
    return (
        Calibration(edges, factors, regressions, refined_factors),
        OutOfDistributionDetector.fitted(design, seen, unseen),
        errors,
    )


def _edges(levels: Floats) -> Floats:
    kept = [0.0]
    for edge in _EDGES:
        if min(np.sum((levels > kept[-1]) & (levels <= edge)), np.sum(levels > edge)) >= _FEWEST:
            kept.append(edge)
    return np.array(kept[1:])


def _factors(design: Design, misses: Floats, errors: Floats) -> Floats:
    """Split conformal prediction: the quantiles of the true errors, in units of the predicted ones."""
    rows = []
    for name in design.targets:
        ratios = np.abs(design.part(misses / errors, name)).ravel()
        levels = np.minimum(LEVELS * (1 + 1 / len(ratios)), 1)
        rows.append(np.quantile(ratios, levels) / NORMAL)
    return np.array(rows)
