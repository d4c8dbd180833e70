"""Which problems have sensitivities on a frozen discretisation."""

from collections.abc import Collection
from dataclasses import replace

from sympy import Expr

from pdsl.compiler.discontinuities.breaks import all_switches, depends_on_a_field, is_jump
from pdsl.compiler.grid.projection import Projected, project_jumps
from pdsl.language.experiments import Experiment
from pdsl.language.statement import Statement
from pdsl.language.symbols import If, Series, jet_variables, nonlocal_terms, symbol


def at_generic_values(statement: Statement) -> Statement:
    """Guesses that are zero, or equal, would hide a term or a jump from an analysis."""
    names = [name for name in statement.unknowns if name in statement.parameters]
    moved = {name: (statement.parameters[name] or 1.0) * (1 + 1e-3 * (2 + i) ** 0.5) for i, name in enumerate(names)}
    return replace(statement, parameters={**statement.parameters, **moved})


def _has_unknowns(statement: Statement, expression: Expr) -> bool:
    return expression.has(Series, *map(symbol, statement.unknowns))


def moves_a_place(statement: Statement) -> bool:
    """Whether the unknowns decide where a boundary, a condition, a break or a jump lies."""
    generic = at_generic_values(statement)
    return bool(statement.placing) or any(
        switch.along(statement) or is_jump(generic, switch.term)
        for switch in all_switches(statement)
        if _has_unknowns(statement, switch.level) or depends_on_a_field(switch)
    )


def suits_a_grid(experiment: Experiment) -> bool:
    """Whether everything that varies is pointwise, as the grid's exact derivatives need."""
    statement = experiment.statement
    residuals = [relation.residual for relation in statement.relations]
    observed = [item.expression for item in experiment.observed]
    inner = [term for e in residuals for term in project_jumps(statement, statement.space, e).atoms(Projected)]
    inner += [argument for e in residuals + observed for term in e.atoms(Series) for argument in term.arguments]
    return not (
        any(jet_variables(term) or _has_unknowns(statement, term) for e in residuals for term in nonlocal_terms(e))
        or any(map(nonlocal_terms, observed))
        or any(term.has(Series) for term in inner)
    )


def is_affine(experiment: Experiment, unknowns: Collection[str]) -> bool:
    """Whether the readings are linear in these unknowns, as they are in the sources of a linear problem."""
    statement, names = experiment.statement, set(map(symbol, unknowns))

    def degree(term: Expr) -> int:
        if term in names or (term.is_Symbol and jet_variables(term)):
            return 1
        if term.func == Series:
            return 2 if any(map(degree, term.arguments)) else int(statement.functions[int(term.args[0])] in unknowns)
        if term.func == If:
            return max(2 * degree(term.args[0]), *map(degree, term.args[1:]))
        degrees = [degree(argument) for argument in term.args]
        return sum(degrees) if term.is_Mul else max(degrees, default=0) * (1 if term.is_Add else 2)

    expressions = [relation.residual for relation in statement.relations] + [o.expression for o in experiment.observed]
    return all(degree(expression) <= 1 for expression in expressions)
