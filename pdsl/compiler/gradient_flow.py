"""Recognises a gradient flow, u_t = A u + f(u) with A self-adjoint and f = -F', and derives its energy.

The stabilised exponential scalar auxiliary variable (sESAV) schemes need that energy, and a bound on f' over the values
that the maximum principle allows: Ju, Li and Qiao, Journal of Scientific Computing 92 (2022). What cannot be proved to
be a gradient flow is not taken for one.

Here u_t is the rate, f the force, and F the potential. A drift is the coefficient of a first derivative in space. In
exp(s - E1), E1 is the integral of the potential and s is the auxiliary variable that tracks it. A jet variable is a
field or one of its derivatives, taken as a plain symbol. An enclosure is a bound by interval arithmetic.
"""

from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import is_jump, switches
from pdsl.compiler.enclosure.identities import are_identical
from pdsl.compiler.enclosure.subterms import subterms
from pdsl.compiler.enclosure.zeros import bounds_over, coordinate_box, largest_magnitude
from pdsl.compiler.lengthscales.features import feature_edges
from pdsl.compiler.scales import field_scales
from pdsl.kernel.evaluator import Kernel
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import (
    Convolve,
    Integral,
    JetVariable,
    jet_variables,
    nonlocal_terms,
    outer_derivatives,
    partial,
    symbol,
)
from pdsl.numerics.bisection import Boxes
from pdsl.numerics.point_sets import kronecker_points
from pdsl.numerics.polynomials import Floats, composite_gauss, subdivided

# For the potential of a force that is no polynomial: exact to rounding for one that turns a few times.
_POTENTIAL_RULE = composite_gauss(np.linspace(0, 1, 3), 12)
# How far beyond its first values a field is tried, in multiples of their size. Each is 0.6% more than the one before.
_EXCURSIONS = np.append(0, np.geomspace(1e-4, 1e6, 4000))
_AT_ONCE = 100  # excursions that are enclosed together
_PARTS_OF_A_CELL = 4  # along each coordinate, on which the force is enclosed. More would give a closer bound.
_SAMPLES = 1000  # of the potential, whose range serves only as a unit
_UNITS_PER_RANGE = 4  # of the potential: the auxiliary variable's exponent then stays well below one


class NotAGradientFlow(Exception):
    """The message is a clause that says why."""


@dataclass(frozen=True)
class GradientFlow:
    """The energy is the integral of `quadratic + potential` over space, plus what the conditions add at the boundary.

    The potential is zero where the field is, or, if the force has no value there, where the field typically is.
    """

    field: str
    linear: Expr  # A u
    force: Expr  # f(u)
    quadratic: Expr
    potential: Expr  # F(u); a closed form for a polynomial force, and a quadrature rule otherwise
    measure: Expr  # the volume element of the coordinate system


@dataclass(frozen=True)
class Reach:
    """Bounds over the values that the field can reach."""

    slope: float  # a bound on abs(f'(u))
    unit_density: float  # of energy, from the potential's range, so that exp(s - E1) does not depend on the units


def gradient_flow(statement: Statement) -> GradientFlow:
    """The parts of the statement's equation, and of its energy. Raises NotAGradientFlow."""
    if len(statement.fields) > 1 or statement.family or TIME not in statement.domain:
        raise NotAGradientFlow("it is not the evolution in time of a single field")
    (field,) = statement.fields
    rate = _rate(statement, field)
    _check_autonomous(statement, rate)
    force, coefficients = _split(rate, field)
    linear = sympy.Add(*(coefficient * unknown for unknown, coefficient in coefficients.items()))
    operands = {term.args[1] for term in nonlocal_terms(rate) if jet_variables(term)}
    if (
        any(map(jet_variables, coefficients.values()))
        or operands - {JetVariable(field).symbol}
        or not are_identical(statement, rate, linear + force, coordinate_box(statement))
    ):
        raise NotAGradientFlow("its terms with derivatives or convolutions are not linear")
    _check_flux_form(statement, field)
    measure = symbol("r") ** statement.radial_power
    quadratic = _quadratic(statement, field, coefficients, measure)
    return GradientFlow(field, linear, force, quadratic, _potential(statement, field, force), measure)


def _rate(statement: Statement, field: str) -> Expr:
    """What the equation gives for the field's derivative in time."""
    (equation,) = statement.equations
    rate = JetVariable(field, (TIME,)).symbol
    mass = partial(equation.residual, rate)
    if any(switch.along(statement) == TIME for switch in switches(statement, equation.written)):
        raise NotAGradientFlow("it is driven in time")
    if mass == 0 or not mass.free_symbols <= set(map(symbol, statement.parameters)):
        raise NotAGradientFlow(f"the coefficient of {field}_t is not a constant")
    return -equation.residual.xreplace({rate: sympy.S.Zero}) / mass


def _check_autonomous(statement: Statement, rate: Expr) -> None:
    """Raises NotAGradientFlow if the rate or a boundary condition depends on time, or a condition is nonlinear."""
    on_boundaries = [condition.residual for condition in statement.conditions if TIME not in condition.fixed]
    for part in (rate, *on_boundaries):
        if part.has(symbol(TIME), Integral) or any(jet.order(TIME) or jet.at for jet in jet_variables(part)):
            raise NotAGradientFlow("it is driven in time, or has integrals or values at fixed places")
    for condition in statement.conditions:
        if any(jet_variables(partial(condition.residual, jet.symbol)) for jet in jet_variables(condition.residual)):
            raise NotAGradientFlow(f"{condition.origin.cite()} is not linear")


def _split(rate: Expr, field: str) -> tuple[Expr, dict[Expr, Expr]]:
    """The rate as the force plus linear terms: the force, and the coefficient of each of those terms.

    The terms are the field's derivatives, its convolutions, and the field itself.
    """
    value = JetVariable(field).symbol
    spatial = [*(jet.symbol for jet in jet_variables(rate) if jet.derivative), *nonlocal_terms(rate)]
    force = rate.xreplace(dict.fromkeys(spatial, sympy.S.Zero))
    coefficients = {unknown: partial(rate, unknown) for unknown in spatial if jet_variables(unknown)}
    # What is left of the terms in the field itself is such as convolve(K, 1)*u.
    hidden = {term: sympy.Dummy() for term in nonlocal_terms(rate)}
    rest = sympy.expand((partial(rate, value) - partial(force, value)).xreplace(hidden))
    coefficients[value] = rest.xreplace({dummy: term for term, dummy in hidden.items()})
    return force, coefficients


def _check_flux_form(statement: Statement, field: str) -> None:
    """Raises NotAGradientFlow if a factor jumps outside a derivative, as k may in k*u_xx.

    That amounts to a drift right at the jump.
    """
    written = statement.equations[0].written
    hidden = {term: sympy.Dummy(real=True) for term in outer_derivatives(written) if jet_variables(term)}
    outer = written.xreplace(hidden)
    curvatures = [jet.symbol for jet in jet_variables(outer) if len(jet.derivative) > 1]
    for term in (*hidden.values(), *curvatures):
        if any(is_jump(statement, switch.term) for switch in switches(statement, partial(outer, term))):
            raise NotAGradientFlow(f"it transports {field} across a jump of a coefficient, which no energy does")


def _quadratic(statement: Statement, field: str, coefficients: dict[Expr, Expr], measure: Expr) -> Expr:
    """The density whose variation is minus the linear terms, if they are self-adjoint.

    Raises NotAGradientFlow if they are not. `measure` is the volume element.
    """
    value = JetVariable(field).symbol
    density = []
    # div(k grad(u)) has first derivatives of u, and only those drifts come from an energy.
    allowed_drifts = dict.fromkeys(statement.space, sympy.S.Zero)
    for unknown, coefficient in coefficients.items():
        derivative = () if unknown.func == Convolve else jet_variables(unknown)[0].derivative
        order = len(derivative)
        if unknown.func == Convolve:
            _check_symmetric(statement, unknown.args[0], coefficient)
        if order > 2 and (order % 2 or coefficient.has(*map(symbol, statement.space))):
            raise NotAGradientFlow(f"its terms of order {order} are not the variation of an energy")
        if order == 0:
            density.append(-coefficient * value * unknown / 2)
        elif order % 2 == 0:
            left, right = (JetVariable(field, half).symbol for half in (derivative[::2], derivative[1::2]))
            density.append(-((-1) ** (order // 2)) * coefficient * left * right / 2)
        if order == 2:
            for first, second in (derivative, derivative[::-1]):
                allowed_drifts[first] += partial(measure * coefficient, symbol(second)) / measure / 2
    for name, allowed in allowed_drifts.items():
        drift = coefficients.get(JetVariable(field, (name,)).symbol, sympy.S.Zero)
        if not are_identical(statement, drift, allowed, coordinate_box(statement)):
            raise NotAGradientFlow(f"it transports {field} along {name}, which no energy does")
    return sympy.Add(*density)


def _check_symmetric(statement: Statement, kernel: Expr, coefficient: Expr) -> None:
    """Raises NotAGradientFlow unless a convolution is self-adjoint: its kernel even, its coefficient constant."""
    displacements = {symbol(name): (-statement.length(name), statement.length(name)) for name in statement.space}
    mirrored = kernel.xreplace({item: -item for item in displacements})
    if coefficient.has(*displacements) or not are_identical(statement, kernel, mirrored, displacements):
        raise NotAGradientFlow("its convolution is not symmetric")


def _potential(statement: Statement, field: str, force: Expr) -> Expr:
    """Minus the integral of the force over the field's values.

    It starts from zero, or from the field's likely mean (`offset`) if the force has no value at zero.
    """
    value = JetVariable(field).symbol
    if force.is_polynomial(value):
        return -sympy.Poly(force, value).integrate().as_expr()
    at_zero = coordinate_box(statement) | {value: (0.0, 0.0)}
    operations = [found.term for found in subterms(force) if found.term.has(value)]
    is_finite_at_zero = all(bounds_over(statement, term, at_zero).bounded for term in operations)
    origin = 0.0 if is_finite_at_zero else field_scales(statement)[field].offset
    places, weights = (part.tolist() for part in _POTENTIAL_RULE)
    forces = [force.xreplace({value: origin + place * (value - origin)}) for place in places]
    return -(value - origin) * sympy.Add(*(weight * part for weight, part in zip(weights, forces)))


def reach_of(statement: Statement, flow: GradientFlow, values: Floats) -> Reach:
    """Bounds on the force's slope and the potential's range, for a field that starts with these values.

    They hold over the range that the maximum principle allows, which ends on each side where the force pushes back.
    """
    value = JetVariable(flow.field).symbol
    size = float(np.abs(values).max()) or 1.0
    least = _barrier(statement, flow, float(values.min()), -size)
    most = _barrier(statement, flow, float(values.max()), size)
    box = {value: (least, most), **coordinate_box(statement)}
    lower, upper = np.transpose(list(box.values()))
    points = lower + (upper - lower) * kronecker_points(_SAMPLES, len(box))
    (potentials,) = Kernel(statement, [flow.potential], list(box))(*points.T)
    spread = float(np.nanmax(potentials) - np.nanmin(potentials))
    return Reach(largest_magnitude(statement, partial(flow.force, value), box), _UNITS_PER_RANGE * (spread or 1.0))


def _barrier(statement: Statement, flow: GradientFlow, start: float, outward: float) -> float:
    """The first value from `start` on at which the force provably pushes back everywhere. `start` if there is none.

    `outward` has the direction in which to look, and the size of the field.
    """
    names = [name for name in statement.space if flow.force.has(symbol(name))] or [TIME]  # a box needs an axis
    edges = [feature_edges(statement)[name] for name in names]
    cells = Boxes.between([subdivided(part, [_PARTS_OF_A_CELL] * (len(part) - 1)) for part in edges])
    coordinates = [part.plain for part in cells.variables()]
    kernel = Kernel(statement, [outward * flow.force], [*map(symbol, names), JetVariable(flow.field).symbol])
    for levels in np.array_split(start + outward * _EXCURSIONS, len(_EXCURSIONS) // _AT_ONCE):
        with np.errstate(all="ignore"):
            (push,) = kernel.enclose(*coordinates, levels[:, None])
        pushes_back = np.broadcast_to(push.upper <= 0, (len(levels), len(cells))).all(axis=1)
        if pushes_back.any():
            return float(levels[pushes_back.argmax()])
    return start
