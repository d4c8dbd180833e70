"""The end of a fit by a scheme that brings its own steps: from the search's coarse estimate to one with honest errors.

Each round takes the readings to first order, on the grid that meets tol, and fits that. No round compares the costs of
two solves, which ripples and jumps make rough. The same fit on a coarser grid shows how far the grid's error moves the
estimates. That is refined away where it is affordable, and what is left widens their errors.

A reading is a measured value. An `Iterate` is a position of the search with its prediction and cost. A tangent holds
the readings to first order. A checked solve is one whose error is estimated and audited.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.experiments import at_values
from pdsl.language.statement import Statement
from pdsl.results.solution import Solution
from pdsl.solvers.discretisation.observed_order import grid_convergence_factor
from pdsl.solvers.discretisation.parameter_derivatives import Values, flattened
from pdsl.solvers.inverse.black_box import Solved, readings_of
from pdsl.solvers.inverse.forward_error import ForwardCheck, ForwardError
from pdsl.solvers.inverse.forward_model import ForwardModel, JointModel, Prediction, Unsolvable
from pdsl.solvers.inverse.front_tangent import FrontTangent, TangentMaker
from pdsl.solvers.inverse.jump_likelihood import rows_for_jumps
from pdsl.solvers.inverse.scheme_model import SchemeModel
from pdsl.solvers.inverse.scoring import InverseProblem, Iterate, fisher_scoring

_COARSER = 3.0  # times the fine grid's cells, those of the coarse one
_MOST_ROUNDS = 10
# Standard errors, by which the last round may move the estimates: beyond its tangent's brackets, and within them,
# where slopes that are good to a few per cent leave a tenth of one.
_SETTLED = (0.3, 4.0)
_SHIFT = 0.5  # standard errors, by which the grid's error may move the estimates. It widens them by 12%.
_BESIDE_NOISE = 0.5  # of the noise, for that error at the readings, which then inflates the noise as much
_MOST_WORK = 16  # times that of the grid which meets tol
_EXPLAINED = 3.0  # times the estimated error at the readings, by which a checked solve may differ there
_RIVALS = 2  # other minima of the search that are settled too,
_RIVAL_COST = 8.0  # if their cost is within four standard errors of the best,
_APART = 5.0  # and they are so many brackets away: nearer ones are ripples of the coarse grid


class TangentModel(ForwardModel):
    """The readings by one tangent. Beyond its reach they come from a new one, if there is a way to `make` that."""

    precision = SchemeModel.precision

    def __init__(self, tangent: FrontTangent, make: Callable[[Values], FrontTangent] | None = None) -> None:
        self._tangents = [tangent]
        self._make = make

    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        if self._make and not any(tangent.reaches(values) for tangent in self._tangents):
            self._tangents.append(self._make(values))
        tangent = next((own for own in self._tangents if own.reaches(values)), self._tangents[0])
        fitted = tangent.fitted + tangent.jacobian @ (flattened(values) - flattened(tangent.values))
        return Prediction(values, fitted, lambda: tangent.jacobian)

    def tighten(self, factor: float) -> None:
        """Its grids have been chosen already."""


class SchemeFit:
    """Settles one minimum of the search. `best` is then the fit, and `error` what the grid's error does to it."""

    def __init__(self, found: Iterate) -> None:
        """`found` is the end of a search whose experiments each have a `SchemeModel`. Raises Unsolvable."""
        self._problem = problem = found.problem
        parts = problem.model.models if isinstance(problem.model, JointModel) else [problem.model]
        self._makers = []
        self._factor = 0.0  # takes the difference between the two grids to the error of the fine one
        for model in parts:
            assert isinstance(model, SchemeModel)
            passes = model.refined_to(at_values(model.experiment.statement, found.prediction.values), problem.task.tol)
            maker = TangentMaker(model, passes.scheme, passes.scheme.refined_by(1 / _COARSER, {}))
            self._makers.append(maker)
            self._factor = max(self._factor, grid_convergence_factor(maker.ratio, passes.estimator.order))
        self._settle(found.position)
        self._first_error = self.error.relative
        growth = 2 ** (len(problem.likelihood.experiments[0].statement.space) + 1)  # of the work, as cells are halved
        for _ in range(int(np.log2(_MOST_WORK) // np.log2(growth))):
            is_exact = self.best.likelihood.is_exact(self.best.prediction.fitted, self.best.dof)
            if is_exact or (self.error.shift <= _SHIFT and self.error.excess <= _BESIDE_NOISE):
                break
            self._makers = [
                TangentMaker(own.model, own.fine.refined_by(2, {}), own.coarse.refined_by(2, {}))
                for own in self._makers
            ]
            self._settle(self.best.position)

    def _tangent_at(self, values: Values) -> FrontTangent:
        return FrontTangent.joined([maker.at(values) for maker in self._makers])

    def _settle(self, position: Floats) -> None:
        """Fits tangents until the estimates stay put. Sets `best` and `error`."""
        space, likelihood = self._problem.space, self._problem.likelihood
        for _ in range(_MOST_ROUNDS):
            anchor = position
            self.tangent = tangent = self._tangent_at(space.values(anchor))
            end = self._fitted(tangent, anchor)
            is_near = tangent.reaches(end.prediction.values)
            if is_settled := _standard_errors(end, anchor) <= _SETTLED[is_near]:
                break
            position = anchor + (end.position - anchor) / max(1.0, np.abs((end.position - anchor) / space.scales).max())
        if not is_settled:
            raise Unsolvable("its estimates do not settle on a fine grid")
        shift = self._factor * _standard_errors(end, self._fitted(tangent.on_the_coarse_grid(), anchor).position)
        # Readings that are still on the wrong side of a jump now show in the residuals.
        problem = replace(end.problem, model=TangentModel(tangent, self._tangent_at))
        self.best = _scored(problem, end.position, end.dof)
        errors = self._factor * (tangent.fitted - tangent.coarser)
        beside_noise = _rms(errors * self.best.weights)
        self.error = ForwardError(shift, beside_noise, _rms(errors / likelihood.spreads[likelihood.column]))

    def _fitted(self, tangent: FrontTangent, anchor: Floats) -> Iterate:
        """The best fit by a tangent that was made at the position `anchor`, with what the sides of jumps tell."""
        model = TangentModel(tangent.on_their_own_sides(self._problem.likelihood.readings))
        problem = replace(self._problem, model=model)
        smooth = Iterate(problem, anchor, model.predict(tangent.values), problem.space.constant_count, False)
        return _scored(replace(problem, further_rows=rows_for_jumps(smooth, tangent.sided)), anchor)

    def check(self, best: Iterate, solve: Callable[[Statement, float], list[Solution]], tol: float) -> ForwardCheck:
        """The fit with checked solves at its estimates, which must agree with it at the readings that no jump is near.

        `best` is this fit, perhaps under another model of the noise.
        """
        likelihood, values = self._problem.likelihood, best.prediction.values
        experiments = likelihood.experiments
        solutions = [solve(at_values(experiment.statement, values), tol)[0] for experiment in experiments]
        checked = [readings_of(each, [Solved(own.statement, own.fields)]) for each, own in zip(experiments, solutions)]
        gaps = np.concatenate(checked) - self.best.problem.model.predict(values).fitted
        relative = _rms(gaps / likelihood.spreads[likelihood.column] * self.tangent.is_clear)
        excess = relative / (_EXPLAINED * self._first_error + tol)
        if not likelihood.adjustable.all():  # a noise that is estimated takes in the grid's error
            excess = max(excess, self.error.excess)
        return ForwardCheck(best, solutions, tol, self.error._replace(excess=excess))


def settled_minima(best: Iterate, others: Sequence[Iterate]) -> list[SchemeFit]:
    """The search's best fit and any close rivals, each settled, in order of cost."""
    fits = [SchemeFit(best)]
    for other in sorted(others, key=lambda other: other.cost)[:_RIVALS]:
        is_apart = not any(fit.tangent.reaches(other.prediction.values, _APART) for fit in fits)
        if other.converged and other.cost < best.cost + _RIVAL_COST and is_apart:
            with suppress(Unsolvable):
                fits.append(SchemeFit(other))
    return sorted(fits, key=lambda fit: fit.best.cost)


def _standard_errors(fit: Iterate, position: Floats) -> float:
    """How far a position is from the fit's. A function's band is read point by point, so its mean shift counts."""
    return fit.distance(position) / (max(fit.dof, 1.0) ** 0.5 if fit.problem.space.expansions else 1.0)


def _scored(problem: InverseProblem, position: Floats, dof: float | None = None) -> Iterate:
    return fisher_scoring(problem, position, problem.model.predict(problem.space.values(position)), dof=dof)


def _rms(values: Floats) -> float:
    return float(np.sqrt(np.mean(np.square(values))))
