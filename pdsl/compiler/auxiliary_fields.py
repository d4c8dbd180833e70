"""Gives delays and events further fields, so that any discretisation takes them as ordinary equations.

A delayed value u(a(t)) becomes an algebraic field w. Its equation is w = history(a(t)), which is true while a(t) lies
before the start. From then on the integrator puts the march's own past in place of the right side. That is the method
of steps (Bellen and Zennaro, Numerical Methods for Delay Differential Equations, Oxford, 2003).

An integral in an event, and a new value that has a shape in space, become algebraic fields too. The mesh and the steps
then resolve them like any other.

A march is an integration in time. A jet variable is a field or one of its derivatives, taken as a plain symbol. Its
`at` lists the coordinates that are taken elsewhere. `If(level, a, b)` is a where its level is positive, and else b.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache

import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import is_jump, switches
from pdsl.compiler.march import March
from pdsl.compiler.orders import Unsupported
from pdsl.language.calculus import dependence, moved
from pdsl.language.errors import Origin
from pdsl.language.statement import TIME, Frozen, Relation, StateEvent, Statement
from pdsl.language.symbols import (
    Diff,
    If,
    JetVariable,
    differentiate,
    expand_derivatives,
    jet_variables,
    nonlocal_terms,
    symbol,
)


@dataclass(frozen=True)
class DelayedValue:
    """What an auxiliary field stands for: a jet variable at an earlier time, which may depend on the solution."""

    jet: JetVariable
    time: Expr
    origin: Origin


@dataclass(frozen=True, eq=False)
class AugmentedStatement(Statement):
    """A statement with auxiliary fields, which are no part of its answer. No jet variable in it is delayed."""

    stated: tuple[str, ...] = ()  # the user's own fields
    delayed: Mapping[str, DelayedValue] = field(default_factory=Frozen)  # by auxiliary field


def augmented(statement: Statement) -> AugmentedStatement:
    """The statement as one to which auxiliary fields may be added."""
    if isinstance(statement, AugmentedStatement):
        return statement
    given = {item.name: getattr(statement, item.name) for item in fields(statement)}
    return AugmentedStatement(**given, stated=tuple(statement.fields))


def stated_fields(statement: Statement) -> tuple[str, ...]:
    """The names of the fields that the user has asked for."""
    return statement.stated if isinstance(statement, AugmentedStatement) else tuple(statement.fields)


def delayed_values(statement: Statement) -> Mapping[str, DelayedValue]:
    """What each auxiliary field for a delay stands for."""
    return statement.delayed if isinstance(statement, AugmentedStatement) else {}


def check_is_marched(statement: Statement, march: March | None) -> None:
    """Raises Unsupported if the statement has events or delays, and `march` does not run forward in time."""
    is_forward = march is not None and march.coordinate == TIME and march.start < march.end
    if (statement.events or delayed_values(statement)) and not is_forward:
        raise Unsupported(
            "events and delays are stepped through time, which needs equations for rates, a whole initial state at the "
            "start of t, and a field with a rate of its own in place of any integral over time"
        )


@lru_cache(maxsize=8)
def with_auxiliary_fields(statement: Statement) -> Statement:
    """The statement with fields for its delays and its events, or the statement itself if it has neither."""
    if isinstance(statement, AugmentedStatement) or not (statement.delays or statement.events):
        return statement
    if statement.family:
        raise Unsupported("it takes no family of solutions with events or delays, which solve_batch does")
    added = _AuxiliaryFields(statement)
    equations = [added.relation(equation) for equation in statement.equations]
    conditions = [added.relation(condition) for condition in statement.conditions]
    events = [added.event(event) for event in statement.events]
    return replace(
        augmented(statement),
        fields=Frozen(added.fields),
        equations=(*equations, *added.equations),
        conditions=tuple(conditions),
        events=tuple(events),
        delays=Frozen(),
        delayed=Frozen({name: value for name, value in added.delayed.values()}),
    )


class _AuxiliaryFields:
    """Rewrites relations and events, and collects the fields and the equations that this takes."""

    def __init__(self, statement: Statement) -> None:
        self._statement = statement
        self.fields = dict(statement.fields)
        self.equations: list[Relation] = []
        self.delayed: dict[tuple[JetVariable, Expr], tuple[str, DelayedValue]] = {}

    def relation(self, relation: Relation) -> Relation:
        """The relation with auxiliary fields in place of its delayed jet variables."""
        if not _is_delayed(relation.written):
            return relation

        def expanded(term: Expr) -> Expr:
            """A derivative carried out, so that it is the past that is differentiated and not an auxiliary field."""
            if any(is_jump(self._statement, switch.term) for switch in switches(self._statement, term)):
                raise Unsupported(f"{relation.origin.cite()} differentiates a jump together with a delayed value")
            return expand_derivatives(term, self._statement.fields)

        written = relation.written.replace(lambda term: term.func == Diff and _is_delayed(term), expanded)
        written, residual = (
            self._present(part, relation.fixed, relation.origin) for part in (written, relation.residual)
        )
        return replace(relation, written=written, residual=residual)

    def event(self, event: StateEvent) -> StateEvent:
        """The event in terms of plain values of fields."""

        def plain(expression: Expr) -> Expr:
            expression = self._present(expression, {}, event.origin)
            if expression.has(*map(symbol, self._statement.space)) and self._coordinates(expression) != (TIME,):
                return self._field_for(expression, event.origin)
            return expression.xreplace(
                {term: self._field_for(term, event.origin) for term in nonlocal_terms(expression)}
            )

        assignments = tuple((jet, plain(value)) for jet, value in event.assignments)
        return replace(event, level=plain(event.level), assignments=assignments)

    def _coordinates(self, expression: Expr) -> tuple[str, ...]:
        """Those of a field that stands for the expression: time, and all of space if it varies there at all."""
        return self._statement.coordinates if dependence(expression, self._statement.space, self.fields) else (TIME,)

    def _field_for(self, expression: Expr, origin: Origin) -> Expr:
        """The symbol of a new field that equals the expression."""
        return self._add(f"event value#{len(self.fields)}", self._coordinates(expression), expression, origin)

    def _add(self, name: str, coordinates: tuple[str, ...], value: Expr, origin: Origin) -> Expr:
        """Adds a field with the equation that it has this value, and returns its symbol."""
        self.fields[name] = coordinates
        residual = JetVariable(name).symbol - value
        self.equations.append(Relation.over(coordinates, residual, origin))
        return JetVariable(name).symbol

    def _present(self, expression: Expr, place: Mapping[str, float], origin: Origin) -> Expr:
        """An expression, which holds at `place`, with a field of the present for each delayed jet variable."""
        late = [jet for jet in jet_variables(expression) if jet.delay]
        return expression.xreplace({jet.symbol: self._stand_in(jet, place, origin).symbol for jet in late})

    def _stand_in(self, jet: JetVariable, place: Mapping[str, float], origin: Origin) -> JetVariable:
        """The jet variable that replaces a delayed one. A value at one point needs only a field of time."""
        statement = self._statement
        elsewhere = tuple(item for item in jet.at if item[0] != TIME)
        known = {**place, **dict(elsewhere)}
        space = [name for name in statement.fields[jet.field] if name != TIME]
        is_at_a_point = all(name in known and not isinstance(known[name], str) for name in space)
        source = JetVariable(jet.field, jet.derivative, tuple((name, known[name]) for name in space if is_at_a_point))
        time = statement.delays[str(jet.delay)]
        if (source, time) not in self.delayed:
            name = f"delayed {jet.field}#{len(self.fields)}"
            self.delayed[source, time] = name, DelayedValue(source, time, origin)
            coordinates = (TIME,) if is_at_a_point else statement.fields[jet.field]
            start = sympy.Float(statement.domain[TIME][0])
            # The history is held at its last value, since it need have none after the start.
            self._add(name, coordinates, _history(statement, source, If(time - start, start, time)), origin)
        return JetVariable(self.delayed[source, time][0], (), () if is_at_a_point else elsewhere)


def _history(statement: Statement, jet: JetVariable, time: Expr) -> Expr:
    """A jet variable's value at a time before the start. Its own `at` counts only along space."""
    value = statement.history.get(jet.field, sympy.S.Zero)  # one that is never read may be left out
    for coordinate in jet.derivative:
        value = differentiate(value, coordinate, statement.fields)
    elsewhere = {name: place for name, place in jet.at if name != TIME}
    return moved(value, elsewhere, statement.fields).xreplace({symbol(TIME): time})


def _is_delayed(expression: Expr) -> bool:
    return any(jet.delay for jet in jet_variables(expression))
