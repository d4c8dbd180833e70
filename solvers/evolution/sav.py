"""The exponential scalar auxiliary variable (SAV) of a gradient flow, and the flow's energies.

The energy is a quadratic part plus the bulk part E1, the integral of a potential. A scalar s follows E1, and the force
f is replaced by g f, where the gain g = exp((s - E1(u))/unit) and s' = -g (f(u), u_t). See Shen, Xu and Yang, J.
Comput. Phys. 353 (2018), and for the exponential form Liu and Li, SIAM J. Sci. Comput. 42 (2020).

The quadratic part has the gradient -A u, for a linear operator A. A moment is a `StateBatch`: the networks' weights at
one or more times.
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

_SWEEPS = 12  # of a fixed-point iteration that contracts by a step's change of energy over the unit, which is small


def with_gain(equation: Relation, flow: GradientFlow) -> Expr:
    """The equation's residual with its force multiplied by the gain."""
    mass = partial(equation.residual, JetVariable(flow.field, (TIME,)).symbol)
    return equation.residual + mass * (1 - GAIN) * flow.force


@dataclass(frozen=True)
class EnergyReference:
    """A state whose quadratic energy is known, with its values and those of A u at the points."""

    energy: float
    values: Tensor
    linear: Tensor


class SavEnergies:
    """Integrates a gradient flow's energies from the network's output. `unit` is the energy in the gain's exponent."""

    def __init__(self, system: NormalEquations, flow: GradientFlow, unit: float) -> None:
        """Compiles the parts of the `flow` at the quadrature points of the networks in `system`: the density of the
        quadratic energy, the potential, the force f, its power f u_t, and A u.
        """
        space = system.space
        place = space.everywhere(flow.field)
        rate = JetVariable(flow.field, (TIME,)).symbol
        self._unit = unit
        self._volumes = space.volumes(place)
        self._field = system.fields[flow.field]
        self._density = SampledExpression(space, flow.quadratic, place)
        self._potential = SampledExpression(space, flow.potential, place)
        self._force = SampledExpression(space, flow.force, place)
        self._power = SampledExpression(space, flow.force * rate, place)
        self._linear = SampledExpression(space, flow.linear, place)
        self.anchor: EnergyReference | None = None

    def bulk(self, moment: StateBatch) -> Floats:
        """The bulk energy E1 of each state."""
        return self._integral(self._potential.values(moment))

    def interior(self, moment: StateBatch) -> float:
        """The quadratic energy, without any share of the boundary."""
        return float(self._integral(self._density.values(moment))[0])

    def quadratic(self, moment: StateBatch) -> float:
        """The quadratic energy of one state, with the boundary's share once `hold` has been called."""
        if self.anchor is None:
            return self.interior(moment)
        # A is self-adjoint, so this is exact, and it counts the share that conditions add at the boundary.
        mean = (self._linear.values(moment) + self.anchor.linear) / 2
        return self.anchor.energy - float(self._integral(mean * (self._field.values(moment) - self.anchor.values))[0])

    def hold(self, moment: StateBatch, energy: float) -> None:
        """Anchors the quadratic energy: it is `energy` in this state, and later ones are measured by their change."""
        self.anchor = EnergyReference(energy, self._field.values(moment), self._linear.values(moment))

    def gain(self, auxiliary: Floats | float, bulk: Floats) -> Floats:
        """The factor of the force, which is 1 while the auxiliary variable equals the bulk energy."""
        return np.exp((auxiliary - bulk) / self._unit)

    def collocated(self, moment: StateBatch, start: float, integration: Floats) -> tuple[Floats, float]:
        """The gains at the stages of a step, and s at its end. `integration` turns rates into increments."""
        bulk = self.bulk(moment)
        power = self._integral(self._power.values(moment))
        auxiliary = start - integration @ power
        for _ in range(_SWEEPS):
            auxiliary = start - integration @ (self.gain(auxiliary, bulk) * power)
        return self.gain(auxiliary, bulk), float(auxiliary[-1])

    def work(self, before: StateBatch, after: StateBatch) -> float:
        """The work of the force at `before`, over the move that the network's output really made."""
        move = self._field.values(after) - self._field.values(before)
        return float(self._integral(self._force.values(before) * move)[0])

    def _integral(self, values: Tensor) -> Floats:
        """The integral over the domain, for each of a batch."""
        return (self._volumes * values).flatten(1).sum(1).cpu().numpy()
