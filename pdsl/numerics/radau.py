"""Radau IIA collocation, for implicit equations of any order in time, stiff or algebraic ones too.

See Hairer and Wanner, Solving Ordinary Differential Equations II (Springer, 2nd edition, 1996), sections IV.5 and IV.8.
The arrays may be numpy's or torch's, and the unknowns may be those of many runs end to end. The caller chooses the
steps: adaptively in a single solve, and from a given list in a batch or a fit.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.polynomial import legendre
from scipy.special import eval_legendre

from pdsl.numerics import arrays
from pdsl.numerics.newton import simplified_newton
from pdsl.numerics.polynomials import Floats, Nodes, basis, to_legendre

Solve = Callable[[Any], Any]

_QUICK_ITERATIONS = 4  # a step that needs more is limited by its iteration, and not by its error
_RATE_AT_ROUNDING = 0.1  # where rounding hides the true rate: it asks for a fresh Jacobian, but not for a shorter step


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
        self.shifts = values[upper]
        forth = np.linalg.inv(vectors)[upper]
        back = 2 * vectors[:, upper]  # twice the real part accounts for the conjugate mode
        self._to_modes = np.vstack([forth.real, forth.imag])
        self._from_modes = np.hstack([back.real, -back.imag])

    def like(self, reference: Any) -> "Radau":
        """The method for arrays of that kind, on that device."""
        method = copy(self)
        for name in ("derivative", "_from_modes", "_to_modes"):
            setattr(method, name, arrays.like(getattr(self, name), reference))
        return method

    @cached_property
    def transposed(self) -> "Radau":
        """The method whose `decoupled` inverts the stages' transposed matrix, given solvers of the transposes."""
        method = copy(self)
        signs = np.repeat([1.0, -1.0], self.stages // 2)  # the real form of a complex transpose conjugates it
        method._to_modes = (self._from_modes * signs).T
        method._from_modes = self._to_modes.T * signs
        return method

    def states(self, start: Sequence[Any], increments: Any, step: float) -> list[Any]:
        """The state and its derivatives at the stages, one more derivative than `start` has."""
        states = [start[0] + increments, self.derivative @ increments / step]
        for value in start[1:]:
            states.append(self.derivative @ (states[-1] - value) / step)
        return states

    def interpolate(self, stage_values: Any, fractions: Floats) -> Any:
        """The polynomial through (stages, unknowns) at these fractions of the step, as (fractions, unknowns).

        The first state is left out, since a constraint need not hold for it.
        """
        return arrays.like(basis(self.nodes[1:], 2 * fractions - 1), stage_values) @ stage_values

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
    """The solved stage equations of one step, and how the iteration went."""

    increments: Floats
    rate: float  # by which an iteration shrinks the correction
    slow: bool = False


def solve_stages(
    correct: Callable[[Floats], Floats], guess: Floats, size: Callable[[Floats, Floats], float], aim: float, rate: float
) -> Stages | None:
    """One adaptive step's stages by `simplified_newton`, whose arguments these are. None asks for a shorter step."""
    found = simplified_newton(correct, guess, size, aim, rate)
    if not found.converged:
        return None
    if found.at_rounding:
        return Stages(found.values, _RATE_AT_ROUNDING)
    return Stages(found.values, float(found.rate), slow=found.iterations > _QUICK_ITERATIONS)
