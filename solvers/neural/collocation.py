"""Adaptive collocation: chooses points for a model, and learns from its residual where it needs more of them.

Points follow the residual as in Wu, Zhu, Tan, Kartha and Lu, A comprehensive study of non-adaptive and residual-based
adaptive sampling for physics-informed neural networks, Comput. Methods Appl. Mech. Eng. 403 (2023). Corners at which
it gathers are given singular terms.

A model is the networks of all fields, as a sum of terms. A unit is one Gaussian in a term, and a plain term has no
singular factor. A relation is an equation or a condition, and gives a row of the residual at each of its points. A
survey is a large set of fresh points, by which a fit is tested. A feature is a box around something narrow in the data
or the solution. A point's blame is its squared residual. A window is a stretch of time that is fitted by itself. A
network is `in_trial` if it is part of a trial function, which builds in the conditions.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from sympy import atan2
from torch import Tensor

from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.residuals.batch import CollocationBatch, LinearisedResidual
from pdsl.compiler.residuals.corners import Corner, corners, outline_points
from pdsl.compiler.residuals.lowering import NODES, Residuals, RowWeighting
from pdsl.compiler.residuals.sampling import SamplingBoxes, wrapped
from pdsl.compiler.residuals.singularities import crossed, singularity
from pdsl.fields.base import Field, Floats
from pdsl.fields.formula import Formula
from pdsl.fields.gaussians import Gaussians
from pdsl.fields.network import Network, Term
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import JetVariable, symbol
from pdsl.numerics.arrays import slices
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.peaks import PeakSearch
from pdsl.solvers.neural.placement import UnitPlacement, is_plain

TINY = 1e-300  # added to odds, so that they can be normalised even if all are zero

# How many points are drawn. With fewer to a weight, a fit's residual on fresh points is far above that on its own.
_POINTS_PER_WEIGHT = 2.5
_SPARE_POINTS = 40  # beside those, for the smallest networks
_EDGE_POINTS_PER_WEIGHT = 0.6  # for a condition on a line, of the weights whose units reach it
_SPARE_EDGE_POINTS = 24
_DENSE_REACH = 0.4  # the share of a dense network's weights that is taken to act on each face
_SURVEY = 500  # times the square of the number of coordinates, up to three: the points that a fit must pass
_SURVEY_SHARES = (12, 4)  # a condition gets a twelfth of a survey at most, and all of them together a quarter
_NODE_COUNTS = (12, 32)  # the bounds on the nodes in a panel of an integral
_OVERFITTED = 2  # times its residual on the points it was fitted to: a relation with more on fresh ones needs more
_OVERSAMPLING = 1.25  # each time
_MOST_OVERSAMPLING = 3.0

# Where they go.
_UNITS_PER_REPEAT = 200  # a singular corner's boxes are listed once more for so many units, to keep their share
_MOST_FEATURES = 16  # boxes of them in one draw
_MOST_SURVEYED = 100  # the same in a survey; the audit meets them all
_PER_PEAK = 500  # points in a cell of which a peak may fill a hundredth
_REACHES = (1, 1, 1.5, 2.5, 4, 7, 12, 20, 40)  # of the boxes around a feature, in which its effect spreads
_HOT = 0.05  # of the squared residual: a point with more gets boxes of its own
_HOT_BOXES = 3
_HOT_DECADES = (-2.3, -0.7)  # their reach is drawn between these powers of ten of the domain
_FOLLOWED = 128  # rows that get boxes, where the points follow a dense network
_FOLLOWING_REACH = (-0.7, 0.7)  # the natural logarithms between which a box's reach, in spacings of rows, is drawn
_GATHERED = 0.2  # of the squared residual, near a corner that is then taken to be singular

FirstUnits = Callable[[UnitPlacement], Network]  # makes the network that a new singular term starts with


class AdaptiveCollocation:
    """The points for one statement, which may be a window of a longer one.

    `corners` may get singular terms, which are milder for a network `in_trial`. `features` are boxes that the points
    must not miss, as (boxes, coordinates, ends), and `searches` find more of them as the solution takes shape.
    """

    def __init__(
        self,
        residuals: Residuals,
        random: np.random.Generator,
        corners: Sequence[Corner] = (),
        in_trial: bool = False,
        features: Floats | None = None,
        searches: Sequence[PeakSearch] = (),
    ) -> None:
        """Starts with no knowledge of the residual. `residuals` holds the statement, with a sampler of points for
        each relation, and evaluates the weighted rows. `survey` is the number of points in a survey.
        """
        self.residuals = residuals
        self.statement = statement = residuals.statement
        self.random = random
        self.survey = _SURVEY * min(3, len(statement.domain)) ** 2
        self.peaks = SamplingBoxes.none(statement)  # where the residual was last seen to be large
        self.active: int | None = None  # the weights to draw points for, if not those that a model has
        self._corners = corners
        self._in_trial = in_trial
        self._searches = searches
        features = np.empty((0, len(statement.domain), 2)) if features is None else features
        lower, upper = np.array([*statement.domain.values()]).T
        reach = _REACHES[-1] * np.ptp(features, axis=2) / 2  # a window has no use for those of the others
        self._given = features[((features[..., 1] + reach > lower) & (features[..., 0] - reach < upper)).all(1)]
        self._features = self._given
        self._seen_once: set[Corner] = set()  # at which the residual has gathered
        self._oversampling = {id(relation): 1.0 for relation in statement.relations}

    @classmethod
    def of(
        cls, formulation: Formulation, residuals: Residuals, random: np.random.Generator, fresh: bool = True
    ) -> Self:
        """The points for the whole of a formulation or for a window of it, which starts from data if it is `fresh`."""
        whole = formulation.statement
        found = corners(residuals.statement, breaks(whole), formulation.joints, fresh) + outline_points(whole)
        return cls(residuals, random, found, bool(formulation.trials), formulation.features, formulation.peak_searches)

    def inherit(self, other: "AdaptiveCollocation") -> None:
        """Oversamples every relation nearly as much as another window did its most overfitted one."""
        factor = max(1.0, max(other._oversampling.values()) / _OVERSAMPLING)
        self._oversampling = dict.fromkeys(self._oversampling, factor)

    def placement(self, name: str, term: Term) -> UnitPlacement:
        """What places the units of one term of a field."""
        return UnitPlacement.of(self.statement, name, term, self.residuals.device)

    def probe(self, model: Model, added: int = 0, least: int = 0) -> tuple[CollocationBatch, LinearisedResidual]:
        """Fresh points that follow the model's units and singularities, and its residual there.

        They are enough to fit the model and `added` more weights, and at `least` that many in the domain.
        """
        units = [
            self.placement(name, term).boxes(term.network, self.random)
            for name, term in model.terms
            if isinstance(term.network, Gaussians)
        ]
        repeats = 1 + sum(map(len, units)) // _UNITS_PER_REPEAT
        singular = [found.boxes for found in model.singularities if found.forms] * repeats
        narrow = self._around_features(_MOST_SURVEYED if least else _MOST_FEATURES, self.active or len(model.weights))
        if len(self._features):
            least = max(least, self.survey // 2)
        smooth = wrapped(self.statement, SamplingBoxes.joined([*units, self.peaks]))
        boxes = SamplingBoxes.joined([smooth, *singular, *narrow])
        weights = (self.active or len(model.weights)) + added
        poles = sum(len(own) for found in model.singularities if found.corner.is_hole for own in found.forms.values())
        counts = self._counts(weights, poles, least, boxes if units else None)
        # About two nodes for each unit that an integral passes, or one where integrals may be nested.
        nodes = int(np.clip(2 * weights**0.5, *_NODE_COUNTS)) // (2 if len(self.statement.space) > 1 else 1)
        return self.residuals.probe(model.fields, counts, self.random, boxes, nodes, self._easing(model))

    def _around_features(self, most: int, weights: int) -> list[SamplingBoxes]:
        """Nested boxes around up to `most` features, repeated to get about as many points as that many units do."""
        features = self._features
        if not len(features):
            return []
        if len(features) > most:
            features = self.random.choice(features, most, replace=False)
        middles = features.mean(2)
        halves = np.ptp(features, axis=2) / 2
        nested = [SamplingBoxes(middles - reach * halves, middles + reach * halves) for reach in _REACHES]
        return nested * (1 + weights // (len(_REACHES) * len(features)))

    def _counts(self, weights: int, poles: int, least: int, boxes: SamplingBoxes | None) -> list[int]:
        """The number of points for each relation. `boxes` show where the units lie, if the networks have such.

        The `poles` in holes solve the equation nearly by themselves, so only the conditions on regions can fix them.
        """
        statement = self.statement
        dimensions = len(statement.domain)
        filling = sum(sampler.dimensions == dimensions for sampler in self.residuals.samplers) or 1
        surveyed = least / max(_SURVEY_SHARES[0], _SURVEY_SHARES[1] * len(statement.conditions))
        counts = []
        for relation, sampler in zip(statement.relations, self.residuals.samplers):
            if sampler.dimensions == dimensions:
                count = max(_POINTS_PER_WEIGHT * weights + _SPARE_POINTS, least) / filling
            else:
                reaching = len(sampler.touching(boxes)) / len(boxes) if boxes else _DENSE_REACH
                share = _EDGE_POINTS_PER_WEIGHT * reaching / max(1, sampler.dimensions) / len(statement.fields) ** 0.5
                for_poles = _POINTS_PER_WEIGHT * poles if relation.surface else 0
                count = max(_SPARE_EDGE_POINTS + share * weights + for_poles, surveyed)
            counts.append(int(count * self._oversampling[id(relation)]))
        return counts

    def measure(self, model: Model) -> float:
        """The size of the residual on a survey of fresh points."""
        return self.probe(model, least=self.survey)[1].norm

    def at_peaks(self, model: Model, tick: Callable[[], None]) -> tuple[CollocationBatch, LinearisedResidual] | None:
        """A survey that crowds the small places where a term peaks with the solution, or None if there are none.

        Later draws go on visiting them.
        """
        searched = [search.boxes(self.statement, model.fields, tick) for search in self._searches]
        found = np.concatenate([self._given[:0], *searched])
        self._features = np.concatenate([found, self._given])
        if not len(found):
            return None
        counts = [max(self.survey, _PER_PEAK * min(len(found), _MOST_FEATURES))] * len(self.statement.relations)
        boxes = SamplingBoxes(found[..., 0], found[..., 1])
        return self.residuals.probe(model.fields, counts, self.random, boxes, NODES, self._easing(model))

    def adapt(self, batch: CollocationBatch, linear: LinearisedResidual, trained: float, peaks: int = 0) -> None:
        """Gives later draws more points for the relations that were overfitted, and where the residual peaks.

        `trained` is the residual on the points of the last step. Beside the few sharpest peaks, that many further
        `peaks` are drawn with the odds of the squared residual.
        """
        blame = linear.squares + TINY
        for part, rows in zip(batch.parts, slices(map(len, batch.parts))):
            if blame[rows].sum() ** 0.5 > _OVERFITTED * trained:
                key = id(part.relation)
                self._oversampling[key] = min(_MOST_OVERSAMPLING, _OVERSAMPLING * self._oversampling[key])
        blame /= blame.sum()
        sharpest = np.flatnonzero(blame > _HOT).repeat(_HOT_BOXES)
        hot = np.concatenate([sharpest, self.random.choice(len(blame), peaks, p=blame)])
        lengths = np.array([self.statement.length(name) for name in self.statement.domain])
        reach = lengths * 10 ** self.random.uniform(*_HOT_DECADES, (len(hot), 1))
        places = batch.places[hot]
        self.peaks = SamplingBoxes(places - reach, places + reach)

    def follow(self, batch: CollocationBatch, shares: Floats) -> None:
        """Makes later draws about as dense as these `shares` of the batch's rows, by boxes around some of them.

        Each box reaches a few times as far as its row's neighbours, so it takes a few rounds to close in on a front.
        """
        statement = self.statement
        chosen = self.random.choice(len(shares), _FOLLOWED, p=shares)
        dimensions = {id(relation): s.dimensions for relation, s in zip(statement.relations, self.residuals.samplers)}
        powers = np.concatenate([np.full(len(part), 1 / max(1, dimensions[id(part.relation)])) for part in batch.parts])
        places = batch.places[chosen]
        volumes = batch.shares[chosen]
        # A row with a larger share stands for as many points as its box gets.
        spacing = (volumes * np.maximum(1, 1 / (_FOLLOWED * shares[chosen]))) ** powers[chosen]
        lengths = np.array([statement.length(name) for name in statement.domain])
        reach = lengths * spacing[:, None] * np.exp(self.random.uniform(*_FOLLOWING_REACH, places.shape))
        self.peaks = SamplingBoxes.joined([self.peaks, SamplingBoxes(places - reach, places + reach)])

    def enriched(self, model: Model, batch: CollocationBatch, linear: LinearisedResidual, start: FirstUnits) -> Model:
        """The model with singular terms for each corner at which its residual has gathered.

        `linear` is the residual on the `batch` of points, and `start` makes each new term's first units. A corner
        with no known `opening` angle must be seen twice.
        """
        statement = self.statement
        points = batch.places
        blame = linear.squares
        # A trial function that holds a corner's angle carries that corner's roughness all along its two faces.
        smeared = self._in_trial and any(equation.residual.has(atan2) for equation in statement.equations)
        for corner in self._corners:
            nearby = blame * corner.near(statement, points, smeared)
            if nearby.sum() < _GATHERED * blame.sum() or any(corner == old.corner for old in model.singularities):
                continue
            if corner.opening is None and corner not in self._seen_once:  # once may be chance
                self._seen_once.add(corner)
                continue
            there = dict(zip(statement.coordinates, points[nearby.argmax()].tolist()))
            model = self._with_singularity(model, corner, there, start)
        return model

    def with_small_holes(self, model: Model, start: FirstUnits) -> Model:
        """The model with the poles in each small hole, whose reach is far beyond what its size would suggest.

        A hole is listed among the corners, with a `size` that is relative to the domain. Its poles are singular
        terms centred inside it, which give the far field of the hole.
        """
        statement = self.statement
        middle = {name: sum(ends) / 2 for name, ends in statement.domain.items()}
        for corner in self._corners:
            if corner.size and all(corner != old.corner for old in model.singularities):
                beside = {name: place + corner.size * statement.length(name) for name, place in corner.place}
                model = self._with_singularity(model, corner, middle | beside, start)
        return model

    def _with_singularity(self, model: Model, corner: Corner, there: dict[str, float], start: FirstUnits) -> Model:
        """The model with a term for each singular form at the corner, with coefficients taken at the point `there`."""
        statement = self.statement
        found = singularity(statement, corner, partial(_value, statement, model.fields, there), there, self._in_trial)
        inside = np.array([[*(there | corner.inside(statement)).values()]])
        terms = list(model.terms)
        for name, term in model.terms:
            if is_plain(term) and (placement := self.placement(name, term)).reaches(inside):
                products = [form for old in model.singularities for form in crossed(old, found, name)]
                for form in found.forms.get(name, []) + products:
                    factor = Formula(statement, form, statement.fields[name])
                    terms.append((name, replace(term, network=start(placement), factor=factor)))
        return replace(model.with_terms(terms), singularities=(*model.singularities, found))

    def _easing(self, model: Model) -> RowWeighting:
        """Weights for rows that fall to zero at the model's singular corners, where a residual does little harm."""
        easings = [found.easing for found in model.singularities if found.easing != 1]
        kernel = easings and Kernel(self.statement, easings, [*map(symbol, self.statement.coordinates)])

        def easing(relation: Relation, points: Tensor) -> Tensor | float:
            """The least of the corners' weights at each of a relation's points."""
            # A row that is a single point, or an initial state, holds the solution in place: it keeps its weight.
            if not kernel or len(points) == 1 or TIME in relation.fixed:
                return 1.0
            return torch.stack(kernel.on_torch(*points.T)).amin(0)

        return easing


def worst_relation(batch: CollocationBatch, linear: LinearisedResidual) -> str:
    """Cites the relation with the largest residual."""
    return batch.parts[linear.worst].relation.origin.cite()


def _value(statement: Statement, fields: Mapping[str, Field], there: Mapping[str, float], jet: JetVariable) -> float:
    """One jet variable of the fields at a point."""
    return float(evaluate(statement, jet.symbol, fields, there))
