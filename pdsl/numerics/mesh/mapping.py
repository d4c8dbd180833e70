"""The isoparametric map from a reference cell to curved cells, its inverse, and derivatives by the chain rule.

See P. G. Ciarlet, The Finite Element Method for Elliptic Problems, 1978, chapter 4.

Reference coordinates are those in the reference cell, or `shape`, which is a product of unit simplices, its `factors`.
A polynomial on a cell is given by its values at the shape's nodes of that order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

import numpy as np

from pdsl.numerics.mesh.reference import Indices, ReferenceCell
from pdsl.numerics.polynomials import Floats

_NEWTON_STEPS = 12  # a valid cell needs about four
_NEWTON_TOLERANCE = 1e-8  # of the cell: the step after one of this size is rounding
_FARTHEST = 0.5  # of the cell: beyond it a polynomial map may fold over, so Newton's iterates stay within
_BELOW_APEX = 1 - 1e-4  # of a pyramid's height, where its apex takes its slopes from: its map has no inverse there
_MISSED = 1e-3  # of the cell: a last step above this is no noise, even in a cell of a billionth of the domain


@dataclass(frozen=True, eq=False)
class CellBlock:
    """Cells of one shape, each the image of the reference cell under a polynomial of one `order`.

    `nodes[cell, k]` is the position of `shape.nodes(order)[k]`. `vertices[cell, k]` is the number, in the whole mesh,
    of `shape.corners[k]`: cells are neighbours where they share these numbers.
    """

    shape: ReferenceCell
    order: int
    nodes: Floats
    vertices: Indices

    def __len__(self) -> int:
        return len(self.nodes)

    @property
    def is_affine(self) -> bool:
        """Whether the cells are straight simplices, each of which has a constant Jacobian."""
        return self.order == 1 and len(self.shape.factors) == 1

    @cached_property
    def is_collapsed(self) -> bool:
        """Whether its cells are pyramids: hexahedra whose top corners are all one vertex."""
        return len(set(self.vertices[0].tolist())) < self.vertices.shape[1]

    @cached_property
    def offsets(self) -> Floats:
        """The nodes relative to their cell's first node, so that tiny cells keep their digits."""
        return self.nodes - self.nodes[:, :1]

    @cached_property
    def affine_inverse(self) -> tuple[Floats, Floats]:
        """For each cell, the point c and matrix A for which `shape.centre + A (x - c)` best inverts its map."""
        centred = self.shape.nodes(self.order) - self.shape.centre
        jacobians = (np.linalg.pinv(centred) @ self.offsets).swapaxes(1, 2)
        return self.nodes.mean(axis=1), inverse_and_determinant(jacobians)[0]

    def highest_terms(self) -> Floats:
        """For each cell, how far its nodes would move if its map had one order less, which gauges its error of shape.

        It is zero for orders 1 and 2, whose cells are taken to be the true shape.
        """
        if self.order <= 2:
            return np.zeros(len(self))
        (down,) = self.shape.basis(self.order, self.shape.nodes(self.order - 1))
        (up,) = self.shape.basis(self.order - 1, self.shape.nodes(self.order))
        return np.abs(up @ down @ self.offsets - self.offsets).max(axis=(1, 2))

    def guess_reference(self, cells: Indices, points: Floats) -> Floats:
        """The reference coordinates of one point in each of these cells, by the affine inverse."""
        centres, inverses = self.affine_inverse
        return self.shape.centre + np.einsum("cij,cj->ci", inverses[cells], points - centres[cells])

    def pull_back(self, cells: Indices, points: Floats) -> Floats:
        """The reference coordinates of one point in each of these cells, by Newton's method. NaN where it fails."""
        reference = self.guess_reference(cells, points)
        if self.is_affine or not len(cells):
            return reference
        active = np.arange(len(cells))
        for _ in range(_NEWTON_STEPS):
            here = CellPoints(self, cells[active], np.clip(reference[active, None], -_FARTHEST, 1 + _FARTHEST))
            miss = points[active] - here.positions[:, 0]
            step = np.nan_to_num(np.einsum("cij,cj->ci", here.inverse_jacobians[:, 0], miss), posinf=0.0, neginf=0.0)
            reference[active] = here.reference[:, 0] + step
            sizes = np.abs(step).max(axis=1)
            unsettled = sizes > _NEWTON_TOLERANCE
            active = active[unsettled]
            if not active.size:
                return reference
        reference[active[sizes[unsettled] > _MISSED]] = np.nan
        return reference


@dataclass(frozen=True, eq=False)
class CellPoints:
    """Points in some cells of one block. Arrays are indexed by cell, and then by point within the cell.

    `reference` has the shape (cells, points, dimension), or (1, points, dimension) if all cells have the same points.
    """

    block: CellBlock
    cells: Indices
    reference: Floats
    has_own_values: bool = False  # whether a cell that is listed twice may come with two different polynomials

    @property
    def size(self) -> int:
        return len(self.cells) * self.reference.shape[1]

    @property
    def positions(self) -> Floats:
        """The points' coordinates in space, as (cells, points, dimension)."""
        return self._map[0]

    @cached_property
    def inverse_jacobians(self) -> Floats:
        """Entry [i, j] is the derivative of reference coordinate i along coordinate j of space."""
        return self._inverse_and_determinant[0]

    @property
    def determinants(self) -> Floats:
        """The Jacobian determinant of the map from the reference cell, at each point."""
        return self._inverse_and_determinant[1]

    def derivative(self, values: Floats, order: int, axes: tuple[int, ...] = ()) -> Floats:
        """A derivative of polynomials on the cells, as (cells, points, components).

        It is taken along up to two `axes` of space. The polynomials have this `order`, and are given by `values[cell,
        node, component]`. A pyramid's map is singular at its apex, so slopes are taken just below it.
        """
        if not axes:
            return self._interpolate(values, order, [()])[0]
        if self.block.is_collapsed and self.reference[..., 2].max(initial=0.0) > _BELOW_APEX:
            lowered = np.minimum(self.reference, [np.inf, np.inf, _BELOW_APEX])
            return replace(self, reference=lowered).derivative(values, order, axes)
        values = values - values[:, :1]  # a large constant would swamp the differences within a small cell
        inverse = self.inverse_jacobians[..., None]
        directions = range(self.block.shape.dimension)
        slopes = self._interpolate(values, order, [(i,) for i in directions])

        def along(axis: int) -> Floats:
            return np.asarray(sum(slopes[i] * inverse[:, :, i, axis] for i in directions))

        if len(axes) == 1:
            return along(axes[0])
        return self._second_derivative(values, order, axes, along)

    def _second_derivative(
        self, values: Floats, order: int, axes: tuple[int, ...], first_derivative: Callable[[int], Floats]
    ) -> Floats:
        """The second derivative along two axes of space, by the chain rule.

        It is the reference Hessian transformed to space, less the gradient times the map's own Hessian.
        `first_derivative(k)` is the polynomials' derivative along axis k of space.
        """
        first, second = axes
        inverse = self.inverse_jacobians[..., None]
        directions = range(self.block.shape.dimension)
        pairs = list(product(directions, repeat=2))

        def hessian(nodal: Floats, own_order: int) -> Floats:
            entries = zip(pairs, self._interpolate(nodal, own_order, pairs))
            return np.asarray(sum(e * inverse[:, :, i, first] * inverse[:, :, j, second] for (i, j), e in entries))

        result = hessian(values, order)
        if not self.block.is_affine:
            curvature = hessian(self.block.offsets[self.cells], self.block.order)
            result -= sum(first_derivative(k) * curvature[..., k, None] for k in directions)
        return result

    def _interpolate(self, values: Floats, order: int, derivatives: Sequence[tuple[int, ...]]) -> list[Floats]:
        """The polynomials' `derivatives`, each named by its reference axes, as (cells, points, components)."""
        if self.reference.shape[1] == 1 and not self.has_own_values:
            first, owners = self._distinct
            # With many points to a cell, it is cheaper to transform each polynomial than each point's basis.
            if len(first) * values.shape[2] * 2 < len(self.reference):
                found = self.block.shape.evaluate(order, values[first], owners, self.reference[:, 0], derivatives)
                return [part[:, None] for part in found]
        bases = self.block.shape.basis(order, self.reference, derivatives)
        if len(self.reference) != 1:
            return [basis @ values for basis in bases]
        return [np.tensordot(values, basis[0], (1, 1)).swapaxes(1, 2) for basis in bases]

    @cached_property
    def _distinct(self) -> tuple[Indices, Indices]:
        """Where each distinct cell is first listed, and for each entry which of those it is."""
        _, first, owners = np.unique(self.cells, return_index=True, return_inverse=True)
        return first, owners

    @cached_property
    def _map(self) -> tuple[Floats, Floats]:
        """The positions, and the Jacobians. An affine cell has one Jacobian for all its points."""
        derivatives = [(), *((i,) for i in range(self.block.shape.dimension))]
        offsets = self.block.offsets[self.cells]
        if self.block.is_affine:
            edges = offsets[:, 1:]
            return self.block.nodes[self.cells, :1] + self.reference @ edges, edges.swapaxes(1, 2)[:, None]
        shifts, *slopes = self._interpolate(offsets, self.block.order, derivatives)
        return self.block.nodes[self.cells, :1] + shifts, np.stack(slopes, axis=-1)

    @cached_property
    def _inverse_and_determinant(self) -> tuple[Floats, Floats]:
        return inverse_and_determinant(self._map[1])


def inverse_and_determinant(matrices: Floats) -> tuple[Floats, Floats]:
    """The inverses and determinants of matrices of size 1, 2 or 3, as (..., size, size), by cofactors.

    A singular matrix gives infinities, where numpy would raise an error.
    """
    size = matrices.shape[-1]
    if size == 1:
        adjugate = np.ones_like(matrices)
    elif size == 2:
        adjugate = matrices[..., ::-1, ::-1].swapaxes(-1, -2) * np.array([[1, -1], [-1, 1]])
    else:
        adjugate = np.empty_like(matrices)
        for i, j in product(range(3), repeat=2):
            adjugate[..., j, i] = matrices[..., i - 2, j - 2] * matrices[..., i - 1, j - 1]
            adjugate[..., j, i] -= matrices[..., i - 2, j - 1] * matrices[..., i - 1, j - 2]
    determinant = (adjugate[..., 0, :] * matrices[..., 0]).sum(axis=-1)
    with np.errstate(all="ignore"):
        return adjugate / determinant[..., None, None], determinant
