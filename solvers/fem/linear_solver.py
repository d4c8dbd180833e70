"""Inverts a linearisation: the sparse part block by block, and the global numbers by their Schur complement.

The global numbers are the values and time derivatives of the fields that do not depend on space, and the
functionals, which are integrals or point values of fields. A uniform field is one of those that do not depend on
space. A pinned unknown is one vertex of a field that the sparse part alone would fix only up to a constant. The
matrix at a shift s is J0 + s*J1 + s^2*J2 + ..., where Jk is the derivative by the k-th time derivative of the
unknowns; implicit steps need it at complex shifts. A march is an integration in time. `level` holds the settings of
the present solve, with its memory budget.
"""

from contextlib import suppress
from copy import copy
from functools import cache, partial
from typing import Any

import numpy as np

from pdsl.compiler.levelsets import Mask
from pdsl.fields.base import Floats
from pdsl.numerics.linear import KrylovFailure, Solve, factor_dense
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.linear_solver import LinearSolver
from pdsl.solvers.fem.assembly import Derivatives
from pdsl.solvers.fem.blocks import DiagonalBlock, diagonal_blocks, field_groups
from pdsl.solvers.fem.factorisations import BlockMatrix
from pdsl.solvers.fem.linearisation import GalerkinLinearisation
from pdsl.solvers.fem.saddle_point import saddle_point_solver
from pdsl.solvers.fem.shifts import ForcingTerm, RealShiftInverse
from pdsl.solvers.fem.two_level import two_level_solver
from pdsl.solvers.fem.unassembled import UnassembledInverse, suits_cell_by_cell

# An iteration is quicker once a Cholesky factor has so many times the entries of the matrix, as in a compact volume.
_MOST_FILL = 4
_MOST_FILL_IN_A_MARCH = 15  # which solves many times with each matrix
_MOST_FILL_OF_A_FLOW = 25  # whose iteration takes hundreds of products
_SMALL = 1500  # unknowns, up to which factorising each shift takes fewer calls than iterating on one
# By dimension: the iterations on a real inverse that cost as much as the complex inverses of one step.
_ITERATIONS_PER_FACTORISATION = {2: 40, 3: 100}


class GalerkinSolver(LinearSolver):
    """Solves with the Jacobian of Galerkin's equations. `is_exact` is False if its last inverse is a Krylov
    iteration, which may neglect a faint component.
    """

    jacobian: GalerkinLinearisation

    def __init__(self, level: Level) -> None:
        super().__init__(level)
        self._has_iterated = False
        self._real: RealShiftInverse | None = None
        self._forcing = ForcingTerm()
        self._needs_each_shift = False  # once one real inverse has proved to be of no use for the others
        self._may_be_definite = True  # until the solver for such matrices has had to decline one
        self._memory = 0.0  # in bytes, that factorising the last matrix takes

    def factor(self, shifts: Any, allowed: Floats) -> Solve:
        """Returns the inverse at each shift, for right-hand sides given as (shifts, unknowns).

        The shifts of a step may share one real factorisation, and `allowed` is each field's tolerance.
        """
        is_first_order_step = len(shifts) > 1 and self.jacobian.depth == 2
        system = self.jacobian.system
        if is_first_order_step and system.mesh.dimension > 1 and system.size > _SMALL and not self._needs_each_shift:
            return self._at_all_shifts(shifts, allowed)
        self._real = None  # to free its memory
        return self._at_each_shift(shifts)

    def refuse_approximations(self) -> None:
        self._needs_each_shift = True

    def _at_all_shifts(self, shifts: Any, allowed: Floats) -> Solve:
        """Returns the solver that iterates on one real inverse. It factorises each shift if that fails, or if so
        many steps have had this length that it would have been cheaper.
        """
        shift = float(np.abs(shifts).mean() * np.sign(shifts[0].real))
        if not (self._real and self._real.serves(self.jacobian, shift)):
            self._real = None
            inverse = self._bordered(shift, 1, rough=True)
            if self._has_iterated:  # one iteration inside another would be slow
                self._needs_each_shift = True
                return self._at_each_shift(shifts)
            self._real = RealShiftInverse(self.jacobian, shift, inverse, self._forcing)
        real = self._real
        self._forcing.restart()
        can_factorise = self.level.fits((2 * len(shifts) + 1) * self._memory)
        patience = _ITERATIONS_PER_FACTORISATION[self.jacobian.system.mesh.dimension] if can_factorise else np.inf
        last_iteration = real.iterations + patience
        direct = cache(partial(copy(self)._at_each_shift, shifts))  # the copy goes on holding this Jacobian

        def solve(right: Any) -> Any:
            nonlocal last_iteration
            if real.iterations < last_iteration:
                try:
                    return real.solve(shifts, right, allowed)
                except KrylovFailure:
                    self._needs_each_shift = True
                    last_iteration = 0
            return direct()(right)

        return solve

    def _at_each_shift(self, shifts: Any) -> Solve:
        """Returns the solver that has an inverse of its own for each shift."""
        solves = [self._bordered(shift if shift.imag else shift.real, len(shifts)) for shift in shifts]
        return lambda right: np.array([solve(part[:, None])[:, 0] for solve, part in zip(solves, right)])

    @property
    def is_exact(self) -> bool:
        return not self._has_iterated

    def _bordered(self, shift: complex, copies: int, rough: bool = False) -> Solve:
        """Returns the solver at one shift, which eliminates the sparse part and then solves densely for the border.

        The border is the uniform fields, the pinned unknowns and the global numbers. So many `copies` of the factors
        must fit in memory together. A `rough` solver serves only inside an iteration.
        """
        system = self.jacobian.system
        self.level.task.tick(f"solving for {system.size:,} unknowns")
        is_border = system.is_uniform | system.is_pinned
        derivatives, inner = self._unassembled(~is_border) or self._assembled(shift, ~is_border, copies, rough)
        self._has_iterated = inner.iterates
        self._memory = inner.memory
        if not derivatives.by_globals.size:
            return inner
        border = np.flatnonzero(is_border)
        globals_by = np.tensordot(shift ** np.arange(len(derivatives.globals_by)), derivatives.globals_by, 1)
        units = np.zeros((system.size, len(border)))
        units[border, np.arange(len(border))] = 1.0
        # The state that each unknown of the border brings with it, if the other rows are to stay as they are.
        responses = -inner(np.hstack([inner.matrix @ units, derivatives.by_globals]))
        responses[:, : len(border)] += units
        border_rows = inner.matrix[border]

        def in_border(states: Any) -> Any:
            return np.vstack([border_rows @ states, globals_by @ states])

        complement = in_border(responses)
        complement[:, len(border) :] += np.vstack([derivatives.by_globals[border], -np.eye(len(globals_by))])
        solve_border = factor_dense(complement[None])

        def solve(right: Any) -> Any:
            """Solves the sparse part, and corrects it by the responses that make the border's rows hold."""
            states = inner(right)
            left = np.vstack([right[border], np.zeros((len(globals_by), right.shape[1]))]) - in_border(states)
            return states + responses @ solve_border(left[None])[0]

        return solve

    def _assembled(
        self, shift: complex, unknowns: Mask, copies: int, rough: bool
    ) -> tuple[Derivatives, "SparseInverse"]:
        """Returns the assembled derivatives, and the inverse of their sparse part at a shift."""
        derivatives = self.jacobian.members[0]
        entries = derivatives.entries[0]
        for rate, more in enumerate(derivatives.entries[1:], 1):
            entries = entries + shift**rate * more
        if not np.isfinite(entries.sum()):
            raise np.linalg.LinAlgError("the matrix is not finite")
        return derivatives, SparseInverse(self, entries, unknowns, copies, rough)

    def _unassembled(self, unknowns: Mask) -> tuple[Derivatives, UnassembledInverse] | None:
        """The same for a steady problem, without its sparse matrix. None if that does not suit it."""
        jacobian = self.jacobian
        system = jacobian.system
        is_plain = jacobian.depth == 1 and "members" not in vars(jacobian) and not system.has_pressure
        if not (is_plain and self._may_be_definite and suits_cell_by_cell(system.space)):
            return None
        if found := system.assembler.unassembled_derivatives(jacobian.point.member(0)):
            with suppress(np.linalg.LinAlgError):
                return found[0], UnassembledInverse(system.space, found[1], unknowns, self.level)
        self._may_be_definite = False
        return None


class SparseInverse:
    """Solves with the rows and columns of some `unknowns`. So many `copies` of this size must fit in memory
    together.
    """

    def __init__(self, solver: GalerkinSolver, entries: Any, unknowns: Mask, copies: int, rough: bool) -> None:
        """Finds the block triangular form, scales rows to symmetry if it can, and inverts each diagonal block.

        `entries` are the matrix's, in the sparsity pattern of the space, and `solver` gives the equations and the
        memory budget.
        """
        system = solver.jacobian.system
        space = system.space
        self._system = system
        self._rough = rough
        self._prefers_factors = solver.prefers_factors
        self.matrix = space.scipy_matrix(entries)
        self.iterates = False
        self.memory = 0.0  # that its factorisations would take, in bytes
        self._blocks = diagonal_blocks(self.matrix, field_groups(space, unknowns))
        self._factors = np.ones(space.size, entries.dtype)
        for block in self._blocks:
            if block.row_factors is not None:
                self._factors[block.unknowns] = block.row_factors[block.unknowns]
        if (self._factors != 1).any():
            entries = entries * space.by_entry(self._factors)
        self._scaled = BlockMatrix(space, entries, solver.level, copies)
        self._inverses = [self._inverse(block) for block in self._blocks]
        self._couplings = []  # each block's rows, in the columns of the blocks before it
        earlier = np.zeros(space.size, bool)
        for block in self._blocks:
            self._couplings.append(space.submatrix(self.matrix.data, block.unknowns, earlier))
            earlier = earlier | block.unknowns

    def __call__(self, right: Any) -> Any:
        """Solves by block forward substitution. A block whose iteration fails is factorised from then on."""
        if np.iscomplexobj(right) and not np.iscomplexobj(self.matrix):
            return np.ascontiguousarray(self(np.ascontiguousarray(right).view(float))).view(complex)
        state = np.zeros(right.shape, self.matrix.dtype)
        for number, (block, coupling) in enumerate(zip(self._blocks, self._couplings)):
            remainder = right - coupling @ state if coupling.nnz else right
            if block.row_factors is not None:
                remainder = self._factors[:, None] * remainder
            try:
                state += self._inverses[number](remainder)
            except KrylovFailure:
                self._inverses[number] = self._scaled.inverse(block.unknowns, block.row_factors is not None)
                state += self._inverses[number](remainder)
        return state

    def _inverse(self, block: DiagonalBlock) -> Solve:
        """Returns the solver of one block: direct, unless it is a large one in three dimensions that can be
        iterated.

        `fill` estimates the entries of a Cholesky factor. A block that is not symmetric needs two factors, so it is
        allowed half as many.
        """
        matrix = self._scaled
        is_symmetric = block.row_factors is not None
        entries, fill = matrix.fill(block.unknowns)
        most = (_MOST_FILL_IN_A_MARCH if matrix.level.plan.march else _MOST_FILL) / (1 if is_symmetric else 2)
        memory = matrix.memory(block.unknowns, is_symmetric)
        self.memory += memory
        has_pressure = not (matrix.diagonal * ~matrix.space.is_pressure)[block.unknowns].all()
        is_affordable = (
            self._prefers_factors or fill <= (_MOST_FILL_OF_A_FLOW if has_pressure else most) * entries
        ) and matrix.level.fits(memory)
        if (
            is_affordable
            or matrix.space.mesh.dimension < 3
            or not entries
            or (has_pressure and not self._system.has_pressure)
        ):
            return matrix.inverse(block.unknowns, is_symmetric, self._rough)
        self.iterates = True
        if has_pressure:
            return saddle_point_solver(self._system, matrix, block.unknowns)
        return two_level_solver(matrix, block.unknowns, is_symmetric, remembers=self._system.linear)
