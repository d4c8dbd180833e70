"""Greedy enrichment: fits a layer of Gaussian units round by round, and grows it where the residual asks for more.

It is an orthogonal greedy algorithm with a random dictionary; see Siegel, Hong, Jin, Hao and Xu, Greedy training
algorithms for neural networks and applications to PDEs, J. Comput. Phys. 484 (2023). `window_fit` has the loop of
rounds, this module decides when to stop, and `unit_selection` takes the steps.

A unit is one Gaussian with its output weight, and its sharpness is one over its width. A `Model` is the networks of all
fields. Residuals are weighted so that their norm is about a relative error. A window is a stretch of the coordinate
`along` which a problem is marched. A setback is a Newton step that had to be shortened.
"""

from math import log

import numpy as np

from pdsl.compiler.residuals.batch import CollocationBatch, LinearisedResidual
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.oscillations import with_waves
from pdsl.solvers.neural.placement import UnitPlacement, units_of
from pdsl.solvers.neural.unit_selection import ROUGH, UnitSelection
from pdsl.solvers.neural.window_fit import COSTLY, NEAR_ROUNDING, Round, Termination, UnitBudget, WindowFit

# Growth. A round costs the cube of the units, so a geometric growth costs little more than its last round.
_GROWTH = 0.5  # units that a round adds, for each one there is
_LEAST_ADDED = 16
_MOST_ADDED = 300  # more would be chosen from too stale a picture of the residual
_SMOOTH_GAIN = 5  # by which a round lowers the residual of a smooth solution; a lower one suggests a singularity
_BLUR = 0.3  # of the residual: the error over which the slopes of a kinked term are averaged

# Giving up.
_FAR = 0.1  # a residual at which a much shortened Newton step shows that the window is too long
_SETBACKS_IN_A_WINDOW = 3  # after which a shorter one is quicker
_MOST_SETBACKS = 12  # where there are no windows
_PATIENCE = 8  # rounds in which the residual must halve
_PATIENCE_AT_THE_LIMIT = 3  # the same, once no more units can be had
_NEARLY_ALL = 0.85  # of the most units, which pruning keeps a fit from reaching
_MOST_ROUNDS = 80
_DETAILED = 2  # widths of its narrower units in a window that is worth halving
_NARROWER = 0.7  # the quantile of sharpness that stands for those units


class GreedyEnrichment(WindowFit):
    """A fit whose rounds each take one step in the output weights, and choose the units anew."""

    _grew = False  # whether too few units, and not Newton's method, held up the last round

    def solved(self, model: Model, target: float) -> Model:
        """The model after one step with the units as they are."""
        return UnitSelection(self._points, target, self._task.check_deadline).solved(model)

    def forecast(self, budget: UnitBudget) -> float:
        """The residual that the last fit would have with the most units, at its rate since they last doubled.

        The rate is a power of the units. Before they have doubled there is none, and the forecast is a hopeful 0.
        """
        count, residual = self._rounds[-1]
        earlier = [(fewer, higher) for fewer, higher in self._rounds if 2 * fewer <= count]
        if not earlier:
            return 0.0
        fewer, higher = earlier[-1]
        return residual * (count / budget.most) ** (log(higher / residual) / log(count / fewer))

    def difficulty(self, model: Model, budget: UnitBudget, along: str) -> tuple[float, float]:
        return len(model.weights) / budget.comfortable, self._detail(model, along)

    def _activity(self, count: int, residual: float) -> str:
        return f"{count} units, residual {residual:.1e}"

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
        """One step, with up to `added` new units and with singular terms where the residual has gathered."""
        points = self._points
        history = self._history
        size = linear.norm
        points.adapt(batch, linear, trained)
        if len(history) > 2 and history[-1] > history[-2] / _SMOOTH_GAIN and self._grew:
            model = points.enriched(model, batch, linear, UnitPlacement.constant)
        model = with_waves(points, model, history, UnitPlacement.constant)
        if points.residuals.kinked:  # a slope on one side of a kink knows nothing of the other side
            linear = points.residuals.blurred(batch, model.fields, _BLUR * min(size, _FAR))
        step = UnitSelection(points, target, self._task.check_deadline).step(model, batch, linear, added)
        self._grew = step.grew
        return Round(step.model, step.residual, step.halvings if budget.along and size > _FAR else bool(step.halvings))

    def _units_to_add(self, count: int, budget: UnitBudget) -> int:
        """How many units the next step may add to that many."""
        if not self._rounds and budget.along and count > budget.comfortable:
            return 0  # many of them served the rest of a longer window
        return max(0, min(max(_LEAST_ADDED, int(_GROWTH * count)), _MOST_ADDED, budget.most - count))

    def _reason_to_stop(self, model: Model, target: float, budget: UnitBudget, setbacks: int) -> Termination | None:
        """Why a fit that has not met its target should end, or None. At `ROUGH`, a fit counts as roughly right."""
        history = self._history
        count = len(model.weights)
        if budget.along and setbacks >= _SETBACKS_IN_A_WINDOW:
            return Termination.DIVERGED
        is_crowded = count > budget.comfortable and len(history) > 2  # it has had a step to prune, and one to grow
        if budget.along and is_crowded and self._detail(model, budget.along) > _DETAILED:
            return Termination.CROWDED
        if budget.impatient and count > COSTLY and history[-1] > ROUGH:
            return Termination.STALLED
        exhausted = count >= _NEARLY_ALL * budget.most or history[-1] < NEAR_ROUNDING
        patience = _PATIENCE_AT_THE_LIMIT if exhausted else _PATIENCE
        stuck = len(history) > patience and history[-1] > history[-1 - patience] / 2
        if stuck and (exhausted or budget.is_large(model) or setbacks > _MOST_SETBACKS):
            return Termination.STALLED
        return Termination.STALLED if len(history) > _MOST_ROUNDS else None

    def _detail(self, model: Model, name: str) -> float:
        """How many times the width of the model's narrower units fits into the window along a coordinate."""
        fields = self._points.statement.fields
        along = [
            self._points.placement(field, term).sharpness(units_of(term))[:, fields[field].index(name)]
            for field, term in model.terms
        ]
        return float(np.quantile(np.concatenate(along), _NARROWER))
