"""How the fields and the eigenvalue enter an expression: linearly or not, and in which powers."""

from itertools import product

from sympy import Expr

from pdsl.language.statement import Statement
from pdsl.language.symbols import Convolve, Diff, If, Integral, SpaceIntegral, jet_variables, symbol

STAND_IN = 0.754877666  # the eigenvalue while a problem is checked: in no way special, so that no term cancels
_HIGHEST_POWER = 16  # each power multiplies the size of the linearised eigenproblem


def _linear_arguments(expression: Expr) -> tuple[int, ...]:
    """The positions of the arguments in which the operation is linear, while the others stay as they are."""
    if expression.is_Add:
        return tuple(range(len(expression.args)))
    return {Diff: (0,), Integral: (0,), SpaceIntegral: (0,), Convolve: (1,), If: (1, 2)}.get(expression.func, ())


def is_linear(expression: Expr) -> bool:
    """Whether its form is affine in the fields."""
    if expression.is_Symbol or not jet_variables(expression):
        return True
    holding = [index for index, part in enumerate(expression.args) if jet_variables(part)]
    passes_through = len(holding) == 1 if expression.is_Mul else set(holding) <= set(_linear_arguments(expression))
    return passes_through and all(is_linear(expression.args[index]) for index in holding)


def powers_in(expression: Expr, name: str) -> set[int] | None:
    """The powers of a constant in the terms of an expression, or None if that is no polynomial of modest degree."""
    if not expression.has(symbol(name)):
        return {0} if expression != 0 else set()
    if expression.is_Symbol:
        return {1}
    if expression.is_Pow and expression.exp.is_Integer and 0 < expression.exp <= _HIGHEST_POWER:
        factors = [expression.base] * int(expression.exp)
    elif expression.is_Mul or expression.func == Convolve:
        factors = list(expression.args)
    else:
        linear = _linear_arguments(expression)
        if any(part.has(symbol(name)) for index, part in enumerate(expression.args) if index not in linear):
            return None
        terms = [powers_in(expression.args[index], name) for index in linear]
        return None if None in terms else set().union(*filter(None, terms))
    found = {0}
    for factor in factors:
        if (inner := powers_in(factor, name)) is None:
            return None
        found = set(map(sum, product(found, inner)))
    return found if max(found, default=0) <= _HIGHEST_POWER else None


def powers(statement: Statement) -> tuple[int, ...]:
    """The powers of the eigenvalue that occur in an eigenproblem's equations and conditions, in rising order."""
    assert statement.eigenvalue
    found = [powers_in(relation.written, statement.eigenvalue) or () for relation in statement.relations]
    return tuple(sorted(set().union(*found)))
