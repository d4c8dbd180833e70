"""A forward model from whole solves and their differences, which needs nothing of the method.

It serves where no frozen mesh is differentiable, as when an unknown moves a boundary or a jump. Each solve then has a
mesh of its own, so their errors do not cancel. A central difference over the cube root of that error is the most
accurate: Gill, Murray and Wright, Practical Optimization (Academic Press, 1981), chapter 8.

A reading is a measured value, which the model predicts from the `values` of the unknowns. A checked solve is one whose
error is estimated and audited. A bracket is the values with one constant or coefficient moved down and up.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pdsl.compiler.evaluation import defined, evaluate
from pdsl.fields.base import Field, Floats
from pdsl.language.errors import IdentifiabilityError, PdslError
from pdsl.language.experiments import Experiment, at_values
from pdsl.language.scope import Scope
from pdsl.language.statement import NEARNESS, Statement
from pdsl.results.points import listing
from pdsl.solvers.discretisation.parameter_derivatives import Bracket, Values, brackets, flattened
from pdsl.solvers.inverse.forward_model import ForwardModel, Prediction, Unsolvable, jacobians_agree


class Solved(NamedTuple):
    """A solution's fields, with the statement that they are read in. That of a mode holds its eigenvalue."""

    statement: Statement
    fields: Mapping[str, Field]


# To a tolerance, and whether the answer must be checked. It gives one solution, or all the modes that were measured.
Solve = Callable[[Statement, float, bool], Sequence[Solved]]

_LEAST_TOL = 1e-10
_STEP = 0.3  # of an unknown's size, times the cube root of tol, which most solves beat by far
_BELOW_THE_MISFIT = 0.01  # so that the error of a solve cannot be mistaken for a change of the cost
# The second difference over the first, both across one bracket. Where it is smaller, neither the solves' errors nor
# the curvature can spoil the first by more than about half as much.
_SMOOTH = 0.06
_FOR_THE_JACOBIAN = 10.0  # the tightening by which a doubtful Jacobian is tested
_JACOBIAN_TESTS = 3


@dataclass(frozen=True)
class _Accuracy:
    """What the solves and the differences of a prediction are held to."""

    tol: float
    checked: bool = False  # whether each solve is checked, which takes several times as long
    central: bool = False  # or else the differences are one-sided, which only has to point the way


@dataclass(frozen=True)
class DifferenceTrials:
    """The state of a prediction: the solves at and around its values, which are kept so that none is repeated."""

    accuracy: _Accuracy
    readings: dict[bytes, Floats] = field(default_factory=dict)  # of the solves so far, by their values
    doubtful: list[str] = field(default_factory=list)  # the unknowns whose central differences are not smooth


class BlackBoxModel(ForwardModel):
    """Predicts one experiment's readings by a whole solve, and their Jacobian by finite differences.

    Its solves start at `tol`, and go down to `cheap_tol` by themselves if the readings are met that closely.
    """

    # The relative accuracy of its Jacobian. A combination of unknowns with less effect counts as having none.
    precision = 1e-3

    def __init__(self, experiment: Experiment, solve: Solve, tol: float, cheap_tol: float) -> None:
        """`experiment` has the problem and its observed columns, and `solve` solves it at trial values."""
        self.experiment = experiment
        self.solve = solve
        self.accuracy = _Accuracy(tol)
        self.cheap_tol = cheap_tol

    def tighten(self, factor: float) -> None:
        """Divides the solves' tolerance by `factor`. Since they were found wanting, all are checked from now on."""
        self.accuracy = replace(self.accuracy, tol=max(self.accuracy.tol / factor, _LEAST_TOL), checked=True)

    def keep_error_below(self, misfit: float) -> None:
        """Lowers the tolerance, as far as `cheap_tol`, to well below `misfit`, the relative size of the residuals."""
        if self.accuracy.tol > max(_BELOW_THE_MISFIT * misfit, self.cheap_tol):
            decade = 10 ** np.floor(np.log10(_BELOW_THE_MISFIT * misfit))  # so that it seldom has to solve again
            self.accuracy = replace(self.accuracy, tol=max(float(decade), self.cheap_tol))

    def adapted(self, prediction: Prediction) -> Prediction:
        """The prediction itself if it was made at the present accuracy, and otherwise one that is solved again."""
        return prediction if prediction.state.accuracy == self.accuracy else self.predict(prediction.values)

    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        """The readings from a new solve at these values. `near` is of no use, since no mesh is kept."""
        return self._prediction(values, DifferenceTrials(self.accuracy))

    def with_accurate_jacobian(self, prediction: Prediction) -> Prediction:
        """The prediction at the same values, with central differences that are fit for standard errors.

        It tightens the solves until the differences are smooth or stop changing, or else raises IdentifiabilityError.
        """
        self.accuracy = replace(self.accuracy, central=True)
        earlier: DifferenceTrials = prediction.state
        central = DifferenceTrials(replace(earlier.accuracy, central=True), earlier.readings)
        prediction = self._prediction(prediction.values, central)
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

    def _prediction(self, values: Values, trials: DifferenceTrials) -> Prediction:
        return Prediction(values, self._readings(values, trials), partial(self._jacobian, values, trials), trials)

    def _readings(self, values: Values, trials: DifferenceTrials) -> Floats:
        """The predicted readings at these values, from `trials` or else from a new solve. Raises Unsolvable."""
        key = flattened(values).tobytes()
        if key not in trials.readings:
            try:
                statement = at_values(self.experiment.statement, values)
                check_inside(self.experiment, statement)
                solved = self.solve(statement, trials.accuracy.tol, trials.accuracy.checked)
                trials.readings[key] = readings_of(self.experiment, solved)
            except PdslError as failure:
                raise Unsolvable(str(failure).rstrip(".")) from None
        return trials.readings[key]

    def _jacobian(self, values: Values, trials: DifferenceTrials) -> Floats:
        """The difference quotients of the readings, as (readings, constants and coefficients).

        An unknown whose forward and backward quotients disagree is added to `trials.doubtful`.
        """
        columns = []
        for name in values:
            unknown = self.experiment.statement.unknowns[name]
            for bracket in brackets(unknown, values, _STEP * trials.accuracy.tol ** (1 / 3)):
                # A function's many coefficients get only one solve each.
                slopes = self._slopes(values, bracket, trials, both=trials.accuracy.central and not unknown.of)
                columns.append(np.mean(slopes, axis=0))
                if np.linalg.norm(slopes[0] - slopes[-1]) > 2 * _SMOOTH * np.linalg.norm(columns[-1]):
                    trials.doubtful.append(name)
        return np.column_stack(columns)

    def _slopes(self, values: Values, bracket: Bracket, trials: DifferenceTrials, both: bool) -> list[Floats]:
        """The one-sided differences to one end of the bracket, or to `both`.

        An end is passed over if the range leaves no room for it, or if it cannot be solved, as when it would put a
        reading into a hole. Raises Unsolvable if that leaves none.
        """
        slopes: list[Floats] = []
        failure = Unsolvable("an unknown has no room in its range")
        for end in (bracket.above, bracket.below):
            step = float((flattened(end) - flattened(values)).sum())
            if abs(step) < bracket.width / 4 or (slopes and not both):
                continue
            try:
                slopes.append((self._readings(end, trials) - self._readings(values, trials)) / step)
            except Unsolvable as reason:
                failure = reason
        if not slopes:
            raise failure
        return slopes


def _doubtful(prediction: Prediction) -> list[str]:
    """The unknowns whose differences are not smooth, which is known only once they have been taken."""
    return list(prediction.state.doubtful) if prediction.jacobian.size else []


def observed_expression(experiment: Experiment, statement: Statement, index: int) -> object:
    """The expression of the experiment's observed column `index`, for a statement at trial values.

    Unknowns that set a boundary or a place (`placing`) are compiled in as numbers, so it is then parsed again. So is
    one of a mode, whose eigenvalue may be complex.
    """
    observed = experiment.observed[index]
    is_parsed_again = statement.placing or statement.eigenvalue
    return Scope(statement.source).expression(observed.name) if is_parsed_again else observed.expression


def check_inside(experiment: Experiment, statement: Statement) -> None:
    """Raises ProblemError, with its row, for a reading outside the domain that the statement has."""
    assert statement.data
    for index, observed in enumerate(experiment.observed):
        inside = defined(statement, observed_expression(experiment, statement, index), observed.points)
        outside = ~np.broadcast_to(inside, len(observed.rows))
        for name, places in observed.points.items():
            outside |= np.abs(places - np.clip(places, *statement.domain[name])) > NEARNESS * statement.length(name)
        if outside.any():
            raise statement.data.fault("this reading lies outside the domain.", observed.rows[outside.argmax()])


def readings_of(experiment: Experiment, solved: Sequence[Solved]) -> Floats:
    """The predicted readings as one vector: each observed expression at its places, in the solution or in its mode."""
    parts = []
    for index, observed in enumerate(experiment.observed):
        values = np.empty(len(observed.rows))
        for number in np.unique(observed.modes):
            statement, fields = solved[number - 1]
            rows = observed.modes == number
            points = {name: places[rows] for name, places in observed.points.items()}
            values[rows] = evaluate(statement, observed_expression(experiment, statement, index), fields, points)
        parts.append(values)
    return np.concatenate(parts)
