"""Runs for given values of the unknowns, by the quickest of the reference lowering's ways that fits."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pdsl.compiler.grid.orders import Unsupported
from pdsl.compiler.kernel import Array
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.numerics.dormand_prince import TooStiff
from pdsl.solvers.base import Task
from pdsl.solvers.identifiers.draws import Intervals
from pdsl.solvers.identifiers.explicit import Explicit
from pdsl.solvers.identifiers.layout import Layout
from pdsl.solvers.reference.batch_parameters import Tensors
from pdsl.solvers.reference.batch_plan import batch_plan

if TYPE_CHECKING:
    from pdsl.solvers.identifiers.on_grid import OnGrid  # it loads torch


class Simulator:
    """Call its methods within `batch.explained`."""

    def __init__(self, statement: Statement, layout: Layout, task: Task) -> None:
        self.statement, self.layout, self.task = statement, layout, task
        self.plan = batch_plan(statement, [], tuple(statement.unknowns))
        self.explicit: Explicit | None = None
        with suppress(Unsupported):
            self.explicit = Explicit(self.plan, task)
        self._on_grid: OnGrid | None = None
        self._all: Tensors = {}

    @cached_property
    def intervals(self) -> Intervals:
        """Those of the coordinates, and what each field that an unknown function takes covers at the guesses."""
        found = dict(self.statement.domain)
        if names := {name for unknown in self.statement.unknowns.values() for name in unknown.of} - set(found):
            from pdsl.solvers.reference.batch_passes import Passes

            passes = Passes(self.statement, self.plan, replace(self.task, tol=1e-3))
            passes.add_pilot(self.statement)
            for name in names:
                values = passes.pilots[0][1].fields[name].values
                margin = 0.05 * (np.ptp(values) or 1.0)
                found[name] = float(values.min() - margin), float(values.max() + margin)
        return found

    def expect(self, parameters: Mapping[str, Array]) -> None:
        """Hears of all the runs to come, of which the extreme ones shape a grid."""
        self._all, self._on_grid = parameters, None

    def fill(self, parameters: Tensors, result: Floats, copies: int = 1) -> None:
        """Fills (runs, first frames, *places, fields), with NaN for a run that diverges.

        The runs may be several `copies` of a batch, one after another, whose differences are then smooth.
        """
        if self.explicit and self.explicit.march.start == self.layout.times[0]:
            times = self.layout.times[: result.shape[1]]
            origins = np.full(len(result) // copies, times[0])
            by_copy = np.moveaxis(result.reshape(copies, -1, *result.shape[1:]), 0, -1)
            state = self.explicit.initial(parameters)
            with suppress(TooStiff):
                return self.explicit.advance(parameters, state, origins, times - times[0], self.layout.fields, by_copy)
        if not self._on_grid:
            from pdsl.solvers.identifiers.on_grid import OnGrid

            self._on_grid = OnGrid(self.statement, self.plan, self.task, self.layout, self._all or parameters)
        self._on_grid.fill(parameters, result)
