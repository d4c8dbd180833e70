"""The passes of a `Discretisation`. Within each the mesh and the steps adapt to a target, which falls to the next.

A pass is one solve of the whole problem, and its `Level` holds its settings. `system` is the discrete equations on one
mesh. A march is an integration in time, or along the coordinate that plays its part. The audit tests an answer against
the equations as stated, and a defect is a place where it fails. A breakdown, or ending, is a time at which a march
could not go on. A field's deviation is its RMS about its mean. A multiplier is an unknown uniform source, added to an
equation so that one more condition can be imposed.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.auxiliary_fields import stated_fields
from pdsl.fields.base import Field, Floats
from pdsl.language.errors import ConvergenceError
from pdsl.numerics.threads import threads_of_a_pass
from pdsl.results.work import Work
from pdsl.solvers.base import Candidate, Stalled
from pdsl.solvers.discretisation.estimator import ErrorEstimator
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.memo import Memo
from pdsl.solvers.refinement.loop import Refinement
from pdsl.solvers.steady.adaptive import RefinementFailure, solve_steady
from pdsl.solvers.steady.solvability import SolvabilityCheck
from pdsl.solvers.transient.breakdown import Breakdown
from pdsl.solvers.transient.clock import with_cuts
from pdsl.solvers.transient.marching import solve_marching, stages_of_passes
from pdsl.solvers.transient.safeguards import AmplifiedRounding, MarchResult, without_schedule

_AIM = 1 / 3  # of tol: the first pass's target, at which the second is usually accepted
_TIGHTENING = 8  # of the target, from one pass to the next. Without a mesh passes are cheap, and it is squared.
_TIGHT_TOL = 3e-8  # below it a rough pass comes first, which costs little and leaves an answer if time runs out
_ROUGH_TARGET = 1e-4
_AMPLIFIED = 1e-12  # a rounding error that ends up smaller has hardly grown
_LEAST_TARGET = 1e-14  # about fifty rounding errors
_CONFIRMING_TARGET = 1e-6  # of the adaptive march that confirms a breakdown on a mesh that the user has fixed


class PassSolver(Protocol):
    """Solves passes by a scheme of its own, with steps that it halves from each pass to the next."""

    def __call__(self, level: Level, system: Discretisation) -> PassResult: ...

    def revisit(self, defects: Sequence[Defect]) -> None:
        """Makes the next pass finer where the audit has found these."""

    def saved(self) -> Work: ...

    def restore(self, saved: Work, system: Discretisation) -> None: ...


def solve_pass(
    level: Level, system: Discretisation, previous: PassResult | None = None, stops: Sequence[float] | Floats = ()
) -> PassResult:
    """One adaptive solve, which starts from the `previous` pass's answer. A march's steps end at the `stops`."""
    with threads_of_a_pass(system.size):
        if system.plan.march:
            return solve_marching(level, system, previous, stops)
        return solve_steady(level, system, previous)


class AdaptiveRefinement(Refinement[PassResult, Candidate]):
    """What one pass hands to the next."""

    def __init__(self, system: Discretisation, level: Level, own_solver: PassSolver | None) -> None:
        """Sets the first pass's target, or takes up the passes of a checkpoint.

        `own_solver` replaces the shared Newton and Radau solvers, if the method has such a scheme.
        """
        super().__init__(system.plan.march.start if system.plan.march else 0.0)
        self.first = system
        self.system = system
        self.plan = system.plan
        self.task = level.task
        self.own_solver = own_solver
        self.aim = _AIM * self.task.tol
        self.stages = stages_of_passes(system)
        target = self.aim if self.task.tol > _TIGHT_TOL else _ROUGH_TARGET
        self.level = replace(level, target=target, stages=self.stages[0], is_compared=True)
        self.solvability = SolvabilityCheck(self.plan, self.task.tol)
        self.estimator = ErrorEstimator(system, halving=bool(own_solver) or not level.adaptive)
        self.previous: PassResult | None = None
        self.finished: PassResult | None = None  # a pass that was complete when the solve was saved
        self.defects: list[Defect] = []  # that the audit has found in the last pass
        self.stops = np.empty(0)  # where the audit has asked for steps to end
        self.memo = Memo() if system.saved() is None else self.task.memo
        if self.memo.saved:
            self._restore(self.memo.saved)

    def _saved(self) -> Work:
        """The state between two passes as plain data, for a checkpoint.

        `changes` are the differences between successive passes, `scrutiny` is the state of the check that the
        problem has exactly one solution, and `steps` is the state of a method that takes its own steps.
        """
        level = self.level
        return {
            "level": {"target": level.target, "stages": level.stages, "deviations": level.deviations},
            "mesh": self.system.saved(),
            "previous": self.previous and self.previous.saved(),
            "changes": list(self.estimator.changes),
            "scrutiny": (self.solvability.violations, self.solvability.gain, self.solvability.doubts),
            "steps": self.own_solver and self.own_solver.saved(),
            "stops": self.stops,
        }

    def _restore(self, saved: Work) -> None:
        """Takes up what `_saved` returned, and a pass that had finished since."""
        self.level = replace(self.level, **saved["level"])
        self.system = self.first.restored(saved["mesh"])
        self.previous = _restored_result(saved["previous"], self.first)
        self.finished = _restored_result(saved.get("finished"), self.first)
        self.estimator.recent = [self._own(self.previous)] if self.previous else []
        self.estimator.changes = list(saved["changes"])
        self.solvability.violations, self.solvability.gain, self.solvability.doubts = saved["scrutiny"]
        self.stops = saved.get("stops", self.stops)
        if self.own_solver:
            self.own_solver.restore(saved["steps"], self.first)

    def solve(self) -> PassResult:
        """Solves the next pass, and offers its result to the checkpoint."""
        state = dict(self._saved())
        try:
            result = self.finished or self._solve(replace(self.level, memo=self.memo.part("pass", state.copy)))
        except RefinementFailure as failure:
            raise Stalled(f"{failure}{self.advice}") from None
        steps = self.own_solver and self.own_solver.saved()
        self.memo.keep(partial(dict, state, finished=result.saved(), steps=steps))
        self.finished = None
        return result

    def judge_endings(self) -> None:
        """Also raises if each pass ends sooner than the last. A mesh that is held coarse can blow up by itself."""
        assert self.plan.march
        if not self.level.adaptive:
            if confirmed := self._adaptive_ending():
                raise ConvergenceError(str(confirmed)) from None
            return
        super().judge_endings()
        spans = self.spans
        if self.plan.grid and len(spans) > 2 and spans[-3] > spans[-2] > spans[-1]:
            raise Stalled(
                f"Each finer grid breaks down sooner, the last at {self.plan.march.coordinate} = "
                f"{self.endings[-1].time:.4g}, as happens where diffusion turns negative. If a diffusivity vanishes "
                "with the solution, keep it from changing sign, as in diff(abs(u)*u_x, x), and allow a tol of about "
                "1e-2."
            ) from None

    def _solve(self, level: Level) -> PassResult:
        """One pass, by the method's own scheme if it has one, and otherwise by the shared solvers."""
        if self.own_solver:
            return self.own_solver(level, self.system)
        system = self.system.for_pass(level, self.previous.fields if self.previous else None)
        return solve_pass(replace(level, plan=system.plan), system, self.previous, self.stops)

    def _adaptive_ending(self) -> Breakdown | None:
        """The breakdown of an adaptive march, which confirms one on a fixed mesh. None if that march comes through."""
        level = replace(self.level, adaptive=True, target=min(self.level.target, _CONFIRMING_TARGET))
        system = self.first.free_to_adapt(level.target).for_pass(self.level, None)
        try:
            solve_marching(replace(level, plan=system.plan), system, None)
        except Breakdown as breakdown:
            return breakdown
        return None

    def proposal(self, result: PassResult) -> Candidate:
        """The pass's result as a candidate for the driver, to be compared with the pass before.

        What the audit finds in it is added to `defects`.
        """
        self.defects = []
        fields = self._own(result)
        comparison = self.estimator.compare(result.system, fields, trusted=self.solvability.passes(result))
        if comparison and not self.plan.grid and (rounding := _rounding(result)):  # on a mesh it shows by itself
            comparison = replace(comparison, margin=comparison.margin + rounding.error)
        if comparison and self.solvability.margin:
            comparison = replace(comparison, margin=comparison.margin + self.solvability.margin)
        details = {**result.details, **result.system.details}
        details.pop("notes", None)
        notes = (*result.notes, *self.solvability.notes)
        return Candidate(fields, lambda: comparison, details, notes, revisit=self.defects.extend)

    def _own(self, result: PassResult) -> dict[str, Field]:
        """The fields without the multipliers and the auxiliary ones."""
        return {name: result.fields[name] for name in stated_fields(self.plan.statement)}

    def build_on(self, result: PassResult) -> None:
        """Makes a result that was not good enough the start of the next pass, refined at any defects or kinks.

        Raises Stalled if the passes have stopped making progress.
        """
        self._check_rounding(_rounding(self.previous), _rounding(result))
        self.previous = result
        self.system = self.first.with_mesh_of(result.system)
        if self.defects:
            self._revisit(self.defects)
            return
        self.estimator.check_progress(self.advice)
        self.level = replace(self.level, deviations=result.deviations)
        if self.level.adaptive:
            self.system = self.system.after_pass(result.fields, has_compared=bool(self.estimator.changes))

    def _check_rounding(self, before: AmplifiedRounding | None, now: AmplifiedRounding | None) -> None:
        """Raises once two passes show that no finer one can meet tol."""
        if not (before and now and self.plan.march and min(before.error, now.error) > self.task.tol):
            return
        if now.error < _AMPLIFIED:
            raise self.estimator.stall(self.advice)
        share = f"{now.error:.0e} of" if now.error < 1 else "more than"
        raise Stalled(
            f"Its equations amplify a rounding error in {now.field} near {self.plan.march.coordinate} = {now.time:.4g} "
            f"to {share} the solution's own variation. Either the solution is chaotic, or it stays within rounding of "
            "a state that is unstable. End the domain earlier, or write the equations for the distance from that "
            f"state.{self.advice}"
        )

    def _revisit(self, defects: Sequence[Defect]) -> None:
        """Refines the mesh and the steps at the audit's defects, and forgets the changes and the deviations so far.

        The passes have all missed something alike, so those tell nothing.
        """
        self.estimator.changes = []
        self.previous = without_schedule(self.previous)
        # The usual number of stages magnifies rounding less, in the short steps that may follow.
        self.level = replace(self.level, deviations=None, stages=self.system.stages[1])
        if self.own_solver:
            self.own_solver.revisit(defects)
            return
        self.system = self.system.at_defects(defects)
        for defect in defects:
            if (march := self.plan.march) and march.coordinate in defect.cells:
                ends = np.union1d(self.stops, [march.start, march.end])
                self.stops = with_cuts(ends, defect.cells[march.coordinate])

    def tighten(self) -> None:
        """Sets the next pass's target and mesh.

        Raises Stalled if the target is already down to rounding.
        """
        level = self.level
        exhausted = level.target < _LEAST_TARGET and level.adaptive and not (self.endings or self.own_solver)
        if exhausted and self.estimator.changes:
            raise self.estimator.stall(self.advice)
        target = min(self.aim, level.target / (_TIGHTENING if self.plan.grid else _TIGHTENING**2))
        stages = self.stages[1] if level.stages == self.stages[0] else level.stages
        self.level = replace(level, target=max(target, _LEAST_TARGET / 10), stages=stages)
        if not (self.own_solver and level.adaptive):
            smooth = level.adaptive and (self.plan.has_jumps_in_cells or not self.estimator.has_jumps)
            self.system = self.system.finer(smooth)


def _rounding(result: PassResult | None) -> AmplifiedRounding | None:
    """What a march's dynamics make of one rounding error. None for a steady pass, or where it is not known."""
    return result.rounding if isinstance(result, MarchResult) else None


def _restored_result(saved: Work | None, system: Discretisation) -> PassResult | None:
    """The saved result of a steady pass or of a march, if there is one."""
    if not saved:
        return None
    kind = MarchResult if "safeguards" in saved else PassResult
    return kind.restored(saved, system)
