"""Conditions that disagree with the state, such as a sudden wall value, brought in over a very short time.

A sudden value starts a layer that is thinner than any cell. The ripples in that cell usually heal, but a coefficient
that depends strongly on the solution can feed on them. A layer that starts gradually can be resolved from its birth.
"""

import numpy as np

from pdsl.compiler.grid.system import System
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats


class Onset:
    """What the conditions lack in the state at a break is made up to them, by less and less over `duration`."""

    def __init__(self, system: System, at_break: Point, duration: float) -> None:
        residual, self._duration = system.residual(at_break)[0], duration
        self._mismatch = np.zeros(system.size)
        for rows, group in zip(system.rows, system.layout.groups):
            if group.axis:
                self._mismatch[rows] = np.nan_to_num(residual[rows], posinf=0.0, neginf=0.0)

    def allowance(self, elapsed: Floats) -> Floats:
        """To subtract from the residuals at these times since the break."""
        return np.outer(np.exp(-((elapsed / self._duration) ** 2)), self._mismatch)
