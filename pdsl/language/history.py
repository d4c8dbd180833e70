"""The history of a problem with delays: the conditions that hold before t starts, as `u = 1 where t <= 0` does.

Such a line gives a field's past, and also its initial state unless another condition does. A jet variable is the
symbol for a field or one of its derivatives. A `where` is 1 at the times when a line holds, and 0 at others.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from sympy import Expr, S

from pdsl.language.bounds import with_finite_bounds
from pdsl.language.calculus import dependence
from pdsl.language.coefficients import factor_of, in_some_state
from pdsl.language.delays import check_is_earlier, sampled_times
from pdsl.language.enclosures import search
from pdsl.language.errors import Origin, ProblemError, blaming
from pdsl.language.lowering import Lowering
from pdsl.language.printing import number_text
from pdsl.language.probing import box_points
from pdsl.language.relations import components_of
from pdsl.language.scope import Scope
from pdsl.language.statement import NEARNESS, TIME, Frozen, Relation, Statement
from pdsl.language.symbols import If, JetVariable, differentiate, jet_variables, nonlocal_terms, symbol
from pdsl.language.syntax import parse_line
from pdsl.language.text import origin_of

_AGREEMENT = 1e-9  # two formulas that differ by less, relative to their size, are one
_SAMPLES = 3  # points of space at which they are compared


@dataclass(frozen=True)
class _HistoryPiece:
    """One line's formula for a jet variable, and the times at which it holds."""

    value: Expr
    where: Expr
    origin: Origin


class HistoryCondition:
    """Collects the lines of history from among the conditions."""

    def __init__(self, scope: Scope, statement: Statement) -> None:
        """Of the statement, only the geometry and the equations are read."""
        self._scope = scope
        self._statement = with_finite_bounds(statement)
        self._start, self._end = statement.domain.get(TIME, (math.nan, math.nan))
        self._margin = NEARNESS * (self._end - self._start)
        self._pieces: dict[JetVariable, list[_HistoryPiece]] = {}

    def takes(self, text: str) -> bool:
        """Whether this condition holds only before t starts. If so, it is kept as history."""
        if "where" not in text or TIME not in self._statement.domain:
            return False
        line = parse_line(text)
        if not line.where or line.on:
            return False
        lowering = Lowering(self._scope, text)
        with blaming(origin_of(text)):
            where = lowering.restriction(line.where)
            if dependence(where, self._statement.coordinates, {}) != (TIME,) or not self._is_past(where):
                return False
            components = components_of(self._scope, self._statement, lowering, line)
            if any(isinstance(place, float) for _, place in lowering.uses):
                return False
            for component in components:
                self._add(component, where)
        return True

    def _is_past(self, where: Expr) -> bool:
        """Whether a `where` provably keeps no time after the start."""
        later = (self._start + 2 * self._margin, self._end)
        return search(replace(self._statement, domain={TIME: later}), [where], {}).is_empty

    def _add(self, line: Relation, where: Expr) -> None:
        """Solves a line for its one jet variable, and keeps that formula."""
        jet, *others = jet_variables(line.residual)
        factor = factor_of(line, jet)
        is_rate = set(jet.derivative) <= {TIME} and TIME in self._statement.fields[jet.field]
        if others or jet.at or not is_rate or jet_variables(factor) or factor == 0 or nonlocal_terms(line.residual):
            raise ProblemError("a history gives one field of time by a formula, as in 'u = 1 where t <= 0'.")
        if self._scope.calculus.holds_impulses(line.written):
            raise ProblemError("a history cannot hold an impulse.")
        value = -line.residual.xreplace({jet.symbol: S.Zero}) / factor
        self._pieces.setdefault(jet, []).append(_HistoryPiece(value, where, line.origin))

    def _formula(self, jet: JetVariable) -> Expr | None:
        """The past of a jet variable from its own lines, or else from the derivative of a lower one's."""
        if jet in self._pieces:
            *pieces, last = self._pieces[jet]
            formula = last.value
            for piece in reversed(pieces):
                formula = _choice(piece.where, piece.value, formula)
            return formula
        lower = self._formula(replace(jet, derivative=jet.derivative[1:])) if jet.derivative else None
        return None if lower is None else differentiate(lower, TIME, self._statement.fields)

    def initial_conditions(self, conditions: list[Relation]) -> Iterator[Relation]:
        """The initial state that the history implies, as far as the other conditions do not give it."""
        if not self._pieces:
            return
        statement = self._statement
        at_start = [condition for condition in conditions if condition.fixed.get(TIME) == self._start]
        given = {jet for condition in at_start for jet in jet_variables(condition.residual)}
        origins = {jet.field: pieces[0].origin for jet, pieces in self._pieces.items()}
        orders = orders_in_time(statement)
        for field, origin in origins.items():
            for jet in (JetVariable(field, (TIME,) * order) for order in range(orders[field])):
                if jet not in given and (formula := self._formula(jet)) is not None:
                    residual = jet.symbol - formula
                    free = tuple(name for name in statement.fields[field] if name != TIME)
                    yield Relation(residual, residual, free, Frozen({TIME: self._start}), S.One, None, origin)

    def completed(self, statement: Statement) -> Statement:
        """The statement with its delays, and with the history of each field that they read."""
        known = self._scope.calculus.delays
        lines = [(relation.written + relation.residual, relation.origin) for relation in statement.relations if known]
        for event in statement.events:
            lines += [(part, event.origin) for part in (event.level, *(value for _, value in event.assignments))]
        late = {jet: origin for line, origin in lines for jet in jet_variables(line) if jet.delay}
        if self._pieces:
            _refuse_distributed_delays(statement)
        history = {}
        for jet, origin in late.items():
            with blaming(origin):
                if TIME in statement.periodic or statement.infinite.get(TIME, (False,))[0]:
                    raise ProblemError("a delay needs a time that starts, so t cannot be periodic or come from -inf.")
                check_is_earlier(self._scope, known[str(jet.delay)])
                if (past := self._past(jet, known[str(jet.delay)])) is not None:
                    history[jet.field] = past
        used = {jet.delay for jet in late}
        delays = {name: time for name, time in known.items() if name in used}
        return replace(statement, delays=Frozen(delays), history=Frozen(history))

    def _past(self, jet: JetVariable, time: Expr) -> Expr | None:
        """The history of a delayed jet variable's field, once it is known to cover the times that are read."""
        plain = JetVariable(jet.field)
        samples = sampled_times(self._scope, time)
        earliest = min((then for _, then in samples), default=self._start - 2 * self._margin)
        formula = self._formula(plain)
        if earliest >= self._start - self._margin:  # as in u(t/2), which never reads it
            return formula
        if formula is None:
            name = self._statement.whole_field(jet.field)
            raise ProblemError(
                f"this reads {name} before t starts, so it needs a history. Add a condition such as: "
                f"{name} = 1 where t <= {number_text(self._start)}"
            )
        count = len(samples) or 1
        times = [earliest + (self._start - earliest) * (index + 0.5) / count for index in range(count)]
        rate = JetVariable(jet.field, (TIME,) * jet.order(TIME))
        implied = formula
        for _ in rate.derivative:
            implied = differentiate(implied, TIME, self._statement.fields)
        self._check_pieces(plain, formula, times)
        if rate in self._pieces:
            self._check_pieces(rate, implied, times)
        return formula

    def _check_pieces(self, jet: JetVariable, formula: Expr, times: list[float]) -> None:
        """Raises ProblemError unless, at each of these times, some line holds and all that hold give the formula."""
        statement = self._statement
        pieces = self._pieces[jet]
        whole = in_some_state(statement, formula)
        tests = [(in_some_state(statement, p.where), in_some_state(statement, p.value), p.origin) for p in pieces]
        for time in times:
            for point in box_points(statement, {TIME: time}, _SAMPLES):
                holding = [(value(point), origin) for holds, value, origin in tests if holds(point)]
                if not holding:
                    message = f"a delay reads {jet.field} at t = {time:g}, which its history leaves out."
                    raise ProblemError(message, pieces[0].origin)
                for value, origin in holding:
                    if not math.isfinite(value):
                        raise ProblemError(f"this history has no finite real value at t = {time:g}.", origin)
                    if not math.isclose(value, whole(point), rel_tol=_AGREEMENT, abs_tol=_AGREEMENT**2):
                        message = f"at t = {time:g} this contradicts another line of the history of {jet.field}."
                        raise ProblemError(message, origin)


def orders_in_time(statement: Statement) -> dict[str, int]:
    """Each field's highest derivative by t in the equations, at the present time."""
    orders = dict.fromkeys(statement.fields, 0)
    for equation in statement.equations:
        for jet in jet_variables(equation.residual):
            orders[jet.field] = max(orders[jet.field], 0 if jet.delay else jet.order(TIME))
    return orders


def _choice(where: Expr, yes: Expr, no: Expr) -> Expr:
    """Nested `If`s of 1 and 0, with these expressions in place of the 1 and the 0."""
    if isinstance(where, If):
        return If(where.args[0], *(_choice(branch, yes, no) for branch in where.args[1:]))
    return yes if where == 1 else no


def _refuse_distributed_delays(statement: Statement) -> None:
    """Raises ProblemError for an integral over a window of time, which would reach into the history."""
    for equation in statement.equations:
        for term in nonlocal_terms(equation.residual):
            is_over_time = any(name == TIME for jet in jet_variables(term) for name, _ in jet.at)
            if is_over_time and term.args[2:] and term.args[2].has(symbol(TIME)):
                raise ProblemError(
                    "an integral cannot reach into the history. Make it a field w of its own, with an equation such "
                    "as w' = u - u(t - tau) and its initial value.",
                    equation.origin,
                )
