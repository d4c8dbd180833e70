"""Conditions that disagree with the state, such as a sudden wall value, brought in over a very short time.

A sudden value starts a layer that is thinner than any cell. The ripples in that cell usually heal, but a coefficient
that depends strongly on the solution can feed on them. A layer that starts gradually can be resolved from its birth.
"""

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.solvers.discretisation.interface import Discretisation


class SoftStart:
    """What the conditions lack in the state at a break is made up to them, by less and less over `duration`."""

    def __init__(self, system: Discretisation, at_break: Point, duration: float) -> None:
        residual = np.nan_to_num(system.residual(at_break)[0], posinf=0.0, neginf=0.0)
        self._mismatch = np.where(system.is_constraint, residual, 0.0)
        self._duration = duration

    def allowance(self, elapsed: Floats) -> Floats:
        """To subtract from the residuals at these times since the break."""
        return np.outer(np.exp(-((elapsed / self._duration) ** 2)), self._mismatch)
