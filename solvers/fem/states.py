"""The half of Galerkin's discretisation that knows no equation: from functions to coefficients, and back.

A state is the vector of all unknowns, and arrays of states are (batch, unknowns). A uniform field does not depend on
space, and has one unknown. A march is an integration in time. `plan.grid` names the coordinates of space. Sites are
points at which the solvers' checks sample the equations.
"""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy import sparse

from pdsl.compiler.weak.plan import WeakPlan
from pdsl.fields.axes import CellAxis
from pdsl.fields.base import Field, Floats
from pdsl.fields.displacement import DisplacementField
from pdsl.fields.grid import GridField
from pdsl.fields.mesh import MeshField
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable
from pdsl.numerics.mesh.mesh import MeshPoints
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.sampling import Points, Sites, default_sites
from pdsl.solvers.fem.basis import ScalarBasis
from pdsl.solvers.fem.space import ProductSpace


class GalerkinStates(Discretisation):
    """The unknowns are coefficients of a hierarchical basis."""

    plan: WeakPlan
    is_nodal = False

    def __init__(self, space: ProductSpace) -> None:
        """Takes the space of all fields."""
        self.space = space
        self.form = space.form
        self.mesh = space.mesh
        self.plan = space.form.plan
        self.columns = space.columns
        self._at_sites: dict[object, sparse.csr_array] = {}
        self._in_earlier_meshes: dict[object, MeshPoints] = {}  # where each basis's points of interpolation lie there

    def _by_field(self, of_basis: Callable[[ScalarBasis, slice], Any], of_uniform: Callable[[slice], Any]) -> list[Any]:
        """Returns a result for each field, from its basis and its slice of a state, or from the slice alone if
        uniform.
        """
        bases = self.space.bases
        return [of_basis(bases[name], own) if name in bases else of_uniform(own) for name, own in self.columns.items()]

    @cached_property
    def shares(self) -> Floats:
        """Each unknown's weight in the mean square of its field. A field's weights sum to one."""
        return np.hstack(
            self._by_field(lambda basis, _: basis.square_weights / basis.square_weights.sum(), lambda _: 1)
        )

    @cached_property
    def _ones(self) -> Floats:
        """The state in which every field is 1. In a hierarchical basis only the vertices' coefficients are."""
        return np.hstack(self._by_field(lambda basis, _: basis.one, lambda _: 1.0))

    def means(self, states: Floats) -> Floats:
        """Returns each field's mean over the domain and over the states."""
        mean = states.mean(axis=0)
        return np.array(self._by_field(lambda basis, own: basis.mean_weights @ mean[own], lambda own: mean[own][0]))

    def norms(self, states: Floats) -> Floats:
        """Returns each field's root mean square over the domain and over the states."""
        squares = self._by_field(lambda b, own: b.mean_square(states[:, own]), lambda own: np.mean(states[:, own] ** 2))
        return np.sqrt(squares)

    def interpolate(self, name: str, function: Callable[[Points], Floats]) -> Floats:
        """Returns one field's coefficients for a function of its coordinates.

        In a march the function is projected, which keeps the integral of an initial state even if it jumps.
        Otherwise it is interpolated.
        """
        if name not in self.space.bases:
            return np.ravel(function({}))

        def at(points: Floats) -> Floats:
            return np.broadcast_to(function(dict(zip(self.plan.grid, points.T))), len(points))

        basis = self.space.bases[name]
        return basis.project(at) if self.plan.march else basis.fit(at(basis.inner_points.positions)[None])[0]

    def observe(self, jet: JetVariable, points: Points) -> sparse.csr_array:
        """Returns the matrix that takes a state to the field's derivative that `jet` names, at these points."""
        count = max(map(len, points.values()), default=1)
        if jet.field in self.space.bases:
            own = self._observed(self.space.bases[jet.field], points, tuple(map(self.plan.grid.index, jet.derivative)))
        else:
            own = sparse.csr_array(np.ones((count, 1)))
        return sparse.csr_array((own.data, own.indices + self.columns[jet.field].start, own.indptr), (count, self.size))

    def _observed(self, basis: ScalarBasis, points: Points, axes: tuple[int, ...]) -> sparse.csr_array:
        """Returns the matrix from one field's coefficients to a derivative. Those at the sites are kept."""
        if not all(points[name] is self.sites.points[name] for name in self.plan.grid):
            return basis.observe(self._located(points), axes)
        if (basis, axes) not in self._at_sites:
            self._at_sites[basis, axes] = basis.observe(self._located_sites, axes)
        return self._at_sites[basis, axes]

    def _located(self, points: Points) -> MeshPoints:
        """Returns the cell and the reference coordinates of each point."""
        return self.mesh.cells.locate(np.column_stack([points[name] for name in self.plan.grid]))

    @cached_property
    def _located_sites(self) -> MeshPoints:
        return self._located(self.sites.points) if self.plan.march else self.mesh.scattered

    @cached_property
    def sites(self) -> Sites:
        """The points at which the equations are sampled, with their weights.

        A march compares them from mesh to mesh, so they are fixed. A steady solve takes the mesh's own, which need
        no search.
        """
        if self.plan.march:
            return default_sites(self.plan)
        positions = self.mesh.scattered.positions
        return Sites(dict(zip(self.plan.grid, positions.T)), np.full(len(positions), 1 / len(positions)))

    def transfer(self, states: Floats, other: Self) -> Floats:
        """Returns states of another mesh on this one. Of a linear steady problem, only each field's mean is carried
        over.
        """
        if other.mesh is self.mesh:
            return states
        if self.linear and not self.plan.march:  # one solve finds its answer from anywhere
            return np.array([self.uniform(other.means(state[None])) for state in states])
        parts = []
        for name, columns in other.columns.items():
            own = states[:, columns]
            parts.append(
                self.space.bases[name].transfer(own, other.space.bases[name]) if name in self.space.bases else own
            )
        return np.hstack(parts)

    def states_in(self, fields: Mapping[str, Field], times: Floats) -> Floats | None:
        """Returns an earlier march's states at these times, interpolated on this mesh, as (times, unknowns)."""
        parts = []
        for name in self.columns:
            field = fields[name]
            if name not in self.space.bases:
                parts.append(field.at([times])[:, None])
                continue
            assert isinstance(field, MeshField)
            basis = self.space.bases[name]
            if (basis, field.mesh) not in self._in_earlier_meshes:
                self._in_earlier_meshes[basis, field.mesh] = field.mesh.locate(basis.inner_points.positions)
            parts.append(basis.fit(field.history(self._in_earlier_meshes[basis, field.mesh], (), times)))
        states = np.hstack(parts)
        return states if np.isfinite(states).all() else None

    def fields(self, states: Floats, steps: CellAxis | None = None) -> dict[str, Field]:
        """Returns the fields of one steady state, or of a march whose `states` are at the time nodes of `steps`."""
        time = None if steps is None else (TIME, steps)
        found: dict[str, Any] = {}
        for name, columns in self.columns.items():
            if basis := self.space.bases.get(name):
                values = basis.nodal_values(states[:, columns])
                found[name] = MeshField(self.plan.statement.coordinates, self.mesh.cells, basis.order, values, time)
            else:
                found[name] = GridField([TIME] if steps else [], [steps] if steps else [], states[:, columns].ravel())
        for solid in self.plan.solids:
            for axis, (name, sign) in enumerate(zip(solid.components, solid.signs)):
                found[name] = DisplacementField.of(found[name], axis, sign, None if axis else found[solid.pressure])
        return found
