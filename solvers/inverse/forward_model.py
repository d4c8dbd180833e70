"""What a fit needs of a forward method: predictions of the readings, and their sensitivities."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from pdsl.fields.base import Floats
from pdsl.language.statement import Unknown
from pdsl.numerics.arrays import slices
from pdsl.solvers.base import Task

Values = Mapping[str, Any]  # a number for each unknown constant, and an Expansion for each function


class Unsolvable(Exception):
    """The forward problem could not be solved at these values of the unknowns."""


@dataclass(frozen=True, eq=False)
class Prediction:
    """`state` is the model's own, for starting the next solve from."""

    values: Values
    fitted: Floats
    derive: Callable[[], Floats]
    state: Any = None

    @cached_property
    def jacobian(self) -> Floats:
        """By reading, and by constant or coefficient in the order of `values`."""
        return self.derive()


def flattened(values: Values) -> Floats:
    return np.concatenate([np.ravel(value.coefficients if callable(value) else value) for value in values.values()])


def columns_of(values: Values) -> dict[str, slice]:
    return dict(zip(values, slices(value.size if callable(value) else 1 for value in values.values())))


def triangular(matrix: Floats) -> Floats:
    """The R of its QR factors."""
    return np.asarray(np.linalg.qr(matrix, "r"))


def size_of(unknown: Unknown, value: Any) -> float:
    """A large change in a constant, or in a function's coefficients, for differences to take a small share of."""
    if unknown.of:
        return 1.0 if unknown.bounded else max(1.0, float(np.abs(value.coefficients).max()))
    width = unknown.upper - unknown.lower
    least = 0.0 if unknown.logarithmic else 0.05 * (width if unknown.bounded else abs(unknown.guess) or 1.0)
    return min(max(abs(value), least), width)


def central_difference(readings: Callable[[Values], Floats], values: Values, unknown: Unknown, share: float) -> Floats:
    """The derivative by a constant, over that share of its size and within its range."""
    value = values[unknown.name]
    step = share * size_of(unknown, value)
    ends = max(value - step, unknown.lower), min(value + step, unknown.upper)
    below, above = (readings({**values, unknown.name: end}) for end in ends)
    return (above - below) / (ends[1] - ends[0])


def impatient(task: Task, most: int) -> Task:
    """The task, which gives a solve up after that many ticks."""
    ticks = count()

    def report(activity: str) -> None:
        if next(ticks) > most:
            raise Unsolvable("it needs a great many steps")
        task.report(activity)

    return replace(task, report=report)


class ForwardModel(ABC):
    """The readings of one or more experiments, as a function of the unknowns."""

    precision = 1e-7  # of its sensitivities: a combination of unknowns with less effect has none
    affine = False  # whether the readings are known to be linear in the unknowns

    @abstractmethod
    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        """On the discretisation of `near`, or on a fresh one. Raises Unsolvable."""

    def adapted(self, prediction: Prediction) -> Prediction:
        """The prediction itself while its discretisation is good enough, and otherwise a better one."""
        return prediction

    def sharpened(self, prediction: Prediction) -> Prediction:
        """From now on, sensitivities must be good enough for standard errors, and not only to find the way."""
        return prediction

    @abstractmethod
    def tighten(self, factor: float) -> None:
        """Asks for errors smaller by that factor from now on."""

    def keep_below(self, misfit: float) -> None:
        """Hears how closely the readings are now met, relative to their spread. Its own error must not be fitted."""
        return

    def is_cheap(self, prediction: Prediction) -> bool:
        """Whether further starts cost little."""
        return False

    def shot(self, values: Values, near: Prediction | None = None) -> Prediction | None:
        """A step of multiple shooting: linearised about the readings or about `near`. None if the model has none."""
        return None


class JointModel(ForwardModel):
    """Experiments that share their unknowns."""

    def __init__(self, models: Sequence[ForwardModel]) -> None:
        self.models, self.precision = models, max(model.precision for model in models)
        self.affine = all(model.affine for model in models)

    @staticmethod
    def _joined(parts: Sequence[Prediction]) -> Prediction:
        fitted = np.concatenate([part.fitted for part in parts])
        return Prediction(parts[0].values, fitted, lambda: np.concatenate([part.jacobian for part in parts]), parts)

    def _with_parts(self, near: Prediction | None) -> list[tuple[ForwardModel, Any]]:
        return list(zip(self.models, near.state if near else [None] * len(self.models)))

    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        return self._joined([model.predict(values, part) for model, part in self._with_parts(near)])

    def adapted(self, prediction: Prediction) -> Prediction:
        return self._renewed(prediction, [model.adapted(part) for model, part in self._with_parts(prediction)])

    def sharpened(self, prediction: Prediction) -> Prediction:
        return self._renewed(prediction, [model.sharpened(part) for model, part in self._with_parts(prediction)])

    def _renewed(self, prediction: Prediction, parts: Sequence[Prediction]) -> Prediction:
        return prediction if parts == prediction.state else self._joined(parts)

    def tighten(self, factor: float) -> None:
        for model in self.models:
            model.tighten(factor)

    def keep_below(self, misfit: float) -> None:
        for model in self.models:
            model.keep_below(misfit)

    def is_cheap(self, prediction: Prediction) -> bool:
        return all(model.is_cheap(part) for model, part in self._with_parts(prediction))

    def shot(self, values: Values, near: Prediction | None = None) -> Prediction | None:
        parts = [shot for model, part in self._with_parts(near) if (shot := model.shot(values, part))]
        return self._joined(parts) if len(parts) == len(self.models) else None
