"""The loops of one step along one axis, over some rows of a grid. A row is the cells with one index along the first.

On a large grid the loops wait for memory, which the cores share. So the rows are taken in strips, and a strip's values
on the faces of its cells pass from the predictor to the Riemann solver through a buffer that stays in the cache.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from pdsl.compiler.conservation.cells import CellGrid
from pdsl.compiler.conservation.muscl import MusclScheme
from pdsl.numerics.cores import side_by_side, thread_count
from pdsl.numerics.loops import Indices, LoopArrays
from pdsl.numerics.native import Runner

Binder = Callable[[str, range | Indices], Runner]  # binds a loop, by its name, to places
Strip = tuple[Runner, list[Runner]]  # the predictor, and the loops that find the fluxes

_STRIP = 32_000  # places: enough to hide the cost of the calls, while the buffers take a megabyte or two
_LEAST_ROWS = 8  # of a strip, since the predictor also takes one on either side
_LEAST_STRIPS = 4  # on fewer, the whole grid fits the shared cache


class Sweep:
    """`find_fluxes` leaves the state as it is. `update` then moves it, and returns 1 if it is not admissible."""

    def __init__(self, scheme: MusclScheme, grid: CellGrid, arrays: LoopArrays, axis: int, places: range) -> None:
        self._scheme = scheme
        self._grid = grid
        self._axis = axis
        self._ends = ((-1, 0), (1, -1)) if grid.is_periodic(axis) else ()
        self._layers = {index: grid.layer(axis, index) for index in (-1, 0, 1)}
        self._wraps = [arrays.runner(f"wrap cells {axis} {side}", self._layers[index]) for side, index in self._ends]
        self._shares = self._in_strips(arrays, places) or [[self._loops(arrays.runner, places)]]
        self.update = arrays.runner(f"update {axis}", places)

    def find_fluxes(self) -> tuple[float, float]:
        """Returns the fastest rate of a source, and the largest speed of a wave over a cell's width."""
        for wrap in self._wraps:
            wrap()
        if len(self._shares) == 1:
            return _run(self._shares[0])
        stiffnesses, rates = zip(*side_by_side([partial(_run, share) for share in self._shares]))
        return max(stiffnesses), max(rates)

    def _in_strips(self, arrays: LoopArrays, places: range) -> list[list[Strip]]:
        """The strips that each thread takes, or none where they would gain nothing."""
        stride = self._grid.strides[0]
        length = max(_STRIP // stride, _LEAST_ROWS) * stride
        starts = places[::length]
        joins_far_rows = self._axis == 0 and self._grid.is_periodic(0)
        if arrays.back_end != "C" or len(starts) < _LEAST_STRIPS or joins_far_rows:
            return []
        names = [f"{face} {row}" for face in ("lower", "upper") for row in self._scheme.system.rows]
        shares = []
        for own in np.array_split(starts, min(thread_count(), len(starts))):
            buffers = {name: np.zeros(length + 2 * stride) for name in names}
            strips = [range(start, min(start + length, places.stop)) for start in own.tolist()]
            shares.append([self._loops(arrays.buffered(buffers, strip.start - stride), strip) for strip in strips])
        return shares

    def _loops(self, bind: Binder, places: range) -> Strip:
        """The loops that find the fluxes on all faces of these rows."""
        grid, axis = self._grid, self._axis
        stride = grid.strides[0]
        between = places if axis else range(places.start, places.stop + stride)

        def layer(index: int) -> Indices:
            found = self._layers[index]
            return found[slice(*found.searchsorted([between.start, between.stop]))]

        ghosts = layer if axis else self._layers.__getitem__  # those of the first axis are rows of their own
        wraps = [bind(f"wrap faces {axis} {side}", ghosts(index)) for side, index in self._ends]
        sides = [bind(f"side {axis} {own.side}", layer(-own.side)) for own in self._scheme.sides if own.axis == axis]
        wider = range(max(places.start - stride, stride), min(places.stop + stride, grid.cells.stop))
        return bind(f"predict {axis}", places if axis else wider), [*wraps, bind(f"faces {axis}", between), *sides]


def _run(strips: Sequence[Strip]) -> tuple[float, float]:
    """The largest values of the predictor and of the fluxes' loops, run strip by strip."""
    stiffness = rate = 0.0
    for predict, fluxes in strips:
        stiffness = max(stiffness, predict())
        rate = max(rate, *[loop() for loop in fluxes])
    return stiffness, rate
