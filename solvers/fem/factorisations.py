"""Direct solvers for some of the rows and columns of a matrix.

Pivoting for stability spoils a sparse ordering. So the pivots are first taken from the diagonal, where a zero is
replaced by a tiny number, and the result is checked and refined (X. S. Li and J. W. Demmel, ACM Trans. Math. Softw. 29,
2003). Only if that fails does UMFPACK choose them.

A state is the vector of all unknowns. `unknowns` is a mask that picks rows and columns of it. A `Solve` takes a
right-hand side to the solution, both as long as a whole state. `space.spatial` picks the unknowns that NGSolve knows
of, and `space.is_constraint` the rows of Dirichlet conditions. `level` holds the settings of the present solve, with
its memory budget and its deadline.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import ngsolve
import numpy as np
from netgen.meshing import NgException
from scipy import sparse

from pdsl.compiler.levelsets import Mask
from pdsl.numerics.linear import Solve, factor_compressed
from pdsl.solvers.discretisation.cost_model import need_time
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.fem.space import ProductSpace

_FILL_IN_A_PLANE = 1.5  # the entries of a Cholesky factor over those of the matrix, as measured
_LU_COST = 4  # the memory of an LU factorisation, over that of Cholesky's
_MATRIX_COPIES = 4  # numbers that are held for each entry: the pattern, the entries, and NGSolve's copy with indices
_FASTEST = 1e11  # multiplications a second, which few machines pass
_TINY_PIVOT = 1e-9  # of the pivot that the unknown would have if it came last. Near the root of the rounding error.
_EXACT = 1e-12  # a backward error that needs no refinement,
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
    def units(self) -> Any:
        """Dividing the rows and the columns by these makes the diagonal one. An unknown that has none gets 1."""
        sizes = np.sqrt(np.abs(self.scipy.diagonal()))
        return np.where(sizes > 0, sizes, 1.0)

    def bits(self, unknowns: Mask) -> Any:
        """The mask as NGSolve takes it, over the unknowns that it knows of."""
        return ngsolve.BitArray(unknowns[self.space.spatial].tolist())

    def on_arrays(self, operation: Callable[[Any, Any], None], unknowns: Mask) -> Solve:
        """Wraps an operation that writes into the second of two of NGSolve's vectors. It sees only the `unknowns`."""
        given, found = (self.ngsolve.CreateColVector() for _ in range(2))
        spatial = self.space.spatial

        def apply(right: Any) -> Any:
            """Runs the operation on a numpy vector, with zeros outside the unknowns both before and after."""
            given.FV().NumPy()[:] = np.where(unknowns, right, 0)[spatial]
            found[:] = 0
            with self.space.threads():
                operation(given, found)
            result = np.zeros(len(right), self.entries.dtype)
            result[spatial] = found.FV().NumPy()
            return result * unknowns

        return apply

    def inverse(self, unknowns: Mask, is_symmetric: bool) -> Solve:
        """Returns a direct solver for the rows and columns of these unknowns. Raises LinAlgError if they are
        singular.
        """
        is_on_boundary = self.space.is_constraint[unknowns].all()
        if is_symmetric and not is_on_boundary:
            solve = self._refined(self.on_arrays(self.factorised(unknowns, "sparsecholesky").Mult, unknowns), unknowns)
        elif is_on_boundary or self.space.mesh.dimension < 3:  # SuperLU is slow with the large fronts of a volume
            solve = self._refined(self._without_pivoting(unknowns), unknowns)
        else:
            solve = None
        return solve or self.on_arrays(self.factorised(unknowns, "umfpack").Mult, unknowns)

    def factorised(self, unknowns: Mask, method: str) -> Any:
        """NGSolve's inverse, by 'sparsecholesky' or 'umfpack'."""
        self._reserve(unknowns, method == "sparsecholesky")
        try:
            with self.space.threads():
                return self.ngsolve.Inverse(self.bits(unknowns), inverse=method)
        except NgException as error:
            raise np.linalg.LinAlgError("singular matrix") from error

    def _without_pivoting(self, unknowns: Mask) -> Solve:
        """Returns a solver by SuperLU with pivots from the diagonal, where each zero is replaced by a tiny number."""
        self._reserve(unknowns, is_symmetric=False)
        chosen = np.flatnonzero(unknowns)
        block = self.scipy[chosen][:, chosen]
        diagonal = block.diagonal()
        if (lacking := np.flatnonzero(diagonal == 0)).size:
            reciprocals = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=diagonal != 0)
            diagonal[lacking] = -_TINY_PIVOT * (block[lacking].multiply(block[:, lacking].T) @ reciprocals)
            block.setdiag(diagonal)
        # The rows of a compressed matrix are the columns of its transpose, so SuperLU is given that.
        transpose = sparse.csc_array((block.data, block.indices, block.indptr), shape=block.shape)
        options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}}
        factors = factor_compressed(transpose, np.ones(len(chosen)), **options)

        def solve(right: Any) -> Any:
            """Solves for the chosen unknowns, and leaves the others zero."""
            result = np.zeros(len(right), block.dtype)
            result[chosen] = factors(right[chosen].astype(block.dtype), True)
            return result

        return solve

    def _refined(self, solve: Solve, unknowns: Mask) -> Solve | None:
        """Returns the solver, with a step of iterative refinement if a random problem shows the need.

        It is None if one step would not be enough.
        """
        wanted = unknowns * np.random.default_rng(0).standard_normal(len(unknowns)) / self.units
        right = self.scipy @ wanted
        left = (right - self.scipy @ solve(right))[unknowns] / self.units[unknowns]
        error = np.abs(left).max() / np.abs(right[unknowns] / self.units[unknowns]).max()
        if error <= _EXACT:
            return solve

        def refined(right: Any) -> Any:
            first = solve(right)
            return first + solve(right - self.scipy @ first)

        return refined if error <= _STABLE else None

    def fill(self, unknowns: Mask) -> tuple[float, float]:
        """About how many entries these unknowns have in the matrix, and how many they would have in Cholesky's factor.

        The separators of the mesh's vertices are those of all unknowns, with more of these for each vertex.

        They predict the memory and the time of a factorisation. `vertex_fill` counts the factor's entries with one
        unknown at each vertex.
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
        return entries, entries / 4 + mesh.vertex_fill * per_vertex**2

    def memory(self, unknowns: Mask, is_symmetric: bool) -> float:
        """The bytes that the matrices and a factorisation would take."""
        factors = self.fill(unknowns)[1] * (1 if is_symmetric else _LU_COST)
        return float(self._copies * self.entries.itemsize * (factors + _MATRIX_COPIES * self.scipy.nnz))

    def _reserve(self, unknowns: Mask, is_symmetric: bool) -> None:
        """Refuses a factorisation that would not fit in memory, or end before the deadline."""
        size = self.space.size
        self.level.task.check_deadline()
        self.level.reserve(self.memory(unknowns, is_symmetric), f"a mesh with {size:,} unknowns")
        # The multiplications are at least the unknowns times the square of the factor's mean column length.
        work = self.fill(unknowns)[1] ** 2 / max(unknowns.sum(), 1)
        need_time(self.level.task, work / _FASTEST, f"solving for {size:,} unknowns")
