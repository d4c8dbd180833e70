"""Enrichment functions: the closed forms that carry a solution's singularity at a corner.

Each form becomes the factor of a small network, which learns its strength and how that varies, as in the partition of
unity method of Melenk and Babuška, Comput. Methods Appl. Mech. Eng. 139 (1996). This module chooses them: at a start
in time from `similarity_solutions`, and in a plane from `harmonic_forms`.

A `Corner` is any place where a solution may be singular: where two faces meet, where a wall meets the start of time, a
whole face with a thin layer, or the heart of a hole, which is a point deep inside it. Its `place` has the fixed
coordinates, and its `sides` the direction, 1 or -1 or 0 for both, in which the domain lies along each. `state` gives
the value of each field and derivative (jet variable) at `there`, a point near the corner. A `ratio` is the result of
`diffusivity`. A front is the diffusion layer that spreads from a wall.
A network is `in_trial` if it is part of a trial function, which builds in the conditions. Units are
the network's Gaussians.
"""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.residuals.corners import Corner
from pdsl.compiler.residuals.harmonic_forms import (
    isotropic_coordinates,
    isotropic_corner,
    polar_parts,
    shorter_side,
    wedge_forms,
)
from pdsl.compiler.residuals.pieces import placed
from pdsl.compiler.residuals.sampling import SamplingBoxes, wrapped
from pdsl.compiler.residuals.similarity_solutions import (
    Location,
    elapsed_time,
    front_forms,
    plain_root,
    repeated_erfc,
    time_since,
    wall_distance,
)
from pdsl.fields.base import Floats
from pdsl.fields.expression_trees import decode, encode
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import JetVariable, exp, jet_variables, partial, symbol

FrozenState = Callable[[JetVariable], float]  # the value of each jet variable, for the equations' coefficients

_LEVELS = 10  # of ever smaller boxes of points about a corner, which reach a thousandth of the domain
_FRONT_WIDTH = 5  # diffusion lengths, beyond which a front is below a thousandth
_DEPTHS = 8  # times a corner's depth, within which its own length scale holds
_CORE = 0.1  # of the domain: within this distance of a corner, residuals count for less
_ON_THE_AXIS = 1e-3  # of a hole's size: its heart is found more accurately than this
_THIN = 60  # layers that would fit into the domain. Units resolve a thicker one, and its fourth power is rounding.
_LAYER_BOXES = 2.0 ** np.arange(5)  # their depths, in thicknesses of the layer
_SLOWER = 5  # a layer's rate that falls by more along its face is frozen, or the form would spread over the domain
_DIAGONAL_POINTS = 10  # at which a coefficient is looked at
_CONSTANT = 1e-6  # relative variation of a coefficient that a form need not follow


@dataclass(frozen=True)
class Singularity:
    """The forms that each field may take at a corner, and the boxes in which points must test them.

    `easing` weighs the residual: it falls to zero at the corner, where a large residual makes only a small error.
    """

    corner: Corner
    forms: Mapping[str, list[Expr]]
    easing: Expr
    boxes: SamplingBoxes

    def saved(self) -> dict[str, Any]:
        """The singularity as plain data for a saved fit, from which `restored` makes it again.

        "corner" has the `Corner`'s attributes in order, "forms" and "easing" have their expressions as encoded trees,
        and "boxes" has the boxes' `lower` and `upper` corners.
        """
        forms = {name: [*map(encode, own)] for name, own in self.forms.items()}
        return {
            "corner": astuple(self.corner),
            "forms": forms,
            "easing": encode(self.easing),
            "boxes": vars(self.boxes),
        }

    @classmethod
    def restored(cls, saved: Mapping[str, Any]) -> Self:
        """The singularity that `saved` wrote down."""
        place, sides, *rest = saved["corner"]
        corner = Corner(tuple(map(tuple, place)), tuple(sides), *rest)
        forms = {name: [*map(decode, own)] for name, own in saved["forms"].items()}
        return cls(corner, forms, decode(saved["easing"]), SamplingBoxes(**saved["boxes"]))


def singularity(
    statement: Statement, corner: Corner, state: FrozenState, there: Location, in_trial: bool
) -> Singularity:
    """The singular forms that the equations allow at the corner, with their coefficients frozen in `state`.

    The network `in_trial` gets only milder forms: one that jumps in the corner would undo the built-in conditions.
    """
    if corner.is_face:
        return _layer(statement, corner, state, there, in_trial)
    if corner.size and (len(corner.place) > 2 or _is_on_the_axis(statement, corner)):
        return _cavity(statement, corner)
    forms = {}
    typical = 1.0  # diffusivity of the last field that has forms
    for field, own in statement.fields.items():
        if not set(_names(statement, corner)) <= set(own):
            continue
        ratio = diffusivity(statement, corner, field, state)
        value = 1.0 if ratio is None else float(evaluate(statement, ratio, {}, there))
        if not 0 < value < np.inf or (corner.in_time and ratio is None):
            continue
        typical = value
        if in_trial and corner.opening is None:
            forms[field] = _mild(statement, corner, ratio, value, there)
        elif corner.in_time:
            forms[field] = front_forms(statement, corner, ratio, there)
        else:
            x, y = isotropic_coordinates(statement, corner, value)
            forms[field] = wedge_forms(isotropic_corner(statement, corner, value), x, y, diffuses=ratio is not None)
    reaches, square = _surroundings(statement, corner, typical, there)
    easing = plain_root(square / (square + _CORE**2)) if forms and not corner.is_hole else sympy.S.One
    return Singularity(corner, forms, easing, _boxes(statement, corner, reaches))


def _surroundings(statement: Statement, corner: Corner, ratio: float, there: Location) -> tuple[list[Floats], Expr]:
    """How far nested boxes reach along the corner's two coordinates, and the squared distance from it.

    Both follow a field of that diffusivity. The distance is a share of what the corner affects. A hole needs no boxes.
    """
    halves = 0.5 ** np.arange(1.0, 1 if corner.is_hole else _LEVELS + 1)
    if corner.in_time:
        # The corner is over once its front has crossed the domain.
        across = min(map(statement.length, _names(statement, corner)[1:]))
        duration = min(statement.length(TIME), across**2 / ratio)
        times = duration * halves**2
        square = (time_since(corner) + wall_distance(statement, corner, there) ** 2 / ratio) / duration
        return [times, _FRONT_WIDTH * np.sqrt(ratio * times)], square
    side = shorter_side(statement, corner, ratio)
    sides = min(side, _DEPTHS * corner.depth or np.inf) * halves
    square = sum(part**2 for part in isotropic_coordinates(statement, corner, ratio))
    if corner.depth:
        square *= (side / (2 * sides[0])) ** 2
    return [sides, sides * ratio**0.5], square


def crossed(first: Singularity, second: Singularity, field: str) -> list[Expr]:
    """The further forms of a field where the fronts from two walls cross: there the solution is their product."""
    places = [[name for name, _ in found.corner.place] for found in (first, second)]
    if places[0] == places[1] or not all(len(names) == 2 and names[0] == TIME for names in places):
        return []
    return [a * b for a in first.forms.get(field, [])[:2] for b in second.forms.get(field, [])[:2]]


def _is_on_the_axis(statement: Statement, corner: Corner) -> bool:
    """Whether a small hole in (r, z) lies on the axis, and so is a cavity in space and not a ring."""
    place = dict(corner.place)
    return (
        statement.system == "cylindrical"
        and "z" in place
        and abs(place.get("r", np.inf)) < _ON_THE_AXIS * corner.size * statement.length("r")
    )


def _cavity(statement: Statement, corner: Corner) -> Singularity:
    """The fundamental solution of Laplace's equation about a small hole in space, and its dipoles.

    The corner's `size` is the hole's, as a share of the domain. On the axis of (r, z), the hole has one dimension more
    than it has coordinates.
    """
    axial = _is_on_the_axis(statement, corner)
    unit = statement.length(corner.place[0][0])
    gaps = {name: (symbol(name) - place) / unit for name, place in corner.place}
    square = sum(gap**2 for gap in gaps.values())
    source = square ** (1 - (len(gaps) + axial) / 2)
    poles = [source, *(gap * source / square for name, gap in gaps.items() if not (axial and name == "r"))]
    forms = {field: poles for field, own in statement.fields.items() if gaps.keys() <= set(own)}
    return Singularity(corner, forms, sympy.S.One, SamplingBoxes.none(statement))


def _layer(statement: Statement, corner: Corner, state: FrozenState, there: Location, in_trial: bool) -> Singularity:
    """The forms exp(-s) and s exp(-s) of a thin boundary layer on a face, where s is the stretched distance from it.

    A field gets them only if its layer is too thin for the network to find from the residual.
    """
    ((name, place),) = corner.place
    forms = {}
    thinnest = np.inf
    read = [jet for equation in statement.equations for jet in jet_variables(equation.residual)]
    for field in statement.fields:
        # Only a network whose own values on the face are subtracted in its trial function has the layer of its field.
        if in_trial and not any(jet.field == field and (name, place) in jet.at for jet in read):
            continue
        own = [JetVariable(field, (name,) * order) for order in range(3)]
        for equation in (item for item in statement.equations if own[2] in jet_variables(item.residual)):
            # exp(-rate * depth) solves a u'' + b u' + c u = 0.
            c, b, a = (partial(equation.residual, jet.symbol) for jet in own)
            drift = corner.sides[0] * b / (2 * a)
            rate = _on_site(statement, corner, drift + sympy.sqrt(drift**2 - c / a), state)
            here = float(evaluate(statement, rate, {}, there))
            if _THIN < here * statement.length(name) < _THIN**4:
                if not (evaluate(statement, rate, {}, _diagonal(statement)) > here / _SLOWER).all():
                    rate = here
                stretched = rate * corner.sides[0] * (symbol(name) - place)
                forms[field] = [exp(-stretched), stretched * exp(-stretched)]
                thinnest = min(thinnest, 1 / here)
    return Singularity(corner, forms, sympy.S.One, _boxes(statement, corner, [thinnest * _LAYER_BOXES]))


def _on_site(statement: Statement, corner: Corner, expression: Expr, state: FrozenState) -> Expr:
    """A coefficient with the fields and the corner's coordinates as numbers, or a number if it then seems constant.

    Any value makes a valid form. A poor one only leaves more to the network.
    """
    expression = expression.xreplace({jet.symbol: sympy.Float(state(jet)) for jet in jet_variables(expression)})
    expression = placed(statement, expression, corner.inside(statement))
    values = evaluate(statement, expression, {}, _diagonal(statement))
    return sympy.Float(values[0]) if np.allclose(values, values[0], rtol=_CONSTANT, atol=0) else expression


def _diagonal(statement: Statement) -> dict[str, Floats]:
    """A few points along the diagonal of the box."""
    return {name: np.linspace(*ends, _DIAGONAL_POINTS + 2)[1:-1] for name, ends in statement.domain.items()}


def diffusivity(statement: Statement, corner: Corner, field: str, state: FrozenState) -> Expr | None:
    """The ratio of the field's coefficients at a corner: D in u_t = D u_xx, or in u_xx + D u_yy = 0.

    The corner's coordinates are t and x, or x and y. None if no equation has the two as its highest derivatives.
    """
    names = _names(statement, corner)
    first, second = (JetVariable(field, (name,) * (1 if name == TIME else 2)) for name in names)
    for equation in statement.equations:
        present = jet_variables(equation.residual)
        if first in present and second in present and first.differentiated(names[0]) not in present:
            ratio = partial(equation.residual, second.symbol) / partial(equation.residual, first.symbol)
            return _on_site(statement, corner, -corner.sides[0] * ratio if names[0] == TIME else ratio, state)
    return None


def leading_form(
    statement: Statement, corner: Corner, ratio: Expr, orders: tuple[int, int], exchange: Expr = sympy.S.Zero
) -> Expr | None:
    """The solution that alone makes up for a disagreement between conditions of these orders, if one is known.

    The second condition may hold the value too, times `exchange`.
    """
    if sum(orders) > 1:
        return None
    if corner.in_time:
        step, kink, *later = front_forms(statement, corner, ratio, {})
        if not orders[1] or exchange == 0:
            return kink if orders[1] else step
        # The kink's value on the wall is a root of the time, which the trial function would spread over the domain.
        # The next form cancels it. Both fade once the wall's value has settled.
        return (kink - corner.sides[1] * exchange * later[0]) / (1 + exchange**2 * ratio * time_since(corner))
    if not ratio.is_Number:
        return None
    x, y = (side * part for side, part in zip(corner.sides, isotropic_coordinates(statement, corner, float(ratio))))
    x, y = (y, x) if orders[1] else (x, y)
    angle = sympy.atan2(y, x, evaluate=False)
    return x * angle + y * sympy.log(x**2 + y**2) / 2 if any(orders) else angle


def _names(statement: Statement, corner: Corner) -> list[str]:
    """The corner's coordinates. A surface counts as the first coordinate of space."""
    return [name for name, _ in corner.place] + list(statement.space[:1] if corner.surface else ())


def _mild(statement: Statement, corner: Corner, ratio: Expr | None, value: float, there: Location) -> list[Expr]:
    """The forms for a network inside a trial function, which already holds the corner's leading singularity.

    `ratio` is the field's diffusivity as an expression, or None, and `value` is that at `there`.
    """
    names = {name for name, _ in corner.place}
    if ratio is None or names & set(statement.periodic):
        return []
    read = [jet for equation in statement.equations for jet in jet_variables(equation.residual)]
    if corner.in_time:
        depth = wall_distance(statement, corner, there)
        elapsed = elapsed_time(statement, corner)
        step, kink, *forms = repeated_erfc(elapsed, depth, ratio, 5)
        if not corner.surface:
            name, place = wall = corner.place[1]
            if place not in statement.domain[name]:  # no condition is built in where the initial state breaks
                forms = [step, kink, forms[0]]
            else:  # what drift or curvature adds beside a given slope or value
                gives_slope = any(wall in jet.at and name in jet.derivative for jet in read)
                forms.append(depth * (kink if gives_slope else step))
        return [form / elapsed for form in forms]  # the trial function multiplies its network by the time
    # The parts of z^2 log z and z^3 log z. The first has no mixed derivative in the corner, which may be read.
    ahead, across, angle, logarithm = polar_parts(corner, *isotropic_coordinates(statement, corner, value))
    real, imaginary = ahead * logarithm - across * angle, across * logarithm + ahead * angle
    forms = []
    for _ in range(2):
        real, imaginary = ahead * real - across * imaginary, ahead * imaginary + across * real
        forms += [real, imaginary]
    twisted = any(set(corner.place) <= set(jet.at) and names <= set(jet.derivative) for jet in read)
    return forms[2:] if twisted else forms


def _boxes(statement: Statement, corner: Corner, reaches: list[Floats]) -> SamplingBoxes:
    """Nested boxes that reach that far along each of the corner's coordinates, and fill the others."""
    bounds = np.array(list(statement.domain.values()), dtype=np.float64)
    lower, upper = (np.tile(ends, (len(reaches[0]), 1)) for ends in bounds.T)
    for (name, value), reach in zip(corner.place, reaches):
        axis = statement.coordinates.index(name)
        lower[:, axis], upper[:, axis] = value - reach, value + reach
    return wrapped(statement, SamplingBoxes(lower, upper))
