"""Recognises an eigenproblem: linear and homogeneous in the fields, with an unknown constant as a coefficient.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. The coordinates of a `family`
only index independent solutions. So a field that depends on no others is a constant. `factor_of` is the derivative
of a residual by a jet variable.
"""

from pdsl.language.coefficients import factor_of
from pdsl.language.enclosures import vanishes
from pdsl.language.errors import ProblemError
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import JetVariable, jet_variables


def check_not_an_eigenproblem(statement: Statement) -> None:
    """Raises ProblemError for an eigenproblem, since a solver would return some mode without saying which."""
    constants = {name for name, own in statement.fields.items() if set(own) <= set(statement.family)}
    equations = [equation for equation in statement.equations if set(equation.free) - set(statement.family)]
    if not constants or not equations:
        return

    def functions(relation: Relation) -> list[JetVariable]:
        return [jet for jet in jet_variables(relation.residual) if jet.field not in constants]

    def is_homogeneous(relation: Relation) -> bool:
        zero = {jet.symbol.name: 0.0 for jet in functions(relation)}
        return vanishes(statement, relation.residual, {**relation.fixed, **zero})

    factors = [(e, jet.field) for e in equations for used in functions(e) for jet in jet_variables(factor_of(e, used))]
    if not factors or any(field not in constants for _, field in factors) or not all(map(is_homogeneous, equations)):
        return
    # One condition for each constant may set the mode's size.
    if sum(not is_homogeneous(condition) for condition in statement.conditions) <= len(constants):
        equation, eigenvalue = factors[0]
        raise ProblemError(
            f"{eigenvalue} is an eigenvalue here, and eigenproblems are not supported yet.", equation.origin
        )
