"""Problems that are solved all at once, by Newton's method on a mesh that adapts."""

from dataclasses import replace

import numpy as np

from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.resolution import unresolved_cells
from pdsl.compiler.grid.system import System
from pdsl.compiler.grid.tractions import with_matched_tractions
from pdsl.compiler.point import Point
from pdsl.compiler.scales import field_scales
from pdsl.fields.base import Floats
from pdsl.solvers.base import Stalled
from pdsl.solvers.collocation.meshing import cell_errors, graded, graded_for_layers, halved, refined, with_unresolved
from pdsl.solvers.collocation.saving import restored_mesh, saved_mesh
from pdsl.solvers.discretisation.level import Level, Outcome
from pdsl.solvers.steady.continuation import Paths
from pdsl.solvers.steady.corrector import FAILURES, Corrector, State
from pdsl.solvers.steady.inertia import Capacity, lopsided, natural_rates
from pdsl.solvers.steady.poles import with_dead_zones
from pdsl.solvers.steady.refusals import singular_problem
from pdsl.solvers.steady.states import guessed_state, natural_state

_ROUNDS = 40
_RETRIES = 3
_GAIN_SIZE = 200_000  # unknowns; a singular problem shows on smaller grids first


def solve_steady(level: Level, mesh: Mesh, previous: Outcome | None) -> Outcome:
    """The first pass chooses among a nonlinear problem's states. Later ones refine that state, and keep its notes."""
    level = replace(level, plan=with_dead_zones(with_matched_tractions(level.plan)))
    saved = level.memo.saved
    system = level.system(restored_mesh(saved["mesh"]) if saved else mesh)
    solver = _Solver(level, system)
    if saved:
        notes = list(saved.get("notes", ()))
        state = solver.settle(State(system, saved["state"]), notes)
    elif previous:
        notes = list(previous.details.get("notes", ()))
        state = solver.settle(State(System(level.plan, previous.mesh), state_of(previous)).start_on(system), notes)
    else:
        layered = graded_for_layers(_guess(system).jacobian()) if level.adaptive else None
        state = _guess(level.system(layered) if layered else system)
        if system.linear:
            state, notes = solver.settle(state, []), []
        elif level.plan.statement.guess:
            state, notes = guessed_state(level, state.system, _guess, solver.settle)
        else:
            state, notes = natural_state(level, state, solver.settle)
    system = state.system
    fields = {name: system.field(state.values[0], name) for name in level.plan.fields}
    gain = solver.gain(state) if system.linear and system.size < _GAIN_SIZE else None
    details = {"unknowns": system.size, **({"notes": notes} if notes else {})}
    return Outcome(fields, replace(system.mesh), details, gain)


def state_of(outcome: Outcome) -> Floats:
    return np.concatenate([field.values.ravel() for field in outcome.fields.values()])[None]


def _guess(system: System) -> State:
    scales = {} if system.linear else field_scales(system.plan.statement)
    values = system.spread({name: scale.offset for name, scale in scales.items()})[None]
    system.start(Point([values]))
    return State(system, values)


class _Solver:
    """Solves to the pass's accuracy. If the pass is not adaptive, that is on the mesh of `given`."""

    def __init__(self, level: Level, given: System) -> None:
        self.level = level
        self.given = given
        self.corrector = Corrector(level, self.allowed)

    def allowed(self, state: State) -> Floats:
        return self.level.allowed(state.deviations, np.abs(state.system.means(state.values)))

    def settle(self, state: State, notes: list[str] | None) -> State:
        """`notes` is None while the state is only on trial, and a solve that is resumed must not start from it."""
        level, retries = self.level, 0
        state = state if level.adaptive or state.system.mesh is self.given.mesh else state.start_on(self.given)
        for _ in range(_ROUNDS):
            system = state.system
            try:
                state = self._solved(state)
                errors = cell_errors(system, state.values, self.allowed(state)) if level.adaptive else {}
                missed = unresolved_cells(system.watched, Point([state.values]))
                finer = refined(level.plan, system.mesh, with_unresolved(errors, missed))
            except FAILURES as failure:
                # A mesh can be too coarse to have a solution at all, most often at its ends.
                if (retries := retries + 1) > (1 if system.linear else _RETRIES - max(len(level.plan.grid) - 1, 0)):
                    raise _explained(state, failure) from None
                finer = halved(system.mesh)
                if level.adaptive and not system.linear and len(level.plan.grid) == 1:
                    finer = graded(finer, level.plan.statement.domain)
            if finer is None:
                return state
            state = state.start_on(level.system(finer))
            if notes is not None:
                level.memo.keep({"mesh": saved_mesh(finer), "state": state.values.copy(), "notes": notes}.copy)
        raise Stalled(
            f"Its grid still needed more cells after {_ROUNDS} refinements, as it does where a solution is singular. "
            "Look for a source, a coefficient or a condition that makes it infinite."
        )

    def _solved(self, start: State) -> State:
        try:
            return self.corrector.solve(start)
        except FAILURES:
            if start.system.linear or not np.isfinite(start.residual()).all():
                raise
        system = start.system
        sizes = system.spread({name: scale.size for name, scale in field_scales(system.plan.statement).items()})
        wave = 0.1 * sizes * np.cos(np.linspace(0, 3, system.size))  # a constant can make a coefficient vanish
        inertia = Capacity(natural_rates(start.plus(wave).jacobian()))
        paths = Paths(self.level, State(system, 0 * start.values))
        return self.corrector.solve(paths.relaxed(start, inertia, adaptive=False))

    def gain(self, state: State) -> float:
        """How strongly the solution answers a source of natural size. It is unbounded for a singular problem."""
        system = state.system
        sizes = self.allowed(state)
        sizes = np.where(np.isfinite(sizes) & (len(sizes) > 1), sizes, 1.0)
        rates = np.abs(natural_rates(state.jacobian())) * sizes
        response = system.norms(self.corrector.last_inverse(system.weighted(rates, lopsided(system)))) / sizes
        return float(np.max(response[: len(system.plan.statement.fields)]))


def _explained(state: State, failure: Exception) -> Exception:
    system, residual = state.system, state.residual()[0]
    for group, rows in zip(system.layout.groups, system.rows):
        if not np.isfinite(residual[rows]).all():
            what = system.plan.fields[group.field].relation.origin.cite() if group.axis is None else "a condition"
            advice = "" if system.linear else " Give a `guess` at which it has one."
            return Stalled(f"{what[0].upper()}{what[1:]} has no finite value in parts of the domain.{advice}")
    if system.linear:
        return singular_problem()
    advice = "try another `guess`, or none" if system.plan.statement.guess else "give a `guess` near it"
    return Stalled(
        f"Newton's method failed, with damping and then with continuation: {failure}. "
        f"If there is a steady state, {advice}."
    )
