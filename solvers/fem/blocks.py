"""Finds the structure of a matrix by its products with random vectors: blocks to solve in turn, and their symmetry.

The blocks are the strongly connected components of the graph of which unknowns enter which rows (I. S. Duff, A. M.
Erisman and J. K. Reid, Direct Methods for Sparse Matrices, 1986, chapter 6). So values on the boundary come first, and
a temperature comes before the stresses that it causes.

A group is a mask of unknowns that stay together, such as one field's on the boundary. A probe is a random vector
that is zero outside its group, and its image is its product with the matrix. `units` scale the diagonal to one, and
`enters[i, j]` says that the unknowns of group j appear in the rows of group i.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import breadth_first_order, floyd_warshall

from pdsl.compiler.levelsets import Mask
from pdsl.numerics.element_matrix import ElementMatrix
from pdsl.solvers.fem.space import ProductSpace

_SYMMETRIC = 1e-11  # of a row's size: a smaller departure from symmetry is rounding


@dataclass(frozen=True)
class DiagonalBlock:
    """One block of a block triangular matrix. Its rows, times `row_factors`, are symmetric; None if no factors do
    that.
    """

    unknowns: Mask
    row_factors: Any | None


def field_groups(space: ProductSpace, unknowns: Mask) -> list[Mask]:
    """Two groups of these unknowns for each field of space: those with Dirichlet rows, and the rest."""
    groups = []
    for name in space.bases:
        own = np.zeros(space.size, bool)
        own[space.columns[name]] = unknowns[space.columns[name]]
        groups += [own & space.is_constraint, own & ~space.is_constraint]
    return [group for group in groups if group.any()]


def diagonal_blocks(matrix: sparse.csr_array | ElementMatrix, groups: Sequence[Mask]) -> list[DiagonalBlock]:
    """Unions of the groups, such that the rows of each hold only its own unknowns and those of the ones before."""
    diagonal = np.abs(matrix.diagonal())
    units = 1 / np.sqrt(np.where(diagonal > 0, diagonal, np.inf))
    random = np.random.default_rng(0).uniform(1, 2, len(diagonal))
    probes = [group * random * np.where(units > 0, units, 1.0) for group in groups]
    images = [matrix @ probe for probe in probes]
    enters = np.array([[image[group].any() for image in images] for group in groups])
    needs = np.isfinite(floyd_warshall(enters.astype(float)))
    components = {tuple(np.flatnonzero(row).tolist()) for row in needs & needs.T}
    blocks = []
    for members in sorted(components, key=lambda own: (needs[own[0]].sum(), own)):
        unknowns = np.any([groups[number] for number in members], axis=0)
        chosen = [(groups[number], probes[number], images[number]) for number in members]
        factors = (
            _symmetrising(matrix, chosen, units, enters[np.ix_(members, members)]) if units[unknowns].all() else None
        )
        blocks.append(DiagonalBlock(unknowns, factors))
    return blocks


def _symmetrising(matrix: Any, members: Sequence[tuple[Mask, Any, Any]], units: Any, enters: Mask) -> Any | None:
    """Returns a factor for each row that makes a block symmetric, or None if there are none.

    The factor is the same within a group, since users scale their equations as they please. `members` has each group
    with its probe and its image.
    """
    groups, probes, images = zip(*members)
    mirrored = [matrix.T @ probe for probe in probes]
    factors = np.ones(len(groups), images[0].dtype)
    order, before = breadth_first_order(sparse.csr_array(enters.T.astype(float)), 0)
    for row in order[1:]:
        column = before[row]
        image = images[column][groups[row]]
        factors[row] = factors[column] * np.vdot(image, mirrored[column][groups[row]]) / np.vdot(image, image)
    if not factors.all():
        return None
    by_row = factors @ np.array(groups)
    for factor, image, mirror in zip(factors, images, mirrored):
        departure = np.abs(by_row * image - factor * mirror) * units
        if not (departure <= _SYMMETRIC * np.sqrt(np.abs(by_row * factor)))[by_row != 0].all():
            return None
    return np.where(by_row != 0, by_row, 1.0)
