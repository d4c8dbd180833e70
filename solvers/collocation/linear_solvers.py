"""The choice of linear solver on a grid, which moves on to a sturdier one when a quicker one fails.

The quickest inverts the Jacobian with its coefficients averaged. The next is GMRES with that as its preconditioner
(Saad and Schultz, SIAM J. Sci. Stat. Comput. 7, 1986), and the last is sparse LU factorisation.

At a shift s, the Jacobian is J0 + s J1 + s² J2 + …, where Jk is the derivative by the k-th time derivative of the
state. Right-hand sides are (shifts, unknowns). The spread is the largest factor by which a leading coefficient differs
from its average. Fronts are the dense blocks of a multifrontal factorisation. `allowed` is the absolute RMS error to
allow in each field. `level` holds the solve's limits on memory and time, and `tick` reports progress and enforces the
deadline. A march is an integration in time, or along the coordinate that plays its part. A multiplier is an unknown
uniform source, added to an equation so that one more condition can be imposed.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cached_property, partial
from math import log2, prod
from typing import Any

import numpy as np

from pdsl.compiler.grid.jacobian import GridJacobian
from pdsl.compiler.grid.system import GridEquations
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

_FILL = 8  # times the fields of one equation, that a row of the factors reaches in a large and sparse system
_SMALL = 300  # unknowns, up to which nothing beats a direct solver
_LARGE = 50_000  # unknowns, from which the iterations of one step take long enough to tick between
_DENSE_NONLOCAL = 2500  # unknowns, up to which a dense matrix with the integrals takes under a second
_DENSE_IN_A_MARCH = 400  # unknowns, up to which such factors cost no more than the iterations of a few steps
_QUICK_ITERATIONS = 30  # of GMRES between those sizes: plenty for a smooth kernel, or for integrals in a few rows
_NONLOCAL_ITERATIONS = 400  # of GMRES beyond that, where nothing sturdier is left to try
_CHEAP_FACTORS = 3e6  # entries, up to which factors beat a poorly preconditioned iteration
_VERY_CHEAP_FACTORS = 3e5  # and a fairly preconditioned one
_DENSE_COST = 10  # dense factors take this much longer than sparse ones of their size
_NEARLY_CONSTANT = 1.2  # spread of the coefficients, up to which their average converges as fast as they would
_LEAST_WEIGHT = 1e-8  # of a field in the norm of GMRES, so that dividing by it loses no more than half the digits
_INDEXED = 1.5  # SuperLU's factors with their indices, over the entries alone
_QUICK_FACTORS = 1e6  # entries of one matrix. Beyond them SuperLU, which cannot be stopped, may pivot for seconds.
_LONG_AXIS = 1500  # nodes, beyond which an axis's eigenvectors cost more than factors that fit in memory
_AXIS_COPIES = 14  # dense matrices that are alive while an axis is diagonalised
_PATTERN_BYTES = 100  # for each entry of each term, while they are sorted
_KEPT_BYTES = 70  # and afterwards
_LEEWAY = 8  # the factor by which fronts can be smaller or larger than `_factor_entries`
_ITERATION_ENTRIES = 20  # of the factors, for each unknown, that take as long to make as one iteration
_STEPS_PER_FACTORS = 8.0  # of linear equations in a plane, which take as long as factorising does. It is measured.
_STEP_ACCURACY = 1e-3  # of GMRES, relative to the correction. A step iterates anyway,
_STEADY_ACCURACY = 1e-5  # while a linear steady problem should need only two solves.
_POOR_SPREAD = 10  # of the coefficients about their average, from which that is a poor preconditioner
_ITERATIONS = 80, 1000  # the least and the most before GMRES is given up


class SolverKind(IntEnum):
    """The linear solvers, from the quickest to the sturdiest."""

    AVERAGED = 0  # the averaged Jacobian in place of the true one; inside a time step, an IMEX iteration
    KRYLOV = 1  # GMRES around it
    DIRECT = 2


class GridSolver(LinearSolver):
    """Chooses among the averaged Jacobian, GMRES around it, and direct factors."""

    jacobian: CollocationJacobian

    def __init__(self, level: Level) -> None:
        """Starts with the quickest kind that may serve: the averaged Jacobian in a march, and otherwise GMRES."""
        super().__init__(level)
        # The quickest kind that has not failed yet.
        # A ramp, the steep stand-in for a jump that the solution sets off, is lost in an average.
        self.least = SolverKind.AVERAGED if level.plan.march and not level.plan.ramps else SolverKind.KRYLOV
        self.kind = self.least
        self._held: _Held
        self._averaged: GridEquations | None = None  # the last system whose axes were diagonalised

    def hold(self, jacobian: Linearisation) -> None:
        """Takes the Jacobian to invert from now on, and drops what was derived from the last."""
        super().hold(jacobian)
        self._held = _Held(self.jacobian)

    @property
    def is_exact(self) -> bool:
        """Whether the last inverse came from direct factors, so that it neglects no small component."""
        return self.kind == SolverKind.DIRECT

    @property
    def steps_per_inverse(self) -> float:
        """Only the factors of a grid with several axes cost much more than the steps that use them."""
        if self.kind != SolverKind.DIRECT:
            return 0.0
        system = self.jacobian.system
        is_costly = len(system.plan.grid) > 1 and _factor_entries(system) > _VERY_CHEAP_FACTORS
        return _STEPS_PER_FACTORS if is_costly else 0.0

    def refuse_approximations(self) -> None:
        """From now on the averaged Jacobian serves only as a preconditioner."""
        self.least = max(self.least, SolverKind.KRYLOV)

    def escalate(self) -> bool:
        """Gives up on the averaged Jacobian. False if it was not in use."""
        if was_averaged := self.kind == SolverKind.AVERAGED:
            self.least = SolverKind.KRYLOV
        return was_averaged

    def factor(self, shifts: Any, allowed: Floats) -> Solve:
        """A function that solves with the held Jacobian at each shift. Raises LinAlgError.

        `allowed` is each field's tolerance, which puts their units on a par.
        """
        size = self._held.jacobian.system.size
        tick = partial(self.level.task.tick, f"solving for {size:,} unknowns")
        tick()
        solve = self._inverse(shifts, allowed)

        def ticking(right: Any) -> Any:
            tick()
            return solve(right)

        return ticking if size > _LARGE else solve

    def _inverse(self, shifts: Any, allowed: Floats) -> Solve:
        """The inverse by the solver that suits this system. If GMRES fails later, it turns to factors itself."""
        held = self._held
        system = held.jacobian.system
        self.kind = self._choose(system, shifts)
        if self.kind == SolverKind.DIRECT:
            return self._direct(held, shifts, allowed)
        assert held.average
        averaged = held.average.factor(shifts)
        if self.kind == SolverKind.AVERAGED:
            return averaged
        # It iterates for about as long as factors would take.
        worth = _factor_entries(system) / system.size / _ITERATION_ENTRIES if self._fits(system, shifts) else np.inf
        iterations = int(np.clip(worth, *_ITERATIONS))

        def factors() -> Solve:
            if system.plan.march and _all_equispaced(system):  # a shorter step is cheaper than a dense matrix
                raise np.linalg.LinAlgError("the iteration does not converge")
            self.least = self.kind = SolverKind.DIRECT
            return self._direct(held, shifts, allowed)

        is_poor = not held.average.spread < _POOR_SPREAD
        return _with_fallback(self._krylov(held, shifts, averaged, allowed, iterations, is_poor), factors)

    def _fits(self, system: GridEquations, shifts: Any) -> bool:
        """Whether direct factors for all these shifts would fit in memory."""
        return self.level.fits(_factor_entries(system) * shifts.nbytes)

    def _average(self, system: GridEquations) -> FourierAverage | SeparableAverage | None:
        """The averaged Jacobian. On a new mesh it diagonalises each axis, which cannot be stopped once begun."""
        if system is self._averaged or _all_equispaced(system):
            return self._held.average
        self._averaged = system
        sizes = [size for shape in system.shapes.values() for size in shape]
        what = f"the modes of an axis of {max(sizes):,} nodes"
        self.level.reserve(8.0 * _AXIS_COPIES * max(sizes) ** 2, what)
        with self.level.costs.timed(self.level.task, "modes", sum(size**3 for size in sizes), f"finding {what}"):
            return self._held.average

    def _choose(self, system: GridEquations, shifts: Any) -> SolverKind:
        """The kind that should be quickest, among those that have not failed."""
        if (
            self.least == SolverKind.DIRECT
            or (self.prefers_factors and self._fits(system, shifts))
            or not system.plan.grid
            or (system.size <= _SMALL and not _all_equispaced(system))
        ):
            return SolverKind.DIRECT
        if not _all_equispaced(system):
            longest = max(size for shape in system.shapes.values() for size in shape)
            is_on_lines = all(len(shape) <= 1 for shape in system.shapes.values())  # as the two phases of a rod are
            if is_on_lines or (longest > _LONG_AXIS and self._fits(system, shifts)):
                return SolverKind.DIRECT
        if (average := self._average(system)) is None:
            return SolverKind.DIRECT
        spread = average.spread
        if spread < _NEARLY_CONSTANT and self.least == SolverKind.AVERAGED:
            return SolverKind.AVERAGED
        cost = _factor_entries(system) * (_DENSE_COST if system.mesh.equispaced else 1)
        cheap = _VERY_CHEAP_FACTORS if spread < _POOR_SPREAD else _CHEAP_FACTORS
        if system.size <= _SMALL or (spread > _NEARLY_CONSTANT and cost < cheap):
            return SolverKind.DIRECT
        return SolverKind.KRYLOV

    def _krylov(
        self, held: "_Held", shifts: Any, precondition: Solve, allowed: Floats, iterations: int, verify: bool = False
    ) -> Solve:
        """A solver by preconditioned GMRES, in a norm that weighs each field by its tolerance.

        With `verify` it also checks the true residual, which a poor preconditioner may hide.
        """
        system = held.jacobian.system
        task = self.level.task

        def apply(changes: Any) -> Any:
            task.tick(f"iterating on {system.size:,} unknowns")
            return held.jacobian.apply(changes, shifts)

        units = np.where(np.isfinite(allowed), allowed, allowed.min())
        weights = np.sqrt(system.shares) * system.spread(units.min() / units).clip(_LEAST_WEIGHT)
        accuracy = _STEP_ACCURACY if system.plan.march else _STEADY_ACCURACY
        solve = krylov(apply, precondition, weights, accuracy, iterations)
        return verified(solve, apply, system.spread(units), accuracy**0.5) if verify else solve

    def _direct(self, held: "_Held", shifts: Any, allowed: Floats) -> Solve:
        """A solver by LU factors. Integrals join a dense matrix while it is small, and are otherwise left to GMRES.

        A march needs new factors again and again, so it takes all but the smallest dense ones only where GMRES is slow.
        """
        jacobian = held.jacobian
        system = jacobian.system
        powers = shifts[:, None] ** np.arange(jacobian.depth)
        if not system.has_nonlocal:
            return self._factor_local(jacobian, powers)

        def dense() -> Solve:
            if system.size > _DENSE_NONLOCAL:
                advice = " A looser tol needs fewer." if self.level.refined else ""
                raise Stalled(f"Its integrals couple {system.size:,} unknowns, more than it can solve for.{advice}")
            return factor_dense(np.tensordot(powers, held.dense, 1))

        may_be_dense = system.size <= _DENSE_NONLOCAL
        if may_be_dense and (system.size <= _DENSE_IN_A_MARCH or not system.plan.march):
            return dense()
        iterations = _QUICK_ITERATIONS if may_be_dense else _NONLOCAL_ITERATIONS
        try:
            local = self._factor_local(jacobian, powers)
        except np.linalg.LinAlgError:
            return dense()
        return _with_fallback(self._krylov(held, shifts, local, allowed, iterations), dense)

    def _factor_local(self, jacobian: GridJacobian, powers: Any) -> Solve:
        """Factors all terms but the integrals. Large factors are made by fronts, so that the deadline holds.

        `powers` are those of the shifts, as (shifts, order of the time derivative).
        """
        system = jacobian.system
        level = self.level
        each = _factor_entries(system)
        entries = each * len(powers)
        what = f"to factorise a matrix of {system.size:,} unknowns"
        tick = partial(level.task.tick, f"factorising for {system.size:,} unknowns")
        level.reserve(entries * powers.itemsize / _LEEWAY, what)
        if each > _QUICK_FACTORS and can_dissect(system) and (fronts := self._fronts(jacobian, what)):
            level.reserve(
                fronts.entries * len(powers) * powers.itemsize + _KEPT_BYTES * len(jacobian.pattern.sites), what
            )
            solvers = [fronts.factor(part @ jacobian.entries[0], tick) for part in powers]
            return lambda right: np.array([solve(part) for solve, part in zip(solvers, right)])
        level.reserve(_INDEXED * entries * powers.itemsize, what)
        if entries <= _QUICK_FACTORS:
            return jacobian.factor(powers @ jacobian.entries[0])
        with level.costs.timed(level.task, "factors", entries, f"factorising for {system.size:,} unknowns"):
            return jacobian.factor(powers @ jacobian.entries[0])

    def _fronts(self, jacobian: GridJacobian, what: str) -> Dissection | None:
        """The nested dissection of the Jacobian's pattern, kept with the mesh. `what` names it in an error of memory.

        None where the equations do not fall into parts, as when all read one sensor.
        """
        system = jacobian.system
        level = self.level
        count = _term_entries(jacobian)
        activity = f"assembling for {system.size:,} unknowns"

        def dissect() -> Dissection | None:
            """Builds the dissection, within the limits on memory and time. None if it is singular or too large."""
            level.reserve(_PATTERN_BYTES * count, what)
            with level.costs.timed(level.task, "pattern", count, activity):
                _ = jacobian.pattern
            try:
                fronts = dissection_of(jacobian, partial(level.task.tick, activity))
            except np.linalg.LinAlgError:
                return None
            return fronts if fronts.entries < _LEEWAY * _factor_entries(system) else None

        return system.mesh.remember(("fronts", system.plan, len(jacobian.terms)), dissect)


class _Held:
    """A Jacobian, with what has been derived from it."""

    def __init__(self, jacobian: CollocationJacobian) -> None:
        self.jacobian = jacobian

    @cached_property
    def average(self) -> FourierAverage | SeparableAverage | None:
        """The averaged Jacobian's inverse. None if a multiplier varies in space, or if the average is singular."""
        plan = self.jacobian.system.plan
        if any(plan.fields[multiplier.name].coordinates for multiplier in plan.multipliers):
            return None
        try:
            return (FourierAverage if _all_equispaced(self.jacobian.system) else SeparableAverage)(self.jacobian)
        except np.linalg.LinAlgError:
            return None

    @cached_property
    def dense(self) -> Floats:
        """The whole Jacobian, integrals included, as (order along the march, rows, columns)."""
        return self.jacobian.dense_with_nonlocal()


def _with_fallback(iterate: Solve, sturdier: Callable[[], Solve]) -> Solve:
    """Solves by the iteration, and from its first failure on by the solver that `sturdier` makes."""
    solvers = [iterate]

    def solve(right: Any) -> Any:
        try:
            return solvers[0](right)
        except KrylovFailure:
            pass
        solvers[0] = sturdier()
        return solvers[0](right)

    return solve


def _all_equispaced(system: GridEquations) -> bool:
    """Whether every field lives on equispaced periodic nodes, so that Fourier modes diagonalise an average."""
    plan = system.plan
    return set(system.mesh.equispaced) == set(plan.grid) and all(
        f.coordinates == plan.grid for f in plan.fields.values()
    )


def _term_entries(jacobian: GridJacobian) -> int:
    """How many entries the terms have, before those in one place are added."""
    total = 0
    for term in jacobian.terms:
        widths = (len(stencil.entries[0]) / max(stencil.rows, 1) for stencil in term.gather.stencils.values())
        total += round(prod(jacobian.system.row_shapes[term.group]) * prod(widths))
    return total


def _factor_entries(system: GridEquations) -> float:
    """Roughly how many entries the factors of one matrix have: its size times the mean width of a row of them."""
    mesh = system.mesh
    fields = len(system.shapes)
    sizes = sorted(mesh.axis(name, 2).size for name in system.plan.grid if name not in system.plan.statement.family)
    dense = [count for count in mesh.equispaced.values() if mesh.central is None]
    if len(sizes) <= 1:
        width = dense[0] if dense else 3.0 * (mesh.degree + 2)  # a band three cells wide
    elif len(sizes) == 2 and not dense:
        width = 2.5 * (mesh.degree + 2) * log2(sizes[0])  # n log n, as in nested dissection; the factor is measured
    else:
        width = system.size / fields / (1 if len(dense) == len(sizes) else sizes[-1] / (mesh.degree + 2))
    return system.size * min(fields, _FILL * system.plan.widest_coupling) * width
