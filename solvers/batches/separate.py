"""Runs that get a checked solve of their own: in this process, in worker processes, or on the user's executor.

A run is the solution for one set of parameter values. `axes` holds the points to report at, by coordinate. A job is a
run as plain data, and its reply holds the values and their error, or why it failed.
"""

import time
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from pdsl.compiler.table_spans import check_spans_in_data
from pdsl.language.errors import ConvergenceError, ProblemError
from pdsl.language.statement import Frozen, Statement
from pdsl.results.solution import Solution
from pdsl.solvers.base import Solver, Stalled, Task
from pdsl.solvers.batches.jobs import Reply, as_json, make_job, solve_job, values_at
from pdsl.solvers.batches.parameters import (
    RunParameters,
    at_run,
    described,
    naming_the_run,
    rebuilt,
)
from pdsl.solvers.batches.points import Axes, RunValues
from pdsl.solvers.batches.process_group import is_launched
from pdsl.solvers.batches.workers import WorkerPool, usable_workers
from pdsl.solvers.solving import solve

_WORTH_WORKERS = 6.0  # seconds of work left: a few times what it takes a worker to start
_POLL_SECONDS = 0.2  # between looks at the deadline, while waiting for a reply


@dataclass(frozen=True)
class SeparateRuns:
    """Solves single runs of a statement. If their values move its mesh, each is built anew from the source."""

    statement: Statement
    method: str | Solver
    task: Task
    moves_the_mesh: bool
    executor: Executor | None = None

    def __post_init__(self) -> None:
        if self.executor is not None and not callable(getattr(self.executor, "submit", None)):
            raise ProblemError(f"executor must be a concurrent.futures executor, not {self.executor!r}.")

    def solution(self, parameters: RunParameters, run: int, until: Axes | None = None) -> Solution:
        """One run's audited solution, in this process. Raises Stalled if it has none, with its values and the reason.

        With `until`, the coordinate that it names ends at the last of its values.
        """
        self.task.tick(f"solving {described(parameters, run)} by itself")
        try:
            with naming_the_run(parameters, run):
                statement = (rebuilt if self.moves_the_mesh else at_run)(self.statement, parameters, run)
                if until:
                    check_spans_in_data(statement)  # since the shorter solve will not see all of it
                    shorter = {name: (statement.domain[name][0], float(own[-1])) for name, own in until.items()}
                    statement = replace(statement, domain=Frozen({**statement.domain, **shorter}))
                return solve(statement, self.method, **self._settings())
        except ConvergenceError as error:
            self.task.check_deadline()
            raise Stalled(f"For {described(parameters, run)}: {error}") from None

    def fill(
        self, parameters: RunParameters, runs: Sequence[int], axes: Axes, result: RunValues, persistent: bool
    ) -> str:
        """Solves these runs into the result. Returns why the last that failed did so, or no text.

        Unless it is `persistent`, the first failure ends the work.
        """
        failure = ""
        with closing(self._replies(parameters, list(runs), axes)) as replies:
            for run, reply in replies:
                if "failed" in reply:
                    failure = reply["failed"]
                    if persistent:
                        continue
                    break
                for name, values in reply["values"].items():
                    result.values[name][run] = values
                result.errors[run] = reply["error"]
        return failure

    def _settings(self) -> dict[str, Any]:
        """The keywords of `solve`, with the time that is left."""
        task = self.task
        return {"tol": task.tol, "seed": task.seed, "device": task.device, "max_seconds": task.seconds_left}

    def _replies(
        self, parameters: RunParameters, runs: list[int], axes: Axes
    ) -> Generator[tuple[int, Reply], None, None]:
        """Yields each run's number and its reply, in order.

        Without an executor it starts in this process, and calls in workers once that would pay. The clock thus decides
        where a run is solved, and never what is computed.
        """
        if self.executor:
            yield from self._replies_from(self.executor, parameters, runs, axes)
            return
        may_leave = as_json(self.method) and self.task.device == "cpu" and not is_launched()
        began = time.monotonic()
        for done, run in enumerate(runs, 1):
            yield run, self._reply(parameters, run, axes)
            left = runs[done:]
            seconds_left = (time.monotonic() - began) / done * len(left)
            if may_leave and seconds_left > _WORTH_WORKERS and (count := min(usable_workers(), len(left))) > 1:
                with WorkerPool(count) as pool:
                    yield from self._replies_from(pool, parameters, left, axes)
                return

    def _reply(self, parameters: RunParameters, run: int, axes: Axes) -> Reply:
        """What a worker would reply, from this process."""
        try:
            solution = self.solution(parameters, run)
        except Stalled as failure:
            return {"failed": str(failure)}
        return {"values": values_at(solution, axes), "error": solution.error_estimate}

    def _replies_from(
        self, executor: Executor, parameters: RunParameters, runs: list[int], axes: Axes
    ) -> Iterator[tuple[int, Reply]]:
        """Submits all the runs, and cancels those that are no longer wanted when it is closed."""
        futures: list[Future[Any]] = []
        try:
            for run in runs:
                job = make_job(self.statement, parameters, run, axes, self.method, self._settings())
                futures.append(executor.submit(solve_job, job))
            for number, (run, future) in enumerate(zip(runs, futures)):
                reply = self._awaited(future, f"{number:,} of {len(runs):,} separate runs")
                which = described(parameters, run)
                if reply is None:
                    reply = self._reply(parameters, run, axes)
                elif "refused" in reply:
                    raise ProblemError(f"in {which}, {reply['refused']}")
                elif "failed" in reply:
                    self.task.check_deadline()
                    reply = {"failed": f"For {which}: {reply['failed']}"}
                yield run, reply
        finally:
            for future in futures:
                future.cancel()

    def _awaited(self, future: Future[Any], activity: str) -> Any:
        """The future's result, unless the deadline comes first."""
        while True:
            self.task.tick(activity)
            if future.done():
                return future.result()
            with suppress(TimeoutError):
                return future.result(timeout=_POLL_SECONDS)
