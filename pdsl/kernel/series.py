"""Unknown functions, which are cosine series, written out as plain formulas.

An unknown function is one that a fit is to find. It appears in expressions as a `Series`, which refers to its expansion
in the statement: the coefficients, and for each argument a span, which is an interval with the frequencies and phases
of its cosines.
"""

from itertools import product

import numpy as np
import sympy
from sympy import Expr

from pdsl.language.statement import Statement
from pdsl.language.symbols import Series, atoms_in


def written_out(statement: Statement, expression: Expr) -> Expr:
    """The expression with each series as its sum of cosines, so that it needs no statement beside it."""
    return expression.xreplace({term: _cosines(statement, term) for term in atoms_in(expression, Series)})


def _cosines(statement: Statement, term: Expr) -> Expr:
    """One `Series` as a sum over its coefficients of products of cosines, one for each argument. Zero without any.

    The term's first argument numbers the unknown function, and `orders` counts its derivatives by each argument.
    """
    if (expansion := statement.expansions.get(statement.functions[int(term.args[0])])) is None:
        return sympy.S.Zero
    factors = []
    for span, argument, order in zip(expansion.spans, term.arguments, term.orders):
        frequencies, phases = span.waves
        waves = zip(frequencies / (span.upper - span.lower), phases + order * np.pi / 2)  # of that derivative
        place = written_out(statement, argument) - span.lower
        factors.append([rate**order * sympy.cos(rate * place + phase) for rate, phase in waves])
    return sympy.Add(*(sympy.Mul(c, *parts) for c, parts in zip(expansion.coefficients.flat, product(*factors))))
