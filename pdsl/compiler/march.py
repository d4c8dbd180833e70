"""Whether a problem can be stepped from one end of a coordinate, and the state that it starts from.

Such stepping is called a march. A `family` coordinate is a parameter over which many problems are solved at once. An
impulse is a Dirac delta, from a differentiated jump; an expression's `regularity` is negative if it may hold one. A jet
variable is a field or one of its derivatives, taken as a plain symbol. A relation is an equation or a condition, which
holds at its `fixed` coordinates and over its `free` ones.
"""

from dataclasses import dataclass, replace

import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import switches
from pdsl.compiler.discontinuities.fluxes import differentiated_jumps
from pdsl.compiler.discontinuities.jump_conditions import jump_conditions
from pdsl.compiler.orders import highest_orders
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import If, JetVariable, atoms_in, differentiate, jet_variables, nonlocal_terms, partial


@dataclass(frozen=True)
class InitialValue:
    """The initial value of one derivative of a field. It may use the ones listed before it."""

    field: str
    order: int
    value: Expr
    conditions: tuple[Relation, ...]


@dataclass(frozen=True)
class March:
    """The coordinate along which a problem is stepped. `end` lies below `start` if the conditions are terminal ones."""

    coordinate: str
    start: float
    end: float
    orders: dict[str, int]  # of each field in the equations; 0 for an algebraic one
    depth: int  # the highest derivative along the coordinate anywhere, and at least 1
    initial: tuple[InitialValue, ...]


def find_march(statement: Statement) -> March | None:
    """The march of a problem that can be stepped: in time, along an ODE's one coordinate, or downstream.

    None if every coordinate must be solved for all at once, or if the state would have to jump.
    """
    march = initial_value_problem(statement) or _downstream(statement)
    return None if march is None or has_impulses(statement, march.coordinate) else march


def _downstream(statement: Statement) -> March | None:
    """The march of a steady problem that is parabolic along one coordinate, such as a duct's length.

    Such a problem is stepped along that coordinate as if it were time. None if there is no such coordinate.
    """
    if TIME in statement.coordinates or statement.family:
        return None
    for name in statement.coordinates:
        march = _march_along(statement, name)
        if march and all(_is_parabolic(equation, name) for equation in statement.equations):
            return march
    return None


def _is_parabolic(equation: Relation, name: str) -> bool:
    """Whether the equation has only plain first derivatives along this coordinate, and a second one along others."""
    derivatives = {jet.derivative for jet in jet_variables(equation.residual)}
    return {own for own in derivatives if name in own} == {(name,)} and any(len(own) == 2 for own in derivatives)


def has_impulses(statement: Statement, name: str) -> bool:
    """Whether an equation differentiates something that jumps along this coordinate.

    `jump_conditions` gives the conditions that join the two sides of each jump. Where they make the differentiated
    quantity continuous, there is no impulse.
    """
    conditions = jump_conditions(statement, name)
    return any(
        differentiated_jumps(statement, equation, name)
        and (not conditions or conditions.regularity(equation.written) < 0)
        for equation in statement.equations
    )


def initial_value_problem(statement: Statement) -> March | None:
    """The march in time, or along an ODE's one coordinate, if the conditions allow it. Impulses are disregarded."""
    others = [name for name in statement.coordinates if name not in statement.family]
    name = TIME if TIME in others else others[0] if len(others) == 1 else None
    return None if name is None else _march_along(statement, name)


def _march_along(statement: Statement, name: str) -> March | None:
    """The march along this coordinate, if the conditions give exactly the state that it needs, all at one end.

    None too if a relation reads a field at a fixed place of the coordinate, or integrates along what is not time.
    """
    if name in statement.periodic:
        return None
    used = [jet for relation in statement.relations for jet in jet_variables(relation.residual)]
    starting = [condition for condition in statement.conditions if name in condition.fixed]
    places = {condition.fixed[name] for condition in starting}
    if len(places) != 1 or not places <= set(statement.domain[name]) or any(name in dict(jet.at) for jet in used):
        return None
    if name != TIME and any(nonlocal_terms(relation.residual) for relation in statement.relations):
        return None
    orders = dict.fromkeys(statement.fields, 0)
    for equation in statement.equations:
        orders |= {field: max(order, orders[field]) for field, order in highest_orders(equation, [name]).items()}
    initial = _solve_in_turn(statement, name, starting)
    if initial is None:
        return None
    given = {(start.field, start.order) for start in initial}
    needed = {(field, order) for field, highest in orders.items() for order in range(highest)}
    if not needed or not needed <= given or any(order for _, order in given - needed):
        return None
    (start,) = places
    end = next(bound for bound in statement.domain[name] if bound != start)
    return March(name, start, end, orders, max(jet.order(name) for jet in used), initial)


def reduce_index(statement: Statement, march: March) -> tuple[Statement, list[Relation]]:
    """Index reduction: differentiates constraints such as a pendulum's length until they hold an acceleration.

    Implicit steps need that (Hairer and Wanner, Solving Ordinary Differential Equations II, Springer, 1996, chapter
    VII). Also returns the constraints as they were, for the solution to be checked against.
    """
    equations = []
    constraints = []
    for equation in statement.equations:
        used = jet_variables(equation.residual)
        residual = equation.residual
        gap = min((march.orders[jet.field] - jet.order(march.coordinate) for jet in used), default=0)
        pointwise = all(set(jet.derivative) <= {march.coordinate} for jet in used)
        if gap and pointwise and not switches(statement, residual):
            constraints.append(equation)
            for _ in range(gap):
                residual = differentiate(residual, march.coordinate, statement.fields)
        equations.append(replace(equation, residual=residual))
    return (replace(statement, equations=tuple(equations)) if constraints else statement), constraints


def _solve_in_turn(statement: Statement, name: str, conditions: list[Relation]) -> tuple[InitialValue, ...] | None:
    """The initial values, from solving each condition for the one value that is new in it.

    None if the conditions are more entangled than that. `name` is the coordinate of the march.
    """
    known: dict[tuple[str, int], InitialValue] = {}
    while conditions:
        groups: dict[JetVariable, list[Relation]] = {}
        for condition in conditions:
            new = [jet for jet in jet_variables(condition.residual) if (jet.field, jet.order(name)) not in known]
            if len(new) == 1 and _gives_everywhere(statement, condition, new[0], name):
                groups.setdefault(new[0], []).append(condition)
        if not groups:
            return None
        for jet, group in groups.items():
            value = _isolated(group[0], jet)
            for condition in group[1:]:
                value = If(condition.where, _isolated(condition, jet), value)
            known[jet.field, jet.order(name)] = InitialValue(jet.field, jet.order(name), value, tuple(group))
        done = {id(condition) for group in groups.values() for condition in group}
        conditions = [condition for condition in conditions if id(condition) not in done]
    return tuple(known.values())


def _gives_everywhere(statement: Statement, condition: Relation, jet: JetVariable, name: str) -> bool:
    """Whether the condition is linear in this jet variable, and gives it over the whole of its field at the start."""
    covers = set(statement.fields[jet.field]) - {name} == set(condition.free)
    factor = partial(condition.residual, jet.symbol)
    levels = [term.args[0] for term in atoms_in(condition.residual, If)]
    linear = factor != 0 and not any(part.has(jet.symbol) for part in (factor, *levels))
    return covers and linear and not jet.at and set(jet.derivative) <= {name}


def _isolated(condition: Relation, jet: JetVariable) -> Expr:
    """The jet variable's value, from a condition that is linear in it."""
    return -condition.residual.xreplace({jet.symbol: sympy.S.Zero}) / partial(condition.residual, jet.symbol)
