"""A problem's fluxes and boundary conditions, linearised about a solution at points of its mesh.

A pressure is a field that acts as the Lagrange multiplier of a constraint, such as incompressibility. A facet is a side
of a cell. A jet variable is a field or one of its derivatives, taken as a plain symbol. On an interface it is `outer`
if it is taken on the far side.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import numpy as np
from sympy import Expr, S

from pdsl.compiler.integrals import with_true_normals
from pdsl.compiler.on_meshes.materials import Materials
from pdsl.compiler.on_meshes.surfaces import boundary_of, by_side_of_levels, centres_of, facets_of, in_plane
from pdsl.compiler.on_meshes.values import MeshEvaluator
from pdsl.compiler.orders import Unsupported
from pdsl.fields.base import Floats
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import JetVariable, expand_derivatives, jet_variables, partial, symbol
from pdsl.numerics.mesh.mesh import MeshPoints
from pdsl.numerics.mesh.quadrature import CellRule, Elements, FacetRule
from pdsl.numerics.mesh.reference import Indices

_NEGLIGIBLE = 1e-13  # of the largest entry of a small matrix: rounding


@dataclass(frozen=True)
class Balances:
    """For each of `fields`: div(weight * flux)/weight + source = 0, where div adds the derivatives along coordinates.

    Each of the `pressures` enforces one of the `constraints`.
    """

    statement: Statement
    weight: Expr  # such as r about an axis, also where that is written out in Cartesian coordinates
    fields: tuple[str, ...]
    fluxes: tuple[tuple[Expr, ...], ...]
    sources: tuple[Expr, ...]
    pressures: tuple[str, ...]
    constraints: tuple[Expr, ...]
    definitions: Mapping[Expr, Expr]  # of the fields that stand for formulas, as Darcy's velocity does for a gradient
    point_sources: tuple[tuple[str, Mapping[str, float]], ...]  # the field and the place of each, or of a line source
    has_all_sources: bool  # False if an impulse or an integral adds to `sources`, which then serve for nothing

    def by_gradients(self, expression: Expr) -> list[list[Expr]]:
        """The partial derivatives by the slope of each field along each coordinate."""
        space = self.statement.space
        return [[partial(expression, JetVariable(name, (along,)).symbol) for along in space] for name in self.fields]

    def by_pressures(self, expression: Expr) -> list[Expr]:
        """The partial derivatives of the expression by each pressure."""
        return [partial(expression, JetVariable(name).symbol) for name in self.pressures]

    def holds_fluxes(self, expression: Expr) -> bool:
        """Whether it depends on a pressure, or on a gradient of one of the fields."""
        partials = [*self.by_pressures(expression), *(part for row in self.by_gradients(expression) for part in row)]
        return any(part != 0 for part in partials)


@lru_cache(maxsize=8)
def balances_of(statement: Statement) -> Balances | None:
    """The statement's equations as fluxes and sources, read from its weak form.

    None if no equation of second order has a flux in terms of the solution's fields alone.

    In the weak form's plan, a `DIFFUSING` field is one with a flux, and the `functionals` are symbols of that plan
    which are no fields of the solution.
    """
    from pdsl.compiler.weak.plan import Role, weak_plan  # late, so that a solve on a grid never loads it

    try:
        plan = weak_plan(statement)
    except Unsupported:
        return None

    def can_be_read(part: Expr) -> bool:
        return not part.has(*plan.functionals) and all(jet.field in statement.fields for jet in jet_variables(part))

    # A multiplier only takes up what the data lack of being compatible, which is nothing.
    known = {JetVariable(multiplier.name).symbol: S.Zero for multiplier in plan.multipliers}
    fields = tuple(plan.having(Role.DIFFUSING))
    pressures = tuple(plan.having(Role.PRESSURE))
    fluxes = tuple(plan.forms[name].flux for name in fields)
    sources = tuple(plan.forms[name].source.xreplace(known) for name in fields)
    constraints = tuple(plan.forms[name].source.xreplace(known) for name in pressures)
    if not fields or not all(map(can_be_read, (*constraints, *chain(*fluxes)))):
        return None
    points = tuple((name, source.place) for name, own in plan.point_sources.items() for source in own)
    has_impulses = bool(points) or any(form.sheets for form in plan.forms.values())
    is_whole = plan.statement is statement and not has_impulses and all(map(can_be_read, sources))
    named = {JetVariable(name).symbol: plan.forms[name].source for name in plan.having(Role.POINTWISE)}
    definitions = {
        value: -residual.xreplace({value: S.Zero}) / slope
        for value, residual in named.items()
        if (slope := partial(residual, value)) != 0 and not slope.has(value) and can_be_read(residual)
    }
    return Balances(
        statement, plan.weight, fields, fluxes, sources, pressures, constraints, definitions, points, is_whole
    )


def array_of(evaluator: MeshEvaluator, expressions: Sequence[object], where: MeshPoints | CellRule) -> Floats:
    """The values of nested lists of expressions, with the points in the first axis.

    A value that is not finite is given as zero.
    """
    entries = np.array(expressions, dtype=object)
    rows = evaluator.values(tuple(entries.flat), where)
    return np.nan_to_num(rows.T.reshape(rows.shape[1], *entries.shape), posinf=0.0, neginf=0.0)


def conditions_on_facets(evaluator: MeshEvaluator) -> list[tuple[Expr, Indices]]:
    """Each condition on a surface, as a residual with symbols for the normal, and the facets where it holds."""
    statement = evaluator.statement
    found = []
    for condition in statement.conditions:
        if (facets := facets_of_condition(evaluator, condition)) is not None:
            fixed = {symbol(name): S(value) for name, value in condition.fixed.items()}
            residual = expand_derivatives(condition.written, statement.fields).xreplace(fixed)
            found.append((with_true_normals(statement, residual), facets))
    return found


def facets_of_condition(evaluator: MeshEvaluator, condition: Relation) -> Indices | None:
    """The numbers of the facets where a condition holds. None if it is on no surface of the mesh."""
    place = _place_of(evaluator.materials, condition)
    if place is None or not len(place):
        return None
    chosen = [
        facets.numbers[evaluator.values((where,), centres_of(facets), settle=False)[0] > 0]
        for facets, where in by_side_of_levels(evaluator.materials, place, condition.where)
    ]
    return np.concatenate(chosen)


def holds_jump(residual: Expr) -> bool:
    """Whether it reads a field on the far side of an interface, as jump(T) does."""
    return any(jet.outer for jet in jet_variables(residual))


def flux_weights(evaluator: MeshEvaluator, balances: Balances, expression: Expr, rule: FacetRule) -> Floats:
    """The weights of the normal fluxes and the constraints in an expression, as (points, fields + constraints).

    To first order, the expression is their weighted sum plus a rest with no pressure and no normal derivative.
    """

    def normal_partials(parts: Sequence[Expr]) -> Floats:
        """The derivatives by each normal slope and then each pressure, as (points, parts, fields + pressures)."""
        gradients = array_of(evaluator, [balances.by_gradients(part) for part in parts], rule)
        pressures = array_of(evaluator, [balances.by_pressures(part) for part in parts], rule)
        return np.concatenate([np.einsum("nejb,nb->nej", gradients, rule.normals), pressures], axis=2)

    of_fluxes = [np.einsum("naj,na->nj", normal_partials(flux), rule.normals) for flux in balances.fluxes]
    of_constraints = [normal_partials([constraint])[:, 0] for constraint in balances.constraints]
    columns = np.stack([*of_fluxes, *of_constraints], axis=2)
    return solve_scaled(columns, normal_partials([expression])[:, 0])


def solve_scaled(matrices: Floats, right: Floats) -> Floats:
    """Least-squares solutions of many small systems, whose rows and columns may be in any units.

    `matrices` is (systems, rows, columns), `right` is (systems, rows), and the result is (systems, columns).
    """
    rows = np.abs(matrices).max(axis=2) + np.finfo(float).tiny
    scaled = matrices / rows[..., None]
    columns = np.abs(scaled).max(axis=1)
    columns = np.where(columns > _NEGLIGIBLE, columns, 1.0)
    inverses = np.linalg.pinv(scaled / columns[:, None], rcond=_NEGLIGIBLE)
    return np.einsum("nij,nj->ni", inverses, np.where(scaled.any(axis=2), right, 0.0) / rows) / columns


def _place_of(materials: Materials, condition: Relation) -> Elements | None:
    """The facets of a condition's surface or of its face of the box. None for one at a point or at an instant."""
    statement = materials.statement
    if condition.surface:
        return None if condition.fixed else facets_of(materials, condition.surface)
    if len(condition.fixed) != 1 or not set(condition.fixed) <= set(statement.space) <= {
        *condition.free,
        *condition.fixed,
    }:
        return None
    ((name, place),) = condition.fixed.items()
    boundary = boundary_of(materials.mesh)
    return boundary[in_plane(statement, boundary, name, place)]
