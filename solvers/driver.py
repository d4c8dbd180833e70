"""Solvers propose; the driver checks each candidate, and decides. It knows no method by name.

A candidate is a proposed answer. The judge is an independent classical solver, and its checked answer is the reference.
Without one, a candidate is compared with its solver's own second approximation. Whichever it was compared with is the
solution's `companion`. The audit tests an answer against the equations as stated, and a defect is a place where it
fails. `Work` is the plain data from which a solve can be resumed, and a step is one call of `task.tick`.
"""

import dataclasses
import time
from collections.abc import Callable
from contextlib import closing

import numpy as np

from pdsl.compiler.audit import Answer, Defect, audit
from pdsl.compiler.cancellation import check_cancellation
from pdsl.compiler.table_spans import check_table_spans
from pdsl.language.errors import ConvergenceError, TimeLimitError
from pdsl.language.statement import Statement
from pdsl.numerics.bisection import watched_by
from pdsl.numerics.memory import is_out_of_memory
from pdsl.results.checkpoint import Checkpoint, CheckpointWriter
from pdsl.results.files import FilePath
from pdsl.results.measure import differences
from pdsl.results.report import POINT_SAFETY, Report
from pdsl.results.solution import Solution
from pdsl.results.work import Work
from pdsl.solvers.advice import looser_tol
from pdsl.solvers.base import Candidate, Comparison, OutOfTime, Progress, Solver, Stalled, Task
from pdsl.solvers.memo import Memo, Snapshot
from pdsl.solvers.settings import options_of

_REFERENCE_SHARE = 0.25  # of tol, for the reference solution's own error
_SAMPLING_SLACK = 1.25  # a network's difference from it is taken at points, which may under-rate it by that much
_PATIENT_REFERENCE = 10  # times as many steps, once only the reference's error keeps a candidate from tol
_FADED = 10  # a defect that the audit no longer reports is mended once it has fallen by this factor,
_NEGLIGIBLE_DEFECT = 3  # or to this many times tol
_RETURNS = 3  # refinements at a defect, within which it must halve
_REFERENCE_STEPS = 8000  # a reference that needs more would cost more than the answer that it checks


def drive(
    statement: Statement,
    solver: Solver,
    judge: Solver | None,
    task: Task,
    *,
    progress: Callable[[Progress], None] | None = None,
    earlier: Checkpoint | None = None,
    checkpoint: FilePath | None = None,
) -> Solution:
    """Returns a solution whose checked error is within the task's tol, or raises.

    Candidates are measured against the `judge`'s own checked answer, if it reaches one, and otherwise by their solver's
    comparison and the audit. `earlier` is a solve to resume, and `checkpoint` a file to keep this one in.
    """

    def watch(step: Progress) -> None:
        keeper.tick()
        if progress:
            progress(step)

    run = _Run(statement, solver, judge, task, watch, earlier)
    keeper = CheckpointWriter(checkpoint, run.checkpoint)
    try:
        with keeper.guarding(Stalled, OutOfTime), np.errstate(all="ignore"), watched_by(task.check_deadline):
            solution = run.until_checked()
            check_table_spans(statement, solution.fields, task.tol)
            check_cancellation(statement, solution.fields, solution.report.scales, task.tol)
    except Stalled as stall:
        raise run.failure(str(stall)) from None
    except OutOfTime as late:
        reason = str(late) or f"It ran out of its {task.deadline - task.began:g} s."
        raise run.failure(f"{reason} Allow a larger max_seconds.{run.looser_tol()}", TimeLimitError) from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise run.failure(f"It ran out of memory. Free some.{run.looser_tol()}") from None
    except KeyboardInterrupt as interrupt:
        interrupt.solution = run.attempt()  # type: ignore[attr-defined]
        raise
    return keeper.finish(dataclasses.replace(solution, work=run.work()))


class _Run:
    """One solver's way to a checked answer."""

    def __init__(
        self,
        statement: Statement,
        solver: Solver,
        judge: Solver | None,
        task: Task,
        progress: Callable[[Progress], None],
        earlier: Checkpoint | None = None,
    ) -> None:
        """Starts afresh, or with the best answer, the reference and the solver's state of an `earlier` checkpoint."""
        saved = earlier.work if earlier else {}
        self.statement = statement
        self.solver = solver
        self.progress = progress
        self.judge = judge
        self.began = task.began - saved.get("seconds", 0.0)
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
        """All that a later solve needs to resume this one.

        `history` has the seconds and the error of each candidate, and `solver` is the method's own state.
        """
        return {
            "method": self.solver.name,
            "options": options_of(self.solver),
            "seconds": time.monotonic() - self.began,
            "history": list(self.history),
            "reference": self.reference,
            "solver": self.snapshot(),
        }

    def checkpoint(self) -> Checkpoint | None:
        """The work so far and the best solution, to be written to a file. None while there is nothing to lose."""
        work = self.work()
        return Checkpoint(self.statement.source, work, self.best) if work["solver"] or self.best else None

    def attempt(self) -> Solution | None:
        """The best solution so far, though it may not have met tol."""
        return self.best and dataclasses.replace(self.best, work=self.work())

    def until_checked(self) -> Solution:
        """Asks the solver for candidates until one is within tol. Raises Stalled if none is."""
        if self.best and self.best.checked:  # it is resumed with a tol that it has met
            return self.best
        if self.judge and self.reference.get("tol", 1.0) > self.task.tol:
            self._solve_reference(_REFERENCE_STEPS)
        with closing(self.solver.candidates(self.statement, self.task)) as candidates:
            try:
                solution = self._judged(next(candidates))
                while not solution.error_estimate <= self.task.tol:
                    solution = self._judged(candidates.send(solution.error_estimate))
            except StopIteration:
                raise Stalled("It has nothing more to try.") from None
        return solution

    def _audited(self, candidate: Candidate, solution: Solution) -> Solution:
        """The solution with what the audit checked, or with the size of its defect as its error.

        Any defects are handed to the candidate's `revisit`. Raises Stalled if refining at them does not help.
        """
        report, task = solution.report, self.task
        assert solution.companion is not None
        answer = Answer(
            self.statement, solution.fields, solution.companion, report.scales, task.tol, lambda: task.tick("auditing")
        )
        findings = (candidate.audit or audit)(answer)
        # A defect is not mended by becoming too hard to see.
        defects = findings.defects or [
            d for d in self.defects[-1:] if findings.noticed > max(d.size / _FADED, _NEGLIGIBLE_DEFECT * task.tol)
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

    def failure(self, reason: str, kind: type[ConvergenceError] = ConvergenceError) -> ConvergenceError:
        """The error to raise, unless the user's own formula has lost the digits that were needed."""
        fields, scales = (self.best.fields, self.best.report.scales) if self.best else (None, None)
        check_cancellation(self.statement, fields, scales, self.task.tol)
        return kind(f"{self._summary()} {reason}", self.attempt())

    def looser_tol(self) -> str:
        """A sentence on the tol that has been met. There is none after a failed audit, which makes that doubtful."""
        return "" if self.defects else looser_tol(self.error)

    def _summary(self) -> str:
        """The first sentence of a failure: how far the solver came."""
        if self.defects:
            worst = self.defects[-1]
            return f"{self.solver.name}'s answer fails its audit: {worst.relation.origin.cite()} {worst.what}."
        if self.error == float("inf"):
            return f"{self.solver.name} reached no answer that it could check."
        return f"{self.solver.name} reached an estimated error of {self.error:.1e}, not {self.task.tol:g}."

    def _show(self, activity: str) -> None:
        """Reports a step of the solver, and counts it against `steps_left`."""
        self.steps_left -= 1
        if self.steps_left < 0:
            raise Stalled
        self.progress(Progress(self.solver.name, activity, self.error if np.isfinite(self.error) else None))

    def _solve_reference(self, steps: int) -> None:
        """Keeps the judge's checked answer, if it is within reach of so many steps. The solver never sees it.

        In `reference`, `tol` is the tol that it was sought for, and `found` is its fields and their error, or None.
        `cut_short` says that it ran out of steps, so that a more patient try may do better.
        """
        assert self.judge
        task = dataclasses.replace(self.task, tol=_REFERENCE_SHARE * self.task.tol)
        run = _Run(self.statement, self.judge, None, task, self.progress)
        run.steps_left = steps
        try:
            found: Solution | None = run.until_checked()
        except Stalled:
            found = run.best if run.error <= self.task.tol / 2 and not run.defects else None
        self.reference = {
            "tol": self.task.tol,
            "found": found and (found.fields, found.error_estimate),
            "cut_short": run.steps_left < 0 and steps == _REFERENCE_STEPS,
        }
        if found:
            self.reference |= {"audit": found.report.audit, "notes": list(found.report.notes)}

    def _reference(self) -> Comparison | None:
        """The comparison with the judge's answer, whose own error is its margin. None if there is no such answer."""
        if not (self.judge and self.reference.get("found")):
            return None
        fields, error = self.reference["found"]
        return Comparison(fields, f"an independent {self.judge.description} solution", margin=error)

    def _errors(
        self, candidate: Candidate, comparison: Comparison, is_reference: bool
    ) -> tuple[dict[str, float], dict[str, float]]:
        """Each field's estimated error, and the scale that it is relative to."""
        gaps, scales = differences(self.statement, candidate.fields, comparison.fields, trust_others=is_reference)
        errors = {name: comparison.factor * gap + comparison.margin for name, gap in gaps.items()}
        if is_reference and any(field.kind != "grid" for field in candidate.fields.values()):
            # The reference's own estimate is generous, so the larger of the two allowances serves for both.
            errors = {name: max(error, _SAMPLING_SLACK * gaps[name]) for name, error in errors.items()}
        return errors, scales

    def _judged(self, candidate: Candidate) -> Solution:
        """The candidate as a solution with its error, which is audited if that is within tol."""
        reference = self._reference()
        comparison = reference or candidate.compare()
        errors = dict.fromkeys(candidate.fields, float("inf"))
        scales: dict[str, float] = {}
        if comparison:
            errors, scales = self._errors(candidate, comparison, bool(reference))
        if (
            reference
            and self.reference.get("cut_short")
            and 0 < max(errors.values()) - self.task.tol < reference.margin
        ):
            self._solve_reference(_PATIENT_REFERENCE * _REFERENCE_STEPS)
            return self._judged(candidate)
        seconds = time.monotonic() - self.began
        error = max(errors.values())
        self.history.append((seconds, error))
        # Within tol of an answer that passed the audit, a candidate could fail it only by what that one would.
        vouched = reference and self.reference.get("audit")
        report = Report(
            method=self.solver.name,
            options=options_of(self.solver),
            tol=self.task.tol,
            seed=self.task.seed,
            device=self.task.device if self.solver.uses_device else "cpu",
            seconds=seconds,
            errors=errors,
            scales=scales,
            check=comparison.how if comparison else "nothing",
            factor=comparison.factor if comparison else 1.0,
            margin=comparison.margin if comparison else 0.0,
            point_safety=POINT_SAFETY,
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
            self.best = solution
            self.error = error
        return solution
