"""The fits that evenly spaced readings cannot tell from the best one, because they alias its frequency.

Samples a gap apart are the same for the frequencies f and m/gap ± f: Shannon, Communication in the presence of noise,
Proceedings of the IRE 37 (1949). Such minima are too narrow for random starts to find, so they are aimed at.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.experiments import Observed
from pdsl.results.solution import Solution
from pdsl.solvers.inverse.forward_model import Unsolvable
from pdsl.solvers.inverse.scoring import Iterate, fisher_scoring
from pdsl.solvers.inverse.starts import linear_constants, with_linear_constants_solved

_LEAST_PLACES = 6  # along a coordinate, to tell a frequency from
_UNEVENNESS = 0.02  # of the gap, which rounding in a file explains
_MOST_GAPS = 128  # of a record, over which its frequency is measured
_SAMPLES_A_GAP = 32
_PADDING = 16  # times the record's length, which places a peak of the spectrum to a small part of a cycle
_LEAST_CYCLES = 1.5  # over the record: fewer are a trend
_POWERS = np.array([1, 0.5, -0.5, -1])  # by which a frequency follows a rate, a stiffness, a mass and a period
_POWER_PRECISION = 0.15
_WELL_SAMPLED = 10.0  # an alias so many times faster is sought only if a range says that it is possible
_STEPS = 15  # of scoring, from a start that is close if there is an alias at all
_AS_GOOD = 2.0  # a difference of cost that the noise explains


class Aliases(NamedTuple):
    """What was found at the frequencies that the sampling confuses with the fitted one."""

    rivals: list[Iterate]  # minima that have as good a claim as the best
    notes: list[str]  # on faster ones, which neither a range nor the best fit suggests


def find_aliases(best: Iterate, solutions: list[Solution]) -> Aliases:
    """Fits again from the aliases of the longest record. `solutions` are those of the experiments, at the best fit."""
    problem = best.problem
    space = problem.space
    found = Aliases([], [])
    if space.expansions or problem.model.affine or solutions[0].statement.eigenvalue:
        return found
    observed, rows = max(problem.likelihood.blocks, key=lambda block: len(block[0].rows))
    owners = zip(problem.likelihood.experiments, solutions)
    solution = next(own for each, own in owners if any(observed.rows[0] in column.rows for column in each.observed))
    for index, value, is_slowest in _aliased_values(best, solution, observed, best.prediction.jacobian[rows]):
        unknown = space.constants[index]
        constants = space.natural(best.position)
        constants[index] = value
        with suppress(Unsolvable):
            start = with_linear_constants_solved(problem, space.position_of(constants), linear_constants(problem))
            end = fisher_scoring(problem, start, problem.model.predict(space.values(start)), _STEPS)
            if unknown.bounded or not is_slowest:
                found.rivals.append(end)
            elif end.cost < best.cost + _AS_GOOD:
                alias = end.prediction.values[unknown.name]
                found.notes.append(
                    f"the readings are evenly spaced, and {unknown.name} = {alias:.4g} fits them as well, by aliasing. "
                    "The slowest oscillation is reported: give a range, or add readings at uneven places."
                )
    return found


def _aliased_values(
    best: Iterate, solution: Solution, observed: Observed, jacobian: Floats
) -> Iterator[tuple[int, float, bool]]:
    """Each constant's index with a value at which it would give an alias, and whether the fit is the slowest of all."""
    space = best.problem.space
    values = space.natural(best.position)
    for coordinate, places in observed.points.items():
        gap = _even_gap(places)
        frequency = gap and _frequency(solution, observed, coordinate, gap)
        if not frequency:
            continue
        cycles = frequency * gap  # from one reading to the next
        is_slowest = cycles < 0.5
        ratio = (1 - cycles if is_slowest else abs(cycles - round(cycles))) / cycles
        powers = _relative_changes_of_frequency(solution, observed, coordinate, jacobian * values)
        for index, (unknown, power) in enumerate(zip(space.constants, powers)):
            nearest = _POWERS[np.abs(_POWERS - power).argmin()]
            value = float(values[index] * ratio ** (1 / nearest))
            is_possible = unknown.lower < value < unknown.upper and (unknown.bounded or ratio < _WELL_SAMPLED)
            # The frequency would be infinite within such a range, so the power holds only nearby, as for a start.
            spans_a_pole = nearest < 0 and unknown.lower < 0 < unknown.upper and ratio > _WELL_SAMPLED
            if abs(power - nearest) < _POWER_PRECISION and is_possible and not spans_a_pole:
                yield index, value, is_slowest


def _even_gap(places: Floats) -> float:
    """The gap of which all distances between these places are multiples, or zero if they are few or uneven."""
    gaps = np.diff(np.unique(places))
    if len(gaps) + 1 < _LEAST_PLACES:
        return 0.0
    multiples = gaps / gaps.min()
    is_even = np.abs(multiples - multiples.round()).max() < _UNEVENNESS
    return float(gaps.sum() / multiples.round().sum()) if is_even else 0.0


def _frequency(solution: Solution, observed: Observed, coordinate: str, gap: float) -> float:
    """The strongest frequency of what is observed, between the readings too. Zero if it does not oscillate."""
    places = observed.points[coordinate]
    gaps = min(round(np.ptp(places) / gap), _MOST_GAPS)
    spacing = gap / _SAMPLES_A_GAP
    along = places.min() + spacing * np.arange(gaps * _SAMPLES_A_GAP)
    at = {name: values[len(values) // 2] for name, values in observed.points.items()}
    curve = np.nan_to_num(solution[observed.name](**at | {coordinate: along})) + np.zeros(len(along))
    curve -= np.polynomial.Polynomial.fit(along, curve, 2)(along)
    spectrum = np.abs(np.fft.rfft(curve, _PADDING * len(along)))
    cycles = spectrum.argmax() / _PADDING
    return float(cycles / (gaps * gap)) if cycles >= _LEAST_CYCLES else 0.0


def _relative_changes_of_frequency(solution: Solution, observed: Observed, coordinate: str, changes: Floats) -> Floats:
    """For each column of changes of the readings, the relative change of frequency that it holds.

    A change of frequency adds the slope times the coordinate. Changes of phase, size, damping and level are fitted too.
    """
    places = observed.points[coordinate]
    lower, upper = solution.statement.domain[coordinate]
    step = _even_gap(places) / _SAMPLES_A_GAP**2
    before, after = np.maximum(places - step, lower), np.minimum(places + step, upper)
    earlier, later = (solution[observed.name](**{**observed.points, coordinate: at}) for at in (before, after))
    slope = (later - earlier) / (after - before)
    elapsed = places - places.min()
    shapes = np.column_stack([elapsed * slope, slope, elapsed * later, later, elapsed, np.ones(len(places))])
    shapes = np.nan_to_num(shapes)
    sizes = np.maximum(np.linalg.norm(shapes, axis=0), np.finfo(float).tiny)
    return np.asarray(np.linalg.lstsq(shapes / sizes, changes)[0][0] / sizes[0])
