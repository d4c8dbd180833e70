"""The whole profile of the likelihood in a constant, traced when it is asked for, to be read or drawn.

The profile is the least cost with one constant held and the others free, and the cost is the negative log-likelihood.
A solution keeps no forward model, so the fit is first made again from its estimates, which needs no search.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pdsl import defaults
from pdsl.language.errors import ConvergenceError
from pdsl.language.statement import Statement
from pdsl.numerics.threads import one_blas_thread
from pdsl.results.fit import FitResult, ParameterEstimate, Profile
from pdsl.solvers.base import OutOfTime, Stalled
from pdsl.solvers.inverse.fitting import FitRun
from pdsl.solvers.inverse.forward_model import Unsolvable
from pdsl.solvers.inverse.profile_likelihood import critical_rise, fit_holding
from pdsl.solvers.inverse.scoring import Iterate
from pdsl.solvers.inverse.structure import at_generic_values
from pdsl.solvers.methods import choose
from pdsl.solvers.settings import make_task

_POINTS = 6  # between the estimate and each end of its interval
_MOST_POINTS = 12  # on each side
_HIGHEST = 1.8  # times the critical rise, beyond which a side is not followed
_OPEN_REACH = 2.0  # bold steps, which stand for the way to an end that is infinite


@dataclass(frozen=True)
class _Side:
    """The points of a profile on one side of the estimate."""

    values: list[float]
    rises: list[float]


def traced_profiles(statement: Statement, fit: FitResult, tol: float, names: Sequence[str]) -> dict[str, Profile]:
    """The profile of each of these constants, somewhat beyond the ends of its 95% interval."""
    task = make_task(tol, defaults.SEED, defaults.MAX_SECONDS, defaults.DEVICE)
    run = FitRun(statement, choose(at_generic_values(statement), defaults.METHOD), task, None)
    try:
        with one_blas_thread(), np.errstate(all="ignore"):
            best = run.fitted_again({name: estimate.value for name, estimate in fit.parameters.items()})
            return {name: _traced(best, list(fit.parameters).index(name), fit.parameters[name]) for name in names}
    except OutOfTime:
        raise ConvergenceError(f"the profiles took over {defaults.MAX_SECONDS:g} s. Ask for one at a time.") from None
    except (Stalled, Unsolvable) as failure:
        raise ConvergenceError(f"the profiles could not be traced: {failure}") from None


def _traced(best: Iterate, index: int, estimate: ParameterEstimate) -> Profile:
    critical = critical_rise(best, estimate.freedom)
    below, above = (_side(best, index, end, critical) for end in estimate.interval())
    values = [*below.values[::-1], best.problem.space.natural(best.position)[index], *above.values]
    return Profile(np.array(values), np.array([*below.rises[::-1], 0.0, *above.rises]), critical)


def _side(best: Iterate, index: int, end: float, critical: float) -> _Side:
    """Even steps of the search coordinate toward this end of the interval and past it, while they can be solved."""
    space = best.problem.space
    way = space.position_of(np.full(space.constant_count, end))[index] - best.position[index]
    if np.isinf(way):
        bold_step = space.scales[index] if np.isfinite(space.scales[index]) else abs(best.position[index]) or 1.0
        way = np.sign(way) * _OPEN_REACH * bold_step
    step = np.eye(space.size)[index] * way / _POINTS
    side = _Side([], [])
    last = best
    while len(side.values) < _MOST_POINTS and last.cost - best.cost < _HIGHEST * critical:
        position = space.clipped(last.position + step)
        probe = None if position[index] == last.position[index] else fit_holding(last, index, position)
        if probe is None:
            break
        side.values.append(float(space.natural(probe.position)[index]))
        side.rises.append(probe.cost - best.cost)
        step = probe.position - last.position  # the other constants are likely to go on as they have
        last = probe
    return side
