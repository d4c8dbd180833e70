"""Frozen Radau steps, and the linear equations that tie a run of them together.

A path is an array (steps, stages + depth, unknowns): each step's increments, then the state that it starts from and
that state's lower derivatives. A steady problem is one step of one stage, with no start.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from pdsl.compiler.breaks import nudge
from pdsl.compiler.grid.blocks import Point
from pdsl.compiler.grid.jacobian import Jacobian
from pdsl.compiler.grid.system import System
from pdsl.fields.base import Floats
from pdsl.numerics.linear import DENSE_SIZE, Solve, factor_dense, factor_sparse
from pdsl.numerics.radau import radau

_DENSE_STEP = 72  # unknowns of all stages together, up to which every step is inverted in one call
_DENSE_GRID = 1100
_SWEEPS = 25

Sweep = Callable[[Floats, Floats, float], Floats]
"""Maps the residuals' change (steps, stages, unknowns, columns), and the first start's, to the change of the path
that cancels it, to a relative accuracy."""


class Steps:
    def __init__(self, times: Floats | None = None, stages: int = 1, depth: int = 0) -> None:
        self.edges, self.stages, self.depth = np.array([0.0, 1.0]) if times is None else times, stages, depth
        self.widths = np.diff(self.edges)
        self.weights, self.times = np.ones((1, 1, 1, 1)), np.zeros((1, 1))
        if depth:
            self.method, units = radau(stages), np.eye(stages + depth)
            unit_step = np.array(self.method.states(list(units[stages:]), units[:stages], 1.0))
            powers = np.append(np.zeros(stages), np.arange(depth)) - np.arange(depth + 1)[:, None, None]
            self.weights = unit_step * self.widths[:, None, None, None] ** powers  # step, order, stage, row of the path
            self.times = self.edges[:-1, None] + self.widths[:, None] * self.method.fractions
            hair = np.minimum(nudge(self.edges[0], self.edges[-1]), np.abs(self.widths) / 100)
            self.times[:, -1] -= hair * np.sign(self.widths)  # so that a step sees its own side of a break
        self.ends = self.weights[:, :depth, -1]

    def __len__(self) -> int:
        return len(self.widths)

    def point(self, path: Floats, window: slice, parameters: dict[str, Floats]) -> Point:
        states = self.weights[window].swapaxes(0, 1) @ path[window]
        return Point(list(states.reshape(len(states), -1, path.shape[2])), self.times[window].ravel(), parameters)

    def path_through(self, first: Floats, values: Floats) -> Floats:
        """From the first start, as (depth, unknowns), and the values at the stages."""
        path = np.zeros((len(self), self.stages + self.depth, values.shape[2]))
        path[0, self.stages :], path[1:, self.stages] = first, values[:-1, -1]
        path[:, : self.stages] = values - path[:, self.stages, None]
        for _ in range(self.depth - 1):
            path[1:, self.stages + 1 :] = (self.ends @ path)[:-1, 1:]
        return path


def linearised(system: System, steps: Steps, window: slice, point: Point, constant: bool) -> Sweep:
    """`constant` says that the Jacobian is the same at every stage of every step. Raises LinAlgError."""
    if constant:
        point = Point([state[:1] for state in point.states], point.time[:1], point.parameters)
    jacobian = Jacobian(system, point)
    if steps.depth and system.size * steps.stages <= _DENSE_STEP:
        return _AllAtOnce(*_coupled_inverse(jacobian, steps.weights[window]), steps.ends[window])
    if steps.depth and constant and system.size <= DENSE_SIZE:
        return _AllAtOnce(*_decoupled_inverse(jacobian, steps, window), steps.ends[window])
    return _InTurn(jacobian, steps, window)


def _blocks(jacobian: Jacobian, weights: Floats) -> Floats:
    """Each step's dense matrix, by the rows of the path that `weights` has."""
    (count, orders, stages, _), size = weights.shape, jacobian.system.size
    dense = jacobian.dense().reshape(-1, min(stages, jacobian.batch), orders, size * size)
    full = (weights.transpose(0, 2, 3, 1) @ dense).reshape(count, stages, -1, size, size)
    return full.swapaxes(2, 3).reshape(count, stages * size, -1)


def _inverses(matrices: Floats) -> Floats:
    scales = 1 / np.abs(matrices).max(axis=-1, keepdims=True)
    return np.linalg.inv(matrices * scales) * scales.swapaxes(-1, -2)


def _coupled_inverse(jacobian: Jacobian, weights: Floats) -> tuple[Solve, Floats]:
    """The solver for the increments of all steps, and the matrices by which their starts act on them."""
    full = _blocks(jacobian, weights)
    return _inverses(full[:, :, : full.shape[1]]).__matmul__, full[:, :, full.shape[1] :]


def _decoupled_inverse(jacobian: Jacobian, steps: Steps, window: slice) -> tuple[Solve, Floats]:
    dense = jacobian.dense()[0]
    powers = (steps.method.shifts[:, None] / steps.widths[window])[:, :, None] ** np.arange(len(dense))
    inverses = _inverses(np.tensordot(powers, dense, 1))
    solve = steps.method.decoupled(lambda b: (inverses @ b.reshape(*inverses.shape[:3], -1)).reshape(b.shape))

    def solve_steps(right: Floats) -> Floats:
        by_stage = right.reshape(len(right), steps.stages, -1).swapaxes(0, 1)
        return solve(by_stage.reshape(steps.stages, -1)).reshape(by_stage.shape).swapaxes(0, 1).reshape(right.shape)

    return solve_steps, _blocks(jacobian, steps.weights[window, ..., steps.stages :])


class _AllAtOnce:
    """For small systems, whose cost is the count of calls."""

    def __init__(self, solve: Solve, by_starts: Floats, ends: Floats) -> None:
        self.solve, self.ends, self.carried = solve, ends, -solve(by_starts)
        count, _, width = by_starts.shape
        self.transfers = self._at_ends(self.carried, np.broadcast_to(np.eye(width), (count, width, width)))

    def _at_ends(self, increments: Floats, starts: Floats) -> Floats:
        rows = np.concatenate([increments, starts], 1).reshape(len(starts), self.ends.shape[2], -1)
        return (self.ends @ rows).reshape(starts.shape)

    def __call__(self, change: Floats, first: Floats, accuracy: float) -> Floats:
        count, _, size, columns = change.shape
        own = -self.solve(change.reshape(count, -1, columns))
        starts = np.zeros((count, len(first) * size, columns))
        gains = self._at_ends(own, starts)
        start = starts[0] = first.reshape(-1, columns)
        for step in range(count - 1):
            start = starts[step + 1] = self.transfers[step] @ start + gains[step]
        return np.concatenate([own + self.carried @ starts, starts], 1).reshape(count, -1, size, columns)


class _InTurn:
    """Each step's stages are decoupled with the Jacobian of its middle one. What that leaves out is iterated away."""

    def __init__(self, jacobian: Jacobian, steps: Steps, window: slice) -> None:
        self.jacobian, self.system, self.steps = jacobian, jacobian.system, steps
        self.weights, self.widths, self.ends = steps.weights[window], steps.widths[window], steps.ends[window]
        self.constant = jacobian.batch == 1
        self.entries = jacobian.entries.reshape(-1, min(steps.stages, jacobian.batch), *jacobian.entries.shape[1:])
        self._solvers: dict[float, Solve] = {}

    def __call__(self, change: Floats, first: Floats, accuracy: float) -> Floats:
        stages = self.steps.stages
        result = np.zeros((len(change), stages + len(first), *change.shape[2:]))
        for step, moved in enumerate(result):
            moved[stages:] = first
            solve, sizes = self._solver(step), [np.inf]
            while True:
                correction = solve(change[step] + self._apply(step, moved) if len(first) else change[step])
                moved[:stages] -= correction
                if self.constant:
                    break
                sizes.append(float(np.max(_peaks(correction) / (_peaks(moved[: stages + 1]) + 1e-300))))
                if not sizes[-1] > accuracy:
                    break
                if len(sizes) > _SWEEPS or (len(sizes) > 3 and sizes[-1] > 0.7 * sizes[-2]):
                    self._solvers[step] = solve = self._coupled(step)
                    moved[:stages] -= solve(change[step] + self._apply(step, moved))
                    break
            first = np.tensordot(self.ends[step], moved, 1)
        return result

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray]:
        """Compressed columns for one step's entries, taken order by order and stage by stage."""
        pattern, size, (stages, orders) = self.jacobian.pattern, self.system.size, self.entries.shape[1:3]
        rows = np.tile(np.add.outer(size * np.arange(stages), pattern.rows).ravel(), orders)
        return rows, np.append(0, np.cumsum(np.tile(np.bincount(pattern.columns, minlength=size), stages * orders)))

    def _matrix(self, step: int) -> sparse.csc_array:
        rows, pointers = self._layout
        shape = (self.entries.shape[1] * self.system.size, len(pointers) - 1)
        return sparse.csc_array((self.entries[step].swapaxes(0, 1).ravel(), rows, pointers), shape=shape)

    @cached_property
    def _constant_matrix(self) -> sparse.csc_array:
        return self._matrix(0)

    def _apply(self, step: int, moved: Floats) -> Floats:
        stages, shape = self.steps.stages, moved.shape[1:]
        if self.constant:  # only the start has moved, and only its own order and those above it feel that
            depth = self.steps.depth
            padded = np.zeros((depth + 1, shape[0], depth + 1, depth, shape[1]))
            padded[np.arange(depth + 1), :, np.arange(depth + 1)] = moved[stages:].swapaxes(0, 1)
            products = self._constant_matrix @ padded.reshape((depth + 1) * shape[0], -1)
            weights = self.weights[step, :, :, stages:].swapaxes(0, 1).reshape(stages, -1)
            return (weights @ products.reshape(shape[0], -1, shape[1])).swapaxes(0, 1)
        states = self.weights[step] @ moved.reshape(len(moved), -1)
        return (self._matrix(step) @ states.reshape(-1, shape[1])).reshape(stages, *shape)

    def _solver(self, step: int) -> Solve:
        key = float(f"{self.widths[step]:.12e}") if self.constant else step
        if key not in self._solvers:
            entries = self.entries[0, 0] if self.constant else self.entries[step, self.steps.stages // 2]
            if not self.steps.depth:
                return self._solvers.setdefault(key, self._factored(entries))
            powers = (self.steps.method.shifts / self.widths[step])[:, None] ** np.arange(len(entries))
            shifted, size = self._factored(powers @ entries), self.system.size
            solve = self.steps.method.decoupled(lambda b: shifted(b.reshape(len(b), size, -1)).reshape(b.shape))
            self._solvers[key] = lambda right: solve(right.reshape(len(right), -1)).reshape(right.shape)
        return self._solvers[key]

    def _factored(self, values: Floats) -> Solve:
        pattern, size = self.jacobian.pattern, self.system.size
        if size > (_DENSE_GRID if len(self.system.plan.grid) > 1 else 100):
            return factor_sparse(pattern.rows, pattern.columns, values, size, self.system.partners)
        matrices = np.zeros((len(values), size, size), values.dtype)
        matrices[:, pattern.rows, pattern.columns] = values
        return factor_dense(matrices)

    def _coupled(self, step: int) -> Solve:
        stages = self.steps.stages
        spread = sparse.kron(self.weights[step, :, :, :stages].reshape(-1, stages), sparse.eye_array(self.system.size))
        matrix = self._matrix(step) @ spread
        scales = 1 / abs(matrix).sum(axis=1)
        try:
            factors = splu(sparse.csc_array(sparse.diags_array(scales) @ matrix))
        except RuntimeError as error:
            raise np.linalg.LinAlgError(str(error)) from None
        return lambda right: factors.solve(right.reshape(len(scales), -1) * scales[:, None]).reshape(right.shape)


def _peaks(values: Floats) -> Floats:
    return np.abs(values).max(axis=(0, 1))
