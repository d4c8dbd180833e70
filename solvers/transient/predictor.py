"""Better guesses for a step than extrapolation: a rejected attempt at it, or the pass before."""

from collections.abc import Mapping

import numpy as np

from pdsl.compiler.grid.mesh import Sites
from pdsl.compiler.grid.system import System
from pdsl.fields.base import Floats
from pdsl.fields.grid import GridField
from pdsl.numerics.polynomials import basis
from pdsl.numerics.radau import Radau
from pdsl.numerics.stencils import Stencil
from pdsl.solvers.transient.clock import Clock

_ASTRAY = 0.05  # of a step's increments: the passes have parted if they start it further apart


class Guide:
    def __init__(self, method: Radau, earlier: Mapping[str, GridField] | None) -> None:
        self._method, self._earlier = method, earlier
        self._attempt: tuple[Clock, float, Floats] | None = None
        self._stencils: dict[tuple[str, int], Stencil] = {}

    def attempted(self, clock: Clock, step: float, increments: Floats) -> None:
        self._attempt = clock, step, increments

    def move(self, system: System, source: System, clock: Clock) -> None:
        """To another mesh."""
        attempt, self._attempt, self._stencils = self._attempt, None, {}
        if attempt and attempt[0] == clock:
            self._attempt = clock, attempt[1], system.transfer(attempt[2], source)

    def increments(self, system: System, clock: Clock, step: float, state: Floats) -> Floats | None:
        if system.linear:  # its iteration needs no guess
            return None
        if self._attempt and self._attempt[0] == clock and (share := step / self._attempt[1]) <= 1:
            return basis(self._method.nodes, 2 * share * self._method.fractions - 1)[:, 1:] @ self._attempt[2]
        if not self._earlier:
            return None
        # A hair past the start, since the earlier pass may jump there.
        states = self._earlier_states(system, clock.time + step * np.append(1e-9, self._method.fractions))
        increments = states[1:] - states[0]
        apart, moved = system.norms(states[:1] - state), system.norms(increments)
        return increments if 2 * np.sum(apart < _ASTRAY * moved) >= len(moved) else None

    def _earlier_states(self, system: System, times: Floats) -> Floats:
        assert self._earlier and system.plan.march
        along, parts, stencil = system.plan.march.coordinate, [], None
        for name, plan in system.plan.fields.items():
            field = self._earlier[name]
            axes = dict(zip(field.coordinates, field.axes))
            if along in axes:
                stencil = stencil or axes[along].stencil(times)
                steps = np.moveaxis(field.values, field.coordinates.index(along), 0)[stencil.index]
                values = np.einsum("tn,tn...->t...", stencil.weights, steps)
            else:
                values = np.broadcast_to(field.values, (len(times), *field.values.shape))
            for position, (coordinate, order) in enumerate(plan.orders.items(), 1):
                if (coordinate, order) not in self._stencils:
                    points = system.mesh.points(coordinate, Sites("nodes", order))
                    self._stencils[coordinate, order] = axes[coordinate].stencil(points)
                values = self._stencils[coordinate, order].apply(values, position)
            parts.append(values.reshape(len(times), -1))
        return np.hstack(parts)
