"""The scaled coordinates in which shapes are built and meshed.

Open CASCADE's tolerances are absolute, so a part in micrometres, or far from the origin, must first be brought to unit
size.
"""

from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr

from pdsl.fields.base import Floats
from pdsl.language.statement import Statement
from pdsl.language.symbols import symbol

TOLERANCE = 1e-7  # Open CASCADE's: in the scaled coordinates, points that are closer than this are one
FINEST = 10 * TOLERANCE  # the thinnest layer, and the smallest hole, that it builds reliably
_MOST_SLENDER = 16  # a thinner box is stretched to this ratio, so that it is not filled with elements of its thickness


@dataclass(frozen=True)
class MeshFrame:
    """A point of space is `origin + scale * X`, where X runs from zero to `sides`, of which the longest is 1."""

    statement: Statement
    origin: Floats
    scale: Floats
    sides: Floats

    @staticmethod
    def of(statement: Statement, curved: frozenset[str]) -> "MeshFrame":
        """The frame that brings the statement's box to unit size, and stretches it if it is very slender.

        The `curved` coordinates are never stretched, so that circles stay circles.
        """
        origin, far = np.array([statement.domain[name] for name in statement.space], dtype=np.float64).T
        lengths = far - origin
        scale = np.minimum(lengths.max(), _MOST_SLENDER * lengths)
        is_curved = np.isin(statement.space, list(curved))
        scale[is_curved] = scale[is_curved].max(initial=0.0)
        if {"theta", "θ"} & set(statement.space) and statement.system == "cylindrical":
            scale = lengths  # an angle cannot be compared with a length
        return MeshFrame(statement, origin, scale, lengths / scale)

    @property
    def dimension(self) -> int:
        return len(self.origin)

    @property
    def symbols(self) -> list[Expr]:
        return [symbol(name) for name in self.statement.space]

    def physical(self, points: Floats) -> Floats:
        return self.origin + self.scale * points

    def scaled(self, points: Floats) -> Floats:
        return (points - self.origin) / self.scale

    def named(self, point: Floats) -> dict[str, float]:
        """The physical coordinates of a scaled point, by name."""
        return dict(zip(self.statement.space, self.physical(point).tolist()))

    def describe(self, point: Floats) -> str:
        return ", ".join(f"{name} = {value:.4g}" for name, value in self.named(point).items())

    def rescaled(self, expression: Expr) -> Expr:
        """The same function, with the coordinates' symbols standing for the scaled coordinates."""
        return substituted(expression, self.symbols, self.origin, np.diag(self.scale))


def substituted(expression: Expr, symbols: list[Expr], origin: Floats, axes: Floats) -> Expr:
    """The expression at `origin + X @ axes`, where X is as many of the symbols as `axes` has rows."""
    images = [
        sympy.Add(sympy.Float(start), *(sympy.Float(weight) * name for weight, name in zip(column, symbols) if weight))
        for start, column in zip(origin.tolist(), axes.T.tolist())
    ]
    return expression.xreplace(dict(zip(symbols, images)))
