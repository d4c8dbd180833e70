"""Networks that read a time series: the default, and the CNN and the MLP of Wu, Chang, Lang, Pan and Gong.

The default's blocks are gated linear units: Shazeer, GLU Variants Improve Transformer (arXiv:2002.05202, 2020).

Each estimates a problem's unknowns from a window of consecutive frames (time samples), given as (batch, window,
*places, fields). `design` has the shapes and scales, `recipe` the layers' widths, and `answers` are the true outputs,
standardised. A patch is a short stretch of a window, flattened.
"""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from pdsl.solvers.identifiers.dataset import WindowDataset
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.layers import LinearLayer, TemporalConvolution, patches, zeros
from pdsl.solvers.identifiers.learner import (
    Learner,
    NetworkOutput,
    Recipe,
    error_from,
    log_noise,
)

_POSITIONS = 16  # along a window, after the first convolution, so that the cost does not grow with its length
_MOST_COMPONENTS = 96  # principal ones of a patch; the rest of a smooth signal is noise
_WHITENING_WINDOWS = 1024  # about 16,000 patches, enough for the covariance of that many components
_SOFT_WHITENING = 1e-3  # times a relative deviation, added to its variance: faint directions are raised only partly
_LEAST_VARIANCE = 1e-7  # relative to the greatest, below which single precision holds nothing
_SMALL_GAIN = 0.3  # a residual block starts near the identity, and attention near a plain mean
_NORM_FLOOR = 0.25  # added to the mean square that scales a gate, so that small inputs are not magnified
_CONTRAST = 8  # magnifies the differences among the fields' noise, which decide which output suffers
_MOST_CONTRAST = 4
_LONG_WINDOW = 50  # from here on the paper's CNN pools, and beyond it the paper's MLP is wider
_SHORT_MLP = (128, 64, 16)  # the paper's widths up to that window
_DENSE_LAYERS = 3  # in both of the paper's networks
_KERNEL = 3  # the size of its convolutions

# Seconds on a slow core, as measured: for any step, for each value read, and for each output.
_CNN_SECONDS = (0.03, 3e-8, 5e-8)
_PLAIN_STEP_SECONDS = 0.002
_CONVOLUTION_SECONDS = 3e-7
_MLP_SECONDS = 6e-8


class SeriesLearner(Learner):
    """A network that reads a window as a few channels along time, and has no forward network."""

    def __init__(self, design: Design, recipe: Recipe) -> None:
        super().__init__(design, recipe)
        self.channels = math.prod(design.layout.frame)
        self.outputs = len(design.weights)


class _GatedBlock(nn.Module):
    """A residual gated linear unit. It multiplies features in pairs, since rates of change are mostly such products."""

    def __init__(self, generator: torch.Generator, width: int) -> None:
        super().__init__()
        self.inner = LinearLayer(generator, width, 2 * width)
        self.outer = LinearLayer(generator, width, width, _SMALL_GAIN)

    def forward(self, values: Tensor) -> Tensor:
        """The values plus a gated product of their projections, with the gate scaled by their RMS."""
        gate, value = self.inner(values).chunk(2, -1)
        # Unscaled, each block would square a large input.
        size = (values.square().mean(-1, keepdim=True) + _NORM_FLOOR).rsqrt()
        return values + self.outer(functional.silu(gate * size) * value)


class Cnn(SeriesLearner):
    """Strided convolutions of whitened patches, pooled by learned weights, since some moments tell more than others."""

    patch_means: Tensor
    whitening: Tensor

    def __init__(self, design: Design, recipe: Recipe, generator: torch.Generator) -> None:
        """Builds the layers. Patches overlap by about half, and `places` is a learned embedding of their position.

        `generator` draws the first weights. `size` is the frames in a patch, and `stride` those between two patches. A
        layer's last argument is its initial gain, so the output layers start at zero.
        """
        super().__init__(design, recipe)
        narrow, wide, head = recipe.widths
        self.stride = max(1, round(design.window / (_POSITIONS + 1)))
        count = max(design.window // self.stride - 1, 1)
        self.size = design.window - (count - 1) * self.stride
        size = self.size * self.channels
        components = min(size, _MOST_COMPONENTS)
        self.register_buffer("patch_means", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("whitening", torch.zeros(size, components, dtype=torch.float64))
        self.first = LinearLayer(generator, components + len(design.means), narrow)
        self.places = zeros(1, count, narrow)
        # The strided convolution joins positions in pairs, or in overlapping threes so that an odd one is not lost.
        joined = 2 + count % 2 if count > 1 else 1
        self.body = nn.Sequential(
            _GatedBlock(generator, narrow),
            _GatedBlock(generator, narrow),
            TemporalConvolution(generator, narrow, wide, joined, 2),
            _GatedBlock(generator, wide),
        )
        self.attention = LinearLayer(generator, wide, wide, _SMALL_GAIN)
        self.summary = LinearLayer(generator, wide, head)
        self.head = nn.Sequential(_GatedBlock(generator, head), _GatedBlock(generator, head))
        self.last = LinearLayer(generator, head, self.outputs, 0.0)
        # The head that predicts the errors. Saved files know the layers by these names.
        self.doubter = nn.Sequential(
            LinearLayer(generator, wide + head + len(design.means), narrow),
            _GatedBlock(generator, narrow),
            LinearLayer(generator, narrow, self.outputs, 0.0),
        )

    @property
    def step_seconds(self) -> float:
        """The time of a training step on a slow core, predicted from sizes alone."""
        overhead, per_value, per_output = _CNN_SECONDS
        return overhead + self.recipe.batch * (per_value * math.prod(self.design.shape) + per_output * self.outputs)

    def _patches(self, standardised: Tensor) -> Tensor:
        """Overlapping stretches of the window, as (batch, positions, values)."""
        return patches(standardised.flatten(2), self.size, self.stride)

    def prepare(self, examples: WindowDataset, generator: np.random.Generator, steps: int) -> None:
        """Fits a PCA whitening of the patches.

        Smooth signals leave their detail in directions of tiny variance, which gradient descent would never find.
        """
        frames = self.tensor(examples.draw(generator, "training", _WHITENING_WINDOWS).frames)
        rows = self._patches(self.standardised(frames)).flatten(0, 1)
        self.patch_means = rows.mean(0)
        variances, vectors = torch.linalg.eigh(rows.T.cov().reshape(rows.shape[1], -1))
        variances = variances.clamp(min=0) / variances[-1].clamp(min=1e-30)
        scaled = (
            vectors
            / (variances + _SOFT_WHITENING * variances.sqrt() + _LEAST_VARIANCE).sqrt()
            / rows.var(0).sum().sqrt()
        )
        self.whitening = scaled[:, -self.whitening.shape[1] :].contiguous()

    def estimate(self, frames: Tensor) -> NetworkOutput:
        """The standardised outputs and their predicted errors, with the pooled features and the noise levels.

        The network is told the logarithm of each field's noise level, which is its estimated noise over its standard
        deviation. The head for errors reads detached features, so that it cannot change the estimates.
        """
        standardised = self.standardised(frames)
        inputs = (self._patches(standardised) - self.patch_means) @ self.whitening
        levels = self.noise_levels(standardised)
        noise = log_noise(levels)
        inputs = torch.cat([inputs, noise[:, None].expand(-1, inputs.shape[1], -1)], 2)
        values = self.body(self.first(inputs.float()) + self.places)
        pooled = (self.attention(values).softmax(1) * values).sum(1)
        hidden = self.head(self.summary(pooled))
        contrasts = _CONTRAST * noise - (_CONTRAST - 1) * noise.mean(1, keepdim=True)
        contrasts = contrasts.clamp(-_MOST_CONTRAST, _MOST_CONTRAST)
        errors = self.doubter(torch.cat([pooled.detach(), hidden.detach(), contrasts], 1).float())
        return NetworkOutput(self.last(hidden).double(), error_from(errors).double(), pooled, levels)


def two_way_standardised(series: Tensor) -> Tensor:
    """The published scaling of (batch, time, variables): z-scores over time plus z-scores over the variables."""
    by_time, by_variable = (
        (series - series.mean(axis, keepdim=True)) / (series.std(axis, correction=0, keepdim=True) + 1e-6)
        for axis in (1, 2)
    )
    return by_time + by_variable


class _AveragePooling(nn.Module):
    """Halves the length of (batch, time, channels)."""

    def forward(self, values: Tensor) -> Tensor:
        return functional.avg_pool1d(values.mT, 2).mT


class PlainNetwork(SeriesLearner):
    """Three convolutions, or for the MLP none, then three dense ReLU layers. It predicts no error of its own."""

    def __init__(self, design: Design, recipe: Recipe, generator: torch.Generator) -> None:
        """Builds a convolution for each width but the last three, and then the dense layers."""
        super().__init__(design, recipe)
        layers: list[nn.Module] = []
        length = design.window
        channels = self.channels
        # He's initialisation for ReLU layers.
        gain = math.sqrt(2)
        for width in recipe.widths[:-_DENSE_LAYERS]:
            layers += [TemporalConvolution(generator, channels, width, min(_KERNEL, length), gain=gain), nn.ReLU()]
            length = max(length - _KERNEL + 1, 1)
            channels = width
            if design.window >= _LONG_WINDOW:
                layers = [*layers, _AveragePooling()]
                length = length // 2
        dense = _SHORT_MLP if not layers and design.window <= _LONG_WINDOW else recipe.widths[-_DENSE_LAYERS:]
        layers.append(nn.Flatten())
        for inputs, outputs in pairwise([length * channels, *dense]):
            layers += [LinearLayer(generator, inputs, outputs, gain), nn.ReLU()]
        self.body = nn.Sequential(*layers)
        self.last = LinearLayer(generator, dense[-1], self.outputs, 0.0)

    @property
    def step_seconds(self) -> float:
        """The time of a training step on a slow core, predicted from sizes, to turn a budget into a count of steps."""
        per_value = _CONVOLUTION_SECONDS if len(self.recipe.widths) > _DENSE_LAYERS else _MLP_SECONDS
        return _PLAIN_STEP_SECONDS + self.recipe.batch * per_value * math.prod(self.design.shape)

    def estimate(self, frames: Tensor) -> NetworkOutput:
        """The standardised outputs, with error bars of one for calibration to scale, and the last hidden features."""
        features = self.body(two_way_standardised(frames.flatten(2)).float())
        values = self.last(features).double()
        return NetworkOutput(values, torch.ones_like(values), features)

    def forward(self, *minibatch: Tensor) -> Tensor:
        """The training loss: the mean absolute error."""
        return self.validation_errors(*minibatch)[0]
