"""One expression of a solution, and what can be read off it.

A `Reading` is a value with its estimated absolute error and its place. The companion is the second approximation from
which errors are estimated. A `Section` is the expression as a function of its free coordinates, with the others fixed.
A hole is a part of the box outside the domain.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sympy import Expr

from pdsl.compiler.evaluation import coordinates_of
from pdsl.compiler.integrals import has_holes, mean_over
from pdsl.fields.base import Floats
from pdsl.language.build import parse_expression
from pdsl.language.errors import ProblemError
from pdsl.language.printing import place_text
from pdsl.language.symbols import JetVariable
from pdsl.numerics.threads import one_blas_thread
from pdsl.results.data import SolutionData
from pdsl.results.points import checked_place, checked_points, listing
from pdsl.results.reading import Reading
from pdsl.results.readings.crossings import find_crossings, root_errors
from pdsl.results.readings.extremes import Maximum, highest
from pdsl.results.readings.local_error import local_error
from pdsl.results.readings.mesh_extremes import highest_elsewhere, highest_on_mesh
from pdsl.results.readings.section import Section
from pdsl.results.readings.singular import singular_at, singular_corners
from pdsl.results.sampling import masked_values, mesh_of


@dataclass(frozen=True, eq=False, repr=False)
class SolvedExpression:
    """An expanded expression of a solution, and the user's `text` of it. Every method takes coordinates by name."""

    solution: SolutionData
    text: str
    expression: Expr

    @classmethod
    def of(cls, solution: SolutionData, text: str | Expr) -> Self:
        """Parses a text, or a sympy expression, in the problem's language."""
        if isinstance(text, str) and text in solution.fields:
            return cls(solution, text, JetVariable(text).symbol)
        return cls(solution, str(text), parse_expression(solution.statement, text))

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
        return local_error(self.solution, self.expression, self._checked(at))

    def read(self, /, **at: float) -> Reading:
        """The value at one point, with its error."""
        place = checked_place(self.solution.statement, at)
        error = float(self.error(**place))
        return Reading(float(self(**place)), error, self._ordered(place), self._note(place) if error == np.inf else "")

    def mean(self, /, **fixed: float) -> Reading:
        """The mean over the coordinates that are not fixed, weighted by volume in the problem's coordinate system."""
        statement = self.solution.statement
        place = checked_place(statement, fixed)
        spanned = {*self.coordinates}
        if has_holes(statement) and spanned & set(statement.space):
            spanned |= set(statement.space)
        free = [name for name in statement.domain if name in spanned and name not in place]
        return SolvedExpression(self.solution, self.text, mean_over(statement, self.expression, free)).read(**place)

    def max(self, /, **fixed: float) -> Reading:
        """The greatest value over the coordinates that are not fixed, and where it is taken."""
        return self._extreme(1, fixed)

    def min(self, /, **fixed: float) -> Reading:
        """The least value over the coordinates that are not fixed, and where it is taken."""
        return self._extreme(-1, fixed)

    def crossings(self, level: float, /, **fixed: float) -> list[Reading]:
        """Every value of the one free coordinate at which the expression passes through `level`, in rising order."""
        if not isinstance(level, Real) or not np.isfinite(level):
            raise ProblemError(f"The value to cross must be a finite number, not {level!r}.")
        section = self._section(self.expression, fixed)
        if len(free := section.free) != 1:
            state = f"{listing(free)} are free: fix all but one" if free else "none that it depends on is free"
            raise ProblemError(f"A crossing of '{self.text}' is sought along one coordinate, but {state}.")

        def errors_at(along: Floats) -> Floats:
            return self.error(**section.points(along[:, None]))

        with one_blas_thread():
            roots = find_crossings(section, float(level), lambda along: np.nan_to_num(errors_at(along), posinf=0.0))
            errors = root_errors(
                lambda along: section.values(along[:, None]) - level, errors_at, roots, *section.extent[0]
            )
        places = [self._ordered({**section.fixed, free[0]: float(root)}) for root in roots]
        return [Reading(float(root), float(error), place) for root, error, place in zip(roots, errors, places)]

    def crossing(self, level: float, /, **fixed: float) -> Reading:
        """The first of `crossings`. It is an error if there is none."""
        if found := self.crossings(level, **fixed):
            return found[0]
        where = f" at {place_text(checked_place(self.solution.statement, fixed))}" if fixed else ""
        raise ProblemError(
            f"'{self.text}'{where} never crosses {float(level):g}, as far as its error lets one tell: "
            f"its least value is {self.min(**fixed)} and its greatest {self.max(**fixed)}."
        )

    def _checked(self, at: Mapping[str, ArrayLike]) -> dict[str, Floats]:
        return checked_points(self.solution.statement, self.expression, self.text, at)

    def _values(self, points: Mapping[str, ArrayLike]) -> Floats:
        return masked_values(self.solution.statement, self.expression, self.solution.fields, points)

    def _ordered(self, place: Mapping[str, float]) -> dict[str, float]:
        """The place, with its coordinates in the domain's order."""
        return {name: place[name] for name in self.solution.statement.domain if name in place}

    def _section(self, expression: Expr, fixed: Mapping[str, float]) -> Section:
        statement = self.solution.statement
        return Section(statement, self.solution.fields, expression, checked_place(statement, fixed))

    def _note(self, place: Mapping[str, float]) -> str:
        """Why the value at this place has no finite error, if that is known."""
        found = singular_at(self.solution, self.expression, self._checked(place))
        if found and found[1].any():
            return found[0].statement(int(found[1].argmax()), self.text)
        if self.solution.companion:
            return "It does not converge as the solution is refined: it is singular, or too near to where it is."
        return ""

    def _extreme_on_mesh(self, sign: int, section: Section) -> Reading:
        """The greatest value of a section of mesh fields, which is the expression times `sign`, as a reading of the
        latter.

        A singular corner wins over any finite peak, however the mesh happens to rank them.
        """
        found = highest_on_mesh(section)
        if found is None:
            raise self._no_value(section)
        place = self._place_in(section, found[0])
        corners = singular_corners(self.solution, section.expression, place)
        if corners and (worst := corners.highest(section.fixed)) is not None:
            at = self._ordered({**place, **corners.place(worst), **section.fixed})
            note = corners.statement(worst, self.text)
            if other := highest_elsewhere(section, corners.cells):
                peak = self.read(**self._place_in(section, other[0]))
                note += f" The next peak, away from such corners, is {peak}." if np.isfinite(peak.error) else ""
            return Reading(sign * np.inf, np.inf, at, note)
        reading = self.read(**place)
        # The companion's own peak shows the error of rival peaks too, and that of a curved edge's place.
        theirs = highest_on_mesh(replace(section, fields=self.solution.companion)) if self.solution.companion else None
        gap = self.solution.report.factor * abs(theirs[1] - found[1]) if theirs else 0.0
        return replace(
            reading, value=sign * found[1], error=max(reading.error, gap) if np.isfinite(reading.error) else np.inf
        )

    def _place_in(self, section: Section, free: Floats) -> dict[str, float]:
        """All coordinates of a place in a section."""
        return self._ordered({name: float(value) for name, value in section.points(free).items()})

    def _no_value(self, section: Section) -> ProblemError:
        where = f"at {place_text(section.fixed)}" if section.fixed else "anywhere"
        return ProblemError(f"'{self.text}' has no value {where}.")

    def _extreme(self, sign: int, fixed: Mapping[str, float]) -> Reading:
        """The greatest value of the expression times `sign`, as a reading of the expression itself."""
        section = self._section(sign * self.expression, fixed)
        has_mesh = mesh_of(self.solution.statement, self.solution.fields) is not None
        if has_mesh and set(section.free) & set(self.solution.statement.space):
            return self._extreme_on_mesh(sign, section)
        if not section.free:
            summit = None if np.isnan(self(**section.fixed)) else Maximum(np.empty(0), 0.0, False)
        else:
            with one_blas_thread():
                summit = highest(section, lambda places: self.error(**section.points(places)))
        if summit is None:
            raise self._no_value(section)
        place = self._place_in(section, summit.place)
        if summit.is_infinite:
            return Reading(sign * np.inf, np.inf, place)
        reading = self.read(**place)
        return replace(reading, error=reading.error + summit.excess)
