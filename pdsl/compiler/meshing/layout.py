"""What the mesh of a statement must follow: its regions, its materials, and the places where its conditions change.

A relation is an equation or a condition. A level is a function of space whose sign decides something: the regions'
levels are positive in the domain, and a part's level in that named part of it. A switch is a piecewise term (an `If`, a
`Floor` or a table), and its form is the branch that it takes at a point. A wall is a smooth curve or surface on which a
switch changes branch, and a recipe makes one in Open CASCADE. A condition's `where` is 1 where it holds, and `cuts` are
the levels in that. Scaled points are in the coordinates of `frame`, in which the box has unit size.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import is_jump
from pdsl.compiler.levelsets import Mask
from pdsl.compiler.meshing.frame import FINEST, TOLERANCE, MeshFrame
from pdsl.compiler.meshing.primitives import Recipe
from pdsl.compiler.meshing.surfaces import FreeFormSurface, flat_wall, wall_recipes
from pdsl.compiler.meshing.switches import (
    argument,
    coordinates_of,
    deciding_switches,
    evaluate,
    outermost_switches,
    settled_at,
)
from pdsl.compiler.meshing.walls import MOST_WALLS, Plane, SmoothWall, Wall, WallFinder, degree
from pdsl.compiler.point_sources import split_point_sources
from pdsl.fields.base import Floats
from pdsl.language.errors import Origin, ProblemError, blaming
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import If, nonlocal_terms, symbol, symbols_in
from pdsl.numerics.point_sets import kronecker_points

Item = TypeVar("Item")

_SAMPLES = 4096  # they only guide the mesher, whose result is then checked
_MOST_KINKS = 24  # walls of one continuous term, such as a table; with more, refinement is cheaper than following them


def codimension(statement: Statement, relation: Relation) -> int:
    """0 for a relation in the volume, 1 on a surface, and more on a line or at a point."""
    return 1 if relation.surface else sum(name in relation.fixed for name in statement.space)


@dataclass(frozen=True)
class _Demand:
    """A switch that the mesh should follow. If it cannot, one that is not `required` is left to refinement."""

    term: Expr
    origin: Origin
    required: bool


class WallLayout:
    """The walls of a statement, and what tells their two sides apart.

    `volume_terms` are switches that take one form all over a subdomain, and `surface_terms` all over a piece of the
    boundary. The arguments of the switches that the mesh does not follow are in `unfollowed`.
    """

    def __init__(self, statement: Statement) -> None:
        """Finds the walls, chooses the frame, and lists recipes for the walls, or planes to cut a file's mesh along."""
        self.statement = statement
        self.unfollowed: set[Expr] = set()
        self.region_terms = [_truth(level) for level in statement.regions.values()]
        is_meshed = statement.mesh is not None and statement.mesh.cad is None
        # In a plane, or in a file's mesh, a point source is where the planes of its impulses cross.
        is_marked = len(statement.space) == 3 and not is_meshed
        self.source_places: list[Mapping[str, float]] = []
        relations = [self._without_sources(own) if is_marked else own for own in statement.relations]
        volume = list(_volume_demands(statement, relations))
        surface = list(_surface_demands(statement, relations))
        self.volume_terms = list(dict.fromkeys(demand.term for demand in volume))
        self.surface_terms = list(dict.fromkeys(demand.term for demand in surface))
        walls = self._walls([*volume, *surface])
        self.frame = MeshFrame.of(statement, _curved_coordinates(statement, list(walls)))
        self.planes = _distinct_planes(self.frame, [wall for wall in walls if isinstance(wall, Plane)])
        self._smooth = {wall: demands for wall, demands in walls.items() if isinstance(wall, SmoothWall)}
        self.is_rectilinear = not self._smooth
        variables = frozenset(self.frame.symbols)
        self.is_straight = statement.mesh is None and all(degree(wall.level, variables) <= 1 for wall in self._smooth)
        self.is_implicit = False  # whether some wall has no recipe, so that all are meshed from their levels
        self.recipes = self._recipes() if self.frame.dimension > 1 and not is_meshed else []
        self.flat_walls = self._flat_walls() if is_meshed else []

    def forms(self, terms: Sequence[Expr], points: Floats) -> list[tuple[Expr, ...]]:
        """For each scaled point, the forms that some switches take there."""
        result: list[tuple[Expr, ...]] = [()] * len(points)
        for form, rows in settled_at(self.statement, terms, self.frame.physical(points), self.unfollowed):
            for row in rows.tolist():
                result[row] = form
        return result

    def contains(self, points: Floats) -> Mask:
        """Which scaled points lie in the box and in all the regions."""
        in_regions = evaluate(self.statement, self.region_terms, self.frame.physical(points)) > 0
        return np.asarray(in_regions.all(axis=1) & ((points >= 0) & (points <= self.frame.sides)).all(axis=1))

    @cached_property
    def samples(self) -> Floats:
        """Scaled points that are spread over the box."""
        return self.frame.sides * kronecker_points(_SAMPLES, self.frame.dimension, np.random.default_rng(0))

    def surface_terms_of(self, relation: Relation) -> list[Expr]:
        """The switches in a condition's data."""
        return outermost_switches(self.statement, relation.written)

    def _without_sources(self, relation: Relation) -> Relation:
        """The relation less its sources at points and along lines, whose places are added to `source_places`."""
        if relation.surface:  # where the impulses' planes cut it, a curved surface gets its vertex
            return relation
        rest, sources = split_point_sources(self.statement, relation)
        fixed = {name: value for name, value in relation.fixed.items() if name in self.statement.space}
        self.source_places += [{**fixed, **source.place} for source in sources]
        return replace(relation, written=rest) if sources else relation

    def _walls(self, demands: Sequence[_Demand]) -> dict[Wall, list[_Demand]]:
        """Each wall, with the single switches that ask for it.

        A switch that is not required and has too many walls is recorded as unfollowed instead.
        """
        finder = WallFinder(self.statement)
        walls: dict[Wall, list[_Demand]] = {}
        for outer in dict.fromkeys(demands):
            for term in deciding_switches(self.statement, [outer.term]):
                demand = _Demand(term, outer.origin, outer.required)
                found = self._attempt([demand], partial(finder.of_switch, term))
                if len(found) > _MOST_KINKS and not self._is_required(demand):
                    self.unfollowed.add(argument(term))
                    continue
                for wall in found:
                    walls.setdefault(wall, []).append(demand)
        if len(walls) > MOST_WALLS:
            raise ProblemError(f"the shape has {len(walls):,} surfaces, and the limit is {MOST_WALLS:,}.")
        return walls

    def _recipes(self) -> list[Recipe]:
        """How to make every wall."""
        recipes = [recipe for plane in self.planes for recipe in wall_recipes(self.frame, plane)]
        for wall, demands in self._smooth.items():
            recipes += self._attempt(demands, partial(self._recipes_of, wall, demands))
        return recipes

    def _recipes_of(self, wall: SmoothWall, demands: Sequence[_Demand]) -> list[Recipe]:
        """How to make a smooth wall. There are no recipes for one that makes the whole layout implicit."""
        try:
            return wall_recipes(self.frame, wall)
        except FreeFormSurface:
            if self.statement.mesh is not None or self.source_places or not any(map(self._is_required, demands)):
                raise
        self.is_implicit = True
        return []

    @property
    def smooth_walls(self) -> list[SmoothWall]:
        """The walls that the mesh follows, other than the `planes`."""
        return [
            wall
            for wall, demands in self._smooth.items()
            if not {argument(demand.term) for demand in demands} <= self.unfollowed
        ]

    def _flat_walls(self) -> list[tuple[Floats, Floats]]:
        """A point and the normal of each plane. A file's mesh is cut by nothing else, so other jumps stay in cells."""
        walls: list[Wall] = [*self.planes, *self._smooth]
        for wall, demands in self._smooth.items():
            if degree(wall.level, frozenset(self.frame.symbols)) > 1:
                self.unfollowed |= {argument(demand.term) for demand in demands}
        for relation in self.statement.conditions:
            if self.statement.parts.get(relation.surface or "") in self.unfollowed:
                raise ProblemError(
                    f"the boundary of {relation.surface} is curved, so the file's mesh cannot be cut along it. Name "
                    "that volume in the mesh file, or give the shape as a STEP file.",
                    relation.origin,
                )
        return [plane for wall in walls if (plane := flat_wall(self.frame, wall)) is not None]

    def _attempt(self, demands: Sequence[_Demand], build: Callable[[], list[Item]]) -> list[Item]:
        """What `build` returns. If it fails, the first demand that is required gets the blame, or all are dropped."""
        try:
            return build()
        except ProblemError:
            for demand in filter(self._is_required, demands):
                with blaming(demand.origin):
                    raise
        self.unfollowed |= {argument(demand.term) for demand in demands}
        return []

    def _is_required(self, demand: _Demand) -> bool:
        """Whether to refuse the problem if the mesh cannot follow this switch. A mere kink never is."""
        return demand.required and is_jump(self.statement, demand.term)


def _truth(level: Expr) -> Expr:
    """1 where the level is positive, and 0 elsewhere."""
    return If(level, sympy.S.One, sympy.S.Zero)


def _demands(statement: Statement, expression: Expr, origin: Origin, required: bool) -> Iterator[_Demand]:
    """A demand for each outermost switch in the expression. `origin` is the line of the problem to blame for it."""
    return (_Demand(term, origin, required) for term in outermost_switches(statement, expression))


def _volume_demands(statement: Statement, relations: Sequence[Relation]) -> Iterator[_Demand]:
    """The switches that part subdomains: regions, parts, coefficients, integrands, and a condition's plane."""
    for name, level in statement.regions.items():
        yield from _demands(statement, _truth(level), Origin(f"region: {name}"), True)
    for name, level in statement.parts.items():
        is_used = any(relation.surface == name for relation in statement.conditions)
        yield from _demands(statement, _truth(level), Origin(f"define: {name}"), is_used)
    for relation in relations:
        for term in nonlocal_terms(relation.written):  # which reach beyond the place where their relation holds
            yield from _demands(statement, _in_coordinates(statement, term), relation.origin, False)
        if codimension(statement, relation) == 0:
            # Initial data are projected, so they may jump anywhere.
            is_equation = any(relation.origin is equation.origin for equation in statement.equations)
            for part in (relation.written, relation.where):
                yield from _demands(statement, part, relation.origin, is_equation)
        elif codimension(statement, relation) == 1:
            for name in set(relation.fixed) & set(statement.space):
                if relation.fixed[name] not in statement.domain[name]:
                    yield _Demand(_truth(symbol(name) - relation.fixed[name]), relation.origin, True)


def _in_coordinates(statement: Statement, integral: Expr) -> Expr:
    """The integral with each variable that runs along a coordinate of space, as x#1 does, named by that coordinate."""
    names = {atom: atom.name.partition("#")[0] for atom in symbols_in(integral)}
    return integral.xreplace({atom: symbol(name) for atom, name in names.items() if name in statement.space})


def _surface_demands(statement: Statement, relations: Sequence[Relation]) -> Iterator[_Demand]:
    """The switches that part the boundary: those in the data of conditions, and in their `where`."""
    for relation in relations:
        if codimension(statement, relation) == 1:
            yield from _demands(statement, relation.written, relation.origin, True)
            # `where` may be shifted by a hair, which would leave a sliver beside the level as it was written.
            for level in relation.cuts:
                yield from _demands(statement, _truth(level), relation.origin, True)


def _curved_coordinates(statement: Statement, walls: Sequence[Wall]) -> frozenset[str]:
    """The coordinates on which some curved wall depends."""
    if statement.mesh is not None:
        return frozenset(statement.space)
    variables = frozenset(map(symbol, statement.space))
    levels = [wall.level for wall in walls if isinstance(wall, SmoothWall) and degree(wall.level, variables) > 1]
    return frozenset(name for level in levels for name in coordinates_of(statement, level))


def _distinct_planes(frame: MeshFrame, planes: Sequence[Plane]) -> list[Plane]:
    """The inner planes, less those that repeat another to rounding. Two too close to mesh apart are an error."""
    distinct = []
    for axis, name in enumerate(frame.statement.space):
        values = np.unique([*frame.statement.domain[name], *(plane.value for plane in planes if plane.axis == axis)])
        values = values[np.diff(values, prepend=-np.inf) > TOLERANCE / 10 * frame.scale[axis]]
        gaps = np.diff(values)
        if gaps.min() < FINEST * frame.scale[axis] and frame.dimension > 1:
            raise ProblemError(
                f"the layer at {name} = {values[gaps.argmin()]:.6g} is {gaps.min():.3g} thick, which is too thin "
                "beside the domain's size to be meshed."
            )
        distinct += [Plane(axis, value) for value in values[1:-1].tolist()]
    return distinct
