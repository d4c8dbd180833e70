"""An expression of a solution as a function of some coordinates, with the others held fixed.

A hole is a part of the box outside the domain, and a field's breaks are the edges of its cells. A box's owner numbers
the set of fixed values that it goes with. A plain integral is a one-dimensional one with explicit limits.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from sympy import Expr

from pdsl.compiler.enclosure.local_bounds import LocalBounds
from pdsl.compiler.evaluation import Evaluator, coordinates_of, levels_bounding, taken_as_limits
from pdsl.compiler.field_values import breaks_of
from pdsl.compiler.integrals import as_plain_integrals, nesting
from pdsl.compiler.on_meshes.corrections import BY_EQUATIONS
from pdsl.compiler.removable import ZeroTest
from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.numerics.bisection import Boxes
from pdsl.numerics.polynomials import subdivided
from pdsl.results.measure import is_in_absolute_norm
from pdsl.results.sampling import Fields, masked_values, open_mesh

# Distances from a jump, as shares of the interval. One is likely to be just more than the error of an event's time.
MOMENTS = (1e-8, 1e-6, 1e-4)
# Along each free coordinate, by the number of those and of nested integrals: a network has few breaks, if any.
_LEAST_CELLS = {1: 128, 2: 32, 3: 8, 4: 4}
# Finite volumes are far too many to take singly. Their fields are linear in each, so a box may hold several.
_MOST_VOLUMES = {2: 160, 3: 28, 4: 10}


@dataclass(frozen=True)
class Section:
    """An expression of the fields, with `fixed` coordinates. Arrays of places are (places, free coordinates)."""

    statement: Statement
    fields: Fields
    expression: Expr
    fixed: Mapping[str, float]
    may_be_zero: ZeroTest | None = None  # judges the numerator of a 0/0 by its estimated error

    @cached_property
    def free(self) -> tuple[str, ...]:
        return tuple(name for name in coordinates_of(self.statement, self.expression) if name not in self.fixed)

    @cached_property
    def extent(self) -> Floats:
        """The two bounds of each free coordinate."""
        return np.array([self.statement.domain[name] for name in self.free])

    @cached_property
    def regions(self) -> list[Expr]:
        """The functions that are negative where the expression has no value."""
        return levels_bounding(self.statement, self.expression)

    def points(self, places: Floats) -> dict[str, Floats]:
        """Every coordinate at these places."""
        fixed = {name: np.asarray(value) for name, value in self.fixed.items()}
        return fixed | dict(zip(self.free, np.moveaxis(places, -1, 0)))

    def values(self, places: Floats) -> Floats:
        """The expression at these places, with NaN in holes."""
        return masked_values(self.statement, self.expression, self.fields, self.points(places), self.may_be_zero)

    def on_grid(self, lines: Sequence[Floats]) -> Floats:
        """The values on a tensor product of places along each free coordinate."""
        points: dict[str, ArrayLike] = {**self.fixed, **open_mesh(dict(zip(self.free, lines)))}
        return masked_values(self.statement, self.expression, self.fields, points, self.may_be_zero)

    def is_removable(self, place: Floats) -> bool:
        """Whether it has a value here only as a limit."""
        is_limit = taken_as_limits(self.statement, self.expression, self.fields, self.points(place))
        return bool(is_limit and np.isfinite(self.values(place)))

    def cells(self) -> Boxes:
        """Boxes that cover it, on each of which the fields are smooth."""
        lines = []
        for name, (lower, upper) in zip(self.free, self.extent):
            least = _LEAST_CELLS.get(len(self.free) + nesting(self._plain), 1)
            edges = np.union1d([lower, upper], np.clip(breaks_of(self.fields, [self._plain], name), lower, upper))
            if len(self.free) > 1 and any(map(is_in_absolute_norm, self.fields.values())):
                edges = np.union1d(edges[:: len(edges) // _MOST_VOLUMES[len(self.free)] + 1], upper)
            counts = np.ceil(np.diff(edges) / (upper - lower) * least - 1e-9)
            lines.append(subdivided(edges, np.maximum(counts, 1)))
        return Boxes.between(lines)

    def local_bounds(self) -> LocalBounds:
        """What encloses the expression, and then its `regions`, on boxes. The boxes must come from `one_owner`."""
        fixed = {name: np.array([value]) for name, value in self.fixed.items()}
        return LocalBounds(self.statement, [self._plain, *self.regions], self.free, fixed, self._evaluator.values)

    @staticmethod
    def one_owner(boxes: Boxes) -> Boxes:
        """The boxes, all with the one set of fixed values that a section has."""
        return replace(boxes, owner=np.zeros_like(boxes.owner))

    @cached_property
    def _plain(self) -> Expr:
        return as_plain_integrals(self.statement, self.expression)

    @cached_property
    def _evaluator(self) -> Evaluator:
        return Evaluator.of(self.statement, self._plain, self.fields, corrections=BY_EQUATIONS)
