"""Points at which to test an identity among a statement's data, so that no narrow part of the data is passed by.

An identity holds by cancellation, which enclosures cannot confirm. So enclosures cut the domain into cells that resolve
every break and every steep part of the data, and the identity is tested at Gauss points in each cell.
"""

import numpy as np
from sympy import Expr

from pdsl.compiler.domain import DomainSubset, Points, domain_of
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.language.statement import Statement
from pdsl.language.symbols import symbol

_POINTS = 64  # where the data are smooth; each cut adds more


def resolving_points(statement: Statement, place: DomainSubset) -> Points:
    """Gauss points of a place, in cells that resolve the data."""
    return domain_of(statement).named(place.quadrature(_POINTS, feature_edges(statement)).points)


def points_for(statement: Statement, expression: Expr, leaving_out: str | None = None) -> Points:
    """Resolving points along those coordinates that an expression has, apart from one that the caller will set."""
    names = [name for name in statement.domain if expression.has(symbol(name)) and name != leaving_out]
    return resolving_points(statement, domain_of(statement).over(names))


def largest(statement: Statement, expression: Expr) -> float:
    """The largest magnitude of an expression of the statement's data, at points that resolve them."""
    return float(np.abs(evaluate(statement, expression, {}, points_for(statement, expression))).max())
