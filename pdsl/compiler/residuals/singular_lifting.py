"""Subtraction of singularities: closed-form solutions that take rough boundary data out of a trial function.

Where a wall's value jumps, or two conditions disagree in a corner, no smooth function meets them. The local solution
of the heat or Laplace equation does, and what it leaves of the conditions is smooth.

A trial function is an expression of a network that meets the conditions whatever the network is. A wall is a face of
the box in space. A `BoundaryFunctional` is a linear condition on a face: `of` applies its left side to a function, and
`value` is its right side. A form is a closed-form singular solution. A field's `Scale` has its typical level, `offset`,
and its typical variation, `size`.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import breaks, nudge
from pdsl.compiler.residuals.boundary_functionals import BoundaryFunctional, NoTrialFunction
from pdsl.compiler.residuals.corners import Corner
from pdsl.compiler.residuals.pieces import placed
from pdsl.compiler.residuals.resolving_points import largest
from pdsl.compiler.residuals.singularities import FrozenState, diffusivity, leading_form, singularity
from pdsl.compiler.scales import Scale
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import Floor, If, symbol

Conditions = dict[str, list[BoundaryFunctional]]  # of one field, by the coordinate that they fix

AGREEMENT = 1e-9  # of a field's magnitude: conditions that differ by more do so by more than rounding
_OFFSET_SHARE = 1e-4  # of a field's offset in its magnitude, so that `AGREEMENT` lies above the offset's rounding
_MOST_STEPS = 8  # along a coordinate. More would swell the trial function, and leave it rough, so it is declined.


def magnitude(scale: Scale) -> float:
    """The size against which a field's conditions are compared."""
    return scale.size + _OFFSET_SHARE * abs(scale.offset)


def has_a_layer(statement: Statement, scales: Mapping[str, Scale]) -> bool:
    """Whether the equations allow a thin layer on a face.

    That is so if `singularity` proposes a form for some face, with each field constant at its offset.
    """
    faces = [
        Corner(((name, place),), (side,))
        for name in statement.space
        if name not in statement.periodic
        for place, side in zip(statement.domain[name], (1, -1))
    ]
    middle = {name: sum(bounds) / 2 for name, bounds in statement.domain.items()}
    return any(singularity(statement, face, _at_rest(scales), middle, False).forms for face in faces)


def without_steps(
    statement: Statement, name: str, along: Conditions, scales: Mapping[str, Scale]
) -> tuple[Expr, Conditions]:
    """The singular solutions that take up jumps in the values given on walls, and the conditions on the rest.

    `name` is the field, and `along` has its conditions. The first result is a sum of forms, to be added to the trial
    function. The second is the conditions with that sum's contribution subtracted from their values.
    """
    singular = sympy.S.Zero
    places = breaks(statement)
    steps = [(other, place) for other in places if len(places[other]) <= _MOST_STEPS for place in places[other]]
    walls = [(key, index) for key in along if key != TIME for index in range(len(along[key]))]
    for (coordinate, index), (other, place) in product(walls, steps):
        wall = along[coordinate][index]
        if wall.order or not wall.side(statement) or other in statement.periodic or not wall.value.has(If, Floor):
            continue
        hair = nudge(*statement.domain[other])
        after, before = (placed(statement, wall.value, {other: place + step}) for step in (hair, -hair))
        gap = after - before
        if not largest(statement, gap) > AGREEMENT * magnitude(scales[name]):
            continue
        corner = Corner(((other, place), (coordinate, wall.place)), (1, wall.side(statement)))
        ratio = diffusivity(statement, corner, name, _at_rest(scales))
        if ratio is None or (form := leading_form(statement, corner, ratio, (0, 0))) is None:
            continue
        # On the wall, the form is the gap beyond the step and zero before it.
        beyond = symbol(other) - place
        form = gap * (If(beyond, form, 0) if other == TIME else 1 - form / np.pi)
        singular += form
        along = {
            key: [
                replace(item, value=item.value - (If(beyond, gap, 0) if item is wall else item.of(statement, form)))
                for item in group
            ]
            for key, group in along.items()
        }
    return singular, along


def without_disagreements(
    statement: Statement, name: str, along: Conditions, scales: Mapping[str, Scale]
) -> tuple[Expr, Conditions]:
    """The singular solutions that take up what conditions disagree by at corners, and the conditions on the rest.

    The arguments and results are as for `without_steps`. Raises NoTrialFunction if no known form fits a disagreement.
    """
    singular = sympy.S.Zero
    ordered = sorted((item for group in along.values() for item in group), key=lambda item: item.coordinate != TIME)
    for first, second in combinations(ordered, 2):
        if first.coordinate == second.coordinate or not (first.side(statement) and second.side(statement)):
            continue
        # For a smooth field, the two conditions could be applied in either order.
        gap = first.of(statement, second.value) - second.of(statement, first.value)
        usual = magnitude(scales[name]) * first.steepness(statement) * second.steepness(statement)
        if not largest(statement, gap / usual) > AGREEMENT:
            continue
        places = tuple((item.coordinate, item.place) for item in (first, second))
        corner = Corner(places, (first.side(statement), second.side(statement)))
        ratio = diffusivity(statement, corner, name, _at_rest(scales))
        orders = first.order, second.order
        if ratio is None or (form := leading_form(statement, corner, ratio, orders, second.coefficients[0])) is None:
            raise NoTrialFunction(f"{first.origin.cite()} and {second.origin.cite()} disagree where they meet")
        on_first, on_second = (_trace(statement, item, form, corner) for item in (first, second))
        form *= gap / (first.of(statement, on_second) - second.of(statement, on_first))
        singular += form
        along = {
            coordinate: [replace(item, value=item.value - _trace(statement, item, form, corner)) for item in group]
            for coordinate, group in along.items()
        }
    return singular, along


def _trace(statement: Statement, item: BoundaryFunctional, form: Expr, corner: Corner) -> Expr:
    """What a singular form gives in a condition. On a face through its corner, that is the limit along the face."""
    if corner.in_time:
        return sympy.S.Zero if item.coordinate == TIME else item.of(statement, form)
    trace = item.of(statement, form)
    if (item.coordinate, item.place) not in corner.place:
        return trace
    steps = {name: side * nudge(*statement.domain[name]) for (name, _), side in zip(corner.place, corner.sides)}
    return trace.xreplace({symbol(name): symbol(name) + step for name, step in steps.items()})


def _at_rest(scales: Mapping[str, Scale]) -> FrozenState:
    """The state in which each field is constant, at its offset."""
    return lambda jet: 0 if jet.derivative else scales[jet.field].offset
