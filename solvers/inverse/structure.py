"""How the unknowns enter a problem, as far as that decides which sensitivities can be had.

The unknowns are the constants and functions to be fitted, and the readings are the measured values. A `Series` is an
unknown function's term in an expression, and a jet variable is the symbol of a field or of one of its derivatives. A
switch is a term that is not smooth where its `level` crosses zero, and a break is a place where that happens.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

from sympy import Expr

from pdsl.compiler.discontinuities.breaks import all_switches, depends_on_a_field, is_jump
from pdsl.language.experiments import Experiment
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, Series, jet_variables, nonlocal_terms, symbol

_APART = 1e-3  # relative: far above rounding, and too little to change the character of a problem
_NONLINEAR = 2  # stands for any degree above one


@lru_cache(maxsize=8)  # the same object each time, since analyses of a statement are cached by its identity
def at_generic_values(statement: Statement) -> Statement:
    """The statement with its guesses moved apart. Zero or equal ones would hide a term or a jump from an analysis."""
    names = [name for name in statement.unknowns if name in statement.parameters]
    moved = {
        name: (statement.parameters[name] or 1.0) * (1 + _APART * number**0.5) for number, name in enumerate(names, 2)
    }
    return replace(statement, parameters={**statement.parameters, **moved})


def _has_unknowns(statement: Statement, expression: Expr) -> bool:
    """Whether the expression holds an unknown constant or function."""
    return bool(expression.has(Series, *map(symbol, statement.unknowns)))


def moves_a_place(statement: Statement) -> bool:
    """Whether the unknowns decide where a boundary, a condition, a break or a jump lies, so that a mesh must follow."""
    generic = at_generic_values(statement)
    return bool(statement.placing) or any(
        switch.along(statement) or is_jump(generic, switch.term)
        for switch in all_switches(statement)
        if _has_unknowns(statement, switch.level) or depends_on_a_field(switch)
    )


def is_pointwise(experiment: Experiment) -> bool:
    """Whether the fields and the unknowns act only where they are, and not through integrals or nested functions.

    Sparse Jacobians and interpolation to the readings are then all that the tangent equations need.
    """
    statement = experiment.statement
    residuals = [relation.residual for relation in statement.relations]
    observed = [item.expression for item in experiment.observed]
    integrals = [term for residual in residuals for term in nonlocal_terms(residual)]
    if any(jet_variables(term) or _has_unknowns(statement, term) for term in integrals):
        return False
    if any(nonlocal_terms(item) or any(jet.outer for jet in jet_variables(item)) for item in observed):
        return False
    series = [term for expression in residuals + observed for term in expression.atoms(Series)]
    return not any(argument.has(Series) for term in series for argument in term.arguments)


def is_affine(experiment: Experiment, unknowns: Collection[str]) -> bool:
    """Whether the readings are linear in these unknowns, as they are in the sources of a linear problem."""
    statement = experiment.statement
    symbols = set(map(symbol, unknowns))

    def degree(term: Expr) -> int:
        """The term's polynomial degree in those unknowns and the fields together, or at least 2 if it has none."""
        if term in symbols or (term.is_Symbol and jet_variables(term)):
            return 1
        if term.func == Series:
            is_unknown = statement.functions[int(term.args[0])] in unknowns
            return _NONLINEAR if any(map(degree, term.arguments)) else int(is_unknown)
        if term.func == If:
            return max(_NONLINEAR * degree(term.args[0]), *map(degree, term.args[1:]))
        degrees = [degree(argument) for argument in term.args]
        if term.is_Mul:
            return sum(degrees)
        return max(degrees, default=0) * (1 if term.is_Add else _NONLINEAR)

    expressions = [relation.residual for relation in statement.relations]
    expressions += [observed.expression for observed in experiment.observed]
    return all(degree(expression) <= 1 for expression in expressions)
