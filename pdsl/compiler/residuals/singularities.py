"""Enrichment functions: the closed forms that carry a solution's singularity at a corner.

Each form becomes the factor of a small network, which learns its strength and how that varies, as in the partition of
unity method of Melenk and Babuška, Comput. Methods Appl. Mech. Eng. 139 (1996). At a start in time the forms are the
repeated integrals of erfc: Carslaw and Jaeger, Conduction of Heat in Solids (Oxford, 2nd edition, 1959), appendix II.
In a plane they are harmonic: Grisvard, Elliptic Problems in Nonsmooth Domains (Pitman, 1985).

A `Corner` is any place where a solution may be singular: where two faces meet, where a wall meets the start of time, a
whole face with a thin layer, or the heart of a hole, which is a point deep inside it. Its `place` has the fixed
coordinates, and its `sides` the direction, 1 or -1 or 0 for both, in which the domain lies along each. `state` gives
the value of each field and derivative (jet variable) at `there`, a point near the corner. A `ratio` is the result of
`diffusivity`. A front is the diffusion layer that spreads from a wall. A region's level is the function that is
positive inside it. A network is `in_trial` if it is part of a trial function, which builds in the conditions. Units are
the network's Gaussians.
"""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.evaluation import evaluate
from pdsl.compiler.residuals.corners import Corner
from pdsl.compiler.residuals.pieces import placed
from pdsl.compiler.residuals.sampling import SamplingBoxes, wrapped
from pdsl.fields.base import Floats
from pdsl.fields.expression_trees import decode, encode
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import If, JetVariable, exp, jet_variables, partial, symbol

Location = Mapping[str, float]
FrozenState = Callable[[JetVariable], float]  # the value of each jet variable, for the equations' coefficients

_LEVELS = 10  # of ever smaller boxes of points about a corner, which reach a thousandth of the domain
_FRONT_WIDTH = 5  # diffusion lengths, beyond which a front is below a thousandth
_DEPTHS = 8  # times a corner's depth, within which its own length scale holds
_CORE = 0.1  # of the domain: within this distance of a corner, residuals count for less
_POLES = 6  # orders of them in a hole; the units take higher ones, which fade quickly
_FAINT = 1e-5  # of a field: a weaker pole is left to the units
_ON_THE_AXIS = 1e-3  # of a hole's size: its heart is found more accurately than this
_THIN = 60  # layers that would fit into the domain. Units resolve a thicker one, and its fourth power is rounding.
_LAYER_BOXES = 2.0 ** np.arange(5)  # their depths, in thicknesses of the layer
_SLOWER = 5  # a layer's rate that falls by more along its face is frozen, or the form would spread over the domain
_DIAGONAL_POINTS = 10  # at which a coefficient is looked at
_CONSTANT = 1e-6  # relative variation of a coefficient that a form need not follow
_NEWTON_STEPS = 6  # onto a surface, from a point near it
_FIRST_INSTANT = 1e-36  # of the run: the root of it is a length below rounding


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
            forms[field] = _fronts(statement, corner, ratio, there)
        else:
            x, y = _plane(statement, corner, value)
            forms[field] = _wedges(_in_plane(statement, corner, value), x, y, diffuses=ratio is not None)
    reaches, square = _surroundings(statement, corner, typical, there)
    easing = _root(square / (square + _CORE**2)) if forms and not corner.is_hole else sympy.S.One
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
        square = (_since(corner) + _depth(statement, corner, there) ** 2 / ratio) / duration
        return [times, _FRONT_WIDTH * np.sqrt(ratio * times)], square
    side = _side(statement, corner, ratio)
    sides = min(side, _DEPTHS * corner.depth or np.inf) * halves
    square = sum(part**2 for part in _plane(statement, corner, ratio))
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
        step, kink, *later = _fronts(statement, corner, ratio, {})
        if not orders[1] or exchange == 0:
            return kink if orders[1] else step
        # The kink's value on the wall is a root of the time, which the trial function would spread over the domain.
        # The next form cancels it. Both fade once the wall's value has settled.
        return (kink - corner.sides[1] * exchange * later[0]) / (1 + exchange**2 * ratio * _since(corner))
    if not ratio.is_Number:
        return None
    x, y = (side * part for side, part in zip(corner.sides, _plane(statement, corner, float(ratio))))
    x, y = (y, x) if orders[1] else (x, y)
    angle = sympy.atan2(y, x, evaluate=False)
    return x * angle + y * sympy.log(x**2 + y**2) / 2 if any(orders) else angle


def _names(statement: Statement, corner: Corner) -> list[str]:
    """The corner's coordinates. A surface counts as the first coordinate of space."""
    return [name for name, _ in corner.place] + list(statement.space[:1] if corner.surface else ())


def _depth(statement: Statement, corner: Corner, there: Location) -> Expr:
    """About the signed distance from the wall. In a periodic coordinate it has twice the period."""
    if corner.surface:
        # The level grows as a distance once it is divided by its slope on the surface, which Newton's method finds.
        level = statement.regions[corner.surface]
        slopes = {name: partial(level, symbol(name)) for name in statement.space}
        square = sum(slope**2 for slope in slopes.values())
        point = dict(there)
        for _ in range(_NEWTON_STEPS):
            steps = {name: evaluate(statement, level * slope / square, {}, point) for name, slope in slopes.items()}
            point |= {name: point[name] - float(step) for name, step in steps.items()}
        return level / np.nan_to_num(float(evaluate(statement, square, {}, point)) ** 0.5, nan=1.0)
    name, place = corner.place[1]
    if name in statement.periodic:
        return statement.length(name) / np.pi * sympy.sin(np.pi * (symbol(name) - place) / statement.length(name))
    return (corner.sides[1] or 1) * (symbol(name) - place)


def _since(corner: Corner) -> Expr:
    """The time that has passed since the corner's moment."""
    return corner.sides[0] * (symbol(TIME) - corner.place[0][1])


def _elapsed(statement: Statement, corner: Corner) -> Expr:
    """The time since the corner, kept above zero, so that at the start each form takes its limit from later times."""
    return If(_since(corner), _since(corner), _FIRST_INSTANT * statement.length(TIME))


def _root(square: Expr) -> Expr:
    """The square root as it stands: sympy's search for a simpler form would take longer than a small solve."""
    return sympy.Pow(square, sympy.S.Half, evaluate=False)


def _similar(elapsed: Expr, depth: Expr, diffusivity: Expr, count: int) -> list[Expr]:
    """The first `count` similarity solutions of the heat equation, at a `depth` from a wall and a time `elapsed`.

    They are those for a unit step in the wall's value, in its slope, and so on.
    """
    length = 2 * sympy.sqrt(diffusivity) * _root(elapsed)
    step = sympy.erfc(depth / length)
    bump = length * exp(-((depth / length) ** 2)) / np.sqrt(np.pi)
    forms = [step, depth * step - bump]
    for n in range(2, count):
        forms.append((depth * forms[-1] + length**2 / 2 * forms[-2]) / n)
    return forms


def _fronts(statement: Statement, corner: Corner, diffusivity: Expr, there: Location) -> list[Expr]:
    """The forms of a front that spreads from a wall, or from a break in the initial state."""
    depth = _depth(statement, corner, there)
    elapsed = _elapsed(statement, corner)
    step, kink, _ = forms = _similar(elapsed, depth, diffusivity, 3)
    name, place = corner.place[-1]
    if name in statement.periodic:
        return [(1 - step) * sympy.cos(np.pi * (symbol(name) - place) / statement.length(name)), depth - kink]
    if not corner.surface:
        return forms
    # A curved wall adds powers of the depth, which networks of the coordinates would be slow to learn.
    powers = [depth**power * form for form in (step, kink) for power in range(1, 4)]
    return [*forms, *powers, depth**4 * kink / elapsed]


def _mild(statement: Statement, corner: Corner, ratio: Expr | None, value: float, there: Location) -> list[Expr]:
    """The forms for a network inside a trial function, which already holds the corner's leading singularity.

    `ratio` is the field's diffusivity as an expression, or None, and `value` is that at `there`.
    """
    names = {name for name, _ in corner.place}
    if ratio is None or names & set(statement.periodic):
        return []
    read = [jet for equation in statement.equations for jet in jet_variables(equation.residual)]
    if corner.in_time:
        depth = _depth(statement, corner, there)
        elapsed = _elapsed(statement, corner)
        step, kink, *forms = _similar(elapsed, depth, ratio, 5)
        if not corner.surface:
            name, place = wall = corner.place[1]
            if place not in statement.domain[name]:  # no condition is built in where the initial state breaks
                forms = [step, kink, forms[0]]
            else:  # what drift or curvature adds beside a given slope or value
                gives_slope = any(wall in jet.at and name in jet.derivative for jet in read)
                forms.append(depth * (kink if gives_slope else step))
        return [form / elapsed for form in forms]  # the trial function multiplies its network by the time
    # The parts of z^2 log z and z^3 log z. The first has no mixed derivative in the corner, which may be read.
    ahead, across, angle, logarithm = _polar(corner, *_plane(statement, corner, value))
    real, imaginary = ahead * logarithm - across * angle, across * logarithm + ahead * angle
    forms = []
    for _ in range(2):
        real, imaginary = ahead * real - across * imaginary, ahead * imaginary + across * real
        forms += [real, imaginary]
    twisted = any(set(corner.place) <= set(jet.at) and names <= set(jet.derivative) for jet in read)
    return forms[2:] if twisted else forms


def _side(statement: Statement, corner: Corner, ratio: float) -> float:
    """The shorter side of the box in the corner's plane, once the second coordinate is scaled for that diffusivity."""
    (first, _), (second, _) = corner.place
    return min(statement.length(first), statement.length(second) / ratio**0.5)


def _plane(statement: Statement, corner: Corner, ratio: float) -> tuple[Expr, Expr]:
    """Coordinates about the corner in which the field spreads alike in both directions."""
    (first, a), (second, b) = corner.place
    size = _side(statement, corner, ratio)
    return (symbol(first) - a) / size, (symbol(second) - b) / (size * ratio**0.5)


def _in_plane(statement: Statement, corner: Corner, ratio: float) -> Corner:
    """The corner with its direction and depth in the coordinates of `_plane`."""
    direction = np.cos(corner.facing) + 1j * np.sin(corner.facing) / ratio**0.5
    depth = corner.depth * abs(direction) / _side(statement, corner, ratio)
    return replace(corner, facing=float(np.angle(direction)), depth=float(depth))


def _polar(corner: Corner, x: Expr, y: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """The real and imaginary parts of z = x + iy, its angle, and log |z|.

    z is turned so that the angle's cut points out of the domain.

    The corner's `facing` is the direction of the middle of its opening. Its `depth` is half the way to where the domain
    begins again behind it, or zero if it does not.
    """
    s, r = corner.sides if corner.opening is None else (np.cos(corner.facing), np.sin(corner.facing))
    ahead, across = s * x + r * y, s * y - r * x
    square = x**2 + y**2
    if corner.depth:
        # A cut that came back into the domain would be a jump that no point sees. That of z/(1 + z/depth) ends in time.
        scale = (1 + ahead / corner.depth) ** 2 + (across / corner.depth) ** 2
        angle = sympy.atan2(across, ahead + square / corner.depth, evaluate=False)
        return (ahead + square / corner.depth) / scale, across / scale, angle, sympy.log(square / scale) / 2
    return ahead, across, sympy.atan2(across, ahead, evaluate=False), sympy.log(square) / 2


def _wedges(corner: Corner, x: Expr, y: Expr, diffuses: bool) -> list[Expr]:
    """Harmonic functions that are singular at the corner. A field like a pressure is one order rougher.

    `x` and `y` are coordinates about the corner, from `_plane`. A field `diffuses` if an equation has its second
    derivatives along both. A hole gets a logarithm and poles. A re-entrant corner, whose `opening` is the angle that
    the domain fills, gets powers of the distance that are multiples of pi over that angle.
    """
    ahead, across, angle, logarithm = _polar(corner, x, y)
    square = ahead**2 + across**2 if corner.depth else x**2 + y**2

    def powers(*exponents: float) -> list[Expr]:
        return [square ** (p / 2) * wave(p * angle) for p in exponents for wave in (sympy.cos, sympy.sin)]

    if corner.is_hole:
        # The far field reaches a small hole's pole of order n with the nth power of its size.
        orders = min(_POLES, int(np.ceil(np.log(_FAINT) / np.log(corner.size)))) if corner.size else _POLES
        return [logarithm, *powers(*range(-1, -1 - orders, -1))]
    if not diffuses:
        return [angle, logarithm]
    if corner.opening:
        return powers(*(multiple * np.pi / corner.opening for multiple in (0.5, 1, 2)))
    forms = [angle, ahead * logarithm - across * angle, across * logarithm + ahead * angle]
    return forms if all(corner.sides) else forms + powers(0.5)


def _boxes(statement: Statement, corner: Corner, reaches: list[Floats]) -> SamplingBoxes:
    """Nested boxes that reach that far along each of the corner's coordinates, and fill the others."""
    bounds = np.array(list(statement.domain.values()), dtype=np.float64)
    lower, upper = (np.tile(ends, (len(reaches[0]), 1)) for ends in bounds.T)
    for (name, value), reach in zip(corner.place, reaches):
        axis = statement.coordinates.index(name)
        lower[:, axis], upper[:, axis] = value - reach, value + reach
    return wrapped(statement, SamplingBoxes(lower, upper))
