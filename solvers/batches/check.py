"""Finds the runs that pass a narrow peak or a pole between shared nodes, or that need a table beyond its span.

`terms` knows what to look for, and a discretisation's `term_sites` where. This needs no torch.

A run is the solution for one set of parameter values. All runs share one mesh and its steps, so a run that is flagged
here gets a solve of its own. A term's inputs are the fields and coordinates that it is a function of, and sites are the
points at which those are sampled. A `Point` is not a place: it holds a batch of states and their time derivatives, each
as (batch, unknowns), with their times and parameters. A march is an integration in time, or along the coordinate that
plays its part. Flags have one entry for each run.
"""

from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

import numpy as np
from sympy import Expr

from pdsl.compiler.plan import Plan, placed
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.language.symbols import jet_variables
from pdsl.numerics.bisection import Flags
from pdsl.solvers.batches.terms import WatchedTerms
from pdsl.solvers.discretisation.interface import Discretisation

_VALUES_AT_ONCE = 100_000  # of one input: enough to hide the cost of a call, and few enough for the cache


class RunCheck:
    """Flags the runs of a plan, which differ in the `varying` parameters, whose terms go wrong between nodes.

    It is false if no term can, and then costs nothing. A run may leave a table by `tol` times its span.
    """

    def __init__(self, plan: Plan, varying: Collection[str], tol: float) -> None:
        """Compiles the terms to watch: `relations` has those of the residuals, and `starts` those of the initial
        values. The `plan` pairs the fields with their equations, and says how they are marched.
        """
        self.plan = plan
        self.tol = tol
        self.relations = WatchedTerms(plan.statement, _residuals(plan), varying, residuals=True)
        starts = [start.value for start in plan.march.initial] if plan.march else []
        self.starts = WatchedTerms(plan.statement, starts, varying)

    def __bool__(self) -> bool:
        return bool(self.relations or self.starts)

    def is_blind(self, system: Discretisation) -> bool:
        """Whether the discretisation cannot evaluate the terms' inputs, so that every run is flagged."""
        return any(terms and not system.term_sites(tuple(terms.inputs)) for terms in (self.relations, self.starts))

    @cached_property
    def unstated(self) -> list[bool]:
        """Which inputs the state of a march does not give: the highest rates, and the algebraic fields."""
        march = self.plan.march
        assert march
        return [
            any(jet.order(march.coordinate) >= march.orders.get(jet.field, 0) for jet in jet_variables(item))
            for item in self.relations.inputs
        ]

    def of_states(self, system: Discretisation, point: Point) -> Flags:
        """Flags the runs of a steady problem, which are the members of the point's batch."""
        return self.in_space(self.relations, system, point)

    def in_space(self, terms: WatchedTerms, system: Discretisation, point: Point) -> Flags:
        """Flags the members of the point's batch in which one of these terms goes wrong between sites.

        `sites.lines` gives the positions of the sites along each array axis of space.
        """
        sites = system.term_sites(tuple(terms.inputs)) if terms else None
        if sites is None:
            return np.full(len(point.states[0]), bool(terms))
        values = sites.values(point, 1)
        found = terms.hide_a_peak(values, sites.lines) | terms.jump_a_pole(values, sites.lines)
        return found | terms.leave_a_table(values, self.tol)

    def behind_a_pole(self, system: Discretisation, start: Point, end: Point) -> Flags:
        """Flags the runs with a pole on the straight way between two states."""
        sites = system.term_sites(tuple(self.relations.inputs)) if self.relations else None
        if sites is None:
            return np.full(len(end.states[0]), bool(self.relations))
        pairs = zip(sites.values(start, 1), sites.values(end, 1))
        return self.relations.jump_a_pole([np.concatenate(pair) for pair in pairs], [0])


class MarchCheck:
    """Is told of every node in time of a march in turn, and looks between many of them at once."""

    def __init__(self, check: RunCheck, system: Discretisation, start: Point, time: float) -> None:
        """Checks the initial values. `start` has the initial state of each run, and its lower derivatives."""
        self._check = check
        self._size = system.size
        self._sites = system.term_sites(tuple(check.relations.inputs)) if check.relations else None
        # The highest rate is not known at the start. Zero stands in for it, until `_look` takes it from the next
        # node.
        start = start._replace(states=[*start.states, 0 * start.states[0]])
        self._flagged = check.in_space(check.starts, system, start) | check.is_blind(system)
        self._values = [self._sites.values(start, 1)] if self._sites else []
        self._times = [time]
        self._is_first = True

    def add(self, point: Point, times: Sequence[float] | Floats) -> None:
        """Gathers the terms' inputs at these times, and checks them once enough have been gathered.

        The point's batch has every run at the first of the times, then at the second, and so on.

        Nothing is done if the equations have no term to watch.
        """
        if self._sites:
            self._values.append(self._sites.values(point, len(times)))
            self._times += list(times)
            if len(self._times) * len(self._flagged) * self._size > _VALUES_AT_ONCE:
                self._look()

    def flagged(self) -> Flags:
        """The runs that have gone wrong so far."""
        if len(self._values) > 1:
            self._look()
        return self._flagged

    def _look(self) -> None:
        """Checks the nodes that have been gathered, and keeps the last two as neighbours of the next."""
        assert self._sites
        terms = self._check.relations
        lines = self._sites.lines
        values = [np.concatenate(parts) for parts in zip(*self._values)]
        times = np.array(self._times)
        self._values = [[part[-2:] for part in values]]
        self._times = self._times[-2:]
        if self._is_first:
            for part, unstated in zip(values, self._check.unstated):
                part[0] = part[int(unstated)]
        self._flagged |= terms.jump_a_pole(values, [0, *lines]) | terms.leave_a_table(values, self._check.tol)
        if self._is_first:
            # No equation holds at the start, so what a term does there must lie inside a gap, and not on a node.
            times, *values = (np.concatenate([2 * part[:1] - part[1:2], part[1:]]) for part in (times, *values))
        self._flagged |= terms.hide_a_peak(values, {0: times, **lines})
        self._is_first = False


def _residuals(plan: Plan) -> Iterator[Expr]:
    """The residuals of the equations and of all conditions but the initial ones, with their places written in."""
    yield from (field.residual for name, field in plan.fields.items() if name in plan.lowered.fields)
    for condition in plan.lowered.conditions:
        if not plan.march or plan.march.coordinate in condition.free:
            yield placed(plan.lowered, condition)
