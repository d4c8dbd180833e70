"""The coordinates in which a fit searches: one for each constant, then the coefficients of each function.

A constant's coordinate is its inverse hyperbolic sine about a knee. Far above the knee that is a logarithm, which suits
a rate known only to within decades. Below it is linear, so that the constant can still reach zero and change sign.

An unknown function is a cosine series, or expansion, over a span of each argument. A bold step is the largest change of
a coordinate that is reasonable at once, and is the unit of the trust region. A constant is `logarithmic` if its range
spans decades.
"""

from collections.abc import Collection, Mapping
from copy import copy
from dataclasses import replace

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.statement import Statement, Unknown
from pdsl.numerics.arrays import slices
from pdsl.numerics.cosines import Expansion, Span
from pdsl.numerics.point_sets import latin_hypercube
from pdsl.solvers.discretisation.parameter_derivatives import Values

_NO_KNEE = 1e100  # beyond any value, so that the coordinate is the value itself
_KNEE_UNDER_A_RANGE = 1e-4  # of the lower bound of a range that spans decades: all of it is logarithmic
_KNEE_UNDER_A_GUESS = 1e-2  # a guess may be a hundred times too large before steps stop being relative
_NEARLY_ZERO = 1e-6  # of its guess, for a constant that must stay above zero
_BOLD_LOGARITHM = 1.5  # a bold step changes a constant by a factor of 4.5,
_BOLD_SHARE = 0.25  # or by this share of its range

# Cosines along each argument, by the number of arguments. Choosing a prior costs the cube of their product.
_TERMS = {1: 96, 2: 16, 3: 7}
_TERMS_OF_A_FIELD = 24  # a material law is smoother than a history or a map
_MOST_TERMS_OF_ONE_ARGUMENT = 385
_MOST_TERMS = 1100
_REFINEMENT_IN_SEVERAL_ARGUMENTS = 1.36  # of the terms along each: about twice as many in all
_REFINED_STRETCH = 1.3  # cosines of a shorter interval spend more of their number inside the span


class ParameterSpace:
    """The map between a `position`, which is a vector of search coordinates, and the unknowns.

    `columns` has each unknown's slice of a position. `lower`, `upper` and `guess` are positions, and `scales` holds the
    bold steps.
    """

    def __init__(
        self, statement: Statement, expansions: Mapping[str, Expansion], unsigned: Collection[str] = ()
    ) -> None:
        """Takes the statement's unknowns with their guesses and ranges, and the series of each function as
        `expansions`. The `unsigned` constants, whose sign changes nothing, stay above zero.
        """
        self.unknowns = statement.unknowns
        self.expansions = expansions
        self.constants = [unknown for unknown in statement.unknowns.values() if not unknown.of]
        self.constant_count = len(self.constants)
        sizes = {unknown.name: 1 for unknown in self.constants} | {name: e.size for name, e in expansions.items()}
        self.size = sum(sizes.values())
        self.columns = dict(zip(sizes, slices(sizes.values())))
        searched = [_kept_positive(unknown) if unknown.name in unsigned else unknown for unknown in self.constants]
        self.logarithmic = [unknown.logarithmic for unknown in searched]
        self._knees = np.array([_knee(unknown) for unknown in searched])
        self._least = np.array([unknown.lower for unknown in searched])
        self._greatest = np.array([unknown.upper for unknown in self.constants])
        self.lower = self.position_of(self._least, -np.inf)
        self.upper = self.position_of(self._greatest, np.inf)
        self.guess = self.position_of(np.array([unknown.guess for unknown in searched]))
        self.scales = self._bold_steps()

    def _bold_steps(self) -> Floats:
        """A bold step in each coordinate. It is infinite where nothing gives a scale."""
        linear = _BOLD_SHARE * (self._greatest - self._least)
        parts = [np.where(self._knees < _NO_KNEE, _BOLD_LOGARITHM * self._knees, linear)]
        for name, expansion in self.expansions.items():
            parts.append(np.full(expansion.size, 1.0 if self.unknowns[name].bounded else np.inf))
        return np.concatenate(parts)

    def position_of(self, constants: Floats, coefficient: float = 0.0) -> Floats:
        """The position of these constants, with one value for all coefficients."""
        coefficients = np.full(self.size - self.constant_count, coefficient)
        return np.append(self._knees * np.arcsinh(constants / self._knees), coefficients)

    def natural(self, position: Floats) -> Floats:
        """The values of the constants, then the coefficients."""
        constants = self._knees * np.sinh(position[: self.constant_count] / self._knees)
        return np.append(np.clip(constants, self._least, self._greatest), position[self.constant_count :])

    def slopes(self, position: Floats) -> Floats:
        """The derivative of each natural value by its coordinate."""
        of_constants = np.cosh(position[: self.constant_count] / self._knees)
        return np.append(of_constants, np.ones(self.size - self.constant_count))

    def values(self, position: Floats) -> Values:
        """The unknowns by name, as a forward model takes them."""
        natural = self.natural(position)
        values: dict[str, object] = {unknown.name: float(value) for unknown, value in zip(self.constants, natural)}
        for name, expansion in self.expansions.items():
            values[name] = expansion.with_coefficients(natural[self.columns[name]])
        return values

    def clipped(self, position: Floats) -> Floats:
        """The nearest position within the ranges."""
        return np.clip(position, self.lower, self.upper)

    def holding(self, index: int, coordinate: float) -> "ParameterSpace":
        """The same space with one coordinate fixed, by a range of no width."""
        held = copy(self)
        held.lower = self.lower.copy()
        held.upper = self.upper.copy()
        held.lower[index] = held.upper[index] = coordinate
        return held

    def latin_hypercube(self, generator: np.random.Generator, count: int, decades: float = 1.0) -> list[Floats]:
        """Positions spread over the ranges. A constant without one goes up to `decades` from its guess."""
        columns = []
        for unknown, share in zip(self.constants, latin_hypercube(count, self.constant_count, generator).T):
            if unknown.logarithmic:
                columns.append(unknown.lower ** (1 - share) * unknown.upper**share)
            elif unknown.bounded:
                columns.append(unknown.lower * (1 - share) + unknown.upper * share)
            else:
                columns.append(unknown.guess * 10 ** (decades * (2 * share - 1)))
        return [self.position_of(row) for row in np.transpose(columns)]


def _kept_positive(unknown: Unknown) -> Unknown:
    """A constant whose sign changes nothing, as it is searched: in logarithms, since at zero it has no slope."""
    if unknown.lower > 0 or unknown.upper <= 0:
        return unknown
    guess = min(abs(unknown.guess) or 1.0, unknown.upper)
    return replace(unknown, guess=guess, lower=_NEARLY_ZERO * guess, logarithmic=True)


def _knee(unknown: Unknown) -> float:
    """The size above which the constant moves in logarithms."""
    if unknown.logarithmic:
        return _KNEE_UNDER_A_RANGE * unknown.lower
    if unknown.guess and not (unknown.bounded and unknown.lower):
        return _KNEE_UNDER_A_GUESS * abs(unknown.guess)
    return _NO_KNEE


def expansion_for(statement: Statement, name: str, reached: Mapping[str, tuple[float, float]]) -> Expansion:
    """The cosine series of an unknown function at its guess. `reached` has the interval that each field covers."""
    arguments = statement.unknowns[name].of
    terms = _TERMS[len(arguments)]
    spans = []
    for argument in arguments:
        if argument in statement.periodic:
            spans.append(Span(*statement.domain[argument], terms // 2 * 2 + 1, True))  # a level, and pairs of waves
        elif argument in statement.domain:
            spans.append(Span(*statement.domain[argument], terms))
        else:
            spans.append(Span(*reached[argument], min(terms, _TERMS_OF_A_FIELD)))
    return Expansion.zero(spans)


def with_more_terms(expansion: Expansion) -> Expansion | None:
    """The series at its guess with about twice the terms, or None if that would be too many."""
    several = len(expansion.spans) > 1
    factor = _REFINEMENT_IN_SEVERAL_ARGUMENTS if several else 2
    spans = [
        replace(span, count=round(factor * span.count / 2) * 2 + span.periodic, stretch=_REFINED_STRETCH)
        for span in expansion.spans
    ]
    larger = Expansion.zero(spans)
    return larger if larger.size <= (_MOST_TERMS if several else _MOST_TERMS_OF_ONE_ARGUMENT) else None
