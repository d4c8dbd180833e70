"""A trained network with its problem, its scales and its calibration.

The network estimates the problem's unknowns (its targets) from a window: a fixed number of consecutive frames, or time
samples, of the fields. `design` holds the shapes and scales. Its outputs are shares: values scaled so that each
unknown's range is [-1, 1]. A window is familiar if the `detector` finds it like the training data, and otherwise has a
doubt: the reason as text. To refine an answer is to fit it to the equations. A start is a window's first time.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.results.files import FilePath, checked_output
from pdsl.solvers.batches.array_units import in_problem_units
from pdsl.solvers.batches.draws import from_band
from pdsl.solvers.batches.layout import whole_number
from pdsl.solvers.batches.process_group import is_first
from pdsl.solvers.batches.runs import sliding
from pdsl.solvers.computing import computing_on
from pdsl.solvers.identifiers.answers import Estimates, Identification
from pdsl.solvers.identifiers.calibration import Calibration, chunk_size, is_tested_by_the_equations, residual_of
from pdsl.solvers.identifiers.coupled import Coupled
from pdsl.solvers.identifiers.derivatives import SMOOTHINGS
from pdsl.solvers.identifiers.design import Design
from pdsl.solvers.identifiers.equation_residual import EquationResidual
from pdsl.solvers.identifiers.learner import Learner
from pdsl.solvers.identifiers.measurements import Measurements, read_measurements, wrong_shape
from pdsl.solvers.identifiers.out_of_distribution import Inference, OutOfDistributionDetector, infer
from pdsl.solvers.identifiers.refinement import Refiner
from pdsl.solvers.identifiers.storage import read_identifier, write_identifier

_OTHER_TIMES = "it lies outside the times of the training runs, and the problem depends on time"


@dataclass(frozen=True, repr=False, eq=False)
class Identifier:
    """A trained network that estimates unknowns, with calibrated error bars, from measurements.

    `report` has the counts of its training, and its errors on unseen runs.
    """

    learner: Learner
    calibration: Calibration
    detector: OutOfDistributionDetector
    report: Mapping[str, Any]

    @property
    def design(self) -> Design:
        return self.learner.design

    @computing_on()
    def identify(self, windows: Any, refine: bool = False, start: Any = None) -> Identification:
        """The targets for each window of (batch, window, *places, fields), or for a single one.

        `refine` also fits them to the equations. `start` is the windows' first time, if not the data's own.
        """
        record = self._whole_windows(windows, " Use 'track' for a longer record.")
        return self._identify(record.values, self._starts(record, start), refine)

    @computing_on()
    def track(self, record: Any, stride: int = 1, refine: bool = False, start: Any = None) -> Identification:
        """The targets for a window that slides along (times, *places, fields), by `stride` frames at a time."""
        design = self.design
        if design.layout.time is None:
            raise ProblemError("this identifier reads a steady state, so there is nothing to track. Use 'identify'.")
        found = read_measurements(self.design, record)
        axis = found.values.ndim - len(design.shape)
        if found.values.shape[axis] < design.window:
            raise ProblemError(f"the record has {found.values.shape[axis]} times, and a window has {design.window}.")
        windows = sliding(found.values, design.window, stride, axis)
        starts = self._starts(found, start)
        offsets = design.layout.dt * stride * np.arange(windows.shape[axis])
        starts = self._assumed(starts, windows.shape[:axis]) if refine else starts
        return self._identify(windows, None if starts is None else starts[..., None] + offsets, refine)

    @computing_on()
    def forecast(self, frames: Any, steps: int, start: Any = None, check: bool = True) -> Floats:
        """The frames that follow each window.

        An unfamiliar window is refused, as is a forecast past the end of the training runs, unless `check` is off.
        """
        design = self.design
        learner = self.learner
        if design.layout.time is None:
            raise ProblemError("this identifier reads a steady state, so there is nothing to forecast.")
        if not isinstance(learner, Coupled):
            raise ProblemError(f"'{learner.recipe.name}' has no forward network. Train 'convlstm' to forecast.")
        steps = whole_number("steps", steps, 1, len(design.layout.times) - design.window)
        record = self._whole_windows(frames)
        starts = self._starts(record, start)
        if check and starts is not None:
            self._check_horizon(starts, steps)
        batch = record.values.shape[: -len(design.shape)]
        result = np.empty((math.prod(batch), steps, *design.layout.frame))
        with torch.no_grad():
            for chunk, some, times in self._chunks(record.values, starts, chunk_size(design)):
                inference = self._infer(some, times) if check else None
                if inference and any(doubts := self.detector.doubts(inference)):
                    number = int(np.argmax(doubts != ""))
                    raise ProblemError(
                        f"window {chunk.start + number} gets no forecast: {doubts[number]}. With check=False it gets "
                        "one, which may be far off."
                    )
                times = np.full(len(some), np.nan) if times is None else times
                known = learner.tensor((inference.shares - design.centres) / design.spreads) if inference else None
                rolled = learner.forecast(
                    learner.tensor(some), math.ceil(steps / design.window), learner.tensor(times), known
                )
                result[chunk] = rolled[:, :steps].cpu().numpy()
        result[:, :, ~design.is_inside] = np.nan
        return result.reshape(*batch, *result.shape[1:])

    @computing_on()
    def regress(self, windows: Any, smoothing: int = 0, start: Any = None) -> dict[str, Floats]:
        """A baseline with no network and no error bars: least squares on differences, smoothed by 0, 1 or 2."""
        design = self.design
        record = self._whole_windows(windows)
        smoothing = whole_number("smoothing", smoothing, 0, len(SMOOTHINGS) - 1)
        batch = record.values.shape[: -len(design.shape)]
        starts = self._starts(record, start)
        chunks = self._chunks(record.values, starts, chunk_size(design))
        shares = np.concatenate([self._refiner.unaided(f, self._assumed(t, len(f)), smoothing) for _, f, t in chunks])
        return {
            name: from_band(design.statement.unknowns[name], self._output(shares, name, batch))
            for name in design.targets
        }

    def save(self, path: FilePath) -> None:
        """Writes the identifier to a NetCDF file. Under torchrun, only the first process writes."""
        if is_first():
            target = checked_output(path, [".nc"], self.learner.design.statement.inputs)
            write_identifier(target, self.learner, self.calibration, self.detector, self.report)

    @classmethod
    def load(cls, path: FilePath, device: str = "cpu") -> "Identifier":
        with computing_on():
            return cls(*read_identifier(path, device))

    def __repr__(self) -> str:
        design = self.design
        report = self.report
        places = "".join(f", {count} along {name}" for name, count in design.layout.places.items())
        errors = ", ".join(f"{name} {error:.2%}" for name, error in report["errors"].items())
        when = f"at {design.window} times {design.layout.dt:g} apart" if design.layout.time else "in a steady state"
        return (
            f"Identifier '{self.learner.recipe.name}': reads {', '.join(design.layout.fields)} {when}{places}\n"
            f"Trained for {report['steps']:,} steps on {report['runs']:,} runs, in {report['seconds']:.0f} s\n"
            f"Mean error on unseen runs with the training's noise, as a share of the range: {errors}"
        )

    @cached_property
    def _residual(self) -> EquationResidual | None:
        """The equations' residual on a window's own values, or None if it cannot be evaluated."""
        return residual_of(self.design)

    @cached_property
    def _refiner(self) -> Refiner:
        return Refiner(self.learner, self._residual, self.calibration, self.detector)

    def _check_horizon(self, starts: Floats, steps: int) -> None:
        """Refuses a forecast that passes the end of the training runs, of which the network knows nothing.

        A start that is itself outside them is on another clock. That matters only if the problem is driven.
        """
        design = self.design
        is_on_our_clock = design.is_driven | ~design.leaves_the_runs(starts, 1)
        if (is_on_our_clock & design.leaves_the_runs(starts, design.window + steps)).any():
            first, last = design.layout.times[[0, -1]]
            raise ProblemError(
                f"the forecast would leave the training runs, which span {design.layout.time} = {first:g} to {last:g}. "
                "With check=False it is made, and may be far off."
            )

    def _doubts(self, inference: Inference, starts: Floats | None) -> np.ndarray:
        """Why each window is unlike the training data, or no text."""
        design = self.design
        doubts = self.detector.doubts(inference)
        # Where the equations test the answer, they do so at the window's own time.
        if starts is not None and design.is_driven and not is_tested_by_the_equations(design, self._residual):
            doubts[design.leaves_the_runs(starts, design.window)] = _OTHER_TIMES
        return doubts

    def _output(self, vectors: Floats, name: str, batch: tuple[int, ...]) -> Floats:
        """One output of each vector, as (*batch, *its axes). It is NaN outside the shape."""
        design = self.design
        return design.within_shape(name, design.part(vectors, name).reshape(batch + design.shapes[name]))

    def _whole_windows(self, source: Any, advice: str = "") -> Measurements:
        """The measurements, which must be exactly one window long. `advice` is for longer ones."""
        record = read_measurements(self.design, source)
        if (length := record.values.shape[-len(self.design.shape)]) != self.design.window:
            raise wrong_shape(self.design, record.values.shape, advice * (length > self.design.window))
        return record

    def _starts(self, record: Measurements, start: Any) -> Floats | None:
        """The first time of each window or record: the user's `start`, or else the data's own, or None."""
        if (start := record.start if start is None else start) is None:
            return None
        try:
            starts = in_problem_units(self.design.statement, str(self.design.layout.time), start)
            starts = np.broadcast_to(starts, record.values.shape[: -len(self.design.shape)])
        except (TypeError, ValueError):
            starts = np.array(np.nan)
        if not np.isfinite(starts).all():
            raise ProblemError("start is the first time of the windows: one number, or one for each.")
        return starts

    def _assumed(self, starts: Floats | None, shape: Any) -> Floats:
        """The `starts`, or if there are none the first time of the training runs, in an array of that shape.

        If that is wrong and matters, the window fails the check against the equations.
        """
        return np.full(shape, self.design.layout.times[0]) if starts is None else starts

    def _chunks(
        self, windows: Floats, starts: Floats | None, size: int
    ) -> Iterator[tuple[slice, Floats, Floats | None]]:
        """Yields a slice of the flattened batch, with its windows and their starts. Refuses missing values.

        It copies only `size` windows at a time, since they may be a view of a long record.
        """
        windows = windows[None]
        batch = windows.shape[: -len(self.design.shape)]
        if not math.prod(batch):
            raise ProblemError("there are no windows.")
        for first in range(0, math.prod(batch), size):
            chunk = slice(first, min(first + size, math.prod(batch)))
            whole = math.prod(batch) <= size
            picked = windows if whole else windows[np.unravel_index(np.arange(chunk.start, chunk.stop), batch)]
            some = self.design.extended(np.asarray(picked, float).reshape(-1, *self.design.shape))
            if not np.isfinite(some).all():
                window, frame, *_, field = np.argwhere(~np.isfinite(some))[0]
                raise ProblemError(
                    f"window {first + window} has no finite value of {self.design.layout.fields[field]} in frame "
                    f"{frame}. An identifier needs every value; 'solve' does not."
                )
            yield chunk, some, None if starts is None else starts.flat[chunk]

    def _infer(self, frames: Floats, starts: Floats | None) -> Inference:
        """Runs the network on the windows, in chunks that stay in the cache."""
        size = chunk_size(self.design)
        parts = [slice(first, first + size) for first in range(0, len(frames), size)]
        inferences = [
            infer(self.learner, self._residual, frames[p], None if starts is None else starts[p]) for p in parts
        ]
        return inferences[0] if len(parts) == 1 else Inference.joined(inferences)

    def _identify(self, windows: Floats, starts: Floats | None, refine: bool) -> Identification:
        """The calibrated answers for windows with any leading axes. Only familiar ones are refined.

        An unfamiliar window gets infinite errors. `factors` widen the network's error bars, for each target and level
        of confidence, as calibration found for windows with that much noise.
        """
        design = self.design
        calibration = self.calibration
        batch = windows.shape[: -len(design.shape)]
        parts = []
        assumed = self._assumed(starts, batch) if refine else starts
        size = self._refiner.chunk_size if refine else chunk_size(design)
        with torch.inference_mode(), np.errstate(all="ignore"):
            for _, frames, times in self._chunks(windows, assumed, size):
                inference = self._infer(frames, times)
                doubts = self._doubts(inference, times)
                factors = calibration.factors[calibration.classes(inference.levels)]
                if refine and times is not None and (sound := doubts == "").any():
                    own = Inference(*(values[sound] for values in vars(inference).values()))
                    better = self._refiner(frames[sound], times[sound], own)
                    inference.shares[sound], inference.errors[sound], factors[sound], doubts[sound] = better
                parts.append(
                    (inference.shares, np.where(doubts[:, None] == "", inference.errors, np.inf), factors, doubts)
                )
        shares, errors, factors, doubts = parts[0] if len(parts) == 1 else map(np.concatenate, zip(*parts))
        estimates = {
            name: Estimates(
                design.statement.unknowns[name],
                design.outputs[name],
                self._output(shares, name, batch),
                self._output(errors, name, batch),
                factors[:, number].reshape(*batch, -1),
            )
            for number, name in enumerate(design.targets)
        }
        return Identification(estimates, doubts.reshape(batch), starts, design)
