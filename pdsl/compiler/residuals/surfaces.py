"""The two sides of points on an interface or on the surface of a mesh, where fields and coefficients may jump.

A row is one collocation point of a residual. Its sides are the components of its normal, and then the coordinates of
the point just across the surface. A hair is a tiny step, just enough to leave the surface.
"""

from dataclasses import replace

import numpy as np
from sympy import Expr, Symbol

from pdsl.compiler.domain import domain_of
from pdsl.language.statement import NEARNESS, Statement
from pdsl.language.symbols import jet_variables, normal, symbol
from pdsl.numerics.polynomials import Floats

_ASIDE = 10 * NEARNESS  # of the domain: clear of any slack with which a point counts as on a surface


def outer(coordinate: str) -> Symbol:
    """A coordinate of the point just across the surface from a row's own."""
    return symbol(f"outer#{coordinate}")


def side_symbols(statement: Statement) -> list[Symbol]:
    """The names of the columns that `stepped_aside` gives beside the points."""
    return [*map(normal, statement.space), *map(outer, statement.space)]


def across(statement: Statement, expression: Expr) -> Expr:
    """The expression as it is just across the surface, in its coefficients and in its fields."""
    moved = {symbol(name): outer(name) for name in statement.space}
    moved |= {jet.symbol: replace(jet, outer=True).symbol for jet in jet_variables(expression)}
    return expression.xreplace(moved)


def has_sides(statement: Statement, surface: str | None) -> bool:
    """Whether rows on this surface need `on_both_sides`. Those on a region have its normal written into them."""
    return surface is not None and surface not in statement.regions


def stepped_aside(statement: Statement, positions: Floats, normals: Floats) -> tuple[Floats, Floats]:
    """Positions in space a hair against their normals, and the values of `side_symbols` for them.

    A normal of zero, as in a volume, leaves its position where it is.
    """
    lengths = np.array([statement.length(name) for name in statement.space])
    direction = normals * lengths  # the normal in coordinates that are scaled to the domain
    size = np.linalg.norm(direction, axis=1, keepdims=True)
    step = _ASIDE * lengths * direction / np.where(size > 0, size, 1.0)
    return positions - step, np.column_stack([normals, positions + step])


def on_both_sides(statement: Statement, surface: str, points: Floats) -> tuple[Floats, Floats]:
    """Points of a surface moved a hair to its inner side, so that they see the material there, and their sides."""
    domain = domain_of(statement)
    space = [statement.coordinates.index(name) for name in statement.space]
    inner = points.copy()
    inner[:, space], sides = stepped_aside(statement, points[:, space], domain.normals(surface, domain.named(points)))
    return inner, sides
