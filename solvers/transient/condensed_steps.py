"""The linearised equations of many Radau steps of a small system, solved at once by static condensation.

Eliminating every step's increments leaves a short recurrence from each start to the next, as in the condensing of
multiple shooting (Ascher, Mattheij and Russell, Numerical Solution of Boundary Value Problems for Ordinary Differential
Equations, SIAM, 1995, chapter 4). With a constant Jacobian, steps of one width share their matrices.

A path is the discrete solution, as (steps, stages + depth, unknowns). A step's rows are its increments, which are the
stage values less the starting state, and then its start: that state and its derivatives in time. A window is a slice of
steps. A name such as `on_starts` holds adjoint weights, a scalar's derivatives by that quantity. A `Direct` solves with
a matrix or its transpose. To decouple the stages is to diagonalise Radau's matrix, which leaves one shifted system, the
sum of shiftʲ ∂F/∂y⁽ʲ⁾, for each eigenvalue.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pdsl.fields.base import Floats
from pdsl.numerics.linear import DENSE_SIZE, Direct
from pdsl.numerics.radau import Radau
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.linearisation import Linearisation
from pdsl.solvers.transient.given_steps import RadauSteps

Index = NDArray[np.intp]

_DENSE_STEP = 72  # unknowns of all stages together, up to which a step's whole matrix is inverted
LARGEST_SHARED = 300  # unknowns, up to which a product with a dense inverse beats a sparse solve and its overhead
_WIDTH_DIGITS = 10  # to which the widths of steps agree that differ only by the rounding of their ends
_STEPS_OF_A_KIND = 8  # on average, from which a product for each kind is quicker than one for each step


def is_condensed(system: Discretisation, steps: RadauSteps, window: slice = slice(None)) -> bool:
    """Whether condensing pays: the system is tiny, or so many steps share each inverse that its cost is spread."""
    if not steps.depth:
        return False
    if system.size * steps.stages <= _DENSE_STEP:
        return True
    if not system.has_constant_jacobian or system.size > LARGEST_SHARED:
        return False
    widths = steps.widths[window]
    return system.size <= DENSE_SIZE or len(_kinds(widths)[0]) * system.size <= _STEPS_OF_A_KIND * len(widths)


def _kinds(widths: Floats) -> tuple[Index, Index]:
    """Sorts steps into kinds of one width. Returns the first step of each kind, and the kind of each step."""
    _, firsts, kinds = np.unique(np.log(np.abs(widths)).round(_WIDTH_DIGITS), return_index=True, return_inverse=True)
    return firsts, kinds


@dataclass(frozen=True)
class _StepMatrices:
    """A matrix for each step. `by_kind` is (..., kinds, rows, columns), and `kinds` has the kind of each step."""

    by_kind: Any
    kinds: Index

    @property
    def transposed(self) -> "_StepMatrices":
        return _StepMatrices(self.by_kind.mT, self.kinds)

    def __matmul__(self, right: Any) -> Any:
        """The product of each step's matrix with its part of `right`, which is (..., steps, columns, any number)."""
        *batch, count, rows, size = self.by_kind.shape
        if count == len(self.kinds):
            return self.by_kind @ right
        if count * _STEPS_OF_A_KIND > len(self.kinds):
            return self.by_kind[..., self.kinds, :, :] @ right
        product = np.empty((*batch, len(self.kinds), right.shape[-1], rows), np.result_type(self.by_kind, right))
        for kind in range(count):
            own = np.flatnonzero(self.kinds == kind)
            in_rows = right[..., own, :, :].mT.reshape(*batch, -1, size) @ self.by_kind[..., kind, :, :].mT
            product[..., own, :, :] = in_rows.reshape(*batch, len(own), -1, rows)
        return product.mT


class CondensedSteps:
    """The derivative of a window's equations by its path. Arrays have a last axis of independent columns."""

    def __init__(self, jacobian: Linearisation, steps: RadauSteps, window: slice) -> None:
        """`jacobian` has a member for every stage of the window, or only one if it is constant. Raises LinAlgError.

        A response is the derivative of a step's increments by its start, and a propagator that of the next start.
        """
        widths = steps.widths[window]
        each = np.arange(len(widths))
        firsts, kinds = _kinds(widths) if jacobian.batch == 1 else (each, each)
        if len(firsts) == len(kinds):
            firsts = kinds = each
        weights = steps.weights[window][firsts]
        self._method = steps.method
        self._end_weights = steps.end_weights[window]
        self._is_decoupled = jacobian.system.size * steps.stages > _DENSE_STEP
        if self._is_decoupled:
            by_order = jacobian.dense()[0]
            shifts = steps.method.shifts[:, None] / widths[firsts]
            inverses = _inverted(np.tensordot(shifts[:, :, None] ** np.arange(len(by_order)), by_order, 1))
            by_starts = _step_matrices(jacobian, weights[..., steps.stages :])
        else:
            whole = _step_matrices(jacobian, weights)
            by_increments, by_starts = np.split(whole, [whole.shape[1]], axis=2)
            inverses = _inverted(by_increments)
        responses = -self._solved(_StepMatrices(inverses, each[: len(firsts)]), by_starts)
        width = by_starts.shape[2]
        identities = np.broadcast_to(np.eye(width), (len(firsts), width, width))
        propagators = list(_at_ends(self._end_weights[firsts], responses, identities))
        self._inverses = _StepMatrices(inverses, kinds)
        self._responses = _StepMatrices(responses, kinds)
        self._propagators = [propagators[kind] for kind in kinds]

    def _solved(self, inverses: _StepMatrices, right: Floats, transposed: bool = False) -> Floats:
        """Solves with each step's derivative by its increments, for `right` as (steps, stages * unknowns, columns)."""
        inverses = inverses.transposed if transposed else inverses
        if not self._is_decoupled:
            return np.asarray(inverses @ right)
        count, _, columns = right.shape

        def shifted(modes: Any, /, transposed: bool = False) -> Any:
            """The product with the inverses, which are already transposed if that is asked for."""
            return (inverses @ modes.reshape(len(modes), count, -1, columns)).reshape(modes.shape)

        by_stage = right.reshape(count, self._method.stages, -1).swapaxes(0, 1)
        return np.asarray(decoupled(self._method, shifted)(by_stage, transposed)).swapaxes(0, 1).reshape(right.shape)

    def tangent(self, forcing: Floats, start: Floats, accuracy: float = 0.0) -> Floats:
        """The change of the path that cancels `forcing`, given that of the first start. It is exact at any `accuracy`.

        `forcing` is a change of the residuals, as (steps, stages, unknowns, columns).
        """
        count, _, size, columns = forcing.shape
        forced = -self._solved(self._inverses, forcing.reshape(count, -1, columns))  # the increments from still starts
        starts = np.zeros((count, len(start) * size, columns))
        forced_ends = _at_ends(self._end_weights, forced, starts)
        starts[0] = start.reshape(-1, columns)
        for step in range(count - 1):
            starts[step + 1] = self._propagators[step] @ starts[step] + forced_ends[step]
        return np.concatenate([forced + self._responses @ starts, starts], 1).reshape(count, -1, size, columns)

    def adjoint(self, weights: Floats, accuracy: float = 0.0) -> tuple[Floats, Floats]:
        """The transpose of `tangent`, which runs the recurrence backward."""
        count, rows, size, columns = weights.shape
        depth = self._end_weights.shape[1]
        stages = rows - depth
        on_increments = weights[:, :stages].reshape(count, -1, columns)
        on_starts = weights[:, stages:].reshape(count, -1, columns) + self._responses.transposed @ on_increments
        for step in reversed(range(count - 1)):
            on_starts[step] += self._propagators[step].T @ on_starts[step + 1]
        from_next = np.zeros((count, stages, size * columns))
        from_next[:-1] = self._end_weights[:-1, :, :stages].mT @ on_starts[1:].reshape(count - 1, depth, size * columns)
        on_forcing = -self._solved(self._inverses, on_increments + from_next.reshape(on_increments.shape), True)
        return on_forcing.reshape(count, stages, size, columns), on_starts[0].reshape(depth, size, columns)


def _at_ends(end_weights: Floats, increments: Floats, starts: Floats) -> Floats:
    """Where each step ends, in the shape of its start. `end_weights` take its rows of the path there."""
    rows = np.concatenate([increments, starts], 1).reshape(len(starts), end_weights.shape[2], -1)
    return (end_weights @ rows).reshape(starts.shape)


def _step_matrices(jacobian: Linearisation, weights: Floats) -> Floats:
    """Each step's dense derivative of all its stages' residuals, by the rows of the path that `weights` has."""
    count, orders, stages, _ = weights.shape
    size = jacobian.system.size
    by_stage = jacobian.dense().reshape(-1, min(stages, jacobian.batch), orders, size * size)
    blocks = (weights.transpose(0, 2, 3, 1) @ by_stage).reshape(count, stages, -1, size, size)
    return blocks.swapaxes(2, 3).reshape(count, stages * size, -1)


def _inverted(matrices: Any) -> Any:
    """The inverses of a stack of small matrices, whose rows may differ greatly in scale."""
    row_scales = 1 / np.abs(matrices).max(axis=-1, keepdims=True)
    return np.linalg.inv(matrices * row_scales) * row_scales.mT


def decoupled(method: Radau, shifted: Direct) -> Direct:
    """The solver for arrays whose first axis runs over the stages, from that of the shifted matrices."""

    def solve(right: Floats, transposed: bool = False) -> Floats:
        for_all_stages = (method.transposed if transposed else method).decoupled(lambda b: shifted(b, transposed))
        return np.asarray(for_all_stages(right.reshape(len(right), -1))).reshape(right.shape)

    return solve
