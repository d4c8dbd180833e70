"""Takes a level apart into walls: smooth functions whose zeros hold every place where the level changes its sign.

A wall may reach further than the level's boundary does, as the line through a side of a rectangle does. The
arrangement drops what is not needed.

A level is a function of space whose sign decides a region or a branch. A switch is a piecewise term: an `If`, a `Floor`
or a table. The arrangement is the cells into which all the walls cut the domain's box.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.enclosure.zeros import TooManyCrossings, bounds_over, crossings
from pdsl.compiler.meshing.switches import (
    argument,
    branch,
    branch_numbers,
    coordinates_of,
    evaluate,
    outermost_switches,
    replaced,
    thresholds,
)
from pdsl.fields.base import Floats
from pdsl.kernel.interval_forms import kink
from pdsl.language.errors import ProblemError
from pdsl.language.statement import NEARNESS, Statement
from pdsl.language.symbols import Floor, If, Indicator, Minimum, symbol
from pdsl.numerics.bisection import Boxes

Extent = tuple[tuple[float, float], ...]  # an interval for each coordinate of space

MOST_WALLS = 2000  # Open CASCADE takes minutes to intersect more
# Stands for an inner function while the roots are found. No name of a user's can hold a #.
_INNER = symbol("inner#")


@dataclass(frozen=True)
class Plane:
    """Where one coordinate of space, given by its number, has a value."""

    axis: int
    value: float


@dataclass(frozen=True)
class SmoothWall:
    """The zeros, within an extent, of a function of several coordinates that holds no switch."""

    level: Expr
    extent: Extent


Wall = Plane | SmoothWall


class WallFinder:
    """Finds the walls of a statement's levels, and of each shared part of them only once."""

    def __init__(self, statement: Statement) -> None:
        self._statement = statement
        self._whole: Extent = tuple(statement.domain[name] for name in statement.space)
        self._found: dict[tuple[Expr, Extent], list[Wall]] = {}

    def of_level(self, level: Expr, extent: Extent | None = None) -> list[Wall]:
        """The walls of a level, within an extent or the whole box."""
        key = (level, extent or self._whole)
        if key not in self._found:
            self._found[key] = list(dict.fromkeys(self._of_level(*key)))
            _refuse_if_many(len(self._found) / 10)  # most of the parts of a level have no wall of their own
            _refuse_if_many(len(self._found[key]))
        return self._found[key]

    def of_switch(self, term: Expr, extent: Extent | None = None) -> list[Wall]:
        """The walls at which an `If`, a `Floor` or a table changes its branch."""
        if isinstance(term, If):
            return self.of_level(argument(term), extent)
        values = self._thresholds(term, extent or self._whole)
        return [wall for value in values.tolist() for wall in self.of_level(argument(term) - value, extent)]

    def _of_level(self, level: Expr, extent: Extent) -> Iterator[Wall]:
        """Yields a level's walls, by one split: by its one coordinate, a switch, factors, or an inner function."""
        statement = self._statement
        names = coordinates_of(statement, level)
        if not names or isinstance(level, Indicator):  # a mesh already follows its own volumes
            return
        if len(names) == 1:
            axis = statement.space.index(names[0])
            yield from (Plane(axis, value) for value in self._roots(level, names[0], extent[axis]))
        elif isinstance(joined := level.as_coeff_Mul()[1], Minimum):
            for part in joined.args:
                yield from self.of_level(part, extent)
        elif terms := outermost_switches(statement, level):
            yield from self._by_branches(level, terms[0], extent)
        elif level.is_Mul:
            for factor in level.args:
                yield from self.of_level(factor.base if factor.is_Pow and factor.exp.is_number else factor, extent)
        elif (inner := _inner_function(statement, level)) is not None:
            yield from self._through(level, inner, extent)
        else:
            yield SmoothWall(-level if level.could_extract_minus_sign() else level, extent)

    def _by_branches(self, level: Expr, term: Expr, extent: Extent) -> Iterator[Wall]:
        """The walls of the level on each branch of one of its switches, and those between the branches.

        `kink` tells whether an `If` is continuous, as abs, min and max are.
        """
        statement = self._statement
        if len(names := coordinates_of(statement, argument(term))) == 1:
            # Each branch holds in a slab, to which its walls are confined: a pattern of holes has a hole in each.
            axis = statement.space.index(names[0])
            planes = self.of_switch(term, extent)
            yield from planes
            edges = np.union1d(extent[axis], [plane.value for plane in planes if isinstance(plane, Plane)])
            middles = np.repeat((edges[:-1, None] + edges[1:, None]) / 2, len(extent), axis=1)
            numbers = branch_numbers(statement, term, evaluate(statement, [argument(term)], middles)[:, 0])
            slabs = [(*extent[:axis], ends, *extent[axis + 1 :]) for ends in pairwise(edges.tolist())]
        else:
            if not (isinstance(term, If) and kink(term)):  # a continuous level changes sign only at a branch's zero
                yield from self.of_switch(term, extent)
            first, last = branch_numbers(statement, term, np.array(self._range(argument(term), extent)))
            _refuse_if_many(last - first)
            numbers = np.arange(first, last + 1)
            slabs = [extent] * len(numbers)
        for number, slab in zip(numbers.tolist(), slabs):
            yield from self.of_level(replaced(level, term, branch(statement, term, number)), slab)

    def _through(self, level: Expr, inner: Expr, extent: Extent) -> Iterator[Wall]:
        """The walls of a level that depends on space only through `inner`: where that has certain values.

        For an angle, they are the line through the origin at each such value, and the line of its branch cut.
        """
        roots = self._roots(replaced(level, inner, _INNER), _INNER.name, self._range(inner, extent))
        if isinstance(inner, sympy.atan2):
            across, along = inner.args
            levels = [across, *(across * np.cos(angle) - along * np.sin(angle) for angle in roots)]
        else:
            levels = [inner - root for root in roots]
        for part in levels:
            yield from self.of_level(part, extent)

    def _thresholds(self, term: Expr, extent: Extent) -> Floats:
        """The values that a switch's argument may pass within the extent."""
        least, most = self._range(argument(term), extent)
        if isinstance(term, Floor):
            _refuse_if_many(most - least)
        return thresholds(self._statement, term, least, most)

    def _range(self, expression: Expr, extent: Extent) -> tuple[float, float]:
        """Bounds on an expression over an extent."""
        bounds = bounds_over(self._statement, expression, dict(zip(map(symbol, self._statement.space), extent)))
        return float(bounds.lower), float(bounds.upper)

    def _roots(self, level: Expr, name: str, ends: tuple[float, float]) -> list[float]:
        """Where a function of one variable changes sign, strictly between the ends."""
        try:
            roots = crossings(self._statement, level, name, Boxes.of([ends[0]], [ends[1]]), np.zeros(1))
        except TooManyCrossings:
            raise ProblemError(_TOO_MANY) from None
        margin = NEARNESS * (ends[1] - ends[0]) if name in self._statement.space else 0.0
        return [root for root in roots.tolist() if ends[0] + margin < root < ends[1] - margin]


_TOO_MANY = f"this shape has more than {MOST_WALLS:,} surfaces, which is the limit."


def _refuse_if_many(count: float) -> None:
    if not count <= MOST_WALLS:
        raise ProblemError(_TOO_MANY)


def _inner_function(statement: Statement, level: Expr) -> Expr | None:
    """A polynomial or an angle through which alone the level depends on space, as sqrt(x^2 + y^2) - 1 does."""
    if degree(level, frozenset(map(symbol, statement.space))) <= 2:
        return None
    node = level
    while parts := [part for part in node.args if len(coordinates_of(statement, part)) > 1]:
        node = parts[0]
        is_simple = isinstance(node, sympy.atan2) or degree(node, frozenset(map(symbol, statement.space))) <= 2
        if is_simple and not coordinates_of(statement, replaced(level, node, _INNER)):
            return node
    return None


@lru_cache(maxsize=4096)
def degree(expression: Expr, variables: frozenset[Expr]) -> float:
    """A bound on the degree of a polynomial in the variables, and infinity for any other function of them."""
    if not expression.args:
        return float(expression in variables)
    degrees = [degree(part, variables) for part in expression.args]
    if expression.is_Add or not any(degrees):
        return max(degrees)
    if expression.is_Mul:
        return sum(degrees)
    if expression.is_Pow and expression.exp.is_Number and expression.exp > 0 and float(expression.exp).is_integer():
        return degrees[0] * float(expression.exp)
    return np.inf
