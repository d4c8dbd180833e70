"""Conditions that disagree with the state, such as a sudden wall value, brought in over a very short time.

A sudden value starts a layer that is thinner than any cell. The ripples in that cell usually heal, but a coefficient
that depends strongly on the solution can feed on them. A layer that starts gradually can be resolved from its birth.

A break is the start, or a time at which the data jump. `at_break` holds the state and the time there.
"""

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.solvers.discretisation.interface import Discretisation


class SoftStart:
    """Relaxes the conditions by their residual at a break, and lets that relaxation fade over `duration`."""

    def __init__(self, system: Discretisation, at_break: Point, duration: float) -> None:
        residual = np.nan_to_num(system.residual(at_break)[0], posinf=0.0, neginf=0.0)
        self._mismatch = np.where(system.is_constraint, residual, 0.0)
        self._duration = duration

    def allowance(self, elapsed: Floats) -> Floats:
        """What to subtract from the residuals at these times since the break, as (times, rows)."""
        return np.outer(np.exp(-((elapsed / self._duration) ** 2)), self._mismatch)
