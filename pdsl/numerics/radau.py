"""Radau IIA collocation, for implicit equations of any order in time, stiff or algebraic ones too."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.polynomial import legendre
from scipy.special import eval_legendre

from pdsl.numerics import arrays
from pdsl.numerics.polynomials import Floats, Nodes, basis, to_legendre

Solve = Callable[[Any], Any]
_MOST_ITERATIONS = 16


class Radau:
    """With an even number of stages s, the order is 2s - 1 at the ends of a step, and s + 1 between them.

    The unknowns of a step are the `increments` of its stages over its first state, as (stages, unknowns).
    """

    def __init__(self, stages: int) -> None:
        roots = np.sort(legendre.legroots([0] * (stages - 1) + [-1, 1]))
        self.stages = stages
        self.nodes: Nodes = (-1.0, *map(float, roots[:-1]), 1.0)
        self.fractions = (np.array(self.nodes[1:]) + 1) / 2
        self.derivative = 2 * basis(self.nodes, np.array(self.nodes[1:]), 1)[:, 1:]
        self.back_to_start = basis(self.nodes[1:], np.array([-1.0]))[0]
        values, vectors = np.linalg.eig(self.derivative)
        upper = values.imag > 0  # the others are their conjugates
        self.shifts, forth, back = values[upper], np.linalg.inv(vectors)[upper], 2 * vectors[:, upper]
        self._to_modes, self._from_modes = np.vstack([forth.real, forth.imag]), np.hstack([back.real, -back.imag])

    def like(self, reference: Any) -> "Radau":
        """The method for arrays of that kind, on that device."""
        method = copy(self)
        for name in ("derivative", "_from_modes", "_to_modes"):
            setattr(method, name, arrays.like(getattr(self, name), reference))
        return method

    def states(self, start: Sequence[Any], increments: Any, step: float) -> list[Any]:
        """The state and its derivatives at the stages, one more derivative than `start` has."""
        states = [start[0] + increments, self.derivative @ increments / step]
        for value in start[1:]:
            states.append(self.derivative @ (states[-1] - value) / step)
        return states

    def speed_at_start(self, increments: Floats, step: float) -> Floats:
        """The slope at a step's start of the polynomial through its stages, as one row."""
        return (self.back_to_start @ self.derivative @ increments / step)[None]

    def decoupled(self, solve_shifted: Solve) -> Solve:
        """Newton's correction for all stages, from a solver of the matrices at `shifts / step`."""
        half = self.stages // 2

        def solve(residual: Any) -> Any:
            parts = self._to_modes @ residual  # real products cost half as much as complex ones
            modes = solve_shifted(parts[:half] + 1j * parts[half:])
            return self._from_modes @ arrays.join([modes.real, modes.imag], 0)

        return solve

    def coupled(self, matrices: Floats, step: float | Floats) -> Floats:
        """Newton's exact matrix, from each stage's derivatives as (..., stages, order, rows, columns)."""
        *batch, _, orders, size, _ = matrices.shape
        rates = self.derivative / np.asarray(step)[..., None, None]
        powers = np.stack([np.linalg.matrix_power(rates, order) for order in range(orders)], axis=-3)
        return np.einsum("...oij,...iorc->...irjc", powers, matrices).reshape(*batch, self.stages * size, -1)

    def extrapolate(self, values: Floats, ratio: float, weights: Floats) -> Floats:
        """Guesses the next step's increments, cutting the series off where its terms would start to grow."""
        series = to_legendre(self.nodes)[1:] @ (values - values[0])
        ahead = eval_legendre(np.arange(1, self.stages + 1), 1 + 2 * ratio * self.fractions[:, None]) - 1
        sizes = np.linalg.norm(series * weights, axis=1) * ahead[-1]
        kept = int(np.argmin(np.maximum(sizes, np.append(sizes[1:], sizes[-1]))))
        return ahead[:, :kept] @ series[:kept]


radau = cache(Radau)


@dataclass(frozen=True)
class Stages:
    increments: Floats
    rate: float  # by which an iteration shrinks the correction
    slow: bool = False


def solve_stages(
    correct: Callable[[Floats], Floats], guess: Floats, size: Callable[[Floats, Floats], float], aim: float, rate: float
) -> Stages | None:
    """Iterates until what is left of the error has a `size` below `aim`. None if it will not.

    `size(correction, increments)` is one at the tolerance of a step, and `rate` is the contraction to expect.
    """
    increments, sizes = guess, list[float]()
    for count in range(_MOST_ITERATIONS):
        correction = correct(increments)
        increments = increments - correction
        sizes.append(last := size(correction, increments))
        if not np.isfinite(last):
            return None
        if count:
            rate = (last / sizes[-3]) ** 0.5 if count > 1 and last > 0.1 * sizes[-2] else last / sizes[-2]
        if last <= aim / 10 or (rate < 1 and last * rate / (1 - rate) <= aim):
            return Stages(increments, rate, slow=count > 3)
        if count > 1 and rate > 0.8 and last < 1:  # what is left is rounding
            return Stages(increments, 0.1)
        if (count > 1 and rate > 2) or (count > 3 and last * rate ** (_MOST_ITERATIONS - count) > 1):
            return None
    return Stages(increments, rate, slow=True) if sizes[-1] < 1 else None
