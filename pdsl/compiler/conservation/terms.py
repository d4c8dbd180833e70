"""Takes an equation apart into its terms, with each derivative kept as the derivative of something.

An expression as written holds derivatives in two ways: as `Diff(operand, coordinate)`, and as jet variables, which are
plain symbols for a field or one of its derivatives. Here all are `Diff`s, and the only jet variables are the fields'
values. Data are expressions that hold no field.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import sympy
from sympy import Expr, S, Symbol

from pdsl.compiler.discontinuities.breaks import is_jump, switches
from pdsl.compiler.products import multiplied_out
from pdsl.language.statement import Statement
from pdsl.language.symbols import Diff, JetVariable, expand_derivatives, jet_variables, partial, symbol


@dataclass(frozen=True)
class DerivativeTerm:
    """`factor` times the derivative of `operand` along a coordinate."""

    factor: Expr
    operand: Expr
    coordinate: str


def value_of(field: str) -> Symbol:
    """The symbol of a field's value."""
    return JetVariable(field).symbol


def fields_in(expression: Expr) -> list[str]:
    return list(dict.fromkeys(jet.field for jet in jet_variables(expression)))


def varies_along(expression: Expr, coordinates: Iterable[str]) -> bool:
    """Whether any of these coordinates appears in the expression, other than through a field."""
    return not expression.free_symbols.isdisjoint(map(symbol, coordinates))


def jumps_along(statement: Statement, expression: Expr, coordinates: Iterable[str]) -> bool:
    """Whether data in the expression may jump as one of these coordinates changes."""
    names = set(coordinates)
    return any(
        switch.depends_on & names and is_jump(statement, switch.term) for switch in switches(statement, expression)
    )


def with_diffs(expression: Expr) -> Expr:
    """The expression with each derivative of a field as nested `Diff`s of its value."""
    nested = {}
    for jet in jet_variables(expression):
        nested[jet.symbol] = value_of(jet.field)
        for coordinate in jet.derivative:
            nested[jet.symbol] = Diff(nested[jet.symbol], symbol(coordinate))
    return expression.xreplace(nested)


def with_slopes_of_data(statement: Statement, expression: Expr) -> Expr:
    """The expression with the derivatives of continuous data carried out, also where they are added to a field."""
    if not expression.has(Diff):
        return expression
    parts = [with_slopes_of_data(statement, part) for part in expression.args]
    if expression.func != Diff:
        return expression.func(*parts)
    operand, along = parts
    is_smooth = [
        not jet_variables(part) and not part.has(Diff) and not jumps_along(statement, part, [along.name])
        for part in sympy.Add.make_args(operand)
    ]
    data = sympy.Add(*(part for part, smooth in zip(sympy.Add.make_args(operand), is_smooth) if smooth))
    return (S.Zero if all(is_smooth) else Diff(operand - data, along)) + partial(data, along)


def derivative_terms(expression: Expr) -> tuple[list[DerivativeTerm], Expr] | None:
    """The terms that are a factor times an outermost derivative, and the rest. None if some term is not linear so."""
    if not expression.has(Diff):
        return [], expression
    if expression.func == Diff:
        return [DerivativeTerm(S.One, expression.args[0], expression.args[1].name)], S.Zero
    if expression.is_Mul:
        factor, derivative = expression.as_independent(Diff, as_Add=False)
        if derivative.is_Mul or (inner := derivative_terms(derivative)) is None:
            return None
        return [DerivativeTerm(factor * t.factor, t.operand, t.coordinate) for t in inner[0]], factor * inner[1]
    parts = [derivative_terms(part) for part in expression.args] if expression.is_Add else [None]
    if None in parts:
        return None
    factors: dict[tuple[Expr, str], Expr] = {}
    for term in (term for part in parts if part for term in part[0]):
        key = (term.operand, term.coordinate)
        factors[key] = factors.get(key, S.Zero) + term.factor
    terms = [
        DerivativeTerm(factor, *key)
        for key, factor in factors.items()
        if not factor.is_Add or multiplied_out(factor) != 0
        if factor != 0
    ]
    return terms, sympy.Add(*(part[1] for part in parts if part))


def with_data_apart(term: DerivativeTerm) -> list[DerivativeTerm]:
    """A term such as h*diff(h + b, x) as two, if its factor holds a field and its operand adds data to one."""
    if not (jet_variables(term.factor) and jet_variables(term.operand)):
        return [term]
    data, rest = multiplied_out(term.operand).as_independent(*map(value_of, fields_in(term.operand)), as_Add=True)
    return [replace(term, operand=part) for part in (rest, data)] if varies_along(data, [term.coordinate]) else [term]


def without_diffs(expression: Expr) -> Expr:
    """What is left where every derivative is zero."""
    return expression.xreplace(dict.fromkeys(expression.atoms(Diff), S.Zero))


def carried_out(statement: Statement, expression: Expr) -> Expr:
    """The expression with its `Diff`s expanded into jet variables, between any jumps."""
    fields = dict.fromkeys(fields_in(expression), statement.coordinates)
    return expand_derivatives(expression, fields)


def solved_for(residual: Expr, variable: Expr) -> Expr | None:
    """The variable's value where the residual is zero, if that is linear in it. Otherwise None."""
    slope = partial(residual, variable)
    if slope == 0 or slope.has(variable):
        return None
    if any(term.args[0].has(variable) for term in residual.atoms(sympy.Function) if term.args):
        return None  # a switch on the variable, between branches of one slope
    return -residual.xreplace({variable: S.Zero}) / slope
