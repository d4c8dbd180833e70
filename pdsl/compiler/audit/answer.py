"""The answer under audit: its values at points, and how far each may be off.

The audit checks computed fields against each relation (equation or condition) of the problem. The companion is a second
approximation, such as that on the previous mesh, whose difference shows the discretisation error. An item, or input, is
a leaf of a relation's expression: a coordinate, an integral, or a jet variable, which is a field or one of its
derivatives. An `outer` jet variable is taken on the far side of an interface.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np
from sympy import Expr

from pdsl.compiler.audit.convolutions import convolved, has_rule
from pdsl.compiler.domain import domain_of
from pdsl.compiler.evaluation import evaluate
from pdsl.fields.base import Field, Floats
from pdsl.language.statement import NEARNESS, Relation, Statement
from pdsl.language.symbols import Convolve, JetVariable, normal
from pdsl.numerics.intervals import Interval

Points = Mapping[str, Floats]

# What two approximations disagree on is the error estimate's business. An error that shrinks by only a quarter from
# one to the next is three times their difference.
EXPLAINED = 3.0
# An error of tol as wide as the domain changes a derivative by tol in natural units. Conditions are allowed that.
# Equations are allowed less, since in a good conductor it would be more than the whole flux through a poor one.
LEAST_IN_CONDITIONS = 1.0
LEAST_IN_EQUATIONS = 1e-3
_ROUNDING = 1e-13  # of a value: rounding in a solve and in interpolating its result


@dataclass(frozen=True)
class Answer:
    """A computed solution, with all that the audit needs to judge it.

    `companion` is the second approximation that it was compared with, and `scales` are what `tol` is relative to.
    """

    statement: Statement
    fields: Mapping[str, Field]
    companion: Mapping[str, Field]
    scales: Mapping[str, float]
    tol: float
    tick: Callable[[], None] = lambda: None  # may end the audit by raising

    @property
    def is_on_grids(self) -> bool:
        """Whether every field is a piecewise polynomial on a tensor-product grid."""
        return all(field.kind == "grid" for field in self.fields.values())

    def values(self, item: Expr, points: Points, companion: bool = False) -> Floats:
        """A coordinate, a jet variable or an integral, at points that broadcast."""
        if item.is_Symbol and not JetVariable.of(item):
            return points[item.name]
        fields = self.companion if companion else self.fields
        if item.func == Convolve and has_rule(self.statement):
            return convolved(self.statement, item, fields, points, coarse=companion)
        return evaluate(self.statement, item, fields, points, coarse=companion)

    def values_on(self, relation: Relation, items: Sequence[Expr], points: Points, companion: bool) -> list[Floats]:
        """Several items at points of a relation's place. On an interface they are taken a hair to their own side."""
        statement = self.statement
        if not relation.surface or relation.surface in statement.regions:
            return [self.values(item, points, companion) for item in items]
        normals = dict(zip(statement.space, domain_of(statement).normals(relation.surface, points).T))
        hair = NEARNESS * max(map(statement.length, statement.space))
        values = []
        for item in items:
            jet = JetVariable.of(item) if item.is_Symbol else None
            step = hair if jet and jet.outer else -hair
            moved = {name: points[name] + step * component for name, component in normals.items()}
            moved |= {normal(name).name: component for name, component in normals.items()}
            values.append(
                self.values(replace(jet, outer=False).symbol if jet else item, {**points, **moved}, companion)
            )
        return values

    def within_tol(
        self,
        inputs: Sequence[Expr],
        values: Sequence[Floats],
        least: float,
        most: Mapping[Expr, Floats],
        share: Floats | float,
    ) -> list[Interval | Floats]:
        """Each input as an interval around its values, as wide as an error of `tol` allows. Coordinates stay exact.

        A field's value may be off by tol times its scale. A derivative may be off by tol times itself, and by `least`
        times what an error as wide as the domain would make of it. For an input in `most`, that entry caps the margin,
        but never below the fraction `share` of the usual one.

        `inputs` are items, and `values` has an array for each. Enclosing a residual over these intervals shows how far
        from zero it may be for an answer that is right to `tol`.
        """
        widened: list[Interval | Floats] = []
        for item, value in zip(inputs, values):
            jet = JetVariable.of(item) if item.is_Symbol else None
            if item.is_Symbol and not jet:
                widened.append(value)
                continue
            size = np.abs(value)
            if not jet:
                allowed = size + np.nanmax(size, initial=0.0)
            elif jet.derivative:
                allowed = size + least * self.scales[jet.field] / prod(map(self.statement.length, jet.derivative))
            else:
                allowed = self.scales[jet.field]
            margin = self.tol * allowed
            if item in most:
                margin = np.clip(most[item], share * margin, margin)
            margin = margin + _ROUNDING * size
            widened.append(Interval(value - margin, value + margin))
        return widened
