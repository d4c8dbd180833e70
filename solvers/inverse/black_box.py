"""A forward model from whole checked solves and their central differences, which needs nothing of the method.

It serves where no frozen mesh is differentiable, as when an unknown moves a boundary or a jump. Each solve then has a
mesh of its own, so their errors do not cancel. A difference over the cube root of that error is the most accurate:
Gill, Murray and Wright, Practical Optimization (Academic Press, 1981), chapter 8.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from pdsl.compiler.evaluation import defined, evaluate
from pdsl.fields.base import Floats
from pdsl.language.errors import IdentifiabilityError, PdslError
from pdsl.language.experiments import Experiment, at_values
from pdsl.language.scope import Scope
from pdsl.language.statement import NEARNESS, Statement
from pdsl.results.points import listing
from pdsl.results.solution import Solution
from pdsl.solvers.discretisation.parameter_derivatives import Values, brackets, flattened
from pdsl.solvers.inverse.forward_model import ForwardModel, Prediction, Unsolvable, jacobians_agree

CheckedSolve = Callable[[Statement, float], Solution]  # to a tolerance

_LEAST_TOL = 1e-10
_STEP = 0.3  # of an unknown's size, times the cube root of tol, which most solves beat by far
_BELOW_THE_MISFIT = 0.01  # so that the error of a solve cannot be mistaken for a change of the cost
# The second difference over the first, both across one bracket. Where it is smaller, neither the solves' errors nor
# the curvature can spoil the first by more than about half as much.
_SMOOTH = 0.06
_FOR_THE_JACOBIAN = 10.0  # the tightening by which a doubtful Jacobian is tested
_JACOBIAN_TESTS = 3


@dataclass(frozen=True)
class BlackBoxState:
    tol: float
    doubtful: list[str] = field(default_factory=list)  # the unknowns whose differences turn out not to be smooth


class BlackBoxModel(ForwardModel):
    """It starts at `tol`, and goes down to `cheap_tol` by itself if the readings are met that closely."""

    precision = 1e-3

    def __init__(self, experiment: Experiment, solve: CheckedSolve, tol: float, cheap_tol: float) -> None:
        self.experiment = experiment
        self.solve = solve
        self.tol = tol
        self.cheap_tol = cheap_tol

    def tighten(self, factor: float) -> None:
        self.tol = max(self.tol / factor, _LEAST_TOL)

    def keep_error_below(self, misfit: float) -> None:
        if self.tol > max(_BELOW_THE_MISFIT * misfit, self.cheap_tol):
            decade = 10 ** np.floor(np.log10(_BELOW_THE_MISFIT * misfit))  # so that it seldom has to solve again
            self.tol = max(float(decade), self.cheap_tol)

    def adapted(self, prediction: Prediction) -> Prediction:
        return prediction if prediction.state.tol == self.tol else self.predict(prediction.values)

    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        state = BlackBoxState(self.tol)
        fitted = self._readings(values, state.tol)
        return Prediction(values, fitted, partial(self._differences, values, fitted, state), state)

    def with_accurate_jacobian(self, prediction: Prediction) -> Prediction:
        """Tightens until the differences are smooth, or stop changing. Raises IdentifiabilityError if they do not."""
        for _ in range(_JACOBIAN_TESTS):
            if not _doubtful(prediction):
                return prediction
            self.tighten(_FOR_THE_JACOBIAN)
            try:
                finer = self.predict(prediction.values)
                if jacobians_agree(finer, prediction):
                    return finer
            except Unsolvable:
                break
            prediction = finer
        if names := _doubtful(prediction):
            raise IdentifiabilityError(
                f"the data cannot determine {listing(names)}: the effect on the readings is lost in the solver's "
                "error. Give a value under 'parameters', or measure something that depends on it more strongly."
            )
        return prediction

    def _readings(self, values: Values, tol: float) -> Floats:
        try:
            statement = at_values(self.experiment.statement, values)
            check_inside(self.experiment, statement)
            return readings_of(self.experiment, self.solve(statement, tol))
        except PdslError as failure:
            raise Unsolvable(str(failure).rstrip(".")) from None

    def _differences(self, values: Values, fitted: Floats, state: BlackBoxState) -> Floats:
        """The Jacobian. The unknowns for which it is doubtful are noted in the state."""
        columns = []
        for name in values:
            unknown = self.experiment.statement.unknowns[name]
            for bracket in brackets(unknown, values, _STEP * state.tol ** (1 / 3)):
                above = self._readings(bracket.above, state.tol)
                if unknown.of:  # its many coefficients get only one solve each
                    columns.append((above - fitted) / (bracket.width / 2))
                    continue
                change = above - self._readings(bracket.below, state.tol)
                columns.append(change / bracket.width)
                share_above = (flattened(bracket.above) - flattened(values)).sum() / bracket.width
                second_difference = 2 * (above - share_above * change - fitted)
                if np.linalg.norm(second_difference) > _SMOOTH * np.linalg.norm(change):
                    state.doubtful.append(name)
        return np.column_stack(columns)


def _doubtful(prediction: Prediction) -> list[str]:
    """The unknowns whose differences are not smooth, which is known only once they have been taken."""
    return list(prediction.state.doubtful) if prediction.jacobian.size else []


def _expression(experiment: Experiment, statement: Statement, index: int) -> object:
    """An observed expression in the statement at some values, which it holds as numbers if they set a place."""
    observed = experiment.observed[index]
    return Scope(statement.source).expression(observed.name) if statement.placing else observed.expression


def check_inside(experiment: Experiment, statement: Statement) -> None:
    """Raises ProblemError, with its row, for a reading outside the domain that the statement has."""
    assert statement.data
    for index, observed in enumerate(experiment.observed):
        inside = defined(statement, _expression(experiment, statement, index), observed.points)
        outside = ~np.broadcast_to(inside, len(observed.rows))
        for name, places in observed.points.items():
            outside |= np.abs(places - np.clip(places, *statement.domain[name])) > NEARNESS * statement.length(name)
        if outside.any():
            raise statement.data.fault("this reading lies outside the domain.", observed.rows[outside.argmax()])


def readings_of(experiment: Experiment, solution: Solution) -> Floats:
    """What the solution says that the experiment's readings are."""
    statement = solution.statement
    parts = []
    for index, observed in enumerate(experiment.observed):
        values = evaluate(statement, _expression(experiment, statement, index), solution.fields, observed.points)
        parts.append(np.broadcast_to(values, len(observed.rows)))
    return np.concatenate(parts)
