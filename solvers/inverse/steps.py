"""Frozen Radau steps.

A path is an array (steps, stages + depth, unknowns): each step's increments, then the state that it starts from and
that state's lower derivatives. A steady problem is one step of one stage, with no start.
"""

import numpy as np

from pdsl.compiler.discontinuities.breaks import nudge
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.radau import radau


class RadauSteps:
    def __init__(self, times: Floats | None = None, stages: int = 1, depth: int = 0) -> None:
        self.edges, self.stages, self.depth = np.array([0.0, 1.0]) if times is None else times, stages, depth
        self.widths = np.diff(self.edges)
        self.weights, self.times = np.ones((1, 1, 1, 1)), np.zeros((1, 1))
        if depth:
            self.method, units = radau(stages), np.eye(stages + depth)
            unit_step = np.array(self.method.states(list(units[stages:]), units[:stages], 1.0))
            powers = np.append(np.zeros(stages), np.arange(depth)) - np.arange(depth + 1)[:, None, None]
            self.weights = unit_step * self.widths[:, None, None, None] ** powers  # step, order, stage, row of the path
            self.times = self.edges[:-1, None] + self.widths[:, None] * self.method.fractions
            hair = np.minimum(nudge(self.edges[0], self.edges[-1]), np.abs(self.widths) / 100)
            self.times[:, -1] -= hair * np.sign(self.widths)  # so that a step sees its own side of a break
        self.ends = self.weights[:, :depth, -1]

    def __len__(self) -> int:
        return len(self.widths)

    def parts_for(self, excesses: Floats) -> Floats:
        """Into how many parts to cut steps that leave out so many times what they may."""
        return np.ceil((1.5 * excesses) ** (1 / self.stages)).clip(1, 4)

    def point(self, path: Floats, window: slice, parameters: dict[str, Floats]) -> Point:
        states = self.weights[window].swapaxes(0, 1) @ path[window]
        return Point(list(states.reshape(len(states), -1, path.shape[2])), self.times[window].ravel(), parameters)

    def path_through(self, first: Floats, values: Floats) -> Floats:
        """From the first start, as (depth, unknowns), and the values at the stages."""
        path = np.zeros((len(self), self.stages + self.depth, values.shape[2]))
        path[0, self.stages :], path[1:, self.stages] = first, values[:-1, -1]
        path[:, : self.stages] = values - path[:, self.stages, None]
        for _ in range(self.depth - 1):
            path[1:, self.stages + 1 :] = (self.ends @ path)[:-1, 1:]
        return path

    def path_near(self, values: Floats) -> Floats:
        """A guess from the values at the start and at every stage, in rows. It starts at rest."""
        first = values[:1] * (np.arange(self.depth) == 0)[:, None]
        return self.path_through(first, values[1:].reshape(*self.times.shape, -1))
