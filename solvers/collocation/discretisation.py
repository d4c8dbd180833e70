"""Spline collocation at Gauss points, as a `Discretisation` (de Boor and Swartz, SIAM J. Numer. Anal. 10, 1973).

The rows and their derivatives come from the grid lowering, and the choice of meshes from `meshing`.

A pass is one solve of the whole problem, each finer than the last. A march is an integration in time, or along the
coordinate that plays its part. A `Point` is not a place: it holds a batch of states and their time derivatives, each as
(batch, unknowns), with their times and parameters. The `plan` pairs each field with its equation, and its `grid` names
the coordinates that the mesh spans. Sites are the points at which expressions are evaluated. A `Form` is a list of
compiled expressions, and a `Block` evaluates one on a mesh. A group is the rows of one equation, or, if it has an
`axis`, of conditions across that axis. The audit tests an answer against the equations as stated, and a defect is a
place where it fails.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from math import prod
from typing import Any, Self

import numpy as np
from scipy import sparse
from sympy import Expr

from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.grid.axis_mesh import GAUSS, WITH_ENDS, AxisSites
from pdsl.compiler.grid.blocks import Block
from pdsl.compiler.grid.convolution import kernel_error
from pdsl.compiler.grid.forms import Form
from pdsl.compiler.grid.jacobian import gather_entries
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.plan import GridPlan
from pdsl.compiler.grid.relays import with_ramps
from pdsl.compiler.grid.resolution import unresolved_cells
from pdsl.compiler.grid.system import GridEquations
from pdsl.compiler.point import Point
from pdsl.fields.axes import CellAxis, stencil_to
from pdsl.fields.base import Field, Floats
from pdsl.fields.grid import GridField
from pdsl.language.statement import Statement
from pdsl.language.symbols import JetVariable
from pdsl.numerics.arrays import contiguous
from pdsl.numerics.polynomials import Nodes
from pdsl.numerics.stencils import Stencil
from pdsl.results.work import Work
from pdsl.solvers.collocation import meshing
from pdsl.solvers.collocation.corners import singular_corners
from pdsl.solvers.collocation.kinks import with_edges_at_kinks
from pdsl.solvers.collocation.linear_solvers import GridSolver
from pdsl.solvers.collocation.linearisation import CollocationJacobian
from pdsl.solvers.collocation.mesh_schedule import GridSchedule
from pdsl.solvers.collocation.semilinear import SemilinearForm, semilinear_form
from pdsl.solvers.collocation.sensitivities import parameter_jacobian
from pdsl.solvers.collocation.term_sites import GridTermSites
from pdsl.solvers.discretisation.batched import BatchedEquations
from pdsl.solvers.discretisation.interface import Discretisation, Flags, Indicators, Unresolved
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.parameter_derivatives import ParameterJacobian
from pdsl.solvers.discretisation.sampling import Points, SiteGroup, SiteSampler

_CONFIRMING_DEGREE = 8  # that of a second pass, since no other follows
_CORNER_CUTS = 2  # in each pass, toward a singular corner, so that its error falls geometrically


class SplineCollocation(GridEquations, Discretisation):
    """The collocation equations on one mesh.

    The unknowns are the values at each field's nodes, and the sites are the Gauss points.
    """

    plan: GridPlan

    def on(self, mesh: Mesh) -> Self:
        """The same equations on another mesh."""
        return self if mesh is self.mesh else type(self)(self.plan, mesh)

    def at_values(self, statement: Statement) -> Self:
        """On the same mesh, a statement that differs only in its parameters' values.

        A batch or a fit uses this to keep a mesh that it has already adapted.
        """
        return type(self)(replace(self.plan, statement=statement), self.mesh)

    # Equations

    def linearise(self, point: Point) -> CollocationJacobian:
        """The derivatives of the equations by the state and by its time derivatives, at the point."""
        return CollocationJacobian(self, point)

    @cached_property
    def has_constant_jacobian(self) -> bool:
        """Whether the equations are linear, with coefficients that do not change along the march."""
        march = self.plan.march
        return self.linear and not (march and any(form.jacobian_has(march.coordinate) for form, _ in self.layout.forms))

    @cached_property
    def parameter_jacobian(self) -> ParameterJacobian:
        """The derivatives of the equations by the unknowns of a fit."""
        return parameter_jacobian(self)

    def batched(self, level: Level) -> BatchedEquations:
        """What evaluates and solves these equations for many runs at once."""
        from pdsl.solvers.collocation.batched import BatchedCollocation  # it loads torch

        return BatchedCollocation(self, level)

    def linear_solver(self, level: Level) -> GridSolver:
        """What inverts the Jacobians, by averaged coefficients, GMRES or sparse factors."""
        return GridSolver(level)

    def semilinear(self, point: Point) -> SemilinearForm | None:
        """The equations as a diagonal part and a remainder, for exponential steps. None if they have no such form."""
        return semilinear_form(self, point)

    @cached_property
    def mass(self) -> sparse.csr_array:
        """Takes a state to each field's values at the Gauss points, in the rows of its equation.

        `own_values` pairs each equation's group with the interpolation of its field from the nodes to those points.
        """
        parts = [gather_entries(self, group, gather) for group, gather in self.own_values]
        rows, columns, weights = map(np.concatenate, zip(*parts))
        return sparse.csr_array((weights, (rows, columns)), shape=(self.size, self.size))

    @cached_property
    def is_constraint(self) -> Flags:
        """Which rows match two cells or close an end, in place of holding an equation."""
        return np.repeat([bool(group.axis) for group in self.layout.groups], list(map(prod, self.row_shapes)))

    # Fields

    def interpolate(self, name: str, function: Callable[[Points], Floats]) -> Floats:
        """One field's unknowns: the values at its nodes of a function of flat arrays of coordinates."""
        orders = self.plan.fields[name].orders
        nodes = np.meshgrid(*(self.mesh.points(c, AxisSites("nodes", m)) for c, m in orders.items()), indexing="ij")
        values = function({coordinate: part.ravel() for coordinate, part in zip(orders, nodes)})
        return np.broadcast_to(values, prod(self.shapes[name]))

    def observe(self, jet: JetVariable, points: Points) -> sparse.csr_array:
        """The matrix from a state to a field's derivative at scattered points.

        Each row is the Kronecker product of one stencil along each axis.
        """
        count = max(map(len, points.values()), default=1)
        columns = np.zeros((count, 1), np.intp)
        weights = np.ones((count, 1))
        for coordinate, axis in zip(self.plan.fields[jet.field].coordinates, self.axes[jet.field]):
            stencil = axis.stencil(points[coordinate], jet.order(coordinate))
            columns = (columns[:, :, None] * axis.size + stencil.index[:, None]).reshape(count, -1)
            weights = (weights[:, :, None] * stencil.weights[:, None]).reshape(count, -1)
        pointers = np.arange(count + 1) * columns.shape[1]
        entries = weights.ravel(), columns.ravel() + self.columns[jet.field].start, pointers
        return sparse.csr_array(entries, shape=(count, self.size))

    def fields(self, states: Floats, steps: CellAxis | None = None) -> dict[str, Field]:
        """The fields of one steady state, or of a march whose `states` are at the nodes of `steps`."""
        if steps is None:
            return {name: self.field(states[0], name) for name in self.columns}
        return {name: self._marched_field(name, states, steps) for name in self.columns}

    def _marched_field(self, name: str, states: Floats, steps: CellAxis) -> GridField:
        """One field of a march, with its steps as one more axis.

        A field that does not depend on time is taken from the last state.
        """
        plan = self.plan
        assert plan.march
        own = (*plan.fields[name].coordinates, plan.march.coordinate)
        declared = plan.statement.fields.get(name, [c for c in plan.statement.domain if c in own])
        if plan.march.coordinate not in declared:
            return self.field(states[-1].copy(), name)
        position = list(declared).index(plan.march.coordinate)
        axes = [*self.axes[name][:position], steps, *self.axes[name][position:]]
        return GridField(declared, axes, contiguous(np.moveaxis(self.values(states, name), 0, position)))

    def state_in(self, fields: Mapping[str, Field]) -> Floats:
        """The steady state that these fields were made from, on this mesh."""
        return np.concatenate([_on_a_grid(field).values.ravel() for field in fields.values()])[None]

    def states_in(self, fields: Mapping[str, Field], times: Floats) -> Floats:
        """An earlier march's fields at these times and at this mesh's nodes, as (times, unknowns)."""
        assert self.plan.march
        along = self.plan.march.coordinate
        in_time: Stencil | None = None  # all the fields have the same steps
        parts = []
        for name, equation in self.plan.fields.items():
            field = _on_a_grid(fields[name])
            axes = dict(zip(field.coordinates, field.axes))
            if along in axes:
                in_time = in_time or axes[along].stencil(times)
                position = field.coordinates.index(along)
                others = [axis for axis in range(len(axes)) if axis != position]
                steps = field.values.transpose(position, *others)[in_time.index]
                values = in_time.weights[:, None] @ steps.reshape(*in_time.index.shape, -1)
                values = values.reshape(len(times), *steps.shape[2:])
            else:
                values = np.broadcast_to(field.values, (len(times), *field.values.shape))
            for position, (coordinate, order) in enumerate(equation.orders.items(), 1):
                values = self._from_axis(axes[coordinate], coordinate, order).apply(values, position)
            parts.append(values.reshape(len(times), -1))
        return np.hstack(parts)

    def _from_axis(self, source: Any, coordinate: str, order: int) -> Stencil:
        """Interpolates from another field's nodes along a coordinate to those of this order."""
        key = ("from", source, coordinate, order)
        points = self.mesh.points(coordinate, AxisSites("nodes", order))
        return self.mesh.remember(key, lambda: stencil_to(source, points))

    # Sites

    def sampler(self, expressions: Sequence[Expr], pointwise: bool = True) -> SiteSampler:
        """Evaluates expressions at the Gauss points, or just once if they do not depend on the place."""
        return self._block_at(tuple((name, GAUSS) for name in self.plan.grid if pointwise), expressions)

    def _block_at(self, sites: tuple[tuple[str, AxisSites], ...], expressions: Sequence[Expr]) -> Block:
        """What evaluates these expressions at these sites along each coordinate."""
        return Block(_form(self.plan, tuple(expressions), sites), self.mesh, self.columns)

    @cached_property
    def site_groups(self) -> list[SiteGroup]:
        """Each block's residuals, with a way to evaluate other expressions at that block's sites."""
        found = []
        for block, numbers in self.blocks:
            groups = [self.layout.groups[number] for number in numbers]
            equations = tuple(group.field for group in groups if group.axis is None)
            sampler = partial(self._block_at, tuple(block.form.sites.items()))
            found.append(SiteGroup(block.form.unprojected, equations, sampler))
        return found

    def site_values(self, states: Floats) -> list[Floats]:
        """Each field's values at the Gauss points."""
        return [gather([states]) for _, gather in self.own_values]

    def term_sites(self, inputs: tuple[Expr, ...]) -> GridTermSites:
        """Evaluates the inputs of terms that may peak between nodes, at the Gauss points and the ends."""

        def make() -> GridTermSites:
            block = self._block_at(tuple((name, WITH_ENDS) for name in self.plan.grid), inputs)
            return GridTermSites(block, inputs, self.mesh)

        return self.mesh.remember(("term sites", self.plan, inputs), make)

    # Meshes

    def indicators(self, states: Floats, allowed: Floats) -> Indicators:
        """For each axis, each cell's squared error over the square of the RMS error `allowed` in each field."""
        return meshing.cell_errors(self, states, allowed)

    def refined(self, indicators: Indicators) -> Self | None:
        """With the worst cells split. None if the mesh is fine enough, or can be made no finer."""
        mesh = meshing.refined(self.plan, self.mesh, indicators)
        return None if mesh is None else self.on(mesh)

    def finer(self, smooth: bool = True) -> Self:
        """Finer everywhere: by the degree if the solution is `smooth`, and otherwise by halving the cells."""
        return self.on(meshing.finer(self.plan, self.mesh, by_degree=smooth))

    def schedule(self, earlier: Sequence[tuple[float, Self]]) -> GridSchedule:
        """The meshes that lead up to this one as those of the pass before, with their times, led up to its last."""
        return GridSchedule(self, earlier)

    def for_pass(self, level: Level, earlier: Mapping[str, Field] | None) -> Self:
        """The discretisation that a pass starts from, with each relay replaced by a ramp as narrow as its target asks.

        A relay is a jump that the solution sets off, as in a thermostat, and a ramp is a steep linear stand-in for it.
        `earlier` holds the fields of the pass before.
        """
        plan = with_ramps(self.plan, level.target, earlier)
        system = self if plan is self.plan else type(self)(plan, self.mesh)
        if plan.march and level.adaptive and system.has_nonlocal:  # an integral may amplify the faintest ripple
            return system.on(meshing.resolving_data(plan, self.mesh))
        return system

    def with_mesh_of(self, other: Self) -> Self:
        """These equations on the mesh of another, which undoes the ramps that `for_pass` gave the other."""
        return other if other.plan is self.plan else self.on(other.mesh)

    def free_to_adapt(self, target: float) -> Self:
        """On a first mesh for an adaptive pass, whatever order the user has fixed this one's at."""
        return self.on(meshing.first_mesh(self.plan, _CONFIRMING_DEGREE, target, None, None))

    def after_pass(self, fields: Mapping[str, Field], has_compared: bool) -> Self:
        """The equations on a mesh with edges at a steady solution's kinks, and perhaps graded at singular corners.

        It is called when a pass was not accepted, which a first pass never is. Grading adds many cells, so it waits
        until two passes have been compared (`has_compared`): only then is it known that the ungraded mesh is not
        enough.
        """
        statement = self.plan.statement
        mesh = self.mesh if self.plan.march else with_edges_at_kinks(statement, self.mesh, fields)
        if has_compared:
            mesh = meshing.graded(mesh, singular_corners(statement, fields, lasting=True), _CORNER_CUTS)
        return self.on(mesh)

    def graded_for_layers(self, point: Point) -> Self | None:
        """Graded toward the boundary layers that the coefficients at this point allow. None if there are none."""
        mesh = meshing.graded_for_layers(self.linearise(point))
        return None if mesh is None else self.on(mesh)

    def after_failure(self, adaptive: bool) -> Self:
        """The equations with every cell halved, to try after a solve has failed on this mesh."""
        mesh = meshing.halved(self.mesh)
        if adaptive and not self.linear and len(self.plan.grid) == 1:  # it is most often too coarse at its ends
            mesh = meshing.graded(mesh, self.plan.statement.domain)
        return self.on(mesh)

    def at_defects(self, defects: Sequence[Defect]) -> Self:
        """The equations on a mesh that is cut where the audit has found these defects."""
        mesh = self.mesh
        for defect in defects:
            mesh = meshing.cut_at(mesh, defect.cells)
        return self.on(mesh)

    def resolving(self, waves: Mapping[str, float], places: Mapping[str, Floats] | None = None) -> Self:
        """The equations on a mesh that resolves so many waves across the domain along each coordinate.

        With `places`, only the cells that hold them need do so.
        """
        return self.on(meshing.resolving_waves(self.plan, self.mesh, waves, places))

    def unresolved(self, point: Point, stages: Nodes | None = None) -> Unresolved:
        """The cells in which a term peaks between nodes. With `stages`, the step itself may be such a cell."""
        return (
            unresolved_cells(self.blocks_to_check, point, stages)
            if stages
            else unresolved_cells(self.blocks_to_check, point)
        )

    def unresolved_at_start(self, point: Point) -> Unresolved:
        """The cells in which a term of the initial conditions peaks between nodes."""
        return unresolved_cells(self.initial_blocks_to_check, point)

    def ripples(self, states: Floats, allowed: Floats) -> Indicators:
        """Indicators that are not weighted by the cells' widths, of the cells whose own error is too large."""
        found = {}
        for name, shares in self.indicators(states, allowed).items():
            if name not in self.mesh.equispaced:
                edges = self.mesh.edges[name]
                own = shares * np.ptp(edges) / np.diff(edges)
                found[name] = np.where(own > 1, own, 0.0)
        return found

    def spacing(self, coordinate: str) -> float:
        """The width of the finest cell along a coordinate, whose collapse shows a shock.

        Equispaced nodes cost more than a few small cells, so they count by the inverse square of their number.
        """
        nodes = self.mesh.equispaced.get(coordinate)
        return nodes**-2 if nodes else float(np.diff(self.mesh.edges[coordinate]).min())

    # Estimates, reports and checkpoints

    @property
    def model_error(self) -> float:
        """The relative error of the kernels of convolutions, which refinement does not reduce."""
        return kernel_error(self.plan.statement)

    def has_singular_corners(self, fields: Mapping[str, Field], lasting: bool = False) -> bool:
        """Whether the Legendre terms of these fields fall only slowly in some corner's cell."""
        return bool(singular_corners(self.plan.statement, fields, lasting))

    @property
    def details(self) -> Mapping[str, Any]:
        """The degree and the numbers of cells, for the report."""
        mesh = self.mesh
        cells = {name: len(edges) - 1 for name, edges in mesh.edges.items() if name not in mesh.equispaced}
        return {"degree": mesh.degree, "cells": cells, "even_nodes": dict(mesh.equispaced)}

    def without_caches(self) -> Self:
        """On a copy of the mesh that holds none of its stencils or patterns, to keep beside old states."""
        return self.on(replace(self.mesh))

    def saved(self) -> Work:
        return self.mesh.saved()

    def restored(self, saved: Work) -> Self:
        return self.on(Mesh.restored(saved))


def _on_a_grid(field: Field) -> GridField:
    assert isinstance(field, GridField)
    return field


@lru_cache(maxsize=128)
def _form(plan: GridPlan, expressions: tuple[Expr, ...], sites: tuple[tuple[str, AxisSites], ...]) -> Form:
    """A form that is compiled only once for all meshes."""
    return Form(plan, expressions, dict(sites))
