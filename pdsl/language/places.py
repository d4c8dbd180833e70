"""The faces and surfaces on which conditions hold, and a condition's terms there.

A place is where a condition holds: some fixed coordinates, and perhaps a named surface. A face is where one
coordinate is at an end of its interval. A jet variable is the symbol for a field or one of its derivatives, such as
u or u_xx. Its `at` lists the coordinates at which it is pinned, as in u(0, t). A condition's `written` form is its
residual with the derivatives of fluxes not carried out. A surface's level is a level-set function that is positive
inside. `from_inside` takes a coefficient that jumps exactly on a face at its inner value.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import sympy
from sympy import Expr, S

from pdsl.language.axis import is_axis
from pdsl.language.bounds import with_finite_bounds
from pdsl.language.calculus import around_space_integrals, dependence
from pdsl.language.environment import Environment
from pdsl.language.errors import ProblemError
from pdsl.language.one_sided import from_inside
from pdsl.language.statement import BOUNDARY, BOX, Frozen, Relation, Statement
from pdsl.language.surfaces import holds_normals
from pdsl.language.symbols import If, Indicator, Minimum, SpaceIntegral, jet_variables, normal
from pdsl.language.tensors import entries_of


@dataclass(frozen=True)
class ConditionPlace:
    """Fixed coordinates, and perhaps a surface. `face` is the one among them that makes it a face named by `on`."""

    fixed: Mapping[str, float]
    surface: str | None = None
    face: str | None = None
    named: str | None = None  # the name after `on`

    def within(self, fixed: Mapping[str, float], statement: Statement) -> ConditionPlace:
        """The part of the place at which further coordinates are fixed."""
        both = {**fixed, **self.fixed}
        return replace(self, fixed={name: both[name] for name in statement.coordinates if name in both})


def places_named(statement: Statement, name: str, fields: Collection[str]) -> list[ConditionPlace]:
    """The places that `on name` stands for in a condition on these fields.

    `BOX` is the faces of the bounding box, and `BOUNDARY` also the edges of the regions that cut the domain out of it.
    A periodic face, or an axis of symmetry, is no boundary.
    """
    own = [c for c in statement.space if any(c in statement.fields[field] for field in fields)]
    if not own:
        raise ProblemError("the fields of this condition do not depend on space, so have no boundary.")
    if statement.mesh is not None or name not in (BOUNDARY, BOX):
        return [ConditionPlace({}, surface=name, named=name)]
    finite = with_finite_bounds(statement)
    places = [
        ConditionPlace({coordinate: end}, face=coordinate, named=name)
        for coordinate in own
        if coordinate not in statement.periodic
        for end in statement.domain[coordinate]
        if not any(math.isfinite(end) and is_axis(finite, field, coordinate, end) for field in fields)
    ]
    if name == BOUNDARY:
        places += [ConditionPlace({}, surface=region, named=name) for region in statement.regions]
    if not places:
        raise ProblemError("there is no such boundary: every face is periodic or an axis.")
    return places


def with_place(scope: Environment, statement: Statement, condition: Relation, place: ConditionPlace) -> Relation:
    """The condition with the place taken out of its jet variables, and with the normal there put in."""
    residual = _without_place(condition.residual, place.fixed)
    written = residual if condition.written == condition.residual else _without_place(condition.written, place.fixed)
    if holds_normals(residual, statement.space):
        normals = _normal_at(scope, statement, place)

        def with_normals(expression: Expr) -> Expr:
            return around_space_integrals(expression, lambda outside: outside.xreplace(normals))

        residual = with_normals(residual)
        written = written if place.surface else with_normals(written)
    if (inner := from_inside(statement, residual, place.fixed)) != residual:
        written = residual = inner
    entering = set(dependence(residual, statement.coordinates, statement.fields))
    entering.update(statement.space if place.surface else ())
    free = tuple(name for name in statement.coordinates if name in entering and name not in place.fixed)
    return replace(
        condition, residual=residual, written=written, free=free, fixed=Frozen(place.fixed), surface=place.surface
    )


def _without_place(expression: Expr, fixed: Mapping[str, float]) -> Expr:
    """The expression with its jet variables following the relation's place, where they were fixed at that place."""

    def outside(part: Expr) -> Expr:
        """Unpins the jet variables that are outside any integral over space."""
        changes = {}
        for jet in jet_variables(part):
            elsewhere = tuple((name, at) for name, at in jet.at if fixed.get(name) != at)
            changes[jet.symbol] = replace(jet, at=elsewhere).symbol
        return part.xreplace(changes)

    def inside(integral: SpaceIntegral) -> Expr:
        unbound = {name: at for name, at in fixed.items() if not integral.binds(name)}
        return integral.mapped(lambda part: _without_place(part, unbound))

    return around_space_integrals(expression, outside, inside)


def _normal_at(scope: Environment, statement: Statement, place: ConditionPlace) -> dict[Expr, Expr]:
    """The value of each symbol of the normal. On a mesh none is known, so there they stay symbols."""
    if place.surface:
        level = statement.level(place.surface)
        if level is None or level.has(Indicator):
            return {}
        return dict(zip(map(normal, statement.space), _outward(scope, level, 1)))
    faces = [name for name in statement.space if name in place.fixed]
    if len(faces) != 1 or place.fixed[faces[0]] not in statement.domain[faces[0]]:
        raise ProblemError("dn needs one face of the boundary. Add 'on boundary', or write a derivative such as u_x.")
    outward = S.One if place.fixed[faces[0]] == statement.domain[faces[0]][1] else S.NegativeOne
    return {normal(name): outward if name in faces else S.Zero for name in statement.space}


def _outward(scope: Environment, level: Expr, sign: int) -> list[Expr]:
    """The unit vector along which `sign*level` falls.

    A level of many holes is a nest of `If`s. Each hole is normalised by itself, which keeps the expression short.
    """
    factor, rest = level.as_coeff_Mul()
    rest = rest.as_if() if isinstance(rest, Minimum) else rest
    if isinstance(rest, If):
        switch, *branches = rest.args
        above, below = (_outward(scope, branch, sign if factor > 0 else -sign) for branch in branches)
        return [If(switch, first, second) for first, second in zip(above, below)]
    gradient = entries_of(scope.vectors.gradient(level))
    slopes = [scope.calculus.expand(gradient[scope.frame.directions.index(name),]) for name in scope.frame.space]
    if not any(slope != 0 for slope in slopes):  # a constant branch, which is no part of the surface
        return slopes
    length = sympy.Pow(sympy.Add(*(slope**2 for slope in slopes)), S.Half)
    return [-sign * slope / length for slope in slopes]
