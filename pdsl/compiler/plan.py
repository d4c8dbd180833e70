"""What is the same on every mesh: which equation governs which field, and along which coordinate it is marched.

To march is to step along a coordinate, usually time. A lowering is the translation of a problem for one method. A jet
variable is a field or one of its derivatives, taken as a plain symbol. A switch is a term that chooses between
branches, such as an `if`. A ramp is a narrow linear stand-in for a jump that the solution sets off.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import depends_on_a_field, is_jump, switches
from pdsl.compiler.march import March, find_march
from pdsl.compiler.orders import Order, match, orders_along
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import JetVariable, jet_variables, nonlocal_terms, partial, symbol


@dataclass(frozen=True)
class FieldEquation:
    """The equation that governs one field."""

    coordinates: tuple[str, ...]  # of the field, without the one that is marched along
    residual: Expr
    relation: Relation  # to cite in messages
    orders: Mapping[str, int]  # of the equation in the field, along each of those coordinates

    @property
    def order(self) -> int:
        """The highest of the orders, or zero for a field without coordinates."""
        return max(self.orders.values(), default=0)


@dataclass(frozen=True)
class LagrangeMultiplier:
    """A uniform source, added to a field's equation so that one more condition can be imposed. It must come out zero.

    `condition` is None if nothing fixes the field's level, and an arbitrary one stands in to find out what is wrong.
    """

    name: str
    field: str
    condition: Relation | None


@dataclass(frozen=True, eq=False)
class Plan:
    """What the solvers need to know of a problem, whatever discretises it. A lowering may derive from it."""

    statement: Statement
    lowered: Statement  # the same, with any auxiliary fields that the lowering has added
    grid: tuple[str, ...]  # the coordinates that the mesh spans: all but the one that is marched along
    march: March | None
    fields: Mapping[str, FieldEquation]  # those of `lowered`, and then the multipliers
    multipliers: tuple[LagrangeMultiplier, ...] = ()
    surplus: tuple[Relation, ...] = ()  # conditions that the solution is checked against, but not solved for
    ramps: tuple[Expr, ...] = ()  # heights, between 0 and 1 of which the equations pass from one branch to another

    @property
    def has_jumps_in_cells(self) -> bool:
        """Whether some data jump inside cells, so that no mesh resolves them."""
        return False

    @cached_property
    def widest_coupling(self) -> int:
        """The most fields that one equation holds. In a large system, far fewer than all make its Jacobian sparse."""
        return max(len({jet.field for jet in jet_variables(field.residual)}) or 1 for field in self.fields.values())

    @cached_property
    def is_linear(self) -> bool:
        """Whether every equation and condition is affine in the fields."""
        for relation in self.lowered.relations:
            residual = relation.residual
            if any(depends_on_a_field(switch) for switch in switches(self.lowered, residual)):
                return False
            if any(jet_variables(partial(residual, jet.symbol)) for jet in jet_variables(residual)):
                return False
        return True

    @cached_property
    def has_varying_coefficients(self) -> bool:
        """Whether a coefficient of the fields, in an equation or on the boundary, changes along the march."""
        if not self.march:
            return False
        along = symbol(self.march.coordinate)
        lasting = [relation for relation in self.lowered.relations if along.name not in relation.fixed]
        return any(
            relation.where.has(along) or partial(relation.residual, jet.symbol).has(along)
            for relation in lasting
            for jet in jet_variables(relation.residual)
        )

    @cached_property
    def has_state_jumps(self) -> bool:
        """Whether the solution sets off jumps in the equations that no ramp stands in for."""
        found = [switch for field in self.fields.values() for switch in switches(self.statement, field.residual)]
        jumps = any(depends_on_a_field(switch) and is_jump(self.statement, switch.term) for switch in found)
        return jumps and not self.ramps

    @cached_property
    def self_seeding(self) -> frozenset[str]:
        """The fields whose rate is their own value times something that varies, as an epidemic's is."""
        if not self.march:
            return frozenset()
        along = self.march.coordinate
        found = set()
        for name, field in self.fields.items():
            if self.march.orders.get(name) != 1 or not field.residual.has(JetVariable(name, (along,)).symbol):
                continue
            absent = {jet.symbol: sympy.S.Zero for jet in jet_variables(field.residual) if jet.field == name}
            if field.residual.xreplace(absent) != 0:
                continue
            growth = partial(field.residual, JetVariable(name).symbol).xreplace(absent)
            if jet_variables(growth) or growth.has(symbol(along)):
                found.add(name)
        return frozenset(found)

    @cached_property
    def never_zero(self) -> frozenset[str]:
        """The algebraic fields of ODEs at whose zero some equation cannot hold, as H in Kw/H or in H*OH = Kw."""
        if self.grid or not self.march:
            return frozenset()
        along = symbol(self.march.coordinate)

        def cannot_hold(residual: Expr) -> bool:
            is_constant = not (jet_variables(residual) or residual.has(along))
            return bool(residual.has(sympy.zoo, sympy.nan) or (is_constant and residual != 0))

        return frozenset(
            jet.field
            for equation in self.statement.equations
            for jet in jet_variables(equation.residual)
            if jet == JetVariable(jet.field) and not self.march.orders.get(jet.field)
            if cannot_hold(equation.residual.xreplace({jet.symbol: sympy.S.Zero}))
        )

    @cached_property
    def velocities_matter(self) -> bool:
        """Whether a ripple too small to matter in a field of second order in time may still matter through its rate.

        It may if the rate drives a field of lower order, or enters an equation with a coefficient that holds a field.
        """
        if not self.march or self.march.depth < 2:
            return False
        if min(self.march.orders.values()) < 2:
            return True
        return any(
            jet_variables(partial(field.residual, jet.symbol))
            for field in self.fields.values()
            for jet in jet_variables(field.residual)
            if jet.order(self.march.coordinate)
        )


def plan_of(statement: Statement) -> Plan:
    """The plan of a statement as it stands. Raises Unsupported if its equations cannot be paired with its fields."""
    march = find_march(statement)
    grid = grid_of(statement, march)
    return Plan(statement, statement, grid, march, paired_equations(statement, grid, orders_along(statement, grid)))


def grid_of(statement: Statement, march: March | None) -> tuple[str, ...]:
    """The coordinates that a mesh spans: all but the one that is marched along."""
    return tuple(name for name in statement.coordinates if not march or name != march.coordinate)


def paired_equations(
    statement: Statement, grid: tuple[str, ...], orders: Mapping[str, Mapping[str, Order]]
) -> dict[str, FieldEquation]:
    """The equation of each field. `orders` has the fields' orders along each coordinate of the grid."""
    fields = {}
    for name, found in match(statement, grid, grid).items():
        own = tuple(coordinate for coordinate in grid if coordinate in statement.fields[name])
        own_orders = {coordinate: orders[coordinate][name].order for coordinate in own}
        residual = found.equation.residual
        if len(grid) < len(statement.coordinates):
            residual = _without_own_poles(residual, JetVariable(name).symbol)
        fields[name] = FieldEquation(own, residual, found.equation, own_orders)
    return fields


def _without_own_poles(residual: Expr, value: Expr) -> Expr:
    """An algebraic equation that is rational in its field's `value`, times its denominators. Any other is unchanged.

    The iteration of a time step cannot settle on a root that lies nearer to a pole than the tolerance, as that of
    H = acid + 1e-14/H does.
    """
    jets = jet_variables(residual)
    if any(jet != JetVariable(jet.field) for jet in jets) or nonlocal_terms(residual):
        return residual
    terms = sympy.Add.make_args(residual)
    powers: dict[Expr, Expr] = {}
    for factor in (factor for term in terms for factor in sympy.Mul.make_args(term)):
        base, exponent = factor.as_base_exp()
        if not factor.has(value):
            continue
        if not (exponent.is_Integer and base.is_polynomial(value)):
            return residual
        if exponent < 0:
            powers[base] = max(powers.get(base, 0), -exponent)
    denominators = [base**power for base, power in powers.items()]
    return sympy.Add(*(sympy.Mul(term, *denominators) for term in terms)) if denominators else residual


def placed(statement: Statement, condition: Relation) -> Expr:
    """The condition's residual with its fixed coordinates put in, both as numbers and as the places of its fields."""
    moved: dict[Expr, Expr] = {symbol(name): sympy.Float(value) for name, value in condition.fixed.items()}
    for jet in jet_variables(condition.residual):
        own = {name: value for name, value in condition.fixed.items() if name in statement.fields[jet.field]}
        moved[jet.symbol] = replace(jet, at=tuple((own | dict(jet.at)).items())).symbol
    return condition.residual.xreplace(moved)
