"""The default inverse ConvLSTM, whose inputs include the value of each unknown that balances the equations locally.

A frame is the fields on the grid at one time, a site is a grid point, and a window is a few consecutive frames, or the
one frame of a steady problem. An anomaly is a departure from the mean of the training runs at the same time. A jet
variable is a derivative of a field, and `smoothing` numbers the filter that estimates it. `to_band` and `from_band` map
an unknown's range to [-1, 1] and back. `answers` are the true outputs, standardised.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from pdsl.solvers.batches.draws import from_band, to_band
from pdsl.solvers.identifiers.coupled import FrameLearner, as_images
from pdsl.solvers.identifiers.dataset import WindowDataset
from pdsl.solvers.identifiers.derivatives import SMOOTHINGS, SmoothedDerivatives, blurred
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.encoder_decoder import EncoderDecoder
from pdsl.solvers.identifiers.equation_residual import EquationResidual, UnknownTerm, field_jet_variables, inner_frames
from pdsl.solvers.identifiers.kriging import Kriging
from pdsl.solvers.identifiers.learner import NetworkOutput, Recipe, error_from, log_noise
from pdsl.solvers.identifiers.mean_run import MeanRun

_RECURRENT_STEPS = 2  # in a window. Each takes several frames as channels, which costs less than a step a frame.
_SCALING_WINDOWS = 32  # by which the inputs are scaled
_BEYOND = 1.3  # of the half range: a local estimate farther out is noise
_INPUT_BOUND = 4  # deviations, so that one outlier cannot swamp a convolution
_HUGE = 1e6  # its square still fits single precision
UNIT_REACH = 1.5  # evenly spread values between minus and plus this have a deviation near one
_LEAST_SCALE = 1e-14  # for a channel that is zero throughout
_DETAIL_WIDTH = 1.0  # sites: what a mean over so many removes is the fine detail
_ANOMALY_WIDTHS = (2.0, 5.0)  # sites, over which anomalies are also averaged, since noise may swamp them
# The logit of the local estimate's share falls by so much with each decade of noise. Before training it is zero at
# a noise of 0.03%, so that clean windows start from that estimate and noisy ones from the network.
_LOGIT_PER_DECADE = 12.0
_EVEN_NOISE = -0.9  # as `log_noise` gives it
# The logarithm of the precision that kriging gives a site.
_FIRST_LOG_PRECISION = 8.0  # of all sites together, before training: a few dozen readings that are good to a tenth
_LOG_PRECISION_GAIN = 3.0  # lets outputs of order one all but ignore a site
_LOG_PRECISION_OF_A_SHARE = 10.0  # what the local estimate adds, where it has the whole share
_LOG_PRECISION_RANGE = (-20, 20)

# Seconds of a training step on a slow core, as measured.
_STEP_SECONDS = 0.02
_INVERSE_SITE_SECONDS = 6e-6


def bounded(values: Tensor) -> Tensor:
    """The values, smoothly limited to ±`_INPUT_BOUND`. Those up to 2 are nearly unchanged."""
    values = values.float().clamp(-_HUGE, _HUGE)
    return values * (1 + values.square() / _INPUT_BOUND**2).rsqrt()


def typical_sizes(values: Tensor) -> Tensor:
    """The median over windows of each channel's RMS."""
    return values.square().flatten(1, -2).mean(1).sqrt().quantile(0.5, 0).clamp(min=_LEAST_SCALE)


class GuidedInverse(FrameLearner):
    """Estimates the unknowns from a measured window."""

    places: Tensor
    slot_scales: Tensor  # of each jet variable; saved files use this name
    change_scales: Tensor
    centres: Tensor
    spreads: Tensor

    def __init__(self, design: Design, recipe: Recipe, generator: torch.Generator) -> None:
        """Builds the network from the recipe's first four widths. `local` are the unknowns that get local estimates."""
        super().__init__(design, recipe)
        fields = len(design.layout.fields)
        outputs = len(design.outputs)
        dimensions = len(self.grid)
        frames_used = inner_frames(design.window, _RECURRENT_STEPS)
        self.recurrent_steps = len(frames_used)
        self.frames_per_step = math.ceil(design.window / len(frames_used))
        self.derivatives = SmoothedDerivatives(design, frames_used)
        self.jet_variables = field_jet_variables(design)
        residual = EquationResidual.of(design, _RECURRENT_STEPS)
        self.residual = residual if residual and not residual.needs_time and residual.variables else None
        self.local = [v for v in self.residual.variables if not any(v.orders)] if self.residual else []

        mesh = np.meshgrid(*(np.linspace(-UNIT_REACH, UNIT_REACH, size) for size in self.grid), indexing="ij")
        # The loss gives all boundary sites one weight, and the first site is a corner.
        on_boundary = self.site_weights.numpy() == self.site_weights.numpy().flat[0]
        places = np.stack([*mesh, on_boundary], -1)
        self.register_buffer("places", torch.tensor(places), persistent=False)
        for name in ("centres", "spreads"):
            self.register_buffer(name, torch.tensor(getattr(design, name))[None], persistent=False)
        for name, size in (("slot_scales", len(self.jet_variables)), ("change_scales", 2 * fields)):
            self.register_buffer(name, torch.ones(size, dtype=torch.float64))
        self.mean_run = MeanRun(design)

        # The channels that `_inputs` adds: a step's frames, the detail and the mean; the coordinates; the boundary
        # flag; the anomalies; the time.
        self.common_channels = fields * (self.frames_per_step + 3 + len(_ANOMALY_WIDTHS)) + dimensions + 2
        guesses = len(SMOOTHINGS) * len(self.local)
        inputs = self.common_channels + fields + 2 * len(self.jet_variables) + guesses
        channels = 2 * outputs + guesses + len(self.local) + len(design.maps)
        self.kriging = nn.ModuleList(Kriging(self.grid) for _ in design.maps)
        self.inverse_network = EncoderDecoder(generator, self.grid, inputs, channels, recipe.widths[:4])

    @property
    def step_seconds(self) -> float:
        """The time of a training step on a slow core, predicted from sizes, to turn a budget into a count of steps."""
        return _STEP_SECONDS + _INVERSE_SITE_SECONDS * self.recipe.batch * math.prod(self.grid)

    def prepare(self, examples: WindowDataset, generator: np.random.Generator, steps: int) -> None:
        """Takes the mean of the training runs and the prior of each map, and measures the scale of each input."""
        answers = self.tensor(examples.first_answers("training"))
        for name, kriging in zip(self.design.maps, self.kriging):
            assert isinstance(kriging, Kriging)
            kriging.fit(self.design.part(answers, name))
        self.mean_run.fit(self.standardised(self.tensor(run)) for run in examples.whole_runs("training"))
        frames = self.tensor(examples.draw(generator, "training", _SCALING_WINDOWS).frames)
        self.change_scales = torch.cat([typical_sizes(part) for part in self._changes(self.standardised(frames))])
        if self.jet_variables:
            self.slot_scales = typical_sizes(self._jet_variables(frames, len(SMOOTHINGS) - 1))

    def _changes(self, standardised: Tensor) -> tuple[Tensor, Tensor]:
        """What varies within the window, and the fine detail of its mean."""
        level = standardised.mean(1, keepdim=True)
        return standardised - level, level - blurred(level, range(2, level.ndim - 1), _DETAIL_WIDTH)

    def _jet_variables(self, frames: Tensor, smoothing: int) -> Tensor:
        """The derivatives that the equations hold, as channels of (batch, recurrent steps, *grid, channels)."""
        return torch.stack([self.derivatives(frames, jet, smoothing) for jet in self.jet_variables], -1)

    def _inputs(self, standardised: Tensor, firsts: Tensor, *more: Tensor) -> Tensor:
        """The images that a network reads: the frames of each recurrent step as channels, the places and the anomalies.

        `firsts` are the frames of the mean run at which the windows start. Each of `more` adds channels, and is (batch,
        recurrent steps or 1, *grid, channels).
        """
        changes = zip(self._changes(standardised), self.change_scales.chunk(2))
        change, detail = (bounded(values / scales) for values, scales in changes)
        folded = self._by_step(change).movedim(2, -2).flatten(-2)
        anomaly = self._by_step(self.mean_run.anomalies(standardised, firsts)).mean(2).float()
        anomalies = [anomaly, *(blurred(anomaly, range(2, anomaly.ndim - 1), width) for width in _ANOMALY_WIDTHS)]
        # The root spreads out the early times, in which most changes.
        clock = UNIT_REACH * (2 * (firsts / len(self.mean_run.frames)).sqrt() - 1)
        parts = [folded, detail, standardised.mean(1, keepdim=True), self.places[None, None], *more]
        parts += [*map(bounded, anomalies), self._uniform_maps(clock)]
        return as_images(torch.cat([part.float().expand(*folded.shape[:-1], -1) for part in parts], -1))

    def _by_step(self, windows: Tensor) -> Tensor:
        """As (batch, recurrent steps, frames of a step, *grid, fields). The last frame is repeated to fill them."""
        picks = torch.arange(self.recurrent_steps * self.frames_per_step, device=windows.device)
        return windows[:, picks.clamp(max=self.design.window - 1)].unflatten(1, (self.recurrent_steps, -1))

    def _uniform_maps(self, values: Tensor) -> Tensor:
        """Shapes (batch, channels) to broadcast over the steps and the grid."""
        return values.reshape(len(values), *[1] * (1 + len(self.grid)), -1)

    def local_estimates(self, frames: Tensor) -> list[Tensor]:
        """For each smoothing, the value of each unknown that balances the equations at each place, standardised.

        Each is one Gauss-Newton step from the middle of the range, with the other unknowns held at their middles.

        They are input channels of the inverse network, which also blends them into its output.
        """
        assert self.residual
        unknowns = self.design.statement.unknowns
        guesses = []
        middles = {name: float(from_band(unknowns[name], np.zeros(()))) for name in self.residual.unknowns}
        values = {name: frames.new_full((1, *self.design.shapes[name]), middle) for name, middle in middles.items()}
        for smoothing in range(len(SMOOTHINGS)):
            linearised = self.residual(self.residual.measured(frames, smoothing), smoothing, values, None)
            for variable in self.local:
                slope = linearised.slopes[variable]
                power = slope.square().sum(1)
                change = -(slope * linearised.residuals).sum(1) / (power + 1e-300)
                guesses.append(self._standardised_estimate(variable, middles[variable.name], change))
        return guesses

    def _standardised_estimate(self, variable: UnknownTerm, middle: float, change: Tensor) -> Tensor:
        """The map `middle + change` of an unknown, scaled as the network's outputs are, as one channel."""
        unknown = self.design.statement.unknowns[variable.name]
        index = list(self.design.outputs).index(variable.name)
        values = (middle + change).clamp(*from_band(unknown, np.array([-_BEYOND, _BEYOND])).tolist())
        centre, spread = (self.as_maps(vector)[..., index] for vector in (self.centres, self.spreads))
        return ((to_band(unknown, values) - centre) / spread).clamp(-_INPUT_BOUND, _INPUT_BOUND)[..., None].float()

    def estimate(self, frames: Tensor) -> NetworkOutput:
        """The standardised outputs and their predicted errors, with the network's features and the noise levels."""
        standardised = self.standardised(frames)
        outputs = len(self.design.outputs)
        levels = self.noise_levels(standardised)
        guesses = self.local_estimates(frames) if self.residual else []
        # Derivatives by the least and the most smoothing filters.
        measured = [bounded(self._jet_variables(frames, s) / self.slot_scales) for s in (0, 2) if self.jet_variables]
        firsts = self.mean_run.first_frames(standardised, levels)
        inputs = self._inputs(standardised, firsts, self._uniform_maps(log_noise(levels)), *measured, *guesses)
        images, features = self.inverse_network(inputs)
        channels = self.as_frames(images.mean(1, keepdim=True))[:, 0]
        counts = [outputs, outputs, len(guesses), len(self.local), len(self.kriging)]
        maps, errors, gates, logits, confidences = channels.split(counts, -1)
        parts = list(maps.unbind(-1))
        indices = [list(self.design.outputs).index(variable.name) for variable in self.local]
        for number, guess in enumerate(guesses):  # a gate says how far to trust each smoothing at each place
            index = indices[number % len(indices)]
            parts[index] = parts[index] + gates[..., number] * guess[:, -1, ..., 0]
        # A share is learnt in its logit, so that it can come as near to one as the sharpest estimate deserves.
        noise = self._uniform_maps(log_noise(levels).mean(1))[:, 0]
        shares = (logits - _LOGIT_PER_DECADE * (noise - _EVEN_NOISE)).sigmoid()
        if self.design.outside:
            shares = shares * self.derivatives.is_sound(self.jet_variables, 0, frames)[..., None]
        for number, index in enumerate(indices):
            parts[index] = parts[index].lerp(guesses[number][:, -1, ..., 0].double(), shares[..., number])
        for name, kriging, confidence in zip(self.design.maps, self.kriging, confidences.unbind(-1)):
            index = list(self.design.outputs).index(name)
            share = shares[..., indices.index(index)] if index in indices else 0.0
            logarithm = _FIRST_LOG_PRECISION + _LOG_PRECISION_GAIN * confidence + _LOG_PRECISION_OF_A_SHARE * share
            parts[index] = kriging(parts[index], logarithm.clamp(*_LOG_PRECISION_RANGE).exp() / math.prod(self.grid))
        values = self.as_vectors(torch.stack(parts, -1))
        return NetworkOutput(values, error_from(self.as_vectors(errors)), features, levels)
