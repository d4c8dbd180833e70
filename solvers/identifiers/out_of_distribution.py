"""Out-of-distribution detection: whether a window is like those that the network was trained on.

Four of its five scores are physical. The fifth is the Mahalanobis distance of the network's features, as in Lee, Lee,
Lee and Shin, Advances in Neural Information Processing Systems 31 (2018).

The network estimates unknowns from a window: a few consecutive frames (time samples) of the fields. A site is a grid
point in one frame. Shares are its outputs, scaled so that each unknown's range is [-1, 1], and the targets are those
that the user asked for. A noise level is the estimated noise over the field's standard deviation.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pdsl.fields.base import Floats
from pdsl.numerics.arrays import on_host
from pdsl.solvers.batches.draws import from_band
from pdsl.solvers.identifiers.derivatives import blurred
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.equation_residual import EquationResidual
from pdsl.solvers.identifiers.learner import Learner

REASONS = (
    "it is noisier than the training data",
    "its values, or how fast they change, lie outside those of the training data",
    "it points to values outside the ranges",
    "it does not obey the equations at this step",
    "its pattern is unlike the training data",
)

_TEXTS = np.array([*REASONS, ""], object)
_SMOOTHING = 1  # the middle one, which serves clean and noisy windows
_POOLING = 1.5  # sites over which noise cancels in the residual, while a wrong term does not
_LAGS = 10  # in a window: how fast a field changes is measured over one of them
_STILL = 1e-8  # a mean square change that counts as none, in units of the field's variance
_LIMIT_QUANTILE = 0.999  # of each score over unseen runs
_MARGIN = 1.3  # over that quantile, since it comes from few windows
_LEAST_LIMITS = np.array([1.5, 0.1, 0.1, 1.0, 1.0])  # by reason, for a score that unseen runs leave near zero
_QUIET_SHARE = 0.25  # of the training windows, whose residual is the error of the derivatives alone
_NOISY_SHARE = 0.3  # whose residual shows how it grows with the noise
_QUIET_QUANTILE = 0.95  # these two make an upper envelope of the residual that ignores a few outliers
_NOISY_QUANTILE = 0.9
_LEAST_NOISE = 1e-4  # the noise that any identifier bears, as a share of the deviation
_LEAST_WIDTH = 0.3  # of a summary's range, so that one which hardly varies in training raises no alarm
_RIDGE = 1e-3  # of the features' mean variance, added to each; more is added where windows are few
_TINY = 1e-12  # keeps a scale from being zero


@dataclass(frozen=True)
class Inference:
    """The network's answer for a batch of windows, and the statistics by which each window is judged."""

    shares: Floats  # the outputs, as places in their ranges from -1 to 1
    errors: Floats  # of those, before calibration
    levels: Floats  # of noise
    summaries: Floats  # each field's least and greatest value, and how fast it changes
    features: Floats  # the network's last hidden values
    residual_norms: Floats  # of the equations at the answer; zero where they cannot be evaluated

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts))))


def unknown_values(design: Design, names: list[str], shares: Floats) -> dict[str, Floats]:
    """The named unknowns in their own units, from a batch of output vectors."""
    unknowns = design.statement.unknowns
    shares = shares.clip(-1, 1)
    return {name: from_band(unknowns[name], design.part(shares, name)) for name in names}


def infer(learner: Learner, residual: EquationResidual | None, frames: Floats, starts: Floats | None) -> Inference:
    """Runs the network on a batch of windows, and gathers their statistics.

    Only the network runs in torch, whose every call costs more than the statistics of one window do.
    """
    design = learner.design
    tensor = learner.tensor(frames)
    prediction = learner.estimate(tensor)
    shares = on_host(prediction.values) * design.spreads + design.centres
    levels = prediction.levels
    if levels is None:
        levels = learner.noise_levels(learner.standardised(tensor))
    return Inference(
        shares=shares,
        errors=on_host(prediction.errors) * design.spreads,
        levels=on_host(levels).mean(1),
        summaries=_summaries(design, frames),
        features=on_host(prediction.features).astype(float),
        residual_norms=_residual_norms(residual, frames, shares, starts),
    )


def _residual_norms(residual: EquationResidual | None, frames: Floats, shares: Floats, starts: Floats | None) -> Floats:
    """The RMS of the equations' residual in each window, with the unknowns at the network's answer."""
    if residual is None or (starts is None and residual.needs_time):
        return np.zeros(len(frames))
    with np.errstate(all="ignore"):
        unknowns = unknown_values(residual.design, residual.unknowns, shares)
        values = residual.residuals(frames, _SMOOTHING, unknowns, starts)
    values = blurred(values, range(2, values.ndim), _POOLING).reshape(len(frames), -1)
    return np.sqrt(np.vecdot(values, values) / values.shape[1])


def _summaries(design: Design, frames: Floats) -> Floats:
    """Each standardised field's least and greatest value, and the logarithm of its mean square change."""
    # With the fields first, the reductions run along memory.
    fields = np.ascontiguousarray(frames.reshape(len(frames), -1, len(design.means)).mT)
    fields = (fields - design.means[:, None]) / design.deviations[:, None]
    frame_size = fields.shape[2] // design.window
    lag = max(design.window // _LAGS, 1) * frame_size
    changes = fields[..., lag:] - fields[..., :-lag]
    rates = np.log10(np.vecdot(changes, changes) / max(changes.shape[2], 1) + _STILL)
    return np.concatenate([fields.min(2), fields.max(2), rates], 1)


class OutOfDistributionDetector:
    """Five scores, one for each of the `REASONS`, each with a limit that unseen runs stay below."""

    def __init__(self, design: Design, arrays: Mapping[str, Floats]) -> None:
        """`design` has the network's shapes and scales. `arrays` are what `fitted` measured, with each score's limit as
        "limits".
        """
        self.design = design
        self.arrays = arrays

    @classmethod
    def fitted(cls, design: Design, seen: Inference, unseen: Inference) -> Self:
        """A detector whose usual values come from training windows (`seen`), and whose limits come from `unseen` ones.

        It keeps the bounding box of the summaries, the features' centre and whitening, and as "levels" the greatest
        noise with the intercept and slope of the residual against noise.
        """
        variances, vectors = np.linalg.eigh(np.cov(seen.features.T))
        # A sample covariance underrates its small eigenvalues, the more so the more features there are per window. So
        # the ridge grows with that ratio; a tenth of it is a heuristic amount.
        ridge = variances.mean() * (_RIDGE + len(variances) / len(seen.features) / 10) + _TINY
        # The residual of a familiar window lies below a straight line in its level of noise.
        quiet = seen.levels <= np.quantile(seen.levels, _QUIET_SHARE)
        noisy = seen.levels >= np.quantile(seen.levels, 1 - _NOISY_SHARE)
        intercept = np.quantile(seen.residual_norms[quiet], _QUIET_QUANTILE) + _TINY
        slope = np.quantile((seen.residual_norms[noisy] - intercept).clip(0) / seen.levels[noisy], _NOISY_QUANTILE)
        arrays = {
            "box": np.array([seen.summaries.min(0), seen.summaries.max(0)]),
            "centre": seen.features.mean(0),
            "whitening": vectors / np.sqrt((variances.clip(0) + ridge) * len(variances)),
            "levels": np.array([max(seen.levels.max(), _LEAST_NOISE), intercept, slope]),
        }
        limits = _MARGIN * np.quantile(cls(design, arrays)._scores(unseen), _LIMIT_QUANTILE, axis=0)
        return cls(design, arrays | {"limits": np.maximum(limits, _LEAST_LIMITS)})

    def _scores(self, inference: Inference) -> Floats:
        """The scores as (windows, reasons), in the order of `REASONS`. A larger one is less like the training data."""
        low, high = self.arrays["box"]
        noisiest, intercept, slope = self.arrays["levels"].tolist()
        outside = np.maximum(low - inference.summaries, inference.summaries - high) / np.maximum(
            high - low, _LEAST_WIDTH
        )
        beyond = np.maximum(np.abs(inference.shares) - 1, 0) @ self._target_means
        whitened = (inference.features - self.arrays["centre"]) @ self.arrays["whitening"]
        residual_norms = inference.residual_norms / (slope * inference.levels + intercept)
        distances = np.sqrt(np.vecdot(whitened, whitened))
        return np.array([inference.levels / noisiest, outside.max(1), beyond.max(1), residual_norms, distances]).T

    @cached_property
    def _target_means(self) -> Floats:
        """The matrix, as (outputs, targets), that averages each target's entries of an output vector."""
        means = np.zeros((len(self.design.weights), len(self.design.targets)))
        for column, name in zip(means.T, self.design.targets):
            column[self.design.columns[name]] = 1
        return means / means.sum(0)

    def doubts(self, inference: Inference) -> np.ndarray:
        """The first reason that applies to each window, or no text."""
        passed = self._scores(inference) <= self.arrays["limits"]
        return _TEXTS[np.where(passed.all(1), len(REASONS), passed.argmin(1))]
