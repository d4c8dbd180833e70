"""Conjugate gradients with a two-level preconditioner, for large symmetric problems in three dimensions.

Block Gauss-Seidel sweeps over the unknowns of each edge, face and cell damp the high degrees, and a direct solve takes
the lowest. See J. Schöberl, J. M. Melenk, C. Pechstein and S. Zaglmayr, IMA J. Numer. Anal. 28 (2008).
"""

from collections.abc import Callable
from typing import Any

import ngsolve
import numpy as np

from pdsl.compiler.levelsets import Mask
from pdsl.numerics.linear import KrylovFailure
from pdsl.solvers.fem.space import ProductSpace

_SLENDER = 12  # a cell's greatest width over its least, beyond which sweeps hardly damp anything in it
_MOST_ITERATIONS = 600  # about ten times what a sound problem takes
_LEAST_REDUCTION = 0.1  # of the residual in any solve, so that Newton's method always advances


def coarse_unknowns(space: ProductSpace, is_system: bool) -> Mask:
    """Those of the vertices, and all those of slender cells, which lie along edges and so are cheap to factorise.

    A system takes the quadratic functions too, since linear ones cannot bend.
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
                own[cells.dofs[:, corners + (basis.order - 1) * np.arange(len(element.edges))]] = True
            own[cells.dofs[is_slender[cells.cells]]] = True
    return flags[space.spatial]


class TwoLevelSolver:
    """Solves with the rows and columns of `unknowns` in NGSolve's symmetric matrix, which may be complex.

    It reduces the residual by `reduction`. With `remembers`, that is from the largest right-hand side so far, since
    the later ones only correct its solution.
    """

    def __init__(
        self,
        space: ProductSpace,
        matrix: Any,
        unknowns: Mask,
        coarse: Mask,
        reduction: float,
        remembers: bool,
        tick: Callable[[], None],
    ) -> None:
        self._matrix = matrix
        self._reduction = reduction
        self._remembers = remembers
        self._tick = tick
        self._largest = 0.0
        nodes = space.product.CreateSmoothingBlocks(blocktype=["vertex", "edge", "face", "cell"])
        is_fine = (unknowns & ~coarse).tolist()
        blocks = [block for node in nodes if (block := [dof for dof in node if is_fine[dof]])]
        self._smoother = matrix.CreateBlockSmoother(blocks)
        self._coarse = matrix.Inverse(ngsolve.BitArray((unknowns & coarse).tolist()), inverse="sparsecholesky")
        self._scratch = matrix.CreateColVector()

    def _precondition(self, residual: Any, result: Any) -> None:
        result[:] = 0
        self._smoother.Smooth(result, residual)
        self._scratch.data = residual - self._matrix * result
        result.data += self._coarse * self._scratch
        self._smoother.SmoothBack(result, residual)

    def Mult(self, right: Any, solution: Any) -> None:
        """Products are not conjugated, as suits a complex symmetric matrix. Raises KrylovFailure."""
        residual, direction, image = (right.CreateVector() for _ in range(3))
        residual.data = right
        solution[:] = 0
        self._precondition(residual, direction)
        product = direction.InnerProduct(residual, conjugate=False)
        first = abs(product) ** 0.5
        self._largest = max(self._largest * self._remembers, first)
        goal = min(self._reduction * self._largest, _LEAST_REDUCTION * first)
        for _ in range(_MOST_ITERATIONS):
            if not abs(product) ** 0.5 > goal:
                return
            self._tick()
            image.data = self._matrix * direction
            length = product / direction.InnerProduct(image, conjugate=False)
            solution.data += length * direction
            residual.data -= length * image
            self._precondition(residual, image)
            product, before = image.InnerProduct(residual, conjugate=False), product
            direction.data = (product / before) * direction + image
        raise KrylovFailure
