"""From a path to its readings, and back."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.compiler.grid.system import System
from pdsl.fields.axes import Axis, CellAxis
from pdsl.fields.base import Floats
from pdsl.solvers.inverse.forward_model import Values
from pdsl.solvers.inverse.sensors import Interpolation, Sensor
from pdsl.solvers.inverse.steps import RadauSteps


class ObservationOperator:
    def __init__(self, system: System, steps: RadauSteps, sensors: Sequence[Sensor]) -> None:
        self.system, self.steps, self.sensors, self.march = system, steps, sensors, system.plan.march

    @cached_property
    def _restarts(self) -> np.ndarray:
        assert self.march
        places = breaks(self.system.plan.statement)[self.march.coordinate]
        return np.flatnonzero(np.isin(self.steps.edges[:-1], [self.march.start, *places]))

    def at_nodes(self, path: Floats) -> Floats:
        """Each step's values at its start and at its stages. Further axes of the path are kept."""
        if not self.march:
            return path
        stages = self.steps.stages
        nodes = np.repeat(path[:, stages, None], stages + 1, axis=1)
        nodes[:, 1:] += path[:, :stages]
        if (free := ~self.system.has_rate).any():  # constraints may jump at a break
            back = np.tensordot(path[self._restarts, :stages], self.steps.method.back_to_start, (1, 0))
            nodes[self._restarts, 0] += back * free.reshape(-1, *[1] * (path.ndim - 3))
        return nodes

    def _from_nodes(self, nodes: Floats) -> Floats:
        """The transpose of `at_nodes`, for weights with a last axis of columns."""
        if not self.march:
            return nodes
        stages = self.steps.stages
        path = np.zeros((len(nodes), stages + self.steps.depth, *nodes.shape[2:]))
        path[:, :stages], path[:, stages] = nodes[:, 1:], nodes.sum(axis=1)
        free = nodes[self._restarts, :1] * ~self.system.has_rate[:, None]
        path[self._restarts, :stages] += free * self.steps.method.back_to_start[:, None, None]
        return path

    @cached_property
    def _axes(self) -> dict[str, dict[str, Axis]]:
        plan, along = self.system.plan, dict[str, Axis]()
        if self.march:
            edges, nodes = self.steps.edges, self.steps.method.nodes
            if edges[-1] < edges[0]:
                edges, nodes = edges[::-1].copy(), tuple(-node for node in reversed(nodes))
            along = {self.march.coordinate: CellAxis(edges, nodes)}
        return {
            name: {c: axis for c, axis in along.items() if c in own}
            | dict(zip(plan.fields[name].coordinates, self.system.axes[name]))
            for name, own in plan.statement.fields.items()
        }

    @cached_property
    def _placed(self) -> list[list[Interpolation]]:
        return [sensor.on(self._axes) for sensor in self.sensors]

    def _views(self, nodes: Floats) -> dict[str, Floats]:
        """Each field's part of the nodes, by its axes. Writing to a view writes to the nodes."""
        flat, views = nodes.reshape(-1, *nodes.shape[2:]), {}
        for name, axes in self._axes.items():
            marched = self.march and self.march.coordinate in axes
            own = flat[:: int(np.sign(self.steps.widths[0]))] if marched else flat[-1:]
            views[name] = own[:, self.system.columns[name]].reshape(*(axis.size for axis in axes.values()), -1)
        return views

    def __call__(self, solved: Floats, values: Values) -> Floats:
        """The readings, and after them their sensitivities if the path has any, as columns."""
        arrays = self._views(self.at_nodes(solved))
        return np.concatenate([s.read(placed, arrays, values) for s, placed in zip(self.sensors, self._placed)])

    def transposed(self, path: Floats, values: Values, weights: Floats) -> tuple[Floats, Floats]:
        """Takes (readings, columns) of weights to those on the path, and to (columns, unknowns) of direct shares."""
        nodes = self.at_nodes(path[..., None])
        seed = np.zeros((*nodes.shape[:-1], weights.shape[1]))
        arrays, seeds = self._views(nodes), self._views(seed)
        parts = np.split(weights, np.cumsum([len(sensor.observed.rows) for sensor in self.sensors])[:-1])
        direct = [s.transposed(p, arrays, values, part, seeds) for s, p, part in zip(self.sensors, self._placed, parts)]
        return self._from_nodes(seed), np.sum(direct, axis=0)

    @cached_property
    def reaches(self) -> Floats:
        """For each reading, about the share of the steps that lie before it."""
        parts, edges = [], self.steps.edges * np.sign(self.steps.widths[0])
        for observed in (sensor.observed for sensor in self.sensors):
            times = observed.points.get(self.march.coordinate) if self.march else None
            before = len(self.steps) if times is None else np.searchsorted(edges, times * np.sign(self.steps.widths[0]))
            parts.append(np.broadcast_to(before / len(self.steps), len(observed.rows)))
        return np.concatenate(parts)
