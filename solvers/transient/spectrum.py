"""The modes of a march's discrete equations that grow, by Arnoldi's method with shift and inversion.

See Saad, Numerical Methods for Large Eigenvalue Problems (SIAM, 2011), chapters 6 and 8.

A march is an integration in time, or along the coordinate that plays its part. An implicit step damps a mode that is
too quick for it, even one that grows, so these rates limit the step. Frozen coefficients give a cheap bound on them, by
von Neumann's analysis. A `Point` is not a place: it holds a batch of states and their time derivatives, each as (batch,
unknowns), with their times and parameters.
"""

from collections.abc import Callable
from functools import reduce
from operator import matmul
from typing import Any

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.linear_solver import LinearSolver
from pdsl.solvers.transient.dispersion import Complex

Array = Any  # real or complex, as the shift is

_VECTORS = 12  # of the Krylov basis: after inversion a few modes dominate, and only the fastest is wanted
_INVARIANT = 1e-10  # a new direction this small beside the others is rounding
_SHIFT_RATIO = 30.0  # a shift tells a rate from zero if it is within about this factor of it
_SLIGHT_TURN = 0.1  # radians in a step, or of the shift if that is less: so little is nothing beside the shift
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
    weights = np.outer(abs(step) ** np.arange(len(point.states) - 1), weights)
    shift: complex = bound + bound.real  # beyond every rate, and then ever nearer to zero
    if abs(shift.imag) < _SLIGHT_TURN * min(shift.real, 1):
        shift = shift.real  # which halves the arithmetic, and sees the same modes
    try:
        while True:
            apply = _resolvent(solver, shift / step, scales)
            inverses, residuals = _ritz_values(apply, weights, type(shift))
            rates = shift - step / inverses
            errors = np.abs(shift - rates) * (residuals / np.abs(inverses) + _SOLVE_ERROR)
            if (growing := rates[rates.real > 2 * errors]).size:
                return complex(growing[growing.real.argmax()])
            if shift.real < _SHIFT_RATIO:
                return 0j
            shift -= shift.real * (1 - 1 / _SHIFT_RATIO)
    except np.linalg.LinAlgError:
        return bound


def _resolvent(solver: LinearSolver, shift: complex, scales: Floats) -> Callable[[Array], Array]:
    """(shift - A)^-1, for the state and its lower rates as (order, unknowns), where A gives their rates."""
    solve = solver.factor(np.array([shift]), scales)
    jacobian = solver.jacobian
    system = jacobian.system
    # Along one axis the entries have been assembled, and a product with them costs far fewer calls.
    is_assembled = solver.is_exact and len(system.plan.grid) == 1 and not system.has_nonlocal
    matrices = [jacobian.matrix(values) for values in jacobian.entries[0, 1:]] if is_assembled else []

    def product(rates: list[Array]) -> Array:
        """The change of the residual for these changes of the state's derivatives."""
        if matrices:
            return reduce(np.add, map(matmul, matrices, rates))
        parts = [np.array([rate.real, rate.imag]) if np.iscomplexobj(rate) else rate[None] for rate in rates]
        real, *imaginary = jacobian.product([np.zeros_like(parts[0]), *parts])
        return real + 1j * imaginary[0] if imaginary else real

    def apply(given: Array) -> Array:
        """Eliminates the rates, solves for the state alone, and then recovers the rates."""
        known = [given[0]]  # what each derivative lacks of the state times its power of the shift
        for row in given[1:]:
            known.append(shift * known[-1] + row)
        state = solve(product(known)[None])
        if len(given) == 1:
            return state
        return np.array([state[0], *(shift**order * state[0] - part for order, part in enumerate(known[:-1], 1))])

    return apply


def _ritz_values(apply: Callable[[Array], Array], weights: Floats, kind: type) -> tuple[Complex, Floats]:
    """Estimates of the operator's largest eigenvalues, and the norms of their residuals in these weights.

    `kind` is the type of its numbers.
    """
    basis: Array = np.zeros((_VECTORS + 1, weights.size), kind)
    hessenberg: Array = np.zeros((_VECTORS + 1, _VECTORS), kind)
    # One application first puts the start on the constraints.
    noise = np.random.default_rng(0).standard_normal(weights.shape) / weights
    vector = (weights * apply(noise.astype(kind))).ravel()
    basis[0] = vector / np.linalg.norm(vector)
    largest = 0.0  # of the entries so far
    for count in range(1, _VECTORS + 1):
        vector = (weights * apply(basis[count - 1].reshape(weights.shape) / weights)).ravel()
        known = basis[:count]
        column = hessenberg[:count, count - 1]
        for _ in range(2):  # twice is enough (Kahan)
            overlaps = (known @ vector.conj()).conj()
            vector -= overlaps @ known
            column += overlaps
        hessenberg[count, count - 1] = length = np.vdot(vector, vector).real ** 0.5
        largest = max(largest, length, *abs(column).tolist())
        if length <= _INVARIANT * largest:  # the subspace is invariant
            break
        basis[count] = vector / length
    values, vectors = np.linalg.eig(hessenberg[:count, :count])
    return values, np.abs(hessenberg[count, count - 1] * vectors[-1])
