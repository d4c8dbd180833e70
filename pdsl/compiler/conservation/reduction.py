"""Rewrites a statement's relations in unknowns that each have a first derivative in time, and no higher one.

A field that an equation without derivatives gives, such as a pressure, is substituted. A field of second order in time
gets its rate and its slopes as further unknowns, which makes the wave equation a first-order system (LeVeque, Finite
Volume Methods for Hyperbolic Problems, Cambridge, 2002, section 2.9).

A relation is an equation or a condition. All derivatives here are `Diff`s, as `terms.py` explains.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import sympy
from sympy import Expr

from pdsl.compiler.conservation.terms import fields_in, jumps_along, solved_for, value_of, with_diffs
from pdsl.compiler.orders import Unsupported
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import Diff, Indicator, jet_variables, nonlocal_terms, partial, symbol

_MOST_DIMENSIONS = 3


@dataclass(frozen=True)
class Restated:
    """`residual = 0` in the unknowns, which comes from `relation` and holds where that does."""

    residual: Expr
    relation: Relation


@dataclass(frozen=True)
class FirstOrderSystem:
    """`fields` gives each field of the statement in the `unknowns`.

    `integrated` has each boundary condition that has been replaced by its derivative in time, and so must also hold at
    the start. `broken` pairs each wave that starts with a jump with its slope, which has an impulse there that the
    conditions do not show.
    """

    unknowns: tuple[str, ...]
    fields: Mapping[str, Expr]
    equations: tuple[Restated, ...]
    conditions: tuple[Restated, ...]
    integrated: tuple[Restated, ...] = ()
    broken: tuple[tuple[str, str], ...] = ()

    def mapped(self, replacements: Mapping[Expr, Expr]) -> "FirstOrderSystem":
        """The system with these subexpressions replaced everywhere."""

        def changed(relations: tuple[Restated, ...]) -> tuple[Restated, ...]:
            return tuple(replace(own, residual=own.residual.xreplace(replacements)) for own in relations)

        fields = {name: value.xreplace(replacements) for name, value in self.fields.items()}
        return replace(self, fields=fields, equations=changed(self.equations), conditions=changed(self.conditions))


def first_order_system(statement: Statement) -> FirstOrderSystem:
    """The statement's relations, reduced. Raises Unsupported if it is no initial-value problem on a box."""
    _check_kind(statement)
    system = FirstOrderSystem(
        tuple(statement.fields),
        {name: value_of(name) for name in statement.fields},
        tuple(Restated(with_diffs(own.written), own) for own in statement.equations),
        tuple(Restated(with_diffs(own.written), own) for own in statement.conditions),
    )
    system = _without_algebraic_fields(system)
    for name in system.unknowns:
        acceleration = Diff(Diff(value_of(name), symbol(TIME)), symbol(TIME))
        if any(equation.residual.has(acceleration) for equation in system.equations):
            system = _with_rate_and_slopes(statement, system, name)
    return system


def _check_kind(statement: Statement) -> None:
    """Raises Unsupported unless every field evolves in time on a box, by relations that are local."""
    if TIME not in statement.domain or TIME in statement.periodic:
        raise Unsupported("it marches in time from an initial state, and this problem has none")
    if not 1 <= len(statement.space) <= _MOST_DIMENSIONS or statement.family:
        raise Unsupported("it needs one to three coordinates of space, and no family")
    if not statement.is_box or any(relation.written.has(Indicator) for relation in statement.relations):
        raise Unsupported("its domain must be a whole box")
    if any(own != statement.coordinates for own in statement.fields.values()):
        raise Unsupported("every field must depend on all the coordinates")
    for relation in statement.relations:
        if nonlocal_terms(relation.written) or any(jet.at for jet in jet_variables(relation.written)):
            raise Unsupported(f"{relation.origin.cite()} holds an integral, or a field's value at another place")
    for condition in statement.conditions:
        places = [value in statement.domain[name] for name, value in condition.fixed.items()]
        if places != [True] or condition.fixed.get(TIME) == statement.domain[TIME][1]:
            raise Unsupported(f"{condition.origin.cite()} holds neither at the start nor on a side of the box")


def _without_algebraic_fields(system: FirstOrderSystem) -> FirstOrderSystem:
    """The system less each equation that has no derivative in time, and less a field that it can be solved for."""
    time = symbol(TIME)
    for equation in system.equations:
        if any(term.args[1] == time for term in equation.residual.atoms(Diff)):
            continue
        differentiated = {name for term in equation.residual.atoms(Diff) for name in fields_in(term)}
        hidden = {term: sympy.Dummy(real=True) for term in equation.residual.atoms(Diff)}
        started = {name for own in system.conditions if TIME in own.relation.fixed for name in fields_in(own.residual)}
        for name in sorted(set(fields_in(equation.residual)) - differentiated, key=lambda own: (own in started, own)):
            value = solved_for(equation.residual.xreplace(hidden), value_of(name))
            if value is not None:
                value = value.xreplace({dummy: term for term, dummy in hidden.items()})
                break
        else:
            raise Unsupported(f"{equation.relation.origin.cite()} has no derivative in time, and gives no field either")
        if value.has(Diff):
            raise Unsupported(f"{equation.relation.origin.cite()} makes {name} a derivative; put it under 'define'")
        others = tuple(own for own in system.equations if own is not equation)
        unknowns = tuple(own for own in system.unknowns if own != name)
        reduced = replace(system, unknowns=unknowns, equations=others).mapped({value_of(name): value})
        return _without_algebraic_fields(reduced)
    return system


def _with_rate_and_slopes(statement: Statement, system: FirstOrderSystem, name: str) -> FirstOrderSystem:
    """The system with a field's first derivatives as unknowns, which the equality of mixed derivatives advances."""
    field, time = value_of(name), symbol(TIME)
    added = {coordinate: f"{name}#{coordinate}" for coordinate in (TIME, *statement.space)}
    rate = value_of(added[TIME])
    source = next(own.relation for own in system.equations if own.residual.has(Diff(Diff(field, time), time)))
    system = system.mapped({Diff(field, symbol(coordinate)): value_of(own) for coordinate, own in added.items()})
    equations = [Restated(Diff(field, time) - rate, source)]
    for axis in statement.space:
        equations.append(Restated(Diff(value_of(added[axis]), time) - Diff(rate, symbol(axis)), source))
    conditions = []
    broken = dict(system.broken)
    integrated = list(system.integrated)
    for condition in system.conditions:
        relation = condition.relation
        if fields_in(condition.residual) != [name]:
            conditions.append(condition)
            continue
        value = solved_for(condition.residual, field)
        along = statement.space if TIME in relation.fixed else (TIME,)
        jumps = value is None or any(jumps_along(statement, part, along) for part in (value, relation.where))
        if value is not None and jumps and TIME in relation.fixed and len(along) == 1:
            broken[name] = added[along[0]]
        elif value is None or jumps:
            raise Unsupported(f"{relation.origin.cite()} must give {name} a value without jumps, since it is a wave")
        conditions += [Restated(value_of(added[own]) - partial(value, symbol(own)), relation) for own in along]
        (conditions if TIME in relation.fixed else integrated).append(condition)
    unknowns = (*system.unknowns, *added.values())
    return FirstOrderSystem(
        unknowns, system.fields, (*system.equations, *equations), (*conditions,), (*integrated,), (*broken.items(),)
    )
