"""A periodic face takes no condition.

A jet variable is the symbol for a field or one of its derivatives, such as u or u_xx. Its `at` lists the coordinates
at which it is pinned, as in u(0, t). A condition holds at its `fixed` coordinates, for all values of its `free`
ones.
"""

from pdsl.language.errors import ProblemError
from pdsl.language.printing import place_text
from pdsl.language.statement import TIME, Relation, Statement
from pdsl.language.symbols import jet_variables


def check_periodic_faces(statement: Statement) -> None:
    """Raises ProblemError for a condition that lies wholly on the ends of a periodic coordinate."""
    for name in statement.periodic:
        for condition in statement.conditions:
            used = jet_variables(condition.residual)
            places = {dict(jet.at).get(name, condition.fixed.get(name)) for jet in used}
            on_faces = places <= set(statement.domain[name])
            if not on_faces or any(name not in statement.fields[jet.field] for jet in used):
                continue
            if len(places) == 2 or not _pins_a_constant(statement, condition):
                end = next(end for end in statement.domain[name] if end in places)
                raise ProblemError(
                    f"{name} is periodic, so {place_text({name: end})} is not a boundary and takes no condition. "
                    f"Remove this line, or take {name} out of 'periodic'.",
                    condition.origin,
                )


def _pins_a_constant(statement: Statement, condition: Relation) -> bool:
    """Whether this is a point that settles what the equations leave open: a pressure's level, or a cycle's phase.

    The level is open if the equations hold only derivatives of the field. A phase is taken to be open if some field has
    no coordinates, as an unknown period has none.
    """
    if any(name in statement.space for name in condition.free):
        return False
    fields = {jet.field for jet in jet_variables(condition.residual)}
    used = [jet for equation in statement.equations for jet in jet_variables(equation.residual) if jet.field in fields]
    if TIME in condition.free and any(jet.order(TIME) for jet in used):
        return False
    return all(jet.derivative for jet in used) or () in statement.fields.values()
