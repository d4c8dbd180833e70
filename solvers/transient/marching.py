"""One pass over an initial value problem: a march, which is repeated if it may have dropped something that grows.

A march is an integration over the whole span of time. A pass is one solve of the whole problem at one accuracy, and
`level` holds its settings. Its `target` is the relative error that it aims at. Safeguards are the precautions that an
earlier march has shown to be needed. A gain is the relative error of the answer per unit error made on the way. A break
is a time at which the data jump or kink.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pdsl.compiler.discontinuities.breaks import all_switches
from pdsl.fields.base import Floats
from pdsl.language.impulse_limits import undamped_blow
from pdsl.solvers.base import Stalled
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.memo import Memo
from pdsl.solvers.transient.breakdown import Breakdown
from pdsl.solvers.transient.exponential_integrator import ExponentialIntegrator, may_take_substeps
from pdsl.solvers.transient.hybrid_integrator import HybridIntegrator, is_hybrid
from pdsl.solvers.transient.integrator import RadauIntegrator
from pdsl.solvers.transient.radau_step import EXACT_NEWTON
from pdsl.solvers.transient.retries import Retries
from pdsl.solvers.transient.safeguards import AmplifiedRounding, MarchResult, RepeatMarch, Safeguards, without_schedule
from pdsl.solvers.transient.sensitivity import analyse

_MOST_REPEATS = 30  # each follows what grows a little further, and few problems need more than two
_AMPLIFIED = 200.0  # times the target: what a step's error may grow to. For a second pass that is tol.
_ROUGHLY_RIGHT = 0.01  # which is enough for a first pass, since the second takes its sensitivity from it
_ANALYSIS_SLACK = 2.0  # a step's own estimate and the later analysis of it differ a little
_LEAST_TOL_OF_A_BLOW = 1e-3  # a struck beam's cost grows as tol^-2, and takes seconds at 1e-2
_MOST_STAGES = 16  # with more, the iteration limits the steps and the error does not
_HIGHEST_ORDER = 2  # of an equation with so many stages, since each derivative magnifies rounding by their square
_KINK_GAIN = 100.0  # of an error, beyond which steps end at kinks


def solve_marching(
    level: Level, system: Discretisation, previous: PassResult | None, stops: Sequence[float] | Floats = ()
) -> MarchResult:
    """Marches over the whole span. Steps end at the `stops`, as well as at the statement's breaks and features.

    It starts from the safeguards of the `previous` pass, and marches again whenever more prove to be needed.
    """
    if level.task.tol < _LEAST_TOL_OF_A_BLOW and (struck := undamped_blow(level.plan.statement)):
        raise Stalled(
            f"The blow in {struck.origin.cite()} acts at one place and one instant, so it sets off ever shorter waves "
            "that nothing damps. Allow a tol of 1e-2, or give the blow a width and a duration."
        )
    safeguards = previous.safeguards if isinstance(previous, MarchResult) else Safeguards()
    if "safeguards" in level.memo.saved:
        safeguards = Safeguards.restored(level.memo.saved["safeguards"])
    retries = Retries(level)
    for _ in range(_MOST_REPEATS):
        integrator = _integrator_for(level, system)(level, system, previous, safeguards)
        try:
            integrator.run(stops)
            return _checked_result(integrator, is_first=previous is None)
        except RepeatMarch as repeat:
            system = repeat.system
            previous = without_schedule(previous)
            safeguards = repeat.safeguards
        except Breakdown as breakdown:
            more = retries.after(breakdown, integrator.growth, integrator.now.clock) if integrator.growth else None
            if more is None:
                raise
            safeguards = more
        level = replace(level, memo=Memo(None, level.memo.keep))
    raise Stalled(
        "Its equations amplify small errors so strongly that each march takes another course. End the domain earlier."
    )


def stages_of_passes(system: Discretisation) -> tuple[int, int]:
    """The Radau stages of a checked solve's first pass, and of its later ones.

    A step of a few ODEs costs its calls and not its arithmetic. So where the equations are smooth, it has as many
    stages as Newton's method can take together, and far fewer steps are needed.
    """
    plan = system.plan
    if plan.grid or not plan.march or system.has_nonlocal or plan.statement.kinds or all_switches(plan.statement):
        return system.stages
    if not all(0 < order <= _HIGHEST_ORDER for order in plan.march.orders.values()):
        return system.stages
    later = min(2 * (EXACT_NEWTON // (2 * system.size)), _MOST_STAGES)
    return max(system.stages, (later - 2, later))


def _integrator_for(level: Level, system: Discretisation) -> type[RadauIntegrator]:
    """The integrator that follows events and delays, or one that may take exponential substeps, or the plain one."""
    if is_hybrid(level):
        return HybridIntegrator
    return ExponentialIntegrator if may_take_substeps(level, system) else RadauIntegrator


def _checked_result(integrator: RadauIntegrator, is_first: bool) -> MarchResult:
    """The finished march, with what it has learnt of errors that grow.

    It may raise RepeatMarch for ODEs. `is_first` says that no pass came before, so that a rougher march will do.
    """
    level = integrator.level
    system = integrator.system
    history = integrator.history
    level.memo.keep(dict)  # lets go of the steps, which are about to be gathered
    details: dict[str, Any] = {"unknowns": system.size, "steps": len(history), "stages": integrator.method.stages}
    details["notes"] = list(level.plan.statement.notes)
    if isinstance(integrator, HybridIntegrator) and integrator.events:
        lines = (event.origin.text for event in level.plan.lowered.events)
        details["events"] = dict(zip(lines, integrator.events.times))
        details["notes"] += integrator.events.notes
    substeps = np.reshape(integrator.substeps if isinstance(integrator, ExponentialIntegrator) else [], (-1, 3))
    if count := int(substeps[:, 2].sum()):
        details["exponential_substeps"] = count
    meshes = history.meshes() if count else []
    first_norms = history.first_norms()
    with_states = level.keeps_states or not level.plan.grid
    result = MarchResult(**vars(history.result(system, details, with_states)), substeps=substeps, meshes=meshes)
    if growth := integrator.growth:
        rounding = None if is_hybrid(level) else growth.rounding(result, first_norms)
        return replace(result, safeguards=growth.safeguards, rounding=rounding)
    return _with_sensitivity(integrator, result, is_first)


def _with_sensitivity(integrator: RadauIntegrator, result: MarchResult, is_first: bool) -> MarchResult:
    """The result of a march of ODEs, with how strongly it amplifies errors made at each time.

    Raises RepeatMarch if its steps were too long for the errors that this shows to grow.
    """
    level = integrator.level
    used = integrator.safeguards
    harmless = max(_AMPLIFIED * level.target, _ROUGHLY_RIGHT if is_first else 0.0)
    analysis = analyse(level, integrator.system, result, harmless)
    has_kinks = bool(integrator.stepper.switches) and not level.plan.ramps
    gain = (analysis.sensitivity.gains[:, 0] * integrator.control.sizes).max()
    needed = Safeguards(analysis.sensitivity, kinks=used.kinks or bool(has_kinks and gain > _KINK_GAIN))
    if analysis.truncation > _ANALYSIS_SLACK or needed.kinks != used.kinks:
        joined = analysis.sensitivity.joined(used.sensitivity) if used.sensitivity else analysis.sensitivity
        raise RepeatMarch(result.system, replace(needed, sensitivity=joined))
    rounding = AmplifiedRounding(analysis.rounding, analysis.rounded_at, analysis.rounded_in)
    # The analysis leaves out what a delay feeds back and what an event moves, so it may see growth that is not there.
    return replace(result, safeguards=needed, rounding=None if is_hybrid(level) else rounding)
