"""The mesh on which a march starts: graded toward boundary layers, and fine enough for the initial state.

A march is an integration in time, or along the coordinate that plays its part. A pass is one solve of the whole problem
at one accuracy, and `level` holds its settings. Its `target` is the relative error that it aims at. `system` is the
discrete equations on one mesh. A seed is a faint disturbance that may grow to matter.
"""

from functools import partial

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.errors import ProblemError
from pdsl.language.symbols import jet_variables, nonlocal_terms, symbol
from pdsl.solvers.discretisation.interface import Discretisation, with_unresolved
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.sampling import Points

_LEAST_ERROR = 1e-12  # relative to a field: a mesh's indicators see rounding below it
_SOURCE_TIMES = np.array([0.03, 0.31, 0.71])  # shares of the span, uneven so that no periodic source vanishes at all
_JUMP_EXPONENT = 0.2  # no mesh resolves a jump inside a cell, so it is resolved to this power of the target


def initial_state(system: Discretisation) -> list[Floats]:
    """The state and its lower derivatives, each as a flat array. Raises ProblemError where one has no value."""
    march = system.plan.march
    assert march
    start = [state[0] for state in system.initial(np.array([march.start]))]
    for given in march.initial:
        if not np.isfinite(start[given.order][system.columns[given.field]]).all():
            raise ProblemError("this has no finite value in parts of the domain.", given.conditions[0].origin)
    return start


def resolving_start(level: Level, system: Discretisation, is_first: bool) -> tuple[Discretisation, list[Floats]]:
    """The discretisation that resolves the initial state to the pass's target, and that state on it."""
    march = system.plan.march
    assert march
    start = initial_state(system)
    if is_first and system.plan.grid:
        states = [value[None] for value in (*start, np.zeros(system.size))]
        if graded := system.graded_for_layers(Point(states, np.array([(march.start + march.end) / 2]))):
            system = level.admit(graded)
            start = initial_state(system)
    slack = _slack(level, system)
    while True:  # until the cells are too narrow to cut, or too many to afford
        level.task.tick(f"resolving the initial state with {system.size:,} unknowns")
        state = start[0][None]
        allowed = level.allowed(slack * system.deviations(state), np.abs(system.means(state)))
        unresolved = system.unresolved_at_start(Point([value[None] for value in start], np.array([march.start])))
        finer = system.refined(with_unresolved(system.indicators(state, allowed), unresolved))
        if finer is None and slack < 1:
            finer = _resolving_sources(level, system, slack)
        if finer is None:
            return system, start
        system = level.admit(finer)
        start = initial_state(system)


def _resolving_sources(level: Level, system: Discretisation, slack: float) -> Discretisation | None:
    """The equations on a finer mesh if a faint ripple in their sources needs one, and otherwise None.

    Such a ripple is a seed, as one in the initial state is. `slack` is the factor on the target.
    """
    plan = system.plan
    assert plan.march
    sources = {}
    for name, field in plan.fields.items():
        of_fields = [*nonlocal_terms(field.residual), *(jet.symbol for jet in jet_variables(field.residual))]
        sources[name] = field.residual.xreplace(dict.fromkeys(of_fields, sympy.S.Zero))

    def values(source: Expr, time: float, points: Points) -> Floats:
        assert plan.march
        found = evaluate(plan.statement, source, {}, {**points, plan.march.coordinate: np.array(time)})
        return np.nan_to_num(found, posinf=0.0, neginf=0.0)

    times = plan.march.start + (plan.march.end - plan.march.start) * _SOURCE_TIMES
    varying = {name: part for name, part in sources.items() if part.has(*map(symbol, plan.grid))}
    states = np.vstack([system.state_of({n: partial(values, part, t) for n, part in varying.items()}) for t in times])
    allowed = slack * level.target * system.deviations(states) + _LEAST_ERROR * system.norms(states)
    return system.refined(system.indicators(states, allowed + np.finfo(float).tiny))


def _slack(level: Level, system: Discretisation) -> float:
    """The factor on the pass's target, for the initial state.

    It is above 1 where a jump inside a cell cannot be resolved, and below 1 where any seed may grow.
    """
    if system.plan.has_jumps_in_cells:
        return float(level.target ** (_JUMP_EXPONENT - 1))
    if system.has_nonlocal and level.target > _LEAST_ERROR:
        return _LEAST_ERROR / level.target  # the analysis of growth leaves integrals out, so any seed may matter
    return 1.0
