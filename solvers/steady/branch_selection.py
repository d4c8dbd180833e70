"""Which of a nonlinear problem's steady states is the answer, and what to say of the others.

With no guess it is the state that nature would reach. That is the one that follows from weak data, if it is stable, and
otherwise the one to which the fields drift from rest, the uniform state that the conditions suggest.

Leaving an unstable state along its growing mode is branch switching: see Seydel, Practical Bifurcation and Stability
Analysis (Springer, 3rd edition, 2010).

The state from weak data is found by continuation, as the sources and boundary values rise from nothing. To drift is to
follow M u' = -F(u) in pseudo-time, where the matrix M is called the inertia. The states found so are rough, and to
settle one is to solve to the full accuracy that `level` sets. A mode's natural amplitude is that at which the equations
cease to be linear. A barrier is a pole, or the edge of the range of a root or a logarithm. Notes are sentences for the
user.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress

import numpy as np

from pdsl.compiler.scales import field_scales
from pdsl.language.errors import ProblemError
from pdsl.language.statement import TIME
from pdsl.language.symbols import JetVariable
from pdsl.solvers.base import Stalled
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.steady.continuation import Continuation, Fold, Runaway
from pdsl.solvers.steady.descriptions import description
from pdsl.solvers.steady.inertia import asymmetric_state, physical_inertia
from pdsl.solvers.steady.newton_corrector import FAILURES, DiscreteState
from pdsl.solvers.steady.stability import UnstableMode, instability, natural_disturbance
from pdsl.solvers.steady.step_limiter import StepLimiter

# Solves from a state to the pass's accuracy. It is given the notes on the state if that is the final one.
Settle = Callable[[DiscreteState, list[str] | None], DiscreteState]

_SEED = 1e-6  # of the natural amplitude: an imperfection that is smaller decides nothing
_DESCENTS = 3  # through unstable states, one after another; each doubles the work
_AMPLITUDES = (1.0, -1.0, 4.0, -4.0)  # of the starts from which other states are sought, in likely sizes
_DEGENERATE = 1e-3  # a coefficient that has fallen to this share has vanished, for all that a rough solve can tell
_SLIGHT = 1e-3  # of a field's likely size: a start that is clear of a barrier at rest, and still weak
_NUDGE = 1e-9  # of a field's likely size: a barrier that is nearer to the rest state is on it


def guessed_state(
    level: Level, system: Discretisation, guess: Callable[[Discretisation], DiscreteState], settle: Settle
) -> tuple[DiscreteState, list[str]]:
    """The state near the guess, and the notes on it.

    `guess` gives the user's guess on any mesh. The one possible note says that the state is unstable.
    """
    continuation = Continuation(level, DiscreteState(system, np.zeros((1, system.size))))
    start = continuation.resolved(guess)
    with suppress(*FAILURES):
        start = continuation.nearest(start)
    state = settle(start, None)
    if not _unstable_mode(continuation, state):
        return state, []
    return state, ["This steady state, which the guess chose, is unstable: a small disturbance of it would grow."]


def natural_state(level: Level, rest: DiscreteState, settle: Settle) -> tuple[DiscreteState, list[str]]:
    """The steady state that nature would reach from `rest`, and the notes on it.

    Raises ProblemError if several states have an equal claim.
    """
    return _Search(level, rest, settle).run()


class _Search:
    """Collects the states that the ways from rest lead to, each with its unstable mode if it has one."""

    def __init__(self, level: Level, rest: DiscreteState, settle: Settle) -> None:
        """Starts with no known states. `continuation` makes the rough solves from `rest`, and compares their
        results.
        """
        self.level = level
        self.settle = settle
        self.continuation = Continuation(level, rest)
        self.known: list[tuple[DiscreteState, UnstableMode | None]] = []
        self.folds = False  # whether the branch from weak data turns back before they reach their strength
        self.drift_is_bounded = False  # which suggests that there is a state, though none was reached
        self._first_rest = rest

    def run(self) -> tuple[DiscreteState, list[str]]:
        """Returns the chosen state and the notes on it.

        It tries continuation from weak data, then the drift from rest, and last Newton's method from scattered starts.
        """
        followed = self._from_weak_data()
        if followed and not self._instability_of(followed):
            return self._answer([followed])
        drifted = self._from_rest()
        if followed and (not drifted or self._is_cheap):
            beside = self._stable_from(followed)
            drifted = drifted or beside
        if drifted or followed:
            return self._answer(drifted or [state for state, _ in self.known[:1]])
        return self._from_scattered_starts()

    @property
    def _is_cheap(self) -> bool:
        """Whether a solve costs so little that states may be sought beyond the first."""
        return len(self.level.plan.grid) <= 1

    def _from_weak_data(self) -> DiscreteState | None:
        """The state that continuation reaches, if it does. The continuation that got furthest is kept.

        On a line with a derivative of odd order, as in a similarity boundary layer, it first tries raising the terms
        of lower order in place of the data.
        """
        plan = self.level.plan
        # In a boundary layer a source balances a power of the boundary data, so scaling both alike reverses the flow.
        is_layer = len(plan.grid) == 1 and any(
            order % 2 and name != TIME for field in plan.fields.values() for name, order in field.orders.items()
        )
        for rest in _rest_states(self._first_rest):
            continuation = Continuation(self.level, rest)
            with suppress(*FAILURES):
                if is_layer and not _loses_a_flux(state := continuation.from_weak_terms()):
                    self.continuation = continuation
                    return state
            try:
                state = continuation.from_weak_data()
            except Fold:
                self.continuation = continuation
                self.folds = True
                return None
            except FAILURES:
                if continuation.advanced:
                    self.continuation = continuation
                    return None
                continue
            if not _loses_a_flux(state):
                self.continuation = continuation
                return state
        return None

    def _from_rest(self) -> list[DiscreteState]:
        """The stable states to which the fields drift. If rest is unstable, it is nudged either way."""
        rest = self.continuation.rest
        inertia = physical_inertia(rest.jacobian())
        if inertia is None:
            return []
        try:
            if found := instability(self.continuation, rest):
                return self._departures(found, _SEED, _DESCENTS)
            return self._stable_from(self._settled(self.continuation.relaxed(rest, inertia)))
        except FAILURES as failure:
            self.drift_is_bounded = not isinstance(failure, Runaway)
            return []

    def _stable_from(self, state: DiscreteState, descents: int = _DESCENTS) -> list[DiscreteState]:
        """The state if it is stable, and otherwise the stable ones that a disturbance leads to.

        The way may pass through at most `descents` unstable states.
        """
        if _loses_a_flux(state):
            return []
        if not (found := self._instability_of(state)):
            return [state]
        return self._departures(found, 1.0, descents - 1) if descents else []

    def _departures(self, found: UnstableMode, size: float, descents: int) -> list[DiscreteState]:
        """The stable states reached by following a mode either way, from `size` times its natural amplitude.

        They may lie beyond at most `descents` further unstable states.
        """
        continuation = self.continuation
        system = found.state.system
        reached: list[DiscreteState] = []
        with suppress(*FAILURES):
            disturbance = natural_disturbance(continuation, found)
            continuation.least_amplitude = continuation.least_amplitude or _SEED * continuation.length(
                system, disturbance
            )
            disturbance *= np.sign(system.means(disturbance).sum()) or 1.0
            for sign in (1, -1):
                with suppress(*FAILURES):
                    start = found.state.plus(sign * size * disturbance)
                    end = self._settled(continuation.relaxed(start, found.inertia, found.rate))
                    # It has drifted back to a state that is known to be unstable.
                    is_circle = size == 1 and self._entry(end) and self._instability_of(end)
                    reached += [] if is_circle else self._stable_from(end, descents)
        if not reached and found.alternative:
            return self._departures(found.alternative, size, descents)
        return self._distinct(reached)

    def _settled(self, state: DiscreteState) -> DiscreteState:
        """The state at the pass's accuracy, since two rough states may be one where the equations magnify errors."""
        if entry := self._entry(state):
            return entry[0]
        try:
            return self.settle(state, None) if self.level.adaptive else state
        except Stalled:  # which is raised again if this state is chosen
            return state

    def _from_scattered_starts(self) -> tuple[DiscreteState, list[str]]:
        """The answer and its notes where no path leads from rest, by Newton's method from wherever it can start."""
        reached = []
        if self.folds and self._is_cheap:
            for start in _scattered_starts(self.continuation):
                with suppress(*FAILURES):
                    reached.append(self._settled(self.continuation.nearest(start)))
        try:
            reached = self._distinct(reached or [self.settle(_finite_start(self.continuation), None)])
        except Stalled:
            if self.drift_is_bounded or not self.folds:
                raise
            raise Stalled(
                "Newton's method failed, and the problem may have no solution: as its data are raised from nothing, "
                "the steady state runs away before they reach their full strength, and the fields settle nowhere "
                "else. Weaken the load or the source. If there is a distant state, give a `guess` near it."
            ) from None
        stable = self._distinct([end for state in reached for end in self._stable_from(state)])
        return self._answer(stable or reached)

    def _answer(self, claimants: list[DiscreteState], may_retry: bool = True) -> tuple[DiscreteState, list[str]]:
        """The one claimant at the pass's accuracy, with the notes on it. Raises ProblemError if there are several.

        The claimants are the states that have an equal claim to be the answer.
        """
        if len(claimants) > 1:
            lines = "".join(f"\n  {self._listed(state)}" for state, _ in self._ranked())
            raise ProblemError(
                f"the problem has several steady states, and nothing in it favours one. Add the guess of one:{lines}"
            )
        chosen = claimants[0]
        notes = self._notes(chosen)
        settled = self.settle(chosen, notes)
        if not self.level.adaptive or self.continuation.alike(settled, chosen) or not may_retry:
            return settled, notes
        # A finer mesh has no such state, so the one that it has instead is judged afresh.
        self.known = [entry for entry in self.known if not self.continuation.alike(entry[0], chosen)]
        return self._answer(self._stable_from(settled) or [settled], may_retry=False)

    def _notes(self, chosen: DiscreteState) -> list[str]:
        """Sentences on the chosen state's instability, and on the other states that were found."""
        others = [state for state, _ in self._ranked() if not self.continuation.alike(state, chosen)]
        notes = [f"Another steady state was found: {self._listed(state)}" for state in others]
        if self._instability_of(chosen):
            return ["This steady state is unstable: a small disturbance would grow. No stable one was found.", *notes]
        return notes

    def _ranked(self) -> list[tuple[DiscreteState, UnstableMode | None]]:
        """The known states with their unstable modes, the stable ones first."""
        return sorted(self.known, key=lambda entry: entry[1] is not None)

    def _listed(self, state: DiscreteState) -> str:
        """The state in words, for a note or an error."""
        return description(self.continuation, state, " (unstable)" if self._instability_of(state) else "")

    def _entry(self, state: DiscreteState) -> tuple[DiscreteState, UnstableMode | None] | None:
        """What is known of this state already, if anything."""
        return next(
            (entry for entry in self.known if entry[0] is state or self.continuation.alike(entry[0], state)), None
        )

    def _instability_of(self, state: DiscreteState) -> UnstableMode | None:
        """The state's unstable mode, or None if it is stable. The state is added to those that are known."""
        if not (entry := self._entry(state)):
            entry = state, _unstable_mode(self.continuation, state)
            self.known.append(entry)
        return entry[1]

    def _distinct(self, states: list[DiscreteState]) -> list[DiscreteState]:
        """The states without those that are alike to an earlier one."""
        kept: list[DiscreteState] = []
        for state in states:
            if not any(self.continuation.alike(state, other) for other in kept):
                kept.append(state)
        return kept


def _unstable_mode(continuation: Continuation, state: DiscreteState) -> UnstableMode | None:
    """The state's fastest growing mode. None if none grows, or if its Jacobian is singular."""
    try:
        return instability(continuation, state)
    except np.linalg.LinAlgError:  # the state is degenerate, and its linearisation says nothing
        return None


def _rest_states(rest: DiscreteState) -> Iterator[DiscreteState]:
    """Yields the uniform states to start a continuation from, leaving out any at which the equations have no value.

    The first is `rest`, moved slightly if it lies on a barrier. The second is a field's likely size above it, or below
    it if the equations have no value above.
    """
    scales = field_scales(rest.system.plan.statement)
    lift = rest.system.uniform({name: scale.size for name, scale in scales.items()})
    poles = StepLimiter(rest.system)
    on_a_barrier = poles and poles.reach(rest.values + _NUDGE * lift, -2 * _NUDGE * lift) < 1
    lift *= 1 if np.isfinite(rest.plus(lift).residual()).all() else -1
    for share in (_SLIGHT, 1.0) if on_a_barrier else (0.0, 1.0):
        if np.isfinite((state := rest.plus(share * lift)).residual()).all():
            yield state


def _finite_start(continuation: Continuation) -> DiscreteState:
    """The first of the scattered starts at which the equations have a value, or rest if there is none.

    Rest has none where a viscosity is a negative power of a slope, for example.
    """
    starts = (start for start in _scattered_starts(continuation) if np.isfinite(start.residual()).all())
    return next(starts, continuation.rest)


def _scattered_starts(continuation: Continuation) -> Iterator[DiscreteState]:
    """Rest, and asymmetric states of several amplitudes around it."""
    rest = continuation.rest
    shape = asymmetric_state(rest.system) * rest.system.spread(
        np.where(np.isfinite(continuation.sizes), continuation.sizes, 0.0)
    )
    yield rest
    yield from (rest.plus(amplitude * shape) for amplitude in _AMPLITUDES)


def _loses_a_flux(state: DiscreteState) -> bool:
    """Whether a condition on a flux, such as h*h_x = h, is met only because its coefficient vanishes.

    The slope is then infinite, and a grid, whose slopes are finite, lets any flux escape there.
    """
    system = state.system
    uniform = DiscreteState(system, system.uniform(system.means(state.values))[None])
    for term, typical in zip(state.jacobian().coefficients, uniform.jacobian().coefficients):
        is_flux = term.normal is not None and term.jet == JetVariable(term.field, (term.normal,), term.jet.at)
        if is_flux and (np.abs(term.values) < _DEGENERATE * np.abs(typical.values)).all():
            return True
    return False
