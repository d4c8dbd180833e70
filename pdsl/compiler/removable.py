"""Removable singularities, such as sin(x)/x or u_r/r on an axis, by L'Hopital's rule.

`Points` has an array for each coordinate, and these broadcast. A jet variable is a field or one of its derivatives,
taken as a plain symbol.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.domain import domain_of
from pdsl.compiler.integrals import variables_of
from pdsl.compiler.point_arrays import Points, shape_of
from pdsl.compiler.products import multiplied_out
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.limits import DERIVATIVE_ORDER
from pdsl.language.statement import Statement
from pdsl.language.symbols import differentiate, jet_variables, nonlocal_terms

_VANISHING = 1e-2  # of its usual size: a solved numerator is zero only to the solution's accuracy
_VANISHING_DATA = 1e-13  # and any other to rounding
_SAMPLES = 64  # which give that size to well within a factor of ten

# Flags the points at which an expression of the solved fields is zero, as far as its estimated error lets one tell.
ZeroTest = Callable[[Expr, Points], NDArray[np.bool_]]


@dataclass(frozen=True)
class LimitFinder:
    """Evaluates expressions, and takes limits where they give 0/0.

    `values` evaluates an expression as it stands. `first_values` does so with whatever care the result needs.
    `may_be_zero` is given where the fields' errors are known, and tells a small numerator from one that vanishes.
    """

    statement: Statement
    values: Callable[[Expr, Points], Floats]
    first_values: Callable[[Expr, Points], Floats]
    may_be_zero: ZeroTest | None = None

    def with_limits(self, expression: Expr, points: Points) -> Floats:
        """Values, with every removable 0/0 replaced by its limit. The limits of the operands are tried first."""
        values = self.first_values(expression, points)
        if np.isfinite(values).all() or not expression.args or expression in nonlocal_terms(expression):
            return values
        needed = {name: points[name] for name in variables_of(self.statement, expression)}
        values = np.array(np.broadcast_to(values, shape_of(needed)))
        bad = ~np.isfinite(values)
        there = {name: np.broadcast_to(array, bad.shape)[bad] for name, array in needed.items()}
        holes = [sympy.Dummy(real=True) for _ in expression.args]
        kept = [part if part.is_number else hole for part, hole in zip(expression.args, holes)]
        by_parts = Kernel(self.statement, [expression.func(*kept)], holes)
        limit = by_parts(*(self.with_limits(part, there) for part in expression.args))[0]
        if (expression.is_Mul or expression.is_Add) and not np.isfinite(limit).all():
            limit = np.where(np.isfinite(limit), limit, self._hopital(expression, there, values[bad]))
        values[bad] = limit
        return values

    def _hopital(self, expression: Expr, points: Points, otherwise: Floats) -> Floats:
        """The limits of a sum or a product, along the first coordinate that gives one, and `otherwise` if none does."""
        # Regular terms stay out of the fraction, where they would call for derivatives of needlessly high order.
        # So would terms that cancel, as they do in a Laplacian's Laplacian on an axis.
        terms = sympy.Add.make_args(min(expression, multiplied_out(expression), key=sympy.count_ops))
        regular = [term for term in terms if np.isfinite(self.values(term, points)).all()]
        fraction = sympy.Add(*(term for term in terms if term not in regular)).as_numer_denom()
        limit = np.full(otherwise.shape, np.nan)
        for name in (name for name in self.statement.domain if name in variables_of(self.statement, fraction[1])):
            top, bottom = fraction
            pending = np.isnan(limit) & (self.values(bottom, points) == 0)
            for _ in range(DERIVATIVE_ORDER):  # a 0/0 of yet higher order stays NaN
                share = _VANISHING if jet_variables(top) else _VANISHING_DATA
                pending &= np.abs(self.values(top, points)) <= share * self._usual_size(top, points)
                if self.may_be_zero and pending.any() and jet_variables(top):
                    pending &= self.may_be_zero(top, points)
                if not pending.any():
                    break
                top, bottom = (differentiate(part, name, self.statement.fields) for part in (top, bottom))
                divisor = self.values(bottom, points)
                limit = np.where(pending & (divisor != 0), self.values(top, points) / divisor, limit)
                pending &= divisor == 0
        limit = reduce(np.add, (self.values(term, points) for term in regular), limit)
        return np.where(np.isnan(limit), otherwise, limit)

    def _usual_size(self, expression: Expr, points: Points) -> float:
        """The largest magnitude at a few dozen points of the domain, against which a numerator counts as zero.

        A variable that is no coordinate keeps its first value among the `points`.
        """
        others = {name: np.ravel(values)[0] for name, values in points.items()}
        spread = domain_of(self.statement).sample(_SAMPLES, np.random.default_rng(0))
        return float(np.nan_to_num(np.abs(self.values(expression, {**others, **spread}))).max())
