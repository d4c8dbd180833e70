"""A quantity with some coordinates fixed, and the choice of values at which to show the others.

A map is a colour plot. A family is a coordinate that stands for a parameter. A shape is a domain that a grid would
misrepresent, and a tessellation is triangles that follow it. The companion is the second approximation from which
errors are estimated.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
import sympy
from numpy.typing import ArrayLike

from pdsl.fields.base import Floats
from pdsl.language.derived_units import with_unit
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import If, JetVariable, nonlocal_terms
from pdsl.results.data import SolutionData
from pdsl.results.readings.expression import SolvedExpression
from pdsl.results.readings.local_error import smooth_error
from pdsl.results.sampling import axes_for, open_mesh
from pdsl.results.tessellation import Tessellation, is_shape
from pdsl.results.vectors import VectorField, displacement_of, velocity_of

_ARGUMENT = re.compile(r"arg\((?:[^()]|\([^()]*\))*\)")
_PROBES = 25  # along each coordinate of a shape
_EARLY = 0.005  # of the time span
_EARLIEST = 1e-14  # of the time span: no step is shorter
_TIMES = 1001  # about one for each pixel
_UNSEEN = 0.005  # of a curve's whole variation: the axis starts once it has changed by so much
_EARLY_SHARE = 0.5  # of a curve's whole variation


@dataclass(frozen=True)
class View:
    """What one map or curve shows."""

    quantity: SolvedExpression
    fixed: Mapping[str, float]
    vector: VectorField | None = None  # drawn over the colours
    as_streamlines: bool = False
    displacement: VectorField | None = None  # moves the shape
    magnification: float | None = None  # of that displacement, if the user chose one
    in_decades: ClassVar[bool] = False  # whether its colours go by logarithms

    @property
    def statement(self) -> Statement:
        return self.quantity.solution.shown

    @property
    def label(self) -> str:
        return with_unit(self.statement, self.quantity.text)

    @property
    def free(self) -> tuple[str, ...]:
        """The coordinates that it varies along, in the order of the picture's axes: space, time, and then families."""
        order = (*self.statement.space, TIME, *self.statement.family)
        varying = set(self.quantity.coordinates)
        if self._needs_shape and varying & set(self.statement.space):
            varying |= set(self.statement.space)
        return tuple(name for name in order if name in varying and name not in self.fixed)

    @property
    def is_on_shape(self) -> bool:
        """Whether it is drawn on triangles that follow the shape, and not on a grid."""
        return self._needs_shape and 1 < len(self.free) <= 3 and set(self.free) <= set(self.statement.space)

    @property
    def _needs_shape(self) -> bool:
        if self.vector or self.displacement:
            return True
        return is_shape(self.statement, self.quantity.solution.fields) and not nonlocal_terms(self.quantity.expression)

    def at(self, place: Mapping[str, float]) -> Self:
        return replace(self, fixed={**self.fixed, **place})

    def axes(self, fineness: int = 2) -> dict[str, Floats]:
        """The values of its free coordinates at which to draw it."""
        quantity = self.quantity
        return axes_for(self.statement, quantity.solution.fields, self.free, quantity.expression, fineness)

    def values(self, axes: Mapping[str, Floats]) -> Floats:
        """Its values on a grid of its free coordinates, with NaN for any that is not finite."""
        points: dict[str, ArrayLike] = {**self.fixed, **open_mesh(axes)}
        values = _finite(self.quantity(**points))
        return self._where_it_counts(values, self._magnitude(**points)) if self.is_phase else values

    def values_on(self, grid: Tessellation) -> Floats:
        """Its values at the nodes of a tessellation of its free coordinates."""
        values = _finite(grid.values([self.quantity.expression], self.fixed)[0])
        if not self.is_phase:
            return values
        return self._where_it_counts(values, grid.values([self._magnitude.expression], self.fixed)[0])

    @property
    def is_phase(self) -> bool:
        """Whether it shows the argument of a complex value, which goes round and has no meaning at zero."""
        return type(self) is View and bool(_ARGUMENT.fullmatch(self.quantity.text))

    @property
    def _magnitude(self) -> SolvedExpression:
        """That of the complex value whose phase it shows."""
        return SolvedExpression.of(self.quantity.solution, self.quantity.text.replace("arg", "abs", 1))

    def _where_it_counts(self, phases: Floats, magnitudes: Floats) -> Floats:
        """The phases, with NaN where the value is so small that its phase is that of its error."""
        least = self.quantity.solution.report.tol * np.nanmax(magnitudes, initial=0.0)
        return np.where(magnitudes > least, phases, np.nan)

    def vectors_on(self, grid: Tessellation, vector: VectorField) -> Floats:
        """A row for each node, with the components along the axes of the drawing."""
        drawn = [vector.components[self.statement.space.index(name)] for name in grid.names]
        return grid.turned(grid.values(drawn, self.fixed).T)

    def stations(self, name: str, count: int) -> list[float]:
        """Round values of a coordinate at which to cut. In time, they crowd where the quantity changes."""
        lower, upper = self.statement.domain[name]
        if name in self.statement.space:
            return _rounded(lower + (upper - lower) * (np.arange(count) + 0.5) / count, lower, upper)
        if name != TIME:
            return _rounded(np.linspace(lower, upper, count), lower, upper)
        axes = self.axes(fineness=1)
        if self._needs_shape:  # scattered points are dear, and few show when it changes
            axes = {key: axis if key == name else axis[:: -(-len(axis) // _PROBES)] for key, axis in axes.items()}
        values = np.moveaxis(self.values(axes), self.free.index(name), 0).reshape(len(axes[name]), -1)
        change = np.cumsum([0, *np.sqrt(np.nansum(np.diff(values, axis=0) ** 2, axis=1))])
        # Stations are even in a mix of two parts of the accumulated change and one part of time.
        progress = 2 * change / (change[-1] or 1) + (axes[name] - lower) / (upper - lower)
        return _rounded(np.interp(np.linspace(0, progress[-1], count), progress, axes[name]), lower, upper)


class _TrueError(View):
    in_decades = True  # or one singular corner would hide all else


class _EstimatedError(View):
    """A view of the estimated error, without the costly search for singularities, whose infinities have no colour."""

    in_decades = True

    @property
    def label(self) -> str:
        return f"estimated error of {super().label}"

    def axes(self, fineness: int = 1) -> dict[str, Floats]:
        return super().axes(1)  # each value costs ten

    def values(self, axes: Mapping[str, Floats]) -> Floats:
        points = {name: np.asarray(value) for name, value in self.fixed.items()} | open_mesh(axes)
        return _finite(smooth_error(self.quantity.solution, self.quantity.expression, points))

    def values_on(self, grid: Tessellation) -> Floats:
        solution = self.quantity.solution
        places = grid.coordinates(self.fixed)
        return _finite(smooth_error(solution, self.quantity.expression, places))


def motion_views(solution: SolutionData, fixed: Mapping[str, float]) -> list[View]:
    """The view of a flow's streamlines, or of a solid's deformed shape, if the problem has either."""
    statement = solution.statement
    if sum(name not in fixed for name in statement.space) not in (2, 3):
        return []
    if velocity := velocity_of(statement):
        return [vector_view(solution, velocity, fixed)]
    if displacement := displacement_of(statement):
        return [View(size_of(solution, displacement), fixed, displacement=displacement)]
    return []


def vector_view(solution: SolutionData, vector: VectorField, fixed: Mapping[str, float]) -> View:
    """The view of a vector's size, under its streamlines or arrows.

    In three dimensions it is of the middle plane across the shortest coordinate, unless one is fixed.
    """
    statement = solution.statement
    free = [name for name in statement.space if name not in fixed]
    if len(free) not in (2, 3):
        raise ProblemError("A vector is drawn over two or three coordinates of space.")
    if len(free) == 3:
        across = min(reversed(free), key=statement.length)
        fixed = {**fixed, across: sum(statement.domain[across]) / 2}
    velocity = velocity_of(statement)
    is_flow = velocity is not None and velocity.components == vector.components
    return View(size_of(solution, vector), fixed, vector, as_streamlines=is_flow)


def size_of(solution: SolutionData, vector: VectorField) -> SolvedExpression:
    """The vector's length."""
    squared = sympy.Add(*(component**2 for component in vector.components))
    return SolvedExpression(solution, f"|{vector.text}|", sympy.Pow(squared, sympy.S.Half, evaluate=False))


def _finite(values: Floats) -> Floats:
    return np.where(np.isfinite(values), values, np.nan)


def error_view(quantity: SolvedExpression, fixed: Mapping[str, float]) -> View:
    """The true error of a field that has an `exact`, and otherwise the estimate."""
    solution = quantity.solution
    name = quantity.text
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
    times = np.geomspace(lower or _EARLIEST * upper, upper, _TIMES)
    starts = []
    early = False
    for view in views:
        change = np.cumsum([0, *np.abs(np.nan_to_num(np.diff(view.values({TIME: times}))))])
        if change[-1] > 0:
            starts.append(times[change.searchsorted(_UNSEEN * change[-1])])
            early |= np.interp(_EARLY * upper, times, change) > _EARLY_SHARE * change[-1]
    return np.geomspace(min(starts), upper, 2 * _TIMES - 1) if early else None


def _rounded(values: Floats, lower: float, upper: float) -> list[float]:
    """Each value with no more digits than tell it from its neighbours, within the interval, whose ends are kept."""
    gaps = np.minimum(np.diff(values, prepend=-np.inf), np.diff(values, append=np.inf))
    rounded = [round(float(v), -int(np.floor(np.log10(gap / 2)))) if gap > 0 else v for v, gap in zip(values, gaps)]
    return sorted(
        {float(v if v in (lower, upper) else np.clip(r, lower, upper)) + 0.0 for v, r in zip(values, rounded)}
    )
