"""The fit of one window's networks in rounds, whatever their kind: test on fresh points, decide, and train.

Every round draws fresh points, so the residual that it starts from is a test of the round before. `enrichment` says
what a round does to Gaussian units, and `dense` to a perceptron or the user's own module.

A `Model` is the networks of all fields. Residuals are weighted so that their norm is about a relative error. A window
is a stretch of the coordinate `along` which a problem is marched. A setback is a Newton step that had to be shortened.
A survey is a large set of fresh points, and a peak is a small place where a term of the equations is large.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import inf, isfinite
from typing import NamedTuple, Self

import numpy as np

from pdsl.compiler.residuals.batch import CollocationBatch, LinearisedResidual
from pdsl.numerics.arrays import slices
from pdsl.solvers.base import Task
from pdsl.solvers.neural.collocation import AdaptiveCollocation, worst_relation
from pdsl.solvers.neural.model import Model

ROUNDING = 3e-12  # a weighted residual below this is mostly rounding
NEAR_ROUNDING = 30 * ROUNDING  # from here down, it falls too erratically to be worth more rounds
COSTLY = 400  # weights, from which a round takes a noticeable time

_COSTLIER = 1.7  # times the weights that a fit began with: five times the cost of its first round
_LARGE = 0.25  # of the most units: a smaller fit may yet catch on to an oscillation, or get singular terms
_EARLY_ROUNDS = 4  # a residual that has not halved in as many again is flat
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
class WindowResult:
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


class Round(NamedTuple):
    """The model after a round of training, and its residual on the round's own points."""

    model: Model
    residual: float
    setbacks: int = 0


class WindowFit(ABC):
    """The fit of one statement, which may be a time window of a longer one, on the points of `collocation`."""

    _hopeful = 0.5  # of the aim: after a round that ends below this, the next test is a whole survey

    def __init__(self, collocation: AdaptiveCollocation, task: Task) -> None:
        """Starts with no rounds. `collocation` draws points and evaluates the residual, and `task` has the deadline."""
        self._points = collocation
        self._task = task
        self.missed_peaks = 0  # how often a fit that seemed done had passed one by
        self.best: WindowResult | None = None  # so far, for a caller whose fit is cut short
        self._rounds: list[tuple[int, float]] = []  # the number of weights in each, and the best residual so far

    @property
    def work(self) -> float:
        """What the last fit cost, as the sum of the cubes of its rounds' weights."""
        return float(sum(count**3 for count, _ in self._rounds))

    @property
    def _history(self) -> list[float]:
        """The best residual after each round."""
        return [residual for _, residual in self._rounds]

    def fit(
        self, model: Model, target: float, budget: UnitBudget, keep: Callable[[Model], None] | None = None
    ) -> WindowResult:
        """The best model that rounds of training reach on the way to the target. `keep` is handed that of each round.

        A round tests the model on fresh points, decides whether to stop, and trains it on them.
        """
        self.best = None
        self._rounds = []
        best = WindowResult(model, inf, Termination.DIVERGED, "")
        trained = inf  # the residual on the last round's points
        setbacks = 0
        costly = max(COSTLY, _COSTLIER * len(model.weights))
        while True:
            count = len(model.weights)
            self._task.tick(self._activity(count, best.residual))
            added = self._units_to_add(count, budget)
            aim = max(target, budget.enough) if count > costly else target
            batch, linear, missed = self._tested(model, added, aim, hopeful=trained < self._hopeful * aim)
            size = linear.norm
            if missed:  # all earlier residuals were too low
                best = replace(best, residual=inf)
                self._rounds = []
                self.best = None
                self.missed_peaks += 1
                # Among scattered points, a step finds it cheaper to move a high peak off them than to follow it.
                if self.missed_peaks > _MOST_MISSES or (size > _HIGH and len(self._points.statement.domain) > 1):
                    return WindowResult(model, size, Termination.STALLED, worst_relation(batch, linear))
            if not isfinite(size):
                return replace(best, outcome=Termination.DIVERGED, worst=best.worst or worst_relation(batch, linear))
            if keep:
                keep(model)
            if size < best.residual:
                worst = worst_relation(batch, linear)
                best = WindowResult(model, size, Termination.MET, worst, is_flat=_is_spread(batch, linear))
            self.best = best
            self._rounds.append((count, best.residual))
            if outcome := Termination.MET if size <= aim else self._reason_to_stop(model, target, budget, setbacks):
                history = self._history
                is_flat = len(history) > 2 * _EARLY_ROUNDS and history[-1] > history[_EARLY_ROUNDS] / 2
                return replace(best, outcome=outcome, setbacks=setbacks, is_flat=is_flat and best.is_flat)
            model, trained, shortened = self._round(model, batch, linear, trained, target, budget, added)
            setbacks += shortened

    @abstractmethod
    def forecast(self, budget: UnitBudget) -> float:
        """The residual that the last fit might have reached with all of the budget. A hopeful 0 if that is unknown."""

    @abstractmethod
    def difficulty(self, model: Model, budget: UnitBudget, along: str) -> tuple[float, float]:
        """The crowding and the detail of a fitted window, from which `WindowControl` chooses the next one's length."""

    @abstractmethod
    def _activity(self, count: int, residual: float) -> str:
        """What the user is shown of a round that starts with so many weights, and that best residual."""

    def _units_to_add(self, count: int, budget: UnitBudget) -> int:
        """How many weights the next round may add to that many, and needs points for."""
        return 0

    @abstractmethod
    def _reason_to_stop(self, model: Model, target: float, budget: UnitBudget, setbacks: int) -> Termination | None:
        """Why a fit that has not met its target should end, or None."""

    @abstractmethod
    def _round(
        self,
        model: Model,
        batch: CollocationBatch,
        linear: LinearisedResidual,
        trained: float,
        target: float,
        budget: UnitBudget,
        added: int,
    ) -> Round:
        """Trains a model whose residual is `linear` on this fresh batch, and was `trained` on the last one."""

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


def _is_spread(batch: CollocationBatch, linear: LinearisedResidual) -> bool:
    """Whether the residual lies all over the worst relation's place, and is not that of a small feature."""
    rows = slices(map(len, batch.parts))[linear.worst]
    blame = linear.squares[rows]
    shares = batch.shares[rows]
    order = np.argsort(-blame / shares)
    worse_half = blame[order].cumsum() - blame[order] < blame.sum() / 2
    return bool(shares[order][worse_half].sum() > _SPREAD)
