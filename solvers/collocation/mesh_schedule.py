"""The meshes of a later pass, which are fine only from the time at which the pass before needed them so.

A pattern that forms needs its last mesh only late. Two passes check each other as long as the second is finer than the
first at every time, so it may follow the first one's refinements and need not start from their end.

A pass is one solve of the whole problem at one accuracy. `system` is the discrete equations on one mesh.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from pdsl.compiler.grid.mesh import Mesh
from pdsl.solvers.collocation.meshing import fast_length

if TYPE_CHECKING:
    from pdsl.solvers.collocation.discretisation import SplineCollocation


class GridSchedule:
    """For each time, a mesh that is finer than the pass before had then, by as much as `system` is at the end."""

    def __init__(self, system: SplineCollocation, earlier: Sequence[tuple[float, SplineCollocation]]) -> None:
        """`earlier` has the equations on each mesh of the pass before, after the time from which it was used."""
        last = earlier[-1][1].mesh
        self._due = [(time, _without_refinement(system.mesh, then.mesh, last)) for time, then in earlier]
        self.first = system.on(self._due.pop(0)[1])

    def for_step(self, system: SplineCollocation, time: float, step: float) -> SplineCollocation:
        """The equations on a mesh that holds that of `system`, and all that are due before the end of this step."""
        mesh = system.mesh
        while self._due and (time + step - self._due[0][0]) * step > 0:
            mesh = _joined(mesh, self._due.pop(0)[1])
        return system.on(mesh)


def _without_refinement(mesh: Mesh, before: Mesh, after: Mesh) -> Mesh:
    """A mesh that is finer than `after`, less the edges and the share of nodes that `before` did not yet have."""
    added = {name: np.setdiff1d(edges, before.edges[name]) for name, edges in after.edges.items()}
    edges = {name: np.setdiff1d(edges, added[name]) for name, edges in mesh.edges.items()}
    counts = {name: count * before.equispaced[name] / after.equispaced[name] for name, count in mesh.equispaced.items()}
    return replace(mesh, edges=edges, equispaced={name: fast_length(count) for name, count in counts.items()})


def _joined(mesh: Mesh, other: Mesh) -> Mesh:
    """The coarsest mesh that holds both, which have one degree and the same kinds of axes. It may be `mesh` itself."""
    edges = {name: np.union1d(own, other.edges[name]) for name, own in mesh.edges.items()}
    equispaced = {name: max(count, other.equispaced[name]) for name, count in mesh.equispaced.items()}
    unchanged = equispaced == mesh.equispaced and all(len(edges[name]) == len(mesh.edges[name]) for name in edges)
    return mesh if unchanged else replace(mesh, edges=edges, equispaced=equispaced)
