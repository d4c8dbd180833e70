"""A conforming mesh of curved cells with named parts and surfaces, and sets of points in it.

A block (`CellBlock`) holds the cells of one shape and order, and a group (`CellPoints`) holds points in some cells of
one block. Slots are the indices that a group's points have in a flat list. Reference coordinates are those in a cell's
reference shape. A facet is a side of a cell: a face in space, or an edge in the plane.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from pdsl.numerics.mesh.location import Mask, PointLocator
from pdsl.numerics.mesh.mapping import CellBlock, CellPoints
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.polynomials import Floats

FACETS_PER_CELL = 6  # a hexahedron's. Facet k of cell c, as seen from that cell, has the number 6c + k.
_NEXT_TERM = 0.1  # of a curved cell's highest term: on a cell that resolves its surface, terms fall at least so fast
_ON_A_FACET = 1e-12  # a node's barycentric coordinate, which is zero there but for rounding
_MOST_REMEMBERED = 64  # searches for few points: enough to evaluate one result and its error
_FEW_POINTS = 1000  # a search for more is remembered alone
_POINTS_AT_ONCE = 10_000  # each has a basis of its own, and these should fit in the processor's cache


@dataclass(frozen=True, eq=False)
class MeshPoints:
    """A flat list of points, each in a known cell, or in cell -1 if it is outside the mesh.

    Each of `groups` comes with the positions that its points have in the list.
    """

    mesh: "CurvedMesh"
    cells: Indices
    groups: Sequence[tuple[CellPoints, Indices]]

    def __len__(self) -> int:
        return len(self.cells)

    def collect(self, function: Callable[[CellPoints, Indices], Floats], *shape: int) -> Floats:
        """Evaluates `function(group, slots)` on each group, and gathers the results as (points, *shape).

        Points outside the mesh get NaN.
        """
        result = np.full((len(self), *shape), np.nan)
        for group, slots in self.groups:
            result[slots] = function(group, slots).reshape(len(slots), *shape)
        return result

    @cached_property
    def positions(self) -> Floats:
        """The points' coordinates in space, as (points, dimension)."""
        return self.collect(lambda group, _: group.positions, self.mesh.dimension)

    @cached_property
    def reference(self) -> Floats:
        """Each point's coordinates in its reference cell, as (points, dimension)."""

        def of_group(group: CellPoints, _: Indices) -> Floats:
            return np.broadcast_to(group.reference, (len(group.cells), *group.reference.shape[1:]))

        return self.collect(of_group, self.mesh.dimension)

    @cached_property
    def excess(self) -> Floats:
        """How far each point lies outside its cell, as a share of the cell: negative inside, and NaN with no cell."""
        shares = np.full(len(self), np.nan)
        for group, slots in self.groups:
            shares[slots] = group.block.shape.excess(self.reference[slots])
        return shares


@dataclass(frozen=True, eq=False)
class CurvedMesh:
    """A mesh of curved cells, which are numbered through the blocks in turn.

    `subdomains` has a label for each cell: materials and fields may jump only where it changes. `parts` gives the cells
    of each named volume, and `surfaces` the facets of each named surface, from both sides if it lies inside the mesh.
    """

    blocks: tuple[CellBlock, ...]
    subdomains: Indices
    parts: Mapping[str, Indices] = field(default_factory=dict)
    surfaces: Mapping[str, Indices] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.subdomains)

    @property
    def dimension(self) -> int:
        return self.blocks[0].shape.dimension

    @cached_property
    def vertex_count(self) -> int:
        return max(int(block.vertices.max()) for block in self.blocks) + 1

    @cached_property
    def starts(self) -> Indices:
        """The number of each block's first cell."""
        return np.cumsum([0, *map(len, self.blocks[:-1])])

    @cached_property
    def cell_bounds(self) -> tuple[Floats, Floats]:
        """The least and the greatest coordinates of each cell's nodes."""
        lower = np.concatenate([block.nodes.min(axis=1) for block in self.blocks])
        upper = np.concatenate([block.nodes.max(axis=1) for block in self.blocks])
        return lower, upper

    @cached_property
    def sizes(self) -> Floats:
        """The diagonal of each cell's bounding box."""
        lower, upper = self.cell_bounds
        return np.linalg.norm(upper - lower, axis=1)

    @cached_property
    def shape_errors(self) -> Floats:
        """An estimate of how far each cell is from its true shape, as a share of its size.

        A block's `highest_terms` are how far each cell's nodes would move if its map had one order less.
        """
        return _NEXT_TERM * np.concatenate([block.highest_terms() for block in self.blocks]) / self.sizes

    def by_block(self, cells: Indices) -> Iterator[tuple[CellBlock, Indices, Indices]]:
        """Each block that has some of these cells, with their positions in the list and their numbers in the block."""
        for block, start in zip(self.blocks, self.starts):
            slots = np.flatnonzero((start <= cells) & (cells < start + len(block)))
            if slots.size:
                yield block, slots, cells[slots] - start

    # Facets

    @cached_property
    def opposite(self) -> Indices:
        """For each facet's number, that of the same facet as seen from the other side, or -1."""
        facets, keys = self._facet_keys
        order = np.lexsort(keys.T)
        is_pair = (keys[order[1:]] == keys[order[:-1]]).all(axis=1)
        first = facets[order[:-1][is_pair]]
        second = facets[order[1:][is_pair]]
        opposite = np.full(len(self) * FACETS_PER_CELL, -1, np.intp)
        opposite[first] = second
        opposite[second] = first
        return opposite

    @property
    def facets(self) -> Indices:
        """All facets. One between two cells is listed from each."""
        return self._facet_keys[0]

    @cached_property
    def boundary(self) -> Indices:
        """The facets that have a cell on one side only."""
        return self.facets[self.opposite[self.facets] < 0]

    @cached_property
    def facet_bounds(self) -> tuple[Floats, Floats]:
        """By facet number, the least and the greatest coordinates of its nodes, or NaN if there is no such facet."""
        bounds = np.full((2, len(self), FACETS_PER_CELL, self.dimension), np.nan)
        for block, start in zip(self.blocks, self.starts):
            for side, shares in enumerate(block.shape.barycentric(block.shape.nodes(block.order)).T):
                nodes = block.nodes[:, shares < _ON_A_FACET]
                bounds[:, start : start + len(block), side] = nodes.min(axis=1), nodes.max(axis=1)
        lower, upper = bounds.reshape(2, -1, self.dimension)
        return lower, upper

    def interface(self, inside: Mask) -> Indices:
        """The facets between the marked cells and the others, as seen from the marked ones."""
        shared = self.facets[self.opposite[self.facets] >= 0]
        return shared[inside[shared // FACETS_PER_CELL] & ~inside[self.opposite[shared] // FACETS_PER_CELL]]

    def facets_with(self, vertices: Indices) -> Indices:
        """The facets that have the vertices in any one row. A row may repeat a vertex to fill its length."""
        facets, keys = self._facet_keys
        wanted = _least_distinct(vertices, self.dimension)
        labels = np.unique(np.concatenate([keys, wanted]), axis=0, return_inverse=True)[1].ravel()
        return facets[np.isin(labels[: len(keys)], labels[len(keys) :])]

    @cached_property
    def _facet_keys(self) -> tuple[Indices, Indices]:
        """The numbers of all facets, and a key for each that is the same from both sides: its least distinct vertices.

        The collapsed top of a pyramid has no area, and is left out.
        """
        numbers = []
        keys = []
        for block, start in zip(self.blocks, self.starts):
            for facet, corners in enumerate(block.shape.facet_corners):
                numbers.append((start + np.arange(len(block))) * FACETS_PER_CELL + facet)
                keys.append(_least_distinct(block.vertices[:, corners], self.dimension))
        all_keys = np.concatenate(keys)
        has_area = all_keys[:, -1] < np.iinfo(np.intp).max
        return np.concatenate(numbers)[has_area], all_keys[has_area]

    # Points

    def locate(self, points: Floats, side: Mask | None = None) -> MeshPoints:
        """Finds the cell of each point, given as (points, dimension). One just outside gets the nearest cell.

        `side` marks the cells to choose from, which decides the side of an interface. The last answers are remembered,
        since every field and derivative in an expression asks for the same points.
        """
        question = (points.tobytes(), None if side is None else side.tobytes())
        answer = self._last_located.get(question)
        if answer is None:
            cells, reference, _ = self.locator.find(points, side)
            answer = (cells, self.points_in(cells, reference).groups)
            if len(points) > _FEW_POINTS or len(self._last_located) >= _MOST_REMEMBERED:
                self._last_located.clear()
            self._last_located[question] = answer
        return MeshPoints(self, *answer)

    def points_in(self, cells: Indices, reference: Floats) -> MeshPoints:
        """The points with these reference coordinates, as (points, dimension), one in each listed cell."""
        groups = []
        for block, slots, local in self.by_block(cells):
            for start in range(0, len(slots), _POINTS_AT_ONCE):
                chunk = slice(start, start + _POINTS_AT_ONCE)
                groups.append((CellPoints(block, local[chunk], reference[slots[chunk], None]), slots[chunk]))
        return MeshPoints(self, cells, groups)

    def pull_back(self, cells: Indices, points: Floats) -> MeshPoints:
        """The points at these positions, one in each listed cell, with reference coordinates by inverting its map."""
        reference = np.zeros(points.shape)
        for block, slots, local in self.by_block(cells):
            reference[slots] = block.pull_back(local, points[slots])
        return self.points_in(cells, reference)

    def joined(self, groups: Sequence[CellPoints]) -> MeshPoints:
        """The points of these groups, one group after another and one cell after another."""
        ends = np.cumsum([group.size for group in groups], dtype=np.intp)
        cells = [np.empty(0, np.intp)]
        for group in groups:
            start = self.starts[self.blocks.index(group.block)]
            cells.append(np.repeat(start + group.cells, group.reference.shape[1]))
        slots = [np.arange(end - group.size, end) for group, end in zip(groups, ends)]
        return MeshPoints(self, np.concatenate(cells), list(zip(groups, slots)))

    def nodes(self, order: int) -> MeshPoints:
        """Every cell's own nodes for polynomials of this order, in the sequence in which a field lists its values."""
        return self.joined([CellPoints(b, np.arange(len(b)), b.shape.nodes(order)[None]) for b in self.blocks])

    @cached_property
    def locator(self) -> PointLocator:
        """The search structure that finds the cell of a point."""
        return PointLocator(self.blocks)

    @cached_property
    def _last_located(self) -> dict[tuple[bytes, bytes | None], tuple[Indices, Sequence[tuple[CellPoints, Indices]]]]:
        """The cache of `locate`: the cells and groups that it found, by the bytes of the points and of `side`."""
        return {}


def _least_distinct(vertices: Indices, count: int) -> Indices:
    """The `count` least distinct numbers in each row, filled up with the greatest integer."""
    rows = np.sort(vertices, axis=1).astype(np.intp)
    rows[:, 1:][rows[:, 1:] == rows[:, :-1]] = np.iinfo(np.intp).max
    return np.sort(rows, axis=1)[:, :count]
