"""Whether the readings determine the unknowns, and in words what they leave open.

Local identifiability is the rank of the sensitivities: Rothenberg, Identification in parametric models, Econometrica 39
(1971). What is determined is orthogonal to their null space: in logarithms that is a product, and in values a sum.

A reading is a measured value, and a column is all those of one quantity. An `Iterate` is a position in the search
coordinates with its prediction. Its `reduced_jacobian` is the triangular factor of the sensitivities, weighted by the
noise. A bold step (`space.scales`) is the largest reasonable change of a coordinate. An unknown function is a cosine
series, or expansion. A covariance root is a matrix that, times its transpose, is the covariance.
"""

from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from scipy import linalg

from pdsl.fields.base import Floats
from pdsl.language.errors import IdentifiabilityError
from pdsl.numerics.gauss_newton import Flags, triangular
from pdsl.results.points import listing
from pdsl.solvers.inverse.forward_model import Unsolvable
from pdsl.solvers.inverse.scoring import Iterate

_REMEDY = "Give one of them a value under 'parameters', or measure something that tells them apart."
_TRACE = 1e-3  # a relative effect, or a share in a null vector, that counts as none
_SECOND_POINT = 0.2  # of a bold step away from the estimate
_GOLDEN = 0.618  # its multiples, modulo one, move every constant by a different amount

# A combination is named only if it is simple, as k/m or a*b^2 are.
_NULL_SPACE_PRECISION = 1e-6
_PIVOT_PRECISION = 1e-4
_FRACTION_PRECISION = 3e-3
_LARGEST_DENOMINATOR = 4
_LARGEST_POWER = 10

# A rough prior for a function, and a factor to loosen it by: a constant whose error follows is not set by the readings.
_ROUGH_LENGTH = 0.5
_ROUGH_SMOOTHNESS = 1.5
_LOOSER = 50.0

_WIDEST_RANGE = 1000.0  # times its size, for a constant that has no range
_FAINT_PRIOR = 10.0  # times a constant's range: it bounds an infinite error, and hardly changes one within the range
_NO_EFFECT = 1e-9  # standard errors of the readings, for a unit of a function's series
_LEAST_FREEDOM = 0.5  # readings' worth, left over to estimate a column's noise


class OpenConstants(NamedTuple):
    """Flags, by constant, for those that the readings do not pin down."""

    at_edge: Flags  # it ends on a bound of its range
    unseen: Flags  # it takes part in a change that changes no reading
    vague: Flags  # that, or its error is as wide as its range
    of_noise: Flags  # only the noise holds it

    @property
    def flagged(self) -> Flags:
        return self.at_edge | self.vague

    @property
    def leaves_nothing(self) -> bool:
        """Whether no constant is determined, other than those of the noise beside some of the model."""
        return bool(self.flagged.all() if self.of_noise.all() else (self.flagged | self.of_noise).all())


def open_constants(best: Iterate) -> OpenConstants:
    """Which constants end on a bound, and which the readings leave open."""
    space = best.problem.space
    count = space.constant_count
    at_edge = ((best.position <= space.lower) | (best.position >= space.upper))[:count]
    unseen = _in_null_directions(best, _null_directions(best))
    widths = _widths(best)
    errors = np.linalg.norm(_root_within(best, _FAINT_PRIOR * widths), axis=1)[:count]
    of_noise = np.isin([unknown.name for unknown in space.constants], best.likelihood.own_unknowns)
    return OpenConstants(at_edge, unseen, unseen | ~(2 * errors < widths), of_noise)


def covariance_root(best: Iterate, vague: Flags) -> Floats:
    """A matrix that, times its transpose, is the covariance of the constants and the coefficients.

    It is the inverse of Fisher's information. A `vague` constant is taken to vary by about the width of its range,
    which keeps that finite, and still passes its doubt on to the others.
    """
    return _root_within(best, np.where(vague, _widths(best), np.inf))


def steadied_root(best: Iterate, vague: Flags) -> Floats:
    """As `covariance_root`, but a `vague` constant varies by only a bold step, which keeps predictions linear."""
    space = best.problem.space
    bold_steps = (space.scales * space.slopes(best.position))[: space.constant_count]
    return _root_within(best, np.where(vague, np.minimum(_widths(best), bold_steps), np.inf))


def _root_within(best: Iterate, deviations: Floats) -> Floats:
    """The root of the covariance, if each constant were also known beforehand to within its deviation.

    `deviations` are standard deviations, and infinite for no such knowledge. `best.matrix` is a root of the information
    in the search coordinates, and `slopes` are the derivatives of the values by those.
    """
    space = best.problem.space
    slopes = space.slopes(best.position)
    priors = np.eye(space.constant_count, space.size) * slopes / deviations[:, None]
    inverse = linalg.solve_triangular(triangular(np.vstack([best.matrix, priors])), np.eye(space.size))
    return np.asarray(slopes[:, None] * inverse)


def _widths(best: Iterate) -> Floats:
    """The width of each constant's range. A range of decades is measured in logarithms, times the estimate."""
    space = best.problem.space
    widths = []
    for unknown, value in zip(space.constants, space.natural(best.position)):
        if unknown.logarithmic:
            widths.append(value * np.log(unknown.upper / unknown.lower))
        else:
            size = max(abs(value), abs(unknown.guess) or np.inf)
            widths.append(min(unknown.upper - unknown.lower, _WIDEST_RANGE * size))
    return np.array(widths)


def _in_null_directions(best: Iterate, directions: Floats) -> Flags:
    """Which constants have a share in any of these directions."""
    shares = np.abs(directions * _effects(best))
    return np.asarray((shares > _TRACE * shares.max(axis=1, keepdims=True, initial=0)).any(axis=0))


def check_determined(best: Iterate) -> None:
    """Raises IdentifiabilityError if some change of the constants changes no reading, and none of them is determined.

    Beside an unknown function, any such change is refused.
    """
    directions = _null_directions(best)
    if not len(directions):
        _check_apart_from_functions(best)
    elif best.problem.space.expansions or _has_no_scale(best, directions) or open_constants(best).leaves_nothing:
        raise IdentifiabilityError(what_is_unseen(best))


def _has_no_scale(best: Iterate, directions: Floats) -> bool:
    """Whether a constant in these directions has neither a range nor a guess but zero to say how far it may vary."""
    return bool(np.isinf(_widths(best)[_in_null_directions(best, directions)]).any())


def what_is_unseen(best: Iterate) -> str:
    """In words, the constants that can change without changing a reading, and what is determined of them."""
    directions = _null_directions(best)
    involved = _in_null_directions(best, directions)
    names = [unknown.name for unknown, flag in zip(best.problem.space.constants, involved) if flag]
    if len(names) <= len(directions):
        return (
            f"the data cannot determine {listing(names)}: no reading depends on {'it' if len(names) == 1 else 'them'}. "
            "Give a value under 'parameters', or measure something that does."
        )
    # At one point a sum cannot be told from a product, so a combination must also hold at a second.
    combinations = []
    with suppress(Unsolvable):
        second = _nearby(best)
        if len(_null_directions(second)) == len(directions):
            combinations = _combinations(names, involved, best, second)
    if combinations:
        found = f"only {listing(combinations)} {'is' if len(combinations) == 1 else 'are'} determined"
    else:
        found = "a change in one is undone by the rest"
    return f"the data cannot determine {listing(names)} separately: {found}. {_REMEDY}"


def check_narrowed(best: Iterate, left_open: OpenConstants) -> None:
    """Raises IdentifiabilityError if no reading feels an unknown function, or if no unknown at all is determined."""
    space = best.problem.space
    effects = {name: np.linalg.norm(best.reduced_jacobian[:, space.columns[name]]) for name in space.expansions}
    vague = [name for name, effect in effects.items() if effect < _NO_EFFECT]
    if not space.expansions and left_open.leaves_nothing:
        vague = [unknown.name for unknown, flag in zip(space.constants, left_open.vague) if flag]
    if vague:
        together = " They can make up for each other." if len(vague) > 1 else ""
        raise IdentifiabilityError(
            f"the data cannot determine {listing(vague)}: within the noise, they allow any value in the range."
            f"{together} Give a value under 'parameters', or measure something that depends on it more strongly."
        )


def check_noise_determined(best: Iterate, covariance_root: Floats) -> None:
    """Raises IdentifiabilityError if the unknowns use up all the readings of a column whose noise is estimated.

    The leverage, a sum over the hat matrix's diagonal, is how many of a column's readings they use up.
    """
    likelihood = best.likelihood
    few = likelihood.counts <= best.problem.space.size + 1
    for index in np.flatnonzero(likelihood.estimated & few):
        rows = likelihood.column == index
        leverage = np.square((best.prediction.jacobian[rows] * best.weights[rows, None]) @ covariance_root).sum()
        if likelihood.counts[index] - leverage < _LEAST_FREEDOM:
            raise IdentifiabilityError(
                f"{likelihood.names[index]} has too few readings to estimate its noise as well. State the 'noise'."
            )


def _check_apart_from_functions(best: Iterate) -> None:
    """Refuses a constant that a function can make up for. Its error follows the function's prior, not the readings."""
    space = best.problem.space
    count = space.constant_count
    if not (count and space.expansions):
        return

    def standard_errors(prior_weights: Floats) -> Floats:
        """The constants' standard errors, under a prior with these reciprocal standard deviations."""
        # With the constants' columns last, the corner of R is their information once the functions are eliminated.
        upper = triangular(np.vstack([best.reduced_jacobian, np.diag(prior_weights)])[:, ::-1])
        return np.linalg.norm(np.linalg.inv(upper[-count:, -count:]), axis=1)[::-1]

    rough = np.zeros(space.size)
    for name, expansion in space.expansions.items():
        size = float(np.linalg.norm(best.position[space.columns[name]])) or 1.0
        variances = expansion.variances([_ROUGH_LENGTH] * len(expansion.spans), _ROUGH_SMOOTHNESS)
        rough[space.columns[name]] = 1 / (size * np.sqrt(variances))
    following = standard_errors(rough / _LOOSER) > _LOOSER**0.5 * standard_errors(rough)
    if names := [unknown.name for unknown, flag in zip(space.constants, following) if flag]:
        raise IdentifiabilityError(
            f"the data cannot determine {listing([*names, *space.expansions])} separately: a change in "
            f"{listing(space.expansions)} undoes one in {listing(names)}. {_REMEDY}"
        )


def _nearby(best: Iterate) -> Iterate:
    """The iterate at a generic point near the best, toward the middle of the ranges."""
    problem, space = best.problem, best.problem.space
    count = space.constant_count
    sizes = np.where(np.isfinite(space.scales), space.scales, np.abs(best.position))
    inward = np.where(best.position > (space.lower + space.upper) / 2, -1, 1)
    position = best.position.copy()
    position[:count] += _SECOND_POINT * (inward * sizes)[:count] * ((_GOLDEN * np.arange(1, count + 1)) % 1)
    prediction = problem.model.predict(space.values(position))
    return Iterate(problem, position, prediction, best.assumed_dof, update_priors=False)


def _effects(iterate: Iterate) -> Floats:
    """The norm of each constant's column of the weighted Jacobian, by which to scale that column.

    It has a small lower limit, so that a column of rounding errors is not scaled up to look like an effect.
    """
    space = iterate.problem.space
    least = _TRACE / space.scales[: space.constant_count] + np.finfo(float).tiny
    return np.maximum(np.linalg.norm(iterate.reduced_jacobian[:, : space.constant_count], axis=0), least)


def _null_directions(iterate: Iterate) -> Floats:
    """The changes of the constants' coordinates that change no reading, in rows."""
    effects = _effects(iterate)
    count = len(effects)
    padding = np.zeros((count, count))  # for as many singular values as constants, however few the readings
    matrix = np.vstack([iterate.reduced_jacobian[:, :count] / effects, padding])
    _, singular_values, directions = np.linalg.svd(matrix, full_matrices=False)
    return directions[singular_values < iterate.problem.model.precision] / effects


def _combinations(names: Sequence[str], involved: np.ndarray, first: Iterate, second: Iterate) -> list[str]:
    """Products of powers, or else sums, that no null direction moves at either point. Empty if none is simple.

    They are returned as text. `involved` flags the constants that have these `names`.
    """
    space = first.problem.space
    count = space.constant_count
    powers, weights = [], []
    for iterate in (first, second):
        changes = (_null_directions(iterate) * space.slopes(iterate.position)[:count])[:, involved]
        values = space.natural(iterate.position)[:count][involved]
        powers.append(_simple_complement(changes / values) if values.all() else [])
        weights.append(_simple_complement(changes))
    for (here, there), written in ((powers, _product), (weights, _sum)):
        if here and here == there:
            return [written(names, row) for row in here]
    return []


def _simple_complement(changes: Floats) -> list[list[Fraction]]:
    """A basis of what is orthogonal to the changes, in echelon form. Empty unless all of it is small fractions."""
    rows = linalg.null_space(changes / np.abs(changes).max(axis=1, keepdims=True), _NULL_SPACE_PRECISION).T[:, ::-1]
    pivots: list[int] = []
    for column in range(rows.shape[1]):
        if len(pivots) == len(rows):
            break
        if np.linalg.matrix_rank(rows[:, [*pivots, column]], _PIVOT_PRECISION) > len(pivots):
            pivots.append(column)
    if not pivots or len(pivots) < len(rows):
        return []
    reduced = np.linalg.solve(rows[:, pivots], rows)[::-1, ::-1]
    simple = [[Fraction(float(entry)).limit_denominator(_LARGEST_DENOMINATOR) for entry in row] for row in reduced]
    exact = np.abs(reduced - np.array(simple, float)).max() < _FRACTION_PRECISION
    uses_all = np.array(simple, bool).any(axis=0).all()
    return simple if exact and uses_all and np.abs(reduced).max() < _LARGEST_POWER else []


def _product(names: Sequence[str], powers: Sequence[Fraction]) -> str:
    """The product of the names to these powers, as a user would write it: a*b^2/(c*d)."""
    above = [_power(name, power) for name, power in zip(names, powers) if power > 0]
    below = [_power(name, -power) for name, power in zip(names, powers) if power < 0]
    if not below:
        return "*".join(above)
    denominator = below[0] if len(below) == 1 else f"({'*'.join(below)})"
    return f"{'*'.join(above)}/{denominator}"


def _power(name: str, power: Fraction) -> str:
    if power == 1:
        return name
    return f"{name}^{power}" if power.denominator == 1 else f"{name}^({power})"


def _sum(names: Sequence[str], weights: Sequence[Fraction]) -> str:
    """The weighted sum of the names as a user would write it, with the positive terms first: a + 2*b - c."""
    text = ""
    for weight, name in sorted(zip(weights, names), key=lambda term: term[0] < 0):
        if weight:
            factor = "" if abs(weight) == 1 else f"{abs(weight)}*"
            text += f" {'-' if weight < 0 else '+'} {factor}{name}"
    return text.removeprefix(" + ").strip()
