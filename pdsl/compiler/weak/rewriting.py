"""Equivalent ways to state a problem that suit Galerkin's method better.

A relation is an equation or a condition, held as `residual = 0`. Its `written` form keeps the derivatives of
compound expressions as unevaluated `Diff` nodes. A jet variable is the symbol for a field or one of its derivatives,
such as u or u_xx.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import sympy
from sympy import Expr, S

from pdsl.compiler.weak.algebra import jets_in
from pdsl.compiler.weak.divergence import in_space, space_order
from pdsl.language.axis import is_axis
from pdsl.language.numeric import evaluator
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Diff, JetVariable, expand_derivatives, partial, symbol, symbols_in

_NEAR_AXIS = 1e-9  # of the coordinate's range: where a bounded drift is lost beside m/r


def with_fluxes_substituted(statement: Statement, relations: Sequence[Relation]) -> list[Relation]:
    """Turns a system such as Darcy's, U = -k*grad(p) and div(U) = 0, into one of second order.

    The equations come first among the relations. One that defines a flux stays, so that the flux is still solved for.
    """
    if len(statement.space) == 1:  # there such a system may be a column, whose stability is judged as it is written
        return list(relations)
    equations = relations[: len(statement.equations)]
    second_order = {jet.field for equation in equations for jet in jets_in(equation.residual) if len(in_space(jet)) > 1}
    rates = {jet.field for e in equations for jet in jets_in(e.residual) if len(jet.derivative) > len(in_space(jet))}
    definitions: dict[str, Expr] = {}
    defining = []
    for equation in equations:
        jets = jets_in(equation.residual)
        potentials = {jet.field for jet in jets if in_space(jet)}
        if space_order(equation.residual) != 1 or potentials & second_order:
            continue
        for jet in jets:
            factor = partial(equation.written, jet.symbol)
            is_explicit = factor != 0 and jet.symbol not in symbols_in(factor) and not factor.has(Diff)
            if is_explicit and jet.field not in {*potentials, *second_order, *rates, *definitions}:
                definitions[jet.field] = -equation.written.xreplace({jet.symbol: S.Zero}) / factor
                defining.append(equation)
                break
    if not definitions or any(jet.field in definitions for jet in jets_in(*definitions.values())):
        return list(relations)
    return [
        relation if any(relation is own for own in defining) else _substituted(statement, relation, definitions)
        for relation in relations
    ]


def _substituted(statement: Statement, relation: Relation, definitions: dict[str, Expr]) -> Relation:
    """Returns the relation with each defined flux, and each of its derivatives, replaced by its formula."""
    formulas = {}
    for jet in jets_in(relation.written):
        if jet.field in definitions and not jet.outer:
            formula = definitions[jet.field]
            for coordinate in jet.derivative:
                formula = Diff(formula, symbol(coordinate))
            formulas[jet.symbol] = formula
    written = relation.written.xreplace(formulas)
    return replace(relation, written=written, residual=expand_derivatives(written, statement.fields))


def integration_weight(statement: Statement) -> Expr:
    """The power of the distance from an axis with which u_rr + m/r*u_r is symmetric, and needs no condition there."""
    if statement.system != "cartesian":
        return symbol("r") ** (2 if statement.system == "spherical" else 1)
    weight = S.One
    for coordinate in statement.space:
        for end in statement.domain[coordinate]:
            powers = [_axis_power(statement, name, coordinate, end) for name in statement.fields]
            inward = 1 if end == statement.domain[coordinate][0] else -1
            weight *= (inward * (symbol(coordinate) - end)) ** max(powers)
    return weight


def _axis_power(statement: Statement, field: str, coordinate: str, end: float) -> Expr:
    """The m in u_rr + m/r*u_r, to the nearest whole number, or zero if that end is no axis.

    It is the distance times the ratio of the two coefficients, very near that end, with the other coordinates at their
    middles and the fields at 1. If that has no value, the axis is taken to be a cylinder's.
    """
    if coordinate not in statement.fields[field] or not is_axis(statement, field, coordinate, end):
        return S.Zero
    slope = JetVariable(field, (coordinate,)).symbol
    curvature = JetVariable(field, (coordinate, coordinate)).symbol
    residual = next(e.residual for e in statement.equations if {slope, curvature} <= symbols_in(e.residual))
    distance = _NEAR_AXIS * (sum(statement.domain[coordinate]) - 2 * end)
    point = {atom.name: 1.0 for atom in symbols_in(residual)} | dict(statement.parameters)
    point |= {name: sum(ends) / 2 for name, ends in statement.domain.items()} | {coordinate: end + distance}
    power = distance * evaluator(partial(residual, slope) / partial(residual, curvature), statement.tables)(point)
    return sympy.Integer(round(power)) if math.isfinite(power) else S.One
