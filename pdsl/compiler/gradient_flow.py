"""Recognises a gradient flow, u_t = A u + f(u) with A self-adjoint and f = -F', and derives its energy."""

from dataclasses import dataclass

import numpy as np
import sympy
from sympy import Expr

from pdsl.compiler.discontinuities.breaks import switches
from pdsl.compiler.kernel import Kernel
from pdsl.compiler.probes import probe, scattered
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import Convolve, Integral, JetVariable, jet_variables, nonlocal_terms, partial, symbol
from pdsl.numerics.polynomials import Floats, composite_gauss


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

    slope: float  # the largest of the force
    unit_density: float  # of energy, from the potential's range, so that exp(s - E1) does not depend on the units


def gradient_flow(statement: Statement) -> GradientFlow:
    if len(statement.fields) > 1 or statement.family or TIME not in statement.domain:
        raise NotAGradientFlow("it is not the evolution in time of a single field")
    (field,), (equation,) = statement.fields, statement.equations
    value, rate = JetVariable(field).symbol, JetVariable(field, (TIME,)).symbol
    mass = partial(equation.residual, rate)
    if any(switch.along(statement) == TIME for switch in switches(statement, equation.written)):
        raise NotAGradientFlow("it is driven in time")
    if mass == 0 or not mass.free_symbols <= set(map(symbol, statement.parameters)):
        raise NotAGradientFlow(f"the coefficient of {field}_t is not a constant")
    right = -equation.residual.xreplace({rate: sympy.S.Zero}) / mass
    for part in (right, *(c.residual for c in statement.conditions if TIME not in c.fixed)):
        if (
            part.has(symbol(TIME))
            or any(jet.order(TIME) or jet.at for jet in jet_variables(part))
            or part.has(Integral)
        ):
            raise NotAGradientFlow("it is driven in time, or has integrals or values at fixed places")
    for condition in statement.conditions:
        if any(jet_variables(partial(condition.residual, jet.symbol)) for jet in jet_variables(condition.residual)):
            raise NotAGradientFlow(f"{condition.origin.cite()} is not linear")
    spatial = [*(jet.symbol for jet in jet_variables(right) if jet.derivative), *nonlocal_terms(right)]
    force = right.xreplace(dict.fromkeys(spatial, sympy.S.Zero))
    unknowns = [unknown for unknown in spatial if jet_variables(unknown)]
    coefficients = {unknown: partial(right, unknown) for unknown in unknowns}
    # What is left of the terms in the field itself is such as convolve(K, 1)*u.
    hidden = {term: sympy.Dummy() for term in nonlocal_terms(right)}
    rest = sympy.expand((partial(right, value) - partial(force, value)).xreplace(hidden))
    coefficients[value] = rest.xreplace({dummy: term for term, dummy in hidden.items()})
    linear = sympy.Add(*(coefficient * unknown for unknown, coefficient in coefficients.items()))
    operands = [term.args[1] for term in nonlocal_terms(right) if jet_variables(term)]
    mismatch = np.abs(probe(statement, [right - linear - force, right], {})).max(axis=1)
    if any(map(jet_variables, coefficients.values())) or set(operands) - {value} or mismatch[0] > 1e-10 * mismatch[1]:
        raise NotAGradientFlow("its terms with derivatives or convolutions are not linear")
    radius = {"cartesian": 0, "cylindrical": 1, "spherical": 2}[statement.system]
    measure = symbol("r") ** radius
    quadratic = _quadratic(statement, field, coefficients, measure)
    return GradientFlow(field, linear, force, quadratic, _potential(statement, field, force), measure)


def _quadratic(statement: Statement, field: str, coefficients: dict[Expr, Expr], measure: Expr) -> Expr:
    """The density whose variation is minus the linear terms, if they are self-adjoint."""
    value, density, drifts = JetVariable(field).symbol, [], dict.fromkeys(statement.space, sympy.S.Zero)
    for unknown, coefficient in coefficients.items():
        derivative = () if unknown.func == Convolve else jet_variables(unknown)[0].derivative
        if unknown.func == Convolve:
            _check_symmetric(statement, unknown.args[0], coefficient)
        if len(derivative) == 1:
            drifts[derivative[0]] -= coefficient
        elif len(derivative) % 2 or (len(derivative) > 2 and coefficient.has(*map(symbol, statement.space))):
            raise NotAGradientFlow(f"its terms of order {len(derivative)} are not the variation of an energy")
        elif not derivative:
            density.append(-coefficient * value * unknown / 2)
        else:
            left, right = (JetVariable(field, half).symbol for half in (derivative[::2], derivative[1::2]))
            density.append(-((-1) ** (len(derivative) // 2)) * coefficient * left * right / 2)
            for first, second in (derivative, derivative[::-1]) if len(derivative) == 2 else ():
                drifts[first] += partial(measure * coefficient, symbol(second)) / measure / 2
    for name, drift in drifts.items():
        size = np.abs(
            probe(statement, [drift, coefficients.get(JetVariable(field, (name, name)).symbol, 0 * value)], {})
        )
        if size[0].max() > 1e-9 * size[1].max() / statement.length(name):
            raise NotAGradientFlow(f"it transports {field} along {name}, which no energy does")
    return sympy.Add(*density)


def _check_symmetric(statement: Statement, kernel: Expr, coefficient: Expr) -> None:
    space = [symbol(name) for name in statement.space]
    points = scattered(statement)
    shrink = np.geomspace(1e-3, 0.5, len(points[TIME]))
    gaps = np.array([(points[name] - statement.domain[name][0]) * shrink for name in statement.space])
    forward, backward = (Kernel(statement, [kernel], space)(*sign * gaps)[0] for sign in (1, -1))
    if coefficient.has(*space) or not np.allclose(forward, backward, rtol=1e-10, atol=0):
        raise NotAGradientFlow("its convolution is not symmetric")


def _potential(statement: Statement, field: str, force: Expr) -> Expr:
    value = JetVariable(field).symbol
    if force.is_polynomial(value):
        return -sympy.Poly(force, value).integrate().as_expr()
    from pdsl.compiler.scales import field_scales

    at_zero = probe(statement, [force.xreplace({value: symbol(TIME)})], {TIME: 0.0})
    origin = 0.0 if np.isfinite(at_zero).all() else field_scales(statement)[field].offset
    places, shares = (part.tolist() for part in composite_gauss(np.linspace(0, 1, 3), 12))
    forces = (
        share * force.xreplace({value: origin + place * (value - origin)}) for place, share in zip(places, shares)
    )
    return -(value - origin) * sympy.Add(*forces)


def reach_of(statement: Statement, flow: GradientFlow, values: Floats) -> Reach:
    """For a field that starts with these values."""
    value, points = JetVariable(flow.field).symbol, scattered(statement, 16)
    kernel = Kernel(statement, [flow.force, partial(flow.force, value), flow.potential], [value, *map(symbol, points)])

    def at(levels: Floats) -> list[Floats]:
        return [np.broadcast_to(part, (len(levels), 16)) for part in kernel(levels[:, None], *points.values())]

    bounds = []
    for edge, outward in ((values.min(), -1), (values.max(), 1)):
        levels = edge + outward * (np.abs(values).max() or 1.0) * np.append(0, np.geomspace(1e-4, 1e6, 4000))
        held = np.flatnonzero((outward * at(levels)[0] <= 0).all(axis=1))  # where the force pushes back
        bounds.append(levels[held[0]] if len(held) else edge)
    _, slopes, potentials = at(np.linspace(bounds[0], bounds[1], 201))
    return Reach(float(np.nanmax(np.abs(slopes))), 4 * (float(np.nanmax(potentials) - np.nanmin(potentials)) or 1.0))
