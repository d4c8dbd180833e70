"""Solves a statement with networks, in as many time windows as it needs, and refines that solution on request.

Marching in windows follows Krishnapriyan, Gholami, Zhe, Kirby and Mahoney, Characterizing possible failure modes in
physics-informed neural networks, NeurIPS (2021). A steady problem is one window.

A window is a stretch of the marching coordinate with a model of its own: the networks of all fields, which here grow by
Gaussian units; `dense` puts perceptrons in their place.

A pass fits every window in turn to a target for the residual, which is weighted to be about a relative
error. A gain is a factor by which a residual falls. A rough pass is a cheap first one that finds the windows. The
stride is the length of the next new window, and the control is `wary` just after Newton's method has diverged. A
setback is a Newton step that had to be shortened. A survey is a large set of fresh points, and a field's `spread` is
its RMS about its mean. The `memo` keeps what a checkpoint needs.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.compiler.residuals import pieces
from pdsl.compiler.residuals.lowering import Residuals
from pdsl.compiler.scales import Scale
from pdsl.fields.base import Floats
from pdsl.fields.network import NetworkField, Term
from pdsl.language.statement import Statement
from pdsl.solvers.base import OutOfTime, Stalled, Task
from pdsl.solvers.memo import Memo
from pdsl.solvers.neural.collocation import AdaptiveCollocation
from pdsl.solvers.neural.enrichment import GreedyEnrichment
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.initial_models import InitialModels, Ramp
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.placement import UnitPlacement, is_plain, units_of
from pdsl.solvers.neural.stability import GrowingMode, instability
from pdsl.solvers.neural.stalls import ANOTHER_NETWORK, RoundingLimit, TooRough, UnresolvedPeak
from pdsl.solvers.neural.unit_selection import ROUGH
from pdsl.solvers.neural.window_fit import NEAR_ROUNDING, Termination, UnitBudget, WindowFit, WindowResult
from pdsl.solvers.neural.windows import TimeWindow, WindowControl, WindowSchedule, base_after, field_samples, spread

# The lengths of windows, as shares of the whole.
_FIRST_NONLINEAR = 0.25  # from a constant state, Newton's method seldom manages more
_SUSPECT = 0.01  # at which a rough pass is given up
_SHORTEST = 1e-10  # below this, the solution is taken to blow up
_MOST_EDGES = 400  # windows that end at a break in the data

_LATER = 0.25  # share of the target for the windows after the first, whose errors add up
_WORTH_JUDGING = 5  # the least gain at which a costly fit of the whole stops to have its error measured
_MOST_CORRECTING = 1000  # units: a check must not cost more than what it checks

# Giving up.
_MOST_STALLS = 2  # in a row, each of which halves the window
_MOST_IDLE_WORK = 6 * 1500**3  # on ever shorter windows whose residual does not halve: six rounds of a large fit
_ATTAINABLE = 1.5  # times the residual of a stall, which is then all that later windows are asked for
_MANY_SETBACKS = 6  # shortened steps, which show that Newton's method and not the network held a fit up
_HOPELESS = 1e-2  # a residual above this is no solution at all
_NO_START = 0.1  # and a model with this one is a worse start than none

# The sizes of the fields.
_FAR_OFF = 3  # times: a size that the statement suggested is replaced if the solution's differs by more
_ABOVE_THE_ERROR = 10  # times the residual: a variation that is less may be the fit's own error


class RoughPassDiverged(Exception):
    """Newton's method fails on very short windows. An unstable state may have fed a rough pass's errors."""


class FittedWindows(NamedTuple):
    """The windows of a march, and their networks as fields over the whole domain."""

    windows: tuple[TimeWindow, ...]
    fields: Mapping[str, NetworkField]


class WindowMarch:
    """The networks of all windows, which each call of `refine` fits more tightly.

    With a `start`, those windows stay as they are, and what is grown corrects them. The problems of a `ramp` are solved
    first, one from the other. For `impatient`, see `UnitBudget`.
    """

    is_dense = False
    _counted = "units"  # what the report calls the numbers that are fitted

    def __init__(
        self,
        formulation: Formulation,
        task: Task,
        start: "FittedWindows | None" = None,
        impatient: bool = False,
        ramp: Ramp = (),
    ) -> None:
        """Starts with one unfitted window between each two breaks of the data, and sets the budget of units. The
        `formulation` is the problem in terms of the networks, and `task` has the seed, the device and the deadline.
        """
        self._statement = statement = formulation.statement
        self._formulation = formulation
        self._task = task
        self._start = start
        self._ramp = ramp
        self._scales = formulation.scales
        self._along = along = None if start and len(start.windows) == 1 else formulation.along
        self._random = np.random.default_rng([task.seed, bool(start)])
        empty = {name: NetworkField(own, self._scales[name].offset, ()) for name, own in statement.fields.items()}
        self._base = start.fields if start else empty
        self._whole = whole = TimeWindow(*statement.domain[along]) if along else TimeWindow(0.0, 1.0)
        self._edges = breaks(statement)[along] if along and len(breaks(statement)[along]) <= _MOST_EDGES else ()
        self._windows = tuple(TimeWindow(*ends) for ends in pairwise((whole.lower, *self._edges, whole.upper)))
        if start and along:
            self._windows = tuple(TimeWindow(window.lower, window.upper) for window in start.windows)
        networks = len(statement.fields) * pieces.cell_count(formulation.joints) * (len(formulation.materials) or 1)
        budget = UnitBudget.usual(len(statement.domain), networks)
        most = min(budget.most, _MOST_CORRECTING) if start else budget.most
        self._budget = replace(budget, most=most, impatient=impatient)
        self._rescaled = True  # whether the scales have been compared with the windows as they are
        self.obstacle: Stalled | None = None  # why the last pass fell short of its target
        self.gain = 1.0  # the least factor by which the last pass lowered a window's residual

    @property
    def formulation(self) -> Formulation:
        """The problem, with the sizes that its fields have proved to have and the places that the audit has found."""
        return replace(self._formulation, scales=self._scales)

    @property
    def residual(self) -> float:
        """The worst window's residual, for the sizes that the fields proved to have.

        That may take a survey, which a last pass is spared.
        """
        self._rescale()
        return self._worst

    @property
    def _worst(self) -> float:
        """The largest residual of a window, over that window's share of the target."""
        return max(window.residual / self._share(window) for window in self._windows)

    @property
    def details(self) -> dict[str, float]:
        """The sizes for the report."""
        units = sum(len(window.model.weights) for window in self._windows if window.model)
        return {self._counted: units, "windows": len(self._windows), "residual": self._worst}

    def fields(self) -> dict[str, NetworkField]:
        """The networks over the whole domain, with the terms of each window confined to it."""
        terms: dict[str, list[Term]] = {name: [] for name in self._base}
        edges = (-inf, *(window.lower for window in self._windows[1:]), inf)
        for window, (lower, upper) in zip(self._windows, pairwise(edges)):
            assert window.model
            for name, term in window.model.terms:
                if self._along and len(self._windows) > 1:
                    axis = self._statement.fields[name].index(self._along)
                    term = replace(term, cell=(*term.cell, (axis, lower, upper)))
                terms[name].append(term)
        return {name: replace(base, terms=(*base.terms, *terms[name])) for name, base in self._base.items()}

    def fitted(self) -> FittedWindows:
        """The windows as they are, for another march to correct."""
        return FittedWindows(self._windows, self.fields())

    def whole(self) -> tuple[Model, pieces.Joints, Mapping[str, Scale]]:
        """All windows as one model, with the places where they meet and the scales that they were fitted to."""
        self._rescale()
        terms = tuple((name, term) for name, field in self.fields().items() for term in field.terms)
        found = tuple(item for window in self._windows if window.model for item in window.model.singularities)
        edges = tuple(window.lower for window in self._windows[1:])
        return Model(self._base, terms, found), {self._along: edges} if self._along and edges else {}, self._scales

    def refine(self, target: float, gain: float, memo: Memo | None = None, rough: bool = False) -> None:
        """Brings the residual of every window below the target, and down by the gain at least.

        A `rough` pass may raise RoughPassDiverged.
        """
        self._rescale()
        self.obstacle = None
        memo = memo or Memo()
        stride = self._whole.length * (1 if self._formulation.linear or self._start else _FIRST_NONLINEAR)
        schedule = WindowSchedule((), self._windows, WindowControl(stride))
        if saved := memo.saved:
            schedule = WindowSchedule.restored(saved, self._base, self._task.device)
            self._random.bit_generator.state = saved["random"]
            self._scales = {name: Scale(**scale) for name, scale in saved["scales"].items()}
        self._keep(memo, schedule)
        while schedule.pending:
            if self._along and schedule.is_too_long:
                schedule = schedule.cut()
            else:
                schedule = self._advanced(schedule, target, gain, partial(self._keep, memo, schedule))
            if rough and schedule.control.wary and schedule.control.stride < _SUSPECT * self._whole.length:
                raise RoughPassDiverged
            self._keep(memo, schedule)
        self._windows = schedule.done
        self.gain = schedule.gain
        self._rescaled = False

    def revisit(self, defects: Sequence[Defect]) -> None:
        """Gives points and units to where the audit found defects, and forgets how well the windows seemed to fit."""
        known = len(self._formulation.features)
        self._formulation = self._formulation.revisiting(defects)
        places = self._formulation.features[: len(self._formulation.features) - known]
        self._windows = tuple(replace(old, model=self._toward(old, places), residual=inf) for old in self._windows)
        self._rescaled = True

    def instability(self) -> GrowingMode | None:
        """The disturbance that would grow from the fitted steady state, or None if that is stable."""
        (window,) = self._windows
        assert window.model
        return instability(self._formulation, self._collocation(window, ()), window.model)

    def restart(self, model: Model) -> None:
        """Makes a steady problem's next pass start from this model."""
        self._windows = (replace(self._whole, model=model),)
        self._rescaled = True

    def _advanced(
        self, schedule: WindowSchedule, target: float, gain: float, keep: Callable[[Model], None]
    ) -> WindowSchedule:
        """The schedule with its next window fitted, or cut in two if that would be quicker.

        `target` and `gain` are those of `refine`, and `keep` is handed the model of each round, for a checkpoint. A
        window that falls short and is not cut sets `obstacle`, which is raised if its fit is of no use.
        """
        window = schedule.pending[0]
        divisible = self._along is not None and window.length > _SHORTEST * self._whole.length
        budget = replace(self._budget, along=self._along if divisible else None)
        if window.length == self._whole.length:
            budget = replace(budget, enough=min(ROUGH, window.residual / max(gain, _WORTH_JUDGING)))
        share = self._share(window) if target < _LATER * ROUGH else 1.0  # a rough pass need not be so careful
        wanted = max(min(target * share, window.residual / gain), schedule.control.attainable)
        enrichment, fit = self._fitted(schedule, wanted, budget, keep)
        control = replace(
            schedule.control, stalls=schedule.control.stalls + 1 if fit.outcome is Termination.STALLED else 0
        )
        rounded = fit.residual <= NEAR_ROUNDING
        if fit.outcome is not Termination.MET:
            control = control.after_failure(fit.residual, enrichment.work)
            if divisible and control.stalls <= _MOST_STALLS and control.idle_work < _MOST_IDLE_WORK and not rounded:
                diverged = fit.outcome is Termination.DIVERGED
                schedule = schedule.holding(None if diverged or fit.residual >= _NO_START else fit.model)
                control = replace(control, stride=window.length / 2, wary=diverged)
                return replace(schedule, control=control).cut()
            self.obstacle = RoundingLimit() if rounded else self._stall(fit, window, divisible)
            if enrichment.missed_peaks and fit.residual > _HOPELESS:
                raise UnresolvedPeak(fit.worst)
            if fit.residual > _HOPELESS or (self._along and not divisible):
                raise self.obstacle
            control = replace(control, attainable=_ATTAINABLE * fit.residual)
        if self._along:
            crowding, detail = enrichment.difficulty(fit.model, budget, self._along)
            control = control.after_success(window.length, crowding, detail, fit.setbacks)
        samples = field_samples(self._formulation, window, fit.model, self._along, self._random)
        fitted = replace(window, model=fit.model, residual=fit.residual, samples=samples)
        return replace(schedule, control=control).past(fitted, inf if rounded else window.residual / fit.residual)

    def _fitted(
        self, schedule: WindowSchedule, target: float, budget: UnitBudget, keep: Callable[[Model], None]
    ) -> tuple[WindowFit, WindowResult]:
        """Fits the next window. If the time runs out where more would not have helped, it raises Stalled instead."""
        window = schedule.pending[0]
        collocation = self._collocation(window, schedule.done)
        enrichment = self._fit(collocation, schedule)
        try:
            model = self._starting_model(collocation, window, schedule.done)
            model = replace(model, base=base_after(self._base, schedule.done))
            return enrichment, enrichment.fit(model, target, budget, keep)
        except OutOfTime:
            if self.obstacle:
                raise self.obstacle from None
            if not (best := enrichment.best) or not budget.is_large(best.model):
                raise
            # Only a shorter window could still help a march, and only more units a steady problem.
            halving_fails = best.residual > schedule.control.record and schedule.control.idle_work > 0
            if halving_fails if self._along else enrichment.forecast(budget) > target:
                raise self._stall(best, window, divisible=True) from None
            raise

    def _keep(self, memo: Memo, schedule: WindowSchedule, model: Model | None = None) -> None:
        """Hands the memo the state of the pass. `model` is how far the fit of the next window has come."""
        scales = {name: vars(scale) for name, scale in self._scales.items()}
        state = {"scales": scales, "random": self._random.bit_generator.state}
        memo.keep(lambda: {**state, **(schedule.holding(model) if model else schedule).saved()})

    def _share(self, window: TimeWindow) -> float:
        """The fraction of the target that this window must meet: all for the first, and less for later ones.

        Detail that is not worth following is best dropped once, at the start.
        """
        return 1.0 if window.lower == self._whole.lower else _LATER

    def _part(self, window: TimeWindow) -> Statement:
        """The problem over one window."""
        if not self._along:
            return self._statement
        return pieces.window(self._statement, self._along, window.lower, window.upper)

    def _collocation(self, window: TimeWindow, done: tuple[TimeWindow, ...]) -> AdaptiveCollocation:
        """The points and the residuals for a window that follows those that are `done`.

        `pieces.earlier` names a field of the window before, whose last state is this window's initial one.
        """
        # A solution that grows is held to its size so far: errors that are small beside its end may grow with it.
        scales = {n: replace(s, size=max(s.size, spread(n, [*done, window]))) for n, s in self._scales.items()}
        scales |= {pieces.earlier(name): replace(scale, size=0.0) for name, scale in scales.items()}
        residuals = Residuals(self._part(window), scales, self._task.device, layers=self._formulation.layers)
        fresh = not done or window.lower in self._edges
        return AdaptiveCollocation.of(self._formulation, residuals, self._random, fresh)

    def _fit(self, points: AdaptiveCollocation, schedule: WindowSchedule) -> WindowFit:
        """What fits the schedule's next window on these points."""
        return GreedyEnrichment(points, self._task)

    def _starting_model(self, points: AdaptiveCollocation, window: TimeWindow, done: Sequence[TimeWindow]) -> Model:
        """The model from which the fit of a window starts, after those that are `done`."""
        if window.model:
            return window.model
        models = InitialModels(self._formulation, points, base_after(self._base, done), self._task)
        if self._start:
            model = [old for old in self._start.windows if old.lower <= window.lower or not self._along][-1].model
            return models.correcting(model.singularities if model else ())
        if self._along and done and (before := done[-1].model):
            return models.after(before, self._part(done[-1]), self._along)
        return models.first(self._ramp)

    def _toward(self, window: TimeWindow, places: Floats) -> Model | None:
        """The window's model, with ever narrower units toward these boxes."""
        assert window.model
        part = self._part(window)
        terms = []
        for name, term in window.model.terms:
            if is_plain(term):
                ladder = UnitPlacement.of(part, name, term, self._task.device).toward(places)
                term = replace(term, network=units_of(term).joined(ladder))
            terms.append((name, term))
        return window.model.with_terms(terms)

    def _rescale(self) -> None:
        """Takes each field's size from the solution, where the statement's was far off and the solution shows it."""
        if self._rescaled:
            return
        self._rescaled = True
        scales = dict(self._scales)
        grown = False
        for name, scale in scales.items():
            seen = spread(name, self._windows)
            grown |= seen > _FAR_OFF * scale.size
            if _ABOVE_THE_ERROR * self._worst * scale.size < seen < scale.size / _FAR_OFF:
                scales[name] = replace(scale, size=seen)
        if (scales != self._scales or grown) and not self._start:
            self._scales = scales
            windows = self._windows
            self._windows = tuple(
                replace(window, residual=self._collocation(window, windows[:index]).measure(window.model))
                for index, window in enumerate(windows)
                if window.model
            )

    def _stall(self, fit: WindowResult, window: TimeWindow, divisible: bool) -> Stalled:
        """The error, for the caller to raise, that says why a window's fit has fallen short.

        `divisible` says whether the window could still have been cut in two.
        """
        where = f" from {self._along} = {window.lower:.6g} on" if self._along else ""
        if fit.residual == inf:
            return Stalled(
                f"{fit.worst} has no finite value for the starting fields{where}. Give a 'guess' for which it has."
            )
        if self._along and not divisible:
            return Stalled(
                f"It could not get past {self._along} = {window.lower:.6g}, where the solution seems to blow up."
            )
        said = f"Its residual stays at {fit.residual:.1e}{where}, most of it in {fit.worst}."
        if self.is_dense:
            return Stalled(f"{said} {ANOTHER_NETWORK}")
        if fit.residual <= _HOPELESS or not (fit.is_flat or fit.setbacks > _MANY_SETBACKS):
            kind = TooRough if self._budget.is_large(fit.model) and fit.setbacks <= _MANY_SETBACKS else Stalled
            count = len(fit.model.weights)
            return kind(f"{said} The solution is too rough there for the {count} units that it could place.")
        if self._formulation.linear or self._along:
            return Stalled(
                f"{said} More units do not lower it. Either the solution is too rough for this network, as at a sharp "
                "tip, or the problem has no solution."
            )
        return Stalled(f"{said} Newton's method finds no solution near its start, which a 'guess' would move.")
