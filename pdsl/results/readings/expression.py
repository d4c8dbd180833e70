"""One expression of a solution, and what can be read off it.

A `Reading` is a value with its estimated absolute error and its place. The companion is the second approximation from
which errors are estimated. A `Section` is the expression as a function of its free coordinates, with the others fixed.
A hole is a part of the box outside the domain.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sympy import Expr

from pdsl.compiler.evaluation import coordinates_of
from pdsl.compiler.integrals import has_holes, mean_over
from pdsl.compiler.table_spans import with_tables_continued
from pdsl.fields.base import Floats
from pdsl.language.build import parse_expression
from pdsl.language.cuts import at_own_cuts
from pdsl.language.derived_units import unit_label
from pdsl.language.errors import ProblemError
from pdsl.language.printing import place_text
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, Lookup
from pdsl.numerics.bisection import Flags
from pdsl.numerics.threads import one_blas_thread
from pdsl.results.data import Perturbed, SolutionData
from pdsl.results.measure import is_in_absolute_norm
from pdsl.results.points import checked_place, checked_points, listing
from pdsl.results.reading import Reading
from pdsl.results.readings.bands import Band, confidence_band, prediction_band
from pdsl.results.readings.crossings import find_crossings, root_errors
from pdsl.results.readings.extremes import Maximum, highest, one_sided_error
from pdsl.results.readings.far_field import at_the_cuts, beyond_the_cut, by_zones, continued, reaches_infinity
from pdsl.results.readings.fronts import crossing_spread, extreme_error
from pdsl.results.readings.local_error import grows_at_a_jump, local_error, may_be_zero
from pdsl.results.readings.mesh_extremes import highest_elsewhere, highest_on_mesh
from pdsl.results.readings.propagation import perturbed_values, standard_error
from pdsl.results.readings.section import Section
from pdsl.results.readings.singular import singular_at, singular_corners
from pdsl.results.sampling import Fields, masked_values, mesh_of

_DIVERGES = (
    "It does not converge as the solution is refined: it is singular, or too near to where it is. "
    "If it is only steep, a smaller tol will settle it."
)
_OVERSHOOT = 10  # times its estimated error, by which a value that stays within a table may seem to leave it


@dataclass(frozen=True, eq=False, repr=False)
class SolvedExpression:
    """An expanded expression of a solution, and the user's `text` of it. Every method takes coordinates by name."""

    solution: SolutionData
    text: str
    expression: Expr
    averaged: tuple[str, ...] | None = None  # the coordinates over which the expression is the mean of the text

    @classmethod
    def of(cls, solution: SolutionData, text: str | Expr) -> Self:
        """Parses a text, or a sympy expression, in the problem's language."""
        if isinstance(text, str) and text in solution.fields:
            return cls(solution, text, JetVariable(text).symbol)
        return cls(solution, str(text), at_own_cuts(solution.statement, parse_expression(solution.statement, text)))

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
        points = self._checked(at)
        values = by_zones(self.solution, self.expression, points, self._values)
        if self.solution.companion and reaches_infinity(self.solution.statement, self.expression, points):
            return np.where(np.isinf(self._cut_error(points)[1]), np.copysign(np.inf, values), values)
        return values

    def error(self, /, **at: ArrayLike) -> Floats:
        """The estimated absolute error of those values. After a fit it includes one standard error of the estimates."""
        points = self._checked(at)
        error = self._solver_error(points)
        if self.solution.fit is None:
            return error

        def read(side: Perturbed) -> Floats:
            expression = self._stated_in(side.statement)
            if self.solution.statement.infinite and (fields := side.fields()):
                return by_zones(self.solution, expression, points, partial(_values_of, side.statement, fields))
            return perturbed_values(side, expression, points)

        return np.where(np.isnan(error), np.nan, np.hypot(error, standard_error(self.solution, self(**at), read)))

    def read(self, /, **at: float) -> Reading:
        """The value at one point, with its error."""
        place = checked_place(self.solution.statement, at)
        error = float(self.error(**place))
        note = self._note(place) if error == np.inf else ""
        return Reading(float(self(**place)), error, self._ordered(place), note, self._unit)

    def band(self, level: float = 0.95, /, **at: ArrayLike) -> Band:
        """After a fit, the lower and the upper end of the interval that holds the true value, at each point."""
        return confidence_band(self, level, at)

    def prediction_band(self, level: float = 0.95, /, **at: ArrayLike) -> Band:
        """After a fit, the ends of the interval that holds a new reading of a measured quantity, noise included."""
        return prediction_band(self, level, at)

    def mean(self, /, **fixed: float) -> Reading:
        """The mean over the coordinates that are not fixed, weighted by volume in the problem's coordinate system."""
        statement = self.solution.statement
        place = checked_place(statement, fixed)
        spanned = {*self.coordinates}
        if has_holes(statement) and spanned & set(statement.space):
            spanned |= set(statement.space)
        free = [name for name in statement.domain if name in spanned and name not in place]
        if endless := [name for name in free if name in statement.infinite]:
            raise ProblemError(f"There is no mean over an infinite interval. Fix {endless[0]}, or read an integral.")
        mean = mean_over(statement, continued(self.solution, self.expression, place), free)
        return SolvedExpression(self.solution, self.text, mean, tuple(free)).read(**place)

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
            points = section.points(along[:, None])
            return self._solver_error(points) if self._has_fronts else self.error(**points)

        def doubt(along: Floats) -> Floats:
            return np.nan_to_num(self._solver_error(section.points(along[:, None])), posinf=0.0)

        with one_blas_thread():
            roots = find_crossings(section, float(level), doubt)
            errors = root_errors(
                lambda along: section.values(along[:, None]) - level,
                errors_at,
                roots,
                *section.extent[0],
                has_fronts=self._has_fronts,
            )
            if self._has_fronts:
                errors = np.hypot(errors, crossing_spread(self.solution, section, self._stated_in, float(level), roots))
        places = [self._ordered({**section.fixed, free[0]: float(root)}) for root in roots]
        unit = self.solution.statement.units.get(free[0], "")
        return [Reading(float(root), float(error), at, unit=unit) for root, error, at in zip(roots, errors, places)]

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

    def _solver_error(self, at: Mapping[str, ArrayLike]) -> Floats:
        """The error that is left if the estimates of a fit are taken as exact."""
        points = self._checked(at)
        error = self._error_within_tables(points)
        return np.where(self._leaves_a_table(points, error), np.inf, error)

    def _error_within_tables(self, points: Mapping[str, Floats]) -> Floats:
        """The solver's error, which is all there is unless a table is needed beyond its span."""
        if reaches_infinity(self.solution.statement, self.expression, points):
            return np.asarray(np.add(*self._cut_error(points)))
        return by_zones(self.solution, self.expression, points, partial(local_error, self.solution))

    def _leaves_a_table(self, points: Mapping[str, Floats], error: Floats) -> Flags:
        """Where the value depends, by more than `error` and tol explain, on a table beyond its span."""
        if not self.expression.has(Lookup):
            return np.zeros((), bool)
        changed = with_tables_continued(self.solution.statement, self.expression)
        held, other = (by_zones(self.solution, own, points, self._values) for own in (self.expression, changed))
        return np.asarray(np.abs(other - held) > _OVERSHOOT * (error + self.solution.report.tol * np.abs(held)))

    def _values(self, expression: Expr, points: Mapping[str, Floats]) -> Floats:
        """The values of this expression, or of a variant of it, with NaN in holes."""
        solution = self.solution
        return masked_values(solution.statement, expression, solution.fields, points, partial(may_be_zero, solution))

    def _cut_error(self, points: Mapping[str, Floats]) -> tuple[Floats, Floats]:
        """For a reading that reaches infinity, the solver's error where the interval is cut off, and the cut's own."""
        own = by_zones(self.solution, self.expression, points, partial(local_error, self.solution))
        return own, beyond_the_cut(self.solution, self.expression, points, own)

    @property
    def _unit(self) -> str:
        return unit_label(self.solution.statement, self.text)

    def _stated_in(self, statement: Statement) -> Expr:
        """The expression at other values of the unknowns. One that sets a place is written into it as a number."""
        if not statement.placing:
            return self.expression
        expression = parse_expression(statement, self.text)
        return expression if self.averaged is None else mean_over(statement, expression, list(self.averaged))

    def _ordered(self, place: Mapping[str, float]) -> dict[str, float]:
        """The place, with its coordinates in the domain's order."""
        return {name: place[name] for name in self.solution.statement.domain if name in place}

    def _section(self, expression: Expr, fixed: Mapping[str, float]) -> Section:
        statement = self.solution.statement
        given = {name: np.asarray(value) for name, value in checked_place(statement, fixed).items()}
        place = {name: float(value) for name, value in at_the_cuts(statement, given).items()}
        expression = continued(self.solution, expression, place)
        return Section(statement, self.solution.fields, expression, place, partial(may_be_zero, self.solution))

    def _note(self, place: Mapping[str, float]) -> str:
        """Why the value at this place has no finite error, if that is known."""
        points = self._checked(place)
        if self.expression.has(Lookup) and self._leaves_a_table(points, self._error_within_tables(points)):
            return "It needs a table beyond its span, where the last value is only held. Extend the table."
        if reaches_infinity(self.solution.statement, self.expression, points):
            return "It has no finite limit at infinity."
        found = singular_at(self.solution, self.expression, points)
        if found and found[1].any():
            return found[0].statement(int(found[1].argmax()), self.text)
        if self.solution.fit and np.isfinite(self._solver_error(place)):
            return "It has no value at nearby values of the unknowns, so their errors cannot be carried into it."
        if self.solution.companion:
            return _DIVERGES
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
        reading = self._peak(sign, section, place)
        # The companion's own peak shows the error of rival peaks too, and that of a curved edge's place.
        theirs = highest_on_mesh(replace(section, fields=self.solution.companion)) if self.solution.companion else None
        gap = self.solution.report.factor * abs(theirs[1] - found[1]) if theirs else 0.0
        # Where cells meet, a slope has a value in each. The search finds the highest, and the reading may be another.
        error = max(reading.error, gap) + abs(sign * found[1] - reading.value)
        return replace(reading, value=sign * found[1], error=error if np.isfinite(error) else np.inf)

    def _peak(self, sign: int, section: Section, place: Mapping[str, float]) -> Reading:
        """The reading at the place of an extreme.

        To first order it does not matter that the unknowns of a fit move that place, unless they move the edge that it
        lies on. Where they can, the extreme is sought again in each perturbed problem.
        """
        if not (self.solution.fit and self.solution.statement.placing and section.free):
            return self.read(**place)

        def read(side: Perturbed) -> Floats:
            statement = side.statement
            fields = side.fields()
            within = all(statement.domain[c][0] <= at <= statement.domain[c][1] for c, at in section.fixed.items())
            if fields is None or not within:
                return np.array(np.nan)
            moved = Section(statement, fields, sign * self._stated_in(statement), section.fixed)
            return np.array(sign * greatest(moved)[1])

        value = self(**place)
        error = np.hypot(self._solver_error(place), standard_error(self.solution, value, read))
        return Reading(float(value), float(error), place, self._note(place) if error == np.inf else "", self._unit)

    def _place_in(self, section: Section, free: Floats) -> dict[str, float]:
        """All coordinates of a place in a section."""
        return self._ordered({name: float(value) for name, value in section.points(free).items()})

    def _no_value(self, section: Section) -> ProblemError:
        where = f"at {place_text(section.fixed)}" if section.fixed else "anywhere"
        return ProblemError(f"'{self.text}' has no value {where}.")

    def _extreme(self, sign: int, fixed: Mapping[str, float]) -> Reading:
        """The greatest value of the expression times `sign`, as a reading of the expression itself."""
        section = self._section(sign * self.expression, fixed)
        if _spans_a_mesh(section):
            return self._extreme_on_mesh(sign, section)
        error_at = partial(one_sided_error, section, lambda places: self._solver_error(section.points(places)))
        if not section.free:
            summit = None if np.isnan(self(**section.fixed)) else Maximum(np.empty(0), 0.0, False)
        else:
            with one_blas_thread():
                summit = highest(section, error_at)
        if summit is None:
            raise self._no_value(section)
        place = self._place_in(section, summit.place)
        if summit.is_infinite:
            return Reading(sign * np.inf, np.inf, place)
        reading = self._peak(sign, section, place)
        if section.free and self._has_fronts and self.solution.companion:
            rival = greatest(replace(section, fields=self.solution.companion))[1]
            if grows_at_a_jump(self.solution, section.expression, section.points(summit.place), rival):
                return replace(reading, error=np.inf, note=_DIVERGES)
            error = extreme_error(
                self.solution, section, summit.place, rival, lambda p: self.error(**section.points(p))
            )
            return replace(reading, error=error)
        if section.free and self.solution.statement.events and not self.solution.fit:
            error = float(error_at(summit.place))
            reading = replace(reading, error=error, note=reading.note if np.isinf(error) else "")
        return replace(reading, error=reading.error + summit.excess)

    @property
    def _has_fronts(self) -> bool:
        """Whether the fields are of finite volumes, whose error is as large as a jump beside one."""
        return any(map(is_in_absolute_norm, self.solution.fields.values()))


def _values_of(statement: Statement, fields: Fields, expression: Expr, points: Mapping[str, Floats]) -> Floats:
    return masked_values(statement, expression, fields, points)


def _spans_a_mesh(section: Section) -> bool:
    """Whether its fields are on a mesh, along which some coordinate is free."""
    has_mesh = mesh_of(section.statement, section.fields) is not None
    return has_mesh and not set(section.free).isdisjoint(section.statement.space)


def greatest(section: Section) -> tuple[Floats, float]:
    """The free coordinates of a section's greatest value, and that value, without an error. NaN if it has none."""
    nowhere = np.full(len(section.free), np.nan), np.nan
    if _spans_a_mesh(section):
        return highest_on_mesh(section) or nowhere
    summit = highest(section, lambda places: np.full(places.shape[:-1], np.inf))
    return (summit.place, float(section.values(summit.place[None])[0])) if summit else nowhere
