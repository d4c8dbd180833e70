"""A mesh, and the stencils between its nodes and the sites where rows are evaluated.

A node is a place where a field's value is an unknown, and a site one where an expression is evaluated. A row is one
discrete equation. A stencil is the linear map, along one axis, from values at nodes to a derivative at sites. A joint
is the edge between two cells. A field's order is that of its equation along the axis.
"""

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
    """Places along one axis.

    "nodes" are those of a field of order `value`, "before" and "after" are the two sides of each joint between cells,
    and "point" is the one place `value`.
    """

    kind: Literal["nodes", "before", "after", "point"]
    value: float = 0


GAUSS = AxisSites("nodes", 0)  # the Gauss points of each cell
WITH_ENDS = AxisSites("nodes", 2)  # those, and both ends of each cell
Item = TypeVar("Item")


@cache
def cell_nodes(degree: int, order: int) -> Nodes:
    """A cell's nodes on [-1, 1]: `degree` Gauss points, and one more for each order of the equation.

    The further nodes go to the two ends in turn, and then evenly into the gaps between the ends and the Gauss points.
    """
    points = gauss(degree)[0]
    gap = 1 + points[0]
    steps = (order + 1) // 2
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
        """The mesh as plain data, from which `restored` makes it again.

        Each key is the attribute of that name, but "even" holds `equispaced`.
        """
        return {
            "edges": self.edges,
            "degree": self.degree,
            "periodic": self.periodic,
            "even": self.equispaced,
            "central": self.central,
        }

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> "Mesh":
        """The mesh that `saved` wrote down."""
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
        """The sites' coordinates. One on the edge of a cell is moved just inside, to see that side of a jump."""
        if sites.kind == "point":
            return np.array([float(sites.value)])
        if name in self.equispaced:
            return self.axis(name, 0).points
        edges = self.edges[name]
        cells, within = self._layout(name, sites)
        lower = edges[cells, None]
        upper = edges[cells + 1, None]
        inset = nudge(edges[0], edges[-1])
        return np.clip(lower + (upper - lower) * (np.array(within) + 1) / 2, lower + inset, upper - inset).ravel()

    def count(self, name: str, sites: AxisSites) -> int:
        """How many such sites the coordinate has."""
        if sites.kind == "point":
            return 1
        if name in self.equispaced:
            return self.equispaced[name]
        cells = len(self.edges[name]) - 1
        if sites.kind == "nodes":
            return cells * (self.degree + int(sites.value))
        return cells if name in self.periodic else cells - 1

    def _layout(self, name: str, sites: AxisSites) -> tuple[Cells, Nodes]:
        """The cells that hold these sites, and the sites' places within each of them, on [-1, 1]."""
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
        """The stencil from values at a finer mesh's Gauss points to their L2 projection on this mesh, at the sites."""
        axis = self.axis(name, 0)
        fine = finer.axis(name, 0)
        moments = axis.stencil(fine.points).dense.T * fine.quadrature / axis.quadrature[:, None]
        return Stencil.of(self.stencil(name, 0, sites, 0).apply(moments, 0))

    def roles(self, name: str, order: int, ends: Sequence[float | None]) -> list[Cells]:
        """Pairs a field's nodes along one axis with the rows at their places, as an array of nodes for each group.

        The Gauss points go to the equation, the nodes beside the joints to each quantity that is matched there, and the
        outermost nodes to the `ends`, which are given by their places.
        """
        index: Cells = np.arange(self.axis(name, order).size)
        if name in self.equispaced:
            return [index]
        index = index.reshape(-1, self.degree + order)
        left = (order + 1) // 2
        before, after = (self._layout(name, AxisSites(side))[0] for side in ("before", "after"))
        joints = [index[before, -1 - j // 2] if j % 2 else index[after, j // 2] for j in range(order)]
        outer = np.concatenate([index[0, :left], index[-1, left + self.degree :]])
        ranks = np.argsort(np.argsort([np.inf if place is None else place for place in ends]))  # from left to right
        return [index[:, left : left + self.degree].ravel(), *joints, *outer[ranks, None]]

    def interpolation(self, name: str, order: int, source: "Mesh") -> Stencil:
        """Takes the nodes of a field on another mesh to its nodes on this one."""
        return source.axis(name, order).stencil(self.points(name, AxisSites("nodes", order)))

    def _stencil(self, name: str, axis: Axis, sites: AxisSites, derivative: int) -> Stencil:
        """Makes what `stencil` returns. Where all cells have the same sites, they share one small matrix.

        `HIGHEST` less j stands for the j-th highest derivative that a cell can represent, which regularity conditions
        set to zero.
        """
        if isinstance(axis, FourierAxis):
            at_point = sites.kind == "point"
            return axis.stencil(self.points(name, sites), derivative) if at_point else self._circulant(axis, derivative)
        if derivative > HIGHEST // 2:  # such an order counts down from the highest that a cell can represent
            derivative += len(axis.nodes) - 1 - HIGHEST
        if sites.kind != "point":
            cells, within = self._layout(name, sites)
        elif sites.value == axis.edges[0]:
            cells = np.array([0])
            within = (-1.0,)
        elif sites.value == axis.edges[-1]:
            cells = np.array([axis.cells - 1])
            within = (1.0,)
        else:
            return axis.stencil(self.points(name, sites), derivative)
        factors = (2 / axis.widths[cells]) ** derivative if derivative else None
        return Repeated(exact_basis(axis.nodes, within, derivative), cells, axis.cells, factors)

    def _circulant(self, axis: FourierAxis, derivative: int) -> Circulant:
        """A derivative on equispaced nodes: spectral, or by central differences of order `central`."""
        if derivative == 0:
            return Circulant(np.ones(len(axis.wavenumbers), complex), axis.size, [(0, 1.0)])
        if self.central is None:
            multipliers = (1j * axis.wavenumbers) ** derivative
            if axis.size % 2 == 0:  # the nodes show only the cosine of the Nyquist mode, so its odd derivatives vanish
                multipliers[-1] = multipliers[-1].real
            return Circulant(multipliers, axis.size)
        reach = (derivative + 1) // 2 - 1 + self.central // 2
        spacing = (axis.edges[1] - axis.edges[0]) / axis.size
        offsets = np.arange(-reach, reach + 1)
        weights = exact_basis(tuple(offsets / reach), (0.0,), derivative)[0] / (reach * spacing) ** derivative
        multipliers = np.exp(1j * spacing * np.outer(axis.wavenumbers, offsets)) @ weights
        return Circulant(multipliers, axis.size, [(int(o), float(w)) for o, w in zip(offsets, weights) if w])
