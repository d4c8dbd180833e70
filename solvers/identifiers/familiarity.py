"""Whether a window is like those that the network was trained on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pdsl.fields.base import Floats
from pdsl.solvers.identifiers.balance import Balance
from pdsl.solvers.identifiers.derivatives import blurred
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.draws import from_band
from pdsl.solvers.identifiers.learner import Learner
from pdsl.solvers.identifiers.noise import noise_level

REASONS = (
    "it is noisier than the training data",
    "its values, or how fast they change, lie outside those of the training data",
    "it points to values outside the ranges",
    "it does not obey the equations at this step",
    "its pattern is unlike the training data",
)

_SMOOTHING = 1
_POOLING = 1.5  # sites over which noise cancels in the residual, while a wrong term does not
_MARGIN = 1.3  # over the strangest of a thousand familiar windows
_LEAST_LIMITS = np.array([1.5, 0.1, 0.1, 1.0, 1.0])


@dataclass(frozen=True)
class Reading:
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


def unknown_values(design: Design, names: list[str], shares: Floats, like: Tensor) -> dict[str, Tensor]:
    unknowns = design.statement.unknowns
    return {name: like.new_tensor(from_band(unknowns[name], design.part(shares, name).clip(-1, 1))) for name in names}


def read(learner: Learner, balance: Balance | None, frames: Tensor, starts: Tensor | None) -> Reading:
    design, guess, standardised = learner.design, learner.estimate(frames), learner.standardised(frames)
    shares = guess.values.cpu().numpy() * design.spreads + design.centres
    imbalances = np.zeros(len(frames))
    if balance and (starts is not None or not balance.needs_time):
        values = unknown_values(design, balance.unknowns, shares, frames)
        residuals = balance(balance.measured(frames, _SMOOTHING), _SMOOTHING, values, starts).residuals
        residuals = blurred(residuals, range(2, residuals.ndim), _POOLING)
        imbalances = residuals.flatten(1).square().mean(1).sqrt().cpu().numpy()
    lag = max(design.window // 10, 1)
    changes = (standardised[:, lag:] - standardised[:, :-lag]).flatten(1, -2).square().mean(1)
    extremes = torch.cat([*standardised.flatten(1, -2).aminmax(dim=1), (changes + 1e-8).log10()], 1)
    signs = (noise_level(standardised, design.smooth_axes).mean(1), extremes, guess.features.double())
    levels, summaries, features = (sign.cpu().numpy() for sign in signs)
    return Reading(shares, guess.errors.cpu().numpy() * design.spreads, levels, summaries, features, imbalances)


class Familiarity:
    """Five scores, one for each of the `REASONS`, each with a limit that unseen runs stay below."""

    def __init__(self, design: Design, arrays: Mapping[str, Floats]) -> None:
        self.design, self.arrays = design, arrays

    @classmethod
    def fitted(cls, design: Design, seen: Reading, unseen: Reading) -> Self:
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

    def _scores(self, reading: Reading) -> Floats:
        design, (low, high) = self.design, self.arrays["box"]
        noisiest, least_imbalance, slope = self.arrays["levels"]
        outside = np.maximum(low - reading.summaries, reading.summaries - high) / np.maximum(high - low, 0.3)
        beyond = [(np.abs(reading.shares[:, design.columns[name]]) - 1).clip(0).mean(1) for name in design.targets]
        distances = np.linalg.norm((reading.features - self.arrays["centre"]) @ self.arrays["whitening"], axis=1)
        imbalances = reading.imbalances / (slope * reading.levels + least_imbalance)
        return np.stack([reading.levels / noisiest, outside.max(1), np.max(beyond, 0), imbalances, distances], 1)

    def doubts(self, reading: Reading) -> np.ndarray:
        """The first reason that applies to each window, or no text."""
        failed = ~(self._scores(reading) <= self.arrays["limits"])
        return np.array([*REASONS, ""], object)[np.where(failed.any(1), failed.argmax(1), len(REASONS))]
