"""The problem at values near a fit's estimates, from which readings get their standard errors.

There is one pair of problems for each independent direction of the covariance. Those of an unknown function are too
many, so random sums of them stand in: Hutchinson, A stochastic estimator of the trace of the influence matrix for
Laplacian smoothing splines, Communications in Statistics - Simulation and Computation 18 (1989).
Nothing is made or solved until a reading's error is asked for, so a fit pays nothing for it.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pdsl import defaults
from pdsl.fields.base import Field, Floats
from pdsl.language.errors import PdslError
from pdsl.language.experiments import at_values
from pdsl.language.statement import Statement
from pdsl.numerics.threads import one_blas_thread
from pdsl.results.fit import FitResult, Profile
from pdsl.results.solution import Solution
from pdsl.solvers import reformulation
from pdsl.solvers.base import OutOfTime
from pdsl.solvers.discretisation.parameter_derivatives import Values, columns_of, flattened, size_of
from pdsl.solvers.inverse.black_box import Solved
from pdsl.solvers.methods import choose
from pdsl.solvers.settings import make_task
from pdsl.solvers.solving import solve

_RANDOM_SUMS = 24  # which give a standard error to about 15%
# A step must be short enough for the solution to be linear, and long enough to stand out from the solver's error.
_SHARE_OF_AN_UNKNOWN = 0.03  # of its size, by which a step may change it
_SHARE_OF_THE_READINGS = 0.01  # of their size, by which a step may change the fitted values


def with_perturbations(solution: Solution) -> Solution:
    """The solution, able to carry the errors of its fit into its readings, and to trace its profiles.

    One without a fit is returned as it is.
    """
    if solution.fit is None:
        return solution
    tol = solution.report.tol
    fit = replace(solution.fit, tracer=partial(_profiles, solution.statement, solution.fit, tol))
    return replace(solution, fit=fit, perturbations=_Perturbations(solution.statement, solution.fit, tol))


def _profiles(statement: Statement, fit: FitResult, tol: float, names: Sequence[str]) -> dict[str, Profile]:
    from pdsl.solvers.inverse.profile_curves import traced_profiles  # which fits again, and so imports this module

    return traced_profiles(statement, fit, tol, names)


@dataclass(frozen=True, eq=False)
class _PerturbedProblem:
    """The problem with its unknowns moved by `step` standard errors along one direction."""

    stated: Statement
    step: float
    tol: float

    @property
    def statement(self) -> Statement:
        """A mode's holds its eigenvalue, and a moving domain is that which was swept, so those need a solve."""
        return self._solved.statement if reformulation.is_needed(self.stated) and self._solved else self.stated

    def fields(self) -> Mapping[str, Field] | None:
        return self._solved.fields if self._solved else None

    @cached_property
    def _solved(self) -> Solved | None:
        """Its solution, or None if none is found. Only a difference is wanted, so it need not be checked."""
        with suppress(PdslError, OutOfTime), one_blas_thread(), np.errstate(all="ignore"):
            solver = choose(self.stated, defaults.METHOD)
            tol = min(self.tol, solver.default_tol(self.stated))  # about a hundredth of what a step changes
            task = make_task(tol, defaults.SEED, defaults.MAX_SECONDS, defaults.DEVICE)
            if fields := solver.unchecked_fields(self.stated, task):
                return Solved(self.stated, fields)
            solution = solve(self.stated, solver, tol=tol)
            return Solved(solution.statement, solution.fields)
        return None


@dataclass(frozen=True, eq=False)
class _Perturbations:
    """Called, it gives for each direction the problems on either side of the estimates that the ranges allow."""

    statement: Statement
    fit: FitResult
    tol: float

    def __call__(self) -> Sequence[Sequence[_PerturbedProblem]]:
        return self._problems

    @cached_property
    def _problems(self) -> list[list[_PerturbedProblem]]:
        return [self._sides(direction) for direction in _directions(self.fit) if direction.any()]

    @cached_property
    def _estimates(self) -> Values:
        constants = {name: estimate.value for name, estimate in self.fit.parameters.items()}
        return constants | {name: self.statement.expansions[name] for name in self.statement.functions}

    def _sides(self, direction: Floats) -> list[_PerturbedProblem]:
        """The problems a step back and a step forward along a direction, but for one that cannot be stated."""
        unknowns = self.statement.unknowns
        length = _step_for_readings(self.fit)
        for name, rows in columns_of(self._estimates).items():
            if change := float(np.linalg.norm(direction[rows])):
                length = min(length, _SHARE_OF_AN_UNKNOWN * size_of(unknowns[name], self._estimates[name]) / change)
        sides = []
        for step in (-length, length):
            values = _moved(self._estimates, step * direction)
            if all(unknowns[name].lower <= values[name] <= unknowns[name].upper for name in self.fit.parameters):
                with suppress(PdslError):
                    sides.append(_PerturbedProblem(at_values(self.statement, values), step, self.tol))
        return sides


def _directions(fit: FitResult) -> Floats:
    """In rows, independent changes of all the unknowns by one standard error, whose variances add up to theirs.

    `fit.root` times its transpose is the covariance, with the constants first and then the functions' coefficients.
    """
    # In a triangular root only the first rows move the constants, so those are exact whatever becomes of the rest.
    rows = np.asarray(np.linalg.qr(fit.root.T, mode="r"))
    exact, rest = np.split(rows, [len(fit.parameters)])
    if len(rest) <= _RANDOM_SUMS:
        return rows
    signs = np.random.default_rng(defaults.SEED).choice([-1.0, 1.0], (_RANDOM_SUMS, len(rest)))
    return np.vstack([exact, signs @ rest / np.sqrt(_RANDOM_SUMS)])


def _step_for_readings(fit: FitResult) -> float:
    """The standard errors that change the fitted values by their allowed share, and one at least.

    One standard error changes them by a norm of one, when each is counted in its own deviation.
    """
    spreads = [(column.fitted - np.nanmean(column.fitted)) / column.deviations for column in fit.columns.values()]
    return max(1.0, _SHARE_OF_THE_READINGS * float(np.sqrt(np.nansum(np.square(spreads)))))


def _moved(values: Values, change: Floats) -> dict[str, Any]:
    """The unknowns by name, after a change of the vector of constants and coefficients."""
    vector = flattened(values) + change
    return {
        name: values[name].with_coefficients(vector[rows]) if callable(values[name]) else vector[rows].item()
        for name, rows in columns_of(values).items()
    }
