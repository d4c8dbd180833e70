"""Radau IIA collocation, for implicit equations of any order in time, stiff or algebraic ones too.

See Hairer and Wanner, Solving Ordinary Differential Equations II (Springer, 2nd edition, 1996), sections IV.5 and IV.8.
The arrays may be numpy's or torch's, and the unknowns may be those of many runs end to end. The caller chooses the
steps: adaptively in a single solve, and from a given list in a batch or a fit.

A stage is one collocation point of a step. The last is the step's end. Newton's matrix for all stages together splits,
in the eigenvectors (modes) of the differentiation matrix, into one complex system for each conjugate pair of
eigenvalues: the Jacobian with d/dt replaced by an eigenvalue (a shift) over the step.
"""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property
from math import prod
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
    """The coefficients of the method with an even number of stages s, and the algebra of one step.

    The order is 2s - 1 at the ends of a step, and s + 1 between them.

    The unknowns of a step are the `increments` of its stages over its first state, as (stages, unknowns).
    """

    def __init__(self, stages: int) -> None:
        """Finds the Radau points, their differentiation matrix, and its eigenvectors in real form."""
        roots = np.sort(legendre.legroots([0] * (stages - 1) + [-1, 1]).real)
        self.stages = stages
        # The step's start and its stages, on [-1, 1]. `fractions` are the stages on [0, 1].
        self.nodes: Nodes = (-1.0, *map(float, roots[:-1]), 1.0)
        self.fractions = (np.array(self.nodes[1:]) + 1) / 2
        # Maps increments to the slopes at the stages, in a step of length one.
        self.derivative = _differentiation_matrix([0.0, *self.fractions])[1:, 1:]
        # The weights that extrapolate values at the stages to the step's start.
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
        """The state and its time derivatives at the stages, each as (stages, unknowns).

        `start` lists the state and its derivatives at the step's start. The result has one more derivative.
        """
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
        """The slope at a step's start of the polynomial through its stages, as one row.

        Error control compares it with the slope at which the last step ended, to detect a kink.
        """
        return (self.back_to_start @ self.derivative @ increments / step)[None]

    def decoupled(self, solve_shifted: Solve) -> Solve:
        """Returns the map from the stages' residual to Newton's correction, both as (stages, unknowns).

        `solve_shifted` solves the complex systems at `shifts / step`, for right-hand sides as (shifts, unknowns).
        """
        half = self.stages // 2

        def solve(residual: Any) -> Any:
            parts = self._to_modes @ residual  # real products cost half as much as complex ones
            modes = solve_shifted(parts[:half] + 1j * parts[half:])
            return self._from_modes @ arrays.join([modes.real, modes.imag], 0)

        return solve

    def coupled(self, matrices: Floats, step: float | Floats) -> Floats:
        """The dense Jacobian of all the stage equations with respect to the increments, for full Newton steps.

        `matrices` is (..., stages, order, rows, columns): at each stage, the equations' Jacobian with respect to the
        time derivative of each order. The result is (..., stages * rows, stages * columns).
        """
        *batch, _, orders, size, _ = matrices.shape
        weights = _derivative_powers(self.stages, orders) / np.asarray(step)[..., None, None, None] ** np.arange(orders)
        blocks = weights @ matrices.reshape(*batch, -1, orders, size * size)
        blocks = blocks.reshape(*batch, self.stages, self.stages, size, size)
        return np.asarray(blocks.swapaxes(-3, -2).reshape(*batch, self.stages * size, -1))

    def extrapolate(self, values: Floats, ratio: float, weights: Floats) -> Floats:
        """A first guess of the next step's increments, by extrapolating the last step's polynomial.

        `values` is that step's (nodes, unknowns), and `ratio` the new step over the old. The Legendre series is cut off
        where its terms would start to grow, in the norm that has these `weights` for the unknowns.
        """
        series = to_legendre(self.nodes)[1:] @ (values - values[0])
        ahead = eval_legendre(np.arange(1, self.stages + 1), 1 + 2 * ratio * self.fractions[:, None]) - 1
        sizes = np.sqrt(np.square(series * weights).sum(axis=1)) * ahead[-1]
        sizes[:-1] = np.maximum(sizes[:-1], sizes[1:])
        kept = int(sizes.argmin())
        return ahead[:, :kept] @ series[:kept]


def _differentiation_matrix(points: Sequence[float]) -> Floats:
    """The slopes of the Lagrange polynomials at their own points, by the barycentric formula in exact arithmetic.

    An error in an entry would bias every step of every pass alike, and so not show in their difference.
    """
    scale = max(point.as_integer_ratio()[1] for point in points)
    places = [int(point * scale) for point in points]
    products = [prod(place - other for other in places if other != place) for place in places]
    matrix = np.empty((len(places), len(places)))
    for row, (place, own) in enumerate(zip(places, products)):
        for column, (other, theirs) in enumerate(zip(places, products)):
            if column != row:
                matrix[row, column] = scale * own / (theirs * (place - other))
        matrix[row, row] = scale * sum(own // (place - other) for other in places if other != place) / own
    return matrix


# The method for a number of stages, built only once.
radau = cache(Radau)


@cache
def _derivative_powers(stages: int, count: int) -> Floats:
    """The first powers of the differentiation matrix, from the identity on, as (stages, stages, count)."""
    return np.stack([np.linalg.matrix_power(radau(stages).derivative, order) for order in range(count)], axis=-1)


@dataclass(frozen=True)
class Stages:
    """The solved stage equations of one step, and how the iteration went."""

    increments: Floats
    rate: float  # by which an iteration shrinks the correction
    slow: bool = False  # whether it took so many iterations that they, and not the error, limit the step


def solve_stages(
    correct: Callable[[Floats], Floats], guess: Floats, size: Callable[[Floats, Floats], float], aim: float, rate: float
) -> Stages | None:
    """Solves one step's stage equations by simplified Newton. Returns None if that fails, to ask for a shorter step.

    `correct` gives the correction to subtract from the increments, and `size(correction, increments)` its norm, which
    is one at the tolerance. `aim` is the error to reach in that norm, and `rate` the contraction to expect.
    """
    found = simplified_newton(correct, guess, size, aim, rate)
    if not found.converged:
        return None
    if found.at_rounding:
        return Stages(found.values, _RATE_AT_ROUNDING)
    return Stages(found.values, float(found.rate), slow=found.iterations > _QUICK_ITERATIONS)
