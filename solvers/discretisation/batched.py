"""What a batch asks of a discretisation, beyond `residual`, `linearise` and `initial`.

The defaults take the runs one at a time, on numpy, with the discretisation's own linear solver. The runs then share the
mesh, the steps and all that was compiled or cached. An override may evaluate many runs at once, on any device.

A run is the solution for one set of parameter values. A batch solves many runs on one mesh. A pass is one solve of the
whole problem at one accuracy, and `level` holds its settings. A `Point` is not a place: it holds a batch of states and
their time derivatives, each as (batch, unknowns), with their times and parameters. At a shift s, the Jacobian is J0 + s
J1 + s² J2 + …, where Jk is the derivative by the k-th time derivative of the state. A field's deviation is its RMS
about its mean.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Protocol

import numpy as np

from pdsl.compiler.domain import domain_of
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.symbols import JetVariable
from pdsl.numerics.arrays import Array
from pdsl.numerics.linear import Solve
from pdsl.solvers.discretisation.level import Level

if TYPE_CHECKING:
    from pdsl.solvers.discretisation.interface import Discretisation
    from pdsl.solvers.discretisation.linearisation import Linearisation

# Of a field's magnitude: what rounding may leave in the corrections of an ill-conditioned system.
SOLVER_ROUNDING = 1e-9


class ExplicitRates(Protocol):
    """The equations as y′ = f(t, y), for the state and each of its lower derivatives."""

    def __call__(self, point: Point) -> Sequence[Array]: ...

    def spectral_radius(self, point: Point) -> float:
        """The spectral radius of the Jacobian of f, which limits an explicit step. The batch is one, on numpy."""


class BatchedEquations:
    """A discretisation's equations in one pass over many runs."""

    def __init__(self, system: Discretisation, level: Level) -> None:
        self.system = system
        self.level = level
        self._solver = system.linear_solver(level)

    def runs_at_once(self, stages: int) -> int:
        """How many runs may be in one `Point`, where a step has that many stages."""
        return 1

    def array(self, values: Floats) -> Array:
        """A copy, as the kind of array that the equations are evaluated on."""
        return np.array(values, float)

    def factor(self, jacobian: Linearisation, shifts: np.ndarray, allowed: Floats) -> Solve:
        """Inverts each run's matrix at each shift, for right-hand sides given as (shifts * runs, unknowns).

        `allowed` is each field's tolerance. A run whose matrix is singular gets NaN.
        """
        try:
            self._solver.hold(jacobian)
            solve = self._solver.factor(shifts, allowed)
        except np.linalg.LinAlgError:
            return lambda right: np.nan * right

        def solve_or_fail(right: Array) -> Array:
            """The solution, or NaN if an iterative solver fails on this right-hand side."""
            try:
                return solve(right)
            except np.linalg.LinAlgError:
                return np.nan * right

        return solve_or_fail

    def correction_sizes(self, correction: Array, states: Array) -> Floats:
        """The size of each run's Newton correction over the error allowed, as (runs,). Below 1 it has converged.

        `correction` and `states` are (stages, runs, unknowns). This default takes one run at a time.
        """
        system = self.system
        magnitudes = system.norms(states[:, 0])
        allowed = self.level.allowed(system.deviations(states[:, 0]), magnitudes) + SOLVER_ROUNDING * magnitudes
        return np.max(system.norms(correction[:, 0]) / allowed, keepdims=True)

    def reader(self, name: str, axes: Mapping[str, Floats]) -> Callable[[Array], Array]:
        """Takes states to one field on the tensor grid of its coordinates, as (batch, *points). Outside it is zero."""
        plan = self.system.plan
        coordinates = plan.fields[name].coordinates
        points = dict(zip(coordinates, np.meshgrid(*(axes[c] for c in coordinates), indexing="ij")))
        inside = domain_of(plan.statement).contains(points)
        matrix = self.system.observe(JetVariable(name), {c: values[inside] for c, values in points.items()})

        def read(states: Floats) -> Floats:
            values = np.zeros((len(states), *inside.shape))
            values[:, inside] = (matrix @ states.T).T
            return values

        return read

    def explicit_rates(self) -> ExplicitRates | None:
        """The equations as y′ = f(t, y), for explicit steps. None, as here, where they cannot be put in that form."""
        return None
