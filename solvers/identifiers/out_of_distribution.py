"""Whether a window is like those that the network was trained on."""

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
from pdsl.solvers.identifiers.noise import noise_level

REASONS = (
    "it is noisier than the training data",
    "its values, or how fast they change, lie outside those of the training data",
    "it points to values outside the ranges",
    "it does not obey the equations at this step",
    "its pattern is unlike the training data",
)

_TEXTS = np.array([*REASONS, ""], object)
_SMOOTHING = 1
_POOLING = 1.5  # sites over which noise cancels in the residual, while a wrong term does not
_MARGIN = 1.3  # over the strangest of a thousand familiar windows
_LEAST_LIMITS = np.array([1.5, 0.1, 0.1, 1.0, 1.0])


@dataclass(frozen=True)
class Inference:
    """The network's answer for a batch, as places in the ranges, and the signs by which it is judged."""

    shares: Floats
    errors: Floats
    levels: Floats  # of noise
    summaries: Floats
    features: Floats
    imbalances: Floats  # zero where it cannot be told

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts))))


def unknown_values(design: Design, names: list[str], shares: Floats) -> dict[str, Floats]:
    unknowns, shares = design.statement.unknowns, shares.clip(-1, 1)
    return {name: from_band(unknowns[name], design.part(shares, name)) for name in names}


def read(learner: Learner, balance: EquationResidual | None, frames: Floats, starts: Floats | None) -> Inference:
    """Only the network runs in torch, whose every call costs more than these checks' arithmetic on one window."""
    design, guess, count = learner.design, learner.estimate(tensor := learner.tensor(frames)), len(frames)
    shares = on_host(guess.values) * design.spreads + design.centres
    imbalances = np.zeros(count)
    if balance and (starts is not None or not balance.needs_time):
        with np.errstate(all="ignore"):
            residuals = balance.residuals(frames, _SMOOTHING, unknown_values(design, balance.unknowns, shares), starts)
        residuals = blurred(residuals, range(2, residuals.ndim), _POOLING).reshape(count, -1)
        imbalances = np.sqrt(np.vecdot(residuals, residuals) / residuals.shape[1])
    # With the fields first, the reductions run along memory.
    fields = np.ascontiguousarray(frames.reshape(count, -1, len(design.means)).mT)
    fields = (fields - design.means[:, None]) / design.deviations[:, None]
    lag = max(design.window // 10, 1) * (fields.shape[2] // design.window)
    changes = fields[..., lag:] - fields[..., :-lag]
    changes = np.log10(np.vecdot(changes, changes) / changes.shape[2] + 1e-8)
    summaries = np.concatenate([fields.min(2), fields.max(2), changes], 1)
    noise = noise_level(learner.standardised(tensor), design.smooth_axes) if guess.levels is None else guess.levels
    errors, features = on_host(guess.errors) * design.spreads, on_host(guess.features).astype(float)
    return Inference(shares, errors, on_host(noise).mean(1), summaries, features, imbalances)


class OutOfDistributionDetector:
    """Five scores, one for each of the `REASONS`, each with a limit that unseen runs stay below."""

    def __init__(self, design: Design, arrays: Mapping[str, Floats]) -> None:
        self.design, self.arrays = design, arrays

    @classmethod
    def fitted(cls, design: Design, seen: Inference, unseen: Inference) -> Self:
        variances, vectors = np.linalg.eigh(np.cov(seen.features.T))
        ridge = variances.mean() * (1e-3 + len(variances) / len(seen.features) / 10) + 1e-12
        quiet, noisy = seen.levels <= np.quantile(seen.levels, 0.25), seen.levels >= np.quantile(seen.levels, 0.7)
        least = np.quantile(seen.imbalances[quiet], 0.95) + 1e-12
        slope = np.quantile((seen.imbalances[noisy] - least).clip(0) / seen.levels[noisy], 0.9)
        arrays = {
            "box": np.array([seen.summaries.min(0), seen.summaries.max(0)]),
            "centre": seen.features.mean(0),
            "whitening": vectors / np.sqrt((variances.clip(0) + ridge) * len(variances)),
            "levels": np.array([max(seen.levels.max(), 1e-4), least, slope]),
        }
        limits = _MARGIN * np.quantile(cls(design, arrays)._scores(unseen), 0.999, axis=0)
        return cls(design, arrays | {"limits": np.maximum(limits, _LEAST_LIMITS)})

    def _scores(self, reading: Inference) -> Floats:
        (low, high), (noisiest, least_imbalance, slope) = self.arrays["box"], self.arrays["levels"].tolist()
        outside = np.maximum(low - reading.summaries, reading.summaries - high) / np.maximum(high - low, 0.3)
        beyond = np.maximum(np.abs(reading.shares) - 1, 0) @ self._target_means
        whitened = (reading.features - self.arrays["centre"]) @ self.arrays["whitening"]
        imbalances = reading.imbalances / (slope * reading.levels + least_imbalance)
        distances = np.sqrt(np.vecdot(whitened, whitened))
        return np.array([reading.levels / noisiest, outside.max(1), beyond.max(1), imbalances, distances]).T

    @cached_property
    def _target_means(self) -> Floats:
        """Takes a vector of outputs to each target's mean."""
        means = np.zeros((len(self.design.weights), len(self.design.targets)))
        for column, name in zip(means.T, self.design.targets):
            column[self.design.columns[name]] = 1
        return means / means.sum(0)

    def doubts(self, reading: Inference) -> np.ndarray:
        """The first reason that applies to each window, or no text."""
        passed = self._scores(reading) <= self.arrays["limits"]
        return _TEXTS[np.where(passed.all(1), len(REASONS), passed.argmin(1))]
