"""Direct solvers for some of the rows and columns of a matrix.

Most go to the multifrontal LU of `numerics/supernodal`, whose ordering serves all matrices on one mesh. A large
symmetric one goes to NGSolve's Cholesky factorisation, which takes less memory and uses every core. Each result is
checked on a random problem, and refined if need be. Only if that fails does UMFPACK choose the pivots.

A state is the vector of all unknowns. `unknowns` is a mask that picks rows and columns of it. A `Solve` takes
right-hand sides to solutions, both as (state, count). `space.spatial` picks the unknowns that NGSolve knows
of, and `space.is_constraint` the rows of Dirichlet conditions. `level` holds the settings of the present solve, with
its memory budget and its deadline.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import ngsolve
import numpy as np
from netgen.meshing import NgException

from pdsl.compiler.levelsets import Mask
from pdsl.numerics.linear import Solve
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.supernodal import AssemblyTree
from pdsl.solvers.discretisation.cost_model import need_time
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.fem.space import ProductSpace

_FILL_IN_A_PLANE = 1.5  # the entries of a Cholesky factor over those of the matrix, as measured
_LU_COST = 4  # the memory of an LU factorisation, over that of Cholesky's
_LARGE = 40_000  # unknowns, beyond which Cholesky's factors and threads are worth their slower start
_MATRIX_COPIES = 4  # numbers that are held for each entry: the pattern, the entries, and NGSolve's copy with indices
_FASTEST = 1e11  # multiplications a second, which few machines pass
_FEW = 0.3  # of all rows: fewer are worth copying for their products
_EXACT = 1e-12  # a backward error that needs no refinement,
_ROUGH = 1e-9  # one that needs none inside an iteration,
_STABLE = 1e-5  # and the largest that one step of it mends


class BlockMatrix:
    """A real or complex matrix on whole states, in scipy's form and in NGSolve's."""

    def __init__(self, space: ProductSpace, entries: Any, level: Level, copies: int) -> None:
        """Takes the matrix as its `entries` in the sparsity pattern of the space.

        `copies` is how many such matrices will be factorised at once, as for the complex shifts of one implicit step.
        """
        self.space = space
        self.level = level
        self.entries = entries
        self.scipy = space.scipy_matrix(entries)
        self._copies = copies  # of this size, that must fit in memory together

    @cached_property
    def ngsolve(self) -> Any:
        return self.space.ngsolve_matrix(self.entries)

    @cached_property
    def diagonal(self) -> Any:
        return self.scipy.diagonal()

    @cached_property
    def units(self) -> Any:
        """Dividing the rows and the columns by these makes the pivots about one.

        A pressure has nothing on the diagonal. Its pivot is what eliminating its neighbours would leave there.
        """
        pivots = np.abs(self.diagonal)
        if (lacking := np.flatnonzero((pivots == 0) | self.space.is_pressure)).size:
            pivots[lacking] += abs(self._eliminated(lacking)).sum(axis=1)
        return np.sqrt(np.where(pivots > 0, pivots, 1.0))

    def schur_diagonal(self, rows: Indices) -> Any:
        """What eliminating all other unknowns by their diagonal alone would add to the diagonal of these rows."""
        return -self._eliminated(rows).sum(axis=1)

    def _eliminated(self, rows: Indices) -> Any:
        """These rows, with each entry (i, j) times the entry (j, i) over the entry (j, j), or zero if that is."""
        diagonal = self.diagonal * ~self.space.is_pressure
        terms = self.scipy[rows]
        terms.data *= self.entries[self.space.mirrored_entries(rows)]
        terms.data *= np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal != 0)[terms.indices]
        return terms

    def with_entries(self, entries: Any) -> "BlockMatrix":
        return BlockMatrix(self.space, entries, self.level, self._copies)

    def bits(self, unknowns: Mask) -> Any:
        """The mask as NGSolve takes it, over the unknowns that it knows of."""
        return ngsolve.BitArray(unknowns[self.space.spatial].tolist())

    def on_arrays(self, operation: Callable[[Any, Any], None], unknowns: Mask) -> Solve:
        """Wraps an operation that writes into the second of two of NGSolve's vectors. It sees only the `unknowns`."""
        given, found = (self.ngsolve.CreateColVector() for _ in range(2))
        spatial = self.space.spatial

        def apply(right: Any) -> Any:
            """Runs the operation on each column, with zeros outside the unknowns both before and after."""
            results = np.zeros(right.shape, self.entries.dtype)
            for column, result in zip(right.T, results.T):
                given.FV().NumPy()[:] = np.where(unknowns, column, 0)[spatial]
                found[:] = 0
                with self.space.threads():
                    operation(given, found)
                result[spatial] = found.FV().NumPy()
            return results * unknowns[:, None]

        return apply

    def inverse(self, unknowns: Mask, is_symmetric: bool, rough: bool = False) -> Solve:
        """Returns a direct solver for the rows and columns of these unknowns. Raises LinAlgError if they are
        singular. A `rough` one serves inside an iteration, and need not be exact to rounding.
        """
        self._reserve(unknowns, is_symmetric)
        # A step in a plane spends most on its solves, and the multifrontal factors take all its columns at once.
        is_plane_march = self.level.plan.march and self.space.mesh.dimension < 3
        if is_symmetric and unknowns.sum() > _LARGE and not is_plane_march:
            solve = self._by_ngsolve(unknowns, "sparsecholesky")
        else:
            tree = self._tree(unknowns)
            afford(self.level, self.space.size, self._bytes(tree.entries(is_symmetric)), tree.multiplications)
            solve = tree.factor(self.scipy, self.units, is_symmetric, self.level.task.check_deadline, rough)
        if refined := self._refined(solve, unknowns, _ROUGH if rough else _EXACT):
            return refined
        if rough:
            return self.inverse(unknowns, is_symmetric)
        self._reserve(unknowns, is_symmetric=False)
        return self._by_ngsolve(unknowns, "umfpack")

    def _tree(self, unknowns: Mask) -> AssemblyTree:
        """The symbolic factorisation for these unknowns, which the space keeps."""
        key = np.packbits(unknowns).tobytes()
        if key not in self.space.assembly_trees:
            self.space.assembly_trees[key] = AssemblyTree(self.scipy, np.flatnonzero(unknowns))
        return self.space.assembly_trees[key]

    def _by_ngsolve(self, unknowns: Mask, method: str) -> Solve:
        """Returns NGSolve's solver, by 'sparsecholesky' or 'umfpack'."""
        try:
            with self.space.threads():
                return self.on_arrays(self.ngsolve.Inverse(self.bits(unknowns), inverse=method).Mult, unknowns)
        except NgException as error:
            raise np.linalg.LinAlgError("singular matrix") from error

    def _refined(self, solve: Solve, unknowns: Mask, enough: float) -> Solve | None:
        """Returns the solver, with a step of iterative refinement if its error on a random problem is above `enough`.

        It is None if one step would not be enough.
        """
        rows = np.flatnonzero(unknowns)
        is_few = len(rows) < _FEW * len(unknowns)
        own_rows = self.scipy[rows] if is_few else None

        def product(states: Any) -> Any:
            """The matrix times the states, in the rows of the unknowns at least."""
            if own_rows is None:
                return self.scipy @ states
            found = np.zeros(states.shape, self.entries.dtype)
            found[rows] = own_rows @ states
            return found

        units = self.units[:, None]
        right = product((unknowns * np.random.default_rng(0).standard_normal(len(unknowns)))[:, None] / units)
        error = np.abs((right - product(solve(right))) / units)[rows].max() / np.abs(right / units)[rows].max()
        if error <= enough:
            return solve

        def refined(right: Any) -> Any:
            first = solve(right)
            return first + solve(right - product(first))

        return refined if error <= _STABLE else None

    def fill(self, unknowns: Mask) -> tuple[float, float]:
        """About how many entries these unknowns have in the matrix, and how many they would have in Cholesky's factor.

        The separators of the mesh's vertices are those of all unknowns, with more of these for each vertex.

        They predict the memory and the time of a factorisation.
        """
        space = self.space
        mesh = space.mesh
        fields = sum(unknowns[space.columns[name]].any() for name in space.bases)
        share = (unknowns & ~space.is_constraint).sum() / len(space.spatial)
        entries = self.scipy.nnz * share**2
        if mesh.dimension < 3:
            return entries, _FILL_IN_A_PLANE * entries
        # A separator is a surface, so its unknowns go as the degree squared, and as a share of a volume to the 2/3.
        per_vertex = fields * mesh.recipe.order**2 * min(1.0, share * len(space.bases) / fields) ** (2 / 3)
        return entries, entries / 4 + mesh.vertex_ordering.column_lengths.sum() * per_vertex**2

    def memory(self, unknowns: Mask, is_symmetric: bool) -> float:
        """The bytes that the matrices and a factorisation would take."""
        return self._bytes(self.fill(unknowns)[1] * (1 if is_symmetric else _LU_COST))

    def _bytes(self, factors: float) -> float:
        """The bytes that the matrices take, with factors of so many entries."""
        return float(self._copies * self.entries.itemsize * (factors + _MATRIX_COPIES * self.scipy.nnz))

    def _reserve(self, unknowns: Mask, is_symmetric: bool) -> None:
        """Refuses a factorisation that by its estimated fill would not fit in memory, or end before the deadline."""
        # The multiplications are at least the unknowns times the square of the factor's mean column length.
        multiplications = self.fill(unknowns)[1] ** 2 / max(unknowns.sum(), 1)
        afford(self.level, self.space.size, self.memory(unknowns, is_symmetric), multiplications)


def afford(level: Level, size: int, memory: float, multiplications: float) -> None:
    """Raises unless there are so many bytes, and the time for so many multiplications, for `size` unknowns."""
    level.task.check_deadline()
    level.reserve(memory, f"a mesh with {size:,} unknowns")
    need_time(level.task, multiplications / _FASTEST, f"solving for {size:,} unknowns")
