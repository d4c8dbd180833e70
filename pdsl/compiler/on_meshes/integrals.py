"""Integrals of expressions of mesh fields over volumes, surfaces and plane sections, by the mesh's own cells.

Elements are cells of the mesh, or facets, which are the cells' sides. A level is a function whose zero set is a
surface. `If(level, a, b)` is a where its level is positive, and b elsewhere. Such a switch is settled in a subdomain of
the mesh if it takes one branch all over it. The outer points are the values of the variables that an integral leaves
free, such as time. A jet variable is a field or one of its derivatives, taken as a plain symbol.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import sympy
from sympy import Expr, S

from pdsl.compiler.integrals import coordinate_of, with_true_normals
from pdsl.compiler.on_meshes.materials import Materials, switch_of
from pdsl.compiler.on_meshes.surfaces import boundary_of, by_side_of_levels, facets_of, in_plane
from pdsl.compiler.on_meshes.values import MeshEvaluator
from pdsl.compiler.point_arrays import Points
from pdsl.fields.base import Floats
from pdsl.language.statement import NEARNESS, Statement
from pdsl.language.symbols import (
    Floor,
    If,
    Integral,
    JetVariable,
    SpaceIntegral,
    jet_variables,
    nonlocal_terms,
    normal,
    symbol,
)
from pdsl.language.symbols import partial as partial_derivative
from pdsl.numerics.mesh.adaptive import AdaptiveIntegrator
from pdsl.numerics.mesh.quadrature import CellRule, Elements

_BUDGET = 300_000  # points of refinement for all the values that are asked for at once: about a second


@dataclass(frozen=True)
class MeshIntegral:
    """The integral of `integrand` over some elements, or over the zero set of `level` within them.

    The integrand holds every weight. With a level, it also holds the size of that level's gradient.
    """

    elements: Elements
    integrand: Expr
    where: Expr = S.One  # a factor that is taken at each point as it stands, whatever the point's subdomain
    level: Expr | None = None
    plane: tuple[str, Expr] | None = None  # the coordinate and its value, if the level is that of a section


@dataclass(frozen=True)
class Corrections:
    """What to add to an integral, given the degree of its rules, and whether it diverges.

    They come from the weak form. The quantities that a user reads off a solution pass them in. The audit, which tests a
    solution independently of the method, does not.
    """

    of_value: Callable[[MeshEvaluator, MeshIntegral, int], float]
    diverges: Callable[[MeshEvaluator, MeshIntegral], bool]


def lowered_integrals(materials: Materials, term: Expr) -> list[MeshIntegral] | None:
    """The parts whose sum is this integral, or None if it runs along fewer coordinates than a surface does."""
    if not isinstance(term, SpaceIntegral):
        nest = _lowered_nest(materials, term)
        return None if nest is None else [nest]
    statement = materials.statement
    cells = _all_cells(materials)
    weighted = term.integrand * statement.volume_element
    if term.surface is None:
        return [MeshIntegral(cells, weighted * term.where)]
    facets = facets_of(materials, term.surface)
    if facets is None:
        return [_through_cells(materials, weighted * term.where, statement.parts[term.surface])]
    if statement.system != "cartesian":  # an axis has no area, and a hoop strain there is 0/0
        facets = facets[~in_plane(statement, facets, "r", 0.0)]
    weighted = with_true_normals(statement, weighted)
    return [MeshIntegral(own, weighted, where) for own, where in by_side_of_levels(materials, facets, term.where)]


def _lowered_nest(materials: Materials, term: Expr) -> MeshIntegral | None:
    """Nested one-dimensional integrals as one `MeshIntegral`, or None if they cannot be written so.

    Along all coordinates of space they give an integral over cells, and along all but one, over a plane section.
    """
    statement = materials.statement
    limits: dict[str, tuple[Expr, Expr]] = {}
    coordinates: dict[str, str] = {}  # of each bound variable
    integrand = term
    while len(inner := [part for part in sympy.Mul.make_args(integrand) if part.func == Integral]) == 1:
        body, bound, lower, upper = inner[0].args
        name = coordinate_of(statement, inner[0])
        if name not in statement.space or name in limits:
            return None
        coordinates[bound.name] = name
        limits[name] = (lower, upper)
        integrand = integrand.xreplace({inner[0]: body})
    others = [name for name in statement.space if name not in limits]
    if not limits or len(others) > 1 or nonlocal_terms(integrand) or term.has(*map(symbol, limits)):
        return None
    integrand *= sympy.Mul(*(_between(statement, name, *ends) for name, ends in limits.items()))
    across = symbol(others[0]) if others else None
    places = {dict(jet.at).get(across.name) for jet in _in_space(statement, integrand)} if across else set()
    if len(places) > 1 or any(isinstance(place, str) for place in places):
        return None
    if across is not None and not places and not integrand.has(across):
        return None  # all sections are alike, so none is named
    if across is not None:
        integrand = integrand.xreplace({across: symbol(_outer(across.name))})
    unbound = _unbound(statement, integrand, coordinates)
    if unbound is None:
        return None
    if across is None:
        return MeshIntegral(_all_cells(materials), unbound)
    place = places.pop() if places else None
    outer = symbol(_outer(across.name))
    value = outer if place is None else sympy.Float(place)
    level = _plane(statement, across, value)
    return MeshIntegral(_all_cells(materials), unbound, level=level, plane=(across.name, value))


def integrate_on_mesh(
    evaluator: MeshEvaluator, integral: MeshIntegral, order: int, outer: Points, corrections: Corrections | None
) -> tuple[Floats, Floats]:
    """The value and the error of quadrature at each point of `outer`, for fields of this order.

    The error is infinite if the `corrections` show that the integral diverges.
    """
    shape = np.broadcast_shapes(*(values.shape for values in outer.values()))
    columns = {
        _outer(name) if name in evaluator.statement.space else name: np.broadcast_to(values, shape)
        for name, values in outer.items()
    }
    degree = order + 2  # products of fields have higher terms, but these are as small as the fields' own last
    shared = AdaptiveIntegrator(integral.elements, degree)
    values = np.empty(shape)
    errors = np.empty(shape)
    diverges = False
    for index in np.ndindex(shape):
        here = replace(evaluator, fixed={name: np.asarray(column[index]) for name, column in columns.items()})
        own = _on_face(here, integral)
        integrator = shared if own is integral else AdaptiveIntegrator(own.elements, degree)
        switches = _switches(evaluator.materials, own)
        levels = partial(_levels, here, switches) if switches else None
        values[index], errors[index] = integrator.integrate(
            partial(_integrand, here, own), levels, own.level is not None, _BUDGET // values.size
        )
        if corrections:
            values[index] += corrections.of_value(here, own, 2 * order)
        if corrections and not any(index):  # the corners are the same at all times
            diverges = corrections.diverges(here, own)
    return values, errors + (np.inf if diverges else 0.0)


def _on_face(evaluator: MeshEvaluator, integral: MeshIntegral) -> MeshIntegral:
    """The integral over facets, which is many times quicker, if it is a section at a face of the box. Else itself."""
    if integral.plane is None:
        return integral
    name, place = integral.plane
    value = float(evaluator.fixed[place.name] if place.is_Symbol else place)
    if value not in evaluator.statement.domain[name]:
        return integral
    boundary = boundary_of(evaluator.mesh)
    return MeshIntegral(boundary[in_plane(evaluator.statement, boundary, name, value)], integral.integrand)


def _outer(coordinate: str) -> str:
    """The name of a coordinate's value outside an integral that binds it."""
    return f"{coordinate}#outer"


def _integrand(evaluator: MeshEvaluator, integral: MeshIntegral, rule: CellRule) -> Floats:
    """The integrand at the rule's points, and zero at those that `where` leaves out."""
    values = evaluator.values((integral.integrand,), rule)[0]
    if integral.where == 1:
        return values
    return np.where(evaluator.values((integral.where,), rule, settle=False)[0] > 0, values, 0.0)


@dataclass(frozen=True)
class _Switch:
    """A function whose sign decides a branch of the integrand, and the subdomains in which it is settled."""

    level: Expr
    settled: tuple[int, ...] = ()


def _switches(materials: Materials, integral: MeshIntegral) -> list[_Switch]:
    """Where the integrand may jump or have a kink within a cell. The integral's own level comes first."""
    found = [] if integral.level is None else [_Switch(integral.level)]
    found += [_Switch(_level_of(node)) for node in _branches(integral.where)]
    for label in materials.labels.tolist():
        for node in _branches(materials.settled(integral.integrand, label)):
            settled = tuple(materials.values(switch_of(node))) if materials.is_switch(node) else ()
            found.append(_Switch(_level_of(node), settled))
    return list(dict.fromkeys(found))


def _branches(expression: Expr) -> list[Expr]:
    """Each `If` and `Floor` that is under no further integral."""
    if not expression.has(If, Floor) or expression in nonlocal_terms(expression):
        return []
    inner = [node for part in expression.args for node in _branches(part)]
    may_switch = isinstance(expression, Floor) or (isinstance(expression, If) and not expression.args[0].is_positive)
    return [expression, *inner] if may_switch else inner


def _level_of(node: Expr) -> Expr:
    """A function that changes sign where an `If` or a `Floor` switches."""
    return node.args[0] if isinstance(node, If) else sympy.sin(sympy.pi * node.args[0])


def _levels(evaluator: MeshEvaluator, switches: Sequence[_Switch], rule: CellRule) -> Floats:
    """The switches' levels at the rule's points, as (switches, points). One that is settled at a point gives 1."""
    rows = evaluator.values(tuple(switch.level for switch in switches), rule, settle=False)
    labels = evaluator.mesh.subdomains[rule.points.cells]
    for row, switch in zip(rows, switches):
        row[np.isin(labels, switch.settled)] = 1.0
    return rows


def _all_cells(materials: Materials) -> Elements:
    """Every cell of the mesh, as elements to integrate over."""
    return Elements(materials.mesh, np.arange(len(materials.mesh)))


def _through_cells(materials: Materials, weighted: Expr, level: Expr) -> MeshIntegral:
    """The integral of `weighted` over the zero set of a level that cuts through cells. No field jumps there."""
    statement = materials.statement
    gradient = {name: partial_derivative(level, symbol(name)) for name in statement.space}
    steepness = sympy.sqrt(sympy.Add(*(slope**2 for slope in gradient.values())))
    changes = {normal(name): -slope / steepness for name, slope in gradient.items()}
    changes |= {jet.symbol: replace(jet, outer=False).symbol for jet in jet_variables(weighted)}
    just_inside = level - NEARNESS * max(map(statement.length, statement.space)) * steepness
    integrand = with_true_normals(statement, weighted).xreplace(changes) * steepness
    return MeshIntegral(_all_cells(materials), integrand, level=just_inside)


def _plane(statement: Statement, across: Expr, place: Expr) -> Expr:
    """The level of a plane, moved a hair towards the middle of the domain so that it runs along no facet."""
    middle = sum(statement.domain[across.name]) / 2
    hair = NEARNESS * statement.length(across.name)
    return across - place - If(place - middle, -hair, hair)


def _between(statement: Statement, coordinate: str, start: Expr, stop: Expr) -> Expr:
    """A function of the coordinate that is 1 from start up to stop, -1 from stop up to start, and 0 elsewhere.

    As a factor of the integrand, it stands for the limits of an integral that is taken over all the cells.
    """

    def beyond(limit: Expr) -> Expr:
        """The step function that is 1 above the limit. It is a constant if the limit is at an end or outside."""
        first, last = statement.domain[coordinate]
        value = limit.xreplace({symbol(name): S(value) for name, value in statement.parameters.items()})
        if value.is_number and not first < float(value) < last:  # a curved facet may bulge out of the box
            return S.One if float(value) <= first else S.Zero
        return If(symbol(coordinate) - limit, 1, 0)

    return beyond(start) - beyond(stop)


def _in_space(statement: Statement, expression: Expr) -> list[JetVariable]:
    """The expression's jet variables whose fields depend on space."""
    return [jet for jet in jet_variables(expression) if set(statement.fields[jet.field]) & set(statement.space)]


def _unbound(statement: Statement, integrand: Expr, coordinates: dict[str, str]) -> Expr | None:
    """The integrand with each bound variable replaced by its coordinate, as `coordinates` pairs them.

    None if a field is taken anywhere but at those variables.
    """
    changes = {symbol(bound): symbol(name) for bound, name in coordinates.items()}
    for jet in _in_space(statement, integrand):
        at = dict(jet.at)
        if any(at.get(name) != bound for bound, name in coordinates.items()):
            return None
        kept = tuple((name, place) for name, place in jet.at if name not in statement.space)
        changes[jet.symbol] = replace(jet, at=kept).symbol
    return integrand.xreplace(changes)
