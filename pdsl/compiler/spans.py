"""The check that a solution never needed a table beyond its span."""

from collections.abc import Iterator, Mapping

import numpy as np
from sympy import Expr

from pdsl.compiler.evaluation import evaluate, inside
from pdsl.fields.base import Field, Floats
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import If, Lookup, slots, symbol

_POINTS = 100_000


def check_table_spans(statement: Statement, fields: Mapping[str, Field], tol: float) -> None:
    for relation in statement.relations if statement.tables else ():
        points = _places(statement, relation)
        for call, used in _calls(relation.residual, relation.where):
            argument, table = call.args[2], statement.tables[int(call.args[0])]
            known = {symbol(name) for name in (*statement.domain, *statement.parameters)}
            free = [s for s in slots(argument) if not any(isinstance(place, str) for _, place in s.at)]
            if argument.free_symbols - known - {slot.symbol for slot in free}:
                continue  # it involves the variable of an integral
            values, use = (evaluate(statement, part, fields, points) for part in (argument, used))
            values, mask = np.broadcast_arrays(values, (use > 0) & inside(statement, points))
            if not mask.any():
                continue
            first, last = table.points[0], table.points[-1]
            beyond = np.maximum(first - values[mask], values[mask] - last).clip(0)
            # Near a corner a good solution may overshoot at a few points, so its excess is judged as its error is.
            excess = np.sqrt(np.mean(np.square(beyond))) if free else beyond.max()
            if excess > (tol if free else 1e-9) * (last - first):
                raise ProblemError(
                    f"the table '{table.name}' spans {first:g} to {last:g}, but the solution needs it at "
                    f"{values[mask][beyond.argmax()]:g}. Extend the table.",
                    relation.origin,
                )


def _calls(expression: Expr, used: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Each call of a table, with an expression that is positive where its value is used."""
    if isinstance(expression, Lookup):
        yield expression, used
    uses = [used] * len(expression.args)
    if isinstance(expression, If):
        uses[1:] = If(expression.args[0], used, 0), If(expression.args[0], 0, used)
    for part, use in zip(expression.args, uses):
        yield from _calls(part, use)


def _places(statement: Statement, relation: Relation) -> dict[str, Floats]:
    count = min(2001, max(3, int(_POINTS ** (1 / max(len(relation.free), 1)))))
    axes = [
        np.linspace(*bounds, count) if name in relation.free else np.array([relation.fixed.get(name, bounds[0])])
        for name, bounds in statement.domain.items()
    ]
    return dict(zip(statement.domain, np.ix_(*axes)))
