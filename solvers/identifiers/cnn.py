"""Networks that read a time series: the default, the CNN of Wu et al., and their MLP."""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pdsl.solvers.identifiers.dataset import Split, WindowDataset
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.layers import LinearLayer, TemporalConvolution, patches, zeros
from pdsl.solvers.identifiers.learner import Learner, Minibatch, Prediction, Recipe, error_from, in_multiples, roughness
from pdsl.solvers.identifiers.noise import noise_level

_POSITIONS = 16  # along a window, after the first convolution
_MOST_COMPONENTS = 96
_LONG_WINDOW = 50  # from here on the paper's network pools


class SeriesLearner(Learner):
    def __init__(self, design: Design, recipe: Recipe) -> None:
        super().__init__(design, recipe)
        self.channels, self.outputs = math.prod(design.layout.frame), len(design.weights)

    def minibatch(
        self, examples: WindowDataset, generator: np.random.Generator, part: Split, processes: int = 1
    ) -> Minibatch:
        drawn = examples.draw(generator, part, in_multiples(self.recipe.batch, processes))
        return self.tensor(drawn.frames), self.tensor(drawn.answers)

    def validation_errors(self, *minibatch: Tensor) -> Tensor:
        return self.absolute_error(self.estimate(minibatch[0]), minibatch[1])[None]


class _Gated(nn.Module):
    """A residual block of products, which rates of change are mostly made of."""

    def __init__(self, generator: torch.Generator, width: int) -> None:
        super().__init__()
        self.inner, self.outer = LinearLayer(generator, width, 2 * width), LinearLayer(generator, width, width, 0.3)

    def forward(self, values: Tensor) -> Tensor:
        gate, value = self.inner(values).chunk(2, -1)
        size = (values.square().mean(-1, keepdim=True) + 0.25).rsqrt()  # or each block would square a large input
        return values + self.outer(functional.silu(gate * size) * value)


class Cnn(SeriesLearner):
    """Strided convolutions of whitened patches, pooled by learned weights, since some moments tell more than others."""

    patch_means: Tensor
    whitening: Tensor

    def __init__(self, design: Design, recipe: Recipe, generator: torch.Generator) -> None:
        super().__init__(design, recipe)
        narrow, wide, head = recipe.widths
        self.stride = max(1, round(design.window / (_POSITIONS + 1)))
        count = max(design.window // self.stride - 1, 1)
        self.size = design.window - (count - 1) * self.stride
        size = self.size * self.channels
        components = min(size, _MOST_COMPONENTS)
        self.register_buffer("patch_means", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("whitening", torch.zeros(size, components, dtype=torch.float64))
        self.first, self.places = (
            LinearLayer(generator, components + len(design.means), narrow),
            zeros(1, count, narrow),
        )
        joined = 2 + count % 2 if count > 1 else 1
        self.body = nn.Sequential(
            _Gated(generator, narrow),
            _Gated(generator, narrow),
            TemporalConvolution(generator, narrow, wide, joined, 2),
            _Gated(generator, wide),
        )
        self.attention, self.summary = LinearLayer(generator, wide, wide, 0.3), LinearLayer(generator, wide, head)
        self.head = nn.Sequential(_Gated(generator, head), _Gated(generator, head))
        self.last = LinearLayer(generator, head, self.outputs, 0.0)
        self.doubter = nn.Sequential(
            LinearLayer(generator, wide + head + len(design.means), narrow),
            _Gated(generator, narrow),
            LinearLayer(generator, narrow, self.outputs, 0.0),
        )

    @property
    def step_seconds(self) -> float:
        return 0.03 + self.recipe.batch * (3e-8 * math.prod(self.design.shape) + 5e-8 * self.outputs)

    def _patches(self, standardised: Tensor) -> Tensor:
        return patches(standardised.flatten(2), self.size, self.stride)

    def prepare(self, examples: WindowDataset, generator: np.random.Generator, steps: int) -> None:
        """Smooth signals leave their detail in directions of tiny variance, which gradient descent would never find."""
        frames = self.tensor(examples.draw(generator, "training", 1024).frames)
        rows = self._patches(self.standardised(frames)).flatten(0, 1)
        self.patch_means = rows.mean(0)
        variances, vectors = torch.linalg.eigh(rows.T.cov().reshape(rows.shape[1], -1))
        variances = variances.clamp(min=0) / variances[-1].clamp(min=1e-30)
        scaled = vectors / (variances + 1e-3 * variances.sqrt() + 1e-7).sqrt() / rows.var(0).sum().sqrt()
        self.whitening = scaled[:, -self.whitening.shape[1] :].contiguous()

    def estimate(self, frames: Tensor) -> Prediction:
        standardised = self.standardised(frames)
        inputs = (self._patches(standardised) - self.patch_means) @ self.whitening
        rough = roughness(levels := noise_level(standardised, self.design.smooth_axes))
        inputs = torch.cat([inputs, rough[:, None].expand(-1, inputs.shape[1], -1)], 2)
        values = self.body(self.first(inputs.float()) + self.places)
        pooled = (self.attention(values).softmax(1) * values).sum(1)
        hidden = self.head(self.summary(pooled))
        # How the noise is shared among the fields decides which output suffers, so their differences are magnified.
        contrasts = (8 * rough - 7 * rough.mean(1, keepdim=True)).clamp(-4, 4)
        errors = self.doubter(torch.cat([pooled.detach(), hidden.detach(), contrasts], 1).float())
        return Prediction(self.last(hidden).double(), error_from(errors).double(), pooled, levels)

    def forward(self, frames: Tensor, answers: Tensor) -> Tensor:
        return self.likelihood_loss(self.estimate(frames), answers)


def two_way_standardised(series: Tensor) -> Tensor:
    """Each column z-scored over time, plus each row z-scored over the variables."""
    by_time, by_variable = (
        (series - series.mean(axis, keepdim=True)) / (series.std(axis, correction=0, keepdim=True) + 1e-6)
        for axis in (1, 2)
    )
    return by_time + by_variable


class _Pool(nn.Module):
    def forward(self, values: Tensor) -> Tensor:
        return functional.avg_pool1d(values.mT, 2).mT


class PlainNetwork(SeriesLearner):
    """Three convolutions, or for the MLP none, then three dense ReLU layers. It predicts no error of its own."""

    def __init__(self, design: Design, recipe: Recipe, generator: torch.Generator) -> None:
        super().__init__(design, recipe)
        layers: list[nn.Module] = []
        length, channels, gain = design.window, self.channels, math.sqrt(2)
        for width in recipe.widths[:-3]:
            layers += [TemporalConvolution(generator, channels, width, min(3, length), gain=gain), nn.ReLU()]
            length, channels = max(length - 2, 1), width
            if design.window >= _LONG_WINDOW:
                layers, length = [*layers, _Pool()], length // 2
        dense = (128, 64, 16) if not layers and design.window <= _LONG_WINDOW else recipe.widths[-3:]
        layers.append(nn.Flatten())
        for inputs, outputs in pairwise([length * channels, *dense]):
            layers += [LinearLayer(generator, inputs, outputs, gain), nn.ReLU()]
        self.body, self.last = nn.Sequential(*layers), LinearLayer(generator, dense[-1], self.outputs, 0.0)

    @property
    def step_seconds(self) -> float:
        per_value = 3e-7 if len(self.recipe.widths) > 3 else 6e-8
        return 0.002 + self.recipe.batch * per_value * math.prod(self.design.shape)

    def estimate(self, frames: Tensor) -> Prediction:
        features = self.body(two_way_standardised(frames.flatten(2)).float())
        values = self.last(features).double()
        return Prediction(values, torch.ones_like(values), features)

    def forward(self, frames: Tensor, answers: Tensor) -> Tensor:
        return self.absolute_error(self.estimate(frames), answers)
