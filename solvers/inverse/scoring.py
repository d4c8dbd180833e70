"""Fisher scoring in a trust region, within the ranges."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pdsl.fields.base import Floats
from pdsl.solvers.base import Task
from pdsl.solvers.inverse.empirical_bayes import EmpiricalBayes
from pdsl.solvers.inverse.forward_model import ForwardModel, Prediction, Unsolvable, triangular
from pdsl.solvers.inverse.likelihood import Likelihood
from pdsl.solvers.inverse.parameter_space import ParameterSpace

_SETTLED = 1e-4  # the cost left to gain: a step of 0.014 standard errors
_SETTLED_PER_COEFFICIENT = 2e-3
_NEARLY = 0.1
_SMOOTHING_ROUNDS = 25
_CHUNK_VALUES = 200_000
_SHOTS = 15


@dataclass(frozen=True)
class InverseProblem:
    model: ForwardModel
    space: ParameterSpace
    likelihood: Likelihood
    smoothing: EmpiricalBayes
    task: Task


class Iterate:
    """The cost near one place, as half the squares of `root @ step + residual` and of the prior's terms."""

    def __init__(
        self, objective: InverseProblem, place: Floats, prediction: Prediction, spent: float, smooth: bool
    ) -> None:
        self.objective, self.place, self.prediction, self.assumed = objective, place, prediction, spent
        self.weights, self.misses = objective.likelihood.scored(prediction.fitted, spent)
        self.root, self.residual = self.compressed(self.misses)
        if not (np.isfinite(self.root).all() and np.isfinite(self.residual).all()):
            raise Unsolvable("the noise is zero at a reading")
        if smooth and objective.space.expansions:
            objective.smoothing.update(self.root, self.root @ place - self.residual)
        self.stiffness = objective.smoothing.stiffness
        self.cost = self.cost_at(place, prediction)
        self.converged = False

    def compressed(self, misses: Floats) -> tuple[Floats, Floats]:
        """The weighted Jacobian and these residuals, rotated into as few rows as there are unknowns."""
        jacobian, size = self.prediction.jacobian, len(self.place)
        both, step = np.zeros((0, size + 1)), max(_CHUNK_VALUES // size, 8 * size)
        for rows in (slice(start, start + step) for start in range(0, len(misses), step)):
            more = np.column_stack([jacobian[rows] * self.weights[rows, None], misses[rows]])
            both = triangular(np.vstack([both, more]))
        return both[:size, :-1] * self.objective.space.slopes(self.place), both[:size, -1]

    def cost_at(self, place: Floats, prediction: Prediction) -> float:
        penalty = np.square(self.stiffness * place).sum() / 2
        return self.objective.likelihood.cost(prediction.fitted, self.assumed) + float(penalty)

    @cached_property
    def system(self) -> tuple[Floats, Floats]:
        held = self.stiffness > 0
        matrix = np.vstack([self.root, np.diag(self.stiffness)[held]])
        return matrix, np.append(self.residual, (self.stiffness * self.place)[held])

    @cached_property
    def spent(self) -> float:
        """The degrees of freedom that the unknowns take from the readings."""
        if not self.stiffness.any():
            return float(len(self.place))
        return float(np.square(np.linalg.qr(self.system[0])[0][: len(self.root)]).sum())

    def gain(self, step: Floats) -> float:
        moved = self.system[0] @ step
        return float(-moved @ (self.system[1] + moved / 2))

    @cached_property
    def _directions(self) -> tuple[np.ndarray, Floats, Floats, Floats, Floats]:
        """The coordinates that no bound holds, their strides, and the singular system along them."""
        (matrix, right), space = self.system, self.objective.space
        norms = np.linalg.norm(matrix, axis=0)
        explaining = np.linalg.norm(self.misses) / np.where(norms > 0, norms, 1)
        strides = np.where(np.isfinite(space.strides), space.strides, np.maximum(explaining, np.abs(self.place)))
        for columns in (space.columns[name] for name in space.expansions):
            strides[columns] = strides[columns.start]
        low, high, push = self.place <= space.lower, self.place >= space.upper, -right @ matrix
        free = np.ones(len(norms), bool)
        while True:
            free &= ~((low & (push < 0)) | (high & (push > 0)))
            left, gains, directions = np.linalg.svd(matrix[:, free] * strides[free], full_matrices=False)
            # What is lost in the error of the sensitivities is no direction to follow.
            real = gains > self.objective.model.precision / 10 * (np.abs(directions) @ (norms * strides)[free])
            parts, gains, directions = -(right @ left)[real], gains[real], directions[real]
            push = np.zeros(len(norms))
            push[free] = (parts / gains) @ directions
            if not ((low & (push < 0)) | (high & (push > 0))).any():
                return free, strides, parts, gains, directions

    @property
    def promise(self) -> float:
        """What an undamped step would gain."""
        return float(np.square(self._directions[2]).sum() / 2)

    def step(self, radius: float) -> tuple[Floats, float]:
        """The best place within that many strides and within the ranges, and the length of the step."""
        (free, strides, parts, gains, directions), damping = self._directions, 0.0
        for _ in range(30):
            moves = parts * gains / (gains**2 + damping)
            if (length := float(np.linalg.norm(moves))) <= 1.1 * radius:
                break
            damping += (length / radius - 1) * length**2 / (moves**2 / (gains**2 + damping)).sum()
        place, space = self.place.copy(), self.objective.space
        place[free] += moves @ directions * strides[free]
        return np.clip(place, space.lower, space.upper), length

    def distance(self, place: Floats) -> float:
        """In standard errors."""
        return float(np.linalg.norm(self.system[0] @ (place - self.place)))


def fisher_scoring(
    objective: InverseProblem,
    place: Floats,
    prediction: Prediction,
    iterations: int = 100,
    give_up: Callable[[Iterate], bool] = lambda local: False,
    spent: float | None = None,
    adapting: bool = True,
) -> Iterate:
    """Goes downhill until it has converged, is stuck, or should give up. Raises Unsolvable only at the start."""
    space, model, radius = objective.space, objective.model, 1.0
    local = Iterate(objective, place, prediction, float(space.count) if spent is None else spent, smooth=True)
    for iteration in range(iterations):
        objective.task.tick(f"fitting, step {iteration + 1}")
        settled = _SETTLED + (_SETTLED_PER_COEFFICIENT * local.spent if space.expansions else 0)
        if local.promise <= settled or give_up(local):
            break
        found = None
        while found is None and radius > 1e-9:
            place, length = local.step(radius)
            expected, ratio = local.gain(place - local.place), -np.inf
            if 0 < expected < settled / 100:
                break
            try:
                if expected > 0:
                    trial = model.predict(space.values(place), local.prediction)
                    ratio = (local.cost - local.cost_at(place, trial)) / expected
                if ratio > 1e-3:
                    model.keep_below(objective.likelihood.closeness(trial.fitted))
                    trial = model.adapted(trial) if adapting else trial
                    found = Iterate(objective, place, trial, local.spent, iteration < _SMOOTHING_ROUNDS)
            except Unsolvable:
                ratio = -np.inf
            radius = length / 3 if not ratio > 0.2 else max(radius, 2 * length) if ratio > 0.7 else radius
        if found is None:
            break
        local = found
    local.converged = local.promise <= _NEARLY * (1 + bool(space.expansions) * local.spent)
    return local


def multiple_shooting(
    objective: InverseProblem, place: Floats, arrived: Callable[[Floats], bool]
) -> tuple[Floats, Prediction] | None:
    """Multiple shooting: the path starts on the readings, and its gaps close as the unknowns move."""
    space, model = objective.space, objective.model
    try:
        prediction = model.shot(space.values(place))
        for shot in range(_SHOTS):
            if prediction is None:
                return None
            local = Iterate(objective, place, prediction, space.count, smooth=True)
            place = local.step(6.0)[0]
            if arrived(place):
                return place, prediction
            if local.promise < 1 or (space.expansions and shot == _SHOTS - 1):
                return place, model.adapted(model.predict(space.values(place), prediction))
            prediction = model.shot(space.values(place), prediction)
    except Unsolvable:
        pass
    return None
