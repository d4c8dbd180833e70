"""Where an estimate is loose, its interval is checked against the profile of the likelihood."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from pdsl.fields.base import Floats
from pdsl.results.fit import ParameterEstimate, quantile
from pdsl.solvers.inverse.forward_model import Unsolvable
from pdsl.solvers.inverse.scoring import InverseProblem, Iterate, fisher_scoring

_LEVEL = 0.95
_LOOSE = 0.07  # of the value or the range: a smaller standard error is taken as it is
_APART = 1.3  # the ratio to a half interval at which the profile's is worth telling
_BENT = 0.5  # standard errors
_PROBES = 9
_MOST_STRIDES = 4
_ITERATIONS = 12


@dataclass(frozen=True)
class ProfileInterval:
    """The ends of the values that fit about as well as the estimate, if the other unknowns follow."""

    ends: tuple[float, float]
    closed: tuple[bool, bool]  # an open end is only the farthest value that was tried
    widening: float  # of the standard error, so that its interval holds both ends
    sides: tuple[float, float]  # the shares of that error that reach each end

    def note(self, name: str) -> str:
        lower, upper = (f"{end:.3g}{'' if closed else ' or beyond'}" for end, closed in zip(self.ends, self.closed))
        return (
            f"the readings are far from linear in {name}, and at 95% they allow {lower} to {upper}. "
            "Its error is widened to cover that."
        )


def is_loose(estimate: ParameterEstimate) -> bool:
    return estimate.stderr >= _LOOSE * min(abs(estimate.value), estimate.upper - estimate.lower)


def lopsided(local: Iterate, estimates: Mapping[str, ParameterEstimate], root: Floats) -> dict[str, ProfileInterval]:
    """The profiles that reach well beyond their intervals. `root` is that of the covariance."""
    objective, found = local.objective, dict[str, ProfileInterval]()
    if objective.model.affine or objective.space.expansions:
        return found
    bent = all(map(is_loose, estimates.values())) or _is_bent(local, root)
    for index, (name, estimate) in enumerate(estimates.items()):
        if not (bent or is_loose(estimate)):
            continue
        along = root @ root[index] / estimate.stderr / objective.space.slopes(local.place)
        wider = replace(estimate, stderr=_APART * estimate.stderr).interval(_LEVEL)
        if all(_excludes(local, index, along, end, estimate.freedom) for end in wider):
            continue
        ends, closed = zip(*(_end(local, index, side * along, estimate.freedom) for side in (-1, 1)))
        value = estimate.value
        reaches = [value * abs(np.log(end / value)) if estimate.logarithmic else abs(end - value) for end in ends]
        reach = max(reaches)
        if (widening := float(reach / (quantile(_LEVEL, estimate.freedom) * estimate.stderr))) > _APART:
            below, above = (float(part / reach) if shut else 1.0 for part, shut in zip(reaches, closed))
            found[name] = ProfileInterval(ends, closed, widening, (below, above))
    return found


def _is_bent(local: Iterate, root: Floats) -> bool:
    """Whether the readings are far from linear within the errors. That of a place or a time can be small and yet so."""
    space = local.objective.space
    step = 2 * root.sum(1) / space.slopes(local.place)
    place = np.clip(local.place + step, space.lower, space.upper)
    try:
        there = local.objective.model.predict(space.values(place), local.prediction)
    except Unsolvable:
        return True
    linear = local.prediction.jacobian @ (space.natural(place) - space.natural(local.place)) * local.weights
    return bool(np.linalg.norm((there.fitted - local.prediction.fitted) * local.weights - linear) > _BENT)


def _enough(freedom: float) -> float:
    """The rise of the cost at the ends of an interval."""
    square = quantile(_LEVEL, freedom) ** 2
    return square / 2 if freedom == np.inf else float(freedom / 2 * np.log1p(square / freedom))


def _excludes(local: Iterate, index: int, along: Floats, value: float, freedom: float) -> bool:
    """Whether one solve shows that this value lies beyond the profile's end, as it mostly does."""
    space = local.objective.space
    coordinate = space.place_of(np.full(space.count, value))[index]
    place = np.clip(local.place + (coordinate - local.place[index]) / along[index] * along, space.lower, space.upper)
    try:
        prediction = local.objective.model.predict(space.values(place), local.prediction)
        there = Iterate(_holding(local.objective, index, place), place, prediction, local.assumed, smooth=False)
    except Unsolvable:
        return False
    return there.cost - there.promise - local.cost > _enough(freedom) and there.promise < 5 * _enough(freedom)


def _end(local: Iterate, index: int, along: Floats, freedom: float) -> tuple[float, bool]:
    """Goes out until the cost has risen enough. `along` is how all unknowns move as this one does by its error."""
    space, aim, enough = local.objective.space, quantile(_LEVEL, freedom), _enough(freedom)
    pace = along[index]
    stride = space.strides[index] / abs(pace)
    # In errors from the estimate: the farthest fit within the interval, and the nearest place outside it.
    inner, share, gone, beyond = local, 0.0, 0.0, np.inf
    for _ in range(_PROBES):
        place = inner.place + (min(aim, gone + stride, _MOST_STRIDES * stride) - gone) * along
        place = np.clip(place, space.lower, space.upper)
        if (distance := (place[index] - local.place[index]) / pace) <= gone * (1 + 1e-9):
            break
        fit = _held(inner, index, place)
        reached = (max(fit.cost - local.cost, 0) / enough) ** 0.5 if fit else np.inf
        crossing = gone + (distance - gone) * (1 - share) / max(reached - share, 1e-9)
        if 0.85 < reached < 1.2 and crossing < 1.2 * distance:
            return _value(local, index, local.place[index] + crossing * pace), True
        if fit and reached < 1:
            along = (fit.place - inner.place) / (distance - gone)
            inner, share, gone = fit, reached, distance
        else:
            beyond = distance
        aim = (gone + beyond) / 2 if beyond < np.inf else min(crossing, 3 * gone)
    at_edge = not space.lower[index] < inner.place[index] < space.upper[index]
    return _value(local, index, inner.place[index]), at_edge or beyond < np.inf


def _value(local: Iterate, index: int, coordinate: float) -> float:
    return float(local.objective.space.natural(np.full_like(local.place, coordinate))[index])


def _holding(objective: InverseProblem, index: int, place: Floats) -> InverseProblem:
    """The objective with one unknown held where `place` has it."""
    space = copy(objective.space)
    space.lower, space.upper = (np.where(np.arange(space.size) == index, place, b) for b in (space.lower, space.upper))
    return replace(objective, space=space)


def _held(near: Iterate, index: int, place: Floats) -> Iterate | None:
    objective, model = _holding(near.objective, index, place), near.objective.model
    try:
        prediction = model.adapted(model.predict(objective.space.values(place), near.prediction))
        return fisher_scoring(
            objective, place, prediction, _ITERATIONS, lambda local: local.promise < 0.05, near.assumed
        )
    except Unsolvable:
        return None
