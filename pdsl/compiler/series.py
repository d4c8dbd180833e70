"""Unknown functions as plain formulas."""

from itertools import product

import numpy as np
import sympy
from sympy import Expr

from pdsl.language.statement import Statement
from pdsl.language.symbols import Series


def written_out(statement: Statement, expression: Expr) -> Expr:
    """The expression with each series as its sum of cosines, so that it needs no statement beside it."""
    return expression.xreplace({term: _cosines(statement, term) for term in expression.atoms(Series)})


def _cosines(statement: Statement, term: Expr) -> Expr:
    if (expansion := statement.expansions.get(statement.functions[int(term.args[0])])) is None:
        return sympy.S.Zero
    factors = []
    for span, argument, order in zip(expansion.spans, term.arguments, term.orders):
        waves = zip(span.waves[0] / (span.upper - span.lower), span.waves[1] + order * np.pi / 2)
        place = written_out(statement, argument) - span.lower
        factors.append([rate**order * sympy.cos(rate * place + phase) for rate, phase in waves])
    return sympy.Add(*(sympy.Mul(c, *parts) for c, parts in zip(expansion.coefficients.flat, product(*factors))))
