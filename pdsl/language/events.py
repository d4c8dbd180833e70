"""Reads the lines under `events`, such as `v = -0.8*v when y < 0`.

A jet variable is the symbol for a field or one of its derivatives. An inequality holds where its level is positive.
"""

from collections.abc import Iterator
from dataclasses import replace

from sympy import Expr, S

from pdsl.language.calculus import dependence
from pdsl.language.errors import Origin, ProblemError, blaming
from pdsl.language.history import orders_in_time
from pdsl.language.logic import Truth
from pdsl.language.lowering import Lowering
from pdsl.language.measure import iterated
from pdsl.language.scope import Scope
from pdsl.language.statement import TIME, Frozen, Relation, StateEvent, Statement
from pdsl.language.surfaces import refuse_jumps, refuse_normals
from pdsl.language.symbols import JetVariable
from pdsl.language.syntax import EVENT_FORM, pieces_of_event
from pdsl.language.tensors import entries_of
from pdsl.language.text import origin_of


def with_events(scope: Scope, statement: Statement) -> Statement:
    """The statement with its events. Lines with the same inequality make one.

    A field that events set, and for which there is no equation, is given one that keeps it constant between them.
    """
    found: dict[Expr, tuple[dict[JetVariable, Expr], Origin]] = {}
    targets: dict[JetVariable, Origin] = {}
    for text in scope.source.get("events", ()):
        with blaming(origin_of(text)):
            if TIME not in statement.domain or TIME in statement.periodic:
                raise ProblemError("events need time: a coordinate named t that is not periodic.")
            reader = _EventReader(scope, statement, text)
            assignments, _ = found.setdefault(reader.level(), ({}, origin_of(text)))
            for jet, value in reader.assignments():
                targets.setdefault(jet, origin_of(text))
                if assignments.setdefault(jet, value) != value:
                    raise ProblemError(f"this gives {jet.field} a second value at the same instant.")
    if not found:
        return statement
    events = tuple(StateEvent(level, tuple(changes.items()), origin) for level, (changes, origin) in found.items())
    statement = replace(statement, events=events, equations=statement.equations + _held(statement, targets))
    orders = orders_in_time(statement)
    for jet, origin in targets.items():
        with blaming(origin):
            _check_is_state(jet, orders[jet.field])
    return statement


def _held(statement: Statement, targets: dict[JetVariable, Origin]) -> tuple[Relation, ...]:
    """The equation k' = 0 for each target whose rate no equation holds, if just so many equations are missing."""
    orders = orders_in_time(statement)
    held = []
    for jet, origin in targets.items():
        if not orders[jet.field] and not jet.derivative and TIME in statement.fields[jet.field]:
            rate = jet.differentiated(TIME).symbol
            held.append(Relation(rate, rate, statement.fields[jet.field], Frozen(), S.One, None, origin))
    return tuple(held) if len(statement.equations) + len(held) == len(statement.fields) else ()


def _check_is_state(jet: JetVariable, order: int) -> None:
    """Only what needs an initial condition can be given a new value: the equations determine all else."""
    if jet.order(TIME) >= order:
        name = jet.field + "'" * jet.order(TIME)
        raise ProblemError(
            f"the equations determine {name} at each instant, so an event cannot set it. "
            f"What only events change needs the equation {name}' = 0, and an initial value."
        )


class _EventReader:
    """Lowers the pieces of one line."""

    def __init__(self, scope: Scope, statement: Statement, text: str) -> None:
        """Parses the assignments and the inequality."""
        self._scope = scope
        self._statement = statement
        self._lowering = Lowering(scope, text)
        *self._changes, self._inequality = pieces_of_event(text)

    def _expanded(self, written: Expr) -> Expr:
        """An expression with its derivatives carried out, once it is known to have a value at an instant."""
        if self._scope.calculus.holds_impulses(written):
            raise ProblemError("an event cannot hold an impulse. Give the size of the jump itself.")
        expression = iterated(self._statement, self._scope.checked(self._scope.calculus.expand(written)))
        refuse_normals(expression, self._statement.space)
        refuse_jumps(expression)
        return expression

    def _varying(self, expression: Expr) -> set[str]:
        return set(dependence(expression, self._statement.coordinates, self._statement.fields))

    def level(self) -> Expr:
        """The level of the inequality. Since time only rises, `when t = 5` stands for `when t > 5`."""
        line = self._inequality
        if line.right is None:
            truth = self._lowering.truth(line.left)
        elif line.left.words == (TIME,):
            truth = Truth.compare(self._lowering.scalar(line.left), ">", self._lowering.scalar(line.right))
        elif line.left.words == ("mod",):
            raise ProblemError(
                "'when' takes an inequality. To repeat an event at t = T, 2*T and so on, write 'when mod(t, T) < T/2'. "
                "A dose may also be a term of the equation, as in D*delta(mod(t, T))."
            )
        else:
            raise ProblemError(
                "'when' takes an inequality, so that it says from which side: write < or > in place of the last '='. "
                "The event happens at each instant when the inequality turns true."
            )
        level = self._expanded(truth.level())
        if self._varying(level) != {TIME}:
            raise ProblemError(
                "the inequality of an event must vary with t alone. Take a field of space at a point, as in "
                "u(0.5, t) > 1, or integrate it."
            )
        return level

    def assignments(self) -> Iterator[tuple[JetVariable, Expr]]:
        """Each jet variable that the line sets, with its value. Commas or 'and' separate several."""
        for line in self._changes:
            if line.right is None:
                raise ProblemError(
                    f"{EVENT_FORM}. It cannot end the solve: read the time of a crossing from the solution."
                )
            sides = [self._lowering.quantity(side) for side in (line.left, line.right)]
            targets, values = map(entries_of, self._scope.frame.alike(sides, "be equal"))
            for index, target in targets.items():
                jet = JetVariable.of(target) if target.is_Symbol else None
                if jet is None or jet.at or set(jet.derivative) - {TIME}:
                    message = "an event sets a field or its rate. Make this a field, with an equation such as k' = 0."
                    raise self._lowering.fault(message, line.left)
                for part, written in self._scope.splitter.by_field(jet.field, values[index]).items():
                    value = self._expanded(written)
                    if foreign := self._varying(value) - set(self._statement.fields[part]):
                        raise ProblemError(f"{jet.field} does not depend on {min(foreign)}, so its new value cannot.")
                    yield replace(jet, field=part), value
