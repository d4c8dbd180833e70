"""Solvers propose; the driver chooses the method, checks each candidate, and decides."""

import dataclasses
import sys
import time
from collections.abc import Callable
from contextlib import closing
from numbers import Integral, Real
from typing import Any

import numpy as np

from pdsl import defaults
from pdsl.compiler.audit import Answer, Defect, audit
from pdsl.compiler.roundoff.cancellation import check_cancellation
from pdsl.compiler.table_spans import check_table_spans
from pdsl.language.errors import ConvergenceError, ProblemError
from pdsl.language.statement import Statement
from pdsl.numerics.bisection import watched_by
from pdsl.numerics.memory import is_out_of_memory
from pdsl.numerics.threads import one_blas_thread
from pdsl.results.checkpoint import Checkpoint, Keeper
from pdsl.results.files import FilePath
from pdsl.results.measure import differences
from pdsl.results.report import Report
from pdsl.results.solution import Solution
from pdsl.results.work import Work
from pdsl.solvers.advice import looser_tol
from pdsl.solvers.base import Candidate, Comparison, OutOfTime, Progress, Solver, Stalled, Task
from pdsl.solvers.memo import Memo, Snapshot
from pdsl.solvers.methods import choose, objections, reference_for
from pdsl.solvers.resuming import Saved, options_of, resumed

__all__ = ["make_task", "objections", "solve"]

_REFERENCE_SHARE = 0.25  # of tol, for the reference solution's own error
_SAMPLING_SLACK = 1.25  # a network's difference from it is taken at points, which may under-rate it by that much
_RETURNS = 3  # to the place of a defect, which must halve it
_REFERENCE_STEPS = 8000  # a reference that needs more would cost more than the answer that it checks


@one_blas_thread()
def solve(
    statement: Statement,
    method: str | Solver = defaults.METHOD,
    *,
    tol: float = defaults.TOL,
    seed: int = defaults.SEED,
    max_seconds: float = defaults.MAX_SECONDS,
    device: str = defaults.DEVICE,
    progress: Callable[[Progress], None] | None = None,
    resume: Saved | None = None,
    checkpoint: FilePath | None = None,
) -> Solution:
    """Returns a solution whose checked error is within `tol`, or raises."""
    began, task = time.monotonic(), make_task(tol, seed, max_seconds, device)
    solver, earlier = (choose(statement, method), None) if resume is None else resumed(statement, method, resume)

    def watch(step: Progress) -> None:
        keeper.tick()
        if progress:
            progress(step)

    run = _Run(
        statement,
        solver,
        reference_for(statement) if solver.checked_by_reference else None,
        task,
        began,
        watch,
        earlier,
    )
    keeper = Keeper(checkpoint, run.checkpoint)
    try:
        with keeper.guarding(Stalled, OutOfTime), np.errstate(all="ignore"), watched_by(task.check_deadline):
            solution = run.until_checked()
            check_table_spans(statement, solution.fields, tol)
            check_cancellation(statement, solution.fields, solution.report.scales, tol)
    except Stalled as stall:
        raise run.failure(str(stall)) from None
    except OutOfTime as late:
        reason = str(late) or f"It ran out of its {max_seconds:g} s."
        raise run.failure(f"{reason} Allow a larger max_seconds.{run.looser_tol()}") from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise run.failure(f"It ran out of memory. Free some.{run.looser_tol()}") from None
    except KeyboardInterrupt as interrupt:
        interrupt.solution = run.attempt()  # type: ignore[attr-defined]
        raise
    return keeper.finish(dataclasses.replace(solution, work=run.work()))


def make_task(tol: Any, seed: Any, max_seconds: Any, device: Any) -> Task:
    """Checks the user's settings, and starts the clock."""
    if not isinstance(tol, Real) or not 0 < float(tol) < 1:
        raise ProblemError(f"tol is a relative error between 0 and 1, such as 1e-4, not {tol!r}.")
    if not isinstance(seed, Integral) or not 0 <= int(seed) < 2**63:
        raise ProblemError(f"seed must be a whole number from 0 up, not {seed!r}.")
    if not isinstance(max_seconds, Real) or not float(max_seconds) > 0:
        raise ProblemError(f"max_seconds must be a positive number, not {max_seconds!r}.")
    if str(device) != "cpu" or "torch" in sys.modules:
        import torch

        torch.get_num_threads()  # Else a new thread's first products ignore set_num_threads, and round differently.
        try:
            torch.ones(1, dtype=torch.float64, device=device).item()
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            reason = str(error).splitlines()[0]
            raise ProblemError(f"device {device!r} cannot be used here ({reason}). Use 'cpu'.") from None
    return Task(float(tol), int(seed), str(device), time.monotonic() + float(max_seconds))


class _Run:
    """One solver's way to a checked answer."""

    def __init__(
        self,
        statement: Statement,
        solver: Solver,
        judge: Solver | None,
        task: Task,
        began: float,
        progress: Callable[[Progress], None],
        earlier: Checkpoint | None = None,
    ) -> None:
        saved = earlier.work if earlier else {}
        self.statement, self.solver, self.progress = statement, solver, progress
        self.judge = judge
        self.began = began - saved.get("seconds", 0.0)
        self.task = dataclasses.replace(task, report=self._show, memo=Memo(saved.get("solver"), self._keep))
        self.snapshot: Snapshot = lambda: saved.get("solver", {})
        self.reference: Work = saved.get("reference", {})
        self.best = best = earlier.best if earlier else None
        if best:
            report = dataclasses.replace(best.report, tol=task.tol)
            self.best = dataclasses.replace(best, statement=statement, report=report, work={})
        self.error = best.error_estimate if best else float("inf")
        self.history: list[tuple[float, float]] = [(seconds, error) for seconds, error in saved.get("history", ())]
        self.steps_left = float("inf")
        self.defects: list[Defect] = []  # the worst of each audit that has failed in a row

    def _keep(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot

    def work(self) -> Work:
        return {
            "method": self.solver.name,
            "options": options_of(self.solver),
            "seconds": time.monotonic() - self.began,
            "history": list(self.history),
            "reference": self.reference,
            "solver": self.snapshot(),
        }

    def checkpoint(self) -> Checkpoint | None:
        """None while there is nothing to lose."""
        work = self.work()
        return Checkpoint(self.statement.source, work, self.best) if work["solver"] or self.best else None

    def attempt(self) -> Solution | None:
        return self.best and dataclasses.replace(self.best, work=self.work())

    def until_checked(self) -> Solution:
        if self.best and self.best.checked:  # it is resumed with a tol that it has met
            return self.best
        reference = self._reference() if self.judge else None
        with closing(self.solver.candidates(self.statement, self.task)) as candidates:
            try:
                solution = self._judge(next(candidates), reference)
                while not solution.error_estimate <= self.task.tol:
                    solution = self._judge(candidates.send(solution.error_estimate), reference)
            except StopIteration:
                raise Stalled("It has nothing more to try.") from None
        return solution

    def _audited(self, candidate: Candidate, solution: Solution) -> Solution:
        """The solution with what the audit checked, or with the size of its defect as its error."""
        report, task = solution.report, self.task
        assert solution.companion is not None
        answer = Answer(
            self.statement, solution.fields, solution.companion, report.scales, task.tol, lambda: task.tick("auditing")
        )
        findings = audit(answer)
        # A defect is not mended by becoming too hard to see.
        defects = findings.defects or [
            d for d in self.defects[-1:] if findings.noticed > max(d.size / 10, 3 * task.tol)
        ]
        if not defects:
            self.defects.clear()
            return dataclasses.replace(solution, report=dataclasses.replace(report, audit=findings.summary(task.tol)))
        self.defects.append(worst := defects[0])
        if len(self.defects) > _RETURNS and not worst.size < self.defects[-1 - _RETURNS].size / 2:
            raise Stalled("Refining there does not mend it.")
        if candidate.revisit:
            candidate.revisit(defects)
        errors = dict.fromkeys(solution.fields, worst.size)
        return dataclasses.replace(solution, report=dataclasses.replace(report, errors=errors))

    def failure(self, reason: str) -> ConvergenceError:
        """The error to raise, unless the user's own formula has lost the digits that were needed."""
        fields, scales = (self.best.fields, self.best.report.scales) if self.best else (None, None)
        check_cancellation(self.statement, fields, scales, self.task.tol)
        return ConvergenceError(f"{self._summary()} {reason}", self.attempt())

    def looser_tol(self) -> str:
        return "" if self.defects else looser_tol(self.error)

    def _summary(self) -> str:
        if self.defects:
            worst = self.defects[-1]
            return f"{self.solver.name}'s answer fails its audit: {worst.relation.origin.cite()} {worst.what}."
        if self.error == float("inf"):
            return f"{self.solver.name} reached no answer that it could check."
        return f"{self.solver.name} reached an estimated error of {self.error:.1e}, not {self.task.tol:g}."

    def _show(self, activity: str) -> None:
        self.steps_left -= 1
        if self.steps_left < 0:
            raise Stalled
        self.progress(Progress(self.solver.name, activity, self.error if np.isfinite(self.error) else None))

    def _reference(self) -> Comparison | None:
        """A checked classical solution, where one is within reach. The solver never sees it."""
        if self.reference.get("tol", 1.0) > self.task.tol:
            found = self._reference_solution()
            self.reference = {"tol": self.task.tol, "found": found and (found.fields, found.error_estimate)}
            self.reference |= {"audit": found.report.audit, "notes": list(found.report.notes)} if found else {}
        if not self.reference["found"]:
            return None
        fields, error = self.reference["found"]
        assert self.judge
        return Comparison(fields, f"an independent {self.judge.description} solution", margin=error)

    def _reference_solution(self) -> Solution | None:
        if self.judge is None:
            return None
        task = dataclasses.replace(self.task, tol=_REFERENCE_SHARE * self.task.tol)
        run = _Run(self.statement, self.judge, None, task, self.began, self.progress)
        run.steps_left = _REFERENCE_STEPS
        try:
            return run.until_checked()
        except Stalled:
            return run.best if run.error <= self.task.tol / 2 and not run.defects else None

    def _judge(self, candidate: Candidate, reference: Comparison | None) -> Solution:
        comparison = reference or candidate.compare()
        errors, scales = dict.fromkeys(candidate.fields, float("inf")), dict[str, float]()
        if comparison:
            gaps, scales = differences(
                self.statement, candidate.fields, comparison.fields, trust_others=bool(reference)
            )
            errors = {name: comparison.factor * gap + comparison.margin for name, gap in gaps.items()}
            if reference and any(field.kind != "grid" for field in candidate.fields.values()):
                # The reference's own estimate is generous, so the larger of the two allowances serves for both.
                errors = {name: max(error, _SAMPLING_SLACK * gaps[name]) for name, error in errors.items()}
        seconds, error = time.monotonic() - self.began, max(errors.values())
        self.history.append((seconds, error))
        # Within tol of an answer that passed the audit, a candidate could fail it only by what that one would.
        vouched = reference and self.reference.get("audit")
        report = Report(
            method=self.solver.name,
            options=options_of(self.solver),
            tol=self.task.tol,
            seed=self.task.seed,
            device=self.task.device,
            seconds=seconds,
            errors=errors,
            scales=scales,
            check=comparison.how if comparison else "nothing",
            factor=comparison.factor if comparison else 1.0,
            margin=comparison.margin if comparison else 0.0,
            history=tuple(self.history),
            details=candidate.details,
            notes=tuple(dict.fromkeys([*candidate.notes, *(self.reference.get("notes", ()) if reference else ())])),
            audit=f"in that solution, {vouched}" if vouched and error <= self.task.tol else "",
        )
        solution = Solution(self.statement, candidate.fields, comparison.fields if comparison else None, report)
        if error <= self.task.tol and not vouched:
            solution = self._audited(candidate, solution)
            error = solution.error_estimate
        if error <= self.error:
            self.best, self.error = solution, error
        return solution
