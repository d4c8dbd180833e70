"""GMRES for a flow in three dimensions that is too large to factorise.

The preconditioner has three stages. A direct solve of the coarse level, the Taylor-Hood pair of degrees 2 and 1,
carries convection and the smooth part of the pressure. The rest of the pressure comes from its mass matrix, which is
spectrally equivalent to the Schur complement (H. Elman, D. Silvester and A. Wathen, Finite Elements and Fast Iterative
Solvers, Oxford, 2nd edition, 2014). Block Gauss-Seidel over whole cells then smooths the other fields.

`unknowns` is a mask that picks the rows and columns to solve with. A matrix's `units` squared are the diagonal of the
Schur complement, about, in the rows of a pressure. A pinned unknown is the one vertex that is held where a pressure is
fixed only up to a constant.
"""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.sparse.linalg import LinearOperator, gmres

from pdsl.compiler.levelsets import Mask
from pdsl.numerics.linear import KrylovFailure, Solve
from pdsl.solvers.fem.factorisations import BlockMatrix
from pdsl.solvers.fem.space import ProductSpace
from pdsl.solvers.fem.two_level import coarse_unknowns

if TYPE_CHECKING:
    from pdsl.solvers.fem.discretisation import Galerkin

_REDUCTION = 1e-6  # of the residual. A pressure is less accurate than that, and Newton's method must still advance.
_RESTART = 100  # iterations: GMRES stagnates if it forgets the few slow modes of the pressure
_MOST_RESTARTS = 4
# Of the Schur complement, added to the coarse level. Its pair is unstable in a corner cell, and would overshoot there.
_STABILISATION = 0.1


def _cell_blocks(space: ProductSpace, unknowns: Mask) -> list[list[int]]:
    """For each cell those of these unknowns that reach it, in NGSolve's numbering."""
    numbers = np.full(space.size, -1)
    numbers[space.spatial] = np.arange(len(space.spatial))
    numbers[~unknowns] = -1
    blocks: list[list[int]] = [[] for _ in range(len(space.mesh.cells))]
    for name, basis in space.bases.items():
        for own in basis.classes:
            for cell, row in zip(own.cells.tolist(), numbers[space.columns[name]][own.dofs]):
                blocks[cell] += row[row >= 0].tolist()
    return [block for block in blocks if block]


def _sweeps(matrix: BlockMatrix, unknowns: Mask) -> Solve:
    """One sweep of block Gauss-Seidel over the cells, and one back."""
    with matrix.space.threads():
        smoother = matrix.ngsolve.CreateBlockSmoother(_cell_blocks(matrix.space, unknowns))

    def sweep(residual: Any, result: Any) -> None:
        smoother.Smooth(result, residual)
        smoother.SmoothBack(result, residual)

    return matrix.on_arrays(sweep, unknowns)


def _schur_entries(system: "Galerkin", matrix: BlockMatrix, is_pressure: Mask) -> Any:
    """The entries of the pressure's mass matrix, scaled on both sides to the Schur complement's diagonal.

    That allows for a viscosity that varies, for the step of a march, and for the sign with which each row is written.
    """
    space = system.space
    rows = np.flatnonzero(is_pressure)
    masses = np.abs(space.scipy_matrix(system.mass_entries).diagonal()[rows])
    roots = np.zeros(space.size)
    roots[rows] = matrix.units[rows] / np.sqrt(masses)
    by_row = np.zeros(space.size, matrix.entries.dtype)
    by_row[rows] = roots[rows] * np.sign(matrix.schur_diagonal(rows))
    return system.mass_entries * space.by_entry(by_row) * roots[space.pattern[0]]


def saddle_point_solver(system: "Galerkin", matrix: BlockMatrix, unknowns: Mask) -> Solve:
    """Solves with the rows and columns of these unknowns, of which some are a pressure's. May raise KrylovFailure."""
    space = system.space
    lacks_diagonal = (matrix.diagonal == 0) | space.is_pressure
    pinned = np.flatnonzero(system.is_pinned & lacks_diagonal)
    is_pressure = unknowns & lacks_diagonal
    # A pin leaves a mode that the mass matrix does not see. So it is let go, and the level is restored afterwards.
    level = (system.uniform(np.ones(len(space.columns))) * is_pressure)[:, None]
    pinned = pinned if len(pinned) == 1 else pinned[:0]
    is_pressure[pinned] = True
    schur = _schur_entries(system, matrix, is_pressure)
    is_coarse = np.where(lacks_diagonal, coarse_unknowns(space, False), coarse_unknowns(space, True))
    coarse = matrix.with_entries(matrix.entries + _STABILISATION * schur).inverse(
        (unknowns | is_pressure) & is_coarse, False
    )
    pressures = _sweeps(matrix.with_entries(schur), is_pressure)
    velocities = _sweeps(matrix, unknowns & ~is_pressure)
    product = matrix.on_arrays(matrix.ngsolve.Mult, unknowns | is_pressure)

    def precondition(residual: Any) -> Any:
        """The three stages, each for what those before have left."""
        matrix.level.task.check_deadline()
        residual = residual.copy()
        residual[pinned] = -level.T @ residual
        state = coarse(residual)
        state += pressures(residual - product(state))
        state += velocities(residual - product(state))
        return (state - level * state[pinned].sum(axis=0)) * unknowns[:, None]

    return lambda right: np.hstack([_gmres(product, precondition, unknowns, matrix.units, own) for own in right.T])


def _gmres(product: Solve, precondition: Solve, unknowns: Mask, units: Any, right: Any) -> Any:
    """The solution for one right-hand side, as a column. Raises KrylovFailure.

    It is preconditioned from the right, since the pressure's slowest modes would hide the rest of the residual.
    """
    scales = (unknowns / units)[:, None]

    def state(scaled: Any) -> Any:
        return precondition(scaled.reshape(-1, 1) * units[:, None])

    operator = LinearOperator((len(right),) * 2, lambda scaled: scales * product(state(scaled)), dtype=right.dtype)
    found, failed = gmres(operator, scales[:, 0] * right, rtol=_REDUCTION, restart=_RESTART, maxiter=_MOST_RESTARTS)
    if failed:
        raise KrylovFailure
    return state(found)
