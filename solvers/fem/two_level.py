"""Krylov iterations with a two-level preconditioner, for large problems in three dimensions.

Block Gauss-Seidel sweeps over the unknowns of each edge, face and cell damp the high degrees, and a direct solve takes
the lowest. See J. Schöberl, J. M. Melenk, C. Pechstein and S. Zaglmayr, IMA J. Numer. Anal. 28 (2008).

`unknowns` is a mask that picks the rows and columns to solve with. A sweep is one of block Gauss-Seidel. The pass's
target is the relative error that the present solve aims for. `basis.classes` groups the cells by their shape
functions, and a class's `dofs` lists each cell's unknowns: the vertices' first, and then the edges'.
"""

from typing import Any

import ngsolve
import numpy as np

from pdsl.compiler.levelsets import Mask
from pdsl.numerics.linear import KrylovFailure, Solve, krylov
from pdsl.solvers.fem.factorisations import BlockMatrix
from pdsl.solvers.fem.space import ProductSpace

_SLENDER = 12  # a cell's greatest width over its least, beyond which sweeps hardly damp anything in it
_MOST_ITERATIONS = 600  # about ten times what a sound problem takes
_REDUCTION = 0.01  # of the pass's target: what conjugate gradients leave of the error in energy
_ROUGH_REDUCTION = 1e-3  # what GMRES leaves
_LEAST_REDUCTION = 0.1  # of the residual in any solve, so that Newton's method always advances


def coarse_unknowns(space: ProductSpace, is_system: bool) -> Mask:
    """Flags the unknowns of the coarse level: those of the vertices, and all those of slender cells.

    Slender cells lie along edges, and so are cheap to factorise. A system takes the quadratic functions too, since
    linear ones cannot bend.
    """
    flags = np.zeros(space.size, bool)
    is_slender = space.mesh.widths[:, -1] > _SLENDER * space.mesh.widths[:, 0]
    for name, basis in space.bases.items():
        own = flags[space.columns[name]]
        for cells in basis.classes:
            element = space.mesh.source[
                ngsolve.ElementId(ngsolve.VOL, int(space.mesh.converter.elements[cells.cells[0]]))
            ]
            corners = len(element.vertices)
            own[cells.dofs[:, :corners]] = True
            if is_system and basis.order > 1:
                # Each edge has order - 1 unknowns, of which the first is the quadratic one.
                own[cells.dofs[:, corners + (basis.order - 1) * np.arange(len(element.edges))]] = True
            own[cells.dofs[is_slender[cells.cells]]] = True
    return flags


def _smoothing_blocks(space: ProductSpace, unknowns: Mask) -> list[list[int]]:
    """Groups these unknowns by the cells that they belong to. So each edge, face and cell has one group."""
    tags = np.random.default_rng(0).integers(2**62, size=len(space.mesh.cells), dtype=np.uint64)
    sums = np.zeros(space.size, np.uint64)  # of the tags of an unknown's cells, which tell one set from another
    for name, basis in space.bases.items():
        for cells in basis.classes:
            np.add.at(sums[space.columns[name]], cells.dofs, tags[cells.cells, None])
    chosen = np.flatnonzero(unknowns[space.spatial])
    keys = sums[space.spatial][chosen]
    order = np.argsort(keys, kind="stable")
    starts = np.flatnonzero(np.diff(keys[order])) + 1
    groups = [group.tolist() for group in np.split(chosen[order], starts)]
    return sorted(groups)  # neighbours in memory are then swept together


class _Preconditioner:
    """A sweep, the coarse solve, and a sweep back, which keeps a symmetric problem so."""

    def __init__(self, matrix: BlockMatrix, unknowns: Mask, is_symmetric: bool) -> None:
        """Factorises the coarse level, and builds the block smoother for the other unknowns."""
        space = matrix.space
        fields = [name for name in space.bases if unknowns[space.columns[name]].any()]
        coarse = coarse_unknowns(space, is_system=len(fields) > 1)
        self._matrix = matrix.ngsolve
        self._task = matrix.level.task
        self._coarse = matrix.inverse(unknowns & coarse, is_symmetric)
        self._spatial = space.spatial
        self._state = np.zeros((space.size, 1), matrix.entries.dtype)
        with space.threads():
            self._smoother = self._matrix.CreateBlockSmoother(_smoothing_blocks(space, unknowns & ~coarse))
        self._remainder = self._matrix.CreateColVector()

    def __call__(self, residual: Any, result: Any) -> None:
        """Writes an approximate solution for the residual into `result`. Both are NGSolve's vectors."""
        self._task.check_deadline()
        result[:] = 0
        self._smoother.Smooth(result, residual)
        self._remainder.data = residual - self._matrix * result
        self._state[self._spatial, 0] = self._remainder.FV().NumPy()
        result.FV().NumPy()[:] += self._coarse(self._state)[self._spatial, 0]
        self._smoother.SmoothBack(result, residual)


class _ConjugateGradients:
    """Preconditioned conjugate gradients, with products that are not conjugated, as suits a complex symmetric
    matrix.

    It reduces the residual by `reduction`. With `remembers`, that is from the largest right-hand side so far, since
    the later ones only correct its solution.
    """

    def __init__(self, matrix: Any, precondition: _Preconditioner, reduction: float, remembers: bool) -> None:
        """Takes NGSolve's matrix, and starts with no right-hand side seen."""
        self._matrix = matrix
        self._precondition = precondition
        self._reduction = reduction
        self._remembers = remembers
        self._largest = 0.0

    def __call__(self, residual: Any, solution: Any) -> None:
        """Iterates on `solution`, which must start at zero, and overwrites `residual`. Raises KrylovFailure at the
        limit.
        """
        direction, image = (residual.CreateVector() for _ in range(2))
        self._precondition(residual, direction)
        product = direction.InnerProduct(residual, conjugate=False)
        first = abs(product) ** 0.5
        self._largest = max(self._largest * self._remembers, first)
        goal = min(self._reduction * self._largest, _LEAST_REDUCTION * first)
        for _ in range(_MOST_ITERATIONS):
            if abs(product) ** 0.5 <= goal:
                return
            image.data = self._matrix * direction
            length = product / direction.InnerProduct(image, conjugate=False)
            solution.data += length * direction
            residual.data -= length * image
            self._precondition(residual, image)
            before = product
            product = image.InnerProduct(residual, conjugate=False)
            direction.data = (product / before) * direction + image
        raise KrylovFailure


def two_level_solver(matrix: BlockMatrix, unknowns: Mask, is_symmetric: bool, remembers: bool) -> Solve:
    """Solves with the rows and columns of these unknowns, by conjugate gradients or else by GMRES.

    `remembers` is for a linear problem, whose later right-hand sides only correct the first solution, and so need not
    be reduced as far.
    """
    precondition = _Preconditioner(matrix, unknowns, is_symmetric)
    reduction = _REDUCTION * matrix.level.target
    if is_symmetric:
        return matrix.on_arrays(_ConjugateGradients(matrix.ngsolve, precondition, reduction, remembers), unknowns)
    apply = matrix.on_arrays(matrix.ngsolve.Mult, unknowns)
    # Newton's method goes on until its corrections are small, so each need only be roughly right.
    solve = krylov(
        apply, matrix.on_arrays(precondition, unknowns), matrix.units[:, None], _ROUGH_REDUCTION, _MOST_ITERATIONS
    )
    return lambda right: np.hstack([solve(column[:, None]) for column in right.T])
