"""Checked values for every run of a batch: by passes that they share where that serves, and else by separate solves.

A run is the solution for one set of parameter values. A pass solves the runs together on a shared mesh, and each is
finer than the last. A pilot is an adaptive solve of one extreme run, and the pilots choose the mesh and the steps that
all runs share. A run is settled once its estimated error is within tol. The audit compares a few runs with checked
solves of their own. `axes` holds the points to report at, by coordinate.
"""

from collections.abc import Collection, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import cached_property

import numpy as np

from pdsl.language.statement import Statement
from pdsl.solvers.base import Solver, Stalled, Task
from pdsl.solvers.batches.audit import agrees
from pdsl.solvers.batches.parameters import RunParameters, central_run, extreme_runs, run_count, select_runs
from pdsl.solvers.batches.passes import MOST_PASSES, PassSequence, SharedPasses
from pdsl.solvers.batches.points import Axes, OutputPoints, RunValues
from pdsl.solvers.batches.separate import SeparateRuns
from pdsl.solvers.batches.sharing import moves_the_mesh, shared_discretisation
from pdsl.solvers.classical import ClassicalSolver
from pdsl.solvers.methods import choose


class BatchSolver:
    """Solves runs of a statement that differ in the `varying` parameters.

    `extremes` are the statement built anew at extreme values, which show whether those move the mesh.
    """

    def __init__(
        self,
        statement: Statement,
        varying: Collection[str],
        method: str | Solver,
        task: Task,
        executor: Executor | None = None,
        compiled: bool | None = None,
        extremes: Sequence[Statement] = (),
    ) -> None:
        """Chooses the method. `first` is its coarsest discretisation, or None if the runs cannot share a mesh.

        The `executor` takes the runs that are solved alone. `compiled` says whether torch compiles explicit steps,
        and None leaves that to the amount of work.
        """
        self.statement = statement
        self.task = task
        self.solver = choose(statement, method)
        self._varying = tuple(varying)
        self._compiled = compiled
        moves = moves_the_mesh(statement, varying, extremes)
        self.separate = SeparateRuns(statement, method, task, moves, executor)
        self.first = None if moves else shared_discretisation(statement, varying, self.solver, task.tol)
        self.trusted: bool | None = None  # whether the shared passes agree with audited solves, once that is known
        self.failure = ""  # why the last run that was solved alone and failed did so

    @cached_property
    def _passes(self) -> SharedPasses | None:
        if self.first is None or not isinstance(self.solver, ClassicalSolver):
            return None
        return SharedPasses(self.statement, self._varying, self.solver, self.first, self.task, self._compiled)

    @property
    def passes(self) -> SharedPasses | None:
        """The shared passes. None if the runs cannot share any, or if those have failed their audit."""
        passes = self._passes
        return passes if passes and passes.are_possible and self.trusted is not False else None

    def forget_pilots(self) -> None:
        """Starts afresh, for runs whose extremes are others."""
        vars(self).pop("_passes", None)

    def shared(self, parameters: RunParameters, points: OutputPoints) -> RunValues:
        """The runs' values and errors, by as many shared passes as each needs.

        A run that they do not settle has an estimate above tol.
        """
        if self.passes is None:
            return RunValues.unsolved(points, run_count(parameters))
        sequence = PassSequence(self.passes, parameters, points)
        runs = np.arange(run_count(parameters))
        with suppress(Stalled):  # a finer mesh would not fit in memory
            for number in range(MOST_PASSES):
                if len(runs) <= (2**number if number > 1 else 0):  # so few are quicker alone than by so fine a pass
                    break
                sequence.advance(runs)
                is_hopeful = ~sequence.failed[runs] | (number == 0)
                runs = runs[(sequence.result.errors[runs] > self.task.tol) & is_hopeful]
        return sequence.result

    def audit(self, parameters: RunParameters, axes: Axes, result: RunValues, until: Axes | None = None) -> None:
        """Decides whether the shared passes are `trusted`, by the settled runs that are extreme or least accurate.

        If the problem is nonlinear, the central one counts too. `until` shortens their solves. Raises Stalled if one
        has no audited solution.
        """
        settled = np.flatnonzero(result.errors <= self.task.tol)
        if self.trusted is not None or self.first is None or not len(settled):
            return
        self.trusted = False
        own = select_runs(parameters, settled)
        chosen = [*extreme_runs(own), int(result.errors[settled].argmax())]
        if not self.first.linear:
            chosen.append(central_run(own))
        for run in settled[list(dict.fromkeys(chosen))]:
            values = {name: part[run] for name, part in result.values.items()}
            if not agrees(self.separate.solution(parameters, run, until), values, axes):
                return
        self.trusted = True

    def complete(
        self, parameters: RunParameters, axes: Axes, result: RunValues, persistent: bool, skipped: Sequence[int] = ()
    ) -> None:
        """Solves alone each run that is not settled and trusted. Unless it is `persistent`, one failure ends that.

        The values go into `result`. The runs whose numbers are in `skipped` are left as they are.
        """
        if not self.trusted:
            result.errors[...] = np.inf
        runs = np.setdiff1d(np.flatnonzero(result.errors > self.task.tol), skipped).astype(int).tolist()
        self.failure = self.separate.fill(parameters, runs, axes, result, persistent) or self.failure
