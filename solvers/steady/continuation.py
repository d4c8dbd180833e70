"""Two ways to a steady state from afar: homotopy in the strength of the data, and pseudo-transient continuation.

The first is the Newton homotopy of Allgower and Georg, Introduction to Numerical Continuation Methods (SIAM, 2003).
The second is that of Kelley and Keyes, SIAM J. Numer. Anal. 35 (1998), with steps short enough for a mode to grow.
Both adapt the mesh as they go, since a mesh that is too coarse has states of its own.

`rest` is the uniform state that the conditions suggest, and a field's likely size is estimated from the statement.
Pseudo-time follows M u' = -F(u), where the matrix M is the inertia: a `Capacity` scales each field's value, and
`Stiffness` is the highest derivatives. Its unit is the time in which a disturbance crosses the domain. The speed is the
reciprocal of the step. The states found are rough, and later passes, which are solves to full accuracy, refine them. A
multiplier is an unknown uniform source, added to an equation so that one more condition can be imposed.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

import numpy as np

from pdsl.compiler.scales import field_scales
from pdsl.fields.base import Floats
from pdsl.numerics.newton import NewtonFailure
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.steady.inertia import Capacity, Inertia, Stiffness
from pdsl.solvers.steady.newton_corrector import FAILURES, DiscreteState, NewtonCorrector
from pdsl.solvers.steady.step_limiter import StepLimiter

_ROUGH = 3e-3  # the accuracy along the way, which need only tell one state from another
_ROUNDING = 1e-13  # relative: what an iteration can be asked for on any mesh
_NOISE = 1e3 * _ROUNDING  # and what two states may differ by all the same
_FLAT_SHARE = 0.01  # of the error allowed along the way, for the mesh of a field that is still nearly uniform
_SMALLEST = 1e-120  # the least relative tolerance, so that its square does not underflow
_MOST_UNKNOWNS = 20_000  # a finer mesh is left to the passes, which take one or two factorisations on it
_GUESS_REFINEMENTS = 12  # a guess that needs more has a jump, and is only a start
_ALIKE = 0.02  # states that differ by less than this share of their amplitude are one

_ATTEMPTS = 100  # enough for data that grow by twenty decades
_AIMED_RATIO = 0.3  # of successive corrections, which grows in proportion to the step
_CUTS = (0.03, 0.5)  # the least and the most that is kept of a step that has failed
_BLIND_CUT = 0.1  # where the iteration failed before it showed a ratio
_EASY_FACTORISATIONS = 2  # a step that needs no more was well within the reach of Newton's method
_EASY_GROWTH = 3.0  # the factor by which the step grows after such a step,
_GROWTH = 1.5  # and after any other
_STALLED = 1e-3  # a step that is this share of the way behind, or of the way ahead, leads nowhere
_WEAKEST = 1e-14  # share of the data, which rounding would lose
_FOLD_SLOPE = 5.0  # times the mean slope; a parabola's is 15 times that where the steps stall

_RELAXATION_STEPS = 150  # several times what it takes to get from the first speed to the settled one
_FIRST_SPEED = 10.0  # about the rate of the slowest mode of diffusion
_SETTLED_SPEED = 1e-4  # at which a step is as good as one of Newton's method itself
_HOPELESS_SPEED = 1e12  # times the fastest growth: so short a step moves the fields by rounding errors
_LENGTHENING = 3.0  # the factor by which the step grows after one that succeeds,
_SHORTENING = 5.0  # and by which it shrinks after one that fails
_MOST_STALLS = 6  # failed steps after one that hardly moved
_MARGIN = 1.25  # of the speed over a rate of growth, at which a step magnifies that mode fivefold
_GROWING_STEPS = 10  # which magnify a seed ten million times
_RUNAWAY = 2.0  # each time the rate of growth has risen by this factor, it may be a blow-up
_STRETCHES = 1.5 ** np.arange(60)  # of a step, up to 1e10
_APPROACHES = 9  # to a pole, each of which leaves a tenth of the way


class Fold(NewtonFailure):
    """The branch turns back, or grows without bound, before the data reach their full strength."""


class Runaway(NewtonFailure):
    """In pseudo-time the fields grow ever faster, and nothing ahead would stop them."""


class _PseudoTimeStep:
    """Chooses `speed`, the reciprocal of the step in pseudo-time."""

    def __init__(self, growth: float) -> None:
        """Starts with steps short enough for a mode whose rate is `growth` to grow. That is zero if none is known."""
        self.speed = _MARGIN * growth or _FIRST_SPEED
        self._known_growth = growth
        self._fastest_growth = max(growth, 1.0)
        self._length = np.inf
        self._velocity = np.inf
        self._steps = 0
        self._stalls = 0

    def accept(self, length: float) -> bool:
        """Takes note of a step that moved the fields this far. Returns whether they grow much faster than before."""
        before = self._velocity
        self._length = length
        self._velocity = self.speed * length
        self._steps += 1
        # A step longer than a mode's time of growth would damp it, and end at an unstable state.
        growth = self.speed * (1 - before / self._velocity) if self._velocity > before else 0.0
        seeded = self._known_growth if self._steps < _GROWING_STEPS else 0.0
        self.speed = max(self.speed / _LENGTHENING, _MARGIN * max(growth, seeded))
        if accelerates := growth > _RUNAWAY * self._fastest_growth:
            self._fastest_growth = growth
        return accelerates

    def reject(self, travelled: float) -> None:
        """Shortens the step after a failure. Raises once that has stopped helping.

        `travelled` is the distance from the start, beside which the last good step may have been negligible.
        """
        self.speed *= _SHORTENING
        self._stalls += self._length < _STALLED * travelled
        if self._stalls > _MOST_STALLS:
            raise NewtonFailure("the fields are driven to where the equations are singular or have no value")
        if self.speed > _HOPELESS_SPEED * self._fastest_growth:
            raise NewtonFailure("no step in pseudo-time is short enough")


class Continuation:
    """Rough solves from afar, which measure a state by its departure from the uniform state `rest`."""

    def __init__(self, level: Level, rest: DiscreteState) -> None:
        """Makes the `corrector`, which runs Newton's method on one mesh to a rough accuracy. `level` holds the
        problem's plan and the limits on memory and time.
        """
        self.level = level
        self.rest = rest
        self.corrector = NewtonCorrector(level, self._allowed)
        self.advanced = False  # whether any share of the data has been solved for
        self.least_amplitude = 0.0  # so that states which are rest but for rounding are alike
        self._moved = rest

    def from_weak_data(self) -> DiscreteState:
        """Solves F(u) = left * F(rest) as `left` falls from 1 to 0, which raises all the data together from nothing."""

        def solve(near: DiscreteState, left: float) -> DiscreteState:
            source = left * self._rest_on(near.system).residual() if left else 0.0
            return self.corrector.solve(near, source, damped=False)

        return self._followed(solve)

    def from_weak_terms(self) -> DiscreteState:
        """Scales the terms of lower order by 1 - left, as when a flow's Reynolds number is raised from zero."""

        def solve(near: DiscreteState, left: float) -> DiscreteState:
            return self.corrector.step(self._rest_on(near.system), Stiffness(), left / (1 - left), near)

        return self._followed(solve)

    def _followed(self, solve: Callable[[DiscreteState, float], DiscreteState]) -> DiscreteState:
        """Follows a branch while `left` falls from 1 to 0. Where that is easy, it takes one step.

        `solve` takes a nearby state and a value of `left`. Raises Fold if the steps stall where the branch is steep,
        and NewtonFailure if they stall otherwise.
        """
        state = self.rest
        left = step = 1.0
        slope = 0.0  # how far the state moved in the last step, for each unit of `left`
        self.advanced = False
        for _ in range(_ATTEMPTS):
            step = min(step, left)
            before = self.corrector.factorisations
            try:
                found = solve(state, left - step)
                if finer := self.finer(found):
                    state = state.start_on(finer)
                    with suppress(NewtonFailure):  # so that the next step need not make up for the mesh as well
                        state = solve(state, left) if self.advanced else state
                    continue
            except NewtonFailure as failure:
                step *= float(np.clip(np.nan_to_num(_AIMED_RATIO / failure.ratio, nan=_BLIND_CUT), *_CUTS))
                if step < max(_STALLED * min(left, 1 - left), _WEAKEST * left):
                    break
                continue
            slope = self.length(state.system, found.values - state.values) / step
            state = found
            left -= step
            self.advanced = True
            if not left:
                return state
            step *= _EASY_GROWTH if self.corrector.factorisations - before <= _EASY_FACTORISATIONS else _GROWTH
        else:
            raise NewtonFailure("it advances too slowly")
        if self.advanced and slope * (1 - left) > _FOLD_SLOPE * self.distance(state, self.rest):
            raise Fold("its branch ends")
        raise NewtonFailure("it cannot advance")

    def relaxed(
        self, start: DiscreteState, inertia: Inertia, growth: float = 0.0, adaptive: bool = True
    ) -> DiscreteState:
        """The steady state that the fields drift to from `start`, in ever longer implicit steps of pseudo-time.

        `growth` is the rate of a mode that is known to grow. Raises Runaway or NewtonFailure if they do not settle.

        If it is `adaptive`, the mesh is refined on the way.
        """
        state = start
        pseudo_step = _PseudoTimeStep(growth)
        for _ in range(_RELAXATION_STEPS):
            try:
                found = self.corrector.step(state, inertia, pseudo_step.speed)
            except FAILURES:
                pseudo_step.reject(self.distance(state, start))
                continue
            if adaptive and (finer := self.finer(found)):
                state = state.start_on(finer)
                continue
            change = found.values - state.values
            state = found
            accelerates = pseudo_step.accept(self.length(state.system, change))
            if accelerates and isinstance(inertia, Capacity) and self._runs_away(state, change, inertia):
                raise Runaway("the fields run away")
            if pseudo_step.speed < _SETTLED_SPEED:
                return self.nearest(state) if adaptive else self.corrector.solve(state)
        raise NewtonFailure("the fields drift without settling")

    def _runs_away(self, state: DiscreteState, change: Floats, inertia: Capacity) -> bool:
        """Whether nothing pushes back where the state changes most, however far it goes on in that direction.

        It extrapolates the last `change` ever further, short of any pole, and watches the sign of that row's residual.
        """
        system = state.system
        moving = system.weighted(np.sign(inertia.factors) / self.sizes, change)[0]
        row = np.argmax(np.abs(moving))
        poles = StepLimiter(system)
        approaches = 0
        for stretch in _STRETCHES:
            reach = poles.reach(state.values, stretch * change) if poles else 1.0
            state = state.plus(reach * stretch * change)
            if state.residual()[0, row] * moving[row] > 0:
                return False
            approaches += reach < 1
            if approaches == _APPROACHES:
                break
        return True

    def resolved(self, guess: Callable[[Discretisation], DiscreteState]) -> DiscreteState:
        """A guess on a mesh that shows its shape, since a coarser one would turn it into another guess."""
        state = guess(self.rest.system)
        for _ in range(_GUESS_REFINEMENTS):
            if not (finer := self.finer(state)):
                break
            state = guess(finer)
        return state

    def nearest(self, start: DiscreteState) -> DiscreteState:
        """The state that damped Newton steps reach. A mesh that proves too coarse may mislead them, so they restart."""
        for _ in range(_ATTEMPTS):
            found = self.corrector.solve(start)
            if not (finer := self.finer(found)):
                break
            start = start.start_on(finer)
        return found

    def finer(self, state: DiscreteState) -> Discretisation | None:
        """A mesh that resolves the state better. None if it is roughly resolved, or a larger is not worth while."""
        system = state.system
        allowed = _ROUGH * state.deviations + _FLAT_SHARE * self._allowed(state)
        finer = system.refined(system.indicators(state.values, allowed))
        return self.level.admit(finer) if finer and finer.size <= _MOST_UNKNOWNS else None

    def alike(self, first: DiscreteState, second: DiscreteState) -> bool:
        """Whether two rough states are the same one."""
        amplitude = max(self.distance(state, self.rest) for state in (first, second))
        level = self.length(first.system, first.values)
        return self.distance(first, second) <= _ALIKE * max(amplitude, self.least_amplitude) + _NOISE * level

    def distance(self, state: DiscreteState, other: DiscreteState) -> float:
        """The `length` of the difference of two states, on the first one's mesh."""
        return self.length(state.system, state.values - other.on(state.system).values)

    def length(self, system: Discretisation, change: Floats) -> float:
        """The dimensionless norm of a change: the largest RMS of any field, over that field's likely size."""
        return float(np.max(system.norms(change) / self.sizes))

    @cached_property
    def sizes(self) -> Floats:
        """Each field's likely size. A multiplier's is infinite, since it follows from the others."""
        scales = field_scales(self.level.plan.statement)
        return np.array([scales[name].size if name in scales else np.inf for name in self.level.plan.fields])

    def _allowed(self, state: DiscreteState) -> Floats:
        """The absolute error to allow in each field of a rough solve, from the state's amplitude.

        All fields get the same fraction of their likely sizes. A tolerance relative to its own size would make a field
        that starts from zero seem to diverge.
        """
        system = state.system
        departure = self.length(system, state.values - self._rest_on(system).values)
        amplitude = min(departure, self.length(system, state.values))
        return (_ROUGH * amplitude + _SMALLEST) * self.sizes + _ROUNDING * system.norms(state.values)

    def _rest_on(self, system: Discretisation) -> DiscreteState:
        """The rest state on this mesh. The last one is kept, since many solves share a mesh."""
        if self._moved.system is not system:
            self._moved = self.rest.on(system)
        return self._moved
