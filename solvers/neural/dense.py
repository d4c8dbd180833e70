"""Trains all the weights of dense networks by Levenberg-Marquardt, with the march's windows, points and corners.

A dense network is a perceptron or the user's own module. A window is a stretch of time with a model of its own, and a
round is a few steps on one draw of points. The residual is weighted to be about a relative error.
"""

from collections.abc import Callable, Sequence
from itertools import count
from math import inf, log

from pdsl.compiler.residuals.batch import CollocationBatch, LinearisedResidual
from pdsl.fields.base import Floats
from pdsl.numerics.levenberg import Levenberg
from pdsl.solvers.base import Task
from pdsl.solvers.neural.collocation import AdaptiveCollocation
from pdsl.solvers.neural.dense_models import DenseModels
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.initial_models import with_known_singularities
from pdsl.solvers.neural.leverage import Importance, importance, thinned
from pdsl.solvers.neural.marching import WindowMarch
from pdsl.solvers.neural.methods import Pinn
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.objective import Objective
from pdsl.solvers.neural.oscillations import with_waves
from pdsl.solvers.neural.recipe_points import stated_points
from pdsl.solvers.neural.unit_selection import ROUGH
from pdsl.solvers.neural.window_fit import Round, Termination, UnitBudget, WindowFit, WindowResult
from pdsl.solvers.neural.windows import TimeWindow, WindowSchedule, base_after

_STEPS_IN_A_ROUND = 15  # so that drawing and testing cost little beside them
_STEPS_ON_TRIAL = 8  # on points that are not yet known to be enough: further steps might only overfit them
_OVERSHOOT = 0.6  # of the target: a round ends there, since fresh points show a little more
_FIRST_DAMPING = 0.03  # times the squared residual, which is about where the damping settles
_DAMPING_BOUNDS = (3e-15, 3e-5)  # on that
_ROUNDS_BEFORE_ENRICHMENT = 2  # in these, a residual gathers anywhere
_SMOOTH_GAIN = 3  # by which a round lowers the residual of a smooth solution; a lower one suggests a singularity

# The rows that a round trains on, for each weight.
_DENSITIES = (1.0, 4.0)  # at first and at most: few suffice, since most directions among the weights do nothing
_WARM_DENSITY = 1.7  # at first for a trained network, which has more to lose between its points
_LEAST_ACTIVE = 45  # times the square of the coordinates, for each network
_RANK_GROWTH = 2.5  # which the points must allow for in one round
_OVERFITTED = 1.6  # times the residual on a round's own points: more on fresh ones calls for more of them
_DENSER = 1.3
_SPARE_ROWS = 100  # for the smallest networks
_MOST_RIDGE = 3e-10  # of the leverage scores: with more, they overlook what a round will soon begin to fit
_FOCUSING = 2  # further draws before a fit's first round, whose points know nothing of the network yet
_LONELY = 10  # times the mean importance of a row

# Giving up.
_PATIENCE = 6  # rounds in which the residual must fall by `_PROGRESS`
_PROGRESS = 1.5
_TREND_ROUNDS = 3  # over which the rate of progress is taken
_COMFORTABLE_ROUNDS = 10  # about where two windows of half the length are as quick as one
_HOPELESS = 0.05  # a residual that stalls above this calls for a restart
_CHEAP_WEIGHTS = 700  # with fewer, wider layers cost less than slow progress does
_MOST_REMEDIES = 3  # restarts or widenings


class DenseFit(WindowFit):
    """A fit whose rounds each take several steps in all the weights."""

    _hopeful = _OVERSHOOT

    def __init__(
        self, points: AdaptiveCollocation, models: DenseModels, steps: "count[int]", hasty: bool, is_warm: bool
    ) -> None:
        """`steps` numbers those of all windows. A `hasty` fit gives up once a shorter window promises to be quicker.

        It `is_warm` if its networks have been trained before, on this window or another.
        """
        super().__init__(points, models.task)
        self._models = models
        self._steps = steps
        self._hasty = hasty
        self._is_warm = is_warm
        self._levenberg: Levenberg | None = None
        self._density = _WARM_DENSITY if is_warm else _DENSITIES[0]
        self._remedies = 0
        self._remedied_at = 0  # the number of rounds before the last remedy

    def inherit(self, last: "DenseFit") -> None:
        """Starts with nearly as many points as the last fit proved to need. Fewer would undo its training."""
        self._density = max(self._density, last._density / _DENSER)
        self._points.inherit(last._points)

    @property
    def work(self) -> float:
        """As the cube of the smaller side of the Jacobian, for each step."""
        return float(_STEPS_IN_A_ROUND * sum(min(count, self._points.active or 0) ** 3 for count, _ in self._rounds))

    def fit(
        self, model: Model, target: float, budget: UnitBudget, keep: Callable[[Model], None] | None = None
    ) -> WindowResult:
        self._points.active = self._active(model, 0.0)
        return super().fit(model, target, budget, keep)

    def forecast(self, budget: UnitBudget) -> float:
        return 0.0

    def difficulty(self, model: Model, budget: UnitBudget, along: str) -> tuple[float, float]:
        return len(self._rounds) / _COMFORTABLE_ROUNDS, inf

    def _activity(self, count: int, residual: float) -> str:
        return f"{count} weights, residual {residual:.1e}"

    @property
    def _is_stuck(self) -> bool:
        """Whether the residual has all but stopped falling since the last remedy."""
        history = self._history[self._remedied_at :]
        return len(history) > _PATIENCE and history[-1] > history[-1 - _PATIENCE] / _PROGRESS

    def _is_slow(self, target: float) -> bool:
        """Whether at its rate since the last remedy, the residual would need more than a comfortable time."""
        history = self._history[self._remedied_at :]
        if len(history) <= _TREND_ROUNDS + 1:
            return False
        rate = log(history[-1 - _TREND_ROUNDS] / history[-1]) / _TREND_ROUNDS
        return rate * _COMFORTABLE_ROUNDS < log(history[-1] / target)

    def _wants_widening(self, model: Model, target: float) -> bool:
        """Whether the layers are left to the method, and hold up a fit that is on the right way."""
        options = self._models.options
        if options.layers is not None or options.network is not None or self._history[-1] > _HOPELESS:
            return False
        is_cheap = len(model.weights) < _CHEAP_WEIGHTS
        return self._remedies < _MOST_REMEDIES and (self._is_stuck or (is_cheap and self._is_slow(target)))

    def _reason_to_stop(self, model: Model, target: float, budget: UnitBudget, setbacks: int) -> Termination | None:
        history = self._history
        if self._wants_widening(model, target):
            return None
        if budget.along and self._hasty and self._is_slow(target):
            # A network in a local minimum, such as one that ignores its initial state, is no start for another fit.
            is_level = history[-1] > history[-1 - _TREND_ROUNDS] / _PROGRESS
            is_lost = history[-1] > (ROUGH if is_level else _HOPELESS)
            return Termination.DIVERGED if is_lost else Termination.CROWDED
        may_restart = self._remedies < _MOST_REMEDIES and history[-1] > _HOPELESS
        return Termination.STALLED if self._is_stuck and not may_restart else None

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
        """Steps on these points, or on as many as the options state, after any remedy or new singular term."""
        points = self._points
        history = self._history
        residual = linear.norm
        before = model
        points.adapt(batch, linear, trained)
        is_overfitted = residual > _OVERFITTED * trained
        if is_overfitted:
            self._density = min(_DENSITIES[1], _DENSER * self._density)
        if self._is_stuck or self._wants_widening(model, target):
            model = self._remedied(model)
        elif len(history) > _ROUNDS_BEFORE_ENRICHMENT and history[-1] > history[-2] / _SMOOTH_GAIN:
            model = points.enriched(model, batch, linear, self._models.singular)
        model = with_waves(points, model, history[self._remedied_at :], self._models.singular)
        if model is not before:
            batch, linear = points.probe(model)
        if self._levenberg is None:
            self._levenberg = Levenberg(
                min(_DAMPING_BOUNDS[1], max(_DAMPING_BOUNDS[0], _FIRST_DAMPING * linear.norm**2))
            )
        batch, (shares, rank) = self._focused(model, batch, _FOCUSING if len(history) == 1 and self._is_warm else 0)
        points.active = self._active(model, rank)
        if self._models.options.states_points:
            batch = stated_points(self._models.options, points, len(model.weights))
        else:
            batch = thinned(batch, shares, points.active + _SPARE_ROWS, points.random)
        objective = Objective(model, batch)
        weights = model.weights
        for _ in range(_STEPS_ON_TRIAL if is_overfitted or trained == inf else _STEPS_IN_A_ROUND):
            self._task.tick(f"step {next(self._steps)}, residual {history[-1]:.1e}")
            weights, loss = self._levenberg.step(objective, weights)
            residual = loss**0.5
            if residual < _OVERSHOOT * target:
                break
        return Round(model.with_weights(weights), residual)

    def _active(self, model: Model, rank: float) -> int:
        """How many rows a round needs, where the model now uses as many weights as that `rank`."""
        dimensions = len(self._points.statement.domain)
        networks = sum(term.factor is None for _, term in model.terms)
        weights = min(len(model.weights), max(_LEAST_ACTIVE * dimensions**2 * networks, _RANK_GROWTH * rank))
        return int(self._density * weights)

    def _focused(self, model: Model, batch: CollocationBatch, redraws: int) -> tuple[CollocationBatch, Importance]:
        """A batch and the importance of its rows, which later draws follow.

        It is drawn again, up to so many times, while a few rows stand for something steep that has no others.
        """
        assert self._levenberg
        points = self._points
        while True:
            found = importance(Objective(model, batch), min(self._levenberg.damping, _MOST_RIDGE), points.random)
            points.follow(batch, found.shares)
            if not redraws or found.shares.max() * len(found.shares) < _LONELY:
                return batch, found
            redraws -= 1
            batch, _ = points.probe(model)

    def _remedied(self, model: Model) -> Model:
        """New networks if these are far from any solution, and otherwise wider ones."""
        self._remedies += 1
        self._remedied_at = len(self._rounds)
        self._levenberg = None
        if self._history[-1] < _HOPELESS:
            return self._models.widened(model)
        return first_dense_model(self._models, self._points, self._models.fresh(model.base))


def first_dense_model(models: DenseModels, points: AdaptiveCollocation, plain: Model) -> Model:
    """The plain networks, with small ones for the singular terms that are known before any fit."""
    return with_known_singularities(models.formulation, points, plain, models.singular)


class DenseMarch(WindowMarch):
    """The march, with the dense networks that the options ask for in each window."""

    is_dense = True
    _counted = "weights"

    def __init__(self, formulation: Formulation, options: Pinn, task: Task) -> None:
        super().__init__(formulation, task)
        self._options = options
        self._steps = count()
        self._last_fit: DenseFit | None = None

    def _models(self, points: AdaptiveCollocation) -> DenseModels:
        return DenseModels(self.formulation, self._options, points.statement, self._random, self._task)

    def _fit(self, points: AdaptiveCollocation, schedule: WindowSchedule) -> WindowFit:
        # Once halving has failed to help, the difficulty lies in space, and only patience can mend that.
        hasty = schedule.control.wary or not schedule.control.idle_work
        is_warm = bool(schedule.done or schedule.pending[0].model)
        fit = DenseFit(points, self._models(points), self._steps, hasty, is_warm)
        if is_warm and self._last_fit:
            fit.inherit(self._last_fit)
        self._last_fit = fit
        return fit

    def _starting_model(self, points: AdaptiveCollocation, window: TimeWindow, done: Sequence[TimeWindow]) -> Model:
        models = self._models(points)
        if window.model:
            return models.rescaled(window.model)
        base = base_after(self._base, done)
        before = done[-1].model if done else None
        return first_dense_model(models, points, models.after(before, base) if before else models.fresh(base))

    def _toward(self, window: TimeWindow, places: Floats) -> Model | None:
        """A dense network has no units to put anywhere, and the new points alone draw it there."""
        return window.model
