"""Readings at and beyond the place where an infinite interval was cut off.

Beyond the cut, a field is its far field: Taylor's polynomial at the cut, of the degree that the solve found. A reading
at infinity, or an integral up to it, is taken at the cut. How it changes as the cut is brought in shows what lies
beyond, by the sum of a geometric series, or that it has no limit. A jet variable is a field or one of its derivatives.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import product
from math import factorial

import numpy as np
import sympy
from numpy.typing import NDArray
from sympy import Expr

from pdsl.compiler.integrals import local_jet_variables
from pdsl.fields.base import Floats
from pdsl.language.cuts import moves_between, with_moved_cuts
from pdsl.language.measure import iterated
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, SpaceIntegral, symbol
from pdsl.results.data import SolutionData
from pdsl.results.sampling import read_values

Points = Mapping[str, Floats]

SHELL = 2**-0.5  # by which the distance of the cut is multiplied, to see what changes
SLOWEST_RATIO = 0.95  # changes that fall by less from shell to shell are taken not to fall
_CLEAR_OF_THE_CUT = 0.125  # of its distance: at no larger a share does its condition leave a tail's ratio true
_DOUBT = 2.0  # on the distance to a limit that is extrapolated from there
_NOISE = 3.0  # times the solver's own error: a smaller change says nothing of a limit


def remainder(last: Floats, before: Floats) -> Floats:
    """The sum of the changes that follow these two. They are taken to fall no faster than 1/x."""
    with np.errstate(all="ignore"):
        ratio = np.clip(np.nan_to_num(last / before), SHELL, SLOWEST_RATIO)
    return np.asarray(last * ratio / (1 - ratio))


def start_of(statement: Statement, name: str) -> float:
    """Where an interval with an infinite end is measured from: its other bound, or zero if that is infinite too."""
    finite = [end for end, is_cut in zip(statement.domain[name], statement.infinite[name]) if not is_cut]
    return finite[0] if finite else 0.0


def by_zones(
    solution: SolutionData, expression: Expr, points: Points, read: Callable[[Expr, Points], Floats]
) -> Floats:
    """What `read` gives for the expression at points within the cuts, and for its far field at those beyond."""
    statement = solution.statement
    points = at_the_cuts(statement, points)
    sides = {name: _side(statement, name, points[name]) for name in statement.infinite.keys() & points.keys()}
    if not any(side.any() for side in sides.values()):
        return read(expression, points)
    shape = np.broadcast_shapes(*(values.shape for values in points.values()))
    result = np.empty(shape)
    for zone in product(*(np.unique(side) for side in sides.values())):
        chosen = np.broadcast_to(
            np.logical_and.reduce(np.broadcast_arrays(*map(np.equal, sides.values(), zone))), shape
        )
        if chosen.any():
            own = {name: np.broadcast_to(values, shape)[chosen] for name, values in points.items()}
            result[chosen] = read(continued(solution, expression, {name: at[0] for name, at in own.items()}), own)
    return result


def at_the_cuts(statement: Statement, points: Points, share: float = 1.0) -> dict[str, Floats]:
    """The points with the cut in place of each infinity, or this share of the way to it."""
    moved = dict(points)
    for name in statement.infinite.keys() & points.keys():
        start = start_of(statement, name)
        cuts = start + share * (np.clip(points[name], *statement.domain[name]) - start)
        moved[name] = np.where(np.isinf(points[name]), cuts, points[name])
    return moved


def _side(statement: Statement, name: str, values: Floats) -> Floats:
    """1 beyond an upper cut, -1 beyond a lower one, and 0 elsewhere."""
    lower, upper = statement.domain[name]
    has_lower, has_upper = statement.infinite[name]
    return np.asarray(1 * (has_upper & (values > upper)) - 1 * (has_lower & (values < lower)))


def continued(solution: SolutionData, expression: Expr, place: Mapping[str, float]) -> Expr:
    """The expression with the far field of each field, along the coordinates in which the place is beyond a cut."""
    statement = solution.statement
    for name in sorted(statement.infinite.keys() & place.keys()):
        if side := _side(statement, name, np.asarray(place[name])):
            jets = [jet for jet in local_jet_variables(expression) if name in statement.fields[jet.field]]
            far = {
                jet.symbol: _far_field(solution, jet, name, int(side > 0)) for jet in jets if name not in dict(jet.at)
            }
            expression = expression.xreplace(far)
    return expression


def _far_field(solution: SolutionData, jet: JetVariable, name: str, side: int) -> Expr:
    cut = solution.statement.domain[name][side]
    degree = solution.report.open_ends["degrees"][jet.field][name][side]
    at_the_cut = replace(jet, at=(*jet.at, (name, cut)))
    powers = range(degree - jet.order(name) + 1)
    return sympy.Add(
        *(at_the_cut.differentiated(*[name] * k).symbol * (symbol(name) - cut) ** k / factorial(k) for k in powers)
    )


def reaches_infinity(statement: Statement, expression: Expr, points: Points) -> bool:
    """Whether the reading is at infinity, takes a field there, or integrates up to it."""
    if not statement.infinite:
        return False
    is_there = any(np.isinf(points[name]).any() for name in statement.infinite.keys() & points.keys())
    return is_there or expression.has(SpaceIntegral) or _brought_in(statement, expression, SHELL) != expression


def beyond_the_cut(solution: SolutionData, expression: Expr, points: Points, noise: Floats) -> Floats:
    """The error that the cut leaves in a reading which reaches infinity. It is inf if the reading has no limit.

    `noise` is the solver's own error in it.
    """
    statement = solution.statement
    whole = iterated(statement, expression) if statement.is_box else expression

    def read(own: Expr, places: Points) -> Floats:
        return read_values(statement, own, solution.fields, places)

    def shells(share: float) -> tuple[Floats, Floats, Floats, NDArray[np.bool_]]:
        """The reading with the cuts at that share, its last two changes, and whether those fail to fall."""
        outer, inside, deeper = (
            by_zones(solution, _brought_in(statement, whole, own), at_the_cuts(statement, points, own), read)
            for own in (share, share * SHELL, share * SHELL**2)
        )
        last, before = outer - inside, np.abs(inside - deeper)
        # Most of the solver's error in an integral may lie beyond that share.
        own_noise = np.minimum(noise, share * noise + solution.report.tol * np.abs(outer))
        return outer, last, before, (np.abs(last) > SLOWEST_RATIO * before) & (np.abs(last) > _NOISE * own_noise)

    at_cut, last, before, is_endless = shells(1.0)
    error = np.where(is_endless, np.inf, remainder(np.abs(last), before))
    if (share := _halfway(solution)) > _CLEAR_OF_THE_CUT:
        return error
    # The condition at the cut bends a slow tail down, and so hides much of its sum. Halfway there it is still true.
    halfway, last, before, is_endless = shells(share)
    with np.errstate(all="ignore"):
        ratio = np.clip(np.nan_to_num(np.abs(last) / before), 0, SLOWEST_RATIO)
    limit = halfway + last * ratio / (1 - ratio)
    return np.where(is_endless, np.inf, np.maximum(error, _DOUBT * np.abs(limit - at_cut)))


def _halfway(solution: SolutionData) -> float:
    """The share of the cuts' distance that lies halfway, by logarithms, from the part where the solution varies."""
    statement = solution.statement
    shares = [
        (end - start_of(statement, name)) / (cut - start_of(statement, name))
        for name, is_cut in statement.infinite.items()
        for end, cut, own in zip(solution.report.open_ends["measured"][name], statement.domain[name], is_cut)
        if own
    ]
    return float(np.abs(shares).max() ** 0.5)


def _brought_in(statement: Statement, expression: Expr, share: float) -> Expr:
    """The expression with each cut that it reaches at this share of its distance."""
    nearer = {}
    for name in statement.infinite:
        start = start_of(statement, name)
        lower, upper = (end if share == 1 else start + share * (end - start) for end in statement.domain[name])
        nearer[name] = lower, upper
    return with_moved_cuts(expression, moves_between(statement, statement.domain, nearer))
