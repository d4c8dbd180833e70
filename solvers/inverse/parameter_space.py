"""The coordinates in which a fit moves: one for each constant, then the coefficients of each function."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.statement import Statement, Unknown
from pdsl.numerics.cosines import Expansion, Span
from pdsl.numerics.point_sets import latin_hypercube
from pdsl.solvers.inverse.forward_model import Values, columns_of

_LINEAR = 1e100
_TERMS = {1: 96, 2: 16, 3: 7}  # along each argument, by their number
_TERMS_OF_A_FIELD = 24
_MOST_TERMS = 1100
_LOGARITHMIC_STRIDE = 1.5


def expansion_for(statement: Statement, name: str, reached: Mapping[str, tuple[float, float]]) -> Expansion:
    """The function at its guess. `reached` has the interval that each field covers."""
    of, spans = statement.unknowns[name].of, []
    for argument in of:
        if argument in statement.domain:
            periodic = argument in statement.periodic
            count = _TERMS[len(of)] // 2 * 2 + 1 if periodic else _TERMS[len(of)]
            spans.append(Span(*statement.domain[argument], count, periodic))
        else:
            spans.append(Span(*reached[argument], min(_TERMS[len(of)], _TERMS_OF_A_FIELD)))
    return Expansion.zero(spans)


def finer(expansion: Expansion) -> Expansion | None:
    """The function at its guess with more terms, or None if that would be too many."""
    factor = 2 if len(expansion.spans) == 1 else 1.36
    spans = [replace(s, count=round(factor * s.count / 2) * 2 + s.periodic, stretch=1.3) for s in expansion.spans]
    larger = Expansion.zero(spans)
    return larger if larger.size <= (_MOST_TERMS if len(spans) > 1 else 4 * _TERMS[1] + 1) else None


def _knee(unknown: Unknown) -> float:
    """Far above this size a constant moves in logarithms, and below it linearly, so that it can still reach zero."""
    if unknown.logarithmic:
        return 1e-4 * unknown.lower
    if unknown.guess and not (unknown.bounded and unknown.lower):
        return 1e-2 * abs(unknown.guess)
    return _LINEAR


class ParameterSpace:
    def __init__(self, statement: Statement, expansions: Mapping[str, Expansion]) -> None:
        self.unknowns, self.expansions = statement.unknowns, expansions
        self.constants = [unknown for unknown in statement.unknowns.values() if not unknown.of]
        self.knees = np.array([_knee(unknown) for unknown in self.constants])
        self.count = len(self.constants)
        self.size = self.count + sum(expansion.size for expansion in expansions.values())
        self._bounds = np.array([(unknown.lower, unknown.upper) for unknown in self.constants]).reshape(-1, 2).T
        self.lower = self.place_of(self._bounds[0], -np.inf)
        self.upper = self.place_of(self._bounds[1], np.inf)
        self.guess = self.place_of(np.array([unknown.guess for unknown in self.constants]))
        self.columns = columns_of(self.values(self.guess))
        strides = np.where(self.knees < _LINEAR, _LOGARITHMIC_STRIDE * self.knees, np.ptp(self._bounds, axis=0) / 4)
        parts = [np.full(e.size, 1.0 if self.unknowns[name].bounded else np.inf) for name, e in expansions.items()]
        self.strides = np.concatenate([strides, *parts])  # a bold step in each; infinite where nothing gives a scale

    def place_of(self, constants: Floats, coefficients: float = 0.0) -> Floats:
        return np.append(self.knees * np.arcsinh(constants / self.knees), np.full(self.size - self.count, coefficients))

    def natural(self, place: Floats) -> Floats:
        constants = np.clip(self.knees * np.sinh(place[: self.count] / self.knees), *self._bounds)
        return np.append(constants, place[self.count :])

    def slopes(self, place: Floats) -> Floats:
        """The derivative of each natural value by its coordinate."""
        return np.append(np.cosh(place[: self.count] / self.knees), np.ones(self.size - self.count))

    def values(self, place: Floats) -> Values:
        natural, start = self.natural(place), self.count
        values: dict[str, object] = {unknown.name: float(value) for unknown, value in zip(self.constants, natural)}
        for name, expansion in self.expansions.items():
            values[name] = expansion.with_coefficients(natural[start : (start := start + expansion.size)])
        return values

    def scattered(self, generator: np.random.Generator, count: int, decades: float = 1.0) -> list[Floats]:
        """A Latin hypercube over the ranges. A constant without one goes up to `decades` from its guess."""
        shares = latin_hypercube(count, self.count, generator).T
        columns = []
        for unknown, share in zip(self.constants, shares):
            if unknown.logarithmic:
                columns.append(unknown.lower ** (1 - share) * unknown.upper**share)
            elif unknown.bounded:
                columns.append(unknown.lower * (1 - share) + unknown.upper * share)
            else:
                columns.append(unknown.guess * 10 ** (decades * (2 * share - 1)))
        return [self.place_of(row) for row in np.transpose(columns)]
