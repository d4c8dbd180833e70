"""Finite volumes on one grid, as the shared passes, fits and batches see them.

A pass is one march over the whole span on one grid. A pilot is a first, coarse pass, which shows the fields' scales and
where a grid should be finest. A grading lists places between which there are equally many cells.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from pdsl.compiler.conservation.cells import CellGrid, cell_grid, least_counts
from pdsl.compiler.conservation.diffusion import DiffusionScheme, diffusion_scheme
from pdsl.compiler.conservation.form import ConservationForm, conservation_form
from pdsl.compiler.conservation.muscl import MusclScheme, muscl_scheme
from pdsl.fields.base import Field, Floats
from pdsl.language.statement import TIME, Statement
from pdsl.results.measure import differences
from pdsl.results.work import Work
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.discretisation.fully_discrete import FullyDiscreteScheme, SchemeResult
from pdsl.solvers.finite_volumes.audit import audit_volumes
from pdsl.solvers.finite_volumes.explicit import ExplicitMarch
from pdsl.solvers.finite_volumes.implicit import ImplicitMarch
from pdsl.solvers.finite_volumes.march import MarchFailure, PassSettings
from pdsl.solvers.refinement.uniform import RATIOS

_FIRST_CELLS = {1: 40, 2: 20, 3: 10}  # along each axis; round numbers put faces where users put jumps
_MOST_ASPECT = 4.0  # by which an axis gets more cells than that, or fewer, for its length
_ORDER_AT_A_CONTACT = 0.8  # the most for linear waves, whose jumps spread over ever more cells
# Of tol: how far the record of an explicit pass may be from its values, along one axis and along more. There a curved
# shock leaves ripples, which a closer record would spend most of the time and the memory on.
_RECORDED = (0.04, 0.2)
# Times that, for a pass before the last. If two records were equally rough, their difference would not show it.
_EARLIER_SLACK = (4.0, 2.0)
_PILOTS = 2  # of an implicit scheme, each on a grid that the last has graded
_EVEN_SHARE = 0.25  # of the cells of a graded axis, which are spread evenly
_GRADING_TIMES = 24
_BYTES_A_CELL = {"explicit": 8, "implicit": 24}  # for each array of the loops


def scheme_for(form: ConservationForm) -> MusclScheme | DiffusionScheme:
    """The loops of the form's scheme. Raises Unsupported if it cannot be lowered."""
    return diffusion_scheme(form) if form.has_diffusion else muscl_scheme(form)


def first_counts(statement: Statement, cells: int | None) -> list[int]:
    """The cells of the first grid along each axis, about `cells` if given. The third resolves the data's features."""
    axes = len(statement.space)
    first = _FIRST_CELLS[axes]
    lengths = np.array([statement.length(name) for name in statement.space])
    shares = lengths / np.exp(np.log(lengths).mean()) if statement.system == "cartesian" else np.ones(axes)
    counts = (cells or first) * shares.clip(_MOST_ASPECT**-0.5, _MOST_ASPECT**0.5)
    needed = np.array(least_counts(statement)) / RATIOS[axes][0] ** 2
    return [
        int(first * math.ceil(need / first) if need > count else round(count)) for count, need in zip(counts, needed)
    ]


@dataclass(frozen=True, eq=False)
class CellAverages(FullyDiscreteScheme):
    """Balance laws on a grid that has `refinement` times the first one's `counts` of cells.

    `compiled` and `memory_gb` are the options of `FiniteVolumes`. `scales` has those of the fields, once a pass has
    shown them. `slack` is a factor on the error that the record may add.
    """

    form: ConservationForm
    tol: float
    compiled: bool | None
    memory_gb: float
    counts: Sequence[int]
    refinement: float = 1.0
    gradings: Sequence[Floats] | None = None
    scales: Mapping[str, float] = field(default_factory=dict)
    slack: float = 1.0

    @property
    def statement(self) -> Statement:
        return self.form.statement

    @cached_property
    def loops(self) -> MusclScheme | DiffusionScheme:
        return scheme_for(self.form)

    @cached_property
    def grid(self) -> CellGrid:
        return cell_grid(self.statement, [round(count * self.refinement) for count in self.counts], self.gradings)

    @property
    def size(self) -> int:
        return round(len(self.form.laws) * math.prod(count * self.refinement for count in self.counts))

    @property
    def has_linear_waves(self) -> bool:
        return isinstance(self.loops, MusclScheme) and self.loops.system.is_linear

    @property
    def highest_order(self) -> float:
        """One, since at a front the mean error falls only like the cells' width."""
        return _ORDER_AT_A_CONTACT if self.has_linear_waves else 1.0

    @property
    def _recorded(self) -> float:
        """The relative error that the record may add. An implicit pass keeps all, so that its fluxes can be read."""
        return 0.0 if self.form.has_diffusion else self.slack * _RECORDED[len(self.counts) > 1] * self.tol

    @property
    def model_error(self) -> float:
        """The mean error of the record, which is half of the most."""
        return self._recorded / 2

    @property
    def details(self) -> Mapping[str, Any]:
        return {"cells": list(self.grid.counts)}

    def march(self, task: Task) -> SchemeResult:
        form, loops = self.form, self.loops
        bytes_a_cell = len(loops.program.arrays) * _BYTES_A_CELL["implicit" if form.has_diffusion else "explicit"]
        if (needed := bytes_a_cell * self.size / len(form.laws) / 1e9) > self.memory_gb:
            raise Stalled(f"A finer grid would need {needed:.3g} GB, beyond its {self.memory_gb:.3g}.")
        allowances = {name: self._recorded * self.scales.get(name, 0.0) for name in form.fields}
        settings = PassSettings(
            self.grid, self.refinement, allowances, self.scales, task, self.compiled, self.memory_gb
        )
        with np.errstate(all="ignore"):
            march = (
                ImplicitMarch(loops, settings) if isinstance(loops, DiffusionScheme) else ExplicitMarch(loops, settings)
            )
            result = march.run()
        details = {"loops": result.back_end, "imbalance": max(result.imbalances.values(), default=None)}
        notes = (*(reading[0].lower() + reading[1:-1] for reading in form.readings), *result.notes)
        return SchemeResult(result.fields, result.steps, details, notes, partial(audit_volumes, form, result))

    def refined_by(self, ratio: float, scales: Mapping[str, float]) -> Self:
        """Refines to a whole multiple of half the first grid, which keeps faces at round places."""
        return replace(self, refinement=math.ceil(2 * ratio * self.refinement) / 2, scales=scales or self.scales)

    def for_pass(self, may_be_last: bool) -> Self:
        """A pass that may be the last keeps a closer record than the one before it."""
        earlier = _EARLIER_SLACK[len(self.counts) > 1]
        return replace(self, slack=self.slack / earlier if may_be_last else earlier)

    def at_values(self, statement: Statement) -> Self:
        """A grading is stretched with its axis, if the values move that one's ends."""
        gradings = self.gradings and [
            np.interp(places, places[[0, -1]], statement.domain[name])
            for places, name in zip(self.gradings, statement.space)
        ]
        return replace(self, form=conservation_form(statement), gradings=gradings)

    def saved(self) -> Work:
        return {"refinement": self.refinement, "gradings": self.gradings, "scales": self.scales, "slack": self.slack}

    def restored(self, saved: Work) -> Self:
        return replace(self, **saved)

    def piloted(self, task: Task) -> Self:
        """Grades the grid of an implicit scheme. An explicit one's steps would shrink with its finest cell."""
        found = self
        for _ in range(_PILOTS if self.form.has_diffusion else 0):
            try:
                fields = found.march(task).fields
            except MarchFailure:
                break
            found = replace(found, scales=differences(self.statement, fields, fields)[1])
            found = replace(found, gradings=[found._grading(fields, axis) for axis in range(len(self.counts))])
        return found

    def _grading(self, fields: Mapping[str, Field], axis: int) -> Floats:
        """Places between which to put equally many cells. The root of the mean slope minimises a first-order error."""
        statement, grid = self.statement, self.grid
        name = statement.space[axis]
        nodes = grid.nodes(axis)
        if grid.is_periodic(axis):
            return nodes[[0, -1]]
        lines = {own: grid.nodes(index) for index, own in enumerate(statement.space)}
        lines[TIME] = np.linspace(*statement.domain[TIME], _GRADING_TIMES + 1)[1:]
        position = statement.coordinates.index(name)
        slopes = np.zeros(len(nodes) - 1)
        for own, solved in fields.items():
            values = np.moveaxis(solved.on_grid([lines[key] for key in statement.coordinates]), position, 0)
            slopes += np.abs(np.diff(values, axis=0)).reshape(len(slopes), -1).mean(axis=1) / self.scales[own]
        densities = np.sqrt(slopes / np.diff(nodes))
        # A front may be a cell or two from where so coarse a grid has it.
        padded = np.pad(densities, 2, "edge")
        densities = np.maximum(densities, np.convolve(padded, np.ones(5) / 5, "valid"))
        weights = densities * np.diff(nodes)
        shares = _EVEN_SHARE * np.diff(nodes) / np.ptp(nodes) + (1 - _EVEN_SHARE) * weights / (weights.sum() or np.inf)
        marks = np.append(0, np.cumsum(shares)) / shares.sum()
        return np.interp(np.linspace(0, 1, self.counts[axis] + 1), marks, nodes)
