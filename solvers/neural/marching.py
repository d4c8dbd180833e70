"""Solves a statement with grown networks, in as many windows as it needs, and refines that solution on request."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import inf

import numpy as np

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.compiler.domain import domain_of
from pdsl.compiler.residuals import pieces
from pdsl.compiler.residuals.lowering import Residuals
from pdsl.compiler.scales import Scale
from pdsl.fields.base import Floats
from pdsl.fields.network import NetworkField, Term
from pdsl.language.statement import Statement
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.memo import Memo
from pdsl.solvers.neural.collocation import AdaptiveCollocation
from pdsl.solvers.neural.enrichment import ROUGH, ROUNDING, EnrichmentResult, GreedyEnrichment, Termination, UnitBudget
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.initial_models import InitialModels, Ramp
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.placement import UnitPlacement, is_plain, units_of
from pdsl.solvers.neural.stability import GrowingMode, instability
from pdsl.solvers.neural.windows import TimeWindow, WindowControl, WindowSchedule, base_after, spread

_SHORTEST = 1e-10  # window, as a share of the whole
_SUSPECT = 0.01  # the same, at which a rough pass is given up
_LATER = 0.25  # share of the target for the windows after the first
_MOST_CORRECTING = 1000  # units
_MOST_EDGES = 400  # windows that end at a break in the data
_MANY_SETBACKS = 6  # shortened steps, which show that Newton's method and not the network held a fit up
_HOPELESS = 1e-2  # a residual above this is no solution at all


class RoundingLimit(Stalled):
    def __init__(self) -> None:
        super().__init__("Its residual is down to rounding.")


class UnresolvedPeak(Stalled):
    def __init__(self, line: str) -> None:
        super().__init__(
            f"A term in {line} peaks over too narrow a range of the solution for a network to follow. Widen the peak, "
            "or write it in the coordinates."
        )


class RoughPassDiverged(Exception):
    """Newton's method fails on very short windows. An unstable state may have fed a rough pass's errors."""


class WindowMarch:
    """With a `start`, that model stays as it is, and what is grown corrects it. For `impatient`, see `UnitBudget`.

    The problems of a `ramp` are solved first, one from the other.
    """

    def __init__(
        self,
        formulation: Formulation,
        task: Task,
        start: Model | None = None,
        impatient: bool = False,
        ramp: Ramp = (),
    ) -> None:
        statement = self._statement = formulation.statement
        self._formulation, self._task, self._start, self._scales = formulation, task, start, formulation.scales
        along = self._along = None if start else formulation.along
        self._random = np.random.default_rng([task.seed, bool(start)])
        empty = {name: NetworkField(own, self._scales[name].offset, ()) for name, own in statement.fields.items()}
        self._base = start.fields if start else empty
        self._ramp = ramp
        self._whole = TimeWindow(*statement.domain[along]) if along else TimeWindow(0.0, 1.0)
        self._edges = breaks(statement)[along] if along and len(breaks(statement)[along]) <= _MOST_EDGES else ()
        self._windows = tuple(
            TimeWindow(*ends) for ends in pairwise((self._whole.lower, *self._edges, self._whole.upper))
        )
        limits = UnitBudget.usual(len(statement.domain), len(statement.fields) * pieces.cell_count(formulation.joints))
        self._limits = replace(
            limits, most=min(limits.most, _MOST_CORRECTING) if start else limits.most, impatient=impatient
        )
        self.obstacle: Stalled | None = None  # why the last pass fell short of its target
        self._rescaled = True
        self.gain = 1.0  # the least factor by which the last pass lowered a window's residual

    @property
    def residual(self) -> float:
        """For the sizes that the fields proved to have. That may take a survey, which a last pass is spared."""
        self._rescale()
        return self._worst

    @property
    def _worst(self) -> float:
        return max(window.residual / self._share(window) for window in self._windows)

    @property
    def details(self) -> dict[str, float]:
        units = sum(len(window.model.weights) for window in self._windows if window.model)
        return {"units": units, "windows": len(self._windows), "residual": self._worst}

    def fields(self) -> dict[str, NetworkField]:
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

    def whole(self) -> tuple[Model, pieces.Joints, Mapping[str, Scale]]:
        """All windows as one model, with the places where they meet and the scales that they were fitted to."""
        self._rescale()
        terms = tuple((name, term) for name, field in self.fields().items() for term in field.terms)
        found = tuple(item for window in self._windows if window.model for item in window.model.singularities)
        edges = tuple(window.lower for window in self._windows[1:])
        return Model(self._base, terms, found), {self._along: edges} if self._along and edges else {}, self._scales

    def refine(self, target: float, gain: float, memo: Memo | None = None, rough: bool = False) -> None:
        """Brings the residual of every window below the target, and down by the gain at least.

        A `rough` pass may raise `RoughPassDiverged`.
        """
        self._rescale()
        memo, self.obstacle = memo or Memo(), None
        course = WindowSchedule(
            (), self._windows, WindowControl(self._whole.length / (1 if self._formulation.linear else 4))
        )
        if saved := memo.saved:
            course = WindowSchedule.restored(saved, self._base, self._task.device)
            self._random.bit_generator.state = saved["random"]
            self._scales = {name: Scale(**scale) for name, scale in saved["scales"].items()}
        self._keep(memo, course)
        while course.pending:
            window = course.pending[0]
            if self._along and not window.model and window.length > 1.3 * course.pace.stride:
                course = course.cut()
            else:
                course = self._advanced(course, target, gain, partial(self._keep, memo, course))
            if rough and course.pace.wary and course.pace.stride < _SUSPECT * self._whole.length:
                raise RoughPassDiverged
            self._keep(memo, course)
        self._windows, self.gain, self._rescaled = course.done, course.gain, False

    def revisit(self, defects: Sequence[Defect]) -> None:
        """Gives points and units to where the audit found defects, and forgets how well the windows seemed to fit."""
        known, self._formulation = len(self._formulation.features), self._formulation.revisiting(defects)
        places, windows = self._formulation.features[: len(self._formulation.features) - known], []
        for window in self._windows:
            assert window.model
            part, terms = self._part(window), []
            for name, term in window.model.terms:
                if is_plain(term):
                    ladder = UnitPlacement(part, name, term.cell, self._task.device).toward(places)
                    term = replace(term, network=units_of(term).joined(ladder))
                terms.append((name, term))
            windows.append(replace(window, model=window.model.with_terms(terms), residual=inf))
        self._windows, self._rescaled = tuple(windows), True

    def instability(self) -> GrowingMode | None:
        """Of a steady state."""
        (window,) = self._windows
        assert window.model
        return instability(self._formulation, self._collocation(window, ()), window.model)

    def restart(self, model: Model) -> None:
        """A steady problem's next pass starts from this model."""
        self._windows, self._rescaled = (replace(self._whole, model=model),), True

    def _advanced(
        self, course: WindowSchedule, target: float, gain: float, keep: Callable[[Model], None]
    ) -> WindowSchedule:
        """With the next window fitted, or cut in two if that would be quicker."""
        window, done, pace = course.pending[0], course.done, course.pace
        divisible = self._along is not None and window.length > _SHORTEST * self._whole.length
        limits = replace(self._limits, along=self._along if divisible else None)
        if window.length == self._whole.length:
            limits = replace(limits, enough=min(ROUGH, window.residual / max(gain, 5)))
        share = self._share(window) if target < ROUGH / 4 else 1.0
        wanted = max(min(target * share, window.residual / gain), pace.attainable)
        collocation = self._collocation(window, done)
        growth, model = GreedyEnrichment(collocation, self._task), window.model or self._first_model(collocation, done)
        fit = growth.fit(replace(model, base=base_after(self._base, done)), wanted, limits, keep)
        pace = replace(pace, stalls=pace.stalls + 1 if fit.outcome is Termination.STALLED else 0)
        rounded, diverged = fit.residual <= 30 * ROUNDING, fit.outcome is Termination.DIVERGED
        if fit.outcome is not Termination.MET:
            if divisible and pace.stalls <= 2 and not rounded:
                course = course.holding(None if diverged or fit.residual >= 10 * _HOPELESS else fit.model)
                return course.paced(replace(pace, stride=window.length / 2, wary=diverged)).cut()
            self.obstacle = RoundingLimit() if rounded else Stalled(self._explain(fit, window, divisible))
            if growth.missed_peaks and fit.residual > _HOPELESS:
                raise UnresolvedPeak(fit.worst)
            if fit.residual > _HOPELESS or (self._along and not divisible):
                raise self.obstacle
            pace = replace(pace, attainable=1.5 * fit.residual)
        if self._along:
            crowding, detail = len(fit.model.weights) / limits.comfortable, growth.detail(fit.model, self._along)
            pace = pace.onward(window.length, crowding, detail, fit.setbacks)
        fitted = replace(window, model=fit.model, residual=fit.residual, samples=self._samples(window, fit.model))
        return course.paced(pace).past(fitted, inf if rounded else window.residual / fit.residual)

    def _keep(self, memo: Memo, course: WindowSchedule, model: Model | None = None) -> None:
        """`model` is how far the fit of the next window has come."""
        scales = {name: vars(scale) for name, scale in self._scales.items()}
        state = {"scales": scales, "random": self._random.bit_generator.state}
        memo.keep(lambda: {**state, **(course.holding(model) if model else course).saved()})

    def _share(self, window: TimeWindow) -> float:
        """Of the target. Detail in the initial state that is not worth following is best dropped once, at the start."""
        return 1.0 if window.lower == self._whole.lower else _LATER

    def _part(self, window: TimeWindow) -> Statement:
        whole, along = self._statement, self._along
        return pieces.window(whole, along, window.lower, window.upper) if along else whole

    def _collocation(self, window: TimeWindow, done: tuple[TimeWindow, ...]) -> AdaptiveCollocation:
        # A solution that grows is held to its size so far: errors that are small beside its end may grow with it.
        scales = {n: replace(s, size=max(s.size, spread(n, [*done, window]))) for n, s in self._scales.items()}
        scales |= {pieces.earlier(name): replace(scale, size=0.0) for name, scale in scales.items()}
        residuals = Residuals(self._part(window), scales, self._task.device, layers=self._formulation.layers)
        return AdaptiveCollocation.of(
            self._formulation, residuals, self._random, not done or window.lower in self._edges
        )

    def _first_model(self, collocation: AdaptiveCollocation, done: tuple[TimeWindow, ...]) -> Model:
        start = InitialModels(self._formulation, collocation, base_after(self._base, done), self._task)
        if self._along and done and (before := done[-1].model):
            return start.after(before, self._part(done[-1]), self._along)
        return start.correcting(self._start.singularities) if self._start else start.first(self._ramp)

    def _samples(self, window: TimeWindow, model: Model) -> dict[str, Floats]:
        domain = {**self._statement.domain, **({self._along: (window.lower, window.upper)} if self._along else {})}
        angles = self._random.uniform(0, np.pi, (len(domain), 500))  # crowded at the ends, where transients hide
        points = {name: np.interp(np.cos(angle), (-1, 1), ends) for (name, ends), angle in zip(domain.items(), angles)}
        weights = np.sin(angles).prod(0)
        if self._statement.regions:
            rule = domain_of(self._statement).over(self._statement.space).scatter(2000, self._random)
            others = {name: np.resize(values, len(rule.weights)) for name, values in points.items()}
            points = others | {name: rule.points[:, [*domain].index(name)] for name in self._statement.space}
            spreads = np.sin(angles[[name not in self._statement.space for name in domain]]).prod(0)
            weights = rule.weights * np.resize(spreads, len(rule.weights))
        samples = {}
        for name, field in self._formulation.fields(model.fields).items():
            values = self._formulation.leverage(name) * field.at([points[c] for c in field.coordinates])
            samples[name] = np.stack([values, weights])
        return samples

    def _rescale(self) -> None:
        """Takes each field's size from the solution, where the statement's was far off and the solution shows it."""
        if self._rescaled:
            return
        scales, grown, self._rescaled = dict(self._scales), False, True
        for name, scale in scales.items():
            seen = spread(name, self._windows)
            grown |= seen > 3 * scale.size
            if 10 * self._worst * scale.size < seen < scale.size / 3:
                scales[name] = replace(scale, size=seen)
        if (scales != self._scales or grown) and not self._start:
            self._scales, windows = scales, self._windows
            self._windows = tuple(
                replace(window, residual=self._collocation(window, windows[:index]).measure(window.model))
                for index, window in enumerate(windows)
                if window.model
            )

    def _explain(self, fit: EnrichmentResult, window: TimeWindow, divisible: bool) -> str:
        where = f" from {self._along} = {window.lower:.6g} on" if self._along else ""
        if fit.residual == inf:
            return f"{fit.worst} has no finite value for the starting fields{where}. Give a 'guess' for which it has."
        if self._along and not divisible:
            return f"It could not get past {self._along} = {window.lower:.6g}, where the solution seems to blow up."
        said = f"Its residual stays at {fit.residual:.1e}{where}, most of it in {fit.worst}."
        if fit.residual <= _HOPELESS or not (fit.is_flat or fit.setbacks > _MANY_SETBACKS):
            return f"{said} The solution is too rough there for the {len(fit.model.weights)} units that it could place."
        if self._formulation.linear or self._along:
            return (
                f"{said} More units do not lower it. Either the solution is too rough for this network, as at a sharp "
                "tip, or the problem has no solution."
            )
        return f"{said} Newton's method finds no solution near its start, which a 'guess' would move."
