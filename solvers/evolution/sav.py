"""A gradient flow's energies, from the network's output, and the scalar s that follows the potential's part E1.

The force f is replaced by g f, where g = exp((s - E1(u))/unit) and s' = -g (f(u), u_t).
"""

from dataclasses import dataclass

import numpy as np
from sympy import Expr
from torch import Tensor

from pdsl.compiler.evolution.normal_equations import NormalEquations
from pdsl.compiler.evolution.sampled import GAIN, SampledExpression, StateBatch
from pdsl.compiler.gradient_flow import GradientFlow
from pdsl.fields.base import Floats
from pdsl.language.statement import TIME, Relation
from pdsl.language.symbols import JetVariable, partial

_SWEEPS = 12


def with_gain(equation: Relation, flow: GradientFlow) -> Expr:
    mass = partial(equation.residual, JetVariable(flow.field, (TIME,)).symbol)
    return equation.residual + mass * (1 - GAIN) * flow.force


@dataclass(frozen=True)
class EnergyReference:
    """A state whose quadratic energy is known, with its values and those of A u at the points."""

    energy: float
    values: Tensor
    linear: Tensor


class SavEnergies:
    def __init__(self, system: NormalEquations, flow: GradientFlow, unit: float) -> None:
        space, self._unit = system.space, unit
        place, rate = space.everywhere(flow.field), JetVariable(flow.field, (TIME,)).symbol
        self._volumes, self._field = space.volumes(place), system.fields[flow.field]
        self._density, self._potential, self._force, self._power, self._linear = (
            SampledExpression(space, part, place)
            for part in (flow.quadratic, flow.potential, flow.force, flow.force * rate, flow.linear)
        )
        self.anchor: EnergyReference | None = None

    def bulk(self, moment: StateBatch) -> Floats:
        return self._integral(self._potential.values(moment))

    def interior(self, moment: StateBatch) -> float:
        """The quadratic energy, without any share of the boundary."""
        return float(self._integral(self._density.values(moment))[0])

    def quadratic(self, moment: StateBatch) -> float:
        if self.anchor is None:
            return self.interior(moment)
        # A is self-adjoint, so this is exact, and it counts the share that conditions add at the boundary.
        mean = (self._linear.values(moment) + self.anchor.linear) / 2
        return self.anchor.energy - float(self._integral(mean * (self._field.values(moment) - self.anchor.values))[0])

    def hold(self, moment: StateBatch, energy: float) -> None:
        """Measures the quadratic energy from this state on."""
        self.anchor = EnergyReference(energy, self._field.values(moment), self._linear.values(moment))

    def gain(self, auxiliary: Floats | float, bulk: Floats) -> Floats:
        return np.exp((auxiliary - bulk) / self._unit)

    def collocated(self, moment: StateBatch, start: float, integration: Floats) -> tuple[Floats, float]:
        """The gains at the stages of a step, and s at its end. `integration` turns rates into increments."""
        bulk, power = self.bulk(moment), self._integral(self._power.values(moment))
        auxiliary = start - integration @ power
        for _ in range(_SWEEPS):
            auxiliary = start - integration @ (self.gain(auxiliary, bulk) * power)
        return self.gain(auxiliary, bulk), float(auxiliary[-1])

    def work(self, before: StateBatch, after: StateBatch) -> float:
        """That of the earlier force, over the move that the network's output really made."""
        move = self._field.values(after) - self._field.values(before)
        return float(self._integral(self._force.values(before) * move)[0])

    def _integral(self, values: Tensor) -> Floats:
        return (self._volumes * values).flatten(1).sum(1).cpu().numpy()
