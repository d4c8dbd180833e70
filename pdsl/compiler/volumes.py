"""Integrals over a region in two or three coordinates, by the Domain's rules on cut cells.

Nested one-dimensional rules need many more nodes to follow a curved boundary.

A region is a shape within the domain's box, given by a level: a function that is positive inside it. A cut cell is one
that a region's boundary passes through. An integrand is masked if an `If` makes it zero outside the regions. A bound
variable is a variable of integration, and a field's breaks are the edges of its cells.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.domain import domain_of
from pdsl.compiler.enclosure.local_bounds import has_branches, watched
from pdsl.compiler.integrals import coordinate_of, regions_at
from pdsl.fields.base import Floats
from pdsl.language.numeric import evaluator
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, Integral, nonlocal_terms, symbol
from pdsl.numerics.bisection import Boxes

# Cells along each axis, at least and at most, by the number of axes. With more axes, cut cells are too many.
_CELLS = {2: (8, 64), 3: (4, 8)}
_ORDERS = {2: (9, 7), 3: (6, 4)}  # Gauss points along each axis of a cell, in the usual rule and in the coarse one


@dataclass(frozen=True)
class Volume:
    """The integral of a smooth `integrand` over the part of a box that lies in all regions."""

    integrand: Expr
    variables: Mapping[str, str]  # the bound variable of each coordinate
    limits: Mapping[str, tuple[float, float]]  # by coordinate

    def rule(
        self, statement: Statement, edges: Callable[[str], Floats], coarse: bool
    ) -> tuple[dict[str, Floats], Floats]:
        """The quadrature nodes, by bound variable, and their weights. `edges` gives the fields' breaks along one."""
        axes = len(self.limits)
        lines = tuple(
            (name, _line(min(limits), max(limits), edges(self.variables[name]), *_CELLS[axes]))
            for name, limits in self.limits.items()
        )
        places, weights = _rule(statement, lines, _ORDERS[axes][coarse])
        sign = np.prod([np.sign(stop - start) for start, stop in self.limits.values()])
        return {variable: places[name] for name, variable in self.variables.items()}, sign * weights


@lru_cache(maxsize=8)
def _rule(
    statement: Statement, lines: tuple[tuple[str, tuple[float, ...]], ...], order: int
) -> tuple[dict[str, Floats], Floats]:
    """The nodes by coordinate and the weights of a Gauss rule over the regions, on the cells between these edges."""
    domain = domain_of(statement)
    edges = dict(lines)
    cells = Boxes.between([edges.get(name, span) for name, span in statement.domain.items()])
    rule = domain.over([name for name in statement.domain if name in edges]).rule(cells.lower, cells.upper, order)
    return domain.named(rule.points), rule.weights


@lru_cache(maxsize=256)
def as_volume(statement: Statement, term: Expr) -> Volume | None:
    """Nested integrals as one `Volume`, or None if a fixed rule would not serve.

    They must have constant limits, and an integrand that all the regions mask and that has no jump or narrow feature.
    """
    variables = {}
    limits = {}
    factors = []  # that stand between the integral signs
    integrand = term
    while len(inner := [part for part in sympy.Mul.make_args(integrand) if part.func == Integral]) == 1:
        factors += [part for part in sympy.Mul.make_args(integrand) if part != inner[0]]
        integrand, bound, *ends = inner[0].args
        name = coordinate_of(statement, inner[0])
        names = {atom.name for end in ends for atom in end.free_symbols}
        if name is None or name in variables or names - statement.parameters.keys() or any(map(nonlocal_terms, ends)):
            return None
        start, stop = (evaluator(end, statement.tables)(statement.parameters) for end in ends)
        variables[name] = bound.name
        limits[name] = (start, stop)
    masks = {-level for level in regions_at(statement, variables)}
    if not masks or any(mask.has(*map(symbol, statement.domain)) for mask in masks) or len(variables) not in _CELLS:
        return None
    while isinstance(integrand, If) and integrand.args[0] in masks and integrand.args[1] == 0:
        masks.remove(integrand.args[0])
        integrand = integrand.args[2]
    integrand = sympy.Mul(integrand, *factors)
    if masks or nonlocal_terms(integrand) or has_branches(integrand) or watched(statement, [integrand]):
        return None
    return Volume(integrand, variables, limits)


def _line(lower: float, upper: float, breaks: Floats, least: int, most: int) -> tuple[float, ...]:
    """The edges of between `least` and about `most` cells along one axis, at the fields' breaks where there are any.

    What any breaks that are left out would add shows against the coarse rule.
    """
    breaks = breaks[(lower < breaks) & (breaks < upper)]
    breaks = breaks[:: math.ceil(len(breaks) / most) or 1]
    return tuple(np.union1d(np.linspace(lower, upper, max(1, least - len(breaks)) + 1), breaks))
