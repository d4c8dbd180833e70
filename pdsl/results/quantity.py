"""One expression of a solution, and what can be read off it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from sympy import Expr

from pdsl.compiler.evaluation import coordinates_of, evaluate, levels_bounding
from pdsl.compiler.integrals import mean_over
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.printing import place_text
from pdsl.results import search
from pdsl.results.files import FilePath
from pdsl.results.local_error import local_error
from pdsl.results.points import checked_place, checked_points, listing
from pdsl.results.reading import Reading
from pdsl.results.sampling import axes_for, masked_values

if TYPE_CHECKING:
    from pdsl.results.plots.animation import Animation
    from pdsl.results.plots.figure import Picture
    from pdsl.results.solution import Solution

FRAMES = 41  # of an animation, which then shows round times


@dataclass(frozen=True, eq=False, repr=False)
class Quantity:
    """What `solution[text]` gives. Every method takes coordinates by name."""

    solution: Solution
    text: str
    expression: Expr

    @property
    def coordinates(self) -> tuple[str, ...]:
        """The coordinates that it depends on."""
        return coordinates_of(self.solution.statement, self.expression)

    def __repr__(self) -> str:
        if not self.coordinates:
            return f"{self.text} = {self.read()}"
        return f"<{self.text}, a function of {listing(self.coordinates)}>"

    def __call__(self, /, *unnamed: ArrayLike, **at: ArrayLike) -> Floats:
        """Values at points that broadcast; NaN in a hole."""
        if unnamed:
            example = ", ".join(f"{name}=..." for name in self.coordinates)
            raise ProblemError(f"Give the coordinates by name, as in solution[{self.text!r}]({example}).")
        return self._values(self._checked(at))

    def error(self, /, **at: ArrayLike) -> Floats:
        """The estimated absolute error of those values."""
        s = self.solution
        return local_error(s.statement, s.fields, s.companion, s.report, self.expression, self._checked(at))

    def read(self, /, **at: float) -> Reading:
        """The value at one point, with its error."""
        place = checked_place(self.solution.statement, at)
        ordered = {name: place[name] for name in self.solution.statement.domain if name in place}
        return Reading(float(self(**place)), float(self.error(**place)), ordered)

    def mean(self, /, **fixed: float) -> Reading:
        """The mean over the coordinates that are not fixed, weighted by volume in the problem's coordinate system."""
        statement = self.solution.statement
        place = checked_place(statement, fixed)
        spanned = {*self.coordinates}
        if statement.regions and spanned & set(statement.space):
            spanned |= set(statement.space)
        free = [name for name in statement.domain if name in spanned and name not in place]
        return Quantity(self.solution, self.text, mean_over(statement, self.expression, free)).read(**place)

    def max(self, /, **fixed: float) -> Reading:
        """The greatest value over the coordinates that are not fixed, and where it is taken."""
        return self._extreme(self.expression, fixed)

    def min(self, /, **fixed: float) -> Reading:
        """The least value over the coordinates that are not fixed, and where it is taken."""
        return self._extreme(-self.expression, fixed)

    def crossings(self, level: float, /, **fixed: float) -> list[Reading]:
        """Every value of the one free coordinate at which the expression passes through `level`, in rising order."""
        if not isinstance(level, Real) or not np.isfinite(level):
            raise ProblemError(f"The value to cross must be a finite number, not {level!r}.")
        place, axes = self._search_grid(fixed)
        if len(axes) != 1:
            state = f"{listing(axes)} are free: fix all but one" if axes else "none that it depends on is free"
            raise ProblemError(f"A crossing of '{self.text}' is sought along one coordinate, but {state}.")
        ((name, axis),) = axes.items()

        def excess(along: Floats) -> Floats:
            return self._values({**place, name: along}) - level

        doubt = np.nan_to_num(self.error(**place, **axes), posinf=0.0)
        readings = []
        for root in search.sign_changes(excess, axis, excess(axis), doubt):
            there = self.read(**place, **{name: root})
            readings.append(Reading(root, search.root_error(excess, root, there.error, axis[0], axis[-1]), there.at))
        return readings

    def crossing(self, level: float, /, **fixed: float) -> Reading:
        """The first of `crossings`. It is an error if there is none."""
        if found := self.crossings(level, **fixed):
            return found[0]
        where = f" at {place_text(checked_place(self.solution.statement, fixed))}" if fixed else ""
        raise ProblemError(
            f"'{self.text}'{where} never crosses {float(level):g}, as far as its error lets one tell: "
            f"its least value is {self.min(**fixed)} and its greatest {self.max(**fixed)}."
        )

    def plot(self, /, path: FilePath | None = None, **fixed: float) -> Picture:
        """A picture over the coordinates that are not fixed, also written to `path` if there is one."""
        from pdsl.results.plots.layout import picture_of

        return picture_of([self], fixed, path)

    def plot_error(self, /, path: FilePath | None = None, **fixed: float) -> Picture:
        """A picture of `error`, or of the true error for a field that has an `exact`."""
        from pdsl.results.plots.layout import picture_of
        from pdsl.results.plots.views import error_view

        return picture_of([self], fixed, path, error_view)

    def animate(self, /, path: FilePath | None = None, frames: int = FRAMES, **fixed: float) -> Animation:
        """How it moves with time, or along a family. `path` is a .gif."""
        from pdsl.results.plots.animation import animation_of

        return animation_of([self], fixed, path, frames)

    def _checked(self, at: Mapping[str, ArrayLike]) -> dict[str, Floats]:
        return checked_points(self.solution.statement, self.expression, self.text, at)

    def _values(self, points: Mapping[str, ArrayLike]) -> Floats:
        return masked_values(self.solution.statement, self.expression, self.solution.fields, points)

    def _search_grid(self, fixed: Mapping[str, float]) -> tuple[dict[str, float], dict[str, Floats]]:
        statement = self.solution.statement
        place = checked_place(statement, fixed)
        free = [name for name in self.coordinates if name not in place]
        return place, axes_for(statement, self.solution.fields, free, self.expression, 2 if len(free) < 3 else 1)

    def _extreme(self, height: Expr, fixed: Mapping[str, float]) -> Reading:
        statement, fields = self.solution.statement, self.solution.fields
        place, axes = self._search_grid(fixed)

        def unmasked(expression: Expr) -> search.Function:
            return lambda points: evaluate(statement, expression, fields, {**place, **points})

        best = search.highest(
            lambda points: masked_values(statement, height, fields, {**place, **points}),
            unmasked(height),
            [unmasked(level) for level in levels_bounding(statement, height)],
            axes,
        )
        if best is None:
            raise ProblemError(f"'{self.text}' has no value {f'at {place_text(place)}' if place else 'anywhere'}.")
        return self.read(**place, **best)
