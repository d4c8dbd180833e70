"""What an identifier returns.

An identifier is a trained network that estimates a problem's unknowns (its targets) from a window: a few consecutive
time samples of the measured fields. It gives each as a share: the value mapped linearly, or by its logarithm, so that
the unknown's allowed range is [-1, 1]. `from_band` maps a share back, and `Unknown.band` is the range's middle and
half-width. A window is familiar if it is like the training data.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.special import ndtri

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError, suggestion
from pdsl.language.statement import Unknown
from pdsl.results.fit import quantile
from pdsl.solvers.batches.array_units import labelled
from pdsl.solvers.batches.draws import from_band
from pdsl.solvers.batches.points import Axes
from pdsl.solvers.identifiers.design import Design

if TYPE_CHECKING:
    import xarray

LEVELS = np.array([0.25, 0.5, 0.68, 0.8, 0.9, 0.95, 0.98, 0.99, 0.997])  # of confidence, at which bars are calibrated
NORMAL = ndtri((1 + LEVELS) / 2)  # the half-width of a normal interval at each level, in deviations


@dataclass(frozen=True, repr=False, eq=False)
class Estimates:
    """One unknown, for each window. A function has further axes, whose points are its `coordinates`."""

    unknown: Unknown
    coordinates: Axes
    _shares: Floats  # of its range, from -1 to 1
    _errors: Floats  # of the shares, as predicted, before calibration
    _factors: Floats  # (*windows, LEVELS): how many times wider than a normal interval one at that level must be

    @property
    def value(self) -> Floats:
        """The estimate in the unknown's own units, kept within its range."""
        return from_band(self.unknown, self._shares.clip(-1, 1))

    @property
    def stderr(self) -> Floats:
        """The standard error in the unknown's units, calibrated so that the 95% interval is 1.96 of these either side.

        It is infinite for an unfamiliar window.
        """
        slope = self.unknown.band[1] * (self.value if self.unknown.logarithmic else 1)
        return self._deviation(0.95) * slope

    def interval(self, level: float = 0.95) -> tuple[Floats, Floats]:
        """The lower and the upper bound, which hold the truth in that share of unseen runs."""
        reach = quantile(level) * self._deviation(level)
        return from_band(self.unknown, self._shares - reach), from_band(self.unknown, self._shares + reach)

    def __getitem__(self, windows: Any) -> "Estimates":
        parts = (np.asarray(part[windows]) for part in (self._shares, self._errors, self._factors))
        return Estimates(self.unknown, self.coordinates, *parts)

    def _deviation(self, level: float) -> Floats:
        """The standard deviation, in half ranges, of a normal error that has the calibrated interval at this level.

        The factors are interpolated linearly between the `LEVELS` at which they were calibrated.
        """
        factors = self._factors @ np.array([np.interp(level, LEVELS, row) for row in np.eye(len(LEVELS))])
        return self._errors * np.reshape(factors, np.shape(factors) + (1,) * len(self.coordinates))

    def __repr__(self) -> str:
        if not self._shares.ndim:
            return f"{self.unknown.name} = {self.value:.6g} ± {self.stderr:.2g}"
        is_inside = ~np.isnan(self._shares) | np.isnan(self._shares).all()
        values = self.value[is_inside]
        summary = f"from {values.min():.4g} to {values.max():.4g}, typically ± {np.median(self.stderr[is_inside]):.2g}"
        return f"{self.unknown.name} {summary}, in an array of {self._shares.shape}"


@dataclass(frozen=True, repr=False, eq=False)
class Identification(Mapping[str, Estimates]):
    """The estimates by name. `doubts` says why a window is unlike the training data, and is empty if it is not."""

    _estimates: Mapping[str, Estimates]
    doubts: np.ndarray
    start: Floats | None  # each window's first time, where that is known
    _design: Design

    @property
    def familiar(self) -> np.ndarray:
        """Which windows are like the training data, so that their error bars hold."""
        return np.asarray(self.doubts == "", bool)

    def __getitem__(self, name: str) -> Estimates:
        if name not in self._estimates:
            raise _NotATarget(f"'{name}' is not among the targets, {', '.join(self)}.{suggestion(str(name), self)}")
        return self._estimates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._estimates)

    def __len__(self) -> int:
        return len(self._estimates)

    def warnings(self) -> list[str]:
        """A sentence for each reason why some windows are not familiar."""
        reasons, counts = np.unique(self.doubts[~self.familiar], return_counts=True)
        return [f"Not to be trusted, in {n} of {self.doubts.size} windows: {why}." for why, n in zip(reasons, counts)]

    def to_xarray(self) -> "xarray.Dataset":
        """Each target, its standard error as `k_stderr`, and `familiar` as 1 or 0."""
        import xarray

        leading = [*(f"batch{axis or ''}" for axis in range(self.doubts.ndim - 1)), "window"][: self.doubts.ndim]
        data = xarray.Dataset({} if self.start is None else {"window_start": (leading, self.start)})
        meanings = {"window_start": str(self._design.layout.time)}
        for name, estimates in self.items():
            meanings |= {f"{name}_stderr": name, **dict(zip(estimates.coordinates, estimates.unknown.of))}
            data = data.assign_coords(estimates.coordinates)
            data[name] = [*leading, *estimates.coordinates], estimates.value
            data[f"{name}_stderr"] = data[name].dims, estimates.stderr
        data = data.assign(familiar=(leading, self.familiar.astype(np.int8)))
        return labelled(self._design.statement, data, meanings)

    def __repr__(self) -> str:
        return "\n".join([*map(repr, self.values()), *self.warnings()])


class _NotATarget(ProblemError, KeyError):
    """A KeyError too, so that `in` and `get` work as for any mapping."""

    __str__ = ProblemError.__str__
