"""The collocation equations for many runs at once, in torch, on any device.

A run is the solution for one set of parameter values. A chunk is the runs that are solved together, and a `Point` holds
their states, as (batch, unknowns). At a shift s, the Jacobian is J0 + s J1 + s² J2 + …, where Jk is the derivative by
the k-th time derivative of the state.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from pdsl.compiler.grid.rates import Rates
from pdsl.compiler.orders import Unsupported
from pdsl.fields.base import Floats
from pdsl.numerics.arrays import like, on_host, sum_into
from pdsl.numerics.linear import Solve, factor_sparse
from pdsl.solvers.discretisation.batched import SOLVER_ROUNDING, BatchedEquations
from pdsl.solvers.discretisation.linearisation import Linearisation

if TYPE_CHECKING:
    from pdsl.solvers.collocation.discretisation import SplineCollocation

_CHUNK_BYTES = 2e8  # of the factors that are held at once: enough runs to hide the cost of torch's calls
_BYTES_PER_ENTRY = 24  # and per stage: half a complex matrix, its scaled copy, and its factors
_DENSE_SIZE = 250  # unknowns; larger matrices are factorised more quickly as sparse ones, on the host
# The same on another device, whose dense factors are a hundred times as quick.
_DEVICE_CHUNK_BYTES = 4e9
_DEVICE_DENSE_SIZE = 3000


class BatchedCollocation(BatchedEquations):
    """The runs of a chunk are the batch of one `Point`, and their matrices are factorised together."""

    system: SplineCollocation

    @property
    def _limits(self) -> tuple[float, int]:
        """The bytes of a chunk, and the most unknowns of a matrix that is factorised as a dense one."""
        on_cpu = self.level.task.device == "cpu"
        return (_CHUNK_BYTES, _DENSE_SIZE) if on_cpu else (_DEVICE_CHUNK_BYTES, _DEVICE_DENSE_SIZE)

    def runs_at_once(self, stages: int) -> int:
        """How many runs' factors fit in one chunk of memory, where a step has that many stages."""
        size = self.system.size
        chunk_bytes, dense_size = self._limits
        width = size if size <= dense_size else _DENSE_SIZE
        return max(1, int(chunk_bytes / (_BYTES_PER_ENTRY * stages * size * width)))

    def array(self, values: Floats) -> Tensor:
        """A copy as a tensor, on the task's device."""
        return torch.from_numpy(np.array(values, float, order="C")).to(self.level.task.device, non_blocking=True)

    def factor(self, jacobian: Linearisation, shifts: np.ndarray, allowed: Floats) -> Solve:
        """Inverts each run's matrix at each shift, for right-hand sides given as (shifts * runs, unknowns).

        Small matrices are factorised as dense ones on the device, and large ones as sparse ones on the host.
        """
        size = self.system.size
        rows, columns = jacobian.places
        powers = like(shifts[:, None] ** np.arange(jacobian.depth), jacobian.entries)
        values = (powers @ jacobian.entries.to(powers.dtype)).transpose(0, 1).flatten(0, 1)
        if size > self._limits[1]:
            sound = values.isfinite().all(1, keepdim=True)  # a run that has failed borrows another's matrix
            finite = on_host(torch.where(sound, values, values[sound.int().argmax()]))
            try:
                solve = factor_sparse(rows, columns, finite, size, self.system.partners)
            except np.linalg.LinAlgError:
                return lambda right: right * torch.nan
            return lambda right: like(solve(on_host(right)), right)
        # Each row is scaled to a unit sum of magnitudes, so that pivoting does not depend on the rows' units.
        scales = 1 / sum_into(rows, values.abs(), size)
        transposes = values.new_zeros(len(values), size, size)  # LAPACK wants its matrices by columns
        rows, columns = (like(places, values) for places in (rows, columns))
        transposes[:, columns, rows] = values * scales[:, rows]
        factors, pivots, _ = torch.linalg.lu_factor_ex(transposes.mT)
        return lambda right: torch.linalg.lu_solve(factors, pivots, (right * scales)[:, :, None])[:, :, 0]

    def correction_sizes(self, correction: Tensor, states: Tensor) -> Floats:
        """The size of each run's Newton correction over the error allowed, as (runs,), in the maximum norm.

        `correction` and `states` are (stages, runs, unknowns).
        """
        sizes = []
        for name in self.system.plan.statement.fields:
            columns = self.system.columns[name]
            highest = states[..., columns].amax((0, 2))
            lowest = states[..., columns].amin((0, 2))
            allowed = self.level.target * (highest - lowest) + SOLVER_ROUNDING * torch.maximum(highest, -lowest)
            sizes.append(correction[..., columns].abs().amax((0, 2)) / (allowed + torch.finfo(allowed.dtype).tiny))
        return on_host(torch.stack(sizes).amax(0))

    def reader(self, name: str, axes: Mapping[str, Floats]) -> Callable[[Tensor], Tensor]:
        """Takes states to one field on a tensor grid of points, by interpolating along one axis after another."""
        coordinates = self.system.plan.fields[name].coordinates
        stencils = [axis.stencil(axes[coordinate]) for coordinate, axis in zip(coordinates, self.system.axes[name])]

        def read(states: Tensor) -> Tensor:
            """The field at the points, as (batch, *points)."""
            values = self.system.values(states, name)
            for position, stencil in enumerate(stencils, 1):
                values = stencil.apply(values, position)
            return values

        return read

    def explicit_rates(self) -> Rates | None:
        """The equations as y′ = f(t, y). None if they have constraints, or cannot be solved for their rates."""
        try:
            return Rates(self.system)
        except Unsupported:
            return None
