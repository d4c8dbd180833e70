"""The corrector of a continuation: the damped Newton method of `numerics.newton`, kept clear of poles.

`system` is the discrete equations on one mesh. `level` holds the settings of the present solve. Pseudo-time follows M
u' = -F(u), where the matrix M is the inertia. A field's deviation is its RMS about its mean. `StepLimiter.reach` is the
fraction of a change that stays clear of the equations' poles.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.newton import Map, NewtonFailure, Norm, newton
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.linear_solver import LinearSolver
from pdsl.solvers.discretisation.linearisation import Linearisation
from pdsl.solvers.steady.inertia import Inertia
from pdsl.solvers.steady.step_limiter import StepLimiter

FAILURES = (NewtonFailure, np.linalg.LinAlgError)
_ITERATIONS = 40  # from a poor start, most of them damped
_STEP_ITERATIONS = 8  # within a step in pseudo-time, which is better shortened than iterated on
_NO_SHIFT = np.zeros(1)  # a steady Jacobian has no terms in time derivatives for a shift to multiply


@dataclass(frozen=True)
class DiscreteState:
    """A state of a steady problem on its mesh. `values` is (1, unknowns)."""

    system: Discretisation
    values: Floats

    def residual(self) -> Floats:
        return self.system.residual(Point([self.values]))

    def jacobian(self) -> Linearisation:
        return self.system.linearise(Point([self.values]))

    def plus(self, change: Floats) -> "DiscreteState":
        return DiscreteState(self.system, self.values + change)

    @property
    def deviations(self) -> Floats:
        return self.system.deviations(self.values)

    def on(self, system: Discretisation) -> "DiscreteState":
        """The same fields on another mesh."""
        return self if system is self.system else DiscreteState(system, system.transfer(self.values, self.system))

    def start_on(self, system: Discretisation) -> "DiscreteState":
        """The state on another mesh, as a start for Newton's method.

        Between its nodes a polynomial can overshoot across a pole. It is then cut off at the nodes' extremes.
        """
        moved = self.on(system)
        if moved is self or not system.is_nodal or not (poles := StepLimiter(system)):
            return moved
        inner = self.system.site_values(self.values)
        least, most = (system.spread(np.array([extreme(part) for part in inner])) for extreme in (np.min, np.max))
        clipped = np.clip(moved.values, least, most)
        return moved if poles.reach(clipped, moved.values - clipped) == 1 else DiscreteState(system, clipped)


class NewtonCorrector:
    """Solves on one mesh at a time, and counts its factorisations.

    `allowed` gives the error to allow in each field of a state.
    """

    def __init__(self, level: Level, allowed: Callable[[DiscreteState], Floats]) -> None:
        """Starts with no linear solver, which the first mesh supplies. `last_inverse` will be the latest `inverse`."""
        self.level = level
        self.allowed = allowed
        self.factorisations = 0
        self.last_inverse: Map
        self._solver: LinearSolver | None = None

    def inverse(self, jacobian: Linearisation, state: DiscreteState) -> Map:
        """The solver of this linearisation, to the accuracy that the state allows."""
        self._solver = self._solver or state.system.linear_solver(self.level)
        self._solver.hold(jacobian)
        self.factorisations += 1
        self.last_inverse = self._solver.factor(_NO_SHIFT, self.allowed(state))
        return self.last_inverse

    def solve(self, start: DiscreteState, source: Floats | float = 0.0, damped: bool = True) -> DiscreteState:
        """The state whose residual is `source`, by Newton's method from `start`. Raises one of FAILURES."""
        return self._newton(
            start, lambda state: state.residual() - source, DiscreteState.jacobian, damped, iterations=_ITERATIONS
        )

    def step(
        self, origin: DiscreteState, inertia: Inertia, speed: float, near: DiscreteState | None = None
    ) -> DiscreteState:
        """One step of the implicit Euler method in pseudo-time, of length 1/speed.

        If it is known to end `near` a state, the iteration starts there, and is not damped.
        """
        times_inertia = inertia.product(origin.system, origin.values)

        def residual(state: DiscreteState) -> Floats:
            return state.residual() + speed * times_inertia(state.values - origin.values)

        def jacobian(state: DiscreteState) -> Linearisation:
            return inertia.jacobian(state.system, state.values, speed)

        return self._newton(near or origin, residual, jacobian, damped=near is None, iterations=_STEP_ITERATIONS)

    def _newton(
        self,
        start: DiscreteState,
        residual: Callable[[DiscreteState], Floats],
        jacobian: Callable[[DiscreteState], Linearisation],
        damped: bool,
        iterations: int,
    ) -> DiscreteState:
        """The zero of this residual, from `start` and on its mesh. Raises one of FAILURES."""
        system = start.system
        poles = StepLimiter(system)

        def factor(values: Floats) -> Map:
            state = DiscreteState(system, values)
            return self.inverse(jacobian(state), state)

        def norm_near(values: Floats) -> Norm:
            allowed = self.allowed(DiscreteState(system, values))
            return lambda step: float(np.max(system.norms(step) / allowed))

        found = newton(
            lambda values: residual(DiscreteState(system, values)),
            factor,
            start.values,
            norm_near,
            linear=system.linear,
            iterations=iterations,
            barrier=poles or None,
            damped=damped,
        )
        return DiscreteState(system, found)
