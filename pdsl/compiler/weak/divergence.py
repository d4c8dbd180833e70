"""Writes an equation of second order as div(flux) + source = 0, the form that can be integrated by parts.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. An equation as `written` keeps
the derivatives of compound expressions as unevaluated `Diff` nodes, and an outer derivative is one inside no other.
An impulse is the Dirac delta from differentiating a jump. A `Switch` is a term that is not smooth, such as an `If`.
A pressure is a field that enforces a constraint such as div(U) = 0. `weight` is that of the weak form's integrals,
such as r about an axis. `Unsupported` carries the reason why the method cannot take a problem.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import sympy
from sympy import Expr, S

from pdsl.compiler.discontinuities.breaks import Switch, depends_on_a_field, is_jump, switches
from pdsl.compiler.orders import Unsupported
from pdsl.compiler.weak.algebra import jets_in
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import (
    Diff,
    Floor,
    If,
    JetVariable,
    differentiate,
    expand_derivatives,
    outer_derivatives,
    partial,
    symbol,
    symbols_in,
)


class SurfaceSource(NamedTuple):
    """The term `factor` times the derivative along `coordinate` of a unit `step` across a curved surface."""

    coordinate: str
    step: Expr
    factor: Expr


@dataclass(frozen=True)
class DivergenceForm:
    """`strong` equals `source` plus the sum over coordinates x of d(weight * flux[x])/dx / weight.

    It is the equation's residual times `factor`. The flux is continuous across every jump of a coefficient.
    """

    flux: tuple[Expr, ...]
    source: Expr
    strong: Expr
    factor: Expr
    sheets: tuple[SurfaceSource, ...] = ()  # further sources, which lie on surfaces

    def mapped(self, change: Callable[[Expr], Expr]) -> "DivergenceForm":
        """The form with each of its expressions changed."""
        sheets = tuple(SurfaceSource(own.coordinate, change(own.step), change(own.factor)) for own in self.sheets)
        flux = tuple(map(change, self.flux))
        return DivergenceForm(flux, change(self.source), change(self.strong), change(self.factor), sheets)


def in_space(jet: JetVariable) -> tuple[str, ...]:
    """The jet variable's derivatives along space."""
    return tuple(name for name in jet.derivative if name != TIME)


def space_order(*expressions: Expr) -> int:
    """The highest derivative along space that expanded expressions hold."""
    return max((len(in_space(jet)) for jet in jets_in(*expressions)), default=0)


def divergence_form(
    statement: Statement,
    equation: Relation,
    weight: Expr,
    pressures: Collection[str] = (),
    own: tuple[str, str] = ("", ""),
) -> DivergenceForm:
    """Splits an equation into flux and source. Raises Unsupported if there is no such form.

    The gradients of the `pressures` go into the flux too. `own` is the equation's field and the coordinate that it
    would lie along, were it a component of a vector.
    """
    written = _with_outer_derivatives(statement, equation, pressures, own)
    dummies = {term: sympy.Dummy(real=True) for term in outer_derivatives(written)}
    outside = written.xreplace(dummies)
    factors = {term: partial(outside, dummy) for term, dummy in dummies.items()}
    levels = [term.args[0] for term in outside.atoms(If, Floor)]
    if any(symbols_in(part) & set(dummies.values()) for part in (*factors.values(), *levels)):
        raise Unsupported(f"{equation.origin.cite()} is not linear in its second derivatives and its impulses")
    if space_order(*factors.values()):
        raise Unsupported(
            f"{equation.origin.cite()} multiplies a second derivative by a first one, outside any div or diff"
        )
    divisor = _jumping_factor(statement, equation, factors)
    flux = dict.fromkeys(statement.space, S.Zero)
    source = outside.xreplace(dict.fromkeys(dummies.values(), S.Zero)) / divisor
    sheets = []
    for term, factor in factors.items():
        coordinate = term.args[1].name
        if _is_curved_step(statement, term.args[0]):  # its factor may be infinite away from the surface
            sheets.append(SurfaceSource(coordinate, term.args[0], factor / divisor))
            continue
        operand = expanded(statement, equation, term.args[0])
        flux[coordinate] += factor / divisor * operand
        source -= operand * differentiate(weight * factor / divisor, coordinate, statement.fields) / weight
    if space_order(*flux.values()) > 1:
        raise Unsupported(f"{equation.origin.cite()} is of more than second order in space")
    strong = expand_derivatives(written, statement.fields) / divisor
    return DivergenceForm(tuple(flux.values()), source, strong, 1 / divisor, tuple(sheets))


def _is_curved_step(statement: Statement, operand: Expr) -> bool:
    """Whether it rises from 0 to 1 across a surface that depends on several coordinates, as under a delta."""
    if not (isinstance(operand, If) and operand.args[1:] == (1, 0)) or jets_in(operand):
        return False
    return len(symbols_in(operand) & set(map(symbol, statement.space))) > 1


def expanded(statement: Statement, relation: Relation, written: Expr) -> Expr:
    """Returns the expression with its derivatives carried out. Raises Unsupported if that would lose an impulse."""
    for term in written.atoms(Diff):
        if jumps_along(statement, expand_derivatives(term.args[0], statement.fields), term.args[1].name):
            raise Unsupported(f"{relation.origin.cite()} differentiates a jump that is not part of a flux")
    return expand_derivatives(written, statement.fields)


def _with_outer_derivatives(
    statement: Statement, equation: Relation, pressures: Collection[str], own: tuple[str, str]
) -> Expr:
    """The equation in which the outermost `Diff`s are just those that are to be moved onto the test function."""

    def is_flux(term: Expr) -> bool:
        """Whether this is a derivative in space of a gradient, of a pressure, or of something that jumps."""
        operand = expand_derivatives(term.args[0], statement.fields)
        coordinate = term.args[1].name
        has_pressure = any(jet.field in pressures for jet in jets_in(operand))
        is_rough = bool(space_order(operand) or has_pressure or jumps_along(statement, operand, coordinate))
        return coordinate != TIME and is_rough

    terms = outer_derivatives(equation.written)
    kept = {term: term for term in terms if is_flux(term)}
    written = equation.written.xreplace({term: kept.get(term) or expanded(statement, equation, term) for term in terms})
    bare = {jet.symbol: _as_outer_derivative(jet, *own) for jet in jets_in(written) if _is_flux(jet, pressures)}
    return written.xreplace(bare | kept)


def _is_flux(jet: JetVariable, pressures: Collection[str]) -> bool:
    """Whether a bare derivative is to be integrated by parts: a second one in space, or any of a pressure."""
    return len(in_space(jet)) > (0 if jet.field in pressures else 1)


def _as_outer_derivative(jet: JetVariable, field: str, along: str) -> Expr:
    """Returns the jet variable as the `Diff` of a lower derivative, as u_xx is that of u_x.

    A mixed derivative is shared between its coordinates, which keeps a symmetric operator symmetric. But in the
    equation of a `field` that lies `along` one of them, that of another field is taken as a part of grad(div(U)).
    """
    coordinates = dict.fromkeys([along] if jet.field != field and along in in_space(jet) else in_space(jet))
    terms = []
    for name in coordinates:
        inner = list(jet.derivative)
        inner.remove(name)
        terms.append(Diff(JetVariable(jet.field, tuple(inner)).symbol, symbol(name)))
    return sympy.Add(*terms) / len(coordinates)


def _jumping_factor(statement: Statement, equation: Relation, factors: Mapping[Expr, Expr]) -> Expr:
    """What to divide the equation by, so that no factor of a derivative jumps.

    In k*u_xx it is u_x that is continuous, and integration by parts would make k*u_x so.

    `factors` maps each outer derivative to what multiplies it in the equation.
    """
    for divisor in (S.One, *factors.values()):
        if not any(jumps_along(statement, factor / divisor, term.args[1].name) for term, factor in factors.items()):
            return divisor
    raise Unsupported(
        f"{equation.origin.cite()} multiplies its derivatives by different coefficients that jump, so it does not "
        "say which flux is continuous. Write them inside a div"
    )


def jumps_along(statement: Statement, expression: Expr, coordinate: str) -> list[Switch]:
    """The jumps that a derivative of the expression along this coordinate would cross."""
    return [
        switch
        for switch in switches(statement, expression)
        if (coordinate in switch.depends_on or depends_on_a_field(switch)) and is_jump(statement, switch.term)
    ]
