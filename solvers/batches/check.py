"""Finds the runs that a shared grid and shared steps do not serve, by the terms of `batch_terms` at all their nodes."""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
from sympy import Expr

from pdsl.compiler.grid.blocks import Block
from pdsl.compiler.grid.forms import Form
from pdsl.compiler.grid.mesh import WITH_ENDS, Mesh
from pdsl.compiler.grid.plan import Plan, placed
from pdsl.compiler.grid.system import System
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.symbols import jet_variables, symbol
from pdsl.numerics.arrays import on_host
from pdsl.numerics.bisection import Flags
from pdsl.solvers.batches.terms import WatchedTerms

_VALUES_AT_ONCE = 100_000  # of one input: enough to hide the cost of a call, and few enough for the cache


class RunCheck:
    """Of a plan whose runs differ in the `varying` parameters. It is false if nothing can hide, and then free."""

    def __init__(self, plan: Plan, varying: Collection[str], tol: float) -> None:
        self.plan = plan
        self.relations = _OnSites(plan, WatchedTerms(plan.statement, _residuals(plan), varying, residuals=True), tol)
        starts = [start.value for start in plan.march.initial] if plan.march else []
        self.starts = _OnSites(plan, WatchedTerms(plan.statement, starts, varying), tol)

    def __bool__(self) -> bool:
        return bool(self.relations.terms or self.starts.terms)

    @cached_property
    def unstated(self) -> list[bool]:
        """Which inputs the state of a march does not give: the highest rates, and the algebraic fields."""
        assert self.plan.march
        along = self.plan.march.coordinate
        orders = self.plan.march.orders
        return [
            any(jet.order(along) >= orders.get(jet.field, 0) for jet in jet_variables(item))
            for item in self.relations.terms.inputs
        ]

    def of_states(self, system: System, point: Point) -> Flags:
        """For a steady problem, with one member of the point's batch for each run."""
        return self.relations.flagged(system, point)

    def behind_a_pole(self, system: System, start: Point, end: Point) -> Flags:
        """The runs with a pole on the straight way between two states."""
        if not self.relations.terms:
            return np.zeros(len(end.states[0]), bool)
        pairs = zip(self.relations.values(system, start, 1), self.relations.values(system, end, 1))
        return self.relations.terms.jump_a_pole([np.concatenate(pair) for pair in pairs], [0])


class MarchCheck:
    """Is told of every node of a march in turn, and looks at many at once."""

    def __init__(self, check: RunCheck, system: System, start: Point, time: float) -> None:
        """`start` has the initial state of each run, and its lower derivatives."""
        self._check = check
        self._sites = check.relations
        self._system = system
        start = start._replace(states=[*start.states, 0 * start.states[0]])
        self._flagged = check.starts.flagged(system, start)
        self._values = [self._sites.values(system, start, 1)] if self._sites.terms else []
        self._times = [time]
        self._is_first = True

    def add(self, point: Point, times: Sequence[float] | Floats) -> None:
        """The point's batch has every run at the first of the times, then at the second, and so on."""
        if self._sites.terms:
            self._values.append(self._sites.values(self._system, point, len(times)))
            self._times += list(times)
            if len(self._times) * len(self._flagged) * self._system.size > _VALUES_AT_ONCE:
                self._look()

    def flagged(self) -> Flags:
        """The runs that went wrong."""
        if len(self._values) > 1:
            self._look()
        return self._flagged

    def _look(self) -> None:
        values = [np.concatenate(parts) for parts in zip(*self._values)]
        times = np.array(self._times)
        self._values = [[part[-2:] for part in values]]
        self._times = self._times[-2:]
        terms = self._sites.terms
        lines = self._sites.lines(self._system.mesh)
        if self._is_first:
            for part, unstated in zip(values, self._check.unstated):
                part[0] = part[int(unstated)]
        self._flagged |= terms.jump_a_pole(values, [0, *lines]) | terms.leave_a_table(values, self._sites.tol)
        if self._is_first:
            # No equation holds at the start, so what a term does there must lie inside a gap, and not on a node.
            times, *values = (np.concatenate([2 * part[:1] - part[1:2], part[1:]]) for part in (times, *values))
        self._flagged |= terms.hide_a_peak(values, {0: times, **lines})
        self._is_first = False


class _OnSites:
    """The watched terms of some expressions, at the Gauss points of a mesh and at the ends of each of its axes."""

    def __init__(self, plan: Plan, terms: WatchedTerms, tol: float) -> None:
        self.plan = plan
        self.terms = terms
        self.tol = tol

    @cached_property
    def _form(self) -> Form:
        return Form(self.plan, self.terms.inputs, dict.fromkeys(self.plan.grid, WITH_ENDS))

    def flagged(self, system: System, point: Point) -> Flags:
        if not self.terms:
            return np.zeros(len(point.states[0]), bool)
        values = self.values(system, point, 1)
        lines = self.lines(system.mesh)
        found = self.terms.hide_a_peak(values, lines) | self.terms.jump_a_pole(values, lines)
        return found | self.terms.leave_a_table(values, self.tol)

    def lines(self, mesh: Mesh) -> dict[int, Floats]:
        """The places of the sites, by array axis."""
        return {axis: _line(mesh, name)[1] for axis, name in enumerate(self.plan.grid, 2)}

    def values(self, system: System, point: Point, nodes: int) -> list[Floats]:
        """The inputs, each as (nodes, runs, *sites)."""
        mesh = system.mesh
        grid = self.plan.grid
        found = []
        block = mesh.remember(self._form, lambda: Block(self._form, mesh, system.columns))
        for item, given in zip(self.terms.inputs, block.values(point)):
            part = np.array(on_host(given), float, ndmin=1 + len(grid))
            for axis, name in enumerate(grid, 1):
                if part.shape[axis] > 1:
                    kept, places = _line(mesh, name)
                    across = [-1 if other == axis else 1 for other in range(part.ndim)]
                    part = places.reshape(across) if item == symbol(name) else part.take(kept, axis)
            part = np.broadcast_to(part, (len(point.states[0]), *part.shape[1:]))
            found.append(part.reshape(nodes, -1, *part.shape[1:]))
        return found


def _line(mesh: Mesh, name: str) -> tuple[np.ndarray, Floats]:
    """Which of the sites `WITH_ENDS` to keep, and their places. No equation holds at the joints of cells."""
    places = mesh.points(name, WITH_ENDS)
    index = np.arange(len(places))
    if name in mesh.even:
        return np.append(index, 0), np.append(places, places[0] + np.ptp(mesh.edges[name]))
    kept = np.concatenate([index[:1], index.reshape(-1, mesh.degree + 2)[:, 1:-1].ravel(), index[-1:]])
    return kept, places[kept]


def _residuals(plan: Plan) -> Iterator[Expr]:
    """Those of the equations, and of all conditions but the initial ones, with their places written in."""
    yield from (field.residual for name, field in plan.fields.items() if name in plan.lowered.fields)
    for condition in plan.lowered.conditions:
        if not plan.march or plan.march.coordinate in condition.free:
            yield placed(plan.lowered, condition)
