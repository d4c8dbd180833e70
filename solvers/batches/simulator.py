"""Runs for given values of the unknowns, by the quickest of the reference lowering's ways that fits."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pdsl.compiler.kernel import Array
from pdsl.compiler.orders import Unsupported
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.numerics.dormand_prince import TooStiff
from pdsl.solvers.base import Stalled, Task
from pdsl.solvers.batches.audit import solved_alone
from pdsl.solvers.batches.draws import Intervals
from pdsl.solvers.batches.layout import OutputLayout
from pdsl.solvers.batches.ode_audit import AuditVerdict, audit_runs
from pdsl.solvers.batches.ode_runs import ExplicitOdeRuns
from pdsl.solvers.batches.parameters import Tensors, extremes, some
from pdsl.solvers.batches.plan import batch_plan

if TYPE_CHECKING:
    from pdsl.solvers.batches.sampled_passes import SampledPasses  # it loads torch

_MORE_GROWTH = 2.0  # e-folds: the extreme runs cannot speak for one whose errors grow by this much more


class Simulator:
    """Call its methods within `explained`. Runs to be given out are `audited`; the trials of a search are not."""

    def __init__(self, statement: Statement, layout: OutputLayout, task: Task, audited: bool = False) -> None:
        self.statement = statement
        self.layout = layout
        self.task = task
        self.audited = audited
        self.plan = batch_plan(statement, [], tuple(statement.unknowns))
        self.explicit: ExplicitOdeRuns | None = None
        with suppress(Unsupported):
            self.explicit = ExplicitOdeRuns(self.plan, task)
        self._steps_explicitly = bool(self.explicit and self.explicit.march.start == layout.times[0])
        self._failure = ""
        self._on_grid: SampledPasses | None = None
        self._all: Tensors = {}

    @cached_property
    def intervals(self) -> Intervals:
        """Those of the coordinates, and what each field that an unknown function takes covers at the guesses."""
        found = dict(self.statement.domain)
        if names := {name for unknown in self.statement.unknowns.values() for name in unknown.of} - set(found):
            from pdsl.solvers.batches.passes import Passes

            passes = Passes(self.statement, self.plan, replace(self.task, tol=1e-3))
            passes.add_pilot(self.statement)
            for name in names:
                values = passes.pilots[0][1].fields[name].values
                margin = 0.05 * (np.ptp(values) or 1.0)
                found[name] = float(values.min() - margin), float(values.max() + margin)
        return found

    def expect(self, parameters: Mapping[str, Array]) -> None:
        """Hears of all the runs to come, of which the extreme ones shape a grid."""
        self._all = parameters
        self._on_grid = None

    def fill(self, parameters: Tensors, result: Floats, copies: int = 1) -> None:
        """Fills (runs, first frames, *places, fields), with NaN for a run that diverges.

        The runs may be several `copies` of a batch, one after another, whose differences are then smooth.
        """
        if self._steps_explicitly:
            with suppress(TooStiff):
                return self._fill_explicitly(parameters, result, copies)
        if not self._on_grid:
            from pdsl.solvers.batches.sampled_passes import SampledPasses

            sample = self._all or parameters
            self._on_grid = SampledPasses(self.statement, self.plan, self.task, self.layout, sample, self.audited)
        self._on_grid.fill(parameters, result)

    def stands_by(self, parameters: Tensors, values: Floats, runs: np.ndarray) -> bool:
        """Audits those of the runs that are extreme or least stable. If they fail, all must be made again.

        Runs on a grid have had their audit before they were made.
        """
        if not self._steps_explicitly:
            return True
        assert self.explicit
        growth = self.explicit.growth(parameters, self.layout.times, values, runs)
        chosen = extremes(some(parameters, runs))
        runs = runs[chosen + [int(growth.argmax())] * bool(growth.max() > growth[chosen].max() + _MORE_GROWTH)]
        finding = audit_runs(self.explicit, self.statement, self.layout, some(parameters, runs), values[runs])
        self._steps_explicitly = finding != AuditVerdict.WRONG
        return finding == AuditVerdict.SOUND

    @property
    def failure(self) -> str:
        """Why the last run that was solved alone and failed did so, if one has."""
        return self._on_grid.passes.failure if self._on_grid else self._failure

    def _fill_explicitly(self, parameters: Tensors, result: Floats, copies: int) -> None:
        assert self.explicit
        times = self.layout.times[: result.shape[1]]
        fields = self.layout.fields
        origins = np.full(len(result) // copies, times[0])
        by_copy = np.moveaxis(result.reshape(copies, -1, *result.shape[1:]), 0, -1)
        state = self.explicit.initial(parameters)
        doubtful = self.explicit.advance(parameters, state, origins, times - times[0], fields, by_copy)
        for run in np.flatnonzero(doubtful).tolist() if self.audited else ():
            if np.isfinite(result[run]).all():
                try:
                    solution = solved_alone(self.statement, parameters, run, self.task)
                    result[run] = np.transpose([solution.fields[name].on_grid([times]) for name in fields])
                except Stalled as failure:
                    result[run] = np.nan
                    self._failure = str(failure)
