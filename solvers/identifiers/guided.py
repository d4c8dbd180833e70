"""The default coupled ConvLSTMs, whose inputs include the value of each unknown that balances the equations locally.

A frame is the fields on the grid at one time, a site is a grid point, and a window is a few consecutive frames. The
inverse network estimates the unknowns from a window. The forward network predicts what a linear extrapolation (the
trend) misses of the next window; a roll-out repeats that for some rounds. A jet variable is a derivative of a field,
and `smoothing` numbers the filter that estimates it. `to_band` and `from_band` map an unknown's range to [-1, 1] and
back. `answers` are the true outputs, standardised.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pdsl.language.symbols import symbol
from pdsl.solvers.batches.draws import from_band, to_band
from pdsl.solvers.identifiers.coupled import Coupled, as_images
from pdsl.solvers.identifiers.dataset import Split, WindowDataset
from pdsl.solvers.identifiers.derivatives import SMOOTHINGS, SmoothedDerivatives, blurred
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.encoder_decoder import EncoderDecoder
from pdsl.solvers.identifiers.equation_residual import EquationResidual, UnknownTerm, field_jet_variables, inner_frames
from pdsl.solvers.identifiers.learner import Minibatch, NetworkOutput, Recipe, error_from, in_multiples, log_noise
from pdsl.solvers.identifiers.noise import noise_level
from pdsl.solvers.identifiers.trend import LinearTrend

_RECURRENT_STEPS = 2  # in a window. Each takes several frames as channels, which costs less than a step a frame.
_ROLLED_OUT = 2  # windows of a batch that also train the forward network, which costs far more for each
_TREND_WINDOWS = 32  # in each batch that the trend is fitted to
_TREND_BATCHES = (8, 200)  # the least and the most
_STEPS_PER_TREND_BATCH = 8  # of training, so that the fit takes a small part of the budget
_BEYOND = 1.3  # of the half range: a local estimate farther out is noise
_INPUT_BOUND = 4  # deviations, so that one outlier cannot swamp a convolution
_HUGE = 1e6  # its square still fits single precision
_UNIT_REACH = 1.5  # evenly spread values between minus and plus this have a deviation near one
_LEAST_SCALE = 1e-14  # for a channel that is zero throughout
_DETAIL_WIDTH = 1.0  # sites: what a mean over so many removes is the fine detail
_FORWARD_WEIGHT = 0.3  # in the loss: the estimates matter more than the forecast
_ROOT_FLOOR = 1e-6  # keeps the slope of a root finite at zero
_UNTIMED_SHARE = 0.5  # of roll-outs are not told their start, as users may not give one

# Seconds of a training step on a slow core, as measured.
_STEP_SECONDS = 0.03
_ROUND_SECONDS = 0.006
_INVERSE_SITE_SECONDS = 6e-6
_FORWARD_SITE_SECONDS = 3e-6


def _bounded(values: Tensor) -> Tensor:
    """The values, smoothly limited to ±`_INPUT_BOUND`. Those up to 2 are nearly unchanged."""
    values = values.float().clamp(-_HUGE, _HUGE)
    return values * (1 + values.square() / _INPUT_BOUND**2).rsqrt()


class PhysicsGuided(Coupled):
    """The inverse network reads the measured window. Its estimate goes to the forward one, with the frames."""

    places: Tensor
    slot_scales: Tensor  # of each jet variable; saved files use this name
    change_scales: Tensor
    miss_scales: Tensor
    centres: Tensor
    spreads: Tensor

    def __init__(self, design: Design, recipe: Recipe, generator: torch.Generator) -> None:
        """Builds both networks, from the recipe's first four widths and its last four, and counts their channels.

        `local` are the unknowns that get pointwise estimates. `timed` says whether the problem depends explicitly on
        time.
        """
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
        time = symbol(str(design.layout.time))
        self.timed = any(r.residual.has(time) and time.name not in r.fixed for r in design.statement.relations)

        mesh = np.meshgrid(*(np.linspace(-_UNIT_REACH, _UNIT_REACH, size) for size in self.grid), indexing="ij")
        # The loss gives all boundary sites one weight, and the first site is a corner.
        on_boundary = self.site_weights.numpy() == self.site_weights.numpy().flat[0]
        places = np.stack([*mesh, on_boundary], -1)
        self.register_buffer("places", torch.tensor(places), persistent=False)
        for name in ("centres", "spreads"):
            self.register_buffer(name, torch.tensor(getattr(design, name))[None], persistent=False)
        for name, size in (
            ("slot_scales", len(self.jet_variables)),
            ("change_scales", 2 * fields),
            ("miss_scales", fields),
        ):
            self.register_buffer(name, torch.ones(size, dtype=torch.float64))

        # The channels of `_inputs`: a step's frames, the detail and the mean; the coordinates; the boundary flag.
        common = fields * (self.frames_per_step + 2) + dimensions + 1
        guesses = len(SMOOTHINGS) * len(self.local)
        inputs = common + fields + 2 * len(self.jet_variables) + guesses
        self.inverse_network = EncoderDecoder(generator, self.grid, inputs, 2 * outputs + guesses, recipe.widths[:4])
        self.trend = LinearTrend(design.shape)
        inputs = common + outputs + fields + 2 * self.timed
        self.forward_network = EncoderDecoder(
            generator, self.grid, inputs, fields * self.frames_per_step, recipe.widths[4:]
        )

    @property
    def step_seconds(self) -> float:
        """The time of a training step on a slow core, predicted from sizes, to turn a budget into a count of steps."""
        per_site = _INVERSE_SITE_SECONDS * self.recipe.batch + _FORWARD_SITE_SECONDS * self.rounds
        return _STEP_SECONDS + _ROUND_SECONDS * self.rounds + per_site * math.prod(self.grid)

    def prepare(self, examples: WindowDataset, generator: np.random.Generator, steps: int) -> None:
        """Fits the linear trend, and measures the scale of each input and of what the trend misses."""

        def pair() -> tuple[Tensor, Tensor]:
            drawn, future = examples.with_future(generator, "training", _TREND_WINDOWS, self.design.window)
            return self.standardised(self.tensor(drawn.frames)), self.standardised(self.tensor(future))

        def typical(values: Tensor) -> Tensor:
            """The median over windows of each channel's RMS."""
            return values.square().flatten(1, -2).mean(1).sqrt().median(0).values.clamp(min=_LEAST_SCALE)

        self.trend.fit(pair() for _ in range(np.clip(steps // _STEPS_PER_TREND_BATCH, *_TREND_BATCHES)))
        frames, future = pair()
        self.miss_scales = typical(future - self.trend(frames))
        self.change_scales = torch.cat([typical(part) for part in self._changes(frames)])
        if self.jet_variables:
            self.slot_scales = typical(self._jet_variables(frames * self.deviations + self.means, len(SMOOTHINGS) - 1))

    def _changes(self, standardised: Tensor) -> tuple[Tensor, Tensor]:
        """What varies within the window, and the fine detail of its mean."""
        level = standardised.mean(1, keepdim=True)
        return standardised - level, level - blurred(level, range(2, level.ndim - 1), _DETAIL_WIDTH)

    def _jet_variables(self, frames: Tensor, smoothing: int) -> Tensor:
        """The derivatives that the equations hold, as channels of (batch, recurrent steps, *grid, channels)."""
        return torch.stack([self.derivatives(frames, jet, smoothing) for jet in self.jet_variables], -1)

    def _inputs(self, standardised: Tensor, *more: Tensor) -> Tensor:
        """The images that a network reads: the frames of each recurrent step as channels, and the places.

        Each of `more` adds channels, and is (batch, recurrent steps or 1, *grid, channels).
        """
        changes = zip(self._changes(standardised), self.change_scales.chunk(2))
        change, detail = (_bounded(values / scales) for values, scales in changes)
        picks = torch.arange(self.recurrent_steps * self.frames_per_step, device=change.device).clamp(
            max=self.design.window - 1
        )
        folded = change[:, picks].unflatten(1, (self.recurrent_steps, -1)).movedim(2, -2).flatten(-2)
        parts = [folded, detail, standardised.mean(1, keepdim=True), self.places[None, None], *more]
        return as_images(torch.cat([part.float().expand(*folded.shape[:-1], -1) for part in parts], -1))

    def _uniform_maps(self, values: Tensor) -> Tensor:
        """Shapes (batch, channels) to broadcast over the steps and the grid."""
        return values.reshape(len(values), *[1] * (1 + len(self.grid)), -1)

    def _local_estimates(self, frames: Tensor) -> list[Tensor]:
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
        levels = noise_level(standardised, self.design.smooth_axes)
        guesses = self._local_estimates(frames) if self.residual else []
        # Derivatives by the least and the most smoothing filters.
        measured = [_bounded(self._jet_variables(frames, s) / self.slot_scales) for s in (0, 2) if self.jet_variables]
        inputs = self._inputs(standardised, self._uniform_maps(log_noise(levels)), *measured, *guesses)
        images, features = self.inverse_network(inputs)
        channels = self.as_frames(images.mean(1, keepdim=True))[:, 0]
        maps, errors, gates = channels.tensor_split((outputs, 2 * outputs), -1)
        parts = list(maps.unbind(-1))
        for number, guess in enumerate(guesses):  # a gate says how far to trust each local estimate at each place
            index = list(self.design.outputs).index(self.local[number % len(self.local)].name)
            parts[index] = parts[index] + gates[..., number] * guess[:, -1, ..., 0]
        return NetworkOutput(
            self.as_vectors(torch.stack(parts, -1)), error_from(self.as_vectors(errors)), features, levels
        )

    def _roll_out(self, frames: Tensor, rounds: int, starts: Tensor, vectors: Tensor) -> Tensor:
        """That many standardised windows that follow the frames: each is the trend plus the network's correction.

        `vectors` are the inverse network's standardised estimates, and `starts` the windows' first times, or NaN. A
        problem that depends on time also gets two channels: the time within the run, and whether that is known.
        """
        layout = self.design.layout
        window = self.design.window
        windows = [self.standardised(frames)]
        maps = self.as_maps(vectors)[:, None]
        for number in range(rounds):
            trend = self.trend(windows[-1])
            drift = (trend[:, -1:] - windows[-1].mean(1, keepdim=True)) / self.change_scales.chunk(2)[0]
            more = [maps, _bounded(drift)]
            if self.timed:
                share = (starts - layout.times[0] + number * window * layout.dt) / (layout.times[-1] - layout.times[0])
                clock = (2 * _UNIT_REACH * share - _UNIT_REACH).nan_to_num(0)
                more.append(self._uniform_maps(torch.stack([clock, share.isfinite()], 1)))
            misses = self.as_frames(self.forward_network(self._inputs(windows[-1], *more))[0])
            misses = misses.unflatten(-1, (self.frames_per_step, -1)).movedim(-2, 2).flatten(1, 2)[:, :window]
            windows.append(trend + misses * self.miss_scales)
        return torch.cat(windows[1:], 1)

    def forecast(self, frames: Tensor, rounds: int, starts: Tensor, estimates: Tensor | None) -> Tensor:
        """The `rounds` windows that follow, in the fields' own units. The unknowns are estimated unless given."""
        estimates = self.estimate(frames).values if estimates is None else estimates
        return self._roll_out(frames, rounds, starts, estimates) * self.deviations + self.means

    def minibatch(
        self, examples: WindowDataset, generator: np.random.Generator, part: Split, processes: int = 1
    ) -> Minibatch:
        """Windows with their answers, and then a few more with their starts and the frames that follow.

        In training most roll-outs are short, which costs less.
        """
        rounds = 1 + int(self.rounds * generator.random() ** 3) if part == "training" else self.rounds
        drawn = examples.draw(generator, part, in_multiples(self.recipe.batch - _ROLLED_OUT, processes))
        count = in_multiples(_ROLLED_OUT, processes)
        rolled, future = examples.with_future(generator, part, count, rounds * self.design.window)
        starts = np.where(generator.random(count) < _UNTIMED_SHARE, rolled.times, np.nan)
        return tuple(map(self.tensor, (drawn.frames, drawn.answers, rolled.frames, rolled.answers, starts, future)))

    def _predictions(self, *minibatch: Tensor) -> tuple[NetworkOutput, Tensor, Tensor]:
        """The inverse network's prediction, the true answers, and the scaled errors of the roll-outs."""
        frames, answers, rolled, rolled_answers, starts, future = minibatch
        guess = self.estimate(torch.cat([frames, rolled]))
        rounds = future.shape[1] // self.design.window
        misses = self._roll_out(rolled, rounds, starts, guess.values[len(frames) :].detach()) - self.standardised(
            future
        )
        return guess, torch.cat([answers, rolled_answers]), misses / (rounds * self.miss_scales)

    def validation_errors(self, *minibatch: Tensor) -> Tensor:
        """The inverse network's mean absolute error, and the forward network's weighted RMS error."""
        guess, answers, misses = self._predictions(*minibatch)
        return torch.stack([self.absolute_error(guess, answers), self.split_loss(misses).sqrt()])

    def forward(self, *minibatch: Tensor) -> Tensor:
        """The training loss: the estimates' negative log-likelihood, plus a smaller term for the roll-outs' error."""
        guess, answers, misses = self._predictions(*minibatch)
        forward = torch.stack([self.split_loss(miss[None]) for miss in misses])
        return self.likelihood_loss(guess, answers) + _FORWARD_WEIGHT * (forward + _ROOT_FLOOR).sqrt().mean()
