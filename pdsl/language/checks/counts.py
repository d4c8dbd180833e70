"""Each field needs an equation of its own, and each equation a field.

A relation is an equation or a condition, held as `residual = 0`. It holds for all values of its `free` coordinates.
A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. `assign` matches rows with
columns of finite cost, as many as it can.
"""

import numpy as np

from pdsl.language.errors import Origin, ProblemError
from pdsl.language.printing import mesh_note
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Floor, If, Lookup, jet_variables
from pdsl.numerics.assignment import assign


def whole_file(statement: Statement) -> Origin:
    """The place to cite for something that is missing."""
    return Origin("", next((relation.origin.file for relation in statement.relations), None))


def check_counts(statement: Statement) -> None:
    """Matches each field with a relation of its own, by augmenting paths. Raises ProblemError if there is none."""
    fields = statement.fields
    equations = statement.equations
    if not equations:
        message = "'equations' is missing. Add a line such as 'equations: u_t = u_xx'."
        raise ProblemError(message + mesh_note(statement), whole_file(statement))
    counted = f"{_count(len(equations), 'equation')} for {_count(len(fields), 'field')} ({', '.join(fields)})"
    if len(equations) > len(fields):
        narrowest = min(reversed(equations), key=lambda equation: len(equation.free))
        raise ProblemError(
            f"there are {counted}. A line that holds only at some place belongs under 'conditions', "
            "and one that names an expression under 'define'.",
            narrowest.origin,
        )
    # A condition can serve a field of fewer coordinates, such as a flux that is to be found.
    relations = statement.relations
    present = [_fields_in(relation) for relation in relations]
    widest_first = sorted(fields, key=lambda field: -len(fields[field]))
    costs = np.full((len(fields), len(relations)), np.inf)
    for row, field in enumerate(widest_first):
        for column, relation in enumerate(relations):
            if (field in present[column] or column >= len(equations)) and _spans(relation, fields[field]):
                costs[row, column] = 0
    for count, field in enumerate(widest_first, 1):
        if not any(field in names for names in present):
            raise ProblemError(f"{field} appears in no equation: {counted}.", whole_file(statement))
        if len(assign(costs[:count])) < count:
            over = f" It needs one that holds for all {', '.join(fields[field])}." if fields[field] else ""
            raise ProblemError(f"no equation is left to determine {field}: {counted}.{over}", whole_file(statement))


def _fields_in(relation: Relation) -> set[str]:
    """Returns the fields that appear in a relation, including those that only multiply a Dirac impulse.

    Such a field shows only in the form as `written`, since the derivative of a step is zero almost everywhere.
    """
    may_jump = relation.written.has(If, Floor, Lookup)
    return {
        jet.field for jet in jet_variables(relation.residual) + (jet_variables(relation.written) if may_jump else [])
    }


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _spans(relation: Relation, coordinates: tuple[str, ...]) -> bool:
    """Whether the relation holds for all values of these coordinates."""
    return not relation.surface and set(coordinates) <= set(relation.free)
