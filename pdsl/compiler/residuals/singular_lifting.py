"""Where the conditions on walls are rough, and the singular solutions that take that out of a trial function."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations, product

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import breaks, nudge
from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.residuals.boundary_functionals import BoundaryFunctional, NoTrialFunction
from pdsl.compiler.residuals.corners import Corner
from pdsl.compiler.residuals.pieces import placed
from pdsl.compiler.residuals.singularities import State, diffusivity, leading_form, singularity
from pdsl.compiler.scales import Scale
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import Floor, If, symbol

AGREEMENT = 1e-9  # of a field's magnitude: conditions that differ by more do so by more than rounding
_MOST_STEPS = 8  # along a coordinate


def has_a_layer(statement: Statement, scales: Mapping[str, Scale]) -> bool:
    """Whether the equations allow a thin layer on a face."""
    ends = [(name, pair) for name in statement.space for pair in zip(statement.domain[name], (1, -1))]
    faces = [Corner(((name, place),), (side,)) for name, (place, side) in ends if name not in statement.periodic]
    middle = {name: sum(bounds) / 2 for name, bounds in statement.domain.items()}
    return any(singularity(statement, face, _at_rest(scales), middle, False).forms for face in faces)


def without_steps(
    statement: Statement, name: str, along: dict[str, list[BoundaryFunctional]], scales: Mapping[str, Scale]
) -> tuple[Expr, dict[str, list[BoundaryFunctional]]]:
    """The singular solutions that take up jumps in the values given on walls, and the conditions on the rest."""
    singular, places = sympy.S.Zero, breaks(statement)
    steps = [(other, place) for other in places if len(places[other]) <= _MOST_STEPS for place in places[other]]
    walls = [
        (coordinate, index) for coordinate in along if coordinate != TIME for index in range(len(along[coordinate]))
    ]
    for (coordinate, index), (other, place) in product(walls, steps):
        wall, hair = along[coordinate][index], nudge(*statement.domain[other])
        if wall.order or not wall.side(statement) or other in statement.periodic or not wall.value.has(If, Floor):
            continue
        gap = placed(statement, wall.value, {other: place + hair}) - placed(
            statement, wall.value, {other: place - hair}
        )
        if not largest(statement, gap) > AGREEMENT * magnitude(scales[name]):
            continue
        corner = Corner(((other, place), (coordinate, wall.place)), (1, wall.side(statement)))
        ratio = diffusivity(statement, corner, name, _at_rest(scales))
        if ratio is None or (form := leading_form(statement, corner, ratio, (0, 0))) is None:
            continue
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
    statement: Statement, name: str, along: dict[str, list[BoundaryFunctional]], scales: Mapping[str, Scale]
) -> tuple[Expr, dict[str, list[BoundaryFunctional]]]:
    """The singular solutions that take up what conditions disagree by at corners, and the conditions on the rest."""
    singular = sympy.S.Zero
    ordered = sorted((item for group in along.values() for item in group), key=lambda item: item.coordinate != TIME)
    for first, second in combinations(ordered, 2):
        if first.coordinate == second.coordinate or not (first.side(statement) and second.side(statement)):
            continue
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
    if corner.place[0][0] == TIME:
        return sympy.S.Zero if item.coordinate == TIME else item.of(statement, form)
    trace = item.of(statement, form)
    if (item.coordinate, item.place) not in corner.place:
        return trace
    steps = {name: side * nudge(*statement.domain[name]) for (name, _), side in zip(corner.place, corner.sides)}
    return trace.xreplace({symbol(name): symbol(name) + step for name, step in steps.items()})


def _at_rest(scales: Mapping[str, Scale]) -> State:
    return lambda jet: 0 if jet.derivative else scales[jet.field].offset


def magnitude(scale: Scale) -> float:
    return scale.size + 1e-4 * abs(scale.offset)


def largest(statement: Statement, expression: Expr) -> float:
    random = np.random.default_rng(0)
    points = {name: random.uniform(*ends, 256) for name, ends in statement.domain.items()}
    return float(np.abs(evaluate(statement, expression, {}, points)).max())
