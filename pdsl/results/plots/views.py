"""A quantity with some coordinates fixed, and the choice of values at which to show the others."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import If, JetVariable
from pdsl.results.readings.expression import SolvedExpression
from pdsl.results.sampling import axes_for, open_mesh

_EARLY = 0.005  # of the time span
_EARLY_SHARE = 0.5  # of a curve's whole variation


@dataclass(frozen=True)
class View:
    quantity: SolvedExpression
    fixed: Mapping[str, float]
    in_decades: ClassVar[bool] = False  # whether its colours go by logarithms

    @property
    def statement(self) -> Statement:
        return self.quantity.solution.statement

    @property
    def label(self) -> str:
        return self.quantity.text

    @property
    def free(self) -> tuple[str, ...]:
        """Space first, then time, then families: the order in which they are given an axis of the picture."""
        order = (*self.statement.space, TIME, *self.statement.family)
        return tuple(name for name in order if name in self.quantity.coordinates and name not in self.fixed)

    def at(self, place: Mapping[str, float]) -> Self:
        return replace(self, fixed={**self.fixed, **place})

    def axes(self, fineness: int = 2) -> dict[str, Floats]:
        quantity = self.quantity
        return axes_for(self.statement, quantity.solution.fields, self.free, quantity.expression, fineness)

    def values(self, axes: Mapping[str, Floats]) -> Floats:
        values = self.quantity(**self.fixed, **open_mesh(axes))
        return np.where(np.isfinite(values), values, np.nan)

    def stations(self, name: str, count: int) -> list[float]:
        """Round values of a coordinate at which to cut. In time, they crowd where the quantity changes."""
        lower, upper = self.statement.domain[name]
        if name in self.statement.space:
            return _rounded(lower + (upper - lower) * (np.arange(count) + 0.5) / count, lower, upper)
        if name != TIME:
            return _rounded(np.linspace(lower, upper, count), lower, upper)
        axes = self.axes(fineness=1)
        values = np.moveaxis(self.values(axes), self.free.index(name), 0).reshape(len(axes[name]), -1)
        change = np.cumsum([0, *np.sqrt(np.nansum(np.diff(values, axis=0) ** 2, axis=1))])
        progress = 2 * change / (change[-1] or 1) + (axes[name] - lower) / (upper - lower)
        return _rounded(np.interp(np.linspace(0, progress[-1], count), progress, axes[name]), lower, upper)


class _TrueError(View):
    in_decades = True  # or one singular corner would hide all else


class _EstimatedError(View):
    in_decades = True

    @property
    def label(self) -> str:
        return f"estimated error of {self.quantity.text}"

    def axes(self, fineness: int = 1) -> dict[str, Floats]:
        return super().axes(fineness)

    def values(self, axes: Mapping[str, Floats]) -> Floats:
        errors = self.quantity.error(**self.fixed, **open_mesh(axes))
        return np.where(np.isfinite(errors), errors, np.nan)


def error_view(quantity: SolvedExpression, fixed: Mapping[str, float]) -> View:
    """The true error of a field that has an `exact`, and otherwise the estimate."""
    solution, name = quantity.solution, quantity.text
    if name in solution.statement.exact:
        gap = JetVariable(name).symbol - solution.statement.exact[name]
        return _TrueError(SolvedExpression(solution, f"true error of {name}", If(gap, gap, -gap)), fixed)
    if solution.companion is None:
        raise ProblemError("This attempt was never compared with another, so its error is unknown.")
    return _EstimatedError(quantity, fixed)


def logarithmic_times(views: Sequence[View]) -> Floats | None:
    """Times for a logarithmic axis, if a curve does much of its changing at the very start, as in stiff kinetics."""
    lower, upper = views[0].statement.domain[TIME]
    if not 0 <= lower < _EARLY * upper:
        return None
    times = np.geomspace(lower or 1e-14 * upper, upper, 1001)
    starts, early = [], False
    for view in views:
        change = np.cumsum([0, *np.abs(np.nan_to_num(np.diff(view.values({TIME: times}))))])
        if change[-1] > 0:
            starts.append(times[change.searchsorted(0.005 * change[-1])])
            early |= np.interp(_EARLY * upper, times, change) > _EARLY_SHARE * change[-1]
    return np.geomspace(min(starts), upper, 2001) if early else None


def _rounded(values: Floats, lower: float, upper: float) -> list[float]:
    gaps = np.minimum(np.diff(values, prepend=-np.inf), np.diff(values, append=np.inf))
    rounded = [round(float(v), -int(np.floor(np.log10(gap / 2)))) if gap > 0 else v for v, gap in zip(values, gaps)]
    return sorted(
        {float(v if v in (lower, upper) else np.clip(r, lower, upper)) + 0.0 for v, r in zip(values, rounded)}
    )
