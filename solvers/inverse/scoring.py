"""Fisher scoring: Gauss-Newton on the negative logarithm of the posterior, within the ranges.

It is iteratively reweighted least squares, with the weights of `Likelihood.weighted_residuals`: Green, Iteratively
reweighted least squares for maximum likelihood estimation, Journal of the Royal Statistical Society B 46 (1984).
Where that crawls, the curvature that large residuals add is learnt from the steps, by `secant_update`.

A position is a vector of search coordinates: the unknown constants, then the coefficients of each unknown function's
series, or expansion. The cost is the negative log posterior. A reading is a measured value, and a prediction holds the
model's value for each. A deviation is a standard deviation, and `prior_weights` are the reciprocals of the
coefficients' prior ones. A bold step (`space.scales`) is the largest reasonable change of a coordinate, and the unit of
the trust region's radius.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pdsl.fields.base import Floats
from pdsl.numerics.gauss_newton import (
    BoundedLeastSquares,
    Flags,
    Members,
    TrialSteps,
    gauss_newton,
    secant_update,
    triangular,
)
from pdsl.solvers.base import Task
from pdsl.solvers.inverse.empirical_bayes import EmpiricalBayes
from pdsl.solvers.inverse.forward_model import ForwardModel, Prediction, Unsolvable
from pdsl.solvers.inverse.likelihood import Likelihood
from pdsl.solvers.inverse.parameter_space import ParameterSpace

# Decreases of the cost. A step of s standard errors gains s²/2.
_SETTLED = 1e-4  # 0.014 standard errors
_SETTLED_PER_COEFFICIENT = 2e-3  # a function's prior is chosen anew at each step, so it never settles as well
_FUTILE = 0.01  # of what is settled: a trust region that allows no more has met the model's own error
_CONVERGED = 0.1  # half a standard error: an iteration that stops further off has not found the minimum
_CRAWLING = 1.0  # steps that gain less are near a minimum, where secants show the curvature that the residuals add
_DOUBT = 10.0  # times the gain that is left under that curvature, which a few steps have shown only roughly
_BELIEVED_RADIUS = 1.0  # bold steps

_PRIOR_UPDATES = 25  # steps, after which the priors are fixed, since two of them can take turns for ever
_PRECISION_MARGIN = 10.0  # steps follow directions this much weaker than those that count as determined
_CHUNK_VALUES = 200_000  # of the Jacobian, which are factored at once and fit in the cache
_LEAST_CHUNK_ROWS = 8  # for each unknown, so that the triangle carried along is a small part of the work


@dataclass(frozen=True)
class InverseProblem:
    """Everything that defines the cost of a position."""

    model: ForwardModel
    space: ParameterSpace
    likelihood: Likelihood
    priors: EmpiricalBayes
    task: Task
    further_rows: Floats | None = None  # [A, b], which add |A values - b|^2 / 2 to the cost


class Iterate:
    """One position with its prediction, and the Gauss-Newton model of the cost around it.

    A step changes the cost as it does half the squares of `reduced_jacobian @ step + reduced_residual` and of
    `prior_weights * (position + step)`. `assumed_dof` are the degrees of freedom that the unknowns are taken to use up
    when the noise is estimated.
    """

    def __init__(
        self, problem: InverseProblem, position: Floats, prediction: Prediction, assumed_dof: float, update_priors: bool
    ) -> None:
        """Weights the residuals and factorises the Jacobian. Raises Unsolvable if either is not finite.

        With `update_priors`, the smoothness priors of the unknown functions are first chosen again, from this
        linearisation.
        """
        self.problem = problem
        self.position = position
        self.prediction = prediction
        self.assumed_dof = assumed_dof
        self.likelihood = problem.likelihood.at(prediction.values)
        weights, residuals = self.likelihood.weighted_residuals(prediction.fitted, assumed_dof)
        self.weights = weights / self.likelihood.widening
        self.residuals = residuals / self.likelihood.widening
        self.reduced_jacobian, self.reduced_residual = self.reduced(self.residuals, self._further_rows[:, -1])
        if not (np.isfinite(self.reduced_jacobian).all() and np.isfinite(self.reduced_residual).all()):
            raise Unsolvable("the noise is zero at a reading")
        if update_priors and problem.space.expansions:
            problem.priors.update(self.reduced_jacobian, self.reduced_jacobian @ position - self.reduced_residual)
        self.prior_weights = problem.priors.weights
        self.cost = self.cost_at(position, prediction)
        self.converged = False

    @cached_property
    def _prior_rows(self) -> Floats:
        """Rows [A, b] for what is known of the unknowns beside the readings' values, such as a constant's `prior`."""
        space, given = self.problem.space, self.problem.further_rows
        stated = {index: unknown.prior for index, unknown in enumerate(space.constants) if unknown.prior}
        rows = np.zeros((len(stated), space.size + 1))
        for row, (index, (mean, sd)) in enumerate(stated.items()):
            rows[row, [index, -1]] = 1 / sd, mean / sd
        return rows if given is None else np.vstack([rows, given])

    def _off_priors(self, position: Floats) -> Floats:
        """How many of their deviations those rows are from being met."""
        rows = self._prior_rows
        return rows[:, :-1] @ self.problem.space.natural(position) - rows[:, -1] if len(rows) else np.zeros(0)

    @cached_property
    def _further_rows(self) -> Floats:
        """The rows of least squares beside the readings', each with its residual last.

        A constant's stated prior is one, as a direct reading of it would be. Unknowns in the noise add some.
        """
        rows = np.column_stack([self._prior_rows[:, :-1], self._off_priors(self.position)])
        if not self.likelihood.unknowns:
            return rows
        return np.vstack([rows, self.likelihood.rows_of_noise(self.prediction) / self.likelihood.widening])

    def reduced(self, residuals: Floats, further_residuals: Floats | float = 0.0) -> tuple[Floats, Floats]:
        """R and Qᵀ residuals, where QR is the weighted Jacobian by the search coordinates. Q is never stored."""
        size = len(self.position)
        chunk = max(_CHUNK_VALUES // size, _LEAST_CHUNK_ROWS * size)
        jacobian, weights = self.prediction.jacobian, self.weights
        decorrelated = self.likelihood.decorrelated
        if (independent := decorrelated(residuals)) is not residuals:  # correlated rows cannot be weighted in chunks
            jacobian, weights = decorrelated(jacobian * weights[:, None]), np.ones(len(weights))
        triangle = self._further_rows.copy()
        triangle[:, -1] = further_residuals
        for start in range(0, len(residuals), chunk):
            rows = slice(start, start + chunk)
            more = np.column_stack([jacobian[rows] * weights[rows, None], independent[rows]])
            triangle = triangular(np.vstack([triangle, more]))
        return triangle[:size, :-1] * self.problem.space.slopes(self.position), triangle[:size, -1]

    def cost_at(self, position: Floats, prediction: Prediction) -> float:
        """The cost of another position, under this iterate's priors."""
        penalty = np.square(self.prior_weights * position).sum() / 2 + np.square(self._off_priors(position)).sum() / 2
        cost = self.likelihood.at(prediction.values).cost(prediction.fitted, self.assumed_dof)
        return cost / self.likelihood.widening**2 + float(penalty)

    @cached_property
    def matrix(self) -> Floats:
        """The reduced Jacobian over the priors' rows. Its Gram matrix is the information."""
        return np.vstack([self.reduced_jacobian, np.diag(self.prior_weights)[self.prior_weights > 0]])

    @cached_property
    def _right(self) -> Floats:
        """The residual vector that goes with `matrix`: the model of the cost is |matrix @ step + this|² / 2."""
        return np.append(self.reduced_residual, (self.prior_weights * self.position)[self.prior_weights > 0])

    @cached_property
    def dof(self) -> float:
        """The effective degrees of freedom that the unknowns take from the readings: the trace of the hat matrix."""
        if not self.prior_weights.any():
            return float(len(self.position))
        return float(np.square(np.linalg.qr(self.matrix)[0][: len(self.reduced_jacobian)]).sum())

    def predicted_decrease(self, step: Floats) -> float:
        """The decrease of the cost that the Gauss-Newton model predicts for this step."""
        moved = self.matrix @ step
        return float(-moved @ (self._right + moved / 2))

    @property
    def greatest_decrease(self) -> float:
        """What an undamped step is predicted to gain."""
        return self._subproblem.greatest_decrease

    def step(self, radius: float) -> tuple[Floats, float]:
        """The best position within that many bold steps and within the ranges, and the length of the step."""
        step, length = self._subproblem.step(radius)
        return self.problem.space.clipped(self.position + step), length

    def distance(self, position: Floats) -> float:
        """The Mahalanobis distance to another position, which is in standard errors."""
        return float(np.linalg.norm(self.matrix @ (position - self.position)))

    def linear_change(self, natural_step: Floats) -> Floats:
        """The change of the weighted readings that the Jacobian predicts for a change of the unknowns."""
        return self.likelihood.decorrelated(self.prediction.jacobian @ natural_step * self.weights)

    def true_change(self, other: Prediction) -> Floats:
        """The change of the weighted readings from here to another prediction."""
        return self.likelihood.decorrelated((other.fitted - self.prediction.fitted) * self.weights)

    @cached_property
    def gradient(self) -> Floats:
        """The cost's derivatives by the search coordinates."""
        return np.asarray(self._right @ self.matrix)

    @cached_property
    def _subproblem(self) -> BoundedLeastSquares:
        return self.subproblem(np.zeros((0, len(self.position))))

    def subproblem(self, curvature: Floats) -> BoundedLeastSquares:
        """The trust-region subproblem here, which knows the coordinates that rest on a bound.

        The Gram matrix of the rows of `curvature` is added to the information.
        """
        space = self.problem.space
        # A coordinate that has no scale gets the step by which it alone could explain the residuals.
        norms = np.linalg.norm(self.matrix, axis=0)
        explaining = np.linalg.norm(self.residuals) / np.where(norms > 0, norms, 1)
        scales = np.where(np.isfinite(space.scales), space.scales, np.maximum(explaining, np.abs(self.position)))
        for name in space.expansions:
            scales[space.columns[name]] = scales[space.columns[name].start]
        precision = self.problem.model.precision / _PRECISION_MARGIN
        at_lower, at_upper = self.position <= space.lower, self.position >= space.upper
        matrix, right = np.vstack([self.matrix, curvature]), np.append(self._right, np.zeros(len(curvature)))
        return BoundedLeastSquares(matrix, right, scales, at_lower, at_upper, precision)


def fisher_scoring(
    problem: InverseProblem,
    position: Floats,
    prediction: Prediction,
    most_steps: int = 100,
    give_up: Callable[[Iterate], bool] = lambda iterate: False,
    dof: float | None = None,
    adapting: bool = True,
    enough: float = 0.0,
) -> Iterate:
    """Goes downhill until it has converged, is stuck, or should give up. Raises Unsolvable only at the start.

    Unless it is `adapting`, the model keeps the discretisation of `prediction` however poor that becomes.

    It returns the last iterate. `dof` is a first value for the degrees of freedom that the unknowns use up. It also
    stops once no more than `enough` is left to gain.
    """
    dof = float(problem.space.constant_count) if dof is None else dof
    scoring = _Scoring(Iterate(problem, position, prediction, dof, update_priors=True), give_up, adapting, enough)
    gauss_newton(scoring, np.ones(1), most_steps)
    end = scoring.current
    end.converged = end.greatest_decrease <= _CONVERGED * (1 + end.dof if problem.space.expansions else 1)
    return end


def is_on_a_plateau(iterate: Iterate) -> bool:
    """Whether no step over which the Gauss-Newton model can be believed would gain anything worth having.

    Where a constant hardly matters, an undamped step promises a gain from moving it absurdly far.
    """
    if iterate.problem.space.expansions:
        return False
    position, _ = iterate.step(_BELIEVED_RADIUS)
    return 0 <= iterate.predicted_decrease(position - iterate.position) <= _CONVERGED


class _Scoring:
    """One fit, as the batch of one that `gauss_newton` drives. So `members`, which picks fits, is not used."""

    def __init__(self, start: Iterate, give_up: Callable[[Iterate], bool], adapting: bool, enough: float) -> None:
        """`give_up` may end the descent at any iterate. With `adapting`, the model may change its mesh and steps."""
        self.current = start
        self._problem = start.problem
        self._give_up = give_up
        self._adapting = adapting
        self._enough = enough
        self._curvature = np.zeros((0, len(start.position)))  # rows for what the information lacks of the Hessian
        self._steps = 0
        self._trial_position = start.position
        self._trial = start.prediction

    def propose(self, members: Members, radii: Floats) -> TrialSteps:
        """Chooses a trial step within the radius. Returns its length, its predicted gain, and whether to go on."""
        self._problem.task.tick(f"fitting, step {self._steps + 1}")
        current = self.current
        settled = _SETTLED + (_SETTLED_PER_COEFFICIENT * current.dof if self._problem.space.expansions else 0)
        self._trial_position, length = current.step(radii[0])
        left = current.greatest_decrease
        if len(self._curvature):
            subproblem = current.subproblem(self._curvature)
            step, length = subproblem.step(radii[0])
            self._trial_position = self._problem.space.clipped(current.position + step)
            left = min(left, _DOUBT * subproblem.greatest_decrease)
        step = self._trial_position - current.position
        predicted = current.predicted_decrease(step) - np.square(self._curvature @ step).sum() / 2
        finished = left <= max(settled, self._enough) or 0 < predicted < _FUTILE * settled or self._give_up(current)
        return TrialSteps(np.array([length]), np.array([predicted]), np.array([not finished]))

    def decrease(self, members: Members) -> Floats:
        """Solves at the trial position, and returns the true decrease of the cost, or minus infinity if that fails."""
        values = self._problem.space.values(self._trial_position)
        try:
            self._trial = self._problem.model.predict(values, self.current.prediction)
        except Unsolvable:
            return np.array([-np.inf])
        return np.array([self.current.cost - self.current.cost_at(self._trial_position, self._trial)])

    def accept(self, members: Members) -> Flags:
        """Moves to the trial position, on a better discretisation if it needs one. Returns whether that succeeded."""
        problem = self._problem
        problem.model.keep_error_below(problem.likelihood.closeness(self._trial.fitted))
        try:
            prediction = problem.model.adapted(self._trial) if self._adapting else self._trial
            update_priors = self._steps < _PRIOR_UPDATES
            moved = Iterate(problem, self._trial_position, prediction, self.current.dof, update_priors)
        except Unsolvable:
            return np.array([False])
        if problem.space.expansions or self.current.cost - moved.cost > _CRAWLING:
            self._curvature = self._curvature[:0]
        else:
            step = moved.position - self.current.position
            unexplained = moved.gradient - self.current.gradient - (moved.matrix @ step) @ moved.matrix
            self._curvature = secant_update(self._curvature, step, unexplained)
        self.current = moved
        self._steps += 1
        return np.array([True])
