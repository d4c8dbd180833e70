"""Coupled forward and inverse networks on frames, and their published recipe.

That is from the paper Coupled Encoder-Decoder ConvLSTM Structure for the Parameter Identification Problems of
Time-Dependent Partial Differential Equations.

A frame is the fields on the grid at one time, a site is a grid point, and a window is a few consecutive frames. The
inverse network estimates the unknowns from a window, and the forward one predicts the next window. A roll-out feeds the
forward network its own output, one window in each round. `answers` are the true unknowns, standardised.

`design` has the shapes and scales, and `design.outputs` the coordinates on which each unknown depends. `recipe` has the
layers' widths and the size of a minibatch. Images are frames with the channels before the grid, as convolutions take
them.
"""

import math
from abc import abstractmethod
from functools import partial

import numpy as np
import torch
from torch import Tensor

from pdsl.solvers.identifiers.dataset import Split, WindowDataset
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.encoder_decoder import EncoderDecoder
from pdsl.solvers.identifiers.learner import Learner, Minibatch, NetworkOutput, Recipe, in_multiples

ROUNDS = 9  # of the forward network on its own output, as in the paper
_INTERIOR_WEIGHT = 10.0  # the paper's λ
_FRAME_SECONDS = 0.008  # of a training step on a slow core, for each frame rolled out
_SITE_SECONDS = 2e-6  # and for each site of it


def as_images(frames: Tensor) -> Tensor:
    """(batch, steps, *grid, channels) as (batch, steps, channels, nx, ny)."""
    images = frames.movedim(-1, 2)
    return images if images.ndim == 5 else images[..., None]


class FrameLearner(Learner):
    """A network that reads fields on a grid, and gives a map of each output."""

    site_weights: Tensor

    def __init__(self, design: Design, recipe: Recipe) -> None:
        """Sets each site's weight in `split_loss`."""
        super().__init__(design, recipe)
        self.grid = design.layout.frame[:-1]
        inner = np.zeros(self.grid, bool)
        inner[(slice(1, -1),) * len(self.grid)] = True
        weights = np.where(inner, _INTERIOR_WEIGHT / inner.sum(), 1 / (~inner).sum())
        self.register_buffer("site_weights", torch.tensor(weights), persistent=False)

    def as_frames(self, images: Tensor) -> Tensor:
        """The inverse of `as_images`, in double precision."""
        return images.reshape(*images.shape[:3], *self.grid).movedim(2, -1).double()

    def as_vectors(self, maps: Tensor) -> Tensor:
        """Takes a map of each output, as (batch, *grid, outputs), to its mean along what it does not depend on."""
        parts = []
        for values, own in zip(maps.unbind(-1), self.design.outputs.values()):
            others = [axis for axis, name in enumerate(self.design.layout.grid, 1) if name not in own]
            parts.append((values.mean(others) if others else values).reshape(len(maps), -1))
        return torch.cat(parts, 1)

    def as_maps(self, vectors: Tensor) -> Tensor:
        """Spreads each output of a batch of vectors over the grid, as (batch, *grid, outputs)."""
        parts = []
        for name, own in self.design.outputs.items():
            shape = [len(points) if axis in own else 1 for axis, points in self.design.layout.grid.items()]
            parts.append(self.design.part(vectors, name).reshape(-1, *shape).expand(-1, *self.grid))
        return torch.stack(parts, -1)

    def split_loss(self, misses: Tensor) -> Tensor:
        """The boundary's mean square plus λ times the interior's, of (batch, steps, *grid, channels)."""
        return (misses.square().mean((0, 1, -1)) * self.site_weights).sum()


class Coupled(FrameLearner):
    """The forward network maps a window to the next one, and is fed its own output."""

    @property
    def rounds(self) -> int:
        """As many as a simulated run has room for."""
        return min(ROUNDS, len(self.design.layout.times) // self.design.window - 1)

    @abstractmethod
    def forecast(self, frames: Tensor, rounds: int, starts: Tensor, estimates: Tensor | None) -> Tensor:
        """The `rounds` windows that follow the frames, end to end in time.

        `starts` are the windows' first times, or NaN. `estimates` are the inverse network's outputs, if already known.
        """


class PaperCoupled(Coupled):
    """Each output of the forward network goes to the inverse one. Each has its own loss, summed over the rounds."""

    def __init__(self, design: Design, recipe: Recipe, generator: torch.Generator, skips: bool = True) -> None:
        """Builds both networks, with weights drawn from `generator`. `skips` joins each encoder to its decoder."""
        super().__init__(design, recipe)
        fields = len(design.layout.fields)
        # All weights start from a normal distribution. An output layer of zeros takes Adam many steps to grow.
        network = partial(EncoderDecoder, generator, self.grid, widths=recipe.widths, skips=skips, output_gain=1.0)
        self.forward_network = network(fields, fields)
        self.inverse_network = network(fields, len(design.outputs))

    @property
    def step_seconds(self) -> float:
        """The time of a training step on a slow core, predicted from sizes alone."""
        return (
            self.rounds
            * self.design.window
            * (_FRAME_SECONDS + _SITE_SECONDS * self.recipe.batch * math.prod(self.grid))
        )

    def _roll_out(self, frames: Tensor, rounds: int) -> Tensor:
        """That many standardised windows that follow the frames, as images, end to end in time."""
        windows = [as_images(self.standardised(frames))]
        for _ in range(rounds):
            windows.append(self.forward_network(windows[-1])[0])
        return torch.cat(windows[1:], 1)

    def _inverted(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse network's map of each output for each window of a roll-out, and its features."""
        windows = images.detach().reshape(-1, self.design.window, *images.shape[2:])  # its loss trains it alone
        maps, features = self.inverse_network(windows, last_only=True)
        return self.as_frames(maps[:, -1].unflatten(0, (len(images), -1))), features

    def forecast(self, frames: Tensor, rounds: int, starts: Tensor, estimates: Tensor | None) -> Tensor:
        return self.as_frames(self._roll_out(frames, rounds)) * self.deviations + self.means

    def estimate(self, frames: Tensor) -> NetworkOutput:
        """The standardised unknowns, read from the first predicted window, with error bars of one for calibration to
        scale.
        """
        maps, features = self._inverted(self._roll_out(frames, 1))
        values = self.as_vectors(maps[:, 0])
        return NetworkOutput(values, torch.ones_like(values), features)

    def minibatch(
        self, examples: WindowDataset, generator: np.random.Generator, part: Split, processes: int = 1
    ) -> Minibatch:
        """Draws noisy windows, their answers, and the clean frames that a whole roll-out should give."""
        count = in_multiples(self.recipe.batch, processes)
        drawn, future = examples.with_future(generator, part, count, self.rounds * self.design.window)
        return self.tensor(drawn.frames), self.tensor(drawn.answers), self.tensor(future)

    def validation_errors(self, *minibatch: Tensor) -> Tensor:
        """The roots of `split_loss` for the inverse and the forward network, over a whole roll-out."""
        frames, answers, future = minibatch
        images = self._roll_out(frames, self.rounds)
        inverse = self.split_loss(self._inverted(images)[0] - self.as_maps(answers)[:, None])
        return torch.stack([inverse, self.split_loss(self.as_frames(images) - self.standardised(future))]).sqrt()

    def forward(self, *minibatch: Tensor) -> Tensor:
        """The training loss: both networks' `split_loss`, summed over the rounds."""
        return self.rounds * self.validation_errors(*minibatch).square().sum()
