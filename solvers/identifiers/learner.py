"""What the training loop and an identifier need of a network."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pdsl.solvers.identifiers.dataset import Split, WindowDataset
from pdsl.solvers.identifiers.design import Design

Minibatch = tuple[Tensor, ...]  # each has an axis of examples first, which processes divide among them


class Prediction(NamedTuple):
    """Standardised outputs, their likely errors up to a factor, and the features that gave them."""

    values: Tensor
    errors: Tensor
    features: Tensor
    levels: Tensor | None = None  # of the noise in each field, where the network has measured them


@dataclass(frozen=True)
class Recipe:
    """`optimiser` is "muon", whose rate falls to zero, or "adam", whose rate halves `halvings` times."""

    name: str
    widths: tuple[int, ...]
    batch: int
    rate: float
    optimiser: str = "adam"
    halvings: int = 0


class Learner(nn.Module, ABC):
    """Calling it on a minibatch gives the loss. Frames come in double precision and in the user's units."""

    means: Tensor
    deviations: Tensor
    weights: Tensor

    def __init__(self, design: Design, recipe: Recipe) -> None:
        super().__init__()
        self.design, self.recipe = design, recipe
        for name in ("means", "deviations", "weights"):
            self.register_buffer(name, torch.tensor(getattr(design, name)), persistent=False)

    @property
    @abstractmethod
    def step_seconds(self) -> float:
        """What a step should take on a slow core, from sizes alone. It turns a budget into a count of steps."""

    @abstractmethod
    def estimate(self, frames: Tensor) -> Prediction: ...

    @abstractmethod
    def minibatch(
        self, examples: WindowDataset, generator: np.random.Generator, part: Split, processes: int = 1
    ) -> Minibatch: ...

    @abstractmethod
    def validation_errors(self, *minibatch: Tensor) -> Tensor:
        """A positive error for each of its networks, by which states of training are compared."""

    def prepare(self, examples: WindowDataset, generator: np.random.Generator, steps: int) -> None:
        """Sets the buffers that scale its inputs, with an effort that suits so many steps of training."""

    def tensor(self, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values, float, order="C")).to(self.means.device)

    def standardised(self, frames: Tensor) -> Tensor:
        return (frames - self.means) / self.deviations

    def absolute_error(self, guess: Prediction, answers: Tensor) -> Tensor:
        return ((guess.values - answers).abs() @ self.weights).mean()

    def likelihood_loss(self, guess: Prediction, answers: Tensor) -> Tensor:
        """Laplace's, softened so that hard windows still count, beside a term that fits the error bars alone."""
        misses, errors = (guess.values - answers).abs(), guess.errors
        losses = misses * errors.detach().rsqrt() + 0.02 * (misses.detach() / errors + errors.log())
        return (losses @ self.weights).mean()


def in_multiples(count: int, processes: int) -> int:
    return -(-count // processes) * processes


def roughness(levels: Tensor) -> Tensor:
    """The logarithm of noise levels, of order one."""
    return (levels + 1e-4).log10() + 2.5


def error_from(output: Tensor) -> Tensor:
    return (1.5 * output - 1).clamp(-12, 2).exp()
