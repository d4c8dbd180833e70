"""One implicit step on one mesh."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from pdsl.compiler.breaks import nudge
from pdsl.compiler.grid.blocks import Point
from pdsl.compiler.grid.jacobian import Jacobian
from pdsl.compiler.grid.lookout import Missed, missed_peaks
from pdsl.compiler.grid.system import System
from pdsl.fields.base import Floats
from pdsl.numerics.growth import exponents_in_a_step
from pdsl.numerics.linear import Solve, factor_dense
from pdsl.numerics.newton import NewtonFailure, newton
from pdsl.numerics.radau import Radau, Stages, solve_stages
from pdsl.solvers.reference.events import Events
from pdsl.solvers.reference.inversion import Inversion

_EXACT_NEWTON = 80  # unknowns of all stages together, up to which each stage gets its own Jacobian
_REFRESHES = (True, False, True, False, False, True)  # the iterations at which those are taken again
_MOST_GROWTH = 5.0  # exponent of a mode in one step; an implicit step turns much more than that into decay
_MOST_TURN = 6.0  # radians
_GUARDED_STEPS = 200  # the most that this may cost, where such a mode is never set off
_MOST_EIGENVALUES = 60
_RAMP_WEIGHT = 10.0

Allowed = Callable[[Floats], Floats]  # each field's tolerance, given a step's increments


class Stepper:
    """Keeps the Jacobian and its factors for as long as the iteration converges quickly with them."""

    def __init__(self, system: System, method: Radau, inversion: Inversion) -> None:
        self.system, self.method, self.inversion = system, method, inversion
        march = system.plan.march
        assert march
        self.constant = system.linear and not any(f.jacobian_has(march.coordinate) for f, _ in system.layout.forms)
        self.exact = system.size * method.stages <= _EXACT_NEWTON and not system.has_nonlocal
        self.events = Events(system) if system.plan.ramps else None
        self._guarded = abs(march.end - march.start) / _GUARDED_STEPS
        self._hair = nudge(march.start, march.end) * np.sign(march.end - march.start)
        self._held, self._step, self._rate = False, 0.0, 1.0
        self._solve: Solve
        self.reactions: Floats | None = None  # those of the last Jacobian

    def point(self, time: float, start: Sequence[Floats], increments: Floats, step: float) -> Point:
        times = time + step * self.method.fractions
        times[-1] -= min(self._hair, step / 100, key=abs)  # so that a step sees its own side of a break
        return Point(self.method.states(start, increments, step), times)

    def share(self, time: float, start: Sequence[Floats], increments: Floats, step: float, first: bool) -> float:
        """How much of a step may be taken, before it meets a ramp or damps what should grow.

        The `first` after a break must also be short enough to show whether a quick oscillation has been set off.
        """
        if self.reactions is not None and (first or abs(step) > self._guarded):
            with suppress(np.linalg.LinAlgError):
                exponents = exponents_in_a_step(self.reactions, step)
                if abs(step) > self._guarded and (growth := exponents.real.max(initial=0)) > _MOST_GROWTH:
                    return max(0.7 * _MOST_GROWTH / growth, 0.1)
                if first and (turn := exponents.imag[exponents.imag > -exponents.real].max(initial=0)) > _MOST_TURN:
                    return 0.5 * _MOST_TURN / turn
        if not self.events:
            return 1.0
        stages = self.point(time, start, increments, step)
        states = [np.vstack(pair) for pair in zip(start, stages.states)]
        return self.events.share(Point(states, np.append(time, stages.time)))

    def missed(self, time: float, start: Sequence[Floats], increments: Floats, step: float) -> Missed:
        """The cells whose nodes miss a narrow peak during a step, and whether its own stages do."""
        if not self.system.suspects or abs(step) < 1e3 * abs(self._hair):
            return {}
        return missed_peaks(self.system.suspects, self.point(time, start, increments, step), self.method.nodes[1:])

    def take(
        self, time: float, start: Sequence[Floats], step: float, guess: Floats, allowed: Allowed, aim: float
    ) -> Stages | None:
        def correct(increments: Floats) -> Floats:
            point = self.point(time, start, increments, step)
            if self._step != step or next(refreshes, False):
                self._factor(point, step, allowed(increments))
            return self._solve(self.system.residual(point))

        def size(correction: Floats, increments: Floats) -> float:
            found = float(np.max(self.system.norms(correction) / allowed(increments)))
            if self.events:  # a ramp is far narrower than a short step's tolerance, and must be settled too
                before, after = (self.point(time, start, part, step) for part in (increments + correction, increments))
                return max(found, _RAMP_WEIGHT * self.events.moved(before, after))
            return found

        changing = self.exact and not self.constant and (self._rate > 1e-3 or bool(self.events))
        refreshes = iter(_REFRESHES if changing else ())
        if not self.constant and (self._rate > 0.01 or self._step != step):
            self._held, self._step = False, 0.0
        expected = max(self._rate, 1e-16) ** 0.8 if self.system.linear and self.constant else 1.0
        try:
            stages = solve_stages(correct, guess, size, aim, expected)
        except np.linalg.LinAlgError:
            stages = None
        self._rate = stages.rate if stages else 1.0
        return stages

    def _factor(self, point: Point, step: float, allowed: Floats) -> None:
        if self.exact:
            matrices = (jacobian := Jacobian(self.system, point)).dense()
            solve = factor_dense(self.method.coupled(matrices, step)[None])
            self.reactions = jacobian.reactions
            self._solve = lambda residual: solve(residual.reshape(1, -1)).reshape(residual.shape)
        else:
            if not self._held:
                middle = slice(self.method.stages // 2, self.method.stages // 2 + 1)
                jacobian = Jacobian(self.system, Point([s[middle] for s in point.states], point.time[middle]))
                self.inversion.hold(jacobian)
                self.reactions = jacobian.reactions if len(self.system.shapes) <= _MOST_EIGENVALUES else None
            self._solve = self.method.decoupled(self.inversion.factor(self.method.shifts / step, allowed))
        self._held, self._step = True, step

    def settle(self, time: float, start: Sequence[Floats], step: float, allowed: Allowed) -> Floats:
        """The increment of a very short Euler step, which puts the algebraic unknowns on their equations."""
        shifts = np.array([1 / step])

        def point(increment: Floats) -> Point:
            states = [start[0] + increment, increment / step]
            for value in start[1:]:
                states.append((states[-1] - value) / step)
            return Point(states, np.array([time + step]))

        def factor(increment: Floats) -> Solve:
            self.inversion.hold(Jacobian(self.system, point(increment)))
            return self.inversion.factor(shifts, allowed(increment))

        def norm_near(increment: Floats) -> Callable[[Floats], float]:
            limits = 100 * allowed(increment)
            return lambda change: float(np.max(self.system.norms(change) / limits))

        self._held, self._step, still = False, 0.0, np.zeros((1, self.system.size))
        try:
            return newton(lambda increment: self.system.residual(point(increment)), factor, still, norm_near)
        except (NewtonFailure, np.linalg.LinAlgError):
            return still
