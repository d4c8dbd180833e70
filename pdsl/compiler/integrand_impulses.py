"""The impulses under an integral of a solved field's derivative, which quadrature between the breaks leaves out.

Where v jumps, v' holds an impulse of that size, so that the integral of v' is the change of v. An integrand that is
linear in such derivatives takes the impulse times its coefficient. Fields in the coefficient count by the mean of their
two sides, which makes the integral of v*v' the change of v^2/2 (A. I. Vol'pert, Mat. Sbornik 73, 1967).

A jet variable is a field or one of its derivatives. A field's breaks are the edges of its cells.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr, S

from pdsl.compiler.field_values import breaks_of
from pdsl.compiler.point_arrays import Points
from pdsl.fields.base import Field, Floats
from pdsl.language.symbols import JetVariable, jet_variables, nonlocal_terms, partial

_SIDES = ("#before", "#after")  # endings of the names of the variable of integration on each side of a break
_BESIDE = 4  # units in the last place of the interval's ends: further than a break is from the data's jump


def impulses_under(
    fields: Mapping[str, Field],
    values: Callable[[Expr, Points], Floats],
    term: Expr,
    outer: Points,
    limits: tuple[Floats, Floats],
) -> Floats:
    """The sum of the impulses in a plain integral between these lower and upper limits.

    The limits and the `outer` points have a last axis of one. An impulse whose coefficient is a formula that jumps
    with it is left out, since the formula's own impulse has been: so diff(k*T_x, x) has none where k jumps.
    """
    integrand, bound = term.args[:2]
    impulse = _impulse(integrand, bound.name)
    # Finite volumes spread a jump over their cells, so their derivatives hold it already.
    if impulse == 0 or any(fields[jet.field].kind == "volumes" for jet in jet_variables(impulse)):
        return np.zeros(())
    lower, upper = limits
    breaks = breaks_of(fields, [integrand], bound.name)
    breaks = breaks[(breaks >= lower.min()) & (breaks <= upper.max())]
    if not breaks.size:
        return np.zeros(())
    hair = _BESIDE * np.spacing(np.abs(breaks).max())
    before, after = (np.clip(breaks + step, lower, upper) for step in (-hair, hair))
    sides = {**outer, bound.name + _SIDES[0]: before, bound.name + _SIDES[1]: after}
    first, second = (values(impulse, {**sides, bound.name: place}) for place in (before, after))
    return np.asarray(np.where(np.isfinite(first) & np.isclose(first, second, atol=0), first, 0.0).sum(axis=-1))


@lru_cache(maxsize=256)
def _impulse(integrand: Expr, variable: str) -> Expr:
    """The size of the integrand's impulse, in terms of the fields on both sides of a break.

    It is zero unless the integrand is linear in its highest derivatives along the variable.
    """
    jets = jet_variables(integrand)
    orders = {jet: len(jet.derivatives_over(variable)) for jet in jets}
    highest = {
        jet
        for jet, order in orders.items()
        if order and order == max(orders[other] for other in jets if other.field == jet.field)
    }
    if not highest or _is_nonlinear(_without_integrals(integrand), {jet.symbol for jet in highest}):
        return S.Zero

    def on_both_sides(jet: JetVariable) -> list[Expr]:
        return [
            replace(jet, at=tuple((name, variable + side if at == variable else at) for name, at in jet.at)).symbol
            for side in _SIDES
        ]

    means = {jet.symbol: sympy.Add(*on_both_sides(jet)) / 2 for jet in jets if jet not in highest}
    jumps = {}
    for jet in highest:
        before, after = on_both_sides(jet.integrated(jet.derivatives_over(variable)[0]))
        jumps[jet.symbol] = after - before
    return integrand.xreplace(means | jumps) - integrand.xreplace(means | dict.fromkeys(jumps, S.Zero))


def _without_integrals(expression: Expr) -> Expr:
    """The expression with each integral's integrand in its place, which is as linear in the fields as it was."""
    return expression.xreplace({term: _without_integrals(term.args[0]) for term in nonlocal_terms(expression)})


def _is_nonlinear(expression: Expr, symbols: set[Expr]) -> bool:
    return any(partial(expression, atom).free_symbols & symbols for atom in symbols)
