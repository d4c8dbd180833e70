"""A point in each facet of a mesh's surface, on all of which an inequality can be tried at once.

A facet is a face of an element that lies on the surface. A level is a level-set function: a comparison holds where
its level is positive. An `Indicator` is 1 in a named volume of a mesh, and -1 elsewhere. A `Point` maps the names of
coordinates and parameters to numbers. The coordinates of a `family` only index independent solutions.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from sympy import Expr

from pdsl.language.enclosures import enclosure
from pdsl.language.numeric import Point, volume_key
from pdsl.language.readings import Floats
from pdsl.language.statement import BOUNDARY, Statement
from pdsl.language.symbols import Indicator, normal
from pdsl.numerics.point_sets import kronecker_points

Flags = NDArray[np.bool_]

# Of the mesh's size. The middle of a facet may lie right on a level that crosses it, so each point is slid this far.
_SLIDE = 1e-6


def volume_columns(statement: Statement, positions: Floats) -> dict[str, Floats]:
    """The value of each of the mesh's `Indicator`s at positions given in rows."""
    assert statement.mesh is not None
    indices = range(len(statement.mesh.volumes))
    return {volume_key(index): np.where(statement.mesh.in_volume(index, positions), 1.0, -1.0) for index in indices}


class FacetPoints:
    """The points of a named surface, or of the whole boundary. Time and a family's coordinates vary among them."""

    def __init__(self, statement: Statement, surface: str, fixed: Mapping[str, float]) -> None:
        """Places a point near the middle of each facet. `fixed` may set the coordinates that are not of space.

        `columns` maps each coordinate, and each component of the normal, to an array with an entry for each facet.
        """
        assert statement.mesh is not None
        self._statement = statement
        self._mesh = statement.mesh
        self._surface = None if surface == BOUNDARY else surface
        middles, normals = self._mesh.surface_points(self._surface)
        direction = kronecker_points(1, len(statement.space))[0]
        tangents = direction - (normals @ direction)[:, None] * normals
        self._positions = middles + _SLIDE * max(map(statement.length, statement.space)) * tangents
        self.columns = dict(zip(statement.space, self._positions.T))
        self.columns |= {normal(name).name: column for name, column in zip(statement.space, normals.T)}
        others = [name for name in statement.domain if name not in statement.space]
        for name, fractions in zip(others, kronecker_points(len(middles), len(others)).T if others else ()):
            values = statement.domain[name][0] + statement.length(name) * fractions
            self.columns[name] = np.full(len(middles), fixed[name]) if name in fixed else values

    def __len__(self) -> int:
        return len(self._positions)

    def on(self, surface: str) -> Flags:
        """Which of the points lie on that surface too."""
        facets = self._mesh.facets(None if surface == BOUNDARY else surface)
        return np.isin(self._mesh.facets(self._surface), facets)

    def where(self, levels: Sequence[Expr]) -> Flags:
        """At which of the points all the levels are positive."""
        holds = np.ones(len(self), dtype=bool)
        for level in levels:
            volumes = volume_columns(self._statement, self._positions) if level.has(Indicator) else {}
            with np.errstate(all="ignore"):
                bounds = enclosure(self._statement, level, {**self._statement.parameters, **self.columns, **volumes})
            holds &= bounds.lower > 0
        return holds

    def some(self, chosen: Flags, count: int) -> list[Point]:
        """Up to `count` of the chosen points, drawn evenly from them. Each also holds the normal and the parameters."""
        rows = np.random.default_rng(0).permutation(np.flatnonzero(chosen))[:count]
        if not len(rows):
            return []
        columns = {name: column[rows] for name, column in self.columns.items()}
        columns |= volume_columns(self._statement, self._positions[rows])
        table = np.column_stack(list(columns.values())).tolist()
        return [{**self._statement.parameters, **dict(zip(columns, row))} for row in table]
