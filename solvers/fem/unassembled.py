"""Solves with a steady Jacobian that is never assembled, if its diagonal blocks are symmetric and definite.

Those of conduction and of elasticity are. At a high degree, assembling and copying their sparse matrices would take
several times as long as the factorisation. The unknowns inside each cell are eliminated first. The others go with the
first of their vertices, which are in the order of minimum degree.

A state is the vector of all unknowns, and a mask of `unknowns` picks rows and columns. A constraint is a row that holds
a Dirichlet condition. `level` holds the settings of the present solve, with its memory budget and its deadline.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from pdsl.compiler.levelsets import Mask
from pdsl.fields.base import Floats
from pdsl.numerics.element_cholesky import ElementCholesky
from pdsl.numerics.element_matrix import ElementMatrix
from pdsl.numerics.linear import Solve
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.supernodal import AssemblyTree
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.fem.basis import ScalarBasis
from pdsl.solvers.fem.blocks import DiagonalBlock, diagonal_blocks, field_groups
from pdsl.solvers.fem.factorisations import afford
from pdsl.solvers.fem.space import ProductSpace

# Multiplications for each entry of the cells' matrices, beyond which assembling them and iterating is quicker.
_MOST_WORK = 3000
_ROUGH_WORK = 3  # times that: a forecast from the vertices alone that is beyond doubt
# By dimension, a cell's unknowns on average. With fewer, the calls for each cell cost more than assembly does.
_SMALLEST_CELL = {2: 50, 3: 20}


def suits_cell_by_cell(space: ProductSpace) -> bool:
    """Whether the fields have one degree, the cells are large enough, and a factorisation may be affordable."""
    mesh = space.mesh
    bases = list(space.bases.values())
    if mesh.dimension == 1 or mesh.labelled.statement.periodic or len({basis.order for basis in bases}) > 1:
        return False
    sizes = len(bases) * np.concatenate([np.full(len(own.cells), own.dofs.shape[1]) for own in bases[0].classes])
    if sizes.mean() < _SMALLEST_CELL[mesh.dimension]:
        return False
    if mesh.dimension == 2:
        return True
    # A separator is a surface, so it has the degree squared of unknowns for each of its vertices.
    forecast = np.square(mesh.vertex_ordering.column_lengths).sum() / 2 * (len(bases) * bases[0].order ** 2) ** 3
    return bool(forecast <= _ROUGH_WORK * _MOST_WORK * np.square(sizes).sum())


class UnassembledInverse:
    """Solves with the rows and columns of some unknowns of an `ElementMatrix`, block by block."""

    iterates = False
    memory = 0.0  # which only a march asks for

    def __init__(self, space: ProductSpace, matrix: ElementMatrix, unknowns: Mask, level: Level) -> None:
        """Factorises each diagonal block. Raises LinAlgError if one does not suit, or is better iterated on."""
        self.matrix = matrix
        self._space = space
        self._level = level
        thinned = matrix.thinned()
        blocks = diagonal_blocks(thinned, field_groups(space, unknowns))
        self._diagonal = thinned.diagonal()
        if any(block.row_factors is None and not self._is_constraint(block) for block in blocks):
            raise np.linalg.LinAlgError("the matrix is not symmetric")
        self._inverses = [self._projection(own) if self._is_constraint(own) else self._cholesky(own) for own in blocks]

    def __call__(self, right: Floats) -> Floats:
        """Solves by block forward substitution."""
        if np.iscomplexobj(right):
            return np.ascontiguousarray(self(np.ascontiguousarray(right).view(float))).view(complex)
        state = np.zeros(right.shape)
        for inverse in self._inverses:
            state += inverse(right, state)
        return state

    def _is_constraint(self, block: DiagonalBlock) -> bool:
        return bool(self._space.is_constraint[block.unknowns].all())

    def _projection(self, block: DiagonalBlock) -> Callable[[Floats, Floats], Floats]:
        """The solver of a block of constraints, for right-hand sides and the state so far. No cell has a part in it."""
        rows = self.matrix.remainder
        if not self._diagonal[block.unknowns].all():
            raise np.linalg.LinAlgError("a constraint does not hold its own unknown")
        units = np.sqrt(np.abs(self._diagonal))
        tree = AssemblyTree(rows, np.flatnonzero(block.unknowns))
        solve = tree.factor(rows, units, False, self._level.task.check_deadline)
        return lambda right, state: solve(right - rows @ state)

    def _cholesky(self, block: DiagonalBlock) -> Callable[[Floats, Floats], Floats]:
        """The solver of a symmetric block, for right-hand sides and the state so far."""
        assert block.row_factors is not None
        if self._space.is_constraint[block.unknowns].any():
            raise np.linalg.LinAlgError("constraints and equations depend on each other")
        first = block.unknowns.argmax()
        factors = block.row_factors * np.sign(block.row_factors[first] * self._diagonal[first])
        solve = self._factorised(block.unknowns, factors)
        matrix = self.matrix
        return lambda right, state: solve(factors[:, None] * (right - matrix @ state if state.any() else right))

    def _factorised(self, unknowns: Mask, factors: Floats) -> Solve:
        """The solver of these unknowns' rows, times factors that are one number for each field."""
        space = self._space
        own = [factors[space.columns[name]][unknowns[space.columns[name]]] for name in space.bases]
        is_present = np.array([len(part) > 0 for part in own])
        by_field = np.concatenate([part[:1] for part in own])
        groups = [group.for_fields(is_present, by_field) for group in self.matrix.groups]
        cells = [(group, number) for group in groups for number in range(len(group.unknowns))]
        stages = np.full(space.size, -1)
        by_basis = {basis: _stages(basis) for basis in set(space.bases.values())}
        for name, basis in space.bases.items():
            stages[space.columns[name]] = by_basis[basis]
        remainder = sparse.csr_array(sparse.diags_array(factors) @ self.matrix.remainder)
        lists = [group.unknowns[number].ravel() for group, number in cells]
        symbolic = ElementCholesky(lists, remainder, np.where(unknowns, stages, -1))
        memory = factors.itemsize * symbolic.entries
        is_dear = symbolic.multiplications > _MOST_WORK * sum(len(each) ** 2 for each in lists)
        if space.mesh.dimension == 3 and (is_dear or not self._level.fits(memory)):
            raise np.linalg.LinAlgError("an iteration is cheaper")
        afford(self._level, space.size, memory, symbolic.multiplications)
        return symbolic.factor(
            lambda number: cells[number][0].matrix(cells[number][1]), self._level.task.check_deadline
        )


def _stages(basis: ScalarBasis) -> Indices:
    """When each unknown is eliminated: with its cell if it has only one, and else with a vertex of all its cells."""
    ordering = basis.mesh.vertex_ordering
    dofs = np.concatenate([own.dofs.ravel() for own in basis.classes])
    cells = np.concatenate([np.repeat(own.cells, own.dofs.shape[1]) for own in basis.classes])
    count = len(basis.mesh.cells)
    in_cells = sparse.csr_array((np.ones(len(dofs)), (dofs, cells)), (basis.size, count))
    cell_counts = np.diff(in_cells.indptr)
    shared = in_cells @ ordering.incidence
    is_common = shared.data == np.repeat(cell_counts, np.diff(shared.indptr))
    firsts = np.minimum.reduceat(
        np.where(is_common, ordering.ranks[shared.indices], len(ordering.ranks)), shared.indptr[:-1]
    )
    return np.where(cell_counts == 1, in_cells.indices[in_cells.indptr[:-1]], count + firsts)
