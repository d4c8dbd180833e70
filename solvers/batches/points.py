"""The points at which a batch reports its runs, and the values there.

A run is the solution for one set of parameter values.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pdsl.compiler.domain import domain_of
from pdsl.fields.base import Field, Floats
from pdsl.language.statement import Statement
from pdsl.numerics.bisection import Flags

Axes = Mapping[str, Floats]  # increasing values, by coordinate


@dataclass(frozen=True, eq=False)
class OutputPoints:
    """Each field is reported on the tensor grid of its own coordinates, and is NaN outside the statement's domain."""

    statement: Statement
    axes: Axes

    def shape(self, field: str) -> tuple[int, ...]:
        return tuple(len(self.axes[name]) for name in self.statement.fields[field])

    @cached_property
    def inside(self) -> dict[str, Flags]:
        """For each field, which of its points lie in the domain."""
        domain = domain_of(self.statement)
        return {
            field: domain.contains(dict(zip(coordinates, np.ix_(*(self.axes[name] for name in coordinates)))))
            for field, coordinates in self.statement.fields.items()
        }

    @cached_property
    def judged(self) -> dict[str, Flags]:
        """For each field, the points at which its error is measured.

        Where data disagree at a corner of the box there may be no value to converge to, so corners count only if there
        are no other points.
        """
        found = {}
        for field, coordinates in self.statement.fields.items():
            on_faces = [np.isin(self.axes[name], self.statement.domain[name]).astype(int) for name in coordinates]
            faces = np.asarray(sum(np.ix_(*on_faces)))
            fewest = faces[self.inside[field]].min(initial=len(coordinates))
            found[field] = self.inside[field] & (faces <= max(1, fewest))
        return found

    def values_of(self, name: str, field: Field) -> Floats:
        """A solved field at its points."""
        values = field.on_grid([self.axes[coordinate] for coordinate in field.coordinates])
        return np.where(self.inside[name], values, np.nan)


@dataclass(frozen=True)
class RunValues:
    """Each field as (runs, *points), and each run's estimated error, which is infinite until it has one."""

    values: Mapping[str, Floats]
    errors: Floats

    @classmethod
    def unsolved(cls, points: OutputPoints, runs: int) -> Self:
        values = {name: np.full((runs, *points.shape(name)), np.nan) for name in points.statement.fields}
        return cls(values, np.full(runs, np.inf))
