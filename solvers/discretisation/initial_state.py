"""The default way from a problem's guesses and initial conditions to a state, by the discretisation's interpolation.

A `Point` is not a place: it holds a batch of states and their time derivatives, each as (batch, unknowns), with their
times and parameters. A march is an integration in time, or along the coordinate that plays its part.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from sympy import Expr

from pdsl.compiler.point import Point
from pdsl.fields.base import Floats
from pdsl.kernel.evaluator import Kernel
from pdsl.language.symbols import jet_variables, symbol
from pdsl.solvers.discretisation.sampling import Points, PointSampler

if TYPE_CHECKING:
    from pdsl.solvers.discretisation.interface import Discretisation


def write_start(system: Discretisation, point: Point) -> None:
    """Writes the guesses and the initial conditions into the point's states."""
    plan = system.plan
    given = [(name, 0, value) for name, value in plan.statement.guess.items()]
    if plan.march:
        given += [(start.field, start.order, start.value) for start in plan.march.initial]
    for name, order, value in given:
        columns = system.columns[name]
        for member in range(len(point.states[0])):
            function = partial(_starting_values, system, value, point.member(member))
            point.states[order][member, columns] = system.state_of({name: function})[0, columns]


def _starting_values(system: Discretisation, value: Expr, point: Point, points: Points) -> Floats:
    """A guess or an initial value at these points, for a batch of one."""
    plan = system.plan
    if jet_variables(value):  # an initial value that is given in terms of others
        return np.ravel(PointSampler(system, [value], points).values(point)[0])
    places = {**points, **({plan.march.coordinate: point.time} if plan.march else {})}
    kernel = Kernel(plan.statement, [value], [symbol(name) for name in places])
    return kernel(*places.values(), parameters=point.parameters)[0]
