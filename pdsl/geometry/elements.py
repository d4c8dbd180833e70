"""From a file's elements, of any common kind, to a conforming mesh of simplices.

Quadrilaterals, hexahedra, prisms and pyramids are split by the pulling triangulation: each face, and then each cell, is
joined to its vertex of least number, so that neighbours agree. See Dompierre, Labbé, Vallet and Camarero, "How to
subdivide pyramids, prisms and hexahedra into tetrahedra", International Meshing Roundtable, 1999.

A curved edge's bulge is the vector from the middle of its chord to its mid-edge node. A group is a named set of
elements.

A `Shape` holds the points, the simplices, the curved edges with their bulges, and the named volumes and surfaces.
`row_numbers(rows, wanted)` finds each wanted row among the rows, with its entries in any order, or gives -1.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from pdsl.geometry.shape import Shape, ShapeError
from pdsl.geometry.simplices import distinct_rows, edges_of, row_numbers
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.polynomials import Floats

MOST_CELLS = 1_000_000  # simplices: of second order they already have more unknowns than 8 GB can solve for
_FLAT = 1e-9  # of the shape's size: a bulge, or a height above the plane z = 0, that is only rounding
_RESERVED = ("on", "where", "and", "or", "not")


@dataclass(frozen=True)
class ElementKind:
    """Corners are numbered as in VTK, and mid-edge nodes follow them in the order of `edges`."""

    dimension: int
    edges: tuple[tuple[int, ...], ...]
    faces: tuple[tuple[int, ...], ...] = ()

    @property
    def corners(self) -> int:
        return max(map(max, self.edges)) + 1


def _cycles(text: str) -> tuple[tuple[int, ...], ...]:
    """Each word of digits as a tuple of corners."""
    return tuple(tuple(map(int, word)) for word in text.split())


# Faces are in the order of Abaqus's S1, S2 and so on.
KINDS = {
    "line": ElementKind(1, _cycles("01")),
    "triangle": ElementKind(2, _cycles("01 12 20"), _cycles("012")),
    "quad": ElementKind(2, _cycles("01 12 23 30"), _cycles("0123")),
    "tetra": ElementKind(3, _cycles("01 12 20 03 13 23"), _cycles("012 031 132 230")),
    "pyramid": ElementKind(3, _cycles("01 12 23 30 04 14 24 34"), _cycles("0123 041 142 243 340")),
    "wedge": ElementKind(3, _cycles("01 12 20 34 45 53 03 14 25"), _cycles("012 354 0341 1452 2530")),
    "hexahedron": ElementKind(
        3, _cycles("01 12 23 30 45 56 67 74 04 15 26 37"), _cycles("0123 4765 0451 1562 2673 3740")
    ),
}


@dataclass(frozen=True)
class ElementBlock:
    """Elements of one kind, with a row of node numbers each, and the rows that belong to each named group."""

    kind: ElementKind
    nodes: Indices
    groups: Mapping[str, Indices] = field(default_factory=dict)

    @property
    def corners(self) -> Indices:
        return self.nodes[:, : self.kind.corners]


def shape_from_elements(points: Floats, blocks: Sequence[ElementBlock]) -> Shape:
    """The `Shape` of a file's nodes and elements, split into simplices, without the nodes that no cell uses.

    The elements of highest dimension are the cells, and groups of one dimension less are the named surfaces.
    """
    blocks = [block for block in blocks if len(block.nodes)]
    dimension = max((block.kind.dimension for block in blocks), default=0)
    if dimension < 2:
        raise ShapeError("it has no triangles, quadrilaterals or solid elements.")
    if not np.isfinite(points).all():
        raise ShapeError("a node has a coordinate that is not a finite number.")
    if any(block.nodes.min() < 0 or block.nodes.max() >= len(points) for block in blocks):
        raise ShapeError("an element refers to a node that the file does not have.")
    solid = [block for block in blocks if block.kind.dimension == dimension]
    used = np.unique(np.concatenate([block.corners.ravel() for block in solid]))
    size = np.ptp(points[used], axis=0).max()
    if np.abs(points[used, dimension:]).max(initial=0.0) > _FLAT * size:
        raise ShapeError(
            "it has only surface elements, and they do not lie in the plane z = 0. Mesh the volume too; in Gmsh, "
            "also put it in a physical group."
        )
    points = points[:, :dimension]
    cells, volumes = _simplices(solid)
    if len(cells) > MOST_CELLS:
        raise ShapeError(f"it has {len(cells):,} elements, and the limit is {MOST_CELLS:,}. A coarse mesh will do.")
    facets, surfaces = _simplices([block for block in blocks if block.kind.dimension == dimension - 1])
    edges, bulges = _curved_edges(points, solid)
    is_curved = np.linalg.norm(bulges, axis=1) > _FLAT * size
    is_curved &= row_numbers(cells[:, edges_of(dimension)].reshape(-1, 2), edges) >= 0 if is_curved.any() else False
    numbers = np.full(len(points), -1, np.intp)
    numbers[used] = np.arange(len(used))
    names = identifiers([*volumes, *surfaces])
    return Shape(
        points[used],
        numbers[cells],
        numbers[edges[is_curved]],
        bulges[is_curved],
        dict(zip(names, volumes.values())),
        {name: numbers[facets[rows]] for name, rows in zip(names[len(volumes) :], surfaces.values())},
    )


def identifiers(names: Iterable[str]) -> list[str]:
    """Distinct names that can be typed in an equation: 'hot side' becomes hot_side, and 'Surface-1' Surface_1."""
    found: list[str] = []
    for name in names:
        word = re.sub(r"\W+", "_", name).strip("_")
        word = word if word[:1].isalpha() and word not in _RESERVED else f"part_{word}"
        choices = (f"{word}_{count}" if count > 1 else word for count in range(1, len(found) + 2))
        found.append(next(choice for choice in choices if choice not in found))
    return found


def _simplices(blocks: Sequence[ElementBlock]) -> tuple[Indices, dict[str, Indices]]:
    """The distinct simplices of the blocks, and those of each group. Gmsh repeats an element for each of its groups."""
    if not blocks:
        return np.empty((0, 0), np.intp), {}
    parts = []
    groups = dict[str, list[Indices]]()
    count = 0
    for block in blocks:
        simplices, parents = _split(block)
        for name, rows in block.groups.items():
            groups.setdefault(name, []).append(count + np.flatnonzero(np.isin(parents, rows)))
        parts.append(simplices)
        count += len(simplices)
    distinct, numbers = distinct_rows(np.concatenate(parts))
    members = {name: np.unique(numbers[np.concatenate(rows)]) for name, rows in groups.items()}
    return distinct, {name: rows for name, rows in members.items() if len(rows)}


def _split(block: ElementBlock) -> tuple[Indices, Indices]:
    """The simplices of a block, and the element that each comes from."""
    corners = block.corners
    rows = np.arange(len(block.nodes))
    if block.kind.corners == block.kind.dimension + 1:
        return corners, rows
    simplices = []
    parents = []
    for face in block.kind.faces:
        cycle = corners[:, face]
        cycle = np.take_along_axis(cycle, (cycle.argmin(axis=1)[:, None] + np.arange(len(face))) % len(face), axis=1)
        for second in range(1, len(face) - 1):
            triangles = cycle[:, [0, second, second + 1]]
            simplices.append(triangles if block.kind.dimension == 2 else np.c_[corners.min(axis=1), triangles])
            parents.append(rows)
    # A vertex repeats on the faces that hold the least one, and in elements that are collapsed to another kind.
    is_proper = (np.diff(np.sort(np.concatenate(simplices), axis=1), axis=1) != 0).all(axis=1)
    return np.concatenate(simplices)[is_proper], np.concatenate(parents)[is_proper]


def _curved_edges(points: Floats, blocks: Sequence[ElementBlock]) -> tuple[Indices, Floats]:
    """The edges and diagonals of elements of second order, each once, and the bulges that serendipity gives them.

    The edges are (edges, 2) and the bulges (edges, coordinates). A serendipity element displaces a face's centre by
    half the sum of its edges' bulges, and a hexahedron's centre by a quarter.
    """
    edges = [np.empty((0, 2), np.intp)]
    bulges = [np.empty((0, points.shape[1]))]
    for block in blocks:
        kind = block.kind
        middles = block.nodes[:, kind.corners : kind.corners + len(kind.edges)]
        if middles.shape[1] < len(kind.edges):
            continue
        own = points[middles] - points[block.nodes[:, kind.edges]].mean(axis=2)
        found = dict(zip(kind.edges, own.swapaxes(0, 1)))
        for face in (face for face in kind.faces if len(face) == 4):
            centre = own[:, [set(edge) <= set(face) for edge in kind.edges]].sum(axis=1) / 2
            found |= {face[::2]: centre, face[1::2]: centre}
        if kind is KINDS["hexahedron"]:
            found |= dict.fromkeys(_cycles("06 17 24 35"), own.sum(axis=1) / 4)
        edges += [block.nodes[:, pair] for pair in found]
        bulges += found.values()
    distinct, first = np.unique(np.sort(np.concatenate(edges), axis=1), axis=0, return_index=True)
    return distinct, np.concatenate(bulges)[first]
