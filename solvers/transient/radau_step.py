"""One Radau IIA step on one mesh, by the simplified Newton iteration.

See Hairer and Wanner, Solving Ordinary Differential Equations II (Springer, 2nd edition, 1996), section IV.8.

Of a step, `start` holds the state and its lower time derivatives, and `increments` are its stages less that state, as
(stages, unknowns). Its nodes are its start and its stages, and a share is a fraction of it. A `Point` is not a place:
it holds a batch of states and their time derivatives, each as (batch, unknowns), with their times and parameters. A
break is a time at which the data jump or kink. A switch is a jump or a kink that the solution sets off, and a ramp is a
steep linear stand-in for such a jump. `reactions` are the Jacobian's mean coefficients of the terms with no derivative
in space.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain

import numpy as np

from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.characteristic_exponents import exponents_in_a_step
from pdsl.numerics.linear import Solve, factor_small
from pdsl.numerics.newton import NewtonFailure, newton
from pdsl.numerics.radau import Radau, Stages, solve_stages
from pdsl.solvers.discretisation.interface import Discretisation, Unresolved
from pdsl.solvers.discretisation.linear_solver import LinearSolver
from pdsl.solvers.discretisation.linearisation import Linearisation
from pdsl.solvers.transient.clock import Clock
from pdsl.solvers.transient.delays import Delays
from pdsl.solvers.transient.march_state import StepperState
from pdsl.solvers.transient.pole_crossings import PoleCrossings
from pdsl.solvers.transient.removable_singularities import residual_with_limits
from pdsl.solvers.transient.root_branches import RootBranches
from pdsl.solvers.transient.soft_start import SoftStart
from pdsl.solvers.transient.switches import Ramps, SwitchLocator

EXACT_NEWTON = 80  # unknowns of all stages together, up to which each stage gets its own Jacobian
_REFRESHES = (True, False, True, False, False, True)  # the iterations at which those are taken again
_MOST_TURN = 6.0  # radians of an oscillation in a step: with more, its stages could not show it
_AIMED_TURN = _MOST_TURN / 2  # for the step that is tried instead, so that it is not refused again
_SHORT = 250  # times the shortest step: what such a step hides is as good as a jump
_FASTEST_TURN = 1e6  # radians in a step; a quicker mode is as good as a constraint
_MOST_EIGENVALUES = 60  # fields, beyond which the search for oscillations would cost more than the step
_NARROW_WEIGHT = 10.0  # settles a place on a ramp, or a distance from a pole, to a tenth
_REUSABLE_RATE = 0.01  # of contraction, up to which a Jacobian serves the next step too
_EXACT_RATE = 1e-3  # and up to which the stages' own Jacobians need not be taken again within a step
_RATE_DISTRUST = 0.8  # the last step's contraction is raised to this power for the next, as in RADAU5
_SETTLING_SLACK = 100.0  # times the tolerance, since the algebraic unknowns that it finds are only a guess
_BEYOND_THE_ROOTS = 10.0  # times the largest value in the state: Newton's method comes down to the outermost root
_POLE_APPROACH = (0.01, 0.9)  # the least share of a step that is retried, and the share of the way to a pole
_KINK_ROUNDING = 100.0  # times the shortest step: a kink that is nearer is as good as reached
_SAME_STEP = 1e-11  # steps between even stops differ by rounding, and can share their factors

Allowed = Callable[[Floats], Floats]  # each field's tolerance, given a step's increments


class RadauStepSolver:
    """Solves for the stages of steps on one mesh.

    It keeps the Jacobian and its factors for as long as the iteration converges quickly with them.
    """

    def __init__(
        self, system: Discretisation, method: Radau, solver: LinearSolver, delays: Delays | None = None
    ) -> None:
        """Prepares the checks for ramps, switches and poles. The first Jacobian is taken by the first step.

        `system` is the discrete equations, `method` the Radau scheme, and `solver` inverts the shifted Jacobians.
        """
        self.system = system
        self.method = method
        self.solver = solver
        self.delays = delays
        march = system.plan.march
        assert march
        self.constant = system.has_constant_jacobian
        # whether each stage has its own Jacobian
        self.exact = system.size * method.stages <= EXACT_NEWTON and not system.has_nonlocal
        self.ramps = Ramps(system) if system.plan.ramps else None
        self.switches = SwitchLocator(system, method.nodes)
        self.poles = PoleCrossings(system)
        self.branches = RootBranches(system)
        self._start = march.start
        self._places = np.append(0, method.fractions)  # of the nodes, as shares of a step
        self._orders = system.spread(march.orders)
        self._inset = nudge(march.start, march.end) * np.sign(march.end - march.start)
        self._held = False  # whether the solver has a Jacobian that is still good
        self._step = 0.0  # for which `_solve` was made
        self._rate = 1.0  # of contraction, in the last iteration
        self._solve: Solve
        self.soft_start: SoftStart | None = None
        self.jacobian: Linearisation | None = None  # the last that was taken

    @property
    def reactions(self) -> Floats | None:
        """Those of the last Jacobian, if there is one and its fields are few."""
        return self.jacobian.reactions if self.jacobian and len(self.system.columns) <= _MOST_EIGENVALUES else None

    def times(self, clock: Clock, step: float, places: Floats) -> Floats:
        """The times at these shares of a step. They keep just clear of the breaks, on the step's own side."""
        inset = min(self._inset, (clock.until - clock.since) / 4, key=abs)
        first = math.nextafter(clock.since, clock.until) if clock.since == self._start else clock.since + inset
        lower, upper = sorted((first, clock.until - inset))
        return np.minimum(np.maximum(clock.since + (clock.elapsed + step * places), lower), upper)

    def soften(self, clock: Clock, at_break: Sequence[Floats], duration: float) -> None:
        """Brings in over this time the conditions that the state at the clock's last break does not meet."""
        states = [state[None] for state in (*at_break, 0 * at_break[0])]
        time = self.times(Clock(clock.since, clock.until), 0.0, np.zeros(1))
        self.soft_start = SoftStart(self.system, Point(states, time), duration)

    def nodes(self, clock: Clock, start: Sequence[Floats], increments: Floats, step: float) -> Point:
        """The start of a step and its stages. What is free to jump at the start is taken from the stages."""
        states = []
        for order, stages in enumerate(self.method.states(start, increments, step)):
            first = self.method.back_to_start @ stages if order else stages[0]
            if order < len(start):
                first = np.where(self._orders > order, start[order], first)
            states.append(np.concatenate([first[None], stages]))
        return Point(states, self.times(clock, step, self._places))

    def values(self, now: StepperState, increments: Floats) -> Floats:
        """The states at the start of a step and at its stages."""
        values = np.concatenate([now.start[0][None], now.start[0] + increments])
        if now.last is None:
            # Constraints may jump at a break, so what has no rate of its own is taken from just after it.
            values[0] += (self.method.back_to_start @ increments) * ~self.system.has_rate
        return values

    def share(self, now: StepperState, nodes: Point, step: float, at_kinks: bool) -> float:
        """How much of a step may be taken before it meets a pole, a ramp, a switch or a kink. `now` notes which.

        With `at_kinks` it ends at each, since a solution that amplifies errors cannot afford the order that is lost.
        """
        pole = self.poles.share(_continued(now, nodes), self._places) if self.poles else 1.0
        if self.branches and abs(step) > _SHORT * now.clock.shortest_step:  # roots that come closer than that do meet
            pole = min(pole, self.branches.share(_continued(now, nodes), self._places))
        if pole < 1:
            now.near_a_pole = True
            least, approach = _POLE_APPROACH
            return max(approach * pole, least)
        if now.last is None and (turn := self._quickest_turn(step)) > _MOST_TURN:
            return _AIMED_TURN / turn
        share = min(self.ramps.share(nodes, self._places) if self.ramps else 1.0, self.switches.share(nodes))
        if share < 1:
            return share
        share = self.switches.until_a_kink(nodes) if at_kinks else 1.0
        if share == 1 and not self.ramps:  # the ends of a ramp have been found already
            share = self.switches.until_an_unseen_kink(nodes)
        if share == 1 or abs(step) * share <= _KINK_ROUNDING * now.clock.shortest_step:
            return 1.0
        now.interrupted = now.interrupted or step
        return share

    def _quickest_turn(self, step: float) -> float:
        """The radians in this step of the quickest oscillation that a break may have set off, or zero."""
        if self.reactions is not None:
            with suppress(np.linalg.LinAlgError):
                exponents = exponents_in_a_step(self.reactions, step)
                ringing = (exponents.imag > -exponents.real) & (np.abs(exponents) < _FASTEST_TURN)
                return float(exponents.imag[ringing].max(initial=0))
        return 0.0

    def _residual(self, point: Point, step: float = 0.0) -> Floats:
        """The residual at the stages of a `step`, or at one state of the present, with any delayed values put in."""
        residual = residual_with_limits(self.system, point)
        return self.delays.supply(self.system, point, residual, step) if self.delays else residual

    def unresolved(self, clock: Clock, nodes: Point, step: float) -> Unresolved:
        """The cells whose nodes do not show a term of the equations during a step, and whether its own stages do."""
        if abs(step) < _SHORT * clock.shortest_step:
            return {}
        stages = Point([state[1:] for state in nodes.states], nodes.time[1:])
        return self.system.unresolved(stages, self.method.nodes[1:])

    def take(
        self,
        clock: Clock,
        start: Sequence[Floats],
        step: float,
        guess: Floats,
        allowed: Allowed,
        aim: float,
        near_a_pole: bool = False,
        polishing: bool = False,
    ) -> Stages | None:
        """Solves for the stages' increments, to the share `aim` of the tolerance. None asks for a shorter step.

        When it is `polishing` a solved step, the last rate of contraction is not trusted: an inexact inverse may settle
        the large components at once, and a faint one only slowly.
        """
        if self.constant and abs(step - self._step) < _SAME_STEP * abs(step):
            self._step = step
        times = self.times(clock, step, self.method.fractions)
        if not self.system.plan.grid and len(start) > 1:
            # The next step starts from this one's last slope, which magnifies what the iteration leaves.
            aim /= self.method.stages

        def at_stages(increments: Floats) -> Point:
            return Point(self.method.states(start, increments, step), times)

        def correct(increments: Floats) -> Floats:
            """Newton's correction, to subtract from the increments. It factorises anew when that is due."""
            point = at_stages(increments)
            if self._step != step or next(refreshes, False):
                self._factor(point, step, partial(allowed, increments))
            residual = self._residual(point, step)
            if self.soft_start:
                residual = residual - self.soft_start.allowance(clock.elapsed + step * self.method.fractions)
            return self._solve(residual)

        def size(correction: Floats, increments: Floats) -> float:
            """A correction's size over the tolerance, or its move along a ramp or toward a pole if that is larger."""
            found = float((self.system.norms(correction) / allowed(increments)).max())
            if narrow:
                before, after = at_stages(increments + correction), at_stages(increments)
                return max(found, *(_NARROW_WEIGHT * part.moved(before, after) for part in narrow))
            return found

        # A ramp, or the distance from a pole, is far narrower than a step's tolerance, and must be settled too.
        branches = self.branches if near_a_pole or not self.system.plan.grid else None
        narrow = [part for part in (self.ramps, self.poles if near_a_pole else None, branches) if part]
        changing = self.exact and not self.constant and (self._rate > _EXACT_RATE or bool(narrow))
        refreshes = iter(_REFRESHES if changing else ())
        if not self.constant and (self._rate > _REUSABLE_RATE or self._step != step):
            self._forget_jacobian()
        is_predictable = self.constant and not (polishing or self.delays)  # the Jacobian leaves out the past
        expected = max(self._rate, math.ulp(1.0)) ** _RATE_DISTRUST if is_predictable else 1.0
        try:
            stages = solve_stages(correct, guess, size, aim, expected)
            if stages and branches:  # the other fields' quick convergence may have hidden a root that is still moving
                refreshes = iter(_REFRESHES if changing else ())
                stages = solve_stages(correct, stages.increments, size, aim, expected)
        except np.linalg.LinAlgError:
            stages = None
        self._rate = stages.rate if stages else 1.0
        return stages

    def _forget_jacobian(self) -> None:
        """Has the next iteration take and factorise a new Jacobian."""
        self._held = False
        self._step = 0.0

    def _factor(self, point: Point, step: float, allowed: Callable[[], Floats]) -> None:
        """Prepares Newton's correction: exactly for few unknowns, and otherwise from the middle stage's Jacobian."""
        if self.exact:
            self.jacobian = self.system.linearise(point)
            self._solve = factor_small(self.method.coupled(self.jacobian.dense(), step))
        else:
            if not self._held:
                self.jacobian = self.system.linearise(point.member(self.method.stages // 2))
                self.solver.hold(self.jacobian)
            self._solve = self.method.decoupled(self.solver.factor(self.method.shifts / step, allowed()))
        self._held = True
        self._step = step

    def consistent(self, clock: Clock, start: Sequence[Floats], step: float, allowed: Floats) -> Floats:
        """The state, projected onto a constraint such as div(U) = 0, with the pressure that keeps it there.

        Of two very short Euler steps, the first takes the impulse of pressure, and the second finds its true value.
        """
        state = start[0][None]
        rates = [np.zeros_like(state)] * len(start)
        has_rate = self.system.spread(self.system.plan.march.orders if self.system.plan.march else {}) > 0
        first, second = (self.times(clock, step, np.array([count])) for count in (1.0, 2.0))
        self._forget_jacobian()
        self.solver.hold(self.system.linearise(Point([state, *rates], first)))
        solve = self.solver.factor(np.array([1 / step]), allowed)
        state = state - solve(self._residual(Point([state, *rates], first))) * has_rate
        return np.asarray(state - solve(self._residual(Point([state, *rates], second))) * ~has_rate)[0]

    def settle(self, clock: Clock, start: Sequence[Floats], step: float, allowed: Allowed) -> Floats:
        """The increment of a very short Euler step, which puts the algebraic unknowns on their equations.

        Of several roots it takes the one that the fields were on before a break. At the start it takes the one that a
        `guess` leads to, and without one it prefers a root that is positive.
        """
        shifts = np.array([1 / step])

        def point(increment: Floats) -> Point:
            """The state and its rates at the end of the implicit Euler step."""
            states = [start[0] + increment, increment / step]
            for value in start[1:]:
                states.append((states[-1] - value) / step)
            return Point(states, self.times(clock, step, np.ones(1)))

        def factor(increment: Floats) -> Solve:
            self.solver.hold(self.system.linearise(point(increment)))
            return self.solver.factor(shifts, allowed(increment))

        def norm_near(increment: Floats) -> Callable[[Floats], float]:
            limits = _SETTLING_SLACK * allowed(increment)
            return lambda change: float(np.max(self.system.norms(change) / limits))

        self._forget_jacobian()
        still = np.zeros((1, self.system.size))

        def root_from(first: Floats) -> Floats | None:
            with suppress(NewtonFailure, np.linalg.LinAlgError):
                return newton(lambda increment: self._residual(point(increment)), factor, first, norm_near)
            return None

        def is_wanted(root: Floats) -> bool:
            if clock.time != self._start:
                return self.branches.is_on_the_same_root(point(root))
            return is_guessed or bool(((start[0] + root[0])[has_roots] > 0).all())

        nearest = root_from(still)
        if self.branches:
            is_guessed = not self.system.plan.statement.guess.keys().isdisjoint(self.branches.fields)
            has_roots = self.system.spread(dict.fromkeys(self.branches.fields, 1)) > 0
            far = np.where(has_roots, _BEYOND_THE_ROOTS * (np.abs(start[0]).max() or 1.0), still)
            for root in chain([nearest], map(root_from, (far, -far))):
                if root is not None and is_wanted(root):
                    return root
        return still if nearest is None else nearest


def _continued(now: StepperState, nodes: Point) -> Point:
    """The nodes with the state at which the last step ended as their first, unless a break lies between."""
    if now.last is None:
        return nodes
    return Point([np.vstack([now.start[0], nodes.states[0][1:]]), *nodes.states[1:]], nodes.time)
