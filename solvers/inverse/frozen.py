"""The forward problem on a frozen mesh and frozen steps, where it is exactly differentiable."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from pdsl.compiler.grid.blocks import Block
from pdsl.compiler.grid.forms import Form, initial_forms
from pdsl.compiler.grid.system import System
from pdsl.compiler.point import Point
from pdsl.fields.axes import CellAxis
from pdsl.fields.base import Floats
from pdsl.numerics.polynomials import basis, subdivided
from pdsl.solvers.base import Stalled
from pdsl.solvers.batches.check import MarchCheck, RunCheck
from pdsl.solvers.collocation.meshing import Errors, cell_errors
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.parameter_derivatives import ParameterDerivatives
from pdsl.solvers.inverse.forward_model import Unsolvable, Values
from pdsl.solvers.inverse.observation import ObservationOperator
from pdsl.solvers.inverse.sensors import Sensor
from pdsl.solvers.inverse.steps import RadauSteps
from pdsl.solvers.inverse.tangent_adjoint import Sweep, all_at_once, linearised

_WINDOW_BYTES = 1.5e8
_MOST_BYTES = 1.2e9
_SEED_BYTES = 1.5e8
_CHECKED_VALUES = 100_000  # at once, which bounds the memory of their enclosures
_KEPT_WINDOWS = 3
_NEWTON_STEPS = 9
_ACCURACY = 1e-6
# In forward columns: the cost of a backward one, and of the further Newton step that a path needs without them.
_ADJOINT_COST, _ADJOINT_OVERHEAD = 1.2, 16
_MOST_ADJOINTS = 5000

Kept = dict[int, Sweep]  # by the first step of their windows, so that a backward pass need not factor them again


class Derived:
    """The derivatives of the plan's forms by the unknowns, compiled once for all meshes."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], tuple[ParameterDerivatives, Form]] = {}

    def __call__(self, form: Form) -> tuple[ParameterDerivatives, Form]:
        if (key := (*form.expressions, *form.sites.items())) not in self._made:
            partials = ParameterDerivatives(form.plan.statement, form.expressions)
            self._made[key] = partials, Form(form.plan, partials.expressions, form.sites)
        return self._made[key]


class FrozenDiscretisation:
    def __init__(
        self, level: Level, system: System, steps: RadauSteps, sensors: Sequence[Sensor], derived: Derived
    ) -> None:
        self.level, self.system, self.steps, self.readout = (
            level,
            system,
            steps,
            ObservationOperator(system, steps, sensors),
        )
        self.march = march = system.plan.march
        timed = march and any(form.jacobian_has(march.coordinate) for form, _ in system.layout.forms)
        self.constant = system.linear and not timed
        self.jacobian: Floats | None = None  # of the readings, where it is the same at all values
        self.watched = True  # off where `strides` is stricter than the adaptive pass that chose these steps
        self._derived = derived
        initial = initial_forms(system.plan) if march else ()
        self._initial = [(Block(form, system.mesh, system.columns), name, order) for name, order, form in initial]
        self._fixed_starts: dict[int, Floats] = {}  # by the count of unknowns, where none of them enters
        self._partial_blocks: dict[Block, tuple[ParameterDerivatives, Block]] = {}

    def _partials(self, block: Block, point: Point) -> tuple[ParameterDerivatives, list[Floats]]:
        """The block's derivatives by the unknowns, and their values."""
        if block not in self._partial_blocks:
            partials, form = self._derived(block.form)
            self._partial_blocks[block] = partials, Block(form, self.system.mesh, self.system.columns)
        partials, derived = self._partial_blocks[block]
        return partials, derived.values(point) if partials.expressions else []

    def prefers_adjoints(self, count: int) -> bool:
        """Whether a backward sweep for each reading costs less than a forward one for each of that many unknowns."""
        reaches = self.readout.reaches
        if 8.0 * len(self.steps) * (self.steps.stages + self.steps.depth) * self.system.size * count > _MOST_BYTES:
            return len(reaches) <= _MOST_ADJOINTS
        columns = len(reaches) if all_at_once(self.system, self.steps, self.constant) else reaches.sum()
        return bool(_ADJOINT_COST * columns + _ADJOINT_OVERHEAD < count)

    def solve(self, path: Floats, values: Values, count: int, once: bool = False) -> tuple[Floats, Kept]:
        """Newton's method from `path`, or its first step.

        A last axis holds the new path, then its sensitivities to `count` unknowns, which are all or none.
        """
        steps, size = self.steps, self.system.size
        if 8.0 * path.size * count > _MOST_BYTES:
            raise Stalled(f"The sensitivities of {path.size:,} values to {count} unknowns do not fit in memory.")
        result, kept, parameters = np.empty((*path.shape, 1 + count)), Kept(), _parameters(values)
        path, first = path.copy(), self._start(values, count)
        for window in self._windows(count):
            self.level.task.tick(f"fitting on {size:,} unknowns")
            with _regular():
                sweep, point = self._settle(path, window, first, parameters, once)
                if count:
                    result[window, ..., 1:] = sweep(self._forcing(point, values, count), first[..., 1:], _ACCURACY)
                elif len(kept) < _KEPT_WINDOWS:
                    kept[window.start] = sweep
            result[window, ..., 0] = path[window]
            first = np.tensordot(steps.ends[window][-1], result[window][-1], 1)
        if not np.isfinite(result).all():
            raise Unsolvable("its solution is not finite")
        return result, kept

    def gradients(self, path: Floats, values: Values, weights: Floats, kept: Kept) -> Floats:
        """By adjoints, the derivatives of weighted sums of the readings, as (columns of `weights`, unknowns)."""
        most = max(1, int(_SEED_BYTES / 8 / path.size))
        parts = [weights[:, start : start + most] for start in range(0, weights.shape[1], most)]
        with _regular():
            return np.concatenate([self._backward(path, values, part, kept) for part in parts])

    def _backward(self, path: Floats, values: Values, weights: Floats, kept: Kept) -> Floats:
        steps, system, columns = self.steps, self.system, weights.shape[1]
        seed, total = self.readout.transposed(path, values, weights)
        by_first = np.zeros((steps.depth, system.size, columns))
        for window in reversed(self._windows(0)):
            self.level.task.tick(f"fitting on {system.size:,} unknowns")
            point = steps.point(path, window, _parameters(values))
            sweep = kept.get(window.start) or linearised(system, steps, window, point, self.constant)
            seed[window][-1] += np.tensordot(steps.ends[window][-1].T, by_first, 1)
            by_change, by_first = sweep.transposed(seed[window], _ACCURACY)
            for partials, views, results in self._by_block(by_change.reshape(-1, system.size, columns), point):
                total += partials.contract(views, results, values)
        return total + np.tensordot(by_first, self._start(values, total.shape[1])[..., 1:], ((0, 1), (0, 1)))

    def _windows(self, count: int) -> list[slice]:
        """Runs of steps whose factors and sensitivities can be held at once."""
        size, entries = self.system.size, 500 * (not self.constant) * self.system.mesh.degree
        length = max(1, int(_WINDOW_BYTES / (self.steps.stages * size * (32 * count + 8 * min(size, 1500) + entries))))
        return [slice(start, start + length) for start in range(0, len(self.steps), length)]

    def _settle(
        self, path: Floats, window: slice, first: Floats, parameters: dict[str, Floats], once: bool
    ) -> tuple[Sweep, Point]:
        """Solves one window of the path in place."""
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
        return sweep, point

    def _forcing(self, point: Point, values: Values, count: int) -> Floats:
        forcing = np.zeros((len(point.states[0]), self.system.size, count))
        for partials, views, results in self._by_block(forcing, point):
            partials.add_into(views, results, values)
        return forcing.reshape(-1, self.steps.stages, self.system.size, count)

    def _by_block(
        self, rows: Floats, point: Point
    ) -> Iterator[tuple[ParameterDerivatives, list[Floats], list[Floats]]]:
        """For each block that has unknowns, its views of (stages, rows, columns), and the values of its partials."""
        for block, groups in self.system.blocks:
            partials, results = self._partials(block, point)
            if results:
                views = [rows[:, self.system.rows[group]].reshape(len(rows), *block.shape, -1) for group in groups]
                yield partials, views, results

    def _start(self, values: Values, count: int) -> Floats:
        """The initial state and its sensitivities, as (depth, unknowns, 1 + count)."""
        if count in self._fixed_starts:
            return self._fixed_starts[count]
        start, fixed = np.zeros((self.steps.depth + 1, self.system.size, 1 + count)), bool(count)
        point = Point(list(start[:, None, :, 0]), self.steps.edges[:1], _parameters(values))
        for block, name, order in self._initial:
            own = np.zeros((1, *block.shape, 1 + count))
            own[..., 0] = block.values(point)[0]
            if count:
                partials, results = self._partials(block, point)
                partials.add_into([own[..., 1:]], results, values)
                fixed &= not results
            if count and block.gathers:
                carried = block.linearise(point).apply(list(start[..., 1:].swapaxes(1, 2)))[0]
                own[0, ..., 1:] += np.moveaxis(np.broadcast_to(carried, (count, *block.shape)), 0, -1)
            start[order, self.system.columns[name]] = own.reshape(-1, 1 + count)
        if fixed:
            self._fixed_starts[count] = start[:-1]
        return start[:-1]

    @cached_property
    def _shares(self) -> Floats:
        """A step's share of the span, as a factor on values whose mean square is taken over the steps."""
        return np.sqrt(self.steps.widths / self.steps.widths.mean())[:, None]

    def allowed(self, path: Floats) -> Floats:
        system, stages = self.system, self.steps.stages
        states = (path[:, :stages] + (path[:, stages, None] if self.march else 0)).reshape(-1, system.size)
        means = system.means(states)
        return self.level.allowed(system.norms(states - system.spread(means)), np.abs(means))

    def _tails(self, path: Floats) -> tuple[Floats, Errors]:
        """What each step leaves out, and the square of what each cell does, in units of the allowed error."""
        system, allowed, nodes = self.system, self.allowed(path), self.readout.at_nodes(path)
        by_step = np.zeros(1)
        if self.march:
            unit = CellAxis(np.array([0.0, 1.0]), self.steps.method.nodes)
            tails = unit.tails((nodes - nodes[:, :1]) / system.spread(allowed), 1)[:, 0]
            by_step = np.sqrt(np.add.reduceat(tails * system.shares, system.starts, axis=1).max(axis=1))
        return by_step, cell_errors(system, nodes[:, -1] * self._shares, allowed) if system.plan.grid else {}

    def roughness(self, path: Floats) -> tuple[Floats, float]:
        """What each step leaves out, and what the whole does along its worst axis."""
        by_step, by_cell = self._tails(path)
        if not self.system.plan.grid:
            return by_step, float(by_step.max())
        squares = [np.mean(np.square(by_step * self._shares[:, 0])), *map(np.sum, by_cell.values())]
        return by_step, float(max(squares)) ** 0.5

    def strides(self, check: RunCheck, path: Floats, values: Values) -> bool:
        """Whether the path passes a narrow peak or a pole between its nodes."""
        steps, parameters = self.steps, _parameters(values)
        if not self.march:
            return bool(check.of_states(self.system, steps.point(path, slice(None), parameters)).any())
        start = Point(list(path[0, steps.stages :, None]), steps.edges[:1], parameters)
        watch = MarchCheck(check, self.system, start, steps.edges[0])
        length = max(1, _CHECKED_VALUES // path[0].size)
        for first in range(0, len(steps), length):
            point = steps.point(path, slice(first, first + length), parameters)
            watch.add(point, point.time)
        return bool(watch.flagged().any())

    def split(self, path: Floats, parts: Floats, level: Level) -> tuple["FrozenDiscretisation", Floats]:
        """The track with each step cut into parts, at another level, and the path on it."""
        old, first = self.steps, path[0, self.steps.stages :]
        steps = RadauSteps(subdivided(old.edges, parts), level.stages, old.depth)
        source = np.repeat(np.arange(len(old)), parts.astype(int))
        within = 2 * (steps.times - old.edges[source, None]) / old.widths[source, None] - 1
        values = basis(old.method.nodes, within) @ self.readout.at_nodes(path)[source]
        return FrozenDiscretisation(level, self.system, steps, self.readout.sensors, self._derived), steps.path_through(
            first, values
        )


def _parameters(values: Values) -> dict[str, Floats]:
    return {name: value if callable(value) else np.array([value]) for name, value in values.items()}


@contextmanager
def _regular() -> Iterator[None]:
    try:
        yield
    except np.linalg.LinAlgError:
        raise Unsolvable("its equations are singular") from None
