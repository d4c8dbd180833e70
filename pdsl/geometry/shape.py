"""A shape from a file: triangles or tetrahedra that may be curved, with named volumes and surfaces.

A curved edge is a parabola, and its bulge is the vector from the middle of its chord to its midpoint. A facet is a side
of a cell, and `mesh.opposite` gives the same facet from the other side, or a negative number on the boundary.
"""

import base64
import io
import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from pdsl.geometry.simplices import cell_block, edges_of, facet_vertices, on_facets, row_numbers
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mapping import CellPoints
from pdsl.numerics.mesh.mesh import FACETS_PER_CELL, CurvedMesh
from pdsl.numerics.mesh.reference import Indices
from pdsl.numerics.polynomials import Floats

MOST_BYTES = 200_000_000  # of a file, and of any array in a saved shape
_ROUNDING = 1e-7  # of a cell: a point that is no further outside it is on its boundary
_FIT = 0.1  # of a curved cell's bulge: how far the true surface may lie from a parabola through three of its points
_EXTENT_ORDER = 12  # of the lattice in each curved cell on which the extent is looked for
_PAIRS_AT_ONCE = 2_000_000  # of a box and a facet


class ShapeError(ValueError):
    """A file does not describe a usable shape. The message says why, and leaves the file's name to the caller."""


@dataclass(frozen=True, eq=False)
class Shape:
    """A mesh of simplices, which may be curved to second order.

    `cells` has the numbers of each simplex's `points`. The middle of each of `curved_edges` is moved by its bulge.

    `volumes` has the cells of each named volume, and `surfaces` the vertices of each facet of a named surface. A shape
    from a STEP file keeps that text as `cad`, from which it is meshed afresh, and the `exact_extent` found from it.
    """

    points: Floats
    cells: Indices
    curved_edges: Indices
    bulges: Floats
    volumes: Mapping[str, Indices] = field(default_factory=dict)
    surfaces: Mapping[str, Indices] = field(default_factory=dict)
    cad: bytes | None = None
    exact_extent: Floats | None = None

    @property
    def dimension(self) -> int:
        return int(self.points.shape[1])

    @cached_property
    def extent(self) -> tuple[tuple[float, float], ...]:
        """The least and the greatest value of each coordinate."""
        if self.exact_extent is not None:
            return tuple((lower, upper) for lower, upper in self.exact_extent.tolist())
        (block,) = self.mesh.blocks
        curved = CellPoints(block, np.flatnonzero(self._cell_bulges), block.shape.nodes(_EXTENT_ORDER)[None])
        inner = curved.positions.reshape(-1, self.dimension)
        lower, upper = self.points.min(axis=0), self.points.max(axis=0)
        noise = _ROUNDING * (upper - lower)
        least, most = inner.min(axis=0, initial=np.inf), inner.max(axis=0, initial=-np.inf)
        lower, upper = np.where(least < lower - noise, least, lower), np.where(most > upper + noise, most, upper)
        return tuple(zip(lower.tolist(), upper.tolist()))

    @cached_property
    def mesh(self) -> CurvedMesh:
        """The shape as a `CurvedMesh`, with a subdomain for each set of cells that belong to the same named volumes."""
        points = self.points
        nodes = self.cells
        if len(self.curved_edges):
            edges = self.cells[:, edges_of(self.dimension)].reshape(-1, 2)
            middles = len(points) + np.arange(len(edges)).reshape(len(nodes), -1)
            points = np.vstack([points, points[edges].mean(axis=1) + self.bulge(edges)])
            nodes = np.c_[nodes, middles]
        members = np.zeros((len(self.cells), len(self.volumes) + 1), dtype=bool)
        for column, cells in enumerate(self.volumes.values()):
            members[cells, column] = True
        subdomains = np.unique(np.packbits(members, axis=1), axis=0, return_inverse=True)[1].ravel()
        surfaces: dict[str, Indices] = {}
        mesh = CurvedMesh((cell_block(points, nodes),), subdomains, dict(self.volumes), surfaces)
        surfaces |= {name: mesh.facets_with(vertices) for name, vertices in self.surfaces.items()}
        return mesh

    def bulge(self, edges: Indices) -> Floats:
        """How far the middle of each edge is from the middle of its chord."""
        padded = np.vstack([self.bulges, np.zeros(self.dimension)])
        return padded[row_numbers(self.curved_edges, edges)]

    def contains(self, points: Floats) -> Mask:
        """Which points, given in rows, lie in the shape or on its surface.

        A point's `excess` is how far it lies outside its cell, as a fraction of the cell. A curved cell allows some,
        since it only approximates the true surface.
        """
        found = self.mesh.locate(points)
        slack = _ROUNDING + _FIT * self._cell_bulges / self.mesh.sizes * self.dimension
        return np.asarray(found.excess <= slack[found.cells])

    def in_volume(self, index: int, points: Floats) -> Mask:
        """Which points lie in the named volume of that number. One just outside the shape goes by the nearest cell."""
        return np.isin(self.mesh.locate(points).cells, [*self.volumes.values()][index])

    def crosses_volume(self, index: int, lower: Floats, upper: Floats) -> Mask:
        """Which boxes may meet the border between a named volume and the rest of the shape.

        `index` numbers the volume, and the boxes' corners `lower` and `upper` are (boxes, axes). A box is marked if it
        meets both the bounding box and the plane of a facet of that border, each widened for the facet's curvature.
        """
        facets = self.mesh.interface(np.isin(np.arange(len(self.cells)), [*self.volumes.values()][index]))
        corners = self.points[facet_vertices(self.mesh, facets)]
        margins = self.dimension * self._cell_bulges[facets // FACETS_PER_CELL]
        least, most = corners.min(axis=1) - margins[:, None], corners.max(axis=1) + margins[:, None]
        middles, normals = on_facets(self.mesh, facets)
        crosses = np.zeros(len(lower), dtype=bool)
        step = max(1, _PAIRS_AT_ONCE // max(1, len(facets)))
        for start in range(0, len(lower), step):
            rows = slice(start, start + step)
            box, facet = np.nonzero(((lower[rows, None] <= most) & (least <= upper[rows, None])).all(axis=2))
            halves = (upper[rows] - lower[rows])[box] / 2
            distances = np.abs(np.einsum("pi,pi->p", lower[rows][box] + halves - middles[facet], normals[facet]))
            reaches = np.einsum("pi,pi->p", halves, np.abs(normals[facet])) + margins[facet]
            crosses[start + box[distances <= reaches]] = True
        return crosses

    def facets(self, surface: str | None) -> Indices:
        """The facets of a named surface in `mesh`, each from one side, or with no name those of the whole boundary."""
        if surface is None:
            return self.mesh.boundary
        facets = self.mesh.surfaces[surface]
        return facets[(self.mesh.opposite[facets] < 0) | (facets < self.mesh.opposite[facets])]

    def surface_points(self, surface: str | None = None) -> tuple[Floats, Floats]:
        """A point in each facet of a named surface or of the boundary, and the outward normal there."""
        return on_facets(self.mesh, self.facets(surface))

    def is_inner(self, surface: str) -> bool:
        """Whether some of a named surface has the shape on both its sides."""
        return bool((self.mesh.opposite[self.mesh.surfaces[surface]] >= 0).any())

    @cached_property
    def _cell_bulges(self) -> Floats:
        """The length of the largest bulge in each cell."""
        if not len(self.curved_edges):
            return np.zeros(len(self.cells))
        edges = self.cells[:, edges_of(self.dimension)].reshape(-1, 2)
        return np.asarray(np.linalg.norm(self.bulge(edges), axis=1).reshape(len(self.cells), -1).max(axis=1))

    def saved(self) -> dict[str, Any]:
        """The shape as plain JSON. Each array is in NumPy's format, compressed and in base 64."""
        return {
            **{name: _packed(getattr(self, name)) for name in ("points", "cells", "curved_edges", "bulges")},
            "volumes": [[name, _packed(cells)] for name, cells in self.volumes.items()],
            "surfaces": [[name, _packed(facets)] for name, facets in self.surfaces.items()],
            "cad": None if self.cad is None else _packed(np.frombuffer(self.cad, np.uint8)),
            "extent": None if self.exact_extent is None else self.exact_extent.tolist(),
        }

    @staticmethod
    def restored(saved: Mapping[str, Any]) -> "Shape":
        """The inverse of `saved`. Equal data give the same object, which shares what it has worked out."""
        return _restored(json.dumps(saved, sort_keys=True))


@lru_cache(maxsize=4)
def _restored(text: str) -> Shape:
    """The shape in the JSON text of what `saved` returned, or a ShapeError if that is damaged."""
    saved = json.loads(text)
    try:
        shape = Shape(
            **{name: _unpacked(saved[name]) for name in ("points", "cells", "curved_edges", "bulges")},
            volumes={str(name): _unpacked(cells) for name, cells in saved["volumes"]},
            surfaces={str(name): _unpacked(facets) for name, facets in saved["surfaces"]},
            cad=None if saved["cad"] is None else _unpacked(saved["cad"]).tobytes(),
            exact_extent=None if saved["extent"] is None else np.array(saved["extent"], dtype=float),
        )
        if len(shape.extent) != shape.dimension:  # which builds the mesh, and so tries every index
            raise ValueError
    except (KeyError, IndexError, TypeError, ValueError, EOFError, zlib.error):
        raise ShapeError("it is damaged.") from None
    return shape


def _packed(array: Any) -> str:
    """The array as text: in NumPy's format, compressed, and in base 64."""
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return base64.b64encode(zlib.compress(buffer.getvalue(), 1)).decode()


def _unpacked(text: str) -> Any:
    """The array that `_packed` made this text of. At most `MOST_BYTES` are decompressed."""
    data = zlib.decompressobj().decompress(base64.b64decode(text), MOST_BYTES)
    return np.load(io.BytesIO(data), allow_pickle=False)
