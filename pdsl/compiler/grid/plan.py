"""The shape of the discrete problem, which is the same on every mesh.

A plan says which equation and which conditions give each field's rows, the discrete equations. The march is the
stepping along one coordinate, usually time. The grid spans the other coordinates. An `End` is a row that closes an
axis. An impulse is a Dirac delta, from a differentiated jump. The `surplus` conditions give no row, and are only
checked afterwards. A field's gauge is its free additive constant. A jet variable is a field or one of its derivatives,
taken as a plain symbol.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import sympy
from sympy import Expr

from pdsl.compiler.auxiliary_fields import check_is_marched, with_auxiliary_fields
from pdsl.compiler.discontinuities.breaks import all_switches, is_jump, switches
from pdsl.compiler.discontinuities.by_parts import with_jumps_by_parts
from pdsl.compiler.discontinuities.conservation_form import in_conservation_form
from pdsl.compiler.discontinuities.fluxes import continuous_quantities, unaligned_jump
from pdsl.compiler.grid.ends import End, close_axes, with_room_for_inflows
from pdsl.compiler.grid.projection import project_jumps
from pdsl.compiler.march import March, find_march, reduce_index
from pdsl.compiler.orders import Order, Unsupported, differentiated_beyond, orders_along
from pdsl.compiler.plan import FieldEquation, LagrangeMultiplier, Plan, grid_of, paired_equations, placed
from pdsl.language.calculus import bound_coordinates
from pdsl.language.statement import Frozen, Relation, Statement
from pdsl.language.symbols import (
    Integral,
    JetVariable,
    SpaceIntegral,
    atoms_in,
    jet_variables,
    nonlocal_terms,
    outer_derivatives,
    partial,
    symbol,
)

_MOST_AXES = 4  # of a grid, time and families included: with more, even a coarse one does not fit in memory
_MOST_SPACE_AXES = 3
_GENERIC = 0.0137  # a relative change that no other parameter is likely to match


@dataclass(frozen=True)
class FieldPlan(FieldEquation):
    """A field's rows: its equation, and along each axis the quantities that match between cells, and its ends."""

    continuous: Mapping[str, list[Expr]]
    ends: Mapping[str, list[End]]


@dataclass(frozen=True, eq=False)
class GridPlan(Plan):
    """The plan for collocation on a grid.

    Its `lowered` statement has a further field for each quantity that an impulse leaves continuous.
    """

    fields: Mapping[str, FieldPlan]

    @cached_property
    def has_jumps_in_cells(self) -> bool:
        """Whether a source or an initial value jumps along a curve, and so is projected in each cell."""
        values = [start.value for start in self.march.initial] if self.march else []
        values += [field.residual for field in self.fields.values()]
        return any(project_jumps(self.statement, self.grid, value) != value for value in values)


@lru_cache(maxsize=8)
def make_plan(statement: Statement, varying: tuple[str, ...] = ()) -> GridPlan:
    """Decides which equation and which conditions give the rows of each field.

    `varying` names the parameters that will take other values. Raises Unsupported where a grid cannot serve.
    """
    statement = with_auxiliary_fields(statement)
    if not statement.is_box:
        shape = "a region" if statement.regions else "a mesh" if statement.mesh else "a condition on a part's surface"
        raise Unsupported(f"its grid is a box, and the problem has {shape}")
    if any(relation.residual.has(SpaceIntegral) for relation in statement.relations):
        raise Unsupported("it cannot integrate over a part or a curved surface")
    statement = with_jumps_by_parts(_with_enough_equations(_without_zero_terms(statement, varying)))
    generic = _at_generic_values(statement, varying)
    if reason := unaligned_jump(generic):
        raise Unsupported(reason)
    if lowered := in_conservation_form(generic):
        plan = _plan(lowered)
        # An initial value that only an impulse has made algebraic holds by construction.
        surplus = [c for c in plan.surplus if plan.march and plan.march.coordinate not in c.fixed]
        return replace(plan, statement=statement, surplus=tuple(surplus))
    plan = _plan(generic)
    if generic is statement:
        return plan
    statement = replace(plan.statement, parameters=statement.parameters)
    return replace(plan, statement=statement, lowered=statement)


def _at_generic_values(statement: Statement, varying: Collection[str]) -> Statement:
    """The statement with slightly different values of the varying parameters that switch under a derivative.

    Two materials may happen to be equal at the present values. The plan must still match the flux between them.
    """
    operands = [term for equation in statement.equations for term in outer_derivatives(equation.written)]
    switching = sympy.Tuple(*(term for term in operands if switches(statement, term)))
    moved = {
        name: (statement.parameters[name] or 1.0) * (1 + _GENERIC / index)
        for index, name in enumerate(varying, 1)
        if name in statement.parameters and switching.has(symbol(name))
    }
    return replace(statement, parameters=Frozen({**statement.parameters, **moved})) if moved else statement


def _plan(statement: Statement) -> GridPlan:
    """The plan of a statement that needs no more rewriting. Conditions that give no row are kept, to be checked."""
    march = find_march(statement)
    check_is_marched(statement, march)
    statement, constraints = reduce_index(statement, march) if march else (statement, [])
    grid = grid_of(statement, march)
    if len(grid) > _MOST_AXES or len(statement.space) > _MOST_SPACE_AXES:
        raise Unsupported(f"a grid in {len(grid)} dimensions is too large")
    _check_integrals(statement)
    orders = orders_along(statement, grid)
    _check_orders(statement, orders)
    orders = with_room_for_inflows(statement, orders, march)
    conditions = [c for c in statement.conditions if not march or march.coordinate not in c.fixed]
    distinct, repeated = _split_repeats(conditions)
    ends, left = close_axes(statement, distinct, orders, march)
    fields = {}
    for name, field in paired_equations(statement, grid, orders).items():
        along = {c: orders[c][name] for c in field.coordinates}
        continuous = {c: continuous_quantities(statement, o.equation, name, c, o.order) for c, o in along.items()}
        fields[name] = FieldPlan(**vars(field), continuous=continuous, ends={c: ends.get((name, c), []) for c in along})
    multipliers, surplus = _add_multipliers(statement, march, fields, left)
    if march:
        for start in march.initial:
            # Several conditions on one value may disagree, and so may an algebraic field with its equation.
            if len(start.conditions) > 1 or not march.orders[start.field]:
                surplus += start.conditions
    return GridPlan(statement, statement, grid, march, fields, tuple(multipliers), (*surplus, *repeated, *constraints))


def _without_zero_terms(statement: Statement, varying: Collection[str]) -> Statement:
    """The statement with each fixed parameter that is zero put in, since that may lower the order of an equation."""
    zeros = {symbol(name): sympy.S.Zero for name, v in statement.parameters.items() if v == 0 and name not in varying}
    if not zeros:
        return statement
    equations = [
        replace(equation, residual=equation.residual.xreplace(zeros), written=equation.written.xreplace(zeros))
        for equation in statement.equations
    ]
    return replace(statement, equations=tuple(equations))


def _with_enough_equations(statement: Statement) -> Statement:
    """The statement with a condition made into an equation, for each field that lacks one.

    A field of fewer coordinates, such as a wall flux to be found, may be determined by a condition too many.
    """
    equations = list(statement.equations)
    conditions = list(statement.conditions)
    spans = [set(equation.free) for equation in equations]
    for coordinates in statement.fields.values() if len(equations) < len(statement.fields) else ():
        fitting = [c for c in conditions if set(c.free) == set(coordinates) and c.where == 1]
        if set(coordinates) in spans:
            spans.remove(set(coordinates))
        elif fitting:
            residual = placed(statement, fitting[-1])
            equations.append(replace(fitting[-1], residual=residual, written=residual, fixed={}))
            conditions = [condition for condition in conditions if condition is not fitting[-1]]
    changed = len(equations) > len(statement.equations)
    return replace(statement, equations=tuple(equations), conditions=tuple(conditions)) if changed else statement


def _check_integrals(statement: Statement) -> None:
    """Raises Unsupported unless each integral has fixed limits, and reads the fields along one coordinate at most."""
    for relation in statement.relations:
        for term in atoms_in(relation.residual, Integral):
            if any(jet_variables(limit) for limit in term.args[2:]):
                raise Unsupported(f"a limit of the integral in {relation.origin.cite()} depends on the solution")
            if len(bound_coordinates(term)) > 1:
                raise Unsupported(f"the integral in {relation.origin.cite()} runs along two coordinates at once")


def _check_orders(statement: Statement, orders: Mapping[str, Mapping[str, Order]]) -> None:
    """Raises Unsupported for a field that is differentiated beyond its own order, where the grid cannot take that.

    Such a field is not smooth enough between cells. That matters if the data jump along the coordinate, or if its
    orders along different axes come from different equations.
    """
    for name, by_field in orders.items():
        for field in differentiated_beyond(statement, name, by_field):
            if len({id(orders[c][field].equation) for c in statement.space if c in orders}) > 1:
                raise Unsupported("a constraint, such as incompressibility, couples its fields in several dimensions")
            if any(name in switch.depends_on and is_jump(statement, switch.term) for switch in all_switches(statement)):
                raise Unsupported(f"{field} may jump along {name}, where an equation differentiates it")


def _split_repeats(conditions: list[Relation]) -> tuple[list[Relation], list[Relation]]:
    """The distinct conditions, and those that prescribe the same value at the same place again, and so add no row."""
    first: dict[object, Relation] = {}
    repeated = []
    for condition in conditions:
        used = jet_variables(condition.residual)
        what = used[0] if len(used) == 1 else condition.residual
        key = (what, tuple(sorted(condition.fixed.items())), condition.where)
        if first.setdefault(key, condition) is not condition:
            repeated.append(condition)
    return list(first.values()), repeated


def _add_multipliers(
    statement: Statement, march: March | None, fields: dict[str, FieldPlan], left: list[Relation]
) -> tuple[list[LagrangeMultiplier], list[Relation]]:
    """Fixes the gauge of each field that is determined only up to a constant, and changes `fields` to match.

    A Lagrange multiplier joins the field's equation as a uniform source. Its own row is one of the conditions that are
    `left` over, such as a value at a point, or else sets the field to zero at a corner. Returns the multipliers, and
    the conditions that are still left.
    """
    multipliers = []
    for name, field in list(fields.items()):
        spanned = {c for c, order in field.orders.items() if order}
        if (march and march.orders[name]) or not spanned:
            continue
        rest = tuple(c for c in field.coordinates if c not in spanned)
        pins = [c for c in left if spanned.isdisjoint(c.free) and name in {s.field for s in jet_variables(c.residual)}]
        if pins and (max(field.orders.values()) > 1 or spanned <= set(statement.periodic)):
            pin = pins[0]
            residual = placed(statement, pin)
            left = [condition for condition in left if condition is not pin]
        elif _is_free_up_to_a_constant(statement, name):
            pin = None
            corner = tuple((c, statement.domain[c][0]) for c in sorted(spanned))
            residual = JetVariable(name, at=corner).symbol
        else:
            continue
        multiplier = LagrangeMultiplier(f"{name} gauge", name, pin)
        fields[name] = replace(field, residual=field.residual + JetVariable(multiplier.name).symbol)
        empty: dict[str, list[Expr]] = {c: [] for c in rest}
        fields[multiplier.name] = FieldPlan(rest, residual, pin or field.relation, dict.fromkeys(rest, 0), empty, empty)
        multipliers.append(multiplier)
    return multipliers, left


def _is_free_up_to_a_constant(statement: Statement, field: str) -> bool:
    """Whether adding a constant to the field changes nothing."""
    for relation in statement.relations:
        values = [jet.symbol for jet in jet_variables(relation.residual) if jet.field == field and not jet.derivative]
        if any(term.has(*values) for term in nonlocal_terms(relation.residual)):
            return False
        if any(switch.args[0].has(*values) for switch in atoms_in(relation.residual, sympy.Function) if values):
            return False
        if sympy.Add(*(partial(relation.residual, value) for value in values)) != 0:
            return False
    return True
