"""The coefficients of a relation's jet variables, as numbers. Where they depend on the fields, a state is made up.

A relation is an equation or a condition, held as `residual = 0`. A jet variable is the symbol for a field or one of
its derivatives, such as u or u_xx. A state gives each jet variable a number. An `Evaluator` is a function of a
point, which maps names to numbers. The checks use these to learn the signs and zeros of coefficients before anything
is solved.
"""

from collections import ChainMap
from dataclasses import replace
from functools import lru_cache

from sympy import Expr

from pdsl.language.numeric import Evaluator, evaluator
from pdsl.language.statement import Relation, Statement, Table
from pdsl.language.symbols import JetVariable, jet_variables, partial, symbols_in

_FAR_AWAY = 1e300  # beyond any argument of a table
# Made-up values lie from 0.3 to 0.7, where roots, logarithms and 1 - u all have values, and are spread by this ratio.
_LEAST_VALUE = 0.3
_VALUE_SPAN = 0.4
_GOLDEN_RATIO = 0.618034


def _extended(table: Table) -> Table:
    """The table held constant beyond its span, which a made-up state may leave."""
    points = (-_FAR_AWAY, *table.points, _FAR_AWAY)
    values = (table.values[0], *table.values, table.values[-1])
    return replace(table, points=points, values=values)


def some_state(expression: Expr) -> dict[str, float]:
    """For each jet variable, and any component of a mesh's normal, a value that is in no way special.

    The values follow from the names, so they are the same each time. The normal's symbols are named `normal#x` and so
    on.
    """
    names = [jet.symbol.name for jet in jet_variables(expression)]
    names += [atom.name for atom in symbols_in(expression) if atom.name.startswith("normal#")]
    return {name: _LEAST_VALUE + sum(map(ord, name)) * _GOLDEN_RATIO % _VALUE_SPAN for name in names}


def in_some_state(statement: Statement, expression: Expr) -> Evaluator:
    """The expression as a function of a point, with its jet variables in some state."""
    if expression.is_Number:  # as most coefficients are
        number = float(expression)
        return lambda _: number
    function = evaluator(expression, [_extended(table) for table in statement.tables])
    values = some_state(expression)
    return (lambda point: function(ChainMap(point, values))) if values else function  # type: ignore[arg-type]


def coefficient(statement: Statement, relation: Relation, jet: JetVariable) -> Evaluator:
    """`factor_of`, as a function of a point."""
    return in_some_state(statement, factor_of(relation, jet))


@lru_cache(maxsize=1024)
def _partial(residual: Expr, jet: JetVariable) -> Expr:
    return partial(residual, jet.symbol)


def factor_of(relation: Relation, jet: JetVariable) -> Expr:
    """The derivative of the residual by a jet variable outside its integrals."""
    return _partial(relation.residual, jet)
