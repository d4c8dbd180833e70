"""Chooses, for each cut cell, the axis along which its boundary is the graph of a height function.

A piece of the boundary is such a graph if its slope along that axis keeps its sign, and is integrated accurately if the
slope also varies little. See R. I. Saye, SIAM J. Sci. Comput. 37 (2015).

A piece is one of the smooth functions whose zeros make up the boundary, and a cut is a piece that may vanish in a given
cell. Steadiness is a slope's least size over its greatest in the cell, as interval arithmetic bounds them. The base is
the cell's face across the chosen axis.
"""

from dataclasses import dataclass

import numpy as np

from pdsl.compiler.levelsets import CellPieces, Indices, Mask
from pdsl.fields.base import Floats

STEADY = 0.6  # least over greatest slope in a cell; on a circle, n Gauss points then err by about 7^-n


@dataclass(frozen=True)
class SlopeBounds:
    """What enclosures show of the cuts that may vanish in some cells."""

    cuts: CellPieces
    least: Floats  # slopes: a row for each cut, a column for each coordinate
    most: Floats
    steadiness: Floats  # least over greatest size of the slope; 1 if it is zero, and -1 if it may change sign

    @property
    def moving(self) -> Mask:
        """Which pieces vary along which coordinates."""
        return (self.least != 0) | (self.most != 0)


def cell_heights(slope_bounds: SlopeBounds, count: int, axes: Indices) -> tuple[Indices, Floats]:
    """For each of so many cells, the axis along which its least steady piece is steadiest, and that steadiness."""
    cell = slope_bounds.cuts.cell
    steadiness = least_by_cell(slope_bounds.steadiness, cell, count)[:, axes]
    # An axis along which no piece varies would only pass them all on to the base.
    # -2 lies below any steadiness.
    best = np.argmax(np.where(any_by_cell(slope_bounds.moving, cell, count)[:, axes], steadiness, -2), 1)
    return axes[best], steadiness[np.arange(count), best]


def piece_heights(slope_bounds: SlopeBounds) -> Indices:
    """For each piece, the steepest of the axes along which it is steady, or else the steadiest."""
    slopes = np.minimum(np.abs(slope_bounds.least), np.abs(slope_bounds.most))
    steady = slope_bounds.moving & (slope_bounds.steadiness >= STEADY)
    steadiest = np.argmax(np.where(slope_bounds.moving, slope_bounds.steadiness, -2), 1)
    return np.where(steady.any(1), np.argmax(np.where(steady, slopes, -1), 1), steadiest)


def length_steadiness(slope_bounds: SlopeBounds) -> Floats:
    """The steadiness of the gradient's length, which enters the element of area."""
    small = np.where(
        slope_bounds.steadiness < 0, 0.0, np.minimum(np.abs(slope_bounds.least), np.abs(slope_bounds.most))
    )
    large = np.maximum(np.abs(slope_bounds.least), np.abs(slope_bounds.most))
    return np.nan_to_num(np.linalg.norm(small, axis=1) / np.linalg.norm(large, axis=1))


def least_by_cell(values: Floats, cell: Indices, count: int) -> Floats:
    """The least of each cell's rows, and 1 for a cell with none."""
    least = np.ones((count, *values.shape[1:]))
    np.minimum.at(least, cell, values)
    return least


def any_by_cell(marks: Mask, cell: Indices, count: int) -> Mask:
    """Whether any of each cell's rows is marked."""
    return least_by_cell(np.where(marks, 0.0, 1.0), cell, count) == 0
