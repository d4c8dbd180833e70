"""Quadrature rules built one axis at a time: lines from given points, their roots, and Gauss points on them.

Lines are held as a `QuadratureRule` of their starting points, and run along one axis through their cells. A piece is
one of the smooth functions that a shape's inequalities are made of.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pdsl.compiler.levelsets import CellPieces, Indices, Mask, SmoothPieces
from pdsl.fields.base import Floats
from pdsl.numerics.groups import enumerated
from pdsl.numerics.polynomials import gauss

_ROOT_STEP_END = 1 / 16  # of a hair: a step of Newton's method that ends it
_ROOT_STEPS = 100  # enough for halving alone to reach rounding


@dataclass(frozen=True)
class QuadratureRule:
    """Points with a column for each coordinate, their weights, and the number of the cell that each belongs to."""

    points: Floats
    weights: Floats
    cell: Indices

    def __getitem__(self, rows: Mask | Indices | slice) -> "QuadratureRule":
        return QuadratureRule(self.points[rows], self.weights[rows], self.cell[rows])

    def within(self, parents: Indices) -> "QuadratureRule":
        """The same rule with each point's cell number replaced by that of the cell's parent."""
        return replace(self, cell=parents[self.cell])

    @staticmethod
    def joined(parts: "Sequence[QuadratureRule]") -> "QuadratureRule":
        """One rule with the points of all the parts, in order."""
        return QuadratureRule(*map(np.concatenate, zip(*((part.points, part.weights, part.cell) for part in parts))))


def gauss_points(starts: QuadratureRule, lengths: Floats, axis: int, order: int) -> QuadratureRule:
    """Each point replaced by a Gauss rule over the stretch that starts there."""
    nodes, weights = gauss(order)
    stretch, rank = enumerated(np.full(len(lengths), order))
    rule = starts[stretch]
    rule.points[:, axis] += lengths[stretch] * (nodes[rank] + 1) / 2
    return replace(rule, weights=rule.weights * lengths[stretch] * weights[rank] / 2)


def roots_on_lines(
    pieces: SmoothPieces, hair: Floats, lines: QuadratureRule, cuts: CellPieces, lower: Floats, upper: Floats, axis: int
) -> tuple[CellPieces, Floats]:
    """The pieces that change sign along each line, with the line's number as `cell`, and the points where they do.

    The roots are found by Newton's method, with bisection where that leaves the bracket. `cuts` are the pieces
    that may vanish in each cell, and `lower` and `upper` the cells' corners. Places within a `hair` are one.
    """
    rows = cuts.inherited(lines.cell)
    points = lines.points[rows.cell]
    cell = lines.cell[rows.cell]
    signs = []
    for end in (lower, upper):
        points[:, axis] = end[cell, axis]
        signs.append(pieces.at(rows, points)[0] > 0)
    changes = signs[0] != signs[1]
    rows = rows[changes]
    points = points[changes]
    rising = signs[1][changes]
    left, right = lower[cell[changes], axis], upper[cell[changes], axis]
    points[:, axis] = (left + right) / 2
    open_ = np.arange(len(rows))
    for _ in range(_ROOT_STEPS):
        if not len(open_):
            break
        here = points[open_, axis]
        values, slopes = pieces.at(rows[open_], points[open_])
        beyond = (values > 0) == rising[open_]
        left[open_] = np.where(beyond, left[open_], here)
        right[open_] = np.where(beyond, here, right[open_])
        newton = here - values / slopes[:, axis]
        bracketed = (left[open_] <= newton) & (newton <= right[open_])
        points[open_, axis] = np.where(bracketed, newton, (left[open_] + right[open_]) / 2)
        open_ = open_[np.abs(points[open_, axis] - here) > hair[axis] * _ROOT_STEP_END]
    return rows, points
