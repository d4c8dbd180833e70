"""Tangent and adjoint solves: the linearised equations of a run of Radau steps, solved forward or transposed.

Differentiating the steps as they were taken makes both exact for the discrete problem, and each other's transpose:
Sandu, On the properties of Runge-Kutta discrete adjoints, Lecture Notes in Computer Science 3994 (Springer, 2006).
Small systems are condensed, all steps at once. Larger ones go step by step, with sparse factors.

A path is the discrete solution, as (steps, stages + depth, unknowns). A step's rows are its increments, which are the
stage values less the starting state, and then its start: that state and its derivatives in time. The depth is the order
in time, and zero if steady. A window is a slice of steps. A `Point` is a batch of states, not a place, and a `Level`
holds a solve's settings. A name such as `on_start` holds adjoint weights, a scalar's derivatives by that quantity. A
`Direct` solves with a matrix or its transpose. To decouple the stages is to diagonalise Radau's matrix, which leaves
one shifted system, the sum of shiftʲ ∂F/∂y⁽ʲ⁾, for each eigenvalue.
"""

from contextlib import suppress
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import sparse

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.linear import Direct, KrylovFailure, Solve, factor_compressed, factor_dense
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.linear_solver import LinearSolver
from pdsl.solvers.discretisation.linearisation import Linearisation
from pdsl.solvers.transient.condensed_steps import CondensedSteps, decoupled, is_condensed
from pdsl.solvers.transient.given_steps import RadauSteps

# With the many right-hand sides of a fit, dense factors are quicker up to the first size, or up to the second if the
# rows have so many entries that sparse ones would fill in.
_ALWAYS_DENSE = 100
_LARGEST_DENSE = 1100
_FULL_ROW = 40

# Unknowns of a steady problem, beyond which general sparse factors cost more than the discretisation's own solver,
_LARGE = 50_000
# or in three dimensions, where factors fill in far more,
_LARGE_IN_SPACE = 3000
_FEW_COLUMNS = 16  # as long as that has only so many right-hand sides

# Iterating away the change of the Jacobian within a step. If that is slow, the step's whole matrix is factored.
_MOST_CORRECTIONS = 24
_TRANSIENT_CORRECTIONS = 2
_SLOW_CONTRACTION = 0.7


class LinearisedSteps(Protocol):
    """The derivative of some steps' equations by their path. Arrays have a last axis of independent columns."""

    def tangent(self, forcing: Floats, start: Floats, accuracy: float) -> Floats:
        """The change of the path that cancels a change of the residuals, to a relative accuracy.

        `forcing` is that change, as (steps, stages, unknowns, columns), and `start` is that of the first step's start.
        """

    def adjoint(self, weights: Floats, accuracy: float) -> tuple[Floats, Floats]:
        """The transpose: takes weights on the path to those on the forcing and on the start."""


def linearised(level: Level, system: Discretisation, steps: RadauSteps, window: slice, point: Point) -> LinearisedSteps:
    """The linearised equations of the steps in the window, with the solver that suits their size.

    `point` holds the states at all their stages. Raises LinAlgError.
    """
    jacobian = system.linearise(point.member(0) if system.has_constant_jacobian else point)
    if not steps.depth and system.size > (_LARGE_IN_SPACE if len(system.plan.grid) > 2 else _LARGE):
        return _LargeSteadyState(level, jacobian, point.states[0])
    if not is_condensed(system, steps, window):
        return _SequentialSteps(jacobian, steps, window)
    return CondensedSteps(jacobian, steps, window)


class _SequentialSteps:
    """Solves the linearised steps one after another, for systems too large to condense.

    Each step's stages are decoupled with the Jacobian of its middle one. What that leaves out is iterated away.
    """

    def __init__(self, jacobian: Linearisation, steps: RadauSteps, window: slice) -> None:
        """`jacobian` holds the equations' derivatives at every stage of the `window` of `steps`, or only one if they
        are constant. `steps.weights` take a step's rows of the path to each derivative in time at each stage.
        """
        self._jacobian = jacobian
        self._size = jacobian.system.size
        self._steps = steps
        self._weights = steps.weights[window]
        self._widths = steps.widths[window]
        self._end_weights = steps.end_weights[window]
        self._is_constant = jacobian.batch == 1
        # As (step, stage, order in time, entry). A constant Jacobian has one step of one stage.
        self._entries = jacobian.entries.reshape(-1, min(steps.stages, jacobian.batch), *jacobian.entries.shape[1:])
        self._solvers: dict[float, Direct] = {}  # by step, or by width where steps of one width share a matrix
        self._latest_matrix: dict[int, sparse.csc_array] = {}

    def tangent(self, forcing: Floats, start: Floats, accuracy: float) -> Floats:
        """The change of the path that cancels `forcing`, with each step's end as the next one's start."""
        stages = self._steps.stages
        change = np.zeros((len(forcing), stages + len(start), *forcing.shape[2:]))
        for step, own in enumerate(change):
            own[stages:] = start
            self._cancel(step, forcing[step], own, accuracy, transposed=False)
            start = np.tensordot(self._end_weights[step], own, 1)
        return change

    def adjoint(self, weights: Floats, accuracy: float) -> tuple[Floats, Floats]:
        """The transpose of `tangent`, from the last step to the first."""
        stages = self._steps.stages
        on_forcing = np.zeros(weights[:, :stages].shape)
        on_start = np.zeros(weights[0, stages:].shape)
        for step in reversed(range(len(weights))):
            # A reading feels nothing that comes after it, so its column is left out until its own step.
            live = np.flatnonzero(weights[step].any(axis=(0, 1)) | on_start.any(axis=(0, 1)))
            if not len(live):
                continue
            own = weights[step][..., live] + np.tensordot(self._end_weights[step].T, on_start[..., live], 1)
            found = np.zeros(own[:stages].shape)
            self._cancel(step, own[:stages], found, accuracy, transposed=True)
            on_forcing[step][..., live] = found
            if self._steps.depth:
                on_start[..., live] = own[stages:] + self._transposed_product(step, found, slice(stages, None))
        return on_forcing, on_start

    def _cancel(self, step: int, right: Floats, found: Floats, accuracy: float, transposed: bool) -> None:
        """Sets the stages of `found` so that the step's matrix, or its transpose, takes it to minus `right`.

        This is iterative refinement, with the decoupled stages as the approximate inverse.
        """
        stages = self._steps.stages

        def correct(solve: Direct) -> Floats:
            """Corrects `found` in place by an approximate solve for its defect, and returns the correction."""
            defect = right
            if found.any() and transposed:
                defect = right + self._transposed_product(step, found, slice(stages))
            elif found.any():
                defect = right + self._product(step, found)
            correction: Floats = solve(defect, transposed)
            found[:stages] -= correction
            return correction

        previous = np.inf
        for count in range(_MOST_CORRECTIONS + 1):
            correction = correct(self._solver(step))
            if self._is_constant:
                return
            size = float(np.max(_peaks(correction) / (_peaks(found[: stages + 1]) + np.finfo(float).tiny)))
            if not size > accuracy:
                return
            if count >= _TRANSIENT_CORRECTIONS and size > _SLOW_CONTRACTION * previous:
                break
            previous = size
        self._solvers[step] = self._coupled_solver(step)
        correct(self._solvers[step])

    @cached_property
    def _compressed_columns(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows and the column pointers of `_matrix`, for entries taken order by order and stage by stage."""
        rows, columns = self._jacobian.places
        stages, orders = self._entries.shape[1:3]
        all_rows = np.tile(np.add.outer(self._size * np.arange(stages), rows).ravel(), orders)
        counts = np.tile(np.bincount(columns, minlength=self._size), stages * orders)
        return all_rows, np.append(0, np.cumsum(counts))

    def _matrix(self, step: int) -> sparse.csc_array:
        """A step's sparse Jacobian, from the states as (order in time, stage, unknown) to the stages' residuals.

        Only the latest is kept.
        """
        if step not in self._latest_matrix:
            rows, pointers = self._compressed_columns
            shape = (self._entries.shape[1] * self._size, len(pointers) - 1)
            entries = self._entries[step].swapaxes(0, 1).ravel()
            self._latest_matrix = {step: sparse.csc_array((entries, rows, pointers), shape=shape)}
        return self._latest_matrix[step]

    def _product(self, step: int, change: Floats) -> Floats:
        """The change of a step's residuals, for a change of its rows of the path."""
        stages, depth = self._steps.stages, self._steps.depth
        size, columns = change.shape[1:]
        if not self._is_constant:
            states = self._weights[step] @ change.reshape(len(change), -1)
            return np.asarray(self._matrix(step) @ states.reshape(-1, columns)).reshape(stages, size, columns)
        # No correction follows the first, so only the start has moved. Each order's matrix is applied to that alone,
        # side by side, and the products are then weighted for each stage.
        orders = np.arange(depth + 1)
        padded = np.zeros((depth + 1, size, depth + 1, depth, columns))
        padded[orders, :, orders] = change[stages:].swapaxes(0, 1)
        products = self._matrix(0) @ padded.reshape((depth + 1) * size, -1)
        weights = self._weights[step, :, :, stages:].swapaxes(0, 1).reshape(stages, -1)
        return np.asarray(weights @ products.reshape(size, -1, columns)).swapaxes(0, 1)

    def _transposed_product(self, step: int, on_residuals: Floats, rows: slice) -> Floats:
        """What weights on a step's residuals become for these rows of the path."""
        weights = self._weights[step, :, :, rows]
        orders, stages = weights.shape[:2]
        size, columns = on_residuals.shape[1:]
        if not self._is_constant:
            products = self._matrix(step).T @ on_residuals.reshape(-1, columns)
            return np.tensordot(weights, products.reshape(orders, stages, size, columns), ((0, 1), (0, 1)))
        # The stages are summed first. Of the products, each order's matrix counts only with that order's sums.
        sums = np.tensordot(weights, on_residuals, (1, 0)).transpose(2, 0, 1, 3).reshape(size, -1)
        products = (self._matrix(0).T @ sums).reshape(orders, size, orders, -1, columns)
        return np.asarray(np.einsum("onorc->rnc", products))

    def _solver(self, step: int) -> Direct:
        """The inverse of the step's matrix, as if all its stages had the middle one's Jacobian."""
        key = float(f"{self._widths[step]:.12e}") if self._is_constant else step
        if key not in self._solvers:
            entries = self._entries[0, 0] if self._is_constant else self._entries[step, self._steps.stages // 2]
            if self._steps.depth:
                method = self._steps.method
                powers = (method.shifts / self._widths[step])[:, None] ** np.arange(len(entries))
                self._solvers[key] = decoupled(method, self._factored(powers @ entries))
            else:
                self._solvers[key] = self._factored(entries)
        return self._solvers[key]

    def _factored(self, entries: Floats) -> Direct:
        """The solver for matrices on the Jacobian's pattern, whose entries are given in rows."""
        size = self._size
        fills_in = size <= _LARGEST_DENSE and entries.shape[1] >= _FULL_ROW * size
        if size > _ALWAYS_DENSE and not fills_in:
            return self._jacobian.factor(entries)
        matrices = np.zeros((len(entries), size, size), entries.dtype)
        matrices[:, *self._jacobian.places] = entries
        return factor_dense(matrices)

    def _coupled_solver(self, step: int) -> Direct:
        """The exact inverse of the step's matrix, by sparse factors of all its stages together."""
        stages = self._steps.stages
        to_states = sparse.kron(self._weights[step, :, :, :stages].reshape(-1, stages), sparse.eye_array(self._size))
        matrix = self._matrix(step) @ to_states
        row_scales = 1 / abs(matrix).sum(axis=1)
        return factor_compressed(sparse.csc_array(sparse.diags_array(row_scales) @ matrix), row_scales)


class _LargeSteadyState:
    """Takes a few tangents by the discretisation's own linear solver, which may iterate, and all else by factors."""

    def __init__(self, level: Level, jacobian: Linearisation, state: Floats) -> None:
        """`jacobian` is that of the steady equations at `state`, whose size sets the error that an
        iteration may leave.
        """
        self._level = level
        self._jacobian = jacobian
        self._state = state

    def tangent(self, forcing: Floats, start: Floats, accuracy: float) -> Floats:
        """The change of the state that cancels `forcing`, as (1, 1, unknowns, columns): a path of one step and one
        stage.
        """
        if forcing.shape[-1] <= _FEW_COLUMNS:
            with suppress(KrylovFailure):
                return -np.column_stack([self._solve(column[None]) for column in forcing[0, 0].T])[None, None]
        return self._factored.tangent(forcing, start, accuracy)

    def adjoint(self, weights: Floats, accuracy: float) -> tuple[Floats, Floats]:
        """The transpose of `tangent`, always by factors, since the discretisation's solver has no transpose."""
        return self._factored.adjoint(weights, accuracy)

    def _solve(self, right: Floats) -> Floats:
        """Solves with the Jacobian for one right-hand side, given as (1, unknowns).

        An iterative solver aims only at the level's target, so one step of refinement follows it.
        """
        solver, inverse = self._inverse
        found = inverse(right)
        if not solver.is_exact:
            found = found + inverse(right - self._jacobian.product([found]))
        return np.asarray(found[0])

    @cached_property
    def _inverse(self) -> tuple[LinearSolver, Solve]:
        """The discretisation's own linear solver, and its function that solves with this Jacobian."""
        system = self._jacobian.system
        solver = system.linear_solver(self._level)
        solver.hold(self._jacobian)
        allowed = self._level.allowed(system.deviations(self._state), np.abs(system.means(self._state)))
        return solver, solver.factor(np.zeros(1), allowed)

    @cached_property
    def _factored(self) -> _SequentialSteps:
        return _SequentialSteps(self._jacobian, RadauSteps(), slice(None))


def _peaks(values: Floats) -> Floats:
    """The largest magnitude in each column."""
    return np.asarray(np.abs(values).max(axis=(0, 1)))
