"""Integrates by parts where an equation integrates the derivative of a field that may jump.

The stress of a viscoelastic solid after a step of strain e is such a term, the integral of E(t - s)*e'(s). No
quadrature would see the impulse in e'. The kernel must be smooth, and each limit a number or the coordinate itself. Any
other integral stays as it is, and the audit, which counts the impulses, refuses an answer that has lost one.

A jet variable is a field or one of its derivatives. Under an integral, its `at` names the bound variable.
"""

from dataclasses import replace

from sympy import Expr, S

from pdsl.compiler.discontinuities.jump_conditions import may_jump
from pdsl.language.calculus import is_smooth_data
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Integral, JetVariable, jet_variables, nonlocal_terms, partial, symbol


def with_jumps_by_parts(statement: Statement) -> Statement:
    """The statement with those integrals taken by parts, or the statement itself if it has none."""
    if not any(relation.residual.has(Integral) for relation in statement.relations):
        return statement

    def rewritten(relation: Relation) -> Relation:
        written, residual = (
            part.replace(lambda term: term.func == Integral, lambda term: _by_parts(statement, term))
            for part in (relation.written, relation.residual)
        )
        return relation if residual == relation.residual else replace(relation, written=written, residual=residual)

    equations = tuple(map(rewritten, statement.equations))
    conditions = tuple(map(rewritten, statement.conditions))
    if all(new is old for new, old in zip((*equations, *conditions), statement.relations)):
        return statement
    return replace(statement, equations=equations, conditions=conditions)


def _by_parts(statement: Statement, term: Expr) -> Expr:
    """The integral with no derivative of a jump left under it, as far as that can be done."""
    integrand, bound, *limits = term.args
    if nonlocal_terms(integrand):  # `partial` would find no kernel for a derivative under a further integral
        return term
    for jet in jet_variables(integrand):
        along = min(jet.derivatives_over(bound.name), default=None)
        if along is None or not may_jump(statement, JetVariable(jet.field, jet.derivative).integrated(along), along):
            continue
        kernel = partial(integrand, jet.symbol)
        ends = [_at_limit(statement, jet.integrated(along), along, limit) for limit in limits]
        if jet_variables(kernel) or not is_smooth_data(kernel, bound.name, statement.fields) or None in ends:
            continue
        at_lower, at_upper = (kernel.xreplace({bound: limit}) * end for limit, end in zip(limits, ends))
        rest = integrand.xreplace({jet.symbol: S.Zero}) - partial(kernel, bound) * jet.integrated(along).symbol
        return at_upper - at_lower + (_by_parts(statement, Integral(rest, bound, *limits)) if rest != 0 else S.Zero)
    return term


def _at_limit(statement: Statement, jet: JetVariable, coordinate: str, limit: Expr) -> Expr | None:
    """The jet variable with that coordinate at a limit. None where no symbol stands for that.

    A value that a condition gives is put in, since an equation of the first kind would otherwise leave it open.
    """
    others = tuple(item for item in jet.at if item[0] != coordinate)
    own = replace(jet, at=others)
    if limit == symbol(coordinate):
        return own.symbol
    if not limit.is_number:
        return None
    for condition in statement.conditions:
        residual = condition.residual.xreplace({symbol(coordinate): limit})
        is_here = dict(condition.fixed) == {coordinate: float(limit)} and condition.where == 1
        if is_here and jet_variables(residual) == [own] and not jet_variables(slope := partial(residual, own.symbol)):
            return -residual.xreplace({own.symbol: S.Zero}) / slope
    return replace(jet, at=(*others, (coordinate, float(limit)))).symbol
