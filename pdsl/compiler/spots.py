"""Searches any solution for a small spot where a term of it peaks, and where it ignores that peak."""

from collections.abc import Mapping

import numpy as np
import sympy
from numpy.typing import NDArray

from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.hidden import Gauge, HiddenPeaks, inputs_of
from pdsl.compiler.residuals.sampling import Boxes, Sampler
from pdsl.fields.base import Field, Floats
from pdsl.language.statement import Relation, Statement

_SURVEY = 1000
_RARE = 0.02  # of a relation's place: any check meets what is larger
_SEEDS = 6  # for each term
_DRAWS = 36  # for each seed, in each step
_REACHES = 0.25 * 0.6 ** np.arange(25)  # of the box around a seed, as a share of the domain
_SPIKE = 30.0  # times the usual residual
_WEIGHTY = 0.1  # of the residual everywhere else


def ignored_spot(statement: Statement, fields: Mapping[str, Field], tol: float) -> Relation | None:
    """A relation that the fields plainly fail where one of its terms is far outside its usual range."""
    for relation in statement.relations:
        if relation.free and (search := _Search(statement, relation, fields)).peaks and search.finds(tol):
            return relation
    return None


class _Search:
    """For each suspect term, boxes shrink around the points that are nearest to its peak."""

    def __init__(self, statement: Statement, relation: Relation, fields: Mapping[str, Field]) -> None:
        self.statement, self.relation, self.fields = statement, relation, fields
        self.peaks = HiddenPeaks(statement, [relation.residual], inputs_of(statement, [relation.residual]))

    def finds(self, tol: float) -> bool:
        sampler, random = Sampler(self.statement, self.relation), np.random.default_rng(0)
        survey = sampler.draw(_SURVEY, random, spacing="random")[0]
        if not len(survey) or not (hunts := [_Hunt(gauge, survey) for gauge in self._gauges(survey)]):
            return False
        lengths = np.ptp(list(self.statement.domain.values()), axis=1)
        draws = []
        for reach in _REACHES:
            seeds = np.concatenate([hunt.seeds for hunt in hunts])
            boxes = Boxes(seeds - reach * lengths, seeds + reach * lengths)
            points, weights = sampler.draw(_DRAWS * len(seeds), random, boxes, "random")
            if len(points):
                odd = [hunt.step(gauge, points, reach * lengths) for hunt, gauge in zip(hunts, self._gauges(points))]
                draws.append((points, weights, np.array(odd)))
        peaked = np.array([not hunt.is_pole for hunt in hunts])
        spots = [(points[odd[peaked].any(0)], weights[odd[peaked].any(0)]) for points, weights, odd in draws]
        if not (spots := [spot for spot in spots if len(spot[0])]):
            return False
        residual, size = self._residual_and_size(survey)
        usual = np.nanquantile(residual, 1 - _RARE)
        for points, weights in spots:
            here, size_here = self._residual_and_size(points)
            unmet = here > np.maximum(_SPIKE * usual, tol**0.5 * (size_here + np.nanmedian(size)))
            if weights[unmet] @ here[unmet] > _WEIGHTY * np.nanmean(np.minimum(residual, usual)):
                return True
        return False

    def _values(self, expression: sympy.Expr, points: Floats) -> Floats:
        return evaluate(self.statement, expression, self.fields, dict(zip(self.statement.domain, points.T)))

    def _gauges(self, points: Floats) -> list[Gauge]:
        return list(self.peaks.gauges(lambda item: self._values(item, points)))

    def _residual_and_size(self, points: Floats) -> tuple[Floats, Floats]:
        terms = np.array([self._values(term, points) for term in sympy.Add.make_args(self.relation.residual)])
        return np.abs(terms.sum(0)), np.abs(terms).sum(0)


class _Hunt:
    """One term's part in the search."""

    def __init__(self, gauge: Gauge, survey: Floats) -> None:
        self.low, self.high = np.nanquantile(gauge.term, [_RARE, 1 - _RARE])
        self.scales = [np.nanmedian(np.abs(distance)) or 1.0 for distance in gauge.distances]
        distance = self._distance(gauge)
        best = np.argsort(distance)[:_SEEDS]
        self.seeds, self.distances, self.is_pole = survey[best], distance[best], False

    def step(self, gauge: Gauge, points: Floats, reach: Floats) -> NDArray[np.bool_]:
        """Moves each seed to the best point in its box, and marks the points where the term is unusual."""
        near = np.max(np.abs(points - self.seeds[:, None]) - reach, 2) <= 0
        distance = self._distance(gauge)
        within = np.where(near, distance, np.inf)
        better = within.min(1) < self.distances
        self.seeds[better], self.distances[better] = points[within.argmin(1)[better]], within.min(1)[better]
        if gauge.may_be_a_pole:  # which stays steep however small the box is
            best = self.distances.argmin()
            self.is_pole = bool((distance[near[best]] > 2 * self.distances[best]).any())
        return np.maximum(gauge.term - self.high, self.low - gauge.term) > self.high - self.low

    def _distance(self, gauge: Gauge) -> Floats:
        if len(gauge.distances) == 1:
            return np.nan_to_num(gauge.distances[0], nan=np.inf)
        joint = np.sum([np.maximum(distance, 0) / scale for distance, scale in zip(gauge.distances, self.scales)], 0)
        return np.nan_to_num(joint, nan=np.inf)
