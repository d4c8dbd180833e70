"""Multilinear interpolation on a grid, over numpy, torch and intervals.

The method is that of Weiser and Zarantonello, "A note on piecewise linear and multilinear table interpolation in many
dimensions", Mathematics of Computation 50 (1988). Places are `positions`: 0 at an axis' first node, 1 at its second.
`orders` has a 1 for each axis along which the interpolant is differentiated, and otherwise 0.

An `Interval` holds bounds for each of many boxes. It may also carry its value at each box's `centre`, and `slopes`,
which bound its derivatives where it is `regular`, that is, where it cannot jump.
"""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from pdsl.numerics.interval_functions import with_slopes
from pdsl.numerics.intervals import Interval

Array = Any


def interpolate(xp: Any, values: Array, orders: Sequence[int], positions: Sequence[Array]) -> Array:
    """The interpolant of an array with one dimension for each axis, or its derivative. `xp` is numpy or torch."""
    cells = [_cell(xp, position, size) for position, size in zip(positions, values.shape)]
    indices = [cell.astype(np.intp) if xp is np else cell.long() for cell in cells]
    total = 0.0
    for corner in product((0, 1), repeat=len(cells)):
        term = values[tuple(index + step for index, step in zip(indices, corner))]
        for position, cell, order, is_upper in zip(positions, cells, orders, corner):
            share = position - cell
            term = term * ((1 if is_upper else -1) if order else (share if is_upper else 1 - share))
        total = total + term
    return total


def _cell(xp: Any, position: Array, size: int) -> Array:
    """The node below a position. On a node it is the one before, as for the slope of a table of one argument."""
    return xp.clip(xp.ceil(xp.nan_to_num(position)) - 1, 0, size - 2)


def enclose(values: Array, orders: Sequence[int], positions: Sequence[Interval | Array]) -> Interval | Array:
    """Bounds on the interpolant or its derivative where positions are intervals, with slopes if those have them.

    `values` is the table, with one dimension for each axis. `with_slopes` gives plain numbers zero slopes, and returns
    None if an interval has none.
    """
    if not any(isinstance(position, Interval) for position in positions):
        return interpolate(np, values, orders, [np.asarray(position) for position in positions])
    box = [Interval.of(position) for position in positions]
    bounds = _bounds(values, orders, box)
    if (sloped := with_slopes(*positions)) is None:
        return bounds
    slopes: Any = 0.0
    regular: Any = True
    for axis, (position, size) in enumerate(zip(sloped, values.shape)):
        assert position.slopes is not None
        regular = regular & position.regular
        if orders[axis]:  # a slope is constant within a cell, and jumps between cells
            slopes = position.slopes * 0.0 + slopes
            regular = regular & (_cell(np, position.lower, size) == _cell(np, position.upper, size))
        else:
            raised = [order + (other == axis) for other, order in enumerate(orders)]
            slopes = position.slopes * _bounds(values, raised, box) + slopes
    centre = interpolate(np, values, orders, [np.asarray(position.centre) for position in sloped])
    return Interval(bounds.lower, bounds.upper, centre, slopes, regular)


def _bounds(values: Array, orders: Sequence[int], box: Sequence[Interval]) -> Interval:
    """The range of the interpolant or its derivative on boxes, given as an interval of positions for each axis.

    It is exact on a box that meets at most two cells along each axis. A wider one gets bounds from the nodes around it.
    """
    ends = np.array(np.broadcast_arrays(*(end for side in box for end in (side.lower, side.upper))), float)
    shape = ends.shape[1:]
    last_nodes = np.array(values.shape)[:, None] - 1
    lower = np.clip(np.nan_to_num(ends[0::2].reshape(len(box), -1), nan=-np.inf), 0, last_nodes)
    upper = np.clip(np.nan_to_num(ends[1::2].reshape(len(box), -1), nan=np.inf), 0, last_nodes)
    first = _cell(np, lower, last_nodes + 1).astype(np.intp)
    last = _cell(np, upper, last_nodes + 1).astype(np.intp)
    # A multilinear function takes its extremes at the corners of each cell's part of the box.
    knots = np.clip(last, lower, upper)
    corners = [interpolate(np, values, orders, corner) for corner in product(*zip(lower, knots, upper))]
    least = reduce(np.minimum, corners)
    most = reduce(np.maximum, corners)
    if (is_wide := (last - first > 1).any(axis=0)).any():
        differences = values
        for axis, order in enumerate(orders):
            differences = np.diff(differences, order, axis)
        stops = last + 1 - np.array(orders)[:, None]
        least[is_wide], most[is_wide] = _block_extremes(differences, first[:, is_wide], stops[:, is_wide])
    return Interval(least.reshape(shape), most.reshape(shape))


def _block_extremes(values: Array, first: Array, last: Array) -> tuple[Array, Array]:
    """Bounds on the values between indices, given as (axes, boxes), from the extremes of blocks that cover them."""
    least = np.empty(first.shape[1])
    most = np.empty(first.shape[1])
    widths = 2 ** np.ceil(np.log2(np.maximum(last - first, 1))).astype(np.intp)  # so that two blocks cover each side
    for block in np.unique(widths, axis=1).T:
        chosen = (widths == block[:, None]).all(axis=0)
        covering = list(product(*zip(first[:, chosen] // block[:, None], last[:, chosen] // block[:, None])))
        for extreme, result in ((np.minimum, least), (np.maximum, most)):
            of_blocks = values
            for axis, width in enumerate(block):
                of_blocks = extreme.reduceat(of_blocks, np.arange(0, values.shape[axis], width), axis)
            result[chosen] = reduce(extreme, (of_blocks[index] for index in covering))
    return least, most
