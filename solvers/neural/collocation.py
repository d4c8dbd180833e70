"""Chooses points for a model, and learns from its residual on them: where it peaks, and which corners are singular."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import inf
from typing import Self

import numpy as np
import torch
from sympy import atan2
from torch import Tensor

from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.kernel import Kernel
from pdsl.compiler.residuals.corners import Corner, corners, outline_points
from pdsl.compiler.residuals.lowering import CollocationBatch, LinearisedResidual, Residuals, RowWeighting
from pdsl.compiler.residuals.sampling import SamplingBoxes, wrapped
from pdsl.compiler.residuals.singularities import crossed, singularity
from pdsl.fields.base import Field, Floats
from pdsl.fields.formula import Formula
from pdsl.fields.gaussians import Gaussians
from pdsl.fields.network import Term
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import JetVariable, symbol
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.peaks import PeakSearch
from pdsl.solvers.neural.placement import UnitPlacement, is_plain, level_of

_POINTS_PER_WEIGHT = 2.5
_SURVEY = 500  # times the square of the number of coordinates, up to three: the points that a fit must pass
_MOST_FEATURES = 16  # boxes of them in one draw
_MOST_SURVEYED = 100  # the same in a survey; the audit meets them all
_PER_PEAK = 500  # points in a cell of which a peak may fill a hundredth
_REACHES = (1, 1, 1.5, 2.5, 4, 7, 12, 20, 40)  # of the boxes around a feature, in which its effect spreads
_GATHERED = 0.2  # of the squared residual, near a corner that is then taken to be singular


class AdaptiveCollocation:
    def __init__(
        self,
        residuals: Residuals,
        random: np.random.Generator,
        corners: Sequence[Corner] = (),
        in_trial: bool = False,
        features: Floats | None = None,
        searches: Sequence[PeakSearch] = (),
    ) -> None:
        self.residuals, self.statement, self.random = residuals, residuals.statement, random
        self.survey = _SURVEY * min(3, len(self.statement.domain)) ** 2
        self._corners, self._in_trial, self._searches = corners, in_trial, searches
        features = np.empty((0, len(self.statement.domain), 2)) if features is None else features
        lower, upper = np.array([*self.statement.domain.values()]).T
        reach = _REACHES[-1] * np.ptp(features, axis=2) / 2  # a window has no use for those of the others
        self._given = features[((features[..., 1] + reach > lower) & (features[..., 0] - reach < upper)).all(1)]
        self._features = self._given
        self._suspects: set[Corner] = set()
        self._oversampling = {id(relation): 1.0 for relation in self.statement.relations}
        self.peaks = SamplingBoxes(*np.empty((2, 0, len(self.statement.domain))))

    @classmethod
    def of(
        cls, formulation: Formulation, residuals: Residuals, random: np.random.Generator, fresh: bool = True
    ) -> Self:
        """For the whole of a formulation or a window of it, which starts from data if it is `fresh`."""
        whole = formulation.statement
        found = corners(residuals.statement, breaks(whole), formulation.joints, fresh) + outline_points(whole)
        return cls(residuals, random, found, bool(formulation.trials), formulation.features, formulation.peak_searches)

    def layout(self, name: str, term: Term) -> UnitPlacement:
        return UnitPlacement(self.statement, name, term.cell, self.residuals.device, level_of(term))

    def draw(self, model: Model, added: int = 0) -> CollocationBatch:
        return self.probe(model, added)[0]

    def probe(self, model: Model, added: int = 0, least: int = 0) -> tuple[CollocationBatch, LinearisedResidual]:
        """Fresh points, enough to fit the model and `added` more weights, and its residual there.

        They follow its units and singularities.
        """
        own = [
            self.layout(name, term).boxes(term.network, self.random)
            for name, term in model.terms
            if isinstance(term.network, Gaussians)
        ]
        repeats = 1 + sum(len(part.lower) for part in own) // 200
        singular = [found.boxes for found in model.singularities if found.forms] * repeats
        features = self._features
        if len(features) > (most := _MOST_SURVEYED if least else _MOST_FEATURES):
            features = self.random.choice(features, most, replace=False)
        middles, halves = features.mean(2), np.ptp(features, axis=2) / 2
        narrow = [SamplingBoxes(middles - reach * halves, middles + reach * halves) for reach in _REACHES]
        if len(features):  # they get about as many points as the units do
            narrow *= 1 + len(model.weights) // (len(_REACHES) * len(features))
            least = max(least, self.survey // 2)
        boxes = SamplingBoxes.joined(
            [wrapped(self.statement, SamplingBoxes.joined([*own, self.peaks])), *singular, *narrow]
        )
        weights, dimensions, counts = len(model.weights) + added, len(self.statement.domain), []
        filling = sum(sampler.dimensions == dimensions for sampler in self.residuals.samplers) or 1
        for relation, sampler in zip(self.statement.relations, self.residuals.samplers):
            if sampler.dimensions == dimensions:
                count = max(_POINTS_PER_WEIGHT * weights + 40, least) / filling
            else:
                reaching = len(sampler.touching(boxes).lower) / len(boxes.lower) if own else 0.2
                share = 0.6 * reaching / max(1, sampler.dimensions) / len(self.statement.fields) ** 0.5
                count = max(24 + share * weights, least / max(12, 4 * len(self.statement.conditions)))
            counts.append(int(count * self._oversampling[id(relation)]))
        nodes = int(np.clip(2 * weights**0.5, 12, 32)) // (2 if len(self.statement.space) > 1 else 1)
        return self.residuals.probe(model.fields, counts, self.random, boxes, nodes, self._easing(model))

    def measure(self, model: Model) -> float:
        """The residual on a survey of fresh points."""
        return float(self.probe(model, least=self.survey)[1].residual.norm())

    def at_peaks(self, model: Model, tick: Callable[[], None]) -> tuple[CollocationBatch, LinearisedResidual] | None:
        """A survey that crowds the small places where a term peaks with the solution, if there are any.

        Later draws go on visiting them.
        """
        found = np.concatenate(
            [self._given[:0], *(s.boxes(self.statement, model.fields, tick) for s in self._searches)]
        )
        self._features = np.concatenate([found, self._given])
        if not len(found):
            return None
        counts = [max(self.survey, _PER_PEAK * min(len(found), _MOST_FEATURES))] * len(self.statement.relations)
        boxes = SamplingBoxes(found[..., 0], found[..., 1])
        return self.residuals.probe(model.fields, counts, self.random, boxes, 16, self._easing(model))

    def watch(self, batch: CollocationBatch, linear: LinearisedResidual, trained: float, peaks: int = 0) -> None:
        """Gives more points to the relations that were overfitted, and to where the residual peaks.

        Beside its few sharpest peaks, that many places are drawn by its size.
        """
        for part, rows in zip(batch.parts, linear.by_relation()):
            if float(rows.norm()) > 2 * trained:
                self._oversampling[id(part.relation)] = min(3.0, 1.25 * self._oversampling[id(part.relation)])
        blame = linear.residual.square().cpu().numpy() + 1e-300
        blame /= blame.sum()
        hot = np.concatenate([np.flatnonzero(blame > 0.05).repeat(3), self.random.choice(len(blame), peaks, p=blame)])
        lengths = np.array([self.statement.length(name) for name in self.statement.domain])
        reach = lengths * 10 ** self.random.uniform(-2.3, -0.7, (len(hot), 1))
        places = batch.points.cpu().numpy()[hot]
        self.peaks = SamplingBoxes(places - reach, places + reach)

    def enriched(
        self,
        model: Model,
        batch: CollocationBatch,
        linear: LinearisedResidual,
        start: Callable[[UnitPlacement], Gaussians],
    ) -> Model:
        """With singular terms for each corner at which the residual has gathered. `start` gives their networks."""
        points, blame = batch.points.cpu().numpy(), linear.residual.square().cpu().numpy()
        statement = self.statement
        # A trial function that holds a corner's angle carries that corner's roughness all along its two faces.
        smeared = self._in_trial and any(equation.residual.has(atan2) for equation in statement.equations)
        for corner in self._corners:
            nearby = blame * corner.near(statement, points, smeared)
            if nearby.sum() < _GATHERED * blame.sum() or any(corner == old.corner for old in model.singularities):
                continue
            if corner.opening is None and corner not in self._suspects:  # once may be chance
                self._suspects.add(corner)
                continue
            there = dict(zip(statement.coordinates, points[nearby.argmax()].tolist()))
            model = self._with_singularity(model, corner, there, start)
        return model

    def with_small_holes(self, model: Model) -> Model:
        """With the poles in each small hole, whose reach is far beyond what its size would suggest."""
        middle = {name: sum(ends) / 2 for name, ends in self.statement.domain.items()}
        for corner in self._corners:
            if corner.size and all(corner != old.corner for old in model.singularities):
                there = middle | {
                    name: place + corner.size * self.statement.length(name) for name, place in corner.place
                }
                model = self._with_singularity(model, corner, there, UnitPlacement.constant)
        return model

    def _with_singularity(
        self, model: Model, corner: Corner, there: dict[str, float], start: Callable[[UnitPlacement], Gaussians]
    ) -> Model:
        statement, terms = self.statement, list(model.terms)
        found = singularity(statement, corner, partial(_value, statement, model.fields, there), there, self._in_trial)
        inside = np.array([[*(there | corner.inside(statement)).values()]])
        for name, term in model.terms:
            if is_plain(term) and (layout := self.layout(name, term)).holds(inside):
                products = [form for old in model.singularities for form in crossed(old, found, name)]
                for form in found.forms.get(name, []) + products:
                    factor = Formula(statement, form, statement.fields[name])
                    terms.append((name, Term(start(layout), factor, term.cell)))
        return replace(model.with_terms(terms), singularities=(*model.singularities, found))

    def _easing(self, model: Model) -> RowWeighting:
        easings = [found.easing for found in model.singularities if found.easing != 1]
        kernel = easings and Kernel(self.statement, easings, [*map(symbol, self.statement.coordinates)])

        def easing(relation: Relation, points: Tensor) -> Tensor | float:
            # A row that is a single point, or an initial state, holds the solution in place: it keeps its weight.
            if not kernel or len(points) == 1 or TIME in relation.fixed:
                return 1.0
            return torch.stack(kernel.on_torch(*points.T)).amin(0)

        return easing


def worst_relation(batch: CollocationBatch, linear: LinearisedResidual) -> str:
    """Cites the relation with the largest residual."""
    norms = torch.stack([rows.norm() for rows in linear.by_relation()])
    return batch.parts[int(norms.nan_to_num(inf, inf).argmax())].relation.origin.cite()


def _value(statement: Statement, fields: Mapping[str, Field], there: Mapping[str, float], jet: JetVariable) -> float:
    return float(evaluate(statement, jet.symbol, fields, there))
