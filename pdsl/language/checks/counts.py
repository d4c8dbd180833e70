"""Each field needs an equation of its own, and each equation a field.

A relation is an equation or a condition, held as `residual = 0`. It holds for all values of its `free` coordinates.
A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. `assign_sparse` matches rows
with the columns that they list, as many as it can.
"""

from bisect import bisect_left
from itertools import islice

from pdsl.language.errors import Origin, ProblemError
from pdsl.language.printing import mesh_note
from pdsl.language.statement import Relation, Statement
from pdsl.language.symbols import Floor, If, Lookup, jet_variables
from pdsl.numerics.assignment import assign_sparse

_LISTED = 20  # fields that a message names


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
    if len(equations) > len(fields):
        narrowest = min(reversed(equations), key=lambda equation: len(equation.free))
        raise ProblemError(
            f"there are {_counted(statement)}. A line that holds only at some place belongs under 'conditions', "
            "and one that names an expression under 'define'.",
            narrowest.origin,
        )
    widest_first = sorted(fields, key=lambda field: -len(fields[field]))
    present = [_fields_in(relation) for relation in statement.relations]
    choices = _choices(statement, present)

    def is_unmatched(count: int) -> bool:
        """Whether the first so many fields cannot each have a relation."""
        return len(assign_sparse([choices[field] for field in widest_first[:count]])) < count

    absent = set(fields).difference(*present)
    if not absent and not is_unmatched(len(fields)):
        return
    counted = _counted(statement)
    first_unmatched = bisect_left(range(1, len(fields) + 1), True, key=is_unmatched)
    for field in widest_first[: first_unmatched + 1]:
        if field in absent:
            raise ProblemError(f"{field} appears in no equation: {counted}.", whole_file(statement))
    field = widest_first[first_unmatched]
    over = f" It needs one that holds for all {', '.join(fields[field])}." if fields[field] else ""
    raise ProblemError(f"no equation is left to determine {field}: {counted}.{over}", whole_file(statement))


def _choices(statement: Statement, present: list[set[str]]) -> dict[str, dict[int, float]]:
    """The positions of the relations that can serve each field, all at no cost. `present` has each one's fields.

    An equation must hold the field. Any condition can serve one of fewer coordinates, such as a flux to be found.
    """
    fields = statement.fields
    choices: dict[str, dict[int, float]] = {field: {} for field in fields}
    for position, equation in enumerate(statement.equations):
        for field in present[position]:
            if _spans(equation, fields[field]):
                choices[field][position] = 0
    conditions = list(enumerate(statement.conditions, len(statement.equations)))
    spanning = {own: [position for position, c in conditions if _spans(c, own)] for own in set(fields.values())}
    for field, own in fields.items():
        choices[field] |= dict.fromkeys(spanning[own], 0)
    return choices


def _counted(statement: Statement) -> str:
    """The numbers of equations and fields, in words."""
    names = ", ".join([*islice(statement.fields, _LISTED), *["..."] * (len(statement.fields) > _LISTED)])
    return f"{_count(len(statement.equations), 'equation')} for {_count(len(statement.fields), 'field')} ({names})"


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
