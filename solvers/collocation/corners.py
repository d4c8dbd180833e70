"""Finds the corners at which a solution on a grid is singular, from the decay of its Legendre coefficients.

A break is a place or a time at which the data jump or kink. The mesh is graded toward these corners, and the error
estimate assumes slower convergence if there are any.
"""

from collections.abc import Mapping
from itertools import combinations, product

import numpy as np

from pdsl.compiler.discontinuities.breaks import breaks
from pdsl.fields.axes import CellAxis
from pdsl.fields.base import Field, Floats
from pdsl.fields.grid import GridField
from pdsl.language.statement import TIME, Statement
from pdsl.numerics.polynomials import to_legendre
from pdsl.numerics.stencils import along

_SLOW_DECAY = 0.3  # of a cell's Legendre terms over two degrees. At the square root of a crack's tip it is about 0.45.
_NOISE = 1e-9  # of a field's range: smaller terms may be rounding, which does not decay either
_FEWEST_NODES = 6  # in a cell, so that the four highest degrees lie above the linear one


def singular_corners(statement: Statement, fields: Mapping[str, Field], lasting: bool = False) -> dict[str, set[float]]:
    """By coordinate, the corners of the box and of the parts between breaks at which a field is not smooth.

    There the Legendre terms of the corner's cell fall only as a power of their degree (Mavriplis, Comput. Methods
    Appl. Mech. Eng. 116, 1994). Such a cell spoils the solution everywhere, by far more than it leaves out itself.

    With `lasting`, only the later half of the steps in time counts. Two layers that have only just begun also look
    singular where they meet, but they heal.
    """
    found: dict[str, set[float]] = {}
    for field in fields.values():
        if not isinstance(field, GridField):
            continue
        cells = {
            position: _end_cells(statement, name, axis)
            for position, (name, axis) in enumerate(zip(field.coordinates, field.axes))
            if name in statement.space and isinstance(axis, CellAxis) and len(axis.nodes) >= _FEWEST_NODES
        }
        values = field.values
        if lasting and TIME in field.coordinates:
            values = np.array_split(values, 2, axis=field.coordinates.index(TIME))[1]
        for pair in combinations(cells, 2):
            slow = _decays_slowly(field, values, {position: list(cells[position]) for position in pair})
            for is_slow, places in zip(slow.ravel(), product(*(cells[position].values() for position in pair))):
                for position, own in zip(pair, places) if is_slow else ():
                    found.setdefault(field.coordinates[position], set()).update(own)
    return found


def _end_cells(statement: Statement, name: str, axis: CellAxis) -> dict[int, set[float]]:
    """The cells along an axis that touch an end of the domain or a break, by number, with the places they touch."""
    touched = np.isin(axis.edges, [*statement.domain[name], *breaks(statement)[name]])
    cells = np.flatnonzero(touched[:-1] | touched[1:]).tolist()
    return {cell: set(axis.edges[cell : cell + 2][touched[cell : cell + 2]].tolist()) for cell in cells}


def _decays_slowly(field: GridField, values: Floats, cells: Mapping[int, list[int]]) -> np.ndarray:
    """For each pair of these cells along two axes, whether the terms that vary along both fall slowly.

    `values` are the field's, at all or some of its times. `cells` maps the positions of the two axes to their cells'
    numbers. The result is (cells of the first, cells of the second).
    """
    series = np.moveaxis(values, list(cells), [0, 1]) / (np.ptp(field.values) or 1.0)
    for place, (position, chosen) in zip((0, 2), cells.items()):
        axis = field.axes[position]
        assert isinstance(axis, CellAxis)
        split = series.reshape(*series.shape[:place], axis.cells, -1, *series.shape[place + 1 :]).take(chosen, place)
        series = along(to_legendre(axis.nodes), split, place + 1)
    # As (cell, degree) along the first axis and (cell, degree) along the second, averaged over any others.
    energy = np.square(series).reshape(*series.shape[:4], -1).mean(axis=-1)
    rows, columns = (np.arange(size)[::-1] for size in energy.shape[1::2])  # degrees below the highest
    below = np.minimum.outer(rows, columns)
    mixed = np.outer(rows < rows[0], columns < columns[0])  # constant along neither axis
    # The energy of the two highest degrees, and of the two before. Pairs, since symmetry may zero every other term.
    top, before = (np.einsum("aibj,ij->ab", energy, mixed & (below // 2 == rank)) for rank in (0, 1))
    return np.asarray((top > _SLOW_DECAY**2 * before) & (top > _NOISE**2))
