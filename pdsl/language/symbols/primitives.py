"""The functions that expressions are made of, beside sympy's smooth ones.

A level is an expression whose sign picks a branch. An expression as written keeps its derivatives as unevaluated
`Diff` nodes, and an expanded one has them carried out. An impulse is a Dirac delta. Several classes return -1 from
sympy's hook `_should_evalf`, which keeps sympy from evaluating them numerically when their arguments are floats.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import sympy
from sympy import Expr, Symbol
from sympy.core.symbol import Str

RECIPROCALS = {"cot": "tan", "sec": "cos", "csc": "sin", "coth": "tanh", "sech": "cosh", "csch": "sinh"}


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


class Minimum(sympy.Function):
    """`Minimum(a, b)` joins the levels of a shape that has very many walls, such as a plate with hundreds of holes.

    The `If` that spells min holds each operand twice, so a tree of those grows as the square of its leaves. This one
    stands only in levels, of which just the sign and the zeros matter, so no analysis need look for its kink.
    """

    @classmethod
    def eval(cls, a: Expr, b: Expr) -> Expr | None:
        return min(a, b) if a.is_Number and b.is_Number else None

    def _should_evalf(self, *_: object) -> int:
        return -1

    def as_if(self) -> Expr:
        """The same value as an `If`, for evaluators that work out each distinct node once."""
        first, second = self.args
        return If(first - second, second, first)

    def _eval_derivative(self, variable: Symbol) -> Expr:
        first, second = self.args
        return If(first - second, second.diff(variable), first.diff(variable))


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
