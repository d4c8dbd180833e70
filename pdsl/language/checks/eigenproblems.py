"""An eigenproblem must be linear and homogeneous in the fields, and one that is not declared gets a hint.

A relation is an equation or a condition. A jet variable is the symbol for a field or one of its derivatives, such as u
or u_xx. The coordinates of a `family` only index independent solutions. So a field that depends on no others is a
constant. `factor_of` is the derivative of a residual by a jet variable.
"""

from collections.abc import Collection

from sympy import Expr, S

from pdsl.language.checks.counts import whole_file
from pdsl.language.coefficients import factor_of
from pdsl.language.eigenvalues import is_linear, powers, powers_in
from pdsl.language.enclosures import vanishes
from pdsl.language.errors import ProblemError
from pdsl.language.kinds import ProblemKind, undeclared
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import Convolve, Diff, Integral, JetVariable, SpaceIntegral, jet_variables, symbol

_COMPATIBLE = (ProblemKind.EIGENVALUE, ProblemKind.POINT_SOURCE)


def check_eigenproblem(statement: Statement) -> None:
    """Raises ProblemError if a declared eigenproblem is none, or if one is not declared."""
    name = statement.eigenvalue
    if name is None:
        _check_no_field_is_an_eigenvalue(statement)
        _check_no_unknown_is_an_eigenvalue(statement)
        return
    if why := undeclared(statement.kinds, _COMPATIBLE):
        raise ProblemError(f"this cannot be an eigenproblem, since {why}.", whole_file(statement))
    for relation in statement.relations:
        if powers_in(relation.written, name) is None or relation.where.has(symbol(name)):
            raise ProblemError(
                f"the eigenvalue {name} may enter only as a polynomial. Multiply the line through by what divides "
                f"it, or make another constant the eigenvalue, such as the root of {name}.",
                relation.origin,
            )
        if not is_linear(relation.written) or not is_homogeneous(statement, relation):
            scaled = " If it only sets the size of the mode, remove it: a mode has a largest magnitude of 1."
            raise ProblemError(
                "each line of an eigenproblem must be linear in the fields, with a field in every term."
                + scaled * (relation in statement.conditions),
                relation.origin,
            )
    if not any(powers(statement)):
        raise ProblemError(f"the eigenvalue {name} appears in no equation or condition.", whole_file(statement))


def is_homogeneous(statement: Statement, relation: Relation, but: Collection[str] = ()) -> bool:
    """Whether the relation provably holds if all fields are zero, `but` those of these names."""

    def at_rest(expression: Expr) -> Expr:
        """Returns the expression with zero for the fields, and for the derivatives and integrals of zero."""
        if not expression.args:
            jet = JetVariable.of(expression) if expression.is_Symbol else None
            return S.Zero if jet and jet.field not in but else expression
        if not jet_variables(expression):
            return expression
        parts = [at_rest(part) for part in expression.args]
        operand = {Diff: 0, Integral: 0, SpaceIntegral: 0, Convolve: 1}.get(expression.func)
        return S.Zero if operand is not None and parts[operand] == 0 else expression.func(*parts)

    rest = at_rest(relation.written)
    return rest == 0 or (not rest.has(S.NaN, S.ComplexInfinity) and vanishes(statement, rest, relation.fixed))


def _check_no_unknown_is_an_eigenvalue(statement: Statement) -> None:
    """Without data, an unknown of a problem that zero solves can only be meant as its eigenvalue."""
    constants = [name for name, unknown in statement.unknowns.items() if not unknown.of]
    if len(constants) != 1 or statement.data is not None or (TIME in statement.domain and statement.space):
        return
    if all(is_linear(r.written) and is_homogeneous(statement, r) for r in statement.relations):
        raise ProblemError(
            f"zero solves this problem whatever {constants[0]} is, so no data could determine it. To find the values "
            f"at which there are other solutions, replace 'unknowns' by 'eigenvalue: {constants[0]}'.",
            statement.unknowns[constants[0]].origin,
        )


def _check_no_field_is_an_eigenvalue(statement: Statement) -> None:
    """A constant field must not be an eigenvalue, since a solver would return some mode without saying which."""
    constants = {name for name, own in statement.fields.items() if set(own) <= set(statement.family)}
    equations = [equation for equation in statement.equations if set(equation.free) - set(statement.family)]
    if not constants or not equations:
        return

    def functions(relation: Relation) -> list[JetVariable]:
        return [jet for jet in jet_variables(relation.residual) if jet.field not in constants]

    factors = [(e, jet.field) for e in equations for used in functions(e) for jet in jet_variables(factor_of(e, used))]
    if not factors or any(field not in constants for _, field in factors):
        return
    if not all(is_homogeneous(statement, equation, constants) for equation in equations):
        return
    # One condition for each constant may set the mode's size.
    constraints = [relation for relation in statement.relations if relation not in equations]
    if sum(not is_homogeneous(statement, relation, constants) for relation in constraints) <= len(constants):
        equation, name = factors[0]
        raise ProblemError(
            f"{name} is an eigenvalue here. Take it out of 'fields', add 'eigenvalue: {name}', and remove any "
            "condition that only sets the size of the mode.",
            equation.origin,
        )
