"""The linear solver that Newton's method and the implicit steps use. By default it is sparse LU factorisation.

At a shift s, the Jacobian is J0 + s J1 + s² J2 + …, where Jk is the derivative by the k-th time derivative of the
state. `level` holds the settings of the present solve.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from pdsl.fields.base import Floats
from pdsl.numerics.linear import Solve
from pdsl.solvers.discretisation.level import Level

if TYPE_CHECKING:
    from pdsl.solvers.discretisation.linearisation import Linearisation


class LinearSolver:
    """Holds one linearisation at a time, and inverts it for any shifts. It outlives the refinement of a mesh."""

    prefers_factors = False  # set where each inverse serves for many solves, so that factors beat an iteration

    def __init__(self, level: Level) -> None:
        self.level = level
        self.jacobian: Linearisation

    def hold(self, jacobian: Linearisation) -> None:
        """Keeps the linearisation for `factor` to invert. It must be that of a single state."""
        self.jacobian = jacobian

    def factor(self, shifts: Any, allowed: Floats) -> Solve:
        """The inverse at each shift, for right-hand sides given as (shifts, unknowns). Raises LinAlgError.

        `allowed` is each field's tolerance, with which an iterative solver can put their units on a par.
        """
        self.level.task.tick(f"solving for {self.jacobian.system.size:,} unknowns")
        powers = shifts[:, None] ** np.arange(self.jacobian.depth)
        return self.jacobian.factor(powers @ self.jacobian.entries[0])

    def escalate(self) -> bool:
        """Moves on to a more accurate inverse, after an iteration has been slow with this one. False if it has none."""
        return False

    def refuse_approximations(self) -> None:
        """From now on it solves the systems themselves, and not ones that are merely near enough for an iteration."""

    @property
    def steps_per_inverse(self) -> float:
        """How many steps with the last inverse cost as much as making another. Zero if that is not worth a thought."""
        return 0.0

    @property
    def is_exact(self) -> bool:
        """Whether the last inverse was exact but for rounding, so that it neglects no small component."""
        return True
