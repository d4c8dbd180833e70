"""The choice of linear solver, which moves on to a sturdier one when a quicker one fails."""

from enum import IntEnum
from functools import cached_property, partial
from math import log2, prod
from typing import Any

import numpy as np

from pdsl.compiler.grid.jacobian import Jacobian
from pdsl.compiler.grid.system import System
from pdsl.fields.base import Floats
from pdsl.numerics.linear import KrylovFailure, Solve, factor_dense, krylov, verified
from pdsl.numerics.multifrontal import Dissection
from pdsl.solvers.base import Stalled
from pdsl.solvers.collocation.linearisation import CollocationJacobian
from pdsl.solvers.collocation.nested_dissection import can_dissect, dissection_of
from pdsl.solvers.collocation.preconditioners import FourierAverage, SeparableAverage
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.linear_solver import LinearSolver
from pdsl.solvers.discretisation.linearisation import Linearisation

_SMALL = 300  # unknowns, up to which nothing beats a direct solver
_LARGE = 50_000  # unknowns, from which the iterations of one step take long enough to tick between
_DENSE_NONLOCAL = 2500
_CHEAP_FACTORS = 3e6  # entries
_QUICK_FACTORS = 1e6  # entries of one matrix. Beyond them SuperLU, which cannot be stopped, may pivot for seconds.
_LONG_AXIS = 1500  # nodes, beyond which an axis's eigenvectors cost more than factors that fit in memory
_AXIS_COPIES = 14  # dense matrices that are alive while an axis is diagonalised
_PATTERN_BYTES = 100  # for each entry of each term, while they are sorted
_KEPT_BYTES = 70  # and afterwards
_LEEWAY = 8  # the factor by which fronts can be smaller or larger than `_factor_entries`
_ITERATION_ENTRIES = 20  # of the factors, for each unknown, that take as long to make as one iteration
_STEP_ACCURACY, _STEADY_ACCURACY = 1e-3, 1e-5  # of GMRES, relative to the correction
_POOR_SPREAD = 10  # of the coefficients about their average, from which that is a poor preconditioner
_ITERATIONS = 80, 1000  # the least and the most before GMRES is given up


class Way(IntEnum):
    AVERAGED = 0  # the averaged Jacobian in place of the true one; inside a time step, an IMEX iteration
    KRYLOV = 1  # GMRES around it
    DIRECT = 2


class GridSolver(LinearSolver):
    """Chooses among the averaged Jacobian, GMRES around it, and direct factors."""

    jacobian: CollocationJacobian

    def __init__(self, level: Level) -> None:
        super().__init__(level)
        self.least = Way.AVERAGED if level.plan.march and not level.plan.ramps else Way.KRYLOV
        self.way = self.least
        self._held: _Held
        self._averaged: System | None = None  # the last system whose axes were diagonalised

    def hold(self, jacobian: Linearisation) -> None:
        super().hold(jacobian)
        self._held = _Held(self.jacobian)

    @property
    def is_exact(self) -> bool:
        return self.way == Way.DIRECT

    def refuse_approximations(self) -> None:
        self.least = max(self.least, Way.KRYLOV)

    def escalate(self) -> bool:
        """Gives up on the averaged Jacobian. False if it was not in use."""
        if was_averaged := self.way == Way.AVERAGED:
            self.least = Way.KRYLOV
        return was_averaged

    def factor(self, shifts: Any, allowed: Floats) -> Solve:
        """`allowed` is each field's tolerance, which puts their units on a par. Raises LinAlgError."""
        size = self._held.jacobian.system.size
        tick = partial(self.level.task.tick, f"solving for {size:,} unknowns")
        tick()
        solve = self._inverse(shifts, allowed)

        def ticking(right: Any) -> Any:
            tick()
            return solve(right)

        return ticking if size > _LARGE else solve

    def _inverse(self, shifts: Any, allowed: Floats) -> Solve:
        held, system = self._held, self._held.jacobian.system
        self.way = self._choose(system, shifts)
        if self.way == Way.DIRECT:
            return self._direct(held, shifts, allowed)
        assert held.average
        averaged = held.average.factor(shifts)
        if self.way == Way.AVERAGED:
            return averaged
        # It iterates for about as long as factors would take.
        worth = _factor_entries(system) / system.size / _ITERATION_ENTRIES if self._fits(system, shifts) else np.inf
        iterations = int(np.clip(worth, *_ITERATIONS))
        solvers = [self._krylov(held, shifts, averaged, allowed, iterations, not held.average.spread < _POOR_SPREAD)]

        def solve(right: Any) -> Any:
            try:
                return solvers[0](right)
            except KrylovFailure:
                if system.plan.march and _all_even(system):  # a shorter step is cheaper than a dense matrix
                    raise np.linalg.LinAlgError("the iteration does not converge") from None
                self.least = self.way = Way.DIRECT
                solvers[0] = self._direct(held, shifts, allowed)
                return solvers[0](right)

        return solve

    def _fits(self, system: System, shifts: Any) -> bool:
        return self.level.fits(_factor_entries(system) * shifts.nbytes)

    def _average(self, system: System) -> FourierAverage | SeparableAverage | None:
        """On a new mesh it may diagonalise each axis, which cannot be stopped."""
        if system is self._averaged or _all_even(system):
            return self._held.average
        self._averaged, sizes = system, [size for shape in system.shapes.values() for size in shape]
        what = f"the modes of an axis of {max(sizes):,} nodes"
        self.level.reserve(8.0 * _AXIS_COPIES * max(sizes) ** 2, what)
        with self.level.pace.timed(self.level.task, "modes", sum(size**3 for size in sizes), f"finding {what}"):
            return self._held.average

    def _choose(self, system: System, shifts: Any) -> Way:
        if self.least == Way.DIRECT or not system.plan.grid or (system.size <= _SMALL and not _all_even(system)):
            return Way.DIRECT
        if not _all_even(system):
            longest = max(size for shape in system.shapes.values() for size in shape)
            if len(system.plan.grid) == 1 or (longest > _LONG_AXIS and self._fits(system, shifts)):
                return Way.DIRECT
        if (average := self._average(system)) is None:
            return Way.DIRECT
        spread, entries = average.spread, _factor_entries(system)
        if spread < 1.2 and self.least == Way.AVERAGED:
            return Way.AVERAGED
        entries *= 1 + 9 * bool(system.mesh.even)  # dense factors take longer for their size
        if system.size <= _SMALL or (spread > 1.2 and entries < _CHEAP_FACTORS * (0.1 if spread < 10 else 1)):
            return Way.DIRECT
        return Way.KRYLOV

    def _krylov(
        self, held: "_Held", shifts: Any, precondition: Solve, allowed: Floats, iterations: int, verify: bool = False
    ) -> Solve:
        system, task = held.jacobian.system, self.level.task

        def apply(changes: Any) -> Any:
            task.tick(f"iterating on {system.size:,} unknowns")
            return held.jacobian.apply(changes, shifts)

        units = np.where(np.isfinite(allowed), allowed, allowed.min())
        weights = np.sqrt(system.shares) * system.spread(units.min() / units).clip(1e-8)
        accuracy = _STEP_ACCURACY if system.plan.march else _STEADY_ACCURACY
        solve = krylov(apply, precondition, weights, accuracy, iterations)
        return verified(solve, apply, system.spread(units), accuracy**0.5) if verify else solve

    def _direct(self, held: "_Held", shifts: Any, allowed: Floats) -> Solve:
        jacobian, system = held.jacobian, held.jacobian.system
        powers = shifts[:, None] ** np.arange(jacobian.depth)
        if system.has_nonlocal and system.size <= _DENSE_NONLOCAL:
            return factor_dense(np.tensordot(powers, held.dense, 1))
        if not system.has_nonlocal:
            return self._factor_local(jacobian, powers)
        advice = " A looser tol needs fewer." if self.level.refined else ""
        too_large = Stalled(f"Its integrals couple {system.size:,} unknowns, more than it can solve for.{advice}")
        try:
            iterate = self._krylov(held, shifts, self._factor_local(jacobian, powers), allowed, 400)
        except np.linalg.LinAlgError:
            raise too_large from None

        def solve(right: Any) -> Any:
            try:
                return iterate(right)
            except KrylovFailure:
                raise too_large from None

        return solve

    def _factor_local(self, jacobian: Jacobian, powers: Any) -> Solve:
        """Factors all terms but the integrals. Large factors are made by fronts, so that the deadline holds."""
        system, level = jacobian.system, self.level
        entries, what = _factor_entries(system) * len(powers), f"to factorise a matrix of {system.size:,} unknowns"
        tick = partial(level.task.tick, f"factorising for {system.size:,} unknowns")
        level.reserve(entries * powers.itemsize / _LEEWAY, what)
        if (
            _factor_entries(system) > _QUICK_FACTORS
            and can_dissect(system)
            and (fronts := self._fronts(jacobian, what))
        ):
            level.reserve(
                fronts.entries * len(powers) * powers.itemsize + _KEPT_BYTES * len(jacobian.pattern.sites), what
            )
            solvers = [fronts.factor(part @ jacobian.entries[0], tick) for part in powers]
            return lambda right: np.array([solve(part) for solve, part in zip(solvers, right)])
        level.reserve(1.5 * entries * powers.itemsize, what)  # with SuperLU's indices
        if entries <= _QUICK_FACTORS:
            return jacobian.factor(powers @ jacobian.entries[0])
        with level.pace.timed(level.task, "factors", entries, f"factorising for {system.size:,} unknowns"):
            return jacobian.factor(powers @ jacobian.entries[0])

    def _fronts(self, jacobian: Jacobian, what: str) -> Dissection | None:
        """None where the equations do not fall into parts, as when all of them read one sensor."""
        system, level = jacobian.system, self.level
        count, activity = _term_entries(jacobian), f"assembling for {system.size:,} unknowns"

        def dissect() -> Dissection | None:
            level.reserve(_PATTERN_BYTES * count, what)
            with level.pace.timed(level.task, "pattern", count, activity):
                _ = jacobian.pattern
            try:
                fronts = dissection_of(jacobian, partial(level.task.tick, activity))
            except np.linalg.LinAlgError:
                return None
            return fronts if fronts.entries < _LEEWAY * _factor_entries(system) else None

        return system.mesh.remember(("fronts", system.plan, len(jacobian.terms)), dissect)


class _Held:
    def __init__(self, jacobian: CollocationJacobian) -> None:
        self.jacobian = jacobian

    @cached_property
    def average(self) -> FourierAverage | SeparableAverage | None:
        plan = self.jacobian.system.plan
        if any(plan.fields[multiplier.name].coordinates for multiplier in plan.multipliers):
            return None
        try:
            return (FourierAverage if _all_even(self.jacobian.system) else SeparableAverage)(self.jacobian)
        except np.linalg.LinAlgError:
            return None

    @cached_property
    def dense(self) -> Floats:
        return self.jacobian.dense_with_nonlocal()


def _all_even(system: System) -> bool:
    plan = system.plan
    return set(system.mesh.even) == set(plan.grid) and all(f.coordinates == plan.grid for f in plan.fields.values())


def _term_entries(jacobian: Jacobian) -> int:
    """How many entries the terms have, before those in one place are added."""
    total = 0
    for term in jacobian.terms:
        widths = (len(stencil.entries[0]) / max(stencil.rows, 1) for stencil in term.gather.stencils.values())
        total += round(prod(jacobian.system.row_shapes[term.group]) * prod(widths))
    return total


def _factor_entries(system: System) -> float:
    """Roughly how many entries the factors of one matrix have."""
    mesh, fields = system.mesh, len(system.shapes)
    sizes = sorted(mesh.axis(name, 2).size for name in system.plan.grid if name not in system.plan.statement.family)
    dense = [count for count in mesh.even.values() if mesh.central is None]
    if len(sizes) <= 1:
        width = dense[0] if dense else 3.0 * (mesh.degree + 2)
    elif len(sizes) == 2 and not dense:
        width = 2.5 * (mesh.degree + 2) * log2(sizes[0])
    else:
        width = system.size / fields / (1 if len(dense) == len(sizes) else sizes[-1] / (mesh.degree + 2))
    return system.size * fields * width
