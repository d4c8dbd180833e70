"""Calibrates a trained network's error bars on runs that it never saw, by split conformal prediction.

See Lei, G'Sell, Rinaldo, Tibshirani and Wasserman, Journal of the American Statistical Association 113 (2018). The same
runs choose the settings of the regression that refines its answers.

The network estimates a problem's unknowns from a window: a few consecutive frames (time samples) of a simulated run.
Its outputs are shares: values scaled so that each unknown's range is [-1, 1]. The targets are the outputs that the user
asked for. Misses are estimates minus the truth, and `errors` are the network's predictions of their size. A noise level
is a window's estimated noise over the field's standard deviation.

The regression is linear least squares for the unknowns: it minimises the differential equations' residual, with
derivatives estimated from the window's own values, at each site (a grid point in one frame), and takes the network's
answer as a prior. It has two settings. `smoothing` indexes the derivative filters in `SMOOTHINGS`. `trust` is the
weight of one site's residual, as a fraction of an independent observation's; zero turns it off.

The `learner` is the network, and its `design` has the shapes, the scales and each output's weight in the loss. An
`Inference` is its answer for some windows, with their noise `levels`. `NORMAL` has the normal quantile of each level of
confidence in `LEVELS`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from pdsl.fields.base import Floats
from pdsl.results.fit import quantile
from pdsl.solvers.identifiers.answers import LEVELS, NORMAL
from pdsl.solvers.identifiers.dataset import Split, WindowDataset, in_equations
from pdsl.solvers.identifiers.derivatives import SMOOTHINGS
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.equation_residual import EquationResidual
from pdsl.solvers.identifiers.learner import Learner, Stream
from pdsl.solvers.identifiers.out_of_distribution import Inference, OutOfDistributionDetector, infer
from pdsl.solvers.identifiers.regression import Regression

_NOISE_EDGES = (3e-5, 1e-3, 6e-3)  # part windows into clean, slightly, fairly and very noisy: each gets its own bars
_FEWEST_WINDOWS = 16  # in a class, for its quantiles to mean anything
_SERIES_FRAMES = 24  # of a window, at which the equations are evaluated
_GRID_FRAMES = 4  # fewer, since each holds a whole grid
_TRUSTS = (1.0, 0.03, 3e-3)  # the weights of a site that a regression tries; smoothing makes sites share their noise
_CHOOSING_WINDOWS = 5  # of a class, on which each setting of the regression is tried
_MEASURING_WINDOWS = 24  # on which the bars of the best setting are measured
_CHUNK_VALUES = 300_000  # read at once: they stay in the cache
_MOST_WINDOWS = 256  # in a chunk, beyond which a network gains no speed


@dataclass(frozen=True)
class Calibration:
    """What calibration found, for each class of windows by noise level. The levels in `edges` part the classes.

    `factors` is (classes, targets, `LEVELS`), and multiplies the network's error bars at each level of confidence.
    `refined_factors` does so after the regression. `regressions` is (classes, 2): the best smoothing and trust.
    """

    edges: Floats
    factors: Floats
    regressions: Floats
    refined_factors: Floats

    def classes(self, levels: Floats) -> np.ndarray:
        """The class of each window, from its level of noise."""
        return np.searchsorted(self.edges, levels)


def residual_of(design: Design) -> EquationResidual | None:
    """The equations' residual on this design's windows, or None if it cannot be evaluated there."""
    return EquationResidual.of(design, _GRID_FRAMES if design.layout.grid else _SERIES_FRAMES)


def is_tested_by_the_equations(design: Design, residual: EquationResidual | None) -> bool:
    """Whether the equations' residual can be evaluated on a window, and holds every target."""
    return residual is not None and all(in_equations(design.statement, name) for name in design.targets)


def is_regressed(design: Design, residual: EquationResidual | None) -> bool:
    """Whether answers are refined by the regression, and not by far slower simulation."""
    return bool(design.layout.grid) and is_tested_by_the_equations(design, residual)


def chunk_size(design: Design) -> int:
    """How many windows to pass through the network at once."""
    return min(max(_CHUNK_VALUES // math.prod(design.shape), 1), _MOST_WINDOWS)


class _Sample(NamedTuple):
    """Windows, the network's output on them, the true shares as (windows, outputs), and each window's first time."""

    inference: Inference
    frames: Floats
    truths: Floats
    times: Floats


def calibrate(
    learner: Learner, examples: WindowDataset, count: int, seed: int
) -> tuple[Calibration, OutOfDistributionDetector, Mapping[str, float]]:
    """Returns the calibration, a detector of windows unlike the training data, and each target's mean absolute error.

    They come from about `count` unseen windows. The error is a fraction of the target's range, which is 2 shares wide.
    """
    design = learner.design
    residual = residual_of(design)
    generator = np.random.default_rng([seed, Stream.CALIBRATION])
    seen = _sample(learner, residual, examples, "training", count, generator)
    unseen = _sample(learner, residual, examples, "calibration", count, generator)
    misses = unseen.inference.shares - unseen.truths
    edges = _noise_edges(unseen.inference.levels)
    labels = np.searchsorted(edges, unseen.inference.levels)
    classes = [np.flatnonzero(labels == number) for number in range(len(edges) + 1)]
    runs = examples.independent_runs("calibration")
    factors = np.array([_conformal_factors(design, misses[own], unseen.inference.errors[own], runs) for own in classes])

    regressions = np.zeros((len(classes), 2))
    refined_factors = factors.copy()
    if residual and is_regressed(design, residual):
        regression = Regression(residual, learner.means)
        for number, members in enumerate(classes):
            smoothing, trust = _best_setting(regression, learner, unseen, members[:_CHOOSING_WINDOWS])
            regressions[number] = smoothing, trust
            if trust:
                own = members[-_MEASURING_WINDOWS:]
                left = _regression_misses(regression, learner, unseen, own, smoothing, trust)
                refined_factors[number] = _conformal_factors(design, left, unseen.inference.errors[own], runs)

    detector = OutOfDistributionDetector.fitted(design, seen.inference, unseen.inference)
    errors = {name: float(np.abs(design.part(misses, name)).mean() / 2) for name in design.targets}
    return Calibration(edges, factors, regressions, refined_factors), detector, errors


def _sample(
    learner: Learner,
    residual: EquationResidual | None,
    examples: WindowDataset,
    part: Split,
    count: int,
    generator: np.random.Generator,
) -> _Sample:
    """Draws at least `count` windows from one part of the runs, and runs the network on them.

    The dataset's answers are standardised, so they are scaled back to shares. `residual` lets `infer` measure how well
    each window obeys the equations, for the detector.
    """
    design = learner.design
    size = min(chunk_size(design), count)
    batches = [examples.draw(generator, part, size) for _ in range(math.ceil(count / size))]
    answers = np.concatenate([batch.answers for batch in batches])
    return _Sample(
        Inference.joined([infer(learner, residual, batch.frames, batch.times) for batch in batches]),
        np.concatenate([batch.frames for batch in batches]),
        answers * design.spreads + design.centres,
        np.concatenate([batch.times for batch in batches]),
    )


def _best_setting(regression: Regression, learner: Learner, sample: _Sample, windows: np.ndarray) -> tuple[int, float]:
    """The smoothing and the trust that err least on these windows. A trust of zero leaves the network's answer."""
    settings = [(0, 0.0), *product(range(len(SMOOTHINGS)), _TRUSTS)]
    losses = []
    for smoothing, trust in settings:
        misses = _regression_misses(regression, learner, sample, windows, smoothing, trust)
        losses.append(np.sqrt(np.square(misses) @ learner.design.weights).mean())
    return settings[int(np.nanargmin(losses))]


def _regression_misses(
    regression: Regression, learner: Learner, sample: _Sample, windows: np.ndarray, smoothing: int, trust: float
) -> Floats:
    """Estimate minus truth, in shares as (windows, outputs), after a regression with that smoothing and trust.

    `windows` index the sample. Each one's unknowns are refitted to its equations' residual, from the network's answer.
    """
    shares = sample.inference.shares[windows]
    if trust:
        frames = learner.tensor(sample.frames[windows])
        starts = learner.tensor(sample.times[windows])
        shares = regression(frames, starts, shares, sample.inference.errors[windows], smoothing, trust)
    return shares.clip(-1, 1) - sample.truths[windows]


def _noise_edges(levels: Floats) -> Floats:
    """Those edges between classes of noise that leave enough of these windows on either side."""
    kept = [0.0]
    for edge in _NOISE_EDGES:
        if min(np.sum((levels > kept[-1]) & (levels <= edge)), np.sum(levels > edge)) >= _FEWEST_WINDOWS:
            kept.append(edge)
    return np.array(kept[1:])


def _conformal_factors(design: Design, misses: Floats, errors: Floats, runs: int) -> Floats:
    """The factors, as (targets, `LEVELS`), by which normal intervals from the predicted `errors` must be widened.

    This is split conformal prediction: each is a quantile of |miss| / error, over the normal quantile at that level.
    The windows of one run err alike, so the quantiles rest on only so many `runs`. Student's t widens them for that.
    """
    widening = np.array([quantile(level, min(runs, len(misses))) for level in LEVELS]) / NORMAL
    rows = []
    for name in design.targets:
        ratios = np.abs(design.part(misses / errors, name)).ravel()
        # The finite-sample correction, (n + 1) / n.
        levels = np.minimum(LEVELS * (1 + 1 / len(ratios)), 1)
        rows.append(widening * np.quantile(ratios, levels) / NORMAL)
    return np.array(rows)
