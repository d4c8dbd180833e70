"""Inverts a linearisation: the sparse part block by block, and the global numbers by their Schur complement."""

from functools import partial
from typing import Any

import ngsolve
import numpy as np
from netgen.meshing import NgException

from pdsl.compiler.levelsets import Mask
from pdsl.fields.base import Floats
from pdsl.numerics.linear import KrylovFailure, Solve, factor_dense
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.linear_solver import LinearSolver
from pdsl.solvers.fem.blocks import DiagonalBlock, diagonal_blocks
from pdsl.solvers.fem.linearisation import GalerkinLinearisation
from pdsl.solvers.fem.two_level import TwoLevelSolver, coarse_unknowns

# In three dimensions an iteration is quicker beyond so many unknowns. A march solves many times with each matrix.
_DIRECT_SIZE = 12_000
_DIRECT_SIZE_IN_A_MARCH = 50_000
_REDUCTION = 0.01  # of the pass's target: what an iteration leaves of the error in energy
_FILL_IN_SPACE = 11  # entries of a Cholesky factor over the number of unknowns to the power 4/3, as measured
_FILL_IN_A_PLANE = 2  # and over the entries of the matrix
_LU_COST = 4  # the memory of an LU factorisation with pivots, over that of Cholesky's
_STABLE = 1e-7  # the backward error up to which a factorisation without pivots is kept


class GalerkinSolver(LinearSolver):
    jacobian: GalerkinLinearisation

    def __init__(self, level: Level) -> None:
        super().__init__(level)
        self._has_iterated = False

    def factor(self, shifts: Any, allowed: Floats) -> Solve:
        solves = [self._bordered(shift if shift.imag else shift.real, len(shifts)) for shift in shifts]
        return lambda right: np.array([solve(part) for solve, part in zip(solves, right)])

    @property
    def is_exact(self) -> bool:
        return not self._has_iterated

    def _bordered(self, shift: complex, copies: int) -> Solve:
        """The border is the uniform fields, the global numbers, and the unknowns without which the rest is regular."""
        system = self.jacobian.system
        self.level.task.tick(f"solving for {system.size:,} unknowns")
        derivatives = self.jacobian.members[0]
        entries = derivatives.entries[0]
        for rate, more in enumerate(derivatives.entries[1:], 1):
            entries = entries + shift**rate * more
        if not np.isfinite(entries.sum()):
            raise np.linalg.LinAlgError("the matrix is not finite")
        is_border = system.is_uniform | system.is_pinned
        inner = SparseInverse(self, entries, ~is_border, copies)
        self._has_iterated = inner.iterates
        if not derivatives.by_globals.size:
            return inner
        border = np.flatnonzero(is_border)
        globals_by = np.tensordot(shift ** np.arange(len(derivatives.entries)), derivatives.globals_by, 1)
        units = np.zeros((len(border), system.size))
        units[np.arange(len(border)), border] = 1.0
        sources = np.vstack([(inner.matrix @ units.T).T, derivatives.by_globals.T])
        # The state that each unknown of the border brings with it, if the other rows are to stay as they are.
        responses = np.array([-inner(source) for source in sources])
        responses[: len(border)] += units
        border_rows = inner.matrix[border]

        def in_border(states: Any) -> Any:
            return np.vstack([border_rows @ states.T, globals_by @ states.T])

        complement = in_border(responses)
        complement[:, len(border) :] += np.vstack([derivatives.by_globals[border], -np.eye(len(globals_by))])
        solve_border = factor_dense(complement[None])

        def solve(right: Any) -> Any:
            state = inner(right)
            left = np.append(right[border], np.zeros(len(globals_by))) - in_border(state[None])[:, 0]
            return state + solve_border(left[None])[0] @ responses

        return solve


class SparseInverse:
    """Of the rows and columns of some `unknowns`. So many `copies` of this size must fit in memory together."""

    def __init__(self, solver: GalerkinSolver, entries: Any, unknowns: Mask, copies: int) -> None:
        self._level = solver.level
        self._system = solver.jacobian.system
        self._space = self._system.space
        self._copies = copies
        self.matrix = self._space.scipy_matrix(entries)
        self.iterates = False
        groups = []
        for name in self._space.bases:
            is_own = self._system.spread({name: 1.0}) > 0
            groups += [unknowns & is_own & (self._space.is_constraint == kind) for kind in (True, False)]
        self._blocks = diagonal_blocks(self.matrix, [group for group in groups if group.any()])
        self._factors = np.ones(self._space.size, entries.dtype)
        for block in self._blocks:
            if block.row_factors is not None:
                self._factors[block.unknowns] = block.row_factors[block.unknowns]
        is_scaled = (self._factors != 1).any()
        self._scaled = self._space.ngsolve_matrix(
            entries * self._space.by_entry(self._factors) if is_scaled else entries
        )
        with self._space.threads():
            self._inverses = [self._inverse(block) for block in self._blocks]

    def __call__(self, right: Any) -> Any:
        if np.iscomplexobj(right) and not np.iscomplexobj(self.matrix):
            return self(right.real) + 1j * self(right.imag)
        space = self._space
        remainder, part, total, scaled_right = (self._scaled.CreateColVector() for _ in range(4))
        scaled_right.FV().NumPy()[:] = (right * self._factors)[space.spatial]
        total[:] = 0
        with space.threads():
            for number, block in enumerate(self._blocks):
                remainder.data = scaled_right - self._scaled * total if number else scaled_right
                remainder.FV().NumPy()[~block.unknowns[space.spatial]] = 0
                self._solve_block(number, remainder, part)
                total.data += part
        state = np.zeros(space.size, self.matrix.dtype)
        state[space.spatial] = total.FV().NumPy()
        return state

    def _solve_block(self, number: int, right: Any, solution: Any) -> None:
        solution[:] = 0
        try:
            self._inverses[number].Mult(right, solution)
        except KrylovFailure:
            self._inverses[number] = self._factorised(self._blocks[number])
            self._inverses[number].Mult(right, solution)

    def _inverse(self, block: DiagonalBlock) -> Any:
        space = self._space
        level = self._level
        most = _DIRECT_SIZE_IN_A_MARCH if level.plan.march else _DIRECT_SIZE
        is_volume = space.mesh.dimension == 3 and not space.is_constraint[block.unknowns].all()
        if block.row_factors is None or not is_volume or block.unknowns.sum() <= most:
            return self._factorised(block)
        self.iterates = True
        unknowns = block.unknowns[space.spatial]
        coarse = coarse_unknowns(space, sum(block.unknowns[space.columns[name]].any() for name in space.bases) > 1)
        self._reserve(int((coarse & unknowns).sum()), 1)
        tick = partial(level.task.check_deadline)
        reduction = _REDUCTION * level.target
        return TwoLevelSolver(space, self._scaled, unknowns, coarse, reduction, self._system.linear, tick)

    def _factorised(self, block: DiagonalBlock) -> Any:
        """By Cholesky's method in the form L D L^T, which has no pivots, or else by UMFPACK."""
        space = self._space
        unknowns = block.unknowns[space.spatial]
        bits = ngsolve.BitArray(unknowns.tolist())
        count = int((block.unknowns & ~space.is_constraint).sum())
        self._level.task.check_deadline()
        try:
            if block.row_factors is not None:
                self._reserve(count, 1)
                inverse = self._scaled.Inverse(bits, inverse="sparsecholesky")
                if self._is_stable(inverse, unknowns):
                    return inverse
            self._reserve(count, _LU_COST)
            return self._scaled.Inverse(bits, inverse="umfpack")
        except NgException as error:
            raise np.linalg.LinAlgError("singular matrix") from error

    def _is_stable(self, inverse: Any, unknowns: Mask) -> bool:
        """Whether it solves a random system with a small backward error, in units that make the diagonal one."""
        units = np.sqrt(np.abs(self.matrix.diagonal() * self._factors))[self._space.spatial] * unknowns
        right, solution, left = (self._scaled.CreateColVector() for _ in range(3))
        right.FV().NumPy()[:] = units * np.random.default_rng(0).standard_normal(len(units))
        solution.data = inverse * right
        left.data = right - self._scaled * solution
        error = np.abs(left.FV().NumPy()[unknowns] / units[unknowns]).max()
        return bool(error <= _STABLE * np.abs(solution.FV().NumPy() * units).max() < np.inf)

    def _reserve(self, count: int, cost: int) -> None:
        """Refuses a factorisation of so many unknowns if it would not fit beside the matrices."""
        space = self._space
        stored = self.matrix.nnz
        fill = (
            _FILL_IN_SPACE * count ** (4 / 3)
            if space.mesh.dimension == 3
            else _FILL_IN_A_PLANE * stored * count / space.size
        )
        size = self._copies * self.matrix.dtype.itemsize * (cost * fill + _MATRIX_COPIES * stored)
        self._level.reserve(size, f"a mesh with {space.size:,} unknowns")


_MATRIX_COPIES = 4  # in numbers for each entry: the pattern, the entries, and NGSolve's matrix with its indices
