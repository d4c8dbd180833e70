"""A start for Newton's method where a problem has unknown constants, such as a cable's tension or a free end.

A constant often multiplies a derivative, so in a uniform state it has no effect and the Jacobian is singular. With the
constants held at their guesses, the fields have more conditions than they can meet. They are fitted to them all by the
Gauss-Newton method (Björck, Numerical Methods for Least Squares Problems, SIAM, 1996, section 9.2), which gives them
about the right shape.
"""

import numpy as np
from scipy.linalg import lstsq

from pdsl.compiler.scales import field_scales
from pdsl.solvers.steady.newton_corrector import DiscreteState
from pdsl.solvers.steady.step_limiter import StepLimiter

_MOST_UNKNOWNS = 1500  # for a dense factorisation to take about a second
_STEPS = 12
_SETTLED = 0.01  # of a field's likely size: after so small a change the shape is good enough
_SHARES = 0.5 ** np.arange(10)  # of a step, which are tried in turn


def fitted_to_constants(start: DiscreteState) -> DiscreteState:
    """The state whose fields best satisfy the problem at the constants of `start`. Without any, it is `start`."""
    system = start.system
    statement = system.plan.statement
    is_constant = system.spread({name: 1.0 for name, coordinates in statement.fields.items() if not coordinates}) > 0
    if not is_constant.any() or is_constant.all() or system.size > _MOST_UNKNOWNS:
        return start
    scales = field_scales(statement)
    sizes = np.array([scales[name].size if name in scales else 1.0 for name in system.columns])
    directions = np.diag(system.spread(sizes))[~is_constant]
    poles = StepLimiter(system)
    state = start
    for _ in range(_STEPS):
        matrix = state.jacobian().product([directions]).T
        residual = state.residual()[0]
        if not (np.isfinite(matrix).all() and np.isfinite(residual).all()):
            break
        # Rows of unit length have no units, and they favour the conditions, whose derivatives are of lower order.
        lengths = np.linalg.norm(matrix, axis=1)
        weights = 1 / np.where(lengths > 0, lengths, np.inf)
        step = -(lstsq(matrix * weights[:, None], residual * weights, lapack_driver="gelsy")[0] @ directions)[None]
        step *= poles.reach(state.values, step) if poles else 1.0
        misfit = np.linalg.norm(residual * weights)
        trials = (state.plus(share * step) for share in _SHARES)
        better = next((trial for trial in trials if np.linalg.norm(trial.residual()[0] * weights) < misfit), None)
        state = better or state
        if not better or np.max(system.norms(step) / sizes) < _SETTLED:
            break
    return state
