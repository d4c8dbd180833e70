"""Sources and data must have real values where they are used.

A relation is an equation or a condition, and its place is where it holds.
"""

import math

import sympy

from pdsl.language.calculus import dependence
from pdsl.language.coefficients import in_some_state
from pdsl.language.errors import ProblemError
from pdsl.language.printing import place_text, to_text
from pdsl.language.probing import holding_points
from pdsl.language.statement import Statement
from pdsl.language.symbols import jet_variables, nonlocal_terms

_SHOWN = 200  # characters of the term, in the message


def check_finite(statement: Statement) -> None:
    """Evaluates each term that holds no field at some points of its relation's place.

    Raises ProblemError at the first that is not finite. Terms with a field (`jet_variables`) or an integral
    (`nonlocal_terms`) are skipped. `in_some_state` turns a term into a function of a point.
    """
    for relation in statement.relations:
        terms = sympy.Add.make_args(relation.residual)
        data = [term for term in terms if term.args and not jet_variables(term) and not nonlocal_terms(term)]
        if not data:
            continue
        points = holding_points(statement.with_parameters_of(relation.where, *data), relation)
        values = {term: in_some_state(statement, term) for term in data}
        for point in points:
            for term, value in values.items():
                if not math.isfinite(value(point)):
                    place = {name: point[name] for name in dependence(term, statement.coordinates, statement.fields)}
                    shown = to_text(term.as_coeff_Mul()[1], statement)[:_SHOWN]
                    message = f"{shown} has no finite real value at {place_text(place) or 'all'}."
                    raise ProblemError(message, relation.origin)
