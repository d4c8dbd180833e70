"""The residual at a removable 0/0, such as that of x/(1 - exp(-x)) in a state that starts at x = 0.

A `Point` is not a place: it holds a batch of states and their time derivatives, each as (batch, unknowns), with their
times and parameters.
"""

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.arrays import all_finite
from pdsl.results.measure import equation_scale
from pdsl.solvers.discretisation.interface import Discretisation

_DISTANCES = (1e-4, 1e-5, 1e-6)  # of a field's size. At the last, cancellation and curvature are both slight.
_CONTRACTION = 0.3  # of the residuals' spread, a decade nearer: a limit shows 0.1, and a jump or a pole at least 1
_ROUNDING = 1e-9  # of the residual, that is left by the cancellation


def residual_with_limits(system: Discretisation, point: Point) -> Floats:
    """The residual, as (batch, unknowns), in which a row that has no value takes its limit if it has one.

    The limit must be the same from both sides, along two lines through the state.
    """
    residual: Floats = system.residual(point)
    if system.linear or all_finite(residual):
        return residual
    missing = ~np.isfinite(residual)
    state = point.states[0]
    statement = system.plan.statement
    natural = [equation_scale(statement, name) if name in statement.fields else 0.0 for name in system.columns]
    norms = system.norms(state)
    sizes = np.where(norms > 0, norms, natural)
    shares = 1 / np.sqrt(1 + np.arange(len(sizes)))  # unequal, so that no difference of fields stays zero
    lines = [sign * system.uniform(sizes * own) for own in (shares, shares[::-1]) for sign in (1, -1)]
    near = []
    for distance in _DISTANCES:
        shifted = [Point([state + distance * line, *point.states[1:]], point.time) for line in lines]
        near.append([system.residual(there)[missing] for there in shifted])
        if not np.isfinite(near[-1]).all():
            return residual
    outer = np.ptp(near[:2], axis=(0, 1))
    inner = np.ptp(near[1:], axis=(0, 1))
    limit = np.mean(near[-1], axis=0)
    residual[missing] = np.where(inner <= _CONTRACTION * outer + _ROUNDING * np.abs(limit), limit, np.nan)
    return residual
