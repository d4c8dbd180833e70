"""Cuts a problem into pieces with a network each: cells between jumps in the data, and windows in time."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise, product
from math import inf, prod

import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import breaks, nudge
from pdsl.compiler.discontinuities.fluxes import continuous_quantities, differentiated_jumps
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import JetVariable, jet_variables, symbol

Joints = Mapping[str, tuple[float, ...]]

MOST_CELLS = 64
_MOST_OPTIONAL_CELLS = 24


def marching_coordinate(statement: Statement) -> str | None:
    """The coordinate along which the problem is one of initial values, so that it can be solved window by window."""
    name = statement.coordinates[0] if len(statement.domain) == 1 else TIME
    if name in statement.periodic or not all(name in coordinates for coordinates in statement.fields.values()):
        return None
    if any(name in dict(jet.at) for relation in statement.relations for jet in jet_variables(relation.residual)):
        return None
    starts = {relation.fixed[name] for relation in statement.conditions if name in relation.fixed}
    return name if starts == {statement.domain[name][0]} else None


def joints(statement: Statement, marching: str | None) -> Joints:
    """Where cells meet: wherever the equations' data break, or if that is too often, where a flux must carry over."""
    found = breaks(replace(statement, conditions=()))
    found = {name: places for name, places in found.items() if places and name != marching}
    if cell_count(found) <= _MOST_OPTIONAL_CELLS:
        return found
    return {
        name: places
        for name, places in found.items()
        if any(differentiated_jumps(statement, equation, name) for equation in statement.equations)
    }


def cell_count(found: Joints) -> int:
    return prod(len(places) + 1 for places in found.values())


def cells(found: Joints, coordinates: tuple[str, ...]) -> list[tuple[tuple[int, float, float], ...]]:
    """For a function of these coordinates, the axes that are cut, with the ends of each cell along them."""
    pieces = [
        [(axis, *ends) for ends in pairwise((-inf, *found[name], inf))]
        for axis, name in enumerate(coordinates)
        if name in found
    ]
    return list(product(*pieces))


def with_joints(statement: Statement, found: Joints) -> Statement:
    """The statement with conditions that carry values and fluxes from each cell to the next."""
    added = []
    for name, places in found.items():
        lower, upper = statement.domain[name]
        added += [row for place in places for row in continuity(statement, name, place, place)]
        if name in statement.periodic:
            added += continuity(statement, name, lower, upper)
    periodic = tuple(name for name in statement.periodic if name not in found)
    return replace(statement, conditions=(*statement.conditions, *added), periodic=periodic)


def earlier(field: str) -> str:
    """The name under which a window reads a field of the window before it."""
    return f"{field}'earlier"


def window(statement: Statement, name: str, lower: float, upper: float) -> Statement:
    """The problem over part of its marching coordinate. A later window starts from the `earlier` fields."""
    domain = {**statement.domain, name: (lower, upper)}
    if lower == statement.domain[name][0]:
        return replace(statement, domain=domain)
    kept = [relation for relation in statement.conditions if name in relation.free]
    conditions = (*kept, *continuity(statement, name, lower, lower, earlier))
    fields = {**statement.fields, **{earlier(field): own for field, own in statement.fields.items()}}
    return replace(statement, domain=domain, fields=fields, conditions=conditions)


def continuity(
    statement: Statement, name: str, above: float, below: float, renamed: Callable[[str], str] = str
) -> list[Relation]:
    """Relations that equate what is continuous just above one place with the same just below another."""
    step = nudge(*statement.domain[name])
    rows = []
    for field in statement.fields:

        def order(equation: Relation, field: str = field) -> int:
            return max((jet.order(name) for jet in jet_variables(equation.residual) if jet.field == field), default=0)

        equation = max(statement.equations, key=order)
        for quantity in continuous_quantities(statement, equation, field, name):
            gap = placed(statement, quantity, {name: above + step})
            gap -= placed(statement, quantity, {name: below - step}, renamed)
            free = tuple(other for other in equation.free if other != name)
            rows.append(replace(equation, residual=gap, written=gap, free=free, fixed={name: above}))
    return rows


def placed(
    statement: Statement, expression: Expr, place: Mapping[str, float | str], renamed: Callable[[str], str] = str
) -> Expr:
    """The expression with some coordinates taken at numbers or bound variables, in its fields as well."""
    moved = {symbol(name): symbol(v) if isinstance(v, str) else sympy.Float(v) for name, v in place.items()}
    for jet in jet_variables(expression):
        at = {name: value for name, value in place.items() if name in statement.fields[jet.field]} | dict(jet.at)
        moved[jet.symbol] = JetVariable(renamed(jet.field), jet.derivative, tuple(at.items())).symbol
    return expression.xreplace(moved)


def imitation(statement: Statement, targets: Mapping[str, Expr]) -> Statement:
    """The problem of making each field equal to an expression."""
    equations = []
    for field, target in targets.items():
        gap = JetVariable(field).symbol - target
        everywhere = {"free": statement.fields[field], "where": sympy.S.One}
        equations.append(replace(statement.equations[0], residual=gap, written=gap, **everywhere))
    return replace(statement, equations=tuple(equations), conditions=())
