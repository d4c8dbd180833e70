"""Turns ever tighter fits into candidates, and checks a fit by the correction that the error equation gives it.

That check is defect correction: Stetter, The defect correction principle and discretization methods, Numerische
Mathematik 29 (1978).

A pass fits all time windows of the march to a target for the residual, which is weighted to be about a relative error.
Its gain is the factor by which the residual fell, and a cut is the next target over the present residual. A candidate
is an answer offered to the driver, which sends back its error. The driver takes that from a reference solution if it
has one, and otherwise from the candidate's `Comparison`, whose `factor` multiplies the difference of two fits. A defect
is a failure that the driver's audit found. An escape is a start beside an unstable steady state.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from math import inf, isfinite, log

from pdsl.compiler.audit.defect import Defect
from pdsl.fields.base import Field
from pdsl.solvers.advice import looser_tol
from pdsl.solvers.base import Candidate, Candidates, Comparison, Stalled, Task
from pdsl.solvers.neural.formulation import Formulation
from pdsl.solvers.neural.marching import FittedWindows, RoughPassDiverged, WindowMarch
from pdsl.solvers.neural.stability import MARKED, may_be_unstable
from pdsl.solvers.neural.stalls import RoundingLimit
from pdsl.solvers.neural.unit_selection import ROUGH
from pdsl.solvers.neural.window_fit import NEAR_ROUNDING, ROUNDING

# The first pass's target. An error is usually a few times its residual.
_FIRST_SHARE = 0.25  # of tol
_DENSE_FIRST_SHARE = 0.5  # the same for a dense network, whose residual is rougher and does less harm
_FIRST_TARGETS = (1e-7, 3 * ROUGH)  # its bounds: a tighter one waits until the error has been measured once
_ROUGHEST_SUSPECT = ROUGH / 10  # a pass with a tighter target is not blamed for a blow-up
_AFTER_DIVERGENCE = 30  # by which the target is tightened

# Each later target, as a share of the last residual.
_AIM = 0.65  # of tol, which leaves room for an error that falls more slowly than expected
_OWN_AIM = 0.5  # the same without a reference, where the error is known less well
_MILDEST_CUT = 0.7  # a pass that gains less is not worth its check
_DEEPEST_CUT = 1e-4
_BLIND_CUT = 0.1  # while there is no estimate
_ERROR_PER_RESIDUAL = 3  # assumed then
_MOST_GAIN = 3.0  # asked of the windows that already meet the target, after a pass that disappointed
_STEEPEST_POWER = 1.6  # by which the cut is deepened, where the error falls more slowly than the residual
_MOST_CREDIT = 1e6  # for a pass's gain, which is infinite for the first

# The check by a correction.
_CHECKING_GAIN = 5.0  # by which a correction must lower the residual for its size to measure the error
LEAST_CHECKING_GAIN = 4.0  # that is accepted, since residuals on fresh points scatter
_CREDITED_GAIN = 8  # beyond this, the corrected fit's error is taken to fall with the root of the gain,
_LEAST_FACTOR = 0.25  # down to this share of the correction,
_LEAST_FACTOR_AT_ROUNDING = 0.01  # or this, if it can be corrected no further
_KINKED_FACTOR = 2  # at a kink the linearised problem may be singular, and the error fall as a root of the residual
_DENSE_FACTOR = 1.5  # a dense network's error over its correction, which has an error of its own
_DENSE_WORTH_CHECKING = (1e-2, 10)  # a residual above both the first and the second times tol is not
_MOST_CORRECTED_AXES = 3  # in more, Gaussian units cannot follow a dense network's error
_MUCH_COARSER = 10  # times the residual, for an earlier network to serve as the check

_MOST_ESCAPES = 4  # from one unstable state to the next
_LEFT = "The problem has another steady state, which is unstable."
_UNCORRECTED = "the fit before its last correction, which solved the error equation on fresh points"
_CORRECTED = "its correction, which solved the error equation on fresh points with another kind of network"
_EARLIER = "the network as it was when its residual on fresh points was ten times larger"

Stage = tuple[float, Mapping[str, Field]]  # a residual, and the fields that had it


def refined(march: WindowMarch, formulation: Formulation, task: Task) -> Candidates:
    """Yields a candidate after each pass of the march, and aims the next by the error that this one had."""
    # A rough first pass finds the windows of a nonlinear run cheaply. Any other stops by itself if it becomes costly.
    rough = bool(formulation.along) and not formulation.linear and len(formulation.statement.domain) > 1
    target = min(_FIRST_TARGETS[1], max(_FIRST_TARGETS[0], _FIRST_SHARE * task.tol))
    if rough:
        target = task.tol / 2 if task.tol > ROUGH / 2 else ROUGH
    is_corrected = march.is_dense and len(formulation.statement.domain) <= _MOST_CORRECTED_AXES  # by Gaussian units
    if is_corrected:  # each further digit costs it as much as all before, so it does not aim beyond the need
        target = max(target, _DENSE_FIRST_SHARE * task.tol)
    gain = 1.0
    earlier = None  # the fields of the last pass
    if saved := task.memo.saved:
        target, gain, earlier = saved["target"], saved["gain"], saved["earlier"]
    before = inf, inf  # its residual and its error
    least = inf  # error so far
    stability = _StableStateSearch(formulation)
    defects: list[Defect] = []
    stages: list[Stage] = []
    while True:
        memo = task.memo.part("march", partial(dict, target=target, gain=gain, earlier=earlier))
        try:
            march.refine(target, gain, memo, rough=rough and not earlier and target > _ROUGHEST_SUSPECT)
        except RoughPassDiverged:
            target /= _AFTER_DIVERGENCE
            continue
        except Stalled as stall:
            raise _with_advice(stall, least) from None
        if stability.restarts(march):
            earlier = None
            gain = 1.0
            continue
        fields = formulation.present(march.fields())
        compare = cache(partial(_by_correction, march, earlier))
        if is_corrected:
            compare = cache(partial(compared, march.formulation, task, march.fitted(), march.residual, [*stages]))
        error = yield Candidate(fields, compare, march.details, stability.notes, defects.extend)
        if defects:  # no correction of a fit that has missed something measures its error
            march.revisit(defects)
            defects.clear()
            stages.clear()
            earlier = None
            gain = 1.0
            before = inf, inf
            least = inf
            continue
        residual = march.residual
        least = min(least, error)
        if obstacle := march.obstacle or (RoundingLimit() if residual <= ROUNDING and earlier else None):
            raise _with_advice(obstacle, least)
        stages.append((residual, fields))
        if compare.cache_info().currsize and not is_corrected:  # the driver asked for it, so there is no reference
            ratio = _cut_for_a_check(task.tol, residual, error, compare(), march.gain)
            gain = _CHECKING_GAIN
        else:
            # A dense network gains little by each step near its limit, so an aim that is too deep costs it most.
            ratio, gain = _next_cut(task.tol, residual, error, *before, 1.0 if march.is_dense else _STEEPEST_POWER)
        target = residual * max(ratio, _DEEPEST_CUT)
        earlier = fields
        before = residual, error


def _with_advice(stall: Stalled, error: float) -> Stalled:
    """The stall, with the tol that an answer of this error has met, if that is of any use."""
    stall.args = (f"{stall}{looser_tol(error)}",)
    return stall


class _StableStateSearch:
    """Leads a steady fit with no guess to a stable state, and marks an unstable one that a guess has chosen."""

    def __init__(self, formulation: Formulation) -> None:
        """Starts with the question open if the problem is steady and nonlinear. `notes` are for the user."""
        self._formulation = formulation
        self._is_open = may_be_unstable(formulation)  # whether the question of stability is still to be settled
        self._escapes = 0
        self.notes: tuple[str, ...] = ()

    def restarts(self, march: WindowMarch) -> bool:
        """Tests the march's state, and returns whether it has moved the march to another start.

        `formulation.start` is set if the user gave a guess. It raises if there is no single way out of an unstable
        state, or if too many have been taken.
        """
        if not self._is_open or not (found := march.instability()):
            self._is_open = False
            return False
        if self._formulation.start:
            self._is_open = False
            self.notes = (MARKED,)
            return False
        if len(found.escapes) != 1 or self._escapes == _MOST_ESCAPES:
            raise found.refusal(self._formulation)
        self._escapes += 1
        self.notes = (_LEFT,)
        march.restart(found.escapes[0])
        return True


def _cut_for_a_check(tol: float, residual: float, error: float, comparison: Comparison | None, gain: float) -> float:
    """The share of the residual to aim for, where the next pass must also serve as the check on this one.

    `gain` is that of the pass just made, and `error` is the estimate that `comparison` gave.
    """
    own = _ERROR_PER_RESIDUAL * residual
    if comparison and isfinite(error):
        # The estimate was the earlier fit's error. This fit's is less, and must be within tol to pass next time.
        own = error / comparison.factor / min(gain, _MOST_CREDIT)
    return min(1 / _CHECKING_GAIN, _OWN_AIM * tol / max(own, ROUNDING))


def _next_cut(
    tol: float, residual: float, error: float, last_residual: float, last_error: float, steepest: float
) -> tuple[float, float]:
    """The share of the residual to aim for, and the gain asked even of windows that are already below that."""
    if not isfinite(error):
        return _BLIND_CUT, _MOST_GAIN
    ratio = min(_MILDEST_CUT, _AIM * tol / error)
    if error < last_error / 2 < inf and 0 < residual < last_residual:
        # The last aim worked. An error that fell more slowly than the residual will do so again.
        power = log(last_residual / residual) / log(last_error / error)
        return ratio ** min(steepest, max(1.0, power)), 1.0
    return ratio, min(1 / ratio, _MOST_GAIN)


def _by_correction(march: WindowMarch, earlier: Mapping[str, Field] | None) -> Comparison | None:
    """Compares a pass with the one before, whose error the difference is. None unless the residual fell enough."""
    if not earlier or march.gain < LEAST_CHECKING_GAIN:
        return None
    least = _LEAST_FACTOR_AT_ROUNDING if march.residual <= NEAR_ROUNDING else _LEAST_FACTOR
    factor = max(least, min(1.0, (_CREDITED_GAIN / march.gain) ** 0.5))
    if march.formulation.kinked:
        factor *= _KINKED_FACTOR
    return Comparison(earlier, _UNCORRECTED, factor, march.residual)


def compared(
    formulation: Formulation, task: Task, fitted: FittedWindows, residual: float, earlier: Sequence[Stage]
) -> Comparison | None:
    """The check of a dense network: Gaussian units correct it, and where they cannot, its own progress must tell.

    `earlier` are the stages on its way.
    """
    if residual > max(_DENSE_WORTH_CHECKING[0], _DENSE_WORTH_CHECKING[1] * task.tol):
        return None
    if len(formulation.statement.domain) <= _MOST_CORRECTED_AXES:
        march = WindowMarch(formulation, task, fitted)
        try:
            march.refine(residual / _CHECKING_GAIN, 1.0)
        except Stalled:
            return None
        if not march.obstacle:
            return Comparison(formulation.present(march.fields()), _CORRECTED, _DENSE_FACTOR, march.residual)
    coarser = [old for old_residual, old in earlier if old_residual >= _MUCH_COARSER * residual]
    return Comparison(coarser[-1], _EARLIER, margin=residual) if coarser else None
