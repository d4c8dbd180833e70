"""Turns ever tighter fits into candidates, and checks a fit by the correction that the error equation gives it."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from math import inf, isfinite, log

from pdsl.compiler.audit.defect import Defect
from pdsl.fields.base import Field
from pdsl.solvers.advice import looser_tol
from pdsl.solvers.base import Candidate, Candidates, Comparison, Stalled, Task
from pdsl.solvers.neural.enrichment import ROUGH, ROUNDING
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.marching import RoughPassDiverged, RoundingLimit, WindowMarch
from pdsl.solvers.neural.model import Model
from pdsl.solvers.neural.stability import MARKED, may_be_unstable

_CHECKING_GAIN = 5.0  # by which a correction must lower the residual for its size to measure the error
_MOST_ESCAPES = 4  # from one unstable state to the next
_LEFT = "The problem has another steady state, which is unstable."
_UNCORRECTED = "the fit before its last correction, which solved the error equation on fresh points with new units"
_CORRECTED = "its correction, which solved the error equation on fresh points with another kind of network"
_EARLIER = "the network as it was when its residual on fresh points was ten times larger"


def refined(march: WindowMarch, formulation: Formulation, task: Task) -> Candidates:
    """Aims each pass by the error that the last one's residual turned out to mean."""
    # A rough first pass finds the windows of a nonlinear run cheaply. Any other stops by itself if it becomes costly.
    rough = formulation.along and not formulation.linear and len(formulation.statement.domain) > 1
    target = min(3 * ROUGH, max(1e-7, task.tol / 4))
    if rough:
        target = task.tol / 2 if task.tol > ROUGH / 2 else ROUGH
    gain, earlier, before = 1.0, None, (inf, inf)
    if saved := task.memo.saved:
        target, gain, earlier = saved["target"], saved["gain"], saved["earlier"]
    stability, defects, least = _StableStateSearch(formulation), list[Defect](), inf
    while True:
        memo = task.memo.part("march", partial(dict, target=target, gain=gain, earlier=earlier))
        try:
            march.refine(target, gain, memo, rough=bool(rough) and not earlier and target > ROUGH / 10)
        except RoughPassDiverged:
            target /= 30
            continue
        if stability.restarts(march):
            earlier, gain = None, 1.0
            continue
        fields = formulation.present(march.fields())
        compare = cache(partial(_by_correction, march, earlier))
        error = yield Candidate(fields, compare, march.details, stability.notes, defects.extend)
        if defects:  # no correction of a fit that has missed something measures its error
            march.revisit(defects)
            defects.clear()
            earlier, gain, before, least = None, 1.0, (inf, inf), inf
            continue
        residual, least = march.residual, min(least, error)
        if obstacle := march.obstacle or (RoundingLimit() if residual <= ROUNDING and earlier else None):
            obstacle.args = (f"{obstacle}{looser_tol(least)}",)
            raise obstacle
        if compare.cache_info().currsize:  # there is no reference
            comparison = compare()
            # The estimate was the earlier fit's error. This fit's is less, and must be within tol to pass next time.
            own = error / comparison.factor / min(march.gain, 1e6) if comparison and isfinite(error) else 3 * residual
            ratio, gain = min(1 / _CHECKING_GAIN, 0.5 * task.tol / max(own, ROUNDING)), _CHECKING_GAIN
        else:
            ratio, gain = _next_cut(task.tol, residual, error, *before)
        target, earlier, before = residual * max(ratio, 1e-4), fields, (residual, error)


class _StableStateSearch:
    """Leads a steady fit with no guess to a stable state, and marks an unstable one that a guess has chosen."""

    def __init__(self, formulation: Formulation) -> None:
        self._formulation, self._is_open, self._escapes = formulation, may_be_unstable(formulation), 0
        self.notes: tuple[str, ...] = ()

    def restarts(self, march: WindowMarch) -> bool:
        """Whether it has moved the march to another start."""
        if not self._is_open or not (found := march.instability()):
            self._is_open = False
            return False
        if self._formulation.start:
            self._is_open, self.notes = False, (MARKED,)
            return False
        if len(found.escapes) != 1 or self._escapes == _MOST_ESCAPES:
            raise found.refusal(self._formulation)
        self._escapes, self.notes = self._escapes + 1, (_LEFT,)
        march.restart(found.escapes[0])
        return True


def _next_cut(
    tol: float, residual: float, error: float, last_residual: float, last_error: float
) -> tuple[float, float]:
    """The share of the residual to aim for, and the gain asked even of windows that are already below that."""
    if not isfinite(error):
        return 0.1, 3.0
    ratio = min(0.7, 0.65 * tol / error)
    if error < last_error / 2 < inf and 0 < residual < last_residual:
        # The last aim worked. An error that fell more slowly than the residual will do so again.
        return ratio ** min(1.6, max(1.0, log(last_residual / residual) / log(last_error / error))), 1.0
    return ratio, min(1 / ratio, 3.0)


def _by_correction(march: WindowMarch, earlier: Mapping[str, Field] | None) -> Comparison | None:
    """The difference is the earlier fit's error. Only a far lower residual earns the corrected one any credit."""
    if not earlier or march.gain < 0.8 * _CHECKING_GAIN:
        return None
    least = 0.01 if march.residual <= 30 * ROUNDING else 0.25  # one at rounding can be corrected no further
    return Comparison(earlier, _UNCORRECTED, max(least, min(1.0, (8 / march.gain) ** 0.5)), march.residual)


def compared(
    formulation: Formulation, task: Task, model: Model, residual: float, earlier: Sequence[tuple[float, Model]]
) -> Comparison | None:
    """The check of a trained network. Gaussian units correct it; where they cannot, its own progress must tell."""
    if residual > max(1e-2, 10 * task.tol):
        return None
    if len(formulation.statement.domain) <= 3:
        march = WindowMarch(formulation, task, model)
        try:
            march.refine(residual / _CHECKING_GAIN, 1.0)
        except Stalled:
            return None
        if not march.obstacle:
            return Comparison(formulation.present(march.fields()), _CORRECTED, factor=1.5, margin=march.residual)
    coarser = [old for old_residual, old in earlier if old_residual >= 10 * residual]
    return Comparison(formulation.present(coarser[-1].fields), _EARLIER, margin=residual) if coarser else None
