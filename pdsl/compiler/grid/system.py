"""The collocation equations of a plan on one mesh: as many residuals as unknowns.

The plan says which equation and conditions govern each field. A node is a place where a field's value is an unknown,
and a site one where an expression is evaluated. A row is one discrete equation. A group of rows is a field's equation,
or a constraint that joins cells or closes an end. A form is a list of expressions that share their sites, and a block
is a form on this mesh. The march is the stepping along one coordinate, usually time. A `Point` is not a place: it holds
the time, the parameters, and a batch of states with their time derivatives.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from math import prod

import numpy as np

from pdsl.compiler.grid.axis_mesh import GAUSS
from pdsl.compiler.grid.blocks import Block, Gather
from pdsl.compiler.grid.forms import Form, initial_forms, row_layout
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.plan import GridPlan
from pdsl.compiler.point import Point
from pdsl.fields.axes import Axis
from pdsl.fields.base import Floats
from pdsl.fields.grid import GridField
from pdsl.kernel.evaluator import Array
from pdsl.language.symbols import JetVariable
from pdsl.numerics.arrays import slices, zeros


class GridEquations:
    """The discrete equations. Their unknowns are the values at each field's nodes, one field after another.

    The rows come in the groups of `layout`. Arrays of either are (batch, unknowns), over numpy or torch.
    """

    def __init__(self, plan: GridPlan, mesh: Mesh) -> None:
        """Lays out the unknowns. Each field has its `axes`, the shape of its nodes, and its `columns` in a state.

        `has_nonlocal` says whether the Jacobian passes through an integral, a convolution or another nonlocal term.
        """
        self.plan = plan
        self.mesh = mesh
        self.layout = row_layout(plan, frozenset(mesh.equispaced))
        self.axes: dict[str, list[Axis]] = {
            name: [mesh.axis(*item) for item in field.orders.items()] for name, field in plan.fields.items()
        }
        self.shapes = {name: tuple(axis.size for axis in axes) for name, axes in self.axes.items()}
        self.columns: Mapping[str, slice] = dict(zip(self.shapes, slices(map(prod, self.shapes.values()))))
        self.size = sum(map(prod, self.shapes.values()))
        self.linear = all(form.linear for form, _ in self.layout.forms)
        self.has_nonlocal = any(
            column >= len(form.jet_variables) for form, _ in self.layout.forms for _, column in form.partials
        )

    @cached_property
    def _all_blocks(self) -> list[tuple[Block, list[int]]]:
        """A block for each form, even one that has no sites, such as the joints of a single cell."""
        return [(Block(form, self.mesh, self.columns), groups) for form, groups in self.layout.forms]

    @cached_property
    def blocks(self) -> list[tuple[Block, list[int]]]:
        """The forms that have sites on this mesh, each with the group of rows that each of its expressions adds to."""
        return [(block, groups) for block, groups in self._all_blocks if block.size]

    @cached_property
    def row_shapes(self) -> list[tuple[int, ...]]:
        """For each group of rows, the shape of its sites."""
        shapes = {group: block.shape for block, groups in self._all_blocks for group in groups}
        return [shapes[group] for group in range(len(shapes))]

    @cached_property
    def rows(self) -> list[slice]:
        """For each group, its rows."""
        return slices(map(prod, self.row_shapes))

    @cached_property
    def blocks_to_check(self) -> list[Block]:
        """The blocks with terms that may peak between nodes. A polynomial problem has none."""
        return [block for block, _ in self.blocks if block.form.may_be_unresolved]

    @cached_property
    def initial_blocks_to_check(self) -> list[Block]:
        """The blocks of initial values with terms that may peak between nodes."""
        return [Block(form, self.mesh, self.columns) for *_, form in initial_forms(self.plan) if form.may_be_unresolved]

    def residual(self, point: Point) -> Array:
        """All rows at this point, as (batch, unknowns)."""
        return self.collect([block.values(point) for block, _ in self.blocks], point.states[0])

    def collect(self, parts: Sequence[Sequence[Array]], state: Array) -> Array:
        """Adds each block's arrays into their rows of an array like `state`."""
        result = zeros(state.shape, state)
        for (block, groups), values in zip(self.blocks, parts):
            for group, value in zip(groups, values):
                rows = result[:, self.rows[group]].reshape(-1, *block.shape)
                rows += value
        return result

    @cached_property
    def own_values(self) -> list[tuple[int, Gather]]:
        """For each field, the group of its equation, and the map to its values at that group's sites."""
        found = []
        for number, group in enumerate(self.layout.groups):
            if group.axis is None:
                sites = dict.fromkeys(self.plan.fields[group.field].coordinates, GAUSS)
                form = Form(self.plan, [JetVariable(group.field).symbol], sites)
                found.append((number, Block(form, self.mesh, self.columns).gathers[0]))
        return found

    @cached_property
    def has_rate(self) -> np.ndarray:
        """Which unknowns an equation differentiates along the march. The others follow from constraints."""
        flags = np.zeros(self.size, bool)
        for rows, group in zip(self.rows, self.layout.groups):
            if group.axis is None and self.plan.march and self.plan.march.orders.get(group.field):
                flags[self.partners[rows]] = True
        return flags

    @cached_property
    def partners(self) -> np.ndarray:
        """For each row, the unknown at its place. Rows in this order make a matrix of nearly symmetric pattern."""
        parts = []
        for name, field in self.plan.fields.items():
            nodes = np.arange(self.columns[name].start, self.columns[name].stop).reshape(self.shapes[name])
            roles = [
                self.mesh.along[c].roles(order, [end.place for end in field.ends[c]])
                for c, order in field.orders.items()
            ]
            inner = [role[0] for role in roles]
            parts.append(nodes[np.ix_(*inner)].ravel())
            for position, role in enumerate(roles):
                parts += [nodes[np.ix_(*inner[:position], index)].ravel() for index in role[1:]]
        return np.concatenate(parts)

    def weighted(self, factors: Floats, states: Floats) -> Floats:
        """Each field's values times its factor in the rows of its equation, and zero in those of its constraints.

        This is the product of a mass matrix with `states`. Both those and the result are (batch, unknowns).
        """
        result = np.zeros_like(states)
        for (group, gather), factor in zip(self.own_values, factors):
            result[:, self.rows[group]] = factor * gather([states]).reshape(len(states), -1)
        return result

    def start(self, point: Point) -> None:
        """Writes the guesses and the initial conditions into the point's states."""
        for name, order, form in initial_forms(self.plan):
            block = Block(form, self.mesh, self.columns)
            point.states[order][:, self.columns[name]].reshape(-1, *block.shape)[...] = block.values(point)[0]

    def initial(self, time: Array, parameters: Mapping[str, Array] | None = None, runs: int = 1) -> list[Array]:
        """The state from which a march starts, and its lower derivatives, each as (batch, unknowns).

        The batch has `runs` members.
        """
        assert self.plan.march
        states = [zeros((runs, self.size), time) for _ in range(self.plan.march.depth + 1)]
        self.start(Point(states, time, parameters))
        return states[:-1]

    def values(self, states: Array, name: str) -> Array:
        """One field's part of (batch, unknowns), as (batch, *nodes)."""
        return states[:, self.columns[name]].reshape(len(states), *self.shapes[name])

    def field(self, state: Floats, name: str) -> GridField:
        """One field of a single state, as a function of its coordinates."""
        return GridField(self.plan.fields[name].coordinates, self.axes[name], state[self.columns[name]])

    def transfer(self, states: Floats, other: "GridEquations") -> Floats:
        """Interpolates (batch, unknowns) from another mesh to this one."""
        parts = []
        for name, field in self.plan.fields.items():
            values = other.values(states, name)
            for position, (coordinate, order) in enumerate(field.orders.items()):
                values = self.mesh.interpolation(coordinate, order, other.mesh).apply(values, 1 + position)
            parts.append(values.reshape(len(states), -1))
        return np.hstack(parts)

    @cached_property
    def shares(self) -> Floats:
        """A weight for each unknown, for norms: its node's share of the domain. Those of a field sum to one."""
        parts = []
        for axes in self.axes.values():
            parts.append(np.ravel(prod(np.ix_(*(axis.shares for axis in axes)), start=np.ones(()))))
        return np.concatenate(parts)
