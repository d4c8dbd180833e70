"""A field given by nodal values in each cell of a curved mesh, and by piecewise polynomials in time.

A block holds the mesh's cells of one shape. `MeshPoints` are points whose cells have been found. They come in groups,
each within one block, and a group's slots are its points' indices in the whole list. A derivative is named by one
coordinate for each differentiation.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
from scipy import sparse

from pdsl.fields.axes import CellAxis
from pdsl.fields.base import Field, Floats, Record
from pdsl.numerics.mesh.location import Mask
from pdsl.numerics.mesh.mapping import CellBlock, CellPoints
from pdsl.numerics.mesh.mesh import CurvedMesh, MeshPoints
from pdsl.numerics.mesh.reference import SHAPES, Indices

_TIMES_AT_ONCE = 16  # each needs a copy of every point's cell
_MOST_BREAKS = 64  # along a coordinate of space: enough to show where the cells crowd

# The fields of one file each bring their mesh. Sharing it again lets them share the search for points.
_RESTORED_MESHES: WeakValueDictionary[str, CurvedMesh] = WeakValueDictionary()


class MeshField(Field):
    """A polynomial of one `order` in each cell. It may jump between cells, and outside the mesh it is NaN.

    `values` has an entry for each point of `mesh.nodes(order)`. With `time`, which is that coordinate's name and axis,
    it has such a row for each node of the axis. The other coordinates are the mesh's, in the same sequence.

    The axis of time is a `CellAxis`, with a polynomial in each step between its `edges`. Its `weights` give each time's
    step and that step's interpolation weights, and its `stencil` is the same as a linear map.
    """

    kind = "mesh"

    def __init__(
        self,
        coordinates: Sequence[str],
        mesh: CurvedMesh,
        order: int,
        values: Floats,
        time: tuple[str, CellAxis] | None = None,
    ) -> None:
        """Keeps the values as (nodes in time, nodes in space). A steady field has one row."""
        self.coordinates = tuple(coordinates)
        self.mesh = mesh
        self.order = order
        self.time = time
        self.space = tuple(name for name in coordinates if not time or name != time[0])
        self.values = values.reshape(time[1].size if time else 1, -1)
        self._by_block = self._split(self.values)

    def _split(self, rows: Floats) -> dict[CellBlock, Floats]:
        """Rows of nodal values as an array for each block, indexed by row, cell and node."""
        shapes = {block: (len(rows), len(block), len(block.shape.nodes(self.order))) for block in self.mesh.blocks}
        ends = np.cumsum([cells * nodes for _, cells, nodes in shapes.values()])
        return {block: part.reshape(shapes[block]) for block, part in zip(shapes, np.split(rows, ends[:-1], axis=1))}

    def at(self, points: Sequence[Floats], derivative: tuple[str, ...] = (), side: Mask | None = None) -> Floats:
        """A derivative at scattered points, given as one flat array for each coordinate.

        `side` marks the cells to read from, which decides the side of an interface.
        """
        given = dict(zip(self.coordinates, points))
        located = self.mesh.locate(np.column_stack([given[name] for name in self.space]), side)
        return self.on(located, derivative, given[self.time[0]] if self.time else None)

    def on(self, points: MeshPoints, derivative: tuple[str, ...] = (), times: Floats | float | None = None) -> Floats:
        """Values at points of this field's mesh, at one time for all or at one for each."""
        if not self.time:
            return self._in_space(points, derivative)
        name, axis = self.time
        instants = np.asarray(times, float).ravel()
        if instants.size and (instants == instants[0]).all():
            return self.snapshot(instants[0], derivative.count(name))._in_space(points, derivative)
        stencil = axis.weights(instants, derivative.count(name))
        return self._in_space(points, derivative, stencil)

    def on_grid(self, axes: Sequence[Floats], derivative: tuple[str, ...] = ()) -> Floats:
        """A derivative on the product of one flat array for each coordinate. Points are located once for all times."""
        if not self.time:
            return super().on_grid(axes, derivative)
        position = self.coordinates.index(self.time[0])
        space = [axis for k, axis in enumerate(axes) if k != position]
        located = self.mesh.locate(np.column_stack([part.ravel() for part in np.meshgrid(*space, indexing="ij")]))
        values = self.history(located, derivative, axes[position])
        return np.moveaxis(values.reshape(len(values), *map(len, space)), 0, position)

    def history(self, points: MeshPoints, derivative: tuple[str, ...], times: Floats) -> Floats:
        """Values at all the points at each of the times, with a row for each time."""
        if not self.time:
            return np.broadcast_to(self.on(points, derivative), (len(times), len(points)))
        name = self.time[0]
        field, axes = self._reduced(derivative)

        def in_space(rows: Floats) -> Floats:
            """The derivative in space at the points, as (rows, points), for each row of nodal values."""
            blocks = self._split(rows)

            def in_group(group: CellPoints, _: Indices) -> Floats:
                return group.derivative(np.moveaxis(blocks[group.block][:, group.cells], 0, 2), self.order, axes)

            return points.collect(in_group, len(rows)).T

        result = np.empty((len(times), len(points)))
        if not len(times):
            return result
        rows, matrix = self._rows_for(times, derivative.count(name))
        # With few points, or with about as many times as rows, it is not worth interpolating all cells in time.
        if len(points) < len(self.mesh) or matrix.shape[1] <= 2 * len(times):
            return np.asarray(matrix @ in_space(field.values[rows]))
        for start in range(0, len(times), _TIMES_AT_ONCE):
            chunk = slice(start, start + _TIMES_AT_ONCE)
            result[chunk] = in_space(matrix[chunk] @ field.values[rows])
        return result

    def snapshot(self, time: float, order_in_time: int = 0) -> "MeshField":
        """The field of space alone that this one, or one of its derivatives in time, is at an instant."""
        return self.mean(np.array([time], float), np.ones(1), order_in_time)

    def mean(self, times: Floats, weights: Floats, order_in_time: int = 0) -> "MeshField":
        """The field of space alone that is a weighted sum of this one, or of a derivative in time, at these times."""
        if not self.time:
            return self
        rows, matrix = self._rows_for(times, order_in_time)
        return MeshField(self.space, self.mesh, self.order, weights @ matrix @ self.values[rows])

    def _rows_for(self, times: Floats, order_in_time: int) -> tuple[slice, sparse.csr_array]:
        """The rows of `values` that these times lie among, and the matrix from those to a derivative at each time."""
        assert self.time
        steps, weights = self.time[1].weights(times, order_in_time)
        count = weights.shape[1]
        rows = slice(steps.min() * count, (steps.max() + 1) * count)
        columns = ((steps - steps.min())[:, None] * count + np.arange(count)).ravel()
        starts = np.arange(len(times) + 1) * count
        return rows, sparse.csr_array((weights.ravel(), columns, starts), (len(times), rows.stop - rows.start))

    def _in_space(
        self, points: MeshPoints, derivative: tuple[str, ...], stencil: tuple[Indices, Floats] | None = None
    ) -> Floats:
        """The derivative in space at the points, of a steady field, or with `stencil` at a time for each point.

        `stencil` has each point's time step, and the weights of that step's nodes as (points, nodes).
        """
        field, axes = self._reduced(derivative)

        def in_group(group: CellPoints, slots: Indices) -> Floats:
            """The values at one group's points, after interpolating their cells' nodal values in time if need be."""
            values = field._by_block[group.block]
            if stencil is None:
                return group.derivative(values[0, group.cells, :, None], self.order, axes)
            steps, weights = (part[slots] for part in stencil)
            cells = np.repeat(group.cells, group.reference.shape[1])
            count = weights.shape[1]
            nodal = sum(weights[:, k, None] * values[steps * count + k, cells] for k in range(count))
            one_by_one = CellPoints(group.block, cells, points.reference[slots, None], has_own_values=True)
            return one_by_one.derivative(np.asarray(nodal)[..., None], self.order, axes)

        return points.collect(in_group)

    def _reduced(self, derivative: tuple[str, ...]) -> tuple["MeshField", tuple[int, ...]]:
        """A field, and at most two axes of space along which its derivative is the one asked for.

        Earlier derivatives are interpolated at the nodes, which is exact in straight cells.
        """
        along = [name for name in derivative if name in self.space]
        field = self
        for name in along[:-2]:
            nodes = self.mesh.nodes(self.order)
            rows = [MeshField(self.space, self.mesh, self.order, row).on(nodes, (name,)) for row in field.values]
            field = MeshField(self.coordinates, self.mesh, self.order, np.array(rows), self.time)
        return field, tuple(self.space.index(name) for name in along[-2:])

    def breaks(self, coordinate: str) -> Floats:
        """Places along a coordinate at which to cut quadrature: the time steps, or a selection of the cells' ends."""
        if self.time and coordinate == self.time[0]:
            return self.time[1].edges
        return self._breaks[self.space.index(coordinate)] if coordinate in self.space else np.empty(0)

    @cached_property
    def _breaks(self) -> list[Floats]:
        """Along each coordinate, quantiles of the places where cells begin and end."""
        ends = np.concatenate(self.mesh.cell_bounds)
        count = min(_MOST_BREAKS, int(len(ends) ** (1 / self.mesh.dimension)) + 1)
        return [np.unique(np.quantile(column, np.linspace(0, 1, count), method="nearest")) for column in ends.T]

    def saved(self) -> Record:
        """The field as plain data, with its whole mesh.

        The setting `time` has that coordinate's name and a step's nodes on [-1, 1]. The array `steps` has the steps'
        ends.
        """
        mesh_settings, arrays = _saved_mesh(self.mesh)
        settings: dict[str, Any] = {"coordinates": list(self.coordinates), "order": self.order, "mesh": mesh_settings}
        arrays["values"] = self.values
        if self.time:
            name, axis = self.time
            settings["time"] = {"name": name, "nodes": list(axis.nodes)}
            arrays["steps"] = axis.edges
        return Record(self.kind, settings, arrays)

    @classmethod
    def restored(cls, record: Record) -> Self:
        """The field that `saved` gave this record of."""
        settings = record.settings
        time = None
        if "time" in settings:
            time = (settings["time"]["name"], CellAxis(record.arrays["steps"], tuple(settings["time"]["nodes"])))
        mesh = _restored_mesh(settings["mesh"], record.arrays)
        return cls(settings["coordinates"], mesh, settings["order"], record.arrays["values"], time)


def _saved_mesh(mesh: CurvedMesh) -> tuple[dict[str, Any], dict[str, Floats]]:
    """The mesh as JSON and arrays of floats, whose keys all begin with `mesh/`.

    For each block, `nodes` are the positions of the cells' nodes and `vertices` the numbers of their corners.
    `subdomains` labels each cell's material. `parts` and `surfaces` list the cells and the facets that have each name.
    """
    settings = {
        "blocks": [{"shape": block.shape.name, "order": block.order} for block in mesh.blocks],
        "parts": list(mesh.parts),
        "surfaces": list(mesh.surfaces),
    }
    arrays: dict[str, Any] = {"subdomains": mesh.subdomains}
    arrays |= {f"nodes/{k}": block.nodes for k, block in enumerate(mesh.blocks)}
    arrays |= {f"vertices/{k}": block.vertices for k, block in enumerate(mesh.blocks)}
    arrays |= {f"parts/{name}": cells for name, cells in mesh.parts.items()}
    arrays |= {f"surfaces/{name}": facets for name, facets in mesh.surfaces.items()}
    return settings, {f"mesh/{key}": np.asarray(array, float) for key, array in arrays.items()}


def _restored_mesh(settings: Mapping[str, Any], arrays: Mapping[str, Floats]) -> CurvedMesh:
    """The mesh that `_saved_mesh` took apart. If an equal one has been restored and is still in use, it is that one."""
    digest = hashlib.sha256(json.dumps(settings).encode())
    for key in sorted(key for key in arrays if key.startswith("mesh/")):
        digest.update(arrays[key].tobytes())

    def integers(key: str) -> Indices:
        return arrays[f"mesh/{key}"].astype(np.intp)

    blocks = tuple(
        CellBlock(SHAPES[block["shape"]], block["order"], arrays[f"mesh/nodes/{k}"], integers(f"vertices/{k}"))
        for k, block in enumerate(settings["blocks"])
    )
    parts = {name: integers(f"parts/{name}") for name in settings["parts"]}
    surfaces = {name: integers(f"surfaces/{name}") for name in settings["surfaces"]}
    return _RESTORED_MESHES.setdefault(digest.hexdigest(), CurvedMesh(blocks, integers("subdomains"), parts, surfaces))
