"""The few primitives that every expression of a Statement is made of, beside sympy's smooth functions.

A level is an expression whose sign picks a branch. A part is a named subdomain, such as one material. A bound
variable is a variable of integration. An expression as written keeps its derivatives as unevaluated `Diff` nodes,
and an expanded one has them carried out. An impulse is a Dirac delta. Several classes return -1 from sympy's hook
`_should_evalf`, which keeps sympy from evaluating them numerically when their arguments are floats.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import sympy
from sympy import Expr, Symbol
from sympy.core.symbol import Str

from pdsl.language.errors import ProblemError

DELAY = "delay#"  # the start of each name in `Statement.delays`
RECIPROCALS = {"cot": "tan", "sec": "cos", "csc": "sin", "coth": "tanh", "sech": "cosh", "csch": "sinh"}


@lru_cache(maxsize=4096)
def symbol(name: str) -> Symbol:
    """The symbol of a coordinate, a parameter or a bound variable."""
    return Symbol(name, real=True)


def normal(coordinate: str) -> Symbol:
    """The component of the outward unit normal along a coordinate. Whoever samples a surface gives its value."""
    return symbol(f"normal#{coordinate}")


@dataclass(frozen=True)
class JetVariable:
    """One derivative of one field. In expressions it is a plain symbol, whose name spells out these attributes.

    `derivative` lists a coordinate once per differentiation, sorted. `at` overrides where some coordinates are taken:
    at a number, or at the bound variable of an enclosing `Integral`. The others follow the point of evaluation.

    On the boundary of a part, a jet variable is taken inside the part, unless it is `outer`. So `jump(T)` is the outer
    T less the plain one.
    """

    field: str
    derivative: tuple[str, ...] = ()
    at: tuple[tuple[str, float | str], ...] = ()
    outer: bool = False

    @property
    def symbol(self) -> Symbol:
        """The symbol whose name is `field[derivative|at]`, with `|outer` if it is so. An @ marks a bound variable."""
        at = ",".join(f"{name}=@{v}" if isinstance(v, str) else f"{name}={float(v)!r}" for name, v in sorted(self.at))
        side = "|outer" if self.outer else ""
        return symbol(f"{self.field}[{','.join(sorted(self.derivative))}|{at}{side}]")

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(atom: Symbol) -> JetVariable | None:
        """The jet variable that a symbol stands for, or None for any other symbol."""
        field, bracket, rest = atom.name.partition("[")
        if not bracket:
            return None
        derivative, at, *side = rest[:-1].split("|")
        pairs = [item.split("=") for item in at.split(",") if item]
        return JetVariable(
            field,
            tuple(filter(None, derivative.split(","))),
            tuple((name, v[1:] if v.startswith("@") else float(v)) for name, v in pairs),
            outer=bool(side),
        )

    @property
    def delay(self) -> str | None:
        """The name in `Statement.delays` of the earlier time at which it is taken, if it is delayed."""
        return next((at for _, at in self.at if isinstance(at, str) and at.startswith(DELAY)), None)

    def order(self, coordinate: str) -> int:
        return self.derivative.count(coordinate)

    def differentiated(self, *coordinates: str) -> JetVariable:
        return replace(self, derivative=tuple(sorted(self.derivative + coordinates)))


def jet_variables(expression: Expr) -> list[JetVariable]:
    """The jet variables in an expression, those under integrals too, in a fixed order."""
    return list(_jet_variables(expression))


@lru_cache(maxsize=4096)
def _jet_variables(expression: Expr) -> tuple[JetVariable, ...]:
    return tuple(jet for atom in sorted(expression.free_symbols, key=lambda s: s.name) if (jet := JetVariable.of(atom)))


class If(sympy.Function):
    """`If(level, a, b)` is a where level > 0, else b. It also spells abs, sign, min, max and all comparisons."""

    @classmethod
    def eval(cls, level: Expr, a: Expr, b: Expr) -> Expr | None:
        """Picks the branch at once if the level is a number or the branches are equal. None leaves it unevaluated."""
        if level.is_Number and level is not sympy.nan:
            return a if level > 0 else b
        return a if a == b else None

    def _eval_derivative(self, variable: Symbol) -> Expr:
        """The derivative within each branch, without any impulse at the switch."""
        return If(self.args[0], self.args[1].diff(variable), self.args[2].diff(variable))


def is_kink(switch: Expr) -> bool:
    """Whether it is an `If` that spells abs, min or max. Their branches differ by a multiple of the level."""
    if not isinstance(switch, If):
        return False
    level, above, below = switch.args
    return above - below in (level, -level, 2 * level)


class exp(sympy.Function):
    """The exponential, kept whole.

    sympy's own splits exp(1e5*x - 1e5) into two factors, of which one underflows and the other overflows.
    """

    @classmethod
    def eval(cls, exponent: Expr) -> Expr | None:
        return sympy.S.One if exponent is sympy.S.Zero else None

    def fdiff(self, argindex: int = 1) -> Expr:
        return self

    def _eval_is_real(self) -> bool | None:
        return self.args[0].is_real or None


class Floor(sympy.Function):
    """The floor, which spells mod. Its derivative is that between the steps."""

    def fdiff(self, argindex: int = 1) -> Expr:
        return sympy.S.Zero


class Lookup(sympy.Function):
    """`Lookup(index, order, x)`: the derivative of that order of `Statement.tables[index]`, at x, between its points.

    The impulses of a second derivative show only in the `Diff` of `Relation.written`.
    """

    @classmethod
    def eval(cls, index: Expr, order: Expr, x: Expr) -> Expr | None:
        return sympy.S.Zero if order > 1 else None

    def _should_evalf(self, *_: object) -> int:
        return -1

    def _eval_derivative(self, variable: Symbol) -> Expr:
        index, order, x = self.args
        return Lookup(index, order + 1, x) * x.diff(variable)


class Multilinear(sympy.Function):
    """`Multilinear(index, *sizes, *orders, *positions)`: a table of several arguments, or a derivative of it.

    `Statement.tables[index]` lists its values in row-major order. Each position is a `Lookup` in a table of the points
    of one argument, which gives 0 at the first, 1 at the second, and so on. So the table's kinks and its span are those
    of these `Lookup`s, and whatever analyses them need not know of this one.
    """

    is_number = False

    def _third(self, which: int) -> tuple[Expr, ...]:
        """One of the three equal runs of arguments after the index: 0 the sizes, 1 the orders, 2 the positions."""
        count = len(self.args) // 3
        return self.args[1 + which * count : 1 + (which + 1) * count]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(int, self._third(0)))

    @property
    def orders(self) -> tuple[int, ...]:
        return tuple(map(int, self._third(1)))

    @property
    def positions(self) -> tuple[Expr, ...]:
        return self._third(2)

    def _should_evalf(self, *_: object) -> int:
        return -1

    def _eval_derivative(self, variable: Symbol) -> Expr:
        """Returns the derivative within a cell of the table, by the chain rule through each position."""
        terms = []
        for axis, position in enumerate(self.positions):
            if not self.orders[axis]:  # within a cell it is linear along each axis
                orders = [order + (other == axis) for other, order in enumerate(self.orders)]
                terms.append(Multilinear(self.args[0], *self.sizes, *orders, *self.positions) * position.diff(variable))
        return sympy.Add(*terms)

    def by_corners(self) -> Expr:
        """The same value as a sum over the corners of a cell, for evaluators that know only the other primitives."""
        corners = [(sympy.S.Zero, sympy.S.One)]  # the place of each among the values, and its weight
        for size, order, position in zip(self.sizes, self.orders, self.positions):
            cell = If(position - (size - 2), size - 2, If(position, -Floor(-position) - 1, 0))
            shares = (-1, 1) if order else (1 - (position - cell), position - cell)
            corners = [(size * at + cell + step, weight * shares[step]) for at, weight in corners for step in (0, 1)]
        return sympy.Add(*(weight * Lookup(self.args[0], 0, at) for at, weight in corners))


class Indicator(sympy.Function):
    """`Indicator(index, x, y[, z])` is 1 in the volume `Statement.mesh.volumes[index]`, and -1 elsewhere.

    It is the level of a mesh's named volume, so `if(copper, 390, 15)` is `If(Indicator(0, x, y, z), 390, 15)`.
    """

    is_number = False

    def _should_evalf(self, *_: object) -> int:
        return -1

    def _eval_derivative(self, variable: Symbol) -> Expr:
        return sympy.S.Zero


class Series(sympy.Function):
    """`Series(index, *orders, *arguments)`: a derivative of the expansion of `Statement.functions[index]`.

    That is a function which is to be fitted to data. `orders` has the order of the derivative by each argument.
    """

    is_number = False

    @property
    def orders(self) -> tuple[int, ...]:
        return tuple(map(int, self.args[1 : len(self.args) // 2 + 1]))

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return self.args[len(self.args) // 2 + 1 :]

    def _should_evalf(self, *_: object) -> int:
        return -1

    def along(self, position: int) -> Expr:
        """The derivative by one argument."""
        orders = [order + (index == position) for index, order in enumerate(self.orders)]
        return Series(self.args[0], *orders, *self.arguments)

    def _eval_derivative(self, variable: Symbol) -> Expr:
        return sympy.Add(*(self.along(i) * argument.diff(variable) for i, argument in enumerate(self.arguments)))


# These three are opaque to sympy: `differentiate` knows their calculus.
Diff = sympy.Function("Diff")
"""`Diff(e, x)`: a derivative as written, not yet expanded, so that the flux `e` can still be read off."""
Integral = sympy.Function("Integral_")
"""`Integral(e, s, a, b)`. The bound variable `s` is never a coordinate; jet variables refer to it by `at`."""
Convolve = sympy.Function("Convolve")
"""`Convolve(K, e)` over space. The coordinates in K stand for the displacement."""


class SpaceIntegral(sympy.Function):
    """`SpaceIntegral.over(integrand, where, surface)`: an integral over all of the domain's space, or over a surface.

    It binds every coordinate of space, though they and the jet variables appear in it under their usual symbols.
    Only points at which `where`, an `If` of 1 and 0, is 1 count. The measure is the true volume or area, so whoever
    integrates adds `Statement.volume_element`. On a surface, the integrand may hold `normal` and outer jet variables.
    """

    is_number = False

    @staticmethod
    def over(integrand: Expr, where: Expr, surface: str | None, space: Sequence[str] = ()) -> Expr:
        """`space` names the coordinates that it binds. Left out, they are all but t."""
        return SpaceIntegral(integrand, where, Str(surface or ""), Str(" ".join(space)))

    def binds(self, coordinate: str) -> bool:
        """Whether the integral runs over this coordinate."""
        space = self.args[3].name.split()
        return coordinate in space if space else coordinate != "t"

    def mapped(self, function: Callable[[Expr], Expr]) -> Expr:
        """The integral with a function applied to its integrand and to its `where`."""
        return SpaceIntegral(function(self.integrand), function(self.where), *self.args[2:])

    @property
    def integrand(self) -> Expr:
        return self.args[0]

    @property
    def where(self) -> Expr:
        return self.args[1]

    @property
    def surface(self) -> str | None:
        """None for a volume. Otherwise 'boundary', 'box', or a name as in `Relation.surface`."""
        return self.args[2].name or None

    def _should_evalf(self, *_: object) -> int:
        return -1

    def _eval_is_commutative(self) -> bool:
        return True


def nonlocal_terms(expression: Expr) -> list[Expr]:
    """The outermost integrals and convolutions of an expression."""
    return list(_nonlocal_terms(expression))


@lru_cache(maxsize=4096)
def _nonlocal_terms(expression: Expr) -> tuple[Expr, ...]:
    if expression.func in (Integral, Convolve, SpaceIntegral):
        return (expression,)
    return tuple(dict.fromkeys(term for part in expression.args for term in _nonlocal_terms(part)))


def outer_derivatives(expression: Expr) -> list[Expr]:
    """The `Diff`s that are inside no other."""
    if expression.func == Diff:
        return [expression]
    return list(dict.fromkeys(term for part in expression.args for term in outer_derivatives(part)))


def partial(expression: Expr, variable: Expr) -> Expr:
    """The derivative by a symbol, or by a whole nonlocal term, with all other symbols and nonlocal terms held fixed."""
    terms = nonlocal_terms(expression)
    if not terms:
        return _derivative(expression, variable)
    hidden = {term: sympy.Dummy(real=True) for term in terms}
    derivative = _derivative(expression.xreplace(hidden), hidden.get(variable, variable))
    return derivative.xreplace({dummy: term for term, dummy in hidden.items()})


# The derivative of each of these functions, as a sign and a function.
_PARTNERS = {
    sympy.sin: (1, sympy.cos),
    sympy.cos: (-1, sympy.sin),
    sympy.sinh: (1, sympy.cosh),
    sympy.cosh: (1, sympy.sinh),
}


@lru_cache(maxsize=4096)
def _derivative(expression: Expr, variable: Expr) -> Expr:
    """`sympy.diff` for the commonest operations, without its slow queries about assumptions."""
    if not expression.args:
        return sympy.S.One if expression == variable else sympy.S.Zero
    parts = expression.args
    inner = [_derivative(part, variable) for part in parts]
    moving = [i for i, change in enumerate(inner) if change is not sympy.S.Zero]
    if not moving:
        return sympy.S.Zero
    if expression.is_Add:
        return sympy.Add(*inner)
    if expression.is_Mul:
        return sympy.Add(*(sympy.Mul(*parts[:i], inner[i], *parts[i + 1 :]) for i in moving))
    if expression.is_Pow and moving == [0]:
        return parts[1] * parts[0] ** (parts[1] - 1) * inner[0]
    if isinstance(expression, If):
        return If(parts[0], inner[1], inner[2])
    if isinstance(expression, Series):
        return sympy.Add(*(expression.along(i) * change for i, change in enumerate(inner[len(parts) // 2 + 1 :])))
    if expression.func in _PARTNERS:
        sign, partner = _PARTNERS[expression.func]
        return sign * partner(parts[0], evaluate=False) * inner[0]
    if len(parts) == 1:
        return expression.fdiff() * inner[0]
    return expression.diff(variable)


def differentiate(expression: Expr, coordinate: str, fields: Mapping[str, tuple[str, ...]]) -> Expr:
    """The total derivative of an expanded expression, away from its jumps. `fields` gives each field's coordinates."""
    terms = [partial(expression, symbol(coordinate))]
    for jet in jet_variables(expression):
        if coordinate in fields[jet.field] and coordinate not in dict(jet.at):
            terms.append(partial(expression, jet.symbol) * jet.differentiated(coordinate).symbol)
    for term in nonlocal_terms(expression):
        terms.append(partial(expression, term) * _differentiate_nonlocal(term, coordinate, fields))
    return sympy.Add(*terms)


def _differentiate_nonlocal(term: Expr, coordinate: str, fields: Mapping[str, tuple[str, ...]]) -> Expr:
    """The derivative of an integral, by Leibniz's rule, or of a convolution, by that of its kernel."""
    if isinstance(term, SpaceIntegral):
        change = sympy.S.Zero if term.binds(coordinate) else differentiate(term.integrand, coordinate, fields)
        return SpaceIntegral(change, *term.args[1:]) if change != 0 else sympy.S.Zero
    if term.func == Convolve:
        kernel, operand = term.args
        if coordinate != "t" and kernel.has(symbol(coordinate)):
            return Convolve(partial(kernel, symbol(coordinate)), operand)
        change = differentiate(operand, coordinate, fields) if coordinate == "t" else sympy.S.Zero
        return Convolve(kernel, change) if change != 0 else sympy.S.Zero
    integrand, bound, lower, upper = term.args
    change = differentiate(integrand, coordinate, fields)
    total = Integral(change, bound, lower, upper) if change != 0 else sympy.S.Zero
    for limit, sign in ((upper, 1), (lower, -1)):
        if (speed := differentiate(limit, coordinate, fields)) != 0:
            total += sign * speed * _at_limit(integrand, bound, limit)
    return total


def _at_limit(integrand: Expr, bound: Symbol, limit: Expr) -> Expr:
    """The integrand with its variable at a limit, for the boundary term of Leibniz's rule."""
    moved = {bound: limit}
    for jet in jet_variables(integrand):
        if any(place == bound.name and limit != symbol(name) for name, place in jet.at):
            raise ProblemError(
                "an integral of a field can be differentiated only if its moving limit is the coordinate"
            )
        moved[jet.symbol] = replace(jet, at=tuple(item for item in jet.at if item[1] != bound.name)).symbol
    return integrand.xreplace(moved)


def expand_derivatives(expression: Expr, fields: Mapping[str, tuple[str, ...]]) -> Expr:
    """Carries out every `Diff`, between the jumps of its operand."""
    if not expression.has(Diff):
        return expression
    parts = [expand_derivatives(part, fields) for part in expression.args]
    return differentiate(parts[0], parts[1].name, fields) if expression.func == Diff else expression.func(*parts)
