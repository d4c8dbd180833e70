"""Finds a boundary at which a nonlinear equation degenerates: the given value makes its leading coefficient vanish.

A flux must then pass through a vanishing conductivity, as at the margin of an ice sheet, so the slope is infinite. The
remedy is Kirchhoff's transformation (Carslaw and Jaeger, Conduction of Heat in Solids, Oxford, 1959, section 1.6).
"""

from sympy import Float

from pdsl.language.enclosures import vanishes
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import JetVariable, jet_variables, partial


def advice_without_a_state(statement: Statement) -> str:
    """What a user can do when Newton's method has found no steady state. No guess mends a degenerate boundary."""
    if degenerate := degenerate_boundary(statement):
        return degenerate + ("" if statement.guess else " It may then need a `guess` near the state.")
    remedy = "try another `guess`, or none" if statement.guess else "give a `guess` near it"
    if statement.guess and (unguessed := [name for name in statement.fields if name not in statement.guess]):
        remedy = f"give {' and '.join(unguessed[:3])} a `guess` too, of about the right shape, or {remedy}"
    return f"If there is a steady state, {remedy}."


def degenerate_boundary(statement: Statement) -> str | None:
    """Sentences that name such a boundary and say what to do about it, or None if there is none."""
    for condition in statement.conditions:
        if len(condition.fixed) != 1 or (given := _given_value(statement, condition)) is None:
            continue
        jet, value = given
        ((axis, place),) = condition.fixed.items()
        curvature = JetVariable(jet.field, (axis, axis)).symbol
        for equation in statement.equations:
            coefficient = partial(equation.residual, curvature)
            there = coefficient.xreplace({jet.symbol: Float(value)})
            if coefficient.has(jet.symbol) and vanishes(statement, there, {axis: place}):
                return (
                    f"At {axis} = {place:g}, where {jet.field} = {value:g}, the coefficient of its second derivative "
                    "vanishes, and its slope may be infinite. Write the equation for a variable whose slope stays "
                    "finite: for a flux H^m*H'^n, that is H^(1 + m/n), by Kirchhoff's transformation."
                )
    return None


def _given_value(statement: Statement, condition: Relation) -> tuple[JetVariable, float] | None:
    """The field that a condition sets to a constant, and that constant. None for any other kind of condition."""
    jets = jet_variables(condition.residual)
    if len(jets) != 1 or jets[0].derivative:
        return None
    residual = condition.residual.xreplace(statement.parameter_values)
    slope = partial(residual, jets[0].symbol)
    offset = residual.xreplace({jets[0].symbol: Float(0)})
    return (jets[0], 0.0 - float(offset / slope)) if slope.is_number and slope and offset.is_number else None
