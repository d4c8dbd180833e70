"""A forward model from checked solves and their differences, for what a frozen grid cannot differentiate."""

from collections.abc import Callable

import numpy as np

from pdsl.compiler.evaluation import defined, evaluate
from pdsl.fields.base import Floats
from pdsl.language.errors import PdslError
from pdsl.language.experiments import Experiment, at_values
from pdsl.language.scope import Scope
from pdsl.language.statement import NEARNESS, Statement
from pdsl.results.solution import Solution
from pdsl.solvers.inverse.forward_model import ForwardModel, Prediction, Unsolvable, Values, central_difference, size_of

Forward = Callable[[Statement, float], Solution]  # a checked solve to a tolerance

_LEAST_TOL = 1e-10


def readings_of(experiment: Experiment, solution: Solution) -> Floats:
    """What the solution says that the experiment's readings are."""
    statement, parts = solution.statement, []
    for observed in experiment.observed:
        expression = Scope(statement.source).expression(observed.name) if statement.placing else observed.expression
        outside = ~np.broadcast_to(defined(statement, expression, observed.points), len(observed.rows))
        for name, places in observed.points.items():
            outside |= np.abs(places - np.clip(places, *statement.domain[name])) > NEARNESS * statement.length(name)
        if outside.any():
            assert statement.data
            raise statement.data.fault("this reading lies outside the domain.", observed.rows[outside.argmax()])
        parts.append(np.broadcast_to(evaluate(statement, expression, solution.fields, observed.points), outside.shape))
    return np.concatenate(parts)


class BlackBoxModel(ForwardModel):
    precision = 1e-3

    def __init__(self, experiment: Experiment, forward: Forward, tol: float) -> None:
        self.experiment, self.forward, self.tol = experiment, forward, tol

    def tighten(self, factor: float) -> None:
        self.tol = max(self.tol / factor, _LEAST_TOL)

    def adapted(self, prediction: Prediction) -> Prediction:
        return prediction if prediction.state == self.tol else self.predict(prediction.values)

    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        fitted = self._readings(values)
        return Prediction(values, fitted, lambda: self._differences(values, fitted), self.tol)

    def _readings(self, values: Values) -> Floats:
        try:
            return readings_of(self.experiment, self.forward(at_values(self.experiment.statement, values), self.tol))
        except PdslError as failure:
            raise Unsolvable(str(failure).rstrip(".")) from None

    def _differences(self, values: Values, fitted: Floats) -> Floats:
        columns, share = [], 0.3 * self.tol ** (1 / 3)
        for name, value in values.items():
            unknown = self.experiment.statement.unknowns[name]
            if unknown.of:
                flat, step = value.coefficients.ravel(), share * size_of(unknown, value)
                moved = (value.with_coefficients(flat + change) for change in step * np.eye(len(flat)))
                columns += [(self._readings({**values, name: other}) - fitted) / step for other in moved]
            else:
                columns.append(central_difference(self._readings, values, unknown, share))
        return np.column_stack(columns)
