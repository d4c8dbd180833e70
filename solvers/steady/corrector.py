"""Newton's method on a grid, kept clear of poles."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pdsl.compiler.grid.jacobian import Jacobian
from pdsl.compiler.grid.system import System
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.newton import Map, NewtonFailure, Norm, newton
from pdsl.solvers.collocation.linear_solvers import Inversion
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.steady.inertia import Inertia
from pdsl.solvers.steady.poles import Poles

FAILURES = (NewtonFailure, np.linalg.LinAlgError)
_NO_SHIFT = np.zeros(1)


@dataclass(frozen=True)
class State:
    """`values` is (1, unknowns)."""

    system: System
    values: Floats

    def residual(self) -> Floats:
        return self.system.residual(Point([self.values]))

    def jacobian(self) -> Jacobian:
        return Jacobian(self.system, Point([self.values]))

    def plus(self, change: Floats) -> "State":
        return State(self.system, self.values + change)

    @property
    def deviations(self) -> Floats:
        return self.system.norms(self.values - self.system.spread(self.system.means(self.values)))

    def on(self, system: System) -> "State":
        return self if system is self.system else State(system, system.transfer(self.values, self.system))

    def start_on(self, system: System) -> "State":
        """Between its nodes a polynomial can overshoot across a pole. It is then cut off at the nodes' extremes."""
        moved = self.on(system)
        if moved is self or not (poles := Poles(system)):
            return moved
        inner = [gather([self.values]) for _, gather in self.system.own_values]
        least, most = (system.spread(np.array([extreme(part) for part in inner])) for extreme in (np.min, np.max))
        clipped = np.clip(moved.values, least, most)
        return moved if poles.reach(clipped, moved.values - clipped) == 1 else State(system, clipped)


class Corrector:
    """`allowed` gives the error to allow in each field of a state."""

    def __init__(self, level: Level, allowed: Callable[[State], Floats]) -> None:
        self.level = level
        self.allowed = allowed
        self.factorisations = 0
        self.last_inverse: Map
        self._inversion = Inversion(level)

    def inverse(self, jacobian: Jacobian, state: State) -> Map:
        self._inversion.hold(jacobian)
        self.factorisations += 1
        self.last_inverse = self._inversion.factor(_NO_SHIFT, self.allowed(state))
        return self.last_inverse

    def solve(self, start: State, source: Floats | float = 0.0, damped: bool = True) -> State:
        """The state whose residual is `source`."""
        return self._newton(start, lambda state: state.residual() - source, State.jacobian, damped, iterations=40)

    def step(self, origin: State, inertia: Inertia, speed: float, near: State | None = None) -> State:
        """One step of the implicit Euler method in pseudo-time, of length 1/speed.

        If it is known to end `near` a state, the iteration starts there, and is not damped.
        """
        times_inertia = inertia.product(origin.system, origin.values)

        def residual(state: State) -> Floats:
            return state.residual() + speed * times_inertia(state.values - origin.values)

        def jacobian(state: State) -> Jacobian:
            return inertia.jacobian(state.system, state.values, speed)

        return self._newton(near or origin, residual, jacobian, damped=near is None, iterations=8)

    def _newton(
        self,
        start: State,
        residual: Callable[[State], Floats],
        jacobian: Callable[[State], Jacobian],
        damped: bool,
        iterations: int,
    ) -> State:
        system, poles = start.system, Poles(start.system)

        def factor(values: Floats) -> Map:
            state = State(system, values)
            return self.inverse(jacobian(state), state)

        def norm_near(values: Floats) -> Norm:
            allowed = self.allowed(State(system, values))
            return lambda step: float(np.max(system.norms(step) / allowed))

        found = newton(
            lambda values: residual(State(system, values)),
            factor,
            start.values,
            norm_near,
            linear=system.linear,
            iterations=iterations,
            barrier=poles or None,
            damped=damped,
        )
        return State(system, found)
