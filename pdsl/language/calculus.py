"""Derivatives and integrals of numbers, written out in the primitives of `symbols`.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. Its `at` lists the coordinates
at which it is pinned, as in u(0, t). An expression as written keeps its derivatives as unevaluated `Diff` nodes, and
an expanded one has them carried out. `If(level, a, b)` is a where the expression `level` is positive, and b
elsewhere. A kink is an `If` that is continuous, such as abs. Data are terms that hold no field, and an impulse is
the Dirac delta that arises where their jump is differentiated. A bound variable is a variable of integration, with a
name such as `x#1`. `Fields` maps each field to its coordinates.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import sympy
from sympy import Expr, S

from pdsl.language import limits
from pdsl.language.arithmetic import size, within_limits
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME
from pdsl.language.symbols import (
    Convolve,
    Diff,
    Floor,
    If,
    Integral,
    JetVariable,
    Lookup,
    Series,
    SpaceIntegral,
    atoms_in,
    differentiate,
    exp,
    is_kink,
    jet_variables,
    nonlocal_terms,
    outer_derivatives,
    partial,
    symbol,
    symbols_in,
)

Fields = Mapping[str, tuple[str, ...]]

# Smooth for every real argument.
_SMOOTH = (sympy.Add, sympy.Mul, exp, Series, sympy.sin, sympy.cos, sympy.sinh, sympy.cosh, sympy.tanh, sympy.erf)
_IMPULSE_UNDER_INTEGRAL = (
    "this integrates the derivative of data that may jump, and its impulses are supported only where they multiply "
    "continuous data. Integrate by parts, or split the integral at the jump. For delta(x - a)*u, write u(a)."
)


def dependence(expression: Expr, coordinates: Sequence[str], fields: Fields) -> tuple[str, ...]:
    """The coordinates that an expression varies with. A field that a lowering has added may vary with all.

    `fields` may lack the auxiliary fields that a solver adds. An integral over space, a `SpaceIntegral`, does not vary
    with the coordinates that it `binds`.
    """
    if isinstance(expression, SpaceIntegral):
        unbound = [name for name in coordinates if not expression.binds(name)]
        return dependence(sympy.Tuple(expression.integrand, expression.where), unbound, fields)
    if nonlocal_terms(expression) and expression.has(SpaceIntegral):
        found = {name for part in expression.args for name in dependence(part, coordinates, fields)}
        return tuple(name for name in coordinates if name in found)
    names = {atom.name for atom in symbols_in(expression)}
    for jet in jet_variables(expression):
        names.update(set(fields.get(jet.field, coordinates)) - dict(jet.at).keys(), [TIME] if jet.delay else ())
    return tuple(name for name in coordinates if name in names)


def around_space_integrals(
    expression: Expr, outside: Callable[[Expr], Expr], inside: Callable[[SpaceIntegral], Expr] = lambda term: term
) -> Expr:
    """Applies one substitution outside the integrals over space, and another to each of them.

    They hold the coordinates that they bind under the usual symbols, which a plain substitution would capture.
    """
    if not nonlocal_terms(expression):
        return outside(expression)
    hidden = {term: sympy.Dummy(real=True) for term in atoms_in(expression, SpaceIntegral)}
    changed = outside(expression.xreplace(hidden))
    return changed.xreplace({dummy: inside(term) for term, dummy in hidden.items()})


def moved(expression: Expr, places: Mapping[str, float | str], fields: Fields) -> Expr:
    """An expanded expression with some coordinates taken at a number, or at the bound variable of that name."""
    if nonlocal_terms(expression) and expression.has(Convolve) and set(places) - {TIME}:
        raise ProblemError("a convolution cannot be integrated over space, or taken at a fixed place, yet.")

    def inside(integral: SpaceIntegral) -> Expr:
        unbound = {name: at for name, at in places.items() if not integral.binds(name)}
        return integral.mapped(lambda part: moved(part, unbound, fields))

    return around_space_integrals(expression, lambda outside: _moved(outside, places, fields), inside)


def _moved(expression: Expr, places: Mapping[str, float | str], fields: Fields) -> Expr:
    """`moved`, for an expression that holds no integral over space."""
    changes = {symbol(name): symbol(at) if isinstance(at, str) else sympy.Float(at) for name, at in places.items()}
    for jet in jet_variables(expression):
        if jet.delay and TIME in places:
            raise ProblemError("what holds a delay cannot be taken at another time, nor integrated over t.")
        at = {name: places[name] for name in fields[jet.field] if name in places}
        at |= {name: places.get(old, old) if isinstance(old, str) else old for name, old in jet.at}
        changes[jet.symbol] = replace(jet, at=tuple(sorted(at.items()))).symbol
    return expression.xreplace(changes)


def substituted(
    expression: Expr,
    solution: Mapping[str, Expr],
    fields: Fields,
    spelled: Mapping[tuple[str, float], Expr] | None = None,
) -> Expr:
    """An expanded expression with formulas in place of its fields. `spelled` gives the expressions of fixed places.

    `solution` has each field's formula. `spelled` maps a coordinate and a number to how that was written, such as L.
    """
    changes = {}
    for jet in jet_variables(expression):
        formula = solution[jet.field]
        for coordinate in jet.derivative:
            formula = within_limits(differentiate(formula, coordinate, fields))
        places = {
            symbol(name): symbol(at) if isinstance(at, str) else (spelled or {}).get((name, at), sympy.Float(at))
            for name, at in jet.at
        }
        changes[jet.symbol] = formula.xreplace(places)
    return within_limits(expression.xreplace(changes))


def check_order(order: int) -> None:
    """Raises ProblemError if a derivative of this order is past the limit."""
    if order > limits.DERIVATIVE_ORDER:
        raise ProblemError(f"this derivative is past the limit of order {limits.DERIVATIVE_ORDER}.")


class Calculus:
    """The derivatives and integrals of one problem. It remembers the expansion of each `Diff` that it makes."""

    def __init__(self, fields: Fields, space: tuple[str, ...]) -> None:
        """Takes each field's coordinates, and the names of the coordinates of space."""
        self.fields = fields
        self.space = space
        self.delays: dict[str, Expr] = {}  # the earlier time that each name in `JetVariable.delay` stands for
        self.moving: dict[tuple[str, float], Expr] = {}  # each bound that moves, by its coordinate and its infinity
        self._expanded: dict[Expr, Expr] = {}

    def expand(self, expression: Expr) -> Expr:
        """Carries out the `Diff`s that this object made."""
        return within_limits(expression.xreplace(self._expanded)) if self._expanded else expression

    def placed(self, expression: Expr, places: Mapping[str, float | str]) -> Expr:
        """Like `moved`, for an expression as written. Only its derivatives along those coordinates are carried out."""
        hidden = {}
        shown = {}
        for term in outer_derivatives(expression):
            operand = term.args[0]
            coordinate = term.args[1].name
            place = places.get(coordinate)
            hidden[term] = name = sympy.Dummy(real=True)
            if place is None:
                shown[name] = self.derivative(self.placed(operand, places), coordinate)
            elif isinstance(place, str) and not jet_variables(operand):
                shown[name] = self.derivative(self.placed(operand, places), place)
            else:
                shown[name] = moved(self.expand(term), places, self.fields)
        return moved(expression.xreplace(hidden), places, self.fields).xreplace(shown)

    def derivative(self, expression: Expr, coordinate: str, is_flux: bool = False) -> Expr:
        """Returns the derivative by a coordinate as an unevaluated `Diff`, and remembers its expansion.

        The derivative of a bare field, or of data that are smooth by their form, is carried out at once. Any other
        would hold only between the jumps of its operand, and would show no flux. `is_flux` marks the operand of a
        divergence, which stays a `Diff` even if it is bare, where u_xy would not tell its flux.
        """
        operand = self.expand(expression)
        inside = jet_variables(operand)
        pinned = any(isinstance(dict(jet.at).get(coordinate), float) for jet in inside)
        if pinned and not dependence(operand, [coordinate], self.fields):
            raise ProblemError(
                f"{coordinate} is already fixed in what is differentiated. "
                f"Differentiate first and then fix it, as in {inside[0].field}_{coordinate}(...)."
            )
        if any(_kernel_may_jump(term, coordinate) for term in nonlocal_terms(operand)):
            raise ProblemError(
                f"differentiating an integral whose kernel may jump with {coordinate} is not supported yet. Move the "
                f"derivative onto the field, if {coordinate} is periodic, or split the integral at the jump."
            )
        if size(operand) * len(inside) > limits.CHAIN_RULE_TERMS or size(operand) > limits.DIFFERENTIATED_TERMS:
            raise ProblemError(f"written out in full, this derivative passes the limit of {limits.TERMS} terms.")
        result = within_limits(differentiate(operand, coordinate, self.fields))
        for jet in jet_variables(result):
            check_order(len(jet.derivative))
        if coordinate == TIME and any(jet.delay or self.moving.keys() & jet.at for jet in inside):
            return result + self._through_arguments(operand)
        is_plain = expression.is_Symbol and not (is_flux and _is_mixed(result))
        if is_plain or is_smooth_data(expression, coordinate, self.fields):
            return result
        if pinned and not expression.has(If, Floor, Lookup):  # a condition's place would be mistaken for the pin
            return result
        written = Diff(expression, symbol(coordinate))
        self._expanded[written] = result
        return written

    def _through_arguments(self, operand: Expr) -> Expr:
        """The terms that the chain rule adds to a derivative by t, for the delays and the moving bounds in it."""
        if _may_jump(operand, TIME) or nonlocal_terms(operand):
            raise ProblemError("a delay or a moving bound cannot be differentiated with a jump or an integral.")
        terms = []
        for jet in jet_variables(operand):
            for name, at in jet.at:
                argument = self.delays.get(at) if isinstance(at, str) else self.moving.get((name, at))
                if argument is not None:
                    speed = self.expand(self.derivative(argument, TIME))
                    terms.append(partial(operand, jet.symbol) * jet.differentiated(name).symbol * speed)
        return sympy.Add(*terms)

    def has_differentiated_a_step(self) -> bool:
        """Whether any `Diff` that it has made holds an `If` or a `Floor`. Otherwise the problem has no impulse."""
        return any(term.has(If, Floor) for term in self._expanded)

    def holds_impulses(self, expression: Expr) -> bool:
        """Whether an expression as written differentiates data across what may be a jump."""
        return bool(self._impulses(expression, (*self.space, TIME)))

    def space_integral(self, integrand: Expr, where: Expr, surface: str | None) -> Expr:
        """The integral over the domain, or over a surface, of an expression as written.

        `where` is 1 on the points that count, and 0 elsewhere.
        """
        if self.holds_impulses(integrand):
            raise ProblemError(_IMPULSE_UNDER_INTEGRAL)
        if integrand == 0 or where == 0:
            return S.Zero
        return SpaceIntegral.over(self.expand(integrand), where, surface, self.space)

    def integral(self, integrand: Expr, variable: str, lower: Expr, upper: Expr) -> Expr:
        """The integral along one variable. Impulses in the integrand are taken out first, by parts."""
        if self._impulses(integrand, [variable]):
            return self._by_parts(integrand, variable, lower, upper)
        for term in self._impulses(integrand, [term.args[1].name for term in atoms_in(integrand, Diff)]):
            factor = _factor_of(term, integrand, term.args[1].name, self.fields)
            rest = self.integral(integrand.xreplace({term: S.Zero}), variable, lower, upper)
            return rest + self._outside(factor, term, variable, lower, upper)
        if integrand == 0:
            return S.Zero
        integrand = self.expand(integrand)
        # Named by depth, the bound variable differs from those inside, and equal integrals compare equal.
        bound = f"{variable.partition('#')[0]}#{1 + max(_integral_depth(part) for part in (integrand, lower, upper))}"
        body = moved(integrand, {variable: bound}, self.fields)
        return Integral(body, symbol(bound), self.expand(lower), self.expand(upper))

    def _impulses(self, expression: Expr, coordinates: Collection[str]) -> list[Expr]:
        """The outer derivatives that take data, along one of these coordinates, across what may be a jump."""
        return [
            term
            for term in outer_derivatives(expression)
            if any(
                inner.args[1].name in coordinates
                and not jet_variables(inner)
                and _may_jump(self.expand(inner.args[0]), inner.args[1].name)
                for inner in atoms_in(term, Diff)
            )
        ]

    def _by_parts(self, integrand: Expr, variable: str, lower: Expr, upper: Expr) -> Expr:
        """Returns the integral by parts, with one derivative taken off data that may jump.

        No quadrature would see the impulses of that derivative.
        """
        term = self._impulses(integrand, [variable])[0]
        factor = _factor_of(term, integrand, variable, self.fields)
        if term.args[1].name != variable or jet_variables(factor * term):
            raise ProblemError(_IMPULSE_UNDER_INTEGRAL)
        product = self.expand(factor * term.args[0])
        rest = integrand.xreplace({term: S.Zero}) - self.derivative(factor, variable) * term.args[0]
        at_upper, at_lower = (product.xreplace({symbol(variable): limit}) for limit in (upper, lower))
        return at_upper - at_lower + self.integral(rest, variable, lower, upper)

    def _outside(self, factor: Expr, term: Expr, variable: str, lower: Expr, upper: Expr) -> Expr:
        """The integral of a product, of which the derivative `term` does not vary with the variable."""
        if dependence(term, [variable], self.fields):
            raise ProblemError(_IMPULSE_UNDER_INTEGRAL)
        return term * self.integral(factor, variable, lower, upper)

    def convolution(self, kernel: Expr, operand: Expr) -> Expr:
        """`Convolve` of two expressions as written, once they are known to be of a kind that it takes."""
        if any(map(self.holds_impulses, (kernel, operand))):
            raise ProblemError(_IMPULSE_UNDER_INTEGRAL)
        kernel = self.expand(kernel)
        if not self.space:
            raise ProblemError("convolve acts on space, and this problem has none.")
        if jet_variables(kernel) or kernel.has(symbol(TIME)):
            raise ProblemError("the kernel, convolve's first argument, may not depend on the fields or on t.")
        return Convolve(kernel, self.expand(operand))


def _is_mixed(derivative: Expr) -> bool:
    """Whether it is a field's derivative by more than one coordinate."""
    jet = JetVariable.of(derivative) if derivative.is_Symbol else None
    return jet is not None and len(set(jet.derivative)) > 1


def _kernel_may_jump(term: Expr, coordinate: str) -> bool:
    """Whether an integral or a convolution holds something that may jump as this coordinate varies."""
    if isinstance(term, SpaceIntegral):
        return not term.binds(coordinate) and _may_jump(term.integrand * term.where, coordinate)
    return _may_jump(term.args[0], coordinate)


def is_smooth_data(expression: Expr, coordinate: str, fields: Fields) -> bool:
    """Whether along this coordinate it holds no field, and has every derivative whatever the parameters are."""
    if not dependence(expression, [coordinate], fields) and not expression.has(symbol(coordinate)):
        return True
    if expression.is_Symbol:
        return not jet_variables(expression)
    smooth = isinstance(expression, _SMOOTH) or (expression.is_Pow and expression.exp.is_Integer and expression.exp > 0)
    return smooth and all(is_smooth_data(part, coordinate, fields) for part in expression.args)


def _factor_of(term: Expr, integrand: Expr, coordinate: str, fields: Fields) -> Expr:
    """What multiplies a derivative that may hold impulses. It must be continuous for the product to have a meaning."""
    name = sympy.Dummy(real=True)
    hidden = {other: name if other == term else sympy.Dummy(real=True) for other in outer_derivatives(integrand)}
    outer = integrand.xreplace(hidden)
    factor = partial(outer, name).xreplace({dummy: other for other, dummy in hidden.items() if other != term})
    in_a_level = any(node.args[0].has(name) for node in atoms_in(outer, If, Floor))
    if factor.has(name) or in_a_level or _may_jump(factor, coordinate):
        raise ProblemError(_IMPULSE_UNDER_INTEGRAL)
    return factor


def _may_jump(expression: Expr, coordinate: str) -> bool:
    """Whether its form allows a jump along the coordinate: a table's slope, a floor, or an `If` that is no kink."""
    if any(node.args[1] != 0 and node.has(symbol(coordinate)) for node in atoms_in(expression, Lookup)):
        return True
    nodes = [node for node in atoms_in(expression, If, Floor) if node.args[0].has(symbol(coordinate))]
    return not all(map(is_kink, nodes))


def _integral_depth(expression: Expr) -> int:
    """How deeply integrals are nested in it."""
    return (expression.func == Integral) + max(map(_integral_depth, expression.args), default=0)


def bound_coordinates(integral: Expr) -> set[str]:
    """The coordinates of fields that an integral runs over."""
    integrand, bound = integral.args[:2]
    return {name for jet in jet_variables(integrand) for name, place in jet.at if place == bound.name}
