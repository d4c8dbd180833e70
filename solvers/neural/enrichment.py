"""Fits a layer of Gaussian units by Gauss-Newton steps, growing it where the residual asks for more.

Every round draws fresh points, so the residual that it starts from is a test of the round before.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import inf, isfinite

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.residuals.lowering import CollocationBatch, LinearisedResidual
from pdsl.numerics.subsets import RidgeQR, TriangularProblem
from pdsl.solvers.base import Task
from pdsl.solvers.neural.collocation import AdaptiveCollocation, worst_relation
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.placement import UnitPlacement, is_plain, units_of

ROUGH = 1e-3  # a residual that is worth a first look
ROUNDING = 3e-12  # a weighted residual below this is mostly rounding

_GROWTH = 0.5  # units that a round adds, for each one there is
_MOST_ADDED = 300
_FEW = 20  # units in a term, which cost less to keep than to find again
_POOL = 3  # candidates for each unit that is added
_PRUNING = 0.3  # of the residual: what dropping units may add to it, in quadrature
_RIDGE = 1e-5  # of the target; it keeps the weights from growing until their cancellation drowns the residual
_NEGLIGIBLE = 1e-4  # as the residual of a unit as tall as its field
_BLUR = 0.3  # of the residual: the error over which the slopes of a kinked term are averaged
_FAR = 0.1  # a residual at which a much shortened Newton step shows that the window is too long
_PATIENCE = 8  # rounds in which the residual must halve
_MOST_ROUNDS = 80
_COSTLY = 400  # units
_MISSED = 2.0  # times the aim: a fit whose residual jumps to this when peaks get points had missed one
_HIGH = 0.03  # the same, as a residual, for a peak that no step follows
_MOST_MISSES = 6  # more show that the fit only moves the peak away from its points
_SPREAD = 0.02  # of a relation's place: half of the residual lies in less where a small feature causes it


class Termination(Enum):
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

    @staticmethod
    def usual(dimensions: int, networks: int) -> "UnitBudget":
        """A step costs the cube of the units. The most that two coordinates get is what fits in a gigabyte."""
        if dimensions == 1:
            return UnitBudget(min(1800, 300 + 100 * networks), 50 * networks)
        if dimensions == 2:
            return UnitBudget(1800, min(1200, int(450 * networks**0.7)))
        return UnitBudget(3000, min(2200, int(1500 * networks**0.7)))


@dataclass(frozen=True)
class _GaussNewtonStep:
    model: Model
    residual: float  # on the step's own points
    halvings: int  # of the Gauss-Newton step
    grew: bool  # whether too few units, and not Newton's method, held the residual up


class GreedyEnrichment:
    """The fit of one statement, which may be a window of a longer one."""

    def __init__(self, collocation: AdaptiveCollocation, task: Task) -> None:
        self._points, self._task, self._linear = collocation, task, collocation.residuals.linear
        self.missed_peaks: list[float] = []  # the residual in each, where a fit that seemed done had passed one by

    def fit(
        self, model: Model, target: float, limits: UnitBudget, keep: Callable[[Model], None] | None = None
    ) -> EnrichmentResult:
        """`keep` is handed the model of each round."""
        best, history = EnrichmentResult(model, inf, Termination.DIVERGED, ""), list[float]()
        step, setbacks, costly = _GaussNewtonStep(model, inf, 0, False), 0, max(_COSTLY, 1.7 * len(model.weights))
        while True:
            count = len(model.weights)
            self._task.tick(f"{count} units, residual {best.residual:.1e}")
            added = max(0, min(max(16, int(_GROWTH * count)), _MOST_ADDED, limits.most - count))
            if not history and limits.along and count > limits.comfortable:
                added = 0  # many of them served the rest of a longer window
            aim = max(target, limits.enough) if count > costly else target
            missed = len(self.missed_peaks)
            batch, linear, size = self._tested(model, added, aim, step.residual < aim / 2)
            if len(self.missed_peaks) > missed:  # all earlier residuals were too low
                best, history = replace(best, residual=inf), []
                # Among scattered points, a step finds it cheaper to move a high peak off them than to follow it.
                if missed == _MOST_MISSES or (size > _HIGH and len(self._points.statement.domain) > 1):
                    return EnrichmentResult(model, size, Termination.STALLED, worst_relation(batch, linear))
            if not isfinite(size):
                return replace(best, outcome=Termination.DIVERGED, worst=best.worst or worst_relation(batch, linear))
            if keep:
                keep(model)
            if size < best.residual:
                best = EnrichmentResult(
                    model, size, Termination.MET, worst_relation(batch, linear), is_flat=_is_spread(batch, linear)
                )
            history.append(best.residual)
            if outcome := Termination.MET if size <= aim else self._reason_to_stop(model, history, limits, setbacks):
                is_flat = len(history) > _PATIENCE and history[-1] > history[_PATIENCE // 2] / 2
                return replace(best, outcome=outcome, setbacks=setbacks, is_flat=is_flat and best.is_flat)
            self._points.watch(batch, linear, step.residual)
            if len(history) > 2 and history[-1] > history[-2] / 5 and step.grew:
                model = self._points.enriched(model, batch, linear, UnitPlacement.constant)
            if self._points.residuals.kinked:  # a slope on one side of a kink knows nothing of the other side
                linear = self._points.residuals.blurred(batch, model.fields, _BLUR * min(size, _FAR))
            step = self._step(model, batch, linear, target, added)
            model = step.model
            setbacks += step.halvings if limits.along and size > _FAR else bool(step.halvings)

    def solved(self, model: Model, target: float) -> Model:
        """After one step with the units as they are."""
        factored, _ = self._factored(model, *self._points.probe(model), target)
        return model.with_weights(factored.reduced.solution())

    def _tested(
        self, model: Model, added: int, aim: float, hopeful: bool
    ) -> tuple[CollocationBatch, LinearisedResidual, float]:
        """A few points could miss a small feature, so a residual that would end the fit is taken again on more.

        If the last step was `hopeful` of ending it, the few are skipped.
        """
        survey = self._points.survey
        batch, linear = self._points.probe(model, added, survey * hopeful)
        if float(linear.residual.norm()) <= aim and len(batch.points) < survey and not hopeful:
            batch, linear = self._points.probe(model, added, survey)
        closer = self._points.at_peaks(model, self._on_time) if float(linear.residual.norm()) <= aim else None
        if closer and (size := float(closer[1].residual.norm())) > _MISSED * aim:
            self.missed_peaks.append(size)
            return *closer, size
        return batch, linear, float(linear.residual.norm())

    def _on_time(self) -> None:
        """Aborts past the deadline, within a round."""
        replace(self._task, report=lambda activity: None).tick("")

    def _reason_to_stop(
        self, model: Model, history: list[float], limits: UnitBudget, setbacks: int
    ) -> Termination | None:
        count = len(model.weights)
        if limits.along and setbacks >= 3:
            return Termination.DIVERGED
        if limits.along and count > limits.comfortable and len(history) > 2 and self.detail(model, limits.along) > 2:
            return Termination.CROWDED
        if limits.impatient and count > _COSTLY and history[-1] > ROUGH:
            return Termination.STALLED
        exhausted = count >= 0.85 * limits.most or history[-1] < 30 * ROUNDING
        patience = 3 if exhausted else _PATIENCE
        stuck = len(history) > patience and history[-1] > history[-1 - patience] / 2
        if len(history) > _MOST_ROUNDS or (stuck and (exhausted or count > limits.most / 4 or setbacks > 12)):
            return Termination.STALLED
        return None

    def detail(self, model: Model, name: str) -> float:
        """How many times the width of its narrower units fits into the window along a coordinate."""
        fields = self._points.statement.fields
        along = [
            self._points.layout(field, term).sharpness(units_of(term))[:, fields[field].index(name)]
            for field, term in model.terms
        ]
        return float(np.quantile(np.concatenate(along), 0.7))

    def _step(
        self, model: Model, batch: CollocationBatch, linear: LinearisedResidual, target: float, added: int
    ) -> _GaussNewtonStep:
        factored, left = self._factored(model, batch, linear, target)
        reduced, pool, size = factored.reduced, None, float(linear.residual.norm())
        newton_suffices = not self._linear and reduced.remainder < size / 10
        if added and reduced.remainder > target / 2 and not newton_suffices:
            pool = self._candidates(model, batch, left, _POOL * added)
            reduced = factored.extended(linear.columns(pool.terms, self._on_time), added, self._floors(pool, batch))
        del factored
        self._on_time()
        spare = max(_PRUNING * reduced.remainder, max(0.0, (target / 2) ** 2 - reduced.remainder**2) ** 0.5)
        # Without progress the network must grow, or it might never resolve an oscillation at all.
        most = added // 3 if pool and reduced.remainder > size / 2 else len(model.weights) // 2
        few = not pool and len(model.weights) <= _FEW * len(model.terms)
        grown = _assembled(model, pool, reduced if few else reduced.pruned(spare, most))
        if self._linear:
            return _GaussNewtonStep(grown, reduced.remainder, 0, bool(pool))
        if (reached := _reached(batch, linear, grown)) < max(0.9 * size, 2 * reduced.remainder):
            return _GaussNewtonStep(grown, reached, 0, bool(pool))
        for halvings in range(1, 8):
            self._on_time()
            shorter = _assembled(model, pool, reduced, 0.5**halvings)
            if (reached := _reached(batch, linear, shorter)) < size:
                return _GaussNewtonStep(shorter, reached, halvings, bool(pool))
        return _GaussNewtonStep(model, size, 8, False)

    def _factored(
        self, model: Model, batch: CollocationBatch, linear: LinearisedResidual, target: float
    ) -> tuple[RidgeQR, Tensor]:
        """The linearised problem for the weights themselves, and the residual that its solution leaves."""
        matrix = linear.columns(model.terms, self._on_time)
        self._on_time()
        wanted = matrix @ model.weights - linear.residual
        factored = RidgeQR(matrix, wanted, max(1e-14, _RIDGE * min(target, ROUGH)), self._floors(model, batch))
        return factored, matrix @ factored.reduced.solution() - wanted

    def _floors(self, model: Model, batch: CollocationBatch) -> Tensor:
        """For each weight, a column norm that is negligible in the units of its field and its factor."""
        floors, points = [], batch.points[:: 1 + len(batch.points) // 256]
        for name, term in model.terms:
            floor = points.new_tensor(_NEGLIGIBLE / self._points.residuals.scales[name].size)
            if term.factor:
                axes = self._points.layout(name, term).axes
                floor = floor * term.factor.jet(points[:, axes], [(0,) * len(axes)]).abs().mean() + 1e-150
            floors.append(floor.expand(len(term.network.weights)))
        return torch.cat(floors)

    def _candidates(self, model: Model, batch: CollocationBatch, residual: Tensor, count: int) -> Model:
        """New units for every term, at points drawn by their residual."""
        points, blame, random = batch.points.cpu().numpy(), residual.square().cpu().numpy(), self._points.random
        layouts = [self._points.layout(name, term) for name, term in model.terms]
        odds = [blame * layout.holds(points) + 1e-300 for layout in layouts]
        # Plain terms keep at least half of the pool, or a singular one that starts well would starve them.
        shares = np.array([(width + 2) ** 0.5 * odd.sum() ** 0.25 for width, odd in zip(model.widths, odds)])
        plain = np.array([is_plain(term) for _, term in model.terms])
        shares[plain] *= max(1.0, shares[~plain].sum() / shares[plain].sum())
        terms = []
        for (name, term), layout, odd, share in zip(model.terms, layouts, odds, shares / shares.sum()):
            places = points[random.choice(len(points), int(count * share) + 2, p=odd / odd.sum())]
            terms.append((name, replace(term, network=layout.candidates(term, places, random))))
        return model.with_terms(terms)


def _reached(batch: CollocationBatch, before: LinearisedResidual, model: Model) -> float:
    """The residual after a step, which is infinite if the step has passed a pole."""
    after = batch.linearise(model.fields)
    return inf if batch.crosses_pole(before, after) else float(after.residual.norm())


def _is_spread(batch: CollocationBatch, linear: LinearisedResidual) -> bool:
    """Whether the residual lies all over a relation's place, and is not that of a small feature."""
    part, rows = max(zip(batch.parts, linear.by_relation()), key=lambda pair: float(pair[1].norm()))
    blame = rows.square()
    order = (blame / part.shares).argsort(descending=True)
    worse_half = blame[order].cumsum(0) - blame[order] < blame.sum() / 2
    return float(part.shares[order][worse_half].sum()) > _SPREAD


def _assembled(model: Model, pool: Model | None, reduced: TriangularProblem, share: float = 1.0) -> Model:
    """The model that lies a share of the way to a solution, with that solution's units."""
    terms = [term for source in (model, pool) if source for _, term in source.terms]
    widths = [len(term.network.weights) for term in terms]
    weights = (1 - share) * torch.cat([term.network.weights for term in terms])
    weights[reduced.columns] += share * reduced.solution()
    used = torch.zeros_like(weights, dtype=torch.bool).index_fill_(0, reduced.columns, True).split(widths)
    for kept in used[: len(model.terms)]:
        kept[0] = True  # the constant, so that no term is ever empty
    networks = [
        units_of(term).with_weights(own).subset(kept) for term, own, kept in zip(terms, weights.split(widths), used)
    ]
    if pool:
        networks = [old.joined(new) for old, new in zip(networks, networks[len(model.terms) :])]
    return model.with_terms((name, replace(term, network=new)) for (name, term), new in zip(model.terms, networks))
