"""Passes on ever finer grids, and the error of each from the order at which their differences fall.

At a shock the mean absolute error falls like the cells' width, and at a contact more slowly. So the order is observed
from three grids, and is never taken for more than one. The estimate is Roache's grid convergence index (Verification
and Validation in Computational Science and Engineering, Hermosa, 1998, chapter 5).

A pass is one march over the whole span on one grid. Its refinement is how many times finer it is than the first. A
change is the relative difference between the fields of two successive passes. A pilot is a first, coarse pass, which
shows the fields' scales and where a grid should be finest.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.optimize import brentq

from pdsl.compiler.conservation.cells import CellGrid, cell_grid, least_counts
from pdsl.compiler.conservation.diffusion import DiffusionScheme, diffusion_scheme
from pdsl.compiler.conservation.form import ConservationForm
from pdsl.compiler.conservation.muscl import MusclScheme, muscl_scheme
from pdsl.fields.base import Field, Floats
from pdsl.language.errors import ConvergenceError
from pdsl.language.statement import TIME
from pdsl.results.measure import differences
from pdsl.results.work import Work
from pdsl.solvers.advice import looser_tol
from pdsl.solvers.base import Candidate, Candidates, Comparison, Stalled, Task
from pdsl.solvers.finite_volumes.audit import audit_volumes
from pdsl.solvers.finite_volumes.explicit import ExplicitMarch
from pdsl.solvers.finite_volumes.implicit import ImplicitMarch
from pdsl.solvers.finite_volumes.march import MarchFailure, PassSettings, VolumePass

_FIRST_CELLS = {1: 40, 2: 20, 3: 10}  # along each axis; round numbers put faces where users put jumps
_MOST_ASPECT = 4.0  # by which an axis gets more cells than that, or fewer, for its length
_RATIOS = {1: (2.0, 4.0), 2: (1.6, 3.0), 3: (1.5, 2.0)}  # from one pass to the next: the least and the most
_SAFETY = 1.25  # Roache's factor for an order that is observed
_ORDERS = (0.25, 1.0)  # the least and the most that are believed
_ORDER_AT_A_CONTACT = 0.8  # the most for linear waves, whose jumps spread over ever more cells
_AIM = 0.85  # of tol, for the pass that should be the last
# Of tol: how far the record of an explicit pass may be from its values, along one axis and along more. There a curved
# shock leaves ripples, which a closer record would spend most of the time and the memory on.
_RECORDED = (0.04, 0.2)
_NOISE = 1e-9  # changes below it are rounding, and show no order
_PILOTS = 2  # of an implicit scheme, each on a grid that the last has graded
_EVEN_SHARE = 0.25  # of the cells of a graded axis, which are spread evenly
_GRADING_TIMES = 24
_SAME_ENDING = 0.05  # of the span: passes that fail this close together show the solution's own end
_MOST_FAILURES = 4
_MOST_PASSES = 16
_MOST_UPDATES = 1e13  # of cells in one pass, which would take days
_BYTES_A_CELL = {"explicit": 8, "implicit": 24}  # for each array of the loops


@dataclass(frozen=True)
class VolumeOptions:
    """The user's options, as `FiniteVolumes` describes them."""

    cells: int | None
    compiled: bool | None
    memory_gb: float


@dataclass(frozen=True)
class Resolution:
    """All that is needed to make a pass again for other values of the parameters."""

    counts: list[int]
    gradings: list[Floats] | None
    scales: dict[str, float]
    refinement: float


def scheme_for(form: ConservationForm) -> MusclScheme | DiffusionScheme:
    """The loops of the form's scheme. Raises Unsupported if it cannot be lowered."""
    return diffusion_scheme(form) if form.has_diffusion else muscl_scheme(form)


def observed_order(refinements: Sequence[float], changes: Sequence[float]) -> float:
    """The order p at which errors fall, if they are C / refinement^p on three grids with these two changes."""
    if changes[1] < _NOISE:
        return _ORDERS[1]

    def excess(order: float) -> float:
        first, second, third = (refinement**-order for refinement in refinements)
        return (second - third) * changes[0] - (first - second) * changes[1]

    if excess(_ORDERS[1]) >= 0:
        return _ORDERS[1]
    return _ORDERS[0] if excess(_ORDERS[0]) <= 0 else float(brentq(excess, *_ORDERS))


class VolumePasses:
    """The passes of one solve. `refinements` and `changes` are those since the pilots, or since the last failure."""

    def __init__(self, form: ConservationForm, options: VolumeOptions, task: Task) -> None:
        self.form = form
        self.statement = form.statement
        self.options = options
        self.task = task
        self.scheme = scheme_for(form)
        self.ratios = _RATIOS[len(self.statement.space)]
        self.counts = self._first_counts()
        self.gradings: list[Floats] | None = None
        self.scales: dict[str, float] = {}
        self.refinements: list[float] = []
        self.changes: list[dict[str, float]] = []
        self.previous: Mapping[str, Field] | None = None
        self.order = _ORDERS[1]
        self.estimate = math.inf  # of the last pass
        self.best = math.inf  # of the driver's estimates
        self.earlier_scales = self.scales  # those that the last pass was made with

    def _first_counts(self) -> list[int]:
        """The cells of the first grid along each axis. Those of the third resolve every feature of the data."""
        statement = self.statement
        first = _FIRST_CELLS[len(statement.space)]
        lengths = np.array([statement.length(name) for name in statement.space])
        shares = lengths / np.exp(np.log(lengths).mean()) if statement.system == "cartesian" else np.ones(len(lengths))
        counts = (self.options.cells or first) * shares.clip(_MOST_ASPECT**-0.5, _MOST_ASPECT**0.5)
        needed = np.array(least_counts(statement)) / self.ratios[0] ** 2
        return [
            int(first * math.ceil(need / first) if need > count else round(count))
            for count, need in zip(counts, needed)
        ]

    def grid(self, refinement: float) -> CellGrid:
        return cell_grid(self.statement, [round(count * refinement) for count in self.counts], self.gradings)

    def solve(self, refinement: float, grid: CellGrid | None = None) -> VolumePass:
        """One pass. Raises MarchFailure if it cannot get through, and Stalled if it would not fit in memory."""
        options = self.options
        arrays = len(self.scheme.program.arrays) * _BYTES_A_CELL["implicit" if self.form.has_diffusion else "explicit"]
        if (needed := arrays * math.prod(count * refinement for count in self.counts) / 1e9) > options.memory_gb:
            raise Stalled(
                f"A finer grid would need {needed:.3g} GB, beyond its {options.memory_gb:.3g}.{looser_tol(self.best)}"
            )
        allowances = {name: self.margin * self.scales.get(name, 0.0) for name in self.form.fields}
        grid = grid or self.grid(refinement)
        settings = PassSettings(
            grid, refinement, allowances, self.scales, self.task, options.compiled, options.memory_gb
        )
        with np.errstate(all="ignore"):
            if isinstance(self.scheme, DiffusionScheme):
                return ImplicitMarch(self.scheme, settings).run()
            return ExplicitMarch(self.scheme, settings).run()

    @property
    def margin(self) -> float:
        """The relative error that the record adds. An implicit pass keeps all, so that its fluxes can be read."""
        return 0.0 if self.form.has_diffusion else _RECORDED[len(self.counts) > 1] * self.task.tol

    def pilot(self) -> None:
        """Grades the grids of an implicit scheme toward where its solution varies."""
        for _ in range(_PILOTS if self.form.has_diffusion else 0):
            try:
                result = self.solve(1.0)
            except MarchFailure:
                return
            self.scales = differences(self.statement, result.fields, result.fields)[1]
            self.gradings = [self._grading(result, axis) for axis in range(len(self.counts))]

    def _grading(self, result: VolumePass, axis: int) -> Floats:
        """Places between which to put equally many cells. The root of the mean slope minimises a first-order error."""
        statement, grid = self.statement, result.grid
        name = statement.space[axis]
        nodes = grid.nodes(axis)
        if grid.is_periodic(axis):
            return nodes[[0, -1]]
        lines = {own: grid.nodes(index) for index, own in enumerate(statement.space)}
        lines[TIME] = np.linspace(*statement.domain[TIME], _GRADING_TIMES + 1)[1:]
        position = statement.coordinates.index(name)
        slopes = np.zeros(len(nodes) - 1)
        for own, field in result.fields.items():
            values = np.moveaxis(field.on_grid([lines[key] for key in statement.coordinates]), position, 0)
            slopes += np.abs(np.diff(values, axis=0)).reshape(len(slopes), -1).mean(axis=1) / self.scales[own]
        densities = np.sqrt(slopes / np.diff(nodes))
        # A front may be a cell or two from where so coarse a grid has it.
        padded = np.pad(densities, 2, "edge")
        densities = np.maximum(densities, np.convolve(padded, np.ones(5) / 5, "valid"))
        weights = densities * np.diff(nodes)
        shares = _EVEN_SHARE * np.diff(nodes) / np.ptp(nodes) + (1 - _EVEN_SHARE) * weights / (weights.sum() or np.inf)
        marks = np.append(0, np.cumsum(shares)) / shares.sum()
        return np.interp(np.linspace(0, 1, self.counts[axis] + 1), marks, nodes)

    def candidates(self) -> Candidates:
        """Yields the answer of each pass from the third on."""
        if self.task.memo.saved:
            self._restore(self.task.memo.saved)
        else:
            self.pilot()
        refinement = self._next(self.estimate) if self.refinements else 1.0
        failures: list[MarchFailure] = []
        for _ in range(_MOST_PASSES):
            try:
                result = self.solve(refinement)
            except MarchFailure as failure:
                failures.append(failure)
                self._judge_failures(failures)
                self.refinements, self.changes, self.previous = [], [], None
                refinement *= self.ratios[0]
                continue
            estimate = math.inf
            comparison = self.compare(result, refinement)
            self.task.memo.keep(partial(dict, self._saved()))
            if comparison:
                estimate = yield self._candidate(result, comparison)
                self.best = min(self.best, estimate)
            refinement = self._next(estimate)
            self._check_cost(result, estimate)
        raise Stalled(f"Its answers do not settle as the grid is refined.{looser_tol(self.best)}")

    def until_estimated(self) -> tuple[Mapping[str, Field], Resolution]:
        """The first pass whose estimate is within tol, without an audit, and how to repeat it."""
        candidates = self.candidates()
        candidate = next(candidates)
        while self.estimate > self.task.tol:
            candidate = candidates.send(self.estimate)
        return candidate.fields, Resolution(self.counts, self.gradings, self.earlier_scales, self.refinements[-1])

    def repeat(self, resolution: Resolution) -> Mapping[str, Field]:
        """The fields of one pass at a resolution that was found for other values of the parameters."""
        self.counts = resolution.counts
        self.gradings = resolution.gradings
        self.scales = resolution.scales
        return self.solve(resolution.refinement).fields

    def compare(self, result: VolumePass, refinement: float) -> Comparison | None:
        """Takes note of a pass, and says how to estimate its error. None before the third."""
        earlier, self.previous = self.previous, result.fields
        self.refinements.append(refinement)
        self.earlier_scales = self.scales
        changes, self.scales = differences(self.statement, result.fields, earlier or result.fields)
        if earlier:
            self.changes.append(changes)
        if earlier is None or len(self.changes) < 2:
            return None
        before, last = self.changes[-2:]
        most = (
            _ORDER_AT_A_CONTACT if isinstance(self.scheme, MusclScheme) and self.scheme.system.is_linear else _ORDERS[1]
        )
        orders = {name: min(observed_order(self.refinements[-3:], (before[name], last[name])), most) for name in last}
        ratio = self.refinements[-1] / self.refinements[-2]
        # Two passes may agree by chance, so a change is never believed to have fallen faster than at second order.
        expected = {name: before[name] / max(ratio, self.refinements[-2] / self.refinements[-3]) ** 2 for name in last}
        errors = {name: _SAFETY * max(last[name], expected[name]) / (ratio ** orders[name] - 1) for name in last}
        worst = max(errors, key=lambda name: errors[name])
        self.order = orders[worst]
        factor = _SAFETY / (ratio**self.order - 1)
        margin = self.margin / 2 + max(errors[worst] - factor * max(last.values()), 0.0)
        self.estimate = factor * max(last.values()) + margin
        how = f"solutions on two coarser grids, whose differences fall at order {self.order:.2g}"
        return Comparison(earlier, how, factor, margin)

    def _candidate(self, result: VolumePass, comparison: Comparison) -> Candidate:
        details = {
            "cells": list(result.grid.counts),
            "steps": result.steps,
            "order": self.order,
            "loops": result.back_end,
            "imbalance": max(result.imbalances.values(), default=None),
        }
        notes = (*(reading[0].lower() + reading[1:-1] for reading in self.form.readings), *result.notes)
        return Candidate(
            result.fields, lambda: comparison, details, notes, audit=partial(audit_volumes, self.form, result)
        )

    def _next(self, estimate: float) -> float:
        """The next refinement: the first of as few equal ratios as should reach tol."""
        least, most = self.ratios
        ratio = least
        if self.task.tol < estimate < math.inf:
            needed = (estimate / (_AIM * self.task.tol)) ** (1 / max(self.order, 0.6))
            ratio = max(needed ** (1 / math.ceil(math.log(needed) / math.log(most))), least)
        # Whole multiples of half the first grid keep faces at round places.
        return math.ceil(2 * ratio * self.refinements[-1]) / 2

    def _check_cost(self, result: VolumePass, estimate: float) -> None:
        """Raises Stalled if a pass that is already fine shows that tol is out of reach."""
        if len(self.changes) > 3 and self.task.tol < estimate < math.inf:
            growth = (estimate / self.task.tol) ** ((len(self.counts) + 1) / (2.0 if self.order == 1 else 1.0))
            if math.prod(result.grid.counts) * result.steps * growth > _MOST_UPDATES:
                raise Stalled(f"A grid that is fine enough would take days.{looser_tol(self.best)}")

    def _judge_failures(self, failures: Sequence[MarchFailure]) -> None:
        """Raises once passes agree on where the solution ends, or too many have failed."""
        last = failures[-1]
        agree = len(failures) > 1 and abs(last.time - failures[-2].time) <= _SAME_ENDING * self.statement.length(TIME)
        if agree or len(failures) == _MOST_FAILURES:
            raise ConvergenceError(f"fv cannot continue the solution past t = {last.time:.4g}: there {last}.")

    def _saved(self) -> Work:
        """The state between two passes as plain data, for a checkpoint."""
        names = ("gradings", "scales", "previous", "order", "estimate", "best")
        return {name: getattr(self, name) for name in names} | {
            "refinements": [*self.refinements],
            "changes": [*self.changes],
        }

    def _restore(self, saved: Work) -> None:
        for name in self._saved():
            setattr(self, name, saved[name])
        self.refinements, self.changes = list(self.refinements), list(self.changes)
