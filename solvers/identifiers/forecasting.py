"""The default coupled ConvLSTMs: the guided inverse network, and a forward one that is given its estimates.

A frame is the fields on the grid at one time, a site is a grid point, and a window is a few consecutive frames. The
baseline of the next window is a linear extrapolation (the trend), plus what that misses of the mean training run. The
forward network predicts what the baseline misses, and a roll-out repeats that for some rounds. `answers` are the true
unknowns, standardised.

Where the trend fails on nonlinear equations, the baseline is persistence: the trend's first frame, held for the window.
A trend carries each of the network's errors on as a slope, and its own errors are harder to learn than the dynamics.
"""

import math

import numpy as np
import torch
from torch import Tensor

from pdsl.language.eigenvalues import is_linear
from pdsl.language.symbols import symbol
from pdsl.solvers.identifiers.coupled import Coupled
from pdsl.solvers.identifiers.dataset import Split, WindowDataset
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.encoder_decoder import EncoderDecoder
from pdsl.solvers.identifiers.guided import UNIT_REACH, GuidedInverse, bounded, typical_sizes
from pdsl.solvers.identifiers.learner import Minibatch, NetworkOutput, Recipe, in_multiples
from pdsl.solvers.identifiers.trend import LinearTrend

_ROLLED_OUT = 4  # windows of a batch that also train the forward network, which costs far more for each
_TREND_WINDOWS = 32  # in each batch that the trend is fitted to
_TREND_BATCHES = (8, 200)  # the least and the most
_STEPS_PER_TREND_BATCH = 8  # of training, so that the fit takes a small part of the budget
_FORWARD_WEIGHT = 0.3  # in the loss: the estimates matter more than the forecast
_ROOT_FLOOR = 1e-6  # keeps the slope of a root finite at zero
_UNTIMED_SHARE = 0.5  # of roll-outs are not told their start, as users may not give one

# From persistence the network learns all but about 4% of the change in so many steps, and from the trend it halves the
# trend's error. So persistence is the better start if the trend leaves more than about twice that share.
_STEPS_FOR_PERSISTENCE = 200
_FAILING_TREND = 0.08

# Seconds that the forward network adds to a training step on a slow core, as measured, for each possible round.
_ROUND_SECONDS = 0.007
_SITE_SECONDS = 7e-6


class PhysicsGuided(GuidedInverse, Coupled):
    """The inverse network reads the measured window. Its estimate goes to the forward one, with the frames."""

    miss_scales: Tensor
    mean_run_gain: Tensor  # on what the trend misses of the mean run
    persistence: Tensor  # one if that is the baseline, and else zero. As a number it needs no branch on a device.
    leads: Tensor  # of each frame of a window, with a mean of one

    def __init__(self, design: Design, recipe: Recipe, generator: torch.Generator) -> None:
        """Builds the forward network from the recipe's last four widths. `timed` says whether the data vary in time."""
        super().__init__(design, recipe, generator)
        fields = len(design.layout.fields)
        time = symbol(str(design.layout.time))
        self.timed = any(r.residual.has(time) and time.name not in r.fixed for r in design.statement.relations)
        self.register_buffer("miss_scales", torch.ones(fields, dtype=torch.float64))
        self.register_buffer("mean_run_gain", torch.ones(1, dtype=torch.float64))
        self.register_buffer("persistence", torch.zeros(1, dtype=torch.float64))
        leads = torch.arange(1, 2 * design.window, 2, dtype=torch.float64) / design.window
        self.register_buffer("leads", leads.reshape(-1, *[1] * len(design.layout.frame)), persistent=False)
        self.trend = LinearTrend(design.shape)
        inputs = self.common_channels + len(design.outputs) + fields + 2 * self.timed
        outputs = fields * self.frames_per_step
        self.forward_network = EncoderDecoder(generator, self.grid, inputs, outputs, recipe.widths[4:])

    @property
    def step_seconds(self) -> float:
        """The time of a training step on a slow core, predicted from sizes, to turn a budget into a count of steps."""
        return super().step_seconds + self.rounds * (_ROUND_SECONDS + _SITE_SECONDS * math.prod(self.grid))

    def prepare(self, examples: WindowDataset, generator: np.random.Generator, steps: int) -> None:
        """Fits the baseline by least squares, chooses it or persistence, and measures the scale of what it misses."""

        def pair(part: Split, count: int = _TREND_WINDOWS, rounds: int = 1) -> tuple[Tensor, Tensor]:
            drawn, future = examples.with_future(generator, part, count, rounds * self.design.window)
            return self.standardised(self.tensor(drawn.frames)), self.standardised(self.tensor(future))

        super().prepare(examples, generator, steps)
        self.trend.fit(pair("training") for _ in range(np.clip(steps // _STEPS_PER_TREND_BATCH, *_TREND_BATCHES)))
        frames, future = pair("validation")  # since the mean run holds a part of any noise in the training runs
        misses = future - self.trend(frames)
        firsts = self._first_frames(frames)
        usual = self._usual_misses(firsts)
        self.mean_run_gain = ((misses * usual).sum() / usual.square().sum()).nan_to_num(0).clamp(0, 1)[None]
        is_nonlinear = not all(is_linear(equation.residual) for equation in self.design.statement.equations)
        if is_nonlinear and steps >= _STEPS_FOR_PERSISTENCE:
            self.persistence.fill_(self._trend_fails(*pair("validation", self.recipe.batch, self.rounds)))
        self.miss_scales = typical_sizes(future - self._baseline(frames, firsts))

    def _trend_fails(self, standardised: Tensor, future: Tensor) -> bool:
        """Whether the error of the trend's own roll-out grows by over `_FAILING_TREND` of what persistence's does."""
        firsts = self._first_frames(standardised)
        windows = [standardised]
        for number in range(self.rounds):
            windows.append(self._baseline(windows[-1], firsts + number * self.design.window))
        trend = torch.cat(windows[1:], 1)
        # The error of the first frame is mostly noise, which neither can help.
        floor, of_trend, of_persistence = (
            misses.square().mean().sqrt()
            for misses in (future[:, :1] - trend[:, :1], future - trend, future - trend[:, :1])
        )
        return not of_trend - floor <= _FAILING_TREND * (of_persistence - floor)  # also if the trend overflows

    def _baseline(self, standardised: Tensor, firsts: Tensor) -> Tensor:
        """The next window without the network, after windows that start at these frames of the mean run."""
        trend = self.trend(standardised) + self.mean_run_gain * self._usual_misses(firsts)
        return trend.lerp(trend[:, :1], self.persistence)

    def _first_frames(self, standardised: Tensor) -> Tensor:
        """The frame of the mean run at which each window starts."""
        return self.mean_run.first_frames(standardised, self.noise_levels(standardised))

    def _usual_misses(self, firsts: Tensor) -> Tensor:
        """What the trend misses of the mean run, from the windows that start at these frames."""
        firsts = firsts.clamp(max=len(self.mean_run.frames) - 2 * self.design.window)
        return self.mean_run.windows(firsts + self.design.window) - self.trend(self.mean_run.windows(firsts))

    def _roll_out(self, frames: Tensor, rounds: int, starts: Tensor, vectors: Tensor) -> Tensor:
        """That many standardised windows that follow the frames: each is the baseline plus the network's correction.

        `vectors` are the inverse network's standardised estimates, and `starts` the windows' first times, or NaN. A
        problem that depends on time also gets two channels: the time within the run, and whether that is known.
        """
        layout = self.design.layout
        window = self.design.window
        windows = [self.standardised(frames)]
        maps = self.as_maps(vectors)[:, None]
        firsts = self._first_frames(windows[0])
        scales = self.miss_scales * (1 + self.persistence * (self.leads - 1))  # what persistence misses grows steadily
        for number in range(rounds):
            baseline = self._baseline(windows[-1], firsts)
            drift = (baseline[:, -1:] - windows[-1].mean(1, keepdim=True)) / self.change_scales.chunk(2)[0]
            more = [maps, bounded(drift)]
            if self.timed:
                share = (starts - layout.times[0] + number * window * layout.dt) / (layout.times[-1] - layout.times[0])
                clock = (2 * UNIT_REACH * share - UNIT_REACH).nan_to_num(0)
                more.append(self._uniform_maps(torch.stack([clock, share.isfinite()], 1)))
            misses = self.as_frames(self.forward_network(self._inputs(windows[-1], firsts, *more))[0])
            misses = misses.unflatten(-1, (self.frames_per_step, -1)).movedim(-2, 2).flatten(1, 2)[:, :window]
            windows.append(baseline + misses * scales)
            firsts = firsts + window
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
