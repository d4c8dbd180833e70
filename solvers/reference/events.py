"""Keeps the steps of an ODE from striding across the ramps that stand in for its jumps."""

import numpy as np

from pdsl.compiler.grid.blocks import Block, Point
from pdsl.compiler.grid.forms import Form
from pdsl.compiler.grid.system import System

_STRIDE = 2.0  # widths of a ramp, that a step which meets one of its ends may cover


class Events:
    def __init__(self, system: System) -> None:
        self._block = Block(Form(system.plan, system.plan.ramps, {}), system.mesh, system.columns)

    def on_a_ramp(self, point: Point) -> bool:
        return any(((heights > 0) & (heights < 1)).any() for heights in self._block.values(point))

    def moved(self, before: Point, after: Point) -> float:
        """The largest change of place on a ramp."""
        pairs = zip(self._block.values(before), self._block.values(after))
        return max(float(np.abs(first.clip(0, 1) - second.clip(0, 1)).max()) for first, second in pairs)

    def share(self, nodes: Point) -> float:
        """How much of a step with these nodes, its start included, may be taken."""
        share, places = 1.0, (nodes.time - nodes.time[0]) / (nodes.time[-1] - nodes.time[0])
        for heights in map(np.ravel, self._block.values(nodes)):
            sides = np.digitize(heights, [0, 1], right=True)
            if (sides != sides[0]).any() and np.ptp(heights) > _STRIDE:
                after = int(np.argmax(sides != sides[0]))
                edge = sides[0] - (sides[after] < sides[0])
                within = (edge - heights[after - 1]) / (heights[after] - heights[after - 1])
                meeting = places[after - 1] + within * (places[after] - places[after - 1])
                share = min(share, max(0.95 * meeting, 1 / np.ptp(heights), 1e-3))
        return float(share)
