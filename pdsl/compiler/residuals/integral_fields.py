"""Gives an integral over space a field of its own, so that it is taken once, and not again at every point."""

from dataclasses import replace

import sympy
from sympy import Expr

from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import JetVariable, SpaceIntegral, nonlocal_terms


def with_integral_fields(statement: Statement) -> Statement:
    """The statement with a further field and equation for each integral over space in a relation that extends in space.

    Such a field depends on the other coordinates alone, such as time.
    """
    others = tuple(name for name in statement.coordinates if name not in statement.space)
    fields = dict(statement.fields)
    named: dict[Expr, Expr] = {}
    definitions = []

    def rewritten(relation: Relation) -> Relation:
        """The relation with a field in place of each integral over space. New ones are added to `definitions`."""
        if not set(relation.free) & set(statement.space) or not set(others) <= set(relation.free):
            return relation
        for term in nonlocal_terms(relation.residual):
            if isinstance(term, SpaceIntegral) and term not in named:
                name = f"integral'{len(named)}"
                fields[name] = others
                named[term] = JetVariable(name).symbol
                gap = named[term] - term
                definitions.append(Relation(gap, gap, others, {}, sympy.S.One, None, relation.origin))
        return replace(relation, residual=relation.residual.xreplace(named), written=relation.written.xreplace(named))

    equations = tuple(map(rewritten, statement.equations))
    conditions = tuple(map(rewritten, statement.conditions))
    if not named:
        return statement
    return replace(statement, fields=fields, equations=(*equations, *definitions), conditions=conditions)
