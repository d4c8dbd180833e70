"""The linearised problem for the output weights of Gaussian units, which also adds new units and drops idle ones.

It is solved by QR, and its columns are chosen by orthogonal least squares (`numerics.subsets`). `numerics.levenberg`
takes the step, which is the full one of Gauss-Newton unless that fails to lower the residual.

A model is the networks of all fields, as terms. A term is a sum of units, each one Gaussian, times an optional singular
factor; a plain term has none. A batch is the collocation points, and `linear` is the weighted residual on them, which
can give its Jacobian. The pool is the candidates for new units. A `reduced` problem is the triangular one that QR
leaves, and its `remainder` is the norm of the residual at its solution.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import inf

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.residuals.batch import CollocationBatch, LinearisedResidual
from pdsl.numerics.levenberg import Levenberg, Trial
from pdsl.numerics.subsets import RidgeQR, TriangularProblem
from pdsl.solvers.neural.collocation import TINY, AdaptiveCollocation
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.placement import is_plain, units_of

ROUGH = 1e-3  # a residual that is worth a first look

_RIDGE = 1e-5  # of the target; it keeps the weights from growing until their cancellation drowns the residual
_LEAST_RIDGE = 1e-14  # less is lost in the rounding of QR
# A unit whose weight equals its field's typical size is negligible if it changes the residual by less than this.
_NEGLIGIBLE = 1e-4  # as the residual of a unit as tall as its field
_LEAST_NORM = 1e-150  # of a column whose factor vanishes at all points
_FACTOR_POINTS = 256  # at which the mean size of a term's factor is taken
_POOL = 3  # candidates for each unit that is added
_SPARE_CANDIDATES = 2  # for each term, so that none is starved for good
_NEWTON_GAIN = 10  # by which the linearised problem promises to lower the residual, if no new units are needed yet
_FEW = 20  # units in a term, which cost less to keep than to find again
_PRUNING = 0.3  # of the residual: what dropping units may add to it, in quadrature
_DESCENT = 0.9  # of the residual: a full step must leave less, or else at most twice what it promised
_CLOSING_STEPS = 7  # at most, from weights that are already close
_CLOSING_GAIN = 0.7  # of the residual: a step that leaves more has reached what the units can do


@dataclass(frozen=True)
class SelectionStep:
    """The model after a step."""

    model: Model
    residual: float  # on the step's own points
    halvings: int  # of the full step
    grew: bool  # whether too few units, and not Newton's method, held the residual up


class UnitSelection:
    """Takes steps toward a residual of `target` on the statement of these points. `on_time` may abort them."""

    def __init__(self, points: AdaptiveCollocation, target: float, on_time: Callable[[], None]) -> None:
        self._points = points
        self._target = target
        self._on_time = on_time

    def solved(self, model: Model) -> Model:
        """The model after one full step on fresh points, with the units as they are."""
        factored, _ = self._factored(model, *self._points.probe(model))
        return model.with_weights(factored.reduced.solution())

    def converged(self, model: Model, batch: CollocationBatch) -> Model:
        """A model that is already close, after full steps on these points for as long as they gain."""
        last = inf
        for _ in range(1 if self._points.residuals.linear else _CLOSING_STEPS):
            linear = batch.linearise(model.fields)
            if not linear.norm < _CLOSING_GAIN * last:
                break
            last = linear.norm
            factored, _ = self._factored(model, batch, linear)
            model = model.with_weights(factored.reduced.solution())
        return model

    def responses(self, model: Model, batch: CollocationBatch, forcings: Tensor) -> tuple[Tensor, Tensor]:
        """The changes of the weights that best undo each column of `forcings` in the residual, and what they leave."""
        matrix = batch.linearise(model.fields).columns(model.terms, self._on_time)
        changes = self._qr(model, batch, matrix, forcings[:, 0]).solutions(-forcings)
        return changes, matrix @ changes + forcings

    def step(self, model: Model, batch: CollocationBatch, linear: LinearisedResidual, added: int) -> SelectionStep:
        """A step from the model, whose residual on the batch is `linear`, with up to `added` new units."""
        factored, left = self._factored(model, batch, linear)
        reduced = factored.reduced
        is_linear = self._points.residuals.linear
        newton_suffices = not is_linear and reduced.remainder < linear.norm / _NEWTON_GAIN
        pool = None
        if added and reduced.remainder > self._target / 2 and not newton_suffices:
            pool = self._candidates(model, batch, left, _POOL * added)
            reduced = factored.extended(linear.columns(pool.terms, self._on_time), added, self._floors(pool, batch))
        del factored  # the largest array, before pruning makes others
        self._on_time()
        pruned = self._pruned(reduced, model, added if pool else 0, linear.norm)
        if is_linear:
            return SelectionStep(_assembled(model, pool, pruned), reduced.remainder, 0, bool(pool))
        local = _SelectedUnits(model, pool, reduced, pruned, batch, linear, self._on_time)
        step = Levenberg(damping=0.0, least=1.0).descend(local)  # so each rejection halves the step
        return SelectionStep(step.state, step.residual, step.rejections, bool(pool) and step.moved)

    def _pruned(self, reduced: TriangularProblem, model: Model, added: int, before: float) -> TriangularProblem:
        """The problem without the units that it can spare, after a step from the residual `before`."""
        if not added and len(model.weights) <= _FEW * len(model.terms):
            return reduced
        room = max(0.0, (self._target / 2) ** 2 - reduced.remainder**2) ** 0.5  # below half of the target
        # Without progress the network must grow, or it might never resolve an oscillation at all.
        # So a step that has not halved the residual drops at most a third as many units as it may add. Any other
        # step may drop half of all units.
        most = added // 3 if added and reduced.remainder > before / 2 else len(model.weights) // 2
        return reduced.pruned(max(_PRUNING * reduced.remainder, room), most)

    def _factored(self, model: Model, batch: CollocationBatch, linear: LinearisedResidual) -> tuple[RidgeQR, Tensor]:
        """The linearised problem for the new weights themselves, and the residual that its solution leaves."""
        matrix = linear.columns(model.terms, self._on_time)
        self._on_time()
        wanted = matrix @ model.weights - linear.residual
        factored = self._qr(model, batch, matrix, wanted)
        return factored, matrix @ factored.reduced.solution() - wanted

    def _qr(self, model: Model, batch: CollocationBatch, matrix: Tensor, wanted: Tensor) -> RidgeQR:
        """The factors of the model's Jacobian on a batch, with a ridge that is small beside the target.

        The least-squares problem is `matrix` @ weights = `wanted`, and the ridge is Tikhonov's penalty on the
        weights.
        """
        ridge = max(_LEAST_RIDGE, _RIDGE * min(self._target, ROUGH))
        return RidgeQR(matrix, wanted, ridge, self._floors(model, batch))

    def _floors(self, model: Model, batch: CollocationBatch) -> Tensor:
        """For each weight, a column norm that is negligible in the units of its field and its factor.

        `RidgeQR` scales each column by its norm, but by no less than this floor. So a unit that the points hardly
        see is still held by the ridge, and cannot take a huge weight.
        """
        points = batch.points[:: 1 + len(batch.points) // _FACTOR_POINTS]
        floors = []
        for name, term in model.terms:
            floor = points.new_tensor(_NEGLIGIBLE / self._points.residuals.scales[name].size)
            if term.factor:
                axes = self._points.placement(name, term).axes
                floor = floor * term.factor.jet(points[:, axes], [(0,) * len(axes)]).abs().mean() + _LEAST_NORM
            floors.append(floor.expand(len(term.network.weights)))
        return torch.cat(floors)

    def _candidates(self, model: Model, batch: CollocationBatch, residual: Tensor, count: int) -> Model:
        """About `count` new units, shared among the model's terms, at points drawn by their squared residual.

        They are returned as a model with the same terms, which is the pool from which `step` chooses.
        """
        points = batch.points.cpu().numpy()
        blame = residual.square().cpu().numpy()
        random = self._points.random
        placements = [self._points.placement(name, term) for name, term in model.terms]
        odds = [blame * placement.holds(points) + TINY for placement in placements]
        # A term's share is the geometric mean of its size and its residual, so that neither alone decides.
        sizes = np.array(model.widths) + _SPARE_CANDIDATES
        shares = np.array([size**0.5 * own.sum() ** 0.25 for size, own in zip(sizes, odds)])
        # Plain terms keep at least half of the pool, or a singular one that starts well would starve them.
        plain = np.array([is_plain(term) for _, term in model.terms])
        shares[plain] *= max(1.0, shares[~plain].sum() / shares[plain].sum())
        terms = []
        for (name, term), placement, own, share in zip(model.terms, placements, odds, shares / shares.sum()):
            chosen = random.choice(len(points), int(count * share) + _SPARE_CANDIDATES, p=own / own.sum())
            if placement.axes:
                terms.append((name, replace(term, network=placement.candidates(term, points[chosen], random))))
            else:  # a field of no coordinates is one constant, and has no use for more units
                terms.append((name, replace(term, network=placement.constant())))
        return model.with_terms(terms)


@dataclass(frozen=True)
class _SelectedUnits:
    """The `LocalModel` of a model and the chosen units of a pool, whose metric is that of the Jacobian itself."""

    model: Model
    pool: Model | None
    reduced: TriangularProblem
    pruned: TriangularProblem  # which only a full step can take, since a shorter one keeps part of each old weight
    batch: CollocationBatch
    linear: LinearisedResidual
    on_time: Callable[[], None]

    def start(self) -> tuple[Model, float]:
        return self.model, self.linear.norm

    def trial(self, damping: float) -> Trial[Model] | None:
        """The model after a step and its residual, unless that is too high or the step has passed a pole."""
        self.on_time()
        model = _assembled(self.model, self.pool, self.reduced if damping else self.pruned, 1 / (1 + damping))
        after = self.batch.linearise(model.fields)
        bar = self.linear.norm if damping else max(_DESCENT * self.linear.norm, 2 * self.reduced.remainder)
        if not after.norm < bar or self.batch.crosses_pole(self.linear, after):
            return None
        return Trial(model, after.norm)


def _assembled(model: Model, pool: Model | None, reduced: TriangularProblem, share: float = 1.0) -> Model:
    """The model that lies a share of the way to a solution, with the old units and the candidates that it uses."""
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
