"""Given steps of Radau IIA collocation, written as linear maps so that a whole march can be differentiated at once.

A `path` is an array (steps, stages + depth, unknowns): each step's increments, then the state that it starts from and
that state's lower derivatives. `depth` is the order of the equations in time. A steady problem is one step of one stage
and no depth. The method itself is `numerics.radau`.

An increment is a stage's value less the state at the step's start. The march is the stepping in time, forward or
backward, and a break is a time at which the data switch. A window is a slice of steps. A `Point` is a batch of states
with their derivatives and times, not a place.
"""

from typing import Any

import numpy as np

from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.polynomials import basis
from pdsl.numerics.radau import radau

_MARGIN = 1.5  # on the error of a step that is cut, so that it need not soon be cut again
_MOST_PARTS = 4  # at once, since a step that is far too long says little about the right length
_LONGEST_NUDGE = 0.01  # of a step


class RadauSteps:
    """Steps between `edges`, in the order of the march. With no arguments, the one step of a steady problem.

    `weights`, as (step, order in time, stage, row of the path), give each derivative of the state at each stage.
    """

    def __init__(self, edges: Floats | None = None, stages: int = 1, depth: int = 0) -> None:
        """`stages` counts the collocation points of a step. `nudge` is a tiny offset in time, by which the last is
        moved inside.
        """
        self.edges = np.array([0.0, 1.0]) if edges is None else edges
        self.stages = stages
        self.depth = depth
        self.widths = np.diff(self.edges)
        self.weights = np.ones((1, 1, 1, 1))
        self.times = np.zeros((1, 1))  # of each step's stages
        if depth:
            self.method = radau(stages)
            self.weights = self._scaled_weights()
            self.times = self.edges[:-1, None] + self.widths[:, None] * self.method.fractions
            hair = np.minimum(nudge(self.edges[0], self.edges[-1]), _LONGEST_NUDGE * np.abs(self.widths))
            self.times[:, -1] -= hair * np.sign(self.widths)  # so that a step sees its own side of a break
        self.end_weights = self.weights[:, :depth, -1]  # give the next step's start

    def _scaled_weights(self) -> Floats:
        """The `weights` of all steps: those of a unit step, times the powers of the width that their units need."""
        units = np.eye(self.stages + self.depth)
        unit_step = np.array(self.method.states(list(units[self.stages :]), units[: self.stages], 1.0))
        row_orders = np.append(np.zeros(self.stages), np.arange(self.depth))
        powers = row_orders - np.arange(self.depth + 1)[:, None, None]
        return np.asarray(unit_step * self.widths[:, None, None, None] ** powers)

    def __len__(self) -> int:
        return len(self.widths)

    def point(self, part: Floats, window: slice, parameters: dict[str, Any]) -> Point:
        """The batch of all stages of the steps in a window, from that `part` of a path."""
        states = self.weights[window].swapaxes(0, 1) @ part
        return Point(list(states.reshape(len(states), -1, part.shape[2])), self.times[window].ravel(), parameters)

    def stage_values(self, path: Floats) -> Floats:
        """The states at the stages, as (steps, stages, unknowns)."""
        return path[:, : self.stages] + path[:, self.stages, None] if self.depth else path

    def path_through(self, start: Floats, stage_values: Floats) -> Floats:
        """The path from a first start, given as (depth, unknowns), that has those values at the stages."""
        stages = self.stages
        path = np.zeros((len(self), stages + self.depth, stage_values.shape[2]))
        path[0, stages:] = start
        path[1:, stages] = stage_values[:-1, -1]
        path[:, :stages] = stage_values - path[:, stages, None]
        for _ in range(self.depth - 1):  # each round gets one more derivative right
            path[1:, stages + 1 :] = (self.end_weights @ path)[:-1, 1:]
        return path

    @property
    def all_times(self) -> Floats:
        """The start, and then every stage."""
        return np.append(self.edges[0], self.times)

    def path_near(self, states: Floats) -> Floats:
        """A path that starts at rest and passes through these states, given as (`all_times`, unknowns)."""
        start = np.zeros((self.depth, states.shape[1]))
        start[0] = states[0]
        return self.path_through(start, states[1:].reshape(*self.times.shape, -1))

    def locate(self, times: Floats) -> np.ndarray:
        """The step that holds each time. On an edge it is the one above, as in a field."""
        if self.widths[0] > 0:
            return np.searchsorted(self.edges[1:-1], times, side="right")
        return np.searchsorted(-self.edges[1:-1], -times, side="left")

    def interpolation(self, steps: np.ndarray, times: Floats, order: int = 0) -> Floats:
        """The weights of those steps' start and stages in a derivative at those times, along a last axis."""
        half_widths = self.widths[steps] / 2
        weights = basis(self.method.nodes, (times - self.edges[steps]) / half_widths - 1, order)
        return weights / half_widths[..., None] ** order if order else weights

    def parts_for(self, excesses: Floats) -> Floats:
        """Into how many parts to cut each step, whose error is `excesses` times the allowed one."""
        return np.asarray(np.ceil((_MARGIN * excesses) ** (1 / self.stages)).clip(1, _MOST_PARTS))
