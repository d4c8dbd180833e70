"""Which equation governs which field, and the field's differential order along each coordinate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Integral, JetVariable, jet_variables, symbol
from pdsl.numerics.assignment import assign


class Unsupported(Exception):
    """A lowering cannot express the problem. The message is a clause that says why."""


@dataclass(frozen=True)
class Order:
    """A field's order along a coordinate, and the equation that it has that order in."""

    order: int
    equation: Relation


def highest_orders(equation: Relation, coordinates: Sequence[str]) -> dict[str, int]:
    """For each field in the equation, its highest derivative along these coordinates together."""
    orders: dict[str, int] = {}
    for jet in jet_variables(equation.residual):
        orders[jet.field] = max(orders.get(jet.field, 0), _local_order(jet, coordinates))
    return orders


def _local_order(jet: JetVariable, coordinates: Sequence[str]) -> int:
    return sum(jet.order(name) for name in coordinates if name not in dict(jet.at))


def match(statement: Statement, grid: Sequence[str], along: Sequence[str]) -> dict[str, Order]:
    """Pairs fields with equations so that the sum of their orders is the order of the whole system."""
    fields, equations = list(statement.fields), statement.equations
    costs = np.full((len(fields), len(equations)), np.inf)
    orders = [highest_orders(equation, along) for equation in equations]
    for column, equation in enumerate(equations):
        overall = highest_orders(equation, statement.coordinates)
        for row, name in enumerate(fields):
            if set(equation.free) & set(grid) == set(statement.fields[name]) & set(grid):
                costs[row, column] = -100 * orders[column][name] - overall[name] if name in overall else 1e5
    pairs = assign(costs)
    if len(pairs) < max(costs.shape):
        raise Unsupported("each field needs one equation over the same coordinates")
    return {fields[row]: Order(orders[column].get(fields[row], 0), equations[column]) for row, column in pairs}


def orders_along(statement: Statement, grid: Sequence[str]) -> dict[str, dict[str, Order]]:
    """By coordinate, then by field."""
    return {
        name: {
            field: _with_memory(statement, found, field, name)
            for field, found in match(statement, grid, [name]).items()
        }
        for name in grid
    }


def _with_memory(statement: Statement, found: Order, field: str, name: str) -> Order:
    """A derivative under an integral up to the coordinate, as in a fractional one, counts if it is given conditions."""
    remembered = [
        jet.order(name)
        for term in found.equation.residual.atoms(Integral)
        if any(limit.has(symbol(name)) for limit in term.args[2:])
        for jet in jet_variables(term)
        if jet.field == field and (name, term.args[1].name) in jet.at
    ]
    given = sum(
        name in c.fixed and any(jet.field == field for jet in jet_variables(c.residual)) for c in statement.conditions
    )
    return Order(max(found.order, min(given, max(remembered, default=0))), found.equation)


def differentiated_beyond(statement: Statement, coordinate: str, orders: Mapping[str, Order]) -> list[str]:
    """The fields that some equation differentiates more often than their own order."""
    return [
        name
        for equation in statement.equations
        for name, order in highest_orders(equation, [coordinate]).items()
        if order > orders[name].order
    ]
