"""Better guesses for a step than extrapolation: a rejected attempt at it, or the pass before."""

from collections.abc import Mapping

import numpy as np

from pdsl.fields.base import Field, Floats
from pdsl.numerics.polynomials import basis
from pdsl.numerics.radau import Radau
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.transient.clock import Clock

_ASTRAY = 0.05  # of a step's increments: the passes have parted if they start it further apart


class StagePredictor:
    def __init__(self, method: Radau, earlier: Mapping[str, Field] | None) -> None:
        self._method, self._earlier = method, earlier
        self._attempt: tuple[Clock, float, Floats] | None = None

    def attempted(self, clock: Clock, step: float, increments: Floats) -> None:
        self._attempt = clock, step, increments

    def move(self, system: Discretisation, source: Discretisation, clock: Clock) -> None:
        """To another mesh."""
        attempt = self._attempt
        self._attempt = None
        if attempt and attempt[0] == clock:
            self._attempt = clock, attempt[1], system.transfer(attempt[2], source)

    def increments(self, system: Discretisation, clock: Clock, step: float, state: Floats) -> Floats | None:
        if system.linear:  # its iteration needs no guess
            return None
        if self._attempt and self._attempt[0] == clock and (share := step / self._attempt[1]) <= 1:
            return basis(self._method.nodes, 2 * share * self._method.fractions - 1)[:, 1:] @ self._attempt[2]
        if not self._earlier:
            return None
        # A hair past the start, since the earlier pass may jump there.
        states = system.states_in(self._earlier, clock.time + step * np.append(1e-9, self._method.fractions))
        if states is None:
            return None
        increments = states[1:] - states[0]
        apart, moved = system.norms(states[:1] - state), system.norms(increments)
        return increments if 2 * np.sum(apart < _ASTRAY * moved) >= len(moved) else None
