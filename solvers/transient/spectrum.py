"""The modes of a march's discrete equations that grow, by Arnoldi's method with shift and inversion.

See Saad, Numerical Methods for Large Eigenvalue Problems (SIAM, 2011), chapters 6 and 8.

A march is an integration in time, or along the coordinate that plays its part. An implicit step damps a mode that is
too quick for it, even one that grows, so these rates limit the step. Frozen coefficients give a cheap bound on them, by
von Neumann's analysis. A `Point` is not a place: it holds a batch of states and their time derivatives, each as (batch,
unknowns), with their times and parameters.
"""

from collections.abc import Callable

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.linear_solver import LinearSolver
from pdsl.solvers.transient.dispersion import Complex

_VECTORS = 12  # of the Krylov basis: after inversion a few modes dominate, and only the fastest is wanted
_INVARIANT = 1e-10  # a new direction this small beside the others is rounding
_SHIFT_RATIO = 30.0  # a shift tells a rate from zero if it is within about this factor of it
_SOLVE_ERROR = 3e-3  # of an iterative solve


def growing_rate(
    level: Level, system: Discretisation, point: Point, bound: complex, step: float, scales: Floats
) -> complex:
    """The eigenvalue that grows fastest, per step, of those that the step may damp. Zero if none grows.

    `bound` is the fastest that frozen coefficients allow, and `scales` put the fields' units on a par. `point` is a
    batch of one. Where the search fails, the bound stands.
    """
    solver = system.linear_solver(level)
    solver.refuse_approximations()
    solver.hold(system.linearise(point))
    weights = np.sqrt(system.shares) / system.spread(np.where(np.isfinite(scales), scales, scales.min()))
    shift = bound + bound.real  # beyond every rate, and then ever nearer to zero
    try:
        while True:
            apply = _resolvent(solver, shift / step, scales)
            inverses, residuals = _ritz_values(apply, np.outer(abs(step) ** np.arange(len(point.states) - 1), weights))
            rates = shift - step / inverses
            errors = np.abs(shift - rates) * (residuals / np.abs(inverses) + _SOLVE_ERROR)
            if (growing := rates[rates.real > 2 * errors]).size:
                return complex(growing[growing.real.argmax()])
            if shift.real < _SHIFT_RATIO:
                return 0j
            shift = complex(shift.real / _SHIFT_RATIO, shift.imag)
    except np.linalg.LinAlgError:
        return bound


def _resolvent(solver: LinearSolver, shift: complex, scales: Floats) -> Callable[[Complex], Complex]:
    """(shift - A)^-1, for the state and its lower rates as (order, unknowns), where A gives their rates."""
    solve = solver.factor(np.array([shift]), scales)
    jacobian = solver.jacobian
    system = jacobian.system
    # Along one axis the matrices have been assembled, and a product with them costs far fewer calls.
    matrices = jacobian.matrices() if solver.is_exact and len(system.plan.grid) == 1 and not system.has_nonlocal else []

    def product(states: list[Complex]) -> Complex:
        if matrices:
            return np.asarray(sum(matrix @ state for matrix, state in zip(matrices[1:], states[1:])))
        real, imaginary = jacobian.product([np.array([state.real, state.imag]) for state in states])
        return np.asarray(real + 1j * imaginary)

    def apply(given: Complex) -> Complex:
        """Eliminates the rates, solves for the state alone, and then recovers the rates."""
        states = [np.zeros(system.size, complex)]
        for row in given:
            states.append(shift * states[-1] - row)
        change = -solve(product(states)[None])[0]
        return np.array([state + shift**order * change for order, state in enumerate(states[:-1])])

    return apply


def _ritz_values(apply: Callable[[Complex], Complex], weights: Floats) -> tuple[Complex, Floats]:
    """Estimates of the operator's largest eigenvalues, and the norms of their residuals in these weights."""
    basis = np.zeros((_VECTORS + 1, weights.size), complex)
    hessenberg = np.zeros((_VECTORS + 1, _VECTORS), complex)
    # One application first puts the start on the constraints.
    noise = np.random.default_rng(0).standard_normal(weights.shape) / weights
    vector = (weights * apply(noise.astype(complex))).ravel()
    basis[0] = vector / np.linalg.norm(vector)
    count = 0
    while count < _VECTORS:
        vector = (weights * apply(basis[count].reshape(weights.shape) / weights)).ravel()
        for _ in range(2):  # twice is enough (Kahan)
            overlaps = (basis[: count + 1] @ vector.conj()).conj()
            vector = vector - overlaps @ basis[: count + 1]
            hessenberg[: count + 1, count] += overlaps
        count += 1
        hessenberg[count, count - 1] = length = np.linalg.norm(vector)
        if length <= _INVARIANT * np.abs(hessenberg).max():  # the subspace is invariant
            break
        basis[count] = vector / length
    values, vectors = np.linalg.eig(hessenberg[:count, :count])
    return values, np.abs(hessenberg[count, count - 1] * vectors[-1])
