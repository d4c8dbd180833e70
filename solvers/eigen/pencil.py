"""The matrix polynomial P(z) = A0 + z A1 + … of an eigenproblem on one mesh, and its inverse at a shift.

The discretisation's Jacobian is a polynomial in the root z, which is the eigenvalue or its square, and in the parameter
that stands for the imaginary unit. So the matrices follow by interpolation from a few Jacobians. With the shift and
inversion, its companion form is solved by products of the matrices and one factorisation (Tisseur and Meerbergen, The
quadratic eigenvalue problem, SIAM Review 43, 2001, sections 3.4 and 6).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import comb
from operator import add
from typing import Any

import numpy as np

from pdsl.compiler.orders import Unsupported
from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.numerics.linear import Solve, factor_dense
from pdsl.solvers.base import Task
from pdsl.solvers.discretisation.interface import Discretisation
from pdsl.solvers.discretisation.level import Level
from pdsl.solvers.discretisation.linearisation import Linearisation
from pdsl.solvers.eigen.lowering import Eigenproblem

Operator = Callable[[Any], Any]

_REACH = 1e3  # the highest term's size at the last node, over that at the wanted roots, so that no digit cancels
_UNITS = (1.0, -1.0, 2.0)  # values of the imaginary unit's stand-in. A zero could remove a leading term.
_GENERIC = 0.4137  # between the nodes, where the interpolation is tested
_POLYNOMIAL = 1e-9  # of a row's terms: a smaller departure from the interpolation is rounding
_MOST_REFINEMENTS = 3  # of an iterative solve, each of which gains about five digits
_EXACT = 1e-12  # of a solution: a smaller correction is rounding
_DEPENDENT = 1e-4  # modes that differ by less are one, as those of a defective root are
_SMALL = 30_000  # unknowns in a plane, up to which general sparse factors take under a second, and solve quickest
_DENSE_COPIES = 4  # of the matrix, beside one for each power: the products, their sum and its factors


class MatrixPolynomial:
    """`matrices[k]` multiplies the k-th power of the root. They are sparse, unless the equations have integrals."""

    def __init__(self, problem: Eigenproblem, system: Discretisation, level: Level, size: float, extra: int) -> None:
        """Interpolates, for roots up to about `size`. Raises LinAlgError if a coefficient is not finite.

        `extra` raises the degrees, for a method that multiplies two coefficients which both vary.
        """
        self.problem = problem
        self.system = system
        self.level = level
        self.degree = problem.degree + extra
        self._spacing = 2.0 ** np.round(np.log2(size * _REACH ** (1 / self.degree) / self.degree))
        self._units = np.array(_UNITS[: 2 + extra] if problem.is_complex else [0.0])
        if system.has_nonlocal:
            level.reserve(16.0 * (self.degree + _DENSE_COPIES) * system.size**2, f"{system.size:,} coupled unknowns")
        self._by_unit = [self._interpolated(unit) for unit in self._units]
        self.matrices = self._at_unit(1j)
        if not all(np.isfinite(matrix.sum()) for matrix in self.matrices):
            raise np.linalg.LinAlgError("the matrix is not finite")

    def _interpolated(self, unit: float) -> list[Any]:
        """The matrix of each power, from Jacobians at evenly spaced roots, with this for the imaginary unit."""
        counts = np.arange(self.degree + 1.0)
        first, *others = (self._jacobian_matrix(self._spacing * count, unit) for count in counts)
        # Differences from the first, so that an entry which does not vary has coefficients of exactly zero.
        differences = [other - first for other in others]
        weights = np.linalg.inv(np.vander(counts, increasing=True))[1:, 1:] / self._spacing ** counts[1:, None]
        return [first, *(_combination(row, differences) for row in weights)]

    def _at_unit(self, unit: complex) -> list[Any]:
        """The matrix of each power, with this value in place of the imaginary unit."""
        if not self.problem.is_complex:
            return self._by_unit[0]
        weights = unit ** np.arange(len(self._units)) @ np.linalg.inv(np.vander(self._units, increasing=True))
        return [_combination(weights, matrices) for matrices in zip(*self._by_unit)]

    def _linearised(self, root: float, unit: float) -> Linearisation:
        self.level.task.tick(f"assembling for {self.system.size:,} unknowns")
        values = dict(zip(self.problem.varying, np.array([root ** (1 / self.problem.step), unit])))
        self._latest = self.system.linearise(Point([np.zeros((1, self.system.size))], parameters=values))
        return self._latest

    def _jacobian_matrix(self, root: float, unit: float) -> Any:
        jacobian = self._linearised(root, unit)
        return jacobian.product([np.eye(self.system.size)]).T if self.system.has_nonlocal else jacobian.matrices()[0]

    def is_polynomial(self) -> bool:
        """Whether one more Jacobian agrees with the interpolation, as it must for the matrices to mean anything."""
        root = _GENERIC * self._spacing
        powers = root ** np.arange(self.degree + 1)
        matrices = self._at_unit(_GENERIC)
        departures = abs(self._jacobian_matrix(root, _GENERIC) - _combination(powers, matrices)).sum(axis=1)
        return bool(np.all(departures <= _POLYNOMIAL * _combination(powers, [*map(abs, matrices)]).sum(axis=1)))

    def shift_inverted(self, shift: complex, unit: float) -> "ShiftInverted":
        """The map whose eigenvalues are unit / (z - shift). Raises LinAlgError if P(shift) is singular."""
        shift = shift if shift.imag else shift.real
        powers = range(self.degree + 1)
        expanded = [
            _combination([comb(m, k) * shift ** (m - k) * unit**k for m in powers[k:]], self.matrices[k:])
            for k in powers
        ]
        return ShiftInverted(expanded, self._inverse(expanded[0], shift), self.level.task)

    def _inverse(self, matrix: Any, shift: complex) -> Operator:
        """Solves with the matrix P(shift).

        Beyond one dimension the method's own solver is far quicker than a general one, but it takes only real matrices.
        """
        dimension = len(self.system.plan.grid)
        if self.system.has_nonlocal:
            solve: Solve = factor_dense(matrix[None])
        elif np.iscomplexobj(matrix) or dimension < 2:
            solve = self._latest.factor(matrix[self._latest.places][None])
        else:
            solver = self.system.linear_solver(self.level)
            jacobian = self._linearised(shift.real, 0.0)
            solver.hold(jacobian)
            is_small = dimension == 2 and self.system.size <= _SMALL
            # In a volume, an iteration beats factors where the coefficients are constant.
            in_equations = (term.values for term in jacobian.coefficients if term.condition is None)
            solver.prefers_factors = not is_small if dimension == 2 else any(map(np.ptp, in_equations))
            solve = solver.factor(np.zeros(1), np.ones(len(self.system.columns)))
            if not solver.is_exact and is_small:
                solve = self._latest.factor(matrix[self._latest.places][None])
            elif not solver.is_exact:
                return _refined(solve, matrix)
        return lambda right: solve(right[None])[0]


def _combination(weights: Any, matrices: Sequence[Any]) -> Any:
    """The sum of the matrices, each times its weight."""
    return reduce(add, (weight * matrix for weight, matrix in zip(weights, matrices)))


@dataclass(frozen=True)
class ShiftInverted:
    """The companion form of C0 + w C1 + w² C2 + …, inverted, so that its eigenvalues are 1 / w.

    Its vectors are a mode x, and then w^k x for each k below the degree. `solve` inverts C0.
    """

    matrices: Sequence[Any]
    solve: Operator
    task: Task

    @property
    def dtype(self) -> Any:
        return self.matrices[0].dtype

    def __call__(self, vector: Any) -> Any:
        size = self.matrices[0].shape[0]
        self.task.tick(f"finding the modes of {size:,} unknowns")
        right = sum(matrix @ part for matrix, part in zip(self.matrices[1:], vector.reshape(-1, size)))
        return np.concatenate([-self._solved(right), vector[:-size]])

    def _solved(self, right: Any) -> Any:
        """Solves with C0 for a right-hand side that may be complex, although C0 is not."""
        if np.iscomplexobj(right) == np.iscomplexobj(self.matrices[0]) or not right.imag.any():
            return self.solve(right.astype(self.dtype) if np.iscomplexobj(self.matrices[0]) else right.real.copy())
        return self.solve(right.real.copy()) + 1j * self.solve(right.imag.copy())

    def rounding(self, modes: Any) -> Floats:
        """For each mode, in rows, the relative change of its w if each entry of C0 has a rounding error.

        To first order that is the mode's own share in the response to such errors, which are given random signs.
        """
        random = np.random.default_rng(0)
        sizes = (abs(self.matrices[0]) @ np.abs(modes).T).T * np.finfo(float).eps
        responses = np.array([self._solved(size * random.standard_normal(len(size))) for size in sizes])
        return np.abs(np.diagonal(np.linalg.lstsq(modes.T, responses.T, _DEPENDENT)[0]))


def _refined(solve: Operator, matrix: Any) -> Operator:
    """An iterative solver with as many steps of iterative refinement as a trial shows it to need, to be exact."""

    def refined(right: Any, steps: int) -> Any:
        found = solve(right[None])[0]
        for _ in range(steps):
            found = found + solve((right - matrix @ found)[None])[0]
        return found

    trial = matrix @ np.random.default_rng(0).standard_normal(matrix.shape[0])
    found = refined(trial, 0)
    correction = refined(trial - matrix @ found, 0)
    left = np.abs(correction).max() / np.abs(found).max()
    steps = int(np.clip(np.ceil(np.log(_EXACT) / np.log(np.clip(left, _EXACT, 0.5))) - 1, 0, _MOST_REFINEMENTS))
    return lambda right: refined(right, steps)


def extra_degree(problem: Eigenproblem, system: Discretisation, level: Level) -> int:
    """By how much the method raises the polynomial's degrees. Raises Unsupported if it leaves no polynomial."""
    for extra in (0, 1):
        if MatrixPolynomial(problem, system, level, problem.scale, extra).is_polynomial():
            return extra
    raise Unsupported(
        f"its discrete equations are no polynomial in {problem.name}, as when a condition's derivative has a factor "
        f"that is complex or holds {problem.name}, or a complex flow is fast"
    )
