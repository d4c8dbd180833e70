"""The cells along one coordinate, and the stencils between their nodes and the sites where rows are evaluated.

A node is a place where a field's value is an unknown, and a site one where an expression is evaluated. A row is one
discrete equation. A stencil is the linear map from values at nodes to a derivative at sites. A joint is the edge
between two cells. A field's order is that of its equation along the axis.

Nothing here depends on a problem. So equal axes share their stencils: within a mesh, between meshes and between solves.
"""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Literal, NamedTuple

import numpy as np

from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.compiler.grid.ends import HIGHEST
from pdsl.fields.axes import Axis, CellAxis, Cells, FourierAxis
from pdsl.fields.base import Floats
from pdsl.numerics.polynomials import Nodes, exact_basis, gauss
from pdsl.numerics.stencils import Circulant, Repeated, Stencil

_SHARED_SITES = 256  # Gauss points. The stencils of a longer axis would hold memory, and cost little beside its solve.


class AxisSites(NamedTuple):
    """Places along one axis.

    "nodes" are those of a field of order `value`, "before" and "after" are the two sides of each joint between cells,
    and "point" is the one place `value`.
    """

    kind: Literal["nodes", "before", "after", "point"]
    value: float = 0


GAUSS = AxisSites("nodes", 0)  # the Gauss points of each cell
WITH_ENDS = AxisSites("nodes", 2)  # those, and both ends of each cell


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


class AxisMesh:
    """Cells between `edges` with `degree` Gauss points in each, or else a number of `equispaced` nodes on one period.

    The stencils of the latter are spectral, or central differences of order `central` if that is given.
    """

    def __init__(
        self, edges: Floats, degree: int, is_periodic: bool, equispaced: int | None, central: int | None
    ) -> None:
        self._edges = edges
        self._degree = degree
        self._is_periodic = is_periodic
        self._equispaced = equispaced
        self._central = central
        self._axes: dict[int, Axis] = {}
        self._points: dict[AxisSites, Floats] = {}
        self._stencils: dict[tuple[int, AxisSites, int], Stencil] = {}
        self._roles: dict[tuple[int, tuple[float | None, ...]], list[Cells]] = {}

    def axis(self, order: int) -> Axis:
        """The nodes of a field of this order."""
        order = 0 if self._equispaced else order
        if order not in self._axes:
            if self._equispaced:
                self._axes[order] = FourierAxis(self._edges, self._equispaced)
            else:
                self._axes[order] = CellAxis(self._edges, cell_nodes(self._degree, order))
        return self._axes[order]

    def points(self, sites: AxisSites) -> Floats:
        """The sites' coordinates. One on the edge of a cell is moved just inside, to see that side of a jump."""
        if sites.kind == "point":
            return np.array([float(sites.value)])
        if self._equispaced:
            return self.axis(0).points
        if sites not in self._points:
            cells, within = self._layout(sites)
            lower = self._edges[cells, None]
            upper = self._edges[cells + 1, None]
            inset = nudge(self._edges[0], self._edges[-1])
            points = lower + (upper - lower) * (np.array(within) + 1) / 2
            self._points[sites] = np.clip(points, lower + inset, upper - inset).ravel()
        return self._points[sites]

    def count(self, sites: AxisSites) -> int:
        """How many such sites there are."""
        if sites.kind == "point":
            return 1
        if self._equispaced:
            return self._equispaced
        cells = len(self._edges) - 1
        if sites.kind == "nodes":
            return cells * (self._degree + int(sites.value))
        return cells if self._is_periodic else cells - 1

    def _layout(self, sites: AxisSites) -> tuple[Cells, Nodes]:
        """The cells that hold these sites, and the sites' places within each of them, on [-1, 1]."""
        cells = np.arange(len(self._edges) - 1)
        if sites.kind == "nodes":
            return cells, cell_nodes(self._degree, int(sites.value))
        joints = len(cells) - (not self._is_periodic)
        return (cells[:joints], (1.0,)) if sites.kind == "before" else ((cells[:joints] + 1) % len(cells), (-1.0,))

    def roles(self, order: int, ends: Sequence[float | None]) -> list[Cells]:
        """Pairs a field's nodes with the rows at their places, as an array of nodes for each group.

        The Gauss points go to the equation, the nodes beside the joints to each quantity that is matched there, and the
        outermost nodes to the `ends`, which are given by their places.
        """
        if (key := (order, tuple(ends))) not in self._roles:
            self._roles[key] = self._new_roles(order, ends)
        return self._roles[key]

    def _new_roles(self, order: int, ends: Sequence[float | None]) -> list[Cells]:
        index: Cells = np.arange(self.axis(order).size)
        if self._equispaced:
            return [index]
        index = index.reshape(-1, self._degree + order)
        left = (order + 1) // 2
        before, after = (self._layout(AxisSites(side))[0] for side in ("before", "after"))
        joints = [index[before, -1 - j // 2] if j % 2 else index[after, j // 2] for j in range(order)]
        outer = np.concatenate([index[0, :left], index[-1, left + self._degree :]])
        ranks = np.argsort(np.argsort([np.inf if place is None else place for place in ends]))  # from left to right
        return [index[:, left : left + self._degree].ravel(), *joints, *outer[ranks, None]]

    def stencil(self, order: int, sites: AxisSites, derivative: int) -> Stencil:
        """Takes the nodes of a field of that order to a derivative at the sites."""
        if (key := (order, sites, derivative)) not in self._stencils:
            self._stencils[key] = self._new_stencil(self.axis(order), sites, derivative)
        return self._stencils[key]

    def _new_stencil(self, axis: Axis, sites: AxisSites, derivative: int) -> Stencil:
        """Where all cells have the same sites, they share one small matrix.

        `HIGHEST` less j stands for the j-th highest derivative that a cell can represent, which regularity conditions
        set to zero.
        """
        if isinstance(axis, FourierAxis):
            at_point = sites.kind == "point"
            return axis.stencil(self.points(sites), derivative) if at_point else self._circulant(axis, derivative)
        if derivative > HIGHEST // 2:  # such an order counts down from the highest that a cell can represent
            derivative += len(axis.nodes) - 1 - HIGHEST
        if sites.kind != "point":
            cells, within = self._layout(sites)
        elif sites.value == axis.edges[0]:
            cells = np.array([0])
            within = (-1.0,)
        elif sites.value == axis.edges[-1]:
            cells = np.array([axis.cells - 1])
            within = (1.0,)
        else:
            return axis.stencil(self.points(sites), derivative)
        factors = (2 / axis.widths[cells]) ** derivative if derivative else None
        return Repeated(exact_basis(axis.nodes, within, derivative), cells, axis.cells, factors)

    def _circulant(self, axis: FourierAxis, derivative: int) -> Circulant:
        """A derivative on equispaced nodes: spectral, or by central differences."""
        if derivative == 0:
            return Circulant(np.ones(len(axis.wavenumbers), complex), axis.size, [(0, 1.0)])
        if self._central is None:
            multipliers = (1j * axis.wavenumbers) ** derivative
            if axis.size % 2 == 0:  # the nodes show only the cosine of the Nyquist mode, so its odd derivatives vanish
                multipliers[-1] = multipliers[-1].real
            return Circulant(multipliers, axis.size)
        reach = (derivative + 1) // 2 - 1 + self._central // 2
        spacing = (axis.edges[1] - axis.edges[0]) / axis.size
        offsets = np.arange(-reach, reach + 1)
        weights = exact_basis(tuple(offsets / reach), (0.0,), derivative)[0] / (reach * spacing) ** derivative
        multipliers = np.exp(1j * spacing * np.outer(axis.wavenumbers, offsets)) @ weights
        return Circulant(multipliers, axis.size, [(int(o), float(w)) for o, w in zip(offsets, weights) if w])


def axis_mesh(edges: Floats, degree: int, is_periodic: bool, equispaced: int | None, central: int | None) -> AxisMesh:
    """The `AxisMesh` of these arguments. A short one is shared with all that have lately asked for the same."""
    if (equispaced or (len(edges) - 1) * degree) > _SHARED_SITES:
        return AxisMesh(edges, degree, is_periodic, equispaced, central)
    return _shared(np.asarray(edges, float).tobytes(), degree, is_periodic, equispaced, central)


@lru_cache(maxsize=32)
def _shared(edges: bytes, degree: int, is_periodic: bool, equispaced: int | None, central: int | None) -> AxisMesh:
    return AxisMesh(np.frombuffer(edges), degree, is_periodic, equispaced, central)
