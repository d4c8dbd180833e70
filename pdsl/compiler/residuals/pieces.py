"""Domain decomposition: cuts a problem into cells between jumps in the data, and into windows in time.

Each piece gets a network of its own, and conditions carry values and fluxes from one to the next, as in Jagtap,
Kharazmi and Karniadakis, Conservative physics-informed neural networks on discrete domains, Comput. Methods Appl. Mech.
Eng. 365 (2020). Cells are boxes; `interfaces` does the same for curved pieces.

A break is a value of a coordinate at which the data switch, and a joint is a break at which the domain is cut. A
relation is an equation or a condition, and a jet variable is the symbol of a field or of one of its derivatives.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from math import inf, prod

import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import breaks, nudge
from pdsl.compiler.discontinuities.fluxes import continuous_quantities, differentiated_jumps
from pdsl.compiler.residuals.interfaces import interface_levels
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import JetVariable, jet_variables, symbol

Joints = Mapping[str, tuple[float, ...]]  # for some coordinates, the places along them where cells meet

MOST_CELLS = 64  # with more, each gets too few of the units that one fit can afford
_MOST_OPTIONAL_CELLS = 24  # beyond these, a break that no flux has to cross is cheaper to resolve than to cut at


def marching_coordinate(statement: Statement) -> str | None:
    """The coordinate along which the problem is one of initial values, so that it can be solved window by window."""
    name = statement.coordinates[0] if len(statement.domain) == 1 else TIME
    if any(relation.surface for relation in statement.conditions) and name in statement.space:
        return None
    if name in statement.periodic or not all(name in coordinates for coordinates in statement.fields.values()):
        return None
    if any(name in dict(jet.at) for relation in statement.relations for jet in jet_variables(relation.residual)):
        return None
    starts = {relation.fixed[name] for relation in statement.conditions if name in relation.fixed}
    return name if starts == {statement.domain[name][0]} else None


def joints(statement: Statement, marching: str | None) -> Joints:
    """Where cells meet: wherever the equations' data break, or if that is too often, where a flux must carry over."""
    found = breaks(replace(statement, conditions=()))
    uncut = {marching, *(statement.space if interface_levels(statement) else ())}  # interfaces do all the cutting
    found = {name: places for name, places in found.items() if places and name not in uncut}
    if cell_count(found) <= _MOST_OPTIONAL_CELLS:
        return found
    return {
        name: places
        for name, places in found.items()
        if any(differentiated_jumps(statement, equation, name) for equation in statement.equations)
    }


def cell_count(found: Joints) -> int:
    """The number of cells into which the joints cut the domain."""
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
    """Relations that equate what is continuous just above one place with the same just below another.

    Below, the fields are read under their `renamed` names.
    """
    step = nudge(*statement.domain[name])
    rows = []
    for field in statement.fields:
        equation = max(statement.equations, key=partial(_order, field, name))
        free = tuple(other for other in equation.free if other != name)
        for quantity in continuous_quantities(statement, equation, field, name):
            gap = placed(statement, quantity, {name: above + step})
            gap -= placed(statement, quantity, {name: below - step}, renamed)
            rows.append(replace(equation, residual=gap, written=gap, free=free, fixed={name: above}))
    return rows


def _order(field: str, coordinate: str, equation: Relation) -> int:
    """The highest derivative of a field along a coordinate that the equation takes."""
    return max((jet.order(coordinate) for jet in jet_variables(equation.residual) if jet.field == field), default=0)


def placed(
    statement: Statement, expression: Expr, place: Mapping[str, float | str], renamed: Callable[[str], str] = str
) -> Expr:
    """The expression with some coordinates taken at numbers or bound variables, in its fields as well."""
    moved = {symbol(name): symbol(v) if isinstance(v, str) else sympy.Float(v) for name, v in place.items()}
    for jet in jet_variables(expression):
        at = {name: value for name, value in place.items() if name in statement.fields[jet.field]} | dict(jet.at)
        moved[jet.symbol] = replace(jet, field=renamed(jet.field), at=tuple(at.items())).symbol
    return expression.xreplace(moved)


def imitation(statement: Statement, targets: Mapping[str, Expr]) -> Statement:
    """The problem of making each field equal to its target expression, by which networks are fitted to a function."""
    equations = []
    for field, target in targets.items():
        gap = JetVariable(field).symbol - target
        everywhere = {"free": statement.fields[field], "where": sympy.S.One}
        equations.append(replace(statement.equations[0], residual=gap, written=gap, **everywhere))
    return replace(statement, equations=tuple(equations), conditions=())
