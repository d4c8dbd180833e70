"""What the training loop and an identifier need of a network.

The network estimates a problem's unknowns from a window: consecutive frames (time samples) of the fields. `design`
holds the shapes, the fields' means and standard deviations, and each output's weight in the loss. `answers` are the
true outputs, standardised. A noise level is the noise's standard deviation over the field's.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pdsl.solvers.identifiers.dataset import Split, WindowDataset
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.noise import noise_level

Minibatch = tuple[Tensor, ...]  # each has an axis of examples first, which processes divide among them

_ERROR_BAR_WEIGHT = 0.02  # in the loss: small, so that the error bars do not pull the features from the estimates
_LEAST_NOISE = 1e-4  # a network is not told smaller levels apart
_MIDDLE_NOISE = -2.5  # the logarithm of a middling level
_LOG_ERROR_GAIN = 1.5  # lets outputs of order one span the usual errors
_FIRST_LOG_ERROR = -1  # that of an untrained network
_LOG_ERROR_RANGE = (-12, 2)  # from the rounding of single precision to beyond any range


class Stream(IntEnum):
    """Joined to the seed, each gives one use of random numbers a stream of its own."""

    RUNS = 1  # not that of `simulate`, whose runs are then unseen ones
    MINIBATCHES = 2
    WEIGHTS = 3
    CALIBRATION = 4
    SCALES = 5


class NetworkOutput(NamedTuple):
    """Standardised outputs, their likely errors up to a factor, and the features that gave them."""

    values: Tensor
    errors: Tensor
    features: Tensor
    levels: Tensor | None = None  # of the noise in each field, where the network has measured them


@dataclass(frozen=True)
class Recipe:
    """A named network's layer widths, windows in a minibatch, and learning rate.

    `optimiser` is "muon", whose rate falls to zero, or "adam", whose rate halves `halvings` times.
    """

    name: str
    widths: tuple[int, ...]
    batch: int
    rate: float
    optimiser: str = "adam"
    halvings: int = 0


class Learner(nn.Module, ABC):
    """A network, with the minibatches and the loss that train it.

    Calling it on a minibatch gives the loss. Frames come in double precision and in the user's units.
    """

    means: Tensor
    deviations: Tensor
    weights: Tensor
    is_inside: Tensor | None  # one at the places in the domain, unless all are

    def __init__(self, design: Design, recipe: Recipe) -> None:
        """Keeps the design's scales and weights as unsaved buffers, which follow the network to its device."""
        super().__init__()
        self.design = design
        self.recipe = recipe
        for name in ("means", "deviations", "weights"):
            self.register_buffer(name, torch.tensor(getattr(design, name)), persistent=False)
        self.register_buffer("is_inside", torch.tensor(design.is_inside * 1.0) if design.outside else None, False)

    @property
    @abstractmethod
    def step_seconds(self) -> float:
        """What a step should take on a slow core, from sizes alone. It turns a budget into a count of steps."""

    @abstractmethod
    def estimate(self, frames: Tensor) -> NetworkOutput:
        """The outputs for a batch of windows, as (batch, window, *places, fields)."""

    def minibatch(
        self, examples: WindowDataset, generator: np.random.Generator, part: Split, processes: int = 1
    ) -> Minibatch:
        """Draws the arguments of one call of the loss, in a number that so many processes can share evenly.

        By default they are noisy windows from one part of the runs, and their answers.
        """
        drawn = examples.draw(generator, part, in_multiples(self.recipe.batch, processes))
        return self.tensor(drawn.frames), self.tensor(drawn.answers)

    def validation_errors(self, *minibatch: Tensor) -> Tensor:
        """A positive error for each of its networks, by which states of training are compared."""
        return self.absolute_error(self.estimate(minibatch[0]), minibatch[1])[None]

    def forward(self, *minibatch: Tensor) -> Tensor:
        """The training loss: by default the negative log-likelihood, which trains estimates and error bars."""
        return self.likelihood_loss(self.estimate(minibatch[0]), minibatch[1])

    def prepare(self, examples: WindowDataset, generator: np.random.Generator, steps: int) -> None:
        """Sets the buffers that scale its inputs, with an effort that suits so many steps of training."""

    def tensor(self, values: Any) -> Tensor:
        """A copy in double precision, on the network's device."""
        return torch.from_numpy(np.array(values, float, order="C")).to(self.means.device, non_blocking=True)

    def standardised(self, frames: Tensor) -> Tensor:
        return (frames - self.means) / self.deviations

    def noise_levels(self, standardised: Tensor) -> Tensor:
        """The estimated noise level of each window's fields, as (batch, fields)."""
        return noise_level(standardised, self.design.smooth_axes, self.is_inside)

    def absolute_error(self, prediction: NetworkOutput, answers: Tensor) -> Tensor:
        """The mean absolute error of standardised outputs, with the weight of each."""
        return ((prediction.values - answers).abs() @ self.weights).mean()

    def likelihood_loss(self, prediction: NetworkOutput, answers: Tensor) -> Tensor:
        """The negative log-likelihood of Laplace errors, in two terms.

        The first trains the estimates, weighted by only the root of the error bars, so that hard windows still count
        (Seitzer, Tavakoli, Antic and Martius, ICLR 2022). The second trains the error bars alone.
        """
        misses = (prediction.values - answers).abs()
        errors = prediction.errors
        losses = misses * errors.detach().rsqrt() + _ERROR_BAR_WEIGHT * (misses.detach() / errors + errors.log())
        return (losses @ self.weights).mean()


def in_multiples(count: int, processes: int) -> int:
    """The count, rounded up to a multiple of the number of processes."""
    return -(-count // processes) * processes


def log_noise(levels: Tensor) -> Tensor:
    """The logarithm of noise levels, of order one."""
    return (levels + _LEAST_NOISE).log10() - _MIDDLE_NOISE


def error_from(output: Tensor) -> Tensor:
    """The positive error bar that a layer's raw output stands for."""
    return (_LOG_ERROR_GAIN * output + _FIRST_LOG_ERROR).clamp(*_LOG_ERROR_RANGE).exp()
