"""Which equation governs which field, and what kind of field each is. It depends on no mesh.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. A relation is an equation or a
condition, held as `residual = 0`. A march is an integration in time from an initial state, and a rate is a
derivative in time. A field of space depends on space, and a uniform one does not. A functional is a number that
depends on a whole field: an integral, or a value at a point. A multiplier is an unknown constant source that lets
one more condition be imposed, such as one that fixes a pressure's level, or additive constant. `Unsupported` is
raised with the reason why this method cannot take a problem, in which 'it' is mostly the method.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import sympy
from sympy import Expr, S

from pdsl.compiler.discontinuities.breaks import depends_on_a_field
from pdsl.compiler.discontinuities.conservation_form import steppable
from pdsl.compiler.march import March, find_march
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.plan import FieldEquation, LagrangeMultiplier, Plan
from pdsl.compiler.point_sources import PointSource
from pdsl.compiler.weak.algebra import jets_in
from pdsl.compiler.weak.divergence import DivergenceForm, divergence_form, expanded, in_space, jumps_along, space_order
from pdsl.compiler.weak.functionals import Functional, FunctionalCollector
from pdsl.compiler.weak.point_terms import PointTermCollector
from pdsl.compiler.weak.rewriting import integration_weight, with_fluxes_substituted
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import Diff, JetVariable, expand_derivatives, symbol, symbols_in
from pdsl.numerics.assignment import assign

if TYPE_CHECKING:
    from pdsl.compiler.weak.incompressibility import NearlyIncompressible

_MOST_DIMENSIONS = 3


class Role(Enum):
    DIFFUSING = auto()  # its equation holds its second derivatives, so it has a flux and a condition on every boundary
    PRESSURE = auto()  # it enforces a constraint on the gradients of diffusing fields, such as div(U) = 0
    ADVECTED = auto()  # its equation holds its first derivatives only
    POINTWISE = auto()  # its equation holds none of its derivatives in space
    UNIFORM = auto()  # it does not depend on space


@dataclass(frozen=True, eq=False)
class WeakPlan(Plan):
    """Each field's role and equation, in divergence form. In its forms and `conditions`, every functional is a
    symbol.
    """

    roles: Mapping[str, Role] = field(default_factory=dict)  # of each of `fields`
    forms: Mapping[str, DivergenceForm] = field(default_factory=dict)  # of each field that depends on space
    uniform_rows: Mapping[str, Expr] = field(default_factory=dict)  # the residual that goes with each other field
    conditions: Mapping[int, Relation] = field(default_factory=dict)  # those on surfaces, by number in the statement
    functionals: Mapping[Expr, Functional] = field(default_factory=dict)
    weight: Expr = S.One  # of every integral of the weak form
    point_sources: Mapping[str, Sequence[PointSource]] = field(default_factory=dict)  # in each field's equation
    point_loads: Mapping[Expr, Mapping[str, float]] = field(default_factory=dict)  # the place of each one's symbol
    solids: Sequence["NearlyIncompressible"] = ()  # each adds a pressure, the last of `fields`, to the statement's

    def having(self, *roles: Role) -> list[str]:
        """The fields that have one of these roles."""
        return [name for name, role in self.roles.items() if role in roles]

    def localised(self, expression: Expr) -> Expr:
        """The expression with the symbols of its functionals. Raises Unsupported if the plan lacks one."""
        collector = FunctionalCollector(self.statement)
        collector.symbols = {functional: atom for atom, functional in self.functionals.items()}
        relation = replace(self.statement.equations[0], written=expression, residual=expression)
        localised = collector.localised(relation).residual
        if len(collector.symbols) > len(self.functionals):
            raise Unsupported("it cannot follow an integral of the solution there")
        return localised


@lru_cache(maxsize=8)
def weak_plan(statement: Statement) -> WeakPlan:
    """Pairs the fields with their equations, and puts those into divergence form.

    Raises Unsupported if the statement has no weak form of the kind that is built here.
    """
    statement = steppable(statement)
    march = _march(statement)
    _check_coordinates(statement)
    collector = FunctionalCollector(statement)
    initial = [condition for start in (march.initial if march else ()) for condition in start.conditions]
    originals = [r for r in statement.relations if not any(r is condition for condition in initial)]
    count = len(statement.equations)
    points = PointTermCollector(statement)
    local = [points.without_impulses(collector.localised(own), number < count) for number, own in enumerate(originals)]
    _check_jumps(statement, [*originals[:count], *local[count:], *initial])
    relations = with_fluxes_substituted(statement, local)
    original = {id(relation): own for relation, own in zip(relations, originals)}
    equations = [relation for relation in relations[:count] if _has_field_of_space(statement, relation)]
    uniform = [relation for relation in relations if not _has_field_of_space(statement, relation)]
    on_surfaces = [relation for relation in relations[count:] if _has_field_of_space(statement, relation)]
    for condition in on_surfaces:
        _check_condition(statement, condition)

    paired = _pair(statement, equations)
    roles = _roles(statement, paired)
    weight = integration_weight(statement)
    forms = {name: _form(statement, name, paired[name], roles, weight) for name in paired}
    functionals = {atom: functional for functional, atom in collector.symbols.items()}
    owned, spare = _uniform_rows(statement, roles, uniform, functionals)
    multipliers = []
    for number, relation in enumerate(spare):
        condition = original[id(relation)]
        constrained = next(jet.field for jet in jets_in(condition.residual) if jet.field in paired)
        multipliers.append(LagrangeMultiplier(f"multiplier#{number}", constrained, condition))
        owned[multipliers[-1].name] = relation
    forms = _with_multipliers(statement, forms, multipliers)

    governing = paired | owned
    names = [*statement.fields, *(multiplier.name for multiplier in multipliers)]
    numbers = {id(condition): number for number, condition in enumerate(statement.conditions)}
    return WeakPlan(
        statement=statement,
        lowered=statement,
        grid=statement.space,
        march=march,
        fields={name: _field_equation(statement, name, original[id(governing[name])]) for name in names},
        multipliers=tuple(multipliers),
        roles={name: roles.get(name, Role.UNIFORM) for name in names},
        forms=forms,
        uniform_rows={name: _at_its_place(relation) for name, relation in owned.items()},
        conditions={numbers[id(original[id(condition)])]: condition for condition in on_surfaces},
        functionals=functionals,
        weight=weight,
        point_sources={name: points.sources.get(points.key(own), []) for name, own in paired.items()},
        point_loads=points.loads,
    )


def _march(statement: Statement) -> March | None:
    """Returns the march in time, or None for a steady problem. Raises Unsupported if the problem is neither."""
    march = find_march(statement)
    if TIME in statement.domain:
        if march is None:
            raise Unsupported("it steps through time, so it needs an initial state, and no impulses in time")
        return march
    if march and statement.is_box:
        raise Unsupported(f"it has no conditions at {march.coordinate} = {march.end:g}, and is to be stepped there")
    return None


def _check_coordinates(statement: Statement) -> None:
    """Raises Unsupported unless space has one to three coordinates, and each field is over all of it or uniform.

    A family, which is a coordinate that stands for a parameter, is refused too.
    """
    if not 1 <= len(statement.space) <= _MOST_DIMENSIONS:
        raise Unsupported("it needs one, two or three coordinates of space")
    if statement.family:
        raise Unsupported("it takes no family of solutions")
    for name, coordinates in statement.fields.items():
        if set(coordinates) not in (set(statement.domain), set(statement.domain) - set(statement.space)):
            raise Unsupported(f"{name} must depend on all the coordinates, or on all but those of space")
    if not any(set(coordinates) - {TIME} for coordinates in statement.fields.values()):
        raise Unsupported("no field depends on space")


def _check_jumps(statement: Statement, relations: Sequence[Relation]) -> None:
    """Raises Unsupported if a jump is differentiated, unless that is in a flux and a fixed mesh can follow the jump."""
    for relation in relations:
        is_equation = any(relation is equation for equation in statement.equations)
        cited = relation.origin.cite()
        for term in relation.written.atoms(Diff):
            coordinate = term.args[1].name
            for switch in jumps_along(statement, expand_derivatives(term.args[0], statement.fields), coordinate):
                if coordinate == TIME or not is_equation:
                    raise Unsupported(f"{cited} differentiates a jump along {coordinate}")
                if not switch.depends_on <= set(statement.space):
                    place = "that depends on the solution" if depends_on_a_field(switch) else "that moves"
                    raise Unsupported(
                        f"{cited} differentiates a coefficient that jumps at a place {place}; "
                        "a steep tanh in place of the jump would do"
                    )


def _has_field_of_space(statement: Statement, relation: Relation) -> bool:
    return any(set(statement.fields[jet.field]) - {TIME} for jet in jets_in(relation.written))


def _check_condition(statement: Statement, condition: Relation) -> None:
    """Raises Unsupported unless the condition holds on one surface at all times, with at most first derivatives."""
    cited = condition.origin.cite()
    if TIME in condition.fixed:
        raise Unsupported(f"{cited} holds at one time only, and is not an initial condition")
    if len(condition.fixed) + bool(condition.surface) != 1:
        raise Unsupported(f"{cited} holds neither on a surface nor at a point")
    if space_order(condition.residual) > 1:
        raise Unsupported(f"{cited} prescribes a second derivative in space")


def _pair(statement: Statement, equations: Sequence[Relation]) -> dict[str, Relation]:
    """Gives each field of space the equation in which it has most second derivatives, or else a rate, or a value."""
    names = [name for name, coordinates in statement.fields.items() if set(coordinates) - {TIME}]
    if len(names) != len(equations):
        raise Unsupported("each field of space needs one equation over all of space")
    costs = np.zeros((len(names), len(equations)))
    for column, equation in enumerate(equations):
        for row, name in enumerate(names):
            jets = [jet for jet in jets_in(equation.residual) if jet.field == name]
            second = sum(jet.order(coordinate) >= 2 for jet in jets for coordinate in statement.space)
            has_rate = any(jet.order(TIME) for jet in jets)
            # The powers of ten only put the three criteria in order.
            costs[row, column] = -(100 * second + 10 * has_rate + bool(jets))
    return {names[row]: equations[column] for row, column in sorted(assign(costs))}


def _roles(statement: Statement, paired: Mapping[str, Relation]) -> dict[str, Role]:
    """Returns the role of each field of space, from the derivatives in its equation. Raises Unsupported if none
    fits.
    """
    own = {name: [jet for jet in jets_in(paired[name].residual) if jet.field == name] for name in paired}
    orders = {name: max((len(in_space(jet)) for jet in jets), default=0) for name, jets in own.items()}
    diffusing = [name for name in paired if orders[name] > 1]
    pushing = {jet.field for name in diffusing for jet in jets_in(paired[name].residual) if in_space(jet)}
    roles = {}
    for name, equation in paired.items():
        differentiated = {jet.field for jet in jets_in(equation.residual) if in_space(jet)}
        cited = equation.origin.cite()
        if name in diffusing:
            roles[name] = Role.DIFFUSING
        elif space_order(equation.residual) > 1:
            raise Unsupported(f"{cited} has second derivatives, but none of {name}, which it must determine")
        elif not differentiated <= {name, *diffusing}:
            raise Unsupported(f"{cited} is part of a system of first order in space, which needs upwind fluxes")
        elif orders[name] and not any(jet.order(TIME) for jet in own[name]):
            raise Unsupported(f"{cited} is steady and of first order, so it does not say which way is upstream")
        elif orders[name]:
            roles[name] = Role.ADVECTED
        elif differentiated and name in pushing:
            roles[name] = Role.PRESSURE
        else:
            roles[name] = Role.POINTWISE
    return roles


def _form(
    statement: Statement, name: str, equation: Relation, roles: Mapping[str, Role], weight: Expr
) -> DivergenceForm:
    """Returns a field's equation in divergence form. Only that of a diffusing field has a flux."""
    if roles[name] is Role.DIFFUSING:
        pressures = [own for own in roles if roles[own] is Role.PRESSURE]
        directions = dict(zip((own for own in roles if roles[own] is Role.DIFFUSING), statement.space))
        return divergence_form(statement, equation, weight, pressures, (name, directions.get(name, "")))
    residual = expanded(statement, equation, equation.written)
    return DivergenceForm((S.Zero,) * len(statement.space), residual, residual, S.One)


def _uniform_rows(
    statement: Statement, roles: Mapping[str, Role], rows: Sequence[Relation], functionals: Mapping[Expr, Functional]
) -> tuple[dict[str, Relation], list[Relation]]:
    """A row for each field that does not depend on space, and the rows that are left to fix a level.

    `rows` are the relations that hold no field of space except through `functionals`, and `roles` lists the fields of
    space. `assign` finds the pairing of least cost. Each row that is left gets a multiplier.
    """
    names = [name for name in statement.fields if name not in roles]
    if len(names) > len(rows):
        raise Unsupported(f"{names[-1]} needs an equation of its own, or a condition on an integral or at a point")
    costs = np.zeros((len(names), len(rows)))
    for column, relation in enumerate(rows):
        jets = jets_in(relation.residual)
        is_equation = any(relation.origin is equation.origin for equation in statement.equations)
        read = [functionals.get(atom) for atom in symbols_in(relation.residual)]
        sets_pressure = any(isinstance(jet, JetVariable) and roles[jet.field] is Role.PRESSURE for jet in read)
        for row, name in enumerate(names):
            order = max((1 + jet.order(TIME) for jet in jets if jet.field == name), default=0)
            # Equations go first, then rows with the field's highest rate. A pressure's pin is left to a multiplier.
            costs[row, column] = sets_pressure - 100 * is_equation - 10 * order
    pairs = assign(costs)
    taken = {column for _, column in pairs}
    spare = [relation for column, relation in enumerate(rows) if column not in taken]
    for relation in spare:
        if symbols_in(relation.residual).isdisjoint(functionals):
            raise Unsupported(f"{relation.origin.cite()} is one condition too many for the fields that are uniform")
    return {names[row]: rows[column] for row, column in pairs}, spare


def _with_multipliers(
    statement: Statement, forms: Mapping[str, DivergenceForm], multipliers: Sequence[LagrangeMultiplier]
) -> dict[str, DivergenceForm]:
    """Adds each multiplier to its field's equation as a source.

    Several in one equation, as hold a body against turning, must be independent. Each is then largest at its own point.
    """
    changed = dict(forms)
    for multiplier in multipliers:
        assert multiplier.condition
        source = JetVariable(multiplier.name).symbol
        if sum(other.field == multiplier.field for other in multipliers) > 1:
            size = max(map(statement.length, statement.space))
            place = multiplier.condition.fixed
            source /= 1 + sympy.Add(*(((symbol(name) - at) / size) ** 2 for name, at in place.items()))
        form = changed[multiplier.field]
        source *= form.factor
        changed[multiplier.field] = replace(form, source=form.source + source, strong=form.strong + source)
    return changed


def _at_its_place(relation: Relation) -> Expr:
    return relation.residual.xreplace({symbol(name): sympy.Float(value) for name, value in relation.fixed.items()})


def _field_equation(statement: Statement, name: str, relation: Relation) -> FieldEquation:
    """Returns the record of a field's equation, with its order in that field along each coordinate of space."""
    coordinates = tuple(own for own in statement.fields.get(name, ()) if own != TIME)
    jets = [jet for jet in jets_in(relation.residual) if jet.field == name]
    orders = {own: max((jet.order(own) for jet in jets), default=0) for own in coordinates}
    return FieldEquation(coordinates, relation.residual, relation, orders)
