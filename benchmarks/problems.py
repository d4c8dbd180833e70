"""The benchmark problems, the points at which every answer is read, and the one measure of error."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import qmc

from benchmarks import truths

UNIT = (0, 1)
PROBE_POINTS = 2**14  # Enough for over a hundred to fall in the front of Burgers' equation.


@dataclass(frozen=True)
class Problem:
    box: dict[str, tuple[float, float]]
    fields: tuple[str, ...]
    truth: Callable
    source: Callable | None = None  # The f of a problem laplace(u) = f with Dirichlet conditions.
    frames: int = 0  # Time steppers have no dense output, so they are read at the middles of this many intervals.

    @property
    def frame_times(self):
        return (np.arange(self.frames) + 0.5) * self.box["t"][1] / self.frames

    def probe(self):
        """Return points that cover the whole domain evenly, time included, one coordinate a row."""
        unit = qmc.Sobol(len(self.box), seed=0).random(PROBE_POINTS)
        points = qmc.scale(unit, *zip(*self.box.values())).T.copy()
        if self.frames:
            points[-1] = self.frame_times[(unit[:, -1] * self.frames).astype(int)]
        return points


def true_error(values, truth):
    """Return the worst field's RMS error over its RMS deviation from its mean. Each column is a field."""
    truth = truth.reshape(len(truth), -1)
    difference = np.reshape(values, truth.shape) - truth
    return float(np.max(np.sqrt(np.mean(difference**2, axis=0)) / truth.std(axis=0)))


PROBLEMS = {
    "poisson": Problem({"x": UNIT, "y": UNIT}, ("phi",), truths.poisson, truths.poisson_source),
    "laplace": Problem({"x": UNIT, "y": UNIT}, ("phi",), truths.laplace, truths.laplace_source),
    "poisson_5d": Problem({f"x{i}": UNIT for i in range(1, 6)}, ("u",), truths.poisson_5d, truths.poisson_5d_source),
    "lane_emden": Problem({"x": UNIT}, ("psi",), truths.lane_emden),
    "lotka_volterra": Problem({"t": (0, 10)}, ("r", "p"), truths.lotka_volterra),
    "heat_flux": Problem({"x": UNIT, "t": UNIT}, ("T",), truths.heat_flux),
    "wave": Problem({"x": UNIT, "t": UNIT}, ("u",), truths.wave),
    "burgers": Problem({"x": (-1, 1), "t": UNIT}, ("u",), truths.burgers, frames=25),
    "kdv": Problem({"x": (-1, 1), "t": UNIT}, ("u",), truths.kdv, frames=25),
    "heat_2d": Problem({"x": UNIT, "y": UNIT, "t": (0, 0.1)}, ("u",), truths.heat_2d, frames=25),
    "allen_cahn_2d": Problem({"x": UNIT, "y": UNIT, "t": (0, 4)}, ("u",), truths.allen_cahn_2d, frames=25),
    "gray_scott": Problem({"x": (-1, 1), "y": (-1, 1), "t": (0, 200)}, ("u", "v"), truths.gray_scott, frames=25),
    "turing": Problem({"x": UNIT, "y": UNIT, "t": UNIT}, ("u", "v"), truths.turing, frames=25),
    "nonlocal_allen_cahn": Problem(
        {"x": (-1, 1), "y": (-1, 1), "t": UNIT}, ("u",), truths.nonlocal_allen_cahn, frames=25
    ),
}
