"""Runs for given values of the unknowns, by the quickest way that fits: explicit steps for ODEs, or else as batches.

A run is the solution for one set of parameter values. An extreme run has the least or the greatest of some unknown. A
frame is the values at one output time. The audit compares a few runs with checked solves of their own. An e-fold is
growth by a factor of e.
"""

from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from pdsl import defaults
from pdsl.compiler.orders import Unsupported
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.numerics.dormand_prince import TooStiff
from pdsl.results.measure import quadrature
from pdsl.solvers.base import Solver, Stalled, Task
from pdsl.solvers.batches.draws import Intervals
from pdsl.solvers.batches.layout import OutputLayout
from pdsl.solvers.batches.ode_audit import AuditVerdict, audit_runs
from pdsl.solvers.batches.ode_runs import ExplicitOdeRuns
from pdsl.solvers.batches.parameters import RunParameters, extreme_runs, run_count, select_runs
from pdsl.solvers.batches.sampled_passes import SampledPasses
from pdsl.solvers.batches.sharing import over_all_ranges
from pdsl.solvers.batches.solver import BatchSolver
from pdsl.solvers.classical import ClassicalSolver
from pdsl.solvers.solving import solve

_MORE_GROWTH = 2.0  # e-folds: the extreme runs cannot speak for one whose errors grow by this much more
_RANGE_TOL = 1e-3  # of the solve that shows what a field covers
_RANGE_MARGIN = 0.05  # of that range, added at either end for the runs that differ from the guesses


class Simulator:
    """Solves runs on an output `layout`.

    Call its methods within `sharing.explained`, which turns their failures into the user's errors. Runs to be given out
    are `audited`; the trials of a search are not.
    """

    def __init__(
        self,
        statement: Statement,
        layout: OutputLayout,
        task: Task,
        audited: bool = False,
        method: str | Solver = defaults.METHOD,
        executor: Executor | None = None,
    ) -> None:
        """Prepares explicit steps if the problem is ODEs that give their rates, and a batch solver in any case."""
        self.statement = statement
        self.layout = layout
        self.task = task
        self.audited = audited
        self.solver = BatchSolver(statement, statement.unknowns, method, task, executor)
        self.explicit: ExplicitOdeRuns | None = None
        if self.solver.first:
            with suppress(Unsupported):
                self.explicit = ExplicitOdeRuns(self.solver.first, task)
        self._steps_explicitly = bool(self.explicit and self.explicit.march.start == layout.times[0])
        self._batches: SampledPasses | None = None
        self._all: RunParameters = {}

    @cached_property
    def intervals(self) -> Intervals:
        """The interval of each argument that an unknown function may take, by name.

        A coordinate's covers every run. A field's is the range of a rough solve at the unknowns' guesses, with a
        margin.
        """
        found = dict(over_all_ranges(self.statement).domain)
        names = {name for unknown in self.statement.unknowns.values() for name in unknown.of} - set(found)
        if not names:
            return found
        solver = self.solver.solver
        if isinstance(solver, ClassicalSolver):  # one pass will do, and it serves a chaotic problem too
            fields = solver.fields_of_one_pass(self.statement, replace(self.task, tol=_RANGE_TOL))
        else:
            fields = solve(self.statement, solver, tol=_RANGE_TOL, max_seconds=self.task.seconds_left).fields
        for name in names:
            values = quadrature(self.statement, [fields[name]]).values(fields[name])
            margin = _RANGE_MARGIN * (np.ptp(values) or 1.0)
            found[name] = float(values.min() - margin), float(values.max() + margin)
        return found

    def expect(self, parameters: RunParameters) -> None:
        """Takes note of all the runs to come, since the extreme ones will choose the shared mesh."""
        self._all = parameters
        self._batches = None
        if self.explicit:
            self.explicit.expect(run_count(parameters), len(self.layout.times))

    def fill(self, parameters: RunParameters, frames: Floats, copies: int = 1) -> None:
        """Fills (runs, first frames, *places, fields), with NaN outside the domain and for a run that diverges.

        The runs may be several `copies` of a batch, one after another, whose differences are then smooth.
        """
        if self._steps_explicitly:
            with suppress(TooStiff):
                return self._fill_explicitly(parameters, frames, copies)
        if not self._batches:
            self._batches = SampledPasses(self.solver, self.layout, self._all or parameters, self.audited)
        self._batches.fill(parameters, frames)

    def passes_audit(self, parameters: RunParameters, values: Floats, runs: np.ndarray) -> bool:
        """Audits those of the runs that are extreme or least stable. If they fail, all must be made again.

        Runs that were made as batches have had their audit before.
        """
        if not self._steps_explicitly:
            return True
        assert self.explicit
        growth = self.explicit.growth(parameters, self.layout.times, values, runs)
        chosen = extreme_runs(select_runs(parameters, runs))
        if growth.max() > growth[chosen].max() + _MORE_GROWTH:
            chosen.append(int(growth.argmax()))
        sample = select_runs(parameters, runs[chosen])
        verdict = audit_runs(self.explicit, self.solver.separate, self.layout, sample, values[runs[chosen]])
        self._steps_explicitly = verdict != AuditVerdict.WRONG
        return verdict == AuditVerdict.SOUND

    @property
    def accurate_until(self) -> float | None:
        """The time past which the audited runs hold only within each window, if there is one."""
        return self.explicit.accurate_until if self.explicit and self._steps_explicitly else None

    def _fill_explicitly(self, parameters: RunParameters, frames: Floats, copies: int) -> None:
        """Fills the frames by explicit steps. A run that they leave in doubt is solved alone, if runs are `audited`."""
        assert self.explicit
        times = self.layout.times[: frames.shape[1]]
        fields = self.layout.fields
        origins = np.full(len(frames) // copies, times[0])
        by_copy = np.moveaxis(frames.reshape(copies, -1, *frames.shape[1:]), 0, -1)
        state = self.explicit.initial(parameters)
        doubtful = self.explicit.advance(parameters, state, origins, times - times[0], fields, by_copy)
        for run in np.flatnonzero(doubtful).tolist() if self.audited else ():
            if not np.isfinite(frames[run]).all():
                continue
            try:
                solution = self.solver.separate.solution(parameters, run)
                frames[run] = np.transpose([solution.fields[name].on_grid([times]) for name in fields])
            except Stalled as failure:
                frames[run] = np.nan
                self.solver.failure = str(failure)
