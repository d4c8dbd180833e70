"""A mesh, and the stencils between its nodes and the sites where rows are evaluated."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.compiler.grid.ends import HIGHEST
from pdsl.fields.axes import Axis, CellAxis, Cells, FourierAxis
from pdsl.fields.base import Floats
from pdsl.numerics.polynomials import Nodes, exact_basis, gauss
from pdsl.numerics.stencils import Circulant, Repeated, Stencil


class AxisSites(NamedTuple):
    """Places along one axis: the nodes of a field of order `value`, either side of the joints of cells, or a point."""

    kind: Literal["nodes", "before", "after", "point"]
    value: float = 0


GAUSS = AxisSites("nodes", 0)
WITH_ENDS = AxisSites("nodes", 2)
Item = TypeVar("Item")


@cache
def cell_nodes(degree: int, order: int) -> Nodes:
    """The Gauss points, and one more node for each order of the equation, at or near the cell's ends."""
    points = gauss(degree)[0]
    gap, steps = 1 + points[0], (order + 1) // 2
    extra = [(-1) ** (j + 1) * (1 - gap * (j // 2) / steps) for j in range(order)]
    return tuple(sorted(map(float, [*points, *extra])))


@dataclass(frozen=True, eq=False)
class Mesh:
    """A tensor-product grid, with `degree` Gauss points in each cell between the `edges` of each axis.

    A periodic axis may instead have a number of `equispaced` nodes. Its stencils are then spectral, or central
    differences of order `central` if that is given.
    """

    edges: Mapping[str, Floats]
    degree: int
    periodic: tuple[str, ...] = ()
    equispaced: Mapping[str, int] = field(default_factory=dict)
    central: int | None = None
    _made: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    def saved(self) -> dict[str, Any]:
        return {
            "edges": self.edges,
            "degree": self.degree,
            "periodic": self.periodic,
            "even": self.equispaced,
            "central": self.central,
        }

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> "Mesh":
        return cls(saved["edges"], saved["degree"], tuple(saved["periodic"]), saved["even"], saved["central"])

    def remember(self, key: Hashable, make: Callable[[], Item]) -> Item:
        """Keeps something derived from the mesh for as long as the mesh lives."""
        if key not in self._made:
            self._made[key] = make()
        return self._made[key]

    def axis(self, name: str, order: int) -> Axis:
        """The nodes of a field that has this order along the coordinate."""
        if name in self.equispaced:
            return self.remember(name, lambda: FourierAxis(self.edges[name], self.equispaced[name]))
        return self.remember((name, order), lambda: CellAxis(self.edges[name], cell_nodes(self.degree, order)))

    def points(self, name: str, sites: AxisSites) -> Floats:
        """Sites on the edge of a cell are moved a hair into it, so that they see that side of a jump."""
        if sites.kind == "point":
            return np.array([float(sites.value)])
        if name in self.equispaced:
            return self.axis(name, 0).points
        edges = self.edges[name]
        cells, within = self._layout(name, sites)
        lower, upper, inset = edges[cells, None], edges[cells + 1, None], nudge(edges[0], edges[-1])
        return np.clip(lower + (upper - lower) * (np.array(within) + 1) / 2, lower + inset, upper - inset).ravel()

    def count(self, name: str, sites: AxisSites) -> int:
        if sites.kind == "point" or name in self.equispaced:
            return 1 if sites.kind == "point" else self.equispaced[name]
        cells = len(self.edges[name]) - 1
        return (
            cells * (self.degree + int(sites.value)) if sites.kind == "nodes" else cells - (name not in self.periodic)
        )

    def _layout(self, name: str, sites: AxisSites) -> tuple[Cells, Nodes]:
        cells = np.arange(len(self.edges[name]) - 1)
        if sites.kind == "nodes":
            return cells, cell_nodes(self.degree, int(sites.value))
        joints = len(cells) - (name not in self.periodic)
        return (cells[:joints], (1.0,)) if sites.kind == "before" else ((cells[:joints] + 1) % len(cells), (-1.0,))

    def stencil(self, name: str, order: int, sites: AxisSites, derivative: int) -> Stencil:
        """Takes the nodes of a field of that order to a derivative at the sites."""
        key = (name, order, sites, derivative)
        return self.remember(key, lambda: self._stencil(name, self.axis(name, order), sites, derivative))

    def projection(self, name: str, sites: AxisSites, finer: "Mesh") -> Stencil:
        """Takes values at a finer mesh's Gauss points to those, at the sites, of each cell's nearest polynomial."""
        axis, fine = self.axis(name, 0), finer.axis(name, 0)
        moments = axis.stencil(fine.points).dense.T * fine.quadrature / axis.quadrature[:, None]
        return Stencil.of(self.stencil(name, 0, sites, 0).apply(moments, 0))

    def roles(self, name: str, order: int, ends: Sequence[float | None]) -> list[Cells]:
        """Shares out a field's nodes: to its equation, to each quantity that is matched, and to each of its ends."""
        index: Cells = np.arange(self.axis(name, order).size)
        if name in self.equispaced:
            return [index]
        index, left = index.reshape(-1, self.degree + order), (order + 1) // 2
        before, after = (self._layout(name, AxisSites(side))[0] for side in ("before", "after"))
        joints = [index[before, -1 - j // 2] if j % 2 else index[after, j // 2] for j in range(order)]
        outer = np.concatenate([index[0, :left], index[-1, left + self.degree :]])
        ranks = np.argsort(np.argsort([np.inf if place is None else place for place in ends]))
        return [index[:, left : left + self.degree].ravel(), *joints, *outer[ranks, None]]

    def interpolation(self, name: str, order: int, source: "Mesh") -> Stencil:
        """Takes the nodes of a field on another mesh to its nodes on this one."""
        return source.axis(name, order).stencil(self.points(name, AxisSites("nodes", order)))

    def _stencil(self, name: str, axis: Axis, sites: AxisSites, derivative: int) -> Stencil:
        if isinstance(axis, FourierAxis):
            at_point = sites.kind == "point"
            return axis.stencil(self.points(name, sites), derivative) if at_point else self._circulant(axis, derivative)
        if derivative > HIGHEST // 2:
            derivative += len(axis.nodes) - 1 - HIGHEST
        if sites.kind != "point":
            cells, within = self._layout(name, sites)
        elif sites.value in (axis.edges[0], axis.edges[-1]):
            cells, within = (
                (np.array([0]), (-1.0,)) if sites.value == axis.edges[0] else (np.array([axis.cells - 1]), (1.0,))
            )
        else:
            return axis.stencil(self.points(name, sites), derivative)
        factors = (2 / axis.widths[cells]) ** derivative if derivative else None
        return Repeated(exact_basis(axis.nodes, within, derivative), cells, axis.cells, factors)

    def _circulant(self, axis: FourierAxis, derivative: int) -> Circulant:
        if derivative == 0:
            return Circulant(np.ones(len(axis.wavenumbers), complex), axis.size, [(0, 1.0)])
        if self.central is None:
            multipliers = (1j * axis.wavenumbers) ** derivative
            if axis.size % 2 == 0:
                multipliers[-1] = multipliers[-1].real
            return Circulant(multipliers, axis.size)
        reach, spacing = (derivative + 1) // 2 - 1 + self.central // 2, (axis.edges[1] - axis.edges[0]) / axis.size
        offsets = np.arange(-reach, reach + 1)
        weights = exact_basis(tuple(offsets / reach), (0.0,), derivative)[0] / (reach * spacing) ** derivative
        multipliers = np.exp(1j * spacing * np.outer(axis.wavenumbers, offsets)) @ weights
        return Circulant(multipliers, axis.size, [(int(o), float(w)) for o, w in zip(offsets, weights) if w])
