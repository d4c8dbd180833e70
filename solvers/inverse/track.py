"""The forward problem on a frozen mesh and frozen steps, where it is exactly differentiable."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pdsl.compiler.breaks import breaks
from pdsl.compiler.grid.blocks import Block, Point
from pdsl.compiler.grid.forms import Form, initial_forms
from pdsl.compiler.grid.system import System
from pdsl.fields.axes import Axis, CellAxis
from pdsl.fields.base import Floats
from pdsl.solvers.base import Stalled
from pdsl.solvers.inverse.model import Unsolvable, Values, flattened
from pdsl.solvers.inverse.partials import Partials
from pdsl.solvers.inverse.sensors import Sensor
from pdsl.solvers.inverse.steps import Steps, linearised
from pdsl.solvers.reference.level import Level
from pdsl.solvers.reference.meshing import cell_errors

_WINDOW_BYTES = 1.5e8
_MOST_BYTES = 1.2e9
_NEWTON_STEPS = 9


class Derived:
    """The derivatives of the plan's forms by the unknowns, compiled once for all meshes."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], tuple[Partials, Form]] = {}

    def __call__(self, form: Form) -> tuple[Partials, Form]:
        if (key := (*form.expressions, *form.sites.items())) not in self._made:
            partials = Partials(form.plan.statement, form.expressions)
            self._made[key] = partials, Form(form.plan, partials.expressions, form.sites)
        return self._made[key]


class Track:
    def __init__(self, level: Level, system: System, steps: Steps, sensors: Sequence[Sensor], derived: Derived) -> None:
        self.level, self.system, self.steps, self.sensors = level, system, steps, sensors
        self.march = march = system.plan.march
        timed = march and any(form.jacobian_has(march.coordinate) for form, _ in system.layout.forms)
        self.constant = system.linear and not timed

        def with_partials(block: Block) -> tuple[Block, Partials, Block]:
            partials, form = derived(block.form)
            return block, partials, Block(form, system.mesh, system.columns)

        self._blocks = [(*with_partials(block), groups) for block, groups in system.blocks]
        self._initial = [
            (*with_partials(Block(form, system.mesh, system.columns)), name, order)
            for name, order, form in (initial_forms(system.plan) if march else ())
        ]

    def solve(self, path: Floats, values: Values, once: bool = False) -> Floats:
        """Newton's method from `path`, or its first step. A last axis holds the new path, then its sensitivities."""
        steps, size, count = self.steps, self.system.size, len(flattened(values))
        if 8.0 * path.size * count > _MOST_BYTES:
            raise Stalled(f"The sensitivities of {path.size:,} values to {count} unknowns do not fit in memory.")
        parameters = {name: value if callable(value) else np.array([value]) for name, value in values.items()}
        result = np.empty((*path.shape, 1 + count))
        path, first = path.copy(), self._start(parameters, values, count)
        each = (
            steps.stages
            * size
            * (32 * count + 8 * min(size, 1500) + 500 * (not self.constant) * self.system.mesh.degree)
        )
        length = max(1, int(_WINDOW_BYTES / each))
        try:
            for window in (slice(start, start + length) for start in range(0, len(steps), length)):
                self.level.task.tick(f"fitting on {size:,} unknowns")
                result[window, ..., 1:] = self._window(path, window, first, parameters, values, once)
                result[window, ..., 0] = path[window]
                first = np.tensordot(steps.ends[window][-1], result[window][-1], 1)
        except np.linalg.LinAlgError:
            raise Unsolvable("its equations are singular") from None
        if not np.isfinite(result).all():
            raise Unsolvable("its solution is not finite")
        return result

    def _window(
        self, path: Floats, window: slice, first: Floats, parameters: dict[str, Floats], values: Values, once: bool
    ) -> Floats:
        steps, system, sizes = self.steps, self.system, [np.inf]
        shape = (-1, steps.stages, system.size)
        point = steps.point(path, window, parameters)
        allowed = None if system.linear or once else self.allowed(path) * 0.03 / self.level.target**0.5
        while True:
            sweep = linearised(system, steps, window, point, self.constant)
            gap = first[..., :1] - path[window.start, steps.stages :, :, None]
            change = sweep(system.residual(point).reshape(*shape, 1), gap, 1e-8 if system.linear else 1e-4)[..., 0]
            path[window] += change
            if not once:
                point = steps.point(path, window, parameters)
            if allowed is None:
                break
            moved = change[:, : steps.stages] + (change[:, steps.stages, None] if steps.depth else 0)
            sizes.append(float(np.max(system.norms(moved.reshape(-1, system.size)) / allowed)))
            if sizes[-1] <= 1:
                break
            if not np.isfinite(sizes[-1]) or len(sizes) > _NEWTON_STEPS or (len(sizes) > 3 and sizes[-1] > sizes[-2]):
                raise Unsolvable("Newton's method did not converge")
            allowed = np.maximum(allowed, self.allowed(path) * 0.03 / self.level.target**0.5 * (len(sizes) == 2))
        forcing = np.zeros((len(point.states[0]), system.size, first.shape[2] - 1))
        for block, partials, derived, groups in self._blocks:
            if partials.expressions:
                views = [forcing[:, system.rows[group]].reshape(len(forcing), *block.shape, -1) for group in groups]
                partials.add_into(views, derived.values(point), values)
        return sweep(forcing.reshape(*shape, forcing.shape[2]), first[..., 1:], 1e-6)

    def _start(self, parameters: dict[str, Floats], values: Values, count: int) -> Floats:
        """The initial state and its sensitivities, as (depth, unknowns, 1 + count)."""
        start = np.zeros((self.steps.depth + 1, self.system.size, 1 + count))
        point = Point(list(start[:, None, :, 0]), self.steps.edges[:1], parameters)
        for block, partials, derived, name, order in self._initial:
            own = np.zeros((1, *block.shape, 1 + count))
            own[..., 0] = block.values(point)[0]
            if partials.expressions:
                partials.add_into([own[..., 1:]], derived.values(point), values)
            if block.gathers:
                carried = block.linearise(point).apply(list(start[..., 1:].swapaxes(1, 2)))[0]
                own[0, ..., 1:] += np.moveaxis(np.broadcast_to(carried, (count, *block.shape)), 0, -1)
            start[order, self.system.columns[name]] = own.reshape(-1, 1 + count)
        return start[:-1]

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
    def _placed(self) -> list[list]:  # type: ignore[type-arg]
        return [sensor.on(self._axes) for sensor in self.sensors]

    def read(self, solved: Floats, values: Values) -> Floats:
        """The readings, and after them their sensitivities, as columns."""
        nodes = self.at_nodes(solved).reshape(-1, *solved.shape[2:])
        arrays = {}
        for name, axes in self._axes.items():
            marched = self.march and self.march.coordinate in axes
            own = nodes[:: int(np.sign(self.steps.widths[0]))] if marched else nodes[-1:]
            arrays[name] = own[:, self.system.columns[name]].reshape(*(axis.size for axis in axes.values()), -1)
        return np.concatenate([s.read(placed, arrays, values) for s, placed in zip(self.sensors, self._placed)])

    @cached_property
    def _shares(self) -> Floats:
        """A step's share of the span, as a factor on values whose mean square is taken over the steps."""
        return np.sqrt(self.steps.widths / self.steps.widths.mean())[:, None]

    def allowed(self, path: Floats) -> Floats:
        system, stages = self.system, self.steps.stages
        states = (path[:, :stages] + (path[:, stages, None] if self.march else 0)).reshape(-1, system.size)
        means = system.means(states)
        return self.level.allowed(system.norms(states - system.spread(means)), np.abs(means))

    def roughness(self, path: Floats) -> tuple[Floats, float]:
        """What each step leaves out, and what the whole does along its worst axis, in units of the allowed error."""
        system, allowed, nodes = self.system, self.allowed(path), self.at_nodes(path)
        by_step, worst = np.zeros(1), 0.0
        if self.march:
            unit = CellAxis(np.array([0.0, 1.0]), self.steps.method.nodes)
            tails = unit.tails((nodes - nodes[:, :1]) / system.spread(allowed), 1)[:, 0]
            by_step = np.sqrt(np.add.reduceat(tails * system.shares, system.starts, axis=1).max(axis=1))
            worst = float(np.sqrt(np.mean(np.square(by_step * self._shares[:, 0]))))
        if not system.plan.grid:
            return by_step, float(by_step.max())
        errors = cell_errors(system, nodes[:, -1] * self._shares, allowed)
        return by_step, max(worst, *(float(shares.sum()) ** 0.5 for shares in errors.values()))
