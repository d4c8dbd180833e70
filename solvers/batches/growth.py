"""Finds the runs in which shared steps damp a mode that should grow.

Such a mode may stay below the tolerance in two passes, and matter in the true solution. The modes are those of each
run's equations, linearised for a change that is uniform in space. For ODEs those are all the modes.
"""

from collections.abc import Callable

import numpy as np

from pdsl.compiler.grid.jacobian import Jacobian
from pdsl.fields.base import Floats
from pdsl.numerics.arrays import on_host
from pdsl.numerics.bisection import Flags
from pdsl.numerics.characteristic_exponents import exponents_in_a_step

Gain = Callable[[np.ndarray], Floats]  # the logarithm of what a step multiplies a mode by, given its exponent

_MOST_LAG = 1.0  # a mode that comes out at over a third of its size shows in the difference between two passes


class LostGrowth:
    """Adds up by how many e-folds the steps fall behind the growing modes of each run."""

    def __init__(self, runs: int, gain: Gain) -> None:
        self._lag = np.zeros(runs)
        self._gain = gain

    def add(self, jacobian: Jacobian, step: float, count: int = 1) -> None:
        """For `count` steps like one with this Jacobian, whose batch is the runs."""
        matrices = _uniform_response(jacobian)
        sound = np.isfinite(matrices).all((1, 2, 3))
        try:
            exponents = np.nan_to_num(exponents_in_a_step(matrices[sound], step))
        except np.linalg.LinAlgError:  # only derivatives in space tie the fields together, so no mode is uniform
            return
        lags = (exponents.real - self._gain(exponents).clip(0)).clip(0)
        self._lag[sound] += count * lags.max(axis=1)

    def flagged(self) -> Flags:
        return self._lag > _MOST_LAG


def rk4_gain(exponents: np.ndarray) -> Floats:
    return np.asarray(np.log(np.abs(np.polyval([1 / 24, 1 / 6, 1 / 2, 1, 1], exponents))))


def radau_gain(stages: int) -> Gain:
    """A step follows a mode whose exponent is smaller than its count of stages, and wipes out a much quicker one."""
    return lambda exponents: np.where(np.abs(exponents) < stages, exponents.real, 0.0)


def _uniform_response(jacobian: Jacobian) -> Floats:
    """Averaged over the grid, as (runs, order along the march, fields, fields)."""
    system = jacobian.system
    names = list(system.shapes)
    matrices = np.zeros((jacobian.batch, jacobian.depth, len(names), len(names)))
    for term in jacobian.terms:
        group = system.layout.groups[term.group]
        jet = term.gather.jet
        if group.axis is None and len(jet.derivative) == term.gather.order and not jet.at:
            means = on_host(term.coefficient.reshape(jacobian.batch, -1).mean(1))
            matrices[:, term.gather.order, names.index(group.field), names.index(jet.field)] += means
    return matrices
