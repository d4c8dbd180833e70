"""The cells and steps whose nodes miss a narrow peak in a term that depends on the solution."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pdsl.compiler.grid.blocks import EXTRA_POINTS, Block, Point
from pdsl.compiler.grid.mesh import GAUSS, Sites, cell_nodes
from pdsl.compiler.grid.orders import Unsupported
from pdsl.numerics.cells import Cells
from pdsl.numerics.polynomials import Nodes

_ALONE = (0.0,)

Missed = dict[str, NDArray[np.bool_]]


def missed_peaks(blocks: Iterable[Block], point: Point, stages: Nodes = _ALONE) -> Missed:
    """The cells to cut, by coordinate. A step counts as one cell of the march, whose `stages` are the point's batch."""
    missed: Missed = {}
    for outer in blocks:
        for block, inputs in outer.suspects(point):
            form, mesh = block.form, block.mesh
            names = [*form.plan.grid, *(along for _, along in form.bound)]
            sites = [*map(form.sites.get, form.plan.grid), *[GAUSS] * len(form.bound)]
            shape = np.broadcast_shapes((1,) * (1 + len(sites)), *map(np.shape, inputs))
            nodes = [stages if shape[0] > 1 else _ALONE]
            nodes += [_nodes(block, name, where, size) for name, where, size in zip(names, sites, shape[1:])]
            if all(own == _ALONE for own in nodes):
                continue
            axes = form.peaks.missed(Cells([size // len(own) for size, own in zip(shape, nodes)], nodes), inputs)
            for axis in np.unique(axes[axes >= 0 if mesh is outer.mesh else axes == 0]):
                name = names[axis - 1] if axis else form.plan.march and form.plan.march.coordinate
                if not name:
                    raise Unsupported("an integral has a peak that moves with the solution and is too narrow to follow")
                cut = np.moveaxis(axes == axis, axis, 0).reshape(axes.shape[axis], -1).any(1)
                missed[name] = missed.get(name, False) | (cut.any(keepdims=True) if name in mesh.even else cut)
    return missed


def _nodes(block: Block, name: str | None, sites: Sites | None, size: int) -> Nodes:
    if sites is None or sites.kind != "nodes" or size == 1:
        return _ALONE
    if name is None:
        return cell_nodes(block.mesh.degree + EXTRA_POINTS, 0)
    if name not in block.mesh.even:
        return cell_nodes(block.mesh.degree, int(sites.value))
    count = next(count for count in (4, 3, 5, 2, 1) if size % count == 0)  # a few even nodes stand in for a cell
    return tuple((2 * node + 1) / count - 1 for node in range(count))
