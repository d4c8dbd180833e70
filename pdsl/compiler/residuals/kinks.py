"""Helps smooth networks with kinks that follow no coordinate: by one-sided powers, or by a mixed form.

A switch is a term, such as an `If`, that changes its formula where its `level` crosses zero. A one-sided power is
level**n where the level is positive, and zero elsewhere. In a mixed form, a flux is a field of its own.
"""

from dataclasses import replace

from sympy import Expr

from pdsl.compiler.discontinuities.breaks import switches
from pdsl.compiler.discontinuities.fluxes import kinked_fluxes
from pdsl.compiler.residuals.interfaces import distinct_levels, interface_levels
from pdsl.language.statement import TIME, Statement
from pdsl.language.symbols import If, Indicator, JetVariable, expand_derivatives, jet_variables


def interface_factors(statement: Statement, field: str) -> list[Expr]:
    """For each smooth curve along which the equations switch, the one-sided power that their solution has there.

    The power is the field's order, so no derivative that an equation takes holds a delta, which no point would see.
    """
    read = [jet for equation in statement.equations for jet in jet_variables(equation.residual) if jet.field == field]
    order = max((len(jet.derivative) for jet in read), default=0)
    levels = [
        switch.level
        for equation in statement.equations
        for switch in switches(statement, equation.residual)
        if isinstance(switch.term, If) and not switches(statement, switch.level)
        if not switch.level.has(Indicator)
        if len(switch.depends_on) > 1 and switch.depends_on <= set(statement.fields[field])
    ]
    return [If(level, level**order, 0) for level in distinct_levels(levels, interface_levels(statement))]


def with_flux_fields(statement: Statement) -> Statement:
    """A steady statement with a further field for each flux that kinks with the solution.

    Written out, the derivative of such a flux would jump at places that move, which Newton's method cannot foresee.
    """
    if interface_levels(statement):  # their conditions are read off equations of second order
        return statement
    fields = dict(statement.fields)
    equations = []
    for equation in statement.equations:
        named = {}
        for term in () if TIME in statement.domain else kinked_fluxes(statement, equation):
            name = f"flux'{len(fields)}"
            fields[name] = tuple(c for c in statement.domain if c in equation.free)
            named[term] = JetVariable(name, (term.args[1].name,)).symbol
            gap = JetVariable(name).symbol - term.args[0]
            equations.append(replace(equation, residual=gap, written=gap))
        written = equation.written.xreplace(named)
        equations.append(replace(equation, residual=expand_derivatives(written, fields), written=written))
    return replace(statement, fields=fields, equations=tuple(equations)) if fields != statement.fields else statement
