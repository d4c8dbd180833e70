"""Jump conditions: what stays continuous where an equation differentiates something that jumps.

Along one coordinate, each expression has a regularity: 1 or more if it is continuous, 0 if it may jump, -1 if it may
hold an impulse, -2 the derivative of one, and so on. Integrating an equation across a break leaves only its terms of
negative regularity, so their antiderivative is continuous there. These are the Rankine-Hugoniot conditions for a break
that stands still: see LeVeque, Finite Volume Methods for Hyperbolic Problems (Cambridge, 2002).

A break is a value of one coordinate at which the data jump or kink. An impulse is a Dirac delta. A switch is an `If`, a
`Floor` or a table's `Lookup`, and its level is the operand that decides its branch. A jet variable is a field or one of
its derivatives, taken as a plain symbol. A relation's `written` is its residual with derivatives such as diff(k*u_x, x)
left unexpanded, as `Diff`s. A nudge is a distance of a few rounding errors.
"""

from dataclasses import replace
from functools import cached_property, lru_cache
from math import inf

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import breaks, is_jump, nudge, switches
from pdsl.compiler.orders import Order, Unsupported, differentiated_beyond, highest_orders, match
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import (
    Convolve,
    Diff,
    Floor,
    If,
    Integral,
    JetVariable,
    Lookup,
    differentiate,
    expand_derivatives,
    jet_variables,
    nonlocal_terms,
    outer_derivatives,
    partial,
    symbol,
)

_ROUNDING = 1e-13  # of two values, by which they may differ and still be the same
_CLEAR = 16  # nudges from a break, at which a value is surely that of one side
_MOST_STEPS = 200  # of a factor of impulses; each is a term of the flux, and more are refused


class AmbiguousProduct(Exception):
    """An impulse enters other than through a continuous factor, and so has no single meaning."""


@lru_cache(maxsize=32)
def jump_conditions(statement: Statement, coordinate: str) -> "JumpConditions | None":
    """The jump conditions along a coordinate. None where nothing that is differentiated along it can jump."""
    breaking = {
        switch.term
        for relation in statement.relations
        for switch in switches(statement, relation.written)
        if switch.along(statement) == coordinate
    }
    if not breaking:
        return None
    orders = _orders(statement, coordinate)
    operands = [term.args[0] for relation in statement.relations for term in outer_derivatives(relation.written)]
    if any(operand.has(*breaking) for operand in operands) or differentiated_beyond(statement, coordinate, orders):
        return JumpConditions(statement, coordinate, orders)
    return None


def may_jump(statement: Statement, jet: JetVariable, coordinate: str) -> bool:
    """Whether the data can make this jet variable jump along the coordinate."""
    return JumpConditions(statement, coordinate, _orders(statement, coordinate)).regularity(jet.symbol) <= 0


def _orders(statement: Statement, coordinate: str) -> dict[str, Order]:
    """Each field's order along the coordinate, with the equation in which it has that order."""
    try:
        return match(statement, statement.space, [coordinate])
    except Unsupported:  # a condition determines some field
        found = [(highest_orders(equation, [coordinate]), equation) for equation in statement.equations]
        return {
            name: max((Order(own.get(name, 0), equation) for own, equation in found), key=lambda item: item.order)
            for name in statement.fields
        }


class JumpConditions:
    """The jump conditions of a whole system along one coordinate.

    The fields are taken together, since a kink in one may be an impulse in another's equation. `orders` has each
    field's order along the coordinate, with the equation that has it.
    """

    def __init__(self, statement: Statement, coordinate: str, orders: dict[str, Order]) -> None:
        """Finds the regularity of each field by fixed-point iteration, starting from perfectly smooth fields."""
        self.statement = statement
        self.coordinate = coordinate
        self.orders = orders
        self._fields = dict.fromkeys(statement.fields, inf)  # the regularity of each
        # A field is as many orders smoother than its equation as that equation's order. Lower them until all agree.
        while True:
            self._known: dict[Expr, float] = {}
            found = {name: max(0, o.order + self.regularity(o.equation.written)) for name, o in orders.items()}
            if all(found[name] >= self._fields[name] for name in found):
                break
            self._fields = {name: min(found[name], self._fields[name]) for name in found}

    def regularity(self, expression: Expr) -> float:
        """A lower bound on the regularity of an expression as written. The module's docstring gives the scale."""
        if expression not in self._known:
            found = self._regularity(expression)
            self._known[expression] = 1 if found == 0 and self._joins(expression) else found
        return self._known[expression]

    def _regularity(self, node: Expr) -> float:
        """The regularity of one operation, from that of its operands."""
        name = self.coordinate
        if node.is_Symbol and (jet := JetVariable.of(node)):
            varies = name in self.statement.fields[jet.field] and name not in dict(jet.at)
            return self._fields[jet.field] - jet.order(name) if varies else inf
        if node.func == Diff:
            inner = self.regularity(node.args[0])
            if node.args[1].name != name or inner == inf:
                return inner
            return inner - 1 if inner <= 0 else max(0, self.regularity(self._expanded(node)))
        if node.func == Convolve:
            return self.regularity(node.args[1]) if name == TIME else inf
        found = min(map(self.regularity, node.args), default=inf)
        if node.func == Integral and any(limit.has(symbol(name)) for limit in node.args[2:]):
            return min(found, 1)  # its integrand may jump at the moving limit
        if isinstance(node, If | Floor | Lookup) and found > 0:
            own = [switch for switch in switches(self.statement, node) if switch.term == node]
            if own and own[0].along(self.statement) == name:
                return 0 if is_jump(self.statement, node) else 1
        return found

    def _joins(self, expression: Expr) -> bool:
        """Whether the expression is a function of this coordinate alone that is continuous, although parts of it jump.

        It is sampled twice on each side of every break. The change across must not exceed the changes beside it.
        """
        statement = self.statement
        name = self.coordinate
        if {atom.name for atom in expression.free_symbols} - set(statement.parameters) != {name}:
            return False
        if nonlocal_terms(expression) or isinstance(expression, Floor):
            return False
        lower, upper = statement.domain[name]
        places = np.array([lower, *breaks(statement)[name], upper])[:, None]
        places = np.clip(places + nudge(lower, upper) * _CLEAR * np.array([-4, -1, 1, 4]), lower, upper)
        with np.errstate(all="ignore"):
            values = Kernel(statement, [self._expanded(expression)], [symbol(name)])(places)[0] + 0 * places
            before, across, after = np.abs(np.diff(values)).T
            return bool(np.all(across <= before + after + _ROUNDING * np.abs(values).max(axis=1)))

    def _expanded(self, expression: Expr) -> Expr:
        return expand_derivatives(expression, self.statement.fields)

    def quantities(self, field: str) -> list[Expr]:
        """The quantities that are continuous at a break: one for each order of the field's equation, the field first.

        Each is the antiderivative of the next where that holds an impulse, and otherwise a plain derivative of the
        field.
        """
        current = self.orders[field].equation.written
        found = []
        for order in reversed(range(self.orders[field].order)):
            if self.regularity(current) < 0:
                current = self.flux(current, field)
            else:
                current = JetVariable(field, (self.coordinate,) * order).symbol
            found.append(current)
        return found[::-1]

    def flux(self, expression: Expr, field: str | None = None) -> Expr:
        """The antiderivative of the expression's impulsive terms, which is continuous if the expression is bounded.

        It is divided by the coefficient of the field's highest derivative, such as 1/(rho*c).
        """
        return self._antiderivative(self._normalised(expression, field)[1])

    def conservation_form(self, field: str) -> tuple[Expr, Expr, Expr] | None:
        """(factor, flux, rest) for the field's equation as factor*diff(flux) + rest, with no impulse in the rest.

        None if it is not linear in its impulses, or holds their derivatives too.
        """
        written = self.orders[field].equation.written
        factor, ratios = self._normalised(written, field)
        across = any(term.func == Diff and term.args[1].name != self.coordinate for term in ratios)
        if across or self.regularity(written) < -1 or self.regularity(factor) < 0:
            return None
        slopes = sympy.Add(*(self._slope(ratio) * self._integrated(term) for term, ratio in ratios.items()))
        rest = written.xreplace(dict.fromkeys(ratios, sympy.S.Zero)) - factor * slopes
        return factor, self._antiderivative(ratios), rest

    def _normalised(self, expression: Expr, field: str | None) -> tuple[Expr, dict[Expr, Expr]]:
        """The factor of the field's highest derivative, and those of all impulsive terms in proportion to it."""
        factors = self._factors(expression)
        leading = factors[max(factors, key=lambda term: self._order_in(term, field))]
        return leading, {term: self._ratio(factor, leading) for term, factor in factors.items()}

    def _slope(self, expression: Expr) -> Expr:
        """The derivative along the coordinate, between the breaks."""
        return differentiate(self._expanded(expression), self.coordinate, self.statement.fields)

    def _order_in(self, term: Expr, field: str | None) -> int:
        """The highest derivative of the field along the coordinate in the term. -1 if the term lacks the field."""
        own = [jet for jet in jet_variables(self._expanded(term)) if jet.field == field]
        return max((jet.order(self.coordinate) for jet in own), default=-1)

    def _ratio(self, factor: Expr, leading: Expr) -> Expr:
        """factor/leading, with any common factor that jumps cancelled."""
        ratio = factor / leading
        if self.regularity(ratio) < 1:  # sympy spreads a number over a sum, which hides a common factor
            return sympy.factor_terms(factor, sign=True) / sympy.factor_terms(leading, sign=True)
        return ratio

    def _factors(self, expression: Expr) -> dict[Expr, Expr]:
        """Each term that may hold an impulse, with what multiplies it."""
        hidden = {term: sympy.Dummy(real=True) for term in outer_derivatives(expression)}
        shown = {name: term for term, name in hidden.items()}
        outer = expression.xreplace(hidden)
        terms = [*hidden, *nonlocal_terms(outer), *(jet.symbol for jet in jet_variables(outer))]
        return {
            term: partial(outer, hidden.get(term, term)).xreplace(shown) for term in terms if self.regularity(term) < 0
        }

    def _antiderivative(self, factors: dict[Expr, Expr]) -> Expr:
        """An antiderivative of the sum of the terms times their factors, by parts, up to a continuous function."""
        parts = []
        for term, factor in factors.items():
            if factor == 0 or factor.has(sympy.nan, sympy.zoo):
                raise AmbiguousProduct
            inner = self._integrated(term)
            parts.append(factor * inner)
            if self.regularity(factor) < 1:
                parts.append(-self._steps(factor, inner))
            elif self.regularity(inner) < 0:
                parts.append(-self._antiderivative(self._factors(self._slope(factor) * inner)))
        return sympy.Add(*parts)

    def _steps(self, factor: Expr, other: Expr) -> Expr:
        """A staircase function with the jumps of factor*other at the breaks of `factor`.

        Subtracting it from the product removes the jumps that are due to the factor. Raises AmbiguousProduct if `other`
        breaks at the same place, or if either holds a field or an impulse.
        """
        if jet_variables(factor) or jet_variables(other) or min(self.regularity(factor), self.regularity(other)) < 0:
            raise AmbiguousProduct
        along = symbol(self.coordinate)
        step = _CLEAR * nudge(*self.statement.domain[self.coordinate])
        places = self._breaks(factor)
        others = np.array(self._breaks(other))
        if len(places) > _MOST_STEPS or any((np.abs(others - place) < 2 * step).any() for place in places):
            raise AmbiguousProduct
        product = self._expanded(factor * other)
        steps = []
        for place in places:
            before, after = (product.xreplace({along: sympy.Float(place + side)}) for side in (-step, step))
            steps.append(If(along - place, after - before, 0))
        return sympy.Add(*steps)

    def _breaks(self, expression: Expr) -> tuple[float, ...]:
        """The breaks of that expression alone."""
        alone = replace(self.statement.equations[0], residual=self._expanded(expression), written=expression)
        return breaks(replace(self.statement, equations=(alone,), conditions=()))[self.coordinate]

    def _integrated(self, term: Expr) -> Expr:
        """An antiderivative of a jet variable or an unexpanded derivative, along the coordinate."""
        if term.is_Symbol:
            (jet,) = jet_variables(term)
            rest = list(jet.derivative)
            rest.remove(self.coordinate)
            return replace(jet, derivative=tuple(rest)).symbol
        if term.func != Diff:
            raise AmbiguousProduct
        if term.args[1].name == self.coordinate:
            return term.args[0]
        return Diff(self._antiderivative(self._factors(term.args[0])), term.args[1])

    @cached_property
    def fault(self) -> str | None:
        """A message about a relation whose impulses no continuous quantity accounts for, or None if all is well."""
        name = self.coordinate
        continuous = []
        lowest = []  # what is left of each relation once it is integrated as often as its order, with that relation
        for field, found in self.orders.items():
            try:
                own = self.quantities(field)
            except AmbiguousProduct:
                return (
                    f"{found.equation.origin.cite()} differentiates a jump along {name}, and the impulse that this "
                    "gives is multiplied by something that may jump too, or enters nonlinearly, so it has no single "
                    "meaning; write the product as one derivative, or put a steep tanh in place of the jump. A jump "
                    "that depends on the field just before is an event, as in 'u = u/2 when t > 1', and data that "
                    "switch right at an impulse must switch before or after it"
                )
            continuous += own
            lowest.append((found.equation, own[0] if own else found.equation.written))
        lowest += [(item, item.written) for item in self.statement.conditions if name in item.free]
        for relation, expression in lowest:
            if self.regularity(expression) < 0 and not self._cancels(expression, continuous):
                return _unbalanced(self.statement, relation, name)
        return next(filter(None, map(self._impulse_at_an_end, self.statement.equations)), None)

    def _impulse_at_an_end(self, equation: Relation) -> str | None:
        """A message if the equation has an impulse right at an end with a condition, and otherwise None.

        It would be unclear whether the condition holds before the impulse or after it. At the start of time it holds
        before, and the language has put the jump into it.
        """
        statement = self.statement
        name = self.coordinate
        lower, upper = statement.domain[name]
        inside = {lower: lower + _CLEAR * nudge(lower, upper), upper: upper - _CLEAR * nudge(lower, upper)}
        given = {condition.fixed.get(name) for condition in statement.conditions}
        ends = sorted(inside.keys() & given - ({lower} if name == TIME else set()))
        for term in equation.written.atoms(Diff):
            if jet_variables(term) or term.args[1].name != name or self.regularity(term.args[0]) > 0:
                continue
            for switch in switches(statement, self._expanded(term.args[0])):
                if isinstance(switch.term, If) and switch.along(statement) == name and not switch.level.has(Floor):
                    level = Kernel(statement, [switch.level], [symbol(name)])
                    for end in ends:
                        at, near = level(np.array([end, inside[end]]))[0] > 0
                        if at != near and self.regularity(switch.term) < 1:
                            return (
                                f"{equation.origin.cite()} has an impulse right at {name} = {end:g}, where a condition "
                                "holds; put its effect into the condition, or move it inside"
                            )
        return None

    def _cancels(self, expression: Expr, continuous: list[Expr]) -> bool:
        """Whether the expression's flux is a constant multiple of one of the `continuous` quantities.

        Its impulses then add up to zero, although single terms of it hold some.
        """
        try:
            flux = self.flux(expression)
        except AmbiguousProduct:
            return False
        parameters = set(map(symbol, self.statement.parameters))
        return any((sympy.factor_terms(flux) / sympy.factor_terms(q)).free_symbols <= parameters for q in continuous)


def _unbalanced(statement: Statement, relation: Relation, name: str) -> str:
    """The message for a relation with an impulse that no continuous quantity accounts for."""
    what = "a field itself would hold" if any(relation is item for item in statement.equations) else "a condition holds"
    return (
        f"{relation.origin.cite()} differentiates a jump along {name}, so that {what} an impulse; "
        "a narrow pulse in place of the impulse, or a steep tanh in place of the jump, would do"
    )
