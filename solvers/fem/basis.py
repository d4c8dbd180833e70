"""NGSolve's continuous, hierarchical basis of one scalar field, as tables with which numpy reads many states at once.

An element's shape functions depend only on its type and on the order of its vertices' numbers (S. Zaglmayr, High Order
Finite Element Methods for Electromagnetic Field Computation, thesis, Linz, 2006). So a few small matrices serve all.

Here a state is the vector of one field's coefficients, and `states` is an array of (states, unknowns). A patch is a
group of subdomains over which a field is continuous. A block holds the cells of one shape and one degree of curving,
and a class those of a block that share their shape functions. Modes are polynomials that are orthonormal on the
reference cell. `cell.basis(order, points)[0]` tabulates the Lagrange polynomials as (points, nodes), and
`cell.rule(degree)` gives Gauss points and weights.
"""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import chain
from typing import Any

import ngsolve
import numpy as np
from scipy import linalg, sparse
from scipy.spatial import cKDTree

from pdsl.fields.base import Floats
from pdsl.numerics.mesh.mapping import CellBlock, CellPoints
from pdsl.numerics.mesh.mesh import MeshPoints
from pdsl.numerics.mesh.reference import Indices, ReferenceCell
from pdsl.solvers.fem.mesh import RefinedMesh

_INSET = 0.02  # of the way to the centre: so that a node on an interface takes the value of its own side
_POINTS_AT_ONCE = 256  # a derivative holds a table of shape functions for each

_SHAPE_FUNCTIONS: dict[tuple[Any, ...], "ShapeFunctions"] = {}  # by type, degree and order of the vertices


@dataclass(frozen=True, eq=False)
class ShapeFunctions:
    """The shape functions of one kind of element. `at_nodes` has their values, as (Lagrange nodes, functions)."""

    cell: ReferenceCell
    order: int
    at_nodes: Floats

    @cached_property
    def at_gauss_points(self) -> Floats:
        return np.asarray(_at_gauss_points(self.cell, self.order) @ self.at_nodes)

    @cached_property
    def to_modes(self) -> Floats:
        """Takes coefficients to those of the modes."""
        return np.asarray(self.cell.to_orthonormal_modes(self.order)[0] @ self.at_nodes)

    def interpolants(self, values: Floats) -> Floats:
        """Takes rows of values at the `inner_nodes` to rows of coefficients."""
        factors, tests = self._interpolation
        return np.asarray(
            linalg.lu_solve(factors, values.T if tests is None else tests @ values.T, check_finite=False).T
        )

    @cached_property
    def _interpolation(self) -> tuple[Any, Floats | None]:
        """The LU factors of the equations for an interpolant, and what to multiply their right-hand sides by.

        A pyramid has more nodes than functions, and gets the solution of least squares.
        """
        matrix = _at_inner_nodes(self.cell, self.order) @ self.at_nodes
        tests = None if len(matrix) == matrix.shape[1] else linalg.qr(matrix, mode="economic")[0].T
        return linalg.lu_factor(matrix if tests is None else tests @ matrix), tests


def inner_nodes(cell: ReferenceCell, order: int) -> Floats:
    """Returns the Lagrange nodes of this order, each moved slightly toward the centre of the reference cell."""
    return cell.nodes(order) + _INSET * (cell.centre - cell.nodes(order))


@cache
def _at_inner_nodes(cell: ReferenceCell, order: int) -> Floats:
    """The Lagrange polynomials at the `inner_nodes`, as (points, nodes)."""
    return cell.basis(order, inner_nodes(cell, order))[0]


@cache
def _at_gauss_points(cell: ReferenceCell, order: int) -> Floats:
    """The Lagrange polynomials at the points of the rule that integrates their squares, as (points, nodes)."""
    return cell.basis(order, cell.rule(2 * order)[0])[0]


@dataclass(frozen=True, eq=False)
class CellClass:
    """The cells of one block that have the same shape functions. `dofs` has a row for each."""

    shapes: ShapeFunctions
    block: CellBlock
    in_block: Indices
    cells: Indices
    dofs: Indices

    def points(self, reference: Floats) -> CellPoints:
        return CellPoints(self.block, self.in_block, reference[None])


class ScalarBasis:
    """The basis of one field. `spaces` has an NGSolve space for each patch, and their unknowns follow one another."""

    def __init__(self, mesh: RefinedMesh, order: int, patches: tuple[int, ...]) -> None:
        """Makes the spaces of this degree. `patches` gives the number of each subdomain's patch."""
        self.mesh = mesh
        self.order = order
        self.patches = patches
        seams = mesh.labelled.seams
        # A field that may jump where a periodic coordinate wraps around, as a pressure may, is not tied there.
        self._is_periodic = bool(seams) and all(patches[first] == patches[second] for first, second in seams)
        self.spaces = self.make_spaces()
        self.offsets = np.cumsum([0, *(space.ndof for space in self.spaces)])
        self.size = int(self.offsets[-1])
        self._transfer_from: tuple[weakref.ref[ScalarBasis], sparse.csr_array] | None = None

    def make_spaces(self, is_complex: bool = False) -> list[Any]:
        """Returns an H1 space for each patch, periodic if the field is, and without unused unknowns."""
        mesh = self.mesh
        is_split = max(self.patches) > 0
        spaces = []
        for patch in range(max(self.patches) + 1):
            names = tuple(own.name for own, number in zip(mesh.labelled.subdomains, self.patches) if number == patch)
            region = {"definedon": mesh.region(names, is_surface=False)} if is_split else {}
            space = ngsolve.H1(mesh.source, order=self.order, complex=is_complex, **region)
            space = ngsolve.Periodic(space) if self._is_periodic else space
            spaces.append(ngsolve.Compress(space))  # grading too can leave vertices that no cell has
        return spaces

    @cached_property
    def classes(self) -> list[CellClass]:
        """The cells, grouped by block and by the order of their vertices' numbers, with the unknowns of each."""
        mesh = self.mesh
        cell_patches = np.array(self.patches)[mesh.subdomains]
        found = []
        for block, start in zip(mesh.cells.blocks, mesh.cells.starts):
            elements = mesh.converter.elements[start : start + len(block)]
            patches = cell_patches[start : start + len(block)]
            spaces = [self.spaces[patch] for patch in patches.tolist()]
            ids = [ngsolve.ElementId(ngsolve.VOL, element) for element in elements.tolist()]
            numbers = chain.from_iterable(space.GetDofNrs(element) for space, element in zip(spaces, ids))
            dofs = np.fromiter(numbers, np.intp).reshape(len(block), -1) + self.offsets[patches, None]
            ranks = self._vertex_ranks(block)
            _, firsts, kinds = np.unique(ranks @ len(ranks.T) ** np.arange(len(ranks.T)), True, True)
            for kind, first in enumerate(firsts.tolist()):
                shapes = self._shape_functions(block.shape, tuple(ranks[first].tolist()), spaces[first], ids[first])
                in_block = np.flatnonzero(kinds == kind)
                found.append(CellClass(shapes, block, in_block, start + in_block, dofs[in_block]))
        return found

    def _vertex_ranks(self, block: CellBlock) -> Indices:
        """For each cell, how its vertices compare. On a periodic face, a vertex counts as its image."""
        vertices = block.vertices
        if self._is_periodic:
            images = np.arange(self.mesh.source.nv)
            for (master, image), _ in self.mesh.source.GetPeriodicNodePairs(ngsolve.VERTEX):
                images[image] = master
            for _ in range(self.mesh.dimension):  # a corner is the image of an image
                images = images[images]
            vertices = images[vertices]
        return np.asarray((vertices[:, :, None] > vertices[:, None, :]).sum(axis=2))

    def _shape_functions(self, cell: ReferenceCell, ranks: tuple[int, ...], space: Any, element: Any) -> ShapeFunctions:
        """Returns the table for cells of this type and order of vertices, sampling it from `element` the first time."""
        finite_element = space.GetFE(element)
        key = (finite_element.type.name, self.order, ranks)
        if key not in _SHAPE_FUNCTIONS:
            nodes = cell.nodes(self.order).copy()
            if finite_element.type == ngsolve.PYRAMID:  # our pyramid is a cube with its top collapsed
                nodes[:, :2] *= 1 - nodes[:, 2:]
            at_nodes = np.array([finite_element.CalcShape(*node).NumPy() for node in nodes.tolist()])
            _SHAPE_FUNCTIONS[key] = ShapeFunctions(cell, self.order, at_nodes)
        return _SHAPE_FUNCTIONS[key]

    @cached_property
    def vertices(self) -> tuple[Indices, Floats]:
        """The unknowns that are values at vertices, and their positions. One may be listed many times."""
        dofs = []
        positions = []
        for own in self.classes:
            corners = own.block.shape.corners
            at_corners = own.block.shape.basis(self.order, corners)[0] @ own.shapes.at_nodes
            dofs.append(own.dofs[:, at_corners.argmax(axis=1)].ravel())
            positions.append(own.points(corners).positions.reshape(-1, corners.shape[1]))
        return np.concatenate(dofs), np.concatenate(positions)

    @cached_property
    def one(self) -> Floats:
        """The state that is 1 everywhere."""
        return np.bincount(self.vertices[0], minlength=self.size).clip(max=1.0)

    # Reading states, each of which is a row

    def nodal_values(self, states: Floats) -> Floats:
        """Returns the values at each cell's Lagrange nodes, as (states, nodes of all cells), as a `MeshField` holds
        them.
        """
        return np.hstack([part.reshape(len(states), -1) for part in self.by_block(states).values()])

    def by_block(self, states: Floats) -> dict[CellBlock, Floats]:
        """Returns the values at the Lagrange nodes of each block, as (states, cells, nodes)."""
        parts = {b: np.empty((len(states), len(b), len(b.shape.nodes(self.order)))) for b in self.mesh.cells.blocks}
        for own in self.classes:
            parts[own.block][:, own.in_block] = states[:, own.dofs] @ own.shapes.at_nodes.T
        return parts

    def from_moments(self, moments: Mapping[CellBlock, Floats]) -> Floats:
        """The transpose of `by_block`: from integrals against the Lagrange polynomials to those against the basis."""
        local = [moments[own.block][:, own.in_block] @ own.shapes.at_nodes for own in self.classes]
        return self._summed(np.hstack([part.reshape(len(part), -1) for part in local]))

    @cached_property
    def cell_shares(self) -> Floats:
        """Each cell's fraction of the domain's volume."""
        return np.asarray(self.mesh.volumes / self.mesh.volumes.sum())

    @cached_property
    def mean_weights(self) -> Floats:
        """Their product with a state is its mean."""
        return self._scattered(lambda own: self.cell_shares[own.cells, None] * own.shapes.to_modes[0])

    @cached_property
    def square_weights(self) -> Floats:
        """The mean square of each basis function."""
        return self._scattered(lambda own: self.cell_shares[own.cells, None] * np.square(own.shapes.to_modes).sum(0))

    @cached_property
    def _multiplicities(self) -> Floats:
        """For each unknown, the number of cells that share it."""
        return self._scattered(lambda own: np.ones(own.dofs.shape))

    def _scattered(self, local: Callable[[CellClass], Floats]) -> Floats:
        """Adds up, for each unknown, its entries in the cells."""
        return np.asarray(self._summed(np.concatenate([local(own).ravel() for own in self.classes])[None])[0])

    def _summed(self, rows: Floats) -> Floats:
        """The same for rows that each list the entries of all classes in turn."""
        dofs = np.concatenate([own.dofs.ravel() for own in self.classes])
        return np.array([np.bincount(dofs, row, self.size) for row in rows], float)

    def mean_square(self, states: Floats) -> float:
        """Returns the field's mean square over the domain and over the states."""
        total = 0.0
        for own in self.classes:
            modes = states[:, own.dofs] @ own.shapes.to_modes.T
            total += np.einsum("scm,scm->c", modes, modes) @ self.cell_shares[own.cells]
        return float(total / len(states))

    def observe(self, points: MeshPoints, axes: tuple[int, ...] = ()) -> sparse.csr_array:
        """The matrix that takes a state to a derivative at these points. Its row is empty for a point outside.

        `axes` lists the axis of each differentiation, and is empty for the value itself.
        """
        class_of = np.full(len(self.mesh.cells) + 1, -1)  # the last entry serves the cell -1
        row_of = np.zeros(len(self.mesh.cells), np.intp)
        for number, own in enumerate(self.classes):
            class_of[own.cells] = number
            row_of[own.cells] = np.arange(len(own.cells))
        rows, columns, weights = [np.empty(0, np.intp)], [np.empty(0, np.intp)], [np.empty(0)]
        for group, slots in points.groups:
            reference = points.reference[slots]
            lagrange = _lagrange_weights(group.block, points.cells[slots], reference, self, axes)
            classes = class_of[points.cells[slots]]
            for number in np.unique(classes).tolist():
                own = self.classes[number]
                chosen = classes == number
                rows.append(np.repeat(slots[chosen], own.dofs.shape[1]))
                columns.append(own.dofs[row_of[points.cells[slots[chosen]]]].ravel())
                weights.append((lagrange[chosen] @ own.shapes.at_nodes).ravel())
        entries = np.concatenate(weights), (np.concatenate(rows), np.concatenate(columns))
        return sparse.csr_array(entries, shape=(len(points), self.size))

    # Making states

    @cached_property
    def inner_points(self) -> MeshPoints:
        """The points whose values `fit` takes."""
        return self.mesh.cells.joined([own.points(inner_nodes(own.block.shape, self.order)) for own in self.classes])

    def fit(self, values: Floats) -> Floats:
        """The states that interpolate rows of values in each cell, averaged where cells share an unknown."""
        counts = [len(own.cells) * len(own.shapes.at_nodes) for own in self.classes]
        parts = np.split(values, np.cumsum(counts)[:-1], axis=1)
        local = [
            own.shapes.interpolants(part.reshape(len(values) * len(own.cells), -1)).reshape(len(values), -1)
            for own, part in zip(self.classes, parts)
        ]
        return self._summed(np.hstack(local)) / self._multiplicities

    def transfer(self, states: Floats, other: "ScalarBasis") -> Floats:
        """States of the same field on another mesh, in this basis.

        States that are constant in space are copied exactly. Others are interpolated, by a matrix that is kept for the
        next call from the same `other` basis.
        """
        levels = states[:, other.vertices[0][:1]]
        if (states == levels * other.one).all():
            return levels * self.one
        if self._transfer_from is None or self._transfer_from[0]() is not other:
            self._transfer_from = weakref.ref(other), self._observed_in(other)
        return self.fit((self._transfer_from[1] @ states.T).T)

    def _observed_in(self, other: "ScalarBasis") -> sparse.csr_array:
        """The matrix from the other's states to values at the `inner_points`, each read in its own patch."""
        points = self.inner_points
        if self.mesh.shares_cells_with(other.mesh):
            cells = np.argsort(other.mesh.converter.elements)[self.mesh.converter.elements[points.cells]]
            return other.observe(other.mesh.cells.points_in(cells, points.reference))
        patches = np.array(self.patches)
        cells = np.empty(len(points), np.intp)
        reference = np.empty(points.positions.shape)
        for patch in range(len(self.spaces)):
            is_own = patches[self.mesh.subdomains[points.cells]] == patch
            side = patches[other.mesh.subdomains] == patch if len(self.spaces) > 1 else None
            located = other.mesh.cells.locate(points.positions[is_own], side)
            cells[is_own] = located.cells
            reference[is_own] = located.reference
        if (is_lost := cells < 0).any():  # in a thin cell between two approximations of a curved boundary
            nearest = cKDTree(points.positions[~is_lost]).query(points.positions[is_lost])[1]
            cells[is_lost] = cells[~is_lost][nearest]
            reference[is_lost] = reference[~is_lost][nearest]
        return other.observe(other.mesh.cells.points_in(cells, reference))

    def project(self, function: Callable[[Floats], Floats]) -> Floats:
        """The state nearest in mean square to a function of rows of points. It keeps the function's integral.

        It is the interpolant, plus the L2 projection of what that misses.
        """
        groups = [own.points(own.block.shape.rule(2 * self.order)[0]) for own in self.classes]
        values = function(self.mesh.cells.joined(groups).positions)
        if not np.ptp(values):
            return np.asarray(values[0] * self.one)
        state = self.fit(function(self.inner_points.positions)[None])[0]
        moments = {}
        for own, group, part in zip(self.classes, groups, np.split(values, np.cumsum([g.size for g in groups])[:-1])):
            shapes = own.shapes.at_gauss_points
            weights = np.abs(group.determinants) * own.block.shape.rule(2 * self.order)[1]
            moments[own] = ((part.reshape(len(own.cells), -1) - state[own.dofs] @ shapes.T) * weights) @ shapes
        left = self._scattered(moments.__getitem__) / np.prod(self.mesh.labelled.scale)
        for space, start in zip(self.spaces, self.offsets):
            if left[start : start + space.ndof].any():
                state[start : start + space.ndof] += _mass_solve(space, left[start : start + space.ndof])
        return np.asarray(state)


def _lagrange_weights(
    block: CellBlock, cells: Indices, reference: Floats, basis: ScalarBasis, axes: tuple[int, ...]
) -> Floats:
    """For one point in each of these cells of the mesh, the weights of the nodal values in a derivative."""
    if not axes:
        return block.shape.basis(basis.order, reference)[0]
    mesh = basis.mesh.cells
    in_block = cells - mesh.starts[mesh.blocks.index(block)]
    identity = np.eye(len(block.shape.nodes(basis.order)))
    parts = []
    for start in range(0, len(cells), _POINTS_AT_ONCE):
        chunk = slice(start, start + _POINTS_AT_ONCE)
        points = CellPoints(block, in_block[chunk], reference[chunk, None])
        parts.append(points.derivative(np.broadcast_to(identity, (points.size, *identity.shape)), basis.order, axes))
    return np.concatenate(parts)[:, 0]


def _mass_solve(space: Any, moments: Floats) -> Floats:
    """Returns the coefficients of the function that has these integrals against the basis of an NGSolve space."""
    trial, test = space.TnT()
    mass = ngsolve.BilinearForm(trial * test * ngsolve.dx, symmetric=True).Assemble().mat
    right = mass.CreateColVector()
    right.FV().NumPy()[:] = moments
    solution = right.CreateVector()
    solution.data = mass.Inverse(inverse="sparsecholesky") * right
    return np.array(solution.FV().NumPy())
