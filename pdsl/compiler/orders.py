"""Which equation governs which field, and the field's differential order along each coordinate.

This is structural analysis by a transversal of highest value in the matrix of orders (Pryce, A simple structural
analysis method for DAEs, BIT 41, 2001).

A jet variable is a field or one of its derivatives, taken as a plain symbol. Its `at` lists the coordinates that are
taken elsewhere. The grid is the coordinates that a mesh spans. A lowering is the translation of a problem for one
method.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Integral, JetVariable, atoms_in, jet_variables, symbol
from pdsl.numerics.assignment import assign_sparse

_ORDER_WEIGHT = 100  # beyond any order, so that the orders along other coordinates only break ties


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
    """The jet variable's order along those of the coordinates that it is not taken at a fixed place of."""
    return sum(jet.order(name) for name in coordinates if name not in dict(jet.at))


def match(statement: Statement, grid: Sequence[str], along: Sequence[str]) -> dict[str, Order]:
    """Pairs fields with equations so that the sum of their orders `along` some coordinates is the greatest.

    That sum is the order of the whole system. A field and its equation must span the same coordinates of the `grid`.
    """
    fields = list(statement.fields)
    equations = statement.equations
    rows = {name: row for row, name in enumerate(fields)}
    spans = [frozenset(statement.fields[name]) & set(grid) for name in fields]
    costs: list[dict[int, float]] = [{} for _ in fields]
    orders = [highest_orders(equation, along) for equation in equations]
    for column, equation in enumerate(equations):
        for name, overall in highest_orders(equation, statement.coordinates).items():
            if name in rows and set(equation.free) & set(grid) == spans[rows[name]]:
                costs[rows[name]][column] = -_ORDER_WEIGHT * orders[column][name] - overall
    matched = dict(assign_sparse(costs))
    # As a last resort, a field is paired with an equation that does not hold it.
    spare = sorted(set(range(len(equations))) - set(matched.values()))
    for row in sorted(set(rows.values()) - set(matched)):
        for column in [column for column in spare if set(equations[column].free) & set(grid) == spans[row]][:1]:
            matched[row] = column
            spare.remove(column)
    pairs = sorted(matched.items())
    if len(pairs) < max(len(fields), len(equations)):
        raise Unsupported("each field needs one equation over the same coordinates")
    return {fields[row]: Order(orders[column].get(fields[row], 0), equations[column]) for row, column in pairs}


def orders_along(statement: Statement, grid: Sequence[str]) -> dict[str, dict[str, Order]]:
    """Each field's order along each coordinate of the grid, by coordinate and then by field."""
    return {
        name: {
            field: _with_memory(statement, found, field, name)
            for field, found in match(statement, grid, [name]).items()
        }
        for name in grid
    }


def _with_memory(statement: Statement, found: Order, field: str, name: str) -> Order:
    """The order, raised by derivatives under an integral up to the coordinate, as in a fractional derivative.

    Those count only as far as the field is given conditions for them.
    """
    remembered = [
        jet.order(name)
        for term in atoms_in(found.equation.residual, Integral)
        if any(limit.has(symbol(name)) for limit in term.args[2:])
        for jet in jet_variables(term)
        if jet.field == field and (name, term.args[1].name) in jet.at
    ]
    given = sum(name in condition.fixed for condition in statement.conditions_of[field])
    return Order(max(found.order, min(given, max(remembered, default=0))), found.equation)


def differentiated_beyond(statement: Statement, coordinate: str, orders: Mapping[str, Order]) -> list[str]:
    """The fields that some equation differentiates more often than their own order."""
    return [
        name
        for equation in statement.equations
        for name, order in highest_orders(equation, [coordinate]).items()
        if order > orders[name].order
    ]
