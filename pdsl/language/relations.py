"""Turns `left = right` lines into relations, one for each component and each place.

A relation is an equation or a condition, held as `residual = 0`. A relation's place is where it holds: its `fixed`
coordinates and any `surface`, narrowed by `where`, an expression that is 1 or 0. It holds over its `free`
coordinates. A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. Its `at` lists
the coordinates at which it is pinned, as in u(0, t). The `scope` holds the problem's declared names and works out
their values. A `Lowering` turns one line's syntax tree into expressions. Its `uses` record how the line meets each
coordinate: at a number, as its `OWN` argument like t in u(0, t), or `BARE`, outside any call.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from sympy import Expr, S

from pdsl.language.calculus import dependence
from pdsl.language.complex_parts import UNSOLVED_PARTS
from pdsl.language.environment import BARE, OWN, Use
from pdsl.language.errors import ProblemError, blaming
from pdsl.language.lowering import Lowering
from pdsl.language.measure import iterated
from pdsl.language.nearness import levels_of
from pdsl.language.places import ConditionPlace, places_named, with_place
from pdsl.language.printing import mesh_note
from pdsl.language.restrictions import restricted
from pdsl.language.scope import Scope
from pdsl.language.statement import TIME, Frozen, Relation, Statement
from pdsl.language.surfaces import check_surface_name, refuse_jumps, refuse_normals, refuse_two_sided_normals
from pdsl.language.symbols import If, SpaceIntegral, jet_variables, partial, symbol
from pdsl.language.syntax import Line, Node, parse_line
from pdsl.language.tensors import Quantity, componentwise, entries_of
from pdsl.language.text import origin_of


def equations(scope: Scope, statement: Statement, text: str) -> list[Relation]:
    """The relations of one line under `equations`. Of the statement, only the geometry is read."""
    line = parse_line(text)
    lowering = Lowering(scope, text)
    if clause := line.on or line.where:
        message = "'on' and 'where' belong in conditions. To vary an equation by place, use if(...)."
        raise lowering.fault(message, clause)
    with blaming(origin_of(text)):
        components = components_of(scope, statement, lowering, line)
        for component in components:
            refuse_normals(component.residual, statement.space)
            refuse_jumps(component.residual)
    return components


def conditions(scope: Scope, statement: Statement, text: str) -> list[Relation]:
    """The relations of one line under `conditions`. Of the statement, only the geometry and the equations are read."""
    scope.statement = statement
    line = parse_line(text)
    lowering = Lowering(scope, text)
    with blaming(origin_of(text)):
        components = components_of(scope, statement, lowering, line)
        where = lowering.restriction(line.where) if line.where else S.One
        refuse_normals(where, statement.space)
        refuse_jumps(where)
        _note_reach(scope, where)
        agreed = _agreed_place(lowering.uses, statement)
        places = _places_on(lowering, statement, line.on, components) if line.on else [ConditionPlace({})]
        relations: list[Relation] = []
        for place in places:
            relations += _at_place(scope, statement, components, place.within(agreed, statement), where, line.on)
        if not relations and not scope.farthest:
            raise ProblemError(f"this condition holds nowhere in the domain.{mesh_note(statement)}")
    return relations


def _note_reach(scope: Scope, expression: Expr) -> None:
    """Has an infinite interval cut off beyond the places where an expression switches, as x > 50 does at 50."""
    levels = [switch.args[0] for switch in expression.atoms(If)] if scope.infinite else []
    for level, name in product(levels, scope.infinite):
        place = scope.value(-level.xreplace({symbol(name): S.Zero}) / partial(level, symbol(name)))
        if place is not None and math.isfinite(place):
            scope.reaches(name, place)


def difference(lowering: Lowering, line: Line) -> Quantity:
    """`left - right` as written, before any place is taken out of its jet variables."""
    left = lowering.quantity(line.left)
    if line.right is None:
        raise ProblemError("this line needs an '=', as in 'left = right'.")
    sides = lowering.scope.frame.alike([left, lowering.quantity(line.right)], "be equal")
    return componentwise(lambda first, second: first - second, *sides)


def components_of(scope: Scope, statement: Statement, lowering: Lowering, line: Line) -> list[Relation]:
    """A relation, with no place yet, for each component that says something, and something new.

    `expand` carries out derivatives, and `iterated` writes an integral over a box as nested ones along its coordinates.
    """
    found: dict[Expr, Relation] = {}
    for label, written in _real_entries(scope, difference(lowering, line)):
        _note_reach(scope, written)
        residual = iterated(statement, scope.checked(scope.calculus.expand(written)))
        if not jet_variables(residual):
            if residual != 0 and label and (len(scope.frame.space) > 1 or label[-1] in ("re", "im")):
                raise ProblemError(f"the component [{', '.join(label)}] of this line holds no field, and is not zero.")
            continue
        free = dependence(residual, statement.coordinates, statement.fields)
        origin = origin_of(lowering.text)
        relation = Relation(residual, iterated(statement, written), free, Frozen(), S.One, None, origin, label)
        if not (found and -residual in found):  # a symmetric or antisymmetric tensor repeats its components
            found.setdefault(residual, relation)
    if not found:
        raise ProblemError("this line says nothing about the fields: none appears in it, or they cancel.")
    return list(found.values())


def _real_entries(scope: Scope, quantity: Quantity) -> Iterator[tuple[tuple[str, ...], Expr]]:
    """The components of a line with their labels. A complex one gives its real part, and then its imaginary part."""
    for index, written in entries_of(quantity).items():
        label = scope.frame.label(index)
        if scope.names.eigenvalue:
            holds_parts = any(jet.field not in scope.names.kinds for jet in jet_variables(written))
            if holds_parts or written.has(*UNSOLVED_PARTS):
                raise ProblemError(
                    "an eigenproblem must be linear in the fields, and may hold no re, im, conj, abs or arg of them or "
                    "of the eigenvalue. A line that only sets the size of the mode can be left out."
                )
        if scope.splitter.is_complex(written):
            yield from zip([(*label, "re"), (*label, "im")], scope.splitter.split(written))
        else:
            yield label, written


def _agreed_place(uses: set[Use], statement: Statement) -> dict[str, float]:
    """The coordinates that all the calls of a line fix at one number."""
    fixed = {}
    for name in statement.coordinates:
        places = {place for coordinate, place in uses if coordinate == name}
        called = places - {BARE}
        if len(called) > 1 and BARE in places:
            raise ProblemError(
                f"the calls in this condition differ in {name}, so a bare {name}, or a field without its arguments, "
                "could mean either place. Write the value, or give the field its arguments."
            )
        if len(called) == 1 and OWN not in called:
            fixed[name] = float(called.pop())
    return fixed


def _places_on(lowering: Lowering, statement: Statement, on: Node, components: list[Relation]) -> list[ConditionPlace]:
    """The faces and surfaces that the name after `on` stands for."""
    name = on.words[0]
    with blaming(origin_of(lowering.text), on.span):
        check_surface_name(lowering.scope, name)
        if any(coordinate in statement.space and isinstance(place, float) for coordinate, place in lowering.uses):
            raise ProblemError(f"'on {name}' gives the place, so no call here may fix a coordinate of space.")
        for component in components:
            refuse_two_sided_normals(lowering.scope, name, component.residual)
        fields = {jet.field for component in components for jet in jet_variables(component.residual)}
        return places_named(statement, name, fields)


def _at_place(
    scope: Scope, statement: Statement, components: list[Relation], place: ConditionPlace, where: Expr, on: Node | None
) -> Iterator[Relation]:
    """The components at one place, unless `where` leaves nothing of it.

    `with_place` substitutes the place and its normal in a relation. `restricted` simplifies `where` there, to 0 if
    nothing is left. `cuts` are the level-set functions of its comparisons, by which a solver splits the place.
    """
    for component in components:
        if not on:
            _check_has_a_place(statement, component)
        if not statement.is_interface(place.surface):
            refuse_jumps(component.residual)
    placed = [with_place(scope, statement, component, place) for component in components]
    # A tangential condition, written as a vector, loses its normal component on a face.
    telling = [relation for relation in placed if jet_variables(relation.residual)]
    if any(relation.residual != 0 for relation in placed if relation not in telling) or not telling:
        raise ProblemError("this line says nothing about the fields: at its place they cancel.")
    narrowed = restricted(statement, place, where)
    if narrowed == 0:
        return
    cuts = levels_of(where) if narrowed != 1 else ()
    for relation in telling:
        entering = {*relation.free, *dependence(narrowed, statement.coordinates, statement.fields)}
        free = tuple(name for name in statement.coordinates if name in entering and name not in place.fixed)
        yield replace(relation, free=free, where=narrowed, cuts=cuts)


def _check_has_a_place(statement: Statement, condition: Relation) -> None:
    """Raises ProblemError if a condition without `on` neither fixes nor integrates any coordinate of its fields."""
    variables = jet_variables(condition.residual)
    if (
        condition.free
        and all(jet.delay or not jet.at for jet in variables)
        and not condition.residual.has(SpaceIntegral)
    ):
        field = variables[0].field
        history = " The 'where' of a history holds t alone, and ends where the domain starts."
        history *= TIME in statement.domain and " where " in condition.origin.text
        raise ProblemError(
            "this condition does not say where it holds. Add 'on boundary', or fix a coordinate of "
            f"{statement.whole_field(field)}({', '.join(statement.fields[field])}) at a number.{history}"
        )
