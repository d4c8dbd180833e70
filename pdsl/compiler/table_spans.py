"""The checks that a solution, or a reading of it, never needed a table beyond its span.

A table is a function that is interpolated from data, and its span is the range of its listed arguments. `Lookup(index,
order, argument)` is a call of one. A relation is an equation or a condition. Its place is where it holds: at its
`fixed` coordinates, over its `free` ones.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.delayed_fields import DelayViews
from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.compiler.domain import domain_of
from pdsl.compiler.enclosure.subterms import uses_of_parts
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.integrals import as_plain_integrals
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.lengthscales.stratified import nodes_in_every_cell
from pdsl.fields.base import Field, Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import NEARNESS, TIME, Frozen, Relation, Statement
from pdsl.language.symbols import If, Integral, Lookup, jet_variables, normal, symbol
from pdsl.numerics.polynomials import subdivided

_POINTS = 100_000  # of a box, which a field on a grid evaluates in milliseconds
_MOST_ALONG = 2001  # one coordinate: a crest of smooth data is then missed by a millionth at most
_NODES_ON_A_SHAPE = 4000  # at least; they are scattered, which costs more


def check_table_spans(statement: Statement, fields: Mapping[str, Field], tol: float) -> None:
    """Raises a ProblemError that cites the line, if a table is in use where its argument lies beyond its span."""
    if not statement.tables:
        return
    histories = list(_histories(statement))
    views = DelayViews(statement)
    statement, fields = views.statement, views.fields(fields)
    for relation in (*statement.relations, *histories, *_of_events(statement, fields)):
        for call in _calls_in(statement, relation):
            _check_call(statement, relation, call, fields, tol)


def check_spans_in_data(statement: Statement) -> None:
    """As `check_table_spans`, for those calls in the relations that can be judged without a solution."""
    for relation in statement.relations if statement.tables else ():
        for call in _calls_in(statement, relation):
            limits = [limit for integral in call.integrals for limit in integral.args[2:]]
            if not any(map(jet_variables, (call.term, call.used, *limits))):
                _check_call(statement, relation, call, {}, NEARNESS)


def with_tables_continued(statement: Statement, expression: Expr) -> Expr:
    """The expression with tables that change beyond their spans. Its value differs only if it needs them there."""

    def continued(index: Expr, order: Expr, argument: Expr) -> Expr:
        """One call, plus the table's whole range for each span by which the argument lies outside."""
        table = statement.tables[int(index)]
        span = table.points[-1] - table.points[0]
        first, last = table.points[0] - NEARNESS * span, table.points[-1] + NEARNESS * span
        beyond = If(argument - last, argument - last, 0) + If(first - argument, first - argument, 0)
        size = float(np.ptp(table.values) or np.abs(table.values).max() or 1.0)
        return Lookup(index, order, argument) + size * beyond / span ** (1 + int(order))

    return expression.replace(Lookup, continued)


class _Call(NamedTuple):
    """One call of a table."""

    term: Expr
    used: Expr  # positive where its value is used
    integrals: tuple[Expr, ...]  # that it lies in, the outermost first


def _check_call(statement: Statement, relation: Relation, call: _Call, fields: Mapping[str, Field], tol: float) -> None:
    """Raises a ProblemError if this call of the relation needs its table beyond the span."""
    index, _, argument = call.term.args
    table = statement.tables[int(index)]
    points = _places(statement, relation, fields, call.integrals)
    values, use = (evaluate(statement, part, fields, points) for part in (argument, call.used))
    values, mask = np.broadcast_arrays(values, use > 0)
    if not mask.any():
        return
    first, last = table.points[0], table.points[-1]
    beyond = np.maximum(first - values[mask], values[mask] - last).clip(0)
    # Near a corner a good solution may overshoot at a few points, so its excess is judged as its error is.
    solved = bool(jet_variables(argument))
    excess = np.sqrt(np.mean(np.square(beyond))) if solved else beyond.max()
    if excess > (tol if solved else NEARNESS) * (last - first):
        raise ProblemError(
            f"the table '{table.name}' spans {first:g} to {last:g}, but the solution needs it at "
            f"{values[mask][beyond.argmax()]:g}. Extend the table.",
            relation.origin,
        )


def _histories(statement: Statement) -> Iterator[Relation]:
    """For each delayed value in a relation, one that holds its history for as long as that is read."""
    for relation in statement.relations:
        for jet in jet_variables(relation.residual):
            if jet.delay and jet.field in statement.history:
                time = statement.delays[jet.delay]
                value = statement.history[jet.field].xreplace({symbol(TIME): time})
                is_read = If(statement.domain[TIME][0] - time, 1, 0)
                yield Relation(value, value, statement.fields[jet.field], Frozen(), is_read, None, relation.origin)


def _of_events(statement: Statement, fields: Mapping[str, Field]) -> Iterator[Relation]:
    """For each event, one that holds its level at all times, and one for each new value just before each jump."""
    for event in statement.events:
        yield Relation.over((TIME,), event.level, event.origin)
        for jet, value in event.assignments:
            if value.has(Lookup):
                space = tuple(name for name in statement.fields[jet.field] if name != TIME)
                for time in _times_at_threshold(statement, fields, event.level):
                    yield Relation(value, value, space, Frozen({TIME: time}), sympy.S.One, None, event.origin)


def _times_at_threshold(statement: Statement, fields: Mapping[str, Field], level: Expr) -> list[float]:
    """The times just before each end of a step at which a level rises to zero or jumps past it."""
    edges = np.unique(np.concatenate([field.breaks(TIME) for field in fields.values()]))
    inset = nudge(edges[0], edges[-1])
    times = [edges[:-2] + inset, edges[1:-1] - inset, edges[1:-1] + inset]
    start, before, after = (evaluate(statement, level, fields, {TIME: own}) for own in times)
    has_risen = (start < 0) & (np.maximum(before, after) >= NEARNESS * start)
    return list(times[1][has_risen].tolist())


def _calls_in(statement: Statement, relation: Relation) -> Iterator[_Call]:
    return _calls(as_plain_integrals(statement, relation.residual), relation.where, ())


def _calls(expression: Expr, used: Expr, integrals: tuple[Expr, ...]) -> Iterator[_Call]:
    """Each call of a table in an expression, which is in use where `used` is positive, and lies in these integrals."""
    if isinstance(expression, Lookup):
        yield _Call(expression, used, integrals)
    for position, (part, use) in enumerate(zip(expression.args, uses_of_parts(expression, used))):
        is_integrand = expression.func == Integral and position == 0
        yield from _calls(part, use, (*integrals, expression) if is_integrand else integrals)


def _places(
    statement: Statement, relation: Relation, fields: Mapping[str, Field], integrals: tuple[Expr, ...]
) -> dict[str, Floats]:
    """Points of the relation's place, and between the limits of each integral, as fine as the data and the answer."""
    count = int(np.clip(_POINTS ** (1 / max(len(relation.free) + len(integrals), 1)), 3, _MOST_ALONG))
    shares = [np.linspace(0, 1, count)] * len(integrals)
    relation = replace(relation, where=sympy.S.One)
    if domain_of(statement).place(relation).is_box:
        axes = [
            _axis(statement, fields, name, count)
            if name in relation.free
            else np.array([relation.fixed.get(name, bounds[0])])
            for name, bounds in statement.domain.items()
        ]
        grid = np.ix_(*axes, *shares)
        points = dict(zip(statement.domain, grid))
    else:  # a grid over the box could miss a thin part, and has no point on a curved surface
        nodes, _ = nodes_in_every_cell(statement, relation, feature_edges(statement), _NODES_ON_A_SHAPE)
        grid = np.ix_(np.arange(len(nodes)), *shares)
        columns = dict(zip(statement.domain, nodes.T))
        if relation.surface and relation.residual.has(*map(normal, statement.space)):
            normals = domain_of(statement).normals(relation.surface, columns)
            columns |= {normal(name).name: values for name, values in zip(statement.space, normals.T)}
        points = {name: values[grid[0]] for name, values in columns.items()}
    for integral, share in zip(integrals, grid[len(grid) - len(integrals) :]):
        lower, upper = (evaluate(statement, limit, fields, points) for limit in integral.args[2:])
        points[integral.args[1].name] = lower + (upper - lower) * share
    return points


def _axis(statement: Statement, fields: Mapping[str, Field], name: str, count: int) -> Floats:
    """About `count` points, but never fewer than the edges between which the data and the fields vary little."""
    lower, upper = statement.domain[name]
    edges = np.unique(np.concatenate([feature_edges(statement)[name], *(f.breaks(name) for f in fields.values())]))
    edges = edges[(lower <= edges) & (edges <= upper)]
    return subdivided(edges, np.ceil(count / 2 * (np.diff(edges) / (upper - lower) + 1 / len(edges))).astype(int))
