"""The entry to an eigenproblem: passes of refinement until every wanted mode is within tol and passes its audit.

A pass is one solve of the whole problem, each finer than the last, and the change between two gives the error, as in
`refinement`. A root is the eigenvalue, or its square. The audit tests an answer against the equations as stated, and a
defect is a place where it fails.
"""

import time
from collections.abc import Callable
from dataclasses import replace
from numbers import Complex, Integral
from typing import Any

import numpy as np

from pdsl.compiler.audit import Answer, Defect, audit
from pdsl.compiler.cancellation import check_cancellation
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.point import Point
from pdsl.compiler.table_spans import check_table_spans
from pdsl.fields.base import Field
from pdsl.language.errors import ConvergenceError, ProblemError, TimeLimitError
from pdsl.language.statement import Statement
from pdsl.numerics.bisection import watched_by
from pdsl.numerics.threads import one_blas_thread
from pdsl.results.report import POINT_SAFETY, Report
from pdsl.results.solution import Solution
from pdsl.solvers.advice import looser_tol
from pdsl.solvers.base import OutOfTime, Progress, Stalled, Task
from pdsl.solvers.classical import ClassicalSolver
from pdsl.solvers.discretisation.estimator import SLOW_RATIO, SMOOTH_RATIO, ErrorEstimator, remainder_factor
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.eigen.adaptive import AdaptiveModes, TooFewModes
from pdsl.solvers.eigen.comparison import compared
from pdsl.solvers.eigen.lowering import Eigenproblem
from pdsl.solvers.eigen.solutions import mode_solution
from pdsl.solvers.eigen.spectrum import ShiftInvert, Spectrum
from pdsl.solvers.refinement.loop import Refinement
from pdsl.solvers.settings import options_of

_MOST_MODES = 2000  # the basis of the iteration has twice as many vectors, and is orthogonalised densely
_TIGHTENING = 8  # of the target, from one pass to the next
_LEAST_TARGET = 1e-12  # the iteration leaves about a tenth of this in a mode
_NARROW = 1e-3  # of a period: a feature that evenly spaced nodes are too costly for, so that the axis gets cells
_PATIENCE = 3  # passes in which the change does not halve, after which refinement is given up
_ROUNDING_LEVEL = 1e-7  # changes that stall below it are taken for rounding errors


def check_request(statement: Statement, count: Any, near: Any) -> None:
    """Raises ProblemError unless the problem has modes, and the user's settings for them make sense."""
    if statement.eigenvalue is None:
        raise ProblemError("this problem has no modes, since it names no 'eigenvalue'. Use solve.")
    if not isinstance(count, Integral) or not 1 <= int(count) <= _MOST_MODES:
        raise ProblemError(f"the number of modes must be a whole number from 1 to {_MOST_MODES}, not {count!r}.")
    if not isinstance(near, Complex) or not np.isfinite(complex(near)):
        raise ProblemError(f"near must be a real or complex number, not {near!r}.")


@one_blas_thread()
def checked_modes(
    problem: Eigenproblem,
    count: int,
    near: complex,
    solver: ClassicalSolver,
    task: Task,
    progress: Callable[[Progress], None] | None,
) -> list[Solution]:
    """The `count` modes whose eigenvalues are nearest to `near`, each checked to the task's tol, or an error."""
    run = _ModeRun(problem, solver, ShiftInvert(problem, int(count), complex(near)), task, progress)
    try:
        with np.errstate(all="ignore"), watched_by(task.check_deadline):
            modes = run.until_checked()
            first = modes[0]  # which speaks for all, since the coefficients hold no field
            check_table_spans(first.statement, first.fields, task.tol)
            check_cancellation(first.statement, first.fields, first.report.scales, task.tol)
            return modes
    except Unsupported as why:
        raise ProblemError(f"{solver.name} cannot take this problem: {why}.") from None
    except TooFewModes as few:
        found = (
            f"only {few.count} of the {count} modes that were asked for"
            if few.count
            else f"no mode for any value of {problem.name}"
        )
        raise ProblemError(f"this problem has {found}.") from None
    except np.linalg.LinAlgError:
        raise run.failure("A coefficient has no finite value in parts of the domain.") from None
    except Stalled as stall:
        raise run.failure(str(stall)) from None
    except OutOfTime as late:
        reason = str(late) or f"It ran out of its {task.deadline - task.began:g} s."
        raise run.failure(f"{reason} Allow a larger max_seconds.", TimeLimitError) from None
    except MemoryError:
        raise run.failure("It ran out of memory. Free some.") from None


class _ModeRun(Refinement[Spectrum, list[Solution]]):
    """The passes of one eigenproblem. It proposes only modes that it has accepted, since no driver judges them."""

    most_passes = 12

    def __init__(
        self,
        problem: Eigenproblem,
        solver: ClassicalSolver,
        search: ShiftInvert,
        task: Task,
        progress: Callable[[Progress], None] | None,
    ) -> None:
        super().__init__()
        self.problem = problem
        self.solver = solver
        self.search = search
        self.task = replace(task, report=self._show) if progress else task
        self.progress = progress
        self.history: list[tuple[float, float]] = []  # the seconds and the error of each comparison
        self.changes: list[float] = []
        self.coarse: Spectrum | None = None  # of the pass before
        self.defects: list[Defect] = []  # of the last audit

    @property
    def _least_error(self) -> float:
        return min((error for _, error in self.history), default=np.inf)

    def _show(self, activity: str) -> None:
        assert self.progress
        self.progress(Progress(self.solver.name, activity, self._least_error if self.history else None))

    def failure(self, reason: str, kind: type[ConvergenceError] = ConvergenceError) -> ConvergenceError:
        """The error to raise, which first says how far the passes came."""
        name = self.solver.name
        if self.defects:
            worst = self.defects[0]
            return kind(f"{name}'s mode fails its audit: {worst.relation.origin.cite()} {worst.what}. {reason}")
        if self._least_error == np.inf:
            return kind(f"{name} reached no modes that it could check. {reason}")
        reached = f"{name} reached an estimated error of {self._least_error:.1e}, not {self.task.tol:g}."
        return kind(f"{reached} {reason}{looser_tol(self._least_error)}")

    def until_checked(self) -> list[Solution]:
        """Refines until the modes of a pass are accepted. Raises Stalled if none are."""
        system = self.solver.discretise(self.problem.real, self.task.tol, self.problem.varying)
        if system.plan.march:  # its conditions are all at one end, and zero
            raise TooFewModes(0)
        self.level = self.solver.level(system, self.task, max(self.task.tol, _LEAST_TARGET))
        self.estimator = ErrorEstimator(system, halving=not self.level.adaptive)
        self.modes = AdaptiveModes(self.search, system, self.level)
        if self.level.adaptive:
            system = system.graded_for_layers(Point([np.zeros((1, system.size))])) or system
        self.system = _without_sawtooth(system)
        return next(self.proposals())

    def solve(self) -> Spectrum:
        return self.modes.solve(self.level, self.system)

    def _summed(self, spectrum: Spectrum) -> dict[str, Field]:
        """The sum of the wanted modes, which shows the corners and the kinks of them all."""
        return spectrum.system.fields(spectrum.modes[: self.search.count].real.sum(axis=0)[None])

    def proposal(self, result: Spectrum) -> list[Solution] | None:
        if self.coarse is None:
            return None
        estimator = self.estimator
        is_slow = estimator.singular or estimator.halving or result.system.has_singular_corners(self._summed(result))
        return self._accepted(result, self.coarse, is_slow, estimator.rough)

    def build_on(self, result: Spectrum) -> None:
        self._check_progress()
        self.coarse = result
        self.system = result.system.at_defects(self.defects) if self.defects else result.system
        if self.level.adaptive:
            self.system = self.system.after_pass(self._summed(result), has_compared=bool(self.changes))

    def tighten(self) -> None:
        self.system = self.system.finer(smooth=self.level.adaptive and not self.estimator.has_jumps)
        self.level = replace(self.level, target=max(self.level.target / _TIGHTENING, _LEAST_TARGET))

    def _accepted(self, fine: Spectrum, coarse: Spectrum, is_slow: bool, is_erratic: bool) -> list[Solution] | None:
        """The finer pass's modes, if they are within tol and pass the audit.

        `is_slow` says that there is a singularity, and `is_erratic` that two passes may agree by chance.
        """
        task = self.task
        modes = compared(fine, coarse, self.search.count, task.tol, self.problem.scale, is_late=len(self.changes) > 1)
        before = self.changes[-1] if self.changes else np.nan
        self.changes.append(max(mode.change for mode in modes))
        factor = float(remainder_factor(self.changes[-1], before, SLOW_RATIO if is_slow else SMOOTH_RATIO))
        margin = fine.system.model_error + (np.nan_to_num(before, nan=np.inf) / 2 if is_erratic else 0.0)
        self.history.append((time.monotonic() - task.began, float(factor * self.changes[-1] + margin)))
        if not self.history[-1][1] <= task.tol:
            return None
        report = Report(
            method=self.solver.name,
            options=options_of(self.solver),
            tol=task.tol,
            seed=task.seed,
            device=task.device if self.solver.uses_device else "cpu",
            seconds=0.0,
            errors={},
            scales={},
            check="the mode on a coarser grid",
            factor=factor,
            margin=float(margin),
            point_safety=POINT_SAFETY,
            history=tuple(self.history),
            details={"unknowns": fine.system.size, **fine.system.details},
        )
        solutions = []
        for mode in modes:
            solution = self._audited(mode_solution(self.problem, mode, (fine.system, coarse.system), report))
            if self.defects:
                return None
            solutions.append(solution)
        seconds = time.monotonic() - task.began
        return [replace(own, report=replace(own.report, seconds=seconds)) for own in solutions]

    def _audited(self, solution: Solution) -> Solution:
        """The solution with what the audit checked. Any defects are left in `defects`."""
        report = solution.report
        assert solution.companion
        findings = audit(
            Answer(solution.statement, solution.fields, solution.companion, report.scales, report.tol, self._tick)
        )
        self.defects = findings.defects
        return replace(solution, report=replace(report, audit=findings.summary(report.tol)))

    def _tick(self) -> None:
        self.task.tick("auditing")

    def _check_progress(self) -> None:
        """Raises Stalled if the changes have stopped falling."""
        changes = self.changes
        if len(changes) <= _PATIENCE or min(changes[-_PATIENCE:]) < min(changes[:-_PATIENCE]) / 2:
            return
        if self.defects:
            raise Stalled("Refining there does not mend it.")
        if min(changes) < _ROUNDING_LEVEL:
            raise Stalled("Rounding errors keep it from doing better.")
        raise Stalled(
            f"The nearest values of {self.problem.name} do not settle as the grid is refined, as in a continuous "
            "spectrum, or where they are very sensitive to rounding. Ask for fewer, or for those near another value."
        )


def _without_sawtooth(system: Discretisation) -> Discretisation:
    """The equations with cells along each periodic axis on which they are of odd order.

    On evenly spaced nodes an odd derivative does not see the sawtooth, which would pass for a mode.
    """
    statement = system.plan.statement
    for name in statement.periodic:
        for field in system.plan.fields.values():
            if field.orders.get(name, 0) % 2:
                narrow = statement.domain[name][0] + statement.length(name) * np.array([[0.0, _NARROW]])
                system = system.at_defects([Defect(field.relation, 0.0, {name: narrow}, "")])
                break
    return system
