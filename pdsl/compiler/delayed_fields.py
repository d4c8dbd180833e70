"""Delayed values of a finished answer, read from that answer itself and from the stated history.

Each becomes a field of its own, called a view, so that the audit and the other checks of an answer treat the equations
as they do any others. A jet variable is a field or one of its derivatives, taken as a plain symbol.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np
from sympy import Expr

from pdsl.compiler.evaluation import evaluate
from pdsl.fields.base import BroadcastField, Field, Floats, Record
from pdsl.language.statement import TIME, Frozen, Relation, StateEvent, Statement
from pdsl.language.symbols import Diff, JetVariable, differentiate, expand_derivatives, jet_variables, symbol


class DelayedField(BroadcastField):
    """A field's derivative of some `order` in time, at the earlier time of one delay."""

    kind = "delayed"

    def __init__(self, statement: Statement, fields: Mapping[str, Field], name: str, order: int, delay: str) -> None:
        self._statement = statement
        self._fields = fields
        self._name = name
        self._in_time = (TIME,) * order
        self._delay = delay
        self.coordinates = fields[name].coordinates

    def _values(self, points: Mapping[str, Floats], derivative: tuple[str, ...]) -> Floats:
        """A derivative in space at points that broadcast: the answer's, or before the start the history's."""
        statement = self._statement
        start, end = statement.domain[TIME]
        earlier = evaluate(statement, statement.delays[self._delay], self._fields, {TIME: points[TIME]})
        jet = JetVariable(self._name, (*self._in_time, *derivative))
        values = evaluate(statement, jet.symbol, self._fields, {**points, TIME: earlier.clip(start, end)})
        if (earlier >= start).all() or self._name not in statement.history:
            return values
        history = statement.history[self._name]
        for coordinate in jet.derivative:
            history = differentiate(history, coordinate, statement.fields)
        return np.where(earlier < start, evaluate(statement, history, {}, {**points, TIME: earlier}), values)

    def breaks(self, coordinate: str) -> Floats:
        """Those of the field itself, whose steps end where a delay passes on a break."""
        return self._fields[self._name].breaks(coordinate)

    def saved(self) -> Record:
        raise TypeError("a delayed field is a view of an answer, which is saved in its place")

    @classmethod
    def restored(cls, record: Record) -> Self:
        raise TypeError("a delayed field is never saved")


class DelayViews:
    """`statement` has a further field in place of each delayed value, and is the given one if that has no delay."""

    def __init__(self, statement: Statement) -> None:
        self._stated = self.statement = statement
        self._views: dict[str, tuple[str, int, str]] = {}  # by name: the field, the order in time, and the delay
        if statement.delays:
            equations = tuple(map(self._relation, statement.equations))
            conditions = tuple(map(self._relation, statement.conditions))
            events = tuple(map(self._event, statement.events))
            more = {name: statement.fields[field] for name, (field, _, _) in self._views.items()}
            fields = Frozen({**statement.fields, **more})
            self.statement = replace(
                statement, fields=fields, equations=equations, conditions=conditions, events=events
            )

    def fields(self, solved: Mapping[str, Field]) -> dict[str, Field]:
        """An answer's fields, with the views of them."""
        return {**solved, **{name: DelayedField(self._stated, solved, *view) for name, view in self._views.items()}}

    def scales(self, scales: Mapping[str, float]) -> dict[str, float]:
        """What each field's error is relative to, with the same for the views."""
        span = self._stated.length(TIME) if self._views else 1.0
        views = {
            name: scales[field] / span**order for name, (field, order, _) in self._views.items() if field in scales
        }
        return {**scales, **views}

    def _relation(self, relation: Relation) -> Relation:
        return replace(relation, residual=self._present(relation.residual), written=self._present(relation.written))

    def _event(self, event: StateEvent) -> StateEvent:
        assignments = tuple((jet, self._present(value)) for jet, value in event.assignments)
        return replace(event, level=self._present(event.level), assignments=assignments)

    def _present(self, expression: Expr) -> Expr:
        """The expression in terms of the views. A derivative of one by time is carried out first."""
        expression = expression.replace(
            _is_rate_of_the_past, lambda term: expand_derivatives(term, self._stated.fields)
        )
        return expression.xreplace({jet.symbol: self._view(jet) for jet in jet_variables(expression) if jet.delay})

    def _view(self, jet: JetVariable) -> Expr:
        """The symbol that replaces a delayed jet variable."""
        name = jet.field + "'" * jet.order(TIME) + f" at {jet.delay}"
        self._views[name] = jet.field, jet.order(TIME), str(jet.delay)
        in_space = tuple(along for along in jet.derivative if along != TIME)
        return JetVariable(name, in_space, tuple(item for item in jet.at if item[0] != TIME)).symbol


def _is_rate_of_the_past(term: Expr) -> bool:
    return term.func == Diff and term.args[1] == symbol(TIME) and any(jet.delay for jet in jet_variables(term))
