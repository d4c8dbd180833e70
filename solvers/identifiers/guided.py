"""The default coupled networks, which are also given what the equations say of each place."""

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
from pdsl.solvers.identifiers.equation_residual import EquationResidual, UnknownTerm, field_jet_variables, inner_moments
from pdsl.solvers.identifiers.learner import Minibatch, Prediction, Recipe, error_from, in_multiples, roughness
from pdsl.solvers.identifiers.noise import noise_level
from pdsl.solvers.identifiers.trend import LinearTrend

_BEATS = 2  # recurrent steps in a window, each of which takes several frames as channels
_ROLLED = 2  # windows of a batch that are also rolled out
_PAIRS = 32  # windows in a batch of those that the trend is fitted to
_BEYOND = 1.3  # of the half range: a local estimate farther out is noise


def _bounded(values: Tensor) -> Tensor:
    """Nearly unchanged up to 2, and never beyond 4."""
    values = values.float().clamp(-1e6, 1e6)
    return values * (1 + values.square() / 16).rsqrt()


class PhysicsGuided(Coupled):
    """The inverse network reads the measured window. Its estimate goes to the forward one, with the frames."""

    places: Tensor
    slot_scales: Tensor  # of each jet variable; saved files use this name
    change_scales: Tensor
    miss_scales: Tensor
    centres: Tensor
    spreads: Tensor

    def __init__(self, design: Design, recipe: Recipe, generator: torch.Generator) -> None:
        super().__init__(design, recipe)
        fields, outputs, dimensions = len(design.layout.fields), len(design.outputs), len(self.grid)
        moments = inner_moments(design.window, _BEATS)
        self.beats, self.per_beat = len(moments), -(-design.window // len(moments))
        self.derivatives, self.jet_variables = SmoothedDerivatives(design, moments), field_jet_variables(design)
        balance = EquationResidual.of(design, _BEATS)
        self.balance = balance if balance and not balance.needs_time and balance.variables else None
        self.local = [v for v in self.balance.variables if not any(v.orders)] if self.balance else []
        time = symbol(str(design.layout.time))
        self.timed = any(r.residual.has(time) and time.name not in r.fixed for r in design.statement.relations)

        mesh = np.meshgrid(*(np.linspace(-1.5, 1.5, size) for size in self.grid), indexing="ij")
        places = np.stack([*mesh, self.site_weights.numpy() == self.site_weights.numpy().flat[0]], -1)
        self.register_buffer("places", torch.tensor(places), persistent=False)
        for name in ("centres", "spreads"):
            self.register_buffer(name, torch.tensor(getattr(design, name))[None], persistent=False)
        for name, size in (
            ("slot_scales", len(self.jet_variables)),
            ("change_scales", 2 * fields),
            ("miss_scales", fields),
        ):
            self.register_buffer(name, torch.ones(size, dtype=torch.float64))

        common, guesses = fields * (self.per_beat + 2) + dimensions + 1, len(SMOOTHINGS) * len(self.local)
        inputs = common + fields + 2 * len(self.jet_variables) + guesses
        self.inverse_network = EncoderDecoder(generator, self.grid, inputs, 2 * outputs + guesses, recipe.widths[:4])
        self.trend, inputs = LinearTrend(design.shape), common + outputs + fields + 2 * self.timed
        self.forward_network = EncoderDecoder(generator, self.grid, inputs, fields * self.per_beat, recipe.widths[4:])

    @property
    def step_seconds(self) -> float:
        return 0.03 + 0.006 * self.rounds + (6e-6 * self.recipe.batch + 3e-6 * self.rounds) * math.prod(self.grid)

    def prepare(self, examples: WindowDataset, generator: np.random.Generator, steps: int) -> None:
        def pair() -> tuple[Tensor, Tensor]:
            drawn, future = examples.with_future(generator, "training", _PAIRS, self.design.window)
            return self.standardised(self.tensor(drawn.frames)), self.standardised(self.tensor(future))

        def typical(values: Tensor) -> Tensor:
            """The median over windows of each channel's RMS."""
            return values.square().flatten(1, -2).mean(1).sqrt().median(0).values.clamp(min=1e-14)

        self.trend.fit(pair() for _ in range(min(max(steps // 8, 8), 200)))
        frames, future = pair()
        self.miss_scales = typical(future - self.trend(frames))
        self.change_scales = torch.cat([typical(part) for part in self._changes(frames)])
        if self.jet_variables:
            self.slot_scales = typical(self._jet_variables(frames * self.deviations + self.means, len(SMOOTHINGS) - 1))

    def _changes(self, standardised: Tensor) -> tuple[Tensor, Tensor]:
        """What varies within the window, and the fine detail of its mean."""
        level = standardised.mean(1, keepdim=True)
        return standardised - level, level - blurred(level, range(2, level.ndim - 1), 1.0)

    def _jet_variables(self, frames: Tensor, smoothing: int) -> Tensor:
        return torch.stack([self.derivatives(frames, jet, smoothing) for jet in self.jet_variables], -1)

    def _inputs(self, standardised: Tensor, *more: Tensor) -> Tensor:
        """The frames of each beat as channels, and further ones, each as (batch, beats or 1, *grid, channels)."""
        changes = zip(self._changes(standardised), self.change_scales.chunk(2))
        change, detail = (_bounded(values / scales) for values, scales in changes)
        picks = torch.arange(self.beats * self.per_beat, device=change.device).clamp(max=self.design.window - 1)
        folded = change[:, picks].unflatten(1, (self.beats, -1)).movedim(2, -2).flatten(-2)
        parts = [folded, detail, standardised.mean(1, keepdim=True), self.places[None, None], *more]
        return as_images(torch.cat([part.float().expand(*folded.shape[:-1], -1) for part in parts], -1))

    def _everywhere(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), *[1] * (1 + len(self.grid)), -1)

    def _local_guesses(self, frames: Tensor) -> list[Tensor]:
        """For each smoothing, the value of each unknown that balances the equations at each place, standardised."""
        assert self.balance
        unknowns, guesses = self.design.statement.unknowns, []
        middles = {name: float(from_band(unknowns[name], np.zeros(()))) for name in self.balance.unknowns}
        values = {name: frames.new_full((1, *self.design.shapes[name]), middle) for name, middle in middles.items()}
        for smoothing in range(len(SMOOTHINGS)):
            imbalance = self.balance(self.balance.measured(frames, smoothing), smoothing, values, None)
            for variable in self.local:
                slope = imbalance.slopes[variable]
                power = slope.square().sum(1)
                change = -(slope * imbalance.residuals).sum(1) / (power + 1e-300)
                guesses.append(self._standardised_guess(variable, middles[variable.name], change))
        return guesses

    def _standardised_guess(self, variable: UnknownTerm, middle: float, change: Tensor) -> Tensor:
        unknown, index = self.design.statement.unknowns[variable.name], list(self.design.outputs).index(variable.name)
        values = (middle + change).clamp(*from_band(unknown, np.array([-_BEYOND, _BEYOND])).tolist())
        centre, spread = (self.as_maps(vector)[..., index] for vector in (self.centres, self.spreads))
        return ((to_band(unknown, values) - centre) / spread).clamp(-4, 4)[..., None].float()

    def estimate(self, frames: Tensor) -> Prediction:
        standardised, outputs = self.standardised(frames), len(self.design.outputs)
        levels = noise_level(standardised, self.design.smooth_axes)
        guesses = self._local_guesses(frames) if self.balance else []
        measured = [_bounded(self._jet_variables(frames, s) / self.slot_scales) for s in (0, 2) if self.jet_variables]
        inputs = self._inputs(standardised, self._everywhere(roughness(levels)), *measured, *guesses)
        images, features = self.inverse_network(inputs)
        maps, errors, gates = self.as_frames(images.mean(1, keepdim=True))[:, 0].tensor_split(
            (outputs, 2 * outputs), -1
        )
        parts = list(maps.unbind(-1))
        for number, guess in enumerate(guesses):
            index = list(self.design.outputs).index(self.local[number % len(self.local)].name)
            parts[index] = parts[index] + gates[..., number] * guess[:, -1, ..., 0]
        return Prediction(
            self.as_vectors(torch.stack(parts, -1)), error_from(self.as_vectors(errors)), features, levels
        )

    def _rolled(self, frames: Tensor, rounds: int, starts: Tensor, vectors: Tensor) -> Tensor:
        """Standardised."""
        layout, window = self.design.layout, self.design.window
        windows, maps = [self.standardised(frames)], self.as_maps(vectors)[:, None]
        for number in range(rounds):
            trend = self.trend(windows[-1])
            drift = (trend[:, -1:] - windows[-1].mean(1, keepdim=True)) / self.change_scales.chunk(2)[0]
            more = [maps, _bounded(drift)]
            if self.timed:
                share = (starts - layout.times[0] + number * window * layout.dt) / (layout.times[-1] - layout.times[0])
                more.append(self._everywhere(torch.stack([(3 * share - 1.5).nan_to_num(0), share.isfinite()], 1)))
            misses = self.as_frames(self.forward_network(self._inputs(windows[-1], *more))[0])
            misses = misses.unflatten(-1, (self.per_beat, -1)).movedim(-2, 2).flatten(1, 2)[:, :window]
            windows.append(trend + misses * self.miss_scales)
        return torch.cat(windows[1:], 1)

    def forecast(self, frames: Tensor, rounds: int, starts: Tensor, estimates: Tensor | None) -> Tensor:
        estimates = self.estimate(frames).values if estimates is None else estimates
        return self._rolled(frames, rounds, starts, estimates) * self.deviations + self.means

    def minibatch(
        self, examples: WindowDataset, generator: np.random.Generator, part: Split, processes: int = 1
    ) -> Minibatch:
        """Most roll-outs are short, which costs less. Half are not told their start."""
        rounds = 1 + int(self.rounds * generator.random() ** 3) if part == "training" else self.rounds
        drawn = examples.draw(generator, part, in_multiples(self.recipe.batch - _ROLLED, processes))
        count = in_multiples(_ROLLED, processes)
        rolled, future = examples.with_future(generator, part, count, rounds * self.design.window)
        starts = np.where(generator.random(count) < 0.5, rolled.times, np.nan)
        return tuple(map(self.tensor, (drawn.frames, drawn.answers, rolled.frames, rolled.answers, starts, future)))

    def _attempt(self, *minibatch: Tensor) -> tuple[Prediction, Tensor, Tensor]:
        frames, answers, rolled, rolled_answers, starts, future = minibatch
        guess, rounds = self.estimate(torch.cat([frames, rolled])), future.shape[1] // self.design.window
        misses = self._rolled(rolled, rounds, starts, guess.values[len(frames) :].detach()) - self.standardised(future)
        return guess, torch.cat([answers, rolled_answers]), misses / (rounds * self.miss_scales)

    def validation_errors(self, *minibatch: Tensor) -> Tensor:
        guess, answers, misses = self._attempt(*minibatch)
        return torch.stack([self.absolute_error(guess, answers), self.split_loss(misses).sqrt()])

    def forward(self, *minibatch: Tensor) -> Tensor:
        guess, answers, misses = self._attempt(*minibatch)
        forward = torch.stack([self.split_loss(miss[None]) for miss in misses])
        return self.likelihood_loss(guess, answers) + 0.3 * (forward + 1e-6).sqrt().mean()
