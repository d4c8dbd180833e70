"""The inputs of terms that may peak between nodes, at a grid's Gauss points and at the ends of each of its axes.

A term's inputs are the coordinates, fields and derivatives that it is a function of. Sites are the points at which they
are evaluated, and `lines` maps each array axis to their positions. A run is the solution for one set of parameter
values. A `Point` is not a place: it holds a batch of states and their time derivatives, each as (batch, unknowns), with
their times and parameters.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from sympy import Expr

from pdsl.compiler.grid.blocks import Block
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.symbols import symbol
from pdsl.numerics.arrays import on_host


class GridTermSites:
    """`TermSites` from a block that evaluates the inputs at the sites `WITH_ENDS` along each coordinate of the grid."""

    def __init__(self, block: Block, inputs: Sequence[Expr], mesh: Mesh) -> None:
        """Chooses the sites to keep along each coordinate. Their array axes start at 2, after times and runs."""
        self._block = block
        self._inputs = inputs
        self._kept = {
            name: _kept_sites(mesh, name, mesh.points(name, sites)) for name, sites in block.form.sites.items()
        }
        self.lines: Mapping[int, Floats] = {axis: places for axis, (_, places) in enumerate(self._kept.values(), 2)}

    def values(self, point: Point, times: int) -> list[Floats]:
        """Each input as (times, runs, *sites), for a batch that has every run at each of so many times in turn."""
        found = []
        for item, given in zip(self._inputs, self._block.values(point)):
            part = np.array(on_host(given), float, ndmin=1 + len(self._kept))
            for axis, (name, (kept, places)) in enumerate(self._kept.items(), 1):
                if part.shape[axis] == 1:
                    continue
                if item == symbol(name):  # round a period, the coordinate goes on where the fields start again
                    part = places.reshape([-1 if other == axis else 1 for other in range(part.ndim)])
                else:
                    part = part.take(kept, axis)
            part = np.broadcast_to(part, (len(point.states[0]), *part.shape[1:]))
            found.append(part.reshape(times, -1, *part.shape[1:]))
        return found


def _kept_sites(mesh: Mesh, name: str, places: Floats) -> tuple[np.ndarray, Floats]:
    """Which of the sites along a coordinate to keep, and their places. No equation holds at the joints of cells.

    Each cell has its Gauss points and its two edges, of which only the domain's ends are kept. A periodic axis
    repeats its first site one period on.
    """
    index = np.arange(len(places))
    if name in mesh.equispaced:
        return np.append(index, 0), np.append(places, places[0] + np.ptp(mesh.edges[name]))
    gauss_points = index.reshape(-1, mesh.degree + 2)[:, 1:-1].ravel()
    kept = np.concatenate([index[:1], gauss_points, index[-1:]])
    return kept, places[kept]
