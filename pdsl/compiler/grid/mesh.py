"""A tensor-product mesh, and the stencils between its nodes and the sites where rows are evaluated.

A node is a place where a field's value is an unknown, and a site one where an expression is evaluated. A row is one
discrete equation. A stencil is the linear map, along one axis, from values at nodes to a derivative at sites. A field's
order is that of its equation along the axis.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from pdsl.compiler.grid.axis_mesh import AxisMesh, AxisSites, axis_mesh
from pdsl.fields.axes import Axis, stencil_to
from pdsl.fields.base import Floats
from pdsl.numerics.stencils import Stencil

Item = TypeVar("Item")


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

    @cached_property
    def along(self) -> dict[str, AxisMesh]:
        """The mesh along each coordinate."""
        return {
            name: axis_mesh(edges, self.degree, name in self.periodic, self.equispaced.get(name), self.central)
            for name, edges in self.edges.items()
        }

    def axis(self, name: str, order: int) -> Axis:
        """The nodes of a field that has this order along the coordinate."""
        return self.along[name].axis(order)

    def points(self, name: str, sites: AxisSites) -> Floats:
        """The sites' coordinates."""
        return self.along[name].points(sites)

    def stencil(self, name: str, order: int, sites: AxisSites, derivative: int) -> Stencil:
        """Takes the nodes of a field of that order to a derivative at the sites."""
        return self.along[name].stencil(order, sites, derivative)

    def projection(self, name: str, sites: AxisSites, finer: "Mesh") -> Stencil:
        """The stencil from values at a finer mesh's Gauss points to their L2 projection on this mesh, at the sites."""
        axis = self.axis(name, 0)
        fine = finer.axis(name, 0)
        moments = axis.stencil(fine.points).dense.T * fine.quadrature / axis.quadrature[:, None]
        return Stencil.of(self.stencil(name, 0, sites, 0).apply(moments, 0))

    def interpolation(self, name: str, order: int, source: "Mesh") -> Stencil:
        """Takes the nodes of a field on another mesh to its nodes on this one."""
        return stencil_to(source.axis(name, order), self.points(name, AxisSites("nodes", order)))
