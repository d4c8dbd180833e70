"""The steady state that `solve` would choose, for each run of a nonlinear batch in which that is plain.

`states.py` follows the branch from rest, and keeps it if it is stable. A run is taken to be on that branch if Newton's
method contracts to one state from rest and from the nearest pilot, and to be as stable as that pilot if no matrix
between their two Jacobians is singular. Any other run is left to a solve of its own.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from pdsl.compiler.grid.system import System
from pdsl.compiler.point import Point
from pdsl.compiler.scales import field_scales
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.numerics.arrays import like, on_host
from pdsl.numerics.bisection import Flags
from pdsl.solvers.batches.check import RunCheck
from pdsl.solvers.batches.parameters import Tensors
from pdsl.solvers.batches.steps import chunks, factored, newton, tensor
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.steady.inertia import lopsided

_SAME = 10.0  # times the target: two states that are nearer are one, iterated to twice
_ARNOLDI_STEPS = 12  # the eigenvalues group, and one that has changed sign lies outside the group
_NEGATIVE = -1e-6  # an exhausted Krylov space adds Ritz values that are zero but for rounding


def natural_states(
    level: Level,
    system: System,
    parameters: Tensors,
    pilots: Sequence[tuple[Statement, Floats]],
    nearest: np.ndarray,
    check: RunCheck,
) -> Floats:
    """As (runs, unknowns), with NaN for a run in doubt. Each pilot has its state, and `nearest` is each run's pilot."""
    states = np.array([state for _, state in pilots])
    found = []
    matrices = [_matrix(system, statement, state, parameters) for statement, state in pilots]
    scales = [field_scales(statement) for statement, _ in pilots]
    rests = np.unique([system.spread({name: scale.offset for name, scale in own.items()}) for own in scales], axis=0)
    units = np.max([system.spread({name: scale.size for name, scale in own.items()}) for own in scales], axis=0)
    units = np.where(units > 0, units, np.inf)  # a multiplier follows from the fields
    for chunk, runs in chunks(system, parameters, 1):
        start = tensor(level, states[nearest[runs]])
        state = newton(level, system, chunk, start)
        point = Point([state], parameters=chunk)
        doubtful = check.behind_a_pole(system, Point([start], parameters=chunk), point)
        for rest in rests:
            start = tensor(level, np.tile(rest, (len(state), 1)))
            system.start(Point([start], parameters=chunk))
            other = newton(level, system, chunk, start, _contracting(like(units, state)))
            doubtful |= _differ(system, on_host(state), on_host(other), _SAME * level.target)
        inverse = factored(system.linearise(point), np.zeros(1))

        def product(
            vectors: Floats, own: np.ndarray = nearest[runs], inverse: Callable[[Tensor], Tensor] = inverse
        ) -> Floats:
            rows = np.empty(vectors.shape)
            for number, matrix in enumerate(matrices):
                rows[own == number] = (vectors[own == number] * np.nan_to_num(units, posinf=0.0)) @ matrix.T
            return np.asarray(on_host(inverse(tensor(level, rows))) / units)

        doubtful |= _has_a_negative_eigenvalue(product, np.tile(lopsided(system), (len(state), 1)))
        found.append(np.where(doubtful[:, None], np.nan, on_host(state)))
    return np.concatenate(found)


def _matrix(system: System, pilot: Statement, state: Floats, varying: Tensors) -> csr_array:
    values = {name: pilot.expansions.get(name) or np.array([pilot.parameters[name]]) for name in varying}
    jacobian = system.linearise(Point([state[None]], parameters=values))
    places = jacobian.pattern.rows, jacobian.pattern.columns
    return csr_array((jacobian.entries[0, 0], places), shape=(system.size, system.size))


def _contracting(units: Tensor) -> Callable[[Tensor], Tensor]:
    """Ends a run whose correction outgrows the first two. Two, since one field may only follow another."""
    sizes: list[Tensor] = []

    def screened(correction: Tensor) -> Tensor:
        sizes.append((correction / units).abs().amax(1))
        return torch.where((sizes[-1] <= torch.stack(sizes[:2]).amax(0))[:, None], correction, torch.nan)

    return screened


def _differ(system: System, first: Floats, second: Floats, share: float) -> Flags:
    found = np.zeros(len(first), bool)
    for name in system.plan.statement.fields:
        ours = first[:, system.columns[name]]
        theirs = second[:, system.columns[name]]
        allowed = share * np.ptp(ours, axis=1) + 1e-9 * np.abs(ours).max(1)
        found |= ~(np.abs(ours - theirs).max(1) <= allowed)
    return found


def _has_a_negative_eigenvalue(product: Callable[[Floats], Floats], start: Floats) -> Flags:
    """Arnoldi's method for one linear map a row. A Ritz value counts whether it has converged or not."""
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
        length *= length > 1e-10  # the eigenvalues are of order one, so less is rounding
        hessenberg[:, step + 1, step] = length
        basis[:, step + 1] = vector / np.where(length > 0, length, np.inf)[:, None]
    sound = np.asarray(np.isfinite(hessenberg).all((1, 2)))
    values = np.linalg.eigvals(np.where(sound[:, None, None], hessenberg[:, :-1], 0.0))
    return np.asarray(~sound | (values.real + np.abs(values.imag) < _NEGATIVE).any(1))
