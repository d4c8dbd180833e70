"""Fits lattices of Gaussian units by Gauss-Newton, where a solution on a ring has detail everywhere.

Units that are placed one by one gain nothing on such a solution, and their fit costs the cube of their number. That of
a lattice is banded, and costs in proportion to it. Its points are a quadrature rule, so the residual is orthogonal to
every change that the weights can make in it, as in Bochev and Gunzburger, Least-Squares Finite Element Methods (2009).
That leaves little error in the long waves, which chaos amplifies.

A ring is a periodic coordinate, and a cell is the stretch of it between two units. A window is a stretch of time with
a model of its own: a lattice for each field. A pass fits every window in turn. The residual is weighted to be about a
relative error, and a relation is an equation or a condition.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil, inf

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.residuals.batch import CollocationBatch, LinearisedResidual
from pdsl.fields.base import Floats
from pdsl.fields.lattice import REACH, GaussianLattice
from pdsl.fields.network import Term
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import jet_variables, nonlocal_terms
from pdsl.numerics.arrays import on_host
from pdsl.numerics.ring_least_squares import GROUP, RingLeastSquares
from pdsl.solvers.base import Stalled
from pdsl.solvers.memo import Memo
from pdsl.solvers.neural.collocation import AdaptiveCollocation
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.marching import WindowMarch
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.refinement import LEAST_CHECKING_GAIN
from pdsl.solvers.neural.stalls import WrongLayout
from pdsl.solvers.neural.window_fit import NEAR_ROUNDING, Round, Termination, UnitBudget, WindowFit, WindowResult
from pdsl.solvers.neural.windows import TimeWindow, WindowSchedule, base_after

_FIRST_UNITS = 32  # the fewest among which none reaches round the ring to itself
_FIRST_DEGREE = 7  # a higher one allows longer windows than Newton's method does
_MORE_UNITS = 1.3  # times as many, each time
_MOST_UNITS = 1024  # a solution that needs more has narrow fronts, which are better met by units of their own
_SHORTEST = 1e-3  # of the whole: so has one that needs shorter windows
_POINTS_IN_A_CELL = 2  # which see the waves that a product of two fields makes
_SHORT_WAVES = 0.8  # of the highest wavenumber that the lattice holds: a residual beyond calls for more units
# Fresh points crowd the corners of a window, which can raise a residual by this factor. Any more lies between the
# points of the rule.
_UNSEEN = 5

# Gauss-Newton. A step's size is the norm of the change that it makes in the residual.
_MOST_STEPS = 12
_SETTLED = 0.01  # of the residual: the size of a last step
_NEAR = 0.05  # after a smaller step, the Jacobian is still good
_CONTRACTION = 0.2  # of the last step: a longer one calls for a new Jacobian

_CROWDING_AT_THE_TARGET = 0.85  # so that a window is doubled if it would still meet its target, and shortened near it
_UNKNOWN_MARGIN = 0.1  # of the target, for a window that met it untrained: the next is as long


def has_lattice(formulation: Formulation) -> bool:
    """Whether the problem is one of time on a ring, whose relations hold all round it and read only their own place."""
    statement = formulation.statement
    if formulation.along != TIME or len(statement.domain) != 2 or len(statement.periodic) != 1:
        return False
    (ring,) = statement.periodic

    def is_local(relation: Relation) -> bool:
        is_pinned = any(jet.at for jet in jet_variables(relation.residual))
        is_whole = ring in relation.free and relation.where == 1 and not relation.surface
        return is_whole and not is_pinned and not nonlocal_terms(relation.residual)

    fills = all(len(own) == 2 for own in statement.fields.values()) and not statement.regions
    return fills and all(map(is_local, statement.relations)) and not formulation.materials and not formulation.kinked


class LatticeFit(WindowFit):
    """A fit whose rounds each solve the least-squares problem of one lattice, and then of a finer one."""

    _hopeful = 1.0
    _target = inf
    _trained = inf  # the last round's residual on its own points
    _long_share = 0.0  # the share of that which more units would not lower
    _diverged = False

    @property
    def work(self) -> float:
        """None that counts beside the cube of the weights."""
        return 0.0

    def forecast(self, budget: UnitBudget) -> float:
        return 0.0

    def difficulty(self, model: Model, budget: UnitBudget, along: str) -> tuple[float, float]:
        """The residual's long waves grow as a power of the window's length, which is one above the degree."""
        margin = self._long_share * self._history[-1] / self._target if self._trained < inf else _UNKNOWN_MARGIN
        return _CROWDING_AT_THE_TARGET * margin ** (1 / (_lattices(model)[0].degree + 1)), inf

    def _activity(self, count: int, residual: float) -> str:
        return f"{count} weights on a lattice, residual {residual:.1e}"

    def _reason_to_stop(self, model: Model, target: float, budget: UnitBudget, setbacks: int) -> Termination | None:
        if self._diverged:
            return Termination.DIVERGED
        if self._trained < inf and self._history[-1] <= NEAR_ROUNDING:
            return Termination.STALLED
        is_seen = self._history[-1] < _UNSEEN * self._trained
        return Termination.CROWDED if is_seen and self._long_share**2 > 1 / 2 else None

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
        """Solves for the weights on the points of a rule. The fresh `batch` has served only as the test."""
        if trained < inf:
            model = _with_more_units(model)
        first = _lattices(model)[0]
        statement = self._points.statement
        rules = [_rule(statement, relation, first) for relation in statement.relations]
        batch, linear = self._points.residuals.on_rules(model.fields, rules)
        solved = self._solved(model, batch, linear)
        self._diverged = solved is None
        if solved:
            model, linear = solved
        self._target = target
        self._trained = linear.norm
        self._long_share = _long_waves(linear, first.units) / (linear.norm or 1)
        return Round(model, linear.norm)

    def _solved(
        self, model: Model, batch: CollocationBatch, linear: LinearisedResidual
    ) -> tuple[Model, LinearisedResidual] | None:
        """The model of least residual on the batch, and that residual. None if the steps do not contract."""
        units = _lattices(model)[0].units
        factored = None
        last = inf  # size of a step
        for _ in range(_MOST_STEPS):
            self._task.check_deadline()
            is_new = factored is None
            factored = factored or RingLeastSquares(_jacobian(model, linear), REACH - 1)
            rows = torch.cat([part.view(units, -1) for part in linear.by_relation()], 1)
            step, size = factored.solution(-rows)
            if not factored.is_sound or (is_new and not size < 2 * last):
                return None
            step = step.view(units, len(model.terms), -1).transpose(0, 1).flatten()
            model = model.with_weights(model.weights + step)
            before, linear = linear, batch.linearise(model.fields)
            if not linear.norm < inf or batch.crosses_pole(before, linear):
                return None
            if size < _SETTLED * linear.norm:
                return model, linear
            if not self._points.residuals.linear and size > min(_NEAR, _CONTRACTION * last):
                factored = None
            last = size
        return (model, linear) if last < linear.norm else None


def _lattices(model: Model) -> list[GaussianLattice]:
    """Each field's network. They differ only in their weights and in the order of their coordinates."""
    return [term.network for _, term in model.terms if isinstance(term.network, GaussianLattice)]


def _with_lattices(model: Model, lattices: Sequence[GaussianLattice]) -> Model:
    return model.with_terms((name, Term(lattice)) for (name, _), lattice in zip(model.terms, lattices))


def _with_more_units(model: Model) -> Model:
    """Nearly the same model on a finer lattice. Raises WrongLayout if that would be too fine."""
    lattices = _lattices(model)
    units = GROUP * ceil(_MORE_UNITS * lattices[0].units / GROUP)
    if units > _MOST_UNITS:
        raise WrongLayout
    return _with_lattices(model, [lattice.with_units(units) for lattice in lattices])


def _rule(statement: Statement, relation: Relation, lattice: GaussianLattice) -> tuple[Floats, Floats]:
    """A relation's points, cell by cell, and their weights: the midpoint rule on the ring, and Gauss's in time."""
    count = _POINTS_IN_A_CELL * lattice.units
    places = np.interp(np.arange(count) + 0.5, (0, count), lattice.ring)
    if TIME in relation.fixed:
        times, weights = np.array([relation.fixed[TIME]]), np.array([2.0])
    else:
        nodes, weights = np.polynomial.legendre.leggauss(lattice.degree + 2)
        times = np.interp(nodes, (-1, 1), lattice.span)
    columns = [np.tile(times, count) if name == TIME else places.repeat(len(times)) for name in statement.coordinates]
    return np.stack(columns, 1), np.tile(weights / (2 * count), count)


def _jacobian(model: Model, linear: LinearisedResidual) -> Tensor:
    """The Jacobian on the points of the rules, as (cells, rows in a cell, active units, weights at a centre)."""
    lattices = dict(zip((name for name, _ in model.terms), _lattices(model)))
    first = _lattices(model)[0]
    parts = []
    for count, samples in linear.parts:
        part = first.weights.new_zeros(count, 2 * REACH, len(lattices), first.degree + 1)
        for sample in (sample for sample in samples if sample.field in lattices):
            _, band = lattices[sample.field].band(sample.points, sample.orders, sample.partials)
            part[:, :, [*lattices].index(sample.field)] += band
        parts.append(part.view(first.units, count // first.units, 2 * REACH, -1))
    return torch.cat(parts, 1)


def _long_waves(linear: LinearisedResidual, units: int) -> float:
    """The norm of the residual on the points of the rules, without the waves that are too short for the lattice."""
    count = _POINTS_IN_A_CELL * units
    rows = on_host(torch.cat([part.view(count, -1) for part in linear.by_relation()], 1))
    is_long = np.abs(np.fft.fftfreq(count, 1 / count)) < _SHORT_WAVES * units / 2
    return float(np.linalg.norm(np.fft.fft(rows, axis=0, norm="ortho")[is_long]))


class UncrowdedMarch(WindowMarch):
    """The march with units that are placed one by one. It raises WrongLayout once a window has too many of them."""

    def _fitted(
        self, schedule: WindowSchedule, target: float, budget: UnitBudget, keep: Callable[[Model], None]
    ) -> tuple[WindowFit, WindowResult]:
        fit, result = super()._fitted(schedule, target, budget, keep)
        if result.outcome is Termination.CROWDED:
            raise WrongLayout
        return fit, result


class LatticeMarch(WindowMarch):
    """The march, with a lattice for each field in each window. It raises WrongLayout where that does not pay."""

    _counted = "weights"
    _is_checking = False  # whether this pass is to measure the error of the last

    def refine(self, target: float, gain: float, memo: Memo | None = None, rough: bool = False) -> None:
        self._is_checking = gain >= LEAST_CHECKING_GAIN
        super().refine(target, gain, memo, rough)
        if any(window.residual > NEAR_ROUNDING for window in self._windows):
            self.obstacle = None  # quiet windows reach rounding long before the others

    def _fit(self, points: AdaptiveCollocation, schedule: WindowSchedule) -> WindowFit:
        if schedule.control.stride < _SHORTEST * self._whole.length:
            raise WrongLayout
        return LatticeFit(points, self._task)

    def _starting_model(self, points: AdaptiveCollocation, window: TimeWindow, done: Sequence[TimeWindow]) -> Model:
        """The window's own model, or else the last state of the one before, or else constant fields."""
        span = window.lower, window.upper
        model = window.model or (done[-1].model if done else None) or self._constant(span)
        degree = _lattices(model)[0].degree
        if self._is_checking and _lattices(model)[0].span == span:
            # The smaller part of the residual may cause the larger error, so a check must refine in space and in time.
            model = _with_more_units(model)
            degree += 1
        model = _with_lattices(model, [lattice.over(span, degree) for lattice in _lattices(model)])
        return replace(model, base=base_after(self._base, done))

    def _constant(self, span: tuple[float, float]) -> Model:
        """The coarsest lattices, with no weights."""
        statement = self._statement
        (ring,) = (statement.domain[name] for name in statement.periodic)
        zeros = torch.zeros(_FIRST_UNITS * (_FIRST_DEGREE + 1), dtype=torch.float64, device=self._task.device)
        lattices = {
            n: GaussianLattice(zeros, _FIRST_UNITS, ring, span, own.index(TIME)) for n, own in statement.fields.items()
        }
        return Model(self._base, tuple((name, Term(lattice)) for name, lattice in lattices.items()))

    def _stall(self, fit: WindowResult, window: TimeWindow, divisible: bool) -> Stalled:
        """Scattered units may get further, or else can tell why not."""
        raise WrongLayout

    def _toward(self, window: TimeWindow, places: Floats) -> Model | None:
        """A defect that the audit finds is narrow, and needs units of its own."""
        raise WrongLayout
