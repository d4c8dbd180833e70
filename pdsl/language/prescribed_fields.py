"""Puts the formula in for a field that an equation prescribes with steps, where other equations differentiate it.

With `e = if(t > 1, 1, 0)`, the e' of `s' + s = e'` holds an impulse. The analyses of impulses look for it in the data,
so it is written there, just as if e had been given under `define`.

A jet variable is a field or one of its derivatives. A relation's `written` keeps derivatives of steps unexpanded.
"""

from dataclasses import replace
from functools import reduce

from sympy import Expr, S

from pdsl.language.calculus import Calculus
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Diff, Floor, If, JetVariable, jet_variables, nonlocal_terms, partial


def with_prescribed_steps(statement: Statement, calculus: Calculus) -> Statement:
    """The statement in which no equation differentiates such a field. The field and its own equation stay."""
    equations = statement.equations
    for own in statement.equations:
        if (found := _prescribed(statement, own)) is not None:
            equations = tuple(other if other is own else _substituted(other, *found, calculus) for other in equations)
    is_changed = any(new is not old for new, old in zip(equations, statement.equations))
    return replace(statement, equations=equations) if is_changed else statement


def _prescribed(statement: Statement, equation: Relation) -> tuple[str, Expr] | None:
    """The field and its formula, if the equation gives one by data that switch."""
    jets = jet_variables(equation.written)
    if len(jets) != 1 or jets[0] != JetVariable(jets[0].field) or not equation.written.has(If, Floor):
        return None
    field = jets[0].symbol
    slope = partial(equation.residual, field)
    in_a_level = any(step.args[0].has(field) for step in equation.written.atoms(If, Floor))
    is_plain = equation.written == equation.residual and equation.where == 1 and not in_a_level
    if not is_plain or slope == 0 or any(atom.name not in statement.parameters for atom in slope.free_symbols):
        return None
    return jets[0].field, -equation.residual.xreplace({field: S.Zero}) / slope


def _substituted(equation: Relation, field: str, formula: Expr, calculus: Calculus) -> Relation:
    """The equation with the formula in place of the field, if it differentiates that. Integrals keep the field."""

    def rebuilt(node: Expr) -> Expr:
        if not any(jet.field == field for jet in jet_variables(node)) or nonlocal_terms(node) == [node]:
            return node
        if node.is_Symbol:
            (jet,) = jet_variables(node)
            return node if jet.at else reduce(calculus.derivative, jet.derivative, formula)
        if node.func == Diff:
            return calculus.derivative(rebuilt(node.args[0]), node.args[1].name)
        return node.func(*map(rebuilt, node.args))

    if not any(jet.field == field and jet.derivative and not jet.at for jet in jet_variables(equation.residual)):
        return equation
    written = rebuilt(equation.written)
    return replace(equation, written=written, residual=calculus.expand(written))
