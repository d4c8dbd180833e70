"""Evaluates expressions that hold integrals of the solution, and so have one value for all of space.

The checks of a march follow such an expression where a thermostat switches on it. A `Point` holds a batch of states,
with their times and parameters. A functional is an integral of the fields, or a value at a point.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from sympy import Expr

from pdsl.compiler.point import Point
from pdsl.compiler.weak.algebra import jets_in
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME
from pdsl.language.symbols import symbol

if TYPE_CHECKING:
    from pdsl.solvers.fem.discretisation import Galerkin


class FunctionalSampler:
    """A `SiteSampler` with one site, for expressions of time, functionals and fields that do not depend on space."""

    shape: tuple[int, ...] = (1,)

    def __init__(self, system: "Galerkin", expressions: Sequence[Expr]) -> None:
        """Compiles the expressions. Raises Unsupported if they hold an integral that the equations do not."""
        plan = system.plan
        localised = [plan.localised(expression) for expression in expressions]
        self._system = system
        self._jets = jets_in(*localised)
        inputs = [symbol(TIME), *plan.functionals, *(jet.symbol for jet in self._jets)]
        self._kernel = Kernel(plan.statement, localised, inputs)

    def values(self, point: Point) -> list[Any]:
        """For each expression, an array that broadcasts to (batch, 1)."""
        system = self._system
        uniform = [point.states[jet.order(TIME)][:, system.columns[jet.field]] for jet in self._jets]
        inputs = [point.time, *system.assembler.functional_values(point).values(), *uniform]
        return self._kernel(*(np.reshape(part, (-1, 1)) for part in inputs), parameters=point.parameters)
