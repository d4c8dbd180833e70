"""The choice of linear solver, which moves on to a sturdier one when a quicker one fails."""

from enum import IntEnum
from functools import cached_property
from math import log2
from typing import Any

import numpy as np

from pdsl.compiler.grid.jacobian import Jacobian
from pdsl.compiler.grid.system import System
from pdsl.fields.base import Floats
from pdsl.numerics.linear import KrylovFailure, Solve, factor_dense, krylov
from pdsl.solvers.base import Stalled
from pdsl.solvers.reference.averaged import FourierAverage, SeparableAverage
from pdsl.solvers.reference.level import Level

_SMALL = 300  # unknowns, up to which nothing beats a direct solver
_DENSE_NONLOCAL = 2500
_CHEAP_FACTORS = 3e6  # entries


class Way(IntEnum):
    AVERAGED = 0  # the averaged Jacobian in place of the true one; inside a time step, an IMEX iteration
    KRYLOV = 1  # GMRES around it
    DIRECT = 2


class Inversion:
    """Holds one Jacobian at a time, and inverts it for any shifts."""

    def __init__(self, level: Level) -> None:
        self.level = level
        self.least = Way.AVERAGED if level.plan.march and not level.plan.ramps else Way.KRYLOV
        self.way = self.least
        self._held: _Held

    def hold(self, jacobian: Jacobian) -> None:
        self._held = _Held(jacobian)

    def escalate(self) -> bool:
        """Gives up on the averaged Jacobian. False if it was not in use."""
        if was_averaged := self.way == Way.AVERAGED:
            self.least = Way.KRYLOV
        return was_averaged

    def factor(self, shifts: Any, allowed: Floats) -> Solve:
        """`allowed` is each field's tolerance, which puts their units on a par. Raises LinAlgError."""
        held, system = self._held, self._held.jacobian.system
        self.level.task.tick(f"solving for {system.size:,} unknowns")
        self.way = self._choose(system)
        if self.way == Way.DIRECT:
            return self._direct(held, shifts, allowed)
        assert held.average
        averaged = held.average.factor(shifts)
        if self.way == Way.AVERAGED:
            return averaged
        affordable = 16 * _factor_entries(system) * len(shifts) < 1e9 * self.level.memory_gb
        solvers = [self._krylov(held, shifts, averaged, allowed, 80 if affordable else 1000)]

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

    def _choose(self, system: System) -> Way:
        if self.least == Way.DIRECT or not system.plan.grid or (system.size <= _SMALL and not _all_even(system)):
            return Way.DIRECT
        if (len(system.plan.grid) == 1 and not _all_even(system)) or self._held.average is None:
            return Way.DIRECT
        spread, entries = self._held.average.spread, _factor_entries(system)
        if spread < 1.2 and self.least == Way.AVERAGED:
            return Way.AVERAGED
        entries *= 1 + 9 * bool(system.mesh.even)  # dense factors take longer for their size
        if system.size <= _SMALL or (spread > 1.2 and entries < _CHEAP_FACTORS * (0.1 if spread < 10 else 1)):
            return Way.DIRECT
        return Way.KRYLOV

    def _krylov(self, held: "_Held", shifts: Any, precondition: Solve, allowed: Floats, iterations: int) -> Solve:
        system, task = held.jacobian.system, self.level.task

        def apply(changes: Any) -> Any:
            task.tick(f"iterating on {system.size:,} unknowns")
            return held.jacobian.apply(changes, shifts)

        units = np.where(np.isfinite(allowed), allowed, allowed.min())
        weights = np.sqrt(system.shares) * system.spread(units.min() / units).clip(1e-8)
        return krylov(apply, precondition, weights, 1e-3 if system.plan.march else 1e-5, iterations)

    def _direct(self, held: "_Held", shifts: Any, allowed: Floats) -> Solve:
        jacobian, system = held.jacobian, held.jacobian.system
        powers = shifts[:, None] ** np.arange(jacobian.depth)
        if system.has_nonlocal and system.size <= _DENSE_NONLOCAL:
            return factor_dense(np.tensordot(powers, held.dense, 1))
        size = 12.0 * _factor_entries(system) * len(shifts) * (1 + np.iscomplexobj(shifts))
        self.level.reserve(size, f"to factorise a matrix of {system.size:,} unknowns")
        values = powers @ jacobian.entries[0]
        if not system.has_nonlocal:
            return jacobian.factor(values)
        too_large = Stalled(
            f"Its integrals couple {system.size:,} unknowns, more than it can solve for. Allow a looser tol."
        )
        try:
            iterate = self._krylov(held, shifts, jacobian.factor(values), allowed, 400)
        except np.linalg.LinAlgError:
            raise too_large from None

        def solve(right: Any) -> Any:
            try:
                return iterate(right)
            except KrylovFailure:
                raise too_large from None

        return solve


class _Held:
    def __init__(self, jacobian: Jacobian) -> None:
        self.jacobian = jacobian

    @cached_property
    def average(self) -> FourierAverage | SeparableAverage | None:
        plan = self.jacobian.system.plan
        if any(plan.fields[gauge.name].coordinates for gauge in plan.gauges):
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
