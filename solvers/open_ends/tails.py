"""What is lost by cutting an infinite interval off, judged by how far the solution has settled before the cut.

A field has settled if it follows its far field: a polynomial of degree 0, 1 or 2 in the distance. The degree is that of
the derivative which a condition gives at infinity. Its tail is what departs from that. The tail is compared over two
shells before the cut, and what lies beyond is summed as a geometric series, which is exact for a power of the distance
and cautious for an exponential. The companion is the second approximation that the solution was checked against.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from math import factorial

import numpy as np

from pdsl.fields.base import Field, Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable, jet_variables, symbol
from pdsl.results.data import SolutionData
from pdsl.results.readings.far_field import SHELL, remainder, start_of
from pdsl.results.sampling import breaks_along, masked_values, open_mesh

_DEGREES = (0, 1, 2)
_NOISE = 2.0  # times the difference from the companion, which is the solver's error and no tail
_ALONG = 240  # points along the coordinate, half of them in the fields' own cells
_ACROSS = {0: 1, 1: 40, 2: 14}  # points along each other coordinate, by their number,
_ACROSS_MANY = 8  # and where there are more
_NEGLIGIBLE = 0.1  # of tol: a tail that loses less needs no far field of a higher degree
_SLIGHT = 1e-3  # of the scale that the solver took: a field that varies less in the measured part keeps that scale


@dataclass(frozen=True)
class Tail:
    """One field toward one infinite end. Distances are from the `start` of the interval."""

    degree: int
    growth: float  # the size of the far field's highest term at the cut, if it has a degree above zero
    beyond: float  # the absolute error that the cut leaves
    ratio: float  # by which the tail falls from one shell to the next
    distances: Floats
    variation: Floats  # at each of those, the greatest departure from the far field there or farther out

    def reach(self, level: float) -> float:
        """The distance beyond which the field departs from its far field by no more than this."""
        return float(self.distances[np.argmax(self.variation <= level)])


@dataclass(frozen=True)
class OpenEnd:
    """One infinite end of a coordinate, which is cut off at `cut`. `start` is its finite bound, or else zero."""

    name: str
    start: float
    cut: float

    def at(self, shares: Floats | float) -> Floats:
        """The places at these shares of the way from the start to the cut."""
        return np.asarray(self.start + (self.cut - self.start) * np.asarray(shares))


def open_ends(statement: Statement) -> list[OpenEnd]:
    """The infinite ends of a statement whose domain is finite."""
    ends = []
    for name, is_cut in statement.infinite.items():
        bounds = statement.domain[name]
        ends += [OpenEnd(name, start_of(statement, name), bounds[side]) for side in (0, 1) if is_cut[side]]
    return ends


def tail_of(solution: SolutionData, field: str, end: OpenEnd) -> Tail:
    """The field's tail, for the degree of far field that leaves the least of those that its conditions allow."""
    tails = [_tail(solution, field, end, degree) for degree in _allowed_degrees(solution.statement, field, end)]
    scale = solution.report.scales[field]
    for tail in tails:
        if tail.beyond <= _NEGLIGIBLE * solution.report.tol * max(scale, tail.growth):
            return tail
    return min(tails, key=lambda tail: tail.beyond / max(scale, tail.growth))


def _allowed_degrees(statement: Statement, field: str, end: OpenEnd) -> tuple[int, ...]:
    """The lowest derivative that a condition at this end holds. Any will do without one, or if it grows itself."""
    there = [own.residual for own in statement.conditions if own.fixed.get(end.name) == end.cut]
    holding = [residual for residual in there if any(jet.field == field for jet in jet_variables(residual))]
    if not holding or any(residual.has(symbol(end.name)) for residual in holding):
        return _DEGREES
    return (min(jet.order(end.name) for own in holding for jet in jet_variables(own) if jet.field == field),)


def _tail(solution: SolutionData, field: str, end: OpenEnd, degree: int) -> Tail:
    statement = solution.statement
    length = end.cut - end.start
    own = (breaks_along(statement, solution.fields, end.name) - end.start) / length
    shares = np.unique(np.concatenate([_spread(own[own >= 0], _ALONG), [SHELL, SHELL**2, 1.0]]))
    others = [name for name in statement.fields[field] if name != end.name]
    axes = {end.name: end.at(shares)}
    axes |= {
        name: _spread(breaks_along(statement, solution.fields, name), _ACROSS.get(len(others), _ACROSS_MANY))
        for name in others
    }

    def term(fields: Mapping[str, Field], order: int) -> Floats:
        """Taylor's term of this order over the whole length, with a row for each share."""
        values = masked_values(statement, JetVariable(field, (end.name,) * order).symbol, fields, open_mesh(axes))
        return values.reshape(len(shares), -1) * length**order / factorial(order)

    def beyond(values: Floats) -> Floats:
        """For each share, the greatest magnitude there or farther out."""
        return np.maximum.accumulate(np.nan_to_num(np.abs(values)).max(axis=1)[::-1])[::-1]

    terms = [term(solution.fields, order) for order in range(degree + 1)]
    departures = beyond(terms[-1] - terms[-1][-1])
    noise = beyond(terms[-1] - term(solution.companion or solution.fields, degree))
    outer, inner = (int(np.searchsorted(shares, share)) for share in (SHELL, SHELL**2))
    ratio = departures[outer] / max(departures[inner] - departures[outer], departures[outer], np.finfo(float).tiny)
    lost = remainder(np.maximum(departures[outer] - _NOISE * noise[outer], 0.0), departures[inner] - departures[outer])
    far_field = sum(own[-1] * (shares[:, None] - 1) ** order for order, own in enumerate(terms))
    variation = beyond(terms[0] - far_field)
    growth = float(np.nan_to_num(np.abs(terms[-1][-1])).max()) if degree else 0.0
    return Tail(degree, growth, float(lost), float(ratio), abs(length) * shares, variation)


def _spread(breaks: Floats, count: int) -> Floats:
    """About so many places between the first break and the last: half evenly, and half by the count of cells."""
    breaks = np.union1d(breaks, [0.0]) if len(breaks) < 2 else breaks
    by_cells = np.interp(np.linspace(0, len(breaks) - 1, count // 2 + 1), np.arange(len(breaks)), breaks)
    return np.union1d(by_cells, np.linspace(breaks[0], breaks[-1], count // 2 + 1))


def errors_within(solution: SolutionData, part: Mapping[str, tuple[float, float]]) -> dict[str, tuple[float, float]]:
    """Each field's estimated error in the sense of tol over a part of the domain, and the scale that it is relative to.

    The two parts of a complex field share one scale.
    """
    statement = solution.statement
    report = solution.report
    found = {}
    for field, coordinates in statement.fields.items():
        if part.keys().isdisjoint(coordinates) or solution.companion is None:
            continue
        count = _ALONG if len(coordinates) == 1 else _ACROSS.get(len(coordinates) - 1, _ACROSS_MANY)
        edges = {name: breaks_along(statement, solution.fields, name) for name in coordinates}
        edges = {
            name: _spread(np.unique(np.clip(own, *part.get(name, own[[0, -1]]))), count) for name, own in edges.items()
        }
        middles = open_mesh({name: (own[1:] + own[:-1]) / 2 for name, own in edges.items()})
        ours, theirs = (
            masked_values(statement, JetVariable(field).symbol, own, middles)
            for own in (solution.fields, solution.companion)
        )
        weights = np.prod(np.meshgrid(*map(np.diff, edges.values()), indexing="ij"), axis=0) * np.isfinite(
            ours - theirs
        )
        if not weights.any():  # a bound that moves leaves the part at once
            continue
        ours, theirs = np.nan_to_num([ours, theirs])
        deviations = ours - np.average(ours, weights=weights)
        found[field] = np.sqrt([np.average(own**2, weights=weights) for own in (ours - theirs, deviations)])
    errors = {}
    for field, (gap, _) in found.items():
        deviation = np.linalg.norm(
            [found[own][1] for own in statement.complex_fields.get(statement.whole_field(field), [field])]
        )
        scale = float(deviation if deviation > _SLIGHT * report.scales[field] else report.scales[field])
        errors[field] = float(report.factor * gap / scale + report.margin), scale
    return errors
