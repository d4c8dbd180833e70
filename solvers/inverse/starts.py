"""Ways to bring a poor start into the basin of the best fit, before Fisher scoring takes over.

Multiple shooting: Bock, Numerical treatment of inverse problems in chemical reaction kinetics, in Modelling of Chemical
Reaction Systems (Springer, 1981). Solving first for the constants that enter linearly is one step of variable
projection: Golub and Pereyra, SIAM Journal on Numerical Analysis 10 (1973).

A start is a position in the search coordinates, and a reading is a measured value. A path is the discrete solution at
all time steps. A horizon is the problem cut off at an earlier time. A bold step is the largest reasonable change of a
coordinate. A statement is `placing` if an unknown sets a boundary or a place.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.experiments import Experiment
from pdsl.language.statement import TIME, Frozen
from pdsl.solvers.discretisation.parameter_derivatives import Values
from pdsl.solvers.inverse.forward_model import ForwardModel, Prediction, Unsolvable
from pdsl.solvers.inverse.likelihood import Likelihood
from pdsl.solvers.inverse.scoring import InverseProblem, Iterate, fisher_scoring
from pdsl.solvers.inverse.structure import is_affine

ModelBuilder = Callable[[Sequence[Experiment]], ForwardModel]

_SHOOTING_STEPS = 15  # it converges in a handful if it does at all
_SHOOTING_RADIUS = 6.0  # bold steps. A path that starts on the readings stays near them, so it needs little caution.
_SHOOTING_SETTLED = 1.0  # the decrease of the cost that is left, about a standard error
_NOISE_STEPS = 200  # each lowers a deviation by at most a factor of 1.6, and a guess may be many decades too large
_DEPENDENT = 1e-6  # a combination of linear constants with so little relative effect is left as it is

# The first horizon has enough readings to determine the unknowns: so many for each constant, function and series.
_READINGS_PER_CONSTANT = 3.0
_READINGS_PER_FUNCTION = 20
_READINGS_PER_SERIES = 2
_LEAST_HORIZON = 0.02  # of all the readings
_LONGEST_HORIZON = 0.8  # beyond this share, the whole record is as good
_HORIZON_GROWTH = 1.6  # slow, since an ODE may be chaotic
_HORIZON_GROWTH_ON_A_MESH = 4.0  # where each horizon costs more


def multiple_shooting(
    problem: InverseProblem, position: Floats, is_known: Callable[[Floats], bool]
) -> tuple[Floats, Prediction] | None:
    """A position near the best fit with its prediction, or None if the model cannot shoot or this fails.

    The path starts on the readings, and its gaps close as the unknowns move. It stops early at a position that
    `is_known` already.
    """
    space, model = problem.space, problem.model
    try:
        prediction = model.shooting_step(space.values(position))
        for steps_left in reversed(range(_SHOOTING_STEPS)):
            if prediction is None:
                return None
            iterate = Iterate(problem, position, prediction, space.constant_count, update_priors=True)
            position = iterate.step(_SHOOTING_RADIUS)[0]
            if is_known(position):
                return position, prediction
            # With a function, whose prior changes at every step, it need not settle to be of use.
            if iterate.greatest_decrease < _SHOOTING_SETTLED or (space.expansions and not steps_left):
                return position, model.adapted(model.predict(space.values(position), prediction))
            prediction = model.shooting_step(space.values(position), prediction)
    except Unsolvable:
        pass
    return None


def linear_constants(problem: InverseProblem) -> list[int]:
    """The indices in a position of constants in which the readings are jointly linear, such as amplitudes."""
    experiments = problem.likelihood.experiments
    if experiments[0].statement.placing:
        return []
    names: list[str] = []
    for unknown in problem.space.constants:
        if all(is_affine(experiment, [*names, unknown.name]) for experiment in experiments):
            names.append(unknown.name)
    return [problem.space.columns[name].start for name in names]


def with_linear_constants_solved(problem: InverseProblem, position: Floats, linear: list[int]) -> Floats:
    """The position with the `linear` constants at their least-squares values, if those are within the ranges.

    With an amplitude far too large, a descent would flee to where the readings feel nothing.
    """
    if not linear:
        return position
    space, likelihood = problem.space, problem.likelihood
    prediction = problem.model.predict(space.values(position))
    spreads = likelihood.spreads[likelihood.column]
    residuals = (likelihood.readings - prediction.fitted) / spreads
    columns = prediction.jacobian[:, linear] / spreads[:, None]
    norms = np.linalg.norm(columns, axis=0) + np.finfo(float).tiny
    constants = space.natural(position)[: space.constant_count]
    constants[linear] += np.linalg.lstsq(np.nan_to_num(columns / norms), residuals, rcond=_DEPENDENT)[0] / norms
    solved = np.append(space.position_of(constants)[: space.constant_count], position[space.constant_count :])
    return solved if np.array_equal(space.clipped(solved), solved) else position


def with_noise_fitted(problem: InverseProblem, position: Floats, prediction: Prediction) -> tuple[Floats, Prediction]:
    """The position and the prediction with the best values of the unknowns that only the noise holds.

    That takes no solve, since those change no fitted value.
    """
    space, own = problem.space, problem.likelihood.own_unknowns
    if not own:
        return position, prediction
    model = _HeldPrediction(prediction)
    held = space
    for index in (index for index in range(space.size) if index not in [space.columns[name].start for name in own]):
        held = held.holding(index, position[index])
    of_noise = replace(problem, model=model, space=held)
    end = fisher_scoring(of_noise, position, model.predict(space.values(position)), _NOISE_STEPS)
    return end.position, end.prediction


class _HeldPrediction(ForwardModel):
    """One prediction, at any values of unknowns that do not change it."""

    def __init__(self, prediction: Prediction) -> None:
        self._prediction = prediction

    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        held = self._prediction
        return Prediction(values, held.fitted, lambda: held.jacobian, held.state)

    def tighten(self, factor: float) -> None:
        """There is no solve to tighten."""


def growing_horizons(problem: InverseProblem, build: ModelBuilder) -> list[InverseProblem]:
    """The problem cut off at ever later times, or none if it cannot be cut.

    When these are fitted in turn, an oscillation never loses its phase. `build` makes each one's forward model.
    """
    likelihood, space = problem.likelihood, problem.space
    statement = likelihood.experiments[0].statement
    if statement.placing or any(TIME not in observed.points for observed, _ in likelihood.blocks):
        return []
    start = statement.domain[TIME][0]
    if any(condition.fixed.get(TIME, start) != start for condition in statement.conditions):
        return []
    times = np.sort(np.concatenate([observed.points[TIME] for observed, _ in likelihood.blocks]))
    needed = (
        _READINGS_PER_CONSTANT * space.constant_count
        + _READINGS_PER_FUNCTION * len(space.expansions)
        + _READINGS_PER_SERIES * len(likelihood.blocks)
    )
    count = max(needed, _LEAST_HORIZON * len(times))
    problems = []
    while count < _LONGEST_HORIZON * len(times):
        end = times[int(count)]
        if end > start:
            shortened = [_until(experiment, end) for experiment in likelihood.experiments]
            early = [experiment for experiment in shortened if experiment.observed]
            rough = Likelihood(early, likelihood.floor, estimating=True)
            problems.append(replace(problem, model=build(early), likelihood=rough))
        count *= _HORIZON_GROWTH_ON_A_MESH if statement.space else _HORIZON_GROWTH
    return problems


def _until(experiment: Experiment, end: float) -> Experiment:
    """The experiment as if it had stopped at that time."""
    observed = []
    for whole in experiment.observed:
        kept = whole.points[TIME] <= end
        if kept.any():
            observed.append(whole.only(kept))
    lower, upper = experiment.statement.domain[TIME]
    domain = Frozen({**experiment.statement.domain, TIME: (lower, min(end, upper))})
    return Experiment(experiment.settings, replace(experiment.statement, domain=domain), tuple(observed))
