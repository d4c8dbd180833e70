"""Rewrites an initial-value problem with impulses so that it can be stepped.

In z'' + z = -g''(t), with a table g, the speed z' jumps at each of the table's points. The momentum p = z' + g' does
not, so it becomes a field of its own: p' + z = 0 and z' + g' = p.

An impulse is a Dirac delta, which comes from differentiating a jump. The march is the stepping along one coordinate,
usually time. An expression's `regularity` is negative if it may hold an impulse. A jet variable is a field or one of
its derivatives, taken as a plain symbol. A nudge is a distance of a few rounding errors.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.auxiliary_fields import augmented, check_is_marched, with_auxiliary_fields
from pdsl.compiler.discontinuities.breaks import nudge, switches
from pdsl.compiler.discontinuities.jump_conditions import jump_conditions
from pdsl.compiler.march import March, find_march, has_impulses, initial_value_problem
from pdsl.language.calculus import Fields
from pdsl.language.statement import TIME, Frozen, Relation, StateEvent, Statement
from pdsl.language.symbols import JetVariable, differentiate, expand_derivatives, jet_variables, partial, symbol

_INSET = 16  # nudges after the start: clear of a break that rounding has put just beside it


def in_conservation_form(statement: Statement) -> Statement | None:
    """The statement with a further field for each quantity that an impulse leaves continuous.

    None if there is no impulse along a march, or if the problem must be solved all at once after all.
    """
    march = initial_value_problem(statement)
    if march is None or not has_impulses(statement, march.coordinate):
        return None
    along = march.coordinate
    jumps = jump_conditions(statement, march.coordinate)
    if jumps is None:
        return None
    fields = dict(statement.fields)
    equations = []
    conditions = list(statement.conditions)
    events = list(statement.events)
    for name, found in jumps.orders.items():
        equation = found.equation
        if jumps.regularity(equation.written) >= 0:
            equations.append(equation)
            continue
        if not found.order or not (form := jumps.conservation_form(name)):
            return None
        factor, flux, rest = form  # the equation is factor * flux' + rest = 0
        if (start := _at_the_start(statement, march, expand_derivatives(flux, fields))) is None:
            return None
        conserved = JetVariable(f"{name} flux")
        fields[conserved.field] = equation.free
        events = [_keeping(event, conserved, expand_derivatives(flux, fields)) for event in events]
        if found.order > 1:  # the flux replaces the derivative that jumps, and that derivative's initial condition
            rate = JetVariable(name, (along,) * (found.order - 1))
            rest = _without(rate.symbol, rest, flux - conserved.symbol, fields)
            (given,) = (item for item in march.initial if (item.field, item.order) == (name, found.order - 1))
            conditions = [item for item in conditions if all(item is not old for old in given.conditions)]
        balance = factor * conserved.differentiated(along).symbol + rest
        equations += [_relation(equation, part, fields) for part in (balance, flux - conserved.symbol)]
        free = tuple(other for other in equation.free if other != along)
        initial = replace(equation, free=free, fixed=Frozen({along: march.start}))
        conditions.append(_relation(initial, conserved.symbol - start, fields))
    lowered = replace(augmented(statement), fields=Frozen(fields), events=tuple(events))
    lowered = replace(lowered, equations=tuple(equations), conditions=tuple(conditions))
    return lowered if find_march(lowered) else None


@lru_cache(maxsize=8)
def steppable(statement: Statement) -> Statement:
    """The statement with whatever further fields its delays, events and impulses in time need, to be marched."""
    extended = with_auxiliary_fields(statement)
    if TIME in statement.domain and (conditions := jump_conditions(extended, TIME)) and not conditions.fault:
        extended = in_conservation_form(extended) or extended
    if extended is not statement:
        check_is_marched(extended, find_march(extended))
    return extended


def _keeping(event: StateEvent, conserved: JetVariable, flux: Expr) -> StateEvent:
    """The event, which also changes the conserved field by as much as its new values change the flux."""
    change = flux.xreplace({jet.symbol: value for jet, value in event.assignments}) - flux
    if change == 0:
        return event
    return replace(event, assignments=(*event.assignments, (conserved, conserved.symbol + change)))


def _relation(like: Relation, written: Expr, fields: Fields) -> Relation:
    """A relation with the place and the origin of another, and this residual."""
    return replace(like, residual=expand_derivatives(written, fields), written=written)


def _without(unknown: Expr, expression: Expr, relation: Expr, fields: Fields) -> Expr:
    """The expression with an unknown eliminated by `relation` = 0, if its coefficient there is a number."""
    relation = expand_derivatives(relation, fields)
    slope = partial(relation, unknown)
    if not slope.is_number or slope == 0:
        return expression
    return expression.xreplace({unknown: -relation.xreplace({unknown: sympy.S.Zero}) / slope})


def _at_the_start(statement: Statement, march: March, expression: Expr) -> Expr | None:
    """The expression's value just after the start, in terms of the initial data. None if they do not give it."""
    starts = {(start.field, start.order): start.value for start in march.initial}
    while used := jet_variables(expression):
        values = {}
        for jet in used:
            across = [name for name in jet.derivative if name != march.coordinate]
            value = starts.get((jet.field, jet.order(march.coordinate)))
            if value is None or jet.at or (across and switches(statement, value)):
                return None
            for name in across:
                value = differentiate(value, name, statement.fields)
            values[jet.symbol] = value
        expression = expression.xreplace(values)
    inset = _INSET * nudge(*statement.domain[march.coordinate]) * np.sign(march.end - march.start)
    return expression.xreplace({symbol(march.coordinate): sympy.Float(march.start + inset)})
