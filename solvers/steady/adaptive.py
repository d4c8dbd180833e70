"""One pass over a steady problem: solve by Newton's method, estimate, mark and refine, until the mesh is fine enough.

The loop is that of Verfürth, A Posteriori Error Estimation Techniques for Finite Element Methods (Oxford, 2013).

A pass is one solve of the whole problem at one accuracy, and `level` holds its settings. `system` is the discrete
equations on one mesh. A `DiscreteState` is a vector of unknowns with its system. A field's deviation is its RMS about
its mean. Notes are sentences for the user, as on a state's stability. A field's natural rate is its equation's leading
coefficient, scaled by the domain's lengths.
"""

from contextlib import suppress

import numpy as np

from pdsl.compiler.point import Point
from pdsl.compiler.scales import field_scales
from pdsl.fields.base import Floats
from pdsl.solvers.base import Stalled
from pdsl.solvers.discretisation.interface import Discretisation, with_unresolved
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.result import PassResult
from pdsl.solvers.steady.branch_selection import guessed_state, natural_state
from pdsl.solvers.steady.continuation import Continuation, Runaway
from pdsl.solvers.steady.degeneracy import advice_without_a_state, degenerate_boundary
from pdsl.solvers.steady.held_constants import fitted_to_constants
from pdsl.solvers.steady.inertia import Capacity, asymmetric_state, natural_rates
from pdsl.solvers.steady.newton_corrector import FAILURES, DiscreteState, NewtonCorrector
from pdsl.solvers.steady.solvability import singular_problem

_MOST_ROUNDS = 40  # of refinement: enough to halve a cell until rounding cannot tell its ends apart
_RETRIES = 3  # on finer meshes after a failure, less one for each further dimension, where they cost more
_WAVE = 0.1  # of a field's likely size: a disturbance that keeps a coefficient from vanishing in a uniform state
_WAVE_PHASE = 3.0  # radians across all unknowns: about half a wave, so that it is smooth and has no symmetry
_GAIN_SIZE = 200_000  # unknowns; a singular problem shows on smaller grids first


class RefinementFailure(Stalled):
    """A pass has failed where a coarser one came through."""


def solve_steady(level: Level, system: Discretisation, previous: PassResult | None) -> PassResult:
    """Solves one pass of a steady problem, from a checkpoint, from the `previous` pass's answer, or from a guess.

    The first pass chooses among a nonlinear problem's states. Later ones refine that state, and keep its notes.
    """
    saved = level.memo.saved
    system = level.admit(system.restored(saved["mesh"]) if saved else system)
    solver = _AdaptiveSolver(level, system, is_solvable=bool(previous))
    if saved:
        notes = list(saved.get("notes", ()))
        state = solver.settle(DiscreteState(system, saved["state"]), notes)
    elif previous:
        notes = previous.notes
        state = solver.settle(DiscreteState(previous.system, previous.state).start_on(system), notes)
    else:
        state, notes = _first_state(level, system, solver)
    system = state.system
    gain = solver.gain(state) if system.linear and system.size < _GAIN_SIZE else None
    details = {"unknowns": system.size, **({"notes": notes} if notes else {})}
    moments = system.means(state.values), state.deviations
    return PassResult(system.without_caches(), system.fields(state.values), *moments, details, gain, state.values)


def _first_state(level: Level, system: Discretisation, solver: "_AdaptiveSolver") -> tuple[DiscreteState, list[str]]:
    """The solution of a first pass, and the notes on it."""
    start = _guess(system)
    if level.adaptive and (layered := system.graded_for_layers(Point([start.values]))):
        start = _guess(level.admit(layered))
    if system.linear:
        return solver.settle(start, []), []
    if level.plan.statement.guess:
        return guessed_state(level, start.system, _guess, solver.settle)
    return natural_state(level, start, solver.settle)


def _guess(system: Discretisation) -> DiscreteState:
    """The user's guess, and in any other field the uniform value that its conditions suggest."""
    scales = {} if system.linear else field_scales(system.plan.statement)
    values = system.uniform({name: scale.offset for name, scale in scales.items()})[None]
    system.start(Point([values]))
    return DiscreteState(system, values)


class _AdaptiveSolver:
    """Solves to the pass's accuracy. If the pass is not adaptive, that is on the mesh of `given`."""

    def __init__(self, level: Level, given: Discretisation, is_solvable: bool) -> None:
        """Makes the `corrector`, which runs Newton's method on one mesh. `is_solvable` only shapes the error
        message.
        """
        self.level = level
        self.given = given
        self.is_solvable = is_solvable  # whether a coarser pass has found a solution
        self.corrector = NewtonCorrector(level, self.allowed)

    def allowed(self, state: DiscreteState) -> Floats:
        """The error to allow in each field of this state."""
        return self.level.allowed(state.deviations, np.abs(state.system.means(state.values)))

    def settle(self, state: DiscreteState, notes: list[str] | None) -> DiscreteState:
        """Solves from this state, and refines the mesh, until both are at the pass's target.

        `notes` is None while the state is only on trial, and a solve that is resumed must not start from it.
        """
        level = self.level
        retries = 0
        state = state if level.adaptive or state.system is self.given else state.start_on(self.given)
        for _ in range(_MOST_ROUNDS):
            system = state.system
            try:
                state = self._solved(state)
                errors = system.indicators(state.values, self.allowed(state)) if level.adaptive else {}
                missed = system.unresolved(Point([state.values]))
                finer = system.refined(with_unresolved(errors, missed))
            except FAILURES as failure:
                # A mesh can be too coarse to have a solution at all, most often at its ends.
                retries += 1
                if retries > (1 if system.linear else _RETRIES - max(len(level.plan.grid) - 1, 0)):
                    raise _explained(state, failure, self.is_solvable) from None
                finer = system.after_failure(level.adaptive)
            if finer is None:
                return state
            state = state.start_on(level.admit(finer))
            if notes is not None:
                level.memo.keep({"mesh": finer.saved(), "state": state.values.copy(), "notes": notes}.copy)
        raise Stalled(
            f"Its grid still needed more cells after {_MOST_ROUNDS} refinements, as it does where a solution is "
            "singular. Look for a source, a coefficient or a condition that makes it infinite."
        )

    def _solved(self, start: DiscreteState) -> DiscreteState:
        """The solution on the mesh of `start`, by Newton's method, from there or from a better shape.

        Failing that, pseudo-transient continuation follows M u' = -F(u) to rest, where the `Capacity` M gives each
        field its natural rate.
        """
        try:
            return self.corrector.solve(start)
        except FAILURES:
            if start.system.linear or not np.isfinite(start.residual()).all():
                raise
        if (shaped := fitted_to_constants(start)) is not start:
            with suppress(*FAILURES):
                return self.corrector.solve(shaped)
        system = start.system
        sizes = system.spread({name: scale.size for name, scale in field_scales(system.plan.statement).items()})
        wave = _WAVE * sizes * np.cos(np.linspace(0, _WAVE_PHASE, system.size))
        inertia = Capacity(natural_rates(start.plus(wave).jacobian()))
        continuation = Continuation(self.level, DiscreteState(system, 0 * start.values))
        return self.corrector.solve(continuation.relaxed(start, inertia, adaptive=False))

    def gain(self, state: DiscreteState) -> float:
        """The dimensionless size of a linear problem's response to a test source, which estimates the inverse's norm.

        The source is scaled by the natural rates. Passes compare their gains, since a singular problem's grows without
        bound as the mesh is refined.
        """
        system = state.system
        sizes = self.allowed(state)
        # The tolerances put several fields' units on a par. One field needs none.
        sizes = np.where(np.isfinite(sizes) & (len(sizes) > 1), sizes, 1.0)
        rates = np.abs(natural_rates(state.jacobian())) * sizes
        response = system.norms(self.corrector.last_inverse(system.weighted(rates, asymmetric_state(system)))) / sizes
        return float(np.max(response[: len(system.plan.statement.fields)]))


def _explained(state: DiscreteState, failure: Exception, is_solvable: bool) -> Exception:
    """The error to raise for a solve that has failed from this state."""
    system = state.system
    undefined = ~np.isfinite(state.residual()[0])
    for name, field in system.plan.fields.items():
        own = undefined[system.columns[name]]  # a field has as many rows as unknowns
        if own.any():
            in_equation = (own & ~system.is_constraint[system.columns[name]]).any()
            what = field.relation.origin.cite() if in_equation else "a condition"
            advice = "" if system.linear else " Give a `guess` at which it has one."
            return Stalled(f"{what[0].upper()}{what[1:]} has no finite value in parts of the domain.{advice}")
    if system.linear:
        return singular_problem()
    if is_solvable:  # so a guess would not help
        cause = degenerate_boundary(system.plan.statement) or (
            "That happens where the solution is singular, or where the equations magnify rounding errors."
        )
        return RefinementFailure(f"Newton's method converged on a coarser mesh, but on a finer one {failure}. {cause}")
    runs_away = isinstance(failure, Runaway) and not system.plan.statement.guess  # from a guess, that shows nothing
    doubt = ", so the problem may have no solution" if runs_away else ""
    return Stalled(
        f"Newton's method failed, with damping and then with continuation: {failure}{doubt}. "
        + advice_without_a_state(system.plan.statement)
    )
