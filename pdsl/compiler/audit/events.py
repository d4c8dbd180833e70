"""The audit of events: each happens when its inequality turns true, does what it says, and nothing else jumps.

It reads only the answer, on both sides of each edge between its steps and at points within them. Where several events
or an impulse may have acted at one instant, the states between them are not in the answer, and their values are not
checked.

An inequality holds where its level is positive. A jet variable is a field or one of its derivatives, taken as a plain
symbol, and a target is one that an event sets. A break is a time at which the data jump or kink. Arrays over times are
(steps, nodes), where a step's first and last node lie just inside its ends.
"""

from functools import cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.audit.answer import Answer
from pdsl.compiler.audit.balances import inputs_of
from pdsl.compiler.audit.defect import Defect
from pdsl.compiler.discontinuities.breaks import nudge, with_breaks
from pdsl.compiler.domain import domain_of
from pdsl.compiler.evaluation import evaluate
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME, Relation, StateEvent
from pdsl.language.symbols import Diff, JetVariable, jet_variables, partial, symbol
from pdsl.numerics.bisection import Flags
from pdsl.numerics.polynomials import gauss

_MARGIN = 30  # times tol: an error that is tol in the mean may be this much larger at one instant
_ROUNDING = 1e-9  # of a quantity's range, which a rate of change at the end of a short step may lose
_NODES = 6  # within each step
_PLACES = 64  # in space, at which a field is compared with its new value
_SAME_BREAK = 64  # nudges, within which an edge lies at a break


class EventAudit:
    """Checks all the events of a statement against an answer."""

    def __init__(self, answer: Answer) -> None:
        """Samples each level, and finds the inner edges at which each event may have happened."""
        statement = answer.statement
        self._answer = answer
        self._statement = statement
        self._slack = _MARGIN * answer.tol + _ROUNDING
        inset = nudge(*statement.domain[TIME])
        edges = np.unique(np.concatenate([field.breaks(TIME) for field in answer.fields.values()]))
        self._edges = edges[np.diff(edges, prepend=-np.inf) > 4 * inset]  # a narrower step has no inside to sample
        lower, upper = self._edges[:-1, None], self._edges[1:, None]
        inside = lower + (upper - lower) * (gauss(_NODES)[0] + 1) / 2
        self._times = np.hstack([lower + inset, inside, upper - inset])
        self._levels = [self._sampled(event.level) for event in statement.events]
        self._bands = [self._slack * np.ptp(np.append(own[np.isfinite(own)], 0.0)) for own in self._levels]
        self._may_happen = [
            (np.abs(own[:-1, -1]) <= band)
            | ((own[:-1, -2:].min(axis=1) < 0) & (own[1:, 0] > 0))
            | ((own[:-1, -2] < 0) & (own[:-1, -1] > 0))
            for own, band in zip(self._levels, self._bands)
        ]
        self._is_kicked = self._at_breaks(
            *(term for own in statement.equations for term in own.written.atoms(Diff) if term.args[1] == symbol(TIME))
        )
        self._range = cache(self._range_of)

    def _sampled(self, expression: Expr) -> Floats:
        return evaluate(self._statement, expression, self._answer.fields, {TIME: self._times})

    def _at_breaks(self, *expressions: Expr) -> Flags:
        """The inner edges at which the data in these expressions switch."""
        ends = self._statement.domain[TIME]
        found = with_breaks(self._statement, sympy.Tuple(*expressions), {TIME: np.array(ends)})[TIME]
        inner = self._edges[1:-1]
        margin = _SAME_BREAK * nudge(*ends)
        return np.searchsorted(found, inner - margin) < np.searchsorted(found, inner + margin)

    def defects(self) -> list[Defect]:
        """One for each event that the answer does not obey."""
        found = []
        for number, event in enumerate(self._statement.events):
            self._answer.tick()
            is_done = np.all([self._agrees(jet, value) for jet, value in event.assignments], axis=0)
            is_unclear = self._is_unclear(number)
            faults = {"does not happen": self._missed(number, is_done | is_unclear)}
            has_jumped = ~np.all([self._agrees(jet, jet.symbol) for jet, _ in event.assignments], axis=0)
            is_wrong = has_jumped & ~is_unclear & ~(is_done & self._may_happen[number])
            faults["does not explain a jump"] = self._edges[1:-1][is_wrong]
            found += [self._defect(event, what, times) for what, times in faults.items() if len(times)][:1]
        return found

    def _is_unclear(self, number: int) -> Flags:
        """The inner edges at which something other than this event may have changed what it reads or sets."""
        events = self._statement.events
        own = events[number]
        involved = _targets(own) | _read(own.level, *(value for _, value in own.assignments))
        flags = self._is_kicked.copy()
        if _read(own.level):  # a level of time alone shows its jumps on both sides
            flags |= self._at_breaks(own.level)
        for other, event in enumerate(events):
            if other != number and not _targets(event).isdisjoint(involved):
                flags |= self._may_happen[other] | self._at_breaks(event.level)
                if not _targets(own).isdisjoint(_read(event.level)):  # this one may have set off the other
                    flags |= self._may_happen[number]
        return flags

    def _missed(self, number: int, is_excused: Flags) -> Floats:
        """The times by which the level has gone from clearly false to clearly true, with no excused edge between."""
        levels = self._levels[number].ravel()
        clear = np.flatnonzero(np.abs(levels) > self._bands[number])
        rises = np.flatnonzero((levels[clear[:-1]] < 0) & (levels[clear[1:]] > 0))
        excuses = np.cumsum([False, *is_excused, True])  # before each step, and then at the end
        # A level that jumps may already be true at the last node of the step that ends with its event.
        first, last = ((clear[rises + side] + side) // self._times.shape[1] for side in (0, 1))
        return np.asarray(self._times.ravel()[clear[rises + 1]][excuses[first] == excuses[last]])

    def _agrees(self, jet: JetVariable, value: Expr) -> Flags:
        """The inner edges just after which the jet variable has that value, computed from the fields just before."""
        statement = self._statement
        before, after = (self._points(jet, times) for times in (self._times[:-1, -1], self._times[1:, 0]))
        inputs = inputs_of(statement, [value])
        given = [after[TIME] if item == symbol(TIME) else self._answer.values(item, before) for item in inputs]
        gaps = self._answer.values(jet.symbol, after) - Kernel(statement, [value], inputs)(*given)[0]
        return np.asarray(np.sqrt(np.square(gaps).mean(axis=1)) <= self._slack * self._range(jet))

    def _points(self, jet: JetVariable, times: Floats) -> dict[str, Floats]:
        """These times along a first axis, and along a second some places of the jet variable's field, if it has any."""
        domain = domain_of(self._statement)
        space = [name for name in self._statement.fields[jet.field] if name != TIME]
        places = domain.named(domain.over(space).scatter(_PLACES, np.random.default_rng(0)).points) if space else {}
        return {TIME: times[:, None], **{name: places[name][None] for name in space}}

    def _range_of(self, jet: JetVariable) -> float:
        """What an error in the jet variable is relative to."""
        times = self._times[:, [0, _NODES // 2, -1]].ravel()
        seen = np.ptp(self._answer.values(jet.symbol, self._points(jet, times)))
        return float(max(seen, self._answer.scales[jet.field] / self._statement.length(TIME) ** len(jet.derivative)))

    def _defect(self, event: StateEvent, what: str, times: Floats) -> Defect:
        """The defect of an event, with the steps that end at or after these times as its places."""
        ends = np.searchsorted(self._edges, times).clip(1, len(self._edges) - 1)
        cells = {TIME: np.column_stack([self._edges[ends - 1], self._edges[ends]])}
        relation = Relation.over((TIME,), event.level, event.origin)
        return Defect(relation, self._slack, cells, f"{what} near t = {times[0]:.4g}")

    def is_superseded(self, condition: Relation) -> bool:
        """Whether it is an initial condition on what an event may have changed at the very start."""
        statement = self._statement
        start = statement.domain[TIME][0]
        if condition.fixed.get(TIME) != start:
            return False
        initial = {}
        for own in statement.conditions:
            jets = jet_variables(own.residual)
            if own.fixed.get(TIME) == start and len(jets) == 1 and not own.free:
                initial[jets[0].symbol] = -own.residual.xreplace({jets[0].symbol: 0}) / partial(
                    own.residual, jets[0].symbol
                )
        reached: set[str] = set()
        for event, band in zip(statement.events * 2, self._bands * 2):  # twice, since one may set off another
            level = evaluate(statement, event.level.xreplace(initial), self._answer.fields, {TIME: start})
            if abs(level) <= band or not reached.isdisjoint(_read(event.level)):
                reached |= _targets(event)
        return not reached.isdisjoint(_read(condition.residual))


def _targets(event: StateEvent) -> set[str]:
    """The fields of which the event sets a value or a rate."""
    return {jet.field for jet, _ in event.assignments}


def _read(*expressions: Expr) -> set[str]:
    return {jet.field for expression in expressions for jet in jet_variables(expression)}
