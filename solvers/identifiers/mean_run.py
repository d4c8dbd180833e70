"""The mean of the training runs, which holds what is known beforehand: the initial state and the conditions.

A window's departure from it at the same time is its anomaly, as in forecasting the weather. That is the part that the
unknowns decide, and it may be far smaller than the fields. A frame is the standardised fields on the grid at one time,
a site is a grid point, and a window is a few consecutive frames, as (batch, frames, *grid, fields).
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from pdsl.solvers.identifiers.design import Design

_LEAST_DEVIATION = 1e-4  # of a standardised field: the runs are simulated no more closely


class MeanRun(nn.Module):
    """Finds at which frame of the mean run a window starts, and gives the mean run from there."""

    frames: Tensor
    site_variances: Tensor  # among the runs, over all times
    frame_variances: Tensor  # among the runs, over all sites, as (times, fields)

    def __init__(self, design: Design) -> None:
        """All are zero until `fit`."""
        super().__init__()
        self.window = design.window
        times = len(design.layout.times)
        frame = design.layout.frame
        shapes = {"frames": (times, *frame), "site_variances": frame, "frame_variances": (times, frame[-1])}
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def fit(self, runs: Iterable[Tensor]) -> None:
        """Takes the means and variances of whole runs, by Welford's recurrence."""
        means = torch.zeros_like(self.frames)
        squares = torch.zeros_like(self.frames)
        for count, run in enumerate(runs, 1):
            departure = run - means
            means += departure / count
            squares += departure * (run - means)
        self.frames = means
        self.site_variances = squares.mean(0) / count
        self.frame_variances = squares.flatten(1, -2).mean(1) / count

    def first_frames(self, windows: Tensor, noise: Tensor) -> Tensor:
        """The number of the frame at which each window most likely starts. `noise` is its level, as (batch, fields).

        It is weighted least squares on the window's mean, so the sites that are alike in all runs count most.
        """
        candidates = self.frames.flatten(1).unfold(0, self.window, 1).mean(-1)  # of the window at each start
        noise = noise.reshape(len(noise), *[1] * (self.frames.ndim - 2), -1)
        weights = (self.site_variances + noise.square() / self.window + _LEAST_DEVIATION**2).reciprocal().flatten(1)
        distances = weights @ candidates.square().T - 2 * (weights * windows.mean(1).flatten(1)) @ candidates.T
        return distances.argmin(1)

    def _numbers(self, firsts: Tensor) -> Tensor:
        """The frames of the windows that start at these. Past the run's end, the last window stands in."""
        offsets = torch.arange(self.window, device=firsts.device)
        return firsts.clamp(max=len(self.frames) - self.window)[:, None] + offsets

    def windows(self, firsts: Tensor) -> Tensor:
        """The mean run's windows that start at these frames."""
        return self.frames[self._numbers(firsts)]

    def anomalies(self, windows: Tensor, firsts: Tensor) -> Tensor:
        """The windows' departures from the mean run, over the usual size of those at that time."""
        sizes = (self.frame_variances[self._numbers(firsts)].mean(1) + _LEAST_DEVIATION**2).sqrt()
        return (windows - self.windows(firsts)) / sizes.reshape(len(sizes), *[1] * (windows.ndim - 2), -1)
