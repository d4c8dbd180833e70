"""Problems that are solved all at once, by Newton's method on a mesh that adapts."""

from dataclasses import replace
from math import prod

import numpy as np

from pdsl.compiler.grid.blocks import Point
from pdsl.compiler.grid.jacobian import Jacobian
from pdsl.compiler.grid.lookout import missed_peaks
from pdsl.compiler.grid.mesh import Mesh
from pdsl.compiler.grid.system import System
from pdsl.compiler.scales import field_scales
from pdsl.fields.base import Floats
from pdsl.numerics.newton import Map, NewtonFailure, Norm, newton
from pdsl.solvers.base import Stalled
from pdsl.solvers.reference.inversion import Inversion
from pdsl.solvers.reference.level import Level, Outcome
from pdsl.solvers.reference.meshing import cell_errors, graded, graded_for_layers, halved, refined, with_missed_peaks
from pdsl.solvers.reference.refusals import singular_problem
from pdsl.solvers.reference.saving import restored_mesh, saved_mesh

_ROUNDS = 40
_RETRIES = 3
_GAIN_SIZE = 200_000  # unknowns; a singular problem shows on smaller grids first
_RELAXATION_STEPS = 150
_NO_SHIFT = np.zeros(1)


def solve_steady(level: Level, mesh: Mesh, previous: Outcome | None) -> Outcome:
    saved = level.memo.saved
    system = level.system(restored_mesh(saved["mesh"]) if saved else mesh)
    if saved:
        state = saved["state"]
    elif previous:
        state = system.transfer(state_of(previous), System(level.plan, previous.mesh))
    else:
        layered = graded_for_layers(Jacobian(system, Point([_guess(system)]))) if level.adaptive else None
        system = level.system(layered) if layered else system
        state = _guess(system)
    solver, retries = _Newton(level), 0
    for _ in range(_ROUNDS):
        try:
            state = solver.solve(system, state)
            errors = cell_errors(system, state, solver.allowed(system, state)) if level.adaptive else {}
            missed = missed_peaks(system.suspects, Point([state]))
            finer = refined(level.plan, system.mesh, with_missed_peaks(errors, missed))
        except (NewtonFailure, np.linalg.LinAlgError) as failure:
            # A mesh can be too coarse to have a solution at all, most often at its ends.
            if (retries := retries + 1) > (1 if system.linear else _RETRIES - max(len(level.plan.grid) - 1, 0)):
                raise _explained(level, system, state, failure) from None
            finer = halved(system.mesh)
            if level.adaptive and not system.linear and len(level.plan.grid) == 1:
                finer = graded(finer, level.plan.statement.domain)
        if finer is None:
            break
        coarser, system = system, level.system(finer)
        state = system.transfer(state, coarser)
        level.memo.keep({"mesh": saved_mesh(finer), "state": state.copy()}.copy)
    else:
        raise Stalled("Its grid kept needing more cells: the solution may be singular. Allow a looser tol.")
    fields = {name: system.field(state[0], name) for name in level.plan.fields}
    gain = solver.gain(system, state) if system.linear and system.size < _GAIN_SIZE else None
    return Outcome(fields, replace(system.mesh), {"unknowns": system.size}, gain)


def state_of(outcome: Outcome) -> Floats:
    return np.concatenate([field.values.ravel() for field in outcome.fields.values()])[None]


def _guess(system: System) -> Floats:
    scales = {} if system.linear else field_scales(system.plan.statement)
    state = system.spread({name: scale.offset for name, scale in scales.items()})[None]
    system.start(Point([state]))
    return state


def _explained(level: Level, system: System, state: Floats, failure: Exception) -> Exception:
    residual = system.residual(Point([state]))[0]
    for group, rows in zip(system.layout.groups, system.rows):
        if not np.isfinite(residual[rows]).all():
            what = level.plan.fields[group.field].relation.origin.cite() if group.axis is None else "a condition"
            advice = "" if system.linear else " Give a `guess` at which it has one."
            return Stalled(f"{what[0].upper()}{what[1:]} has no finite value in parts of the domain.{advice}")
    if system.linear:
        return singular_problem()
    return Stalled(
        f"Newton's method failed, with damping and then with continuation: {failure}. "
        "The problem may have no solution for these parameters. If it has one, give a `guess` near it."
    )


class _Newton:
    def __init__(self, level: Level) -> None:
        self.level, self.inversion = level, Inversion(level)
        self._last: Map

    def allowed(self, system: System, state: Floats) -> Floats:
        means = system.means(state)
        return self.level.allowed(system.norms(state - system.spread(means)), np.abs(means))

    def solve(self, system: System, state: Floats) -> Floats:
        try:
            return self._newton(system, state)
        except (NewtonFailure, np.linalg.LinAlgError):
            if system.linear or not np.isfinite(system.residual(Point([state]))).all():
                raise
        return self._relax(system, state)

    def _newton(self, system: System, start: Floats, inertia: Floats | None = None, iterations: int = 40) -> Floats:
        """With `inertia`, one implicit step in pseudo-time."""

        def residual(state: Floats) -> Floats:
            plain = system.residual(Point([state]))
            return plain if inertia is None else plain + system.weighted(inertia, state - start)

        def factor(state: Floats) -> Map:
            self.inversion.hold(Jacobian(system, Point([state]), inertia))
            self._last = self.inversion.factor(_NO_SHIFT, self.allowed(system, state))
            return self._last

        def norm_near(state: Floats) -> Norm:
            allowed = self.allowed(system, state) * (1 if inertia is None else max(1, 1e-2 / self.level.target))
            return lambda step: float(np.max(system.norms(step) / allowed))

        return newton(residual, factor, start, norm_near, linear=system.linear, iterations=iterations)

    def _relax(self, system: System, state: Floats) -> Floats:
        """Continuation in pseudo-time: lets the fields drift to a steady state, in ever longer steps."""
        scales = field_scales(system.plan.statement)
        sizes = system.spread({name: scale.size for name, scale in scales.items()})
        wave = 0.1 * sizes * np.cos(np.linspace(0, 3, system.size))  # a constant can make a coefficient vanish
        rates = _natural_rates(Jacobian(system, Point([state + wave])))
        speed = 10.0
        for _ in range(_RELAXATION_STEPS):
            try:
                state = self._newton(system, state, rates * speed, iterations=8)
                speed /= 3
            except (NewtonFailure, np.linalg.LinAlgError):
                speed *= 5
            if speed < 1e-4:
                return self._newton(system, state)
            if speed > 1e12:
                break
        raise NewtonFailure("the fields drift without settling")

    def gain(self, system: System, state: Floats) -> float:
        """How strongly the solution answers a source of natural size. It is unbounded for a singular problem."""
        sizes = self.allowed(system, state)
        sizes = np.where(np.isfinite(sizes) & (len(sizes) > 1), sizes, 1.0)
        rates = np.abs(_natural_rates(Jacobian(system, Point([state])))) * sizes
        slopes = [
            [np.exp((axis.points - axis.edges[0]) / np.ptp(axis.edges)) for axis in axes]
            for axes in system.axes.values()
        ]
        lopsided = np.concatenate([np.ravel(prod(np.ix_(*part), start=np.ones(()))) for part in slopes])
        response = system.norms(self._last(system.weighted(rates, lopsided[None]))) / sizes
        return float(np.max(response[: len(system.plan.statement.fields)]))


def _natural_rates(jacobian: Jacobian) -> Floats:
    """For each field, its equation's leading coefficient over the domain's lengths, signed so that it diffuses."""
    system, rates = jacobian.system, dict[str, tuple[int, float]]()
    for term in jacobian.terms:
        group, slot = system.layout.groups[term.group], term.gather.slot
        if group.axis is None and slot.field == group.field:
            order, lengths = len(slot.derivative), [system.plan.statement.length(c) for c in slot.derivative]
            rate = (-1) ** (order // 2) * np.nanmean(term.coefficient) / np.prod(lengths)
            rates[group.field] = max(rates.get(group.field, (0, 0.0)), (order, rate), key=lambda r: (r[0], abs(r[1])))
    return np.array([rates.get(name, (0, 0.0))[1] for name in system.columns])
