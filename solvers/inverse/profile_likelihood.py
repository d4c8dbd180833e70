"""Where an estimate is loose, its interval is checked against the profile of the likelihood.

The profile is the least cost with one constant held and the others free: Bates and Watts, Nonlinear Regression Analysis
and Its Applications (Wiley, 1988), chapter 6. The root of its rise is nearly linear, so secants find an interval's end.

The cost is the negative log-likelihood, and a reading is a measured value. An `Iterate` is a position in the search
coordinates with its prediction and cost. `index` picks the held constant, and a `trace` is the change of the position
along the profile for one standard error of that constant. A probe is one fit with it held. A bold step is the largest
reasonable change of a coordinate. `freedom` is the degrees of freedom of Student's t, and the covariance root is a
matrix that, times its transpose, is the covariance.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from pdsl.fields.base import Floats
from pdsl.results.fit import ParameterEstimate, quantile
from pdsl.solvers.inverse.forward_model import Unsolvable
from pdsl.solvers.inverse.scoring import InverseProblem, Iterate, fisher_scoring

_LEVEL = 0.95
_LOOSE = 0.07  # of the value or the range: a smaller standard error is taken as it is
_APART = 1.3  # the ratio to the usual half interval at which the profile's is worth telling
_REFUTED = 1 / 3  # of the usual half interval: a profile that is narrower on both sides refutes the standard error
_NONLINEAR = 0.5  # standard errors, by which the readings leave their tangent at the edge of the intervals
_TRUSTED_DECREASE = 5.0  # times the critical rise: the Gauss-Newton model is not believed for more
_PROBES = 9  # for each end
_MOST_BOLD_STEPS = 4  # a factor of 400, beyond which an end is reported as open
_BOLD_STEPS_ACROSS_A_RANGE = 16  # ten decades, for an open constant, whose estimate may lie anywhere on a plateau
_EXTRAPOLATION = 3.0  # times the distance covered, at most, for the next probe
_NEARLY_LINEAR = (0.85, 1.2)  # shares of the way at the usual end, from which one solve places the true one
_NEAR_THE_END = (0.93, 1.1)  # and those at which a secant is accurate to a few percent
_INSIDE_A_BRACKET = 0.2  # of its width, by which a probe stays off its ends, so that it shrinks
_HELD_STEPS = 12  # of scoring at each probe, which starts close
_HELD_SETTLED = 0.05  # a decrease of the cost that moves an end by about 1%
_TINY = 1e-9


@dataclass(frozen=True)
class ProfileInterval:
    """The ends of the values that fit about as well as the estimate, if the other unknowns follow."""

    ends: tuple[float, float]
    closed: tuple[bool, bool]  # an open end is only the farthest value that was tried
    sides: tuple[float, float]  # the multiples of the standard error that reach each end

    def departs_from(self, estimate: ParameterEstimate) -> bool:
        """Whether it is so far from the interval of the standard error that the summary should say so."""
        ratios = np.divide(self.sides, estimate.sides)
        is_free = [end not in (estimate.lower, estimate.upper) for end in self.ends]
        return bool(((ratios > _APART) | ((ratios < 1 / _APART) & is_free)).any())

    def note(self, name: str) -> str:
        """The sentence on this interval for the fit's summary."""
        lower, upper = (f"{end:.3g}{'' if closed else ' or beyond'}" for end, closed in zip(self.ends, self.closed))
        return (
            f"the readings are far from linear in {name}, and at 95% they allow {lower} to {upper}. "
            "Go by its interval, and not by its error."
        )


def is_loose(estimate: ParameterEstimate) -> bool:
    """Whether its error is large enough for the readings to be nonlinear within it."""
    return estimate.stderr >= _LOOSE * min(abs(estimate.value), estimate.upper - estimate.lower)


def nonlinear_intervals(
    best: Iterate, estimates: Mapping[str, ParameterEstimate], covariance_root: Floats
) -> dict[str, ProfileInterval]:
    """The profile intervals of those constants within whose errors the readings may not be linear."""
    problem = best.problem
    if (problem.model.affine and best.likelihood.is_least_squares) or problem.space.expansions:
        return {}
    check_all = all(map(is_loose, estimates.values())) or _is_nonlinear(best, covariance_root)
    return {
        name: _corrected_interval(best, index, estimate, covariance_root)
        or profile_interval(best, index, estimate, covariance_root)
        for index, (name, estimate) in enumerate(estimates.items())
        if check_all or is_loose(estimate)
    }


def _corrected_interval(
    best: Iterate, index: int, estimate: ParameterEstimate, covariance_root: Floats
) -> ProfileInterval | None:
    """The usual interval, corrected by one solve at each end. None if they show it to be far from the profile's."""
    trace = profile_trace(best, index, estimate, covariance_root)
    sides = []
    for end, usual in zip(estimate.interval(_LEVEL), estimate.sides):
        share = _share_by_one_solve(best, index, trace, end, estimate.freedom)
        if share <= 1 and end in (estimate.lower, estimate.upper):
            sides.append(usual)
        elif _NEARLY_LINEAR[0] < share < _NEARLY_LINEAR[1]:
            # The share is taken to be x/(1 + c*x) at x times the usual distance, which has the right slope at zero.
            is_cut = end in (estimate.lower, estimate.upper)
            sides.append(_side(estimate, end) / share if is_cut else usual * share / (2 * share - 1))
        else:
            return None
    corrected = replace(estimate, sides=(sides[0], sides[1]))
    return ProfileInterval(corrected.interval(_LEVEL), (True, True), corrected.sides)


def _side(estimate: ParameterEstimate, end: float) -> float:
    """The multiple of the standard error with which the estimate's interval would reach this end."""
    reach = estimate.value * abs(np.log(end / estimate.value)) if estimate.logarithmic else abs(end - estimate.value)
    return float(reach / (quantile(_LEVEL, estimate.freedom) * estimate.stderr))


def with_observed_curvature(
    estimates: Mapping[str, ParameterEstimate], covariance_root: Floats
) -> tuple[dict[str, ParameterEstimate], Floats, list[str]]:
    """The estimates and the covariance root without errors that their profiles refute, and whose those were.

    Where two constants could nearly swap roles, their sensitivities are nearly parallel, and only second derivatives
    bound them. The information that a profile shows is then added, as if by a direct reading. Intervals do not change.
    """
    root = covariance_root.copy()
    names = list(estimates)
    refuted = {}
    for name, estimate in estimates.items():
        is_within_range = {estimate.lower, estimate.upper}.isdisjoint(estimate.interval(_LEVEL))
        if estimate.determined and is_within_range and max(estimate.sides) < _REFUTED:
            refuted[name] = estimate.stderr * float(np.mean(estimate.sides))
    for name, error in refuted.items():
        row = root[names.index(name)].copy()
        if (share := error / np.linalg.norm(row)) < 1:
            root -= (1 - share) * np.outer(root @ row, row) / (row @ row)
    found = dict(estimates)
    for (name, estimate), row in zip(estimates.items(), root if refuted else ()):
        error = float(np.linalg.norm(row))
        below, above = (side * estimate.stderr / error for side in estimate.sides)
        found[name] = replace(estimate, stderr=error, sides=(below, above))
    return found, root, list(refuted)


def profile_interval(
    best: Iterate, index: int, estimate: ParameterEstimate, covariance_root: Floats
) -> ProfileInterval:
    """The interval of one constant by its profile.

    An end that is not found lies at least as far out as the other. For an open constant it is that of the range.
    """
    trace = profile_trace(best, index, estimate, covariance_root)
    across_its_range = not estimate.determined and best.problem.space.logarithmic[index]
    most_bold_steps = _BOLD_STEPS_ACROSS_A_RANGE if across_its_range else _MOST_BOLD_STEPS
    ends, closed = zip(*(_end(best, index, side * trace, estimate.freedom, most_bold_steps) for side in (-1, 1)))
    below, above = (_side(estimate, end) for end in ends)
    unfound = max(below, above) if estimate.determined else np.inf
    return ProfileInterval(ends, closed, (below if closed[0] else unfound, above if closed[1] else unfound))


def profile_trace(best: Iterate, index: int, estimate: ParameterEstimate, covariance_root: Floats) -> Floats:
    """How all the coordinates move, to first order, as one constant is held a standard error away."""
    covariances = covariance_root @ covariance_root[index]
    return np.asarray(estimate.stderr * covariances / covariances[index] / best.problem.space.slopes(best.position))


def _is_nonlinear(best: Iterate, covariance_root: Floats) -> bool:
    """Whether the predicted readings leave their tangent at a point about two standard errors from the estimates.

    That can happen even with a small relative error, as for a constant that is a place or a time.
    """
    space = best.problem.space
    position = space.clipped(best.position + 2 * covariance_root.sum(1) / space.slopes(best.position))
    try:
        there = best.problem.model.predict(space.values(position), best.prediction)
    except Unsolvable:
        return True
    linear = best.linear_change(space.natural(position) - space.natural(best.position))
    return bool(np.linalg.norm(best.true_change(there) - linear) > _NONLINEAR)


def critical_rise(best: Iterate, freedom: float) -> float:
    """The rise of the cost at the ends of an interval: by chi-squared for a stated noise, and else by Fisher's F."""
    return best.likelihood.critical_rise(quantile(_LEVEL, freedom), best.dof)


def _share_by_one_solve(best: Iterate, index: int, trace: Floats, value: float, freedom: float) -> float:
    """How far out this value of the constant lies, as the root of the profile's rise over the critical one.

    The other unknowns are not fitted again: the decrease that a Gauss-Newton step predicts is taken off the cost.
    It is NaN if that cannot be trusted.
    """
    space = best.problem.space
    coordinate = space.position_of(np.full(space.constant_count, value))[index]
    position = space.clipped(best.position + (coordinate - best.position[index]) / trace[index] * trace)
    try:
        prediction = best.problem.model.predict(space.values(position), best.prediction)
        held = _holding(best.problem, index, position)
        there = Iterate(held, position, prediction, best.assumed_dof, update_priors=False)
    except Unsolvable:
        return np.nan
    rise = there.cost - there.greatest_decrease - best.cost
    critical = critical_rise(best, freedom)
    return (max(rise, 0) / critical) ** 0.5 if there.greatest_decrease < _TRUSTED_DECREASE * critical else np.nan


def _end(best: Iterate, index: int, trace: Floats, freedom: float, most_bold_steps: int) -> tuple[float, bool]:
    """The value at which the profile has risen enough, going along `trace`, and whether it was reached.

    Distances are in standard errors from the estimate. A share is the root of the rise over the critical one.
    """
    space = best.problem.space
    error = trace[index]
    bold_step = space.scales[index] / abs(error)
    inner = best  # the farthest fit known to lie within the interval
    inner_share = inner_distance = 0.0
    outer_distance = np.inf  # the nearest known to lie outside
    aim = quantile(_LEVEL, freedom)
    for _ in range(_PROBES + most_bold_steps - _MOST_BOLD_STEPS):
        aim = min(aim, inner_distance + bold_step, most_bold_steps * bold_step)
        position = space.clipped(inner.position + (aim - inner_distance) * trace)
        distance = (position[index] - best.position[index]) / error
        if distance <= inner_distance * (1 + _TINY):
            break
        probe = fit_holding(inner, index, position)
        share = (max(probe.cost - best.cost, 0) / critical_rise(best, freedom)) ** 0.5 if probe else np.inf
        crossing = inner_distance + (distance - inner_distance) * (1 - inner_share) / max(share - inner_share, _TINY)
        if _NEAR_THE_END[0] < share < _NEAR_THE_END[1] and crossing < _NEAR_THE_END[1] * distance:
            return _value(best, index, best.position[index] + crossing * error), True
        if probe and share < 1:
            trace = (probe.position - inner.position) / (distance - inner_distance)
            inner, inner_share, inner_distance = probe, share, distance
        else:
            outer_distance = distance
        if outer_distance < np.inf:
            margin = _INSIDE_A_BRACKET * (outer_distance - inner_distance)
            secant = crossing if probe else (inner_distance + outer_distance) / 2
            aim = float(np.clip(secant, inner_distance + margin, outer_distance - margin))
        else:
            aim = min(crossing, _EXTRAPOLATION * inner_distance)
    at_edge = not space.lower[index] < inner.position[index] < space.upper[index]
    return _value(best, index, inner.position[index]), at_edge or outer_distance < np.inf


def _value(best: Iterate, index: int, coordinate: float) -> float:
    """The value of a constant at that search coordinate."""
    return float(best.problem.space.natural(np.full_like(best.position, coordinate))[index])


def _holding(problem: InverseProblem, index: int, position: Floats) -> InverseProblem:
    """The problem with one constant held where `position` has it."""
    return replace(problem, space=problem.space.holding(index, position[index]))


def fit_holding(near: Iterate, index: int, position: Floats) -> Iterate | None:
    """The best fit with one constant held where `position` has it, or None if that cannot be solved."""
    problem = _holding(near.problem, index, position)
    try:
        prediction = problem.model.adapted(problem.model.predict(problem.space.values(position), near.prediction))
        return fisher_scoring(problem, position, prediction, _HELD_STEPS, dof=near.assumed_dof, enough=_HELD_SETTLED)
    except Unsolvable:
        return None
