"""Solves a statement with grown networks, in as many windows as it needs, and refines that solution on request."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import inf

import numpy as np

from pdsl.compiler.breaks import breaks
from pdsl.compiler.evaluation import inside
from pdsl.compiler.residuals import pieces
from pdsl.compiler.residuals.lowering import Residuals
from pdsl.compiler.residuals.rough import interface_factors
from pdsl.compiler.scales import Scale
from pdsl.fields.base import Floats
from pdsl.fields.formula import Formula
from pdsl.fields.network import NetworkField, Term
from pdsl.language.statement import Statement
from pdsl.language.symbols import Slot
from pdsl.results.work import Work
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.memo import Memo
from pdsl.solvers.neural.collocation import Collocation
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.growth import ROUGH, ROUNDING, Fit, Growth, Limits, Outcome
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.saving import restored_model, saved_model
from pdsl.solvers.neural.units import Layout

_SHORTEST = 1e-10  # window, as a share of the whole
_LATER = 0.25  # share of the target for the windows after the first
_MOST_CORRECTING = 1000  # units
_MOST_EDGES = 400  # windows that end at a break in the data
_MOST_SEEDED = 6  # features that get units from the start
_HOPELESS = 1e-2  # a residual above this is no solution at all


class Rounding(Stalled):
    def __init__(self) -> None:
        super().__init__("Its residual is down to rounding. Allow a looser tol.")


@dataclass(frozen=True)
class Window:
    """A stretch of the marching coordinate, or the whole problem. It has no model before its first fit."""

    lower: float
    upper: float
    model: Model | None = None
    residual: float = inf
    samples: Mapping[str, Floats] | None = None  # each field's values in its network's units, and their weights

    @property
    def length(self) -> float:
        return self.upper - self.lower

    def cut(self, place: float) -> "list[Window]":
        """The later part first, as a stack of pending windows wants them."""
        return [replace(self, lower=place), replace(self, upper=place)]


class March:
    """With a `start`, that model stays as it is, and what is grown corrects it. For `impatient`, see `Limits`.

    The problems of a `ramp`, each with the share of the data that it has, are solved first, one from the other.
    """

    def __init__(
        self,
        formulation: Formulation,
        task: Task,
        start: Model | None = None,
        impatient: bool = False,
        ramp: Sequence[tuple[float, Statement]] = (),
    ) -> None:
        statement = self._statement = formulation.statement
        self._formulation, self._task, self._start, self._scales = formulation, task, start, formulation.scales
        along = self._along = None if start else formulation.along
        self._random = np.random.default_rng([task.seed, bool(start)])
        empty = {name: NetworkField(own, self._scales[name].offset, ()) for name, own in statement.fields.items()}
        self._base = start.fields if start else empty
        self._ramp = ramp
        self._whole = Window(*statement.domain[along]) if along else Window(0.0, 1.0)
        self._edges = breaks(statement)[along] if along and len(breaks(statement)[along]) <= _MOST_EDGES else ()
        self._windows = [Window(*ends) for ends in pairwise((self._whole.lower, *self._edges, self._whole.upper))]
        self.linear = Residuals(statement, self._scales).linear
        limits = Limits.usual(len(statement.domain), len(statement.fields) * pieces.cell_count(formulation.joints))
        self._limits = replace(
            limits, most=min(limits.most, _MOST_CORRECTING) if start else limits.most, impatient=impatient
        )
        self.obstacle: Stalled | None = None  # why the last pass fell short of its target
        self.gain = 1.0  # the least factor by which the last pass lowered a window's residual

    @property
    def residual(self) -> float:
        return max(window.residual / self._share(window) for window in self._windows)

    @property
    def details(self) -> dict[str, float]:
        units = sum(len(window.model.weights) for window in self._windows if window.model)
        return {"units": units, "windows": len(self._windows), "residual": self.residual}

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
        terms = tuple((name, term) for name, field in self.fields().items() for term in field.terms)
        found = tuple(item for window in self._windows if window.model for item in window.model.singularities)
        edges = tuple(window.lower for window in self._windows[1:])
        return Model(self._base, terms, found), {self._along: edges} if self._along and edges else {}, self._scales

    def refine(self, target: float, gain: float, memo: Memo | None = None) -> None:
        """Brings the residual of every window below the target, and down by the gain at least."""
        pending, done = self._windows[::-1], list[Window]()
        self.obstacle, self.gain = None, inf
        stride, stalls, attainable = self._whole.length / (1 if self.linear else 4), 0, ROUNDING / 10
        memo = memo or Memo()
        if memo.saved:
            done, pending = self._restored(memo.saved)
            stride, stalls, attainable = memo.saved["pace"]
        while True:
            keep = partial(self._keep, memo, [*done], [*pending], (stride, stalls, attainable))
            keep(None)
            if not pending:
                break
            window = pending.pop()
            if self._along and not window.model and window.length > 1.3 * stride:
                pending += window.cut(window.lower + stride)
                continue
            divisible = self._along is not None and window.length > _SHORTEST * self._whole.length
            limits = replace(self._limits, along=self._along if divisible else None)
            if window.length == self._whole.length:
                limits = replace(limits, enough=min(ROUGH, window.residual / max(gain, 5)))
            share = self._share(window) if target < ROUGH else 1.0
            wanted = max(min(target * share, window.residual / gain), attainable)
            collocation = self._collocation(window, done)
            growth = Growth(collocation, self._task)
            model = window.model or self._with_interfaces(collocation, self._first_model(collocation, window, done))
            fit = growth.fit(replace(model, base=self._base_after(done)), wanted, limits, keep)
            stalls = stalls + 1 if fit.outcome is Outcome.STALLED else 0
            rounded = fit.residual <= 30 * ROUNDING
            if fit.outcome is not Outcome.MET and divisible and stalls <= 2 and not rounded:
                usable = fit.outcome is not Outcome.DIVERGED and fit.residual < 10 * _HOPELESS
                stride = window.length / 2
                pending += replace(window, model=fit.model if usable else None).cut(window.lower + stride)
                continue
            if fit.outcome is not Outcome.MET:
                self.obstacle = Rounding() if rounded else Stalled(self._explain(fit, window, divisible))
                attainable = 1.5 * fit.residual
                if fit.residual > _HOPELESS or (self._along and not divisible):
                    raise self.obstacle
            self.gain = self.gain if rounded else min(self.gain, window.residual / fit.residual)
            done.append(
                replace(window, model=fit.model, residual=fit.residual, samples=self._samples(window, fit.model))
            )
            if self._along:
                crowding, detail = len(fit.model.weights) / limits.comfortable, growth.detail(fit.model, self._along)
                stride = window.length * (
                    2 if crowding < 0.45 or detail < 1 else 1 if crowding < 0.8 or detail < 2 else 0.7
                )
        self._windows = done
        self._rescale()

    def _keep(
        self, memo: Memo, done: list[Window], pending: list[Window], pace: tuple[float, ...], model: Model | None
    ) -> None:
        """`model` is how far the fit of the next pending window has come."""
        windows = [*done, replace(pending[-1], model=model), *pending[-2::-1]] if model else done + pending[::-1]
        scales = {name: vars(scale) for name, scale in self._scales.items()}
        state = {"done": len(done), "pace": pace, "gain": self.gain, "scales": scales}
        state["random"] = self._random.bit_generator.state
        memo.keep(lambda: state | {"windows": [vars(w) | {"model": w.model and saved_model(w.model)} for w in windows]})

    def _restored(self, saved: Work) -> tuple[list[Window], list[Window]]:
        """The windows that are done, and the stack of the others."""
        self.gain, self._random.bit_generator.state = saved["gain"], saved["random"]
        self._scales = {name: Scale(**scale) for name, scale in saved["scales"].items()}
        windows: list[Window] = []
        for window in saved["windows"]:
            model = window["model"] and restored_model(window["model"], self._base_after(windows), self._task.device)
            windows.append(Window(**window | {"model": model}))
        return windows[: saved["done"]], windows[saved["done"] :][::-1]

    def _base_after(self, done: list[Window]) -> dict[str, NetworkField]:
        before = done[-1].model if done else None
        return {**self._base, **{pieces.earlier(name): before.fields[name] for name in self._base if before}}

    def _share(self, window: Window) -> float:
        """Of the target. Detail in the initial state that is not worth following is best dropped once, at the start."""
        return 1.0 if window.lower == self._whole.lower else _LATER

    def _part(self, window: Window) -> Statement:
        whole, along = self._statement, self._along
        return pieces.window(whole, along, window.lower, window.upper) if along else whole

    def _collocation(self, window: Window, done: list[Window]) -> Collocation:
        # A solution that grows is held to its size so far: errors that are small beside its end may grow with it.
        scales = {n: replace(s, size=max(s.size, _spread(n, [*done, window]))) for n, s in self._scales.items()}
        scales |= {pieces.earlier(name): replace(scale, size=0.0) for name, scale in scales.items()}
        residuals = Residuals(self._part(window), scales, self._task.device)
        return Collocation.of(self._formulation, residuals, self._random, not done or window.lower in self._edges)

    def _first_model(self, collocation: Collocation, window: Window, done: list[Window]) -> Model:
        """The previous window's units holding its final state, or a few near the guess."""
        statement, device = collocation.statement, self._task.device
        before, base = done[-1].model if done else None, self._base_after(done)

        def growth(imitation: Statement) -> Growth:
            return Growth(
                Collocation(Residuals(imitation, collocation.residuals.scales, device), self._random), self._task
            )

        if before and self._along:
            part = self._part(done[-1])
            terms = [
                (name, collocation.layout(name, term).moved_from(Layout(part, name, term.cell, device), term))
                for name, term in before.terms
                if term.factor is None
            ]
            held = {name: Slot(pieces.earlier(name), (), ((self._along, window.lower),)).symbol for name in self._base}
            model = Model(base, tuple(terms))
            return model if self.linear else growth(pieces.imitation(statement, held)).solved(model, 1e-3)
        terms, features = [], self._formulation.features
        for name, own in statement.fields.items():
            for cell in pieces.cells(self._formulation.joints, own):
                layout = Layout(statement, name, cell, device)
                units = layout.initial(self._random).joined(layout.toward(features[:_MOST_SEEDED]))
                terms.append((name, Term(units, None, cell)))
        model = Model(base, tuple(terms), self._start.singularities if self._start else ())
        if self._formulation.start and not (self.linear or self._start):
            guessing = replace(self._formulation.start, domain=statement.domain)
            return growth(guessing).fit(model, 1e-2, Limits(200 * len(terms))).model
        for share, milder in self._ramp:
            fit = growth(milder).fit(model, share * ROUGH, Limits(200 * len(terms)))
            if fit.outcome is not Outcome.MET:
                raise Stalled(f"It found no solution with {share:.1%} of the problem's data.")
            model = fit.model
        return model

    def _with_interfaces(self, collocation: Collocation, model: Model) -> Model:
        statement = self._statement
        added = [
            (name, Term(collocation.layout(name, term).constant(), Formula(statement, factor, own), term.cell))
            for name, own in statement.fields.items()
            for factor in interface_factors(statement, name)
            for owner, term in model.terms
            if owner == name
        ]
        return model.with_terms([*model.terms, *added])

    def _samples(self, window: Window, model: Model) -> dict[str, Floats]:
        domain = {**self._statement.domain, **({self._along: (window.lower, window.upper)} if self._along else {})}
        angles = self._random.uniform(0, np.pi, (len(domain), 500))  # crowded at the ends, where transients hide
        points = {name: np.interp(np.cos(angle), (-1, 1), ends) for (name, ends), angle in zip(domain.items(), angles)}
        kept, weights = inside(self._statement, points), np.sin(angles).prod(0)
        samples = {}
        for name, field in self._formulation.fields(model.fields).items():
            values = self._formulation.leverage(name) * field.at([points[c][kept] for c in field.coordinates])
            samples[name] = np.stack([values, weights[kept]])
        return samples

    def _rescale(self) -> None:
        """Takes each field's size from the solution, where the statement's was far off and the solution shows it."""
        scales, grown = dict(self._scales), False
        for name, scale in scales.items():
            spread = _spread(name, self._windows)
            grown |= spread > 3 * scale.size
            if 10 * self.residual * scale.size < spread < scale.size / 3:
                scales[name] = replace(scale, size=spread)
        if (scales != self._scales or grown) and not self._start:
            self._scales = scales
            for index, window in enumerate(self._windows):
                assert window.model
                residual = self._collocation(window, self._windows[:index]).measure(window.model)
                self._windows[index] = replace(window, residual=residual)

    def _explain(self, fit: Fit, window: Window, divisible: bool) -> str:
        where = f" from {self._along} = {window.lower:.6g} on" if self._along else ""
        if fit.residual == inf:
            return f"{fit.worst} has no finite value for the starting fields{where}. Give a 'guess' for which it has."
        if self._along and not divisible:
            return f"It could not get past {self._along} = {window.lower:.6g}, where the solution seems to blow up."
        said = f"Its residual stays at {fit.residual:.1e}{where}, most of it in {fit.worst}."
        if fit.residual <= _HOPELESS:
            return (
                f"{said} The solution may be too rough for this tol, or there may be no solution. Allow a looser tol."
            )
        remedy = "" if self.linear or self._along else ", or none near the start, which a 'guess' would move"
        return f"{said} The problem may have no solution{remedy}, or one too rough for a network."


def _spread(name: str, windows: list[Window]) -> float:
    """The field's RMS deviation over those of the windows that have been solved."""
    solved = [window.samples[name] * [[1], [window.length]] for window in windows if window.samples]
    values, weights = np.concatenate([np.empty((2, 0)), *solved], 1)
    if not weights.any():
        return 0.0
    return float(np.sqrt(np.average((values - np.average(values, weights=weights)) ** 2, weights=weights)))
