"""Greedy enrichment: fits a layer of Gaussian units round by round, and grows it where the residual asks for more.

It is an orthogonal greedy algorithm with a random dictionary; see Siegel, Hong, Jin, Hao and Xu, Greedy training
algorithms for neural networks and applications to PDEs, J. Comput. Phys. 484 (2023). Every round draws fresh points,
so the residual that it starts from is a test of the round before. This module decides when to stop, and
`unit_selection` takes the steps.

A unit is one Gaussian with its output weight, and its sharpness is one over its width. A `Model` is the networks of all
fields. Residuals are weighted so that their norm is about a relative error. A window is a stretch of the coordinate
`along` which a problem is marched. A setback is a Newton step that had to be shortened. A survey is a large set of
fresh points, and a peak is a small place where a term of the equations is large.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import inf, isfinite, log
from typing import Self

import numpy as np

from pdsl.compiler.residuals.batch import CollocationBatch, LinearisedResidual
from pdsl.solvers.base import Task
from pdsl.solvers.neural.collocation import AdaptiveCollocation, worst_relation
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.placement import UnitPlacement, units_of
from pdsl.solvers.neural.unit_selection import ROUGH, SelectionStep, UnitSelection

ROUNDING = 3e-12  # a weighted residual below this is mostly rounding
NEAR_ROUNDING = 30 * ROUNDING  # from here down, it falls too erratically to be worth more rounds

# Growth. A round costs the cube of the units, so a geometric growth costs little more than its last round.
_GROWTH = 0.5  # units that a round adds, for each one there is
_LEAST_ADDED = 16
_MOST_ADDED = 300  # more would be chosen from too stale a picture of the residual
_COSTLY = 400  # units, from which a round takes a noticeable time
_COSTLIER = 1.7  # times the units that a fit began with: five times the cost of its first round
_SMOOTH_GAIN = 5  # by which a round lowers the residual of a smooth solution; a lower one suggests a singularity
_BLUR = 0.3  # of the residual: the error over which the slopes of a kinked term are averaged

# Giving up.
_FAR = 0.1  # a residual at which a much shortened Newton step shows that the window is too long
_SETBACKS_IN_A_WINDOW = 3  # after which a shorter one is quicker
_MOST_SETBACKS = 12  # where there are no windows
_PATIENCE = 8  # rounds in which the residual must halve
_PATIENCE_AT_THE_LIMIT = 3  # the same, once no more units can be had
_NEARLY_ALL = 0.85  # of the most units, which pruning keeps a fit from reaching
_LARGE = 0.25  # of the most units: a smaller fit may yet catch on to an oscillation, or get singular terms
_MOST_ROUNDS = 80
_DETAILED = 2  # widths of its narrower units in a window that is worth halving
_NARROWER = 0.7  # the quantile of sharpness that stands for those units
_MISSED = 2.0  # times the aim: a fit whose residual jumps to this when peaks get points had missed one
_HIGH = 0.03  # the same, as a residual, for a peak that no step follows
_MOST_MISSES = 6  # more show that the fit only moves the peak away from its points
_SPREAD = 0.02  # of a relation's place: half of the residual lies in less where a small feature causes it


class Termination(Enum):
    """Why a fit ended."""

    MET = auto()
    CROWDED = auto()  # a shorter window would be quicker
    DIVERGED = auto()  # Newton's method is too far from a solution
    STALLED = auto()


@dataclass(frozen=True)
class EnrichmentResult:
    """`residual` was measured on points that the model had not seen. `worst` cites the relation with most of it."""

    model: Model
    residual: float
    outcome: Termination
    worst: str
    setbacks: int = 0  # how often Newton's step had to be shortened
    is_flat: bool = False  # the residual lies all over, and has not halved since the first rounds


@dataclass(frozen=True)
class UnitBudget:
    """Counts of units. Beyond `comfortable` a fit gives up if many of them resolve the coordinate `along`.

    A fit that has become costly stops at a residual of `enough`, to be judged before it goes on. An `impatient`
    one gives up if by then it is not even roughly right.
    """

    most: int
    comfortable: int = 0
    along: str | None = None
    enough: float = 0.0
    impatient: bool = False

    @classmethod
    def usual(cls, dimensions: int, networks: int) -> Self:
        """The budget for that many networks in that many coordinates.

        The most that two coordinates get is what fits in a gigabyte. The comfortable counts are about where two windows
        of half the length cost as much as one, and grow more slowly than the networks, which share one factorisation.
        """
        if dimensions == 1:
            return cls(min(1800, 300 + 100 * networks), 50 * networks)
        if dimensions == 2:
            return cls(1800, min(1200, int(450 * networks**0.7)))
        return cls(3000, min(2200, int(1500 * networks**0.7)))

    def is_large(self, model: Model) -> bool:
        """Whether a model has had enough of the units for its progress to tell what the rest would do."""
        return len(model.weights) > _LARGE * self.most


class GreedyEnrichment:
    """The fit of one statement, which may be a time window of a longer one, on the points of `collocation`."""

    def __init__(self, collocation: AdaptiveCollocation, task: Task) -> None:
        """Starts with no rounds. `collocation` draws points and evaluates the residual, and `task` has the deadline."""
        self._points = collocation
        self._task = task
        self.missed_peaks = 0  # how often a fit that seemed done had passed one by
        self.best: EnrichmentResult | None = None  # so far, for a caller whose fit is cut short
        self._rounds: list[tuple[int, float]] = []  # the number of units in each, and the best residual so far

    @property
    def work(self) -> float:
        """What the last fit cost, as the sum of the cubes of its rounds' units."""
        return float(sum(count**3 for count, _ in self._rounds))

    def solved(self, model: Model, target: float) -> Model:
        """The model after one step with the units as they are."""
        return UnitSelection(self._points, target, self._task.check_deadline).solved(model)

    def forecast(self, units: int) -> float:
        """The residual that the last fit would have with that many units, at its rate since they last doubled.

        The rate is a power of the units. Before they have doubled there is none, and the forecast is a hopeful 0.
        """
        count, residual = self._rounds[-1]
        earlier = [(fewer, higher) for fewer, higher in self._rounds if 2 * fewer <= count]
        if not earlier:
            return 0.0
        fewer, higher = earlier[-1]
        return residual * (count / units) ** (log(higher / residual) / log(count / fewer))

    def fit(
        self, model: Model, target: float, budget: UnitBudget, keep: Callable[[Model], None] | None = None
    ) -> EnrichmentResult:
        """The best model that rounds of growth reach on the way to the target. `keep` is handed that of each round.

        A round tests the model on fresh points, decides whether to stop, and takes a step.
        """
        self.best = None
        self._rounds = []
        points = self._points
        selection = UnitSelection(points, target, self._task.check_deadline)
        best = EnrichmentResult(model, inf, Termination.DIVERGED, "")
        step = SelectionStep(model, inf, 0, False)
        setbacks = 0
        costly = max(_COSTLY, _COSTLIER * len(model.weights))
        while True:
            count = len(model.weights)
            self._task.tick(f"{count} units, residual {best.residual:.1e}")
            added = self._units_to_add(count, budget)
            aim = max(target, budget.enough) if count > costly else target
            batch, linear, missed = self._tested(model, added, aim, hopeful=step.residual < aim / 2)
            size = linear.norm
            if missed:  # all earlier residuals were too low
                best = replace(best, residual=inf)
                self._rounds = []
                self.best = None
                self.missed_peaks += 1
                # Among scattered points, a step finds it cheaper to move a high peak off them than to follow it.
                if self.missed_peaks > _MOST_MISSES or (size > _HIGH and len(points.statement.domain) > 1):
                    return EnrichmentResult(model, size, Termination.STALLED, worst_relation(batch, linear))
            if not isfinite(size):
                return replace(best, outcome=Termination.DIVERGED, worst=best.worst or worst_relation(batch, linear))
            if keep:
                keep(model)
            if size < best.residual:
                worst = worst_relation(batch, linear)
                best = EnrichmentResult(model, size, Termination.MET, worst, is_flat=_is_spread(batch, linear))
            self.best = best
            self._rounds.append((count, best.residual))
            history = [residual for _, residual in self._rounds]
            if outcome := Termination.MET if size <= aim else self._reason_to_stop(model, history, budget, setbacks):
                is_flat = len(history) > _PATIENCE and history[-1] > history[_PATIENCE // 2] / 2
                return replace(best, outcome=outcome, setbacks=setbacks, is_flat=is_flat and best.is_flat)
            points.adapt(batch, linear, step.residual)
            if len(history) > 2 and history[-1] > history[-2] / _SMOOTH_GAIN and step.grew:
                model = points.enriched(model, batch, linear, UnitPlacement.constant)
            if points.residuals.kinked:  # a slope on one side of a kink knows nothing of the other side
                linear = points.residuals.blurred(batch, model.fields, _BLUR * min(size, _FAR))
            step = selection.step(model, batch, linear, added)
            model = step.model
            setbacks += step.halvings if budget.along and size > _FAR else bool(step.halvings)

    def _units_to_add(self, count: int, budget: UnitBudget) -> int:
        """How many units the next step may add to that many."""
        if not self._rounds and budget.along and count > budget.comfortable:
            return 0  # many of them served the rest of a longer window
        return max(0, min(max(_LEAST_ADDED, int(_GROWTH * count)), _MOST_ADDED, budget.most - count))

    def _tested(
        self, model: Model, added: int, aim: float, hopeful: bool
    ) -> tuple[CollocationBatch, LinearisedResidual, bool]:
        """Fresh points, the model's residual there, and whether they show a peak that it has missed.

        A few points could miss a small feature, so a residual that would end the fit is taken again on a survey, and
        then at the peaks of the terms. If the last step was `hopeful` of ending it, the few are skipped.
        """
        survey = self._points.survey
        batch, linear = self._points.probe(model, added, survey if hopeful else 0)
        if linear.norm <= aim and len(batch.points) < survey and not hopeful:
            batch, linear = self._points.probe(model, added, survey)
        closer = self._points.at_peaks(model, self._task.check_deadline) if linear.norm <= aim else None
        if closer and closer[1].norm > _MISSED * aim:
            return *closer, True
        return batch, linear, False

    def _reason_to_stop(
        self, model: Model, history: list[float], budget: UnitBudget, setbacks: int
    ) -> Termination | None:
        """Why a fit that has not met its target should end, from the best residual after each round, or None.

        `ROUGH` is the residual at which a fit counts as roughly right.
        """
        count = len(model.weights)
        if budget.along and setbacks >= _SETBACKS_IN_A_WINDOW:
            return Termination.DIVERGED
        is_crowded = count > budget.comfortable and len(history) > 2  # it has had a step to prune, and one to grow
        if budget.along and is_crowded and self.detail(model, budget.along) > _DETAILED:
            return Termination.CROWDED
        if budget.impatient and count > _COSTLY and history[-1] > ROUGH:
            return Termination.STALLED
        exhausted = count >= _NEARLY_ALL * budget.most or history[-1] < NEAR_ROUNDING
        patience = _PATIENCE_AT_THE_LIMIT if exhausted else _PATIENCE
        stuck = len(history) > patience and history[-1] > history[-1 - patience] / 2
        if stuck and (exhausted or budget.is_large(model) or setbacks > _MOST_SETBACKS):
            return Termination.STALLED
        return Termination.STALLED if len(history) > _MOST_ROUNDS else None

    def detail(self, model: Model, name: str) -> float:
        """How many times the width of the model's narrower units fits into the window along a coordinate."""
        fields = self._points.statement.fields
        along = [
            self._points.placement(field, term).sharpness(units_of(term))[:, fields[field].index(name)]
            for field, term in model.terms
        ]
        return float(np.quantile(np.concatenate(along), _NARROWER))


def _is_spread(batch: CollocationBatch, linear: LinearisedResidual) -> bool:
    """Whether the residual lies all over the worst relation's place, and is not that of a small feature."""
    part, rows = max(zip(batch.parts, linear.by_relation()), key=lambda pair: float(pair[1].norm()))
    blame = rows.square()
    order = (blame / part.shares).argsort(descending=True)
    worse_half = blame[order].cumsum(0) - blame[order] < blame.sum() / 2
    return float(part.shares[order][worse_half].sum()) > _SPREAD
