"""What a fit needs of a method: the parameter-to-observable map, and its Jacobian.

A reading is one measured value, and an experiment is the readings taken at one setting of the parameters. `Values` maps
each unknown's name to a number, or to a series for a function. `fitted` is the vector of predicted readings, and the
sensitivities are its derivatives. A tick is one report of progress, made at every step or iteration.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from pdsl.fields.base import Floats
from pdsl.solvers.base import Task
from pdsl.solvers.discretisation.parameter_derivatives import Values, columns_of

_ALIKE = 0.02  # a relative difference of sensitivities that a standard error, given to two digits, hardly shows


class Unsolvable(Exception):
    """The forward problem could not be solved at these values of the unknowns. The message is a clause."""


@dataclass(frozen=True, eq=False)
class Prediction:
    """The readings that a model gives at some values of the unknowns."""

    values: Values
    fitted: Floats
    differentiate: Callable[[], Floats]  # called only if the Jacobian is wanted
    state: Any = None  # the model's own, for starting the next solve from

    @cached_property
    def jacobian(self) -> Floats:
        """The sensitivities, as (readings, constants and coefficients in the order of `values`)."""
        return self.differentiate()


class ForwardModel(ABC):
    """The readings of one or more experiments, as a function of the unknowns."""

    precision = 1e-7  # of its sensitivities: a combination of unknowns with less effect has none
    affine = False  # whether the readings are known to be linear in the unknowns
    notes: tuple[str, ...] = ()  # for the summary of the fit

    @abstractmethod
    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        """The prediction at these values, on the discretisation of `near` or on a fresh one. Raises Unsolvable."""

    @abstractmethod
    def tighten(self, factor: float) -> None:
        """Asks for errors smaller by that factor from now on."""

    def adapted(self, prediction: Prediction) -> Prediction:
        """The prediction itself while its discretisation is good enough, and otherwise one on a better one."""
        return prediction

    def with_accurate_jacobian(self, prediction: Prediction) -> Prediction:
        """The prediction itself if its Jacobian is good enough for standard errors, and otherwise one whose is.

        Until this is called, sensitivities only have to point the way downhill.
        """
        return prediction

    def keep_error_below(self, misfit: float) -> None:
        """Lets the model tighten itself so that its own error is not fitted.

        `misfit` is the RMS residual now, over the standard deviation of the readings.
        """
        return

    def is_cheap(self, prediction: Prediction) -> bool:
        """Whether further starts of the search cost little."""
        return False

    def shooting_step(self, values: Values, near: Prediction | None = None) -> Prediction | None:
        """One Newton step of multiple shooting, from the readings or from `near`. None if the model has none."""
        return None


class JointModel(ForwardModel):
    """Experiments that share their unknowns. A prediction's state is the list of theirs."""

    def __init__(self, models: Sequence[ForwardModel]) -> None:
        """Takes a model for each experiment. The methods are those of `ForwardModel`, applied to each of them."""
        self.models = models
        self.precision = max(model.precision for model in models)
        self.affine = all(model.affine for model in models)
        self.notes = tuple(dict.fromkeys(note for model in models for note in model.notes))

    def predict(self, values: Values, near: Prediction | None = None) -> Prediction:
        return _joined([model.predict(values, part) for model, part in self._with_parts(near)])

    def tighten(self, factor: float) -> None:
        for model in self.models:
            model.tighten(factor)

    def adapted(self, prediction: Prediction) -> Prediction:
        parts = [model.adapted(part) for model, part in self._with_parts(prediction)]
        return prediction if parts == prediction.state else _joined(parts)

    def with_accurate_jacobian(self, prediction: Prediction) -> Prediction:
        parts = [model.with_accurate_jacobian(part) for model, part in self._with_parts(prediction)]
        return prediction if parts == prediction.state else _joined(parts)

    def keep_error_below(self, misfit: float) -> None:
        for model in self.models:
            model.keep_error_below(misfit)

    def is_cheap(self, prediction: Prediction) -> bool:
        return all(model.is_cheap(part) for model, part in self._with_parts(prediction))

    def shooting_step(self, values: Values, near: Prediction | None = None) -> Prediction | None:
        parts = [step for model, part in self._with_parts(near) if (step := model.shooting_step(values, part))]
        return _joined(parts) if len(parts) == len(self.models) else None

    def _with_parts(self, whole: Prediction | None) -> list[tuple[ForwardModel, Any]]:
        """Each experiment's model with its part of a joint prediction, or with None."""
        return list(zip(self.models, whole.state if whole else [None] * len(self.models)))


def _joined(parts: Sequence[Prediction]) -> Prediction:
    """One prediction from those of several experiments, with their readings end to end."""
    fitted = np.concatenate([part.fitted for part in parts])
    return Prediction(parts[0].values, fitted, lambda: np.concatenate([part.jacobian for part in parts]), parts)


def jacobians_agree(finer: Prediction, coarser: Prediction) -> bool:
    """Whether two predictions at the same values would give each unknown nearly the same standard error."""
    for columns in columns_of(finer.values).values():
        difference = finer.jacobian[:, columns] - coarser.jacobian[:, columns]
        if not np.linalg.norm(difference) <= _ALIKE * np.linalg.norm(finer.jacobian[:, columns]):
            return False
    return True


def with_tick_limit(task: Task, most: int) -> Task:
    """The task, which raises Unsolvable after that many ticks, so that one wild trial cannot cost the whole fit."""
    ticks = count()

    def report(activity: str) -> None:
        if next(ticks) > most:
            raise Unsolvable("it needs a great many steps")
        task.report(activity)

    return replace(task, report=report)
