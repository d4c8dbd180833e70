"""The linear equations that tie a run of frozen steps together, solved forward or, transposed, backward."""

from functools import cache, cached_property
from typing import Protocol

import numpy as np
from scipy import sparse

from pdsl.compiler.grid.jacobian import Jacobian
from pdsl.compiler.grid.system import System
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.linear import DENSE_SIZE, Direct, factor_compressed, factor_dense, factor_sparse
from pdsl.numerics.radau import Radau
from pdsl.solvers.inverse.steps import RadauSteps

_DENSE_STEP = 72  # unknowns of all stages together, up to which every step is inverted in one call
_DENSE_GRID = 1100
_SWEEPS = 25


class Sweep(Protocol):
    def __call__(self, change: Floats, first: Floats, accuracy: float) -> Floats:
        """Maps the residuals' change (steps, stages, unknowns, columns), and the first start's, to the change of the
        path that cancels it, to a relative accuracy."""

    def transposed(self, seed: Floats, accuracy: float) -> tuple[Floats, Floats]:
        """Maps weights on the path to those on the residuals' change and on the first start."""


def linearised(system: System, steps: RadauSteps, window: slice, point: Point, constant: bool) -> Sweep:
    """`constant` says that the Jacobian is the same at every stage of every step. Raises LinAlgError."""
    if constant:
        point = Point([state[:1] for state in point.states], point.time[:1], point.parameters)
    jacobian = system.linearise(point)
    if not all_at_once(system, steps, constant):
        return _InTurn(jacobian, steps, window)
    if system.size * steps.stages <= _DENSE_STEP:
        return _AllAtOnce(*_coupled_inverse(jacobian, steps.weights[window]), steps.ends[window])
    return _AllAtOnce(*_decoupled_inverse(jacobian, steps, window), steps.ends[window])


def all_at_once(system: System, steps: RadauSteps, constant: bool) -> bool:
    return bool(steps.depth) and (system.size * steps.stages <= _DENSE_STEP or (constant and system.size <= DENSE_SIZE))


@cache
class _TransposedRadau(Radau):
    """Decouples the transpose of the stages' matrix, given solvers of the shifted matrices' transposes."""

    def __init__(self, stages: int) -> None:
        super().__init__(stages)
        signs = np.repeat([1.0, -1.0], stages // 2)
        self._to_modes, self._from_modes = (self._from_modes * signs).T, self._to_modes.T * signs


def _decoupled(method: Radau, shifted: Direct) -> Direct:
    """The solver for arrays whose first axis runs over the stages, from that of the shifted matrices."""

    def solve(right: Floats, transposed: bool = False) -> Floats:
        own = _TransposedRadau(method.stages) if transposed else method
        return own.decoupled(lambda b: shifted(b, transposed))(right.reshape(len(right), -1)).reshape(right.shape)

    return solve


def _blocks(jacobian: Jacobian, weights: Floats) -> Floats:
    """Each step's dense matrix, by the rows of the path that `weights` has."""
    (count, orders, stages, _), size = weights.shape, jacobian.system.size
    dense = jacobian.dense().reshape(-1, min(stages, jacobian.batch), orders, size * size)
    full = (weights.transpose(0, 2, 3, 1) @ dense).reshape(count, stages, -1, size, size)
    return full.swapaxes(2, 3).reshape(count, stages * size, -1)


def _inverted(matrices: Floats) -> Direct:
    scales = 1 / np.abs(matrices).max(axis=-1, keepdims=True)
    inverses = np.linalg.inv(matrices * scales) * scales.swapaxes(-1, -2)

    def solve(right: Floats, transposed: bool = False) -> Floats:
        columns = right.reshape(*inverses.shape[:-1], -1)
        return ((inverses.swapaxes(-1, -2) if transposed else inverses) @ columns).reshape(right.shape)

    return solve


def _coupled_inverse(jacobian: Jacobian, weights: Floats) -> tuple[Direct, Floats]:
    """The solver for the increments of all steps, and the matrices by which their starts act on them."""
    full = _blocks(jacobian, weights)
    return _inverted(full[:, :, : full.shape[1]]), full[:, :, full.shape[1] :]


def _decoupled_inverse(jacobian: Jacobian, steps: RadauSteps, window: slice) -> tuple[Direct, Floats]:
    dense = jacobian.dense()[0]
    powers = (steps.method.shifts[:, None] / steps.widths[window])[:, :, None] ** np.arange(len(dense))
    solve = _decoupled(steps.method, _inverted(np.tensordot(powers, dense, 1)))

    def solve_steps(right: Floats, transposed: bool = False) -> Floats:
        by_stage = right.reshape(len(right), steps.stages, -1).swapaxes(0, 1)
        return solve(by_stage, transposed).swapaxes(0, 1).reshape(right.shape)

    return solve_steps, _blocks(jacobian, steps.weights[window, ..., steps.stages :])


class _AllAtOnce:
    """For small systems, whose cost is the count of calls."""

    def __init__(self, solve: Direct, by_starts: Floats, ends: Floats) -> None:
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

    def transposed(self, seed: Floats, accuracy: float) -> tuple[Floats, Floats]:
        (count, depth, rows), (size, columns) = self.ends.shape, seed.shape[2:]
        own, starts = (part.reshape(count, -1, columns) for part in np.split(seed, [rows - depth], axis=1))
        starts = starts + self.carried.swapaxes(1, 2) @ own
        for step in reversed(range(count - 1)):
            starts[step] += self.transfers[step].T @ starts[step + 1]
        passed = np.zeros((count, rows - depth, size * columns))
        passed[:-1] = self.ends[:-1, :, :-depth].swapaxes(1, 2) @ starts[1:].reshape(count - 1, depth, size * columns)
        by_change = -self.solve(own + passed.reshape(own.shape), True)
        return by_change.reshape(count, -1, size, columns), starts[0].reshape(depth, size, columns)


class _InTurn:
    """Each step's stages are decoupled with the Jacobian of its middle one. What that leaves out is iterated away."""

    def __init__(self, jacobian: Jacobian, steps: RadauSteps, window: slice) -> None:
        self.jacobian, self.system, self.steps = jacobian, jacobian.system, steps
        self.weights, self.widths, self.ends = steps.weights[window], steps.widths[window], steps.ends[window]
        self.constant = jacobian.batch == 1
        self.entries = jacobian.entries.reshape(-1, min(steps.stages, jacobian.batch), *jacobian.entries.shape[1:])
        self._solvers: dict[float, Direct] = {}
        self._latest: dict[int, sparse.csc_array] = {}

    def __call__(self, change: Floats, first: Floats, accuracy: float) -> Floats:
        stages = self.steps.stages
        result = np.zeros((len(change), stages + len(first), *change.shape[2:]))
        for step, moved in enumerate(result):
            moved[stages:] = first
            self._cancel(step, change[step], moved, accuracy, False)
            first = np.tensordot(self.ends[step], moved, 1)
        return result

    def transposed(self, seed: Floats, accuracy: float) -> tuple[Floats, Floats]:
        stages = self.steps.stages
        by_change, by_first = np.zeros(seed[:, :stages].shape), np.zeros(seed[0, stages:].shape)
        for step in reversed(range(len(seed))):
            # A reading feels nothing that comes after it.
            live = np.flatnonzero(seed[step].any(axis=(0, 1)) | by_first.any(axis=(0, 1)))
            if not len(live):
                continue
            own = seed[step][..., live] + np.tensordot(self.ends[step].T, by_first[..., live], 1)
            found = np.zeros(own[:stages].shape)
            self._cancel(step, own[:stages], found, accuracy, True)
            by_change[step][..., live] = found
            if self.steps.depth:
                by_first[..., live] = own[stages:] + self._apply_transposed(step, found, slice(stages, None))
        return by_change, by_first

    def _cancel(self, step: int, right: Floats, found: Floats, accuracy: float, transposed: bool) -> None:
        """Sets the stages of `found` so that the step's matrix, or its transpose, takes it to minus `right`."""
        stages, sizes = self.steps.stages, [np.inf]

        def correct(solve: Direct) -> Floats:
            left = right
            if found.any():
                left = right + (
                    self._apply_transposed(step, found, slice(stages)) if transposed else self._apply(step, found)
                )
            correction = solve(left, transposed)
            found[:stages] -= correction
            return correction

        while True:
            correction = correct(self._solver(step))
            if self.constant:
                return
            sizes.append(float(np.max(_peaks(correction) / (_peaks(found[: stages + 1]) + 1e-300))))
            if not sizes[-1] > accuracy:
                return
            if len(sizes) > _SWEEPS or (len(sizes) > 3 and sizes[-1] > 0.7 * sizes[-2]):
                self._solvers[step] = self._coupled(step)
                correct(self._solvers[step])
                return

    @cached_property
    def _layout(self) -> tuple[np.ndarray, np.ndarray]:
        """Compressed columns for one step's entries, taken order by order and stage by stage."""
        pattern, size, (stages, orders) = self.jacobian.pattern, self.system.size, self.entries.shape[1:3]
        rows = np.tile(np.add.outer(size * np.arange(stages), pattern.rows).ravel(), orders)
        return rows, np.append(0, np.cumsum(np.tile(np.bincount(pattern.columns, minlength=size), stages * orders)))

    def _matrix(self, step: int) -> sparse.csc_array:
        """Only the latest step's is kept."""
        if step not in self._latest:
            rows, pointers = self._layout
            shape = (self.entries.shape[1] * self.system.size, len(pointers) - 1)
            entries = self.entries[step].swapaxes(0, 1).ravel()
            self._latest = {step: sparse.csc_array((entries, rows, pointers), shape=shape)}
        return self._latest[step]

    def _apply(self, step: int, moved: Floats) -> Floats:
        stages, shape = self.steps.stages, moved.shape[1:]
        if self.constant:  # only the start has moved, and only its own order and those above it feel that
            depth = self.steps.depth
            padded = np.zeros((depth + 1, shape[0], depth + 1, depth, shape[1]))
            padded[np.arange(depth + 1), :, np.arange(depth + 1)] = moved[stages:].swapaxes(0, 1)
            products = self._matrix(0) @ padded.reshape((depth + 1) * shape[0], -1)
            weights = self.weights[step, :, :, stages:].swapaxes(0, 1).reshape(stages, -1)
            return (weights @ products.reshape(shape[0], -1, shape[1])).swapaxes(0, 1)
        states = self.weights[step] @ moved.reshape(len(moved), -1)
        return (self._matrix(step) @ states.reshape(-1, shape[1])).reshape(stages, *shape)

    def _apply_transposed(self, step: int, by_change: Floats, rows: slice) -> Floats:
        """What the residuals' weights become for these rows of the path."""
        weights, (size, columns) = self.weights[step, :, :, rows], by_change.shape[1:]
        if self.constant:
            orders = len(weights)
            mixed = np.tensordot(weights, by_change, (1, 0)).transpose(2, 0, 1, 3).reshape(size, -1)
            products = (self._matrix(0).T @ mixed).reshape(orders, size, orders, -1, columns)
            return np.einsum("onorc->rnc", products)
        products = self._matrix(step).T @ by_change.reshape(-1, columns)
        return np.tensordot(weights, products.reshape(*weights.shape[:2], size, columns), ((0, 1), (0, 1)))

    def _solver(self, step: int) -> Direct:
        key = float(f"{self.widths[step]:.12e}") if self.constant else step
        if key not in self._solvers:
            entries = self.entries[0, 0] if self.constant else self.entries[step, self.steps.stages // 2]
            if not self.steps.depth:
                return self._solvers.setdefault(key, self._factored(entries))
            powers = (self.steps.method.shifts / self.widths[step])[:, None] ** np.arange(len(entries))
            self._solvers[key] = _decoupled(self.steps.method, self._factored(powers @ entries))
        return self._solvers[key]

    def _factored(self, values: Floats) -> Direct:
        pattern, size = self.jacobian.pattern, self.system.size
        if size > (_DENSE_GRID if len(self.system.plan.grid) > 1 else 100):
            return factor_sparse(pattern.rows, pattern.columns, values, size, self.system.partners)
        matrices = np.zeros((len(values), size, size), values.dtype)
        matrices[:, pattern.rows, pattern.columns] = values
        return factor_dense(matrices)

    def _coupled(self, step: int) -> Direct:
        stages = self.steps.stages
        spread = sparse.kron(self.weights[step, :, :, :stages].reshape(-1, stages), sparse.eye_array(self.system.size))
        matrix = self._matrix(step) @ spread
        scales = 1 / abs(matrix).sum(axis=1)
        return factor_compressed(sparse.csc_array(sparse.diags_array(scales) @ matrix), scales)


def _peaks(values: Floats) -> Floats:
    return np.abs(values).max(axis=(0, 1))
