"""Pointwise integrals, in which no field varies with the variable of integration.

Each is a function of the coordinates and of the fields' values at one point, and is computed to rounding by adaptive
quadrature. A jet variable is a field or one of its derivatives, taken as a plain symbol. Its `at` lists the coordinates
that are taken elsewhere, such as at an integral's variable.
"""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.evaluation import evaluate
from pdsl.fields.base import Floats
from pdsl.language.calculus import bound_coordinates
from pdsl.language.errors import Origin, ProblemError
from pdsl.language.statement import Statement
from pdsl.language.symbols import Convolve, Integral, Series, jet_variables, partial, symbol

Points = Mapping[str, Floats]


def is_pointwise(term: Expr) -> bool:
    """Whether it is an integral that reads no field along its own variable, or along that of one inside it."""
    if term.func != Integral or term.has(Convolve, Series):
        return False
    if any(jet_variables(inner) for inner in term.args[0].atoms(Integral)):
        return False
    return not bound_coordinates(term)


def origin_of(statement: Statement, term: Expr) -> Origin:
    """The source line to cite for an integral: one that holds it, or failing that one with the same variable."""
    lines = sorted(statement.relations, key=lambda r: (not r.residual.has(term), not r.residual.has(term.args[1])))
    return lines[0].origin


def integrated(statement: Statement, expression: Expr, points: Points, origin: Origin) -> Floats:
    """The values of an expression of data at these points, with its integrals done by adaptive quadrature.

    A parameter among the `points` takes those values in place of its own. Errors cite the `origin`.
    """
    renamed = {name: f"{name}#varied" for name in points if name in statement.parameters}
    expression = expression.xreplace({symbol(old): symbol(new) for old, new in renamed.items()})
    try:
        return evaluate(statement, expression, {}, {renamed.get(name, name): part for name, part in points.items()})
    except ProblemError as error:
        raise ProblemError(error.reason[:1].lower() + error.reason[1:], origin) from None


class PointwiseIntegral:
    """An integral in which the fields are constants, such as that of a conductivity from 0 to 1 at T*s.

    `jet_variables` are those in its integrand, and `names` the coordinates, outer variables and parameters in it.
    """

    def __init__(self, statement: Statement, term: Expr) -> None:
        """Puts a plain symbol in place of each jet variable of the integral `term`, so that values can be given for it.

        `origin` is the source line that its errors cite.
        """
        self.statement = statement
        self.origin = origin_of(statement, term)
        self.jet_variables = jet_variables(term)
        self._fields = [symbol(f"input#{index}") for index in range(len(self.jet_variables))]
        self._term = term.xreplace({jet.symbol: name for jet, name in zip(self.jet_variables, self._fields)})
        self.names = {atom.name for atom in term.free_symbols}

    @cached_property
    def _slopes(self) -> list[Expr]:
        """Its derivative by each jet variable, taken under the integral sign."""
        integrand, *rest = self._term.args
        return [Integral(partial(integrand, name), *rest) for name in self._fields]

    @cached_property
    def linear(self) -> bool:
        """Whether it is affine in its jet variables."""
        return not sympy.Tuple(*self._slopes).has(*self._fields) if self._fields else True

    def values(self, points: Points, fields: list[Floats]) -> Floats:
        """The integral's values at these points, where its jet variables have the values `fields`."""
        return self._evaluated(self._term, points, fields)

    def slopes(self, points: Points, fields: list[Floats]) -> list[Floats]:
        """The derivative by each jet variable."""
        return [self._evaluated(slope, points, fields) for slope in self._slopes]

    def _evaluated(self, expression: Expr, points: Points, fields: list[Floats]) -> Floats:
        """The integral or one of its slopes, with the values `fields` put in for the jet variables."""
        given = {**points, **{name.name: part for name, part in zip(self._fields, fields)}}
        return integrated(self.statement, expression, given, self.origin)


def fingerprint(points: Points) -> tuple[object, ...]:
    """A key that is equal for equal points, so that a quadrature need not be repeated while they stay the same."""
    return tuple((name, np.shape(part), np.asarray(part).tobytes()) for name, part in sorted(points.items()))
