"""One pass over a steady batch, by Newton's method, and the choice among a nonlinear run's states.

A single solve follows the branch from rest, and keeps it if it is stable. A run is taken to be on that branch if
Newton's method contracts to one state from rest and from the nearest pilot, and to be as stable as that pilot if no
matrix between their two Jacobians is singular. That is so unless J_run⁻¹ J_pilot has a negative eigenvalue, which
Arnoldi's method looks for (Saad, Numerical Methods for Large Eigenvalue Problems, SIAM, 2011, chapter 6). Any other run
is left to a solve of its own.

A run is the solution for one set of parameter values. A pass solves the runs together on a shared mesh, and each is
finer than the last. A pilot is an adaptive solve of one extreme run, and the pilots choose the mesh and the steps that
all runs share. Rest is the uniform state that the conditions suggest. `units` holds the likely size of each unknown. A
`Point` is not a place: it holds a batch of states and their time derivatives, each as (batch, unknowns), with their
times and parameters.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from scipy import sparse

from pdsl.compiler.point import Point
from pdsl.compiler.scales import field_scales
from pdsl.fields.base import Floats
from pdsl.numerics.arrays import Array, like, on_host
from pdsl.numerics.bisection import Flags
from pdsl.numerics.linear import Solve
from pdsl.solvers.batches.parameters import RunParameters
from pdsl.solvers.batches.pilots import states_on
from pdsl.solvers.batches.shared_pass import PassValues, SharedPass
from pdsl.solvers.discretisation.batched import SOLVER_ROUNDING
from pdsl.solvers.steady.inertia import asymmetric_state

_SAME = 10.0  # times the target: two states that are nearer are one, iterated to twice
_ARNOLDI_STEPS = 12  # the eigenvalues cluster, and one that has changed sign lies outside the cluster
_NEGATIVE = -1e-6  # an exhausted Krylov space adds Ritz values that are zero but for rounding
_EXHAUSTED = 1e-10  # the eigenvalues are of order one, so a shorter Krylov vector is rounding
_NO_SHIFT = np.zeros(1)


def solve_steady_runs(shared: SharedPass, parameters: RunParameters, starts: Callable[[slice], Floats]) -> PassValues:
    """Solves all runs on the pass's mesh, and returns their values at the output points, with their flags.

    `starts` gives the states from which a slice of the runs is iterated, with NaN for a run that is in doubt.
    """
    system = shared.system
    chunks = list(shared.chunks(parameters, shared.equations.runs_at_once(1)))
    found = PassValues.failed(chunks[-1][0].stop, shared.shapes())
    for runs, own in chunks:
        start = starts(runs)
        found.suspect[runs] = ~np.isfinite(start).all(axis=1)
        if found.suspect[runs].all():
            continue
        states = _newton(shared, own, shared.equations.array(start))
        on_numpy = on_host(states)
        if not np.isfinite(on_numpy).any():
            continue
        found.suspect[runs] |= shared.check.of_states(system, Point([states], parameters=own))
        found.deviations[runs] = [system.deviations(state[None])[: len(found.values)] for state in on_numpy]
        for name, read in shared.readers.items():
            found.values[name][runs] = on_host(read(states))
    return found


def _newton(shared: SharedPass, parameters: RunParameters, start: Array, units: Floats | None = None) -> Array:
    """The steady state of each run, or NaN.

    With `units` to measure corrections in, a run is given up as soon as one outgrows the first two, so that it cannot
    leave for a distant root. Two, since one field may only follow another.
    """
    system = shared.system
    sizes: list[Floats] = []
    solve: Solve | None = None

    def correct(states: Array) -> Array:
        """Newton's correction, as (1, runs, unknowns), with NaN for a run that is given up."""
        nonlocal solve
        shared.level.task.tick(f"Newton's method, for {len(start)} runs")
        point = Point([states[0]], parameters=parameters)
        if solve is None or not system.linear:
            solve = shared.equations.factor(system.linearise(point), _NO_SHIFT, shared.allowed)
        correction = solve(system.residual(point))
        if units is not None:
            sizes.append(np.abs(on_host(correction) / units).max(axis=1))
            correction[like(~(sizes[-1] <= np.max(sizes[:2], axis=0)), correction)] = np.nan
        return correction[None]

    return shared.iterate(correct, start[None], 0.0)[0]


def natural_states(shared: SharedPass, parameters: RunParameters) -> Floats:
    """The state that a single solve would choose for each run, as (runs, unknowns), with NaN where that is in doubt.

    The tests are those at the top of this file. `asymmetric_state` starts Arnoldi's method, so that no mode is
    missed by symmetry.
    """
    system = shared.system
    array = shared.equations.array
    pilots = shared.pilots.solved
    nearest = shared.pilots.nearest(parameters)
    pilot_states = np.concatenate([states_on(system, pilot.result) for pilot in pilots])
    matrices = [
        system.linearise(Point([state[None]], parameters=pilot.values)).matrices()[0]
        for pilot, state in zip(pilots, pilot_states)
    ]
    scales = [field_scales(pilot.statement) for pilot in pilots]
    rests = np.unique([system.uniform({name: scale.offset for name, scale in own.items()}) for own in scales], axis=0)
    units = np.max([system.spread({name: scale.size for name, scale in own.items()}) for own in scales], axis=0)
    units = np.where(units > 0, units, np.inf)  # a multiplier follows from the fields
    found = np.full((len(nearest), system.size), np.nan)
    for runs, own in shared.chunks(parameters, shared.equations.runs_at_once(1)):
        start = array(pilot_states[nearest[runs]])
        point = Point([_newton(shared, own, start)], parameters=own)
        states = on_host(point.states[0])
        if not np.isfinite(states).any():
            continue
        doubtful = shared.check.behind_a_pole(system, Point([start], parameters=own), point)
        for rest in rests:
            start = array(np.tile(rest, (len(states), 1)))
            system.start(Point([start], parameters=own))
            doubtful |= _differ(shared, states, on_host(_newton(shared, own, start, units)))
        if doubtful.all():
            continue
        inverse = shared.equations.factor(system.linearise(point), _NO_SHIFT, shared.allowed)
        quotient = partial(_jacobian_quotient, shared, inverse, matrices, nearest[runs], units)
        doubtful |= _has_a_negative_eigenvalue(quotient, np.tile(asymmetric_state(system), (len(states), 1)))
        found[runs] = np.where(doubtful[:, None], np.nan, states)
    return found


def _jacobian_quotient(
    shared: SharedPass,
    inverse: Solve,
    matrices: Sequence[sparse.csc_array],
    nearest: np.ndarray,
    units: Floats,
    vectors: Floats,
) -> Floats:
    """J_run⁻¹ J_pilot times one vector a run, measured in `units`. `nearest` picks each run's pilot from `matrices`."""
    changes = vectors * np.nan_to_num(units, posinf=0.0)
    rows = np.empty(vectors.shape)
    for number, matrix in enumerate(matrices):
        rows[nearest == number] = changes[nearest == number] @ matrix.T
    return np.asarray(on_host(inverse(shared.equations.array(rows))) / units)


def _differ(shared: SharedPass, first: Floats, second: Floats) -> Flags:
    """For each run, whether two results of Newton's method are different states. One that failed is different."""
    system = shared.system
    found = np.zeros(len(first), bool)
    for name in system.plan.statement.fields:
        ours = first[:, system.columns[name]]
        theirs = second[:, system.columns[name]]
        allowed = _SAME * shared.level.target * np.ptp(ours, axis=1) + SOLVER_ROUNDING * np.abs(ours).max(axis=1)
        found |= ~(np.abs(ours - theirs).max(axis=1) <= allowed)
    return found


def _has_a_negative_eigenvalue(product: Callable[[Floats], Floats], start: Floats) -> Flags:
    """For each run, whether Arnoldi's method finds a negative eigenvalue of its linear map, or fails.

    `product` applies each run's map to its row of (runs, unknowns). A Ritz value counts whether it has converged or
    not.
    """
    steps = min(_ARNOLDI_STEPS, start.shape[1])
    basis = np.zeros((len(start), steps + 1, start.shape[1]))
    hessenberg = np.zeros((len(start), steps + 1, steps))
    basis[:, 0] = start / np.linalg.norm(start, axis=1, keepdims=True)
    for step in range(steps):
        vector = product(basis[:, step])
        for _ in range(2):  # once does not keep the basis orthogonal
            parts = np.einsum("rbn,rn->rb", basis, vector)
            vector = vector - np.einsum("rb,rbn->rn", parts, basis)
            hessenberg[:, :, step] += parts
        length = np.linalg.norm(vector, axis=1)
        length *= length > _EXHAUSTED
        hessenberg[:, step + 1, step] = length
        basis[:, step + 1] = vector / np.where(length > 0, length, np.inf)[:, None]
    sound = np.asarray(np.isfinite(hessenberg).all((1, 2)))
    values = np.linalg.eigvals(np.where(sound[:, None, None], hessenberg[:, :-1], 0.0))
    return np.asarray(~sound | (values.real + np.abs(values.imag) < _NEGATIVE).any(1))
