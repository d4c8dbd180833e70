"""Finds conditions that are provably missing.

The check runs along one coordinate at a time. A line is a line parallel to that coordinate, and a face is where the
coordinate is at an end of its interval. A gap is a point with too few conditions. The conditions that are `serving`
belong to its face or surface, and those `held` hold at the point itself. A relation's place is where it holds: its
`fixed` coordinates and any `surface`, narrowed by `where`, an expression that is 1 or 0. It holds over its `free`
coordinates. A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. Its `at` lists
the coordinates at which it is pinned, as in u(0, t).

`needs` counts what the equations require: its `orders` are each field's highest derivative along the coordinate, and
its `degree` is the number of constants of integration. A condition's `cuts` are the level-set functions of the
comparisons in its `where`.
"""

from collections.abc import Iterator

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.language.checks.counts import whole_file
from pdsl.language.checks.gaps import Gap, missing_condition
from pdsl.language.checks.needs import ConditionCount, CoupledFields, coupled_fields
from pdsl.language.coefficients import in_some_state
from pdsl.language.errors import ProblemError
from pdsl.language.mesh_points import FacetPoints
from pdsl.language.nearness import Nearness
from pdsl.language.numeric import Point
from pdsl.language.probing import examples, place_points
from pdsl.language.statement import BOUNDARY, NEARNESS, TIME, Relation, Statement
from pdsl.language.symbols import jet_variables, symbol

_SAMPLES = 8  # facets, of those with too few conditions, at which the equations' needs are worked out
_CLEARANCE = 2  # margins of a comparison: `x < a` and `x > a` leave out one on each side, and that is no gap


def check_missing(statement: Statement) -> None:
    """Raises ProblemError, with a line that would do, for the first place that lacks a condition."""
    for system in coupled_fields(statement):
        for name in sorted(system.coordinates, key=lambda name: name != TIME):
            if name not in statement.periodic or not statement.is_box:
                coverage = _Coverage(system, name)
                for gap in coverage.gaps():
                    raise missing_condition(system, coverage.needs, name, gap)
                coverage.check_multipliers()


class _Coverage:
    """Compares, point by point, the conditions given along one coordinate with those needed."""

    def __init__(self, system: CoupledFields, name: str) -> None:
        """Picks out the conditions on the system's fields that count along the coordinate `name`."""
        self._system = system
        self._statement = system.statement
        self._name = name
        self.needs = ConditionCount(system, name)
        self._own = [
            condition
            for condition in self._statement.conditions
            if any(system.holds(jet.field) for jet in jet_variables(condition.residual))
        ]
        self._given = list(filter(self._crosses_every_line, self._own))
        self._planar = [condition for condition in self._given if not condition.surface]
        self._holds = {where: in_some_state(self._statement, where) for where in {c.where for c in self._own}}
        self._most_per_end = sum((order + 1) // 2 for order in self.needs.orders.values())
        # Whether each line along the coordinate runs, unbroken, from one end of its interval to the other.
        self._is_whole = name not in self._statement.periodic and (name == TIME or self._statement.is_box)

    def gaps(self) -> Iterator[Gap]:
        """The points with too few conditions: first on the boundary, then along whole lines."""
        statement = self._statement
        if self._name in statement.space and statement.mesh is not None:
            if self._name == next(name for name in self._system.coordinates if name != TIME):
                yield from self._on_mesh()
        elif self._name in statement.space:
            if self._name not in statement.periodic:
                yield from self._on_faces()
            for region in statement.regions:
                yield from self._on_region(region)
        if self._is_whole:
            yield from self._along_lines()

    def check_multipliers(self) -> None:
        """Raises ProblemError if a field that acts as a Lagrange multiplier has no condition to determine it.

        Such a field lacks this coordinate and has no equation, so it needs one more condition along the coordinate.
        """
        statement = self._statement
        others = set(self._system.coordinates) - {self._name}
        extra = [field for field in statement.fields if not self._system.holds(field)]
        if not self._is_whole or any(set(statement.fields[field]) - set(statement.family) != others for field in extra):
            return
        unserved = len(statement.fields) - len(statement.equations)
        given = sum(map(self._crosses_every_line, statement.conditions))
        needed = self.needs.degree + unserved
        if unserved < 1 or given >= needed or not self.needs.degree:
            return
        # Where the equations are singular, a bounded solution may be condition enough.
        points = place_points(statement, {self._name: statement.domain[self._name][0]}, None, [])
        if all(self.needs.lacks(point, self.needs.degree - 1) for point in points):
            raise ProblemError(
                f"a condition is missing to determine {' or '.join(extra)}. Along {self._name}, the equations need "
                f"{self.needs.degree}, and each field without an equation of its own needs one more. That makes "
                f"{needed}, and there {'is' if given == 1 else 'are'} {given}.",
                whole_file(statement),
            )

    def _crosses_every_line(self, condition: Relation) -> bool:
        """Whether it holds for all of the other coordinates, and so counts once on each line along this one."""
        others = set(self._system.coordinates) - {self._name}
        is_placed = self._name not in condition.free or condition.surface is not None
        return others <= set(condition.free) and (is_placed or any(jet.at for jet in jet_variables(condition.residual)))

    def _on_faces(self) -> Iterator[Gap]:
        """The gaps at the two ends of the coordinate."""
        ends = self._statement.domain[self._name]
        for end, opposite in (ends, ends[::-1]):
            # A condition that ties the ends together, or lies between them, may serve either.
            serving = [condition for condition in self._planar if condition.fixed.get(self._name) != opposite]
            face = {self._name: end}
            for point in self._points(face, None, serving, self._most_per_end):
                fields = self.needs.at_face(point)
                held = self._holding(serving, point)
                if len(fields) > len(held):
                    yield Gap(fields, face, None, serving, held, point)

    def _on_region(self, region: str) -> Iterator[Gap]:
        """The gaps on a region's boundary."""
        serving = [condition for condition in self._given if condition.surface == region]
        for point in self._points({}, region, serving, self._most_per_end):
            fields = self.needs.at_surface(point)
            held = self._holding(serving, point)
            if len(fields) > len(held):
                yield Gap(fields, {}, region, serving, held, point)

    def _on_mesh(self) -> Iterator[Gap]:
        """Counts the conditions in each facet of the boundary, and looks closely where they are too few.

        `FacetPoints` has a point in each facet. The periodic faces need no condition. `needs.at_surface` lists a
        field's name for each condition that is needed at a point.
        """
        statement = self._statement
        assert statement.mesh is not None
        facets = FacetPoints(statement, BOUNDARY, {})
        covers = [(condition, self._covered(facets, condition)) for condition in self._own]
        counts = sum(
            (covered & facets.where([condition.where]) for condition, covered in covers), np.zeros(len(facets))
        )
        lacking = counts < self.needs.degree // 2
        for name in set(statement.periodic) & set(statement.space):
            for end in statement.domain[name]:
                lacking &= ~self._in_plane(facets, name, end)
        for surface in (*statement.mesh.surfaces, BOUNDARY):
            here = lacking & facets.on(surface)
            serving = [condition for condition, covered in covers if covered[here].all()]
            for point in facets.some(here, _SAMPLES):
                fields = self.needs.at_surface(point)
                held = self._holding(serving, point)
                if len(fields) > counts[here].max():
                    yield Gap(fields, {}, surface, serving, held, point)

    def _covered(self, facets: FacetPoints, condition: Relation) -> NDArray[np.bool_]:
        """Which facets lie in the place of a condition that holds at all times, whatever its `where`."""
        covered = np.zeros(len(facets), dtype=bool)
        if TIME in condition.fixed or self._statement.is_interface(condition.surface):
            return covered
        if condition.surface:
            return facets.on(condition.surface)
        # A condition that ties two planes together may serve on either.
        tied = [place for jet in jet_variables(condition.residual) for place in jet.at if isinstance(place[1], float)]
        planes = [*condition.fixed.items(), *tied]
        if len({name for name, _ in planes}) == 1:
            for name, value in planes:
                covered |= self._in_plane(facets, name, float(value))
        return covered

    def _in_plane(self, facets: FacetPoints, name: str, value: float) -> NDArray[np.bool_]:
        """Which facets lie in the plane where this coordinate has this value."""
        size = max(map(self._statement.length, self._statement.space))
        return np.abs(facets.columns[name] - value) <= NEARNESS * size

    def _along_lines(self) -> Iterator[Gap]:
        """Counts the conditions on a whole line, wherever on it they hold."""
        start = {self._name: self._statement.domain[self._name][0]}
        for point in self._points(start, None, self._planar, sum(self.needs.orders.values())):
            held = self._holding(self._planar, point)
            if self.needs.lacks(point, len(held)):
                end = {self._name: self._emptier_end(held, point)}
                yield Gap(self._system.fields, end, None, self._planar, held, point)

    def _points(
        self, fixed: dict[str, float], surface: str | None, serving: list[Relation], enough: int
    ) -> list[Point]:
        """The points to look at: none if `enough` conditions hold all over the place."""
        statement = self._statement
        if sum(condition.where == 1 for condition in serving) >= enough:
            return []
        points = place_points(statement, fixed, surface, [condition.where for condition in serving])
        if all(condition.where == 1 for condition in serving):
            return points
        # Enclosures find a point in a gap, however narrow.
        shortfall = enough - sum(map(_where_at_its_place, serving))
        nearness = Nearness(statement.domain, statement.space)
        cuts = {cut for condition in serving for cut in condition.cuts if surface}
        clear_of_cuts = [cut**2 - (_CLEARANCE * nearness.margin(cut)) ** 2 for cut in cuts]
        return points + examples(statement, fixed, surface, [shortfall, *clear_of_cuts])

    def _holding(self, conditions: list[Relation], point: Point) -> list[Relation]:
        """Those of the conditions whose `where` keeps this point."""
        return [c for c in conditions if self._holds[c.where]({**point, **c.fixed}) != 0]

    def _emptier_end(self, held: list[Relation], point: Point) -> float:
        """Returns the end of the coordinate's interval at which to suggest the missing condition."""
        lower, upper = self._statement.domain[self._name]
        at_lower, at_upper = (sum(c.fixed.get(self._name) == end for c in held) for end in (lower, upper))
        if self._name != TIME and self.needs.is_singular({**point, self._name: lower}):
            return upper
        if self._name == TIME or max(self.needs.orders.values()) == 1:  # marched from the end that has the data
            return upper if at_upper > at_lower else lower
        return upper if at_lower > at_upper else lower


def _where_at_its_place(condition: Relation) -> Expr:
    """The condition's `where`, with numbers for its fixed coordinates."""
    return condition.where.xreplace({symbol(name): sympy.Float(at) for name, at in condition.fixed.items()})
